"""Runs all of an ensemble's members on one input: under vmap where that gives the same, and otherwise in turn."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.transforms import add_batch_dim, vmap_level
from ..compat.trees import tree_flatten, tree_map, tree_unflatten
from ..memory.layout import DIRECT
from ..memory.operand import Borrowed, table_of
from ..model.substitution import Substitution
from ..vectors import arithmetic
from .likeness import Likeness, same
from .members import Members
from .rows import Rows
from .scratch import Stacks, present, unstacked

_requires_grad, _version = operator.attrgetter("requires_grad"), operator.attrgetter("_version")
# Verdicts for the last two states of the members, so that switching between train() and eval() costs nothing.
_VERDICTS = 2
# vmap copies convolution kernels into a grouped one. On a CPU, with more of their elements than this for each weight
# of the model, that costs more than K calls: 8 ResNet-50s took 3x longer under vmap, and 8 MobileNets 1.7x less.
_KERNELS_PER_WEIGHT = 1 << 16


class _Unbatchable(Exception):
    """The forward ran under vmap, and did something that vmap does not do for each member."""


@contextmanager
def differentiable_attention() -> Iterator[None]:
    """Batched tensors never say that they require grad, so these paths would keep nothing for backward."""
    cuda, mha = torch.backends.cuda, torch.backends.mha
    switches: list[Any] = [(mha.get_fastpath_enabled, mha.set_fastpath_enabled)]
    if torch.is_grad_enabled():
        switches += [(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp)]
        switches += [(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp)]
    with ExitStack() as stack:
        for enabled, enable in switches:
            stack.callback(enable, enabled())
            enable(False)
        yield


def _stacked_leaf(*leaves: Any) -> Any:
    if isinstance(leaves[0], Tensor):
        return torch.stack(leaves)
    return leaves[0] if all(same(leaves[0], leaf) for leaf in leaves) else list(leaves)


def in_turn(models: Sequence[nn.Module], args: Any, kwargs: dict[str, Any]) -> Any:
    return tree_map(_stacked_leaf, *(model(*args, **kwargs) for model in models))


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
        # vmap gives a linear layer's gradient transposed, and autograd would copy that once for each member.
        return None, *unstacked(map(Tensor.contiguous, stacks) if ctx.contiguous else stacks, used, ctx.count)


def _require_unwritten(members: Members, versions: list[int], _: Tensor) -> None:
    """The stacked views have version counters of their own, so autograd cannot see a write to a member."""
    now = list(map(_version, members.weights))
    if now != versions:
        index, member = divmod(list(map(operator.ne, now, versions)).index(True), members.count)
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{members.names[index]!r} of member {member} was written after the ensemble's forward."
        )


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


class Batched:
    """The first member's code, run on views of all the rows. Buffers are copied, so a failed attempt leaves no mark."""

    def __init__(self, members: Members, rows: Rows) -> None:
        self.members = members
        self.stacks = list(map(rows.stacked, members.names))
        self.contiguous = all(map(Tensor.is_contiguous, members.weights))
        kernels = sum(stack[0].numel() for stack in self.stacks if stack.is_cpu and stack.ndim > 3)
        self.worthwhile = kernels <= _KERNELS_PER_WEIGHT * len(self.stacks)
        self.ids = torch.empty(members.count, 0, device="cpu")
        self.verdicts: list[Likeness] = []
        self._read_buffers()

    def _read_buffers(self) -> None:
        members = self.members
        self.buffers = _buffers(members)
        if self.buffers is not None:
            self.scratch = Stacks(self.buffers.layout.segments, members.count)
            own = (*members.weights, *self.buffers.objects)[:: members.count]
            self.substitution = Substitution.of(members.models[0], own)

    def _verdict(self) -> Likeness:
        for verdict in self.verdicts:
            if verdict.guard.holds():
                return verdict
        self.verdicts = [Likeness(self.members.models), *self.verdicts[: _VERDICTS - 1]]
        return self.verdicts[0]

    def call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.worthwhile:
            return in_turn(self.members.models, args, kwargs)
        if self.buffers is not None and not self.buffers.table.refresh():
            self._read_buffers()
        verdict = self._verdict()
        if verdict.alike and self.buffers is not None:
            try:
                return self._vectorized(verdict, self.buffers, args, kwargs)
            except Exception:  # if the fault is the caller's, the members raise it again
                pass
        outputs = in_turn(self.members.models, args, kwargs)
        verdict.alike = False
        return outputs

    def _vectorized(self, verdict: Likeness, buffers: Borrowed, args: Any, kwargs: dict[str, Any]) -> Any:
        members, stacks = self.members, self.stacks
        if torch.is_grad_enabled() and any(map(_requires_grad, members.weights)):
            # Function.apply would loop over the arguments in Python, for the sake of torch.func.
            stacks = super(torch.autograd.Function, _Stack).apply(self, *members.weights)
        if buffers.objects:
            scratch, blocks = self.scratch.take()
            arithmetic.COPY.run((scratch, buffers), arithmetic.NO_NUMBERS)
            stacks = [*stacks, *blocks]
        leaves: list[Any] = []
        structure: list[Any] = []

        def forward(_: Tensor) -> tuple[Tensor, ...]:
            tensors = list(map(add_batch_dim, stacks, repeat(0), repeat(vmap_level())))
            leaves[:], spec = tree_flatten(self.substitution.call(tensors, self._lead, (tensors, args, kwargs), {}))
            structure.append(spec)
            if not all(leaf is None or isinstance(leaf, (Tensor, int, float, str)) for leaf in leaves):
                raise _Unbatchable
            return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))

        try:
            with differentiable_attention():
                outputs = torch.vmap(forward, randomness="different")(self.ids)
        finally:
            stored = verdict.undo()
        if stored:
            raise _Unbatchable
        if buffers.objects:
            arithmetic.COPY.run((buffers, scratch), arithmetic.NO_NUMBERS)
        if differentiable := list(filter(_requires_grad, outputs)):
            check = functools.partial(_require_unwritten, members, list(map(_version, members.weights)))
            for output in differentiable:
                output.register_hook(check)
        results = iter(outputs)
        return tree_unflatten([next(results) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure[0])

    def _lead(self, tensors: Sequence[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        output = self.members.models[0](*args, **kwargs)
        if not self.substitution.stands(tensors):
            raise _Unbatchable
        return output
