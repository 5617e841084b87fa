"""Oja's Hebbian rule: a neuron that strengthens the inputs that fire with it finds their principal component."""

import torch
from torch import nn

import flatparams as fp

torch.manual_seed(0)
mixing = torch.randn(8, 8) / 3 + 1 / 4
neuron = nn.Linear(8, 1, bias=False)
flat = fp.flatten(neuron)

with torch.no_grad():
    for x in torch.randn(1000, 32, 8) @ mixing:
        y = neuron(x)
        # Hebb's term, and a decay that keeps the weights at unit length.
        flat["weight"] += 0.01 * (y.T @ x / len(x) - y.square().mean() * flat["weight"])

principal = torch.linalg.eigh(mixing.T @ mixing).eigenvectors[:, -1]
alignment = flat.dot(principal).abs()
print(f"Length {flat.norm():.3f}, and {alignment:.3f} of it along the principal component")
assert abs(flat.norm() - 1) < 0.01 and alignment > 0.99
