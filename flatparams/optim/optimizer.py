"""RuleOptimizer: a rule as a `torch.optim.Optimizer`."""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..averaging.ema import EMA
from ..compat import wrappers
from ..compat.dynamo import untraced
from ..kernels.ir import NARROW
from ..memory.layout import Segment
from ..model.gradient import assign
from ..rules.rule import Rule
from . import coded, loading, options, streams, trial
from .bound import Bound, require_real
from .description import Description
from .following import Followed
from .groups import Globs, known_names, members, unique_names
from .portable import portable
from .stacks.optimizer import adopt
from .stepping import Stepping

_params_of = operator.itemgetter("params")


def _plain(method: Any) -> Any:
    """One of torch's methods without the wrapper that hides it from dynamo, which takes seconds to import."""
    return inspect.unwrap(method)


def _number(value: Any, first: float) -> float:
    """A shared value that began as an integer is saved as one while it is whole."""
    return int(value) if isinstance(first, int) and float(value).is_integer() else float(value)


def _listed(group: Any) -> list[Tensor]:
    """The parameters of a group that torch has not checked yet."""
    if not isinstance(group, dict) or isinstance(group["params"], set):
        return []
    group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    items = (item[1] if isinstance(item, tuple) else item for item in group["params"])
    return [item for item in items if isinstance(item, Tensor)]


