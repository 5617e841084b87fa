"""Tensor subclasses, storages and streams."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .lookup import changed, private, required


def _same_storage(a: Tensor, b: Tensor) -> bool:
    try:
        return a.untyped_storage() is b.untyped_storage()
    except RuntimeError:  # sparse and transformed tensors have none
        return False


def _unallocated(tensor: Tensor) -> bool:
    """A lazy zero has a storage of full size at no address. A freed storage has no size."""
    try:
        return tensor.untyped_storage().nbytes() > 0 and tensor.data_ptr() == 0
    except RuntimeError:
        return False


def _zero_each(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


FOREACH = "_foreach_"  # how the names of the functions on lists of tensors start
base_of = operator.attrgetter("_base")
as_plain_tensors = required("torch._C:DisableTorchFunctionSubclass", "hand out views of a model's memory")
storage_at = required("torch._C:_construct_storage_from_data_pointer", "index several tensors at once")
below_autograd = private("torch._C:_AutoDispatchBelowAutograd", torch.no_grad)
increment_version = private("torch._C:_increment_version", torch.autograd.graph.increment_version)
is_alias_of = private("torch._C:_is_alias_of", _same_storage)
is_lazy_zero = private("torch:Tensor._is_zerotensor", _unallocated)
make_subclass = private("torch:Tensor._make_subclass", lambda kind, tensor: tensor.detach().as_subclass(kind))
slice_storage = private("torch._C:StorageBase.__getitem__", torch.UntypedStorage.__getitem__)
zero_each = private("torch:_foreach_zero_", _zero_each)
raw_stream = private("torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)

_REBUILDERS = {version: private(f"torch._utils:_rebuild_tensor_v{version}", None) for version in (2, 3)}


def rebuilder(version: int) -> Callable[..., Any]:
    """The function that a torch file names for each tensor."""
    if _REBUILDERS[version] is None:
        raise changed(f"torch._utils._rebuild_tensor_v{version}", "write a torch file (safetensors needs none)")
    return _REBUILDERS[version]
