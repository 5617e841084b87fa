"""Picks the newest checkpoints of a training run, by the step numbers in their names."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from . import folder, tensorflow_files
from .formats import suffix_of
from .parsing import listing

# A decimal is a metric, as in "epoch=3-val_loss=0.25.ckpt".
_NUMBER = re.compile(r"(?P<decimal>((?<==)-)?\d+\.\d+(e[-+]?\d+)?)|\d+")
_LABELS = [re.compile(rf"(?:{label})s?[-_= ]?(\d+)", re.I) for label in ("step|iter|iteration|update", "epoch")]
_NOT_WEIGHTS = re.compile(r"\.|optim|scheduler|scaler|rng_state|random_states", re.I)


def _members(run: Path) -> list[Path]:
    found = []
    for path in sorted(run.iterdir()):
        if _NOT_WEIGHTS.match(path.name) or folder.SHARD.search(path.name):
            continue
        if path.is_dir():
            # One whose save was cut short is an error later, which is better than an older one in its place.
            if path.name.startswith("checkpoint") or any(folder.is_weights(each) for each in path.iterdir()):
                found.append(path)
        elif suffix_of(path):
            found.append(tensorflow_files.prefix_of(path) or path)
    return found


def _step(name: str) -> tuple[int, ...]:
    for label in _LABELS:
        if found := label.search(name):
            return (int(found[1]),)
    return tuple(int(number[0]) for number in _NUMBER.finditer(name) if not number["decimal"])


def newest(paths: Sequence[Path], count: int, out: Path) -> list[Path]:
    """The last `count` checkpoints, oldest first, of those in one folder or of several paths."""
    if count < 1:
        raise ValueError(f"--last needs a count of at least 1; got {count}.")
    where = f"{paths[0]}" if len(paths) == 1 else "The inputs"
    if len(paths) == 1 and not paths[0].is_dir():
        raise NotADirectoryError(f"{where}: --last needs a run's folder, and this is not a folder.")
    found = _members(paths[0]) if len(paths) == 1 else [tensorflow_files.prefix_of(path) or path for path in paths]
    series: dict[str, list[Path]] = {}
    names: dict[Path, str] = {}
    for path in dict.fromkeys(found):
        # In "checkpoint-500/ema.pt" the folder has the number.
        names[path] = path.name if _step(path.name) or len(paths) == 1 else f"{path.parent.name}/{path.name}"
        if _step(names[path]):
            series.setdefault(_NUMBER.sub("*", names[path]).lower(), []).append(path)
    # An earlier output is not part of the run.
    series = {name: run for name, run in series.items() if list(map(os.path.abspath, run)) != [os.path.abspath(out)]}
    if len(series) > 1:
        raise ValueError(
            f"{where}: there are several series of checkpoints: {listing(series)}. "
            "Give the paths of one, with a shell pattern, and --last picks among them."
        )
    run = sorted(next(iter(series.values()), []), key=lambda path: _step(names[path]))
    if len(run) < count:
        known = f": {listing(path.name for path in run)}" if run else ""
        raise ValueError(
            f"{where}: --last {count} needs that many checkpoints with a step number; found {len(run)}{known}."
        )
    chosen = run[-count - 1 :]
    for earlier, later in itertools.pairwise(chosen):
        if _step(names[earlier]) == _step(names[later]):
            raise ValueError(f"{where}: {earlier} and {later} have the same step number. Name the checkpoints to use.")
    return run[-count:]
