"""Plots the loss around trained weights, along two random directions, to loss_landscape.png. Needs matplotlib.

Each direction is scaled layer by layer to the size of the weights (Li et al., 2018), so a step of 1 is as long as they.
"""

import torch
from matplotlib.figure import Figure
from torch import nn

import flatparams as fp


@fp.rule
def random_direction(p):
    noise = torch.randn_like(p)
    return noise * (p.norm() / noise.norm())


torch.manual_seed(0)
x = torch.randn(512, 2)
y = (x.norm(dim=1) > 1.2).long()
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))
flat = fp.flatten(model)
optimizer = fp.optim.Adam(flat, lr=0.01)


def loss():
    return nn.functional.cross_entropy(model(x), y)


for _ in range(200):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()

across, up = random_direction(flat, seed=1), random_direction(flat, seed=2)


@torch.no_grad()
def loss_at(a, b):
    with flat.preserved():
        flat.add_(across, alpha=a).add_(up, alpha=b)
        return loss()


trained, steps = loss(), [step / 20 for step in range(-20, 21)]
surface = torch.tensor([[loss_at(a, b) for a in steps] for b in steps])

figure = Figure(figsize=(6, 5), layout="constrained")
axes = figure.subplots()
figure.colorbar(axes.contourf(steps, steps, surface.log10(), levels=20), label="log10 of the loss")
axes.plot(0, 0, "w+", markersize=12)
axes.set(title="Loss around the trained weights (+)", xlabel="first direction", ylabel="second direction", aspect=1)
figure.savefig("loss_landscape.png", dpi=120)

print(f"Saved loss_landscape.png. The loss is {trained:.4f} at the center, and up to {surface.max():.1f} around it")
assert surface.min() == trained == loss()
