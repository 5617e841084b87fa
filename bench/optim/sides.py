"""Our optimizer beside its peers, each on a model of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import timm.optim
import torch
from torch import Tensor

import flatparams as fp

from ..agreement import same_update
from ..harness import Call, Contest, flat_of
from ..models import Setting, trainable
from ..peers import Lists, compiled, expert, zeros

Maker = Callable[[list[Tensor]], Call]
# A step takes as long at any rate. At the usual ones, it would be lost in the rounding of 16-bit weights.
LR = 0.1


def steps(
    setting: Setting,
    ours: Callable[[fp.FlatParams], Call],
    peers: Mapping[str, Maker],
    reads: int,
    writes: int,
    tolerance: float = 1e-4,
) -> Contest:
    """`reads` and `writes` count state tensors; each maker takes parameters and gives the call to time."""
    sides = {name: trainable(setting.model(gradients=True)) for name in peers}
    calls = {name: make(sides[name]) for name, make in peers.items()}
    model = setting.model(gradients=True)
    call, weights = ours(flat_of(model, setting)), trainable(model)
    check = same_update(weights.copy, *(side.copy for side in sides.values()), tolerance=tolerance)
    size, state = sum(p.nbytes for p in weights), sum(4 * p.numel() for p in weights)
    traffic = (2 * size + reads * state, size + writes * state) if reads >= 0 else (0, 0)
    return Contest(call, calls, check, *traffic)


def forms_of(setting: Setting, optimizer: Any, **options: Any) -> dict[str, Maker]:
    """Every implementation that a library's optimizer offers."""
    flags = inspect.signature(optimizer).parameters
    forms = {"foreach": {"foreach": True}, "loop": {"foreach": False}} if "foreach" in flags else {"loop": {}}
    # On a CPU, the fused SGD of torch 2.11 leaves some 16-bit elements unchanged.
    faulty = optimizer is torch.optim.SGD and setting.dtype.itemsize == 2 and torch.__version__ < "2.12"
    if "fused" in flags and (not faulty if setting.device == "cpu" else optimizer is not torch.optim.Adagrad):
        # Adam's other forms are several times slower on every model.
        forms = {"fused": {"fused": True}} | ({} if issubclass(optimizer, torch.optim.Adam) else forms)
    return {name: lambda p, flag=flag: optimizer(p, **options, **flag).step for name, flag in forms.items()}


def builtin(setting: Setting, name: str, states: int, lr: float = LR, **options: Any) -> Contest:
    optimizer = timm.optim.Lion if name == "Lion" else getattr(torch.optim, name)
    peers = forms_of(setting, optimizer, lr=lr, **options)
    if setting.compile and name != "Lion":
        peers["torch.compile"] = lambda p: compiled(optimizer(p, lr=lr, **options).step)
    return steps(setting, lambda flat: getattr(fp.optim, name)(flat, lr=lr, **options).step, peers, states, states)


def on_lists(setting: Setting, name: str, function: Lists, state: Callable[[list[Tensor]], Any]) -> dict[str, Maker]:
    """The expert's forms of `function(weights, gradients, *state(weights))`."""

    def make(form: Lists, parameters: list[Tensor]) -> Call:
        weights = [p.detach() for p in parameters]
        return functools.partial(form, weights, [p.grad for p in parameters], *state(weights))

    return {each: functools.partial(make, form) for each, form in expert(setting, name, function).items()}


def moments(weights: list[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Adam's state, with one count for all tensors."""
    return zeros(weights), zeros(weights), torch.zeros((), device=weights[0].device)


def adamw_(
    p: list[Tensor], g: list[Tensor], m: list[Tensor], v: list[Tensor], count: Tensor,
    lr: float = LR, weight_decay: float = 0.01, eps: float = 1e-8, clip: bool = False,
) -> None:  # fmt: skip
    """torch's fused kernel without the optimizer around it. torch.compile gets the formula, which it can fuse."""
    count.add_(1)
    # The fused kernel divides the gradients by this as it reads them.
    scale = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(g)).float()).clamp(min=1) if clip else None
    if not torch.compiler.is_compiling():
        torch._fused_adamw_(
            p, g, m, v, [], [count] * len(p), lr=lr, beta1=0.9, beta2=0.999, weight_decay=weight_decay, eps=eps,
            amsgrad=False, maximize=False, grad_scale=scale,
        )  # fmt: skip
        return
    g = g if scale is None else torch._foreach_mul(g, 1 / scale)
    torch._foreach_lerp_(m, g, 0.1)
    torch._foreach_lerp_(v, torch._foreach_mul(g, g), 0.001)
    roots = torch._foreach_mul(torch._foreach_sqrt(v), (1 - 0.999 ** count.double()).rsqrt().float())
    changes = torch._foreach_div(m, torch._foreach_add(roots, eps))
    torch._foreach_mul_(p, 1 - lr * weight_decay)
    torch._foreach_sub_(p, torch._foreach_mul(changes, lr / (1 - 0.9**count)))
