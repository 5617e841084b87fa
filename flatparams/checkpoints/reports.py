"""What a checkpoint holds, and how two differ. Both reports are plain data that JSON can hold."""

from __future__ import annotations

import collections
import math
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..execution.routine import Routine
from ..kernels.ir import STORAGE
from ..memory.operand import Borrowed
from . import formats, locating, pairing, streaming
from .entries import Entry, dtype_name
from .formats import Keys, PathLike
from .renaming import SplitError
from .streaming import Meter, Piece, Progress


def _described(entry: Entry) -> dict[str, Any]:
    return {"dtype": dtype_name(entry.form.dtype), "shape": list(entry.form.shape)}


def inspect(path: PathLike, *, key: Keys = None) -> dict[str, Any]:
    """The format, metadata and tensors of a checkpoint, from its headers alone. Tied tensors count once in the totals.

    >>> path = "layer.pt"
    >>> torch.save({"state_dict": torch.nn.Linear(3, 2).state_dict()}, path)
    >>> report = fp.checkpoints.inspect(path)
    >>> report["key"], report["numel"], report["tensors"][0]
    ('state_dict', 8, {'name': 'weight', 'dtype': 'float32', 'shape': [2, 3], 'tied_to': None})
    """
    checkpoint = formats.read(locating.local(path), key)
    forms = [entry.form for name, entry in checkpoint.entries.items() if name not in checkpoint.ties]
    dtypes: collections.Counter[str] = collections.Counter()
    for form in forms:
        dtypes[dtype_name(form.dtype)] += form.numel
    return {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "key": checkpoint.key,
        "numel": dtypes.total(),
        "nbytes": sum(form.nbytes for form in forms),
        "dtypes": dict(dtypes.most_common()),
        "metadata": checkpoint.metadata,
        "tensors": [
            {"name": name, **_described(entry), "tied_to": checkpoint.ties.get(name)}
            for name, entry in checkpoint.entries.items()
        ],
    }


def compare(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """An infinity or NaN that both have counts as zero."""
    shared = (a == b) | (a.isnan() & b.isnan())
    x, y = (torch.where(shared & ~a.isfinite(), 0, each).double() for each in (a, b))
    gap = x - y
    return (gap * gap).sum(), (x * x).sum(), (y * y).sum(), (x * y).sum(), gap.abs().max()


_COMPARE = Routine(compare)


def _readable(entry: Entry, piece: Piece) -> Tensor:
    values = streaming.read(entry, piece)
    return values if values.is_floating_point() and values.dtype in STORAGE else values.double()


def _added(sums: Tensor) -> Tensor:
    """What `compare` would return for all the rows of `sums` together."""
    return torch.cat([sums[:, :4].sum(0), sums[:, 4:].amax(0)])


def _figures(sums: Tensor) -> dict[str, float | None]:
    """A figure that is not finite is None."""
    distance, a, b = sums[:3].sqrt()
    figures = {
        "distance": distance,
        "relative": distance / a if distance != 0 else distance,
        "cosine": (sums[3] / (a * b)).clamp(-1, 1) if distance != 0 else 1,
        "max_abs": sums[4],
    }
    return {name: float(value) if math.isfinite(value) else None for name, value in figures.items()}


@untraced
def diff(a: PathLike, b: PathLike, *, key: Keys = None, progress: Progress | None = None) -> dict[str, Any]:
    """The Euclidean distance and the cosine between each pair of tensors, largest distance first, and the mismatches.

    `relative` is the distance over the norm in `a`. The totals cover the floating tensors that match, tied ones once.

    >>> torch.save({"weight": torch.tensor([3.0, 0.0]), "bias": torch.zeros(1)}, "a.pt")
    >>> torch.save({"weight": torch.tensor([0.0, 4.0])}, "b.pt")
    >>> report = fp.checkpoints.diff("a.pt", "b.pt")
    >>> report["distance"], report["cosine"], report["mismatches"]
    (5.0, 0.0, [{'name': 'bias', 'a': {'dtype': 'float32', 'shape': [1]}, 'b': None}])
    """
    both = [formats.read(locating.local(path), key) for path in (a, b)]
    rows: dict[str, streaming.Row] = {}
    mismatches = []
    try:
        pairs = pairing.pair([both[0], pairing.aligned(both[1], both[0])])
    except SplitError:
        pairs = pairing.pair([pairing.aligned(both[0], both[1]), both[1]])
    for name, (x, y) in pairs.items():
        if x and y and x.form.shape == y.form.shape and x.form.dtype.is_complex == y.form.dtype.is_complex:
            rows[name] = x, y
        if not (x and y and x.form == y.form):
            mismatches.append({"name": name, "a": x and _described(x), "b": y and _described(y)})
    nothing = torch.zeros(5, dtype=torch.float64, device="cpu")
    sums, meter = dict.fromkeys(rows, nothing), Meter(rows.values(), progress)
    # Integers and 8-bit floats are widened to float64 in a copy.
    for batch in streaming.batches({name: row for name, row in rows.items() if row[0].form.numel}, lambda _: 16):
        operands = tuple(
            Borrowed({str(at): _readable(rows[piece.name][side], piece) for at, piece in enumerate(batch)})
            for side in range(2)
        )
        for piece, found in zip(batch, torch.stack(_COMPARE.run(operands, [{}]), 1)):
            sums[piece.name] = _added(torch.stack([sums[piece.name], found]))
        meter.count(batch)
    tensors: list[dict[str, Any]] = [{"name": name, **_figures(each)} for name, each in sums.items()]
    tensors.sort(key=lambda each: -(math.inf if each["distance"] is None else each["distance"]))
    floating = {row: sums[name] for name, row in rows.items() if row[0].form.averaged}
    whole = _figures(_added(torch.stack([nothing, *floating.values()])))
    return {"a": str(both[0].path), "b": str(both[1].path), **whole, "tensors": tensors, "mismatches": mismatches}