@untraced
class RuleOptimizer(Stepping):
    """Steps with `rule(parameter, gradient, *state, **hyperparameters)`, as one kernel over all groups.

    Each argument after the first two is state, zero at first and saved under its name. A default of `fp.state` or
    `fp.shared` declares other kinds. A keyword named `step` receives the parameter's count, from 1.
    A parameter whose gradient is None is skipped.

    params: whatever torch.optim takes, a module, or a FlatParams.
    hyperparameters: the rule's keywords. A {glob: value} dict makes a param group for each value.
    rounding: "stochastic" or "nearest", for 16-bit weights and state.
    state_dtype: by default the parameter's, or float32 if that is 16-bit.
    max_grad_norm: clips across all groups that set it as `clip_grad_norm_` does, and leaves `p.grad` alone.
    skip_nonfinite: a step whose gradient norm is not finite changes nothing, and adds one to `skipped`.
    ema: an EMA, an SWA or a list of them, updated in the same kernel.
    seed: fixes the noise of a rule that draws some.

    >>> def sign_descent(p, g, *, lr=0.5):
    ...     p -= lr * g.sign()
    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = fp.optim.RuleOptimizer([weight], sign_descent)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.data
    tensor([0.5000, 0.5000])
    """

    takes_sparse: ClassVar[bool] = True  # a sparse gradient is read as its dense form
    _kept_with: ClassVar[Mapping[str, str]] = {}  # state that the rule uses only while this hyperparameter is true
    _lone: int | None = None  # its number in `streams`

    def __init__(
        self, params: Any, rule: Any, *, ema: EMA | Sequence[EMA] | None = None, **hyperparameters: Any
    ) -> None:
        self._given_rule = rule
        self._emas = tuple(ema) if isinstance(ema, (list, tuple)) else () if ema is None else (ema,)
        self._partial = wrappers.called_by_zero()
        if self._partial and self._emas:
            raise ValueError(
                "Under ZeroRedundancyOptimizer, ema= would see other ranks' parameters before they arrive. "
                "Call ema.update() after the step."
            )
        self._prepare()
        rule = self.rule
        if rule.vectors < 2 or "step" in self._keys:
            raise TypeError(
                f"rule {rule.__name__!r} must take the parameter, the gradient and its state, then `*` and keywords."
            )
        defaults = options.COMMON | {name: value for name, value in rule.keywords.items() if name != "step"}
        for name in hyperparameters.keys() - defaults.keys() - options.ACCEPTED - self._other_options():
            raise TypeError(f"{type(self).__name__} with rule {rule.__name__!r} has no hyperparameter {name!r}.")
        for name in set(self._description.options) - defaults.keys() - hyperparameters.keys():
            raise TypeError(f"A function in fp.state takes {name!r}, which is no keyword of rule {rule.__name__!r}.")
        self._model, params = Followed.of(params)
        self._constructed = False
        super().__init__(params, defaults | hyperparameters)
        self._constructed = True
        adopt(self)
        self._globs = Globs.of(self.param_groups[0], self.defaults)
        globs = [self._globs, *(Globs.of(group, self.defaults) for group in self.param_groups[1:])]
        self.param_groups[:] = [part for each in zip(self.param_groups, globs) for part in self._split(*each)]
        if len(only := members(self.param_groups)) == 1 and only[0].dtype in NARROW and not known_names(self):
            self._lone = streams.enter_lone()
        EMA.fuse(self._emas, self)

    def _prepare(self) -> None:
        self.rule = self._given_rule if isinstance(self._given_rule, Rule) else Rule(self._given_rule)
        self._description = Description(self.rule, self._delicate_state())
        self._keys, self._shared = self._description.keys, tuple(self.rule.shared)
        self._bound = self._verdict = self._returns = self._experience = None

    # What a subclass may override

    def _other_options(self) -> set[str]:
        """Hyperparameters that it reads itself, not through the rule."""
        return set()

    def _check(self, group: Mapping[str, Any]) -> None:
        options.check_common(group)

    def _delicate_state(self) -> Callable[[Segment, Mapping[str, Any]], Container[str]]:
        """What gives the state that a narrow `state_dtype` would ruin. It must not hold the optimizer."""
        return trial.Trials(self.rule, RuleOptimizer).delicate

    def _restored(self, entry: dict[str, Any], parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
        """A parameter's saved state in the form that the rule keeps, where a namesake's form is another."""
        return entry

    # Groups

    def _names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        return unique_names(parameters, known_names(self))

    def _split(self, group: dict[str, Any], globs: Globs) -> list[dict[str, Any]]:
        """The group as one for each combination of globs, each of them checked."""
        everything = members(self.param_groups)
        parts = globs.split(group, everything, known_names(self))
        for part in parts:
            for name, value in part.items():
                if value is inspect.Parameter.empty:
                    raise TypeError(f"rule {self.rule.__name__!r} needs a value for {name!r}.")
            self._check(part)
        require_real(dict(zip(self._names_of(everything), everything)))
        return parts

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._constructed:
            return _plain(torch.optim.Optimizer.add_param_group)(self, param_group)
        self._model.keep_up(self, claimed := _listed(param_group))
        before = [list(group["params"]) for group in self.param_groups]
        try:
            self._model.release(self, claimed)
            _plain(torch.optim.Optimizer.add_param_group)(self, param_group)
            self.param_groups[-1:] = self._split(param_group, Globs.of(param_group, self.defaults))
        except Exception:
            del self.param_groups[len(before) :]
            for group, parameters in zip(self.param_groups, before):
                group["params"][:] = parameters
            raise

    def _bind(self) -> Bound:
        if not self._model.guard.holds():
            self._model.keep_up(self)
        bound = self._bound
        if (
            bound is None
            or bound.state is not self.state
            or bound.groups is not self.param_groups
            or not bound.guard.holds()
            or bound.layout is not bound.parameters.layout
            or (bound.left_out and bound.wanted_back())
        ):
            if bound is not None:
                bound.forget_resized()
            bound = self._bound = Bound(self)
            self._agree_on_noise(bound)
            if bound.layout.narrow:
                streams.choose(self.param_groups, self._lone)
        return bound

    def _agree_on_noise(self, bound: Bound) -> None:
        """Replicas that each drew a seed from their own generator would drift apart."""
        unseeded = [group for group in self.param_groups if group.get("seed") is None]
        if unseeded and (seed := bound.common_seed()) is not None:
            for group in unseeded:
                group["seed"] = seed

    # Stepping

    def zero_grad(self, set_to_none: bool = True) -> None:
        # Between forward and backward FSDP2 keeps gathered copies under the names, and following would discard them.
        if not (self._bound and self._bound.layout.distributed):
            self._model.keep_up(self)
        if self._bound:
            self._bound.cleared = True
        if not set_to_none:
            return _plain(torch.optim.Optimizer.zero_grad)(self, False)
        parameters = itertools.chain.from_iterable(map(_params_of, self.param_groups))
        assign(parameters, itertools.repeat(None))

    def _create_state(self) -> None:
        """Gives a checkpoint's loader something to fill: all that the rule may keep, as it is before the first step."""
        bound = self._bind()
        trained = [index for index, parameter in enumerate(bound.parameters.objects) if parameter.requires_grad]
        groups = [bound.groups[number] for number in bound.grouping.indices]
        wanted = {
            key: [index for index in trained if key not in self._kept_with or groups[index][self._kept_with[key]]]
            for key in (*bound.keys, "step")
        }
        bound.allocate(wanted, self._initial)

    # Saving

    def state_dict(self) -> dict[str, Any]:
        self._model.keep_up(self)
        self._settle()
        if not self.state and wrappers.stored_keys() is not None:
            self._create_state()
        saved = _plain(torch.optim.Optimizer.state_dict)(self)
        coded.record_shapes(self.param_groups, saved)
        numbers = {key: _number(self.param_groups[0][key], first) for key, first in self.rule.shared.items()}
        if self.skip_nonfinite:
            numbers["skipped"] = int(self.skipped)
        for group in saved["param_groups"]:
            group.update(numbers)
        return portable(saved) if wrappers.called_by_checkpoint() else saved | {loading.ABOUT: loading.about(self)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this optimizer's state dict or its torch.optim namesake's. Nothing changes unless all of it fits."""
        state: dict[Tensor, dict[str, Any]] = {}
        options_added = self.defaults.keys() - self.rule.keywords.keys() - options.ACCEPTED - self._other_options()
        extended = bool(options_added) or type(self).step is not RuleOptimizer.step

        # Torch's loader would cast the state to each parameter's dtype, so it is given the groups alone.
        def set_state_aside(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            loaded, known = loading.load(self, saved, extended), known_names(self)
            state.update(loaded.state)
            self._settle()
            self._skipped = torch.tensor(loaded.skipped, device="cpu")
            moved = any(set(own["params"]) != set(new) for own, new in zip(self.param_groups, loaded.parameters))
            for own, group, parameters in zip(self.param_groups, loaded.groups, loaded.parameters):
                own["params"][:] = parameters
                group.pop("param_names", None)
                if "param_names" in own:
                    group["param_names"] = [known[parameter][0] for parameter in parameters]
            if moved:
                self._globs.find_homes(self.param_groups, known)
            return {**saved, "state": {}, "param_groups": loaded.groups}

        self._model.keep_up(self)
        with (
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True),
        ):
            _plain(torch.optim.Optimizer.load_state_dict)(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own, model = {key: vars(self)[key] for key in ("_given_rule", "_emas", "_constructed")}, self._model
        own["_skipped"] = self.skipped
        own["_model"] = model.module, model.names, model.layers, model.whole
        return super().__getstate__() | own | {"_globs": (self._globs.values, self._globs.homes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_given_rule" not in state:
            return
        own = vars(self)
        if "_names" in own:  # pickled by release 0.1
            own["_model"] = own.pop("_module"), {p: [name] for p, name in own.pop("_names").items()}, {}, False
            own["_globs"] = {}, {}
        self._model, self._globs = Followed(*own.pop("_model")), Globs(*own.pop("_globs"))
        self._prepare()
        for group in (self.defaults, *self.param_groups):
            group.setdefault("skip_nonfinite", False)
        if any(group.get("state_dtype") is torch.float16 for group in self.param_groups):
            for group in (self.defaults, *self.param_groups):
                group["state_dtype"] = None
            for entry in self.state.values():
                entry.update({key: entry[key].float() for key in self._keys if key in entry})
        EMA.fuse(self._emas, self)


class Builtin(RuleOptimizer):
    """An optimizer with a namesake in torch.optim or timm, whose checks it shares."""

    takes_sparse = False
    _delicate: ClassVar[
        Mapping[str, str | None]
    ] = {}  # state that stays wide, while this hyperparameter is true if any

    def _delicate_state(self) -> Callable[[Segment, Mapping[str, Any]], Container[str]]:
        listed = self._delicate
        return lambda _, group: [key for key, option in listed.items() if option is None or group[option]]

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        options.check_builtin(group)

    def _agree_on_noise(self, bound: Bound) -> None:
        """It draws none."""

    def _always_kept(self) -> list[str]:
        return [key for key in self._keys if key not in self._kept_with and key not in self._description.declared]
