"""The tensors that users get over a live model's memory. They tell autograd about writes that it would not see."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..compat.tensors import as_plain_tensors, below_autograd, increment_version, is_alias_of
from .order import Ordered, in_one_order

# These read no values, so they work on an alias that has gone stale.
_METADATA = frozenset(
    {"__get__", "size", "dim", "numel", "stride", "data_ptr", "element_size", "untyped_storage", "__len__"}
)
_UNCHANGED = contextlib.nullcontext()
_CONSTANTS = frozenset({int, float, bool, str, slice, type(None), type(...)})
_PLAIN = _CONSTANTS | {Tensor, torch.nn.Parameter}
_AUGMENTED = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__itruediv__": "div_"}


def normal_mode() -> contextlib.AbstractContextManager[Any]:
    """A block outside inference mode, for tensors that outlive the call. Switching modes costs a microsecond."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _UNCHANGED


def announce(written: list[Tensor]) -> None:
    """Tells autograd and autocast of a write that torch did not see."""
    increment_version(written)
    torch.clear_autocast_cache()


class Link:
    """What an Alias, and every view of it, stands for."""

    buffers: Sequence[Tensor] = ()  # the allocations that its memory is a slice of
    rounder: Any = None  # for 16-bit tensors; see vectors/rounding.py

    def verify(self) -> None:
        """Raises if the memory is no longer the model's."""

    def followed(self) -> None:
        """Its tensors have moved along with the parameter that they are views of."""

    def watchers(self) -> list[Tensor]:
        """The tensors over the same memory that have other version counters."""
        return []

    def written(self) -> None:
        announce(self.watchers())


class _Kind(NamedTuple):
    """How a torch function treats its tensors."""

    name: str
    function: Callable[..., Any]
    reads: bool
    in_place: bool
    collective: bool  # these write without counting a version
    linked: bool  # whether a view that it returns is an Alias too


@functools.lru_cache(maxsize=1024)
def _kind(function: Any) -> _Kind:
    name = getattr(function, "__name__", "")
    if name == "__set__" and function.__self__.__name__ == "data":
        return _Kind("copy_", lambda target, source: target.detach().copy_(source), True, True, False, False)
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "grad_", "detach_")))
    collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
    # A linked `_base` would have a `_base` in turn, without end.
    linked = function not in torch.overrides.get_default_nowrap_functions()
    return _Kind(name, function, name not in _METADATA, in_place, collective, linked)


def _find_aliases(items: Iterable[Any], found: list[Alias]) -> list[Alias]:
    for item in items:
        if type(item) is Alias:
            found.append(item)
        elif type(item) in (tuple, list):
            _find_aliases(item, found)
    return found


@untraced
class Alias(Ordered):
    """Computes, prints, saves and copies as a plain tensor. Only views of it are Aliases too."""

    link = Link()
    kept = False  # whether this very object is handed out again

    @classmethod
    def of(cls, tensor: Tensor, link: Link, kept: bool = False) -> Alias:
        if (inference := tensor.is_inference()) == torch.is_inference_mode_enabled():
            alias = tensor.as_subclass(cls)
        else:
            with torch.inference_mode(inference):
                alias = tensor.as_subclass(cls)
        alias.link, alias.kept = link, kept
        return alias

    @classmethod
    def made(cls, tensor: Any, link: Link) -> Alias:
        """The same for a plain tensor that nobody else has yet, which itself becomes the Alias."""
        tensor.__class__, tensor.link = cls, link
        return tensor

    def plain(self) -> Tensor:
        self.link.verify()
        return super().plain()

    def __getitem__(self, key: Any) -> Any:
        if self.tag is not None or not _are_plain((key,)):
            return Tensor.__getitem__(self, key)
        (link := self.link).verify()
        with as_plain_tensors():
            picked = link.rounder.gather(self, key) if link.rounder else Tensor.__getitem__(self, key)
            return Alias.made(picked, link) if type(picked) is Tensor and is_alias_of(picked, self) else picked

    def record_stream(self, stream: Any) -> None:
        """Torch passes over a slice of an allocation, so the allocation itself is recorded too."""
        for tensor in (plain := self.plain(), *self.link.buffers):
            if tensor.device == plain.device:
                tensor.record_stream(stream)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("That would cut this tensor off from the model. Do it to the model, or to a clone().")

    set_ = resize_ = resize_as_ = share_memory_ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, ordered = _kind(function), Ordered in types
        aliases = _find_aliases((*args, *kwargs.values()) if kwargs else args, [])
        for alias in aliases if kind.reads else ():
            alias.link.verify()
            ordered = ordered or alias.tag is not None
        with as_plain_tensors():
            if ordered or (kind.name == "__get__" and kind.linked and aliases[0].tag is not None):
                return in_one_order(kind.name, functools.partial(_run, kind, aliases), args, kwargs or {})
            return _run(kind, aliases, args, kwargs or {})


