"""Sharpness-aware minimization (Foret et al., 2021), and its adaptive form (Kwon et al., 2021)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _runtime
from ..compat import wrappers
from ..compat.dynamo import untraced
from ..compat.optimizers import holds_hooks
from ..execution.routine import Routine
from ..memory.operand import Borrowed
from ..model.params import FlatParams
from ..tracing.functions import total
from ..versioning import Format
from .bound import is_stepped
from .excursion import Evaluations, Moving, loss_value, require_closure, require_finite
from .optimizer import RuleOptimizer
from .portable import portable
from .stacks.ascent import ascend_members, is_stack


def ascend(p: Tensor, g: Tensor, kept: Tensor, *, rho: float, adaptive: bool) -> None:
    """p <- p + rho T^2 g / |T g|, where T is |p| if `adaptive`, and otherwise 1."""
    size = torch.where(p.isfinite(), p, 0.0)  # a masked logit stays where it is
    scaled = size * g if adaptive else g
    norm = total(scaled * scaled).sqrt()
    moved = p + (size * scaled if adaptive else g) * (rho / (norm + 1e-12))
    kept.copy_(p)
    # A scaled gradient may overflow. The second one then does too, and the GradScaler skips the step.
    p.copy_(torch.where(norm < math.inf, moved, p))


FORMAT = Format("SAM state")
_ASCEND = Routine(ascend)


def _parameters(params: Any) -> list[Any]:
    """Whatever an optimizer of ours takes, as a list that one of torch's takes."""
    if isinstance(params, Tensor):
        raise TypeError("params is a module, a FlatParams or an iterable of parameters, not one tensor.")
    if isinstance(params, FlatParams):
        params._weights.check()
        return list(params._weights.objects)
    return list(params.parameters() if isinstance(params, nn.Module) else params)


def _members(item: Any) -> list[Tensor]:
    if isinstance(item, dict):
        group = [item["params"]] if isinstance(item["params"], Tensor) else item["params"]
        return [parameter for each in group for parameter in _members(each)]
    return [item[1] if isinstance(item, tuple) else item]


