"""Muon for a model's hidden matrices and AdamW for the rest, as one optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules.rule import rule
from ..rules.state import state
from ..tracing.functions.matrices import JORDAN, orthogonalize
from .adam import Betas, corrected_root, update_moments
from .following import Names
from .groups import Combination, Globs, known_names, layout_of, members
from .muon import adjustment, check_iteration, direction
from .optimizer import Builtin
from .options import require
from .roles import MATRIX, OTHER, STACK, roles

_TITLES = {MATRIX: "Muon", STACK: "Muon, each matrix of a stack by itself", OTHER: "AdamW"}
_TINY = 1e-10
_MUONS = state(lambda p, use_muon: torch.zeros_like(p) if use_muon else None)
_ADAMS = state(lambda p, use_muon: None if use_muon else torch.zeros_like(p))


def _rows(p: Tensor, use_muon: bool, stacked: bool, normalize_rows: bool) -> Tensor | None:
    return p.new_zeros(*p.shape[: -1 if stacked else 1], 1) if use_muon and normalize_rows else None


@rule
def muon_adamw(
    p: Tensor, g: Tensor, momentum_buffer: Tensor = _MUONS,
    second_momentum_buffer: Tensor = state(_rows, exact=True), exp_avg: Tensor = _ADAMS, exp_avg_sq: Tensor = _ADAMS, *,
    lr: float, weight_decay: float, use_muon: bool, stacked: bool, normalize_rows: bool, row_beta: float,
    momentum: float, nesterov: bool, ns_coefficients: Any, ns_steps: int, adjust_lr_fn: str | None,
    betas: Betas, eps: float, step: int,
) -> None:  # fmt: skip
    """Muon's or AdamW's update. NorMuon divides each row by its running size, and keeps the matrix's norm."""
    p *= 1 - lr * weight_decay
    if not use_muon:
        update_moments(g, exp_avg, exp_avg_sq, betas)
        p.addcdiv_(exp_avg, corrected_root(exp_avg_sq, betas[1], step) + eps, value=-lr / (1 - betas[0] ** step))
        return
    update = direction(g, momentum_buffer, momentum, nesterov)
    update = orthogonalize(update if stacked else update.flatten(1), ns_steps, ns_coefficients).float()
    if normalize_rows:
        squares = update.square().mean(-1, keepdim=True)
        scale = 1 / (second_momentum_buffer.lerp_(squares.type_as(second_momentum_buffer), 1 - row_beta).sqrt() + _TINY)
        before, after = (each.sum(-2, keepdim=True).sqrt() for each in (squares, squares * scale.square()))
        update = update * (scale * before / (after + _TINY))
    p.add_(update.reshape(p.shape), alpha=-lr * adjustment(update, adjust_lr_fn))


def _settled(group: Mapping[str, Any], role: str) -> dict[str, Any]:
    """What a role makes of a group's hyperparameters. AdamW's rate becomes its `lr`, where schedulers find it."""
    return {"use_muon": role != OTHER, "stacked": role == STACK, "lr": group["adamw_lr" if role == OTHER else "lr"]}


def _role(group: Mapping[str, Any]) -> str:
    return OTHER if not group["use_muon"] else STACK if group["stacked"] else MATRIX


class _Routes(Globs):
    """Finds the group of a parameter that the model gains, by its role as well as by the globs."""

    def __init__(self, optimizer: MuonAdamW) -> None:
        super().__init__(optimizer._globs.values, optimizer._globs.homes)
        self.model, self.defaults = optimizer._model, optimizer.defaults

    def _combinations(self, parameters: Sequence[Tensor], known: Names) -> list[Combination]:
        found = roles(self.model.module, known, self.defaults["adamw"]) if parameters else {}
        return [(*each, found.get(p, OTHER)) for each, p in zip(super()._combinations(parameters, known), parameters)]

    def _chosen(self, combination: Combination) -> dict[str, Any]:
        chosen = super()._chosen(combination)
        return chosen | _settled(self.defaults | chosen, combination[-1])


