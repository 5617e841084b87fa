"""A module's tensors as an operand. It follows names, so it never acts on a tensor that the module has replaced."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from torch import ScriptObject, Tensor, nn

from .. import _runtime
from ..compat import fsdp
from ..compat.heap import instances
from ..compat.layers import transient_buffers
from ..recent import cached_property
from .alias import normal_mode
from .clock import Clock
from .layout import Layout, plain_name
from .operand import Borrowed, table_of

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_CACHE = "_flatparams"


def never() -> _runtime.Guard:
    """A guard that does not hold, for what has not been looked at yet."""
    return _runtime.Guard([], [], bool)


def _is_packed(module: nn.Module) -> bool:
    """Whether it is a quantized layer of torch.ao, whose weights are neither parameters nor buffers."""
    return type(module).__module__.startswith("torch.ao.nn.") and any(
        isinstance(value, ScriptObject) for each in module.modules() for value in vars(each).values()
    )


class Contents:
    """A module's parameters and persistent buffers by name, in state dict order, and a guard on the way to them."""

    def __init__(self, root: nn.Module, watch_root: bool = True) -> None:
        fsdp.reshard(root)
        self.named: dict[str, Tensor] = {}
        self.buffers: set[str] = set()
        self.others: list[Tensor] = []  # buffers that are not persistent
        self.packed: list[str] = []  # the names of quantized layers
        whole, entries, scripted = [], [], []
        pending: list[tuple[str, Any, tuple[nn.Module, ...]]] = [("", root, ())]
        while pending:
            prefix, module, ancestors = pending.pop()
            if isinstance(module._parameters, dict):
                whole += [getattr(module, registry) for registry in _REGISTRIES]
                entries += [(module, _REGISTRIES)] if watch_root or module is not root else []
            else:
                scripted += [
                    (registry, list(map(id, registry.values()))) for registry in (module._parameters, module._buffers)
                ]
            self.named.update((prefix + name, value) for name, value in module._parameters.items() if value is not None)
            for name, value in module._buffers.items():
                if value is not None and name in transient_buffers(module):
                    self.others.append(value)
                elif value is not None:
                    self.named[prefix + name] = value
                    self.buffers.add(prefix + name)
            if _is_packed(module) and not any(map(_is_packed, ancestors)):
                self.packed.append(prefix[:-1])
            ancestors = (*ancestors, module)
            children = [
                (name, child) for name, child in module._modules.items() if child is not None and child not in ancestors
            ]
            pending += [(f"{prefix}{name}.", child, ancestors) for name, child in reversed(children)]

        def same_scripted() -> bool:
            return all(list(map(id, registry.values())) == ids for registry, ids in scripted)

        self.guard = _runtime.Guard(whole, entries, same_scripted if scripted else None)


class _Paths(dict[str, tuple[list[str], str, tuple[str, Tensor]]]):
    """For each name that was asked for: its modules, its last part, and itself with its tensor."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        self.named = named

    def __missing__(self, name: str) -> Any:
        *steps, leaf = name.split(".")
        return self.setdefault(name, (steps, leaf, (name, self.named[name])))


class ParametersOperand(Borrowed):
    """The parameters that `keys` name in a module, and its buffers too if `buffers` is set.

    It looks at the module on first use, since an unpickled module may not be complete before then.
    """

    def __init__(self, module: nn.Module, keys: Iterable[str], buffers: bool = False, align: int = 0) -> None:
        self.module, self.wanted, self.with_buffers, self.align = module, tuple(keys), buffers, align
        self.watchers, self.paths = [], _Paths({})
        self.layout = Layout.of(())
        self.table = table_of(self.layout, (), never())

    def rebind(self) -> None:
        if type(self.module) is Skeleton:
            # The skeleton is kept, since a packing may be known by its id.
            self._skeleton, self.module = self.module, _body(self.module)
        contents = Contents(self.module)
        kept, renamed = set(contents.buffers if self.with_buffers else ()), None
        for name in self.wanted:
            if name not in contents.named:
                # A checkpoint or torch.compile wrapper may have been put around a layer, or taken off.
                renamed = renamed or {plain_name(key): key for key in contents.named}
                if plain_name(name) not in renamed:
                    raise ValueError(
                        f"The model no longer has a parameter {name!r}; it was removed, renamed or reparametrized. "
                        "Call fp.flatten(model) again."
                    )
                name = renamed[plain_name(name)]
            kept.add(name)
        self.named = {name: tensor for name, tensor in contents.named.items() if name in kept}
        self.buffer_names, self.guard = frozenset(contents.buffers), contents.guard
        super().rebind()
        self.paths = _Paths(self.named)

    def own_buffers(self, earlier: dict[str, Tensor]) -> None:
        """Replaces each buffer that was assigned since `earlier` by a copy. It may be the caller's input or output."""
        self.check()
        known = set(map(id, earlier.values()))
        assigned = {name: self.named[name] for name in self.buffer_names if id(self.named[name]) not in known}
        with normal_mode():
            copies = {id(tensor): tensor.detach().clone() for tensor in assigned.values()}
        for name, tensor in assigned.items():
            path, _, leaf = name.rpartition(".")
            self.module.get_submodule(path)._buffers[leaf] = copies[id(tensor)]

    @cached_property
    def clock(self) -> Clock:
        return Clock.of(self.module)

    def subset(self, indices: tuple[int, ...]) -> ParametersOperand:
        return ParametersOperand(self.module, self.keys(indices), align=self.align)


