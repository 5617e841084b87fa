"""Defaults that declare an argument of a rule to be state: `fp.state` for each parameter, `fp.shared` for all."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..memory.layout import Layout


class State(NamedTuple):
    init: Callable[..., Any]
    exact: bool
    options: tuple[str, ...]  # the hyperparameters that `init` takes after the parameter


class Shared(NamedTuple):
    value: float


def state(init: Callable[..., Any], *, exact: bool = False) -> Any:
    """As an argument's default: state whose first value is `init(p)`, of any shape, or none if that is None.

    init: gets the parameter's values, in float32 if they are 16-bit, and any hyperparameters that it names. The
        shape of its result may depend on those and on the parameter's shape.
    exact: keeps the state out of `state_dtype`. With int8, a copy of the weights is found without it.

    >>> def anchored(p, g, start=fp.state(torch.clone, exact=True), *, lr=0.5):
    ...     p -= lr * (g + p - start)
    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = fp.optim.RuleOptimizer([weight], anchored)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[weight]["start"]
    tensor([1., 1.])
    """
    if not callable(init):
        raise TypeError(
            f"fp.state takes a function of the parameter, such as torch.zeros_like; got a {type(init).__name__}."
        )
    others = list(inspect.signature(init).parameters.values())[1:] if inspect.isfunction(init) else []
    named = (each for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return State(init, bool(exact), tuple(each.name for each in named if each.default is each.empty))


def shared(value: float) -> Any:
    """As an argument's default: one number of state for the whole optimizer, which starts at `value`.

    The rule sees a 0-d float64 tensor, and updates it in place from numbers, totals and other shared values. That
    happens once a step: every parameter sees the value that the last step left.

    >>> def adagrad_norm(p, g, squares=fp.shared(0.0), *, lr=1.0):
    ...     squares += fp.total(g * g)
    ...     p -= lr * g / squares.sqrt()
    >>> weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    >>> optimizer = fp.optim.RuleOptimizer(weights, adagrad_norm)
    >>> sum(weights).sum().backward()
    >>> optimizer.step()
    >>> optimizer.param_groups[0]["squares"].item()
    4.0
    """
    if not isinstance(value, numbers.Real):
        raise TypeError(f"fp.shared takes a number; got a {type(value).__name__}. For a tensor, use fp.state.")
    return Shared(value)


def require_fitting(key: str, declared: State, lead: Layout, given: Layout, keywords: Mapping[str, Any]) -> None:
    """A Vector of state has a tensor of the right shape for each parameter with such state, and for no other."""
    shapes: dict[tuple[int, ...], tuple[int, ...] | None] = {}
    for segment in (lead.segments[index] for index in lead.weights):
        if segment.whole_shape not in shapes:
            with torch.random.fork_rng([]), torch.no_grad():
                like = torch.ones(segment.whole_shape, device="cpu")
                first = declared.init(like, **{option: keywords[option] for option in declared.options})
            shapes[segment.whole_shape] = None if first is None else tuple(torch.as_tensor(first).shape)
        index, expected = given.find(segment.name, *segment.aliases), shapes[segment.whole_shape]
        found = None if index is None else given.segments[index].whole_shape
        if found != expected:
            has, needs = ("no tensor" if shape is None else f"shape {shape}" for shape in (found, expected))
            raise ValueError(f"The Vector for {key!r} has {has} for {segment.name!r}, where fp.state gives {needs}.")
