"""`@fp.rule`: the body of a loop over parameters, run as one kernel."""

from __future__ import annotations

import functools
import inspect
import linecache
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, overload

import torch
from torch import Tensor

from ..compat.dynamo import untraced
from ..execution.planning import Grouping
from ..execution.routine import Routine
from ..memory.layout import Layout
from ..memory.operand import Operand
from ..memory.owned import Owned
from ..recent import Recent
from ..tracing.errors import RuleError
from ..tracing.keywords import GLOBBED
from ..tracing.values import Value
from ..vectors.coercion import Addressed, gather
from . import fallback
from .state import Shared, State, require_fitting

_GRAD_MODE_FILE = torch.no_grad()(lambda: None).__code__.co_filename

if TYPE_CHECKING:
    from types import FunctionType

PerParameter = Annotated[Tensor, "PerParameter"]
"""Annotates an optimizer's state that is one number for each parameter, not one for each element."""

_RESERVED = frozenset({"seed", "rounding"})


def _is_per_parameter(annotation: Any, function: FunctionType) -> bool:
    """With `from __future__ import annotations` it is a string, which may use any name for PerParameter."""
    function = inspect.unwrap(function)
    if isinstance(annotation, str) and "PerParameter" not in annotation:
        try:
            annotation = eval(annotation.strip("'\""), function.__globals__)
        except Exception:  # a name that is local, or imported only for type checkers
            source = "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))
            aliases = re.findall(r"\bPerParameter\s+as\s+(\w+)|(\w+)\s*(?::.*)?=\s*[\w.]*\bPerParameter\b", source)
            return any(name in pair for pair in aliases for name in re.findall(r"\w+", annotation))
    return "PerParameter" in str(getattr(annotation, "__value__", annotation))


def result_of(returned: Any, arguments: Sequence[Any]) -> Any:
    """What an optimizer keeps. `lambda p, g: p.sub_(g)` returns its argument only in passing."""
    items = returned if isinstance(returned, (tuple, list)) else [returned]
    return None if all(item is None or any(item is each for each in arguments) for item in items) else returned


def per_parameter(
    layout: Layout, keywords: Mapping[str, Any], indices: Sequence[int] | None = None
) -> tuple[list[int], list[tuple[str, ...]]]:
    """For keywords that hold {glob: value}: which combination of globs each segment takes, and the combinations."""
    indices = range(len(layout.segments)) if indices is None else indices
    columns = []
    for keyword, globs in keywords.items():
        chosen: dict[int, str] = {}
        for glob in reversed(list(globs)):
            chosen.update(dict.fromkeys(range(len(layout.segments)) if glob == "*" else layout.matching(glob), glob))
        for index in indices:
            if index not in chosen and not layout.segments[index].inert:
                raise ValueError(
                    f"No glob in {keyword}= covers {layout.names[index]!r}. End the dict with '*' for the rest."
                )
        columns.append([chosen.get(index, next(iter(globs))) for index in indices])
    combinations: dict[tuple[str, ...], int] = {}
    return [combinations.setdefault(row, len(combinations)) for row in zip(*columns)], list(combinations)


