"""Keeps `torch.compile` out of this library, whose writes it cannot see."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

import torch

from .lookup import private

T = TypeVar("T")

_FRAMES = "torch._C:_dynamo.eval_frame"
_strategy = private(f"{_FRAMES}._FrameExecStrategy", None)
_skip = private(f"{_FRAMES}._FrameAction.SKIP", None)
_set_strategy = private(f"{_FRAMES}.set_code_exec_strategy", None)


def _marked(target: T) -> T:
    """What `torch.compiler.disable` does, without its wrapper and without importing dynamo, which takes seconds."""
    skip = _strategy(_skip, _skip)
    for member in vars(target).values() if isinstance(target, type) else [target]:
        parts = (member.fget, member.fset) if isinstance(member, property) else (getattr(member, "__func__", member),)
        for function in filter(inspect.isfunction, parts):
            function.__dict__["_torchdynamo_disable"] = True
            # A decorator's code is shared with all else that it decorates, which must stay compilable.
            _set_strategy(inspect.unwrap(function).__code__, skip)
    return target


def _wrapped(member: Any) -> Any:
    if isinstance(member, property):
        return property(_wrapped(member.fget), _wrapped(member.fset), member.fdel, member.__doc__)
    if isinstance(member, (classmethod, staticmethod)):
        return type(member)(_wrapped(member.__func__))
    return torch.compiler.disable(member) if inspect.isfunction(member) else member


def untraced(target: T) -> T:
    """Makes a function, or every method of a class, a graph break that runs as ordinary Python."""
    if all(part is not None for part in (_strategy, _skip, _set_strategy)):
        return _marked(target)
    if not isinstance(target, type):
        return _wrapped(target)
    for name, member in list(vars(target).items()):
        if (wrapped := _wrapped(member)) is not member:
            setattr(target, name, wrapped)
    return target
