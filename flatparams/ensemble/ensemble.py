"""Several live models of one architecture, as the rows of one buffer."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from ..averaging.average import WEIGHTED_MEAN, mean_numbers
from ..averaging.kinds import settling
from ..averaging.sources import checked_weights, complete
from ..averaging.tracked import Tracked
from ..compat.callers import clearing_gradients
from ..compat.dynamo import untraced
from ..compat.layers import NoticesMoves
from ..compat.transforms import transforms_active
from ..execution.routine import Routine
from ..memory import modules
from ..memory.operand import Operand
from ..memory.owned import Owned
from ..model.batching.arguments import Arguments, in_turn
from ..model.params import FlatParams, claimants
from ..model.sharers import one_search
from ..recent import cached_property
from ..tracing.functions import ranked_sum
from ..vectors import arithmetic, coercion
from ..vectors.vector import Vector, like, snapshot_of
from . import rows
from .batched import Batched
from .copying import copy_state
from .members import Members
from .mixture import Mixed, Mixer
from .stacked import Stacked

# A GPU ranks one element's values within a block of threads, and the CPU's sorting network grows as K log^2 K.
MAX_RANKED = 4096


def middle_mean(out: Tensor, members: Tensor, *, cut: int, count: int, nans: int) -> None:
    """out <- the mean of the members' values without the `cut` lowest and highest. NaN ranks highest.

    With more than `nans` of them the result is NaN.
    """
    lost = members.isnan()
    kept = ranked_sum(torch.where(lost, math.inf, members), int(cut), int(count - cut)) / (count - 2 * cut)
    # A sum over all ranks needs no sorting, and reads the members while they are at hand.
    out.copy_(torch.where(ranked_sum(lost, 0, int(count)) > nans, math.nan, kept))


def toward(own: Tensor, other: Tensor, *, weight: float) -> None:
    """A mask's infinities stay where both have them."""
    own.copy_(torch.where(own == other, own, own.lerp(other, weight)))


_TOWARD = Routine(toward, integers_from=1)
_MIDDLE_MEAN = Routine(middle_mean, stack=1, integers_from=1, rounding="nearest")


class _State:
    """All that is derived from the members' tensors. It is dropped when one of those is replaced or moved."""

    def __init__(self, models: nn.ModuleList) -> None:
        self.members = Members(models)
        self.obstacle: str | None = None
        self.batched: Batched | None = None

    @cached_property
    def mixer(self) -> Mixer:
        return Mixer(self.members)


def _as_tensor(shares: Any) -> Tensor:
    """Gradients reach the tensors in a list, such as [t, 1 - t]."""
    if isinstance(shares, Tensor):
        return shares
    if not isinstance(shares, (list, tuple, nn.ParameterList)) or all(type(each) in (int, float) for each in shares):
        return torch.tensor(shares, dtype=torch.float64, device="cpu")
    parts = list(map(_as_tensor, shares))
    like = max(parts, key=lambda part: not part.is_cpu)
    dtype = torch.float64 if like.is_cpu else torch.promote_types(like.dtype, torch.float32)
    return torch.stack([part.to(like.device, dtype).squeeze() for part in parts])


