"""What EMA and SWA share: a kept average of a live model, which can stand in for its weights for a while."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..compat.dynamo import untraced
from ..execution.routine import Routine
from ..memory.layout import Layout, plain_name
from ..memory.operand import Operand
from ..memory.owned import Owned
from ..memory.shards import local
from ..model.params import FlatParams
from ..vectors.vector import Snapshot, snapshot_of
from ..versioning import Format
from . import kinds
from .aside import Aside, Parts, copy, lending, opened
from .following import Following
from .frozen import capturing
from .lineage import Changed, Lineage, Live, pinned_part
from .sources import complete

COPIED = {"weight": 1.0}


def ema_update(average: Tensor, current: Tensor, *, weight: Tensor) -> None:
    """average <- (1 - weight) * average + weight * current. Infinities stay, where lerp would make them NaN."""
    blended = torch.where((current - average).isfinite(), average.lerp(current, weight), average + current)
    average.copy_(torch.where(weight == 1, current, blended))


UPDATE = Routine(ema_update, integers_from=1, rounding="nearest")


def _sizes(layer: nn.Module) -> dict[str, int]:
    return {key: value for key, value in vars(layer).items() if type(value) is int and key != "zero_point"}


def require_count(name: str, value: Any, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name}={value!r} is not an integer of at least {least}.")


def require_uncaptured(what: str) -> None:
    if capturing():
        raise RuntimeError(f"{what} changes from call to call, and a CUDA graph would repeat one. Update outside it.")


@untraced
class Tracked(Following):
    """Updates the average, lends it to the model, and saves it."""

    _format: ClassVar[Format]
    _transient: ClassVar[tuple[str, ...]] = (
        *("_module", "_model", "_whole_model", "_tables", "_current", "_frozen", "_marker", "_began"),
        *("_cached", "_held", "_copied", "_grouping", "_spectral"),
    )
    start = 0

    def __init__(self, model: Any, device: Any, every: int, start: int) -> None:
        if not isinstance(model, (nn.Module, FlatParams)):
            raise TypeError(f"{type(self).__name__} takes a module or a FlatParams; got {type(model).__name__}.")
        require_count("every", every, 1)
        require_count("start", start, 0)
        self._source, self.every, self.start, self.calls = model, every, start, 0
        self._device = None if device is None else torch.empty(0, device=device).device
        self._attach(Owned.allocate(Layout.of(())))
        self._track()

    # Updating

    def _asides(self) -> list[Aside]:
        """The open `applied()` blocks that concern the model, whichever average they belong to."""
        if not self._whole_model.objects:
            self._whole_model.check()
        tensors = self._whole_model.objects
        return [each for each in opened if not each.parts.positions.keys().isdisjoint(map(id, tensors))]

    def _require_own_weights(self) -> None:
        if opened and self._asides():
            raise RuntimeError("The model holds an average inside applied(), so it cannot be updated or trained there.")

    def _apply(self, weight: float | None, source: Any = None) -> None:
        """Moves the average by `weight` of the way to the model, or to `source`."""
        if not weight:
            return
        # The kernel's own check covers all but the frozen weights.
        if source is not None or self._held is None:
            self._refresh()
        elif self._frozen and self._frozen.stirred_at(self.calls):
            self._track()
        current, marker = self._held if source is None else self._other(source), self._marker
        self._began = self.calls, marker, marker._version, None
        try:
            UPDATE.run((self._memory, current), [{"weight": weight}, COPIED], self._grouping)  # type: ignore[arg-type]
        except Changed:
            self._track()
            self._apply(weight)

    def _advance(self) -> None:
        """Counts the call."""
        raise NotImplementedError

    def _other(self, source: Any) -> Operand:
        """Another model's frozen weights may differ from this one's, so they need an average too."""
        operand = self._operand(source)
        if self._frozen and self._cached.get("other") != operand.table.stamp:
            layout, pointers = operand.check(), operand.table.pointers
            self._memory.layout.pair(layout)
            found = ((tensor, layout.find(name)) for name, tensor in self._frozen.part.named.items())
            woken = {id(own) for own, at in found if at is not None and pointers[at] != local(own).data_ptr()}
            if woken:
                self._track(woken)
            self._cached["other"] = operand.table.stamp
        return operand

    def _operand(self, other: Any, written: bool = False) -> Operand:
        skipped = getattr(self._whole_model, "skipped", None)
        if isinstance(other, nn.Module) and skipped:
            (live := Live(other)).check()
            return live
        if isinstance(other, Mapping) and skipped:
            other = {name: value for name, value in other.items() if name not in skipped}
        return complete(other, written)

    # Using the average

    def _derive(self) -> None:
        """Gives the averaged weights their own singular vectors. Updates copy the model's, which costs nothing."""
        if self._spectral and self._cached.get("derived") != self._marker._version:
            model = self._whole_model
            values = self._spectral.recomputed(kinds.reader(self._memory, model), kinds.reader(model))
            kinds.write(self._memory, values)
            self._cached["derived"] = self._marker._version

    def _keep_derived(self) -> None:
        """A Snapshot that `weights` gave out has to stay right, for as long as it is held."""
        held: Callable[[], Any] | None = self._cached.get("held")
        if held and held() is not None:
            self._derive()

    def _settled(self) -> Owned:
        self._refresh(thorough=True)
        self._derive()
        return self._memory

    def _average(self) -> Owned:
        return self._settled()

    @property
    def weights(self) -> Snapshot:
        """The average itself, not a copy. It leaves out weights that have stayed frozen."""
        memory = self._average()
        if self._spectral:
            snapshot = self._cached["held"]() if "held" in self._cached else None
            snapshot = snapshot_of(memory) if snapshot is None else snapshot
            self._cached["held"] = weakref.ref(snapshot)
            return snapshot
        if "weights" not in self._cached:
            self._cached["weights"] = snapshot_of(memory)
        return self._cached["weights"]

    def _parts(self) -> Parts:
        """Call it after `_settled`, which checks the averaged model."""
        parts, model = self._cached.get("parts"), self._whole_model
        if model is not self._model or opened:
            model.check()
        if parts is None or parts.table is not model.table:
            written = pinned_part(self._current, tuple(range(len(self._current.check().segments))))
            parts = self._cached["parts"] = Parts(model, written, self._device)
        return parts

    @contextmanager
    def applied(self) -> Iterator[Any]:
        """Within the block the model holds the average. Then it is as it was, also after an exception."""
        yield from lending(self._average(), self._parts(), self._source, self, self._overlook_writes)

    def _overlook_writes(self) -> None:
        if self._frozen and self._frozen.stirred():
            self._frozen.accept()

    def copy_to(self, other: Any = None) -> None:
        """Writes the average, with the model's frozen weights, into another model, or into its own."""
        memory = self._average()
        own = other is None or other is self._source or other is self._module
        target = self._current if own else self._operand(other, written=True)
        layout = target.check()

        def split() -> list[tuple[int, ...]]:
            entries = layout.pair(memory.layout, lacking=True)
            return [tuple(i for i, entry in enumerate(entries) if (entry < 0) == lacks) for lacks in (False, True)]

        averaged, frozen = layout.derived(("averaged in", memory.layout), split)
        quantized = [] if own else self._quantized_in(other, target)
        packed = [] if own else self._packed_in(target)
        if frozen:
            copy(target.subset(frozen), self._whole_model)
        if averaged:
            copy(target.subset(averaged) if frozen else target, memory)
        for theirs, ours in quantized:
            theirs.detach().copy_(ours.detach())
        for layer, source in packed:
            layer.load_state_dict(source.state_dict())

    def _packed_in(self, target: Operand) -> list[tuple[nn.Module, nn.Module]]:
        """Each packed layer of another model, with this model's."""
        ours, theirs = kinds.packed_layers(self._whole_model), kinds.packed_layers(target)
        for name, layer in theirs.items():
            if type(layer) is not type(ours.get(name)) or _sizes(layer) != _sizes(ours[name]):
                raise ValueError(f"{name!r} is quantized differently in the two models. Copy first, and then quantize.")
        return [(layer, ours[name]) for name, layer in theirs.items()]

    def _quantized_in(self, other: Any, target: Operand) -> list[tuple[Tensor, Tensor]]:
        """Another model's version of each weight that no kernel reads, with this model's."""
        ours = getattr(self._whole_model, "skipped", {})
        if not ours:
            return []
        theirs = other if isinstance(other, Mapping) else getattr(target, "skipped", {})
        theirs = {plain_name(name): value for name, value in theirs.items()}
        pairs = {name: (theirs[plain_name(name)], ours[name]) for name in ours if plain_name(name) in theirs}
        for name, (first, second) in pairs.items():
            if (first.shape, first.dtype) != (second.shape, second.dtype):
                raise ValueError(f"{name!r} is quantized differently in the two models.")
        return list(pairs.values())

    # Saving

    def _progress(self) -> dict[str, Any]:
        """What a resumed run needs besides the average. An option that is not in use has no key."""
        return {"calls": self.calls, "every": self.every} | ({"start": self.start} if self.start else {})

    def _checked_progress(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes that a state dict gives. A missing key raises KeyError."""
        progress = {"calls": state["calls"], "every": state["every"], "start": state.get("start", 0)}
        for key, value in progress.items():
            require_count(key, value, int(key == "every"))
        return progress

    def state_dict(self) -> dict[str, Any]:
        """The average, as views. Inside `applied()` it also holds the model's own values, under "raw"."""
        weights = snapshot_of(self._settled()).state_dict()
        frozen = list(self._frozen.part.layout.names) if self._frozen else []
        state = {"format": self._format.number, "weights": weights, "frozen": frozen, **self._progress()}
        for aside in reversed(self._asides() if opened else []):
            positions = aside.parts.positions
            named = aside.named if aside.parts.model is self._whole_model else self._whole_model.named
            own = {name: aside.own.view(positions[id(each)]) for name, each in named.items() if id(each) in positions}
            state["raw"] = state.get("raw", {}) | own
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the model first. If the state was saved inside `applied()`, this gives it its own values back."""
        self._require_own_weights()
        try:
            state = self._format.opened(state) | {"format": state["format"]}
            progress, weights, names = self._checked_progress(state), state["weights"], state["frozen"]
        except KeyError as missing:
            raise ValueError(f"This is not the state dict of an {type(self).__name__}: it has no {missing}.") from None
        model, whole = self._model, self._whole_model
        model.check(), whole.check()
        saved, raw = self._operand(weights), self._operand(state.get("raw", {}))
        own = whole.subset(tuple(sorted(set(raw.layout.pair(whole.layout))))) if raw.layout.segments else None
        present, frozen = set(saved.layout.pair(model.layout)), set(map(model.layout.find, names))
        for index, (segment, tensor) in enumerate(zip(model.layout.segments, model.objects)):
            if index not in present and index not in frozen and (segment.buffer or tensor.requires_grad):
                raise ValueError(f"The state dict has no average of {segment.name!r}. Is it another architecture's?")
        if own is not None:
            copy(own, raw)
        self._track(saved=saved)
        vars(self).update(progress, _began=None)

    def __getstate__(self) -> dict[str, Any]:
        if opened and self._asides():
            raise RuntimeError("A copy made inside applied() would lose the model's own weights. Save state_dict().")
        memory = snapshot_of(self._settled())
        state = {key: value for key, value in vars(self).items() if key not in self._transient}
        # A stored FlatParams does not refer to its module, so its average cannot either.
        lineage = tuple(self._lineage) if self._lineage and self._source is self._module else None
        return state | {"_memory": memory, "_lineage": lineage}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lineage = Lineage(*state["_lineage"]) if state.get("_lineage") else None
        self._attach(state["_memory"]._whole)
