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

_requires_grad, _version = operator.attrgetter("requires_grad"), operator.attrgetter("_version")
# Where in each tensor values are compared. They avoid the ends, where padding rows lie.
_SHARES = np.array([0.13, 0.41, 0.59, 0.89])


def _sampled(segment: Segment) -> Any:
    if not segment.shape:
        return None
    return tuple(
        map(torch.from_numpy, map(np.copy, np.unravel_index((_SHARES * segment.count).astype(int), segment.shape)))
    )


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
    """Torch's fused optimizers and writes through `.data` leave a tensor's version alone, so there are two more signs.

    A gradient shows that a weight is about to change, in time to keep its value. A sample shows that it has changed.
    """

    def __init__(self, part: Borrowed, device: torch.device | None, hooks: bool = True) -> None:
        self.part, self.tensors, self.device, self.segments = part, part.objects, device, part.layout.segments
        self.before: dict[int, Tensor] = {}  # by id, the values of those that have had a gradient
        self._indices = {s.name: _sampled(s) for s in self.segments if s.access == DIRECT and s.count}
        self._index = Index(part.layout, self._indices)
        self.on_host = all(segment.device.type == "cpu" for segment in self.segments)
        with normal_mode():
            for index, segment in enumerate(self.segments if hooks else ()):
                if not segment.distributed:
                    _Hook(self, index)
        self.accept()

    def accept(self) -> None:
        """Takes the present values for the frozen ones."""
        self._sample, self._table = self._index.gather(self.part).detach(), self.part.table
        self._versions = list(map(_version, self.tensors))

    def stirred(self, sample: bool) -> bool:
        """Whether one may have changed, or be about to. With `sample` the host waits for the weights' device."""
        if self.before or any(map(_requires_grad, self.tensors)) or list(map(_version, self.tensors)) != self._versions:
            return True
        if not sample:
            return False
        try:
            values = self._index.gather(self.part)
        except ValueError:  # one has been resized
            return True
        if self.part.table is not self._table:
            return True
        return not (torch.equal(values, self._sample) or torch.allclose(values, self._sample, 0, 0, equal_nan=True))

    def written(self) -> dict[str, Tensor]:
        """Those that have been written to. Moving one to another device or dtype is no write."""
        found, samples = {}, self._sample
        for segment, tensor, version in zip(self.segments, self.tensors, self._versions):
            same = tensor._version == version
            if segment.name in self._indices:
                size = len(_SHARES) if segment.shape else 1
                sample, samples = samples[:size], samples[size:]
                if same and tensor.shape == segment.shape and not tensor.is_meta:
                    now = tensor.detach()[self._indices[segment.name]]
                    same = torch.allclose(now, sample.to(now), 0, 0, equal_nan=True)
            if not same:
                found[segment.name] = tensor
        return found
