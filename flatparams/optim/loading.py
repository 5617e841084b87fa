"""Checks a saved state dict against an optimizer and copies its state, without changing the optimizer."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import wrappers
from ..memory.layout import Segment, describe, plain_name
from ..memory.shards import is_dtensor
from . import coded
from .bound import count_dtype, is_ordinary, is_stepped
from .groups import known_names, members, unique_names
from .options import ACCEPTED, FORMAT, format_of

ABOUT = "flatparams"  # the key of a state dict that torch's layout has no place for
# Other packages' switches that are on when they do what ours always do.
_ON_AS_USUAL = frozenset({"bias_correction", "correct_bias"})
_OF_THE_SPLIT = frozenset({"params", "param_names", "state_dtype", "format"})


class Loaded(NamedTuple):
    groups: list[dict[str, Any]]
    parameters: list[list[Tensor]]  # of each group
    state: dict[Tensor, dict[str, Any]]
    skipped: int


def about(optimizer: Any) -> dict[str, Any]:
    known = known_names(optimizer)
    names = [known.get(parameter, [None])[0] for parameter in members(optimizer.param_groups)]
    return {"names": names, "keeps": list(optimizer._keys)}


def load(optimizer: Any, saved: Mapping[str, Any], shared_state: bool) -> Loaded:
    """`shared_state`: a subclass or a wrapper may keep state of its own beside the rule's."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"This is not an optimizer's state dict: its keys start with {list(saved)[:3]}.")
    saved = _regrouped(optimizer, saved)
    parameters = _paired(optimizer, saved)
    groups = [_group(optimizer, *each) for each in zip(saved["param_groups"], optimizer.param_groups, parameters)]
    same_rule = saved.get(ABOUT, {}).get("keeps") == optimizer._keys
    everything, by_checkpoint = members(optimizer.param_groups), wrappers.called_by_checkpoint()
    names, state = dict(zip(everything, unique_names(everything, known_names(optimizer)))), {}
    for group, own in zip(groups, parameters):
        # timm's LAMB and apex count for a whole group.
        count = {} if "step" in optimizer.defaults else {"step": group.pop("step", None)}
        for number, parameter in zip(group["params"], own):
            if is_stepped(parameter) and (entry := saved["state"].get(number)):
                entry = optimizer._restored(count | entry, parameter, group)
                # To undo flatten_optimizer_state_dict, a checkpoint looks up only the keys of the live state.
                assumed = torch.tensor(parameter.shape, device="cpu") if by_checkpoint else None
                shape = entry.pop(coded.SHAPE, assumed)
                entry = {key: value for key, value in entry.items() if value is not None}
                if not same_rule:
                    _require_same_optimizer(optimizer, entry, shared_state)
                state[parameter] = _copied(optimizer, entry, shape, parameter, names[parameter], group)
    return Loaded(groups, parameters, state, max(int(group.pop("skipped", 0)) for group in groups))


def _regrouped(optimizer: Any, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """In the optimizer's groups, where a glob of 8-bit state has split only one side's."""
    theirs, ours = saved["param_groups"], optimizer.param_groups
    finer = max(theirs, ours, key=len)
    if len(theirs) == len(ours) or len({group.get("state_dtype") is torch.int8 for group in finer}) < 2:
        return saved
    places = [(number, group) for group in theirs for number in group["params"]]
    by_name = {plain_name(name or ""): place for name, place in zip(saved.get(ABOUT, {}).get("names", ()), places)}
    names = about(optimizer)["names"]
    keys = [plain_name(name or "") for name in names]
    if len(by_name) != len(places) or sorted(by_name) != sorted(keys):
        return saved
    found, groups = map(by_name.__getitem__, keys), []
    for own in ours:
        its = [next(found) for _ in own["params"]]
        settings = [{key: value for key, value in group.items() if key not in _OF_THE_SPLIT} for _, group in its]
        if not its or any(each != settings[0] for each in settings):
            return saved
        groups.append(settings[0] | {"params": [n for n, _ in its], "state_dtype": own["state_dtype"], "format": 1})
    return {**saved, "param_groups": groups, ABOUT: saved[ABOUT] | {"names": names}}


def _paired(optimizer: Any, saved: Mapping[str, Any]) -> list[list[Tensor]]:
    """The parameters that each saved group is for: by name if both sides have the same names, else by position."""
    own, known = members(optimizer.param_groups), known_names(optimizer)
    sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)]
    listed = [name for group in saved["param_groups"] for name in group.get("param_names", ())]
    names = saved.get(ABOUT, {}).get("names", listed)
    names = names if len(names) == sum(sizes[0]) else []
    bearers: dict[str, set[Tensor]] = {}
    for parameter, its_names in known.items():
        for name in its_names:
            bearers.setdefault(plain_name(name), set()).add(parameter)
    found = [bearers.get(plain_name(name or ""), set()) for name in names]
    # A parameter with no name of its own is paired with the next such.
    nameless = iter([p for p in own if p not in known])
    named = [next(iter(each)) if len(each) == 1 else next(nameless, None) for each in found]
    by_name = any(found) and len(named) == len(own) and set(named) == set(own) and len(sizes[0]) == len(sizes[1])
    if not by_name and sizes[0] != sizes[1]:
        raise ValueError(
            f"The state dict is for another model: its groups hold {sizes[0]} parameters, and these hold {sizes[1]}."
        )
    for name, each, parameter in zip(() if by_name else names, found, own):
        if each and parameter not in each:
            raise ValueError(
                f"The state dict is for another model: it has {name!r} where this optimizer has "
                f"{known.get(parameter, ['another parameter'])[0]!r}. To pair them by position all the same, "
                f"delete its key {ABOUT!r} and its groups' 'param_names'."
            )
    order: Any = iter(named if by_name else own)
    return [[next(order) for _ in range(size)] for size in sizes[0]]


