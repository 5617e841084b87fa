"""`@fp.rule`: the body of a loop over parameters, run as one kernel."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, overload

import torch
from torch import Tensor

from . import arithmetic
from .coercion import Addressed, gather
from .dynamo import untraced
from .kernels.ir import NARROW
from .layout import Layout
from .operand import Listed, Operand, Owned
from .plan import Grouping
from .routine import Routine
from .tracing.errors import RuleError
from .tracing.values import Value

if TYPE_CHECKING:
    from types import FunctionType

PerParameter = Annotated[Tensor, "PerParameter"]
"""Annotates an optimizer's state that is one number for each parameter, not one for each element."""

_RESERVED = frozenset({"seed", "rounding"})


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
        while getattr(getattr(function, "__code__", None), "co_filename", "").endswith("_contextlib.py"):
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
        self.vectors = sum(p.default is p.empty for p in self.positional)
        marked = ("PerParameter" in str(parameter.annotation) for parameter in self.positional[2 : self.vectors])
        self.singles = [position for position, single in enumerate(marked, 2) if single]
        self._accepted = _RESERVED.union(self.keywords)
        self._glob_defaults = {name: value for name, value in self.keywords.items() if type(value) is dict}
        self.routine = Routine(function, skip=True)

    def __repr__(self) -> str:
        return f"<rule {self.__name__}>"

    def __reduce__(self) -> str:
        return self.__wrapped__.__qualname__

    def _bind(
        self, vectors: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Operand, ...], list[Any], Grouping | None]:
        if not vectors or not isinstance(vectors[0], Addressed):
            given = type(vectors[0]).__name__ if vectors else "nothing"
            raise TypeError(
                f"The first argument of rule {self.__name__!r} is a Vector, such as fp.flatten(model); got {given}."
            )
        if len(vectors) < self.vectors:
            raise TypeError(f"rule {self.__name__!r} takes {self.vectors} Vectors; got {len(vectors)}.")
        if not self._accepted.issuperset(keywords):
            raise TypeError(f"rule {self.__name__!r} has no keyword {min(keywords.keys() - self._accepted)!r}.")
        operands = gather(vectors[0], vectors[1:])
        if not self._glob_defaults and dict not in map(type, keywords.values()):
            return operands, [keywords], None
        keywords = self._glob_defaults | keywords
        globs = {name: value for name, value in keywords.items() if type(value) is dict}
        if not globs:
            return operands, [keywords], None
        layout = operands[0].check()

        def group() -> tuple[Grouping, list[tuple[str, ...]]]:
            indices, combinations = per_parameter(layout, globs)
            return Grouping(indices), combinations

        grouping, combinations = layout.derived(("globs", *((name, *value) for name, value in globs.items())), group)
        return (
            operands,
            [keywords | {name: globs[name][glob] for name, glob in zip(globs, row)} for row in combinations],
            grouping,
        )

    def __call__(self, *vectors: Any, **keywords: Any) -> Any:
        if vectors and type(vectors[0]) is Value:
            return self.__wrapped__(*vectors, **keywords)
        operands, numbers, grouping = self._bind(vectors, keywords)
        try:
            returned = self.routine.run(operands, numbers, grouping)
        except RuleError as error:
            if not self.fallback or error.fusable:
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
        try:
            return self.routine.explain(*self._bind(vectors, keywords))
        except RuleError as error:
            if not self.fallback or error.fusable:
                raise
            return f"{self.__name__} runs as a plain loop: {error}"

    def run_once(
        self, name: str, tensors: Sequence[Any], given: Mapping[str, Any], clock: Any, step: int | None = None
    ) -> Any:
        """The rule's meaning on one parameter, in plain PyTorch."""
        wide = [tensor.detach().float() if tensor.dtype in NARROW else tensor.detach() for tensor in tensors]
        versions = [
            tensor._version if tensor.dtype != old.dtype and not tensor.is_inference() else None
            for tensor, old in zip(wide, tensors)
        ]
        keywords = {key: value for key, value in given.items() if key in self.keywords}
        keywords |= {"step": step} if step is not None and "step" in self.keywords else {}
        seed, device = given.get("seed"), wide[0].device
        with (
            torch.no_grad(),
            torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None),
        ):
            if seed is not None:
                generator = (
                    torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
                )
                generator.manual_seed(zlib.crc32(f"{seed} {step} {name}".encode()))
            returned = self.__wrapped__(*wide, **keywords)
        for narrow, value, version in zip(tensors, wide, versions):
            if value.dtype != narrow.dtype and (version is None or value._version != version):
                target = Listed({name: narrow})
                target.clock = clock
                arithmetic.STORE.run(
                    (target, Listed({name: value})), [{"rounding": given.get("rounding", "stochastic")}]
                )
        return returned

    def _loop(self, operands: tuple[Operand, ...], numbers: list[Any], grouping: Grouping | None) -> Any:
        lead = operands[0].check()
        columns = []
        for operand in operands:
            entries, tensors = lead.pair(operand.check()), operand.tensors()
            columns.append([tensors[entry] for entry in entries])
        returned = {}
        try:
            for index, (segment, row) in enumerate(zip(lead.segments, zip(*columns))):
                if not segment.inert and all(tensor is not None for tensor in row):
                    given = numbers[grouping.indices[index] if grouping else 0]
                    before = [tensor.is_inference() or tensor._version for tensor in row]
                    returned[index] = self.run_once(segment.name, row, given, operands[0].clock)
                    for operand, tensor, version in zip(operands, row, before):
                        if isinstance(operand, Owned) and version != (tensor.is_inference() or tensor._version):
                            operand.table.touch()
        finally:
            torch.clear_autocast_cache()
        sample = next(iter(returned.values()), None)
        if sample is None:
            return None
        if isinstance(sample, (tuple, list)):
            return tuple(
                _collect(lead, {index: items[at] for index, items in returned.items()}) for at in range(len(sample))
            )
        return _collect(lead, returned)


def _collect(lead: Layout, values: dict[int, Any]) -> Tensor | Owned:
    """One value from each run of a plain loop, in the form that a fused rule returns."""
    tensors = {index: torch.as_tensor(value) for index, value in values.items()}
    sample = next(iter(tensors.values()))
    if all(tensor.ndim == 0 for tensor in tensors.values()):
        return torch.stack([tensors.get(index, torch.zeros_like(sample)).to(sample.device) for index in lead.weights])
    result = Owned.allocate(
        lead.fresh(lambda segment: tensors.get(lead.positions[segment.name], sample).dtype), zero=True
    )
    for index, target in enumerate(result.tensors()):
        if index in tensors:
            target.copy_(tensors[index])
    return result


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
