"""Ensembles, SWA, and running a model on a vector of weights."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn

import flatparams as fp
from flatparams.ensemble.batched import differentiable_attention

from .harness import Contest, agree, flat_of, job
from .models import STANDARD, Setting, trainable

# A hundred ResNet-50s are 10 GB, and torch takes seconds to sort a hundred MobileNets.
_SMALLER, _SMALLEST = STANDARD[:3], STANDARD[:2]
# In elements. Up to here the peer also gets to rank one stack of whole vectors, which is quicker for small tensors.
_ONE_STACK = 1 << 25


def _members(setting: Setting, count: int) -> list[nn.Module]:
    """Variants of one model, without dropout so that the results can be compared."""
    base = setting.model()
    for module in base.modules():
        for key in ("p", "dropout"):
            if isinstance(getattr(module, key, None), float):
                setattr(module, key, 0.0)
    models = [copy.deepcopy(base) for _ in range(count)]
    with torch.no_grad():
        for model in models:
            for parameter in model.parameters():
                parameter += 0.01 * torch.randn_like(parameter)
    return models


def _floats(model: Any) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _backward(forward: Callable[[], Any], leaves: Sequence[Tensor], results: list[Any]) -> Callable[[], None]:
    """A step without its update. The first one leaves its output and the last leaf's gradient in `results`."""
    pending = [True]

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        output = _first(forward())
        output.sin().sum().backward()
        if pending and pending.pop():
            results.append([output.detach(), leaves[-1].grad])

    return step


def _all_agree(results: list[Any]) -> None:
    for other in results[1:]:
        for ours, theirs in zip(results[0], other):
            # A deep network in training mode on two samples magnifies the rounding of its weights.
            agree([ours], [theirs], 1e-2)


def _mixed(setting: Setting, frozen: bool) -> Contest:
    models, x = _members(setting, 8), setting.batch()
    for model in models if frozen else ():
        model.requires_grad_(False)
    ens, results = fp.Ensemble(models), list[Any]()
    p = torch.full((8,), 1 / 8, device=setting.device, dtype=setting.dtype, requires_grad=True)
    versions = {name: [model.get_parameter(name) for model in models] for name in ens.names}
    stacks = {name: torch.stack(each) for name, each in versions.items()} if frozen else {}

    def summed() -> Any:
        shares = p.unbind()
        mixed = {name: sum(map(torch.mul, shares, each)) for name, each in versions.items()}
        return functional_call(models[0], mixed, x)

    def stacked() -> Any:
        each = stacks or {name: torch.stack(tensors) for name, tensors in versions.items()}
        return functional_call(models[0], {name: torch.tensordot(p, stack, 1) for name, stack in each.items()}, x)

    mixed, leaves = ens.mixed(p), [p, *trainable(ens)]
    ours, *peers = (_backward(forward, leaves, results) for forward in (lambda: mixed(x), summed, stacked))
    names = "functional_call, sums", "functional_call, tensordot"
    return Contest(ours, dict(zip(names, peers)), lambda: _all_agree(results))


job("mixed of 8, forward + backward", targets=3)(functools.partial(_mixed, frozen=False))
job("mixed of 8 frozen, forward + backward")(functools.partial(_mixed, frozen=True))


def _ensemble(setting: Setting, training: bool) -> Contest:
    models, x = [model.train(training) for model in _members(setting, 8)], setting.batch()
    state, base = stack_module_state(models), copy.deepcopy(models[0]).to("meta")
    ens, results = fp.Ensemble(models), list[Any]()

    def vmapped() -> Any:
        with differentiable_attention() if training else contextlib.nullcontext():
            return torch.vmap(lambda state: functional_call(base, state, x))(state)

    if not training:
        ours, theirs = torch.no_grad()(lambda: ens(x)), torch.no_grad()(vmapped)
        return Contest(ours, {"stack_module_state, vmap": theirs}, lambda: agree([ours()], [theirs()], 1e-4))
    ours = _backward(lambda: ens(x), trainable(ens), results)
    theirs = _backward(vmapped, list(state[0].values()), results)

    def check() -> None:
        _all_agree([results[0], [results[1][0], results[1][1][-1]]])

    return Contest(ours, {"stack_module_state, vmap": theirs}, check)


