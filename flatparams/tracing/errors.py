"""What a rule raises when it cannot be fused."""

from __future__ import annotations

import linecache
import os
import re
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType

import numpy as np
import torch

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__, np.__file__))
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_KERNELS = _PACKAGE + "kernels" + os.sep
_PROXY_NAMES = re.compile(r"(?<!^)\b(Value|Number|Size|Listed|StandIn)\b(?<!torch.Size)")
FALLBACK = "Or declare the rule with @fp.rule(fallback=True), which runs it as a plain loop."


class RuleError(Exception):
    """A rule that cannot be fused, or that would silently do nothing."""

    __module__ = "flatparams"
    mistake = False  # if so, running it as a plain loop would be just as wrong


class UntraceableType(RuleError, TypeError):
    """A keyword or a dtype that only the plain loop can take."""


class Unfusable(BaseException):
    """Raised under the user's code, and the tracer adds the place. A rule's `except Exception` must not hide it."""

    def __init__(self, problem: str, remedy: str, mistake: bool = False) -> None:
        self.problem, self.remedy, self.mistake = problem, remedy, mistake


class NoKernel(BaseException):
    """A function that fuses does not do so for these arguments, and is to run as a stage."""


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def frames_of_trace(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, back to where the trace began."""
    while frame and frame.f_code.co_name != "_trace_branch":
        yield frame
        frame = frame.f_back


def names_a_proxy(error: BaseException) -> bool:
    kinds = (TypeError, AttributeError, RuntimeError, ValueError)
    return isinstance(error, kinds) and _PROXY_NAMES.search(str(error)) is not None


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith((*_LIBRARIES, _KERNELS))


def is_about_proxies(error: BaseException) -> bool:
    """Whether the plain loop might not raise it: it names a proxy, or comes from inside torch or NumPy."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    from_library = bool(files) and files[-1].startswith(_LIBRARIES[1:])
    return not isinstance(error, RuleError) and (from_library or names_a_proxy(error))


def place_of(error: BaseException, function: FunctionType) -> tuple[str, int]:
    """The file and line of the user's code that was running when `error` was raised."""
    places = [(function.__code__.co_filename, function.__code__.co_firstlineno)]
    places += [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__) if is_users(f)]
    return places[-1]


def rule_error(
    function: FunctionType, file: str, line: int, problem: str, remedy: str, mistake: bool = False
) -> RuleError:
    source = linecache.getline(file, line).strip()
    quoted = f"\n    {source}" if source else ""
    error = RuleError(f"rule {function.__name__!r} ({os.path.basename(file)}:{line}) {problem}.{quoted}\n{remedy}")
    error.mistake = mistake
    return error
