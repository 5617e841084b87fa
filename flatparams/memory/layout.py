"""A layout says what an operand's tensors look like, and where they would lie in buffers of their own."""

from __future__ import annotations

import functools
import hashlib
import math
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _runtime
from ..compat.fsdp import FSDP1_MARKS
from ..compat.tensors import is_lazy_zero
from ..kernels.ir import NARROW, STORAGE
from ..kernels.noise import KEY_BITS
from ..recent import Recent, cached_property
from .shards import Shard, is_dtensor, local, shard_of

T = TypeVar("T")

DIRECT, SHARD, OPAQUE = _runtime.DIRECT, _runtime.SHARD, _runtime.OPAQUE
_ADDRESSABLE = ("cpu", "cuda")
_GPU_ALIGNMENT = 16
# Noise counts a parameter's elements in fours, in 32 bits.
MAX_NUMEL = 1 << 34
_WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod)\.)+|(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module)\.")


class Segment(NamedTuple):
    """One tensor. Strides, offsets and `align` count elements."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    access: int = DIRECT
    buffer: bool = False
    aliases: tuple[str, ...] = ()  # other names of the same tensor
    shares: tuple[str, int] | None = None  # the first of the segments that overlap it, and its offset among them
    shard: Shard | None = None
    align: int = 1
    pinned: bool = False
    block: int = 0  # if it holds floats in 8 bits, as kernels/codec.py does: the elements in a block

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shard.shape if self.shard else self.shape

    @property
    def distributed(self) -> bool:
        """Whether it is one rank's part of a DTensor."""
        return self.shard is not None and self.shard.mesh is not None

    @property
    def span(self) -> int:
        return strided_span(self.shape, self.strides)

    @property
    def inert(self) -> bool:
        """Whether arithmetic copies it and does not compute on it."""
        return self.buffer and not is_computed(self.dtype)

    @property
    def dense_strides(self) -> tuple[int, ...]:
        return _dense_strides(self.shape, self.strides)

    def walks(self, strides: tuple[int, ...]) -> bool:
        """Whether its elements lie in memory in the order that `strides` gives."""
        if self.strides == strides or not self.count:
            return True
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, strides))


def is_computed(dtype: torch.dtype) -> bool:
    """Whether averages and arithmetic compute on a buffer of this dtype, and do not just copy it."""
    return dtype.is_floating_point and dtype in STORAGE


