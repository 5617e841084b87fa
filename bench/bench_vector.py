"""Manual updates, snapshots, indexed edits, noise and reductions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import flatparams as fp
from flatparams.model.gradient import assign

from .harness import Contest, agree, flat_of, job
from .models import Setting, trainable


def _pair(setting: Setting) -> tuple[fp.FlatParams, list[torch.Tensor], list[torch.Tensor], int]:
    """Our Vector; the peer's weights and gradients, as kept lists that need no no_grad; and the weights' bytes."""
    flat, parameters = flat_of(setting.model(gradients=True), setting), trainable(setting.model(gradients=True))
    return flat, [p.detach() for p in parameters], [p.grad for p in parameters], sum(p.nbytes for p in parameters)


def _weights(flat: fp.Vector) -> list[torch.Tensor]:
    state = flat.state_dict()
    return [state[name] for name in flat.names]


def _agreement(flat: fp.Vector, weights: list[torch.Tensor]) -> Callable[[], None]:
    return lambda: agree(_weights(flat), weights)


def _versus(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], moved: tuple[int, int] = (0, 0)) -> None:
    """A job on the weights and another Vector. It reads and writes `moved` times the weights' bytes."""

    @job(f"vector {name}")
    def build(setting: Setting) -> Contest:
        flat, weights, _, size = _pair(setting)
        others = [p.detach() for p in trainable(setting.model(seed=1))]
        other = flat.clone().copy_(others)

        def check() -> None:
            # An in-place foreach function may return its list or None.
            results = ours(flat, other), theirs(weights, others) or weights
            agree(*(_weights(each) if isinstance(each, fp.Vector) else each for each in results), 1e-3)

        peers = {"foreach or map": lambda: theirs(weights, others)}
        reads, writes = (passes * size for passes in moved)
        return Contest(lambda: ours(flat, other), peers, check, reads, writes, in_place=name != "copy_")


def _total(parts: Any) -> list[torch.Tensor]:
    return [torch.stack(list(parts)).float().sum()]


def _clamp(weights: list[torch.Tensor], _: Any) -> None:
    torch._foreach_clamp_min_(weights, -0.1)
    torch._foreach_clamp_max_(weights, 0.1)


_versus("add_", lambda x, y: x.add_(y, alpha=1e-3), lambda x, y: torch._foreach_add_(x, y, alpha=1e-3), (2, 1))
_versus("mul_", lambda x, y: x.mul_(-1.0), lambda x, y: torch._foreach_mul_(x, -1.0), (1, 1))
_versus("lerp_", lambda x, y: x.lerp_(y, 0.01), lambda x, y: torch._foreach_lerp_(x, y, 0.01), (2, 1))
_versus("copy_", lambda x, y: x.copy_(y), torch._foreach_copy_, (1, 1))
_versus("zero_", lambda x, y: x.zero_(), lambda x, y: torch._foreach_zero_(x))
_versus("clamp_", lambda x, y: x.clamp_(-0.1, 0.1), _clamp, (1, 1))
_versus("x - y", lambda x, y: x - y, torch._foreach_sub)
_versus("abs", lambda x, y: x.abs(), lambda x, y: torch._foreach_abs(x))
_versus("x > y", lambda x, y: x > y, lambda x, y: list(map(torch.gt, x, y)))
_versus("clone", lambda x, y: x.clone(), lambda x, y: list(map(torch.clone, x)))
_versus("zeros_like", lambda x, y: x.zeros_like(), lambda x, y: list(map(torch.zeros_like, x)))
_versus("sum", lambda x, y: [x.sum()], lambda x, y: _total(map(torch.sum, x)), (1, 0))
_versus("norms", lambda x, y: [x.norms()], lambda x, y: [torch.stack(torch._foreach_norm(x))], (1, 0))


@job("vector dot")
def dot(setting: Setting) -> Contest:
    flat, weights, _, size = _pair(setting)
    other, views = flat.clone(), [weight.view(-1) for weight in weights]
    others = [view.clone() for view in views]

    def theirs() -> list[torch.Tensor]:
        return _total(map(torch.dot, views, others))

    return Contest(lambda: flat.dot(other), {"dot": theirs}, lambda: agree([flat.dot(other)], theirs(), 1e-3), 2 * size)


