"""Three published optimizers that reduce along axes, each written as a rule, and each fitting a small regression."""

# ruff: noqa: B008
import functools
import math

import torch
from torch.nn.functional import cosine_similarity

import flatparams as fp


def adamp(p, g, m, v, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, delta=0.1, wd_ratio=0.1, step):
    """AdamP (Heo et al., 2021): where the loss ignores a channel's or a layer's scale, the step keeps its norm."""
    m.lerp_(g, 1 - betas[0])
    v.lerp_(g * g, 1 - betas[1])
    adam = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
    update, ratio = adam, 1.0
    for rows in (1, p.shape[0]) if p.ndim > 1 else ():  # the layer, and then its channels, which take precedence
        w, u = p.reshape(rows, -1), adam.reshape(rows, -1)
        invariant = cosine_similarity(g.reshape(rows, -1), w, eps=eps).abs().max() < delta / math.sqrt(w.shape[1])
        radial = w / (w.norm(dim=1, keepdim=True) + eps)
        tangent = u - radial * (radial * u).sum(1, keepdim=True)
        update = torch.where(invariant, tangent.reshape(p.shape), update)
        ratio = torch.where(invariant, wd_ratio, ratio)
    p *= 1 - lr * weight_decay * ratio
    p -= lr * update


def cover(axis):
    """State with one number for each index along an axis."""
    return fp.state(
        lambda p: (
            p.new_zeros([size if at == axis else 1 for at, size in enumerate(p.shape)])
            if axis < max(p.ndim, 1)
            else None
        )
    )


def sm3(p, g, first=cover(0), second=cover(1), third=cover(2), fourth=cover(3), *, lr=0.1, eps=1e-30):
    """SM3 (Anil et al., 2019): Adagrad, with each sum of squares bounded by the maxima of the slices that hold it."""
    bounds = [bound for bound in (first, second, third, fourth) if bound is not None]
    squares = functools.reduce(torch.minimum, bounds) + g * g
    for axis, bound in enumerate(bounds):
        others = [other for other in range(p.ndim) if other != axis]
        bound.copy_(squares.amax(others, keepdim=True) if others else squares)
    p -= lr * g * (squares + eps).rsqrt()


def blocks_of(p, blocks):
    return p.reshape({"rows": p.shape[0] if p.ndim > 1 else 1, "elements": p.numel()}.get(blocks, blocks), -1)


def adam_mini(
    p, g, m, v=fp.state(lambda p, blocks: p.new_zeros(len(blocks_of(p, blocks)), 1)), *,
    lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, blocks="rows", step,
):  # fmt: skip
    """Adam-mini (Zhang et al., 2024): AdamW with one second moment for each block of a parameter.

    `blocks` is "rows", "elements" or a count, such as the heads of a query: `{"*.q_proj.weight": 12, "*": "rows"}`.
    """
    m.lerp_(g, 1 - betas[0])
    v.lerp_(blocks_of(g, blocks).square().mean(1, keepdim=True), 1 - betas[1])
    update = blocks_of(m, blocks) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
    p *= 1 - lr * weight_decay
    p -= lr / (1 - betas[0] ** step) * update.reshape(p.shape)


def main():
    torch.manual_seed(0)
    inputs = torch.randn(64, 8)
    targets = inputs @ torch.randn(8, 4) + 1
    for rule, lr in {adamp: 0.1, sm3: 0.5, adam_mini: 0.1}.items():
        model = torch.nn.Linear(8, 4)
        optimizer, losses = fp.optim.RuleOptimizer(model, rule, lr=lr), []
        for _ in range(200):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        kept = sum(value.numel() for key, value in optimizer.state[model.weight].items() if key != "step")
        print(f"{rule.__name__:10} loss {losses[0]:.2f} -> {losses[-1]:.1e}, with {kept} numbers for 32 weights")
        assert losses[-1] < losses[0] / 100


if __name__ == "__main__":
    main()
