"""What a proxy answers when a rule asks what it is, or which it is."""

from __future__ import annotations

import sys
from abc import ABCMeta
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, get_args

from torch.nn import Buffer, Parameter

from . import bytecode
from .errors import FALLBACK, Unfusable, is_ours
from .expressions import UNKNOWN, current_call, value_of

_INSTANCE_CHECKS = [vars(meta)["__instancecheck__"].__code__ for meta in (ABCMeta, type(Parameter), type(Buffer))]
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
    call = current_call(frame)
    callee = value_of(call[0], frame) if call else None
    if frame.f_code in _INSTANCE_CHECKS:
        # Parameter's looks for a mark on a tensor first, and then at the class.
        return type(proxy) if callee is isinstance else answer(proxy, frame.f_locals[frame.f_code.co_varnames[0]])
    if callee is isinstance and len(call) == 3:
        tested = value_of(call[2], frame)
        require_plain_classes(proxy, tested)
        return answer(proxy, tested)
    return answer(proxy, UNKNOWN) if bytecode.current(frame).argval == "__class__" else type(proxy)


def classes_in(tested: Any) -> list[Any]:
    parts = tested if type(tested) is tuple else get_args(tested)
    return [each for part in parts for each in classes_in(part)] if parts or type(tested) is tuple else [tested]


def require_plain_classes(proxy: Any, tested: Any) -> None:
    """A class such as torch.FloatTensor tests for its instances in C."""
    for each in classes_in(tested) if hasattr(type(proxy), "assign") else ():
        check = getattr(type(each), "__instancecheck__", None)
        if check is not type.__instancecheck__ and not isinstance(check, FunctionType):
            problem = "tests a tensor against a class that cannot be traced"
            raise Unfusable(problem, f"Name torch.Tensor or nn.Parameter, or test its dtype. {FALLBACK}")


def is_probed() -> bool:
    """Whether the caller, a `__getattr__`, is answering `hasattr`, or `getattr` with a default."""
    frame = sys._getframe(2)
    call = () if is_ours(frame) else current_call(frame)
    callee = value_of(call[0], frame) if call else None
    return callee is hasattr or (callee is getattr and len(call) == 4)
