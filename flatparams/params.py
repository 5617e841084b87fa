"""FlatParams: the Vector that a live model's parameters are views of."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import arithmetic, coercion, stored
from .alias import Alias, Link
from .dynamo import untraced
from .layout import describe, local
from .modules import Contents, Named
from .operand import Clock, Gradients, Listed, Operand, Owned
from .packing import PackedGradients, Packing, Window, owner_of
from .vector import Snapshot, Vector, like, snapshot_of

_NO_NUMBERS: list[Any] = [{}]


class _NewGradient(Link):
    """Makes zeros that stand for a missing gradient the parameter's gradient when they are written."""

    def __init__(self, parameter: Tensor, zeros: Tensor) -> None:
        self.parameter, self.zeros = parameter, zeros

    def written(self) -> None:
        if self.parameter.grad is None:
            self.parameter.grad = self.zeros


class _OneParameter(Link):
    """Links a view of one parameter to the name that it was taken by."""

    def __init__(self, operand: Listed, index: int) -> None:
        self.operand, self.name = operand, operand.layout.names[index]
        self.tensor, self.address = operand.objects[index], local(operand.objects[index]).data_ptr()

    def verify(self) -> None:
        if local(self.tensor).data_ptr() != self.address:
            raise RuntimeError(
                f"{self.name!r} has moved since this view of it was taken. Take flat[{self.name!r}] again."
            )

    def watchers(self) -> list[Tensor]:
        return [self.tensor, *self.operand.watchers]


