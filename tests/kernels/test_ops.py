"""Every engine can run every op, and the polynomials stay within their error bounds."""

import math

import pytest
import torch
from support import INTERPRETED

import flatparams as fp
from flatparams.kernels import eager, ir, lowering, ops
from flatparams.kernels.cpu import blocks as cpu_blocks
from flatparams.kernels.cpu import source as cpu_source
from flatparams.kernels.cpu import stacks as cpu_stacks
from flatparams.kernels.cuda import source as cuda_source

STRUCTURAL = {name for name, op in ops.OPS.items() if op.structural}
# A loop names its `member`, and no pass has any of the others.
ARITHMETIC = ops.OPS.keys() - STRUCTURAL - {"member", "coded", "reduce", "view", "along", "stage", "output"}


def methods(engine):
    return {name.removeprefix("_") for name in dir(engine)}


def test_each_compiled_engine_has_a_row_for_each_primitive():
    primitive = ARITHMETIC - lowering.COMPILED.keys()
    # Only noise takes the high word of a product, and on a CPU it multiplies in wide lanes.
    assert primitive - {*cpu_source.INSTRUCTIONS, *cpu_source.INTRINSICS, "where"} == {"mulhi"}
    assert primitive - set(cuda_source.EXPRESSIONS) == set()


def test_the_eager_engine_has_a_meaning_or_a_lowering_for_each_op():
    assert {name for name in ARITHMETIC if not ops.OPS[name].meaning} == set(lowering.EAGER)


def test_each_engine_has_each_structural_op():
    assert STRUCTURAL - methods(eager.Evaluator) == set()
    for found in (methods(cpu_stacks.StackSource) | methods(cpu_blocks.BlockSource), methods(cuda_source.PassSource)):
        assert STRUCTURAL - found == {"decode", "encode"} <= lowering.COMPILED.keys()


def test_an_op_outside_the_table_is_refused():
    with pytest.raises(KeyError, match="cosh"):
        ir.const(1, ir.F32).apply("cosh")


# The largest error in units in the last place, as docs/rules.md states it.
BOUNDS = {"exp": 2, "exp2": 2, "expm1": 3, "log": 4, "log2": 4, "log10": 4, "log1p": 5, "tanh": 4, "sigmoid": 4}
BOUNDS |= {"atan": 4}


def arguments(dtype):
    """Every exponent that the dtype has, and more densely the ranges where the reductions switch."""
    count, info = 500 if INTERPRETED else 100_000, torch.finfo(dtype)
    spread = torch.empty(count, dtype=torch.float64).uniform_(math.log(info.tiny), math.log(info.max)).exp()
    near = [torch.randn(count, dtype=torch.float64) * scale + centre for centre, scale in [(0, 1), (1, 0.1), (0, 40)]]
    return torch.cat([spread, -spread, *near]).to(dtype)


def ulps(actual, exact):
    """Over the results that are finite and not subnormal."""
    info = torch.finfo(actual.dtype)
    normal = (exact.abs() >= info.tiny) & (exact.abs() <= info.max)
    spacing = info.eps * (torch.frexp(exact).exponent - 1).double().exp2()
    return ((actual.cpu().double() - exact).abs() / spacing)[normal].max().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "bound"), BOUNDS.items())
def test_error_bounds(on, name, bound, dtype):
    """In float64 the reference, torch's own, may itself be one unit off."""
    x, function = arguments(dtype), getattr(torch, name)
    result = fp.rule(lambda x: function(x))(fp.Vector({"x": x.to(on)}))["x"]
    assert ulps(result, function(x.double())) <= bound + (dtype == torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_error_bound_of_pow(on, dtype):
    x = arguments(dtype).abs()
    y = (torch.randn_like(x).double() * 3 / x.double().log2().abs().clamp(min=1)).to(dtype).clamp(-8, 8)
    exact = x.double() ** y.double()
    result = fp.rule(lambda x, y: x**y)(*(fp.Vector({"x": each.to(on)}) for each in (x, y)))["x"]
    assert ulps(result, exact) <= (1 if dtype == torch.float32 else 2 + 4 * exact[exact > 0].log2().abs().max())
