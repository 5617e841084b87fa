"""Stochastic gradient Langevin dynamics (Welling and Teh, 2011) samples a posterior that is known in closed form.

The model is Bayesian linear regression. Each output of one linear layer is a chain of its own.
"""

import math

import torch
from torch import nn

import flatparams as fp

POINTS, BATCH, CHAINS = 100, 50, 2000


@fp.rule
def langevin(p, g, *, lr):
    p += math.sqrt(2 * lr) * torch.randn_like(p) - lr * g


torch.manual_seed(0)
x = torch.randn(POINTS, 2) @ torch.tensor([[1.0, 0.6], [0.0, 0.8]])
y = x @ torch.tensor([[1.5], [-0.5]]) + torch.randn(POINTS, 1)
chains = nn.Linear(2, CHAINS, bias=False)
flat = fp.flatten(chains)
optimizer = fp.optim.RuleOptimizer(flat, langevin, lr=2e-4)

for _ in range(1000):
    batch = torch.randperm(POINTS)[:BATCH]
    # The negative log posterior, for unit noise and a standard normal prior.
    energy = POINTS / BATCH * (chains(x[batch]) - y[batch]).square().sum() / 2 + chains.weight.square().sum() / 2
    optimizer.zero_grad()
    energy.backward()
    optimizer.step()

covariance = torch.linalg.inv(x.T @ x + torch.eye(2))
mean = (covariance @ x.T @ y).flatten()
samples = chains.weight.detach()
print(f"Mean {samples.mean(0)}, exactly {mean}")
print(f"Covariance\n{samples.T.cov()}, exactly\n{covariance}")
assert (samples.mean(0) - mean).norm() < 0.03
assert (samples.T.cov() - covariance).norm() < 0.1 * covariance.norm()
