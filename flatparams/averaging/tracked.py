"""What EMA and SWA share: a kept average of a live model, which can stand in for its weights for a while."""

from __future__ import annotations

import operator
import weakref
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..compat.dynamo import untraced
from ..execution.routine import Routine
from ..memory import modules
from ..memory.layout import Layout
from ..memory.operand import Borrowed, DictOperand, Operand
from ..memory.owned import Owned
from ..memory.shards import local
from ..model.params import FlatParams
from ..vectors import arithmetic, coercion
from ..vectors.vector import Snapshot, like, snapshot_of, widened
from ..versioning import Format

_requires_grad, _version = operator.attrgetter("requires_grad"), operator.attrgetter("_version")
# For each model, its own values at each `applied()` that is open, whichever average that belongs to.
_set_aside: weakref.WeakKeyDictionary[Any, list[Owned]] = weakref.WeakKeyDictionary()


def ema_update(average: Tensor, current: Tensor, *, weight: Tensor) -> None:
    """average <- (1 - weight) * average + weight * current. Infinities stay, where lerp would make them NaN."""
    blended = torch.where((current - average).isfinite(), average.lerp(current, weight), average + current)
    average.copy_(torch.where(weight == 1, current, blended))


UPDATE = Routine(ema_update, integers_from=1, rounding="nearest")


def _copy(target: Operand, source: Operand) -> None:
    arithmetic.COPY.run((target, source), arithmetic.NO_NUMBERS)


def _part(whole: Operand, layout: Layout) -> Operand:
    """The tensors of `whole` that `layout` names."""
    entries = tuple(sorted(set(layout.pair(whole.check()))))
    return whole if len(entries) == len(whole.layout.segments) else whole.subset(entries)


def require_count(name: str, value: Any, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name}={value!r} is not an integer of at least {least}.")


