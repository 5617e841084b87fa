"""Reads a torch file's pickle without running it.

The unpickler imports nothing and calls nothing that the file names: it only records the calls that the file asks for.
A second step turns the records that mean plain data or a tensor into values, and leaves the others as Foreign.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import pickle
import pickletools
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from ..vectors import stored
from .entries import File, Stored
from .parsing import MAX_DEPTH, check_depth

STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_QUANTIZED_BYTES = {"QInt8Storage": 1, "QUInt8Storage": 1, "QInt32Storage": 4}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_SCALARS = (type(None), bool, int, float, str, bytes, bytearray)
_COLLECTIONS = {"builtins.set": set, "builtins.frozenset": frozenset, "torch.Size": torch.Size}


class Foreign(NamedTuple):
    """Stands for an object that only its own code could rebuild."""

    kind: str


class Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    nbytes: int


class _Call:
    """A subclass stands for a name in the file, and an instance for calling it."""

    name: str
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> _Call:
        call = super().__new__(cls)
        call.args, call.state, call.items = args, None, {}
        return call

    def __call__(self, *args: Any) -> _Call:
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, _: Any) -> None:
        """What a foreign list holds is not kept."""


def _screen(stream: IO[bytes]) -> None:
    """The unpickler allocates for any length or memo index that it meets, and hashes nested tuples recursively."""
    depths: list[int] = []  # of the tuples in each item on the unpickler's stack
    marks, memo = list[int](), dict[Any, int]()
    for opcode, argument, position in pickletools.genops(stream):
        name, taken = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(depths))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            if int(argument or 0) > (position or 0):
                raise pickle.UnpicklingError("a memo index is out of range")
            memo[len(memo) if argument is None else argument] = depths[-1]
        elif name == "DUP" or name.endswith("GET"):
            depths.append(depths[-1] if argument is None else memo[argument])
        elif name == "POP" and marks and marks[-1] == len(depths):
            marks.pop()
        else:
            marked = pickletools.markobject in taken
            start = marks.pop() - taken.index(pickletools.markobject) if marked else len(depths) - len(taken)
            # An operation that changes an item leaves that item on the stack.
            depth = max(depths[start:], default=0) + 1 if "TUPLE" in name else sum(depths[start : start + 1])
            if depth > MAX_DEPTH:
                raise pickle.UnpicklingError(f"its tuples are nested more than {MAX_DEPTH} deep, which is the limit")
            depths[start:] = [depth] * len(opcode.stack_after)


class Recorder(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")  # numpy's values in files from Python 2
        self.stream = stream
        self.storages: dict[str, Storage] = {}

    def load(self) -> Any:
        start = self.stream.tell()
        _screen(self.stream)
        self.stream.seek(start)
        return super().load()

    def find_class(self, module: str, name: str) -> type[_Call]:
        module = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        return type("Call", (_Call,), {"name": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return identity[1]  # the class of a module, in the old format
        _, kind, key, _, numel, *view = identity
        if any(view):
            raise pickle.UnpicklingError("it has views of storages, which torch 0.4 stopped writing")
        name = kind.name.rpartition(".")[2]
        dtype = STORAGES.get(name, torch.uint8)
        return self.storages.setdefault(key, Storage(key, dtype, numel * _QUANTIZED_BYTES.get(name, dtype.itemsize)))


class Rebuilder:
    """Turns records into dicts, lists, numbers, text and the like, with an Entry for each tensor."""

    def __init__(self, path: Path, file: File, extents: Mapping[str, tuple[int, int]]) -> None:
        """`extents` has the offset and the size of each storage."""
        self.path, self.file, self.extents = path, file, extents
        self._done: dict[int, tuple[Any, Any]] = {}

    def value(self, record: Any, depth: int = 0) -> Any:
        if isinstance(record, _SCALARS):
            return record
        if id(record) not in self._done:
            check_depth(depth, self.path)
            self._done[id(record)] = record, Foreign("reference to its own container")
            self._done[id(record)] = record, self._build(record, depth + 1)
        return self._done[id(record)][1]

    def _build(self, record: Any, depth: int) -> Any:
        if isinstance(record, Storage):
            return Foreign("torch.Storage")
        if isinstance(record, dict):
            return {self.value(key, depth): self.value(item, depth) for key, item in record.items()}
        if isinstance(record, (list, tuple, set, frozenset)):
            return type(record)(self.value(item, depth) for item in record)
        if isinstance(record, _Call):
            return self._called(record, depth)
        return _DTYPES.get(record.name) or Foreign(record.name)

    def _called(self, call: _Call, depth: int) -> Any:
        match call.name, call.args:
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", [Storage() as storage, *rest]:
                return self._tensor(storage, storage.dtype, *rest)
            case "torch._utils._rebuild_tensor_v3", [Storage() as storage, *rest]:
                dtype = self.value(rest.pop(5), depth)
                return self._tensor(storage, dtype, *rest) if isinstance(dtype, torch.dtype) else dtype
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", [data, *_]:
                return self.value(data, depth)
            case "torch._tensor._rebuild_from_type_v2", [rebuild, kind, args, _]:
                return self.value(rebuild(*args) if kind.name == "torch.Tensor" else kind, depth)
            case "collections.OrderedDict", args:
                ordered = collections.OrderedDict(self.value(dict(*args) | call.items, depth))
                if isinstance(call.state, dict) and "_metadata" in call.state:
                    vars(ordered)["_metadata"] = self.value(call.state["_metadata"], depth)
                return ordered
            case "collections.Counter", [dict() as counts]:
                return collections.Counter(self.value(counts, depth))
            case "argparse.Namespace", []:
                namespace = argparse.Namespace()
                vars(namespace).update(self.value(call.state or {}, depth))
                return namespace
            case name, [list() | tuple() as items] if name in _COLLECTIONS:
                return _COLLECTIONS[name](self.value(items, depth))
            case name, _ if name.startswith("flatparams.") and "tensors" in (call.state or ()):
                # A Vector or a Snapshot, as stored.dump gives it, is read as its state dict.
                state = stored.FORMAT.opened(self.value(call.state, depth))
                tensors = state["tensors"]
                return tensors | {alias: tensors[name] for name, aliases in state["ties"].items() for alias in aliases}
            case "_codecs.encode", [str() as text, "latin1"]:
                return text.encode("latin1")
            case "builtins.bytes", []:
                return b""
            case "builtins.complex", [float() as real, float() as imaginary]:
                return complex(real, imaginary)
            case "torch.device", [str() as kind, *index]:
                with contextlib.suppress(RuntimeError):  # a kind that only a plug-in knows
                    return torch.device(kind, *index)
            case name, parts if name.startswith("pathlib.") and name.endswith("Path"):
                return str(Path(*parts))
            case "numpy.core.multiarray.scalar", [dtype, data] if self._numeric(dtype):
                return self._array(dtype, data, depth).item()
            case "numpy.core.multiarray._reconstruct", _ if self._numeric(call.state[2]):
                _, shape, dtype, fortran, data = call.state
                return self._array(dtype, data, depth).reshape(shape, order="F" if fortran else "C").copy()
            case "numpy.core.numeric._frombuffer", [data, dtype, shape, "C" | "F" as order] if self._numeric(dtype):
                return self._array(dtype, data, depth).reshape(shape, order=order).copy()
        # A subclass of dict, such as defaultdict or Lightning's AttributeDict, has only data in its items.
        return self.value(call.items, depth) if call.items else Foreign(call.name)

    def _tensor(self, storage: Storage, dtype: torch.dtype, start: int, shape: Any, strides: Any, *rest: Any) -> Any:
        if any(rest[2:]):
            return Foreign("lazily negated or conjugated tensor")
        offset, size = self.extents[storage.key]
        entry = Stored.of(self.file, offset + start * dtype.itemsize, dtype, shape, strides)
        if not entry.form.numel:
            return dataclasses.replace(entry, offset=offset)
        if entry.offset < offset or entry.end > offset + size:
            raise TypeError("a tensor reaches outside its storage")
        return entry

    @staticmethod
    def _numeric(dtype: Any) -> bool:
        return isinstance(dtype, _Call) and dtype.name == "numpy.dtype" and dtype.args[0][0] in "biufc"

    def _array(self, dtype: _Call, data: Any, depth: int) -> Any:
        data = data.encode("latin1") if isinstance(data, str) else self.value(data, depth)
        return np.frombuffer(data, np.dtype(dtype.args[0]).newbyteorder(dtype.state[1]))
