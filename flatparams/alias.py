"""The tensors that users get over a live model's memory. They tell autograd about writes that it would not see."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from .dynamo import untraced

# These read no values, so they work on an alias that has gone stale.
_METADATA = frozenset(
    {"__get__", "size", "dim", "numel", "stride", "data_ptr", "element_size", "untyped_storage", "__len__"}
)
# `_base` and `grad`. A linked `_base` would have a `_base` in turn, without end.
_UNLINKED = torch.overrides.get_default_nowrap_functions()


class Link:
    """What an Alias, and every view of it, stands for."""

    def verify(self) -> None:
        """Raises if the memory is no longer the model's."""

    def watchers(self) -> list[Tensor]:
        """The tensors over the same memory that have other version counters."""
        return []

    def written(self) -> None:
        torch.autograd.graph.increment_version(self.watchers())
        torch.clear_autocast_cache()


def _aliases(items: Any) -> Iterator[Alias]:
    for item in items:
        if isinstance(item, Alias):
            yield item
        elif isinstance(item, (tuple, list)):
            yield from _aliases(item)


@untraced
class Alias(Tensor):
    """Computes, prints, saves and copies as a plain tensor. Only views of it are Aliases too."""

    link = Link()

    @classmethod
    def of(cls, tensor: Tensor, link: Link) -> Alias:
        with torch.inference_mode(False) if not tensor.is_inference() else torch.inference_mode():
            alias = tensor.as_subclass(cls)
        alias.link = link
        return alias

    def plain(self) -> Tensor:
        self.link.verify()
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, spec: str) -> Any:
        return format(self.plain(), spec)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("That would cut this tensor off from the model. Do it to the model, or to a clone().")

    set_ = resize_ = resize_as_ = share_memory_ = _refuse

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.plain().detach().requires_grad_(self.requires_grad), memo)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        aliases = list(_aliases((args, tuple(kwargs.values()))))
        name = getattr(function, "__name__", "")
        if name == "__set__" and function.__self__.__name__ == "data":
            name, function = "copy_", lambda target, source: target.detach().copy_(source)
        for alias in aliases if name not in _METADATA else ():
            alias.link.verify()
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "grad_", "detach_")))
        with torch._C.DisableTorchFunctionSubclass():
            versions = [None if alias.is_inference() else alias._version for alias in aliases]
            if in_place and args and isinstance(args[0], Alias) and not args[0].requires_grad:
                # `flat.tensor -= x` would otherwise hang the graph of every x on the one tensor that is kept.
                with torch.no_grad():
                    result = function(*args, **kwargs)
            else:
                result = function(*args, **kwargs)
            # Collectives write without counting a version.
            collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
            for alias, version in zip(aliases, versions):
                if collective or (in_place if version is None else alias._version != version):
                    alias.link.written()
            if function in _UNLINKED:
                return result
            if type(result) in (tuple, list):
                return type(result)(_linked(item, aliases) for item in result)
            return _linked(result, aliases)


def _linked(result: Any, aliases: list[Alias]) -> Any:
    if type(result) is Tensor:
        for alias in aliases:
            if torch._C._is_alias_of(result, alias):  # type: ignore[attr-defined]
                return Alias.of(result, alias.link)
    return result
