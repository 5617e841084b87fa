"""Casts, copies, new tensors and noise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...kernels import ir
from ...kernels.ir import STORAGE
from ..errors import FALLBACK, NoKernel, Unfusable
from ..values import Value, as_held, as_value, current, promote, typed, typed_like
from .elementwise import add, compute, held, where
from .shapes import contiguous, given_shape
from .table import FUNCTIONS, fuses

_PLACEMENT = frozenset({"device", "memory_format", "layout", "non_blocking", "requires_grad", "pin_memory"})


def _ignore(options: dict[str, Any]) -> None:
    """Where and how a tensor is stored changes no value."""
    for name in options.keys() - _PLACEMENT:
        raise Unfusable(f"passes {name}=, which does not fuse", f"Leave it out. {FALLBACK}")


# Casts and copies


@fuses("to")
def cast(input: Any, *targets: Any, dtype: torch.dtype | None = None, copy: bool = False, **options: Any) -> Value:
    _ignore(options)
    value, chosen = as_value(input), dtype
    stored = dtype or value.stored
    for target in targets:
        if not isinstance(target, (str, torch.device)):
            chosen = target.dtype if isinstance(target, (Value, torch.Tensor)) else target
            stored = target.stored if isinstance(target, Value) else chosen or stored
    if chosen == value.dtype == torch.float32 and current.trace.captures.casts_like_widened(targets):
        stored = value.stored
    # Whether torch copies depends on the dtype before widening.
    same = stored == value.stored and not copy
    if same and chosen in (None, value.dtype):
        reordered = options.get("memory_format", torch.preserve_format) != torch.preserve_format
        return contiguous(value, memory_format=options["memory_format"]) if reordered else value
    result = value.copied()
    if chosen not in (None, value.dtype):
        if chosen not in STORAGE:
            raise NoKernel
        promote(value)
        result = typed_like(held(value).node.to(STORAGE[chosen][1]), chosen, value)
    result.stored = stored
    if same:
        current.trace.accesses.narrowed(value, result)
    return result


def _cast_to(dtype: torch.dtype) -> Callable[[Any], Value]:
    return lambda input: cast(input, dtype)


for _name in ("float", "double", "half", "bfloat16", "bool", "long", "int"):
    FUNCTIONS[_name] = _cast_to(getattr(torch, _name))
fuses("type")(lambda input, dtype, **options: cast(input, dtype=dtype, **options))
fuses("type_as")(lambda input, other: cast(input, other))


@fuses("clone", "tensor", "scalar_tensor")
def _clone(input: Any, **options: Any) -> Value:
    result = cast(input, copy=True, **options)
    return held(result) if as_value(input).number else result


@fuses("as_tensor")
def _as_tensor(input: Any, dtype: torch.dtype | None = None, **options: Any) -> Value:
    return (_clone if as_value(input).number else cast)(input, dtype=dtype, **options)


@fuses("item")
def item(input: Value) -> Value:
    input = input.as_lone()
    return float(input) if input.elementwise else held(input).as_number()  # type: ignore[return-value]


@fuses("copy_")
def _copy(input: Value, other: Any, non_blocking: bool = False) -> Value:
    if isinstance(other, Value) and other.node.type == ir.OTHER and other.node.args[0].op != "read":
        raise NoKernel
    floats = input.dtype.is_floating_point or input.node.type == ir.OTHER
    return cast(other, None if floats else input.dtype, copy=True)


# New tensors


@fuses("full_like", "fill")
def _full_like(input: Value, fill_value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Value:
    _ignore(options)
    filled, dtype = as_value(fill_value), dtype or input.dtype
    if dtype not in STORAGE:
        raise NoKernel
    return typed_like(as_held(filled, dtype), dtype, filled if filled.elementwise else input)


fuses("zeros_like", "empty_like", "zero")(lambda input, **options: _full_like(input, 0, **options))
fuses("ones_like")(lambda input, **options: _full_like(input, 1, **options))
fuses("masked_fill")(lambda input, mask, value: where(mask, _full_like(input, value), input))


def _noise(kind: str) -> Callable[..., Value]:
    def draw(input: Value, *, dtype: torch.dtype | None = None, generator: None = None, **options: Any) -> Value:
        _ignore(options)
        if generator is not None:
            raise Unfusable("draws from a generator", f"Leave it out, and pass seed= in the call. {FALLBACK}")
        if not input.elementwise:
            raise Unfusable("draws one random number for a whole parameter", f"Pass it in as a keyword. {FALLBACK}")
        return cast(Value(current.trace.noise(kind), torch.float32, True, input.extent), dtype or input.dtype)

    return draw


_randn_like, _rand_like = fuses("randn_like")(_noise("normal")), fuses("rand_like")(_noise("uniform"))


@fuses("normal_")
def _normal_(input: Value, mean: Any = 0.0, std: Any = 1.0, **options: Any) -> Value:
    return add(mean, _randn_like(input, **options), alpha=std)


@fuses("normal")
def _normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Value:
    like = _blank([size], options.pop("dtype", None)) if size is not None else add(mean, std)
    return _normal_(like, mean, std, **options)


@fuses("uniform_")
def _uniform(input: Value, low: Any = 0.0, to: Any = 1.0, **options: Any) -> Value:
    low = options.pop("from", low)
    return add(low, _rand_like(input, **options), alpha=to - low)


@fuses("bernoulli")
def _bernoulli(input: Value, p: Any = None, **options: Any) -> Value:
    drawn = _rand_like(input, dtype=torch.float32, **options)
    return cast(FUNCTIONS["lt"](drawn, input if p is None else p), input.dtype)


fuses("bernoulli_")(lambda input, p=0.5, **options: _bernoulli(input, p, **options))


@fuses("randint_like")
def _randint_like(input: Value, *bounds: Any, dtype: torch.dtype | None = None, **options: Any) -> Value:
    low, high = (0, *bounds, *(options.pop(name) for name in ("low", "high") if name in options))[-2:]
    # A draw has 24 random bits, so a wider range would favour some values noticeably.
    if not 0 < high - low <= 1 << 12:
        raise Unfusable("draws integers from an empty range, or from more than 4,096", FALLBACK)
    drawn = _rand_like(input, dtype=torch.float64, **options)
    return cast(compute(lambda u, a, b: (u * (b - a)).apply("floor") + a, drawn, low, high), dtype or input.dtype)


def _blank(sizes: Any, dtype: torch.dtype | None) -> Value:
    shape, dtype = given_shape(sizes), dtype or current.trace.recorder.fixed(torch.get_default_dtype)
    if dtype not in STORAGE or (shape and -1 in shape):
        raise NoKernel
    if shape is None or all(size == 1 for size in shape):
        return typed(ir.const(0, ir.F64), dtype, shape is None, shape or None)
    return Value.of_shape(typed(ir.const(0, ir.F64), dtype, True).node, dtype, shape)


def _sized(like: Callable[..., Value]) -> Callable[..., Value]:
    """`torch.zeros` from `torch.zeros_like`, and so on."""

    def create(*sizes: Any, size: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Value:
        blank = _blank(sizes if size is None else [size], dtype)
        return blank.assign(like(blank, **options))

    return create


def _new(create: Callable[..., Value]) -> Callable[..., Value]:
    """`x.new_zeros` from `torch.zeros`, and so on."""
    return lambda input, *args, dtype=None, **options: create(*args, dtype=dtype or input.dtype, **options)


@fuses("full")
def _full(size: Any, fill_value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Value:
    return _sized(_full_like)(size, fill_value=fill_value, dtype=dtype or as_value(fill_value).dtype, **options)


for _name in ("zeros", "ones", "empty", "rand", "randn"):
    fuses(_name)(_sized(FUNCTIONS[f"{_name}_like"]))
for _name in ("zeros", "ones", "empty", "full", "tensor"):
    fuses(f"new_{_name}")(_new(FUNCTIONS[_name]))


def seeded_normal(seed_low: Any, seed_high: Any) -> Any:
    """What a rule's first `randn_like` gives under the seed with these two 32-bit halves."""
    seed = as_value(seed_low).node, as_value(seed_high).node
    return Value(current.trace.noise("normal", seed), torch.float32, True)
