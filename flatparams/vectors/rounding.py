"""Stochastic rounding for torch's in-place arithmetic on the 16-bit tensors that a Vector hands out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..compat.tensors import FOREACH, below_autograd, make_subclass
from ..kernels.ir import NARROW
from ..memory.alias import Alias, Link
from ..memory.clock import Clock
from ..memory.layout import Layout, strided_span
from ..memory.operand import Borrowed, table_of
from ..memory.order import Ordered
from ..recent import Recent
from . import arithmetic

# With a kernel, these need no float32 copy of the tensor: each one's rule, its arguments, and their defaults.
_FUSED: dict[str, tuple[Callable[..., None], tuple[str, ...], dict[str, float]]] = {
    "add_": (arithmetic.add, ("other",), {"alpha": 1}),
    "sub_": (arithmetic.sub, ("other",), {"alpha": 1}),
    "mul_": (arithmetic.mul, ("other",), {}),
    "div_": (arithmetic.div, ("other",), {}),
    "pow_": (arithmetic.power, ("other",), {}),
    "lerp_": (arithmetic.lerp, ("other", "weight"), {}),
    "addcmul_": (arithmetic.addcmul, ("first", "second"), {"value": 1}),
    "addcdiv_": (arithmetic.addcdiv, ("first", "second"), {"value": 1}),
}
_ORDINARY = frozenset({Tensor, torch.nn.Parameter, Alias, Ordered})
_SYNONYMS = "subtract_ multiply_ divide_ true_divide_"
_SUMS = "addmm_ addmv_ addr_ addbmm_ baddbmm_ index_add_ scatter_add_ index_put_ put_"
_ARITHMETIC = frozenset((*_FUSED, *_SYNONYMS.split(), *_SUMS.split()))


class _Alone(Borrowed):
    """One tensor, for one call. It borrows the layout of the last one like it, which the runtime checks."""

    _layouts: Recent[Hashable, Layout] = Recent(256)

    def __init__(self, tensor: Tensor) -> None:
        self.objects, self.watchers = (tensor.detach(),), []
        self._key = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        if (layout := self._layouts.get(self._key)) is None:
            self.rebind()
        else:
            self.layout, self.table = layout, table_of(layout, self.objects)

    def rebind(self) -> None:
        self.named, self.buffer_names = {"values": self.objects[0]}, frozenset()
        super().rebind()
        if not self.layout.distributed:
            self._layouts[self._key] = self.layout


def store(narrow: Tensor, wide: Tensor, clock: Clock, rounding: str = "stochastic") -> Tensor:
    """Rounds one tensor into another."""
    target = _Alone(narrow)
    target.clock = clock
    arithmetic.STORE.run((target, _Alone(wide)), [{"rounding": rounding}])
    return narrow


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW else value


def lies_apart(value: Tensor, target: Tensor) -> bool:
    """Whether `value` is surely outside the storage of `target`."""
    if type(value) not in _ORDINARY or value.layout is not torch.strided or target.layout is not torch.strided:
        return False
    storage, first = target.untyped_storage(), value.data_ptr()
    start = storage.data_ptr()
    return (
        first >= start + storage.nbytes() or first + strided_span(value.shape, value.stride()) * value.itemsize <= start
    )


def _fits(value: Any, target: Tensor) -> bool:
    """Whether a kernel can take `value` as it updates `target`."""
    usable = isinstance(value, Tensor) and value.is_floating_point() and value.device == target.device
    return usable and value.shape in ((), target.shape) and lies_apart(value, target)


class Rounder:
    """What a Link does for its 16-bit tensors."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def replacing(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
        """What to call for the torch function `name`."""
        if name == "__getitem__":
            return self.gather
        if name.startswith(FOREACH) and (single := name.removeprefix(FOREACH)) in _FUSED:
            return functools.partial(self._each, single)
        target = kwargs.get("out", args[0] if args else None)
        name = f"{name}_" if "out" in kwargs else name
        if name not in _ARITHMETIC or not self._rounds(target):
            return function
        if "put" in name and not kwargs.get("accumulate", args[3:4] == (True,)):
            return function
        return functools.partial(self._update, name, function)

    def _rounds(self, target: Any) -> bool:
        narrow = isinstance(target, Alias) and target.dtype in NARROW and target.numel() > 0
        return narrow and not (target.requires_grad and torch.is_grad_enabled())

    def gather(self, tensor: Tensor, index: Any) -> Tensor:
        values = Tensor.__getitem__(tensor, index)
        copied = type(values) is Tensor and values.data_ptr() and not values.requires_grad
        apart = copied and values.untyped_storage() is not tensor.untyped_storage()
        return gathered(values, self.clock) if apart and values.dtype in NARROW else values

    def _each(self, name: str, targets: Any, *args: Any, **kwargs: Any) -> Any:
        for index, target in enumerate(targets):
            own = [each[index] if isinstance(each, (list, tuple)) else each for each in args]
            options = {"value": own.pop()} if name.startswith("addc") and len(own) > 2 else kwargs
            self.replacing(name, getattr(Tensor, name), (target, *own), options)(target, *own, **options)
        return targets

    def _update(self, name: str, function: Callable[..., Any], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rule, names, defaults = _FUSED.get(name, (None, (), {}))
        numbers: dict[str, Any] = defaults | kwargs
        if rule is not None and len(args) == len(names) and len(numbers) == len(defaults):
            keys, tensors = ["x"], [target]
            numbers.update(zip(names, args))
            for key, value in list(numbers.items()):
                if type(value) is not float and type(value) is not int:
                    if not _fits(value, target) or (value.ndim and key in defaults):
                        break
                    if value.ndim:
                        keys.append(key)
                        tensors.append(numbers.pop(key))
            else:
                operands = tuple(map(_Alone, tensors))
                operands[0].clock = self.clock
                arithmetic.routine(rule, tuple(keys)).run(operands, [numbers])
                return target
        out = kwargs.pop("out", target)
        with torch.no_grad():
            wide = function(_wide(target), *map(_wide, args), **{key: _wide(value) for key, value in kwargs.items()})
        return store(out, wide, self.clock)


def rounding(link: Link, clock: Clock) -> Link:
    link.rounder = Rounder(clock)
    return link


def _rounded(function: Callable[[Tensor, Any], Tensor]) -> Callable[..., Tensor]:
    @untraced
    def method(self: Gathered, other: Any) -> Tensor:
        if self.requires_grad:
            return function(self, other)
        with below_autograd():
            if self.dtype in NARROW:
                store(self, function(self.float(), other), self.clock)
            else:
                function(self, other)
                self.unrounded = True
        return self

    return method


class Gathered(Tensor):
    """Values from 16-bit weights. Its `+= -= *= /=` round as the Vector's would, and it is otherwise plain."""

    __torch_function__: Any = torch.nn.Parameter.__torch_function__  # results are plain tensors
    clock: Clock
    unrounded = False  # if it is wider than some of the weights, and storing it must do the rounding
    __iadd__, __isub__ = _rounded(Tensor.add_), _rounded(Tensor.sub_)
    __imul__, __itruediv__ = _rounded(Tensor.mul_), _rounded(Tensor.div_)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()


def gathered(values: Tensor, clock: Clock) -> Tensor:
    values = make_subclass(Gathered, values)
    values.clock = clock
    return values
