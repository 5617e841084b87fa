"""Finds the state of a user's rule that 8 bits would ruin, by stepping the rule on a small made-up parameter.

A traced program cannot tell: to it, weight decay in a momentum looks like an average of the weights. Every number here
is fixed, so all ranks, and a run and its resumption, come to the same result.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..execution import engines
from ..memory.layout import Segment
from ..rules.fallback import seeded
from ..rules.rule import Rule
from ..tracing.captures import Captures
from ..tracing.constants import is_constant
from ..tracing.errors import RuleError
from ..tracing.numbers import Recorder
from ..tracing.values import as_value

_SIZES = (48, 32, 2)  # by axis; the last is for all further ones
_EARLY = range(1, 13)
_LATE = 2_520_000  # a multiple of most periods
_STEADY = 300  # steps on one gradient, after which a centred variance is smaller than the error of its terms
_ERROR = 0.05  # about that of one rounding
# A signed sum that keeps more of itself at a step gathers error faster than it forgets it. AdEMAMix's was off by 0.7.
_LASTING = 0.995

Maker = Callable[[Tensor, dict[str, Any]], Any]  # an optimizer of one parameter, with state in floats


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, device="cpu").to(like)


def _error(value: Tensor) -> Tensor:
    return value * _noise(value, _seeded(5)) * _ERROR


class _Run:
    """Runs with the same seeds have the same first weights, or the same gradients."""

    def __init__(self, make: Maker, like: Tensor, settings: dict[str, Any], weights: int, gradients: int) -> None:
        self.weights, self.generator = _noise(like, _seeded(weights)) / 32, _seeded(gradients)
        self.optimizer = make(self.weights, settings)
        # Real gradients are far weaker in some directions than in others, which a preconditioner makes up for.
        side = min(like.shape[-1], _SIZES[0])
        turn = torch.linalg.qr(torch.randn(side, side, generator=_seeded(0), device="cpu")).Q
        self.mixing = (torch.logspace(0.5, -2, side, device="cpu")[:, None] * turn).to(like)

    def gradient(self) -> Tensor:
        gradient = _noise(self.weights, self.generator) / 32
        gradient[..., : len(self.mixing)] = gradient[..., : len(self.mixing)] @ self.mixing
        return gradient

    @property
    def state(self) -> dict[str, Tensor]:
        entry = self.optimizer.state[self.weights]
        return {
            key: value
            for key, value in entry.items()
            if value.shape == self.weights.shape and value.is_floating_point()
        }

    def step(self, count: int, gradient: Tensor) -> None:
        self.weights.grad = gradient.clone()
        if entry := self.optimizer.state[self.weights]:
            entry["step"].fill_(count - 1)
        self.optimizer._update(self.optimizer._bind(), [])

    def disturbed(self, count: int, gradient: Tensor, errors: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The update and the state that a step would give, with these errors in its state."""
        entry, group = self.optimizer.state[self.weights], self.optimizer.param_groups[0]
        kept = [
            (each, each.clone()) for each in (self.weights, *entry.values(), *map(group.get, self.optimizer._shared))
        ]
        try:
            for key, error in errors.items():
                entry[key] += error
            self.step(count, gradient)
            return self.weights - kept[0][1], {key: value.clone() for key, value in self.state.items()}
        finally:
            for tensor, before in kept:
                tensor.copy_(before)


def _following_weights(run: _Run, other_weights: _Run, other_gradients: _Run) -> Iterator[str]:
    """A copy or an average of them, whose steps are far smaller than its values. Or what follows neither: a count."""
    for key, value in run.state.items():
        if value.any() and value.dist(other_weights.state[key]) >= value.dist(other_gradients.state[key]) / 2:
            yield key


def _sensitive(run: _Run, count: int, gradient: Tensor) -> Iterator[str]:
    """State whose error lasts, or outweighs the update. A sum of squares outgrows its old errors."""
    state, (update, after) = run.state, run.disturbed(count, gradient, {})
    for key, value in state.items():
        error = _error(value)
        its_update, its_after = run.disturbed(count, gradient, {key: error})
        lasts = value.any() and its_after[key].dist(after[key]) > _LASTING * error.norm()
        if lasts and (value.min() < 0 or (value.round().equal(value) and value.max() < 1 << 16)):
            yield key
        if update.isfinite().all() and update.any() and not its_update.dist(update) < update.norm():
            yield key


def _counts(rule: Rule, settings: Mapping[str, Any]) -> list[int]:
    """Those at which a rule is likely to take another branch."""
    named = [*settings.values(), *inspect.unwrap(rule.__wrapped__).__code__.co_consts, _LATE]
    marks = (each for each in named if type(each) is int and _EARLY[-1] <= each <= _LATE)
    return sorted({mark + offset for mark in marks for offset in (-1, 0, 1)}.difference(_EARLY))