@functools.lru_cache(maxsize=4096)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def strided_span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """In elements, from a tensor's first to past its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0


@functools.lru_cache(maxsize=4096)
def _dense_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    expected = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape) if size != 1):
        if stride != expected:
            return contiguous_strides(shape)
        expected *= size
    return strides


def plain_name(name: str) -> str:
    """The name without what DistributedDataParallel, torch.compile and checkpoint wrappers add to it."""
    return _WRAPPERS.sub("", name)


def describe(name: str, tensor: Any, buffer: bool = False) -> Segment:
    """Raises, naming the tensor, unless it has values that can be read."""
    shard = None
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name!r} is a {type(tensor).__name__}, not a tensor.")
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} is lazy and has no shape yet. Run one forward pass first.")
        if is_dtensor(tensor):
            shard, tensor = shard_of(name, tensor), local(tensor)
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name!r} is a {type(tensor).__name__}, whose values do not lie in ordinary memory.")
        _runtime.trust(type(tensor))
    if not FSDP1_MARKS.isdisjoint(tensor.__dict__):
        raise TypeError(f"{name!r} is managed by FullyShardedDataParallel, which hides its shape. Use fully_shard.")
    device = tensor.device
    if device.type == "meta":
        raise ValueError(f"{name!r} is on the meta device and has no values. Load or initialise the model first.")
    if tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            f"{name!r} is a {'quantized' if tensor.is_quantized else 'nested'} tensor, which is not supported."
        )
    shape = tuple(tensor.shape)
    if tensor.numel() > MAX_NUMEL:
        raise ValueError(f"{name!r} has {tensor.numel()} elements; the limit for one tensor is 2**34.")
    plain = tensor.layout is torch.strided and not (tensor.is_neg() or tensor.is_conj() or is_lazy_zero(tensor))
    if not plain or device.type not in _ADDRESSABLE:
        strides = tensor.stride() if plain else contiguous_strides(shape)
        return Segment(name, shape, strides, tensor.dtype, device, OPAQUE, buffer, shard=shard)
    segment = Segment(
        name, shape, tensor.stride(), tensor.dtype, device, SHARD if shard else DIRECT, buffer, shard=shard
    )
    try:
        room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    except (RuntimeError, NotImplementedError):
        raise ValueError(f"{name!r} has no memory of its own; is this call inside a torch.func transform?") from None
    if room < (tensor.numel() if tensor.is_contiguous() else segment.span) and tensor.numel():
        raise ValueError(f"The memory of {name!r} has been freed.")
    return segment


def mark_overlaps(segments: Sequence[Segment], tensors: Sequence[Any]) -> list[Segment]:
    """Sets `shares` on the segments whose address ranges overlap."""
    ranges = []
    for index, (segment, tensor) in enumerate(zip(segments, tensors)):
        if tensor is not None and segment.access != OPAQUE and segment.count:
            begin = local(tensor).data_ptr()
            ranges.append((begin, begin + segment.span * segment.dtype.itemsize, index))
    clusters: list[list[tuple[int, int]]] = []
    reach = 0
    for begin, end, index in sorted(ranges):
        if begin >= reach:
            clusters.append([])
        clusters[-1].append((index, begin))
        reach = max(reach, end)
    marked = list(segments)
    for cluster in clusters:
        for index, begin in cluster if len(cluster) > 1 else ():
            offset = (begin - cluster[0][1]) // segments[index].dtype.itemsize
            marked[index] = segments[index]._replace(shares=(segments[min(cluster)[0]].name, offset))
    return marked


def dlpack_device(device: torch.device) -> int:
    """DLPack's number for the kind of device. Torch calls ROCm's GPUs "cuda" too."""
    return {"cpu": 1, "cuda": 10 if torch.version.hip else 2}.get(device.type, 0)


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return _runtime.dtype_code(torch.empty(0, dtype=dtype, device="cpu"))


class Placement:
    """One buffer per (device, dtype), with weights before the model's buffers."""

    def __init__(
        self, kinds: list[tuple[torch.device, torch.dtype, bool]], sizes: list[int], spots: list[tuple[int, int]]
    ):
        self.kinds = kinds  # (device, dtype, pinned) of each buffer
        self.sizes = sizes
        self.spots = spots  # (buffer, offset) of each segment

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Placement:
        kinds: dict[tuple[torch.device, torch.dtype, bool], int] = {}
        sizes: list[int] = []
        spots = [(0, 0)] * len(segments)
        extents: dict[str, int] = {}
        for segment in segments:
            if segment.shares:
                first, offset = segment.shares
                extents[first] = max(extents.get(first, 0), offset + segment.span)
        starts: dict[str, int] = {}
        for index, segment in sorted(enumerate(segments), key=lambda item: item[1].buffer):
            buffer = kinds.setdefault((segment.device, segment.dtype, segment.pinned), len(kinds))
            sizes += [0] * (len(kinds) - len(sizes))
            first, offset = segment.shares or (segment.name, 0)
            if first not in starts:
                align = segment.align
                if segment.device.type == "cuda" or segment.pinned:
                    align = math.lcm(align, max(1, _GPU_ALIGNMENT // segment.dtype.itemsize))
                starts[first] = -(-sizes[buffer] // align) * align
                sizes[buffer] = starts[first] + extents.get(first, segment.span)
            spots[index] = buffer, starts[first] + offset
        return cls(list(kinds), sizes, spots)

    @cached_property
    def offsets(self) -> _runtime.Offsets:
        in_bytes = [offset * self.kinds[buffer][1].itemsize for buffer, offset in self.spots]
        return _runtime.Offsets([buffer for buffer, _ in self.spots], in_bytes)


class Layout:
    """Equal layouts are one object, so plans are cached by identity and hold no tensors."""

    _interned: weakref.WeakValueDictionary[Hashable, Layout] = weakref.WeakValueDictionary()

    def __init__(self, segments: tuple[Segment, ...], parameters: Layout | None) -> None:
        self.segments = segments
        self.parameters = parameters  # set if it describes their gradients, any of which may be None
        self.names = tuple(segment.name for segment in segments)
        self._derived: Recent[Hashable, Any] = Recent(64)

    @classmethod
    def of(cls, segments: Iterable[Segment], parameters: Layout | None = None) -> Layout:
        key = (tuple(segments), parameters)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(*key))

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Remembers something that takes a loop over the segments to work out."""
        found = self._derived.get(key)
        if found is None:
            found = self._derived[key] = make()
        return found

    @cached_property
    def forms(self) -> _runtime.Forms:
        return _runtime.Forms(
            [
                (
                    *(s.access, _dtype_code(s.dtype), s.dtype.itemsize),
                    *(dlpack_device(s.device), s.device.index or 0, s.shape, s.strides),
                )
                for s in self.segments
            ]
        )

    def matches(self, index: int, tensor: Tensor) -> bool:
        """The check of a tensor that the runtime cannot read."""
        return describe(self.names[index], tensor)[:6] == self.segments[index][:6]

    @cached_property
    def placement(self) -> Placement:
        return Placement.of(self.segments)

    @cached_property
    def positions(self) -> dict[str, int]:
        """The index of the segment that each name, tied ones included, refers to."""
        return {name: i for i, segment in enumerate(self.segments) for name in (segment.name, *segment.aliases)}

    @cached_property
    def tied(self) -> tuple[Segment, ...]:
        return tuple(segment for segment in self.segments if segment.aliases)

    def parted(self, other: Layout) -> list[tuple[str, str]]:
        """The pairs of names that are one tensor here, and two in `other`."""
        if other is self:
            return []
        pairs = ((segment.name, alias) for segment in self.tied for alias in segment.aliases)
        return [pair for pair in pairs if len(set(map(other.find, pair)) - {None}) == 2]

    def doubled(self, other: Layout) -> list[tuple[str, str]]:
        """Those of `parted` that may have two values. A tied model's state dict has two views of one tensor."""

        def form(name: str) -> tuple[Any, ...]:
            segment = other.segments[other.find(name) or 0]
            return segment.shares or (name,), segment.shape, segment.strides

        return [(name, alias) for name, alias in self.parted(other) if form(name) != form(alias)]

    def require_ties(self, other: Layout) -> None:
        for name, alias in self.parted(other):
            raise ValueError(
                f"{name!r} and {alias!r} are one tensor in this Vector, but two in the model, so one would be lost. "
                "Tie them again, or make a new Vector from the model."
            )

    @cached_property
    def _plain_positions(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for name, index in self.positions.items():
            plain = plain_name(name)
            found[plain] = index if found.get(plain, index) == index else None
        return found

    def find(self, *names: str) -> int | None:
        """The segment with one of these names, overlooking wrappers' prefixes if that is unambiguous."""
        for name in names:
            if name in self.positions:
                return self.positions[name]
        for name in names:
            if (index := self._plain_positions.get(plain_name(name))) is not None:
                return index
        return None

    def matching(self, glob: str) -> list[int]:
        """The segments that a glob matches by any of their names; none is an error."""
        if glob in self.positions:
            return [self.positions[glob]]
        found = {
            i for name, i in self.positions.items() if fnmatchcase(name, glob) or fnmatchcase(plain_name(name), glob)
        }
        if not found:
            raise ValueError(f"{glob!r} matches no parameter. The names start with {', '.join(self.names[:3])}.")
        return sorted(found)

    @cached_property
    def numel(self) -> int:
        return sum(segment.count for segment in self.segments)

    @cached_property
    def narrow(self) -> bool:
        """Whether some of the tensors are 16-bit."""
        return any(segment.dtype in NARROW for segment in self.segments)

    @cached_property
    def scrambled(self) -> bool:
        """Whether memory order differs from `to_vector` order by more than gaps between the tensors."""
        segments = (self.parameters or self).segments
        return any(s.shares or not s.walks(contiguous_strides(s.shape)) for s in segments)

    @cached_property
    def sharers(self) -> list[tuple[int, int, int]]:
        """For each segment that overlaps others: its index, the first one's, and the bytes from that one to it."""
        offsets = {i: s.shares[1] * s.dtype.itemsize for i, s in enumerate(self.segments) if s.shares}
        firsts = {i: self.positions[s.shares[0]] for i, s in enumerate(self.segments) if s.shares}
        return [(index, first, offsets[index] - offsets[first]) for index, first in firsts.items()]

    def overlaps_at(self, pointers: Sequence[int]) -> bool:
        """Whether the segments that share memory do so in the same way at these addresses."""
        return all(pointers[index] - pointers[first] == distance for index, first, distance in self.sharers)

    @cached_property
    def whole_numel(self) -> int:
        """The elements on all ranks together."""
        return sum(math.prod(segment.whole_shape) for segment in self.segments)

    @cached_property
    def distributed(self) -> str | None:
        """The first name that is a DTensor's, if any is."""
        return next((segment.name for segment in self.segments if segment.distributed), None)

    def require_whole(self, action: str, remedy: str = "Gather the model first, with full_tensor().") -> None:
        """Refuses what would be wrong on one rank's shards. Every rank raises alike, so none is left waiting."""
        if self.distributed is not None:
            raise ValueError(f"{self.distributed!r} is sharded across ranks, and {action} needs it whole. {remedy}")

    def require_consecutive(self) -> None:
        """Noise is drawn for a run of row-major positions, which only a shard of rows is."""
        for segment in self.segments:
            if segment.shard and not segment.shard.consecutive:
                raise ValueError(f"{segment.name!r} is placed as {segment.shard.placements}; noise needs Shard(0).")

    @cached_property
    def weights(self) -> tuple[int, ...]:
        return tuple(index for index, segment in enumerate(self.segments) if not segment.buffer)

    @cached_property
    def keys(self) -> list[int]:
        """What tells one parameter's noise from another's."""
        names = (plain_name(name).encode(errors="surrogatepass") for name in self.names)
        return [int.from_bytes(hashlib.blake2b(name, digest_size=KEY_BITS // 8).digest(), "little") for name in names]

    def fresh(
        self,
        dtype: Callable[[Segment], torch.dtype] | None = None,
        device: torch.device | None = None,
        pinned: bool = False,
    ) -> Layout:
        """The layout of a copy: dense, with no shared memory, and with the same gaps while on the same device."""

        def copied(segment: Segment) -> Segment:
            target = device or segment.device
            align = segment.align if target.type == segment.device.type else 1
            if target.type == segment.device.type == "cuda":
                align = math.lcm(align, max(1, _GPU_ALIGNMENT // segment.dtype.itemsize))
            return segment._replace(
                strides=segment.dense_strides,
                dtype=dtype(segment) if dtype else segment.dtype,
                device=target,
                access=DIRECT if target.type in _ADDRESSABLE else OPAQUE,
                shares=None,
                align=align,
                pinned=pinned and target.type == "cpu" and segment.device.type == "cuda",
            )

        return Layout.of(map(copied, self.segments))

    def pair(self, other: Layout, lacking: bool = False, single: bool = False) -> Sequence[int]:
        """For each segment, the index of its namesake in `other`, or -1 if `lacking` allows there to be none."""
        if other is self:
            return range(len(self.segments))
        # A state dict may hold a tied weight as equal copies. Separate gradients are never that.
        if other.parameters is not None:
            self.require_ties(other)
        entries = []
        for segment in self.segments:
            index = other.find(segment.name, *segment.aliases)
            if index is None and not lacking:
                known = f"Its names start with {', '.join(other.names[:3])}." if other.names else "It is empty."
                raise ValueError(f"An operand has no {segment.name!r}. Is it another architecture? {known}")
            entries.append(-1 if index is None else index)
            if index is None:
                continue
            found = other.segments[index]
            if single:
                if found.shape != ():
                    raise ValueError(
                        f"{segment.name!r} needs a 0-d value in this operand, which has shape {found.shape}."
                    )
            elif found.whole_shape != segment.whole_shape:
                raise ValueError(
                    f"{segment.name!r} has shape {segment.whole_shape} in one operand "
                    f"and {found.whole_shape} in another."
                )
            elif found.shape != segment.shape or (
                found.shard != segment.shard and (found.distributed or segment.distributed)
            ):
                raise ValueError(
                    f"{segment.name!r} is sharded differently in two operands, or in only one. "
                    "torch.distributed.checkpoint converts between them."
                )
        return entries
