"""How an optimizer updates an average in the kernel of its step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..compat.dynamo import untraced
from ..memory.layout import Layout
from ..memory.operand import Borrowed
from ..memory.owned import Owned
from .following import grouping_of, new_marker
from .lineage import pinned_part
from .tracked import COPIED, UPDATE, Tracked


class _Fused(Owned):
    """It follows a parameter that was resized or cast in place, which only the step's own check finds."""

    split: Callable[[], Any]

    def check(self) -> Layout:
        split = self.split()
        if split is not None and split.table is not split.parameters.table:
            split.divide()
        return self.layout


class Split:
    """An average's tensors: those that an optimizer's kernel updates, under the optimizer's names, and the rest."""

    def __init__(self, average: Fusable, parameters: Borrowed) -> None:
        self.average: Callable[[], Any] = weakref.ref(average)
        self.parameters, self.fused = parameters, object.__new__(_Fused)
        self.fused.split = weakref.ref(self)
        if "marker" not in vars(parameters):
            vars(parameters)["marker"] = new_marker(parameters)
        self.stepped = vars(parameters)["marker"]
        self.before_rest: int | None = None  # the version of the average's marker
        self.divide()

    def divide(self) -> None:
        average, parameters = self.average(), self.parameters
        average._refresh(thorough=True)
        memory, model = average._memory, average._current
        names = dict(zip(map(id, parameters.objects), parameters.layout.names))
        fused = {at: names[id(each)] for at, each in enumerate(model.objects) if id(each) in names}
        fused = {at: name for at, name in fused.items() if at not in average._copied}
        rest = tuple(at for at in range(len(model.objects)) if at not in fused)
        vars(self.fused).update(vars(memory.subset(tuple(fused), tuple(fused.values()))))
        self.rest = (memory.subset(rest), pinned_part(model, rest)) if rest else None
        copied = {position for position, at in enumerate(rest) if at in average._copied}
        self.grouping = grouping_of(self.rest[0].layout, copied) if self.rest else None
        self.table, self.marker = parameters.table, average._marker

    def update_rest(self, weight: float | None) -> None:
        if self.rest is None or not weight:
            return
        self.before_rest, table = self.marker._version, self.rest[1].table
        try:
            UPDATE.run(self.rest, [{"weight": weight}, COPIED], self.grouping)
        except ValueError:
            if self.rest[1].table is table:
                raise
            # A tensor was resized in place.
            self.divide()
            self.update_rest(weight)


@untraced
class Fusable(Tracked):
    """A step asks for `_next_weight`, runs with `_split`, and calls `_advance`, or on an exception `_interrupted`."""

    _optimizer: Callable[[], Any] | None = None

    def _next_weight(self) -> float | None:
        """The weight of the coming update, or None if it changes nothing."""
        raise NotImplementedError

    def _update(self, weight: float | None, source: Any) -> None:
        if self._optimizer is not None and self._optimizer() is not None:
            raise RuntimeError(
                f"This {type(self).__name__} is updated by its optimizer's step(). "
                "Calling update() too would count each step twice."
            )
        try:
            self._apply(weight, source)
            self._advance()
        except BaseException:
            self._interrupted()
            raise

    @staticmethod
    def fuse(averages: Sequence[Fusable], optimizer: Any) -> None:
        """Hands these averages to an optimizer, which then updates them."""
        for average in averages:
            if not isinstance(average, Fusable):
                raise TypeError(f"ema= takes an fp.EMA, an fp.SWA or a list of them; got {type(average).__name__}.")
        if len(set(averages)) < len(averages):
            raise ValueError("One average is listed twice in ema=.")
        for average in averages:
            earlier = average._optimizer() if average._optimizer else None
            # The earlier one may be about to be deleted, as in `optimizer = AdamW(model, ema=ema)`.
            if earlier is not None and earlier is not optimizer:
                earlier.register_step_pre_hook(average._require_sole)
            average._optimizer = weakref.ref(optimizer)

    def _require_sole(self, optimizer: Any, *_: Any) -> None:
        later = self._optimizer() if self._optimizer else None
        if later is not None and later is not optimizer:
            raise RuntimeError(
                f"This optimizer's ema= was also given to a later {type(later).__name__}, so each step would count "
                "twice. Give it only to the optimizer that steps last, or to none and call its update()."
            )
        self._optimizer = weakref.ref(optimizer)

    def _split(self, parameters: Borrowed) -> Split:
        self._refresh()
        split = self._cached.get("split")
        if split is None or split.table is not parameters.table:
            split = self._cached["split"] = Split(self, parameters)
        split.before_rest = None
        self._began = self.calls, split.stepped, split.stepped._version, split
        return split

    def _interrupted(self) -> None:
        """Completes a call that an exception such as Ctrl-C cut short, if its kernel has run."""
        began, self._began = self._began, None
        if began is None:
            return
        calls, marker, version, split = began
        if calls == self.calls and marker._version != version:
            if split is not None and split.before_rest in (None, split.marker._version):
                split.update_rest(self._next_weight())
            self._advance()

    def _await_verdict(self) -> None:
        """With `skip_nonfinite` on a GPU, the host learns late whether the last step counts."""
        if self._optimizer and (optimizer := self._optimizer()) is not None:
            optimizer._settle()

    @property
    def count(self) -> int:
        """How many updates have entered the average."""
        self._await_verdict()
        return max(self.calls - self.start, 0) // self.every

    def _progress(self) -> dict[str, Any]:
        self._await_verdict()
        return super()._progress()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the model first. If the state was saved inside `applied()`, this gives it its own values back."""
        self._await_verdict()
        super().load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        self._await_verdict()
        return super().__getstate__() | {"_optimizer": None}
