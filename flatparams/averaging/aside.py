"""Sets a model's own values aside while it holds others, and puts the model back as it was."""

from __future__ import annotations

import copy as copying
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp
from ..execution.routine import Routine
from ..memory.alias import normal_mode
from ..memory.layout import Layout
from ..memory.operand import Borrowed
from ..memory.owned import Owned
from ..memory.shards import local
from ..recent import cached_property
from ..tracing.functions import total
from ..vectors import arithmetic
from ..vectors.vector import like
from .frozen import Frozen
from .lineage import Live, pinned_part

# Frozen weights are copied too, up to this size or that of the others. A copy of an adapter's base might not fit.
_FROZEN_BYTES = 256 << 20
# Where peft's and loralib's layers note that an adapter has been added to their weight.
_MERGED = ("merged_adapters", "merged")
_grad = operator.attrgetter("grad")
_exists = functools.partial(operator.is_not, None)

# Outermost first, of all models.
opened: list[Aside] = []


def differing(x: Tensor, other: Tensor) -> Tensor:
    return total((x != other) & ~(x.isnan() & other.isnan()))


_DIFFERING = Routine(differing)


def copy(target: Any, source: Any) -> None:
    arithmetic.COPY.run((target, source), arithmetic.NO_NUMBERS)


def _size(part: Borrowed) -> int:
    return sum(torch.Size(segment.whole_shape).numel() * segment.dtype.itemsize for segment in part.layout.segments)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _is_cast(new: Any, old: Any) -> bool:
    if new is None or old is None or new.shape != old.shape:
        return False
    return torch.allclose(new.to(old), old, 2**-7, 2**-24, equal_nan=True)


class Parts:
    """A model's tensors that will hold other values, and its frozen weights. It lasts while the model is unchanged."""

    def __init__(self, model: Borrowed, written: Borrowed, device: torch.device | None) -> None:
        self.model, self.written, self.device = model, written, device
        self.positions = {id(tensor): index for index, tensor in enumerate(written.objects)}
        frozen = tuple(
            index
            for index in model.check().weights
            if not (model.objects[index].requires_grad or id(model.objects[index]) in self.positions)
        )
        self.table = model.table
        written.check()
        self.frozen = pinned_part(model, frozen) if frozen else None
        self.copies_frozen = self.frozen is not None and _size(self.frozen) <= max(_FROZEN_BYTES, _size(written))
        plain = (tensor for tensor in getattr(model, "skipped", {}).values() if type(tensor) is nn.Parameter)
        self.tensors = (*model.objects, *plain)
        saved = {*self.positions, *map(id, self.frozen.objects if self.frozen and self.copies_frozen else ())}
        # New memory would end the sharing.
        saved -= {id(model.objects[index]) for index, _, _ in model.layout.sharers}
        self.unsaved = tuple(tensor for tensor in self.tensors if id(tensor) not in saved)
        self.leaves = tuple(tensor for tensor in self.tensors if isinstance(tensor, nn.Parameter))
        layers = map(vars, model.module.modules()) if isinstance(model, Live) else ()
        self.marks = [(layer, key) for layer in layers for key in _MERGED if type(layer.get(key)) in (list, bool)]

    @cached_property
    def watch(self) -> Frozen:
        assert self.frozen is not None
        return Frozen(self.frozen, self.device, hooks=False)


