"""MeZO (Malladi et al., 2023): SGD from two forward passes and no backward pass."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..compat import wrappers
from ..compat.dynamo import untraced
from ..execution.routine import Routine
from ..memory.clock import spaced
from ..memory.layout import Layout
from ..memory.operand import Borrowed
from ..model.params import FlatParams
from ..tracing.functions import total
from ..tracing.keywords import STREAM
from . import options
from .excursion import Evaluations, Moving, loss_value, require_closure, require_finite
from .groups import members
from .optimizer import RuleOptimizer
from .sgd import penalized
from .step import clipped

# Odd, and far from every small multiple of itself, so that runs with nearby seeds share no step's noise.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def ahead(p: Tensor, kept: Tensor, *, eps: float) -> None:
    kept.copy_(p)
    p += eps * torch.randn_like(p)


def behind(p: Tensor, kept: Tensor, *, eps: float) -> None:
    p.copy_(kept - eps * torch.randn_like(p))


def descend(
    p: Tensor,
    kept: Tensor,
    *,
    lr: float,
    eps: float,
    weight_decay: float,
    max_grad_norm: float | None = None,
    difference: float = 0.0,
) -> None:
    """p <- kept - lr * (difference / (2 eps) * z + weight_decay * kept)."""
    g = difference / (2 * eps) * torch.randn_like(p)
    g = g if max_grad_norm is None else clipped(g, max_grad_norm)
    p.copy_(kept - lr * penalized(g, kept, weight_decay))


def estimate_norm(p: Tensor, *, eps: float, difference: float) -> Tensor:
    return total((difference / (2 * eps) * torch.randn_like(p)).square()).sqrt()


_AHEAD, _BEHIND, _DESCEND, _NORM = map(Routine, (ahead, behind, descend, estimate_norm))


def _replaying(closure: Callable[[], Any], layout: Layout) -> Callable[[], Any]:
    """`closure` under no_grad, with the generators that dropout may use set back to their present state each time."""
    devices = layout.derived("accelerators", lambda: [*{s.device for s in layout.segments if s.device.type != "cpu"}])
    host = torch.get_rng_state()
    states = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def replay() -> Any:
        # Set before the first run too: cuDNN seeds its RNN dropout anew only after that.
        torch.set_rng_state(host)
        for device, state in states.items():
            torch.get_device_module(device).set_rng_state(state, device)
        with torch.no_grad():
            return closure()

    return replay


@untraced
class MeZO(RuleOptimizer):
    """Estimates the gradient as (L(p + eps z) - L(p - eps z)) / (2 eps) * z, for Gaussian noise z that is never stored.

    Unlike the published loop it keeps one copy of the weights, and so undoes its perturbations exactly in any dtype.
    It moves the parameters that require grad, or all that a FlatParams holds.

    seed: with the step's count, it fixes the noise. By default it is drawn from torch's generator, once.
    device: where to keep the copy, such as "cpu".

    >>> weight = torch.ones(3, requires_grad=True)
    >>> optimizer = fp.optim.MeZO([weight], lr=0.1, seed=0)
    >>> for _ in range(100):
    ...     loss = optimizer.step(lambda: weight.square().sum())
    >>> bool(loss < 1e-4)
    True
    """

    _moving: Moving | None = None
    _whole: Borrowed | None = None
    _evaluations: Evaluations | None = None

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-6,
        eps: Any = 1e-3,
        weight_decay: Any = 0.0,
        *,
        seed: int | None = None,
        device: Any = None,
        **common: Any,
    ) -> None:
        self._device, self._frozen_too = device and torch.device(device), isinstance(params, FlatParams)
        seed = int(torch.randint((1 << 63) - 1, (), device="cpu")) if seed is None else operator.index(seed)
        progress: dict[str, Any] = {"seed": seed, "steps": 0}
        super().__init__(params, descend, lr=lr, eps=eps, weight_decay=weight_decay, **progress, **common)

    def _other_options(self) -> set[str]:
        return {"steps"}

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        options.check_builtin(group)
        if not 0 < group["eps"] < math.inf:
            raise ValueError(f"Invalid eps: {group['eps']!r}. It must be finite and positive.")

    def _create_state(self) -> None:
        """Its progress lies in the groups."""

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's estimate of the gradient, before clipping."""
        moving, first = self._moving, self.param_groups[0]
        if moving is None or not first["steps"]:
            return None
        seed = first["seed"] + (first["steps"] - 1) * _SEED_STRIDE
        return _NORM.run((moving.parameters,), [group | {"seed": seed} for group in self.param_groups], moving.grouping)

    def _move(self) -> tuple[Moving, Any, list[Any]]:
        """What this step's routines run on."""
        bound = self._bind()
        if not (self._moving and self._moving.holds(bound.parameters)):
            self._moving = Moving(bound.parameters, bound.grouping.indices, self._frozen_too, self._device)
        moving, first = self._moving, self.param_groups[0]
        seed = first["seed"] + first["steps"] * _SEED_STRIDE
        numbers = [{**group, "seed": seed} for group in self.param_groups]
        operands = moving.parameters, moving.kept.prepare()
        moving.parameters.clock.ticks = spaced(3 * first["steps"], first.get(STREAM))
        return moving, operands, numbers

    def _step(self, closure: Any = None) -> Any:
        if closure is None and wrappers.called_to_create_state():
            return None
        require_closure(closure, "MeZO", "returns the loss")
        (moving, operands, numbers), first = self._move(), self.param_groups[0]
        evaluations = self._evaluations = self._evaluations or Evaluations(self._model.module)
        weights = [ema._next_weight() for ema in self._emas]
        layout = moving.parameters.layout
        replayed = _replaying(closure, layout)
        try:
            _AHEAD.run(operands, numbers, moving.grouping)
            loss = evaluations.first(replayed, moving.parameters)
            losses = [loss_value(loss)]
            _BEHIND.run(operands, numbers, moving.grouping)
            losses.append(loss_value(evaluations.second(replayed)))
            if evaluations.replicas or layout.distributed:
                losses = _over_ranks(losses, first["seed"], evaluations.replicas)
            if self.skip_nonfinite and not all(map(math.isfinite, losses)):
                moving.kept.restore()
                self._count_skip(torch.tensor(True, device="cpu"))
                return loss
            for value in losses:
                require_finite(value)
            for group in numbers:
                group["difference"] = losses[0] - losses[1]
            _DESCEND.run(operands, numbers, moving.grouping)
        except BaseException:
            moving.kept.restore()
            raise
        for group in self.param_groups:
            group["steps"], group["difference"] = group["steps"] + 1, losses[0] - losses[1]
        try:
            for ema, weight in zip(self._emas, weights):
                ema._apply(weight)
                ema._advance()
        except BaseException:
            for ema in self._emas:
                ema._interrupted()
            raise
        mean = losses[0] / 2 + losses[1] / 2
        return torch.full_like(loss, mean) if isinstance(loss, Tensor) and loss.is_floating_point() else mean

    def _step_runs(self, runs: list[MeZO], closure: Any) -> Any:
        """On `ens.stacked`. The closure sees all members moved at once, and each then steps on its own two losses."""
        require_closure(closure, "MeZO", "returns each member's loss")
        moves, losses = [run._move() for run in runs], list[Tensor]()
        whole = Borrowed(dict(zip(self._names_of(everything := members(self.param_groups)), everything)))
        self._whole = self._whole if self._whole and self._whole.layout is whole.layout else whole
        evaluations = self._evaluations = self._evaluations or Evaluations(self._model.module)
        replayed = _replaying(closure, whole.layout)
        try:
            for routine in (_AHEAD, _BEHIND):
                for moving, operands, numbers in moves:
                    routine.run(operands, numbers, moving.grouping)
                loss = evaluations.second(replayed) if losses else evaluations.first(replayed, self._whole)
                if not isinstance(loss, Tensor) or loss.shape != (len(runs),):
                    raise TypeError(
                        f"On ens.stacked, the closure must return a tensor of the {len(runs)} members' losses. "
                        "The weights are unchanged."
                    )
                losses.append(loss)
        finally:
            for moving, _, _ in moves:
                moving.kept.restore()
        pairs = torch.stack(losses, 1).tolist()
        if evaluations.replicas:
            pairs = [_over_ranks(pair, self.param_groups[0]["seed"], evaluations.replicas) for pair in pairs]
        if self.skip_nonfinite:
            self._count_skip(~torch.tensor(pairs, dtype=torch.float64, device="cpu").isfinite().all(1))
        for value in () if self.skip_nonfinite else itertools.chain(*pairs):
            require_finite(value)
        for run, pair in zip(runs, pairs):
            run._step(iter(pair).__next__)
        return losses[0] / 2 + losses[1] / 2

    def backward_step(self, loss: Tensor, *, scaler: Any = None) -> None:
        raise TypeError("MeZO needs no backward, so it has no backward_step. Call step(closure).")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_device": self._device, "_frozen_too": self._frozen_too}


def _over_ranks(losses: list[float], seed: int, group: Any) -> list[float]:
    """With no backward pass to synchronize them, ranks would each follow their own batch and drift apart."""
    rows: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(rows, (seed, *losses), group)
    seeds, *columns = zip(*rows)
    if len(set(seeds)) > 1:
        raise ValueError("The ranks' MeZO seeds differ, so they would drift apart. Give each the same seed=.")
    return [sum(column) / len(rows) for column in columns]
