"""Prodigy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..memory.alias import normal_mode
from ..memory.shards import is_dtensor
from ..rules.rule import rule
from ..rules.state import shared, state
from ..tracing.functions import total
from .adam import Betas
from .bound import Bound
from .coded import SMALLEST
from .description import widened
from .groups import Globs
from .loading import ABOUT
from .optimizer import Builtin
from .options import require
from .ported import Entry, converted
from .sgd import penalized


def _sample(x: Tensor, slice_p: int) -> Tensor:
    """The elements that the distance is estimated from."""
    return x if slice_p == 1 else x.flatten()[::slice_p]


def _estimating(group: Mapping[str, Any]) -> dict[str, Any] | None:
    """The hyperparameters of the one estimate that all groups share, or None while globs stand for some."""
    found = {name: group[name] for name in ("d0", "d_coef", "growth_rate", "beta3")}
    betas = group["betas"] if group["beta3"] is None else (None, None)
    if any(isinstance(value, Mapping) for value in (betas, *found.values())):
        return None
    return found | {"betas[1]": betas[1]}


@rule
def prodigy(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor,
    s: Tensor = state(lambda p, slice_p: torch.zeros_like(_sample(p, slice_p))),
    p0: Tensor = state(lambda p, slice_p: _sample(p, slice_p).clone(), exact=True),
    d: Tensor = shared(1e-6), d_max: Tensor = shared(1e-6), d_hat: Tensor = shared(1e-6),
    d_numerator: Tensor = shared(0.0), d_denom: Tensor = shared(0.0), k: Tensor = shared(0), *,
    lr: float, betas: Betas, beta3: float | None, eps: float, weight_decay: float, decouple: bool,
    use_bias_correction: bool, safeguard_warmup: bool, d0: float, d_coef: float, growth_rate: float, slice_p: int,
) -> None:  # fmt: skip
    """Adam at the rate lr * d, where d grows toward sum(g . (p0 - p)) / |s|, a lower bound on the distance to go."""
    (b1, b2), b3 = betas, math.sqrt(betas[1]) if beta3 is None else beta3
    rate = d * lr * ((1 - b2 ** (k + 1)).sqrt() / (1 - b1 ** (k + 1)) if use_bias_correction else 1)
    g = g if decouple else penalized(g, p, weight_decay)
    mean = g * d
    if lr > 0:
        exp_avg_sq.lerp_(mean.square(), 1 - b2)
        mean = exp_avg.lerp_(mean, 1 - b1) if b1 else mean
        s.mul_(b3).add_(_sample(g, slice_p) * (d / d0 * (d if safeguard_warmup else rate)))
    numerator = b3 * d_numerator + total(_sample(g, slice_p) * (p0 - _sample(p, slice_p)) * (d / d0 * rate))
    denominator = total(s.abs() * (lr > 0))
    estimate = d_coef * numerator / denominator
    highest = d_max.clamp(min=estimate)
    grown = highest.clamp(max=torch.where(d == d0, d.clamp(min=estimate), d) * growth_rate)
    moves = denominator != 0  # until a gradient has come, the step is not taken and not counted
    mean = mean if b1 else g * torch.where(moves, grown, d)
    for old, new in (d, grown), (d_max, highest), (d_hat, estimate), (d_numerator, numerator), (d_denom, denominator):
        old.copy_(torch.where(moves, new, old))
    k += moves
    if lr > 0:
        rate = rate * moves
        p *= 1 - rate * weight_decay if decouple else 1
        p -= rate * mean / (exp_avg_sq.sqrt() + d * eps)


def _may_shrink(parameter: Tensor) -> bool:
    """Whether one 0 may stand for its `p0`. That takes a kernel more, and ranks or a stack's members might disagree."""
    return type(parameter) is torch.nn.Parameter and parameter.numel() >= SMALLEST


def _flattened(entry: Entry, parameter: Tensor, group: Mapping[str, Any]) -> Entry:
    floats = (key for key in ("s", "p0") if key in entry and entry[key].is_floating_point())
    return entry | {
        key: entry[key].flatten()
        for key in floats
        if not is_dtensor(entry[key]) and entry[key].ndim >= min(parameter.ndim, 1)
    }


