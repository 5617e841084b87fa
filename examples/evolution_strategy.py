"""An evolution strategy learns XOR from accuracy alone, which has no gradient.

The population is an Ensemble, so one call evaluates it. Each member is the center plus the noise of a seed, and the
update draws all that noise again in one pass: none of it is stored.
"""

import torch
from torch import nn

import flatparams as fp

POPULATION, SIGMA, LEARNING_RATE = 64, 0.2, 0.1


def network():
    return nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))


def accuracy(model, points):
    return ((model(points)[..., 0] > 0) == (points.prod(1) > 0)).float().mean(-1)


torch.manual_seed(0)
model = network()
center = fp.flatten(model)
population = fp.Ensemble([network() for _ in range(POPULATION)])

with torch.no_grad():
    for generation in range(200):
        seeds = range(generation * POPULATION, (generation + 1) * POPULATION)
        for member, seed in zip(population, seeds):
            member.copy_(center).perturb_(SIGMA, seed=seed)
        fitness = accuracy(population, torch.randn(256, 2))
        advantage = (fitness - fitness.mean()) / (fitness.std() + 1e-8)
        center.perturb_(LEARNING_RATE / (POPULATION * SIGMA) * advantage, seed=seeds)

score = accuracy(model, torch.randn(10_000, 2))
print(f"Accuracy on new points: {score:.1%}")
assert score > 0.9
