"""The weighted sum of an ensemble's members, with gradients for the members and for their shares."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor, nn

from .. import _runtime
from ..averaging import kinds
from ..compat.dynamo import untraced
from ..compat.transforms import dual_level, is_batched_gradient, outside_transforms, transforms_active
from ..execution.planning import Grouping
from ..execution.routine import Routine
from ..memory.layout import Layout
from ..memory.operand import Operand, dense, table_of
from ..model.substitution import Substitution
from ..recent import cached_property
from ..tracing.trace import Spread
from ..vectors.vector import like
from .members import Members, require_unwritten
from .scratch import Scratch, Stacks, present, spaced, unstacked
from .statistics import Statistics


def mix(out: Tensor, members: Tensor, *, shares: Tensor, buffer: bool) -> None:
    """out <- sum(shares * members), in float64. A share of zero adds nothing, but a mask's infinities survive."""
    total = torch.where(shares == 0, 0.0, shares * members.double()).sum(0)
    if buffer:
        total = torch.where(members[0].isinf() & ((members != members[0]).sum(0) == 0), members[0], total)
    out.copy_(total)


def share_out(weight: Tensor, gradient: Tensor, out: Tensor, *, share: Tensor, wanted: bool) -> None:
    """One member's part of the mixture's gradient."""
    if wanted:
        out.copy_(share * gradient)


def share_out_and_dot(weight: Tensor, gradient: Tensor, out: Tensor, *, share: Tensor, wanted: bool) -> Tensor:
    """The same, and the gradient of that member's share."""
    share_out(weight, gradient, out, share=share, wanted=wanted)
    return (gradient * weight).sum()


_MIX = Routine(mix, stack=1, integers_from=1, rounding="nearest")
_BACKWARD = [Routine(rule, optional=(1, 2), rounding="nearest") for rule in (share_out, share_out_and_dot)]
_UNWANTED = {"share": 0.0, "wanted": False}


class _Incoming(Operand):
    """The mixture's gradients, each under every member's name for it. Any may be None."""

    def __init__(self, layout: Layout, gradients: Sequence[Any]) -> None:
        self.layout, self.gradients = layout, gradients
        self.table = table_of(layout, gradients)
        if not self.table.refresh():
            # Staging would copy a sparse or transposed gradient once for each member.
            self.gradients = [
                gradient
                if gradient is None or (gradient.layout is torch.strided and segment.walks(gradient.stride()))
                else torch.empty_strided(
                    segment.shape, segment.strides, dtype=segment.dtype, device=segment.device
                ).copy_(gradient.to_dense())
                for segment, gradient in zip(layout.segments, gradients)
            ]
            self.table = table_of(layout, self.gradients)

    def tensors(self) -> Sequence[Any]:
        return self.gradients


class _Backward:
    """One pass over every member's weights, for one choice of those that need gradients: `needs`, or none."""

    def __init__(self, members: Members, needs: Sequence[bool]) -> None:
        self.needs, self.count = needs, members.count
        self.weights = members.listed(members.names, members.weights)
        segments, names = self.weights.layout.segments, self.weights.layout.names
        starts = range(0, len(segments), self.count)
        self.incoming = Layout.of(dense(segments[i])._replace(aliases=names[i + 1 : i + self.count]) for i in starts)
        self.wanted = [any(needs[i : i + self.count]) for i in starts]
        each = tuple(int(wanted) for wanted in self.wanted for _ in range(self.count))
        self.grouping = self.weights.layout.derived(("wanted", each), lambda: Grouping(each))
        self.stacks = Stacks(list(compress(segments, each)), self.count)
        self._nothing = None if needs else self.stacks.take()[0]

    def spread(self, shares: Tensor, gradients: Sequence[Any], dots: bool) -> Any:
        operands = self.weights, _Incoming(self.incoming, gradients)
        if self._nothing is not None:
            return _BACKWARD[dots].run((*operands, self._nothing), [_UNWANTED]).view(-1, self.count), ()
        out, blocks = self.stacks.take()
        share = Spread(shares.t().expand(len(gradients), -1).double().reshape(-1, 1), members=False)
        products = _BACKWARD[dots].run((*operands, out), [_UNWANTED, {"share": share, "wanted": True}], self.grouping)
        # A weight that the forward did not use has no gradient, as in the model itself.
        used = present(gradients)
        flags = list(map(operator.and_, used, self.wanted))
        parts = unstacked(compress(blocks, compress(used, self.wanted)), flags, self.count)
        return products.view(-1, self.count) if dots else None, parts


