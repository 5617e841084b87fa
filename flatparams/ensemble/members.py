"""An ensemble's models as they are at one moment, checked to have the same tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .. import _runtime
from ..memory import modules
from ..memory.layout import Layout
from ..memory.operand import Borrowed, Operand, table_of

requires_grad = operator.attrgetter("requires_grad")


def _require_same_tensors(first: Layout, other: Layout, member: int) -> None:
    for own, theirs, holder, lacker in ((first, other, 0, member), (other, first, member, 0)):
        for name in own.positions:
            if theirs.find(name) is None:
                raise ValueError(f"Member {holder} has {name!r} and member {lacker} does not. Is it another model?")
    for index, segment in enumerate(first.segments):
        if {other.find(name) for name in (segment.name, *segment.aliases)} != {index}:
            raise ValueError(f"{segment.name!r} is tied or ordered differently in members 0 and {member}.")
        for field in ("shape", "dtype", "device"):
            own, theirs = getattr(segment, field), getattr(other.segments[index], field)
            if own != theirs:
                raise ValueError(f"{segment.name!r} has {field} {own} in member 0 and {theirs} in member {member}.")
        if segment.buffer != other.segments[index].buffer:
            raise ValueError(f"{segment.name!r} is a parameter in only one of members 0 and {member}.")


def require_unwritten(tensors: tuple[Tensor, ...], writes: int) -> None:
    """Autograd's own check is on views with other version counters, or takes a microsecond for each tensor."""
    if _runtime.writes(tensors) != writes:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            "a member's weights were written after the ensemble's forward. Call backward() before changing them."
        )


def fixed_table(layout: Layout, pointers: Sequence[int], watchers: Iterable[Tensor] = ()) -> _runtime.Table:
    """A table that the runtime takes on trust. A write through it bumps the versions of `watchers` alone."""
    return _runtime.Table(layout.forms, _runtime.Offsets([0] * len(pointers), pointers), [0], list(watchers))


class _Checked(Operand):
    """One member's tensors, for a kernel to read once `Members.holds` has vouched for all of them."""

    def __init__(self, source: Borrowed) -> None:
        self.layout, self.objects = source.layout, source.objects
        self.table = fixed_table(source.layout, source.table.pointers)

    def tensors(self) -> Sequence[Any]:
        return self.objects


class Members:
    """`weights` has every member's version of the first weight, then of the second, and so on."""

    def __init__(self, container: nn.ModuleList) -> None:
        models = tuple(container)
        if not models:
            raise ValueError("An Ensemble needs at least one member.")
        self.container, self.models, self.count = container, models, len(models)
        live = tuple(map(modules.whole, models))
        self.layout = layout = live[0].check()
        for member, operand in enumerate(live):
            if operand.check() is not layout:
                _require_same_tensors(layout, operand.layout, member)
        if not layout.weights:
            raise ValueError("The members have no parameters.")
        layout.require_whole("Ensemble")
        self.operands, self.last = tuple(map(_Checked, live)), live[-1]
        self.names = tuple(layout.names[index] for index in layout.weights)
        self.weights = tuple(operand.objects[index] for index in layout.weights for operand in self.operands)
        self.watched = self.weights  # all the tensors through which they can be written
        # One table, since the runtime prefetches within a table, and a small member's is too short for that.
        everything = Layout.of(chain.from_iterable(operand.layout.segments for operand in live))
        tensors = list(chain.from_iterable(operand.objects for operand in live))
        self._table = table_of(everything, tensors, modules.Contents(container).guard)
        self._memory = table_of(everything, tensors)
        self._table.refresh()
        self._memory.refresh()
        owners: dict[int, int] = {}
        for position, weight in enumerate(self.weights):
            if (earlier := owners.setdefault(id(weight), position)) != position:
                raise ValueError(
                    f"Members {earlier % self.count} and {position % self.count} share the parameter "
                    f"{self.names[position // self.count]!r}. Each needs its own: use copy.deepcopy."
                )

    def versions(self, index: int) -> tuple[Tensor, ...]:
        """Every member's version of one weight."""
        return self.weights[index * self.count : (index + 1) * self.count]

    def trained(self) -> tuple[Tensor, ...]:
        """All the weights, unless every one is frozen. Autograd spends time on each that it is given."""
        return self.weights if any(map(requires_grad, self.weights)) else ()

    def holds(self) -> bool:
        """Whether every name of every member still points to the same tensor and memory."""
        return self._table.refresh()

    def unmoved(self) -> bool:
        """Whether the same tensors lie in the same memory, whatever the names point to."""
        return self._memory.refresh()

    def listed(self, names: Iterable[str], tensors: Iterable[Tensor]) -> Borrowed:
        """Tensors in the order of `weights`, as one operand."""
        return Borrowed(dict(zip((f"{k}.{name}" for name in names for k in range(self.count)), tensors)))
