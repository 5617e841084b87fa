"""A sweep over 32 learning rates in one run, which ends in a greedy soup.

The members start from one briefly trained model, so that they can be averaged. Each has its own batches, rate and
clipping, and the whole sweep takes one forward, one backward and one optimizer kernel a step.
"""

import copy

import torch
from torch import nn
from torch.nn.functional import mse_loss

import flatparams as fp

MEMBERS, STEPS, BATCH = 32, 200, 32


def data(*shape):
    points = torch.randn(*shape, 2)
    return points, (2 * points[..., :1]).sin() * points[..., 1:].cos()


torch.manual_seed(0)
start = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
warmup = fp.optim.AdamW(start, lr=1e-2)
for _ in range(STEPS):
    points, values = data(BATCH)
    warmup.zero_grad()
    mse_loss(start(points), values).backward()
    warmup.step()

rates = torch.logspace(-4, 0, MEMBERS).tolist()
ens = fp.Ensemble([copy.deepcopy(start) for _ in rates])
optimizer = fp.optim.AdamW(ens.stacked, lr=fp.each(rates), max_grad_norm=1.0, skip_nonfinite=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
for _ in range(STEPS):
    points, values = data(MEMBERS, BATCH)
    optimizer.zero_grad()
    # The sum over members gives each the gradient of its own mean loss.
    (ens.stacked(fp.each(points)) - values).square().mean((1, 2)).sum().backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    points, values = data(2000)
    losses = (ens(points) - values).square().mean((1, 2))
    before = mse_loss(start(points), values)
    soup = fp.greedy_soup(ens.members, lambda model: -mse_loss(model(points), values), model=start)
    fp.flatten(start).restore(soup.weights)
    after = mse_loss(start(points), values)

best = int(losses.argmin())
print(f"Loss at the start: {before:.4f}. Best rate: {rates[best]:.2g}, with {losses[best]:.4f}. Soup: {after:.4f}")
assert 0 < best < MEMBERS - 1 and after <= losses[best] * 1.001 < before / 2
