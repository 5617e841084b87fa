"""What modules keep besides their parameters, buffers and children."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from .lookup import private

_BARE = vars(nn.Module())
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAZY_BATCH_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

BATCH_NORM = private("torch.nn.modules.batchnorm:_BatchNorm", _BATCH_NORMS + _LAZY_BATCH_NORMS)
RUNNING_NORM = private("torch.nn.modules.batchnorm:_NormBase", _BATCH_NORMS + _INSTANCE_NORMS)
# The keys in `vars(module)` of the hooks that a call runs, or else of every dict that might hold some.
CALL_HOOKS = (
    _CALL_HOOKS
    if _BARE.keys() >= set(_CALL_HOOKS)
    else tuple(
        key for key in _BARE if isinstance(_BARE[key], dict) and key not in ("_parameters", "_buffers", "_modules")
    )
)


def _unsaved_buffers(module: nn.Module) -> set[str]:
    return module._buffers.keys() - module.state_dict(keep_vars=True).keys()


transient_buffers: Callable[[nn.Module], Collection[str]] = (
    operator.attrgetter("_non_persistent_buffers_set") if "_non_persistent_buffers_set" in _BARE else _unsaved_buffers
)


def weight_caches(module: nn.Module) -> list[str]:
    """The keys in `vars(module)` under which an RNN remembers the weights of its last call."""
    keys = ("_flat_weights", "_flat_weight_refs") if isinstance(module, nn.RNNBase) else ()
    return [key for key in keys if key in vars(module)]


class NoticesMoves(nn.Module):
    """Calls `_moved` after `to()` and its relatives. Only free memory may depend on that, since torch may stop it."""

    def _moved(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._moved()
        return self
