"""DiLoCo (Douillard et al., 2023): each rank trains alone, and an outer optimizer steps on their mean progress.

Start it with: torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/diloco.py
"""

import torch
import torch.distributed as dist
from torch import nn

import flatparams as fp

ROUNDS, LOCAL_STEPS = 20, 25


@fp.rule
def outer_step(shared, local, momentum, *, lr=0.7, beta=0.9):
    """Nesterov momentum, with the way that the ranks have come as the gradient. They go on from the result."""
    gradient = shared - local
    momentum.mul_(beta).add_(gradient)
    shared -= lr * (gradient + beta * momentum)
    local.copy_(shared)


def loss_on(model, x):
    return (model(x) - torch.sin(x.sum(1, keepdim=True))).square().mean()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # so each rank draws its own data
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
flat = fp.flatten(fp.distributed.broadcast_(model))
shared, momentum = flat.clone(), flat.zeros_like()
optimizer = fp.optim.AdamW(model, lr=3e-3)
held_out = torch.randn(512, 2, generator=torch.Generator().manual_seed(100))
first = loss_on(model, held_out).item()

for _ in range(ROUNDS):
    for _ in range(LOCAL_STEPS):
        optimizer.zero_grad()
        loss_on(model, torch.randn(64, 2)).backward()
        optimizer.step()
    fp.distributed.average_(model)
    outer_step(shared, flat, momentum)

last = loss_on(model, held_out).item()
assert last < first / 10
assert (fp.distributed.broadcast_(flat.clone()) != flat).sum() == 0
if dist.get_rank() == 0:
    print(f"Loss {first:.3f} -> {last:.3f} in {ROUNDS * LOCAL_STEPS} steps, with {ROUNDS} exchanges.")
dist.destroy_process_group()
