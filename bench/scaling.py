"""Prints how time and memory grow with ten times the tensors and ten times the elements: python -m bench.scaling.

Each row comes from a new process.
"""

from __future__ import annotations

import resource
import statistics
import sys
import time

import torch
from torch import nn

import flatparams as fp

from .first_step import in_new_process
from .harness import interleave
from .report import duration

_SIZES = ((5_000, 16), (50_000, 16), (20, 1_000_000), (20, 10_000_000))


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def row(tensors: int, elements: int) -> list[str]:
    fp.flatten(nn.Linear(1, 1)).add_(1)
    before = _peak_megabytes()
    model = nn.ParameterList(torch.ones(elements) for _ in range(tensors))
    for parameter in model:
        parameter.grad = torch.ones(elements)
    start = time.perf_counter()
    flat = fp.flatten(model)
    optimizer, snapshot = fp.optim.AdamW(flat), flat.snapshot()
    calls = {
        "step": optimizer.step,
        "restore": lambda: flat.restore(snapshot),
        "average": lambda: fp.average([model, snapshot], out=model),
    }
    for call in calls.values():
        call()
    seconds = [time.perf_counter() - start, *map(statistics.median, interleave(calls, "cpu", 1).values())]
    return [f"{tensors:,} x {elements:,}", *map(duration, seconds), f"{_peak_megabytes() - before:.0f} MB"]


def main() -> None:
    print("| Tensors x elements | Flatten and first calls | AdamW step | restore | average of 2 | Peak memory |")
    print("|---" * 6 + "|")
    for size in _SIZES:
        print("| " + " | ".join(in_new_process(row, *size)) + " |", flush=True)


if __name__ == "__main__":
    main()
