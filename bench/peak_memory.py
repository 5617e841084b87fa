"""Peak memory of training a Llama of 348M parameters in bfloat16: `python -m bench.peak_memory [GLOB ...]`.

Each configuration takes two steps on 8 tokens, in a process of its own. The figure is Linux's peak resident size, less
the resident size after the same steps on a tiny model, which loads the libraries and compiles the kernels.
"""

from __future__ import annotations

import fnmatch
import functools
import importlib
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from .llama import llama, loss_of, step_in_backward

INT8 = {"state_dtype": torch.int8}
# The optimizer's class, its options, and where it steps.
CONFIGURATIONS: dict[str, tuple[str, dict[str, Any], str]] = {
    "AdamW, int8, backward_step": ("flatparams.optim.AdamW", INT8, "backward_step"),
    "Adafactor, backward_step": ("flatparams.optim.Adafactor", {}, "backward_step"),
    "AdamW, int8, backward_step, clipped": ("flatparams.optim.AdamW", INT8 | {"max_grad_norm": 1.0}, "backward_step"),
    "AdamW, int8": ("flatparams.optim.AdamW", INT8, "after"),
    "AdamW": ("flatparams.optim.AdamW", {}, "after"),
    "torch AdamW": ("torch.optim.AdamW", {"fused": True}, "after"),
    "torch AdamW, in backward": ("torch.optim.AdamW", {"fused": True}, "hooks"),
    "torch Adafactor, in backward": ("torch.optim.Adafactor", {}, "hooks"),
    "bitsandbytes AdamW8bit": ("bitsandbytes.optim.AdamW8bit", {}, "after"),
    "torchao AdamW8bit": ("torchao.optim.AdamW8bit", {}, "after"),
}


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _train(name: str, model: torch.nn.Module) -> None:
    path, options, where = CONFIGURATIONS[name]
    module, _, kind = path.rpartition(".")
    make = functools.partial(getattr(importlib.import_module(module), kind), lr=1e-3, **options)
    optimizer: Any = step_in_backward(model, make) if where == "hooks" else make(model.parameters())
    for _ in range(2):
        loss = loss_of(model, torch.randint(256, (1, 8)))
        if where == "backward_step":
            optimizer.backward_step(loss)
        else:
            loss.backward()
        if where == "after":
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()


def measure(name: str) -> None:
    _train(name, llama(128, 1, 256, torch.bfloat16))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = _resident("VmRSS"), time.perf_counter()
    _train(name, model := llama(1024, 22, 32_000, torch.bfloat16))
    peak, count = _resident("VmHWM") - before, sum(parameter.numel() for parameter in model.parameters())
    print(f"{name:40}{peak / count:6.2f} bytes a parameter{peak / 1e9:6.2f} GB{time.perf_counter() - start:5.0f} s")


def main(globs: list[str]) -> None:
    for name in CONFIGURATIONS:
        if any(fnmatch.fnmatchcase(name, glob) for glob in globs or ["*"]):
            code = f"from bench.peak_memory import measure; measure({name!r})"
            if subprocess.run([sys.executable, "-c", code], check=False).returncode:
                print(f"{name:40}failed")


if __name__ == "__main__":
    main(sys.argv[1:])