def _differentiable_backward(shares: Tensor, weights: Sequence[Tensor], gradients: Sequence[Any]) -> Any:
    """The same in torch operations, for second derivatives and for batches of gradients."""
    count, products, parts = len(shares), [], list[Any]()
    for index, (gradient, column) in enumerate(zip(gradients, shares.t().expand(len(gradients), -1))):
        if gradient is None:
            products.append(torch.zeros_like(column))
            parts += [None] * count
            continue
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        own = weights[index * count : (index + 1) * count]
        products.append(torch.stack([(gradient * weight).sum() for weight in own]).to(shares))
        parts += [share * gradient for share in column.to(gradient.device)]
    return torch.stack(products), parts


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixer: Mixer, shares: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(shares)
        ctx.watched = mixer.members.watched
        ctx.writes = _runtime.writes(ctx.watched)
        ctx.mixer, outputs = mixer, mixer.mixed(shares)
        ctx.backward_pass = mixer.backward_pass(ctx.needs_input_grad[2:])
        flows = spaced(repeat(True) if ctx.needs_input_grad[1] else ctx.backward_pass.wanted, mixer.is_weight, False)
        flows = map(operator.and_, flows, mixer.is_mixed())
        ctx.mark_non_differentiable(*compress(outputs, map(operator.not_, flows)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        (shares,), weights = ctx.saved_tensors, ctx.mixer.members.weights
        require_unwritten(ctx.watched, ctx.writes)
        gradients, dots = list(compress(incoming, ctx.mixer.is_weight)), ctx.needs_input_grad[1]
        batched = any(map(is_batched_gradient, compress(gradients, present(gradients))))
        if batched or torch.is_grad_enabled() or transforms_active():
            products, parts = _differentiable_backward(shares, weights, gradients)
        else:
            products, parts = ctx.backward_pass.spread(shares, gradients, dots)
        if dots:
            products = (products.sum(0) if shares.ndim == 1 else products.T).to(shares)
        return None, products if dots else None, *(parts if ctx.backward_pass.needs else ())


class Mixer:
    """`shares` are [K], or [K, T] with a column for each weight."""

    def __init__(self, members: Members) -> None:
        self.members, layout = members, members.layout
        self.is_weight = [not segment.buffer for segment in layout.segments]
        # A buffer goes with the first weight of its module. With none it takes the last column, the mean of the others.
        own = {name: column for column, name in enumerate(members.names)}
        siblings = {name.rpartition(".")[0]: column for name, column in reversed(own.items())}
        self.columns = [own.get(name, siblings.get(name.rpartition(".")[0], len(own))) for name in layout.names]
        self._columns: dict[torch.device, Tensor] = {}
        self._backward: _Backward | None = None
        self._scratch = Scratch(like(layout))
        self.statistics = Statistics(members)

    @cached_property
    def _substitution(self) -> Substitution:
        return Substitution.of(self.members.models[0], self.members.operands[0].objects)

    def _columns_on(self, device: torch.device) -> Tensor:
        if device not in self._columns:
            with torch.inference_mode(False), outside_transforms():
                self._columns[device] = torch.tensor(self.columns, device=device)
        return self._columns[device]

    def by_segment(self, shares: Tensor) -> Tensor:
        """One row of K shares, or a row for each weight and each buffer."""
        if shares.ndim == 1:
            return shares.unsqueeze(0)
        if all(self.is_weight):
            return shares.T
        rows = shares.T.double()
        return torch.cat([rows, rows.mean(0, keepdim=True)]).index_select(0, self._columns_on(shares.device))

    def mix(self, shares: Tensor, out: Operand, exact: bool = False) -> None:
        layout = self.members.layout
        lead, table = out.check(), self.by_segment(shares.detach())
        if len(table) > 1 and lead.names != layout.names:
            table = table[list(lead.pair(layout))]
        spread = Spread(table, members=True)
        grouping = lead.derived("buffers apart", lambda: Grouping([int(segment.buffer) for segment in lead.segments]))
        numbers = [{"shares": spread, "buffer": False}, {"shares": spread, "buffer": True}]
        _MIX.run((out, *self.members.operands), numbers, grouping, exact=exact)

    def mixed(self, shares: Tensor) -> list[Tensor]:
        memory, tensors = self._scratch.take()
        self.mix(shares, memory)
        if settle := kinds.settling(memory, [self.members.last]):
            settle()
        return tensors

    def is_mixed(self) -> Iterable[bool]:
        """For each segment, false if it is taken whole from the last member, and so does not depend on the shares."""
        found = kinds.kinds_of(self.members.last)
        if found is None:
            return repeat(True)
        with outside_transforms():
            copied = found.from_last(kinds.reader(self.members.last))
        return [name not in copied for name in self.members.layout.names]

    def backward_pass(self, needs: Sequence[bool]) -> _Backward:
        if self._backward is None or self._backward.needs != needs:
            self._backward = _Backward(self.members, needs)
        return self._backward

    def _transformable(self, shares: Tensor) -> list[Tensor]:
        """The same in torch operations, which torch.func and forward-mode derivatives can follow."""
        mixed = []
        segments, operands = self.members.layout.segments, self.members.operands
        columns = self.by_segment(shares).expand(len(segments), -1)
        versions = zip(*(operand.objects for operand in operands))
        for segment, column, own, is_mixed in zip(segments, columns, versions, self.is_mixed()):
            if segment.inert or not is_mixed:
                mixed.append(own[-1].clone())
                continue
            stack = torch.stack(own).to(torch.promote_types(segment.dtype, torch.float32))
            total = torch.tensordot((column.detach() if segment.buffer else column).to(stack), stack, 1)
            if segment.buffer:
                total = torch.where(stack[0].isinf() & (stack == stack[0]).all(0), stack[0], total)
            mixed.append(total.to(segment.dtype))
        if found := kinds.kinds_of(self.members.last):
            at = self.members.layout.positions
            values = found.recomputed(lambda name: mixed[at[name]].detach(), kinds.reader(self.members.last))
            for name, value in values.items():
                mixed[at[name]] = value.to(mixed[at[name]].dtype)
        return mixed

    def call(self, shares: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        transformed = transforms_active() or dual_level() >= 0
        if transformed:
            tensors = self._transformable(shares)
        elif torch.is_grad_enabled():
            # Function.apply would loop over the arguments in Python, for the sake of torch.func.
            tensors = super(torch.autograd.Function, _Mix).apply(self, shares, *self.members.trained())
        else:
            tensors = self.mixed(shares)
        model = self.members.models[0]
        if self.statistics.layers and (transformed or (shares.requires_grad and torch.is_grad_enabled())):
            return self._substitution.call(tensors, self.statistics.call, (self.by_segment(shares).T, args, kwargs), {})
        return self._substitution.call(tensors, model, args, kwargs)


@untraced
class Mixed(nn.Module):
    """What `ens.mixed(p)` returns. It runs in the first member's mode until `train()` or `eval()` gives it its own."""

    def __init__(self, call: Callable[..., Any], members: nn.ModuleList) -> None:
        super().__init__()
        self.training = members[0].training
        self._call, self._lead = call, partial(members.__getitem__, 0)
        self._own_mode = False

    def train(self, mode: bool = True) -> Mixed:
        super().train(mode)
        self._own_mode = True
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._own_mode:
            return self._call(*args, **kwargs)
        lead = self._lead()
        modes = [(module, module.training) for module in lead.modules()]
        try:
            # Its own method, which may keep some layers frozen.
            lead.train(self.training)
            return self._call(*args, **kwargs)
        finally:
            for module, mode in modes:
                module.training = mode
