"""Manual updates, snapshots, indexed edits, noise and reductions."""

from __future__ import annotations

import torch
from torch import nn

import flatparams as fp

from .harness import Contest, agree, flat_of, job
from .models import Setting, trainable


def _pair(setting: Setting) -> tuple[fp.FlatParams, list[torch.Tensor], list[torch.Tensor], int]:
    """Our Vector; the peer's weights and gradients, as kept lists that need no no_grad; and the weights' bytes."""
    flat, parameters = flat_of(setting.model(gradients=True), setting), trainable(setting.model(gradients=True))
    return flat, [p.detach() for p in parameters], [p.grad for p in parameters], sum(p.nbytes for p in parameters)


def _weights(flat: fp.Vector) -> list[torch.Tensor]:
    return [flat[name] for name in flat.names]


@job("manual step")
def manual_step(setting: Setting) -> Contest:
    flat, weights, gradients, size = _pair(setting)
    peers = {"_foreach_add_": lambda: torch._foreach_add_(weights, gradients, alpha=-1e-3)}
    return Contest(
        lambda: flat.add_(flat.grad, alpha=-1e-3), peers, lambda: agree(_weights(flat), weights), 2 * size, size
    )


@job("manual step, operators")
def operator_step(setting: Setting) -> Contest:
    flat, weights, gradients, _ = _pair(setting)

    def ours() -> None:
        flat.__isub__(1e-3 * flat.grad)

    peers = {"_foreach_mul, sub_": lambda: torch._foreach_sub_(weights, torch._foreach_mul(gradients, 1e-3))}
    return Contest(ours, peers, lambda: agree(_weights(flat), weights))


@job("snapshot + restore", targets=(1, 2, 1.5, 1.25))
def snapshot_restore(setting: Setting) -> Contest:
    flat, model = flat_of(setting.model(), setting), setting.model()
    live = [tensor.detach() for tensor in (*trainable(model), *model.buffers())]
    # One list for each dtype, since a mixed one takes _foreach_copy_ off its fast path on a GPU.
    lists = [[t for t in live if t.dtype == dtype] for dtype in dict.fromkeys(t.dtype for t in live)]
    pairs, snapshot = [(part, [t.clone() for t in part]) for part in lists], flat.snapshot()

    def theirs() -> None:
        for part, kept in pairs:
            torch._foreach_copy_(kept, part)
        for part, kept in pairs:
            torch._foreach_copy_(part, kept)

    size = 2 * sum(tensor.nbytes for tensor in live)
    peers = {"_foreach_copy_": theirs}
    return Contest(
        lambda: flat.restore(flat.snapshot(out=snapshot)),
        peers,
        lambda: agree(_weights(snapshot), trainable(model)),
        size,
        size,
    )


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

    return Contest(ours, {"index_put_": theirs}, lambda: agree(_weights(flat), weights))