def look_up(operand: Borrowed, name: str) -> tuple[str, Tensor] | None:
    """The operand's own spelling of a name, and the tensor that it points to now.

    It follows that one name through the module, so a loop over all the names takes linear time.
    """
    if not isinstance(operand, ParametersOperand):
        if name in operand.named:
            return name, operand.named[name]
    else:
        try:
            steps, leaf, found = operand.paths[name]
            module: Any = operand.module
            for step in steps:
                module = module._modules[step]
            if (module._parameters if leaf in module._parameters else module._buffers)[leaf] is found[1]:
                return found
        except (AttributeError, KeyError):
            pass
    index = operand.check().find(name)
    if index is None:
        return None
    return name if name in operand.named else operand.layout.names[index], operand.objects[index]


def bones_of(module: nn.Module) -> tuple[Any, ...]:
    """The module's own dicts of tensors, nested as its children are."""
    children = {name: bones_of(child) for name, child in module._modules.items() if child is not None}
    return module._parameters, module._buffers, sorted(transient_buffers(module)), children


class Skeleton(nn.Module):
    """A bare module around what `bones_of` returned."""

    def __init__(self, bones: tuple[Any, ...]) -> None:
        super().__init__()
        parameters, buffers, transient, children = bones
        for name in transient:
            self.register_buffer(name, None, persistent=False)
        self._parameters, self._buffers = parameters, buffers
        self._modules.update((name, Skeleton(child)) for name, child in children.items())


def _body(skeleton: Skeleton) -> nn.Module:
    """The module that was unpickled with the same dicts, if it was in the same file, or else the skeleton.

    A stored skeleton cannot refer to its module, or a default torch.load would refuse it.
    """
    own = vars(skeleton)
    if "found" not in own:
        same = (each for each in instances(nn.Module, skeleton) if vars(each).get("_parameters") is own["_parameters"])
        own["found"] = next((each for each in same if type(each) is not Skeleton), None)
    return skeleton if own["found"] is None else own["found"]


class ModuleOperand(Borrowed):
    """All of a module's state dict. The module keeps it, and it holds the module weakly, so `del model` frees both."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.watchers = []
        self.rebind()

    def rebind(self) -> None:
        module = self.module()
        contents = Contents(module, watch_root=False)
        self.parameters, self.buffers, self.children = (getattr(module, registry) for registry in _REGISTRIES)
        self.named, self.guard, self.packed = contents.named, contents.guard, contents.packed
        integers = (
            name for name, tensor in self.named.items() if not (tensor.is_floating_point() or tensor.is_complex())
        )
        self.buffer_names = frozenset((*contents.buffers, *integers))
        super().rebind()

    @cached_property
    def clock(self) -> Clock:
        return Clock.of(self.module())

    def subset(self, indices: tuple[int, ...]) -> ParametersOperand:
        return ParametersOperand(self.module(), self.keys(indices))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or saved module must not need this library.
        return OrderedDict, ()


def whole(module: nn.Module) -> ModuleOperand:
    attributes = module.__dict__
    cached = attributes.get(_CACHE)
    if (
        type(cached) is ModuleOperand
        and cached.module() is module
        and cached.parameters is attributes["_parameters"]
        and cached.children is attributes["_modules"]
        and cached.buffers is attributes["_buffers"]
    ):
        return cached
    made = attributes[_CACHE] = ModuleOperand(module)
    return made
