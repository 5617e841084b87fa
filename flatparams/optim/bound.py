"""An optimizer's groups and state as operands. `optimizer.state` stays the truth: this is rebuilt when that changes."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from ..compat import wrappers
from ..ensemble.stacked import refuse_stacked
from ..execution.planning import Grouping
from ..memory.alias import normal_mode
from ..memory.layout import Layout, Segment, describe, is_computed, mark_overlaps
from ..memory.operand import Borrowed, GradientOperand, Operand, table_of
from ..memory.owned import Owned
from ..memory.shards import distribute, is_dtensor, local
from . import coded, options, sharing
from .description import single, widened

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


def count_dtype(count: Any) -> torch.dtype:
    """Torch's float32, for as long as that can count."""
    return torch.float32 if float(count) < _runtime.MAX_NARROW_COUNT else torch.float64


class State(Operand):
    """One entry of every parameter's state. `blank` describes it, also where it has not been made yet."""

    def __init__(self, key: str, objects: Sequence[Any], blank: Layout, versioned: bool = False) -> None:
        self.key, self.objects, self.blank, self.versioned = key, tuple(objects), blank, versioned
        self.layout, self.table = blank, table_of(blank, self.objects, versioned=versioned)
        # The runtime finds overlaps for itself, but not how a DTensor is placed.
        if blank.distributed or not self.table.refresh():
            self.rebind()

    def rebind(self) -> None:
        segments = []
        for blank, tensor in zip(self.blank.segments, self.objects):
            segments.append(blank if tensor is None else describe(blank.name, tensor)._replace(block=blank.block))
            if blank.block and segments[-1].dtype is not blank.dtype:
                raise ValueError(
                    f"The 8-bit state {self.key!r} of {blank.name!r} has been cast to {tensor.dtype}. "
                    "`del optimizer.state[p]` starts it anew."
                )
            if segments[-1].whole_shape != blank.whole_shape:
                raise ValueError(
                    f"The state {self.key!r} of {blank.name!r} has shape {tuple(tensor.shape)}, "
                    f"not {blank.whole_shape}. `del optimizer.state[p]` starts it anew."
                )
        self.layout = Layout.of(mark_overlaps(segments, self.objects))
        self.table = table_of(self.layout, self.objects, versioned=self.versioned)

    def tensors(self) -> Sequence[Any]:
        return list(map(local, self.objects))


class FoundSparse(Exception):
    """A gradient is sparse for the first time, and nothing has been written."""


class Gradients(GradientOperand):
    def __init__(self, source: Borrowed, sparse: set[int] | None, announces: bool = False) -> None:
        """`sparse` collects the indices of those that have been sparse. If it is None, they are refused."""
        self.sparse, self.announces = sparse, announces
        super().__init__(source)
        self.announces = True

    def rebind(self) -> None:
        names, gradients = self.source.check().names, map(_grad, self.source.objects)
        found = {index for index, each in enumerate(gradients) if each is not None and each.layout is not torch.strided}
        if found and self.sparse is None:
            raise RuntimeError(
                f"{names[min(found)]!r} has a sparse gradient, which SGD, Adagrad and SparseAdam take. "
                "Nothing was changed."
            )
        if self.sparse is not None and not found <= self.sparse:
            self.sparse |= found
            if self.announces:
                raise FoundSparse
        super().rebind()


class Report:
    """Some numbers for each parameter, which the step's kernel writes. Each kind is an operand."""

    def __init__(self, layout: Layout, kinds: int) -> None:
        self._spots, self._views = layout.placement.spots, dict[int, Tensor]()
        with normal_mode():
            self._tables = [buffer.repeat(kinds, 1) for buffer in Owned.allocate(layout, zero=True).buffers]
        self.operands = [Owned(layout, [table[kind] for table in self._tables]) for kind in range(kinds)]

    def of(self, index: int) -> Tensor:
        if index not in self._views:
            buffer, offset = self._spots[index]
            self._views[index] = self._tables[buffer][:, offset]
        return self._views[index]


