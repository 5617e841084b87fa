"""Who is calling, where torch and the libraries around it give a submodule no other sign."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import nn

_SAVERS = frozenset({"safetensors", "accelerate", "transformers", "huggingface_hub"})
_WALKS = frozenset({"named_modules", "_named_members", "named_parameters", "parameters"})


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _outside(names: frozenset[str]) -> FrameType:
    """The nearest frame that is neither of a function with one of these names, nor of a wrapper around one."""
    frame = sys._getframe(2)
    while frame.f_back and (
        frame.f_code.co_name in names
        or frame.f_globals.get("__name__", "").startswith(("torch._dynamo", "flatparams.compat"))
    ):
        frame = frame.f_back
    return frame


def state_is_for_safetensors() -> bool:
    """In `state_dict`: whether a library asks that refuses tensors with gaps, or drops those that share a storage."""
    return _package(_outside(frozenset({"state_dict"}))) in _SAVERS


def clearing_gradients() -> bool | None:
    """In `named_modules`: the `set_to_none` of the `zero_grad` that is walking the modules, if one is."""
    frame = _outside(_WALKS)
    return bool(frame.f_locals.get("set_to_none", True)) if frame.f_code is nn.Module.zero_grad.__code__ else None


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward this is, or None."""
    return getattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", None)