def _tried(rule: Rule, make: Maker, like: Tensor, settings: dict[str, Any]) -> frozenset[str]:
    runs = [_Run(make, like, settings, *seeds) for seeds in ((1, 2), (3, 2), (1, 4))]
    found, late = set[str](), _counts(rule, settings)

    def advance(count: int) -> None:
        for run in runs:
            run.step(count, run.gradient())
        found.update(_following_weights(*runs))

    for count in _EARLY:
        advance(count)
    gradient = (steady := _Run(make, like, settings, 1, 6)).gradient()
    found.update(_sensitive(runs[0], _EARLY[-1] + 1, gradient))
    # A rule need not be defined for counts beyond the end of its schedule.
    with contextlib.suppress(Exception):
        for count in range(1, _STEADY):
            steady.step(count, gradient)
        for key, value in steady.state.items() if steady.weights.isfinite().all() else ():
            if steady.disturbed(_STEADY, gradient, {key: _error(value)})[0].isnan().any():
                found.add(key)
    with contextlib.suppress(Exception):
        for count in late:
            advance(count)
        found.update(_sensitive(runs[0], late[-1] + 1, gradient))
    # What has the parameter's shape only in a larger one has not been tried.
    return frozenset(found | (rule.states.keys() - runs[0].state.keys()))


def _is_closed(rule: Rule, settings: Mapping[str, Any]) -> bool:
    """Whether its plain loop can reach nothing but its tensors, so that nobody can tell how often it is called."""
    captures = Captures(Recorder((), as_value))
    try:
        captures.shimmed(rule.__wrapped__)  # type: ignore[arg-type]
    except RuleError:
        return False
    # Betas from a configuration file are a list. A log starts empty.
    fixed = all(is_constant(tuple(each) if type(each) is list and each else each) for each in settings.values())
    return fixed and not captures.volatile and "print" not in captures.names


def _made(kind: Callable[..., Any], rule: Rule, weights: Tensor, settings: dict[str, Any]) -> Any:
    own = {key: each.copy() if type(each) is list else each for key, each in settings.items()}
    return kind([weights], rule, **own | {"seed": 0})


class Trials:
    """One for each number of axes and set of hyperparameters."""

    def __init__(self, rule: Rule, kind: Callable[..., Any]) -> None:
        self.rule, self.kind, self._found = rule, kind, dict[tuple[int, str], Container[str]]()
        # Rules of its own, whose branches do not weigh on the plans of real steps. One that fuses has no side effect.
        self._rule = functools.cache(functools.partial(Rule, rule.__wrapped__))

    def delicate(self, parameter: Segment, group: Mapping[str, Any]) -> Container[str]:
        if group["state_dtype"] is not torch.int8:
            return ()
        settings = {key: group[key] for key in self.rule.keywords if key in group and key not in self.rule.shared}
        # Where a schedule stands must not change the result.
        settings |= {"lr": 1e-3} if isinstance(settings.get("lr"), (int, float, Tensor)) else {}
        form = len(parameter.whole_shape), repr(settings)
        if form not in self._found:
            options = {name: group[name] for each in self.rule.states.values() for name in each.options}
            self._found[form] = self._try(parameter, options | settings)
        return self._found[form]

    def _try(self, parameter: Segment, settings: dict[str, Any]) -> Container[str]:
        """A rule may count on its parameter's sizes, dtype or device. If it runs on neither, all stays wide."""
        small = tuple(_SIZES[min(axis, 2)] for axis in range(len(parameter.whole_shape)))
        real = parameter.whole_shape, torch.promote_types(parameter.dtype, torch.float32), parameter.device
        cpu = torch.device("cpu")
        interpreted = engines.choose(cpu, [torch.float32]) == "cuda"  # where a trial would take minutes
        loops = self.rule.fallback and _is_closed(self.rule, settings)
        make = functools.partial(_made, self.kind, self._rule(loops))
        for shape, dtype, device in (small, torch.float32, cpu), real:
            with (
                contextlib.suppress(Exception),
                engines.engine("auto") if interpreted else contextlib.nullcontext(),
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(device.type, enabled=False),
                seeded(0, "trial", device),
            ):
                return _tried(self.rule, make, torch.empty(shape, dtype=dtype, device=device), settings)
        if self.rule.fallback and not loops:
            warnings.warn(
                f"The state of rule {self.rule.__name__!r} stays in floats. Finding what can take 8 bits would call it "
                "hundreds of times, and it prints or reaches something changeable outside itself. Pass numbers as "
                "keywords, keep counts in its state, and return what you log.",
                stacklevel=2,
            )
        return self.rule.tensors
