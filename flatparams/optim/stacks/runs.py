"""The members' runs: copies of an optimizer that step views of the stack, and follow its groups and state.

Where a rule treats each parameter by itself, one copy steps all members in one kernel. Where it has totals or shared
values, or keeps progress in its groups, each member has a copy.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _runtime
from ...compat.optimizers import holds_hooks
from ...ensemble.members import fixed_table
from ...memory.alias import normal_mode
from ...memory.layout import Layout
from ...memory.operand import Borrowed
from ...model.gradient import assign
from ...tracing.trace import Spread
from ...vectors.vector import Vector
from .. import streams
from ..bound import Bound
from ..following import Followed, Names
from ..groups import members
from ..norms import Norms
from ..step import Partial
from ..stepping import MustWait
from . import values
from .gradients import Sliced

_LISTS = ("params", "param_names")


class Coupled(Exception):
    """The rule takes a total, which one kernel would take over all the members. Nothing has been written."""


def settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _LISTS}


def copy_of(optimizer: Any, groups: list[dict[str, Any]], names: Names) -> Any:
    """An ordinary optimizer of the same class, on other tensors."""
    twin = object.__new__(optimizer._kind)
    own: dict[str, Any] = {
        key: collections.OrderedDict() if holds_hooks(key) else value for key, value in vars(optimizer).items()
    }
    for key in ("step", "_runs", "_measures", "_skipped", "_evaluations"):
        own.pop(key, None)
    vars(twin).update(own, param_groups=groups, state=collections.defaultdict(dict), _given_rule=optimizer.rule)
    twin._model, twin._emas = Followed(None, names, {}, False), ()
    twin._prepare()
    twin._description = optimizer._description
    return twin


def parts_of(parameter: Tensor) -> list[Tensor]:
    with normal_mode():
        parts = [part.data.requires_grad_(parameter.requires_grad) for part in parameter.data.unbind()]
    for part in parts:
        part.grad_dtype = parameter.grad_dtype
    return parts


class _Group:
    """One of the optimizer's groups, and its copies: one for each member, or one for all if they are alike."""

    def __init__(self, group: dict[str, Any], apart: bool, count: int) -> None:
        self.group, self.count, self.known = group, count, dict[str, Any]()
        apart = apart or any(map(values.varies, settings(group).values()))
        self.copies: list[dict[str, Any]] = [{"params": []} for _ in range(count if apart else 1)]
        self.sent: list[dict[str, Any]] = [{} for _ in self.copies]

    def send(self) -> bool:
        """Passes on what a scheduler or a user has changed. Returns False if that needs a copy for each member."""
        now = settings(self.group)
        changed = {key: value for key, value in now.items() if key not in self.known or self.known[key] is not value}
        varying = {key: value for key, value in changed.items() if values.varies(value)}
        if varying and len(self.copies) < self.count:
            return False
        for member, (copy, sent) in enumerate(zip(self.copies, self.sent)):
            own = changed | {key: values.pick(value, member, self.count) for key, value in varying.items()}
            copy.update(own)
            sent.update(own)
        self.known = now
        return True

    def receive(self) -> None:
        """Takes back what the optimizer itself keeps in its groups."""
        pairs = list(zip(self.copies, self.sent))
        changed = {key for copy, sent in pairs for key, value in copy.items() if sent.get(key, sent) is not value}
        for key in changed - {"params"}:
            found = [copy.get(key) for copy in self.copies]
            self.group[key] = self.known[key] = values.joined(found) if len(found) == self.count else found[0]
            for sent, value in zip(self.sent, found):
                sent[key] = value