@job("vector masked_fill_")
def masked_fill(setting: Setting) -> Contest:
    flat, weights, _, size = _pair(setting)
    mask, masks = flat < 0, [weight < 0 for weight in weights]

    def theirs() -> None:
        for weight, each in zip(weights, masks):
            weight.masked_fill_(each, 0)

    return Contest(lambda: flat.masked_fill_(mask, 0), {"masked_fill_": theirs}, _agreement(flat, weights), size, size)


@job("vector swap_")
def swap(setting: Setting) -> Contest:
    flat, weights, _, size = _pair(setting)
    other, others, spare = 2 * flat, torch._foreach_mul(weights, 2), torch._foreach_mul(weights, 0)

    def theirs() -> None:
        torch._foreach_copy_(spare, weights)
        torch._foreach_copy_(weights, others)
        torch._foreach_copy_(others, spare)

    return Contest(lambda: flat.swap_(other), {"_foreach_copy_": theirs}, _agreement(flat, weights), 2 * size, 2 * size)


@job("vector lerp_ to a state dict")
def state_dict_operand(setting: Setting) -> Contest:
    flat, weights, _, size = _pair(setting)
    state, names = setting.model(seed=1).state_dict(), flat.names
    peers = {"_foreach_lerp_": lambda: torch._foreach_lerp_(weights, [state[name] for name in names], 0.01)}
    return Contest(lambda: flat.lerp_(state, 0.01), peers, _agreement(flat, weights), 2 * size, size)


@job("vector select")
def select(setting: Setting) -> Contest:
    """Ours selects anew at every call, and the peer keeps its list."""
    flat, weights, _, _ = _pair(setting)
    biases = [weight for name, weight in zip(flat.names, weights) if "bias" in name]
    peers = {"_foreach_add_": lambda: torch._foreach_add_(biases, 1e-3)}
    return Contest(lambda: flat.select("*bias*").add_(1e-3), peers, _agreement(flat, weights))


@job("vector edit by name")
def edit_by_name(setting: Setting) -> Contest:
    flat, model = flat_of(setting.model(), setting), setting.model()
    name = flat.names[-1]

    def ours() -> None:
        flat[name] += 1

    def theirs() -> None:
        with torch.no_grad():
            model.get_parameter(name).add_(1)

    return Contest(ours, {"get_parameter, add_": theirs}, _agreement(flat, trainable(model)))


@job("vector tensor")
def through_the_tensor(setting: Setting) -> Contest:
    flat, weights, _, size = _pair(setting)
    peers = {"_foreach_neg_": lambda: torch._foreach_neg_(weights)}
    return Contest(lambda: flat.tensor.neg_(), peers, _agreement(flat, weights), size, size)


@job("vector grad.tensor")
def gradient_tensor(setting: Setting) -> Contest:
    """Each call starts from separate gradients, as backward leaves them, and ends with views of one tensor."""
    flat, parameters = flat_of(model := setting.model(), setting), trainable(setting.model(gradients=True))
    own, gradients = trainable(model), [parameter.grad for parameter in parameters]

    def ours() -> torch.Tensor:
        assign(own, gradients)
        return flat.grad.tensor

    def theirs() -> torch.Tensor:
        assign(parameters, gradients)
        tensor = torch._utils._flatten_dense_tensors(gradients)
        assign(parameters, torch._utils._unflatten_dense_tensors(tensor, gradients))
        return tensor

    return Contest(ours, {"flatten, unflatten": theirs}, lambda: agree([flat.grad.to_vector()], [theirs()]))


@job("vector load_vector")
def load_vector(setting: Setting) -> Contest:
    flat, weights, _, size = _pair(setting)
    vector, views = 2 * flat.to_vector(), [weight.view(-1) for weight in weights]
    sizes = list(map(len, views))
    peers = {
        "split_with_sizes_copy": lambda: torch.split_with_sizes_copy(vector, sizes, out=views),
        "_foreach_copy_": lambda: torch._foreach_copy_(views, vector.split_with_sizes(sizes)),
    }
    return Contest(lambda: flat.load_vector(vector), peers, _agreement(flat, weights), size, size, in_place=False)


@job("manual step")
def manual_step(setting: Setting) -> Contest:
    flat, weights, gradients, size = _pair(setting)
    peers = {"_foreach_add_": lambda: torch._foreach_add_(weights, gradients, alpha=-1e-3)}
    return Contest(lambda: flat.add_(flat.grad, alpha=-1e-3), peers, _agreement(flat, weights), 2 * size, size)


