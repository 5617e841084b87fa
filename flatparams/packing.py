"""Moves parameters into one buffer per device and dtype, and knows whether they are still there."""

from __future__ import annotations

import operator
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from . import arithmetic
from .alias import Alias, Link
from .layout import OPAQUE, Layout, Segment, describe, mark_overlaps
from .modules import Contents, Named
from .operand import Gradients, Listed, Owned

_SHARD, _DTYPE = operator.attrgetter("shard"), operator.attrgetter("dtype")
# By id of the parameter. A packing holds its parameters, so their ids are not reused while it lives.
_owners: weakref.WeakValueDictionary[int, Packing] = weakref.WeakValueDictionary()


def owner_of(parameter: Tensor) -> Packing | None:
    owner = _owners.get(id(parameter))
    return owner if owner is not None and owner.holds(parameter) else None


class Packing:
    """The memory that the parameters of one `flatten` were moved to."""

    def __init__(self, operand: Listed) -> None:
        self.operand = operand
        self.home: Owned | None = None
        self.vector: Any = lambda: None  # a weak reference to its FlatParams
        self.released = False
        self._held: dict[int, tuple[Tensor, int]] = {}
        self._whole_at = -1

    def holds(self, parameter: Tensor) -> bool:
        held = self._held.get(id(parameter))
        return held is not None and parameter.data_ptr() == held[1]

    def _obstacles(self) -> dict[str, str]:
        """Why some parameters must stay where they are."""
        operand = self.operand
        segments, found = operand.layout.segments, {}
        recurrent: set[int] = set()
        outside: list[Tensor] = []
        if isinstance(operand, Named):
            contents, own = Contents(operand.module), set(map(id, operand.objects))
            outside = [tensor for tensor in (*contents.named.values(), *contents.others) if id(tensor) not in own]
            recurrent = {
                id(p)
                for module in operand.module.modules()
                if isinstance(module, nn.RNNBase)
                for p in module.parameters()
            }
        outside = [t for t in outside if type(t) in (Tensor, nn.Parameter) and not t.is_meta and not t.is_quantized]
        everything = [*segments, *(describe(f" {index}", tensor) for index, tensor in enumerate(outside))]
        marked = mark_overlaps(everything, [*operand.objects, *outside])
        kinds = Counter(
            first for first, _ in {(segment.shares[0], segment.dtype) for segment in marked if segment.shares}
        )
        anchored = {segment.shares[0] for segment in marked[len(segments) :] if segment.shares}
        for segment, parameter in zip(marked, operand.objects):
            cluster = segment.shares[0] if segment.shares else None
            if segment.shard:
                reason = "is a shard of a DTensor"
            elif parameter.layout is not torch.strided or (
                segment.access == OPAQUE and segment.device.type in ("cpu", "cuda")
            ):
                reason = "is sparse or a lazy view"
            elif owner_of(parameter) not in (None, self):
                reason = "belongs to another FlatParams or Ensemble (call its release() first)"
            elif parameter.is_cpu and parameter.is_shared():
                reason = "lies in memory shared between processes"
            elif parameter.is_cuda and (id(parameter) in recurrent or self._in_foreign_block(parameter, segment)):
                reason = "lies in a block that cuDNN or another library laid out"
            elif parameter.is_inference():
                reason = "was created in inference mode"
            elif cluster and (cluster in anchored or kinds[cluster] > 1):
                reason = "shares memory with a tensor that is not flattened with it"
            else:
                continue
            found[segment.name] = reason
        stuck = {segment.shares[0] for segment in segments if segment.shares and segment.name in found}
        sharing = (segment.name for segment in segments if segment.shares and segment.shares[0] in stuck)
        return dict.fromkeys(sharing, "shares memory with a parameter that cannot move") | found

    def _in_foreign_block(self, parameter: Tensor, segment: Segment) -> bool:
        """Without the module, an RNN's weights show only by lying inside a larger storage."""
        larger = parameter.untyped_storage().nbytes() > segment.span * segment.dtype.itemsize
        return larger and not segment.shares and not isinstance(self.operand, Named)

    def _strays(self) -> list[str]:
        """The names that do not point into the buffers."""
        layout, home = self.operand.check(), self.home
        if home is None:
            return list(layout.names)
        at_home = dict(zip((segment[:5] for segment in home.layout.segments), home.table.pointers))
        return [
            s.name for s, pointer in zip(layout.segments, self.operand.table.pointers) if at_home.get(s[:5]) != pointer
        ]

    def is_whole(self) -> bool:
        """Whether the buffers hold every parameter and nothing else."""
        layout = self.operand.check()
        if self._whole_at != self.operand.table.stamp:
            if self.home is None or self.home.layout.names != layout.names or self._strays():
                return False
            self._whole_at = self.operand.table.stamp
        return True

    def pack(self, into: Owned | None = None) -> dict[str, str]:
        """Moves what may move, and returns why the rest may not. `into` is memory with the operand's layout.

        The memory is always new: a replaced layer or a saved `p.data` may still be a view of the old.
        """
        self.released = False
        if into is None and self.is_whole():
            return {}
        operand, obstacles = self.operand, self._obstacles()
        indices = [index for index, name in enumerate(operand.layout.names) if name not in obstacles]
        if into is not None and obstacles:
            raise ValueError("{!r} {}, so it cannot move.".format(*next(iter(obstacles.items()))))
        if into is None and self.home is not None and set(self._strays()) == obstacles.keys():
            return obstacles
        layout = Layout.of(operand.layout.segments[index] for index in indices)
        home = into or Owned.allocate(layout, zero=any(s.span != s.count for s in layout.segments))
        self.home, self._held, self._whole_at = home, {}, -1
        # One at a time, each whole before it is swapped in: memory peaks at one tensor, and an interrupt harms nothing.
        for position, index in enumerate(indices):
            parameter = operand.objects[index]
            self._move(parameter, home.carve_segment(position))
            self._held[id(parameter)] = parameter, parameter.data_ptr()
            _owners[id(parameter)] = self
        return obstacles

    @staticmethod
    def _move(parameter: Tensor, target: Tensor) -> None:
        with torch.inference_mode(False):
            # An expanded tensor repeats one element, and copy_ refuses to write it more than once.
            once = tuple(slice(1) if stride == 0 else slice(None) for stride in target.stride())
            target[once].copy_(parameter.detach()[once])
            parameter.data = target

    def release(self) -> None:
        """Gives every parameter that lies in the buffers ordinary storage, keeping what shared memory shared."""
        strays, blocks = set(self._strays()), {}
        layout = self.operand.layout
        for segment, parameter in zip(layout.segments, self.operand.objects):
            if segment.name not in strays:
                first, offset = segment.shares or (segment.name, 0)
                if first not in blocks:
                    cluster = (
                        [s.shares[1] + s.span for s in layout.segments if s.shares and s.shares[0] == first]
                        if segment.shares
                        else []
                    )
                    with torch.inference_mode(False):
                        blocks[first] = parameter.detach().new_zeros(max(cluster, default=segment.span))
                self._move(parameter, blocks[first].as_strided(segment.shape, segment.strides, offset).detach())
        self.home, self._held, self._whole_at, self.released = None, {}, -1, True

    def memory(self) -> Owned:
        """The buffers, with every parameter in them. Raises, naming one, if that cannot be."""
        if not self.is_whole():
            if self.released:
                raise RuntimeError("This FlatParams was released. Call fp.flatten again to get one tensor.")
            for name, reason in self.pack().items():
                raise RuntimeError(
                    f"{name!r} {reason}, so no one tensor holds the weights. Use to_vector() and load_vector()."
                )
        assert self.home is not None
        return self.home


