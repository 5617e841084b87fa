"""Writes what `unpickling` recorded as a pickle that asks for the same calls. None of them is made here."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .unpickling import Call, Storage, named

DROPPED = object()
Edits = Mapping[int, Mapping[Any, Any]]  # for a dict or a list, by its id: values to have at its keys, or DROPPED


class _Pickler(pickle._Pickler):
    memo: Any
    write: Any
    memoize: Any
    get: Any

    def __init__(self, stream: io.BytesIO, protocol: int, edits: Edits, revise: Callable[[Call], Call]) -> None:
        super().__init__(stream, protocol)
        self.protocol, self.edits, self.revise = protocol, edits, revise
        self.storages: dict[Storage, str] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Storage):
            return None
        return (
            "storage",
            named(*value.kind),
            self.storages.setdefault(value, str(len(self.storages))),
            "cpu",
            value.numel,
        )

    def save(self, value: Any, *args: Any, **kwargs: Any) -> None:
        if id(value) in self.memo:
            self.write(self.get(self.memo[id(value)][0]))
        elif isinstance(value, type) and issubclass(value, Call):
            self._save_name(value)
        elif isinstance(value, Call):
            self._save_call(value)
        elif id(value) in self.edits and isinstance(value, dict):
            self.write(pickle.EMPTY_DICT)
            self.memoize(value)
            self._save_items(value)
        elif id(value) in self.edits:
            edited = (self.edits[id(value)].get(at, item) for at, item in enumerate(value))
            self.save(type(value)(item for item in edited if item is not DROPPED))
        else:
            super().save(value, *args, **kwargs)  # type: ignore[misc]

    def _save_name(self, name: type[Call]) -> None:
        if self.protocol < 4:
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*name.spelled).encode())
        else:
            self._save_then(name.spelled, pickle.STACK_GLOBAL)
        self.memoize(name)

    def _save_then(self, values: Iterable[Any], opcode: bytes) -> None:
        for value in values:
            self.save(value)
        self.write(opcode)

    def _save_items(self, items: dict[Any, Any]) -> None:
        for item in {**items, **self.edits.get(id(items), {})}.items():
            if item[1] is not DROPPED:
                self._save_then(item, pickle.SETITEM)

    def _save_call(self, recorded: Call) -> None:
        call = self.revise(recorded)
        if call.callee is not None:
            self._save_then((call.callee, call.args), pickle.REDUCE)
        elif call.kwargs:
            self._save_then((type(call), call.args, call.kwargs), pickle.NEWOBJ_EX)
        else:
            self._save_then((type(call), call.args), pickle.NEWOBJ)
        if id(recorded) in self.memo:
            # Its arguments led back to it, so it has been made already.
            self.write(pickle.POP)
            return self.save(recorded)
        self.memoize(recorded)
        for item in call.appended:
            self._save_then([item], pickle.APPEND)
        self._save_items(call.items)
        if call.state is not None:
            self._save_then([call.state], pickle.BUILD)


def dumps(
    records: Any,
    names: Iterable[tuple[str, str]] = (),
    effects: Iterable[Call] = (),
    edits: Edits | None = None,
    revise: Callable[[Call], Call] = lambda call: call,
) -> tuple[bytes, dict[Storage, str]]:
    """The pickle, and the key that it gives each storage. `names` and `effects` are the Recorder's.

    revise: gives the call to write in place of each.
    """
    # A default torch.load reads only protocol 2, which cannot spell the name of a nested class.
    plain = all(name.isidentifier() and module.isprintable() for module, name in names)
    stream = io.BytesIO()
    pickler = _Pickler(stream, 2 if plain else 4, edits or {}, revise)
    pickler.write(pickle.PROTO + bytes([pickler.protocol]))
    pickler.save(records)
    for call in effects:
        pickler._save_then([call], pickle.POP)
    pickler.write(pickle.STOP)
    return stream.getvalue(), pickler.storages
