"""What a stack's gradient must carry besides its values: the members' own hooks, and which members got none."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from ..compat.leaves import accumulation_hooks, awaits_gradient, current_backward, gradient_hooks, hooks_registered
from .members import Members

_NOBODY = frozenset[int]()
_grad = operator.attrgetter("grad")


def _without_values(gradient: Tensor, members: Iterable[int]) -> frozenset[int]:
    """A member that its forward left out may still get a gradient in another way, as from a penalty on the stack."""
    return frozenset(member for member in members if not gradient.detach()[member].any())


def _weakly(method: Any, name: str) -> Callable[[Any], Any]:
    """The collector does not follow all of a tensor's hooks, so a cycle through one would never be freed."""
    reference = weakref.WeakMethod(method)
    return lambda tensor: alive(name, tensor) if (alive := reference()) else None


class Arrivals:
    """It hooks only the leaves that need it, so an ordinary backward pays nothing."""

    def __init__(self) -> None:
        self._hooked: dict[str, Tensor] = {}
        # By name, the members without a gradient: in the calls of one backward, once that is added, and in `.grad`.
        self._skipping: dict[str, tuple[int, frozenset[int]]] = {}
        self._arriving: dict[str, frozenset[int]] = {}
        self._absent: dict[str, frozenset[int]] = {}

    def follow(self, members: Members, leaves: Sequence[Tensor]) -> None:
        self._members, self._leaves, self._registered = members, dict(zip(members.names, leaves)), -1
        self._lead = members.weights[:: members.count]
        self.begin()

    def _own_gradients(self) -> set[tuple[int, int]]:
        """The first member's, which a loss over all the members reaches too."""
        return {(id(own), _runtime.writes((own,))) for own in map(_grad, self._lead) if own is not None}

    def begin(self) -> None:
        """What the members hold when the stack is called is left from something else."""
        self._left_over = self._own_gradients()

    def require_no_strays(self) -> None:
        if not self._own_gradients() <= self._left_over:
            raise RuntimeError(
                "Backward gave gradients to the members' own parameters, and a step on ens.stacked would ignore them. "
                "Take the whole loss from ens.stacked and its parameters, or clear them with ens.members.zero_grad()."
            )

    def check(self) -> None:
        """Takes up the hooks that the members' parameters have gained."""
        if self._registered == hooks_registered():
            return
        names, weights, count = self._members.names, self._members.weights, self._members.count
        for at in compress(range(len(weights)), map(accumulation_hooks, weights)):
            if awaits_gradient(weights[at]):
                raise RuntimeError(
                    f"{names[at // count]!r} of member {at % count} has a post-accumulate hook, and through "
                    "ens.stacked it gets no .grad of its own. Put the hook on the stack's parameter, or call ens(x)."
                )
        for at in compress(range(len(weights)), map(gradient_hooks, weights)):
            self._hook(names[at // count])
        self._registered = hooks_registered()

    def _hook(self, name: str) -> None:
        leaf = self._leaves[name]
        if self._hooked.get(name) is not leaf:
            self._hooked[name], trained = leaf, leaf.requires_grad
            leaf.requires_grad_().register_hook(_weakly(self._arrive, name))
            leaf.register_post_accumulate_grad_hook(_weakly(self._accumulated, name))
            leaf.requires_grad_(trained)

    def note(self, parts: Iterable[Sequence[Tensor | None]]) -> None:
        """Told of each weight's gradient in each member, for one call that ran them in turn."""
        backward = current_backward()
        for name, gradients in zip(self._leaves, parts):
            skipping = frozenset(member for member, gradient in enumerate(gradients) if gradient is None)
            earlier, known = self._skipping.get(name, (None, _NOBODY))
            self._skipping[name] = backward, skipping & known if earlier == backward else skipping
            if 0 < len(skipping) < len(gradients):
                self._hook(name)

    def _arrive(self, name: str, gradient: Tensor | None) -> Tensor | None:
        backward, skipping = self._skipping.pop(name, (None, _NOBODY))
        if gradient is None or name not in self._leaves:
            return None
        skipping = _without_values(gradient, skipping if backward == current_backward() else ())
        first = self._leaves[name].grad is None
        self._arriving[name] = skipping if first else skipping & self._absent.get(name, _NOBODY)
        own = list(map(gradient_hooks, self._members.versions(self._members.names.index(name))))
        if not any(own):
            return None
        rows = [row.clone() for row in gradient.unbind()]
        for member in sorted(set(range(len(rows))) - skipping):
            for hook in list((own[member] or {}).values()):
                if (changed := hook(rows[member])) is not None:
                    rows[member] = changed
        return torch.stack(rows)

    def _accumulated(self, name: str, _: Tensor) -> None:
        if (absent := self._arriving.pop(name, None)) is not None:
            self._absent[name] = absent

    def absent(self) -> dict[Tensor, frozenset[int]]:
        """For each leaf, the members whose rows of zeros in its `.grad` stand for None."""
        found = {}
        for name, members in self._absent.items():
            leaf = self._leaves.get(name)
            if leaf is not None and leaf.grad is not None and (members := _without_values(leaf.grad, members)):
                found[leaf] = members
        return found