def _run(kind: _Kind, aliases: list[Alias], args: Any, kwargs: dict[str, Any]) -> Any:
    name, function, _, in_place, collective, linked = kind
    if aliases and (rounder := aliases[-1 if "out" in kwargs else 0].link.rounder) is not None:
        function = rounder.replacing(name, function, args, kwargs)
    if in_place and args and type(args[0]) is Alias and not args[0].requires_grad:
        # `flat.tensor -= x` must not hang the graph of every x on the one tensor that is kept.
        with below_autograd():
            result = function(*args, **kwargs)
        args[0].link.written()
        return result
    versions = [None if alias.is_inference() else alias._version for alias in aliases]
    result = function(*args, **kwargs)
    for alias, version in zip(aliases, versions):
        if collective or (in_place if version is None else alias._version != version):
            alias.link.written()
    if not linked:
        return result
    if type(result) in (tuple, list):
        return type(result)(_linked(item, aliases) for item in result)
    return _linked(result, aliases)


def _linked(result: Any, aliases: list[Alias]) -> Any:
    if type(result) is Tensor:
        for alias in aliases:
            if is_alias_of(result, alias):
                return Alias.of(result, alias.link)
    return result


def _are_plain(items: Iterable[Any]) -> bool:
    """Whether these arguments need no more than the check that it makes of each Alias."""
    for item in items:
        if (kind := type(item)) is Alias and item.tag is None:
            item.link.verify()
        elif kind not in _PLAIN and not (kind is tuple and _are_plain(item)):
            return False
    return True


def _writer(method: str, name: str) -> Callable[..., Any]:
    """An in-place method that goes round `__torch_function__`, which takes several times as long as a small write."""
    inherited, function = getattr(Tensor, method), getattr(Tensor, name)

    @untraced
    def write(self: Alias, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        constant = not given or _CONSTANTS.issuperset(map(type, given))
        if self.tag is None and (constant or _are_plain(given)):
            (link := self.link).verify()
            with as_plain_tensors():
                if not self.requires_grad:
                    run = link.rounder.replacing(name, function, (self, *args), kwargs) if link.rounder else function
                    if constant:
                        result = run(self, *args, **kwargs)
                    else:
                        with below_autograd():
                            result = run(self, *args, **kwargs)
                    link.written()
                    return result
        return inherited(self, *args, **kwargs)

    write.__name__, write.__doc__ = method, inherited.__doc__
    return write


def _reshaper(name: str) -> Callable[..., Any]:
    def reshape(self: Alias, *args: Any, **kwargs: Any) -> Any:
        if self.kept:
            raise RuntimeError(f"{name} would change the shape for every later use of this tensor. Use {name[:-1]}.")
        return getattr(Tensor, name)(self, *args, **kwargs)

    return reshape


for _name in ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"):
    setattr(Alias, _name, _reshaper(_name))
for _name in (*_AUGMENTED, "__setitem__", *(each for each in dir(Tensor) if each[0] != "_" and each[-1] == "_")):
    if _name not in vars(Alias) and _kind(getattr(Tensor, _AUGMENTED.get(_name, _name))).in_place:
        setattr(Alias, _name, _writer(_name, _AUGMENTED.get(_name, _name)))
