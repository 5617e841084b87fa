"""`backward_step`: buckets are stepped during backward, and an ordinary step then does the rest and the EMAs."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import fsdp, graphs
from ..compat.dynamo import untraced
from ..compat.optimizers import step_hooks
from ..memory.shards import is_dtensor
from ..model.gradient import assign
from ..tracing.errors import RuleError
from ..tracing.keywords import SEED
from . import norms, rehearsal
from .bound import Bound, FoundSparse
from .buckets import Buckets, Sweep
from .norms import Norms
from .step import PARTIAL, Returns

_grad = operator.attrgetter("grad")
_AGREEMENT = 1e-2  # of two passes' norms. Atomic sums in bfloat16 stay within it.


class Whole(Exception):
    """The step needs all gradients at once. The argument is the reason to warn of, if any."""


class _Share:
    """Some gradients, which a GradScaler takes for those of an optimizer."""

    param_groups: Sequence[dict[str, Any]] = ()

    def step(self) -> bool:
        return True


class Experience:
    """What one `backward_step` leaves for the next."""

    def __init__(self) -> None:
        self.buckets: Buckets | None = None
        self.obstacle: str | None = None  # that will not go away
        self.warned: set[str] = set()
        self.shares: list[_Share] = []  # a GradScaler knows them by id until its update()

    def warn(self, reason: str) -> None:
        if reason not in self.warned:
            warnings.warn(f"backward_step keeps all gradients until backward ends, since {reason}.", stacklevel=5)
            self.warned.add(reason)


@untraced
class BackwardStep:
    """One call. It is also the closure of the optimizer's step, so that hooks and schedulers see one step."""

    def __init__(self, optimizer: Any, loss: Tensor, scaler: Any) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"backward_step takes the loss, as a tensor of one number; got {got}.")
        self.optimizer, self.scaler = optimizer, scaler if scaler is not None and scaler.is_enabled() else None
        with torch.enable_grad():
            self.loss = self.scaler.scale(loss) if self.scaler else loss
        self.first = optimizer._experience is None
        self.known = optimizer._experience = optimizer._experience or Experience()
        self.norms: Norms | None = None
        self.watching: graphs.GradientReads | None = None
        self.ran = False  # whether the pass that frees the graph has begun
        self.stepped: set[int] = set()
        self.ended = False
        self.shares = 0

    def run(self) -> None:
        optimizer = self.optimizer
        try:
            self._prepare()
        except Whole as whole:
            self._backward_whole(*whole.args)
            self.scaler.step(optimizer) if self.scaler else optimizer.step()
            return optimizer.zero_grad()
        if self.scaler and not all(map(self.scaler.step, self.known.shares[: self.shares])):
            self._sweep(lambda _: None)
            return optimizer.zero_grad()
        self.watching = graphs.GradientReads(self._hook_reads) if step_hooks(optimizer) else None
        try:
            with self.watching or contextlib.nullcontext():
                optimizer.step(self)
        except BaseException as error:
            if self.stepped and not self.ended:
                self._report_partial(error)
            raise
        optimizer.zero_grad()

    def __call__(self) -> None:
        raise TypeError("The closure that backward_step gives to step() is not for a hook to call.")

    # Before a weight changes

    def _prepare(self) -> None:
        optimizer, known = self.optimizer, self.known
        if self.loss.grad_fn is None:
            raise Whole
        if reason := known.obstacle or optimizer._needs_whole():
            raise Whole(reason)
        whole = optimizer._bind()
        if whole.parameters.check() is not whole.layout:
            whole = optimizer._bind()
        parameters, distributed = whole.parameters.objects, torch.distributed
        ranks = distributed.is_available() and distributed.is_initialized()
        if ranks and not all(is_dtensor(parameter) for parameter in parameters if parameter.requires_grad):
            raise Whole("gradients may be summed over ranks after it, as DDP does. Use fully_shard")
        self.whole, self.measures = whole, bool(self.scaler or whole.clips or whole.skips)
        graph = graphs.survey(self.loss)
        earlier = any(map(operator.is_not, map(_grad, parameters), itertools.repeat(None)))
        self.hidden = graph.nests or whole.layout.distributed  # gradients arrive that the graph does not show
        # Their memory is spent already, so a second pass would buy nothing.
        if (earlier and (self.measures or self.hidden or graph.recomputes)) or (
            whole.layout.distributed and fsdp.holds_gradients(parameters)
        ):
            raise Whole
        if not parameters or len(whole.sparse) == len(parameters) or (graph.sparse and not optimizer.takes_sparse):
            raise Whole
        if known.buckets is None or not known.buckets.follow(whole):
            known.buckets = Buckets(whole)
            known.buckets.follow(whole)
        self.buckets = buckets = known.buckets
        buckets.hold_untracked(graph)
        # The saved tensors must go as backward frees them.
        self.graph = graph = graph._replace(saved=[])
        self.reached = {buckets.positions[id(leaf)] for leaf in graph.leaves if id(leaf) in buckets.positions}
        self._try_rule()
        if self.measures or self.hidden or graph.recomputes:
            self._rehearse()

    def _try_rule(self) -> None:
        """Takes each branch that this step will, and runs none."""
        optimizer, whole = self.optimizer, self.whole
        optimizer._require_ready(whole)
        for ema in optimizer._emas:
            ema._next_weight()
            ema._split(whole.parameters)
        steps = whole.steps.objects if whole.steps else ()
        counts = {
            1 + int(0 if each is None else each) for each, p in zip(steps, whole.parameters.objects) if p.requires_grad
        }
        context: list[Any] = [whole.operands, None, 0, [*[torch.ones((), dtype=torch.float64)] * 2, {}]]
        try:
            if whole.shared:
                raise ValueError(PARTIAL)
            routine = optimizer._routine(whole, 0, measured=whole.clips, gated=False, returns=None, partial=True)
            plan = None
            while plan is None or plan.outgrown():
                plan = routine._plan(whole.operands, whole.groups, whole.grouping, whole.steps is not None, 0, context)
                for (evaluate, group, site), count in itertools.product(plan.evaluators, counts or [0]):
                    evaluate(whole.groups[group], count, 0, site, context)
        except Returns:
            self.known.obstacle = "the rule returns a result"
        except RuleError as error:
            if error.mistake or not optimizer.rule.fallback:
                raise
            self.known.obstacle = "the rule runs as a plain loop"
        except ValueError as error:
            if error.args != (PARTIAL,):
                raise
            self.known.obstacle = "the rule needs fp.total or fp.shared"
        self.seed = context[SEED]
        if self.known.obstacle:
            raise Whole(self.known.obstacle)

    def _rehearse(self) -> None:
        """Runs the passes that change nothing: to measure the norm, and to see what a new graph does out of sight."""
        graph, buckets = self.graph, self.buckets
        # All ranks must decide alike, and they are sure to share only FSDP's own nodes.
        kinds = graph.functions if self.whole.layout.distributed else graph.kinds
        shape = hash((*map(operator.attrgetter("__name__"), kinds), *sorted(self.reached)))
        new = shape not in buckets.rehearsed
        if not (new or self.measures):
            return
        others = (leaf for leaf in graph.leaves if id(leaf) not in buckets.positions)
        if not self.whole.layout.distributed and any(map(graphs.has_gradient_hooks, others)):
            raise Whole("a first pass would run the hooks of parameters that this optimizer does not hold")
        while (found := self._measure(new)) is None:
            pass
        if new and graph.foreign:
            one, other = float(found.whole), float((self._measure(False) or found).whole)
            if math.isfinite(one) and not math.isclose(one, other, rel_tol=_AGREEMENT):
                raise RuntimeError(
                    f"backward_step has to run this backward twice, and the gradients' norm was {one:.6g} and then "
                    f"{other:.6g}. Does an autograd Function overwrite what it saved? No weight was changed. "
                    "Compute the loss again, and use backward() and step()."
                )
        buckets.rehearsed[shape] = None
        self.norms = found if self.measures else None

    def _measure(self, new: bool) -> Norms | None:
        """None if backward came back to a bucket. Its parameters are held from then on."""
        graph, buckets, whole = self.graph, self.buckets, self.whole
        parts: list[Norms] = []

        def take(indices: tuple[int, ...]) -> None:
            bucket = buckets.bound(whole, indices)
            self._unscale(bucket)
            parts.append(norms.measure(bucket))

        expected = set(range(len(buckets.parameters))) if self.hidden else self.reached
        sweep = Sweep(buckets, buckets.seen if self.hidden and not new else expected, take, lambda _: None)
        devices = {segment.device for segment in whole.layout.segments}
        with rehearsal.undone(buckets.positions, graph.leaves, devices, graph.recomputes) as traces:
            try:
                watched = graph.nests or (new and (graph.recomputes or self.first))
                sweep.run(self.loss, True, traces.note_leaf if watched else None)
                self._unscale(whole)
                parts.append(self._measure_rest())
            except RuntimeError as error:
                if "donated buffers" not in str(error):
                    raise
                self.known.obstacle = (
                    "a compiled backward cannot run twice. Set torch._functorch.config.donated_buffer = False"
                )
                raise Whole(self.known.obstacle) from None
            finally:
                assign(buckets.parameters, itertools.repeat(None))
        if new:
            buckets.seen |= sweep.arrived
        return None if sweep.late else norms.combined(parts)

    def _measure_rest(self) -> Norms:
        try:
            return norms.measure(self.optimizer._rows(self.optimizer._bind(), False)[0])
        except FoundSparse:
            return self._measure_rest()

    def _unscale(self, bound: Bound) -> None:
        if self.scaler and any(parameter.grad is not None for parameter in bound.parameters.objects):
            if self.shares == len(self.known.shares):
                self.known.shares.append(_Share())
            share = self.known.shares[self.shares]
            share.param_groups, self.shares = [{"params": bound.parameters.objects}], self.shares + 1
            self.scaler.unscale_(share)

    def _backward_whole(self, reason: str | None = None) -> None:
        if reason:
            self.known.warn(reason)
        self.ran = True
        self.loss.backward()

    def _hook_reads(self) -> None:
        """A hook before the step gets its gradients just in time. For one after the step it is too late."""
        reason = "a hook on the optimizer's step reads them"
        if not self.ran:
            self._backward_whole(reason)
            self._unscale(self.whole)
        elif self.stepped and not self.known.obstacle:
            warnings.warn("A hook after the step read gradients that backward_step had freed.", stacklevel=3)
        self.known.obstacle = reason

    # Stepping

    def step(self) -> None:
        """What the optimizer's step does, between its hooks."""
        with self.watching.paused() if self.watching else contextlib.nullcontext():
            optimizer, whole = self.optimizer, self.whole
            if self.watching and not self.ran:
                try:
                    # A hook may have changed anything.
                    if optimizer._bind() is not whole or (whole.clips and not self.measures):
                        raise Whole
                    self._try_rule()
                except Whole as found:
                    self._backward_whole(*found.args)
                    self._unscale(optimizer._bind())
            if self.ran:
                optimizer._step()
            else:
                with self._seeded():
                    self._step_buckets()
        self.ended = True

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        """A step whose rule draws noise draws one seed."""
        groups = [] if self.seed is None else [g for g in self.whole.groups if g.get("seed") is None]
        absent = [group for group in groups if "seed" not in group]
        for group in groups:
            group["seed"] = self.seed
        try:
            yield
        finally:
            for group in groups:
                group["seed"] = None
            for group in absent:
                del group["seed"]

    def _step_buckets(self) -> None:
        optimizer, whole, given, parts = self.optimizer, self.whole, self.norms, []
        # Nobody can have asked for grad_norm before the first step, and afterwards the gradients are gone.
        reports = given is None and (optimizer._measures or self.first)
        clips = whole.clips

        def take(indices: tuple[int, ...]) -> None:
            bucket = self.buckets.bound(whole, indices)
            self._unscale(bucket)
            if reports:
                parts.append(norms.measure(bucket))
            bucket.careful, bucket.norms = clips, given
            self.stepped.update(indices)
            optimizer._run(bucket, [])

        if given is not None and whole.skips and not math.isfinite(given.whole):
            self._sweep(lambda _: None)
        else:
            self._sweep(take)
            self._unscale(whole)
        optimizer._step_measured(norms.combined([*parts, self._measure_rest()]) if reports else given)

    def _sweep(self, take: Any) -> None:
        buckets, self.ran = self.buckets, True
        sweep = Sweep(buckets, buckets.seen if self.hidden else self.reached, take, self._come_back)
        # No graph shows what its hooks read, so the first step is watched, unless its rehearsal was.
        watched = self.graph.nests or (self.first and not buckets.rehearsed)
        sweep.run(self.loss, False, (lambda _: None) if watched else None)
        if self.hidden and not sweep.arrived <= buckets.seen:
            buckets.rehearsed.clear()

    def _come_back(self, index: int) -> None:
        self.buckets.rehearsed.clear()
        raise RuntimeError(
            f"Backward came back to {self.whole.layout.names[index]!r} after giving it a gradient, which it had not "
            "done before. From now on that parameter is stepped last. If a backward hook reads it, let the hook "
            "read a copy made before backward."
        )

    def _report_partial(self, error: BaseException) -> None:
        trained = sum(parameter.requires_grad for parameter in self.buckets.parameters)
        assign(self.buckets.parameters, itertools.repeat(None))
        message = (
            f"backward_step was cut short, so the step is partial: up to {len(self.stepped)} of {trained} parameters "
            "have taken it, and the others have not. Gradients are cleared. For an exact run, load a checkpoint."
        )
        # Of another type, so that a loop which retries after running out of memory does not step them twice.
        if isinstance(error, Exception):
            raise RuntimeError(f"{message} The cause: {type(error).__name__}: {error}") from error
        warnings.warn(message, stacklevel=4)
