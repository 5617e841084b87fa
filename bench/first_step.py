"""Prints the time of a new rule's first call, and the peak memory of a training step: python -m bench.first_step.

Each row comes from a new process, so the first rule in it also pays for loading the compiler.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import flatparams as fp
from examples import published_optimizers as published

from .harness import flat_of
from .models import MODELS, STANDARD, Setting, trainable
from .optim.adam import training_step
from .rules.rule import lion


def _seconds(call: Callable[[], Any], device: str) -> float:
    start = time.perf_counter()
    call()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def first_calls(setting: Setting) -> list[str]:
    """Lion called on Vectors, then the first steps of two optimizers, which also create and zero their state."""
    flat = flat_of(setting.model(gradients=True), setting)
    momentum = flat.zeros_like()
    optimizers = fp.optim.AdamW(flat), fp.optim.RuleOptimizer(flat, published.lars)
    calls = [lambda: fp.rule(lion)(flat, flat.grad, momentum), *(optimizer.step for optimizer in optimizers)]
    return [str(len(flat.names)), *(f"{_seconds(call, setting.device):.3f} s" for call in calls)]


def _peak_bytes(setting: Setting, ours: bool) -> int:
    """The most memory that tensors hold at once, from making the model to the end of its third step."""

    def train() -> None:
        step = training_step(setting, setting.model(), ours)
        for _ in range(3):
            step()

    if setting.device != "cpu":
        train()
        return torch.cuda.max_memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        train()
    events = (event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]")
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_memory(setting: Setting) -> list[str]:
    weights = sum(p.nbytes for p in trainable(setting.model()))
    ours, theirs = (in_new_process(_peak_bytes, setting, side) for side in (True, False))
    return [*(f"{size / 2**20:.2f} MiB" for size in (weights, ours, theirs)), f"{ours / theirs:.3f}"]


TABLES = {
    "time": (("Tensors", "A new rule", "AdamW", "LARS"), lambda setting: in_new_process(first_calls, setting)),
    "memory": (("Weights", "Our peak", "Fused AdamW's peak", "Ratio"), peak_memory),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.first_step", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*STANDARD, "moe"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would write between the rows
    for columns, row in map(TABLES.get, options.tables):
        print("\n| " + " | ".join(["Model", *columns]) + " |\n" + "|---" * (1 + len(columns)) + "|")
        for name in options.models:
            print("| " + " | ".join([name, *row(Setting(name, options.device))]) + " |", flush=True)


if __name__ == "__main__":
    main()