class MuonAdamW(Builtin):
    """Muon for hidden matrices, convolution kernels and stacks of experts, and AdamW for the rest of a model.

    AdamW takes embeddings, the output layer that the model declares, gains, biases and the globs in `adamw`.
    `print(optimizer)` lists what went where. In place of a model it takes param groups that each set "use_muon".

    lr, momentum, nesterov, ns_coefficients, ns_steps, adjust_lr_fn: as for `Muon`.
    adamw_lr, betas, eps: as for `AdamW`. `adamw_lr` becomes the `lr` of AdamW's param groups.
    normalize_rows: NorMuon (Li et al., 2025), whose mean square of each row decays by `row_beta`.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 9, bias=False))
    >>> print(fp.optim.MuonAdamW(model, adamw=["2.*"]))
    Muon, lr 0.02: 16 weights
      1.weight (4, 4)
    AdamW, lr 0.0003: 76 weights
      0.weight (9, 4)
      1.bias (4,)
      2.weight (9, 4)
    """

    def __init__(
        self, model: Any, lr: Any = 0.02, adamw_lr: Any = 3e-4, weight_decay: Any = 0.01,
        adamw: str | Sequence[str] = (), normalize_rows: Any = False, *, momentum: Any = 0.95, nesterov: bool = True,
        ns_coefficients: Any = JORDAN, ns_steps: int = 5, adjust_lr_fn: str | None = None, row_beta: Any = 0.95,
        betas: Any = (0.9, 0.999), eps: Any = 1e-8, **options: Any,
    ) -> None:  # fmt: skip
        options.update(lr=lr, adamw_lr=adamw_lr, weight_decay=weight_decay, normalize_rows=normalize_rows, eps=eps)
        options.update(momentum=momentum, nesterov=nesterov, ns_coefficients=ns_coefficients, ns_steps=ns_steps)
        options.update(adjust_lr_fn=adjust_lr_fn, row_beta=row_beta, betas=betas)
        globs = (adamw,) if isinstance(adamw, str) else tuple(adamw)
        super().__init__(model, muon_adamw, adamw=globs, use_muon=None, stacked=False, **options)
        known = known_names(self)
        for glob in globs:
            layout_of(list(known), known).matching(glob)  # raises for one that matches nothing
        self._globs = _Routes(self)
        self._globs.find_homes(self.param_groups, known)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._globs = _Routes(self)

    def __str__(self) -> str:
        names, lines = dict(zip(everything := members(self.param_groups), self._names_of(everything))), []
        for group in self.param_groups:
            count = sum(p.numel() for p in group["params"])
            lines.append(f"{_TITLES[_role(group)]}, lr {group['lr']:g}: {count:,} weights")
            lines += [f"  {names[p]} {tuple(p.shape)}" for p in group["params"]]
        return "\n".join(lines)

    def _other_options(self) -> set[str]:
        return {"adamw", "adamw_lr"}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A group's own `lr` holds for both kinds of parameter, unless it has an `adamw_lr` too."""
        if isinstance(param_group, dict) and "lr" in param_group:
            param_group.setdefault("adamw_lr", param_group["lr"])
        super().add_param_group(param_group)

    def _split(self, group: dict[str, Any], globs: Globs) -> list[dict[str, Any]]:
        known, parts = known_names(self), list[dict[str, Any]]()
        found = roles(self._model.module, known, group["adamw"])
        for part in super()._split(group, globs):
            if part["use_muon"] is not None:
                parts.append(part | _settled(part, _role(part)))
                continue
            if not all(map(found.__contains__, part["params"])):
                raise TypeError(
                    "MuonAdamW cannot tell an embedding from a hidden matrix without the model that holds it. Give it "
                    'the model, or param groups that each set "use_muon". With the Hugging Face Trainer, add '
                    '"params": model to the optimizer\'s keywords.'
                )
            for role in _TITLES:
                if places := [place for place, p in enumerate(part["params"]) if found[p] == role]:
                    lists = {key: [part[key][at] for at in places] for key in ("params", "param_names") if key in part}
                    parts.append(part | _settled(part, role) | lists)
        for part in parts:
            self._check(part)
        return parts

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        check_iteration(group)
        require(0 <= group["adamw_lr"] < math.inf, "adamw_lr", group["adamw_lr"], "finite and not negative")
        require(0 <= group["row_beta"] < 1, "row_beta", group["row_beta"], "from 0 up to 1")
        for p in group["params"] if group["use_muon"] else ():
            name = self._model.names.get(p, ["a parameter"])[0]
            require(p.ndim > 1, "use_muon", True, f"False for {name}, whose shape is {tuple(p.shape)}")
