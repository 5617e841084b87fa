"""What state each parameter has: the one description that allocating, stepping and loading go by."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels.ir import NARROW
from ..memory.layout import DIRECT, OPAQUE, Segment, describe
from ..memory.operand import dense
from ..memory.shards import is_dtensor, local
from ..rules.rule import Rule
from . import coded

Group = Mapping[str, Any]
# What a function can do with a tensor and not learn its values.
_BLIND = {"size", "dim", "numel", "__len__", "rand_like", "randn_like"}.union(
    *((f"new_{fill}", f"{fill}_like") for fill in ("zeros", "ones", "full", "empty"))
)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW else dtype


class _Reading(TorchFunctionMode):
    """Notices whether the values of a copy of `source` are used. Until then it is empty, and touches no page."""

    def __init__(self, source: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.source, self.tensor, self.read = source, torch.empty_like(source, dtype=dtype), False

    def fill(self) -> None:
        if not self.read:
            self.read = True
            self.tensor.copy_(self.source)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name not in _BLIND and (name != "__get__" or isinstance(function(*args), Tensor)):
            given = [*args, *(kwargs or {}).values()]
            items = (item for each in given for item in (each if isinstance(each, (list, tuple)) else [each]))
            if any(item is self.tensor for item in items):
                self.fill()
        return function(*args, **(kwargs or {}))


def _placed(value: Tensor, parameter: Any) -> Tensor:
    """On the parameter's device. If that is sharded, so is state with a value for each of its rows."""
    if not is_dtensor(parameter):
        return value.to(parameter.device)
    from torch.distributed.tensor import distribute_tensor

    split = [getattr(placement, "dim", None) for placement in parameter.placements if not placement.is_replicate()]
    by_rows = value.ndim == parameter.ndim > 0 and value.shape[0] == parameter.shape[0] > 1 and set(split) == {0}
    follows = by_rows or value.shape == parameter.shape
    if is_dtensor(value):
        if follows and value.placements == parameter.placements:  # type: ignore[attr-defined]
            return value
        value = value.full_tensor()  # type: ignore[attr-defined]
    device = local(parameter).device
    if follows:
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value.to(device)


class Description:
    def __init__(self, rule: Rule, delicate: Callable[[Segment, Group], Container[str]]) -> None:
        """`delicate` gives the state of a parameter that 8 bits would ruin."""
        self.declared, self.delicate = rule.states, delicate
        self.keys = rule.tensors[2:]
        self.singles = frozenset(self.keys[position - 2] for position in rule.singles)
        self.options = sorted({"state_dtype"}.union(*(each.options for each in self.declared.values())))
        # State that starts from the weights must be made at a parameter's first step, even if it is used later.
        self.from_weights: set[str] = set()
        self.uniform: Container[str] = ()  # state that the rule only reads, and one number may stand for
        self._forms: dict[Hashable, Segment | None] = {}

    def is_exact(self, key: str, segment: Segment) -> bool:
        """Whether `state_dtype` leaves this state alone."""
        if key in self.declared:
            return self.declared[key].exact or not segment.whole_shape or not segment.dtype.is_floating_point
        return key in self.singles

    def segment(
        self, key: str, like: Segment, parameter: Tensor, group: Group, by_rows: bool, held: Any
    ) -> Segment | None:
        """The state `key` of the parameter that `like` describes, or None if it has none.

        `by_rows`: a sparse gradient steps only the rows that it names. `held`: that state, if it exists.
        """
        if key in self.uniform and isinstance(held, Tensor) and not held.ndim:
            return single(like, widened(like.dtype))
        found, dtype = self.values(key, like, parameter, group), group.get("state_dtype")
        if found is None or not dtype or self.is_exact(key, found):
            return found
        if dtype is not torch.int8:
            narrowed = found._replace(dtype=dtype)
        else:
            narrowed = coded.segment(found, by_rows) if found.whole_shape == like.whole_shape else found
        return found if narrowed.dtype.itemsize < 4 and key in self.delicate(like, group) else narrowed

    def values(self, key: str, like: Segment, parameter: Tensor, group: Group) -> Segment | None:
        """That state as it is with no `state_dtype`."""
        found: Segment | None
        if key in self.declared:
            form = key, like[1:5], like.shard, repr([group[option] for option in self.declared[key].options])
            if form not in self._forms:
                self._forms[form] = self._probe(key, like, parameter, group)
            found = self._forms[form] and self._forms[form]._replace(name=like.name)  # type: ignore[union-attr]
        elif key in self.singles:
            found = single(like, widened(like.dtype))
        else:
            found = dense(like, dtype=widened(like.dtype), aliases=())
        return found

    def _probe(self, key: str, like: Segment, parameter: Tensor, group: Group) -> Segment | None:
        # This value is thrown away, so it must not use up random numbers.
        with torch.random.fork_rng([like.device] if like.device.type == "cuda" else []):
            value = self.first(key, like.name, parameter, group)
        if value is None:
            return None
        if value.shape == like.whole_shape:
            return dense(like, dtype=value.dtype, aliases=())
        return dense(describe(like.name, value.contiguous()))

    def _initial(self, key: str, weights: Tensor, group: Group) -> Any:
        init: Callable[..., Any] = self.declared[key].init
        with _Reading(weights, widened(weights.dtype)) as reading:
            value = init(reading.tensor, **{option: group[option] for option in self.declared[key].options})
        if reading.read or value is reading.tensor:
            reading.fill()
            self.from_weights.add(key)
        return value

    def first(self, key: str, name: str, parameter: Tensor, group: Group) -> Tensor | None:
        """The first value of state that `fp.state` declares."""
        dtype = widened(parameter.dtype)
        with torch.no_grad(), torch.autocast(parameter.device.type, enabled=False):
            weights = parameter.detach()
            try:
                value = self._initial(key, weights, group)
            except RuntimeError:
                if not is_dtensor(weights):
                    raise
                # DTensor refuses on every rank to flatten uneven shards, or to meet a plain tensor.
                value = self._initial(key, weights.full_tensor(), group)  # type: ignore[attr-defined]
            if isinstance(value, (int, float)):
                value = torch.tensor(value, dtype=dtype)
            if value is not None and not (isinstance(value, Tensor) and value.layout is torch.strided):
                raise TypeError(
                    f"The first value of {key!r} for {name!r} is a {type(value).__name__}. "
                    "fp.state's function returns one dense tensor, or None."
                )
            return None if value is None else _placed(value, parameter)


def single(like: Segment, dtype: torch.dtype) -> Segment:
    """One number beside a parameter."""
    return Segment(like.name, (), (), dtype, like.device, OPAQUE if like.access == OPAQUE else DIRECT)
