"""`backward_step`: buckets are stepped during backward, and an ordinary step then does the rest and the EMAs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..compat import fsdp, graphs
from ..compat.dynamo import untraced
from ..compat.hooks import Hooks
from ..compat.leaves import have_hooks
from ..compat.optimizers import step_hooks
from ..memory.shards import is_dtensor
from ..model.gradient import assign
from ..tracing.errors import RuleError
from ..tracing.keywords import SEED
from . import norms, rehearsal
from .bound import Bound, FoundSparse
from .buckets import Buckets, Sweep
from .norms import Norms
from .step import Partial, Returns

_grad, _trained = operator.attrgetter("grad"), operator.attrgetter("requires_grad")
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
        self.hooks = Hooks()
        self.warned: set[str] = set()
        self.shares: list[_Share] = []  # a GradScaler knows them by id until its update()

    def warn(self, reason: str) -> None:
        if reason not in self.warned:
            warnings.warn(f"backward_step keeps all gradients until backward ends, since {reason}.", stacklevel=4)
            self.warned.add(reason)


@untraced
class BackwardStep:
    """One call. It is also the closure of the optimizer's step, so that a scheduler sees one step."""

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
        self.stepped: set[int] = set()
        self.rehearsed = False
        self.shares = 0

    def run(self) -> None:
        optimizer, scaler = self.optimizer, self.scaler
        try:
            self._prepare()
            in_buckets = True
        except Whole as whole:
            in_buckets = False
            for reason in whole.args:
                self.known.warn(reason)
        if not in_buckets:
            self.loss.backward()
            scaler.step(optimizer) if scaler else optimizer.step()
        elif scaler and not all(map(scaler.step, self.known.shares[: self.shares])):
            self._sweep(lambda _: None)
        else:
            optimizer.step(self)
        optimizer.zero_grad()
        self.known.hooks.mark()

    # Before a weight changes

    def _prepare(self) -> None:
        optimizer, known = self.optimizer, self.known
        hooked = known.hooks.exist()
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
        # Before the survey, whose many objects would make these old, and slow to find.
        self.retaining = known.hooks.retaining() if self.measures else None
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
        if step_hooks(optimizer):
            self._leave_to("a hook on the optimizer's step")
        if hooked or have_hooks([*graph.leaves, *parameters] if self.hidden else graph.leaves):
            self._leave_to("a backward hook")
        if known.buckets is None or not known.buckets.follow(whole):
            known.buckets = Buckets(whole)
            known.buckets.follow(whole)
        self.buckets = buckets = known.buckets
        buckets.hold_untracked(graph)
        # The saved tensors must go as backward frees them.
        self.graph = graph = graph._replace(saved=[])
        self.reached = buckets.find(graph.leaves)
        self._try_rule()
        if self.measures or self.hidden or graph.recomputes:
            self._rehearse()

    def _leave_to(self, hook: str) -> NoReturn:
        """A hook may read any weight or gradient, and may count its calls. Only the three calls are sure to suit it."""
        if self.whole.layout.distributed:
            raise RuntimeError(
                f"With {hook}, backward_step has to keep all gradients, and cannot tell whether the other ranks do. "
                "No weight was changed. Remove the hook, or use backward() and step()."
            )
        raise Whole(f"{hook} is registered")

    def _try_rule(self) -> None:
        """Takes each branch that this step will, and runs none."""
        optimizer, whole = self.optimizer, self.whole
        optimizer._require_ready(whole)
        for ema in optimizer._emas:
            ema._next_weight()
            ema._split(whole.parameters)
        steps = itertools.compress(whole.steps.objects if whole.steps else (), map(_trained, whole.parameters.objects))
        counts = {1 if each is None else 1 + int(each.item()) for each in steps}
        context: list[Any] = [whole.operands, None, 0, [*[torch.ones((), dtype=torch.float64)] * 2, {}]]
        try:
            if whole.shared:
                raise Partial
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
        except Partial:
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
        if not graph.repeatable:
            raise Whole(
                "a checkpoint's context can be entered only once. Use checkpoint_wrapper, or a plain checkpoint"
            )
        if self.retaining is None:
            self.retaining = self.known.hooks.retaining()
        self.modules = self.known.hooks.modules(buckets.parameters[0] if new else None) if graph.recomputes else []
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
        buckets.rehearsed[shape], self.rehearsed = None, True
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
        others = [*graph.leaves, *(self.retaining or ())]
        with rehearsal.undone(buckets.positions, others, devices, self.modules, graph.stores) as traces:
            try:
                sweep.run(self.loss, True, graph.opaque, functools.partial(self._note, traces) if graph.nests else None)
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

    def _note(self, traces: rehearsal.Traces, tensor: Tensor) -> None:
        """Sees each tensor of a backward that another runs, with leaves and hooks that were not there before."""
        is_leaf = tensor.requires_grad and tensor.is_leaf
        if is_leaf:
            traces.note_gradient(tensor)
        if self.known.hooks.exist() or (is_leaf and have_hooks([tensor])):
            raise RuntimeError(
                "backward_step has to run this backward twice, and a reentrant checkpoint in it has a backward hook. "
                "No weight was changed. Pass use_reentrant=False, or use backward() and step()."
            )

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

    # Stepping

    def step(self) -> None:
        """What the optimizer's step does."""
        try:
            with self._seeded():
                self._step_buckets()
        except BaseException as error:
            if self.stepped:
                self._report_partial(error)
            raise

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
        buckets = self.buckets
        sweep = Sweep(buckets, buckets.seen if self.hidden else self.reached, take, self._come_back)
        # A rehearsal has just held back whatever this graph reads late.
        sweep.run(self.loss, False, self.graph.opaque and not self.rehearsed)
        if self.hidden and not sweep.arrived <= buckets.seen:
            buckets.rehearsed.clear()

    def _come_back(self, index: int) -> None:
        self.buckets.rehearsed.clear()
        raise RuntimeError(
            f"Backward came back to {self.whole.layout.names[index]!r} after giving it a gradient, which it had not "
            "done before. From now on that parameter is stepped last."
        )

    def _report_partial(self, error: BaseException) -> None:
        trained = sum(map(_trained, self.buckets.parameters))
        assign(self.buckets.parameters, itertools.repeat(None))
        message = (
            f"backward_step was cut short, so the step is partial: up to {len(self.stepped)} of {trained} parameters "
            "have taken it, and the others have not. Gradients are cleared. For an exact run, load a checkpoint."
        )
        # Of another type, so that a loop which retries after running out of memory does not step them twice.
        if isinstance(error, Exception):
            raise RuntimeError(f"{message} The cause: {type(error).__name__}: {error}") from error
        warnings.warn(message, stacklevel=2)
