"""An optimizer's groups and state as operands. `optimizer.state` stays the truth: this is rebuilt when that changes."""

from __future__ import annotations

import functools
import itertools
import operator
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from ..compat import wrappers
from ..execution.planning import Grouping
from ..kernels.ir import NARROW
from ..memory.layout import DIRECT, OPAQUE, Layout, Segment, describe, is_computed, mark_overlaps
from ..memory.operand import Borrowed, GradientOperand, Operand, dense, table_of
from ..memory.owned import Owned
from ..memory.shards import distribute, is_dtensor, local

_CPU = torch.device("cpu")
_grad = operator.attrgetter("grad")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it holds plain floats: it is not quantized, complex or without values."""
    tensor = local(tensor) if is_dtensor(tensor) else tensor
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and is_computed(tensor.dtype) and not tensor.is_meta


def is_stepped(parameter: Tensor) -> bool:
    """A frozen parameter that no kernel could update is left out, unless it gets a gradient after all."""
    return parameter.requires_grad or parameter.grad is not None or is_ordinary(parameter)


def require_real(named: Mapping[str, Tensor]) -> None:
    for name, parameter in named.items():
        if not parameter.is_floating_point() and is_stepped(parameter):
            raise TypeError(f"{name!r} is {parameter.dtype}. Store it as real, with torch.view_as_real.")


def state_dtype(parameter_dtype: torch.dtype, group: Mapping[str, Any], single: bool) -> torch.dtype:
    wide = torch.float32 if parameter_dtype in NARROW else parameter_dtype
    return wide if single else group.get("state_dtype") or wide


def count_dtype(count: Any) -> torch.dtype:
    """Torch's float32, for as long as that can count."""
    return torch.float32 if float(count) < _runtime.MAX_NARROW_COUNT else torch.float64


class State(Operand):
    """One entry of every parameter's state. `blank` describes the tensors of those that have none yet."""

    def __init__(self, key: str, objects: Sequence[Any], blank: Layout, versioned: bool = False) -> None:
        self.key, self.objects, self.blank, self.versioned = key, tuple(objects), blank, versioned
        self.layout, self.table = blank, table_of(blank, self.objects, versioned=versioned)
        # The runtime finds overlaps for itself, but not how a DTensor is placed.
        if blank.distributed or not self.table.refresh():
            self.rebind()

    def rebind(self) -> None:
        segments = []
        for blank, tensor in zip(self.blank.segments, self.objects):
            segments.append(blank if tensor is None else describe(blank.name, tensor))
            if segments[-1].whole_shape != blank.whole_shape:
                raise ValueError(
                    f"The state {self.key!r} of {blank.name!r} has shape {tuple(tensor.shape)}, "
                    f"not {blank.whole_shape}. If the parameter was resized, `del optimizer.state[p]` starts it anew."
                )
        self.layout = Layout.of(mark_overlaps(segments, self.objects))
        self.table = table_of(self.layout, self.objects, versioned=self.versioned)

    def tensors(self) -> Sequence[Any]:
        return list(map(local, self.objects))


class _DenseGradientOperand(GradientOperand):
    def rebind(self) -> None:
        for name, parameter in zip(self.source.check().names, self.source.objects):
            if parameter.grad is not None and parameter.grad.layout is not torch.strided:
                raise RuntimeError(
                    f"{name!r} has a sparse gradient, which only SGD and Adagrad take. Nothing was changed."
                )
        super().rebind()


