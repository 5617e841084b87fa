"""A backward pass that hands over the gradients in buckets, each as soon as nothing more needs it or its weights."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import graphs
from ..execution.planning import Grouping
from ..memory.layout import strided_span
from ..memory.shards import local
from ..model.gradient import assign
from ..recent import Recent
from .bound import Bound, Gradients
from .trimming import Trimmer

_SHARE = 64  # a bucket is full with this fraction of the elements
_MOST = 1 << 20  # or with this many, beside which the cost of a call is nothing
_LARGE = 1 << 18  # elements. Such a gradient is stepped alone, while it is in cache.


class Bucket(Bound):
    """Some of the parameters of `whole`. Their names, counts and streams are the same, and so are their random bits."""

    def __init__(self, whole: Bound, indices: tuple[int, ...]) -> None:
        vars(self).update(vars(whole), rows=None, gated=False, sparse=set())
        self.parameters = whole.parameters.subset(indices)
        self.gradients = Gradients(self.parameters, None)
        groups = tuple(whole.grouping.indices[index] for index in indices)
        self.grouping = self.parameters.layout.derived(("groups", groups), lambda: Grouping(groups))
        self.describe_parameters()

    def read_state(self) -> None:
        super().read_state()
        del self.guard  # it is as large as the whole's, which is the one that a step checks


def _extent(tensor: Tensor) -> int:
    """In bytes, from its first element to past its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return strided_span(tensor.shape, tensor.stride()) * tensor.itemsize


