"""An EMA of a width that was never kept, from the saved states of others (Karras et al., 2024)."""

from __future__ import annotations

import operator
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..compat.dynamo import untraced
from ..vectors.vector import Snapshot
from . import power
from .average import average
from .ema import EMA
from .kinds import reader
from .sources import complete
from .tracked import require_count

_PATHS = (str, os.PathLike)
_KEYS = frozenset({"format", "weights", "calls", "decay"})
_count = operator.attrgetter("count")


class Saved(NamedTuple):
    """One average in one of the given states, without its tensors."""

    given: Any  # a dict or a path
    keys: tuple[Any, ...]  # the way to it
    label: str
    count: int  # type: ignore[assignment]
    sigma_rel: float
    pace: tuple[int, int]  # every and start
    trail: tuple[float, ...]
    frozen: bool  # whether the model has weights that it leaves out

    def weights(self) -> Mapping[str, Any]:
        state = _opened(self.given)
        for key in self.keys:
            state = state[key]
        return state["weights"]


def _is_path(given: Any) -> bool:
    return type(given) is not dict and isinstance(given, _PATHS)


def _opened(given: Any) -> Any:
    """A file is mapped, so its tensors take memory only while they are read."""
    if not _is_path(given):
        return given
    if os.path.isdir(given):
        raise ValueError(f"{given} is a folder. Give the files that hold the states, such as checkpoint-*/ema.pt.")
    try:
        return torch.load(os.fspath(given), map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{given} is not a file of tensors and plain values from torch.save. Save ema.state_dict() by itself."
        ) from error


def _states_in(value: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Mapping[str, Any]]]:
    """The EMAs' state dicts anywhere in a checkpoint."""
    if isinstance(value, Mapping) and _KEYS.issubset(value):
        yield keys, value
    elif isinstance(value, (Mapping, list, tuple)) and len(keys) < 4:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states_in(item, (*keys, key))


def _described(given: Any, position: int) -> list[Saved]:
    label = str(given) if _is_path(given) else f"state {position}"
    states = list(_states_in(_opened(given)))
    if not states:
        raise ValueError(f"{label} holds no state dict of an fp.EMA.")
    found = []
    for keys, state in states:
        if state.get("sigma_rel") is None:
            continue
        state, name = EMA._format.opened(state), label + "".join(map("[{!r}]".format, keys))
        try:
            pace, trail = (state["every"], state.get("start", 0)), tuple(state["trail"])
            count = max(state["calls"] - pace[1], 0) // pace[0]
            state["weights"].keys()
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise ValueError(f"{name} is damaged: {error!r}.") from None
        width = power.checked_width(state["sigma_rel"])
        found.append(Saved(given, keys, name, count, width, pace, trail, bool(state.get("frozen"))))
    if not found:
        raise ValueError(f"{label} is of an EMA with a decay. Only those made with sigma_rel= can be recombined.")
    return found


def _require_one_run(saved: list[Saved], shapes: bool = False) -> None:
    """Comparing `shapes` takes as long as the mean, which checks them too, so that is left for its error."""

    def forms(each: Saved) -> set[tuple[str, Any]]:
        return {(name, getattr(tensor, "shape", None)) for name, tensor in each.weights().items()}

    newest = max(saved, key=_count)
    for each in saved:
        if shapes and (odd := forms(each) ^ forms(newest)):
            problem = f"{min(name for name, _ in odd)!r} is missing from one or has another shape"
            problem += ", or was unfrozen between them" if each.frozen else ""
        elif each.pace != newest.pace:
            problem = "their every= or start= differ"
        elif each.trail != newest.trail[: len(each.trail)]:
            problem = "their models had different weights after the same number of updates"
        else:
            continue
        raise ValueError(f"{each.label} and {newest.label} are of different runs: {problem}. Give the states of one.")


def saved_in(states: Iterable[Any]) -> list[Saved]:
    """Each average that the states hold, once."""
    saved = [each for position, given in enumerate(states) for each in _described(given, position) if each.count]
    if not saved:
        raise ValueError("There is nothing to recombine: no state is of an average that has been updated.")
    _require_one_run(saved)
    return list({(each.count, each.sigma_rel): each for each in saved}.values())


def recombined(saved: list[Saved], sigma_rel: float, count: int | None) -> Snapshot:
    width, newest = power.checked_width(sigma_rel), max(map(_count, saved))
    count = newest if count is None else count
    require_count("count", count, 1)
    if count > newest:
        raise ValueError(f"count={count} lies after the newest state, which has had {newest} updates.")
    # What is not averaged comes from the last source, so that is the nearest one.
    saved.sort(key=lambda each: (-abs(each.count - count), -abs(each.sigma_rel - width), each.count, each.sigma_rel))
    shares = power.shares([(each.count, each.sigma_rel) for each in saved], (count, width))
    sources, on_disk = map(Saved.weights, saved), any(_is_path(each.given) for each in saved)
    try:
        result = average(sources if on_disk else list(sources), shares, lora="factors")
    except ValueError:
        _require_one_run(saved, shapes=True)
        raise
    # Some shares are negative, and a variance must not be.
    nearest = saved[-1].weights()
    for name in [name for name in nearest if name.endswith("running_var")]:
        values = reader(complete(result))(name)
        values.copy_(torch.where(values < 0, nearest[name].to(values.device), values))
    return result


@untraced
def posthoc_ema(states: Iterable[Any], sigma_rel: float, *, count: int | None = None) -> Snapshot:
    """The power-function average of width `sigma_rel`, fitted from saved averages of other widths and times.

    states: state dicts of `fp.EMA(model, sigma_rel=...)` from one run, in any order; checkpoints that hold some; or
        the paths of either. Files are read one at a time, and no code in them is run.
    count: the number of updates after which the average is wanted. By default, that of the newest state.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> emas, states = [fp.EMA(model, sigma_rel=width) for width in (0.05, 0.1)], []
    >>> for step in range(1, 101):
    ...     _ = fp.flatten(model).fill_(step)
    ...     for ema in emas:
    ...         ema.update()
    ...         states += [ema.state_dict()] if step % 10 == 0 else []
    >>> round(fp.posthoc_ema(states, sigma_rel=0.15)["weight"].item())
    83
    """
    if isinstance(states, (Mapping, *_PATHS)):
        raise TypeError(f"posthoc_ema takes a list of states or of paths, not one {type(states).__name__}.")
    return recombined(saved_in(states), sigma_rel, count)