def _group(optimizer: Any, saved: Mapping[str, Any], own: Mapping[str, Any], parameters: list[Tensor]) -> Any:
    """The saved group, with the optimizer's own value for each option that it lacks."""
    for key, value in saved.items() if "format" not in saved else ():
        if type(value) is bool and value != (key in _ON_AS_USUAL) and key not in own and key not in ACCEPTED:
            raise ValueError(
                f"The state dict is for another optimizer: it has {key}={value}, which {type(optimizer).__name__} "
                "does not offer. To go on without it, delete that key from its param groups."
            )
    group = {key: own[key] for key in optimizer.defaults if key in own} | FORMAT.opened(saved)
    if isinstance(group.get("state_dtype"), str):
        group["state_dtype"] = getattr(torch, group["state_dtype"], group["state_dtype"])
    # Whether the state takes 8 bits is a matter of the memory here, not of the run that is resumed.
    if group.get("state_dtype") in (torch.float16, torch.int8) or own.get("state_dtype") is torch.int8:
        group["state_dtype"] = own.get("state_dtype")
    group["format"] = format_of(group)
    optimizer._check(group | {"params": parameters})
    return group


def _holds_tensors(value: Any) -> bool:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return isinstance(value, Tensor) or any(map(_holds_tensors, inner))


def _require_same_optimizer(optimizer: Any, entry: Mapping[str, Any], shared_state: bool) -> None:
    keys: Sequence[str] = optimizer._keys
    foreign = [key for key, value in entry.items() if key not in ("step", *keys) and _holds_tensors(value)]
    lacking = [key for key in optimizer._always_kept() if key not in entry and entry.keys() - {"step"}]
    if lacking or (foreign and not shared_state):
        found = f"holds {foreign[0]!r}" if foreign else f"lacks {lacking[0]!r}"
        raise ValueError(f"The state dict is for another optimizer: it {found}, and this one keeps {keys}.")


def _copied(
    optimizer: Any, entry: Mapping[str, Any], shape: Tensor | None, parameter: Tensor, name: str, group: Any
) -> dict[str, Any]:
    """`shape` is the one that the entry's 8-bit state was saved for."""
    state: dict[str, Any] = {}
    for key, value in entry.items():
        if key == "step":
            state[key] = torch.tensor(float(value), dtype=count_dtype(value), device="cpu")
        elif key in optimizer._keys:
            description, which = optimizer._description, (key, describe(name, parameter), parameter, group)
            blank = description.segment(*which, optimizer._by_rows(group), value)
            floats = blank if key in description.uniform else description.values(*which)
            state[key] = _copy(f"{key!r} of {name!r}", value, shape, floats, blank)
        elif isinstance(value, Tensor):
            state[key] = value.detach().to(parameter.device, copy=True)
        else:
            state[key] = copy.deepcopy(value)
    return state


def _copy(what: str, saved: Any, shape: Tensor | None, floats: Segment | None, blank: Segment | None) -> Tensor:
    if blank is None or floats is None:
        raise ValueError(f"The state dict is for another optimizer: it holds {what}, which has no such state here.")
    value = saved if isinstance(saved, Tensor) else torch.tensor(saved, dtype=floats.dtype)
    in_bytes = coded.found(value, floats)
    if value.dtype is torch.int8 and value.shape != floats.whole_shape:
        coded.require_shape(what, shape, floats.whole_shape)
    if not in_bytes and floats.dtype.is_floating_point and not is_ordinary(value):
        raise ValueError(
            f"The state dict is for another optimizer: {what} is a {type(value).__name__} of {value.dtype}. "
            "Dequantize it first."
        )
    if not in_bytes and value.shape != floats.whole_shape:
        raise ValueError(
            f"The state dict is for another model: {what} has shape {tuple(value.shape)}, not {floats.whole_shape}."
        )
    if is_dtensor(value) != blank.distributed:
        raise ValueError(
            f"{what} is sharded in only one of the state dict and the model. Load it with torch.distributed.checkpoint."
        )
    return coded.converted(value.to_dense() if value.is_sparse else value, floats, blank)
