"""Vector: one value for each parameter element, addressed by name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from . import arithmetic, coercion, stored
from .dynamo import untraced
from .indexing import Index
from .kernels.ir import NARROW
from .layout import Layout, Segment
from .operand import Operand, Owned
from .tracing.trace import ROUNDINGS, Spread, split_seed

Self = TypeVar("Self", bound="Vector")
_NO_NUMBERS: list[Any] = [{}]


def _operator(name: str, covers: bool = True) -> Callable[..., Vector]:
    def method(self: Vector, *other: Any) -> Vector:
        if other and (other[0] is None or isinstance(other[0], str)):
            return NotImplemented
        return self._like(self._apply(arithmetic.OPERATORS[name], {"other": other[0]} if other else {}, {}, covers))

    return method


def widened(segment: Segment) -> torch.dtype:
    return torch.float32 if segment.dtype in NARROW else segment.dtype


@untraced
class Vector(coercion.Addressed):
    """One value for each parameter element, in one buffer per device and dtype.

    `Vector(source)` copies a module's or a state dict's tensors; more often one comes from `clone()`,
    `zeros_like()` or arithmetic. Operands pair by name and logical index, and nothing here is differentiable.

    >>> flat = fp.flatten(torch.nn.Linear(2, 1)).fill_(3)
    >>> (flat * flat + 1).to_vector()
    tensor([10., 10., 10.])
    """

    __module__ = "flatparams"
    __hash__ = object.__hash__
    __array_ufunc__ = None

    def __init__(self, source: Any) -> None:
        operand = coercion.source(source)
        layout = operand.check()
        self._adopt(_copied(operand if self._covers else operand.subset(layout.weights)))

    def _adopt(self: Self, memory: Owned) -> Self:
        self._weights = memory
        return self

    def _like(self, memory: Owned) -> Vector:
        whole = self._covers and (
            len(memory.layout.weights) < len(memory.layout.segments) or self._whole is self._weights
        )
        return object.__new__(Snapshot if whole else Vector)._adopt(memory)

    @property
    def _covered(self) -> Operand:
        return self._whole if self._covers and self._whole else self._weights

    def _home(self) -> Owned | None:
        """The buffers that its tensors were packed into, if they are someone else's tensors."""
        return None

    # Looking

    @property
    def names(self) -> tuple[str, ...]:
        """The weights' names, in order, with a tied weight under its first."""
        return self._weights.check().names

    def numel(self) -> int:
        return self._weights.check().numel

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._covered.check().find(name) is not None

    def __bool__(self) -> NoReturn:
        raise TypeError("A Vector is neither true nor false. Count with .sum(), or compare with `is None`.")

    def __repr__(self) -> str:
        layout = self._weights.check()
        kinds = ", ".join(dict.fromkeys(f"{str(segment.dtype)[6:]} on {segment.device}" for segment in layout.segments))
        return f"{type(self).__name__}({len(layout.names)} tensors, {layout.numel} elements, {kinds})"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """A 1-D tensor over the weights for each device and dtype, in order of first appearance."""
        assert isinstance(self._weights, Owned)
        return self._weights.flat_views()

    @property
    def tensor(self) -> Tensor:
        """A 1-D tensor over the weights, in memory order. Writing to it writes to them."""
        tensors = self.tensors
        if len(tensors) != 1:
            kinds = " and ".join(f"{tensor.dtype} on {tensor.device}" for tensor in tensors)
            raise RuntimeError(f"The weights are {kinds}, so no one tensor holds them. Use .tensors, or to_vector().")
        return tensors[0]

    @tensor.setter
    def tensor(self, value: Tensor) -> None:
        if value is not (tensor := self.tensor):
            if not isinstance(value, Tensor) or value.shape != tensor.shape:
                raise ValueError(f"Expected a tensor of shape {tuple(tensor.shape)}.")
            tensor.copy_(value.detach())

    def _find(self, name: str) -> tuple[Operand, int]:
        if not isinstance(name, str):
            raise TypeError(f"A Vector is indexed by a name or by what index() returns, not by {type(name).__name__}.")
        for operand in filter(None, (self._weights, self._whole)):
            index = operand.check().find(name)
            if index is not None:
                return operand, index
        raise KeyError(f"There is no parameter {name!r}. The names start with {', '.join(self.names[:3])}.")

    def _view(self, operand: Any, index: int) -> Tensor:
        return operand.view(index)

    def __getitem__(self, key: str | Index) -> Tensor:
        """A view of one parameter by name, or a copy of the values at the positions of an Index."""
        return key.gather(self._covered, self._home()) if isinstance(key, Index) else self._view(*self._find(key))

    def __setitem__(self, key: str | Index, value: Any) -> None:
        if isinstance(key, Index):
            key.scatter(self._covered, self._home(), value)
            return
        target = self[key]
        source = value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
        try:
            source = source.expand(target.shape)
        except RuntimeError:
            raise ValueError(f"{key!r} has shape {tuple(target.shape)}; got {tuple(source.shape)}.") from None
        same = source.device == target.device and (source.data_ptr(), source.stride()) == (
            target.data_ptr(),
            target.stride(),
        )
        if not (same and source.dtype == target.dtype):
            target.copy_(source.clone())

    def index(self, indices: Mapping[str, Any]) -> Index:
        """Positions across parameters, from any torch index for each name: in dict order, then row-major.

        >>> flat = fp.flatten(torch.nn.Linear(2, 2)).zero_()
        >>> where = flat.index({"bias": [1], "weight": (0, slice(None))})
        >>> flat[where] += torch.tensor([1.0, 2.0, 3.0])
        >>> flat.to_vector()
        tensor([2., 3., 0., 0., 0., 1.])
        """
        return Index(self._covered.check(), indices)

    def index_add_(self: Self, index: Index, values: Any, *, alpha: Any = 1, rounding: str = "stochastic") -> Self:
        """Adds `alpha * values` at the positions of `index`. Repeated positions accumulate."""
        if rounding not in ROUNDINGS:
            raise ValueError(f"rounding={rounding!r} is neither 'stochastic' nor 'nearest'.")
        index.scatter(self._covered, self._home(), values, alpha, rounding)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Views by name, with every name of a tied weight, and the buffers that it covers."""
        operand = self._covered
        layout = operand.check()
        views = [self._view(operand, index) for index in range(len(layout.segments))]
        views = [view.plain() if hasattr(view, "plain") else view for view in views]
        return {name: views[index] for name, index in layout.positions.items()}

    def select(self: Self, *globs: str, where: Callable[[str, Tensor], bool] | None = None) -> Self:
        """The weights that match any glob and satisfy `where`, in the same memory."""
        layout = self._weights.check()
        chosen = (
            sorted({index for glob in globs for index in layout.matching(glob)}) if globs else range(len(layout.names))
        )
        indices = tuple(i for i in chosen if where is None or where(layout.names[i], self._view(self._weights, i)))
        if not indices:
            raise ValueError("No parameter satisfies `where`.")
        return self._subset(indices)

    def _subset(self: Self, indices: tuple[int, ...]) -> Self:
        assert isinstance(self._weights, Owned)
        return object.__new__(type(self))._adopt(self._weights.subset(indices))

    # Copies

    def to_vector(self) -> Tensor:
        """A copy of the weights as one 1-D tensor, in `parameters_to_vector` order whatever the layout."""
        layout = self._weights.check()
        dtype = layout.derived(
            "dtype", lambda: functools.reduce(torch.promote_types, {s.dtype for s in layout.segments})
        )
        whole = Segment("vector", (layout.numel,), (1,), dtype, layout.segments[0].device)
        (vector,) = Owned.allocate(Layout.of([whole])).buffers
        arithmetic.COPY.run((Owned.over(vector, layout, []), self._weights), _NO_NUMBERS)
        return vector

    def load_vector(self: Self, vector: Tensor) -> Self:
        """Copies the weights from a 1-D tensor in `to_vector` order."""
        if not isinstance(vector, Tensor) or vector.ndim != 1:
            raise ValueError(f"load_vector takes a 1-D tensor of {self.numel()} elements.")
        return self.copy_(vector)

    def clone(self) -> Vector:
        return self._like(_copied(self._covered))

    def to(self, *targets: Any, dtype: torch.dtype | None = None, device: Any = None) -> Vector:
        """A copy with another floating dtype, on another device, or both. Integer buffers keep their dtype."""
        for target in targets:
            dtype, device = (target, device) if isinstance(target, torch.dtype) else (dtype, target)
        return self._like(_copied(self._covered, dtype, device))

    def zeros_like(self, dtype: torch.dtype | None = None) -> Vector:
        """Zeros with the same names and shapes; in float32 where the weights are 16-bit, unless `dtype` is given."""
        layout = self._covered.check()
        choose = widened if dtype is None else lambda segment: segment.dtype if segment.inert else dtype
        return self._like(Owned.allocate(layout.derived(("zeros", dtype), lambda: layout.fresh(choose)), zero=True))

    def __copy__(self) -> Vector:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Vector:
        return self.clone()

    def __getstate__(self) -> dict[str, Any]:
        operand = self._covered
        assert isinstance(operand, Owned)
        return stored.dump(operand)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(stored.load(state))

    # Arithmetic

    def _apply(
        self,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        numbers: dict[str, Any],
        covers: bool = True,
        rounding: str = "stochastic",
    ) -> Any:
        """Runs one of arithmetic.py's rules. Each of `arguments` is a number or an operand."""
        names, others = ["x"], []
        for name, value in arguments.items():
            if isinstance(value, Vector) or not (value is None or coercion.is_scalar(value)):
                names.append(name)
                others.append(value)
            else:
                numbers[name] = value
        if covers:
            operands = coercion.gather(self, others)
        else:
            operands = (self._weights, *[coercion.operand(other, self._weights) for other in others])
        return arithmetic.routine(function, tuple(names), rounding).run(operands, [numbers])

    def copy_(self: Self, other: Any) -> Self:
        if not isinstance(other, Vector) and coercion.is_scalar(other):
            return self.fill_(other)
        arithmetic.COPY.run(coercion.gather(self, (other,)), _NO_NUMBERS)
        return self

    def swap_(self: Self, other: Any) -> Self:
        """Exchanges values with `other`, and buffers too if either is a Snapshot. The dtypes must agree."""
        operands = coercion.gather(self, (other,), covers=getattr(other, "_covers", False))
        own, theirs = operands[0].layout, operands[1].layout
        if own is not theirs:
            own, theirs = operands[0].check(), operands[1].check()
            own.derived(("swappable", theirs), lambda: _require_same_dtypes(own, theirs))
        arithmetic.SWAP.run(operands, _NO_NUMBERS)
        return self

    def fill_(self: Self, value: Any) -> Self:
        if not coercion.is_scalar(value):
            raise TypeError(f"fill_ takes a number or a 0-d tensor; got {type(value).__name__}. Use copy_.")
        self._apply(arithmetic.copy, {"other": value}, {})
        return self

    def zero_(self: Self) -> Self:
        return self.fill_(0.0)

    def add_(self: Self, other: Any, *, alpha: Any = 1, rounding: str = "stochastic") -> Self:
        self._apply(arithmetic.add, {"other": other}, {"alpha": alpha, "rounding": rounding})
        return self

    def sub_(self: Self, other: Any, *, alpha: Any = 1, rounding: str = "stochastic") -> Self:
        return self.add_(other, alpha=-alpha, rounding=rounding)

    def mul_(self: Self, other: Any, *, rounding: str = "stochastic") -> Self:
        self._apply(arithmetic.mul, {"other": other}, {"rounding": rounding})
        return self

    def div_(self: Self, other: Any, *, rounding: str = "stochastic") -> Self:
        self._apply(arithmetic.div, {"other": other}, {"rounding": rounding})
        return self

    def pow_(self: Self, exponent: Any, *, rounding: str = "stochastic") -> Self:
        self._apply(arithmetic.power, {"other": exponent}, {"rounding": rounding})
        return self

    def lerp_(self: Self, end: Any, weight: Any, *, rounding: str = "stochastic") -> Self:
        self._apply(arithmetic.lerp, {"end": end, "weight": weight}, {"rounding": rounding})
        return self

    def clamp_(self: Self, min: Any = None, max: Any = None) -> Self:
        self._apply(arithmetic.clamp, {"min": min, "max": max}, {}, rounding="nearest")
        return self

    def masked_fill_(self: Self, mask: Any, value: Any) -> Self:
        self._apply(arithmetic.masked_fill, {"mask": mask, "value": value}, {}, covers=False, rounding="nearest")
        return self

    def perturb_(self: Self, sigma: Any, *, seed: Any = None, rounding: str = "stochastic") -> Self:
        """Adds Gaussian noise of standard deviation `sigma` to the weights. The noise is never stored.

        With lists of sigmas and seeds, it adds the sum of their noises in one pass.
        """
        listed = [isinstance(item, Sequence) or getattr(item, "ndim", 0) > 0 for item in (sigma, seed)]
        if not any(listed):
            self._apply(arithmetic.perturb, {}, {"sigma": sigma, "seed": seed, "rounding": rounding}, covers=False)
            return self
        if not listed[1] or (listed[0] and len(sigma) != len(seed)):
            seeds = len(seed) if listed[1] else "no list of"
            raise ValueError(f"perturb_ takes one seed for each sigma; got {len(sigma)} sigmas and {seeds} seeds.")
        if len(seed):
            sigmas = torch.as_tensor(sigma, dtype=torch.float64).expand(len(seed))
            seeds = seed.tolist() if hasattr(seed, "tolist") else seed
            halves = torch.tensor(list(map(split_seed, seeds)), dtype=torch.float64, device="cpu").T
            columns = (Spread(values[None], members=True) for values in (sigmas, *halves))
            numbers = dict(zip(("sigmas", "seeds_low", "seeds_high"), columns), rounding=rounding)
            arithmetic.routine(arithmetic.perturb_many, ("x",)).run((self._weights,), [numbers], members=len(seed))
        return self

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = add_, sub_, mul_, div_, pow_
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("rsub")
    __truediv__, __rtruediv__ = _operator("div"), _operator("rdiv")
    __rpow__, __neg__ = _operator("rpow"), _operator("neg")
    __abs__ = abs = _operator("abs")
    sqrt, square, sign, _pow = _operator("sqrt"), _operator("square"), _operator("sign"), _operator("pow")
    __lt__, __le__, __gt__, __ge__ = (_operator(name, covers=False) for name in ("lt", "le", "gt", "ge"))
    __eq__ = _operator("eq", covers=False)  # type: ignore[assignment]
    __ne__ = _operator("ne", covers=False)  # type: ignore[assignment]
    __and__ = __rand__ = _operator("bitwise_and", covers=False)
    __or__ = __ror__ = _operator("bitwise_or", covers=False)
    __xor__ = __rxor__ = _operator("bitwise_xor", covers=False)
    __invert__ = _operator("bitwise_not", covers=False)

    def __pow__(self, exponent: Any) -> Vector:
        shortcut = {2: self.square, 0.5: self.sqrt}.get(exponent) if type(exponent) in (int, float) else None
        return shortcut() if shortcut else self._pow(exponent)

    # Reductions, over the weights. They are 0-d tensors on the first weight's device, in float32 or wider.

    def sum(self) -> Tensor:
        return self._apply(arithmetic.total_sum, {}, {}, covers=False)

    def dot(self, other: Any) -> Tensor:
        return self._apply(arithmetic.dot, {"other": other}, {}, covers=False)

    def norm(self, p: float = 2) -> Tensor:
        if math.isinf(p):
            return self.norms(p).max() if p > 0 else self.norms(p).min()
        return self._apply(arithmetic.norm, {}, {"p": p}, covers=False)

    def norms(self, p: float = 2) -> Tensor:
        """One norm for each name."""
        return self._apply(arithmetic.norms, {}, {"p": p}, covers=False)


