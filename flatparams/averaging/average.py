"""The weighted mean of any number of models, in one pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..execution.routine import Routine
from ..memory.layout import Layout
from ..memory.owned import Owned
from ..tracing.trace import Spread
from ..vectors import coercion
from ..vectors.vector import Vector, like, snapshot_of
from .kinds import require_same_packed, settling, write
from .lora import fit, read_updates
from .sources import checked_weights, combining, destination, lacks_buffers, readable, untied_in


def counted(values: Tensor, weights: Tensor) -> Tensor:
    """A source of weight 0 has no part in a result, even if its run has diverged."""
    return torch.where((weights == 0) & ~values.isfinite(), 0, values)


def weighted_mean(
    out: Tensor,
    sources: Tensor,
    *,
    weights: Tensor | None,
    divisor: float,
    unused: bool,
    power_of_two: bool,
    convex: bool,
    normalized: bool,
) -> None:
    """out <- sum(weights * sources) / divisor, in float64. `unused` says whether some weight is 0."""
    values = sources.double()
    total = (values if weights is None else weights * (counted(values, weights) if unused else values)).sum(0)
    # Dividing takes as long as the sum of eight, and by a power of two, multiplying gives the same.
    mean = total * (1 / divisor) if power_of_two else total / divisor
    # With positive weights and bits to spare, identical values already give that value.
    if normalized and (not convex or out.dtype == torch.float64):
        mean = torch.where((sources != sources[0]).sum(0) == 0, sources[0], mean)
    out.copy_(mean)


def add_source(total: Tensor, common: Tensor, source: Tensor, *, weight: float, first: bool) -> None:
    """`common` keeps the value that every source has had so far, or NaN once they differ."""
    term = weight * source.double() if weight else torch.zeros_like(total)
    total.copy_(term if first else total + term)
    common.copy_(source if first else torch.where(common == source, common, math.nan))


def finish_mean(out: Tensor, total: Tensor, common: Tensor, *, divisor: float, normalized: bool) -> None:
    out.copy_(torch.where(common.isnan(), total / divisor, common) if normalized else total)


ZERO_SUM = "The weights sum to zero, so they cannot be normalized. Pass normalize=False to use them as given."
WEIGHTED_MEAN = Routine(weighted_mean, stack=1, integers_from=1, rounding="nearest")
_ADD_SOURCE = Routine(add_source, integers_from=2, rounding="nearest")
_FINISH_MEAN = Routine(finish_mean, integers_from=1, rounding="nearest")


def _divisor(weights: tuple[float, ...], normalize: bool) -> float:
    total = math.fsum(weights)
    # Weights such as (0.1, 0.2, -0.3) cancel only up to rounding.
    if normalize and abs(total) <= 1e-12 * math.fsum(map(abs, weights)):
        raise ValueError(ZERO_SUM)
    return total if normalize else 1.0


def _shares(weights: tuple[float, ...], normalize: bool) -> Callable[[str], list[float]]:
    return lambda _: [weight / _divisor(weights, normalize) for weight in weights]


@functools.lru_cache(maxsize=64)
def mean_numbers(given: tuple[float, ...] | int, normalize: bool) -> list[Any]:
    """The keywords of `weighted_mean`, for these weights or for this many equal ones."""
    weights = (1.0,) * given if isinstance(given, int) else given
    divisor = _divisor(weights, normalize)
    column = Spread(torch.tensor([weights], dtype=torch.float64, device="cpu"), members=True)
    numbers = {"weights": None if set(weights) == {1} else column, "divisor": divisor, "normalized": normalize}
    numbers |= {"power_of_two": math.frexp(divisor)[0] == 0.5 and divisor >= 1, "convex": min(weights) > 0}
    return [numbers | {"unused": 0 in weights}]


@untraced
def average(
    sources: Iterable[Any], weights: Any = None, *, out: Any = None, normalize: bool = True, lora: str | None = None
) -> Any:
    """The weighted mean of modules, Vectors or state dicts, summed in float64 and rounded once.

    Floating buffers are averaged. Integers, masks, codebooks and quantizers' state are copied from the last source.

    sources: a sequence is read in one pass. An iterator is consumed one at a time, in constant memory.
    weights: one for each source, divided by their sum unless `normalize` is false. Equal by default.
    out: a module, Vector or state dict to write to and return; it may be a source. By default, a new Snapshot.
    lora: needed if there are LoRA factors. "updates" gives the best fit, at the same rank, to the mean of the
        adapters' updates. "factors" averages the factors as any other weight.

    >>> models = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
    >>> for model, value in zip(models, (1, 5)):
    ...     _ = fp.flatten(model).fill_(value)
    >>> fp.average(models, weights=[3, 1])["weight"]
    tensor([[2.]])
    """
    if type(sources) is not list:
        coercion.require_several(sources, "average")
        if isinstance(sources, Iterator):
            return _streamed(sources, weights, out, normalize, lora)
        sources = list(sources)
    if not sources:
        raise ValueError("There is nothing to average: the list of sources is empty.")
    given = None if weights is None else checked_weights(weights, len(sources))
    numbers = mean_numbers(given or len(sources), normalize)
    target, operands, exact = combining(sources, out)
    last = operands[-1].__dict__
    # Looking for tensors that are not averaged takes a tenth of the mean of 8 small models.
    if lora is None and last.get("plain") == last["table"].stamp and last["guard"].holds():
        WEIGHTED_MEAN.run((target, *operands), numbers, exact=exact)
        return out if out is not None else snapshot_of(target)  # type: ignore[arg-type]
    settle = settling(target, operands)
    updates = read_updates(lora, target, operands)
    if settle is None and lora is None and exact and "module" in last and not last.get("packed"):
        last["plain"] = last["table"].stamp
    fitted = updates and fit(target, updates, _shares(given or (1.0,) * len(sources), normalize))
    WEIGHTED_MEAN.run((target, *operands), numbers, exact=exact)
    if settle:
        settle()
    if fitted:
        write(target, fitted)
    return out if out is not None else snapshot_of(target)  # type: ignore[arg-type]


def _entries(lead: Layout, other: Layout) -> tuple[int, ...]:
    return lead.derived(("entries in", other), lambda: tuple(lead.pair(other)))


def _streamed(sources: Iterator[Any], weights: Any, out: Any, normalize: bool, lora: str | None) -> Any:
    """Keeps a float64 sum. Nothing is written to `out` until the last source has been read."""
    given = None if weights is None else checked_weights(weights, None)
    divisor = _divisor(given, normalize) if given else 1.0
    count, updates = 0, []
    packed: dict[str, bytes] = {}
    for count, source in enumerate(sources, 1):
        if given is not None and count > len(given):
            raise ValueError(f"There are {len(given)} weights, and more sources than that.")
        operand = readable(source)
        if count == 1:
            layout, whole, bare = like(operand.check()), not isinstance(source, Vector), False
            total, common = Owned.allocate(like(layout, torch.float64)), Owned.allocate(layout)
        if count == 1 or (lacks_buffers(source) and not bare):
            # As in a list, the first Vector without buffers leaves them out of the result.
            bare, target = lacks_buffers(source), None if out is None else destination(out, [source])
            kept = _entries((target or operand).check(), total.layout)
            if bare and (out is None or isinstance(out, Vector)):
                total, common, whole = total.subset(kept), common.subset(kept), False
        require_same_packed(operand, packed)
        for name, alias in untied_in(total.layout, operand):
            raise ValueError(
                f"{name!r} and {alias!r} are tied in the first source, and differ in a later one. "
                "Pass a list, or yield an untied source first."
            )
        numbers = {"weight": given[count - 1] if given else 1.0, "first": count == 1}
        _ADD_SOURCE.run((total, common, operand), [numbers], exact=whole)
        settle = settling(total, [operand])
        updates += read_updates(lora, target or total, [operand])
        del source, operand
    if not count:
        raise ValueError("There is nothing to average: the iterator of sources is empty.")
    if given is not None and count != len(given):
        raise ValueError(f"There are {len(given)} weights for {count} sources.")
    result = target or Owned.allocate(like(common.layout))
    require_same_packed(result, packed)
    numbers = {"divisor": divisor if given else count, "normalized": normalize}
    fitted = updates and fit(result, updates, _shares(given or (1.0,) * count, normalize))
    _FINISH_MEAN.run((result, total, common), [numbers], exact=whole and not isinstance(out, Vector))
    if settle:
        settle(result)
    if fitted:
        write(result, fitted)
    return out if out is not None else snapshot_of(result)  # type: ignore[arg-type]
