"""The peers that an expert would write: functions of lists of tensors that are kept between calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .harness import Call
from .models import Setting

Lists = Callable[..., Any]


def compiled(function: Lists) -> Lists:
    # Earlier rows' versions would count toward the limit on recompiling, and their guards would be tried first.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def expert(setting: Setting, name: str, function: Lists) -> dict[str, Lists]:
    """The function as it is and, with --compile, under torch.compile."""
    return {name: function} | ({"torch.compile": compiled(function)} if setting.compile else {})


def bound(forms: Mapping[str, Lists], arguments: Callable[[str], Iterable[Any]]) -> dict[str, Call]:
    """Each form with the arguments that are made for its name."""
    return {name: functools.partial(form, *arguments(name)) for name, form in forms.items()}


def copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def zeros(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(tensor) for tensor in tensors]


def recording() -> bool:
    """Whether torch.compile or a CUDA graph is recording, so that the host can neither read a value nor seed."""
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
