"""CAME."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ..rules.rule import PerParameter, rule
from ..rules.state import state
from . import loading
from .formulas import inverse_root, rms, unfactored
from .options import require
from .ported import Ported, ThreeBetas, with_decay

_ROWS = state(lambda p: p.new_zeros(p.shape[:-1]) if p.ndim > 1 else None, exact=True)
_COLUMNS = state(lambda p: p.new_zeros(*p.shape[:-2], p.shape[-1]) if p.ndim > 1 else None, exact=True)


def _factored(squares: Tensor, rows: Tensor, columns: Tensor, beta: float) -> Tensor:
    """Updates the row and column means of `squares`, and returns the inverse root of the estimate that they give."""
    rows, columns = rows.unsqueeze(-1), columns.unsqueeze(-2)
    rows.lerp_(squares.mean(-1, keepdim=True), 1 - beta)
    columns.lerp_(squares.mean(-2, keepdim=True), 1 - beta)
    return inverse_root(rows, columns, rows.mean(-2, keepdim=True))


@rule
def came(
    p: Tensor, g: Tensor, exp_avg: Tensor, exp_avg_sq_hat: Tensor, RMS: PerParameter,
    exp_avg_sq_row: Tensor = _ROWS, exp_avg_sq_col: Tensor = _COLUMNS,
    exp_avg_res_row: Tensor = _ROWS, exp_avg_res_col: Tensor = _COLUMNS, exp_avg_sq: Tensor = state(unfactored), *,
    lr: float, betas: ThreeBetas, weight_decay: float, weight_decouple: bool, fixed_decay: bool,
    clip_threshold: float, ams_bound: bool, eps1: float, eps2: float, maximize: bool,
) -> None:  # fmt: skip
    """With u Adafactor's update and m its mean: p <- p - lr * m / sqrt(s), for s the factored mean of (u - m)^2."""
    RMS.copy_(rms(p))
    g = with_decay(p, g, lr, weight_decay, weight_decouple, fixed_decay, maximize)
    if exp_avg_sq is None:
        scale = _factored(g.square() + eps1, exp_avg_sq_row, exp_avg_sq_col, betas[1])
    else:
        scale = exp_avg_sq.lerp_(g.square() + eps1, 1 - betas[1]).rsqrt()
    if ams_bound:
        scale = (exp_avg_sq_hat.clamp_(min=1 / scale) / betas[1]).rsqrt()
    update = g * scale
    update = update * (1 / (rms(update) / clip_threshold).clamp(min=1))
    exp_avg.lerp_(update, 1 - betas[0])
    confidence: Any = 1
    if exp_avg_sq is None:
        confidence = _factored((update - exp_avg).square() + eps2, exp_avg_res_row, exp_avg_res_col, betas[2])
    p.add_(exp_avg * confidence, alpha=-lr)


def _split_eps(group: Mapping[str, Any]) -> dict[str, Any]:
    """The authors' package has one pair for eps1 and eps2."""
    group = dict(group)
    if "eps" in group:
        eps = group.pop("eps")
        require(isinstance(eps, (tuple, list)) and len(eps) == 2, "eps", eps, "the pair (eps1, eps2)")
        group["eps1"], group["eps2"] = eps
    return group


class CAME(Ported):
    """CAME (Luo et al., 2023), as in pytorch_optimizer. It also takes came_pytorch's `eps=` and its state dicts.

    >>> weight = torch.ones(2, 3, requires_grad=True)
    >>> optimizer = fp.optim.CAME([weight])
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[weight]["exp_avg_sq_col"]
    tensor([0.0010, 0.0010, 0.0010])
    """

    _betas = 3
    _kept_with: ClassVar[Mapping[str, str]] = {"exp_avg_sq_hat": "ams_bound"}

    def __init__(
        self, params: Any, lr: Any = 2e-4, betas: Any = (0.9, 0.999, 0.9999), weight_decay: Any = 0.0,
        weight_decouple: bool = True, fixed_decay: bool = False, clip_threshold: Any = 1.0, ams_bound: bool = False,
        eps1: Any = 1e-30, eps2: Any = 1e-16, maximize: bool = False, foreach: bool | None = None, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, betas=betas, weight_decay=weight_decay, weight_decouple=weight_decouple, eps1=eps1)
        options.update(fixed_decay=fixed_decay, clip_threshold=clip_threshold, ams_bound=ams_bound, eps2=eps2)
        super().__init__(params, came, maximize=maximize, foreach=foreach, **_split_eps(options))

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        for name in "eps1", "eps2":
            require(group[name] >= 0, name, group[name], "not negative")
        require(group["clip_threshold"] > 0, "clip_threshold", group["clip_threshold"], "positive")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and "eps" in param_group:
            param_group.update(_split_eps(param_group))
            del param_group["eps"]
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"] if loading.ABOUT in saved else ():
            group["eps"] = group["eps1"], group["eps2"]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "param_groups" in state_dict:
            state_dict = state_dict | {"param_groups": list(map(_split_eps, state_dict["param_groups"]))}
        super().load_state_dict(state_dict)
