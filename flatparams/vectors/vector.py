"""Vector: one value for each parameter element, addressed by name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..compat.tensors import as_plain_tensors
from ..kernels.ir import NARROW
from ..memory.alias import Alias, Link
from ..memory.layout import Layout, Segment
from ..memory.operand import Operand, from_array
from ..memory.order import Tag, logical_order, memory_orders, over_memory, tag_of, tagged
from ..memory.owned import Owned
from ..recent import Recent, cached_property
from ..tracing.trace import ROUNDINGS
from . import arithmetic, coercion, stored
from .algebra import Algebra
from .arithmetic import NO_NUMBERS
from .indexing import Index, refuse_name, refuse_shard
from .rounding import lies_apart, rounding

Self = TypeVar("Self", bound="Vector")
_MAX_SELECTIONS = 32


def widened(segment: Segment) -> torch.dtype:
    return torch.float32 if segment.dtype in NARROW else segment.dtype


@untraced
class Vector(Algebra["Vector"]):
    """One value for each parameter element, in one buffer per device and dtype.

    `Vector(source)` copies a module's or a state dict's tensors; more often one comes from `clone()`,
    `zeros_like()` or arithmetic. Operands pair by name and logical index, and nothing here is differentiable.

    >>> flat = fp.flatten(torch.nn.Linear(2, 1)).fill_(3)
    >>> (flat * flat + 1).to_vector()
    tensor([10., 10., 10.])
    """

    __module__ = "flatparams"

    def __init__(self, source: Any) -> None:
        operand = coercion.source(source)
        layout = operand.check()
        self._adopt(copied(operand if self._covers else operand.subset(layout.weights)))

    def _adopt(self: Self, memory: Owned) -> Self:
        self._weights = memory
        return self

    def _like(self, memory: Owned) -> Vector:
        whole = self._covers and (
            len(memory.layout.weights) < len(memory.layout.segments) or self._whole is self._weights
        )
        return object.__new__(Snapshot if whole else Vector)._adopt(memory)

    # Looking

    @property
    def names(self) -> tuple[str, ...]:
        """The weights' names, in order, with a tied weight under its first."""
        return self._weights.check().names

    def numel(self) -> int:
        return self._weights.check().whole_numel

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (self._whole or self._weights).check().find(name) is not None

    def __bool__(self) -> NoReturn:
        raise TypeError("A Vector is neither true nor false. Use .all() or .any(), or compare with `is None`.")

    def _no_tensor(self, _: Any = None) -> NoReturn:
        raise AttributeError("A Vector is not a tensor. Use its .tensor or copy_(), and freeze weights on the model.")

    data = requires_grad = property(_no_tensor, _no_tensor)  # assigning these would do nothing, silently

    def __repr__(self) -> str:
        layout = self._weights.check()
        kinds = ", ".join(dict.fromkeys(f"{str(segment.dtype)[6:]} on {segment.device}" for segment in layout.segments))
        return f"{type(self).__name__}({len(layout.names)} tensors, {layout.whole_numel} elements, {kinds})"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """A 1-D tensor over the weights for each device and dtype, in order of first appearance."""
        assert isinstance(self._weights, Owned)
        memory = self._weights
        pairs = zip(memory.flat_views(), memory_orders(memory.layout))
        return tuple(over_memory(self._rounding(view), order, [memory.trail]) for view, order in pairs)

    @cached_property
    def _narrow_views(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Users get the same object each time, since they hang a gradient on it for a torch optimizer."""
        return {}

    def _rounding(self, view: Tensor) -> Tensor:
        """A view of its memory on which in-place arithmetic rounds as the Vector's does."""
        if view.dtype not in NARROW:
            return view
        kept = self._narrow_views
        if id(view) not in kept:
            kept[id(view)] = view, Alias.of(view, rounding(Link(), self._weights.clock), kept=True)
        return kept[id(view)][1]

    @property
    def tensor(self) -> Tensor:
        """A 1-D tensor over the weights, in memory order. Writing to it writes to them."""
        tensors = self.tensors
        if len(tensors) != 1:
            kinds = " and ".join(f"{tensor.dtype} on {tensor.device}" for tensor in tensors)
            raise RuntimeError(f"The weights are {kinds}, so no one tensor holds them. Use .tensors, or to_vector().")
        if (tag := getattr(tensors[0], "tag", None)) is not None:
            tag.note()
        return tensors[0]

    @tensor.setter
    def tensor(self, value: Tensor) -> None:
        _assign(self.tensor, value, "The tensor")

    def _unknown(self, name: str) -> NoReturn:
        refuse_name(name, self.names)

    def _view(self, operand: Any, index: int) -> Tensor:
        return operand.view(index)

    def _named(self, name: str) -> Tensor:
        operand = self._covered
        if (index := operand.layout.positions.get(name)) is None and (index := operand.layout.find(name)) is None:
            self._unknown(name)
        if (segment := operand.layout.segments[index]).shard:
            refuse_shard(segment)
        return self._rounding(self._view(operand, index))

    def __getitem__(self, key: Any) -> Tensor:
        """A view of one parameter by name, or a 1-D copy of the values at an Index, a mask or a tensor of positions."""
        return self._named(key) if isinstance(key, str) else self._as_index(key).gather(self._covered)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            self._assign_named(key, value)
        elif _is_mask(key) and (coercion.is_scalar(value) or isinstance(value, (Vector, Mapping, torch.nn.Module))):
            self.masked_fill_(key, value)
        else:
            index = self._as_index(key)
            index.scatter(self._covered, value[index] if isinstance(value, Vector) else value)

    def _assign_named(self, name: str, value: Any) -> None:
        _assign(self._named(name), value, repr(name))

    def _as_index(self, key: Any) -> Index:
        if isinstance(key, Index):
            return key
        if not isinstance(key, (Vector, Tensor, np.ndarray)):
            raise TypeError(
                "A Vector is indexed by a name, a mask, a tensor of positions or what index() returns, "
                f"not by {type(key).__name__}. For positions or a dict, write vector[vector.index(key)]."
            )
        return self.index(key)

    def index(self, indices: Any, *, memory_order: bool | None = None) -> Index:
        """Positions across parameters: from a mask, from positions in `to_vector` order, or from a dict by name.

        The dict holds any torch index for each name. Its values go in dict order, then row-major.
        memory_order: whether positions count as in `tensor`, for those that cannot tell.

        >>> flat = fp.flatten(torch.nn.Linear(2, 2)).zero_()
        >>> where = flat.index({"bias": [1], "weight": (0, slice(None))})
        >>> flat[where] += torch.tensor([1.0, 2.0, 3.0])
        >>> flat.to_vector(), flat[flat.index([5, 0])]
        (tensor([2., 3., 0., 0., 0., 1.]), tensor([1., 2.]))
        """
        if isinstance(indices, Mapping):
            return Index(self._covered.check(), indices)
        layout = self._weights.check()
        if not _is_mask(indices):
            return Index(layout, coercion.positions(indices, self._weights, memory_order))
        layout.require_whole("listing the values under a mask", "Use masked_fill_, or multiply by the mask.")
        mask, order = from_array(indices), logical_order(layout)
        if isinstance(mask, Tensor):
            order = coercion.order_of(mask, self._weights, memory_order)
            marks = coercion.flat(mask, self._weights, memory_order)
        else:
            marks = mask._weights
        chosen = torch.zeros(layout.numel, dtype=torch.bool, device=layout.segments[0].device)
        arithmetic.MARK.run((Owned.over(chosen, layout, []), marks), NO_NUMBERS)
        positions = chosen.nonzero()[:, 0]
        if order.scrambled:
            # The values go in the order that this mask gives them from `.tensor`.
            positions = positions[order.rows.sources(order, positions.device)[positions].argsort(stable=True)]
        return Index(layout, positions.cpu().numpy())

    def index_add_(self: Self, index: Index, values: Any, *, alpha: Any = 1, rounding: str = "stochastic") -> Self:
        """Adds `alpha * values` at the positions of `index`. Repeated positions accumulate."""
        if rounding not in ROUNDINGS:
            raise ValueError(f"rounding={rounding!r} is neither 'stochastic' nor 'nearest'.")
        if not isinstance(index, Index):
            raise TypeError(f"index_add_ takes what index() returns; got {type(index).__name__}.")
        index.scatter(self._covered, values, alpha, rounding)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Views by name, with every name of a tied weight, and the buffers that it covers."""
        operand = self._covered
        layout = operand.check()
        views = [self._view(operand, index) for index in range(len(layout.segments))]
        return {name: views[index] for name, index in layout.positions.items()}

    def select(self: Self, *globs: str, where: Callable[[str, Tensor], bool] | None = None) -> Self:
        """The weights that match any glob and satisfy `where`, in the same memory.

        A module's buffers go with the selection when all of that module's weights do.

        >>> fp.flatten(torch.nn.Linear(2, 1)).select("b*").names
        ('bias',)
        """
        for glob in globs:
            if not isinstance(glob, str):
                raise TypeError(f"select takes globs, each a string of its own, and where=; got {type(glob).__name__}.")
        layout = self._weights.check()
        if where is None and (known := self._selections.get((layout, globs))) is not None:
            return known
        chosen = sorted({i for glob in globs for i in layout.matching(glob)}) if globs else range(len(layout.names))
        if where is not None:
            names, tested = layout.names, self._tested
            if not (chosen := [i for i in chosen if where(names[i], tested(i))]):
                raise ValueError("No parameter satisfies `where`.")
        key = layout, globs if where is None else tuple(chosen)
        if (subset := self._selections.get(key)) is None:
            subset = self._selections[key] = self._subset(tuple(chosen))
        return subset

    @cached_property
    def _selections(self) -> Recent[Any, Any]:
        return Recent(_MAX_SELECTIONS)

    def _tested(self, index: int) -> Tensor:
        """What `where` sees of a weight."""
        return self._view(self._weights, index)

    def _subset(self: Self, indices: tuple[int, ...]) -> Self:
        assert isinstance(self._weights, Owned)
        return object.__new__(type(self))._adopt(self._weights.subset(indices))

    def record_stream(self, stream: Any) -> None:
        """Keeps its GPU memory from being reused until the work now queued on `stream` is done."""
        for tensor in self._allocations():
            if tensor is not None and tensor.is_cuda:
                tensor.record_stream(stream)

    def _allocations(self) -> Sequence[Tensor | None]:
        operand = self._whole or self._weights
        operand.check()
        return operand.buffers if isinstance(operand, Owned) else operand.tensors()

    # Copies

    def to_vector(self) -> Tensor:
        """A copy of the weights as one 1-D tensor, in `parameters_to_vector` order whatever the layout."""
        if (memory := self._memory()) is not None and (buffer := memory.vector) is not None:
            return buffer.clone()
        layout = self._weights.check()
        (vector,) = Owned.allocate(layout.derived("as one", lambda: _as_one(layout))).buffers
        arithmetic.COPY.run((Owned.over(vector, layout, []), self._weights), NO_NUMBERS)
        return self._tagged(vector)

    def _tagged(self, vector: Tensor) -> Tensor:
        """Marks a new tensor in `to_vector` order, if it could be mistaken for one in memory order."""
        layout, trail = self._weights.layout, self._weights.trail
        return tagged(vector, Tag(logical_order(layout), [trail])) if layout.scrambled or trail.taken else vector

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """`to_vector()` for NumPy, which has no bfloat16."""
        if copy is False:
            raise ValueError("A Vector becomes an array only by a copy.")
        vector = self.to_vector().cpu()
        return np.asarray((vector.float() if vector.dtype == torch.bfloat16 else vector).numpy(), dtype)

    def _memory(self) -> Owned | None:
        """The buffers, if all the weights lie in some."""
        return self._weights if isinstance(self._weights, Owned) else None

    def load_vector(self: Self, vector: Tensor | np.ndarray, *, memory_order: bool | None = None) -> Self:
        """Copies the weights from a 1-D tensor or array in `to_vector` order, or from one that came from `tensor`.

        memory_order: whether it is laid out as `tensor` is, for the rare one that cannot tell.
        """
        given = vector if isinstance(vector, Tensor) else from_array(vector)
        if not isinstance(given, Tensor) or given.ndim != 1:
            found = f" of {vector.dtype} with shape {tuple(vector.shape)}" if hasattr(vector, "shape") else ""
            raise ValueError(
                f"load_vector takes a 1-D tensor or NumPy array of {self.numel()} elements; "
                f"got {type(vector).__name__}{found}."
            )
        source = coercion.flat(given, self._weights, memory_order, declared=True)
        arithmetic.COPY.run((self._weights, source), NO_NUMBERS)
        return self

    def zero_(self: Self) -> Self:
        memory = None if self._covers else self._memory()
        if memory is None or (buffer := memory.vector) is None:
            return self.fill_(0.0)
        buffer.zero_()
        self._weights.table.touch()
        return self

    def clone(self) -> Vector:
        return self._like(copied(self._covered))

    def to(self, *targets: Any, dtype: torch.dtype | None = None, device: Any = None) -> Vector:
        """A copy with another floating dtype, on another device, or both. Integer buffers keep their dtype."""
        for target in targets:
            if not isinstance(target, (torch.dtype, torch.device, str, int)):
                raise TypeError(f"to takes a dtype, a device or both; got {type(target).__name__}.")
            dtype, device = (target, device) if isinstance(target, torch.dtype) else (dtype, target)
        return self._like(copied(self._covered, dtype, device))

    def zeros_like(self, dtype: torch.dtype | None = None) -> Vector:
        """Zeros with the same names and shapes; in float32 where the weights are 16-bit, unless `dtype` is given."""
        layout = self._covered.check()
        choose = widened if dtype is None else lambda segment: segment.dtype if segment.inert else dtype
        zeros = layout.derived(("zeros", dtype), lambda: layout.fresh(choose))
        return self._like(Owned.allocate(zeros, zero=True, lender=self._covered))

    def __copy__(self) -> Vector:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Vector:
        twin = self.clone()
        twin._weights.clock.load(self._weights.clock.state())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        operand = self._covered
        assert isinstance(operand, Owned)
        return stored.dump(operand) | operand.clock.state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = stored.FORMAT.opened(state)
        self._adopt(stored.load(state))._weights.clock.load(state)


@untraced
class Snapshot(Vector):
    """A Vector of weights that also carries a model's persistent buffers.

    `names`, `tensor` and reductions cover the weights. `state_dict()` and `[name]` have the buffers too, and
    arithmetic covers the floating ones and copies the integers.

    >>> snapshot = fp.flatten(torch.nn.BatchNorm1d(2)).snapshot()
    >>> snapshot.names, snapshot["running_var"]
    (('weight', 'bias'), tensor([1., 1.]))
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
        kept = with_buffers(self._whole.layout, [self._weights.layout.names[index] for index in indices])
        return snapshot_of(self._whole.subset(kept))


def snapshot_of(memory: Owned) -> Snapshot:
    return object.__new__(Snapshot)._adopt(memory)


def like(layout: Layout, dtype: torch.dtype | None = None, device: Any = None, pinned: bool = False) -> Layout:
    """The layout of a copy, with `dtype` for all but the buffers that are only copied."""
    device = None if device is None else torch.empty(0, device=device).device
    if device is not None and device.type == "meta":
        raise ValueError("A Vector holds values, so it cannot lie on the meta device.")
    choose = None if dtype is None else lambda segment: segment.dtype if segment.inert else dtype
    return layout.derived(("copy", dtype, device, pinned), lambda: layout.fresh(choose, device, pinned))


def _as_one(layout: Layout) -> Layout:
    dtype = functools.reduce(torch.promote_types, {segment.dtype for segment in layout.segments})
    return Layout.of([Segment("vector", (layout.numel,), (1,), dtype, layout.segments[0].device)])


def with_buffers(layout: Layout, names: list[str]) -> tuple[int, ...]:
    """The segments of these weights, and each buffer whose innermost module with weights has no others."""
    chosen = {layout.positions[name] for name in names}
    complete: dict[str, bool] = {}
    for index in layout.weights:
        for module in _enclosing(layout.names[index]):
            complete[module] = complete.get(module, True) and index in chosen
    for index, segment in enumerate(layout.segments):
        if segment.buffer and next(complete[module] for module in _enclosing(segment.name) if module in complete):
            chosen.add(index)
    return tuple(sorted(chosen))


def _enclosing(name: str) -> Iterator[str]:
    """The names of the modules around a tensor, from the innermost to the root."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _is_mask(key: Any) -> bool:
    return isinstance(key, Vector) or getattr(from_array(key), "dtype", None) is torch.bool


def _assign(target: Tensor, value: Any, what: str) -> None:
    if coercion.fills(value):
        target.fill_(value)
        return
    value = value if isinstance(value, Tensor) else from_array(value)
    source = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
    with as_plain_tensors():
        # After `vector[name] += x`, Python assigns the view to itself.
        if source is target or (
            source.dtype == target.dtype and source.device == target.device and source.is_set_to(target)
        ):
            return
        given, shape, apart = source.shape, target.shape, lies_apart(source, target) and not source.requires_grad
    same = given == shape or (tag_of(source) and tag_of(target) and given[:-1] == shape[:-1])
    if not same and (len(given) > len(shape) or any(a not in (1, b) for a, b in zip(given[::-1], shape[::-1]))):
        raise ValueError(f"{what} has shape {tuple(shape)}; got {tuple(given)}.")
    target.copy_(source if apart else source.detach().clone())


def copied(operand: Operand, dtype: torch.dtype | None = None, device: Any = None) -> Owned:
    memory = Owned.allocate(like(operand.check(), dtype, device), lender=operand)
    arithmetic.COPY.run((memory, operand), NO_NUMBERS)
    return memory


torch.serialization.add_safe_globals([Vector, Snapshot])