@untraced
class SAM(torch.optim.Optimizer):
    """Steps a base optimizer with the gradient at the worst point within `rho` of the weights, to first order.

    It shares the base optimizer's groups, state and hooks, so a scheduler may be given either.

    params: whatever torch.optim takes, a module, or a FlatParams. The base's other parameters are not perturbed.
    base_optimizer: an optimizer, or a class or function that makes one from `params` and `options`.
    adaptive: measure each weight's move relative to its size. `rho` is then about ten times as large.

    >>> weight = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> optimizer = fp.optim.SAM([weight], torch.optim.SGD, rho=0.5, lr=0.1)
    >>> def closure():
    ...     loss = weight.square().sum() / 2
    ...     loss.backward()
    ...     return loss.item()
    >>> optimizer.step(closure)
    12.5
    >>> weight.data
    tensor([2.6700, 3.5600])
    """

    _groups: list[dict[str, Any]]
    _guard: _runtime.Guard | None = None
    _moving: Moving | None = None
    _evaluations: Evaluations | None = None

    def __init__(self, params: Any, base_optimizer: Any, rho: float = 0.05, adaptive: bool = False, **options: Any):
        self.rho, self.adaptive, self.steps = _checked(rho), bool(adaptive), 0
        weights = params._weights if isinstance(params, FlatParams) else None
        self._module = params if isinstance(params, nn.Module) else getattr(weights, "module", None)
        listed, self._fixed = _parameters(params), list[Tensor]()
        if not isinstance(base_optimizer, torch.optim.Optimizer):
            ours = isinstance(base_optimizer, type) and issubclass(base_optimizer, RuleOptimizer)
            self.base_optimizer = base_optimizer(params if ours and self._module is not None else listed, **options)
            return
        if options:
            raise TypeError(f"The base optimizer is already made, so give {min(options)}= to it and not to SAM.")
        self.base_optimizer = base_optimizer
        given = {parameter for item in listed for parameter in _members(item)}
        held = [parameter for group in self.param_groups for parameter in group["params"]]
        self._fixed = [parameter for parameter in held if parameter not in given]
        if len(self._fixed) == len(held):
            raise ValueError("The base optimizer holds none of `params`. Was an iterator of them used up by it?")

    def __getattr__(self, name: str) -> Any:
        # Not the private flags that GradScaler and schedulers look for: those describe the base's own `step`.
        if name == "base_optimizer" or (name.startswith("_") and not holds_hooks(name)):
            raise AttributeError(name)
        return getattr(self.base_optimizer, name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.base_optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.base_optimizer.zero_grad(set_to_none)

    def _bind(self) -> Moving:
        groups = self.base_optimizer.param_groups
        if not (self._guard and self._groups is groups and self._guard.holds()):
            names = {} if self._module is None else {each: name for name, each in self._module.named_parameters()}
            fixed, held = set(self._fixed), (parameter for group in groups for parameter in group["params"])
            self._listed = Borrowed(
                {
                    names.get(each, str(at)): each
                    for at, each in enumerate(held)
                    if each not in fixed and is_stepped(each)
                }
            )
            lists = [groups, *(group["params"] for group in groups)]
            self._groups, self._guard = groups, _runtime.Guard(lists, [(group, ["params"]) for group in groups], None)
        if not (self._moving and self._moving.holds(self._listed)):
            self._moving = Moving(self._listed, None, frozen_too=False)
            self._on_stack = is_stack(self._moving.parameters.objects)
        return self._moving

    def step(self, closure: Callable[[], Any] | None = None, *, scaler: Any = None) -> Any:
        """Calls `closure` twice, each time with cleared gradients, and returns the loss at the unperturbed weights.

        scaler: a GradScaler that the closure scales its loss with. It steps the base optimizer; call its `update()`.
        """
        if closure is None and wrappers.called_to_create_state():
            return self.base_optimizer.step()
        require_closure(closure, "SAM", "computes the loss, calls backward() and returns the loss")
        assert closure is not None
        base = self.base_optimizer
        base.zero_grad()
        moving = self._bind()
        evaluations = self._evaluations = self._evaluations or Evaluations(self._module)
        with torch.enable_grad():
            loss = evaluations.first(closure, moving.parameters)
            operands = moving.parameters, moving.gradients, moving.kept.prepare()
            moving.parameters.clock.ticks = self.steps
            try:
                if self._on_stack:
                    moving.kept.save()
                    ascend_members(moving.parameters.objects, self.rho, self.adaptive)
                else:
                    _ASCEND.run(operands, [{"rho": self.rho, "adaptive": self.adaptive}])
                base.zero_grad()
                perturbed_loss = evaluations.second(closure)
            finally:
                moving.kept.restore()
        # Looked at last, so that the host waits for a GPU only once.
        for value in (loss_value(loss), loss_value(perturbed_loss)):
            if not getattr(base, "skip_nonfinite", False):
                require_finite(value)
        if scaler is None:
            base.step()
        else:
            scaler.step(base)
        self.steps += 1
        return loss

    # The base optimizer's step runs the hooks, so torch need not wrap this one.
    step.hooked = True  # type: ignore[attr-defined]

    def backward_step(self, loss: Tensor, *, scaler: Any = None) -> None:
        raise TypeError("SAM evaluates the loss twice a step, so it has no backward_step. Call step(closure).")

    def _own(self) -> dict[str, Any]:
        return {"format": FORMAT.number, "rho": self.rho, "adaptive": self.adaptive, "steps": self.steps}

    def state_dict(self) -> dict[str, Any]:
        """The base optimizer's, which can load it, and SAM's own options and count under "sam"."""
        saved, own = self.base_optimizer.state_dict(), self._own()
        return portable(saved, sam=tuple(own.items())) if wrappers.called_by_checkpoint() else saved | {"sam": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = [dict(group) for group in state_dict["param_groups"]]
        found = [state_dict.get("sam"), *[group.pop("sam", None) for group in groups]]
        own = FORMAT.opened(dict(next(filter(None, found), self._own())))
        checked = _checked(own["rho"]), bool(own["adaptive"]), int(own["steps"])
        rest = {key: value for key, value in state_dict.items() if key != "sam"}
        self.base_optimizer.load_state_dict(rest | {"param_groups": groups})
        self.rho, self.adaptive, self.steps = checked

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("base_optimizer", "rho", "adaptive", "steps", "_module", "_fixed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _checked(rho: float) -> float:
    if not 0 <= rho < math.inf:
        raise ValueError(f"Invalid rho: {rho!r}. It must be finite and not negative.")
    return float(rho)
