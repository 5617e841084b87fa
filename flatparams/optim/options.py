"""Checks on hyperparameters, by their usual names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..tracing.keywords import STREAM
from ..tracing.trace import ROUNDINGS
from ..versioning import Format

# Of each param group, with the state of its parameters. Format 2 adds 8-bit state, and only a group with that has it.
FORMAT = Format("optimizer state", dict)
# Every optimizer takes these. `foreach` and `fused` choose among torch's implementations, and change nothing here.
COMMON = {
    "rounding": "stochastic",
    "state_dtype": None,
    "max_grad_norm": None,
    "skip_nonfinite": False,
    STREAM: None,
    "format": 1,
}
ACCEPTED = frozenset({*COMMON, "seed", "foreach", "fused", "capturable", "differentiable"})

_NOT_NEGATIVE = ("eps", "weight_decay", "momentum", "alpha", "lr_decay", "momentum_decay", "initial_accumulator_value")


def require(condition: Any, name: str, value: Any, expected: str) -> None:
    if not condition:
        raise ValueError(f"Invalid {name}: {value!r}. It must be {expected}.")


def format_of(group: Mapping[str, Any]) -> int:
    return 2 if group.get("state_dtype") is torch.int8 else 1


def check_common(group: Mapping[str, Any]) -> None:
    """What holds for any rule."""
    FORMAT.opened(group)
    for name, value in group.items():
        for item in value if isinstance(value, tuple) else [value]:
            require(not (isinstance(item, float) and math.isnan(item)), name, value, "a number")
    lr, dtype, limit = group.get("lr", 0), group.get("state_dtype"), group.get("max_grad_norm")
    require(not isinstance(lr, torch.Tensor) or lr.numel() == 1, "lr", lr, "a number or a tensor of one element")
    require(lr is None or callable(lr) or 0 <= lr < math.inf, "lr", lr, "finite and not negative")
    require(
        group.get("rounding", ROUNDINGS[0]) in ROUNDINGS, "rounding", group.get("rounding"), "'stochastic' or 'nearest'"
    )
    require(
        dtype in (None, torch.int8, torch.bfloat16, torch.float32, torch.float64),
        "state_dtype",
        dtype,
        "int8, bfloat16, float32 or float64. In float16, the squares of ordinary gradients round to zero",
    )
    require(limit is None or limit > 0, "max_grad_norm", limit, "positive, or None for no clipping")
    skips = group.get("skip_nonfinite", False)
    require(skips in (True, False), "skip_nonfinite", skips, "True or False")
    require(not group.get("differentiable"), "differentiable", True, "False: autograd cannot follow a fused step")


def check_builtin(group: Mapping[str, Any]) -> None:
    for name in _NOT_NEGATIVE:
        require(0 <= group.get(name, 0) < math.inf, name, group.get(name), "finite and not negative")
    betas = group.get("betas", (0, 0))
    require(len(betas) == 2 and all(0 <= beta < 1 for beta in betas), "betas", betas, "two numbers from 0 up to 1")
    require(0 <= group.get("rho", 0) <= 1, "rho", group.get("rho"), "from 0 to 1")
