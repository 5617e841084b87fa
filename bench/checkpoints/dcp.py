"""Averages torch.distributed.checkpoint folders beside torch's own way: python -m bench.checkpoints.dcp.

The inputs have bert-base's tensors in float32, cut by rows among the ranks of a gloo group as FSDP2 cuts them.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from ..files import COMMAND, bert_shapes, run

_THEIRS = "import sys; from bench.checkpoints import dcp; getattr(dcp, sys.argv[1])(sys.argv[3:], sys.argv[2])"
warnings.filterwarnings("ignore", "torch.distributed is disabled")


def _empty(path: Path) -> dict[str, torch.Tensor]:
    described = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    return {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in described.items()}


def load_then_average(paths: Sequence[Path], out: Path) -> None:
    """Loads every input, and then takes the mean of each tensor."""
    states = [_empty(path) for path in paths]
    for state, path in zip(states, paths):
        dcp.load(state, checkpoint_id=path)
    dcp.save(
        {name: sum(state.pop(name) for state in states) / len(paths) for name in list(states[0])}, checkpoint_id=out
    )


def running_sum(paths: Sequence[Path], out: Path) -> None:
    """torch at its best: one buffer that every input is loaded into, summed in place. `dcp.save` syncs, as we do."""
    total, state = _empty(paths[0]), _empty(paths[0])
    dcp.load(total, checkpoint_id=paths[0])
    for path in paths[1:]:
        dcp.load(state, checkpoint_id=path)
        torch._foreach_add_(list(total.values()), list(state.values()))
    del state
    torch._foreach_div_(list(total.values()), len(paths))
    dcp.save(total, checkpoint_id=out)


def _write(rank: int, ranks: int, paths: Sequence[Path]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{paths[0].parent}/store", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    for path in paths:
        values = ((name, torch.randn(shape)) for name, shape in bert_shapes().items())
        state = {name: distribute_tensor(value, mesh, [Shard(0)], src_data_rank=None) for name, value in values}
        dcp.save({"model": state}, checkpoint_id=path)
    dist.destroy_process_group()


def _check(outputs: Sequence[Path]) -> None:
    ours, theirs = map(_empty, outputs)
    for state, path in zip((ours, theirs), outputs):
        dcp.load(state, checkpoint_id=path)
    torch.testing.assert_close(ours, theirs)


def measure(paths: Sequence[Path], folder: Path, rounds: int) -> None:
    """Takes turns, with the inputs in the page cache."""
    import flatparams as fp  # here, so that torch's side does not pay for it

    sides = {"flatparams": fp.checkpoints.average, "load_then_average": load_then_average, "running_sum": running_sum}

    def command(side: str, out: Path) -> list[object]:
        ours = side == "flatparams"
        return [*COMMAND, "average", *paths, "-o", out] if ours else [sys.executable, "-c", _THEIRS, side, out, *paths]

    _, bare = run([sys.executable, "-c", "import torch"])
    for title in ("in process", "command"):
        times, peaks = {side: [] for side in sides}, dict.fromkeys(sides, "")
        for _ in range(rounds):
            for side, call in sides.items():
                shutil.rmtree(folder / side, ignore_errors=True)
                os.sync()
                start = time.perf_counter()
                if title == "command":
                    peaks[side] = f"{run(command(side, folder / side))[1] - bare:+6.0f} MB over import torch"
                else:
                    call(paths, folder / side)
                times[side].append(time.perf_counter() - start)
        for side, each in times.items():
            median = statistics.median(each)
            ratio = median / statistics.median(times["flatparams"])
            print(f"{title:12}{side:19}{median:6.2f} s ({min(each):.2f}-{max(each):.2f}) {ratio:5.2f}x {peaks[side]}")
    for peer in list(sides)[1:]:
        _check((folder / "flatparams", folder / peer))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checkpoints.dcp", description=__doc__)
    parser.add_argument("--inputs", type=int, default=4)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to make the files; it should be on a disk")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        paths = [Path(scratch, f"step-{number}") for number in range(options.inputs)]
        torch.multiprocessing.spawn(_write, (options.ranks, paths), options.ranks)
        measure(paths, Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
