"""Runs all of an ensemble's members, on views of their rows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor, nn

from .. import _runtime
from ..compat.leaves import hook_nodes
from ..compat.transforms import dual_level, transforms_active
from ..compat.trees import tree_flatten
from ..memory.layout import DIRECT
from ..memory.operand import Borrowed, table_of
from ..model.batching.arguments import Arguments, in_turn
from ..model.batching.together import Together
from ..model.substitution import Substitution
from ..recent import cached_property
from ..vectors import arithmetic
from .arrivals import Arrivals
from .members import Members, require_unwritten
from .rows import Rows
from .scratch import Stacks, present, unstacked


class _Stack(torch.autograd.Function):
    """What `torch.stack` gives for each weight, from views that already hold the result."""

    @staticmethod
    def forward(ctx: Any, batched: Batched, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.count, ctx.contiguous = batched.members.count, batched.contiguous
        outputs = tuple(map(Tensor.detach, batched.stacks))
        wanted = map(any, zip(*[iter(ctx.needs_input_grad[1:])] * ctx.count))
        ctx.mark_non_differentiable(*compress(outputs, map(operator.not_, wanted)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        used = present(gradients)
        stacks: Any = compress(gradients, used)
        # A linear layer's gradient may come transposed, and autograd would copy that once for each member.
        return None, *unstacked(map(Tensor.contiguous, stacks) if ctx.contiguous else stacks, used, ctx.count)


class _Unbind(torch.autograd.Function):
    """Each member's part of each stack. Unlike `unbind`'s, a forward may write to these, as `max_norm` does."""

    @staticmethod
    def forward(ctx: Any, arrivals: Arrivals, *stacks: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.arrivals, ctx.count = arrivals, len(stacks[0])
        parts = [[part.data for part in stack.data.unbind()] for stack in stacks]
        frozen = compress(parts, map(operator.not_, ctx.needs_input_grad[1:]))
        ctx.mark_non_differentiable(*chain.from_iterable(frozen))
        return tuple(chain.from_iterable(parts))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        parts = list(zip(*[iter(gradients)] * ctx.count))
        ctx.arrivals.note(parts)
        return None, *map(_stacked_gradient, parts)


def _stacked_gradient(parts: Sequence[Any]) -> Tensor | None:
    some = next((part for part in parts if part is not None), None)
    return None if some is None else torch.stack([torch.zeros_like(some) if part is None else part for part in parts])


def _keep_assigned(parts: Sequence[Tensor], pointers: list[int], weights: Sequence[Tensor]) -> None:
    """What a forward assigns to a stand-in's `data`, as a max-norm constraint does, is meant for the weight."""
    moved = map(operator.ne, map(Tensor.data_ptr, parts), pointers)
    for part, weight in compress(zip(parts, weights), moved):
        weight.data.copy_(part.data)


def _buffers(members: Members) -> Borrowed | None:
    """Every member's buffers, persistent or not, unless they cannot be stacked and written back."""
    named = [dict(model.named_buffers()) for model in members.models]
    if any(list(each) != list(named[0]) for each in named):
        return None
    operand = members.listed(named[0], (each[name] for name in named[0] for each in named))
    segments = operand.layout.segments
    for index, segment in enumerate(segments):
        first = segments[index - index % members.count]
        regular = segment.access == DIRECT and segment.span == segment.count and not (segment.aliases or segment.shares)
        if not regular or (segment.shape, segment.dtype, segment.device) != (first.shape, first.dtype, first.device):
            return None
    # BatchNorm does not count its own updates as writes, and another graph may hold the statistics.
    operand.table = table_of(operand.layout, operand.objects, versioned=False)
    return operand


def _before_backward(watched: tuple[Tensor, ...], writes: int, arrivals: Arrivals | None, _: Any) -> None:
    require_unwritten(watched, writes)
    if arrivals:
        arrivals.check()


