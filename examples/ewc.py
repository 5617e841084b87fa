"""Elastic weight consolidation (Kirkpatrick et al., 2017) learns a second task without forgetting the first.

It ties each weight to its old value, as strongly as the first task's Fisher information says that the weight mattered.
"""

import torch
from torch import nn

import flatparams as fp

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
flat = fp.flatten(model)
# Each task is XOR on two inputs. The second also sees those of the first, as noise.
first_x, second_x = torch.randn(2, 500, 8)
first_x[:, 2:] = 0
first = first_x, (first_x[:, 0] * first_x[:, 1] > 0).long()
second = second_x, (second_x[:, 2] * second_x[:, 3] > 0).long()


def accuracy(x, y):
    return (model(x).argmax(1) == y).float().mean()


def train(x, y, penalty=lambda: 0):
    optimizer = fp.optim.Adam(flat, lr=0.01)
    for _ in range(400):
        optimizer.zero_grad()
        (nn.functional.cross_entropy(model(x), y) + penalty()).backward()
        optimizer.step()


train(*first)
anchor, fisher = flat.to_vector(), flat.zeros_like()
for point in first_x:
    model.zero_grad()
    prediction = torch.distributions.Categorical(logits=model(point))
    prediction.log_prob(prediction.sample()).backward()
    fisher.add_(flat.grad**2, alpha=1 / len(first_x))

with flat.preserved():
    train(*second)
    forgetful = accuracy(*first)

train(*second, penalty=lambda: 1000 * (fisher.to_vector() * (flat.to_vector(differentiable=True) - anchor) ** 2).sum())
print(f"First task: {accuracy(*first):.1%} with the penalty, {forgetful:.1%} without. Second: {accuracy(*second):.1%}")
assert accuracy(*first) > 0.9 > 0.75 > forgetful and accuracy(*second) > 0.9
