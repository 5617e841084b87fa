"""Reads a pickle without running it: nothing is imported or called, and each call that it asks for is recorded."""

from __future__ import annotations

import functools
import pickle
import pickletools
from dataclasses import dataclass
from typing import IO, Any

import torch

from .parsing import MAX_DEPTH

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


class Call:
    """A subclass stands for a name in the pickle, and an instance for calling it. `pickling` writes both back."""

    spelled: tuple[str, str]  # the module and the name, as the pickle has them
    name: str  # the same with a dot between, in today's spelling
    calls: list[Call]  # all that the pickle has made so far, but for `__new__` alone

    callee: Any = None  # None if only the class's `__new__` is called
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Any = None
    items: dict[Any, Any]
    appended: list[Any]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Call:
        call = super().__new__(cls)
        call.args, call.kwargs, call.items, call.appended = args, kwargs, {}, []
        return call

    def __init__(self, *args: Any) -> None:
        self.callee = type(self)
        self.calls.append(self)
        if self.name == "collections.OrderedDict":
            self.args, self.items = (), dict(*args)  # Python 2 gave the items as an argument

    def __call__(self, *args: Any) -> Call:
        call = type(self)(*args)
        call.callee = self
        return call

    def __repr__(self) -> str:
        """The same in every file, since a key of a dict, such as an enum's member, is part of its tensors' names."""
        return f"{self.name}({', '.join(repr(each) for each in self.args if isinstance(each, (str, int)))})"

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.appended.append(value)


def made(callee: type[Call], *args: Any) -> Call:
    """A call that no pickle has asked for."""
    call = Call.__new__(callee, *args)
    call.callee = callee
    return call


@functools.lru_cache(maxsize=256)
def named(module: str, name: str) -> type[Call]:
    """For a name that no Recorder has met."""
    return _named(module, name, [])


def _named(module: str, name: str, calls: list[Call]) -> type[Call]:
    today = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
    fields = {"spelled": (module, name), "name": f"{today}.{name}", "calls": calls}
    return type("Call", (Call,), fields)


@dataclass(frozen=True)
class Storage:
    key: str
    kind: tuple[str, str]  # the module and the name of its class
    numel: int

    @property
    def dtype(self) -> torch.dtype:
        return STORAGES.get(self.kind[1], torch.uint8)

    @property
    def nbytes(self) -> int:
        return self.numel * _QUANTIZED_BYTES.get(self.kind[1], self.dtype.itemsize)


def _screen(stream: IO[bytes]) -> list[int]:
    """The unpickler allocates for any length or memo index that it meets, and hashes nested tuples recursively.

    Returns the numbers of the calls whose results the pickle discards.
    """
    depths: list[int] = []  # of the tuples in each item on the unpickler's stack
    marks, memo = list[int](), dict[Any, int]()
    discarded, calls, name = list[int](), 0, ""
    for opcode, argument, position in pickletools.genops(stream):
        if (name, opcode.name) == ("REDUCE", "POP"):
            discarded.append(calls - 1)
        name, taken = opcode.name, opcode.stack_before
        calls += name == "REDUCE"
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
    return discarded


class Recorder(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")  # numpy's values in files from Python 2
        self.stream = stream
        self.storages: dict[str, Storage] = {}
        self.names: dict[tuple[str, str], type[Call]] = {}
        self.effects: list[Call] = []  # calls that are made only for what they do, as dill and cloudpickle set state
        self._calls: list[Call] = []

    def load(self) -> Any:
        start = self.stream.tell()
        discarded = _screen(self.stream)
        self.stream.seek(start)
        loaded = super().load()
        self.effects = [self._calls[number] for number in discarded]
        return loaded

    def find_class(self, module: str, name: str) -> type[Call]:
        if (module, name) not in self.names:
            self.names[module, name] = _named(module, name, self._calls)
        return self.names[module, name]

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return identity[1]  # the class of a module, in the old format
        _, kind, key, _, numel, *view = identity
        if any(view):
            raise pickle.UnpicklingError("it has views of storages, which torch 0.4 stopped writing")
        if type(numel) is not int or numel < 0:
            raise pickle.UnpicklingError("a storage has an impossible size")
        return self.storages.setdefault(key, Storage(key, kind.spelled, numel))
