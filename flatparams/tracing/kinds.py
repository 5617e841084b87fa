"""What a proxy answers when a rule asks what it is, or which it is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from . import bytecode
from .errors import FALLBACK, Unfusable, is_ours
from .expressions import UNKNOWN, current_call, value_of

# While a rule runs: the class that a proxy has in the plain loop, given the class that it is tested against.
class_in_loop: ContextVar[Callable[[Any, Any], type] | None] = ContextVar("class_in_loop", default=None)


def identity_error() -> Unfusable:
    return Unfusable(
        "asks which tensor or object it has, but a fused rule runs once for all parameters, on stand-ins",
        f"Choose parameters by name, with select() or a {{glob: value}} keyword. {FALLBACK}",
    )


def apparent_class(proxy: Any) -> type:
    """A proxy's `__class__`, which `isinstance` consults.

    Only Python code gets the plain loop's answer. Torch's C code asks too, and would take the proxy's memory for a
    tensor's.
    """
    frame, answer = sys._getframe(1), class_in_loop.get()
    if answer is None or is_ours(frame):
        return type(proxy)
    instruction, call = bytecode.current(frame), current_call(frame)
    tests = len(call) == 3 and value_of(call[0], frame) is isinstance
    if frame.f_code.co_name == "__instancecheck__":
        # Parameter's looks for a mark on a tensor first, and then at the class.
        return type(proxy) if tests else answer(proxy, frame.f_locals[frame.f_code.co_varnames[0]])
    if tests:
        return answer(proxy, value_of(call[2], frame))
    asks = instruction.opname == "MATCH_CLASS" or instruction.argval == "__class__"
    return answer(proxy, UNKNOWN) if asks else type(proxy)
