"""Gradient descent with Armijo's backtracking line search: try a step, and take it back exactly if it is too long.

It needs no learning rate, and the loss never rises.
"""

import itertools

import torch
from torch import nn

import flatparams as fp

torch.manual_seed(0)
x = torch.linspace(-3, 3, 128)[:, None]
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
flat = fp.flatten(model)


def loss():
    return nn.functional.mse_loss(model(x), x.sin())


step, history, start = 1.0, [], flat.snapshot()
for _ in range(500):
    model.zero_grad()
    current = loss()
    current.backward()
    history.append(current.item())

    flat.snapshot(out=start)
    slope = flat.grad.dot(flat.grad)
    step *= 2
    flat.add_(flat.grad, alpha=-step)
    while not loss() <= current - 0.1 * step * slope:
        step /= 2
        flat.restore(start).add_(flat.grad, alpha=-step)

print(f"The loss fell from {history[0]:.3f} to {history[-1]:.5f}")
assert all(later <= earlier for earlier, later in itertools.pairwise(history)) and history[-1] < history[0] / 100
