"""Follows a rule line by line, through all that it calls, for what would set it apart from its plain loop unseen.

That is a test of identity, a side effect, or a caught error that only a proxy raises.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import io
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from ..recent import cached_property
from . import bytecode
from .errors import FALLBACK, Unfusable, is_ours, is_users, names_a_proxy, rule_error
from .expressions import UNKNOWN, Event, Path, events, value_of
from .kinds import identity_error
from .numbers import Number
from .standins import ONCE, PRINTS, original, stateful
from .values import Value, current

CONTAINERS = (dict, list, set, collections.deque)
_CHANGING = "append appendleft extend extendleft insert pop popleft popitem remove clear update setdefault add discard"
_STANDARD = ("<frozen ", os.path.dirname(os.__file__))
# A real number gives these too.
_NO_NUMBER_CAN = re.compile(r"not iterable|non-iterable|no len|not subscriptable|not callable|no attribute")
_GIVE_NUMBERS = ("item", "isnan", "isinf", "isfinite")


def _tests_identity(event: Event) -> bool:
    return event.kind == "is" and not any(path.kind == "constant" and path.key is None for path in event.operands)


def is_needed(code: CodeType) -> bool:
    """Whether a function needs watching even if all that it reads from outside is guarded."""
    names = bytecode.names(code)
    own = bytecode.handled(code) or any(map(_tests_identity, events(code))) or names & {"id", "type", "is_", "is_not"}
    return bool(own) or any(is_needed(each) for each in code.co_consts if isinstance(each, CodeType))


@functools.lru_cache(maxsize=1024)
def _by_line(code: CodeType) -> dict[int, list[Event]]:
    lines = collections.defaultdict(list)
    for event in events(code):
        if event.kind in ("call", "store", "bind") or _tests_identity(event):
            lines[event.line].append(event)
    return dict(lines)


def _is_proxy(value: Any) -> bool:
    return issubclass(type(value), (Value, Number))


def _holds_proxies(frame: FrameType) -> bool:
    def items(value: Any) -> Any:
        return value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]

    return any(_is_proxy(item) for value in list(frame.f_locals.values()) for item in items(value))


def _is_application(frame: FrameType) -> bool:
    """Not torch, NumPy or the standard library, which look at a proxy in order to dispatch on it."""
    file = frame.f_code.co_filename
    return is_users(frame) and (not file.startswith(_STANDARD) or "-packages" in file)


def _reachable(roots: Sequence[Any]) -> dict[int, Any]:
    """The objects that `roots` hold, not by way of a module's variables."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            if type(value) is types.FunctionType:
                pending += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            elif not issubclass(type(value), (types.ModuleType, type, FrameType, Tensor, Value, Number)):
                pending += gc.get_referents(value)
    return found


