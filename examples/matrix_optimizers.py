"""Four published optimizers that multiply or decompose matrices, each written as a rule and fitting a regression.

They take matrices only. The other parameters of a model go to AdamW.
"""

# ruff: noqa: B008
import math

import torch

import flatparams as fp


def normuon(p, g, m, v=fp.state(lambda p: p.new_zeros(len(p), 1)), *, lr=0.02, betas=(0.95, 0.95), eps=1e-10):
    """NorMuon (Li et al., 2025): Muon, with each row divided by its running size, at the size of Adam's update."""
    m.lerp_(g, 1 - betas[0])
    update = fp.orthogonalize(m.bfloat16()).to(p.dtype)
    v.lerp_(update.square().mean(1, keepdim=True), 1 - betas[1])
    update = update / (v.sqrt() + eps)
    p -= lr * 0.2 * math.sqrt(p.numel()) * update / (update.norm() + eps)


def square(axis):
    """State that starts as eps times the identity, for one side of a matrix."""
    return fp.state(lambda p, eps: eps * torch.eye(p.shape[axis], dtype=p.dtype), exact=True)


def shampoo(
    p, g, left=square(0), right=square(1), left_root=square(0), right_root=square(1), *,
    lr=0.1, eps=1e-4, every=1, step,
):  # fmt: skip
    """Shampoo (Gupta et al., 2018): p <- p - lr * L^(-1/4) g R^(-1/4), with L and R the sums of g g' and g' g."""
    left += g @ g.T
    right += g.T @ g
    for total, root in ((left, left_root), (right, right_root)) if (step - 1) % every == 0 else ():
        values, vectors = torch.linalg.eigh(total)
        root.copy_((vectors * values.clamp(min=eps) ** -0.25) @ vectors.T)
    p -= lr * (left_root @ g @ right_root)


def wide(x):
    """A view with the shorter side first, which is the side that gets projected."""
    return x.T if x.shape[0] >= x.shape[1] else x


def adam(g, m, v, betas, eps, step):
    """Adam's update, and the factor that corrects its bias."""
    m.lerp_(g, 1 - betas[0])
    v.lerp_(g * g, 1 - betas[1])
    return m / (v.sqrt() + eps), math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)


LOW_RANK = fp.state(lambda p, rank: p.new_zeros(min(rank, *p.shape), max(p.shape)))
BASIS = fp.state(lambda p, rank: p.new_zeros(min(p.shape), min(rank, *p.shape)), exact=True)


def galore(
    p, g, m=LOW_RANK, v=LOW_RANK, basis=BASIS, *,
    lr=1e-2, betas=(0.9, 0.999), eps=1e-6, rank=128, every=200, scale=0.25, step,
):  # fmt: skip
    """GaLore (Zhao et al., 2024): Adam in the span of the gradient's first singular vectors."""
    if (step - 1) % every == 0:
        u, _, vh = torch.linalg.svd(g, full_matrices=False)
        basis.copy_((vh.T if g.shape[0] >= g.shape[1] else u)[:, :rank])
    update, correction = adam(basis.T @ wide(g), m, v, betas, eps, step)
    wide(p).sub_(lr * correction * scale * (basis @ update))


def apollo(
    p, g, size: fp.PerParameter, m=LOW_RANK, v=LOW_RANK, basis=BASIS, *,
    lr=1e-2, betas=(0.9, 0.999), eps=1e-6, rank=256, every=200, scale=1.0, growth=1.01, step,
):  # fmt: skip
    """APOLLO (Zhu et al., 2025): SGD, with each channel scaled as Adam scales a random projection of it."""
    if (step - 1) % every == 0:
        basis.copy_(torch.randn_like(basis) / math.sqrt(rank))
    projected = basis.T @ wide(g)
    scaled, correction = adam(projected, m, v, betas, eps, step)
    update = wide(g) * (scaled.norm(dim=0) / (projected.norm(dim=0) + 1e-8))
    if step > 1:  # its norm may grow only slowly
        update = update / (update.norm() / (size + 1e-8) / growth).clamp(min=1)
    size.copy_(update.norm())
    wide(p).sub_(lr * correction * math.sqrt(scale) * update)


def main():
    torch.manual_seed(0)
    inputs = torch.randn(64, 8)
    targets = inputs @ torch.randn(8, 6)
    low_rank = {"rank": 3, "every": 10}
    runs = {
        normuon: {"lr": 0.3},
        shampoo: {"lr": 1.0},
        galore: {"lr": 0.4, **low_rank},
        apollo: {"lr": 0.1, **low_rank},
    }
    for rule, options in runs.items():
        model = torch.nn.Linear(8, 6, bias=False)
        optimizer, losses = fp.optim.RuleOptimizer(model, rule, **options), []
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        for _ in range(200):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
        print(f"{rule.__name__:10} loss {losses[0]:.2f} -> {losses[-1]:.1e}")
        assert losses[-1] < losses[0] / 100


if __name__ == "__main__":
    main()