class Addresses:
    """Finds the parameters whose memory a tensor lies in, however it was made: `.data` leaves no other trace."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        tensors = map(local, parameters)
        spans = sorted((each.data_ptr(), each.data_ptr() + _extent(each), at) for at, each in enumerate(tensors))
        self.starts, self.indices = [span[0] for span in spans], [span[2] for span in spans]
        self.ends = list(itertools.accumulate((span[1] for span in spans), max))

    def under(self, tensor: Tensor) -> list[int]:
        tensor = local(tensor)
        try:
            start = tensor.data_ptr()
            end = start + _extent(tensor)
        except RuntimeError:  # sparse, nested and wrapped tensors have no memory of their own
            return []
        return self.indices[bisect.bisect_right(self.ends, start) : bisect.bisect_left(self.starts, end)]


class Buckets:
    """What backward has shown about an optimizer's parameters. Buckets form in the order in which gradients arrive."""

    def __init__(self, whole: Bound) -> None:
        self.layout, self.parameters = whole.layout, whole.parameters.objects
        self.positions = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.trimmer = Trimmer([local(p).nbytes * (p.is_cpu and p.requires_grad) for p in self.parameters])
        self.limit = min(sum(p.numel() for p in self.parameters if p.requires_grad) // _SHARE, _MOST)
        self.members: list[tuple[int, ...]] = []
        self.homes: dict[int, int] = {}
        # Those that wait for the end of backward, since a later part of it reads them or adds to their gradient.
        self.held = {index for index, segment in enumerate(whole.layout.segments) if segment.shares is not None}
        self.seen: set[int] = set()  # those that a rehearsal reached
        self.rehearsed: Recent[Hashable, None] = Recent(64)
        self._bound: dict[tuple[int, ...], Bucket] = {}
        self._source: Any = None
        self._pointers: Any = None

    def follow(self, whole: Bound) -> bool:
        """Whether these are still the optimizer's parameters. If so, takes up their present memory and state."""
        objects = whole.parameters.objects
        if whole.layout is not self.layout or not all(map(operator.is_, objects, self.parameters)):
            return False
        if self._source is not whole.operands:
            self._source, self._bound = whole.operands, {}
        if self._pointers != (pointers := whole.parameters.table.pointers):
            self._pointers, self.addresses = pointers, Addresses(self.parameters)
        return True

    def find(self, leaves: Iterable[Tensor]) -> set[int]:
        return set(map(self.positions.__getitem__, self.positions.keys() & map(id, leaves)))

    def bound(self, whole: Bound, indices: tuple[int, ...]) -> Bucket:
        if indices not in self._bound:
            self._bound[indices] = Bucket(whole, indices)
        return self._bound[indices]

    def add(self, indices: Iterable[int]) -> int:
        self.members.append(tuple(sorted(indices)))
        self.homes.update(dict.fromkeys(self.members[-1], len(self.members) - 1))
        return len(self.members) - 1

    def members_of(self, home: int) -> tuple[int, ...]:
        """Empty if that bucket has not formed yet."""
        return self.members[home] if home < len(self.members) else ()

    def hold(self, indices: set[int]) -> None:
        self.held |= indices
        if not indices.isdisjoint(self.homes):
            self.members, self.homes, self._bound = [], {}, {}

    def hold_untracked(self, graph: graphs.Graph) -> None:
        under, found = self.addresses.under, set()
        for tensor, node in graph.saved:
            for index in under(tensor):
                if not graphs.is_tracked(tensor, node, self.parameters[index]):
                    found.add(index)
        self.hold(found)


class Sweep:
    """One backward pass. `take` gets each bucket, whose gradients are then freed. Those of no bucket are left.

    `expected` are the parameters that may get a gradient. `surprise` is told of one that backward comes back to.
    """

    def __init__(
        self,
        buckets: Buckets,
        expected: set[int],
        take: Callable[[tuple[int, ...]], None],
        surprise: Callable[[int], None],
    ) -> None:
        self.buckets, self.expected, self.take, self.surprise = buckets, expected - buckets.held, take, surprise
        self.waiting = [len(self.expected.intersection(members)) for members in buckets.members]
        self.arrived: set[int] = set()
        self.late: set[int] = set()
        self._open: list[int] = []
        self._filled = 0
        self._unwatched: Callable[[], Any] = contextlib.nullcontext
        self._lock = threading.RLock()  # autograd has a thread for each device

    def run(self, loss: Tensor, keep_graph: bool, watched: bool, show: Callable[[Tensor], None] | None = None) -> None:
        """If it is `watched`, reads of parameters are looked for too, and `show` gets every tensor that is used."""
        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._arrive, index))
            for index, parameter in enumerate(self.buckets.parameters)
            if parameter.requires_grad
        ]
        try:
            self.buckets.trimmer.begin(self.buckets.members_of(0))
            if not watched:
                loss.backward(retain_graph=keep_graph)
            else:
                self._unwatched = graphs.unwatched
                with graphs.Reads(functools.partial(self._read, show)):
                    loss.backward(retain_graph=keep_graph)
        finally:
            for hook in hooks:
                hook.remove()
            self.buckets.hold(self.late)

    def _read(self, show: Callable[[Tensor], None] | None, tensor: Tensor) -> None:
        if show:
            show(tensor)
        for index in self.buckets.addresses.under(tensor):
            if index in self.arrived:
                self._return_to(index)

    def _return_to(self, index: int) -> None:
        if index not in self.buckets.held:
            self.late.add(index)
            self.surprise(index)

    def _arrive(self, index: int, parameter: Tensor) -> None:
        with self._lock:
            if index in self.arrived:
                return self._return_to(index)
            self.arrived.add(index)
            if index not in self.expected or getattr(parameter.grad, "layout", torch.strided) is not torch.strided:
                return
            home = self.buckets.homes.get(index)
            if home is None:
                home = self._place(index)
            else:
                self.waiting[home] -= 1
            if home is not None and not self.waiting[home]:
                members = self.buckets.members[home]
                with self._unwatched():
                    self.take(members)
                    assign(map(self.buckets.parameters.__getitem__, members), itertools.repeat(None))
                self.buckets.trimmer.between(members, self.buckets.members_of(home + 1))

    def _place(self, index: int) -> int | None:
        """The new bucket that a parameter's first gradient completes, if any."""
        size, members = self.buckets.sizes[index], [index]
        if size < min(self.buckets.limit // 2, _LARGE):
            self._open.append(index)
            self._filled += size
            if self._filled < self.buckets.limit:
                return None
            members, self._open, self._filled = self._open, [], 0
        self.waiting.append(0)
        return self.buckets.add(members)
