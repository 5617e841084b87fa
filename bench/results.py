"""The file that `--json` writes: a run for each kind of hardware and setting, with a row for each job and model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Runs = dict[str, list[Row]]  # by the run's description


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
