"""Torch's wrapper around a step, which runs hooks and labels the step for the profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .dynamo import untraced
from .lookup import private

_HOOKS_KNOWN = {"_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"} <= Optimizer.__annotations__.keys()
# Each fallback is true, so that in doubt the wrapper runs.
_global_pre_hooks: Any = private("torch.optim.optimizer:_global_optimizer_pre_hooks", True) if _HOOKS_KNOWN else True
_global_post_hooks = private("torch.optim.optimizer:_global_optimizer_post_hooks", True)
_profiling = private("torch._C:_autograd._profiler_enabled", lambda: True)
_wrapped = Optimizer.profile_hook_step(lambda self, *closure: self._step(*closure))
_own_hooks: set[int] = set()


def before_foreign_steps(hook: Callable[..., None]) -> None:
    """Registers a global hook that is of no concern to a Stepper, which goes on as if there were none."""
    _own_hooks.add(register_optimizer_step_pre_hook(hook).id)


def _has_global_pre_hooks() -> bool:
    return _global_pre_hooks is True or len(_global_pre_hooks) > len(_own_hooks)


@untraced
class Stepper(Optimizer):
    """Its `step` calls `_step`, and skips an idle wrapper, which costs as much as a small model's step."""

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        hooked = (_global_pre_hooks and _has_global_pre_hooks()) or _global_post_hooks
        hooked = hooked or self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        # The wrapper already surrounds the `step` of a subclass that overrides this one.
        if (hooked or _profiling()) and type(self).step is Stepper.step:
            return _wrapped(self) if closure is None else _wrapped(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]


def step_hooks(optimizer: Optimizer) -> bool:
    """Whether any may run around its step."""
    shared = _has_global_pre_hooks() or _global_post_hooks
    return bool(shared or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def holds_hooks(name: str) -> bool:
    """Whether an optimizer keeps hooks under this attribute."""
    return name.endswith("_hooks")
