"""Keeps `torch.compile` out of this library, whose writes it cannot see."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def untraced(target: T) -> T:
    """Makes a function, or every method of a class, a graph break that runs as ordinary Python.

    This is what `torch.compiler.disable` does, without its wrapper and without importing dynamo, which takes seconds.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in vars(target).values() if isinstance(target, type) else [target]:
        parts = (member.fget, member.fset) if isinstance(member, property) else (getattr(member, "__func__", member),)
        for function in filter(inspect.isfunction, parts):
            function.__dict__["_torchdynamo_disable"] = True
            # A decorator's code is shared with all else that it decorates, which must stay compilable.
            frames.set_code_exec_strategy(inspect.unwrap(function).__code__, skip)
    return target
