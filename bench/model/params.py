"""Snapshots."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..agreement import agree, same_update
from ..harness import Call, Contest, flat_of, job
from ..models import Setting, trainable
from ..peers import expert, zeros
from ..vectors.sides import weights_of


def _copy(targets: list[list[Tensor]], sources: list[list[Tensor]]) -> None:
    for target, source in zip(targets, sources):
        torch._foreach_copy_(target, source)


def _copy_out_and_back(setting: Setting) -> tuple[dict[str, Call], list[list[Tensor]], int]:
    """The peers of a snapshot and a restore, the weights that each has kept, and the bytes that they read."""
    model = setting.model()
    live = [tensor.detach() for tensor in (*trainable(model), *model.buffers())]
    # One list for each dtype, since a mixed one takes _foreach_copy_ off its fast path on a GPU.
    lists = [[t for t in live if t.dtype == dtype] for dtype in dict.fromkeys(t.dtype for t in live)]
    forms = expert(setting, "_foreach_copy_", _copy)
    kept = {name: list(map(zeros, lists)) for name in forms}

    def theirs(name: str) -> None:
        # Compiled as one function, the copy back would be optimized away.
        forms[name](kept[name], lists)
        forms[name](lists, kept[name])

    weights = [each[0][: len(trainable(model))] for each in kept.values()]
    return {name: functools.partial(theirs, name) for name in forms}, weights, 2 * sum(t.nbytes for t in live)


@job("snapshot + restore", targets=(1, 2, 1.5, 1.25))
def snapshot_restore(setting: Setting) -> Contest:
    flat = flat_of(setting.model(), setting)
    snapshot, (peers, kept, size) = flat.snapshot().zero_(), _copy_out_and_back(setting)
    same_snapshot = same_update(lambda: [snapshot[name] for name in flat.names], *(each.copy for each in kept))

    def check() -> None:
        same_snapshot()
        flat.zero_().restore(snapshot)
        agree(weights_of(flat), kept[0], 0)

    return Contest(lambda: flat.restore(flat.snapshot(out=snapshot)), peers, check, size, size, in_place=False)


@job("preserved")
def preserved(setting: Setting) -> Contest:
    flat, (peers, kept, size) = flat_of(setting.model(), setting), _copy_out_and_back(setting)

    def ours() -> None:
        with flat.preserved():
            pass

    def check() -> None:
        with flat.preserved():
            flat.zero_()
        agree(weights_of(flat), kept[0], 0)

    return Contest(ours, peers, check, size, size, in_place=False, changes=False)
