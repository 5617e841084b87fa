"""The checkpoint files that are timed, and a way to run the command on them."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

COMMAND = [sys.executable, "-m", "flatparams.cli"]
# A child inherits its parent's peak, so a small process starts the command. The peak is that of its largest process.
_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))"""


def bert_shapes(layers: int = 12, words: int = 30522) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"words.weight": (words, 768), "positions.weight": (512, 768)}
    linears = dict.fromkeys(("query", "key", "value", "dense"), (768, 768)) | {"up": (3072, 768), "down": (768, 3072)}
    for layer in range(layers):
        for name, shape in (linears | {"norm1": (768,), "norm2": (768,)}).items():
            shapes |= {f"layer.{layer}.{name}.weight": shape, f"layer.{layer}.{name}.bias": shape[:1]}
    return shapes | {"pooler.weight": (768, 768), "pooler.bias": (768,)}


def write_inputs(folder: Path, count: int) -> list[Path]:
    """A base, and then `count` fine-tunes of it."""
    torch.manual_seed(0)
    base = {name: 0.05 * torch.randn(shape) for name, shape in bert_shapes().items()}
    paths = [folder / f"{number}.safetensors" for number in range(count + 1)]
    for number, path in enumerate(paths):
        scale = 0.005 * bool(number)
        save_file({name: (value + scale * torch.randn_like(value)).bfloat16() for name, value in base.items()}, path)
    return paths


def run(command: Sequence[Any]) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-S", "-c", _PEAK, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start, int(done.stdout) / 1e6
