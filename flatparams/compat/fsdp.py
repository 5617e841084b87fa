"""Where FSDP keeps a model's shards. Torch has no public way to ask."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import _runtime
from .lookup import changed

FSDP1_MARKS = frozenset({"_is_flat_param", "_fsdp_flattened"})


@contextlib.contextmanager
def _groups() -> Iterator[list[Any]]:
    """Each set of parameters that FSDP2 gathers together, in any live model."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    # fully_shard gives each module a subclass of this one.
    if kind is None or not kind.__subclasses__():
        yield []
        return
    try:
        modules = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
        states = [module._get_fsdp_state() for module in modules if isinstance(module, kind)]
        groups = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
        yield [group for each in groups for group in each if group]
    except (AttributeError, KeyError) as error:
        raise changed("FSDP2's private state", "find a model's shards") from error


def reshard(root: nn.Module) -> None:
    """Puts a module's shards back under their names, as FSDP2 does for `state_dict()`.

    After a forward pass, names may point to gathered copies. A write to those is lost, and while they are kept, the
    next forward pass does not see a write to the shards.
    """
    with _groups() as groups:
        gathered = [group for group in groups if not group.is_sharded]
        modules = set(map(id, root.modules())) if gathered else set()
        for group in gathered:
            if any(id(parameter._module_info.module) in modules for parameter in group.fsdp_params):
                group._to_sharded()


def reshard_owners(shards: Iterable[Tensor]) -> _runtime.Guard:
    """`reshard` for parameters without their module. The guard holds until FSDP2 gathers some of them again."""
    wanted, watched = set(map(id, shards)), []
    with _groups() as groups:
        for group in groups:
            owned = [each._module_info for each in group.fsdp_params if id(each.sharded_param) in wanted]
            if owned:
                group._to_sharded()
                watched.append((owned[0].module._parameters, [owned[0].param_name]))
    return _runtime.Guard([], watched, None)


def holds_gradients(shards: Iterable[Tensor]) -> bool:
    """Whether FSDP2 has gradients for these that it has not reduced, as after `set_requires_gradient_sync(False)`."""
    wanted = set(map(id, shards))
    with _groups() as groups:
        for group in groups:
            for each in group.fsdp_params:
                gathered = getattr(getattr(each, "_unsharded_param", None), "grad", None)
                kept = each.unsharded_accumulated_grad, gathered, group._partial_reduce_output
                if id(each.sharded_param) in wanted and any(gradient is not None for gradient in kept):
                    return True
    return False