class Bound:
    rows: Any = None  # the form that the last step on sparse gradients took
    norms: Any = None  # of the last step, if they were measured before it
    latest: Any = None  # "step", "rows" or None: how the last step ran
    cleared = False

    def __init__(self, optimizer: Any) -> None:
        self.state, self.groups, self.description = optimizer.state, optimizer.param_groups, optimizer._description
        self.keys, self.shared = tuple(optimizer._keys), optimizer._shared
        group_of = {p: index for index, group in enumerate(self.groups) for p in group["params"]}
        named = {name: p for name, p in zip(optimizer._names_of(group_of), group_of) if is_stepped(p)}
        require_real(named)
        refuse_stacked(named)
        self.left_out = [p for p in group_of if not is_stepped(p)]
        self.parameters = Borrowed(named)
        self.sparse: set[int] = set()
        self.by_rows = list(map(optimizer._by_rows, self.groups))
        self.gradients = Gradients(self.parameters, self.sparse if optimizer.takes_sparse else None)
        self.may_clip = any(group.get("max_grad_norm") is not None for group in self.groups)
        self.skips = any(group.get("skip_nonfinite") for group in self.groups)
        self.careful = self.skips or optimizer._measures  # whether the norm is measured before the step
        self.device_counts = any(group.get("capturable") for group in self.groups)
        # On a GPU the kernel decides whether to skip, and so it has to count too.
        self.gated = self.skips and not optimizer._waits and (self.device_counts or all(p.is_cuda for p in group_of))
        self.device_counts |= self.gated
        indices = tuple(group_of[p] for p in named.values())
        self.grouping = self.parameters.layout.derived(("groups", indices), lambda: Grouping(indices))
        self.describe_parameters()

    @property
    def clips(self) -> bool:
        return self.may_clip and any(group.get("max_grad_norm") is not None for group in self.groups)

    def resized(self) -> bool:
        return [s.whole_shape for s in self.parameters.check().segments] != [
            s.whole_shape for s in self.layout.segments
        ]

    def forget_resized(self) -> None:
        """A parameter that was resized in place starts anew, unless its state has been resized too."""
        for parameter, segment in zip(self.parameters.objects, self.layout.segments):
            if parameter.shape != segment.whole_shape and (entry := self.state.get(parameter)):
                blanks = (self._blanks[key] for key in self.keys if key in entry)
                shapes = (blank.segments[blank.positions[segment.name]].whole_shape for blank in blanks)
                if list(shapes) == [entry[key].shape for key in self.keys if key in entry]:
                    del self.state[parameter]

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
        segments = self.layout.segments
        self.on_gpu = any(segment.device.type == "cuda" for segment in self.layout.segments)
        self.routines: dict[Any, Any] = {}
        self._blanks = self._describe_state()
        exact = torch.float32 if any(s.device.type == "mps" for s in segments) else torch.float64
        # A CUDA graph could not widen its counts when they reach 2 ** 24.
        counts = (
            Segment(s.name, (), (), exact, s.device)
            if self.device_counts
            else Segment(s.name, (), (), torch.float32, _CPU)
            for s in segments
        )
        self._blanks["step"] = Layout.of(counts)
        shapes = [segment.whole_shape for segment in segments]
        plain = [key for key in self.keys if key not in self.description.singles]
        self.free = frozenset(key for key in plain if [s.whole_shape for s in self._blanks[key].segments] != shapes)
        self.clipped_by = Report(
            Layout.of(single(s, widened(s.dtype)) for s in segments if self.may_clip), int(self.may_clip)
        )
        self.shared_after = Report(Layout.of(single(s, exact) for s in segments if self.shared), len(self.shared))
        self.shared_values = sharing.unify(self.groups, self.shared, segments[0].device if segments else _CPU)
        self._convert_state()
        self.read_state()

    def _describe_state(self) -> dict[str, Layout]:
        description, blanks = self.description, dict[str, Layout]()
        usual = not any(group.get("state_dtype") for group in self.groups)
        alike = [key for key in self.keys if usual and key not in description.declared.keys() | description.singles]
        for key in self.keys:
            found = (
                description.segment(key, like, p, self.groups[at], self.by_rows[at], self.state.get(p, {}).get(key))
                for like, p, at in zip(self.layout.segments, self.parameters.objects, self.grouping.indices)
            )
            blanks[key] = blanks[alike[0]] if key in alike[1:] else Layout.of(filter(None, found))
        return blanks

    def _convert_state(self) -> None:
        """To or from 8 bits, after `state_dtype` has changed or a tensor was put in by hand."""
        for like, parameter, at in zip(self.layout.segments, self.parameters.objects, self.grouping.indices):
            entry = self.state.get(parameter, {})
            if coded.SHAPE in entry:  # ZeroRedundancyOptimizer loads by assigning the saved entries
                coded.require_shape(f"the state of {like.name!r}", entry[coded.SHAPE], like.whole_shape)
                del entry[coded.SHAPE]
            for key in filter(entry.__contains__, self.keys):
                value, blanks = entry[key], self._blanks[key]
                blank = blanks.segments[blanks.positions[like.name]] if like.name in blanks.positions else None
                if not (blank and isinstance(value, Tensor)) or value.shape == blank.whole_shape:
                    continue
                floats = self.description.values(key, like, parameter, self.groups[at])
                if floats and (coded.found(value, floats) or (blank.block and value.shape == like.whole_shape)):
                    entry[key] = coded.converted(value, floats, blank)
        for group in self.groups:
            group["format"] = options.format_of(group)

    def first_stepped(self, clipping: bool = False) -> int | None:
        """A parameter that had a gradient at the last step, in a group that clips if that is asked for."""
        found = itertools.compress(itertools.count(), self.gradients.table.pointers)
        limits = [group.get("max_grad_norm") for group in self.groups] if clipping else ()
        return next((index for index in found if not limits or limits[self.grouping.indices[index]] is not None), None)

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
        by_name = dict(zip(self.layout.names, entries))
        *state, counts = (
            State(key, [by_name[name].get(key) for name in blank.names], blank, key == "step")
            for key, blank in self._blanks.items()
        )
        self.by_key = {operand.key: operand for operand in (*state, counts)}
        self.steps = None if self.device_counts else counts
        self.operands: tuple[Operand, ...] = (
            self.parameters,
            self.gradients,
            *state,
            *([counts] if self.device_counts else []),
            *self.clipped_by.operands,
            *self.shared_after.operands,
        )
        whole = [self.groups, *(group["params"] for group in self.groups), self.state, *self.state.values()]
        keys = ("params", "capturable", "skip_nonfinite", *self.description.options, *self.shared)
        # A limit may change at every step, and only its first appearance needs another operand.
        keys += () if self.may_clip else ("max_grad_norm",)
        watched = [(group, [key for key in keys if key in group]) for group in self.groups]
        self.guard = _runtime.Guard(whole, watched, None)

    def allocate(self, wanted: Mapping[str, Sequence[int]], initial: Any) -> None:
        """Creates the state `key` of the parameters `wanted[key]`, in one buffer.

        It starts as `fp.state` says, or else as `initial(key, group)`.
        """
        if self.parameters.check() is not self.layout:
            self.forget_resized()
            self.describe_parameters()
        early = {key: [*wanted.get(key, ()), *wanted.get("step", ())] for key in self.description.from_weights}
        made = [self._make(key, sorted(set(indices)), initial) for key, indices in {**wanted, **early}.items()]
        touched = {index for _, indices, _ in made for index in indices}
        entries = {index: self.state[self.parameters.objects[index]] for index in sorted(touched)}
        for key, indices, placed in made:
            for index, tensor in zip(indices, placed):
                entries[index][key] = tensor
        for entry in entries.values():
            entry.setdefault("step", 0)
        self.read_state()

    def _make(self, key: str, indices: list[int], initial: Any) -> tuple[str, list[int], list[Tensor]]:
        blank, names, objects = self._blanks[key], self.layout.names, self.by_key[key].objects
        places = {index: blank.positions[names[index]] for index in indices if names[index] in blank.positions}
        places = {index: place for index, place in places.items() if objects[place] is None}
        if not places:
            return key, [], []
        layout = blank if len(places) == len(objects) else Layout.of(blank.segments[at] for at in places.values())
        tensors = Owned.allocate(layout, zero=True).carve_segments()
        for index, tensor, segment in zip(places, tensors, layout.segments):
            group, like = self.groups[self.grouping.indices[index]], self.layout.segments[index]
            if key in self.description.declared:
                first = self.description.first(key, segment.name, self.parameters.objects[index], group)
                if first is None or first.shape != (like if segment.block else segment).whole_shape:
                    raise ValueError(
                        f"fp.state gives {key!r} of {segment.name!r} a shape that depends on more than the "
                        "parameter's shape and the hyperparameters that its function takes. Nothing was changed."
                    )
                (coded.encode if segment.block else Tensor.copy_)(tensor, local(first))
            elif value := initial(key, group):
                if segment.block:
                    coded.encode(tensor, tensor.new_full(like.shape, value, dtype=torch.float32))
                else:
                    tensor.fill_(value)
        return key, list(places), list(map(distribute, tensors, (segment.shard for segment in layout.segments)))
