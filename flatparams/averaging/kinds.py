"""How each floating tensor combines, in every average and merge.

Most are quantities, and take the mean. A mask, a quantizer's scale or a codebook is valid only whole, so it comes from
the last source, as integers do. Spectral normalization's vectors are computed again from the combined weight.
"""

from __future__ import annotations

import collections
import hashlib
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat.spectral import spectral_axis, spectral_names
from ..memory.layout import Layout, is_computed, plain_name
from ..memory.operand import Borrowed, Operand
from ..memory.owned import Owned
from ..memory.shards import local
from .spectral import Read, Spectral

# The names of the base classes in torch.ao and in torchao.
_QUANTIZERS = frozenset({"ObserverBase", "FakeQuantizeBase", "AffineQuantizedObserverBase"})
_MASK = re.compile(r"(.*_)?mask")
# A queue has a pointer beside it, and a pruning mask the original weight.
_POINTER, _ORIGINAL = "{}_ptr", "{}_orig"
_BASIS = re.compile(r"(.*\.)?parametrizations\.[^.]+\.\d+\.base")
_CODE_COUNTS = re.compile(r".*cluster_(size|usage)(_ema)?")
_SCALES = re.compile(r"(.*_)?(scales?|scale_inv|zeros|zero_point|absmax|SCB)")
# These are no quantities as buffers. A state dict does not say what is a buffer, and a weight may be named so too.
_WHOLE_BUFFERS = re.compile(r"_?(codebooks?|projection_matrix|step|steps|num_updates)")
_WHOLE = frozenset({"inited", "initted", "initialized", "num_batches_tracked"})


class Outline(NamedTuple):
    """What is known of a tensor without reading it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    buffer: bool = False  # False also if that is not known


class Kinds(NamedTuple):
    """The tensors that are not averaged, besides integers."""

    copied: tuple[str, ...]
    masks: tuple[str, ...]  # named like masks, but perhaps soft: copied if each element is either on or off
    spectral: tuple[Spectral, ...]

    @property
    def reads(self) -> list[str]:
        """The names of all that is needed of the last source."""
        return [*self.copied, *self.masks, *(name for each in self.spectral for name in each.reads)]

    def from_last(self, last: Read) -> list[str]:
        """The names whose result is the last source's tensor."""
        return [*self.copied, *(name for name in self.masks if _is_hard(local(last(name))))]

    def recomputed(self, result: Read, last: Read) -> dict[str, Tensor]:
        """The tensors that follow from the combined weights, which `result` reads. Cast them to the output's dtype."""
        return {name: value for each in self.spectral for name, value in each.vectors(result, last).items()}


def _is_hard(mask: Tensor) -> bool:
    """Whether it multiplies by 0 or 1, or adds 0 or a number that stands for minus infinity."""
    return not mask.is_complex() and bool(((mask == 0) | (mask == 1)).all() | ((mask == 0) | (mask <= -100)).all())


def owner_of(module: Any, name: str) -> Any:
    """The submodule that holds the tensor of this name."""
    for step in name.split(".")[:-1]:
        module = module._modules[step]
    return module


def _is_whole(name: str, entry: Outline, siblings: Mapping[str, Outline], owner: Any) -> bool:
    leaf = name.rpartition(".")[2]
    if owner is not None:
        if leaf in vars(owner).get("not_averaged", getattr(type(owner), "not_averaged", ())):
            return True
        if leaf in owner._parameters and owner._parameters[leaf].requires_grad:
            return False
        if entry.buffer and any(kind.__name__ in _QUANTIZERS for kind in type(owner).__mro__):
            return True
    if leaf in _WHOLE or _BASIS.fullmatch(name) or _POINTER.format(leaf) in siblings:
        return True
    if _MASK.fullmatch(leaf) and _ORIGINAL.format(leaf[:-5]) in siblings:
        return True
    if leaf in ("min_val", "max_val", "histogram"):
        return {"min_val", "max_val"} <= siblings.keys()
    if _SCALES.fullmatch(leaf):
        codes = (siblings.get(key) for key in ("zero_point", "weight", "qweight", "weight_packed"))
        return any(each is not None and _holds_codes(each.dtype) for each in codes)
    return bool(entry.buffer and _WHOLE_BUFFERS.fullmatch(leaf))


def _holds_codes(dtype: torch.dtype) -> bool:
    return not (is_computed(dtype) or dtype.is_complex)


def _spectral(u: str, entries: Mapping[str, Outline], module: Any) -> Spectral | None:
    names = spectral_names(u)
    if names is None or names[1] not in entries or len(entries[u].shape) != 1:
        return None
    weight, v, position = names
    # A parametrization such as weight_norm splits the weight into several tensors.
    weights = tuple(name for name in (weight, *(f"{weight}{at}" for at in range(8))) if name in entries)
    if module is None:
        fits = weights and len(shape := entries[weights[-1]].shape) > 1 and entries[u].shape[0] in shape
        return Spectral(weights[-1:], u, v, None, ()) if fits else None
    if not weights:
        return None
    prefix = weight.rpartition(".")[0]
    earlier = tuple((f"{prefix}.{at}.", owner_of(module, f"{prefix}.{at}.")) for at in range(position))
    return Spectral(weights, u, v, spectral_axis(owner_of(module, u), u.rpartition(".")[2]), earlier)


