"""Notices when a frozen weight, which is its own average, starts to change."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ..memory.alias import normal_mode
from ..memory.layout import DIRECT, Segment
from ..memory.operand import Borrowed
from ..vectors.indexing import Index
from .fingerprints import Fingerprints

_requires_grad, _version = operator.attrgetter("requires_grad"), operator.attrgetter("_version")
# Where in each tensor values are compared. They avoid the ends, where padding rows lie.
_SHARES = np.array([0.13, 0.41, 0.59, 0.89])
# Frozen weights are read whole at each update up to this many elements, or a quarter of those that are averaged.
_FEW = 1 << 15
# Frozen weights on a GPU are sampled at one update in this many, since the host has to wait for that.
_SAMPLE_EVERY = 64


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _sampled(segment: Segment) -> Any:
    if not segment.shape:
        return None
    return tuple(
        map(torch.from_numpy, map(np.copy, np.unravel_index((_SHARES * segment.count).astype(int), segment.shape)))
    )


def _fingerprints(part: Borrowed) -> Fingerprints:
    """Without shards, whose sums would wait for every rank."""
    segments = part.check().segments
    kept = tuple(at for at, s in enumerate(segments) if s.access == DIRECT and s.count and s.dtype.is_floating_point)
    return Fingerprints(part if len(kept) == len(segments) else part.subset(kept))


class _Hook:
    """Keeps a weight's value when it first gets a gradient. It leaves the weight when `frozen` is freed."""

    def __init__(self, frozen: Frozen, index: int) -> None:
        self.index, tensor = index, frozen.tensors[index]
        # Torch takes a hook only while a tensor requires a gradient, and keeps it afterwards.
        try:
            handle = tensor.requires_grad_().register_hook(unserializable_hook(self))
        finally:
            tensor.requires_grad_(False)
        self.frozen = weakref.ref(frozen, functools.partial(handle.hooks_dict_ref().pop, handle.id))

    def __call__(self, _: Tensor) -> None:
        frozen = self.frozen()
        if frozen is not None and id(tensor := frozen.tensors[self.index]) not in frozen.before:
            frozen.before[id(tensor)] = tensor.detach().to(frozen.device or tensor.device, copy=True)


class Frozen:
    """Torch's fused optimizers and writes through `.data` leave a tensor's version alone, so there are more signs.

    A gradient shows that a weight is about to change, in time to keep its value. A sample shows that all of it has
    changed, and a fingerprint, which reads the whole, that any of it has.
    """

    def __init__(self, part: Borrowed, device: torch.device | None, averaged: int = 0, hooks: bool = True) -> None:
        """`averaged` is the number of the model's other elements."""
        self.part, self.tensors, self.device, self.segments = part, part.objects, device, part.layout.segments
        self.before: dict[int, Tensor] = {}  # by id, the values of those that have had a gradient
        self._indices = {s.name: _sampled(s) for s in self.segments if s.access == DIRECT and s.count}
        self._index = Index(part.layout, self._indices)
        self.on_host = all(segment.device.type == "cpu" for segment in self.segments)
        self._cheap = self.on_host and part.layout.numel <= max(_FEW, averaged // 4)
        self._updated = False
        with normal_mode():
            for index, segment in enumerate(self.segments if hooks else ()):
                if not segment.distributed:
                    _Hook(self, index)
        self.accept()

    def accept(self) -> None:
        """Takes the present values for the frozen ones."""
        segments, pointers = self.part.check().segments, self.part.table.pointers
        self._aligned = not any(pointer % s.dtype.itemsize for pointer, s in zip(pointers, segments))
        self._sample, self._table = self._samples(), self.part.table
        self._versions, self._prints = list(map(_version, self.tensors)), _fingerprints(self.part)
        self._marks = self._prints.read()
        self.unread = 0  # the updates since the fingerprints were last compared

    def _samples(self) -> Tensor:
        """Weights that are mapped from a file may lie at any address, where one gather cannot reach them."""
        if self._aligned or not self._indices:
            return self._index.gather(self.part).detach()
        self.part.check()
        picked = (self.part.named[name].detach()[index] for name, index in self._indices.items())
        return torch.cat([each.reshape(-1).to("cpu", torch.float64) for each in picked])

    def stirred(self, sample: bool = False, whole: bool = False) -> bool:
        """Whether one may have changed, or be about to. With either option the host waits for the weights' device."""
        if self.before or any(map(_requires_grad, self.tensors)) or list(map(_version, self.tensors)) != self._versions:
            return True
        if whole:
            if not self._table.refresh() or self._prints.read() != self._marks:
                return True
            self.unread = 0
        if not sample or (whole and self._prints.part is self.part):
            return False
        try:
            values = self._samples()
        except (ValueError, IndexError):  # one has been resized
            return True
        if self.part.table is not self._table:
            return True
        return not (torch.equal(values, self._sample) or torch.allclose(values, self._sample, 0, 0, equal_nan=True))

    def stirred_at(self, calls: int) -> bool:
        """The same before an update, as closely as is cheap. The first takes in edits made while a run was set up."""
        sample = self.on_host or not (calls % _SAMPLE_EVERY or capturing())
        whole = self._cheap or (sample and not self._updated)
        if self.stirred(sample, whole):
            return True
        self._updated |= whole
        self.unread += not whole
        return False

    def written(self) -> tuple[dict[str, Tensor], list[str]]:
        """Those that have been written to, and those of them that updates have missed.

        Moving one to another device or dtype is no write.
        """
        prints, before = _fingerprints(self.part), self._prints.by_form(self._marks)
        changed = {form[0] for form, mark in prints.by_form(prints.read()).items() if before.get(form, mark) != mark}
        missed = []
        found, samples = {}, self._sample
        for segment, tensor, version in zip(self.segments, self.tensors, self._versions):
            same = tensor._version == version
            if segment.name in self._indices:
                size = len(_SHARES) if segment.shape else 1
                sample, samples = samples[:size], samples[size:]
                if same and tensor.shape == segment.shape and not tensor.is_meta:
                    now = tensor.detach()[self._indices[segment.name]]
                    same = torch.allclose(now, sample.to(now), 0, 0, equal_nan=True)
            if not same or segment.name in changed:
                found[segment.name] = tensor
                if same and self.unread and not (tensor.requires_grad or id(tensor) in self.before):
                    missed.append(segment.name)
        return found, missed
