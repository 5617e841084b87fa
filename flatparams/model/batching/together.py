"""Chooses the quickest way to run K sets of weights that gives what running them in turn does."""

from __future__ import annotations

import math
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...compat.recomputation import RECOMPUTED
from ..substitution import Substitution
from .arguments import Arguments, Originals
from .chain import Chain
from .likeness import Likeness
from .mapped import Mapped

# Verdicts for the last two states of the members, so that switching between train() and eval() costs nothing.
_VERDICTS = 2
# The members' convolution kernels are copied into a grouped one. On a CPU, with more of their elements than this for
# each weight of the model, that costs more than K calls: 8 ResNet-50s took 3x longer, and 8 MobileNets 1.7x less.
_KERNELS_PER_WEIGHT = 1 << 16
# With inputs of at most this many elements, large 2-D kernels multiply an image's patches instead. ResNets were then
# 1.0-1.4x quicker together, and with larger inputs up to 1.2x slower.
_SMALL_INPUT = 1 << 15


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _first_call(way: Chain | Mapped, stacks: Sequence[Tensor], arguments: Arguments, inputs: Sequence[Tensor]) -> Any:
    """With the precautions that would cost a small model too much at every call."""
    originals, before = Originals((*arguments.leaves, *inputs)), _random_state()
    try:
        outputs = way.call(stacks, arguments, inputs)
        if isinstance(way, Mapped) and _random_state() != before:
            raise RuntimeError("The members would share what the forward draws from Python or NumPy.")
    except Exception:
        originals.restore()
        raise
    way.tried = True
    return outputs


class Together:
    """The first model's code, on stacks that stand in for its tensors `own`."""

    def __init__(self, models: Sequence[nn.Module], own: Sequence[Tensor]) -> None:
        self.models, self.own = models, own
        self.substitution = Substitution.of(models[0], own)
        weights = [tensor for tensor in own if isinstance(tensor, nn.Parameter)]
        kernels = [weight for weight in weights if weight.is_cpu and weight.ndim > 2]
        self._largest_input = math.inf
        if sum(map(Tensor.numel, kernels)) > _KERNELS_PER_WEIGHT * len(weights):
            self._largest_input = _SMALL_INPUT if all(kernel.ndim == 4 for kernel in kernels) else -1
        self._verdicts: list[tuple[Likeness, list[Chain | Mapped]]] = []

    def _ways(self) -> list[Chain | Mapped]:
        """The quickest first."""
        for verdict, ways in self._verdicts:
            if verdict.guard.holds():
                return ways
        verdict, lead, ways = Likeness(self.models), self.models[0], []
        if verdict.alike:
            ways += filter(None, (Chain.of(lead, self.own), Mapped(lead, self.substitution, verdict)))
        self._verdicts = [(verdict, ways), *self._verdicts[: _VERDICTS - 1]]
        return ways

    def call(
        self, arguments: Arguments, stacks: Callable[[], Sequence[Tensor]], in_turn: Callable[[], Any]
    ) -> tuple[Any, bool]:
        """The outputs, and whether they came from the last `stacks()`, which is called anew for each attempt."""
        small = self._largest_input == math.inf or arguments.numel() <= self._largest_input
        # One member gains nothing, and its gradients can get strides that torch's BatchNorm misreads.
        ways = self._ways() if small and arguments.count > 1 else []
        inputs = arguments.stacks() if ways else None
        if inputs is None:
            return in_turn(), False
        failed, together = [], False
        for way in ways:
            if way.accepts(arguments) and not (way.failures and arguments.kind() in way.failures):
                try:
                    given = stacks(), arguments, inputs
                    outputs, together = way.call(*given) if way.tried else _first_call(way, *given), True
                    break
                except RECOMPUTED:
                    raise
                except Exception:  # if the fault is the caller's, the members raise it again
                    failed.append(way)
        if not together:
            outputs = in_turn()
        for way in failed:
            way.failures, way.tried = way.failures | {arguments.kind()}, False
        return outputs, together
