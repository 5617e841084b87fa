"""RuleOptimizer: a rule as a `torch.optim.Optimizer`."""

from __future__ import annotations

import collections
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _runtime
from ..averaging.ema import EMA
from ..compat import wrappers
from ..compat.dynamo import untraced
from ..compat.optimizers import Stepper
from ..memory.layout import Layout, Segment
from ..memory.operand import Operand
from ..model.gradient import assign
from ..model.params import FlatParams
from ..rules.rule import Rule, per_parameter
from ..tracing.errors import RuleError
from . import loading, looping, options
from .bound import Bound
from .following import Followed
from .step import step_routine

_params_of = operator.itemgetter("params")


def _plain(method: Any) -> Any:
    """One of torch's methods without the wrapper that hides it from dynamo, which takes seconds to import."""
    return inspect.unwrap(method)


@untraced
class RuleOptimizer(Stepper):
    """Steps with `rule(parameter, gradient, *state, **hyperparameters)`, as one kernel over all groups.

    Each argument after the first two is state, zero at first and saved under its name. A keyword named `step`
    receives the parameter's count, from 1. A parameter whose gradient is None is skipped.

    params: whatever torch.optim takes, a module, or a FlatParams.
    hyperparameters: the rule's keywords. A {glob: value} dict makes a param group for each value.
    rounding: "stochastic" or "nearest", for 16-bit weights and state.
    state_dtype: by default the parameter's, or float32 if that is 16-bit.
    max_grad_norm: clips across all groups that set it as `clip_grad_norm_` does, and leaves `p.grad` alone.
    ema: an EMA or a list of them, updated in the same kernel.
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
    _bound: Bound | None = None
    _partial = False  # whether it steps one rank's share for a ZeroRedundancyOptimizer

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
        self._model = Followed.of(params)
        params = list(self._model.names) if isinstance(params, (nn.Module, FlatParams)) else params
        self._constructed = False
        super().__init__(params, defaults | hyperparameters)
        self._constructed = True
        self.param_groups[:] = [part for group in self.param_groups for part in self._split(group)]
        self._model.follow(self)
        EMA.fuse(self._emas, self)

    def _prepare(self) -> None:
        self.rule = self._given_rule if isinstance(self._given_rule, Rule) else Rule(self._given_rule)
        self._keys = [parameter.name for parameter in self.rule.positional[2 : self.rule.vectors]]
        self._singles = [self._keys[position - 2] for position in self.rule.singles]
        self._bound = None

    # What a subclass may override

    def _other_options(self) -> set[str]:
        """Hyperparameters that it reads itself, not through the rule."""
        return set()

    def _check(self, group: Mapping[str, Any]) -> None:
        options.check_common(group)

    def _initial(self, key: str, group: Mapping[str, Any]) -> float:
        return 0.0

    # Groups

    def _names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        """A name for each: the model's if it is known, else the parameter's position."""
        known = dict(self._model.names)
        for group in self.param_groups:
            known.update(zip(group["params"], group.get("param_names", ())))
        names = [known.get(parameter, str(position)) for position, parameter in enumerate(parameters)]
        repeated = {name for name, count in collections.Counter(names).items() if count > 1}
        return [f"{name}#{position}" if name in repeated else name for position, name in enumerate(names)]

    def _split(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        """The group as one for each combination of globs, each of them checked."""
        everything = [parameter for each in self.param_groups for parameter in each["params"]]
        globs = {name: value for name, value in group.items() if type(value) is dict and name in self.defaults}
        parts = [group]
        if globs:
            layout = Layout.of(
                Segment(name, (), (), torch.float32, torch.device("cpu")) for name in self._names_of(everything)
            )
            position = {parameter: index for index, parameter in enumerate(everything)}
            chosen, combinations = per_parameter(layout, globs, [position[parameter] for parameter in group["params"]])
            lists = [key for key in ("params", "param_names") if key in group]
            parts = [
                group
                | {name: globs[name][glob] for name, glob in zip(globs, combination)}
                | {key: [item for item, its in zip(group[key], chosen) if its == number] for key in lists}
                for number, combination in enumerate(combinations)
            ]
        for part in parts:
            for name, value in part.items():
                if value is inspect.Parameter.empty:
                    raise TypeError(f"rule {self.rule.__name__!r} needs a value for {name!r}.")
            for parameter in part["params"]:
                if not parameter.is_floating_point() and (parameter.requires_grad or parameter.is_complex()):
                    name = dict(zip(everything, self._names_of(everything)))[parameter]
                    raise TypeError(f"{name!r} is {parameter.dtype}. Store it as real, with torch.view_as_real.")
            self._check(part)
        return parts

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _plain(torch.optim.Optimizer.add_param_group)(self, param_group)
        if self._constructed:
            try:
                parts = self._split(self.param_groups[-1])
            finally:
                self.param_groups.pop()
            self.param_groups.extend(parts)

    def _bind(self) -> Bound:
        self._model.keep_up(self)
        bound = self._bound
        if (
            bound is None
            or bound.state is not self.state
            or bound.groups is not self.param_groups
            or not bound.guard.holds()
        ):
            bound = self._bound = Bound(self, self._keys, self._singles, self.takes_sparse)
        return bound

    # Stepping

    def zero_grad(self, set_to_none: bool = True) -> None:
        # Between forward and backward FSDP2 keeps gathered copies under the names, and following would discard them.
        if not (self._bound and self._bound.layout.distributed):
            self._model.keep_up(self)
        if not set_to_none:
            return _plain(torch.optim.Optimizer.zero_grad)(self, False)
        parameters = itertools.chain.from_iterable(map(_params_of, self.param_groups))
        assign(parameters, itertools.repeat(None))

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        bound = self._bind()
        if bound.on_gpu and not bound.device_counts and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A step in a CUDA graph needs capturable=True, so that its count lies on the GPU.")
        emas = self._emas if self.state or not wrappers.called_to_create_state() else ()
        self._update(bound, [ema._next_weight() for ema in emas])
        for ema in emas:
            ema._advance()
        return loss

    def _update(self, bound: Bound, weights: list[Any]) -> None:
        try:
            self._run(bound, self.rule, weights)
        except RuleError as error:
            if not self.rule.fallback or error.mistake:
                raise
            looping.step(self.rule, bound, self._initial)
            for ema, weight in zip(self._emas, weights):
                ema._apply(weight)

    def _run(
        self,
        bound: Bound,
        rule: Rule,
        weights: list[Any],
        extra: tuple[Operand, ...] = (),
        clips: bool = True,
        counts: bool = True,
    ) -> None:
        """Runs a rule on the parameters, the gradients, the state and `extra`, with an EMA for each of `weights`.

        A step made of several rules clips in its first and counts in its last.
        """
        splits = [ema._split(bound.parameters) for ema in self._emas] if weights else ()
        routine = step_routine(rule, len(splits), bound.device_counts, clips, counts, self._partial)
        while True:
            operands = bound.operands
            if extra or splits:
                size = 2 + len(bound.keys)
                operands = (*operands[:size], *extra, *operands[size:], *[split.fused for split in splits])
            try:
                routine.run(
                    operands, bound.groups, bound.grouping, bound.steps if counts else bound.uncounted(), extra=weights
                )
                break
            except _runtime.Missing as missing:
                wanted = collections.defaultdict(list)
                for position, segment in missing.args[0]:
                    wanted[bound.keys[position - 2] if position < 2 + len(bound.keys) else "step"].append(segment)
                bound.allocate(wanted, self._initial)
        for split, weight in zip(splits, weights):
            split.update_rest(weight)

    # Saving

    def state_dict(self) -> dict[str, Any]:
        return _plain(torch.optim.Optimizer.state_dict)(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this optimizer's state dict or its torch.optim namesake's. Nothing changes unless all of it fits."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        # Torch's loader would cast the state to each parameter's dtype, so it is given the groups alone.
        def set_state_aside(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = loading.checked_groups(self, saved["param_groups"])
            loaded.update(loading.copied_state(self, saved["state"], groups, type(self).step is not RuleOptimizer.step))
            return {**saved, "state": {}, "param_groups": groups}

        self._model.follow(self)
        with (
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            _plain(torch.optim.Optimizer.load_state_dict)(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {key: vars(self)[key] for key in ("_given_rule", "_emas", "_constructed")}
        return super().__getstate__() | own | {"_names": self._model.names, "_module": self._model.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_given_rule" in state:
            self._model = Followed(vars(self).pop("_module"), vars(self).pop("_names"))
            self._prepare()
            EMA.fuse(self._emas, self)


class Builtin(RuleOptimizer):
    """An optimizer with a namesake in torch.optim or timm, whose checks it shares."""

    takes_sparse = False

    def _check(self, group: Mapping[str, Any]) -> None:
        super()._check(group)
        options.check_builtin(group)