class Runs:
    def __init__(self, optimizer: Any, apart: bool) -> None:
        self.state, self.param_groups, self.apart = optimizer.state, optimizer.param_groups, apart
        self.parameters = parameters = members(self.param_groups)
        self.count = count = len(parameters[0])
        self.parts = {parameter: parts_of(parameter) for parameter in parameters}
        names = optimizer._names_of(parameters)
        named = {f"{k}.{name}": self.parts[p][k] for k in range(count) for name, p in zip(names, parameters)}
        stacks = Borrowed(dict(zip(names, parameters)))
        if stacks.layout.narrow:
            streams.choose(self.param_groups, optimizer._lone)
        self.gradients = Sliced(stacks, Borrowed(named).layout, count)
        self.groups = [_Group(group, apart, count) for group in self.param_groups]
        for each in self.groups:
            each.send()
            for copy, k in zip(itertools.cycle(each.copies), range(count)):
                copy["params"] += [self.parts[parameter][k] for parameter in each.group["params"]]
        known = {part: [name] for name, part in named.items()}
        lists = [[each.copies[k] for each in self.groups] for k in range(count)] if apart else None
        lists = lists or [[copy for each in self.groups for copy in each.copies]]
        self.copies = [copy_of(optimizer, own, {p: known[p] for p in members(own)}) for own in lists]
        self.copies[0]._partial = not apart
        self._hand_out_state()
        written = itertools.chain.from_iterable(stack._reached_by(parameters) for stack in optimizer._stacks)
        self.watchers = fixed_table(Layout.of(()), [], written)
        self._guards: list[Any] = [None] * len(self.copies)
        self._bound: Bound | None = None
        self._trusted: _runtime.Guard | None = None
        self._watch_groups()
        tensors = {str(id(value)): value for entry in self.state.values() for value in entry.values()}
        self._tensors = Borrowed({key: value for key, value in tensors.items() if isinstance(value, Tensor)}).table
        self._stacks = stacks.table
        lists = [self.param_groups, *(group["params"] for group in self.param_groups)]
        watched = [(group, ["params"]) for group in self.param_groups]
        self._structure = _runtime.Guard([*lists, self.state, *self.state.values()], watched, None)

    def _watch_groups(self) -> None:
        self._settings = _runtime.Guard(list(self.param_groups), [], None)

    def follow(self, optimizer: Any) -> bool:
        """Brings the hyperparameters up to date. Returns False if more than those has changed."""
        if self.state is not optimizer.state or self.param_groups is not optimizer.param_groups:
            return False
        if not (self._structure.holds() and self._stacks.refresh() and self._tensors.refresh()):
            return False
        if not self._settings.holds():
            self._bound = None
            if not all(map(_Group.send, self.groups)):
                return False
            self._watch_groups()
        return True

    # State

    def _entries(self, parameter: Tensor) -> Iterable[tuple[Any, Tensor]]:
        return zip(itertools.cycle(self.copies), self.parts[parameter])

    def _hand_out_state(self) -> None:
        self._handed_out: dict[tuple[Tensor, str], Sequence[Any]] = {}
        with normal_mode():
            for parameter in self.parameters:
                entry = self.state.get(parameter, {})
                for key, value in entry.items():
                    if isinstance(value, Tensor) and not value.ndim:
                        value = entry[key] = value.expand(self.count).clone()
                    rows = self._handed_out[parameter, key] = values.rows(key, value, self.count)
                    for (copy, part), row in zip(self._entries(parameter), rows):
                        copy.state[part][key] = row

    def _found(self, parameter: Tensor) -> dict[str, list[Any]]:
        entries = [copy.state.get(part, {}) for copy, part in self._entries(parameter)]
        return {key: [entry.get(key) for entry in entries] for key in dict.fromkeys(itertools.chain(*entries))}

    def _keep_state(self) -> None:
        """Stacks the state that the copies have made. The next step then makes new copies, over its rows."""
        if any(row is None for p in self.parameters for rows in self._found(p).values() for row in rows):
            for copy in self.copies:
                copy._create_state()
        with normal_mode():
            for parameter in self.parameters:
                for key, rows in self._found(parameter).items():
                    if list(map(id, rows)) != list(map(id, self._handed_out.get((parameter, key), ()))):
                        self.state[parameter][key] = values.stack(rows)

    def finish(self) -> None:
        """After anything that the copies have done."""
        self.watchers.touch()
        self.gradients.release()
        guards = [copy._bound and copy._bound.guard for copy in self.copies]
        if self.apart or guards != self._guards:
            for each in self.groups:
                each.receive()
            self._watch_groups()
        if guards != self._guards:
            self._guards, self._bound = guards, None
            self._keep_state()

    # Stepping

    def norms(self) -> Norms:
        """Each member's, from the gradients that were last taken."""
        squares = self.gradients.squares()
        clipping = [group.get("max_grad_norm") is not None for group in self.param_groups]
        whole = squares.sum(1).sqrt()
        if all(clipping) or not any(clipping):
            return Norms(whole, whole)
        parts = squares.split([len(group["params"]) for group in self.param_groups], 1)
        return Norms(torch.cat(list(itertools.compress(parts, clipping)), 1).sum(1).sqrt(), whole)

    def step_apart(self, absent: Mapping[Tensor, Iterable[int]]) -> Any:
        parts = list(itertools.chain.from_iterable(self.parts.values()))
        gradients = (parameter.grad for parameter in self.parameters)
        rows = ([None] * self.count if each is None else each.detach().unbind() for each in gradients)
        try:
            assign(parts, itertools.chain.from_iterable(rows))
            assign([self.parts[p][k] for p in absent if p in self.parts for k in absent[p]], itertools.repeat(None))
            for copy in self.copies:
                copy._step()
        finally:
            assign(parts, itertools.repeat(None))
        return _stacked_result([copy.result for copy in self.copies])

    def _bind(self) -> Bound:
        """Nobody else has the views, and `follow` has checked the stacks, so the runtime need not check each view."""
        bound = self.copies[0]._bind()
        if bound.guard is not self._trusted:
            bound.gradients = self.gradients
            bound.read_state()
            for operand in (bound.parameters, *(bound.by_key[key] for key in bound.keys)):
                operand.table = fixed_table(operand.check(), operand.table.pointers)
            self._trusted = bound.guard
            places = list(map(self.gradients.layout.positions.__getitem__, bound.layout.names))
            self._places = torch.tensor(places, device="cpu").to(bound.layout.segments[0].device)
        self._bound = bound
        return bound

    def step_together(self, norms: Norms | None) -> Any:
        (copy,), bound = self.copies, self._bound or self._bind()
        bound.careful = norms is not None and (bound.gated or bound.clips)
        if norms is not None and bound.careful:
            owners = self._places // self.gradients.size
            bound.norms = [Spread(norm[owners.to(norm.device), None], members=False) for norm in norms]
        if norms is not None and bound.skips and not bound.gated:
            self.gradients.leave_out((~norms.whole.isfinite()).nonzero()[:, 0].tolist())
        try:
            copy._update(bound, [])
        except MustWait:
            copy._waits, copy._bound, self._bound = True, None, None
            return self.step_together(norms)
        except Partial:
            raise Coupled from None
        return None if copy.result is None else self._by_member(copy.result)

    def _by_member(self, result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(self._by_member, result))
        if isinstance(result, Vector):
            return [result.select(f"{member}.*") for member in range(self.count)]
        if not result.ndim:
            return result.expand(self.count)
        return result[self._places.argsort().to(result.device)].view(self.count, -1)


def _stacked_result(results: list[Any]) -> Any:
    """A member that was skipped has none, and gets NaN."""
    like = next((result for result in results if result is not None), None)
    if type(like) is tuple:
        return tuple(_stacked_result([result and result[at] for result in results]) for at in range(len(like)))
    if isinstance(like, Tensor):
        return torch.stack([like * torch.nan if result is None else result for result in results])
    return None if like is None else results
