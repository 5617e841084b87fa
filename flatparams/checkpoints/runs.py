"""Picks the newest checkpoints of a training run, by the step numbers in their names."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from . import folder, formats, roles
from .parsing import listing

# A decimal is a metric, as in "epoch=3-val_loss=0.25.ckpt", unless it has a unit, as in "step-1.5k.pt".
_NUMBER = re.compile(
    r"(?P<count>\d+(\.\d+)?)(?P<unit>[kmb])(?![a-z\d])|(?P<decimal>((?<==)-)?\d+\.\d+(e[-+]?\d+)?)|\d+", re.I
)
_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9}
_REPEATED = re.compile(r"(last|best)-v\d+\.ckpt")  # Lightning's name for a file that it finds there already
_WORD = re.compile(r"([a-z]+)[-_= ]?$")
_EPOCH = re.compile(r".*epochs?|ep|e")
_STEP = re.compile(r".*(step|iter|iteration|update)s?|it|itr|batch|ba")
_METRIC = re.compile(r".*(acc|accuracy|loss|score|bleu|rouge|ppl|psnr|dice|iou|auc|reward|error)|val|wer|cer|fid|map|f")
_NOT_WEIGHTS = re.compile(r"\.|optim|scheduler|scaler|rng_state|random_states", re.I)


def _is_checkpoint(path: Path) -> bool:
    """By its contents."""
    with suppress(ValueError, OSError):
        format = formats.format_of(path)
        return format is not None and (format.name != "huggingface" or (path.is_dir() and folder.holds_weights(path)))
    return False


def _members(run: Path) -> list[Path]:
    paths = [
        path for path in sorted(run.iterdir()) if not (_NOT_WEIGHTS.match(path.name) or roles.SHARD.search(path.name))
    ]
    paths = list(_counted({path: path.name for path in paths}))
    # A folder whose save was cut short is an error later, which is better than an older one in its place.
    found = [
        path
        for path in paths
        if (path.name.startswith("checkpoint") or _is_checkpoint(path) if path.is_dir() else formats.suffix_of(path))
    ]
    return [formats.prefix_or(path) for path in found or filter(_is_checkpoint, paths)]


def numbers_in(name: str) -> list[tuple[str, int]]:
    """Each whole number, with the word before it."""
    found, name = [], name.lower().removesuffix(formats.suffix_of(Path(name)))  # ".h5" has one too
    for number in _NUMBER.finditer(name):
        if not number["decimal"]:
            word = _WORD.search(name[: number.start()])
            value = Fraction(number["count"]) * _UNITS[number["unit"]] if number["unit"] else number[0]
            found.append((word[1] if word else "", int(value)))
    return found


def _pattern(name: str) -> str:
    return _NUMBER.sub("*", name)


def _counted(names: Mapping[Path, str]) -> dict[Path, str]:
    """Those with a step number, and those like them: "epoch-1.5" among "epoch-1" and "epoch-2" must not be skipped."""
    patterns = {_pattern(name) for name in names.values() if numbers_in(name) and not _REPEATED.fullmatch(name)}
    return {path: name for path, name in names.items() if _pattern(name) in patterns}


def _ordered(names: Mapping[Path, str], where: str) -> list[tuple[tuple[int, ...], Path]]:
    """The checkpoints of one series with their steps, oldest first. Raises if their numbers give no one order."""
    numbers = [numbers_in(name) for name in names.values()]
    unclear = ValueError(
        f"{where}: the numbers in {listing(path.name for path in names)} do not say which is the newest. "
        "Name the checkpoints to use."
    )
    if len(set(map(len, numbers))) > 1:
        # A metric is a decimal in some names only, which leaves the numbers with a label to go by.
        numbers = [[each for each in row if _EPOCH.fullmatch(each[0]) or _STEP.fullmatch(each[0])] for row in numbers]
        if len(set(map(len, numbers))) > 1:
            raise unclear
    words = [word for word, _ in numbers[0]]
    varying = [at for at in range(len(words)) if len({row[at] for row in numbers}) > 1]
    # Steps may count from the start of the run or of each epoch, so the epoch goes first.
    counters = [at for label in (_EPOCH, _STEP) for at in varying if label.fullmatch(words[at])]
    others = [at for at in varying if at not in counters and not _METRIC.fullmatch(words[at])]
    if counters:
        others = [at for at in others if at < min(counters)]
    elif varying and not others:
        raise unclear
    order = sorted((tuple(row[at][1] for at in (*counters, *others)), path) for row, path in zip(numbers, names))
    # Numbers without a label could each be the step, unless they all rise together.
    for (earlier, _), (later, _) in itertools.pairwise(order):
        if any(a > b for a, b in list(zip(earlier, later))[len(counters) :]):
            raise unclear
    return order


def is_one_run(paths: Sequence[Path]) -> bool:
    """Whether they lie side by side, under names such as the Trainer gives to the steps of a run."""
    return len({path.absolute().parent for path in paths}) == 1 and all(roles.STEP.fullmatch(p.name) for p in paths)


def newest(paths: Sequence[Path], count: int, out: Path) -> list[Path]:
    """The last `count` checkpoints, oldest first, of those in one folder or of several paths."""
    if count < 1:
        raise ValueError(f"--last needs a count of at least 1; got {count}.")
    where = f"{paths[0]}" if len(paths) == 1 else "The inputs"
    if len(paths) == 1 and not paths[0].is_dir():
        raise NotADirectoryError(f"{where}: --last needs a run's folder, and this is not a folder.")
    found = _members(paths[0]) if len(paths) == 1 else list(map(formats.prefix_or, paths))
    # In "checkpoint-500/ema.pt" the folder has the number.
    apart = len({path.parent for path in found}) == len(set(found)) > 1
    nested = apart and len({tuple(numbers_in(path.name)) for path in found}) == 1
    series: dict[str, dict[Path, str]] = {}
    names = {path: f"{path.parent.name}/{path.name}" if nested else path.name for path in found}
    for path, name in _counted(names).items():
        series.setdefault(_pattern(name).lower(), {})[path] = name
    # An earlier output is not part of the run.
    series = {name: run for name, run in series.items() if list(map(os.path.abspath, run)) != [os.path.abspath(out)]}
    if len(series) > 1:
        patterns = (_pattern(next(iter(run.values()))) for run in series.values())
        raise ValueError(
            f"{where}: there are several series of checkpoints: {listing(patterns)}. "
            "Give the paths of one, with a shell pattern, and --last picks among them."
        )
    run = _ordered(next(iter(series.values())), where) if series else []
    if len(run) < count:
        known = f": {listing(path.name for _, path in run)}" if run else ""
        raise ValueError(
            f"{where}: --last {count} needs that many checkpoints with a step number; found {len(run)}{known}."
        )
    for (step, earlier), (next_step, later) in itertools.pairwise(run[-count - 1 :]):
        if step == next_step:
            raise ValueError(f"{where}: {earlier} and {later} have the same step number. Name the checkpoints to use.")
    return [path for _, path in run[-count:]]
