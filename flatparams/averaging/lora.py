"""LoRA adapters. A layer's update is scale * up @ down, so the mean of the factors is not the mean of the updates."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..memory.layout import Layout, plain_name
from ..memory.operand import Operand
from . import kinds

# As peft, loralib, torchtune, kohya and diffusers name them. In a peft model, the adapter's name follows.
_FACTOR = re.compile(
    r"(?P<layer>.*?)(?:^|[._])lora(?P<kind>_embedding|_linear_layer)?[._](?P<side>A|B|a|b|down|up)"
    r"(?:\.(?P<adapter>[^.]+))??(?:\.(?P<leaf>weight|bias))?"
)
_UP = {"A": "B", "a": "b", "down": "up"}
# Adapters whose update is not that product, although they have factors.
_OTHER_FACTORS = {
    "DoRA": r"lora_magnitude_vector|dora_scale",
    "AdaLoRA": r"lora_E",
    "Tucker LoCon": r"lora_mid",
    "LoHa": r"hada_[wt][12]\w*",
    "LoKr": r"lokr_[wt][12]\w*",
}
_OTHER = re.compile("|".join(rf"((?:^|\.)(?:{each})(?:\.|$))" for each in _OTHER_FACTORS.values()))


class Pair(NamedTuple):
    """The names of one layer's factors."""

    layer: str
    adapter: str | None
    down: str
    up: str
    embedding: bool  # then the update is the transpose of the product

    @property
    def alpha(self) -> str:
        """Where kohya keeps the scale times the rank."""
        return f"{self.layer}.alpha" if self.layer else "alpha"

    @property
    def bias(self) -> str:
        return self.up.removesuffix("weight") + "bias"


class Update(NamedTuple):
    """scale * up @ down, and scale * bias. A convolution's kernel axes count as columns."""

    up: Tensor
    down: Tensor
    scale: float | None  # None if it is not known
    bias: Tensor | None = None

    @classmethod
    def of(cls, up: Tensor, down: Tensor, scale: float | None, bias: Tensor | None = None) -> Update:
        """From factors of any dtype, which it copies."""
        up, down = (each.flatten(1).to(torch.float64, copy=True) for each in (up, down))
        return cls(up, down, scale, None if bias is None else bias.to(torch.float64, copy=True))


Updates = Mapping[str, Update]  # by the plain name of the down factor
# Gives each input's factor in a weighted sum for the tensor of a name, or else combines whole tensors under that name.
Factors = Callable[[str], Sequence[float]]
Dense = Callable[[str, Sequence[Tensor]], Tensor]


def is_factor(name: str) -> bool:
    return bool(_FACTOR.fullmatch(name) or _OTHER.search(name))


def pairs_in(shapes: Mapping[str, Sequence[int]]) -> list[Pair]:
    """Raises unless each factor among these tensors belongs to a plain LoRA update."""
    pairs = []
    for name in shapes:
        if other := _OTHER.search(name):
            kind = list(_OTHER_FACTORS)[(other.lastindex or 1) - 1]
            raise ValueError(f"{name!r} belongs to a {kind} adapter, whose update is not that of plain LoRA.")
    for name, shape in shapes.items():
        if (found := _FACTOR.fullmatch(name)) and found["side"] in _UP and found["leaf"] != "bias":
            up = name[: found.start("side")] + _UP[found["side"]] + name[found.end("side") :]
            if up not in shapes:
                continue
            # MLX stores its factors transposed, under these names.
            transposed = found["side"] == "a" and not found["leaf"]
            if transposed or len(shape) < 2 or tuple(shapes[up][1:]) != (shape[0], *[1] * (len(shapes[up]) - 2)):
                raise ValueError(
                    f"{name!r} {tuple(shape)} and {up!r} {tuple(shapes[up])} are not a layer's [rank, in] and "
                    "[out, rank] factors. Grouped convolutions and MLX's adapters are not supported."
                )
            pairs.append(Pair(found["layer"], found["adapter"], name, up, found["kind"] == "_embedding"))
    paired = {name for pair in pairs for name in (pair.down, pair.up, pair.bias)}
    if lone := next((name for name in shapes if name not in paired and is_factor(name)), None):
        raise ValueError(f"{lone!r} comes without the other factor of its update.")
    return pairs