def _standing_in(
    substitution: Substitution, model: nn.Module, tensors: Any, own: bool, /, *args: Any, **kwargs: Any
) -> Any:
    return substitution.call(tensors, model, args, kwargs, same_values=own)


class Batched:
    """The first member's code, run on views of all the rows. Buffers are copied, so a failed attempt leaves no mark."""

    def __init__(self, members: Members, rows: Rows) -> None:
        self.members = members
        self.stacks = list(map(rows.stacked, members.names))
        self.contiguous = all(map(Tensor.is_contiguous, members.weights))
        self._read_buffers()

    def _read_buffers(self) -> None:
        members = self.members
        self.buffers = _buffers(members)
        if self.buffers is not None:
            self.scratch = Stacks(self.buffers.layout.segments, members.count)
            self.together = Together(members.models, (*members.weights, *self.buffers.objects)[:: members.count])

    @cached_property
    def _substitutions(self) -> list[Substitution]:
        members = self.members
        return [Substitution.of(model, members.weights[k :: members.count]) for k, model in enumerate(members.models)]

    def call(self, arguments: Arguments) -> Any:
        """Gradients reach the members' own parameters."""
        members = self.members

        def weights() -> Sequence[Tensor]:
            if torch.is_grad_enabled() and members.trained():
                # Function.apply would loop over the arguments in Python, for the sake of torch.func.
                return super(torch.autograd.Function, _Stack).apply(self, *members.weights)
            return self.stacks

        return self._call(arguments, weights, lambda: in_turn(members.models, arguments))

    def call_on(self, leaves: Sequence[Tensor], arguments: Arguments, vectorize: bool, arrivals: Any) -> Any:
        """Gradients reach `leaves`. Those that come with `arrivals` are the members' own, and lie where `stacks` do."""
        own = arrivals is not None
        if own and torch.is_grad_enabled():
            arrivals.check()
            arrivals.begin()

        def apart() -> Any:
            count, writable = self.members.count, own and not transforms_active() and dual_level() < 0
            unbound = chain.from_iterable(map(Tensor.unbind, leaves))
            parts = _Unbind.apply(arrivals, *leaves) if writable else tuple(unbound)
            pointers = list(map(Tensor.data_ptr, parts)) if writable else []
            members = zip(self._substitutions, self.members.models, (parts[k::count] for k in range(count)))
            outputs = in_turn((functools.partial(_standing_in, *member, own) for member in members), arguments)
            if writable:
                _keep_assigned(parts, pointers, self.members.weights)
            # An output such as a distribution hides its tensors, and a loss may be kept on the module.
            self._watch((outputs, parts[::count]), arrivals)
            return outputs

        return self._call(arguments, lambda: leaves, apart, arrivals) if vectorize else apart()

    def _call(
        self, arguments: Arguments, weights: Callable[[], Sequence[Tensor]], apart: Any, arrivals: Any = None
    ) -> Any:
        if self.buffers is not None and not self.buffers.table.refresh():
            self._read_buffers()
        buffers, copies = self.buffers, list[Any]()
        if buffers is None:
            return apart()

        def with_buffers() -> Sequence[Tensor]:
            scratch, blocks = self.scratch.take()
            copies.append(scratch)
            arithmetic.COPY.run((scratch, buffers), arithmetic.NO_NUMBERS)
            return [*weights(), *blocks]

        outputs, together = self.together.call(arguments, with_buffers if buffers.objects else weights, apart)
        if together:
            if copies:
                arithmetic.COPY.run((buffers, copies[-1]), arithmetic.NO_NUMBERS)
            self._watch(outputs, arrivals)
        return outputs

    def _watch(self, outputs: Any, arrivals: Arrivals | None) -> None:
        """Makes a backward from these raise if a member is written first."""
        leaves = [outputs] if type(outputs) is Tensor else tree_flatten(outputs)[0]
        nodes = {leaf.grad_fn for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn}
        if nodes:
            watched = self.members.watched
            hook_nodes(nodes, functools.partial(_before_backward, watched, _runtime.writes(watched), arrivals))