class Watch:
    def __init__(self, function: types.FunctionType, captures: Any) -> None:
        self.function, self.captures = function, captures
        self._refusal: tuple[Unfusable, str, int, BaseException | None] | None = None
        self._nested: set[CodeType] = set()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self._enter)
        try:
            yield
        except (Exception, Unfusable) as error:
            # A failed assertion may have had its operands described, by pytest for one.
            explained = self._refusal and isinstance(error, AssertionError) and not self._is_own(self._refusal[1])
            if self._refusal is None or self._refusal[3] is error or explained:
                raise
        finally:
            sys.settrace(outer)
            refusal, self._refusal = self._refusal, None
        if refusal:
            cause, file, line, _ = refusal
            raise rule_error(self.function, file, line, cause.problem, cause.remedy, cause.mistake) from None

    def _is_own(self, file: str) -> bool:
        """Installed packages keep caches, which change nothing that a rule computes."""
        return "-packages" not in file or os.path.dirname(file) == os.path.dirname(self.function.__code__.co_filename)

    def _refuse(self, cause: Unfusable, frame: FrameType, line: int, caught: BaseException | None = None) -> None:
        while not _is_application(frame) and frame.f_back:
            frame = frame.f_back
            line = frame.f_lineno
        self._refusal = self._refusal or (cause, frame.f_code.co_filename, line, caught)

    def _enter(self, frame: FrameType, *_: Any) -> Callable[..., Any] | None:
        if is_ours(frame):
            return None
        code, application = frame.f_code, _is_application(frame)
        own = application and self._is_own(code.co_filename)
        if application:
            self.captures.names |= bytecode.names(code)
            self._nested.update(each for each in code.co_consts if isinstance(each, CodeType))
        elif "id" not in code.co_names:
            return None
        lines, previous = _by_line(code), frame.f_lineno

        def follow(frame: FrameType, kind: str, argument: Any) -> Callable[..., Any]:
            """A line's variables may be bound on it, so its tests are checked both before and after it."""
            nonlocal previous
            if kind == "exception" and application:
                self._caught(frame, argument[1])
            for event in lines.get(previous, ()):
                self._test(frame, event, application, ran=True)
            previous = frame.f_lineno
            for event in lines.get(previous, ()) if kind == "line" else ():
                self._test(frame, event, application, ran=False)
                if own and (cause := self._effect(frame, event)):
                    self._refuse(cause, frame, event.line)
                    raise cause
            return follow

        return follow

    def _caught(self, frame: FrameType, error: BaseException) -> None:
        if not bytecode.is_handled(frame):
            return
        if isinstance(error, Unfusable):
            self._refuse(error, frame, frame.f_lineno, error)
        elif names_a_proxy(error) and not ("Number" in str(error) and _NO_NUMBER_CAN.search(str(error))):
            cause = Unfusable(f"catches an error that only tracing raises ({error})", FALLBACK)
            self._refuse(cause, frame, frame.f_lineno, error)

    # Identity

    def _test(self, frame: FrameType, event: Event, application: bool, ran: bool) -> None:
        paths, callee = event.operands, None
        if event.kind == "call":
            callee, paths = value_of(paths[0], frame), paths[1:]
        if application and callee is not None and ran and self._passes_on(callee, paths, frame):
            self._refuse(identity_error(), frame, event.line)
        if callee is id or (callee is type and application):
            value = value_of(paths[0], frame) if len(paths) == 1 else None
            if _is_proxy(value) or (value is UNKNOWN and callee is id and ran and _holds_proxies(frame)):
                cause = Unfusable("takes the type of a stand-in", f"Use isinstance. {FALLBACK}")
                self._refuse(identity_error() if callee is id else cause, frame, event.line)
        elif application and (event.kind == "is" or callee is operator.is_ or callee is operator.is_not):
            values = [self._operand(path, frame) for path in paths]
            if any(each is UNKNOWN for each in values) and not (ran and _holds_proxies(frame)):
                return
            if len(values) == 2 and (self._may_differ(*values) or self._may_differ(*values[::-1])):
                self._refuse(identity_error(), frame, event.line)

    def _passes_on(self, callee: Any, paths: Sequence[Path], frame: FrameType) -> bool:
        """As in map(id, tensors), which calls it out of sight."""
        blind = (id, operator.is_, operator.is_not, *([type] if callee is map else []))
        given = [value_of(path, frame) for path in paths if path.kind in ("global", "attribute")]
        return any(each is function for each in given for function in blind) and _holds_proxies(frame)

    def _operand(self, path: Path, frame: FrameType) -> Any:
        is_type = path.kind == "call" and path.base is not None and path.base[:2] == ("global", "type")
        return object if is_type or path[:2] == ("attribute", "dtype") else value_of(path, frame)

    def _may_differ(self, a: Any, b: Any) -> bool:
        """Whether `a is b` might have another answer in the plain loop."""
        real = issubclass(type(b), Tensor) or (b is UNKNOWN and self.captures.volatile)
        if a is UNKNOWN:
            computed = type(b) is bool and any(name in _GIVE_NUMBERS for name, _ in self.captures.steps)
            return real or computed or type(b) in (int, float)
        if a is b:
            return False
        if type(a) is Number or (type(a) is Value and a.number):
            return real or _is_proxy(b) or type(b) in (int, float) or (type(b) is bool and type(a) is Value)
        if type(a) is Value and type(b) is Value:
            # One Vector may be passed twice, and contiguous() may return the tensor itself.
            operands = current.trace.operands  # type: ignore[attr-defined]
            return b.memory in a.memory.twins or sum(each is a or each is b for each in operands) == 2
        return real if type(a) is Value else original(a) is b

    # Side effects

    @cached_property
    def _outside(self) -> dict[int, Any]:
        return _reachable(self.captures.mutable)

    def _is_outside(self, path: Path, frame: FrameType) -> bool:
        value, root = value_of(path, frame), path
        if value is UNKNOWN or _is_proxy(value):
            return False
        while root.base:
            root = root.base
        return root.kind == "global" or isinstance(value, (type, types.ModuleType)) or id(value) in self._outside

    def _effect(self, frame: FrameType, event: Event) -> Unfusable | None:
        first, code = event.operands[0], frame.f_code
        if event.kind == "bind":
            changes = first.kind == "global" or (first.key in code.co_freevars and code not in self._nested)
        elif event.kind == "call":
            callee = value_of(first, frame)
            owner = callee.__self__ if isinstance(callee, (types.MethodType, types.BuiltinMethodType)) else None
            if callee is print:
                return Unfusable(*PRINTS)
            if callee is next and len(event.operands) > 1:
                changes = self._is_outside(event.operands[1], frame)
            else:
                alters = isinstance(owner, CONTAINERS) and callee.__name__ in _CHANGING.split()
                alters = alters or isinstance(owner, io.IOBase) or (owner is not None and stateful(callee))
                changes = alters and self._is_outside(first.base or first, frame)
        else:
            changes = event.kind == "store" and self._is_outside(first, frame)
        problem = f"changes something that lives outside it, {ONCE}"
        return Unfusable(problem, f"Return the value instead. {FALLBACK}") if changes else None