class Prodigy(Builtin):
    """Prodigy (Mishchenko and Defazio, 2023), as in prodigyopt: Adam that finds its own rate. Leave `lr` at 1.

    Groups may have any `lr`, and one with 0 does not move. The rate found is `param_groups[0]["d"]`, a 0-d tensor.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = fp.optim.Prodigy([weight])
    >>> for _ in range(10):
    ...     weight.grad = weight.detach().clone()
    ...     optimizer.step()
    >>> bool(optimizer.param_groups[0]["d"] > 1e-4)
    True
    """

    def __init__(
        self, params: Any, lr: Any = 1.0, betas: Any = (0.9, 0.999), beta3: float | None = None, eps: Any = 1e-8,
        weight_decay: Any = 0, decouple: bool = True, use_bias_correction: bool = False, safeguard_warmup: bool = False,
        d0: float = 1e-6, d_coef: float = 1.0, growth_rate: float = math.inf, fsdp_in_use: bool = False,
        slice_p: int = 1, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, beta3=beta3, eps=eps, weight_decay=weight_decay, decouple=decouple)
        options.update(use_bias_correction=use_bias_correction, safeguard_warmup=safeguard_warmup, slice_p=slice_p)
        options.update(d0=d0, d=d0, d_max=d0, d_hat=d0, d_coef=d_coef, growth_rate=growth_rate, fsdp_in_use=fsdp_in_use)
        super().__init__(params, prodigy, **options)

    def _other_options(self) -> set[str]:
        """`fsdp_in_use` changes nothing: totals cover the shards of `fully_shard` by themselves."""
        return {"fsdp_in_use"}

    def _prepare(self) -> None:
        super()._prepare()
        self._description.uniform = ("p0",)

    def _allocate(self, bound: Bound, wanted: Mapping[str, Sequence[int]]) -> None:
        """As in prodigyopt, a parameter that starts at zero, such as LoRA's B, has one 0 for `p0`."""
        new = (bound.parameters.objects[index] for index in wanted.get("p0", ()))
        if zeros := [p for p in new if _may_shrink(p) and not p.count_nonzero()]:
            with normal_mode():
                for p in zeros:
                    self.state[p].setdefault("step", 0)
                    self.state[p]["p0"] = torch.zeros((), dtype=widened(p.dtype), device=p.device)
            bound.describe_parameters()
        super()._allocate(bound, wanted)

    def _always_kept(self) -> list[str]:
        return ["s", "p0"]

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        for name in "d0", "eps", "d_coef", "growth_rate":
            require(group[name] > 0, name, group[name], "positive")
        require(0 <= (group["beta3"] or 0) <= 1, "beta3", group["beta3"], "from 0 to 1, or None for sqrt(betas[1])")
        require(isinstance(every := group["slice_p"], int) and every > 0, "slice_p", every, "a positive integer")

    def _split(self, group: dict[str, Any], globs: Globs) -> list[dict[str, Any]]:
        parts = super()._split(group, globs)
        earlier = itertools.takewhile(lambda each: each is not group, self.param_groups)
        for before, after in itertools.pairwise(filter(None, map(_estimating, [*earlier, *parts]))):
            for name, value in before.items():
                wanted = f"{value} as in the first param group, since Prodigy finds one rate for all of them"
                require(after[name] == value, name, after[name], wanted)
        return parts

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        # A distributed checkpoint is loaded into tensors that are made before it is known which were zero.
        for own, group in zip(self.param_groups, () if ABOUT in saved else saved["param_groups"]):
            for p, number in zip(own["params"], group["params"]):
                entry = saved["state"].get(number, {})
                if "p0" in entry and p.ndim > entry["p0"].ndim == 0:
                    entry["p0"] = entry["p0"].expand(_sample(p.detach(), own["slice_p"]).shape).clone()
        return converted(self, saved, _flattened)

    def _restored(self, entry: Entry, parameter: Tensor, group: Mapping[str, Any]) -> Entry:
        entry, count = dict(entry), -(-parameter.numel() // group["slice_p"])
        if isinstance(start := entry.get("p0"), Tensor) and not start.ndim and not _may_shrink(parameter):
            entry["p0"] = start.expand(count)
        for key in ("s", "p0") if group["slice_p"] == 1 else ():
            if isinstance(value := entry.get(key), Tensor) and value.shape == (count,) and not is_dtensor(value):
                entry[key] = value.reshape(parameter.shape)
        return entry
