"""Schedule-free AdamW."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..memory.operand import Borrowed
from ..rules.rule import rule
from ..rules.state import state
from .adam import Betas, corrected_root
from .bound import Bound
from .formulas import lesser
from .optimizer import Builtin
from .options import require
from .sgd import penalized

# What each group remembers of its steps, as the package does, and the values before the first.
_PROGRESS = {"k": 0, "lr_max": -1.0, "weight_sum": 0.0, "scheduled_lr": 0.0}


def _weighed(lr: Any, k: Any, lr_max: Any, warmup_steps: int, r: float, weight_lr_power: float) -> tuple[Any, Any, Any]:
    """The rate of the step after `k` others, the highest rate so far, and the step's weight in the average."""
    rate = lr * lesser((k + 1) / warmup_steps, 1) if warmup_steps else lr
    highest = -lesser(-rate, -lr_max)
    return rate, highest, (k + 1) ** r * highest**weight_lr_power


@rule
def schedule_free(
    y: Tensor, g: Tensor, exp_avg_sq: Tensor, z: Tensor = state(torch.clone, exact=True), *,
    lr: float, betas: Betas, eps: float, weight_decay: float, warmup_steps: int, r: float, weight_lr_power: float,
    k: int, lr_max: float, weight_sum: float,
) -> None:  # fmt: skip
    """z takes RMSprop's steps, x is a weighted mean of them, and the model holds y = beta * x + (1 - beta) * z."""
    rate, _, weight = _weighed(lr, k, lr_max, warmup_steps, r, weight_lr_power)
    share = weight / (weight_sum + weight + (weight == 0))
    exp_avg_sq.lerp_(g * g, 1 - betas[1])
    update = penalized(g / (corrected_root(exp_avg_sq, betas[1], k + 1) + eps), y, weight_decay)
    _toward(y, z, share=share)
    y += update * (rate * (betas[0] * (1 - share) - 1))
    z -= update * rate


@rule
def _toward(p: Tensor, z: Tensor, *, share: float) -> None:
    """An infinite weight stays so."""
    p.copy_(torch.where(p == z, p, p.lerp(z, share)))


class AdamWScheduleFree(Builtin):
    """Schedule-free AdamW (Defazio et al., 2024), as in schedulefree.

    Call `train()` before stepping, and `eval()` before evaluating or saving: they move the model between the point
    where gradients are taken and the average.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = fp.optim.AdamWScheduleFree([weight], lr=0.1)
    >>> optimizer.train()
    >>> weight.backward()
    >>> for _ in range(3):
    ...     optimizer.step()
    >>> optimizer.eval()
    >>> weight.data
    tensor([0.8000])
    """

    def __init__(
        self, params: Any, lr: Any = 0.0025, betas: Any = (0.9, 0.999), eps: Any = 1e-8, weight_decay: Any = 0,
        warmup_steps: Any = 0, r: Any = 0.0, weight_lr_power: Any = 2.0, foreach: bool | None = True, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, warmup_steps=warmup_steps, r=r)
        options.update(weight_lr_power=weight_lr_power, foreach=foreach, train_mode=False, **_PROGRESS)
        super().__init__(params, schedule_free, **options)

    def _other_options(self) -> set[str]:
        return {"train_mode", *_PROGRESS}

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        require(
            group["betas"][0] > 0, "betas", group["betas"], "above 0 at first, or eval() could not find the average"
        )
        require(group["warmup_steps"] >= 0, "warmup_steps", group["warmup_steps"], "not negative")

    def train(self) -> None:
        """Moves the model to where gradients are taken, unless it is there."""
        self._enter(True)

    def eval(self) -> None:
        """Moves the model to the average, unless it is there."""
        self._enter(False)

    def _enter(self, training: bool) -> None:
        if all(group["train_mode"] == training for group in self.param_groups):
            return
        self._model.keep_up(self)
        for group in self.param_groups:
            moved = [p for p in group["params"] if "z" in self.state.get(p, ())]
            if moved and group["train_mode"] != training:
                names, beta = self._names_of(moved), group["betas"][0]
                operands = [Borrowed(dict(zip(names, each))) for each in (moved, [self.state[p]["z"] for p in moved])]
                # With no random bits, a resumed run makes the same move.
                numbers = {"share": 1 - beta if training else 1 - 1 / beta, "rounding": "nearest"}
                _toward.routine.run(tuple(operands), [numbers])
            group["train_mode"] = training

    def _require_ready(self, bound: Bound) -> None:
        if not bound.groups[0]["train_mode"]:
            raise RuntimeError(
                "AdamWScheduleFree is not in train mode, so nothing was changed. Call optimizer.train() before "
                "stepping, and optimizer.eval() before evaluating or saving."
            )
        for group in bound.groups if bound.device_counts or isinstance(bound.groups[0]["k"], Tensor) else ():
            self._place(group, bound)

    def _update(self, bound: Bound, weights: list[Any]) -> None:
        self._require_ready(bound)
        super()._update(bound, weights)
        for group in bound.groups:
            self._advance(group, bound)

    def _place(self, group: dict[str, Any], bound: Bound) -> None:
        """Where a CUDA graph repeats the step or the kernel may skip it, the host cannot count."""
        if not bound.device_counts:
            group.update(_as_numbers(group))
        elif bound.layout.segments:
            with torch.inference_mode(False):
                device = bound.layout.segments[0].device
                group.update(
                    {key: torch.as_tensor(group[key], dtype=torch.float64, device=device) for key in _PROGRESS}
                )

    def _advance(self, group: dict[str, Any], bound: Bound) -> None:
        k = group["k"]
        rate, highest, weight = _weighed(
            group["lr"], k, group["lr_max"], group["warmup_steps"], group["r"], group["weight_lr_power"]
        )
        after = {"k": k + 1, "lr_max": highest, "weight_sum": group["weight_sum"] + weight, "scheduled_lr": rate}
        group["train_mode"] = True  # also in a group that was added since train()
        if not isinstance(k, Tensor):
            return group.update(after)
        for key, value in after.items():
            group[key].fill_(torch.where(bound.norms.whole.isfinite(), value, group[key]) if bound.gated else value)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group.update(_as_numbers(group))
        return saved


def _as_numbers(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: type(first)(group[key]) for key, first in _PROGRESS.items()}
