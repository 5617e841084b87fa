"""Peak memory of training a Llama of 348M parameters in bfloat16: `python -m bench.peak_memory [GLOB ...]`.

Each configuration takes five steps on 8 tokens, in a process of its own. On a CPU the figure is Linux's peak resident
size, and with `--device cuda` the peak that torch has allocated. It is counted from after the same steps on a tiny
model, which load the libraries, and the bytes a parameter leave out the activations that the forward pass saves.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

import torch

from .first_step import in_new_process
from .llama import llama, loss_of, step_in_backward
from .results import Row, described, record

INT8 = {"state_dtype": torch.int8}
# The optimizer's class, its options, and where it steps.
CONFIGURATIONS: dict[str, tuple[str, dict[str, Any], str]] = {
    "fp AdamW": ("flatparams.optim.AdamW", {}, "after"),
    "fp AdamW, int8": ("flatparams.optim.AdamW", INT8, "after"),
    "fp AdamW, int8, backward_step": ("flatparams.optim.AdamW", INT8, "backward_step"),
    "fp AdamW, int8, backward_step, clipped": ("flatparams.optim.AdamW", INT8 | {"max_grad_norm": 1}, "backward_step"),
    "fp Adafactor, backward_step": ("flatparams.optim.Adafactor", {}, "backward_step"),
    "torch AdamW": ("torch.optim.AdamW", {"fused": True}, "after"),
    "torch AdamW, in hooks": ("torch.optim.AdamW", {"fused": True}, "hooks"),
    "torch Adafactor, in hooks": ("torch.optim.Adafactor", {}, "hooks"),
    "bitsandbytes AdamW8bit": ("bitsandbytes.optim.AdamW8bit", {}, "after"),
    "torchao AdamW8bit": ("torchao.optim.AdamW8bit", {}, "after"),
    "no optimizer, gradients dropped in hooks": ("bench.peak_memory.Idle", {}, "hooks"),
}


class Idle:
    """What backward needs by itself, if each gradient is dropped as it arrives."""

    def __init__(self, parameters: Any, lr: float) -> None:
        pass

    def step(self) -> None:
        pass


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _restart_peak(device: str) -> int:
    """Forgets the peak so far, and gives the present size."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    Path("/proc/self/clear_refs").write_text("5")
    return _resident("VmRSS")


def _loss(model: Any) -> torch.Tensor:
    return loss_of(model, torch.randint(256, (1, 8), device=model.device))


def _activations(model: torch.nn.Module) -> int:
    storages = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: storages.add(saved.untyped_storage()), lambda _: _):
        _loss(model)
    return sum(map(len, storages - {parameter.untyped_storage() for parameter in model.parameters()}))


def _train(name: str, model: torch.nn.Module) -> None:
    path, options, where = CONFIGURATIONS[name]
    module, _, kind = path.rpartition(".")
    make = functools.partial(getattr(importlib.import_module(module), kind), lr=1e-3, **options)
    optimizer: Any = step_in_backward(model, make) if where == "hooks" else make(model.parameters())
    for _ in range(5):
        loss = _loss(model)
        if where == "backward_step":
            optimizer.backward_step(loss)
        else:
            loss.backward()
        if where == "after":
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()


def measure(name: str, device: str) -> Row:
    _train(name, llama(128, 1, 256, torch.bfloat16, device))
    before = _restart_peak(device)
    _train(name, model := llama(1024, 22, 32_000, torch.bfloat16, device))
    peak = (_resident("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated(device)) - before
    saved, count = _activations(model), sum(parameter.numel() for parameter in model.parameters())
    return {"job": name, "model": "llama", "bytes": (peak - saved) / count, "peak": peak, "activations": saved}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="of the configurations' names")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="also record the rows in this file, beside those that it has")
    given = parser.parse_args()
    for name, (path, _, _) in CONFIGURATIONS.items():
        if not any(fnmatch.fnmatchcase(name, glob) for glob in given.globs):
            continue
        if not importlib.util.find_spec(path.partition(".")[0]):
            print(f"{name:42}not installed")
            continue
        row = in_new_process(measure, name, given.device)
        print(f"{name:42}{row['bytes']:6.2f} bytes a parameter{row['peak'] / 1e6:6.0f} MB", flush=True)
        if given.json:
            record(given.json, described(given.device, "bfloat16"), row)


if __name__ == "__main__":
    main()
