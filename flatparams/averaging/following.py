"""Which of a live model's tensors have an average, and how that is kept up as the model changes."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.dynamo import untraced
from ..execution.planning import Grouping
from ..memory.alias import normal_mode
from ..memory.layout import Layout
from ..memory.operand import Borrowed, Operand
from ..memory.owned import Owned
from ..vectors.vector import widened
from . import kinds
from .aside import copy, opened
from .folding import folded
from .frozen import Frozen, capturing
from .lineage import Held, Lineage, Live, carried_block, pinned_part

_requires_grad = operator.attrgetter("requires_grad")


def new_marker(operand: Any) -> Tensor:
    """A tensor whose version counts the kernels that have written to the operand."""
    with normal_mode():
        operand.watchers.append(marker := torch.empty(0, device="cpu"))
    return marker


def grouping_of(layout: Layout, copied: Collection[int]) -> Grouping | None:
    indices = tuple(int(index in copied) for index in range(len(layout.segments)))
    return layout.derived(("groups", indices), lambda: Grouping(indices)) if any(indices) else None


def _is_merged_into(name: str, lineage: Lineage) -> bool:
    """Whether peft merges adapters into this weight. Unmerging leaves rounding errors, which are no missed update.

    An embedding does not count, since its rows are often edited by hand.
    """
    return "base_layer" in name.split(".") and not isinstance(lineage.owners.get(name), nn.Embedding)


@untraced
class Following:
    """A frozen weight is its own average, so it is left out until it is unfrozen or written to."""

    _source: Any
    _device: torch.device | None
    _lineage: Lineage | None = None
    calls: int

    def _attach(self, memory: Owned) -> None:
        source: Any = self._source
        module: Any = source if isinstance(source, nn.Module) else getattr(source._weights, "module", None)
        self._module = module
        self._model: Borrowed = Live(source) if isinstance(source, nn.Module) else source._whole or source._weights
        # This also has the weights that a FlatParams leaves out.
        self._whole_model = self._model if module is None or module is source else Live(module, lenient=True)
        self._current = self._model  # the tensors that have an average
        self._memory, self._marker = memory, new_marker(memory)
        self._tables: Any = None
        self._held: Held | None = None  # the same, for updates
        self._frozen: Frozen | None = None
        self._began: Any = None  # the calls before the update under way, a marker, its version then, and any Split
        self._cached: dict[str, Any] = {}
        self._copied: Collection[int] = ()
        self._grouping: Grouping | None = None
        self._spectral: kinds.Kinds | None = None

    def _track(self, woken: Collection[int] = (), saved: Operand | None = None) -> None:
        """Gives an average to the buffers, the trainable weights, those that had one, and those with ids in `woken`.

        Each goes on from its predecessor's, or from that of its name in `saved`. The memory follows the model to
        another device, dtype or memory format.
        """
        model, old, frozen = self._model, saved or self._memory, self._frozen
        segments, lineage = model.check().segments, Lineage.of(model)
        earlier = lineage if saved or self._lineage is None else self._lineage
        predecessors = lineage.predecessors(earlier)
        before = frozen.before if frozen and not saved else {}
        calm = frozen and not frozen.stirred(sample=True, whole=True)
        written, missed = frozen.written() if frozen and not (saved or calm) else ({}, [])
        woken = {*woken, *before, *map(id, written.values())}
        everything = self._source is not self._module or not any(map(_requires_grad, model.objects))
        chosen: dict[int, int | None] = {}  # for each of the model's segments that gets an average, its old one
        for index, (segment, tensor) in enumerate(zip(segments, model.objects)):
            names = (segment.name, *segment.aliases)
            entry = old.layout.find(*(names if earlier is lineage else filter(None, map(predecessors.get, names))))
            # An inference tensor counts no writes.
            changes = segment.buffer or tensor.requires_grad or tensor.is_inference()
            if everything or changes or entry is not None or id(tensor) in woken:
                chosen[index] = entry
        layout = Layout.of(segments[index] for index in chosen).fresh(widened, self._device, pinned=True)
        same = layout is old.layout and list(chosen.values()) == list(range(len(chosen)))
        memory = self._memory if layout is self._memory.layout and (same or saved) else Owned.allocate(layout)
        if memory is not old:
            self._fill(memory, old, chosen, before, lineage, earlier)
        others = tuple(index for index in range(len(segments)) if index not in chosen)
        current = pinned_part(model, tuple(chosen)) if others else model
        state: dict[str, Any] = {"_lineage": lineage, "_current": current, "_tables": (model.table, current.table)}
        state["_held"] = Held(current, model.guard or current.guard)
        named = {name: id(model.named[name]) for name in model.keys(others)}
        if not (frozen and calm and named == {name: id(tensor) for name, tensor in frozen.part.named.items()}):
            state["_frozen"] = Frozen(pinned_part(model, others), self._device, layout.numel) if others else None
        state |= {"_memory": memory, "_marker": self._marker if memory is self._memory else new_marker(memory)}
        kept = {key: value for key, value in self._cached.items() if key == "weights" and memory is self._memory}
        vars(self).update(state | self._sorted_out(layout), _cached=kept)
        if missed := [name for name in missed if not _is_merged_into(name, lineage)]:
            raise RuntimeError(
                f"Some elements of the frozen weight {missed[0]!r} were changed through .data, which torch does not "
                "record, so the last updates left it out. Its average now starts from its present value. Write to the "
                "weight itself, under torch.no_grad()."
            )

    def _fill(
        self,
        memory: Owned,
        old: Operand,
        chosen: Mapping[int, int | None],
        before: Mapping[int, Tensor],
        lineage: Lineage,
        earlier: Lineage,
    ) -> None:
        values, blocks, read = {}, [], kinds.reader(old)

        def average(name: str) -> Tensor:
            return earlier.tensors[name].detach() if old.layout.find(name) is None else read(name)

        for segment, (index, entry) in zip(memory.layout.segments, chosen.items()):
            tensor = self._model.objects[index]
            start = before.get(id(tensor), tensor) if entry is None else read(name := old.layout.names[entry])
            if segment.name not in earlier.tensors and not segment.shard:
                whole = folded(segment.name, lineage, earlier, average, self._spectral)
                start = whole if whole is not None and whole.shape == tensor.shape else start
            values[segment.name] = start if start.shape == tensor.shape else tensor
            if start.shape != tensor.shape and entry is not None and not (segment.buffer or segment.shard):
                block = carried_block(start, earlier.tensors.get(name, tensor), tensor, lineage.owners[segment.name])
                blocks += [] if block is None else [(segment.name, block, start)]
        if values:
            copy(memory, Borrowed(values))
        for name, block, start in blocks:
            kinds.reader(memory)(name)[block] = start[block]

    def _sorted_out(self, layout: Layout) -> dict[str, Any]:
        """The attributes that say which tensors an update copies."""
        self._whole_model.check()
        found = kinds.kinds_of(self._whole_model)
        if found is None:
            return {"_copied": (), "_grouping": None, "_spectral": None}
        found = kinds.within(found, layout)
        names = found.from_last(kinds.reader(self._whole_model))
        names += [name for each in found.spectral for name in (each.u, each.v)]
        copied = {index for index in map(layout.find, names) if index is not None}
        return {
            "_copied": copied,
            "_grouping": grouping_of(layout, copied),
            "_spectral": found if found.spectral else None,
        }

    def _refresh(self, thorough: bool = False) -> None:
        """Takes in what has changed about the model. Unless `thorough`, an update follows, which checks its tensors."""
        model, frozen = self._model, self._frozen
        if (model.table, self._current.table) != self._tables:
            changed = True
        elif thorough:
            whole = bool(frozen and frozen.unread and not capturing())
            changed = not model.table.refresh() or bool(frozen and frozen.stirred(frozen.on_host, whole))
        else:
            changed = not (model.guard is None or model.guard.holds()) or bool(frozen and frozen.stirred_at(self.calls))
        if changed and not any(aside.holder is self for aside in opened):
            self._track()
