"""What ZeroRedundancyOptimizer and distributed checkpoints do unannounced.

Neither passes an argument or leaves a mark. Zero is also the first rate of a warm-up, and a bucket's storage looks like
that of any parameter which is a view. So this looks at callers and live objects, and knows both by public names only.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .heap import instances
from .lookup import changed, private

_CHECKPOINT = "torch.distributed.checkpoint"


def _zero() -> Any:
    return getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)


def _caller(module: str, function: str | None = None) -> Any:
    frame: Any = sys._getframe() if module in sys.modules else None
    while frame and (frame.f_globals.get("__name__") != module or function not in (None, frame.f_code.co_name)):
        frame = frame.f_back
    return frame


def _called_from(module: str) -> bool:
    return _caller(module) is not None


def called_by_zero() -> bool:
    """Whether a ZeroRedundancyOptimizer is making the optimizer for its rank's share of the parameters."""
    return (kind := _zero()) is not None and _called_from(kind.__module__)


def called_to_create_state() -> bool:
    """Whether this is the step, at a learning rate of zero, with which a distributed checkpoint fills an optimizer."""
    return _called_from(f"{_CHECKPOINT}.state_dict")


def called_by_checkpoint() -> bool:
    """Whether torch.distributed.checkpoint is asking for a state dict."""
    return any(_called_from(f"{_CHECKPOINT}.state_dict{part}") for part in ("", "_saver", "_loader"))


class Stored(NamedTuple):
    """The keys that a distributed checkpoint has for optimizers."""

    options: set[str]  # of any param group
    state: dict[str, set[str]]  # by the parameter's name


_stored: weakref.WeakKeyDictionary[Any, Stored] = weakref.WeakKeyDictionary()


def stored_keys() -> Stored | None:
    """Those of the checkpoint that a caller is loading. None if there is none, and then its loader demands all keys."""
    frame = _caller(f"{_CHECKPOINT}.state_dict_loader", "load")
    reader = frame and frame.f_locals.get("storage_reader")
    if reader is None:
        return None
    if reader not in _stored:
        found = Stored(set(), {})
        for key in reader.read_metadata().state_dict_metadata:
            path, _, leaf = f".{key}".rpartition(".")
            if ".param_groups." in path:
                found.options.add(leaf)
            # A prefix or a parameter's own name may hold the word too.
            parts = path.split(".")
            for at in (at for at, part in enumerate(parts) if part == "state"):
                found.state.setdefault(".".join(parts[at + 1 :]), set()).add(leaf)
        _stored[reader] = found
    return _stored[reader]


def look_inside(kind: type[dict[Any, Any]]) -> None:
    """A checkpoint's code finds the tensors of a state dict as the leaves of a tree, which a dict's subclass is."""
    private("torch.utils._pytree:register_pytree_node", lambda *_: None)(
        kind, lambda each: (list(each.values()), list(each)), lambda values, keys: dict(zip(keys, values))
    )


def replicated(parameters: Iterable[Any]) -> bool:
    """Whether a DistributedDataParallel keeps some of these parameters equal on several ranks."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    kind, ids = torch.nn.parallel.DistributedDataParallel, set(map(id, parameters))
    made = (each for each in instances(kind, older=kind) if hasattr(each, "module"))
    return any(not ids.isdisjoint(map(id, each.parameters())) for each in made)


def zero_bucketed() -> set[int]:
    """The ids of the parameters that a ZeroRedundancyOptimizer updates through its buckets, where they must stay."""
    kind = _zero()
    if kind is None or not sys.modules["torch.distributed"].is_initialized():
        return set()
    found: set[int] = set()
    for optimizer in instances(kind, older=kind):
        # One whose constructor raised has no local optimizer, and no buckets.
        if hasattr(optimizer, "optim") or getattr(optimizer, "initialized", False):
            if not hasattr(optimizer, "parameters_as_bucket_view"):
                raise changed("ZeroRedundancyOptimizer.parameters_as_bucket_view", "leave its buckets in place")
            if optimizer.parameters_as_bucket_view:
                found.update(id(parameter) for group in optimizer.param_groups for parameter in group["params"])
    return found