@job("manual step, operators")
def operator_step(setting: Setting) -> Contest:
    flat, weights, gradients, _ = _pair(setting)

    def ours() -> None:
        flat.__isub__(1e-3 * flat.grad)

    peers = {"_foreach_mul, sub_": lambda: torch._foreach_sub_(weights, torch._foreach_mul(gradients, 1e-3))}
    return Contest(ours, peers, _agreement(flat, weights))


def _copy_out_and_back(model: nn.Module) -> tuple[dict[str, Callable[[], None]], int]:
    """The peer of a snapshot and a restore, and the bytes that they read."""
    live = [tensor.detach() for tensor in (*trainable(model), *model.buffers())]
    # One list for each dtype, since a mixed one takes _foreach_copy_ off its fast path on a GPU.
    lists = [[t for t in live if t.dtype == dtype] for dtype in dict.fromkeys(t.dtype for t in live)]
    pairs = [(part, [t.clone() for t in part]) for part in lists]

    def theirs() -> None:
        for part, kept in pairs:
            torch._foreach_copy_(kept, part)
        for part, kept in pairs:
            torch._foreach_copy_(part, kept)

    return {"_foreach_copy_": theirs}, 2 * sum(tensor.nbytes for tensor in live)


@job("snapshot + restore", targets=(1, 2, 1.5, 1.25))
def snapshot_restore(setting: Setting) -> Contest:
    flat, model = flat_of(setting.model(), setting), setting.model()
    snapshot, (peers, size) = flat.snapshot().zero_(), _copy_out_and_back(model)
    check = _agreement(snapshot, trainable(model))
    return Contest(lambda: flat.restore(flat.snapshot(out=snapshot)), peers, check, size, size, in_place=False)


@job("preserved")
def preserved(setting: Setting) -> Contest:
    flat, model = flat_of(setting.model(), setting), setting.model()
    peers, size = _copy_out_and_back(model)

    def ours() -> None:
        with flat.preserved():
            pass

    def check() -> None:
        with flat.preserved():
            flat.zero_()
        agree(_weights(flat), trainable(model))

    return Contest(ours, peers, check, size, size, in_place=False)


@job("seeded noise", targets=(5, 6, 6, 6))
def seeded_noise(setting: Setting) -> Contest:
    flat, weights, _, size = _pair(setting)
    start, generator = flat.clone(), torch.Generator(setting.device)
    scratch = torch.empty(max(map(torch.numel, weights)), dtype=setting.dtype, device=setting.device)
    noises = [scratch[: weight.numel()].view_as(weight) for weight in weights]

    def theirs() -> None:
        generator.manual_seed(1)
        for weight, noise in zip(weights, noises):
            weight.add_(noise.normal_(generator=generator), alpha=0.1)

    def check() -> None:
        agree([(flat - start).norm()], [(start - weights).norm()], 0.05)

    return Contest(lambda: flat.perturb_(0.1, seed=1), {"normal_, add_": theirs}, check, size, size)


@job("gradient norm")
def gradient_norm(setting: Setting) -> Contest:
    flat, _, gradients, size = _pair(setting)

    def theirs() -> torch.Tensor:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))

    return Contest(flat.grad.norm, {"_foreach_norm": theirs}, lambda: agree([flat.grad.norm()], [theirs()], 1e-3), size)


@job("to_vector")
def to_vector(setting: Setting) -> Contest:
    flat, weights, _, _ = _pair(setting)
    views = [weight.view(-1) for weight in weights]
    return Contest(
        flat.to_vector, {"cat": lambda: torch.cat(views)}, lambda: agree([flat.to_vector()], [torch.cat(views)])
    )


@job("indexed edit, 200 x 10", targets=10, models=("mlp",))
def indexed_edit(setting: Setting) -> Contest:
    """It has a model of its own: 200 matrices."""
    models = [
        nn.ParameterList(torch.ones(64, 64) for _ in range(200)).to(setting.device, setting.dtype) for _ in range(2)
    ]
    flat, weights = flat_of(models[0], setting), [p.detach() for p in models[1]]
    spots = [torch.randperm(4096, device=setting.device)[:10] for _ in weights]
    indices = [(spot // 64, spot % 64) for spot in spots]
    values = torch.randn(2000, device=setting.device, dtype=setting.dtype)
    where, pieces = flat.index(dict(zip(flat.names, indices))), values.split(10)

    def ours() -> None:
        flat[where] += values

    def theirs() -> None:
        for weight, index, piece in zip(weights, indices, pieces):
            weight.index_put_(index, piece, accumulate=True)

    return Contest(ours, {"index_put_": theirs}, _agreement(flat, weights))
