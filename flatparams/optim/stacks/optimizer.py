"""What any of our optimizers becomes when its parameters are those of `ens.stacked`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...compat import wrappers
from ...compat.dynamo import untraced
from ...ensemble.stacked import Stacked, one_of, stack_of
from ...model.each import Each
from .. import coded, loading
from ..description import widened
from ..groups import known_names, members
from ..norms import Norms
from ..stepping import Stepping
from . import values
from .runs import Coupled, Runs, copy_of, parts_of, settings

# These decide what state there is or how a step runs, as do the hyperparameters that an `fp.state` takes.
_COMMON = ("capturable", "skip_nonfinite")
_FORWARDED = ("train", "eval")

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


@untraced
class OnStack(_Base):
    """Comes before an optimizer's own class, `_kind`. Its state has the members along the first axis."""

    _stacks: list[Stacked]
    _runs: Runs | None = None
    _apart = False  # whether a step has shown that each member needs a run of its own
    _stepped = False
    _norms: Norms | None = None

    @property
    def _count(self) -> int:
        return len(self._stacks[0]._ensemble)

    @property
    def _progress(self) -> set[str]:
        """The keys of its groups that may hold state."""
        return {*self._shared, *self._other_options()}

    def _check(self, group: Mapping[str, Any]) -> None:
        for parameter in group["params"]:
            stack = stack_of(parameter)
            if stack is None or len(parameter) != self._count:
                raise ValueError(
                    f"This optimizer trains a stack of {self._count} members, each as a model of its own, and a "
                    f"parameter of shape {tuple(parameter.shape)} is not part of one. Give that to another optimizer."
                )
            if stack not in self._stacks:
                self._stacks.append(stack)
        varying = [key for key, value in settings(group).items() if values.varies(value)]
        for key in {*_COMMON, *self._description.options}.intersection(varying):
            raise ValueError(f"{key} cannot be an fp.each: the members share the form of their state and their step.")
        self._refuse_skipped_emas(group)
        one = {**group, "params": list(map(one_of, group["params"]))}
        for member in range(self._count if varying else 1):
            super()._check(one | {key: values.pick(group[key], member, self._count) for key in varying})

    def _refuse_skipped_emas(self, group: Mapping[str, Any]) -> None:
        if self._emas and group.get("skip_nonfinite"):
            raise ValueError(
                "On ens.stacked, skip_nonfinite skips one member, and an average has one count for all of them. "
                "Leave out ema=, and call ema.update() after each step."
            )

    def _current(self, follows_backward: bool = False) -> Runs:
        for stack in self._stacks:
            # The forward looked at the members' names. As in torch, a layer replaced since then misses this step.
            if not (
                follows_backward and stack._batched and stack._batched.members.unmoved() and stack._table.refresh()
            ):
                stack._linked()
        self._model.keep_up(self)
        runs = self._runs
        if runs is None or runs.apart < self._apart or not runs.follow(self):
            self._runs = None
            own = self._kind._step is Stepping._step and self._kind._update is Stepping._update
            runs = self._runs = Runs(self, bool(self._apart or not own or self._shared or self.rule.fallback))
        return runs

    def _on_each(self, name: str) -> None:
        runs = self._current()
        try:
            for copy in runs.copies:
                getattr(copy, name)()
        finally:
            runs.finish()

    def _create_state(self) -> None:
        self._on_each("_create_state")

    # Stepping

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.state and wrappers.called_to_create_state():
            return self._create_state()
        # An optimizer that evaluates the closure itself steps all the runs at once.
        evaluates = getattr(self._kind, "_step_runs", None)
        loss = None
        if closure is not None and not evaluates:
            with torch.enable_grad():
                loss = closure()
        weights = [ema._next_weight() for ema in self._emas]
        if weights:
            self._refuse_skipped_emas({"skip_nonfinite": self.skip_nonfinite})
        for stack in () if evaluates else self._stacks:
            if stack._arrivals:
                stack._arrivals.require_no_strays()
        runs = self._current(follows_backward=not evaluates)
        try:
            if evaluates:
                loss = evaluates(self, runs.copies, closure)
            else:
                self._move(runs)
        finally:
            (self._runs or runs).finish()
        self._stepped = True
        for ema, weight in zip(self._emas, weights):
            ema._apply(weight)
            ema._advance()
        return loss

    def _absent(self) -> dict[Tensor, frozenset[int]]:
        return {leaf: members for stack in self._stacks for leaf, members in stack._arrivals.absent().items()}

    def _move(self, runs: Runs) -> None:
        skips, absent = self.skip_nonfinite, self._absent()
        measures = skips or self._measures or self._clips
        if measures or not runs.apart:
            runs.gradients.take(absent)
        self._norms = norms = runs.norms() if measures else None
        try:
            if runs.gradients.unusual and not runs.apart:
                raise Coupled
            self.result = runs.step_apart(absent) if runs.apart else runs.step_together(norms)
        except Coupled:
            self._apart = True
            return self._move(self._current())
        if skips and norms is not None:
            self._count_skip(~norms.whole.isfinite())

    @property
    def _clips(self) -> bool:
        return any(group.get("max_grad_norm") is not None for group in self.param_groups)

    def backward_step(self, loss: Tensor, *, scaler: Any = None) -> None:
        """The three calls in turn. A stack's gradients are all kept until the step."""
        if scaler is None:
            loss.backward()
            self.step()
        else:
            scaler.scale(loss).backward()
            scaler.step(self)
        self.zero_grad()

    @property
    def grad_norm(self) -> Tensor | None:
        """As for one model, with a value for each member."""
        if not self._stepped:
            self._measures = True
            return None
        if hasattr(self._kind, "_step_runs"):
            found: list[Any] = [copy.grad_norm for copy in self._runs.copies] if self._runs else [None]
            return None if any(norm is None for norm in found) else torch.stack(found)
        self._measures, parameters = True, members(self.param_groups)
        if self._norms is None:
            if all(parameter.grad is None for parameter in parameters):
                return None
            runs = self._current()
            runs.gradients.take({})
            self._norms = runs.norms()
            runs.gradients.release()
        return self._norms.clipped.to(widened(parameters[0].dtype), copy=True)

    @property
    def skipped(self) -> Tensor:
        """How many of each member's steps `skip_nonfinite` has skipped."""
        return (
            torch.zeros(self._count, dtype=torch.int64, device="cpu")
            if self._skipped is None
            else self._skipped.clone()
        )

    # Saving

    def state_dict(self) -> dict[str, Any]:
        self._model.keep_up(self)
        saved = inspect.unwrap(torch.optim.Optimizer.state_dict)(self)
        coded.record_shapes(self.param_groups, saved, stacked=True)
        skipped = {"skipped": Each(self.skipped.tolist())} if self.skip_nonfinite else {}
        for group in saved["param_groups"]:
            group.update({key: values.as_numbers(value) for key, value in group.items()} | skipped)
        return saved | {loading.ABOUT: loading.about(self)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state dict, or that of torch's optimizer on the same stack. Each member's part is checked."""
        if not {"state", "param_groups"} <= state_dict.keys():
            return super().load_state_dict(state_dict)
        self._model.keep_up(self)
        count, names, groups = self._count, known_names(self), state_dict["param_groups"]
        parts = {parameter: parts_of(parameter) for parameter in members(self.param_groups)}
        rows = {
            number: {key: values.rows(key, value, count) for key, value in entry.items()}
            for number, entry in state_dict["state"].items()
        }

        def picked(group: Mapping[str, Any], member: int) -> dict[str, Any]:
            return {key: values.pick(value, member, count) for key, value in group.items()}

        loaded = []
        for k in range(count):
            own = [picked(settings(g), k) | {"params": [parts[p][k] for p in g["params"]]} for g in self.param_groups]
            copy = copy_of(self, own, {parts[p][k]: names[p] for p in parts if p in names})
            state = {number: {key: each[k] for key, each in entry.items()} for number, entry in rows.items()}
            part = {**state_dict, "state": state, "param_groups": [picked(group, k) for group in groups]}
            loaded.append(loading.load(copy, part, False))
        bare = [{key: value for key, value in group.items() if key != "skipped"} for group in groups]
        super().load_state_dict({**state_dict, "state": {}, "param_groups": bare})
        self._skipped = torch.tensor([each.skipped for each in loaded], device="cpu")
        for parameter, own_parts in parts.items():
            entries = [each.state.pop(part, {}) for each, part in zip(loaded, own_parts)]
            if entries[0]:
                self.state[parameter] = {key: values.stack([entry[key] for entry in entries]) for key in entries[0]}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stacks": self._stacks}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._kind,), self.__getstate__()


@functools.cache
def _on_stack(kind: type) -> type:
    own = {name: functools.partialmethod(OnStack._on_each, name) for name in _FORWARDED if hasattr(kind, name)}
    return type(kind.__name__, (OnStack, kind), own | {"_kind": kind, "__module__": kind.__module__})


def _blank(kind: type) -> Any:
    return object.__new__(_on_stack(kind))


def adopt(optimizer: Any) -> None:
    """Called by each optimizer once it has its parameters. Its class gains `OnStack` if any of them is stacked."""
    if stack := next(filter(None, map(stack_of, members(optimizer.param_groups))), None):
        kind: Any = getattr(optimizer, "_kind", type(optimizer))
        optimizer.__class__, optimizer._stacks = _on_stack(kind), [stack]
