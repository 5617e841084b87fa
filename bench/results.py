"""The file that `--json` writes: a run for each kind of hardware and setting, with a row for each job and model."""

from __future__ import annotations

import json
import platform
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]
Runs = dict[str, list[Row]]  # by the run's description


def described(device: str, *settings: str) -> str:
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else cpu.replace(" 1 threads", " 1 thread")
    return ", ".join([name, *settings, f"torch {torch.__version__}", f"Python {platform.python_version()}"])


def hardware(about: str) -> str:
    return about.partition(", torch")[0]


def read(path: Path) -> Runs:
    return json.loads(path.read_bytes())


def record(path: Path, about: str, row: Row) -> None:
    """Adds the row in place of its earlier measurement, so that a long run can be made in pieces.

    A run of the same hardware with other versions is dropped, since its rows could not share a table with this one.
    """
    runs = read(path) if path.exists() else {}
    runs = {each: rows for each, rows in runs.items() if each == about or hardware(each) != hardware(about)}
    rounded = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.4g}"))
    runs[about] = list({(each["job"], each["model"]): each for each in [*runs.get(about, []), rounded]}.values())
    blocks = (f"{json.dumps(each)}: [\n" + ",\n".join(map(json.dumps, rows)) + "\n]" for each, rows in runs.items())
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
