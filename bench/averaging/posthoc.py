"""Power-function EMA, and a width that is made from saved ones."""

from __future__ import annotations

import importlib.util
import itertools

import torch
from torch import Tensor

import flatparams as fp
from flatparams.averaging import power

from ..agreement import same_update
from ..harness import Contest, flat_of, job
from ..models import Setting
from ..peers import copies, zeros


@job("power EMA update")
def power_update(setting: Setting) -> Contest:
    """Every side averages the floating buffers too."""
    model = setting.model()
    flat = flat_of(model, setting)
    ours = fp.EMA(model, sigma_rel=0.05)
    live = [tensor.detach() for tensor in (*map(model.get_parameter, flat.names), *model.buffers())]
    live = [tensor for tensor in live if tensor.is_floating_point()]
    average, counts, exponent = copies(live), itertools.count(1), power.exponent(0.05)

    def by_lists() -> None:
        torch._foreach_lerp_(average, live, 1 - (1 - 1 / next(counts)) ** (exponent + 1))

    peers, sides = {"_foreach_lerp_": by_lists}, [average[: len(flat.names)]]
    if importlib.util.find_spec("ema_pytorch"):
        from ema_pytorch import KarrasEMA

        theirs = KarrasEMA(model, sigma_rel=0.05, update_every=1)
        peers["ema-pytorch"] = theirs.update
        sides.append(list(map(theirs.ema_model.get_parameter, flat.names)))
    check = same_update(lambda: [ours.weights[name] for name in flat.names], *(side.copy for side in sides))
    flat += 100
    kept = ours.weights.tensor.nbytes
    return Contest(ours.update, peers, check, 2 * kept, kept)


@job("post-hoc EMA of 8")
def posthoc(setting: Setting) -> Contest:
    """From states in memory to new tensors. The peer has our shares, checks nothing and sums in float32."""
    model, states = setting.model(), []
    flat, emas = flat_of(model, setting), [fp.EMA(model, sigma_rel=width) for width in (0.05, 0.1)]
    for step in range(1, 21):
        flat.perturb_(0.1, seed=step)
        for ema in emas:
            ema.update()
            states += [ema.state_dict()] if step % 5 == 0 else []
    names = [name for name, tensor in states[0]["weights"].items() if tensor.is_floating_point()]
    lists = [[state["weights"][name] for name in names] for state in states]
    made: dict[str, list[Tensor]] = {"ours": zeros(lists[0])}
    result = []

    def ours() -> None:
        result[:] = [fp.posthoc_ema(states, sigma_rel=0.07)]

    def by_lists() -> None:
        first, *others = power.shares([(state["calls"], state["sigma_rel"]) for state in states], (20, 0.07))
        made["peer"] = list(torch._foreach_mul(lists[0], first))
        for tensors, share in zip(lists[1:], others):
            torch._foreach_add_(made["peer"], tensors, alpha=share)

    def fitted() -> list[Tensor]:
        return [result[0][name] for name in names] if result else made["ours"]

    size = sum(tensor.nbytes for tensor in lists[0])
    return Contest(ours, {"_foreach_add_": by_lists}, same_update(fitted, lambda: made["peer"]), 8 * size, size, False)
