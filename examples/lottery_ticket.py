"""A lottery ticket (Frankle and Carbin, 2019): train, prune, rewind the survivors to their first values, and repeat.

The sparse network that is left trains at least as well as the dense one. A random one of the same size does not.
"""

import torch
from torch import nn

import flatparams as fp

torch.manual_seed(0)
x, test_x = torch.randn(2, 1000, 20)
y, test_y = ((points[:, 0] * points[:, 1] > 0).long() for points in (x, test_x))
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
flat = fp.flatten(model)
weights = flat.select("*.weight")
start = flat.snapshot()


def train_from_start(mask):
    flat.restore(start)
    weights.mul_(mask)
    optimizer = fp.optim.Adam(flat, lr=0.02)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        weights.mul_(mask)
    return (model(test_x).argmax(1) == test_y).float().mean()


dense = train_from_start(mask=1)
for amount in (0.5, 0.75, 0.9, 0.95):
    mask = fp.prune_(weights, amount)
    ticket = train_from_start(mask)
    print(f"{amount:.0%} pruned: accuracy {ticket:.1%}")

chance = train_from_start(fp.prune_(weights.zeros_like().perturb_(1.0), 0.95))
print(f"Dense: {dense:.1%}. Pruned by 95% at random: {chance:.1%}")
assert ticket >= dense and ticket > chance + 0.1