@untraced
class Snapshot(Vector):
    """A Vector of weights that also carries a model's persistent buffers.

    `names`, `tensor` and reductions cover the weights. `state_dict()` and `[name]` have the buffers too, and
    arithmetic covers the floating ones and copies the integers.
    """

    __module__ = "flatparams"
    _covers = True
    _whole: Owned

    def _adopt(self, memory: Owned) -> Snapshot:
        weights = memory.layout.weights
        self._whole = memory
        self._weights = memory if len(weights) == len(memory.layout.segments) else memory.subset(weights)
        return self

    def _subset(self, indices: tuple[int, ...]) -> Snapshot:
        layout = self._whole.layout
        dropped = set(layout.weights).difference(layout.weights[index] for index in indices)
        kept = tuple(index for index in range(len(layout.segments)) if index not in dropped)
        return object.__new__(Snapshot)._adopt(self._whole.subset(kept))


def snapshot_of(memory: Owned) -> Snapshot:
    return object.__new__(Snapshot)._adopt(memory)


def like(layout: Layout, dtype: torch.dtype | None = None, device: Any = None, pinned: bool = False) -> Layout:
    """The layout of a copy, with `dtype` for all but the buffers that are only copied."""
    device = None if device is None else torch.empty(0, device=device).device
    choose = None if dtype is None else lambda segment: segment.dtype if segment.inert else dtype
    return layout.derived(("copy", dtype, device, pinned), lambda: layout.fresh(choose, device, pinned))


def _copied(operand: Operand, dtype: torch.dtype | None = None, device: Any = None) -> Owned:
    memory = Owned.allocate(like(operand.check(), dtype, device))
    arithmetic.COPY.run((memory, operand), _NO_NUMBERS)
    return memory


def _require_same_dtypes(own: Layout, theirs: Layout) -> bool:
    for segment, entry in zip(own.segments, own.pair(theirs)):
        if segment.dtype != theirs.segments[entry].dtype:
            raise TypeError(
                f"{segment.name!r} is {segment.dtype} here and {theirs.segments[entry].dtype} in the other, "
                "so swapping would round one of them. Use `with flat.preserved(): flat.copy_(other)`."
            )
    return True


torch.serialization.add_safe_globals([Vector, Snapshot])
