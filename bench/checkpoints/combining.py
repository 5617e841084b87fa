"""Times the checkpoint commands and reads their peak memory: python -m bench.checkpoints [time] [memory] [large].

The inputs have bert-base's tensors in bf16, with random values. Commands run beside mergekit-pytorch if it is on PATH.
`large` needs 14 GB of disk.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import flatparams as fp

from ..agreement import agree
from ..files import COMMAND, run, write_inputs


def loop(paths: Sequence[Path], out: Path) -> None:
    """The script that people write, at its best: one tensor at a time, summed in place in fp32."""
    files = [safe_open(path, "pt") for path in paths]
    mean = {}
    for name in files[0].keys():  # noqa: SIM118
        first = files[0].get_tensor(name)
        total = first.float()
        for file in files[1:]:
            total += file.get_tensor(name)
        mean[name] = total.div_(len(files)).to(first.dtype)
    save_file(mean, out)
    with out.open("r+b") as written:
        os.fsync(written.fileno())


def _mergekit(folder: Path, tunes: Sequence[Path], base: Path | None) -> list[Any]:
    recipe: dict[str, Any] = {"merge_method": "linear", "parameters": {"weight": 1.0}, "dtype": "bfloat16"}
    if base:
        recipe |= {"merge_method": "ties", "base_model": str(base), "parameters": {"weight": 1.0, "density": 0.2}}
    path = folder / f"{recipe['merge_method']}.yml"
    path.write_text(json.dumps(recipe | {"models": [{"model": str(tune)} for tune in tunes]}))
    return ["mergekit-pytorch", path, folder / "theirs"]


def _contest(
    title: str, calls: Mapping[str, Callable[[], tuple[float, float]]], outputs: list[Path], rounds: int
) -> None:
    """Takes turns. Each side writes a new file, and the two must agree."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for _ in range(rounds):
        for (name, call), output in zip(calls.items(), outputs):
            output.unlink(missing_ok=True)
            os.sync()
            samples[name].append(call())
    if len(calls) > 1:
        ours, theirs = map(load_file, outputs)
        agree(ours.values(), (theirs[name] for name in ours))
    medians = [statistics.median(seconds for seconds, _ in each) for each in samples.values()]
    for (name, each), median in zip(samples.items(), medians):
        times, peaks = zip(*each)
        peak = f"{max(peaks):6.0f} MB" if any(peaks) else " " * 9
        print(
            f"{title:20}{name:18}{median:7.3f} s ({min(times):.3f}-{max(times):.3f}) {peak}  {median / medians[0]:.2f}x"
        )


def _timed(call: Callable[[], Any]) -> tuple[float, float]:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start, 0.0


def times(folder: Path, base: Path, tunes: list[Path], rounds: int) -> None:
    out, theirs = folder / "out.safetensors", folder / "theirs" / "model.safetensors"
    theirs.parent.mkdir(exist_ok=True)
    calls = {
        "flatparams": lambda: _timed(lambda: fp.checkpoints.average(tunes, out)),
        "safe_open loop": lambda: _timed(lambda: loop(tunes, theirs)),
    }
    _contest("average, in process", calls, [out, theirs], 3 * rounds)
    ties = ["merge", *tunes, "--method", "ties", "--base", base, "--density", 0.2]
    for title, arguments, its_base in (("average command", ["average", *tunes], None), ("TIES command", ties, base)):
        commands = {"flatparams": [*COMMAND, *arguments, "-o", out]}
        if shutil.which("mergekit-pytorch"):
            commands["mergekit-pytorch"] = _mergekit(folder, tunes, its_base)
        calls = {name: lambda command=command: run(command) for name, command in commands.items()}
        _contest(title, calls, [out, theirs], rounds)


def _peaks(cases: Mapping[str, Sequence[Any]], folder: Path) -> None:
    _, bare = run([sys.executable, "-c", "import torch"])
    print(f"{'import torch':44}{bare:6.0f} MB")
    for title, arguments in cases.items():
        out = Path(tempfile.mkdtemp(dir=folder))
        seconds, peak = run([*COMMAND, *arguments, *([] if arguments[0] == "diff" else ["-o", out / "out"])])
        shutil.rmtree(out)
        print(f"{title:44}{peak:6.0f} MB {peak - bare:+6.0f} MB {seconds:6.1f} s", flush=True)


def _merge(method: str, base: Path, tunes: Sequence[Path]) -> list[Any]:
    return ["merge", *tunes, "--method", method, "--base", base]


def memory(folder: Path, base: Path, tunes: list[Path]) -> None:
    cases: dict[str, Sequence[Any]] = {}
    for count in (2, 4, 20):
        # Each mention of a file is read on its own, and so counts as resident on its own.
        inputs = (tunes * 5)[:count]
        cases[f"safetensors, average of {count}"] = ["average", *inputs]
        cases[f"safetensors, TIES of {count}"] = _merge("ties", base, inputs)
    cases["safetensors, DARE of 4"] = _merge("dare", base, tunes)
    cases["safetensors, SLERP"] = ["merge", *tunes[:2], "--method", "slerp"]
    cases["safetensors, diff"] = ["diff", *tunes[:2]]
    state = load_file(tunes[0])
    torch.save({"model": state}, folder / "zip.pt")
    torch.save({"model": state}, folder / "old.pt", _use_new_zipfile_serialization=False)
    (folder / "hub").mkdir()
    (folder / "hub" / "model.safetensors").symlink_to(tunes[0])
    others = {"torch": "zip.pt", "torch before 1.6": "old.pt", "Hugging Face folder": "hub"}
    if importlib.util.find_spec("tensorflow"):
        fp.checkpoints.average(tunes[:1], folder / "tf.index")
        others["TensorFlow"] = "tf"
    cases |= {f"{name}, average of 4": ["average", *[folder / file] * 4] for name, file in others.items()}
    _peaks(cases, folder)


def large(folder: Path, base: Path, tunes: list[Path]) -> None:
    """Ten times the elements: as ten times the tensors, and as one tensor."""
    layouts: dict[str, Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]] = {
        "2.2 GB": lambda state: {f"{n}.{name}": value.clone() for n in range(10) for name, value in state.items()},
        "one 2.2 GB tensor": lambda state: {"weight": torch.cat([value.flatten() for value in state.values()] * 10)},
    }
    paths = [folder / f"large-{number}.safetensors" for number in range(1 + len(tunes))]
    for title, enlarged in layouts.items():
        for source, path in zip((base, *tunes), paths):
            save_file(enlarged(load_file(source)), path)
        os.sync()
        cases = {
            f"{title}, average of 4": ["average", *paths[1:]],
            f"{title}, TIES of 4": _merge("ties", paths[0], paths[1:]),
        }
        _peaks(cases, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checkpoints", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory"], help="of time, memory and large")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to make the files; it should be on a disk")
    options = parser.parse_args()
    parts = {"time": lambda *given: times(*given, options.rounds), "memory": memory, "large": large}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        base, *tunes = write_inputs(Path(scratch), 4)
        for part in options.parts:
            parts[part](Path(scratch), base, tunes)
