"""What a torch file's records mean: which of them are tensors, and which dicts, lists and modules hold those."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..compat.pickles import PARAMETER_CALLS, SUBCLASS_CALL, TYPED_CALLS, UNSAVED_BUFFERS, UNTYPED_CALL
from ..compat.tensors import rebuilder
from ..memory.layout import contiguous_strides
from ..vectors import stored
from .entries import File, Form, Stored, dtype_name
from .parsing import MAX_DEPTH, check_depth
from .unpickling import STORAGES, Call, Storage, made, named

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGES.items()}
_ORDERED = named("collections", "OrderedDict")
_MOST_NAMES = 1 << 20

Extents = Mapping[str, tuple[int, int]]  # the offset and the size of each storage


class Leaf(NamedTuple):
    """A tensor, and the place in the records that holds it."""

    entry: Stored
    call: Call
    holder: Any
    key: Any

    @property
    def is_parameter(self) -> bool:
        return self.call.name in PARAMETER_CALLS


class Opaque(NamedTuple):
    """A tensor whose values are not plain numbers in a storage."""

    kind: str


class Branch(dict[Any, Any]):
    """The Leaves, Opaques and Branches in a dict, a list or an object. Other values are None."""

    holder: Any = None  # the recorded dict to which more names can be added
    listed = False


@functools.cache
def _name_of(function: Any) -> type[Call]:
    return named(function.__module__, function.__name__)


def _with_arguments(call: Call, *args: Any) -> Call:
    changed = made(type(call), *args)
    changed.state = call.state
    return changed


def storage_for(key: str, form: Form) -> Storage:
    if form.dtype in _STORAGE_NAMES:
        return Storage(key, ("torch", _STORAGE_NAMES[form.dtype]), form.numel)
    return Storage(key, ("torch.storage", "UntypedStorage"), form.nbytes)


def tensor_call(storage: Storage, form: Form, like: Call | None = None) -> Call:
    """The call that makes a contiguous tensor, with all else from `like`: its class, attributes and `requires_grad`."""
    if like is not None and like.name in PARAMETER_CALLS:
        return _with_arguments(like, tensor_call(storage, form, like.args[0]), *like.args[1:])
    if like is not None and like.name == SUBCLASS_CALL:
        rebuild, kind, args, state = like.args
        inner = tensor_call(storage, form, made(rebuild, *args))
        return _with_arguments(like, type(inner), kind, inner.args, state)
    learns = like is not None and like.args[4:5] == (True,)
    args = storage, 0, form.shape, contiguous_strides(form.shape), learns, made(_ORDERED)
    if form.dtype in _STORAGE_NAMES:
        return made(_name_of(rebuilder(2)), *args)
    return made(_name_of(rebuilder(3)), *args, named("torch", dtype_name(form.dtype)))


def _fields(record: Any) -> Any:
    """The dict that has a dict's items or an object's attributes, if there is one."""
    if not isinstance(record, Call):
        return record if isinstance(record, dict) else None
    state = record.state[0] if isinstance(record.state, tuple) and record.state else record.state
    if record.items or not isinstance(state, (dict, Call)):
        return record.items
    return state if isinstance(state, dict) else state.items


class Contents:
    def __init__(self, file: File, extents: Extents) -> None:
        self.file, self.extents = file, extents
        self._branches: dict[int, Branch] = {}

    def tensor(self, call: Call) -> Stored | Opaque | None:
        """None unless the call makes a tensor."""
        match call.name, call.args:
            case name, [Storage() as storage, *rest] if name in TYPED_CALLS:
                return self._stored(storage, storage.dtype, *rest)
            case name, [Storage() as storage, *rest] if name == UNTYPED_CALL:
                kind = rest.pop(5).name
                return self._stored(storage, _DTYPES[kind], *rest) if kind in _DTYPES else Opaque(kind)
            case name, [Call() as data, *_] if name in PARAMETER_CALLS:
                return self.tensor(data)
            case name, [rebuild, kind, args, _] if name == SUBCLASS_CALL:
                return self.tensor(made(rebuild, *args)) if kind.name == "torch.Tensor" else Opaque(kind.name)
        return Opaque(call.name) if call.name.startswith("torch.") and "tensor" in call.name.lower() else None

    def _stored(self, storage: Storage, dtype: torch.dtype, start: int, shape: Any, strides: Any, *rest: Any) -> Any:
        if any(rest[2:]):
            return Opaque("lazily negated or conjugated tensor")
        offset, size = self.extents[storage.key]
        shape = shape.args[0] if isinstance(shape, Call) else shape
        entry = Stored.of(self.file, offset + start * dtype.itemsize, dtype, shape, strides)
        if not entry.form.numel:
            return dataclasses.replace(entry, offset=offset)
        if entry.offset < offset or entry.end > offset + size:
            raise TypeError("a tensor reaches outside its storage")
        return entry

    def view(self, record: Any, holder: Any = None, key: Any = None, depth: int = 0, plain: bool = True) -> Any:
        """A Leaf, an Opaque, a Branch or None. `plain` says that no object lies on the way to the record."""
        if isinstance(record, Call) and (found := self.tensor(record)):
            return found if isinstance(found, Opaque) else Leaf(found, record, holder, key)
        if not isinstance(record, (dict, list, tuple, Call)):
            return None
        if id(record) not in self._branches:
            # Objects, such as the nodes of a config, may link to each other in chains of any length.
            if depth > MAX_DEPTH and not plain:
                return None
            check_depth(depth, self.file.path)
            branch = self._branches[id(record)] = Branch()
            self._fill(branch, record, depth + 1, plain and not (isinstance(record, Call) and not record.items))
        return self._branches[id(record)]

    def _fill(self, branch: Branch, record: Any, depth: int, plain: bool) -> None:
        def add(fields: Any) -> None:
            pairs = fields.items() if isinstance(fields, dict) else enumerate(fields)
            branch.update({key: self.view(value, fields, key, depth, plain) for key, value in pairs})

        fields = _fields(record)
        if fields is None:
            branch.listed = True
            add(record)
        elif {"_parameters", "_buffers", "_modules"} <= fields.keys():
            # A module is read as its state dict.
            add(_fields(fields["_parameters"]) or {})
            add(_fields(fields["_buffers"]) or {})
            unsaved = fields.get(UNSAVED_BUFFERS, ())
            for name in unsaved.args[0] if isinstance(unsaved, Call) else unsaved:
                branch.pop(name, None)
            for prefix, child in (_fields(fields["_modules"]) or {}).items():
                inner = self.view(child, None, None, depth, plain) or {}
                branch.update({f"{prefix}.{name}": leaf for name, leaf in inner.items()})
                if len(branch) > _MOST_NAMES:
                    raise TypeError(f"a module has more than {_MOST_NAMES} tensors")
        elif (
            isinstance(record, Call) and record.name.startswith("flatparams.") and {"tensors", "ties"} <= fields.keys()
        ):
            # So is a Vector or a Snapshot, as stored.dump gives it.
            state = stored.FORMAT.opened(fields)
            add(state["tensors"])
            branch.update({alias: branch[name] for name, aliases in state["ties"].items() for alias in aliases})
        else:
            branch.holder = fields
            add(fields)
