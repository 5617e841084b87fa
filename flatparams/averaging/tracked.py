"""What EMA and SWA share: a kept average of a live model, which can stand in for its weights for a while."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import arithmetic, coercion, modules, stored
from ..dynamo import untraced
from ..layout import Layout
from ..operand import Given, Listed, Operand, Owned
from ..params import FlatParams
from ..vector import Snapshot, like, snapshot_of, widened

_requires_grad, _version = operator.attrgetter("requires_grad"), operator.attrgetter("_version")


def _copy(target: Operand, source: Operand) -> None:
    arithmetic.COPY.run((target, source), [{}])


@untraced
class Tracked:
    """A frozen weight is its own average, so it is left out until it is unfrozen or written to."""

    def __init__(self, model: Any, device: Any) -> None:
        if not isinstance(model, (nn.Module, FlatParams)):
            raise TypeError(f"{type(self).__name__} takes a module or a FlatParams; got {type(model).__name__}.")
        self._source = model
        self._device = None if device is None else torch.empty(0, device=device).device
        self._cached: dict[str, Any] = {}
        self._raw: list[Owned] = []  # the model's own values, for each `applied()` that is open
        self._memory = Owned.allocate(Layout.of(()))
        self._track(set())

    @property
    def _model(self) -> Listed:
        source = self._source
        return modules.whole(source) if isinstance(source, nn.Module) else source._whole or source._weights

    def _track(self, names: set[str]) -> None:
        """Makes the memory hold the buffers, the trainable weights, `names`, and what it holds already."""
        model, old = self._model, self._memory
        segments = model.check().segments
        kept = set(old.layout.pair(model.layout))
        everything = isinstance(self._source, FlatParams) or not any(map(_requires_grad, model.objects))
        chosen = tuple(
            index
            for index, (segment, tensor) in enumerate(zip(segments, model.objects))
            if everything
            or segment.buffer
            or tensor.requires_grad
            or tensor.is_inference()
            or index in kept
            or segment.name in names
        )
        if len(chosen) != len(kept):
            memory = Owned.allocate(
                Layout.of(segments[index] for index in chosen).fresh(widened, self._device, pinned=True)
            )
            _copy(memory, model)
            _copy(memory.subset(tuple(old.layout.pair(memory.layout))), old)
            self._memory, self._cached = memory, {}
        left = sorted(set(range(len(segments))).difference(chosen))
        self._frozen = [model.objects[index] for index in left]
        self._frozen_names = [segments[index].name for index in left]
        self._versions, self._seen = list(map(_version, self._frozen)), model.guard

    def _refresh(self) -> None:
        frozen = self._frozen
        unchanged = not frozen or (
            not any(map(_requires_grad, frozen)) and list(map(_version, frozen)) == self._versions
        )
        if not (unchanged and (self._seen is None or self._seen.holds())):
            changed = zip(self._frozen_names, frozen, self._versions)
            self._track({name for name, tensor, version in changed if tensor._version != version})

    def _operands(self, source: Any) -> tuple[Operand, Operand]:
        self._refresh()
        return self._memory, self._model if source is None else coercion.source(source)

    def _require_own_weights(self) -> None:
        if self._raw:
            raise RuntimeError(
                "The model holds the average inside applied(), so it cannot be updated or trained there."
            )

    def _tracked_part(self) -> Operand:
        """The model's tensors that have an average."""
        model = self._model
        model.check()
        if self._cached.get("part", (None,))[0] is not model.table:
            entries = tuple(self._memory.layout.pair(model.layout))
            self._cached["part"] = model.table, model if len(entries) == len(model.objects) else model.subset(entries)
        return self._cached["part"][1]

    @property
    def weights(self) -> Snapshot:
        """The average itself, not a copy. It leaves out weights that have stayed frozen."""
        self._refresh()
        if "weights" not in self._cached:
            self._cached["weights"] = snapshot_of(self._memory)
        return self._cached["weights"]

    @contextmanager
    def applied(self) -> Iterator[Any]:
        """Within the block the model holds the average. Then its own values come back, also on an exception."""
        self._refresh()
        part = self._tracked_part()
        raw = Owned.allocate(like(part.check(), device=self._device, pinned=True))
        _copy(raw, part)
        self._raw.append(raw)
        try:
            _copy(part, self._memory)
            yield self._source
        finally:
            _copy(part, raw)
            self._raw.remove(raw)

    def copy_to(self, other: Any = None) -> None:
        """Writes the average, with the model's frozen weights, into another model, or into its own."""
        self._refresh()
        target = self._model if other is None else coercion.source(other)
        layout, memory = target.check(), self._memory
        layout.pair(self._model.check())
        averaged = tuple(
            i
            for i, segment in enumerate(layout.segments)
            if memory.layout.find(segment.name, *segment.aliases) is not None
        )
        frozen = tuple(sorted(set(range(len(layout.segments))).difference(averaged)))
        if frozen and other is not None:
            _copy(target.subset(frozen), self._model)
        _copy(target.subset(averaged) if frozen else target, memory)

    def _progress(self) -> dict[str, Any]:
        """The attributes, besides the average, that a resumed run needs."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The average, as views. Inside `applied()` it also holds the model's own values, under "raw"."""
        raw = {"raw": snapshot_of(self._raw[0]).state_dict()} if self._raw else {}
        return {"format": stored.FORMAT, "weights": self.weights.state_dict(), **self._progress(), **raw}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the state was saved inside `applied()`, this gives the model its own values back: load the model first."""
        self._require_own_weights()
        stored.require_format(state)
        if missing := {"weights", *self._progress()} - state.keys():
            raise ValueError(f"This is not the state dict of an {type(self).__name__}: it has no {min(missing)!r}.")
        saved, model = Given(state["weights"]), self._model
        names = {model.layout.names[entry] for entry in saved.layout.pair(model.check())}
        self._refresh()
        self._memory.layout.pair(saved.layout)
        self._track(names)
        _copy(self._memory, saved)
        if "raw" in state:
            _copy(self._tracked_part(), Given(state["raw"]))
        vars(self).update({key: state[key] for key in self._progress()})

    def __getstate__(self) -> dict[str, Any]:
        if self._raw:
            raise RuntimeError(
                "A copy made inside applied() would lose the model's own weights. Save state_dict() instead."
            )
        transient: dict[str, Any] = {"_cached": {}, "_seen": None, "_frozen": [], "_memory": self.weights}
        return vars(self) | transient

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _memory=state["_memory"]._whole, _frozen_names=[], _versions=[], _seen=modules.never())