@untraced
class Ensemble(NoticesMoves):
    """K models with the same names and shapes. They stay live models, and their weights become the rows of `tensor`.

    As a module it has `parameters()`, `train()`, `eval()`, `to()` and `state_dict()`. `members` are the models, and
    `ens[k]` is one's FlatParams.

    vectorize: whether a call may run the members together. If not, it runs them one by one.

    >>> ens = fp.Ensemble([torch.nn.Linear(1, 1, bias=False) for _ in range(3)])
    >>> ens.tensor[:, 0] = torch.tensor([1.0, 2.0, 9.0])
    >>> ens(torch.ones(1)).tolist()
    [[1.0], [2.0], [9.0]]
    >>> ens.median()["weight"]
    tensor([[2.]])
    >>> ens.mixed([0.5, 0.5, 0.0])(torch.ones(1)).item()
    1.5
    """

    __module__ = "flatparams"
    _stacked: Stacked | None = None

    def __init__(self, members: Iterable[nn.Module], vectorize: bool = True) -> None:
        coercion.require_several(members, "Ensemble")
        models = tuple(members)
        for index, model in enumerate(models):
            if not isinstance(model, nn.Module):
                raise TypeError(f"Member {index} is a {type(model).__name__}, not a module. fp.average takes those.")
        super().__init__()
        self.members, self.vectorize = nn.ModuleList(models), vectorize
        self._state: _State | None = None
        self._flats: MutableMapping[nn.Module, FlatParams] = {}
        self._rows: rows.Rows | None = None
        self._aliases: tuple[Tensor, ...] = ()
        self._names: tuple[str, ...] = ()
        self._current()
        self.training = models[0].training
        for flat in self:
            flat._packing.released = False
        self._packed()
        claimants.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_state": None, "_flats": {}, "_rows": None, "_aliases": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        claimants.add(self)
        if self._stacked is not None and "_ensemble" in vars(self._stacked):
            self._stacked._follow()

    def _claim(self, wanted: set[int]) -> None:
        """Packs the members if a `flatten` is about to take some of their parameters, given by id."""
        if self._rows is None or self._rows.strayed() is not None:
            # Members that no longer fit together are reported when the ensemble is next used.
            with contextlib.suppress(ValueError, TypeError):
                if not wanted.isdisjoint(map(id, self.members.parameters())):
                    self._packed()

    def _moved(self) -> None:
        """Lets go of the old rows after `to()`, which may have been called to free a GPU."""
        if self._state is None or not self._state.members.holds():
            self._state, self._rows, self._aliases = None, None, ()
            self._flats = weakref.WeakValueDictionary(self._flats)
            if self._stacked is not None:
                self._stacked._follow()

    def _current(self) -> _State:
        state = self._state
        models: Any = self._modules["members"]
        if state is None or state.members.container is not models or not state.members.holds():
            state = self._state = _State(models)
            # A FlatParams keeps the names that it was made with.
            kept = models if state.members.names == self._names else ()
            self._flats = {model: flat for model in kept if (flat := self._flats.get(model)) is not None}
            self._names = state.members.names
        return state

    def _packed(self) -> _State:
        """The state, once the members are in their rows if they can be."""
        state = self._current()
        if state.batched is None and state.obstacle is None:
            flats = list(map(self._flat, state.members.models))
            packings = [flat._packing for flat in flats]
            if self._rows is None or self._rows.packings != packings or self._rows.strayed() is not None:
                self._rows, self._aliases = None, ()
                with one_search():
                    state.obstacle = rows.obstacle(flats)
                    if state.obstacle:
                        return state
                    self._rows = rows.Rows(flats)
                self._aliases, state = self._rows.aliases(), self._current()
            state.batched = Batched(state.members, self._rows)
        return state

    def _in_rows(self) -> Batched:
        state = self._packed()
        if state.batched is None:
            state.obstacle = None
            state = self._packed()
        if state.batched is None:
            raise RuntimeError(f"ens.stacked needs the members' weights in one tensor, and {state.obstacle}.")
        return state.batched

    # The members

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> FlatParams:
        return self._flat(self._current().members.models[operator.index(index)])

    def _flat(self, model: nn.Module) -> FlatParams:
        flat = self._flats.get(model)
        if flat is None:
            flat = self._flats[model] = rows.flat_of(model)
        return flat

    def __setitem__(self, index: int, value: Any) -> None:
        """Copies weights into one member, so `ens[k] += x` and `ens[worst] = ens[best]` work."""
        if value is not (flat := self[index]):
            flat.copy_(value)

    def __iter__(self) -> Iterator[FlatParams]:
        return map(self._flat, self._current().members.models)

    @property
    def names(self) -> tuple[str, ...]:
        """One member's weights, frozen ones too, in the order of the columns of per-layer shares."""
        return self._current().members.names

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """A [K, N] tensor over the weights for each device and dtype. It packs them again if some have moved."""
        self._current().obstacle = None
        if obstacle := self._packed().obstacle:
            raise RuntimeError(f"No one tensor holds the members' weights: {obstacle}. Use ens[k].to_vector().")
        return self._aliases

    tensor: Any = property(
        vars(Vector)["tensor"].fget,
        vars(Vector)["tensor"].fset,
        doc="The [K, N] tensor whose row k is `ens[k].tensor`. Writing to it writes to the members.",
    )

    @property
    def stacked(self) -> Stacked:
        """A module with one [K, ...] parameter for each name, over the members' own memory. Call it as `ens`.

        Gradients land on it. An fp.optim optimizer on it trains each member as a model of its own.

        >>> ens = fp.Ensemble([torch.nn.Linear(1, 1, bias=False) for _ in range(2)])
        >>> _ = ens.tensor.zero_()
        >>> ens.stacked(torch.ones(1)).sum().backward()
        >>> torch.optim.SGD(ens.stacked.parameters(), lr=0.5).step()
        >>> ens.members[1].weight.item()
        -0.5
        """
        if self._stacked is None:
            # Not a child, or every weight would be among the parameters twice.
            vars(self)["_stacked"] = Stacked(self)
        assert self._stacked is not None
        return self._stacked

    def copy_member(self, source: int, target: int, *optimizers: torch.optim.Optimizer | Tracked) -> None:
        """Makes member `target` a copy of `source`: its weights, its buffers and its state in each optimizer.

        An EMA or SWA may stand among the optimizers. One that an optimizer has as `ema=` is copied with it.
        """
        members = self._current().members
        source, target = (range(members.count)[operator.index(index)] for index in (source, target))
        copies = [copy_state(optimizer, members, self._stacked, source, target) for optimizer in optimizers]
        if source != target:
            operands = modules.whole(members.models[target]), members.operands[source]
            arithmetic.COPY.run(operands, arithmetic.NO_NUMBERS)
            for copy in copies:
                copy()

    def lerp_(self, other: Ensemble | Stacked, weight: float) -> Ensemble:
        """Moves each member toward its counterpart in `other`, as a target network is. Buffers follow as in a mean."""
        other = other._ensemble if isinstance(other, Stacked) else other
        if not isinstance(other, Ensemble):
            raise TypeError(f"lerp_ takes another Ensemble; got {type(other).__name__}.")
        if len(other) != len(self):
            raise ValueError(f"This ensemble has {len(self)} members, and the other has {len(other)}.")
        (weight,) = checked_weights([weight], 1)
        target, source = modules.whole(self.members), modules.whole(other.members)
        settle = settling(target, [source])
        _TOWARD.run((target, source), [{"weight": weight}], exact=True)
        if settle:
            settle()
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the members' gradients, and those of `stacked`."""
        super().zero_grad(set_to_none)
        self._clear_stack(set_to_none)

    def _clear_stack(self, set_to_none: bool) -> None:
        if self._stacked is not None:
            # Its own method would raise after `release()`.
            nn.ParameterList(self._stacked._leaves).zero_grad(set_to_none)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """This is all that the `zero_grad` of a module that holds the ensemble calls on it."""
        if self._stacked is not None and (set_to_none := clearing_gradients()) is not None:
            self._clear_stack(set_to_none)
        return super().named_modules(*args, **kwargs)

    def requires_grad_(self, requires_grad: bool = True) -> Ensemble:
        """Freezes or thaws the members, and `stacked`."""
        super().requires_grad_(requires_grad)
        if self._stacked is not None:
            nn.ParameterList(self._stacked._leaves).requires_grad_(requires_grad)
            self._stacked._follow()
        return self

    def release(self) -> None:
        """Gives every member ordinary storage again. All but `tensor` keeps working, and calls run them one by one."""
        for flat in self:
            flat.release()
        self._state, self._rows, self._aliases = None, None, ()

    # Running

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Every member's output, stacked along a new first dimension, leaf by leaf. `fp.each` varies an input."""
        together = self.vectorize and not transforms_active()
        batched = self._packed().batched if together else None
        if batched:
            return batched.call(Arguments(args, kwargs, batched.members.count))
        return in_turn(list(self.members), Arguments(args, kwargs, len(self)))

    def _shares(self, p: Any, members: Members) -> Tensor:
        shares = _as_tensor(p)
        count, names = members.count, len(members.names)
        if shares.shape not in ((count,), (count, names)):
            raise ValueError(
                f"The shares have shape {list(shares.shape)}. Give [{count}], one for each member, "
                f"or [{count}, {names}], one for each member and name."
            )
        shares = shares if shares.is_floating_point() else shares.double()
        # On a GPU, looking would make the host wait.
        if shares.is_cpu and not transforms_active():
            checked_weights(shares if shares.ndim == 1 else shares.detach().sum(1), count)
        return shares

    def mixed(self, p: Any) -> Mixed:
        """The model whose weights are sum(p[k] * member k), as a module. Backward reaches the members and `p`.

        `p` is [K] or [K, len(names)], and is used as given. Each call mixes the weights as they are then.
        """
        self._shares(p, self._current().members)
        return Mixed(functools.partial(self._call_mixed, p), self.members)

    def _call_mixed(self, p: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self._current()
        return state.mixer.call(self._shares(p, state.members), args, kwargs)

    # Combining

    def _combined(self, members: Members, out: Any, write: Callable[[Operand, bool], Any]) -> Any:
        lead = members.operands[0]
        target = Owned.allocate(like(members.layout), lender=lead) if out is None else complete(out, True)
        settle = settling(target, [members.last])
        write(target, not isinstance(out, Vector))
        if settle:
            settle()
        return snapshot_of(target) if out is None else out  # type: ignore[arg-type]

    def _run(self, routine: Routine, members: Members, numbers: list[Any], out: Any) -> Any:
        return self._combined(
            members, out, lambda target, exact: routine.run((target, *members.operands), numbers, exact=exact)
        )

    def average(self, p: Any = None, *, out: Any = None) -> Any:
        """The weights and buffers that `mixed(p)` runs on, or the plain mean, as a Snapshot or in `out`."""
        state = self._current()
        if p is None:
            return self._run(WEIGHTED_MEAN, state.members, mean_numbers(state.members.count, True), out)
        mix = functools.partial(state.mixer.mix, self._shares(p, state.members))
        return self._combined(state.members, out, mix)

    def median(self, *, out: Any = None) -> Any:
        """Each element's median over the members: the midpoint for an even count, and NaN if any member's is."""
        return self._middle_mean((len(self) - 1) // 2, 0, out)

    def trimmed_mean(self, proportion: float = 0.1, *, out: Any = None) -> Any:
        """Each element's mean without its `int(proportion * K)` lowest and highest values. NaN ranks highest."""
        if not 0 <= proportion < 0.5:
            raise ValueError(f"proportion={proportion!r} is cut from each end, so it must be at least 0 and below 0.5.")
        cut = int(proportion * len(self))
        return self._middle_mean(cut, cut, out)

    def _middle_mean(self, cut: int, nans: int, out: Any) -> Any:
        members = self._current().members
        if members.count > MAX_RANKED:
            raise ValueError(f"There are {members.count} members; the limit for ranking them is {MAX_RANKED}.")
        return self._run(_MIDDLE_MEAN, members, [{"cut": cut, "count": members.count, "nans": nans}], out)