job("ensemble of 8, forward", targets=1)(functools.partial(_ensemble, training=False))
job("ensemble of 8, forward + backward")(functools.partial(_ensemble, training=True))


def _ranked(setting: Setting, count: int, median: bool) -> Contest:
    ens, out = fp.Ensemble(_members(setting, count)), setting.model()
    cut = (count - 1) // 2 if median else count // 8
    versions = list(zip(*map(_floats, ens.members)))

    def trimmed(stack: Tensor) -> Tensor:
        return stack.sort(0).values[cut : count - cut].mean(0)

    # torch.median gives the lower of two middle values, which is less work than our midpoint.
    name, combine = ("median", lambda stack: stack.median(0).values) if median else ("sort", trimmed)
    peers = {f"stack, {name}": lambda: [combine(torch.stack(each)) for each in versions]}
    size = sum(tensor.nbytes for tensor in _floats(out))
    if count * ens[0].numel() <= _ONE_STACK:
        vectors = [flat.to_vector() for flat in ens]
        peers[f"one stack, {name}"] = lambda: combine(torch.stack(vectors))

    def check() -> None:
        samples = [torch.stack([tensor.flatten()[::97] for tensor in each]) for each in versions]
        agree([tensor.flatten()[::97] for tensor in _floats(out)], map(trimmed, samples))

    ours = functools.partial(ens.median, out=out) if median else functools.partial(ens.trimmed_mean, 1 / 8, out=out)
    return Contest(ours, peers, check, count * size, size, in_place=False)


for _count, _models in ((8, STANDARD), (100, _SMALLEST)):
    job(f"median of {_count}", 5, _models)(functools.partial(_ranked, count=_count, median=True))
    job(f"trimmed mean of {_count}", 5, _models)(functools.partial(_ranked, count=_count, median=False))


def _average(setting: Setting, weighted: bool) -> Contest:
    ens, out = fp.Ensemble(_members(setting, 100)), setting.model()
    p = torch.rand(100, device=setting.device).softmax(0) if weighted else None
    shares, lists = [0.01] * 100 if p is None else p.tolist(), list(map(_floats, ens.members))
    mean = [torch.empty_like(tensor, dtype=torch.float32) for tensor in lists[0]]

    def theirs() -> None:
        torch._foreach_zero_(mean)
        for tensors, share in zip(lists, shares):
            torch._foreach_add_(mean, tensors, alpha=share)

    size = sum(tensor.nbytes for tensor in lists[0])
    peers = {"_foreach_add_": theirs}
    return Contest(
        lambda: ens.average(p, out=out), peers, lambda: agree(_floats(out), mean), 100 * size, size, in_place=False
    )


job("ensemble average of 100", models=_SMALLER)(functools.partial(_average, weighted=False))
job("ensemble average of 100, weighted", models=_SMALLER)(functools.partial(_average, weighted=True))


@job("SWA update")
def swa_update(setting: Setting) -> Contest:
    model = setting.model()
    flat = flat_of(model, setting)
    ours, theirs = fp.SWA(model), AveragedModel(model, multi_avg_fn=get_swa_multi_avg_fn())
    ours.update()
    theirs.update_parameters(model)
    flat.perturb_(0.01, seed=0)

    def check() -> None:
        agree([ours.weights[name] for name in flat.names], trainable(theirs))

    size = ours.weights.tensor.nbytes
    reads = size + sum(tensor.nbytes for tensor in trainable(model))
    return Contest(ours.update, {"AveragedModel": lambda: theirs.update_parameters(model)}, check, reads, size)


@job("flat.call, forward + backward")
def flat_call(setting: Setting) -> Contest:
    (model,), x, results = _members(setting, 1), setting.batch(), list[Any]()
    flat = flat_of(model, setting)
    weights = flat.to_vector().requires_grad_()
    shapes = {name: model.get_parameter(name).shape for name in flat.names}
    sizes = [shape.numel() for shape in shapes.values()]

    def split() -> Any:
        pieces = zip(shapes.items(), weights.split(sizes))
        return functional_call(model, {name: piece.view(shape) for (name, shape), piece in pieces}, x)

    ours, theirs = (_backward(forward, [weights], results) for forward in (lambda: flat.call(weights, x), split))
    return Contest(ours, {"functional_call": theirs}, lambda: _all_agree(results))
