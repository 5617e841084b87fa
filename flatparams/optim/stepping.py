"""The course of one step: which rows, the norm, whether to skip, the kernel, and what it leaves to be read."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from ..compat import wrappers
from ..compat.dynamo import untraced
from ..compat.optimizers import Stepper
from ..ensemble import foreign
from ..kernels.ir import NARROW
from ..memory.owned import Owned
from ..rules.rule import Rule
from ..tracing.errors import RuleError
from ..vectors.vector import Vector
from . import looping, norms, sparse
from .backward import BackwardStep, Experience
from .bound import Bound, FoundSparse
from .buckets import Bucket
from .description import widened
from .step import PARTIAL, Form, Kinds, Partial, Returns, Step, step_routine


class MustWait(Exception):
    """The kernel cannot decide whether to skip, as when the rule branches on its count. Nothing has been written."""


def _wrapped(returned: Any) -> Any:
    if type(returned) is tuple:
        return tuple(map(_wrapped, returned))
    return object.__new__(Vector)._adopt(returned) if isinstance(returned, Owned) else returned


@untraced
class Stepping(Stepper):
    rule: Rule
    result: Any = None
    """What the rule returned at the last step, in the form that it has for a call on Vectors."""

    _emas: tuple[Any, ...]
    _bound: Bound | None = None
    _partial = False  # whether it steps one rank's share for a ZeroRedundancyOptimizer
    _returns: Kinds | None = None  # what the rule has been seen to return
    _measures = False  # whether grad_norm has been asked for where no clipping gives it
    _waits = False  # whether the host must decide what skip_nonfinite skips
    _skipped: Tensor | None = None
    _verdict: norms.Verdict | None = None
    _measured: norms.Norms | None = None  # for this step, of gradients that backward_step has freed
    _experience: Experience | None = None

    def _bind(self) -> Bound:
        raise NotImplementedError

    def _create_state(self) -> None:
        raise NotImplementedError

    def _always_kept(self) -> list[str]:
        """The state that a parameter cannot lack once it has any."""
        return []

    def _initial(self, key: str, group: Mapping[str, Any]) -> float:
        return 0.0

    def _allocate(self, bound: Bound, wanted: Mapping[str, Sequence[int]]) -> None:
        bound.allocate(wanted, self._initial)

    def _by_rows(self, group: Mapping[str, Any]) -> bool:
        """Whether the rule leaves alone the rows that a sparse gradient does not name."""
        return False

    def _factor(self, group: Mapping[str, Any]) -> float | None:
        """If all that the rule then does is to add a multiple of the gradient, that multiple."""
        return None

    def _require_ready(self, bound: Bound) -> None:
        """What an override of `_update` does before the rule runs. `backward_step` needs that earlier."""

    def _needs_whole(self) -> str | None:
        """Why a step cannot be taken in buckets, as far as the class shows."""
        kind = type(self)
        prepared = kind._update is Stepping._update or kind._require_ready is not Stepping._require_ready
        if kind.step is not Stepping.step or kind._step is not Stepping._step or not prepared:
            return f"{kind.__name__} has a step of its own"
        return None

    # What a step leaves to be read

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients before clipping: over the groups that clip, or else over all.

        A step that neither clips nor skips does not measure it until it has been asked for. That first time it is
        taken from the gradients as they are, and is None if they have been cleared.
        """
        bound = self._bound
        if self._partial:
            raise Partial(PARTIAL)
        self._measures |= all(group.get("max_grad_norm") is None for group in self.param_groups)
        if bound is None or not bound.latest:
            return None
        ran = bound.rows if bound.latest == "rows" else bound
        if ran.norms is None and bound.clips:
            index = ran.first_stepped(clipping=True)
            return torch.zeros(()) if index is None else bound.clipped_by.of(index)[0].clone()
        bound.careful |= self._measures
        if ran.norms is None:
            if bound.cleared or all(parameter.grad is None for parameter in bound.parameters.objects):
                return None
            ran.norms = norms.measure(self._rows(bound, False)[0])
        norm = ran.norms.clipped if bound.clips else ran.norms.whole
        return norm.to(widened(bound.layout.segments[0].dtype) if bound.layout.segments else None, copy=True)

    @property
    def skip_nonfinite(self) -> bool:
        return any(group.get("skip_nonfinite") for group in self.param_groups)

    @skip_nonfinite.setter
    def skip_nonfinite(self, value: bool) -> None:
        for group in (self.defaults, *self.param_groups):
            group["skip_nonfinite"] = bool(value)

    @property
    def skipped(self) -> Tensor:
        """How many steps `skip_nonfinite` has skipped, as a 0-d tensor."""
        return torch.tensor(0, device="cpu") if self._skipped is None else self._skipped.clone()

    def _count_skip(self, skipped: Tensor) -> None:
        # In place, so that a CUDA graph can repeat it.
        with torch.inference_mode(False):
            if self._skipped is None or self._skipped.device != skipped.device:
                self._skipped = self.skipped.to(skipped.device, non_blocking=skipped.is_cuda)
            self._skipped += skipped

    def _settle(self) -> None:
        verdict, self._verdict = self._verdict, None
        if verdict:
            verdict.settle()

    # Stepping

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            if type(closure) is BackwardStep:
                return closure.step()
            with torch.enable_grad():
                loss = closure()
        bound = self._bind()
        if bound.on_gpu and not bound.device_counts and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A step in a CUDA graph needs capturable=True, so that its count lies on the GPU.")
        if not self.state and wrappers.called_to_create_state():
            return self._create_state()
        if foreign.stacks:
            foreign.require_gradients(self)
        if self._verdict:
            self._settle()
        emas, bound.latest, bound.cleared = self._emas, "step", False
        weights = []
        for ema in emas:  # up to Python 3.11, a comprehension costs 2% of a small model's step
            weights.append(ema._next_weight())
        try:
            if bound.careful or bound.sparse:
                self._prepared_step(bound, weights)
            else:
                self._update(bound, weights)
                for ema in emas:
                    ema._advance()
        except FoundSparse:
            self._step()
        except MustWait:
            self._waits, self._bound = True, None
            self._step()
        except BaseException as error:
            for ema in emas:
                ema._interrupted()
            # State of another shape than its parameter is refused before any write.
            if type(error) is not ValueError or not bound.resized():
                raise
            self._step()
        return loss

    def backward_step(self, loss: Tensor, *, scaler: Any = None) -> None:
        """`loss.backward()`, `step()` and `zero_grad()`, freeing each gradient as soon as it has been used.

        With `max_grad_norm`, `skip_nonfinite` or a scaler, backward runs twice, first to measure the norm. A step that
        needs all gradients at once, as under DDP, keeps them and warns.

        scaler: a GradScaler, which scales the loss and may skip the step. Call its `update()` afterwards.

        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fp.optim.SGD([weight], lr=0.25)
        >>> optimizer.backward_step(weight.square().sum())
        >>> weight.data, weight.grad
        (tensor([0.5000, 0.5000]), None)
        """
        BackwardStep(self, loss, scaler).run()

    def _step_measured(self, measured: norms.Norms | None) -> None:
        """Steps the gradients that are left, by the norms of all."""
        self._bind().careful |= measured is not None
        self._measured = measured
        try:
            self._step()
        finally:
            self._measured = None

    def _rows(self, bound: Bound, adds: bool) -> tuple[Bound, dict[int, float]]:
        """What to step, and with `adds`, the sparse gradients that are left out of it, to be added with a factor."""
        if bound.sparse and bound.parameters.check() is not bound.layout:
            bound.forget_resized()
            bound.describe_parameters()
        chosen, factors = [], {}
        for index in sorted(bound.sparse):
            parameter, group = bound.parameters.objects[index], bound.groups[bound.grouping.indices[index]]
            gradient = parameter.grad
            if gradient is None or not (gradient.is_sparse and gradient.sparse_dim() and self._by_rows(group)):
                continue
            exact = adds and parameter.dtype not in NARROW and gradient.dtype == parameter.dtype
            if exact and (factor := self._factor(group)) is not None:
                factors[index] = factor
            else:
                chosen.append(index)
        if not (chosen or factors):
            return bound, factors
        if any(bound.by_key[key].objects[index] is None for key in self._always_kept() for index in chosen):
            self._allocate(bound, dict.fromkeys(self._always_kept(), chosen))
        return sparse.gathered(bound, chosen, list(factors)), factors

    def _prepared_step(self, whole: Bound, weights: list[Any]) -> None:
        """A step that first gathers rows, or measures the norm."""
        whole.careful = whole.skips or self._measures or self._measured is not None
        if self._partial and whole.careful:
            raise Partial(PARTIAL)
        bound, factors = self._rows(whole, not (whole.careful or whole.clips))
        whole.latest = "step" if bound is whole else "rows"
        bound.careful, bound.gated = whole.careful, whole.gated and bound is whole
        bound.norms = (self._measured or norms.measure(bound)) if bound.careful else None
        if bound.skips and not bound.gated and not math.isfinite(bound.norms.whole):
            self.result = None
            return self._count_skip(torch.tensor(True, device="cpu"))
        if bound is whole:
            self._update(bound, weights)
        else:
            self._update(bound, [])
            whole.rows.scatter()
            for index, factor in factors.items():
                parameter = whole.parameters.objects[index]
                parameter.detach().add_(parameter.grad.detach(), alpha=factor)
            self._apply_emas(weights)
        verdict = None
        if bound.gated:
            self._count_skip(skipped := ~bound.norms.whole.isfinite())
            if self._emas and not (bound.on_gpu and torch.cuda.is_current_stream_capturing()):
                verdict = norms.Verdict(skipped, self._emas)
        for ema in self._emas:
            ema._advance()
        self._verdict = verdict
        if not bound.on_gpu:
            self._settle()

    def _apply_emas(self, weights: list[Any]) -> None:
        for ema, weight in zip(self._emas, weights):
            ema._apply(weight)

    def _update(self, bound: Bound, weights: list[Any]) -> None:
        try:
            self._run(bound, weights)
        except RuleError as error:
            if error.mistake or not (self.rule.fallback or bound.gated):
                raise
            if bound.gated:
                raise MustWait from None
            self.result = _wrapped(looping.step(self.rule, bound, self._initial))
            self._apply_emas(weights)

    def _routine(self, bound: Bound, emas: int, measured: bool, gated: bool, returns: Any, partial: bool) -> Step:
        form = Form(emas, measured, gated, returns, bound.device_counts, bound.may_clip, partial, bound.free)
        return step_routine(self.rule, form)

    def _run(self, bound: Bound, weights: list[Any]) -> None:
        """Runs the rule on the parameters, the gradients and the state, with an EMA for each of `weights`."""
        # A parameter with an EMA and no gradient could not return what the others do.
        returns = self._returns
        if weights and returns:
            if bound.gated:
                raise MustWait
            self._run(bound, [])
            return self._apply_emas(weights)
        operands, splits = bound.operands, []
        for ema in self._emas if weights else ():
            splits.append(split := ema._split(bound.parameters))
            operands = (*operands, split.fused)
        key = (self.rule, len(splits), bound.careful, bound.gated, returns)
        routine = bound.routines.get(key)
        if routine is None:
            partial = self._partial or isinstance(bound, Bucket)
            routine = bound.routines[key] = self._routine(bound, *key[1:], partial)
        given = [*weights, *(bound.norms or ()), {}] if bound.careful or bound.shared else weights
        try:
            returned = routine.run(operands, bound.groups, bound.grouping, bound.steps, 0, given)
        except _runtime.Missing as missing:
            wanted = collections.defaultdict(list)
            for position, segment in missing.args[0]:
                wanted[bound.keys[position - 2] if position < 2 + len(bound.keys) else "step"].append(segment)
            self._allocate(bound, wanted)
            return self._run(bound, weights)
        except Returns as found:
            self._returns = found.args[0]
            return self._run(bound, weights)
        if returns:
            self.result = _wrapped(returned)
        if bound.shared and (index := bound.first_stepped()) is not None:
            bound.shared_values.copy_(bound.shared_after.of(index))
        for split, weight in zip(splits, weights) if splits else ():
            if bound.gated:
                norms.update_rest(split, weight, bound.norms.whole)
            else:
                split.update_rest(weight)
