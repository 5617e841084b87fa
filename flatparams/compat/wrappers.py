"""What FSDP2, ZeroRedundancyOptimizer and distributed checkpoints do unannounced. Torch has no public way to ask."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import _runtime

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def _fsdp_groups() -> Iterator[Any]:
    """Each set of parameters that FSDP2 gathers together, in any live model."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for module in list(registry._module_state_mapping) if registry else ():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            yield from filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])


def reshard(root: nn.Module) -> None:
    """Puts a module's shards back under their names, as FSDP2 does for `state_dict()`.

    After a forward pass, names may point to gathered copies. A write to those is lost, and while they are kept, the
    next forward pass does not see a write to the shards.
    """
    gathered = [group for group in _fsdp_groups() if not group.is_sharded]
    modules = set(map(id, root.modules())) if gathered else set()
    for group in gathered:
        if any(id(parameter._module_info.module) in modules for parameter in group.fsdp_params):
            group._to_sharded()


def reshard_owners(shards: Iterable[Tensor]) -> _runtime.Guard:
    """`reshard` for parameters without their module. The guard holds until FSDP2 gathers some of them again."""
    wanted, watched = set(map(id, shards)), []
    for group in _fsdp_groups():
        owned = [parameter._module_info for parameter in group.fsdp_params if id(parameter.sharded_param) in wanted]
        if owned:
            group._to_sharded()
            watched.append((owned[0].module._parameters, [owned[0].param_name]))
    return _runtime.Guard([], watched, None)


def _called_from(module: str) -> bool:
    frame: Any = sys._getframe() if module in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def called_by_zero() -> bool:
    """Whether a ZeroRedundancyOptimizer is making the optimizer for its rank's share of the parameters."""
    return _called_from(_ZERO)


def called_to_create_state() -> bool:
    """Whether this is the step, at a learning rate of zero, with which a distributed checkpoint fills an optimizer."""
    return _called_from("torch.distributed.checkpoint.state_dict")


def zero_bucketed() -> set[int]:
    """The ids of the parameters that a ZeroRedundancyOptimizer updates through its buckets, where they must stay."""
    if _ZERO not in sys.modules or not sys.modules["torch.distributed"].is_initialized():
        return set()
    kind = sys.modules[_ZERO].ZeroRedundancyOptimizer
    optimizers = (vars(each) for each in gc.get_objects() if issubclass(type(each), kind))
    return {id(parameter) for each in optimizers if each.get("_buckets") for parameter in each["_all_params"]}
