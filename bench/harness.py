"""Times our call and its peers in turn, after checking that they agree."""

from __future__ import annotations

import functools
import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flatparams as fp
from flatparams.model.params import unpacked

from .models import STANDARD, Setting

Call = Callable[[], Any]
HEADLINE = (
    *("AdamW step", "clip + AdamW + EMA", "a user's rule (Lion)", "LAMB step"),
    *("EMA update", "snapshot + restore", "average of 8", "seeded noise"),
)
_SAMPLE_SECONDS = 0.01
# Below this a job's data stays in cache, and a share of the memory bandwidth means nothing.
_BEYOND_CACHE = 150 << 20


@dataclass
class Contest:
    ours: Call
    peers: Mapping[str, Call]
    check: Call  # raises unless the results agree; it runs after each side has been called once
    reads: int = 0  # the bytes that our call must move
    writes: int = 0
    in_place: bool = True  # whether it writes where it has just read
    changes: bool = True  # whether it leaves other values behind; `check` must then fail if our call is left out


@dataclass(frozen=True)
class Job:
    name: str
    build: Callable[[Setting], Contest]
    models: tuple[str, ...] = STANDARD
    targets: Mapping[str, float] = field(default_factory=dict)  # by model, in float32 on a CPU


_jobs: dict[str, Job] = {}


def job(name: str, targets: Iterable[float] | float = (), models: tuple[str, ...] = STANDARD) -> Callable[[Any], Any]:
    """Registers a function from a Setting to a Contest. `targets` are ratios: one for each model, or one for all."""

    def register(build: Callable[[Setting], Contest]) -> Any:
        ratios = [targets] * len(models) if isinstance(targets, (int, float)) else targets
        _jobs[name] = Job(name, build, models, dict(zip(models, ratios)))
        return build

    return register


def jobs() -> dict[str, Job]:
    """The jobs of every file in this package's folders."""
    root = Path(__file__).parent
    for path in sorted(root.glob("*/**/[!_]*.py")):
        importlib.import_module(".".join([__package__, *path.relative_to(root).with_suffix("").parts]))
    return _jobs


def flat_of(model: torch.nn.Module, setting: Setting) -> fp.FlatParams:
    """The model's FlatParams; with --unflattened, one whose parameters stay where they are."""
    return fp.flatten(model) if setting.flatten else unpacked(model)


def _captured(call: Call, device: str) -> Call:
    """Runs the call once, which compiles it and makes its state, and gives the replay of a CUDA graph of it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        call()
    torch.cuda.synchronize(device)
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def _seconds(call: Call, repeats: int, device: str) -> float:
    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def interleave(calls: Mapping[str, Call], device: str, seconds: float) -> dict[str, list[float]]:
    """Samples of each call's time, taken in turn. Each sample is a run of calls, after one that warms the cache."""
    single = {name: min(_seconds(call, 1, device) for _ in range(2)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        for name, call in calls.items():
            if single[name] < _SAMPLE_SECONDS:
                call()
            samples[name].append(_seconds(call, max(1, int(_SAMPLE_SECONDS / single[name])), device))
        rounds += 1
    return samples


@functools.cache
def _arrays(device: str) -> tuple[Tensor, ...]:
    return tuple(torch.rand(1 << (28 if device.startswith("cuda") else 26), device=device) for _ in range(2))


def _streams(contest: Contest, device: str) -> dict[str, tuple[float, Call]]:
    """Plain streaming calls, and how many of each would move what the contest does.

    On a GPU that is a copy. On a CPU the writes are those of `add_` or of `copy_`, and `dot` makes up the reads.
    """
    a, b = _arrays(device)
    reads, writes = contest.reads / a.nbytes, contest.writes / a.nbytes
    if device.startswith("cuda"):
        return {"(copy_)": ((reads + writes) / 2, lambda: a.copy_(b))}
    writer, its_reads = (lambda: a.add_(b, alpha=1e-9), 2) if contest.in_place else (lambda: a.copy_(b), 1)
    return {"(writer)": (writes, writer), "(dot)": ((reads - its_reads * writes) / 2, lambda: torch.dot(a, b))}


def measure(job: Job, setting: Setting, seconds: float) -> dict[str, Any]:
    contest = job.build(setting)
    calls = {"ours": contest.ours, **contest.peers}
    if setting.graphs:
        # The contest outlives the graphs, and keeps alive the tensors whose addresses they hold.
        calls = {name: _captured(call, setting.device) for name, call in calls.items()}
    first = {name: _seconds(call, 1, setting.device) for name, call in calls.items()}
    contest.check()
    streams = _streams(contest, setting.device) if contest.reads + contest.writes > _BEYOND_CACHE else {}
    samples = interleave(calls | {name: call for name, (_, call) in streams.items()}, setting.device, seconds)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    peer = min(contest.peers, key=medians.__getitem__)
    low, _, high = statistics.quantiles([b / a for a, b in zip(samples["ours"], samples[peer])], n=4)
    floor = sum(count * medians[name] for name, (count, _) in streams.items())
    native = torch.get_num_threads() > 1 and not os.environ.get("FLATPARAMS_CPU")
    standard = native and setting == Setting(setting.name)
    return {
        "job": job.name,
        "model": setting.name,
        "ours": medians["ours"],
        "peer": peer,
        "peers": {name: medians[name] for name in contest.peers},
        "ratio": medians[peer] / medians["ours"],
        "quartiles": [low, high],
        "target": job.targets.get(setting.name) if standard else None,
        "bandwidth": floor / medians["ours"] if floor else None,
        "first_calls": first,
    }
