"""Constraints on each row of a weight, applied to the whole model by one call: max-norm and fake quantization."""

import torch
from torch import nn

import flatparams as fp


@fp.rule
def max_norm(p, *, limit):
    """Shrinks each unit's incoming weights to a norm of at most `limit` (Srivastava et al., 2014)."""
    if p.ndim > 1:
        p *= (limit / torch.linalg.vector_norm(p, dim=tuple(range(1, p.ndim)), keepdim=True)).clamp(max=1)


@fp.rule
def fake_quantize(p, *, bits):
    """Rounds each output channel to a symmetric grid of its own."""
    if p.ndim > 1:
        scale = (p.abs().amax(tuple(range(1, p.ndim)), keepdim=True) / (2 ** (bits - 1) - 1)).clamp(min=1e-12)
        p.copy_((p / scale).round() * scale)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1))
    inputs = torch.randn(64, 2, 4)
    targets = inputs[:, 0, :1] - inputs[:, 1, 2:3]
    flat, optimizer = fp.flatten(model), fp.optim.AdamW(model, lr=0.02)
    exact, losses = flat.clone(), []
    for _ in range(200):
        # The gradient at the quantized weights updates the exact ones: a straight-through estimate.
        exact.copy_(flat)
        fake_quantize(flat, bits=4)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        flat.copy_(exact)
        optimizer.step()
        max_norm(flat, limit=1.5)
        losses.append(loss.item())

    rows = [row for layer in (model[0], model[3]) for row in layer.weight.detach()]
    longest = max(row.norm().item() for row in rows)
    fake_quantize(flat, bits=4)
    levels = max(len(row.unique()) for row in rows)
    print(f"loss {losses[0]:.2f} -> {losses[-1]:.3f}; the longest row is {longest:.2f}, and one has {levels} values")
    assert losses[-1] < losses[0] / 20 and longest < 1.5001 and levels <= 15


if __name__ == "__main__":
    main()
