"""Whether a step needs torch's wrapper, which runs hooks and labels it for the profiler. In doubt, it does."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .lookup import private


def _hooks(name: str) -> Callable[[Optimizer], Any]:
    return operator.attrgetter(name) if name in Optimizer.__annotations__ else lambda _: True


pre_hooks, post_hooks = _hooks("_optimizer_step_pre_hooks"), _hooks("_optimizer_step_post_hooks")
global_pre_hooks = private("torch.optim.optimizer:_global_optimizer_pre_hooks", True)
global_post_hooks = private("torch.optim.optimizer:_global_optimizer_post_hooks", True)
profiling = private("torch._C:_autograd._profiler_enabled", lambda: True)


def holds_hooks(name: str) -> bool:
    """Whether an optimizer keeps hooks under this attribute."""
    return name.endswith("_hooks")
