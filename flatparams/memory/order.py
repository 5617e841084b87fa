"""A 1-D tensor of weights is in memory order or in `to_vector` order. Where those differ, it remembers which."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
_PICKS = frozenset({"__getitem__", "index_select", "gather", "take", "masked_select"})
_POSITIONS = frozenset(
    {"argmax", "argmin", "argsort", "argwhere", "kthvalue", "multinomial", "nonzero", "sort", "topk"}
)
_LISTS = frozenset({"__getitem__", "masked_select", "masked_scatter", "masked_scatter_", "index_put", "index_put_"})
_RESHAPES = frozenset({"view", "reshape", "unflatten", "view_as", "reshape_as"})
_LITERAL = frozenset({"equal", "allclose", "isclose", "is_set_to", "grad", "backward"})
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
        # Gaps alone show in a tensor's length. This does not.
        self.scrambled = self.overlaps or any(strides != contiguous_strides(shape) for shape, strides, _ in parts)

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
    def pieces(self) -> dict[tuple[int, int], Order]:
        """The order of each weight that is not contiguous, by its offset and length."""
        return {
            (offset, math.prod(shape)): Order.of(math.prod(shape), [(shape, strides, 0)])
            for shape, strides, offset in self.parts
            if strides != contiguous_strides(shape) and not self.overlaps
        }

    def require_key(self, found: Order | None) -> None:
        """Refuses a mask or positions that were found in another order."""
        if found is not None and found is not self and (found.scrambled or self.scrambled):
            raise ValueError(
                "This index was found in one of to_vector() and `.tensor`, and is used in the order of the other. They "
                "differ, since some weights are channels_last, transposed or overlapping. Find it in `.tensor` to "
                "use it there, and else in to_vector()."
            )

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


class Trail:
    """What has become of the values in memory order. A model and its copies share one."""

    taken = False  # `torch.tensor(x)` and `y.data = x` drop a tag unseen, so from then on any tensor may hold them
    exported = False  # all of them were seen to go where no tag can follow
    exported_logical = False  # so were those in `to_vector` order
    last: tuple[Any, ...] = (None,)  # the latest conversion, with its index and its gaps


class Tag(NamedTuple):
    order: Order
    trails: Sequence[Trail]

    def note(self, exported: bool = False) -> None:
        for trail in self.trails:
            if self.order.scrambled:
                trail.taken, trail.exported = True, exported or trail.exported
            elif exported:
                trail.exported_logical = True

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
    if order.scrambled:
        return tagged(tensor, Tag(order, trails))
    if type(tensor) is not Tensor:
        vars(tensor)["unscrambled"] = order
    elif tensor not in _unscrambled:
        _unscrambled[tensor] = order
    return tensor


def found_in(positions: Any) -> Order | None:
    """The order that a tensor of positions counts in, if it was found among the weights."""
    return positions.found if isinstance(positions, Ordered) else None


def _mark_positions(result: Any, given: Sequence[Tensor], found: Order | None) -> Any:
    for tensor in _tensors([result]) if found else ():
        if type(tensor) is Tensor and tensor.dtype is torch.int64 and not any(tensor is each for each in given):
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
    """A tensor with no tag meets memory order only if that is the one order that the program has exported."""
    if all(trail.exported and not trail.exported_logical for trail in lead.trails):
        return
    # A first argument that is written to only receives memory order.
    writes = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
    receives = writes or name.startswith(("all_", "reduce_"))
    for item in (*args[receives:], *(value for key, value in kwargs.items() if key != "out")):
        unknown = isinstance(item, Tensor) and id(item) not in tags and item.shape == (lead.order.length,)
        if unknown and item.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                "This 1-D tensor may be in to_vector() order, and it meets `.tensor`, which is in memory order. They "
                "differ, since some weights are channels_last, transposed or overlapping. Make it with "
                "torch.zeros_like(flat.tensor) or randn_like, or say which it is in, as in "
                "flat.clone().load_vector(tensor, memory_order=False).tensor."
            )


def _as_weight(name: str, piece: Any, part: Part) -> Tensor:
    """One weight's stretch of memory order, in that weight's shape."""
    shape, strides, _ = part
    if not name.endswith("_as"):
        raise ValueError(
            f"This part of `.tensor` is in the memory order of a weight with strides {strides}, which {name}{shape} "
            "would scramble. Use view_as(weight), or take it from to_vector()."
        )
    arguments = piece, shape, [stride * piece.stride(0) for stride in strides]
    kind = type(piece) if isinstance(piece, Ordered) else Ordered
    return kind.__torch_function__(Tensor.as_strided, (Ordered,), arguments)


def _piece_of(whole: Tensor, tensor: Tensor, order: Order) -> Order | None:
    if whole.shape != (order.length,) or not is_alias_of(tensor, whole) or tensor.stride() != whole.stride():
        return None
    start = int(tensor.storage_offset() - whole.storage_offset()) // (whole.stride(0) or 1)
    return order.pieces.get((start, len(tensor)))


def in_one_order(name: str, run: Callable[[Any, Any], Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the torch function `name` with its tensors in the order of the first, and tags what it returns."""
    given = list(_tensors((kwargs.get("out"), *args, *kwargs.values())))
    tags = {id(tensor): tag for tensor in given if (tag := _known(tensor))}
    found = next(filter(None, map(found_in, given)), None)
    if not any(tag.trails or tag.order.scrambled for tag in tags.values()):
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
            for mask in given[1:]:
                order.require_key(tags[id(mask)].order if mask.dtype is torch.bool and id(mask) in tags else None)
        if order.scrambled and len(given) > len(tags):
            _require_known(name, args, kwargs, tags, lead)
        if len(tags) > 1:
            args, kwargs = _replaced(args, aligned), {key: _replaced(value, aligned) for key, value in kwargs.items()}
    result = run(args, kwargs)
    if name in _RESHAPES and order.scrambled and given[0].ndim == 1 and order.shapes == (result.shape,):
        return _as_weight(name, given[0], order.parts[0])
    if name in _EXPORTS:
        lead.note(exported=True)
    if name in _POSITIONS or (name == "where" and len(args) + len(kwargs) == 1):
        found = order if given[0].shape == (order.length,) and given[0].dtype is not torch.int64 else found
    _mark_positions(result, given, found)
    untagged = 0
    for tensor in _tensors([args[0] if name == "__setitem__" else result]):
        if id(tensor) in tags:
            continue
        lead.note()
        picked = name in _PICKS and given[0].ndim == 1 and base_of(tensor) is None
        if order.length in tensor.shape and not picked and not any(tensor is each for each in given):
            tagged(tensor, lead)
            continue
        if order.scrambled and (piece := _piece_of(given[0], tensor, order)):
            tagged(tensor, Tag(piece, ()))
        if (untagged := untagged + tensor.numel()) >= order.length:
            lead.note(exported=True)
    return result


@untraced
class Ordered(Tensor):
    """Computes as a plain tensor, and passes its tag on to each result that still has an axis of the weights."""

    tag: Tag | None = None
    found: Order | None = None  # of positions: the order that they count in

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
        if self.tag is not None:
            self.tag.note(exported=True)
            vars(saved)[_SAVED] = self.tag.order.length, self.tag.order.parts
        return saved.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = copy.deepcopy(self._detached(), memo)
        return twin if self.tag is None else tagged(twin, self.tag)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            run = functools.partial(_call, function)
            return in_one_order(getattr(function, "__name__", ""), run, args, kwargs or {})


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
