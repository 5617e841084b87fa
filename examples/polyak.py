"""A Polyak-averaged target network steadies temporal-difference learning, here on a ring of states.

The target is kept in bfloat16. Steps of 2% of the gap soon fall below that format's spacing, where torch's `lerp_`
stops moving. flatparams rounds stochastically, so on average they still count.
"""

import copy

import torch
from torch import nn

import flatparams as fp

STATES, DISCOUNT, TAU = 8, 0.9, 0.02


def learn(rounding):
    torch.manual_seed(0)
    online = nn.Linear(STATES, 1, bias=False)
    target = copy.deepcopy(online).bfloat16()
    slow, optimizer = fp.flatten(target), fp.optim.SGD(online, lr=2.0)
    for _ in range(4000):
        with torch.no_grad():
            goal = rewards + DISCOUNT * target(following.bfloat16()).float()
        optimizer.zero_grad()
        nn.functional.mse_loss(online(states), goal).backward()
        optimizer.step()
        slow.lerp_(online, TAU, rounding=rounding)
    return online(states).detach()


states = torch.eye(STATES)
following = states.roll(-1, 0)
rewards = torch.linspace(0, 1, STATES)[:, None]
values = torch.linalg.solve(states - DISCOUNT * following, rewards)

errors = {rounding: (learn(rounding) / values - 1).abs().max() for rounding in ("stochastic", "nearest")}
print(f"Largest error in a value: {errors['stochastic']:.1%}, and {errors['nearest']:.1%} when rounding to nearest")
assert errors["stochastic"] < 0.05 and errors["nearest"] > 0.5
