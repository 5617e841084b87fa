"""`ens.stacked`: one [K, ...] leaf for each name, over the members' own memory."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .. import _runtime
from ..compat.callers import running_ddp, state_is_for_safetensors
from ..compat.dynamo import untraced
from ..compat.transforms import transforms_active
from ..memory.alias import announce, normal_mode
from ..memory.modules import Contents
from ..memory.operand import Borrowed, table_of
from ..model import packing
from ..model.batching.arguments import Arguments
from ..vectors import arithmetic
from . import foreign
from .arrivals import Arrivals
from .batched import Batched
from .members import Members, requires_grad
from .scratch import Stacks

# For each DistributedDataParallel, the stacks that may run in it.
_synchronized = weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]]()


def stack_of(parameter: Tensor) -> Stacked | None:
    owner: Any = packing.owner_of(parameter)
    return owner if isinstance(owner, Stacked) else None


def refuse_stacked(named: Mapping[str, Tensor]) -> None:
    for name in (name for name, parameter in named.items() if stack_of(parameter) is not None):
        raise ValueError(
            f"{name!r} belongs to ens.stacked, whose members this optimizer would treat as one model. "
            "Give the stack an optimizer of its own."
        )


def one_of(parameter: Tensor) -> Tensor:
    """The first member's part of a stacked parameter. Any other is returned as it is."""
    if stack_of(parameter) is None:
        return parameter
    return parameter.detach()[0].requires_grad_(parameter.requires_grad)


def one_member(module: Any) -> Any:
    """The first member of a stack, whose parameters have the same names. Anything else is returned as it is."""
    return module._ensemble.members[0] if isinstance(module, Stacked) else module


def _own_buffers(members: Members) -> Borrowed:
    """The persistent buffers, but for those that some members share."""
    found = {}
    for index, segment in enumerate(members.layout.segments):
        versions = [operand.objects[index] for operand in members.operands]
        if segment.buffer and len(set(map(id, versions))) == members.count:
            found[segment.name] = versions
    return members.listed(found, (tensor for versions in found.values() for tensor in versions))


def _trained(members: Members, index: int) -> bool:
    flags = list(map(requires_grad, members.versions(index)))
    if len(set(flags)) > 1:
        raise ValueError(
            f"{members.names[index]!r} requires grad in member {flags.index(True)} and not in member "
            f"{flags.index(False)}, and in ens.stacked it is one parameter. To hold a member still, give it lr 0."
        )
    return flags[0]


def _assign_mode(module: nn.Module, mode: bool) -> None:
    """Lightning ends a validation by assigning `training` to each module, from the top down."""
    if "_ensemble" in vars(module) and mode != module.training:
        module.train(mode)


class _Holder(nn.Module):
    """Holds one layer's stacked tensors. What runs is that layer of each member, so settings go there."""

    _ensemble: Any
    _path = ""

    def __init__(self, ensemble: Any, path: str = "") -> None:
        super().__init__()
        vars(self).update(_ensemble=ensemble, _path=path)

    def _layers(self) -> nn.ModuleList:
        return nn.ModuleList(member.get_submodule(self._path) for member in self._ensemble.members)

    def _refuse(self, name: str) -> NoReturn:
        raise ValueError(
            f"{name!r} would be no part of the members, which are what ens.stacked runs. "
            "Add, replace, prune or parametrize a layer on each of ens.members."
        )

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._refuse(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name not in self._parameters:
            self._refuse(name)
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) and self._modules.get(name) is not value and name[0] != "_":
            self._refuse(name)
        if name[0] != "_" and not hasattr(type(self), name):
            for layer in self._layers():
                if name in vars(layer):
                    setattr(layer, name, value)
        super().__setattr__(name, value)


class Part(_Holder):
    """A submodule of the stack. Its mode and its hooks are those of the members' layers."""

    training: Any = property(lambda self: self._layers()[0].training, _assign_mode)

    def train(self, mode: bool = True) -> Part:
        self._layers().train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Part:
        for layer in self._layers():
            layer.apply(fn)
        return self


class _Handles(list[Any]):
    def remove(self) -> None:  # type: ignore[override]
        for handle in self:
            handle.remove()


def _on_layers(name: str) -> Callable[..., _Handles]:
    return lambda self, *args, **kwargs: _Handles(getattr(layer, name)(*args, **kwargs) for layer in self._layers())


for _kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
    setattr(Part, f"register_{_kind}_hook", _on_layers(f"register_{_kind}_hook"))


