"""What torch.func and autograd are doing around a call."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .lookup import changed, private, required


class _Untransformable(torch.autograd.Function):
    """torch.func refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _refuses_function() -> bool:
    try:
        _Untransformable.apply()
    except RuntimeError:
        return True
    return False


def _only_untransformed() -> contextlib.nullcontext[None]:
    if transforms_active():
        raise changed("torch._C._DisableFuncTorch", "prepare a mixture under torch.func")
    return contextlib.nullcontext()


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return True
    return False


def _probed_dual_level() -> int:
    """Levels do not nest, so entering one fails inside another."""
    try:
        with forward_ad.dual_level():
            return -1
    except RuntimeError:
        return 0


def _probed_hooks(_: bool) -> bool | None:
    """Hooks cannot be disabled while some are set."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("Saved-tensor hooks are set."):
            return None
    except RuntimeError:
        return True


transforms_active = private("torch._C:_are_functorch_transforms_active", _refuses_function)
outside_transforms = private("torch._C:_DisableFuncTorch", _only_untransformed)
is_batched_gradient = private("torch._C:_functorch.is_legacy_batchedtensor", _has_no_storage)
# Without these, an ensemble runs its members in turn.
add_batch_dim = required("torch._C:_functorch._add_batch_dim", "run an ensemble under vmap")
vmap_level = required("torch._C:_functorch.current_level", "run an ensemble under vmap")
unwrap_batched = required("torch._C:_functorch._unwrap_batched", "run an ensemble under vmap")
leave_level = required("torch._C:_functorch.pop_dynamic_layer_stack", "run an ensemble under vmap")
open_level = required("torch._C:_functorch._vmap_increment_nesting", "run an ensemble under vmap")
close_level = required("torch._C:_functorch._vmap_decrement_nesting", "run an ensemble under vmap")
remove_batch_dim = required("torch._C:_functorch._remove_batch_dim", "run an ensemble under vmap")
resume_level = required("torch._C:_functorch.push_dynamic_layer_stack", "run an ensemble under vmap")
# Without it, vmap loops over the members in a few operations.
load_batching_rules = private("torch._functorch.vmap:lazy_load_decompositions", lambda: None)
# In doubt there are some, and modules are called.
has_global_hooks = private("torch.nn.modules.module:_has_any_global_hook", lambda: True)
# Called with True, it returns None unless hooks are set.
saved_tensors_hooks = private("torch._C:_autograd._top_saved_tensors_default_hooks", _probed_hooks)
# Negative outside forward-mode differentiation.
dual_level = (
    _probed_dual_level
    if private("torch.autograd.forward_ad:_current_level", None) is None
    else functools.partial(getattr, forward_ad, "_current_level")
)
