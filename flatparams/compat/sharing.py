"""Who else holds a tensor's memory. Torch counts them, and has no public way to ask."""

from __future__ import annotations

import gc
import inspect
import itertools
import sys
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, UntypedStorage

from .heap import of_types
from .lookup import private

_storage_uses = private("torch._C:_storage_Use_Count", None)
# One for the Python object, and one for each view of it, graph that saved it and DLPack capsule.
tensor_uses = private("torch:Tensor._use_count", lambda tensor: 1)


def tensors_over(storage: UntypedStorage) -> int:
    """How many tensors use this storage object. In doubt, more than a model has."""
    handle = getattr(storage, "_cdata", None)
    return sys.maxsize if _storage_uses is None or handle is None else _storage_uses(handle) - 1


def _locals() -> list[Any]:
    """The values of the calling functions' variables, which the collector does not report."""
    found: list[Any] = []
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = frame.f_locals
            found += variables.values()
            # Before Python 3.13 this is a copy that the frame keeps, and with it whatever the caller deletes later.
            if type(variables) is dict and sys.getrefcount(variables) == 3:
                variables.clear()
    return found


def live_tensors() -> list[Tensor]:
    return of_types(gc.get_objects(), Tensor)


def named_by_python() -> tuple[set[int], list[np.ndarray]]:
    """The ids of the tensors, and the arrays, that a variable or a container holds.

    The collector tracks no array, nor a dict or tuple of only those, so they are found through what holds them.
    """
    held = of_types(gc.get_referents(*gc.get_objects()) + _locals(), (Tensor, np.ndarray, dict, tuple))
    held += gc.get_referents(*itertools.filterfalse(gc.is_tracked, held))
    return set(map(id, of_types(held, Tensor))), of_types(held, np.ndarray)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "This CUDA tensor is a slice of a flatparams buffer, and torch can send only whole allocations to another "
        "process. For a parameter, call release() on its FlatParams or Ensemble first. For optimizer state, a gradient "
        "or a Vector's tensor, send a clone() or a copy.deepcopy()."
    )


def refuse_cuda_sharing(storage: UntypedStorage) -> None:
    """torch.multiprocessing calls this method. On a slice, its own fails with "invalid device pointer"."""
    vars(storage)["_share_cuda_"] = _refuse
