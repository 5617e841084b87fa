"""FlatParams: the Vector that a live model's parameters are views of."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.dynamo import untraced
from ..compat.tensors import as_plain_tensors
from ..kernels.ir import NARROW
from ..memory.alias import Alias, Link
from ..memory.layout import describe
from ..memory.modules import Contents, ParametersOperand, Skeleton, bones_of, look_up
from ..memory.operand import Borrowed, GradientOperand, Operand
from ..memory.owned import Owned
from ..vectors import arithmetic, coercion
from ..vectors.arithmetic import NO_NUMBERS
from ..vectors.indexing import require_indexable
from ..vectors.rounding import rounding
from ..vectors.vector import Snapshot, Vector, like, snapshot_of, with_buffers
from ..versioning import Format
from . import calling
from .gradient import GradientVector, assign
from .packing import Packing, Window, moving, shared

FORMAT = Format("FlatParams")
# Ensembles. One that was copied or moved packs its members only when it needs to, and `flatten` lets it go first.
claimants: weakref.WeakSet[Any] = weakref.WeakSet()


class _OneParameter(Link):
    """Links a view of one parameter to the name that it was taken by."""

    def __init__(self, operand: Borrowed, name: str, tensor: Tensor) -> None:
        self.operand, self.name, self.tensor, self.address = operand, name, tensor, tensor.data_ptr()

    def verify(self) -> None:
        found = look_up(self.operand, self.name)
        if found is None or found[1] is not self.tensor or self.tensor.data_ptr() != self.address:
            raise RuntimeError(
                f"{self.name!r} has moved since this view of it was taken. Take flat[{self.name!r}] again."
            )

    def followed(self) -> None:
        self.address = self.tensor.data_ptr()

    def watchers(self) -> list[Tensor]:
        operand = self.operand
        found = [self.tensor, *operand.watchers]
        # Parameters that overlap may have version counters of their own.
        for index, _, _ in operand.layout.sharers:
            found.append(operand.objects[index])
        return found


@untraced
class FlatParams(Vector):
    """A model's parameters as one Vector. `fp.flatten` makes one.

    The model is the truth: each operation acts on what the names point to now.

    >>> model = torch.nn.Linear(2, 1)
    >>> flat = fp.flatten(model).fill_(1)
    >>> model(torch.ones(2)).backward()
    >>> flat -= 0.5 * flat.grad
    >>> model.weight.data
    tensor([[0.5000, 0.5000]])
    """

    __module__ = "flatparams"
    _weights: Borrowed
    _whole: Borrowed | None

    def __init__(
        self, weights: Borrowed, covers: bool = False, packing: Packing | None = None, part: Borrowed | None = None
    ) -> None:
        """`part` is for a selection: its weights, and the buffers that go with them."""
        self._weights, self._covers, self._packing = weights, covers, packing or Packing(weights)
        self._whole = None
        self._preserved = weights  # has all of the model's buffers, also in a selection
        if isinstance(weights, ParametersOperand):
            self._preserved = ParametersOperand(weights.module, weights.wanted, True, weights.align)
            self._whole = part or self._preserved
        root = self._packing.operand
        for operand in filter(None, (weights, self._whole, self._preserved)):
            operand.clock, operand.trail, operand.watchers = root.clock, root.trail, root.watchers
        if type(weights) is Borrowed and weights is not root:
            weights.rebind()  # its table still has the watchers that it began with
        self._grad: GradientVector | None = None
        self._aliases: tuple[Any, tuple[Tensor, ...]] = None, ()
        self._spare: list[Snapshot] = []
        self._packing.vectors[id(self)] = self

    def _view(self, operand: Any, index: int) -> Tensor:
        return operand.objects[index].detach()

    def _tested(self, index: int) -> Tensor:
        return self._weights.objects[index]

    def _named(self, name: str) -> Tensor:
        operand = self._weights
        if (found := look_up(operand, name)) is None and self._whole is not None:
            found = look_up(operand := self._whole, name)
        name, tensor = found or self._unknown(name)
        require_indexable(name, tensor)
        link = _OneParameter(operand, name, tensor)
        return Alias.made(tensor.detach(), rounding(link, operand.clock) if tensor.dtype in NARROW else link)

    def _assign_named(self, name: str, value: Any) -> None:
        # After `flat[name] += x`, Python assigns the view to itself.
        if type(value) is Alias and type(link := value.link) is _OneParameter:
            found = look_up(self._weights, name)
            with as_plain_tensors():
                if found and found[1] is link.tensor and value.dtype is link.tensor.dtype and value.is_set_to(found[1]):
                    return
        super()._assign_named(name, value)

    def _memory(self) -> Owned | None:
        packing = self._packing
        return packing.home if self._weights is packing.operand and packing.is_whole() else None

    def _allocations(self) -> list[Tensor | None]:
        home = self._packing.home
        return [*super()._allocations(), *(home.buffers if home else ())]

    def _subset(self, indices: tuple[int, ...]) -> FlatParams:
        whole, names = self._whole, [self._weights.layout.names[index] for index in indices]
        part = None if whole is None else whole.subset(with_buffers(whole.check(), names))
        return FlatParams(self._weights.subset(indices), self._covers, self._packing, part)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """A 1-D tensor over the weights for each device and dtype. It packs them again if some have moved."""
        home, (known, aliases) = self._packing.memory(), self._aliases
        if known is not home:
            own = self._weights is self._packing.operand
            memory = home if own else home.subset(tuple(self._weights.check().pair(home.layout)))
            aliases = Window(self._packing, self._weights, memory).aliases(memory)
            self._aliases = home, aliases
        return aliases

    @property
    def grad(self) -> GradientVector:
        """The Vector over each `p.grad`. Assign None to clear them all, or an operand to set them."""
        if self._grad is None:
            self._grad = GradientVector(GradientOperand(self._weights))
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is None:
            self._weights.check()
            assign(self._weights.objects, itertools.repeat(None))
        elif value is not self._grad:
            self.grad.copy_(value)

    def to_vector(self, differentiable: bool = False) -> Tensor:
        """A copy of the weights as one 1-D tensor. With `differentiable`, gradients flow back to the parameters."""
        if not differentiable:
            return Vector.to_vector(self)
        self._weights.check().require_whole("to_vector", "Use Vectors, such as clone(), or state_dict().")
        return self._tagged(torch.cat(list(map(torch.flatten, self._weights.objects))))

    def call(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model on the weights in a 1-D tensor in `to_vector` order: differentiably, under torch.func too.

        Given [K, N] rows, it runs all K at once and stacks their outputs. `fp.each` gives each row its own input.

        >>> flat = fp.flatten(torch.nn.Linear(2, 1))
        >>> torch.func.grad(lambda weights: flat.call(weights, torch.tensor([3.0, 4.0]))[0])(flat.to_vector())
        tensor([3., 4., 1.])
        """
        self._weights.check().require_whole("call")
        return calling.call(self._weights, tensor, args, kwargs)

    def snapshot(self, out: Snapshot | None = None, device: Any = None) -> Snapshot:
        """A copy of the weights and the model's persistent buffers, in `out` or in new memory on `device`."""
        operand = self._whole or self._weights
        if out is None:
            out = snapshot_of(Owned.allocate(like(operand.check(), device=device, pinned=True), lender=operand))
        elif type(out) is not Snapshot or device is not None:
            raise TypeError("snapshot takes either out=, an earlier Snapshot, or device=.")
        elif (kept := out._whole.layout).tied and len(kept.segments) != len(operand.check().segments):
            kept.require_ties(operand.layout)
        arithmetic.COPY.run((out._whole, operand), NO_NUMBERS, exact=True)
        return out

    def restore(self, snapshot: Any) -> FlatParams:
        """Copies the weights from a Snapshot, a Vector, a module or a state dict, and the buffers if it has them."""
        target, whole = self._weights, self._whole
        source: Operand
        if type(snapshot) is Snapshot:
            source = snapshot._whole
            layout = source.layout
            target = target if source is snapshot._weights else whole or target
        else:
            source = coercion.source(snapshot) if isinstance(snapshot, Vector) else coercion.operand(snapshot, target)
            layout = source.check()
        if layout is not target.layout and whole is not None and target is not whole and _has_buffers(source, whole):
            # By name, since what came from a state dict cannot tell floating buffers from weights.
            target = whole
        arithmetic.COPY.run((target, source), NO_NUMBERS)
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
        operand, spare = self._preserved, self._spare
        layout = like(operand.check())
        # Taken out of the list, so that a block within this one, or in another thread, makes its own.
        kept = spare.pop() if spare else None
        if kept is None or kept._whole.layout is not layout:
            kept = snapshot_of(Owned.allocate(layout))
        arithmetic.COPY.run((kept._whole, operand), NO_NUMBERS)
        named, guard = operand.named, operand.guard
        try:
            yield self
        finally:
            try:
                if isinstance(operand, ParametersOperand) and guard and not guard.holds():
                    operand.own_buffers(named)
                arithmetic.COPY.run((operand, kept._whole), NO_NUMBERS)
            except BaseException:
                self._salvage(kept)
                raise
            self._spare = [kept]

    def _salvage(self, kept: Snapshot) -> None:
        """After Ctrl-C, or if a tensor was added, resized or tied in the block, brings back all that still fits."""
        operand, saved = self._preserved, kept._whole.layout
        shapes = {segment.name: segment.shape for segment in saved.segments}
        tied = {name for name, _ in kept._whole.differing(operand.check().parted(saved))}
        fitting = tuple(
            i for i, s in enumerate(operand.layout.segments) if shapes.get(s.name) == s.shape and s.name not in tied
        )
        part = operand.subset(fitting)
        part.watchers = operand.watchers
        arithmetic.COPY.run((part, kept._whole), NO_NUMBERS)

    def release(self) -> None:
        """Gives the parameters ordinary storage again. Operations keep working, but `tensor` does not."""
        self._packing.release()
        for vector in list(self._packing.vectors.values()):
            vector._spare = []
            for operand in filter(None, (vector._weights, vector._whole, vector.grad._weights)):
                operand.pool.idle.clear()

    def __getstate__(self) -> dict[str, Any]:
        root, weights, whole = self._packing.operand, self._weights, self._whole
        holder: Any = root.named if not isinstance(root, ParametersOperand) else root.module
        return {
            "format": FORMAT.number,
            "holder": holder,
            "keys": _keys(root),
            "selected": None if weights is root else _keys(weights),
            "with_buffers": None if weights is root or whole is None else _keys(whole),
            "covers": self._covers,
            "align": root.align,
            **root.clock.state(),
        }

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        state = reduced[2]
        # torch.save asks for protocol 2, and pickle for 4 or more, which a default torch.load cannot read. That refuses
        # modules too, so for it the model's own dicts of tensors stand in.
        if protocol < 4 and isinstance(state["holder"], nn.Module):
            state["holder"] = bones_of(state["holder"])
        return reduced

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = FORMAT.opened(state)
        holder, align = state["holder"], state["align"]
        holder = Skeleton(holder) if isinstance(holder, tuple) else holder
        packing = shared(Packing(_operand(holder, state["keys"], align)))
        weights, part = (state[key] and _operand(holder, state[key], align) for key in ("selected", "with_buffers"))
        FlatParams.__init__(self, weights or packing.operand, state["covers"], packing, part)
        packing.operand.clock.load(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> FlatParams:
        twin = memo[id(self)] = object.__new__(FlatParams)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def _has_buffers(given: Operand, whole: Borrowed) -> bool:
    """Whether `given` has any of the model's buffers."""
    own, theirs = whole.check(), given.check()
    buffers = (segment for segment in own.segments if segment.buffer)
    return own.derived(("buffers in", theirs), lambda: any(theirs.find(s.name) is not None for s in buffers))


def _operand(holder: nn.Module | dict[str, Tensor], keys: Iterable[str], align: int) -> Borrowed:
    if isinstance(holder, nn.Module):
        return ParametersOperand(holder, keys, align=align)
    weights = Borrowed({})
    weights.named, weights.align = {key: holder[key] for key in keys}, align
    weights.rebind()
    return weights


def _keys(operand: Borrowed) -> list[str]:
    return list(operand.wanted if isinstance(operand, ParametersOperand) else operand.named)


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
    if isinstance(model, nn.Module):
        return FlatParams(_operand(model, chosen, align), buffers)
    weights = _operand(named, chosen, align)
    return FlatParams(weights, packing=Packing(weights, [p for name, p in named.items() if name not in chosen]))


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
    with moving:
        flat = unpacked(model, frozen, buffers, align)
        if claimants and not shared(flat._packing).is_whole():
            flat._weights.check()
            wanted = set(map(id, flat._weights.objects))
            for claimant in list(claimants):
                claimant._claim(wanted)
        return packed(flat)


def packed(flat: FlatParams) -> FlatParams:
    """Moves the parameters of what `unpacked` returned, and gives the FlatParams that they have already, if any."""
    with moving:
        packing, covers = shared(flat._packing), flat._covers
        packing.pack()
        root = packing.operand
        known = (each for each in list(packing.vectors.values()) if each._weights is root and each._covers == covers)
        found = next(known, None)
        return FlatParams(root, covers, packing) if found is None else found


torch.serialization.add_safe_globals([FlatParams])
