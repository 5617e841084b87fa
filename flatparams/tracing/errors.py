"""What a rule raises when it cannot be fused."""

from __future__ import annotations

import linecache
import os
import traceback
from types import FunctionType

import torch

_LIBRARIES = (os.path.dirname(__file__), os.path.dirname(torch.__file__))
FALLBACK = "Or declare the rule with @fp.rule(fallback=True), which runs it as a plain loop."


class RuleError(Exception):
    """A rule that cannot be fused, or that would silently do nothing."""

    __module__ = "flatparams"
    fusable = False  # if so, running it as a plain loop would be just as wrong


class Unfusable(Exception):
    """Raised under the user's code with (problem, remedy); the tracer adds the place."""

    def located(self, function: FunctionType) -> RuleError:
        frames = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(self.__traceback__)
            if not frame.f_code.co_filename.startswith(_LIBRARIES)
        ]
        code = function.__code__
        return rule_error(function, *(frames[-1] if frames else (code.co_filename, code.co_firstlineno)), *self.args)


def rule_error(function: FunctionType, file: str, line: int, problem: str, remedy: str) -> RuleError:
    source = linecache.getline(file, line).strip()
    quoted = f"\n    {source}" if source else ""
    return RuleError(f"rule {function.__name__!r} ({os.path.basename(file)}:{line}) {problem}.{quoted}\n{remedy}")