class Bound:
    _uncounted: State | None

    def __init__(self, optimizer: Any, keys: Sequence[str], singles: Iterable[str], sparse: bool) -> None:
        self.state, self.groups = optimizer.state, optimizer.param_groups
        self.device_counts = any(group.get("capturable") for group in self.groups)
        group_of = {p: index for index, group in enumerate(self.groups) for p in group["params"]}
        named = {name: p for name, p in zip(optimizer._names_of(group_of), group_of) if is_stepped(p)}
        require_real(named)
        self.left_out = [p for p in group_of if not is_stepped(p)]
        self.parameters = Borrowed(named)
        self.gradients = (GradientOperand if sparse else _DenseGradientOperand)(self.parameters)
        indices = tuple(group_of[p] for p in named.values())
        self.grouping = self.parameters.layout.derived(("groups", indices), lambda: Grouping(indices))
        self.keys, self.singles = tuple(keys), frozenset(singles)
        self.describe_parameters()

    def wanted_back(self) -> bool:
        return any(map(operator.is_not, map(_grad, self.left_out), itertools.repeat(None)))

    def common_seed(self) -> int | None:
        """If other ranks hold copies of the parameters, a number that all of them arrive at without a collective."""
        if self.layout.distributed:
            return 0 if any(not s.shard or s.shard.replicated for s in self.layout.segments) else None
        if not wrappers.replicated(self.parameters.objects):
            return None
        return zlib.crc32(repr([p.detach().flatten()[:4].tolist() for p in self.parameters.objects]).encode())

    def describe_parameters(self) -> None:
        self.layout = self.parameters.layout
        self.on_gpu = any(segment.device.type == "cuda" for segment in self.layout.segments)
        blank = functools.cache(self._blank)
        self._blanks = {key: blank(key == "step", key in self.singles) for key in (*self.keys, "step")}
        self.read_state()

    def uncounted(self) -> Operand | None:
        """The counts, for the runtime to read and not to advance."""
        if self._uncounted is None and self.steps is not None:
            self._uncounted = State("step", self.steps.objects, self.steps.blank)
        return self._uncounted

    def _blank(self, counts: bool, single: bool) -> Layout:
        blanks = []
        for segment, index in zip(self.layout.segments, self.grouping.indices):
            if counts:
                device = segment.device if self.device_counts else _CPU
                blanks.append(Segment(segment.name, (), (), torch.float32, device))
            elif single:
                access = OPAQUE if segment.access == OPAQUE else DIRECT
                blanks.append(
                    Segment(segment.name, (), (), state_dtype(segment.dtype, {}, True), segment.device, access)
                )
            else:
                dtype = state_dtype(segment.dtype, self.groups[index], False)
                blanks.append(dense(segment, dtype=dtype, aliases=()))
        return Layout.of(blanks)

    def _adopt_counts(self, entries: Sequence[dict[str, Any]]) -> None:
        """Makes each count that came from elsewhere a tensor that the runtime can advance."""
        blanks, counts = self._blanks["step"], [entry.get("step") for entry in entries]
        if not self.device_counts and any(count_dtype(count) is torch.float64 for count in counts if count is not None):
            blanks = self._blanks["step"] = blanks.fresh(lambda _: torch.float64)
        regular = all(type(count) is Tensor or count is None for count in counts) and table_of(blanks, counts).refresh()
        for entry, count, blank in zip(entries, counts, blanks.segments):
            if count is None and entry and any(entry.get(key) is not None for key in self.keys):
                count = 1  # torch.optim.SGD keeps no count. A momentum buffer shows that the first step is behind it.
            if count is not None and not (type(count) is Tensor and (regular or describe(blank.name, count) == blank)):
                with torch.inference_mode(False):
                    entry["step"] = torch.tensor(float(count), dtype=blank.dtype, device=blank.device)

    def read_state(self) -> None:
        entries = [self.state.get(parameter, {}) for parameter in self.parameters.objects]
        self._adopt_counts(entries)
        *state, counts = (
            State(key, [entry.get(key) for entry in entries], blank, key == "step")
            for key, blank in self._blanks.items()
        )
        self.by_key = {operand.key: operand for operand in (*state, counts)}
        self.steps = None if self.device_counts else counts
        self._uncounted = None
        self.operands: tuple[Operand, ...] = (
            self.parameters,
            self.gradients,
            *state,
            *([counts] if self.device_counts else []),
        )
        whole = [self.groups, *(group["params"] for group in self.groups), self.state, *self.state.values()]
        watched = [
            (group, [key for key in ("params", "capturable", "state_dtype") if key in group]) for group in self.groups
        ]
        self.guard = _runtime.Guard(whole, watched, None)

    def allocate(self, wanted: Mapping[str, Sequence[int]], initial: Any) -> None:
        """Creates the state `key` of the parameters `wanted[key]`, in one buffer, as `initial(key, group)`."""
        if self.parameters.check() is not self.layout:
            self.describe_parameters()
        made = []
        for key, indices in wanted.items():
            blank, values = self._blanks[key], [initial(key, group) for group in self.groups]
            indices = [index for index in indices if self.by_key[key].objects[index] is None]
            if not indices:
                continue
            whole = indices == list(range(len(blank.segments)))
            layout = blank if whole else Layout.of(blank.segments[index] for index in indices)
            tensors = Owned.allocate(layout, zero=True).carve_segments()
            for index, tensor in zip(indices, tensors):
                if value := values[self.grouping.indices[index]]:
                    tensor.fill_(value)
            made.append((key, indices, map(distribute, tensors, (segment.shard for segment in layout.segments))))
        touched = {index for _, indices, _ in made for index in indices}
        entries = {index: self.state[self.parameters.objects[index]] for index in sorted(touched)}
        for key, indices, placed in made:
            for index, tensor in zip(indices, placed):
                entries[index][key] = tensor
        for entry in entries.values():
            entry.setdefault("step", 0)
        self.read_state()