class Aside:
    def __init__(self, parts: Parts, holder: Any) -> None:
        self.parts, self.holder, model = parts, holder, parts.model
        self.registries = model.registries if isinstance(model, Live) else []
        self.named = model.named
        self.marks = parts.marks and [copying.copy(layer[key]) for layer, key in parts.marks]
        # `half()` gives these other memory, and there is no copy of their values.
        self.unsaved = (*parts.unsaved, *filter(_exists, map(_grad, parts.leaves)))
        self.memory = tuple(map(Tensor.detach, self.unsaved))
        self._saved: list[tuple[Layout, Sequence[Tensor], Owned]] = []
        self.own = self._copied(parts.written)
        self.frozen = self._copied(parts.frozen) if parts.frozen and parts.copies_frozen else None
        if parts.frozen and not parts.copies_frozen:
            parts.watch.accept()
        self.loss: str | None = None

    def _copied(self, part: Borrowed) -> Owned:
        memory = Owned.allocate(like(part.layout, device=self.parts.device, pinned=True))
        copy(memory, part)
        self._saved.append((part.layout, part.objects, memory))
        return memory

    def _undo_moves(self) -> None:
        """Takes back `half()`, `to()` and assigned tensors. What else a changed layer holds is not known."""
        model = self.parts.model
        if isinstance(model, Live):
            fsdp.reshard(model.module)
        persistent = set(map(id, self.parts.tensors))
        for registry, held in self.registries:
            for key, old in held.items():
                new = registry.get(key, old)
                # A buffer that is not saved may be a cache, which has to go on agreeing with its module.
                if new is not old and (id(old) in persistent or _is_cast(new, old)):
                    registry[key] = old
        for tensor, memory in zip(self.unsaved, self.memory):
            if local(tensor).data_ptr() != local(memory).data_ptr() or _form(tensor) != _form(memory):
                tensor.data = memory
        for layout, objects, saved in self._saved:
            for index, (segment, tensor) in enumerate(zip(layout.segments, objects)):
                if _form(local(tensor)) != (segment.dtype, segment.device, segment.shape, segment.strides):
                    tensor.data = saved.view(index).to(segment.device, copy=True)
        model.check()
        present = set(map(id, model.objects))
        for name, tensor in self.named.items():
            if id(tensor) in self.parts.positions and id(tensor) not in present:
                self.loss = (
                    f"{name!r} was taken out of the model while that held an average. It has its own values back, "
                    "but what replaced it does not. Change layers on a copy of the model."
                )

    def restore(self) -> None:
        """It can be run again, if it was interrupted."""
        parts = self.parts
        for (layer, key), mark in zip(parts.marks, self.marks):
            layer[key] = mark
        try:
            if parts.model.table is not parts.table or not parts.table.refresh():
                with normal_mode():
                    self._undo_moves()
        finally:
            copy(parts.written, self.own)
        if parts.frozen is None:
            return
        if self.frozen is not None:
            # A needless write would tell every average of the model that these weights change.
            if _DIFFERING.run((parts.frozen, self.frozen), arithmetic.NO_NUMBERS):
                copy(parts.frozen, self.frozen)
        elif parts.watch.stirred(sample=True, whole=True) and (names := parts.watch.written()[0]):
            del parts.watch
            self.loss = (
                f"The frozen weight {next(iter(names))!r} was written to while the model held an average. The frozen "
                "weights are too large to keep a copy of, so load it again. Write to a copy of the model instead."
            )


def _close(aside: Aside, after: Callable[[], None] | None) -> None:
    interrupt = None
    while aside in opened:
        try:
            try:
                # Callbacks end in the order in which they began, and an inner block would put back this one's average.
                for inner in opened[: opened.index(aside) : -1]:
                    if not inner.parts.positions.keys().isdisjoint(aside.parts.positions):
                        _close(inner, None)
                aside.restore()
                if after:
                    after()
            except Exception:
                opened.remove(aside)
                raise
            opened.remove(aside)
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt


def lending(
    values: Owned | None, parts: Parts, given: Any = None, holder: Any = None, after: Callable[[], None] | None = None
) -> Iterator[Any]:
    """The body of a context manager that gives `given`, within which the model holds `values`, if there are any.

    However the block ends, and wherever Ctrl-C strikes, the model is restored and then `after` is called.
    """
    aside = Aside(parts, holder)
    try:
        opened.append(aside)
        if values is not None:
            copy(parts.written, values)
        yield given
        _close(aside, after)
    finally:
        _close(aside, after)
    if aside.loss:
        raise RuntimeError(aside.loss)


set_aside = contextmanager(functools.partial(lending, None))
