"""Snapshots."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from ..harness import Contest, agree, flat_of, job
from ..models import Setting, trainable
from ..vectors.sides import agreement, weights_of


def _copy_out_and_back(model: nn.Module) -> tuple[dict[str, Callable[[], None]], int]:
    """The peer of a snapshot and a restore, and the bytes that they read."""
    live = [tensor.detach() for tensor in (*trainable(model), *model.buffers())]
    # One list for each dtype, since a mixed one takes _foreach_copy_ off its fast path on a GPU.
    lists = [[t for t in live if t.dtype == dtype] for dtype in dict.fromkeys(t.dtype for t in live)]
    pairs = [(part, [t.clone() for t in part]) for part in lists]

    def theirs() -> None:
        for part, kept in pairs:
            torch._foreach_copy_(kept, part)
        for part, kept in pairs:
            torch._foreach_copy_(part, kept)

    return {"_foreach_copy_": theirs}, 2 * sum(tensor.nbytes for tensor in live)


@job("snapshot + restore", targets=(1, 2, 1.5, 1.25))
def snapshot_restore(setting: Setting) -> Contest:
    flat, model = flat_of(setting.model(), setting), setting.model()
    snapshot, (peers, size) = flat.snapshot().zero_(), _copy_out_and_back(model)
    check = agreement(snapshot, trainable(model))
    return Contest(lambda: flat.restore(flat.snapshot(out=snapshot)), peers, check, size, size, in_place=False)


@job("preserved")
def preserved(setting: Setting) -> Contest:
    flat, model = flat_of(setting.model(), setting), setting.model()
    peers, size = _copy_out_and_back(model)

    def ours() -> None:
        with flat.preserved():
            pass

    def check() -> None:
        with flat.preserved():
            flat.zero_()
        agree(weights_of(flat), trainable(model))

    return Contest(ours, peers, check, size, size, in_place=False)