@untraced
class Gradient(Vector):
    """`flat.grad`: each parameter's gradient, where autograd left it. A missing one reads as zero."""

    _weights: Gradients

    def __init__(self, gradients: Gradients) -> None:
        self._weights = gradients
        self._packed = PackedGradients(gradients)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Packs the gradients, and makes each existing `p.grad` a view of the result."""
        return self._packed.flat_views()

    def _view(self, operand: Any, index: int) -> Tensor:
        parameter = operand.source.objects[index]
        if parameter.grad is not None:
            return parameter.grad.detach()
        with torch.inference_mode(False):
            zeros = torch.zeros_like(parameter, dtype=parameter.grad_dtype, requires_grad=False)
        return Alias.of(local(zeros), _NewGradient(parameter, zeros))

    def _subset(self, indices: tuple[int, ...]) -> Gradient:
        return Gradient(self._weights.subset(indices))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Vector, ({},), self.clone().__getstate__()


@untraced
class FlatParams(Vector):
    """A model's parameters as one Vector. `fp.flatten` makes one.

    The model is the truth: each operation acts on what the names point to now.
    """

    __module__ = "flatparams"
    _weights: Listed
    _whole: Listed | None

    def __init__(self, weights: Listed, covers: bool = False, packing: Packing | None = None) -> None:
        self._weights, self._covers = weights, covers
        self._whole = Named(weights.module, weights.wanted, True, weights.align) if isinstance(weights, Named) else None
        self._packing = packing or Packing(weights)
        if self._packing.operand is weights:
            self._packing.vector = weakref.ref(self)
            weights.clock = vars(weights).get("clock") or Clock()
        for operand in filter(None, (weights, self._whole)):
            operand.clock, operand.watchers = self._packing.operand.clock, self._packing.operand.watchers
        self._grad: Gradient | None = None
        self._aliases: tuple[Any, tuple[Tensor, ...]] = None, ()
        self._spare: list[Snapshot] = []

    def _home(self) -> Owned | None:
        return self._packing.home

    def _view(self, operand: Any, index: int) -> Tensor:
        with torch.inference_mode(False):
            tensor = local(operand.objects[index].detach())
        return Alias.of(tensor, _OneParameter(operand, index))

    def _subset(self, indices: tuple[int, ...]) -> FlatParams:
        return FlatParams(self._weights.subset(indices), self._covers, self._packing)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """A 1-D tensor over the weights for each device and dtype. It packs them again if some have moved."""
        home = self._packing.memory()
        if self._aliases[0] is not home:
            own = self._weights is self._packing.operand
            memory = home if own else home.subset(tuple(self._weights.check().pair(home.layout)))
            self._aliases = home, Window(self._packing, self._weights, memory).aliases(memory)
        return self._aliases[1]

    @property
    def grad(self) -> Gradient:
        if self._grad is None:
            self._grad = Gradient(Gradients(self._weights))
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is None:
            self._weights.check()
            for parameter in self._weights.objects:
                parameter.grad = None
        elif value is not self._grad:
            self.grad.copy_(value)

    def to_vector(self, differentiable: bool = False) -> Tensor:
        """A copy of the weights as one 1-D tensor. With `differentiable`, gradients flow back to the parameters."""
        if not differentiable:
            return super().to_vector()
        self._weights.check()
        return torch.cat(list(map(torch.flatten, self._weights.objects)))

    def snapshot(self, out: Snapshot | None = None, device: Any = None) -> Snapshot:
        """A copy of the weights and the model's persistent buffers, in `out` or in new memory on `device`."""
        operand = self._whole or self._weights
        if out is None:
            out = snapshot_of(Owned.allocate(like(operand.check(), device=device, pinned=True)))
        elif type(out) is not Snapshot or device is not None:
            raise TypeError("snapshot takes either out=, an earlier Snapshot, or device=.")
        arithmetic.COPY.run((out._whole, operand), _NO_NUMBERS, exact=True)
        return out

    def restore(self, snapshot: Any) -> FlatParams:
        """Copies the weights from a Snapshot, a Vector, a module or a state dict, and the buffers if it has them."""
        if type(snapshot) is Snapshot and self._whole is not None and snapshot._whole is not snapshot._weights:
            operands: tuple[Operand, ...] = self._whole, snapshot._whole
        elif type(snapshot) is Snapshot:
            operands = self._weights, snapshot._weights
        else:
            operands = coercion.gather(self, (snapshot,), covers=True)
        arithmetic.COPY.run(operands, _NO_NUMBERS)
        return self

    @contextmanager
    def preserved(self) -> Iterator[FlatParams]:
        """Brings the weights and buffers back bit for bit when the block ends, also on an exception.

        Its copy is kept for the next block, until `release()`.

        >>> flat = fp.flatten(torch.nn.Linear(2, 1)).fill_(1)
        >>> with flat.preserved():
        ...     flat *= 0
        >>> flat.sum()
        tensor(3.)
        """
        kept = self._keep()
        try:
            yield self
        finally:
            self.restore(kept)
            self._spare = [kept]

    def _keep(self) -> Snapshot:
        spare = self._spare.pop() if self._spare else None
        fits = spare is not None and spare._whole.layout is like((self._whole or self._weights).check(), pinned=True)
        return self.snapshot(spare if fits else None)

    def release(self) -> None:
        """Gives the parameters ordinary storage again. Operations keep working, but `tensor` does not."""
        self._packing.release()
        self._aliases, self._spare = (None, ()), []
        self._weights.watchers.clear()

    def _state(self, holder: Any) -> dict[str, Any]:
        weights = self._weights
        keys = list(weights.wanted if isinstance(weights, Named) else weights.named)
        return {
            "format": stored.FORMAT,
            "holder": holder,
            "keys": keys,
            "covers": self._covers,
            "align": weights.align,
            "tick": weights.clock.ticks,
        }

    def __getstate__(self) -> dict[str, Any]:
        if not isinstance(self._weights, Named):
            return self._state(self._weights.named)
        # A default torch.load refuses modules, so there the model's own dicts of tensors stand in for it.
        # If the model is in the same file, they are unpickled as that model's dicts.
        by_torch = sys._getframe(1).f_globals.get("__name__") == "torch.serialization"
        return self._state(_skeleton(self._weights.module) if by_torch else self._weights.module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored.require_format(state)
        holder = state["holder"]
        weights: Listed
        if isinstance(holder, dict):
            weights = _listed(holder, state["align"])
        else:
            weights = Named(
                _fleshed(holder) if isinstance(holder, tuple) else holder, state["keys"], align=state["align"]
            )
        weights.clock = Clock(state["tick"])
        FlatParams.__init__(self, weights, state["covers"])

    def __deepcopy__(self, memo: dict[int, Any]) -> FlatParams:
        twin = memo[id(self)] = object.__new__(FlatParams)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def _skeleton(module: nn.Module) -> tuple[Any, ...]:
    children = {name: _skeleton(child) for name, child in module._modules.items() if child is not None}
    return module._parameters, module._buffers, sorted(module._non_persistent_buffers_set), children


def _fleshed(skeleton: tuple[Any, ...]) -> nn.Module:
    module = nn.Module()
    module._parameters, module._buffers, transient, children = skeleton
    module._non_persistent_buffers_set.update(transient)
    module._modules.update((name, _fleshed(child)) for name, child in children.items())
    return module


def _listed(named: dict[str, Tensor], align: int) -> Listed:
    weights = Listed({})
    weights.named, weights.align = named, align
    weights.rebind()
    return weights


def named_parameters(source: Iterable[Any]) -> dict[str, Tensor]:
    """Parameters or (name, parameter) pairs as a dict. One without a name is called by its position."""
    if isinstance(source, (Tensor, set, frozenset)) or not isinstance(source, Iterable):
        raise TypeError(f"Expected a module, or an ordered iterable of parameters; got {type(source).__name__}.")
    named: dict[str, Tensor] = {}
    for position, item in enumerate(source.items() if isinstance(source, dict) else source):
        name, parameter = item if isinstance(item, tuple) and len(item) == 2 else (str(position), item)
        if not isinstance(parameter, Tensor):
            raise TypeError(f"Item {name!r} is a {type(parameter).__name__}, not a parameter.")
        if named.setdefault(name, parameter) is not parameter:
            raise ValueError(f"Two parameters are named {name!r}.")
    return named


def unpacked(
    model: nn.Module | Iterable[Any], frozen: bool = False, buffers: bool = False, align: int = 0
) -> FlatParams:
    """A FlatParams that reads the parameters where they lie, until its `tensor` is asked for."""
    if type(align) is not int or align < 0 or align & (align - 1):
        raise ValueError(f"align={align!r} is not a number of bytes that is a power of two.")
    if isinstance(model, nn.Module):
        contents = Contents(model)
        named = {name: tensor for name, tensor in contents.named.items() if name not in contents.buffers}
    elif buffers:
        raise ValueError("buffers=True needs the module, not only its parameters.")
    else:
        named = named_parameters(model)
    chosen = {name: parameter for name, parameter in named.items() if frozen or parameter.requires_grad}
    if not chosen:
        hint = "No parameter requires grad. Pass frozen=True to take frozen ones too."
        raise ValueError(hint if named else "There are no parameters to flatten, frozen=True or not.")
    for name, parameter in chosen.items():
        if describe(name, parameter).dtype.is_complex:
            raise TypeError(
                f"{name!r} is complex. Store it as real, with torch.view_as_real, and view it as complex in forward."
            )
        if not parameter.is_leaf:
            raise ValueError(f"{name!r} is computed from other tensors, so it is not a parameter.")
    return FlatParams(
        Named(model, chosen, align=align) if isinstance(model, nn.Module) else _listed(chosen, align), buffers
    )


@untraced
def flatten(
    model: nn.Module | Iterable[Any], *, frozen: bool = False, buffers: bool = False, align: int = 0
) -> FlatParams:
    """Makes the parameters that require grad views of one buffer, and returns the Vector over them.

    model: a module, or an iterable of parameters or of (name, parameter).
    frozen: take frozen parameters too.
    buffers: let arithmetic cover the model's buffers, as a Snapshot's does.
    align: start each parameter at a multiple of this many bytes, with zeros between.

    >>> model = torch.nn.Linear(2, 1)
    >>> flat = fp.flatten(model)
    >>> flat.tensor[:] = torch.tensor([1.0, 2.0, 3.0])
    >>> model.bias.data
    tensor([3.])
    """
    flat = unpacked(model, frozen, buffers, align)
    weights = flat._weights
    layout = weights.check()
    for owner in filter(None, dict.fromkeys(map(owner_of, weights.objects))):
        old = owner.operand
        same_source = getattr(old, "module", None) is getattr(weights, "module", None) and old.align == align
        same_keys = (
            old.wanted == weights.wanted
            if isinstance(old, Named) and isinstance(weights, Named)
            else old.named.keys() == weights.named.keys()
        )
        if (
            same_source
            and same_keys
            and old.check() is layout
            and list(map(id, old.objects)) == list(map(id, weights.objects))
        ):
            known = owner.vector()
            flat = known if known is not None and known._covers == buffers else FlatParams(old, buffers, owner)
            break
    flat._packing.pack()
    return flat


torch.serialization.add_safe_globals([FlatParams])