class Window(Link):
    """Links a stretch of a packing's buffers to the parameters in it."""

    def __init__(self, packing: Packing, operand: Listed, memory: Owned) -> None:
        self.packing, self.operand, self.home = packing, operand, packing.home
        self.pointers = memory.table.pointers
        self.views = memory.watchers
        self._verified_at = -1

    def verify(self) -> None:
        layout = self.operand.check()
        if self._verified_at != self.operand.table.stamp:
            now = self.operand.table.pointers
            if now != self.pointers:
                name = next((name for name, a, b in zip(layout.names, now, self.pointers) if a != b), layout.names[-1])
                raise RuntimeError(
                    f"{name!r} has moved since this tensor was taken from flat.tensor. Take flat.tensor again."
                )
            self._verified_at = self.operand.table.stamp

    def watchers(self) -> list[Tensor]:
        self.verify()
        return [*self.operand.objects, *self.views]

    def aliases(self, memory: Owned) -> tuple[Tensor, ...]:
        views = memory.flat_views()
        self.operand.watchers[:] = self.packing.operand.watchers[:] = self.views
        return tuple(Alias.of(view, self) for view in views)


class PackedGradients:
    """Gradients are packed only on request: autograd allocates new ones after every `zero_grad()`."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self._stamp = -1
        self._views: Any = None

    def flat_views(self) -> tuple[Tensor, ...]:
        gradients = self.gradients
        layout = gradients.check()
        if self._stamp != gradients.table.stamp or 0 in gradients.table.pointers:
            parameters = layout.parameters
            assert parameters is not None
            for segment in parameters.segments if any(map(_SHARD, parameters.segments)) else ():
                raise RuntimeError(f"{segment.name!r} is a shard of a DTensor, so no one tensor holds the gradients.")
            dtypes = dict(zip(layout.names, map(_DTYPE, layout.segments)))
            # New memory each time, since the caller may have kept the last step's.
            memory = Owned.allocate(
                layout.derived("packed", lambda: parameters.fresh(lambda segment: dtypes[segment.name]))
            )
            arithmetic.COPY.run((memory, gradients), [{}])
            for index, parameter in enumerate(gradients.source.objects):
                if parameter.grad is not None:
                    parameter.grad = memory.carve_segment(index)
            gradients.check()
            self._stamp, self._views = gradients.table.stamp, memory.flat_views()
        return self._views
