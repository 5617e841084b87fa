"""What the optimizers with a namesake in pytorch_optimizer share: its weight decay, and its count for each group."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from . import loading
from .adam import decayed
from .optimizer import Builtin
from .options import require

Entry = dict[str, Any]
ThreeBetas = tuple[float, float, float]


def with_decay(
    p: Tensor, g: Tensor, lr: float, weight_decay: float, weight_decouple: bool, fixed_decay: bool, maximize: bool
) -> Tensor:
    """Applies weight decay and returns the gradient. A fixed decay is not scaled by the learning rate."""
    return decayed(p, g, 1 if fixed_decay else lr, weight_decay, weight_decouple, maximize)


def converted(
    optimizer: Builtin, saved: dict[str, Any], convert: Callable[[Entry, Tensor, Mapping[str, Any]], Entry]
) -> dict[str, Any]:
    """The optimizer's state dict, with `convert(entry, parameter, group)` for each parameter's state.

    One that torch.distributed.checkpoint asks for stays as it is: that fills its tensors in place, and shards them.
    """
    if loading.ABOUT not in saved:
        return saved
    state = dict(saved["state"])
    for group, own in zip(saved["param_groups"], optimizer.param_groups):
        for number, parameter in zip(group["params"], own["params"]):
            if state.get(number):
                state[number] = convert(state[number], parameter, group)
    return saved | {"state": state}


def _furthest(state: Mapping[Any, Entry], group: Mapping[str, Any]) -> int:
    return max((int(state.get(number, {}).get("step", 0)) for number in group["params"]), default=0)


class Ported(Builtin):
    """It counts steps for each parameter, and saves each group's highest count too, where the package reads it."""

    _betas: ClassVar[int] = 2

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check({**group, "betas": (0, 0)})
        betas = group["betas"]
        fits = len(betas) == self._betas and all(0 <= beta < 1 for beta in betas)
        require(fits, "betas", betas, f"{self._betas} numbers from 0 up to 1")

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"] if loading.ABOUT in saved else ():
            group["step"] = _furthest(saved["state"], group)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The package carries our counts along unchanged while it advances the group's.
        state = dict(state_dict.get("state", {}))
        for group in state_dict.get("param_groups", ()):
            if (since := int(group.get("step", 0)) - _furthest(state, group)) > 0:
                for number in filter(state.get, group["params"]):
                    state[number] = state[number] | {"step": int(state[number].get("step", 0)) + since}
        super().load_state_dict(state_dict | {"state": state} if state else state_dict)
