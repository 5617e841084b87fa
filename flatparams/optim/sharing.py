"""`fp.shared`: each value is one 0-d tensor that all param groups hold, and every parameter computes its update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import ir
from ..memory.alias import normal_mode
from ..tracing.accesses import Called
from ..tracing.errors import RuleError
from ..tracing.trace import EXTRA, Trace
from ..tracing.values import Value, as_value

_REMEDY = (
    "Compute it from fp.total(...), other shared values, and numbers that are the same for all parameters. "
    "For a number that each parameter has for itself, use fp.PerParameter."
)
_COMMON = ("total", "scalar", "const")


def unify(groups: Sequence[dict[str, Any]], keys: Sequence[str], device: torch.device) -> Any:
    """Returns the one tensor whose elements they are. The first group has the value, if a user has assigned one."""
    if not keys:
        return None
    device = device if device.type == "cuda" else torch.device("cpu")
    values = [groups[0][key] for key in keys]
    with normal_mode():
        whole = torch.empty(0, dtype=torch.float64, device=device)
        if all(type(value) is Tensor and (value.dtype, value.device) == (whole.dtype, device) for value in values):
            whole.set_(values[0].untyped_storage())
        if len(whole) != len(keys) or not all(map(Tensor.is_set_to, values, whole)):
            whole = whole.new_tensor(list(map(float, values)))
            values = [whole[index] for index in range(len(keys))]
    for group in groups:
        group.update(zip(keys, values))
    return whole


def differs(rule: str, key: str, how: str) -> RuleError:
    error = RuleError(f"rule {rule!r} updates the shared value {key!r} {how}. Nothing was changed.\n{_REMEDY}")
    error.mistake = True
    return error


def traced(trace: Trace, key: str) -> Value:
    return as_value(trace.keyword(key)).double().clone()


def refuse_rebound(called: Called, values: Mapping[str, Value], starts: Mapping[str, ir.Node]) -> None:
    for key, value in values.items():
        final = called.finals.get(key)
        if isinstance(final, Value) and final.node is not value.node and value.node is starts[key]:
            problem = f"assigns to {key!r}, which changes a local variable and not the shared value"
            raise called.error(None, problem, f"Write in place: {key} += ..., or {key}.copy_(...).")


def _agrees(seen: dict[str, Any] | None, rule: str, updates: dict[str, tuple[Any, ...]]) -> bool:
    """Runs for each branch, group and count of a step, before anything is written."""
    if seen is None or seen.setdefault("first", updates) == updates:
        return True
    for key, update in updates.items():
        first = seen["first"][key]
        if any(a != b and (a == a or b == b) for a, b in zip(first, update)):
            how = "in a way that differs between parameters: by a branch, a shape, a count or a group's hyperparameter"
            raise differs(rule, key, how)
    return True


def require_common(trace: Trace, rule: str, values: Mapping[str, Value], counts: int | None) -> None:
    """`counts` is the position of the operand that holds them, if they lie on the device."""
    templates, terms = [], []
    for key, value in values.items():
        below = ir.walk([value.node], lambda node: node.op == "total")
        leaves = [node for node in below if node.op == "total" or not node.args]
        if any(node.op not in _COMMON and (node.op != "single" or node.attr.position != counts) for node in leaves):
            raise differs(rule, key, "from one parameter's tensors")
        scalars = [node for node in leaves if node.op == "scalar"]
        # The same in every branch and for every dtype that computes the same.
        place = {node: number for number, node in enumerate(below)}
        formula = tuple(
            ("total", node.attr)
            if node.op == "total"
            else (node.op, None if node.op == "scalar" else repr(node.attr), *map(place.get, node.args))
            for node in below
        )
        origins = map(trace.recorder.origins.__getitem__, scalars)
        numbers = [hash(formula), *(each for each in origins if not isinstance(getattr(each, "value", each), Tensor))]
        templates.append("{}: (" + "{}, " * len(numbers) + ")")
        terms += [key, *numbers]
    if values:
        trace.recorder.guard("{}(context[{}][-1], {}, {{" + ", ".join(templates) + "}})", _agrees, EXTRA, rule, *terms)
