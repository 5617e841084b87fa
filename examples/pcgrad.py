"""PCGrad (Yu et al., 2020): where two tasks' gradients conflict, each loses its component along the other.

A small step then helps both tasks, while a step along the plain sum sacrifices the weaker one.
"""

import torch
from torch import nn

import flatparams as fp

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
flat = fp.flatten(model)
x = torch.randn(256, 4)
tasks = [(10.0, x[:, :1]), (1.0, x[:, 1:2] - x[:, :1])]


def losses():
    return torch.stack([scale * nn.functional.mse_loss(model(x), y) for scale, y in tasks])


def gradient(task):
    model.zero_grad()
    losses()[task].backward()
    return flat.grad.clone()


def without_conflict(own, other):
    return own - other * (own.dot(other).clamp(max=0) / other.dot(other))


def train(combine):
    with flat.preserved():
        for _ in range(200):
            flat.add_(combine(gradient(0), gradient(1)), alpha=-0.001)
        return losses().detach()


before = losses().detach()
summed = train(lambda a, b: a + b)
projected = train(lambda a, b: without_conflict(a, b) + without_conflict(b, a))
print(f"The two losses: {before} at first, {summed} by the plain sum, {projected} by PCGrad")
assert summed[1] > before[1] and (projected < before).all()
