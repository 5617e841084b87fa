"""Times `fp.distributed.average_` against torch's `average_parameters`, on ranks joined by gloo on loopback."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.utils import average_parameters

import flatparams as fp

from ..agreement import same_update
from ..harness import flat_of
from ..models import MODELS, STANDARD, Setting
from ..report import duration

TARGETS = {"transformer": 2, "mobilenet": 2, "resnet50": 1}


def row(setting: Setting, seconds: float) -> str:
    """Ours also compares the ranks' models and averages their buffers, which the peer does not."""
    ours, theirs = (setting.model(seed=dist.get_rank()) for _ in range(2))
    flat_of(ours, setting)
    parameters = list(theirs.parameters())
    calls = [lambda: fp.distributed.average_(ours), lambda: average_parameters(iter(parameters), dist.group.WORLD)]
    check = same_update(ours.parameters, theirs.parameters)
    for call in calls:
        call()
    check()
    samples: list[list[float]] = [[], []]
    deadline, more = time.perf_counter() + seconds, torch.ones(())
    while more:
        for call, times in zip(calls, samples):
            dist.barrier()
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        dist.broadcast(more.fill_(len(samples[0]) < 9 or time.perf_counter() < deadline), 0)
    mine, peer = map(statistics.median, samples)
    low, _, high = statistics.quantiles([b / a for a, b in zip(*samples)], n=4)
    target = TARGETS.get(setting.name) if (dist.get_world_size(), setting.dtype) == (2, torch.float32) else None
    verdict = "" if target is None else f"{target}" + (" missed" if peer / mine < target else "")
    ratio = f"{peer / mine:.2f} ({low:.2f}-{high:.2f})"
    return f"| {setting.name} | {duration(mine)} | {duration(peer)} | {ratio} | {verdict} |"


def run(rank: int, options: argparse.Namespace, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // options.ranks))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=options.ranks)
    for name in options.models:
        line = row(Setting(name, "cpu", getattr(torch, options.dtype), not options.unflattened), options.seconds)
        if rank == 0:
            print(line, flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.distributed", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=STANDARD)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--unflattened", action="store_true", help="leave our side's parameters where they are")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each row")
    options = parser.parse_args()
    print(f"{options.ranks} ranks over gloo, {options.dtype}, torch {torch.__version__}\n")
    print("| Model | average_ | average_parameters | Ratio (quartiles) | Target |\n" + "|---" * 5 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (options, folder), options.ranks)
