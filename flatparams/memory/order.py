"""A 1-D tensor of weights is in memory order or in `to_vector` order. Where those differ, it remembers which.

What has no tag is read in the order of what it meets, unless it may have come from the other and would read otherwise.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.dynamo import untraced
from ..compat.tensors import FOREACH, as_plain_tensors, base_of, is_alias_of
from ..recent import cached_property
from .layout import Layout, Segment, contiguous_strides, strided_span

# One weight's shape, strides and offset.
Part = tuple[tuple[int, ...], tuple[int, ...], int]
# The attribute under which a saved tensor keeps its order, as plain data that loads without this library.
_SAVED = "flatparams_order"
_EXPORTS = frozenset({"numpy", "tolist", "__array__", "__dlpack__"})
_NUMBERS = frozenset({"item", "__int__", "__index__"})
_PICKS = frozenset({"__getitem__", "index_select", "gather", "take", "masked_select"})
_KEYED = ("index_", "scatter", "gather", "take", "put")
_POSITIONS = frozenset(
    [
        "argmax",
        "argmin",
        "argsort",
        "argwhere",
        "kthvalue",
        "max",
        "median",
        "min",
        "multinomial",
        "nonzero",
        "sort",
        "topk",
    ]
)
_INTEGERS = (torch.int64, torch.int32)
_LISTS = frozenset({"__getitem__", "masked_select", "masked_scatter", "masked_scatter_", "index_put", "index_put_"})
_RESHAPES = frozenset({"view", "reshape", "unflatten", "view_as", "reshape_as"})
_LITERAL = frozenset({"equal", "allclose", "isclose", "is_set_to", "grad", "backward"})
_DIFFER = "They differ, since some weights are channels_last, transposed, overlapping or have gaps between them."
# Plain tensors over memory that is in `to_vector` order, on which an attribute would be saved with them.
_unscrambled: Any = WeakIdKeyDictionary()


class Order:
    """Where each weight lies in a 1-D tensor. Equal orders are one object."""

    _interned: weakref.WeakValueDictionary[Any, Order] = weakref.WeakValueDictionary()

    def __init__(self, length: int, parts: tuple[Part, ...]) -> None:
        self.length, self.parts = length, parts
        self.shapes = tuple(shape for shape, _, _ in parts)
        spans = sorted(
            (offset, offset + strided_span(shape, strides)) for shape, strides, offset in parts if all(shape)
        )
        self.overlaps = any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans))
        # Gaps alone show in a tensor's length. These do not.
        permuted = [math.prod(shape) for shape, strides, _ in parts if strides != contiguous_strides(shape)]
        self.scrambled, self.least_permuted = self.overlaps or bool(permuted), min(permuted, default=length)
        self.numel = sum(map(math.prod, self.shapes))
        self.differs = self.scrambled or length != self.numel  # from `to_vector` order

    @classmethod
    def of(cls, length: int, parts: Iterable[Part]) -> Order:
        key = length, tuple(parts)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(*key))

    @classmethod
    def logical(cls, shapes: Sequence[tuple[int, ...]]) -> Order:
        """That of `to_vector`."""
        *offsets, length = itertools.accumulate(map(math.prod, shapes), initial=0)
        return cls.of(length, zip(shapes, map(contiguous_strides, shapes), offsets))

    @cached_property
    def rows(self) -> Order:
        """The `to_vector` order of the same weights."""
        return Order.logical(self.shapes)

    @cached_property
    def pieces(self) -> dict[tuple[int, int], Order]:
        """By offset and length, the order of each stretch that a reshape would misread.

        One is the first that a loop which overlooks the gaps takes for a weight. Its order has no parts.
        """
        found = {}
        for shape, strides, offset in self.parts:
            if strides != contiguous_strides(shape) and not self.overlaps:
                found[offset, math.prod(shape)] = Order.of(math.prod(shape), [(shape, strides, 0)])
        for (shape, _, offset), (_, _, expected) in zip(self.parts, self.rows.parts):
            if offset > expected and all(shape):
                return found | {(expected, math.prod(shape)): Order.of(math.prod(shape), ())}
        return found

    def require_key(self, found: Tag | None) -> None:
        """Refuses a mask or positions that were found in another order."""
        if found is not None and found.order is not self and (found.order.differs or self.differs):
            raise ValueError(
                f"This index was found in one of to_vector() and `.tensor`, and is used in the other. {_DIFFER} "
                "Find it where you use it, or use flat[flat.index(positions, memory_order=...)]."
            )

    def require_alike(self, positions: Any) -> None:
        """Refuses positions of unknown origin, unless each is the same element here and in `to_vector` order."""
        given = np.asarray(positions.cpu() if isinstance(positions, Tensor) else positions)
        given = (np.flatnonzero(given) if given.dtype == bool else given).astype(np.int64).reshape(-1)
        if (self.logical_positions(given) != np.where(given < 0, given + self.numel, given)).any():
            raise ValueError(
                f"These positions may count in to_vector() order or in memory order. {_DIFFER} This program uses both. "
                "Say which, as in flat[flat.index(positions, memory_order=False)]."
            )

    def logical_positions(self, positions: np.ndarray) -> np.ndarray:
        """Where the elements at these positions are in `to_vector` order, or -1 for a gap or beyond the ends."""
        positions = np.where(positions < 0, positions + self.length, positions)
        found = np.full_like(positions, -1)
        for (shape, strides, offset), (_, plain, start) in zip(reversed(self.parts), reversed(self.rows.parts)):
            (inside,) = np.nonzero((positions >= offset) & (positions < offset + strided_span(shape, strides)))
            rest, place = positions[inside] - offset, np.full(len(inside), start)
            for stride, size, step in sorted(zip(strides, shape, plain), reverse=True) if len(inside) else ():
                along = np.minimum(rest // stride, size - 1) if stride else 0
                rest, place = rest - along * stride, place + along * step
            found[inside[rest == 0]] = place[rest == 0]
        return found

    def sources(self, source: Order, device: torch.device) -> Tensor:
        """For each of its positions, that of the same element in `source`, or -1 in a gap. The first name wins."""
        theirs = torch.arange(source.length, device=device)
        found = torch.full((self.length,), -1, device=device)
        for (shape, strides, offset), part in zip(reversed(self.parts), reversed(source.parts)):
            once = tuple(size if stride else min(size, 1) for size, stride in zip(shape, strides))
            found.as_strided(once, strides, offset).copy_(theirs.as_strided(once, *part[1:]))
        return found


def memory_orders(layout: Layout) -> list[Order]:
    """The order of each tensor in `tensors`."""

    def part(segment: Segment, offset: int) -> Part:
        plain = contiguous_strides(segment.shape)
        strides = (own if size > 1 else usual for size, own, usual in zip(segment.shape, segment.strides, plain))
        return segment.shape, tuple(strides) if segment.count else plain, offset

    def orders() -> list[Order]:
        spots = list(zip(layout.segments, layout.placement.spots))
        return [
            Order.of(size, (part(segment, offset) for segment, (buffer, offset) in spots if buffer == index))
            for index, size in enumerate(layout.placement.sizes)
        ]

    return layout.derived("memory orders", orders)


def logical_order(layout: Layout) -> Order:
    return layout.derived("logical order", lambda: Order.logical([segment.shape for segment in layout.segments]))


class Loss:
    """What was seen to leave one order for where no tag can follow."""

    whole = False  # all the values
    positions = False
    parted = 0  # how many values, in slices

    def __init__(self) -> None:
        self._slices: set[tuple[int, int]] = set()

    def add_slice(self, start: int, count: int, total: int) -> None:
        if self.parted < total and (start, count) not in self._slices:
            self._slices.add((start, count))
            self.parted += count
            self.whole = self.whole or self.parted >= total


class Trail:
    """What has become of the values in each order. A model and its copies share one."""

    taken = False  # `torch.tensor(x)` and `y.data = x` drop a tag unseen, so from then on any tensor may be `.tensor`'s
    last: tuple[Any, ...] = (None,)  # the latest conversion, with its index and its gaps

    def __init__(self) -> None:
        self.memory, self.logical = Loss(), Loss()
        self.orders: dict[tuple[Any, ...], Order] = {}  # those of its `tensors`, by their shapes

    def parted(self, loss: Loss) -> bool:
        """Whether the slices could hold a weight that is not contiguous."""
        return any(order.scrambled and loss.parted >= order.least_permuted for order in list(self.orders.values()))


class Tag(NamedTuple):
    order: Order
    trails: Sequence[Trail]

    def losses(self) -> list[Loss]:
        return [trail.memory if self.order.differs else trail.logical for trail in self.trails]

    def note(self, exported: bool = False) -> None:
        for trail in self.trails if self.order.differs else ():
            trail.taken = True
        for loss in self.losses() if exported else ():
            loss.whole = True

    def note_positions(self) -> None:
        for loss in self.losses():
            loss.positions = True

    def require_alike(self, tensor: Tensor, problem: str) -> None:
        """Refuses values of unknown origin, unless they read the same in both orders, as a constant does."""
        order, tensor = self.order, tensor.detach()
        fits = len(tensor) == order.length == order.numel
        if not (fits and torch.equal(tensor, self.converted(tensor, order.rows, order))):
            raise ValueError(f"This 1-D tensor may be in to_vector() order or in memory order. {_DIFFER} {problem}")

    def converted(self, tensor: Tensor, source: Order, target: Order) -> Tensor:
        """A differentiable copy of `tensor` in another order."""
        trail, key = self.trails[0] if self.trails else Trail(), (source, target, tensor.device)
        if (last := trail.last)[0] != key:
            with torch.inference_mode(False):
                index = target.sources(source, tensor.device)
                last = trail.last = key, index.clamp(min=0), index < 0
        axis = tensor.ndim - 1 - tensor.shape[::-1].index(source.length)
        return tensor.movedim(axis, -1).index_select(-1, last[1]).masked_fill(last[2], 0).movedim(-1, axis)


def tag_of(tensor: Tensor) -> Tag | None:
    if isinstance(tensor, Ordered) and tensor.tag is not None:
        return tensor.tag
    saved = vars(tensor).get(_SAVED)
    return None if saved is None else Tag(Order.of(*saved), ())


def tagged(tensor: Tensor, tag: Tag) -> Tensor:
    """Marks a tensor that nobody else has yet. `as_subclass` would make it a view, and no leaf."""
    if type(tensor) is Tensor:
        tensor.__class__ = Ordered
    if isinstance(tensor, Ordered):
        tensor.tag = tag
    return tensor


def over_memory(tensor: Tensor, order: Order, trails: Sequence[Trail]) -> Tensor:
    """Marks what `tensors` hands out."""
    if order.differs:
        for trail in trails:
            trail.orders[order.shapes] = order
        return tagged(tensor, Tag(order, trails))
    if type(tensor) is not Tensor:
        vars(tensor)["unscrambled"] = order
    elif tensor not in _unscrambled:
        _unscrambled[tensor] = order
    return tensor


def found_in(positions: Any) -> Tag | None:
    """The order that a tensor of positions counts in, if it was found among the weights."""
    return positions.found if isinstance(positions, Ordered) else None


def _mark_positions(result: Any, given: Sequence[Tensor], found: Tag | None) -> Any:
    for tensor in _tensors([result]) if found else ():
        if type(tensor) is Tensor and tensor.dtype in _INTEGERS and not any(tensor is each for each in given):
            tensor.__class__ = Ordered
            vars(tensor)["found"] = found
    return result


def _known(tensor: Tensor) -> Tag | None:
    order = vars(tensor).get("unscrambled") or _unscrambled.get(tensor)
    return tag_of(tensor) if order is None else Tag(order, ())


def _tensors(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, (tuple, list)):
            yield from _tensors(item)


def _replaced(item: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if type(item) in (tuple, list):
        return type(item)(_replaced(each, replace) for each in item)
    return replace(item) if isinstance(item, Tensor) else item


def _require_known(name: str, args: Any, kwargs: dict[str, Any], tags: dict[int, Tag], lead: Tag) -> None:
    """A tensor with no tag meets memory order only if that is the one order that the program has exported.

    Otherwise it may be `torch.cat([p.grad.flatten() for p in parameters])`, which leaves no trail.
    """
    if all(each.memory.whole and not (each.logical.whole or each.parted(each.logical)) for each in lead.trails):
        return
    # A first argument that is written to only receives memory order.
    writes = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
    receives = writes or name.startswith(("all_", "reduce_"))
    for item in (*args[receives:], *(value for key, value in kwargs.items() if key != "out")):
        unknown = isinstance(item, Tensor) and id(item) not in tags and item.shape == (lead.order.length,)
        if unknown and item.dtype not in _INTEGERS:
            lead.require_alike(
                item,
                "It meets `.tensor`, so make it with torch.randn_like(flat.tensor) or zeros_like, or say which it is "
                "in, as in flat.clone().load_vector(tensor, memory_order=False).tensor.",
            )


def _require_known_positions(name: str, args: Any, given: list[Tensor], own: Tag) -> None:
    """Positions with no mark index one order only if none can have come from the other."""
    rivals = [(trail.logical if own.order.differs else trail.memory, trail) for trail in own.trails]
    doubted = next((trail for loss, trail in rivals if loss.whole or loss.positions), None)
    if doubted is None or given[0].shape[-1] != own.order.length:
        return
    keys = [tensor for tensor in given[1:] if tensor.dtype in _INTEGERS and given[0].ndim == 1]
    if name.endswith("item__"):
        axes = args[1] if isinstance(args[1], tuple) else (args[1],)
        keys = [axes[-1]] if axes and (len(axes) == given[0].ndim or axes[0] is Ellipsis) else []
    for key in keys:
        known = isinstance(key, Tensor) and (found_in(key) or key.dtype is torch.bool)
        if not (known or key is None or key is Ellipsis or isinstance(key, slice)):
            doubted.orders.get(own.order.shapes, own.order).require_alike(key)


def _as_weight(name: str, piece: Any, order: Order) -> Tensor:
    """One weight's stretch of memory order, in that weight's shape."""
    if not order.parts:
        raise ValueError(
            "This part of `.tensor` starts in a gap between two weights, so it is not the next one. "
            "Use flat.load_vector(tensor), or take the parts from to_vector()."
        )
    shape, strides, _ = order.parts[0]
    if not name.endswith("_as"):
        raise ValueError(
            f"This part of `.tensor` is in the memory order of a weight with strides {strides}, which {name}{shape} "
            "would scramble. Use view_as(weight), or take it from to_vector()."
        )
    arguments = piece, shape, [stride * piece.stride(0) for stride in strides]
    kind = type(piece) if isinstance(piece, Ordered) else Ordered
    return kind.__torch_function__(Tensor.as_strided, (Ordered,), arguments)


def _note_slice(whole: Tensor, part: Tensor, tag: Tag) -> None:
    """Counts a view of a tagged tensor as lost, and tags it if its own order matters."""
    start, order = int(part.storage_offset() - whole.storage_offset()), tag.order
    for loss in tag.losses():
        loss.add_slice(start, part.numel(), order.numel)
    is_stretch = order.differs and whole.ndim == 1 and part.stride() == whole.stride()
    if is_stretch and (piece := order.pieces.get((start // (whole.stride(0) or 1), len(part)))):
        tagged(part, Tag(piece, ()))


def in_one_order(name: str, run: Callable[[Any, Any], Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the torch function `name` with its tensors in the order of the first, and tags what it returns."""
    given = list(_tensors((kwargs.get("out"), *args, *kwargs.values())))
    tags = {id(tensor): tag for tensor in given if (tag := _known(tensor))}
    found = next(filter(None, map(found_in, given)), None)
    if found and (name in _EXPORTS or name in _NUMBERS):
        found.note_positions()
        return run(args, kwargs)
    if not any(tag.trails or tag.order.differs for tag in tags.values()):
        for tag in tags.values():
            tag.order.require_key(found)
        return _mark_positions(run(args, kwargs), given, found)
    lead = next(iter(tags.values()))
    order, is_list = lead.order, name.startswith(FOREACH)

    def aligned(tensor: Tensor) -> Tensor:
        own = tags.get(id(tensor), lead)
        if own.order is order or own.order.shapes != order.shapes or own.order.length not in tensor.shape:
            return tensor
        return (lead if lead.trails else own).converted(tensor, own.order, order)

    if name not in _LITERAL and not is_list:
        order.require_key(found)
        if name in _LISTS or (name == "__setitem__" and getattr(args[2], "shape", None)):
            for mask in (tags[id(each)] for each in given[1:] if each.dtype is torch.bool and id(each) in tags):
                order.require_key(mask if mask.order.scrambled or order.scrambled else None)
        if (name.endswith("item__") or name.startswith(_KEYED)) and id(given[0]) in tags and not found_in(given[0]):
            _require_known_positions(name, args, given, lead)
        if order.scrambled and order.length == order.numel and len(given) > len(tags):
            _require_known(name, args, kwargs, tags, lead)
        if len(tags) > 1:
            args, kwargs = _replaced(args, aligned), {key: _replaced(value, aligned) for key, value in kwargs.items()}
    result = run(args, kwargs)
    reshaped = name in _RESHAPES and given[0].ndim == 1 and id(given[0]) in tags
    if reshaped and (not order.parts or (order.scrambled and order.shapes == (result.shape,))):
        return _as_weight(name, given[0], order)
    if name in _EXPORTS:
        lead.note(exported=True)
    if name in _POSITIONS or (name == "where" and len(args) + len(kwargs) == 1):
        found = lead if given[0].shape == (order.length,) and given[0].dtype not in _INTEGERS else found
    _mark_positions(result, given, found)
    untagged = 0
    for tensor in _tensors([args[0] if name == "__setitem__" else result]):
        if id(tensor) in tags:
            continue
        lead.note()
        picked = name in _PICKS and given[0].ndim == 1 and base_of(tensor) is None
        if order.length in tensor.shape and not picked and not any(tensor is each for each in given):
            tagged(tensor, lead)
        elif found_in(tensor):
            continue
        elif id(given[0]) in tags and is_alias_of(tensor, given[0]):
            _note_slice(given[0], tensor, lead)
        elif (untagged := untagged + tensor.numel()) >= order.length:
            lead.note(exported=True)
    return result


@untraced
class Ordered(Tensor):
    """Computes as a plain tensor, and passes its tag on to each result that still has an axis of the weights."""

    tag: Tag | None = None
    found: Tag | None = None  # of positions: the order that they count in

    def plain(self) -> Tensor:
        with as_plain_tensors():
            return self.as_subclass(Tensor)

    def _detached(self) -> Tensor:
        return self.plain().detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, spec: str) -> Any:
        return format(self.plain(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        saved = self._detached()
        if self.found is not None:
            self.found.note_positions()
        if self.tag is not None:
            self.tag.note(exported=True)
            vars(saved)[_SAVED] = self.tag.order.length, self.tag.order.parts
        return saved.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = copy.deepcopy(self._detached(), memo)
        _mark_positions(twin, (), self.found)
        return twin if self.tag is None else tagged(twin, self.tag)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            run = functools.partial(_call, function)
            return in_one_order(getattr(function, "__name__", ""), run, args, kwargs or {})


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
