"""The model that an average is kept of, and which of its tensors continue which after it has been changed."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..memory.layout import Layout, describe, is_computed, plain_name
from ..memory.modules import Contents, never
from ..memory.operand import Borrowed, table_of
from ..recent import cached_property
from .kinds import owner_of


class Live(Borrowed):
    """A module's state dict, without frozen quantized weights. It looks at the module on first use."""

    def __init__(self, module: nn.Module, lenient: bool = False) -> None:
        """`lenient` also leaves out trainable tensors that cannot be read, such as lazy ones."""
        self.module, self.lenient, self.watchers = module, lenient, []
        self.layout, self.objects, self.guard = Layout.of(()), (), never()
        self.table = table_of(self.layout, (), self.guard)

    def _reads(self, name: str, tensor: Tensor, buffer: bool) -> bool:
        if not (buffer or tensor.requires_grad or is_computed(tensor.dtype)):
            return False
        if self.lenient or (type(tensor) is not nn.Parameter and not tensor.requires_grad):
            try:
                describe(name, tensor)
            except (TypeError, ValueError) as error:
                return not self.lenient and isinstance(error, ValueError)
        return True

    def rebind(self) -> None:
        contents = Contents(self.module)
        self.named = {n: t for n, t in contents.named.items() if self._reads(n, t, n in contents.buffers)}
        self.skipped = {name: tensor for name, tensor in contents.named.items() if name not in self.named}
        self.buffer_names, self.guard = frozenset(contents.buffers), contents.guard
        self.packed = contents.packed
        vars(self).pop("registries", None)
        super().rebind()

    @cached_property
    def registries(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each submodule's dicts of tensors, with what they hold."""
        own = (registry for module in self.module.modules() for registry in (module._parameters, module._buffers))
        return [(registry, dict(registry)) for registry in own if isinstance(registry, dict) and registry]


def pinned_part(model: Borrowed, indices: tuple[int, ...]) -> Borrowed:
    """These tensors of a model, whatever becomes of their names."""
    part = Borrowed.subset(model, indices)
    if model.watchers:
        part.watchers = model.watchers
        part.rebind()
    return part


class Changed(Exception):
    """The model no longer has the tensors that a `Held` was made of, or they have moved."""


class Held(Borrowed):
    """Part of a model as it is now. A call on it raises `Changed` where another operand would pair by name again."""

    def __init__(self, part: Borrowed, guard: Any) -> None:
        self.layout, self.objects, self.named = part.layout, part.objects, part.named
        self.table = table_of(self.layout, self.objects, guard)
        self.table.refresh()

    def rebind(self) -> None:
        raise Changed


class Lineage(NamedTuple):
    """A model's tensors and the modules that hold them, by name, at one moment."""

    tensors: dict[str, Tensor]
    owners: dict[str, Any]

    @classmethod
    def of(cls, model: Borrowed) -> Lineage:
        module = getattr(model, "module", None)
        return cls(
            dict(model.named), {name: module if module is None else owner_of(module, name) for name in model.named}
        )

    def _place(self, name: str) -> tuple[int, str]:
        return id(self.owners[name]), name.rpartition(".")[2] if self.owners[name] is not None else name

    def predecessors(self, old: Lineage) -> dict[str, str]:
        """For each name, that of the old tensor that it continues, if any.

        That is the same tensor; or else the one that its module had in its place; or else the one that had its name.
        A tensor or module that has moved elsewhere leaves nothing to the one that comes after it.
        """
        by_tensor = {id(tensor): name for name, tensor in reversed(old.tensors.items())}
        by_place = {old._place(name): name for name in old.tensors}
        by_name = {plain_name(name): name for name in old.tensors} | {name: name for name in old.tensors}
        places = {self._place(name): id(tensor) for name, tensor in self.tensors.items()}
        stayed = {id(tensor) for name, tensor in old.tensors.items() if places.get(old._place(name)) == id(tensor)}
        moved = set(places.values()) - stayed
        found = {}
        for name, tensor in self.tensors.items():
            if id(tensor) in by_tensor:
                found[name] = by_tensor[id(tensor)]
                continue
            earlier = by_place.get(self._place(name))
            if earlier is None:
                earlier = by_name.get(name, by_name.get(plain_name(name)))
                if earlier is None or old._place(earlier) in places:
                    continue
            if id(old.tensors[earlier]) not in moved:
                found[name] = earlier
        return found


def carried_block(average: Tensor, old: Tensor, new: Tensor, owner: Any) -> tuple[slice, ...] | None:
    """The elements of a resized weight that are still those that `average` is of: the leading ones, or none."""
    if average.ndim != new.ndim:
        return None
    block = tuple(slice(min(sizes)) for sizes in zip(average.shape, new.shape))
    if old is new and (isinstance(owner, nn.Embedding) or average[block].shape == average.shape):
        return block
    # A copy lies nearer to its original than zero does. An unrelated weight, or other rows of it, lie further.
    now = new.detach()[block].float()
    before = (old.detach() if old.shape == average.shape and not old.is_meta else average)[block].to(now)
    return block if torch.dist(now, before) <= 0.7 * before.norm() else None