@untraced
class Rule:
    """A function of one parameter's tensors that runs on whole Vectors. `fp.rule` makes one."""

    is_rule = True
    __wrapped__: FunctionType
    __name__: str

    def __init__(self, function: Callable[..., Any], fallback: bool = False) -> None:
        # A rule always runs under no_grad, so that decorator has nothing to add.
        while getattr(getattr(function, "__code__", None), "co_filename", None) == _GRAD_MODE_FILE:
            function = function.__wrapped__  # type: ignore[attr-defined]
        if not inspect.isfunction(function):
            raise TypeError(f"A rule is a plain function or lambda, not a {type(function).__name__}.")
        functools.update_wrapper(self, function)
        parameters = inspect.signature(function).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            raise TypeError(f"rule {function.__name__!r} takes **keywords. Name each keyword instead.")
        self.fallback = fallback
        self.positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.keywords = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY or p.default is not p.empty}
        self.states = {name: default for name, default in self.keywords.items() if type(default) is State}
        self.shared = {name: default.value for name, default in self.keywords.items() if type(default) is Shared}
        self.keywords = {name: default for name, default in self.keywords.items() if name not in self.states}
        self.keywords |= self.shared
        self.vectors = sum(p.default is p.empty for p in self.positional)
        self.tensors = [*(p.name for p in self.positional[: self.vectors]), *self.states]
        self._most = math.inf if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(self.positional)
        self._most = max(self._most, len(self.tensors))
        marked = (_is_per_parameter(parameter.annotation, function) for parameter in self.positional[2 : self.vectors])
        self.singles = [position for position, single in enumerate(marked, 2) if single]
        for parameter in self.positional[self.vectors :]:
            declared = type(parameter.default) in (State, Shared)
            if not declared and _is_per_parameter(parameter.annotation, function):
                raise TypeError(
                    f"rule {function.__name__!r} gives {parameter.name!r} a default, which makes it a hyperparameter "
                    "and not PerParameter state. Remove the default, or make it fp.state(lambda p: 0.0)."
                )
        self._accepted = _RESERVED.union(self.keywords)
        self._glob_defaults = {name: value for name, value in self.keywords.items() if type(value) is dict}
        self._free = range(self.vectors, len(self.tensors))
        self._fitting: Recent[Hashable, bool] = Recent(16)
        self.routine = self._new_routine()
        # By the keywords that hold globs, since a returned value that uses one of those differs between parameters.
        self._globbed: dict[tuple[str, ...], Routine] = {}
        self.derived: dict[Hashable, Any] = {}  # what others make of the rule, which must not outlive it

    def _new_routine(self) -> Routine:
        names = self.tensors if self.states else None
        return Routine(self.__wrapped__, skip=True, names=names, free=self._free, falls_back=self.fallback)

    def _with_state(self, vectors: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """The Vectors of a call, with those for `fp.state` after the others, however they were passed."""
        if self.shared:
            raise TypeError(
                f"rule {self.__name__!r} keeps {min(self.shared)!r} with fp.shared, which needs an optimizer. "
                "Give the rule to fp.optim.RuleOptimizer."
            )
        vectors = (*vectors, *(keywords.pop(name) for name in self.tensors[len(vectors) :] if name in keywords))
        if len(vectors) != len(self.tensors):
            raise TypeError(f"rule {self.__name__!r} takes a Vector for each of {self.tensors}; got {len(vectors)}.")
        return vectors

    def _check_state(self, operands: Sequence[Operand], keywords: Mapping[str, Any]) -> None:
        lead, keywords = operands[0].check(), {**self.keywords, **keywords}
        for (name, declared), operand in zip(self.states.items(), operands[self.vectors :]):
            key = name, lead, operand.check(), repr([keywords[option] for option in declared.options])
            if key not in self._fitting:
                require_fitting(name, declared, lead, operand.layout, keywords)
                self._fitting[key] = True

    def __repr__(self) -> str:
        return f"<rule {self.__name__}>"

    def __reduce__(self) -> str:
        return self.__wrapped__.__qualname__

    def _bind(
        self, vectors: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Routine, tuple[Operand, ...], list[Any], Grouping | None]:
        if not vectors or not isinstance(vectors[0], Addressed):
            given = type(vectors[0]).__name__ if vectors else "nothing"
            raise TypeError(
                f"The first argument of rule {self.__name__!r} is a Vector, such as fp.flatten(model); got {given}."
            )
        if self.states or self.shared:
            vectors = self._with_state(vectors, keywords)
        if not self.vectors <= len(vectors) <= self._most:
            raise TypeError(
                f"rule {self.__name__!r} takes {self.vectors} Vectors; got {len(vectors)}. "
                "In its definition, numbers go after `*`."
            )
        if not self._accepted.issuperset(keywords):
            raise TypeError(f"rule {self.__name__!r} has no keyword {min(keywords.keys() - self._accepted)!r}.")
        operands = gather(vectors[0], vectors[1:])
        if self.states:
            self._check_state(operands, keywords)
        if not self._glob_defaults and dict not in map(type, keywords.values()):
            return self.routine, operands, [keywords], None
        keywords = self._glob_defaults | keywords
        globs = {name: value for name, value in keywords.items() if type(value) is dict}
        if not globs:
            return self.routine, operands, [keywords], None
        layout = operands[0].check()

        def group() -> tuple[Grouping, list[tuple[str, ...]]]:
            indices, combinations = per_parameter(layout, globs)
            return Grouping(indices), combinations

        grouping, combinations = layout.derived(("globs", *((name, *value) for name, value in globs.items())), group)
        keywords[GLOBBED] = names = tuple(globs)
        if names not in self._globbed:
            self._globbed[names] = self._new_routine()
        numbers = [keywords | {name: globs[name][glob] for name, glob in zip(globs, row)} for row in combinations]
        return self._globbed[names], operands, numbers, grouping

    def __call__(self, *vectors: Any, **keywords: Any) -> Any:
        if vectors and (type(vectors[0]) is Value or (fallback.looping.get() and isinstance(vectors[0], Tensor))):
            return self.__wrapped__(*vectors, **keywords)
        routine, operands, numbers, grouping = self._bind(vectors, keywords)
        try:
            returned = routine.run(operands, numbers, grouping)
        except RuleError as error:
            if not self.fallback or error.mistake:
                raise
            returned = self._loop(operands, numbers, grouping)
        if returned is None:
            return None
        wrapped = [
            vectors[0]._like(item) if isinstance(item, Owned) else item
            for item in (returned if type(returned) is tuple else [returned])
        ]
        return tuple(wrapped) if type(returned) is tuple else wrapped[0]

    def explain(self, *vectors: Any, **keywords: Any) -> str:
        """The passes that this call would make, the bytes that they move for each element, and the generated code."""
        routine, operands, numbers, grouping = self._bind(vectors, keywords)
        try:
            return routine.explain(operands, numbers, grouping)
        except RuleError as error:
            if not self.fallback or error.mistake:
                raise
            return f"{self.__name__} runs as a plain loop: {error}"

    def run_once(
        self, name: str, tensors: Sequence[Any], given: Mapping[str, Any], clock: Any, step: int | None = None
    ) -> Any:
        """The rule's meaning on one parameter, in plain PyTorch. `step` is given by an optimizer."""
        keywords = {key: value for key, value in given.items() if key in self.keywords}
        keywords |= {"step": step} if step is not None and "step" in self.keywords else {}
        leading = self.vectors if self.states else len(tensors)
        keywords.update(zip(self.states, tensors[leading:]))

        function: Any = self.__wrapped__

        def body() -> Any:
            returned = function(*tensors[:leading], **keywords)
            return returned if step is None else result_of(returned, [*tensors, *map(keywords.get, self.shared)])

        present, rounding = [each for each in tensors if each is not None], given.get("rounding", "stochastic")
        with fallback.seeded(given.get("seed"), f"{step} {name}", tensors[0].device):
            return fallback.run_widened(body, function, name, present, rounding, clock)

    def _loop(self, operands: tuple[Operand, ...], numbers: list[Any], grouping: Grouping | None) -> Any:
        def body(index: int, name: str, row: Sequence[Tensor]) -> Any:
            return self.run_once(name, row, numbers[grouping.indices[index] if grouping else 0], operands[0].clock)

        return fallback.each_parameter(body, operands, self._free)


@overload
def rule(function: Callable[..., Any], /) -> Rule: ...
@overload
def rule(*, fallback: bool = False) -> Callable[[Callable[..., Any]], Rule]: ...
def rule(function: Callable[..., Any] | None = None, /, *, fallback: bool = False) -> Any:
    """Turns plain PyTorch on one parameter's tensors into one kernel over whole Vectors.

    With `fallback=True`, a rule that cannot be fused runs as a plain loop and does not raise RuleError.

    >>> @fp.rule
    ... def decay(p, *, rate):
    ...     p *= 1 - rate
    >>> flat = fp.flatten(torch.nn.Linear(2, 1)).fill_(1)
    >>> decay(flat, rate=0.25)
    >>> flat.to_vector()
    tensor([0.7500, 0.7500, 0.7500])
    """
    return functools.partial(Rule, fallback=fallback) if function is None else Rule(function, fallback)
