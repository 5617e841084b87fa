"""An evolution strategy with 256 policies learns to steer a drifting puck to the origin, from rewards alone.

The policies are the rows of a matrix. `flat.call` runs them all at once, each on the states of its own episodes.
"""

import torch
from torch import nn

import flatparams as fp

POLICIES, EPISODES, SIGMA = 256, 4, 0.1


def rewards(rows, starts):
    """Each policy's mean reward, over episodes that begin at the same states for all."""
    position, velocity = starts.expand(len(rows), -1, -1).chunk(2, -1)
    total = torch.zeros(len(rows))
    for _ in range(15):
        force = flat.call(rows, fp.each(torch.cat([position, velocity], -1)))
        velocity = velocity + 0.4 * force
        position = position + 0.4 * velocity
        total -= position.norm(dim=-1).mean(1)
    return total / 15


torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2), nn.Tanh())
flat = fp.flatten(policy)
optimizer = fp.optim.Adam(policy, lr=0.05, maximize=True)
tests = torch.randn(200, 4)

with torch.no_grad():
    before = rewards(flat.to_vector()[None], tests).item()
    for _ in range(60):
        half = torch.randn(POLICIES // 2, flat.numel())
        noise = torch.cat([half, -half])
        fitness = rewards(flat.to_vector() + SIGMA * noise, torch.randn(EPISODES, 4))
        ranks = fitness.argsort().argsort() / (POLICIES - 1) - 0.5
        flat.grad = ranks @ noise / (POLICIES * SIGMA)
        optimizer.step()
    after = rewards(flat.to_vector()[None], tests).item()

print(f"Mean distance from the origin: {-before:.2f} before, {-after:.2f} after")
assert -after < -before / 3