@untraced
class Stacked(_Holder):
    """Has the names of one member. The members are the truth: when they move, its tensors are pointed after them."""

    # What `_link` found. None of it is copied or saved.
    _batched: Any = None
    _table: Any = None
    _arrivals: Any = None
    _leaves: tuple[Tensor, ...] = ()
    _ids = _member_ids = frozenset[int]()
    _views: Mapping[str, Tensor] = {}  # where each name belongs
    _tensors: Mapping[str, Tensor] = {}  # what it has there, which users can point elsewhere
    _blocks: tuple[list[int], Mapping[str, Tensor]] = ([], {})
    _DERIVED = ("_batched", "_table", "_leaves", "_ids", "_member_ids", "_views", "_tensors", "_blocks", "_arrivals")

    def __init__(self, ensemble: Any) -> None:
        super().__init__(ensemble)
        self._flags: dict[str, Any] = {}  # whether the members required grad when they were last looked at
        self._linked()

    def __getstate__(self) -> dict[str, Any]:
        with contextlib.suppress(RuntimeError):
            self._linked()
        return {key: value for key, value in super().__getstate__().items() if key not in self._DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Of it and the ensemble, whichever is restored last links them.
        if "_modules" in vars(self._ensemble):
            self._follow()

    def holds(self, parameter: Tensor) -> bool:
        """As the owner of its parameters, it keeps `flatten` from moving them."""
        return id(parameter) in self._ids

    def _reached_by(self, parameters: Iterable[Tensor]) -> Iterator[Tensor]:
        """The tensors whose versions a write to these must bump."""
        members, written = self._batched.members, set(parameters)
        yield from self._ensemble._rows.matrices
        for index, leaf in enumerate(self._leaves):
            if leaf in written:
                yield from (leaf, *members.versions(index))

    def _follow(self) -> None:
        """Members that no longer fit together are reported when the stack is next used."""
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            self._linked()

    def _in_rows(self) -> Batched:
        try:
            return self._ensemble._in_rows()
        except RuntimeError:
            # `weight_norm` makes a new parameter over a weight's memory, which the old one, kept here, holds in place.
            earlier = self._batched.members.weights if self._batched else ()
            dropped = set(earlier).difference(self._ensemble.parameters())
            if not dropped:
                raise
        with normal_mode():
            for weight in dropped:
                weight.data = weight.data.clone()
        return self._ensemble._in_rows()

    def _linked(self) -> Batched:
        batched = self._in_rows()
        if batched is not self._batched or not self._table.refresh():
            with normal_mode(), torch.no_grad():
                batched = self._link(batched)
        elif _runtime.trained(batched.members.weights) != self._every_flag:
            self._take_flags(batched.members, self._leaves)
        return batched

    def _take_flags(self, members: Members, leaves: Any) -> None:
        """A change of `requires_grad` on the members reaches the stack. One on the stack stays there."""
        flags = {name: _trained(members, index) for index, name in enumerate(members.names)}
        for leaf, (name, flag) in zip(leaves, flags.items()):
            if self._flags.get(name) != flag:
                leaf.requires_grad_(flag)
        self._flags, self._every_flag = flags, _runtime.trained(members.weights)

    def _stack_buffers(self, members: Members) -> None:
        """Moves each buffer's versions side by side."""
        buffers = _own_buffers(members)
        if buffers.table.pointers != self._blocks[0]:
            memory, blocks = Stacks(buffers.layout.segments, members.count).take()
            arithmetic.COPY.run((memory, buffers), arithmetic.NO_NUMBERS)
            for buffer, place in zip(buffers.objects, memory.carve_segments()):
                buffer.data = place
            names = (name.partition(".")[2] for name in buffers.layout.names[:: members.count])
            self._blocks = memory.table.pointers, dict(zip(names, blocks))

    def _link(self, batched: Batched) -> Batched:
        held = Contents(self).named
        # As after `p.data = x` or load_state_dict(assign=True).
        assigned = {name: held[name] for name, view in self._views.items() if name in held}
        assigned = {name: x for name, x in assigned.items() if not _lies_at(x, self._views[name])}
        self._stack_buffers(batched.members)
        batched = self._ensemble._in_rows()
        members, views = batched.members, dict(zip(batched.members.names, batched.stacks)) | dict(self._blocks[1])
        for name in assigned.keys() & views.keys():
            if assigned[name].shape != views[name].shape:
                raise ValueError(
                    f"{name!r} of ens.stacked was given shape {tuple(assigned[name].shape)}, and the members' is "
                    f"{tuple(views[name].shape)}. Change a layer on the members."
                )
        for name in assigned.keys() & views.keys():
            views[name].data.copy_(assigned[name].clone())
            announce(list(members.weights))
        tensors = {name: view.data for name, view in views.items()}
        # Pruning and parametrizations give a parameter another name.
        earlier = self._batched.members if self._batched else members
        renamed = dict(zip(map(id, earlier.weights[:: earlier.count]), earlier.names))
        for name, first in zip(members.names, members.weights[:: members.count]):
            before = renamed.get(id(first), name)
            old = held.get(name if name in held or before in views else before)
            if isinstance(old, nn.Parameter) and old.shape == views[name].shape:
                self._flags[name] = self._flags.get(name, self._flags.get(before))
                tensors[name] = _pointed(old, views[name])
            else:
                tensors[name] = nn.Parameter(tensors[name], requires_grad=False)
                self._flags.pop(name, None)
        leaves = tuple(tensors[name] for name in members.names)
        self._take_flags(members, leaves)
        self._register(members, tensors)
        own = Borrowed(tensors)
        self._table = table_of(own.layout, own.objects, Contents(self).guard)
        self._table.refresh()
        self._batched, self._views = batched, views
        self._tensors, self._leaves, self._ids = tensors, leaves, frozenset(map(id, leaves))
        packing._owners.update(dict.fromkeys(self._ids, self))  # type: ignore[arg-type]
        self._member_ids = frozenset(map(id, members.weights))
        members.watched = (*members.weights, *leaves)
        self._arrivals = self._arrivals or Arrivals()
        self._arrivals.follow(members, leaves)
        foreign.watch(self)
        return batched

    def _register(self, members: Members, tensors: Mapping[str, Tensor]) -> None:
        """Puts each tensor under all its names, in the order of a member's state dict."""
        parts = dict(self.named_modules())
        for part in parts.values():
            for registry in (part._parameters, part._buffers, part._modules):
                registry.clear()
        layout = members.layout
        for name in Contents(members.models[0]).named:
            segment, part = layout.segments[layout.positions[name]], self
            *path, leaf = name.split(".")
            if segment.name in tensors:
                for depth, step in enumerate(path, 1):
                    prefix = ".".join(path[:depth])
                    child = parts.setdefault(prefix, Part(self._ensemble, prefix))
                    part = part._modules.setdefault(step, child)
                (part._buffers if segment.buffer else part._parameters)[leaf] = tensors[segment.name]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        others = None if self._table is None or self._table.refresh() else self._stand_ins()
        batched = self._ensemble._in_rows() if others else self._linked()
        if (ddp := running_ddp()) is not None and self not in _synchronized.setdefault(ddp, weakref.WeakSet()):
            self._require_seen_by(ddp)
        arguments = Arguments(args, kwargs, batched.members.count)
        vectorize = self._ensemble.vectorize and not transforms_active()
        return batched.call_on(others or self._leaves, arguments, vectorize, None if others else self._arrivals)

    def _require_seen_by(self, ddp: nn.Module) -> None:
        if torch.is_grad_enabled() and any(map(requires_grad, self._leaves)):
            reduced = set(map(id, ddp.parameters()))
            if self._ids.isdisjoint(reduced) and not self._member_ids.isdisjoint(reduced):
                raise RuntimeError(
                    "DistributedDataParallel has the members' own parameters, so it would not average the gradients "
                    "of ens.stacked. Let the module that it wraps hold ens.stacked in place of ens."
                )
            _synchronized[ddp].add(self)

    def _stand_ins(self) -> list[Tensor] | None:
        """What `torch.func.functional_call` has put under the weights' names. That must not reach the members."""
        held, names = Contents(self).named, self._ensemble.names
        replaced = {name for name, tensor in self._tensors.items() if held.get(name, tensor) is not tensor}
        for name in replaced.difference(names):
            raise ValueError(f"The buffer {name!r} of ens.stacked was replaced, and a call uses the members' own.")
        return [held[name] for name in names] if replaced else None

    # What a module does to its own tensors, it does to the members

    training: Any = property(lambda self: self._ensemble.training, _assign_mode)

    def train(self, mode: bool = True) -> Stacked:
        self._ensemble.train(mode)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Stacked:
        self._ensemble.requires_grad_(requires_grad)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Stacked:
        self._ensemble.members.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Stacked:
        self._linked()
        self._ensemble._apply(*args, **kwargs)
        return self

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        self._linked()
        return super().named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        self._linked()
        return super().named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._linked()
        state = super().state_dict(*args, **kwargs)
        if not kwargs.get("keep_vars") and state_is_for_safetensors():
            for name in (kwargs.get("prefix", "") + name for name in Contents(self).named):
                if name in state:
                    state[name] = state[name].clone(memory_format=torch.contiguous_format)
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        announce(list(self._linked().members.watched))
        result = super().load_state_dict(*args, **kwargs)
        self._linked()
        return result


def _lies_at(tensor: Tensor, view: Tensor) -> bool:
    return len({(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (tensor, view)}) == 1


def _pointed(parameter: Tensor, view: Tensor) -> Tensor:
    """The same object, which optimizers hold."""
    if not _lies_at(parameter, view):
        gradient, parameter.grad = parameter.grad, None
        parameter.data = view
        parameter.grad = None if gradient is None else gradient.to(view.device, view.dtype)
    return parameter