def require_uncaptured(what: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{what} changes from call to call, and a CUDA graph would repeat one. Update outside it.")


@untraced
class Tracked:
    """A frozen weight is its own average, so it is left out until it is unfrozen or written to."""

    _format: ClassVar[Format]

    def __init__(self, model: Any, device: Any, every: int) -> None:
        if not isinstance(model, (nn.Module, FlatParams)):
            raise TypeError(f"{type(self).__name__} takes a module or a FlatParams; got {type(model).__name__}.")
        require_count("every", every, 1)
        self._source, self.every, self.calls = model, every, 0
        self._device = None if device is None else torch.empty(0, device=device).device
        self._attach(Owned.allocate(Layout.of(())))
        self._refresh()

    def _attach(self, memory: Owned) -> None:
        source = self._source
        self._module = source if isinstance(source, nn.Module) else getattr(source._weights, "module", None)
        self._raw = _set_aside.setdefault(source._weights if self._module is None else self._module, [])
        self._memory = memory
        self._cached: dict[str, Any] = {}
        self._table: Any = None
        self._frozen: dict[str, Tensor] = {}
        self._versions: list[int] = []

    @property
    def count(self) -> int:
        """How many updates have changed the average."""
        return self.calls // self.every

    # Which tensors have an average

    @property
    def _model(self) -> Borrowed:
        source = self._source
        return modules.whole(source) if isinstance(source, nn.Module) else source._whole or source._weights

    @property
    def _whole_model(self) -> Borrowed:
        """Also the weights that a FlatParams leaves out."""
        return self._model if self._module is None else modules.whole(self._module)

    def _track(self, names: Collection[str], old: Operand) -> None:
        """Gives an average to the buffers, the trainable weights, `names` and all in `old`, which has their values.

        The memory follows the model to another device, dtype or memory format.
        """
        model = self._model
        segments = model.check().segments
        kept = set(old.layout.pair(model.layout))
        everything = self._source is not self._module or not any(map(_requires_grad, model.objects))
        chosen, frozen = [], {}
        for index, (segment, tensor) in enumerate(zip(segments, model.objects)):
            # An inference tensor counts no writes.
            changes = segment.buffer or tensor.requires_grad or tensor.is_inference()
            if everything or changes or index in kept or segment.name in names:
                chosen.append(segment)
            else:
                frozen[segment.name] = tensor
        layout = Layout.of(chosen).fresh(widened, self._device, pinned=True)
        memory = self._memory if layout is self._memory.layout else Owned.allocate(layout)
        if memory is not old:
            averaged = {index for index, entry in enumerate(layout.pair(model.layout)) if entry in kept}
            fresh = set(range(len(chosen))) - averaged
            for indices, source in ((averaged, old), (fresh, model)):
                if indices:
                    _copy(memory.subset(tuple(sorted(indices))), source)
        if memory is not self._memory:
            self._memory, self._cached = memory, {}
        self._frozen, self._versions, self._table = frozen, list(map(_version, frozen.values())), model.table

    def _refresh(self) -> Borrowed:
        """Returns the model, having taken in what has changed about it."""
        model, frozen = self._model, self._frozen.values()
        if (
            model.table is not self._table
            or not (model.guard is None or model.guard.holds())
            or (frozen and (any(map(_requires_grad, frozen)) or list(map(_version, frozen)) != self._versions))
        ):
            changed = zip(self._frozen.items(), self._versions)
            self._track({name for (name, tensor), version in changed if tensor._version != version}, self._memory)
        return model

    # Updating

    def _require_own_weights(self) -> None:
        if self._raw:
            raise RuntimeError("The model holds an average inside applied(), so it cannot be updated or trained there.")

    def _apply(self, weight: float | None, source: Any = None) -> None:
        """Moves the average by `weight` of the way to the model, or to `source`."""
        if weight:
            model = self._refresh()
            current = model if source is None else self._other(source)
            UPDATE.run((self._memory, current), [{"weight": weight}])

    def _other(self, source: Any) -> Operand:
        """Another model's frozen weights may differ from this one's, so they need an average too."""
        operand = coercion.source(source)
        if self._frozen and self._cached.get("other") != (operand.table.stamp, self._table):
            layout, pointers = operand.check(), operand.table.pointers
            self._memory.layout.pair(layout)
            found = ((name, tensor, layout.find(name)) for name, tensor in self._frozen.items())
            names = {name for name, own, at in found if at is not None and pointers[at] != local(own).data_ptr()}
            if names:
                self._track(names, self._memory)
            self._cached["other"] = operand.table.stamp, self._table
        return operand

    # Using the average

    def _average(self) -> Owned:
        self._refresh()
        return self._memory

    @property
    def weights(self) -> Snapshot:
        """The average itself, not a copy. It leaves out weights that have stayed frozen."""
        memory = self._average()
        if "weights" not in self._cached:
            self._cached["weights"] = snapshot_of(memory)
        return self._cached["weights"]

    def _tracked_part(self) -> Operand:
        """The model's tensors that have an average."""
        model = self._model
        model.check()
        if self._cached.get("part", (None,))[0] is not model.table:
            self._cached["part"] = model.table, _part(model, self._memory.layout)
        return self._cached["part"][1]

    @contextmanager
    def applied(self) -> Iterator[Any]:
        """Within the block the model holds the average. Then its own values come back, also on an exception."""
        memory, part = self._average(), self._tracked_part()
        raw = Owned.allocate(like(part.check(), device=self._device, pinned=True))
        _copy(raw, part)
        self._raw.append(raw)
        try:
            _copy(part, memory)
            yield self._source
        finally:
            # If the model has changed so that this fails, state_dict() still has its values.
            _copy(part, raw)
            self._raw.remove(raw)

    def copy_to(self, other: Any = None) -> None:
        """Writes the average, with the model's frozen weights, into another model, or into its own."""
        memory = self._average()
        own = other is None or other is self._source or other is self._module
        target = self._tracked_part() if own else coercion.source(other)
        layout = target.check()

        def split() -> list[tuple[int, ...]]:
            entries = layout.pair(memory.layout, lacking=True)
            return [tuple(i for i, entry in enumerate(entries) if (entry < 0) == lacks) for lacks in (False, True)]

        averaged, frozen = layout.derived(("averaged in", memory.layout), split)
        if frozen:
            _copy(target.subset(frozen), self._whole_model)
        if averaged:
            _copy(target.subset(averaged) if frozen else target, memory)

    # Saving

    def _progress(self) -> dict[str, Any]:
        """The attributes, besides the average, that a resumed run needs."""
        return {"calls": self.calls, "every": self.every}

    def _checked_progress(self, state: Mapping[str, Any]) -> dict[str, Any]:
        require_count("calls", state["calls"], 0)
        require_count("every", state["every"], 1)
        return {key: state[key] for key in self._progress()}

    def state_dict(self) -> dict[str, Any]:
        """The average, as views. Inside `applied()` it also holds the model's own values, under "raw"."""
        self._refresh()
        weights = snapshot_of(self._memory).state_dict()
        state = {"format": self._format.number, "weights": weights, "frozen": list(self._frozen), **self._progress()}
        if self._raw:
            state["raw"] = dict(ChainMap(*(snapshot_of(raw).state_dict() for raw in self._raw)))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the model first. If the state was saved inside `applied()`, this gives it its own values back."""
        self._require_own_weights()
        if missing := {"format", "weights", "frozen", *self._progress()} - state.keys():
            raise ValueError(f"This is not the state dict of an {type(self).__name__}: it has no {min(missing)!r}.")
        state = self._format.opened(state)
        progress, saved, model = self._checked_progress(state), DictOperand(state["weights"]), self._model
        raw = DictOperand(state.get("raw", {}))
        own = _part(self._whole_model, raw.layout) if raw.layout.segments else None
        present, frozen = set(saved.layout.pair(model.check())), set(map(model.layout.find, state["frozen"]))
        for index, (segment, tensor) in enumerate(zip(model.layout.segments, model.objects)):
            if index not in present and index not in frozen and (segment.buffer or tensor.requires_grad):
                raise ValueError(f"The state dict has no average of {segment.name!r}. Is it another architecture's?")
        self._track((), saved)
        if own is not None:
            _copy(own, raw)
            self._versions = list(map(_version, self._frozen.values()))
        vars(self).update(progress)

    def __getstate__(self) -> dict[str, Any]:
        if self._raw:
            raise RuntimeError("A copy made inside applied() would lose the model's own weights. Save state_dict().")
        self._refresh()
        transient = ("_module", "_raw", "_cached", "_table", "_frozen", "_versions")
        state = {key: value for key, value in vars(self).items() if key not in transient}
        return state | {"_memory": snapshot_of(self._memory)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(state["_memory"]._whole)
