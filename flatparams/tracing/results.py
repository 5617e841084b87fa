"""The form in which each value that a rule returns comes back: a Vector, one number per parameter, or one in all."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..kernels import ir
from ..kernels.ir import F64
from .numbers import Number, Recorder, formula_of
from .values import Value


class Result(NamedTuple):
    elementwise: bool
    per_parameter: bool
    dtype: torch.dtype
    # How it is computed from totals, if other parameters may take another branch and compute it otherwise.
    formula: ir.Node | None = None


def describe(value: Value, recorder: Recorder) -> Result:
    below = ir.walk([value.node], lambda node: node.op == "total")
    totals = [node for node in below if node.op == "total"]
    numbers = {node: recorder.origins[node] for node in below if node.op == "scalar"}
    varies = any(isinstance(number, Number) and number.varies for number in numbers.values())
    if value.elementwise or varies or not totals or any(node.op in ("reduce", "single", "field") for node in below):
        return Result(value.elementwise, True, value.dtype)
    if not recorder.forked:
        return Result(False, False, value.dtype)
    leaves = {node: ir.node("total", F64, attr=node.attr) for node in totals}
    leaves |= {node: ir.node("scalar", F64, attr=(formula_of(number),)) for node, number in numbers.items()}
    return Result(False, False, value.dtype, ir.substitute([value.node], leaves)[0])


def merged(results: tuple[Result, ...]) -> Result:
    """One returned value, over all the branches of a rule."""
    formulas = {result.formula for result in results} - {None}
    per_parameter = len(formulas) > 1 or any(result.per_parameter for result in results)
    dtype = max((result.dtype for result in results), key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
    return Result(results[0].elementwise, per_parameter, dtype)