def classify(entries: Mapping[str, Outline], module: nn.Module | None = None) -> Kinds | None:
    """The kinds of a state dict's tensors, or None if all are averaged. `module` is the one that it is of, if known."""
    families: dict[str, dict[str, Outline]] = collections.defaultdict(dict)
    for name, entry in entries.items():
        prefix, _, leaf = name.rpartition(".")
        families[prefix][leaf] = entry
    codebooks = {prefix for prefix, family in families.items() if any(map(_CODE_COUNTS.fullmatch, family))}
    spectral = tuple(filter(None, (_spectral(name, entries, module) for name in entries)))
    copied, masks = [], []
    for name, entry in entries.items():
        prefix, _, leaf = name.rpartition(".")
        if _holds_codes(entry.dtype):
            continue
        owner = None if module is None else owner_of(module, name)
        trained = owner is not None and leaf in owner._parameters and owner._parameters[leaf].requires_grad
        if _is_whole(name, entry, families[prefix], owner) or (prefix in codebooks and not trained):
            copied.append(name)
        elif _MASK.fullmatch(leaf) and not trained:
            masks.append(name)
    return Kinds(tuple(copied), tuple(masks), spectral) if copied or masks or spectral else None


def module_of(operand: Operand) -> nn.Module | None:
    module = getattr(operand, "module", None)
    return module if module is None or isinstance(module, nn.Module) else module()


def packed_layers(operand: Operand) -> dict[str, nn.Module]:
    """Its module's quantized layers whose weights no kernel can reach, as `quantize_dynamic` makes them."""
    module: Any = module_of(operand)
    return {plain_name(name): module.get_submodule(name) for name in vars(operand).get("packed", ())}


def require_same_packed(operand: Operand, seen: dict[str, bytes]) -> None:
    """Packed layers stay out of a result, which is right only if all models agree on them. It adds to `seen`."""
    operand.check()
    for name, layer in packed_layers(operand).items():
        torch.save(layer.state_dict(), file := io.BytesIO())
        if seen.setdefault(name, digest := hashlib.blake2b(file.getvalue()).digest()) != digest:
            raise ValueError(
                f"The packed, quantized weights of {name!r} differ between the models, and cannot be combined. "
                "Combine the models as they were before quantizing."
            )


def _entries(layout: Layout) -> dict[str, Outline]:
    segments = {name: layout.segments[index] for name, index in layout.positions.items()}
    return {name: Outline(segment.whole_shape, segment.dtype, segment.buffer) for name, segment in segments.items()}


def kinds_of(operand: Operand) -> Kinds | None:
    """By the operand's module if it has one, and else by its names."""
    own = operand.__dict__
    if "module" not in own:
        layout = operand.layout
        return layout.derived("kinds", lambda: (classify(_entries(layout)),))[0]
    known, guard = own.get("kinds"), own.get("guard")
    if known is None or known[0] != operand.table.stamp or guard is None or not guard.holds():
        layout = operand.check()
        known = own["kinds"] = operand.table.stamp, classify(_entries(layout), module_of(operand))
    return known[1]


def reader(*operands: Operand) -> Read:
    """Gives the tensor of a name, in the first of these operands that has it. Writing to that writes to the operand."""
    layouts = [operand.check() for operand in operands]

    def read(name: str) -> Tensor:
        for operand, layout in zip(operands, layouts):
            if (index := layout.find(name)) is not None:
                if isinstance(operand, Owned):
                    return operand.view(index)
                return (operand.objects if isinstance(operand, Borrowed) else operand.tensors())[index].detach()
        raise ValueError(f"An operand has no {name!r}. Is it another architecture?")

    return read


def write(target: Operand, values: Mapping[str, Tensor]) -> None:
    read = reader(target)
    for name, value in values.items():
        with torch.inference_mode(read(name).is_inference()):
            read(name).copy_(value)


def within(kinds: Kinds, layout: Layout) -> Kinds:
    """The part that concerns a result with these names."""

    def present(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if layout.find(name) is not None)

    spectral = tuple(each for each in kinds.spectral if len(present((each.u, each.v))) == 2)
    return Kinds(present(kinds.copied), present(kinds.masks), spectral)


def settling(target: Operand, sources: Sequence[Operand], like: Operand | None = None) -> Callable[..., None] | None:
    """Call this before a routine combines `sources` into `target`, which may be one of them, and its result after.

    It gives None if every tensor is averaged. The result can be given another operand to write to instead.
    `like` tells the kinds. By default that is an operand with a module, or else the last source.
    """
    last = sources[-1]
    if like is None:
        like = last
        if "module" not in last.__dict__:
            like = sources[0] if "module" in sources[0].__dict__ else target if "module" in target.__dict__ else last
    kinds = kinds_of(like)
    if like.__dict__.get("packed"):
        seen: dict[str, bytes] = {}
        for operand in (target, *sources):
            require_same_packed(operand, seen)
    return None if kinds is None else _settler(within(kinds, target.check()), target, reader(last))


def _settler(kinds: Kinds, target: Operand, read: Read) -> Callable[..., None]:
    copied = kinds.from_last(read)
    kept = {name: read(name).clone() for name in kinds.reads}

    def settle(result: Operand = target) -> None:
        write(result, {name: kept[name] for name in copied if result.check().find(name) is not None})
        combined, layout = reader(result), result.layout
        values = within(kinds, layout).recomputed(
            lambda name: kept[name] if layout.find(name) is None else combined(name), kept.__getitem__
        )
        write(result, values)

    return settle