def stacked(updates: Iterable[Update], factors: Iterable[float]) -> Update:
    """Exactly the weighted sum, at the sum of the ranks. Updates that share their down factor count once."""
    downs: list[Tensor] = []
    ups: list[Tensor] = []
    biases = []
    for update, factor in zip(updates, factors):
        weight = factor * (1 if update.scale is None else update.scale)
        if not weight:  # its run may have diverged
            bias = None if update.bias is None else torch.zeros_like(update.bias)
            update = Update(update.up.nan_to_num(0, 0, 0), update.down.nan_to_num(0, 0, 0), 0.0, bias)
        biases += [] if update.bias is None else [weight * update.bias]
        same = next((at for at, down in enumerate(downs) if torch.equal(down, update.down)), None)
        if same is None:
            downs.append(update.down)
            ups.append(weight * update.up)
        else:
            ups[same] = ups[same] + weight * update.up
    return Update(torch.cat(ups, 1), torch.cat(downs), 1.0, torch.stack(biases).sum(0) if biases else None)


def _cut(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The best factors of that rank (Eckart and Young, 1936). Down is orthonormal, so a zero update can still train."""
    if not matrix.isfinite().all():
        raise ValueError("A LoRA factor holds NaN or an infinity. Did a run diverge?")
    left, sizes, right = torch.linalg.svd(matrix, full_matrices=False)
    spare = max(0, rank - len(sizes))
    pad = torch.nn.functional.pad
    return pad(left[:, :rank] * sizes[:rank], (0, spare)), pad(right[:rank], (0, 0, 0, spare))


def at_rank(update: Update, rank: int) -> Update:
    """The best fit in the Frobenius norm, found without forming the product."""
    if len(update.down) == rank:
        return update
    (left, tall), (right, wide) = torch.linalg.qr(update.up), torch.linalg.qr(update.down.T)
    up, down = _cut(tall @ wide.T, rank)
    return update._replace(up=left @ up, down=down @ right.T)


# Models and state dicts in memory


def _first_factor(layout: Layout) -> str:
    return layout.derived("LoRA factor", lambda: next(filter(is_factor, layout.positions), ""))


def _fits(mode: str | None, layout: Layout) -> bool:
    """Whether there are updates to fit. Raises if there are factors and no mode."""
    if mode not in (None, "factors", "updates"):
        raise ValueError(f'lora takes "updates" or "factors"; got {mode!r}.')
    if mode == "factors" or not _first_factor(layout):
        return False
    if mode is None:
        raise ValueError(
            f"{_first_factor(layout)!r} is a factor of a LoRA adapter, and combining factors does not combine their "
            'updates. Pass lora="updates" for the best fit to the combined update at the same rank, or '
            'lora="factors" to treat them as any other weight, which suits checkpoints of one run.'
        )
    return True


def _pairs(layout: Layout) -> list[Pair]:
    shapes = {name: layout.segments[index].whole_shape for name, index in layout.positions.items()}
    if any(layout.segments[layout.positions[name]].shard for name in shapes if is_factor(name)):
        layout.require_whole('lora="updates"')
    try:
        return pairs_in(shapes)
    except ValueError as error:
        raise ValueError(f'{error} lora="updates" cannot fit it; lora="factors" treats it as any weight.') from None


def _module_scale(operand: Operand, pair: Pair, rank: int) -> float | None:
    if (module := kinds.module_of(operand)) is None:
        return None
    layer: Any = module
    for step in filter(None, pair.layer.split(".")):
        layer = layer._modules.get(step, layer)
    own = vars(layer)
    if own.get("merged_adapters") or own.get("merged") is True:
        raise ValueError(f"The adapter of {pair.layer!r} is merged into its weight. Call unmerge_adapter() first.")
    if own.get("num_experts", 1) > 1 or pair.adapter in own.get("lora_variant", ()):
        raise ValueError(
            f'{pair.layer!r} has a variant of LoRA, or one for each expert, which lora="updates" cannot fit.'
        )
    scale = own.get("scaling", own["alpha"] / rank if isinstance(own.get("alpha"), numbers.Real) else None)
    scale = scale.get(pair.adapter) if isinstance(scale, Mapping) else scale
    return None if scale is None else float(scale)


def updates_of(mode: str | None, operand: Operand) -> Updates:
    """Copies of the updates that are to be fitted, if any."""
    layout = operand.check()
    if not _fits(mode, layout):
        return {}
    read = kinds.reader(operand)

    def update(pair: Pair) -> Update:
        rank, has = len(read(pair.down)), layout.positions.__contains__
        scale = float(read(pair.alpha)) / rank if has(pair.alpha) else _module_scale(operand, pair, rank)
        return Update.of(read(pair.up), read(pair.down), scale, read(pair.bias) if has(pair.bias) else None)

    return {plain_name(pair.down): update(pair) for pair in _pairs(layout)}


def _combined(name: str, updates: Sequence[Update], rank: int, factors: Factors | None, dense: Dense | None) -> Update:
    if dense is None:
        assert factors
        return at_rank(stacked(updates, factors(name)), rank)
    scales = [each.scale or 0.0 for each in updates]
    matrix = dense(name, [scale * each.up @ each.down for each, scale in zip(updates, scales)])
    biases = [scale * each.bias for each, scale in zip(updates, scales) if each.bias is not None]
    return Update(*_cut(matrix, rank), 1.0, dense(name, biases) if biases else None)


def fit(
    target: Operand,
    inputs: Sequence[Updates],
    factors: Factors | None = None,
    dense: Dense | None = None,
    lead: int = 0,
) -> dict[str, Tensor]:
    """The values for the target's factors, to write once the other tensors are combined.

    A target or an input that does not know its scale has that of the first to know, from input `lead` on.
    """
    layout, values = target.check(), dict[str, Tensor]()
    read = kinds.reader(target)
    for pair in _pairs(layout) if any(inputs) else ():
        if not all(plain_name(pair.down) in each for each in inputs):
            raise ValueError(f"Only some of the models have {pair.down!r}. Are they different architectures?")
        up, down = read(pair.up), read(pair.down)
        updates = [each[plain_name(pair.down)] for each in inputs]
        # kohya's modules keep their scale beside their alpha, and do not read that again.
        has_alpha, in_module = pair.alpha in layout.positions, kinds.module_of(target) is not None
        own = float(read(pair.alpha)) / len(down) if has_alpha and in_module else _module_scale(target, pair, len(down))
        scale = next(
            each for each in (own, *(u.scale for u in updates[lead:] + updates[:lead]), 1.0) if each is not None
        )
        if not scale:
            raise ValueError(f"{pair.layer!r} has a scale of 0 in the result, so no factors can give its update.")
        updates = [_beside(each, down, scale) for each in updates]
        fitted = _combined(pair.down, updates, len(down), factors, dense)
        values |= {pair.up: (fitted.up / scale).view(up.shape), pair.down: fitted.down.reshape(down.shape)}
        if pair.bias in layout.positions and fitted.bias is not None:
            values[pair.bias] = fitted.bias / scale
        if has_alpha:
            # In float32, a whole number is whole again.
            values[pair.alpha] = torch.tensor(scale * len(down), dtype=torch.float32, device="cpu")
    return values


def _beside(update: Update, tensor: Tensor, scale: float) -> Update:
    up, down, bias = (
        None if each is None else each.to(tensor.device) for each in (update.up, update.down, update.bias)
    )
    return Update(up, down, scale if update.scale is None else update.scale, bias)  # type: ignore[arg-type]


def read_updates(mode: str | None, target: Operand, operands: Sequence[Operand]) -> list[Updates]:
    """Each operand's updates, or nothing if the target has none to fit.

    Call it after `kinds.settling`, which brings the last operand's layout up to date.
    """
    if (mode is None and not _first_factor(operands[-1].layout)) or not _fits(mode, target.check()):
        return []
    for operand in operands:
        target.layout.pair(operand.check())
    return [updates_of(mode, operand) for operand in operands]
