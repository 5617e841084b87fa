"""One run of a rule on proxies, which gives a Program and the Python function that computes its scalars."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from ..kernels import ir, noise
from ..kernels.ir import F32, F64, I32, I64, NARROW, Node, Port, Program, Store
from ..kernels.ops import ELEMENT
from . import bytecode, functions, keywords, results
from .accesses import Accesses, Called, refuse_discarded
from .captures import Captures
from .errors import FALLBACK, RuleError, Unfusable, frames_of_trace, is_about_proxies, place_of, rule_error
from .keywords import EXTRA, GLOBBED, Spread, split_seed
from .numbers import Number, Recorder, is_number
from .results import Result
from .sizes import Factors, Site, Sizes
from .standins import Mode
from .values import Memory, Selection, Value, as_value, current, typed

__all__ = ["EXTRA", "ROUNDINGS", "Site", "Spread", "Trace", "Variant", "split_seed"]

ROUNDINGS = ("stochastic", "nearest")
_REQUIRED = inspect.Parameter.empty


class Variant(NamedTuple):
    """One branch of a rule, for one set of dtypes."""

    program: Program
    results: tuple[Result, ...] | None  # None if this branch skips the parameter
    returns_tuple: bool
    may_alias: bool  # whether it is right when a read operand is the written one
    shaped: bool  # whether it looked at the parameter's shape
    factors: Factors | None = None  # if its program has sizes, and they stand for others


class Trace:
    def __init__(
        self,
        ports: Sequence[Port],
        arguments: tuple[Any, ...],
        totals: dict[Hashable, int],
        stack: bool,
        on_device: bool,
        widens: bool = True,
    ) -> None:
        """`arguments` are those of numbers.ARGUMENTS. `on_device` lets the kernel read 0-d keywords on a GPU."""
        self.widens = widens
        self.reads_bits = False  # of a widened value, whose bits are not those that the rule means
        self.recorder = Recorder(arguments, as_value)
        self.captures, self.sizes = Captures(self.recorder), Sizes(self.recorder)
        self.on_device, self.peeked = on_device, False
        self.step: Any = None  # an optimizer's count: a Number, or a Value when it lives on the device
        self.default_rounding, self.falls_back = "stochastic", False
        self.ports = list(ports)
        self.widest = torch.float64 if any(port.dtype == torch.float64 for port in ports) else torch.float32
        self.absent = [bool(self.recorder.locals["absent"] >> port.position & 1) for port in ports]
        self.recorder.guard("absent == {}", self.recorder.locals["absent"])
        self.operands: list[Any] = [
            None if port.lacking else self._operand(port, stack and port is ports[-1]) for port in ports
        ]
        self.accesses = Accesses(self.operands)
        self._total_ids, self._totals = totals, dict[tuple[Hashable, int], Node]()
        self._draws, self.depth = 0, 0
        self._running: CodeType | None = None
        self._frame: FrameType | None = None
        self._called: list[Called] = []

    def _operand(self, port: Port, stacked: bool) -> Value:
        node = ir.decode(ir.read(port, ir.node("member", I64) if stacked else None), port.dtype)
        if self.absent[port.position] and node.type != ir.OTHER:
            node = ir.const(0, node.type)
        dtype = torch.float32 if port.dtype in NARROW and self.widens else port.dtype
        extent = self.sizes.of(port.position) if port.own else None
        value = typed(node, dtype, False) if port.single else Value(node, dtype, True, extent)
        value.stored = port.dtype
        return value

    def __enter__(self) -> Trace:
        self._outer = getattr(current, "trace", None)
        current.trace = self
        return self

    def __exit__(self, *_: object) -> None:
        self.recorder.locals.clear()  # it holds the call's operands, and its Numbers form a cycle with it
        if self._outer is None:
            del current.trace
        else:
            current.trace = self._outer

    # Calling the rule

    def keyword(self, name: str, default: Any = _REQUIRED) -> Any:
        found = self.recorder.let("given.get({}, {})", name, default)
        if found.value is _REQUIRED:
            raise TypeError(f"The rule needs a value for {name!r}.")
        found.varies = name in self.recorder.locals["given"].get(GLOBBED, ())
        return self.proxy(name, found)

    def proxy(self, name: str, found: Number) -> Any:
        return keywords.proxy(self, name, found)

    def call(
        self,
        function: FunctionType,
        values: Sequence[Any],
        names: Sequence[str] | None = None,
        kept: Sequence[Any] = (),
    ) -> Any:
        """Runs `function` with `values` for its first arguments, or for `names`, and keywords for the others.

        `kept` are the values that the function is expected to update, the parameter first.
        """
        signature = inspect.signature(function)
        bound = signature.bind_partial(**dict(zip(names, values))) if names else signature.bind_partial(*values)
        operands = {name: value for name, value in bound.arguments.items() if isinstance(value, Value)}
        inner = inspect.unwrap(function)
        self._running = inner.__code__
        try:
            returned = self._run(function, bound)
        except RuleError as error:
            raise self.captures.refuse_loop(error) from None
        finally:
            # A frame that stayed here would keep its callers' variables, and so a model, until the next collection.
            frame, self._running, self._frame = self._frame, None, None
        finals, line = (dict(frame.f_locals), frame.f_lineno) if frame else ({}, inner.__code__.co_firstlineno)
        del frame
        self._called.append(Called(inner, finals, line, operands, kept))
        self.accesses.check_returned(self._called[-1], returned)
        return returned

    def _run(self, function: FunctionType, bound: inspect.BoundArguments) -> Any:
        shimmed = self.captures.shimmed(function)
        for name, parameter in bound.signature.parameters.items():
            if name == "step" and self.step is not None:
                bound.arguments[name] = self.step.as_number() if isinstance(self.step, Value) else self.step
            elif name not in bound.arguments and parameter.kind is not parameter.VAR_POSITIONAL:
                bound.arguments[name] = self.keyword(name, parameter.default)
        try:
            with self.captures.running(function), Mode():
                return shimmed(*bound.args, **bound.kwargs)
        except Unfusable as error:
            raise rule_error(function, *place_of(error, function), error.problem, error.remedy, error.mistake) from None
        except Exception as error:
            if not is_about_proxies(error):
                raise
            problem = f"gives a tensor or a keyword to code that cannot be traced ({error})"
            remedy = f"docs/rules.md lists what fuses. {FALLBACK}"
            raise rule_error(function, *place_of(error, function), problem, remedy) from None

    # What the proxies ask

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, function = (function, None) if isinstance(function, str) else (function.__name__, function)
        frame: FrameType | None = sys._getframe(1)
        while self._running and self._frame is None and frame is not None:
            self._frame, frame = frame if frame.f_code is self._running else None, frame.f_back
        if not self.depth:
            self.captures.note(name, args, kwargs)
        writes = self.accesses.writes
        self.depth += 1
        try:
            result = functions.apply(name, function, args, kwargs)
        finally:
            self.depth -= 1
        if self._running and not self.depth and writes == self.accesses.writes and isinstance(result, Value):
            refuse_discarded(name)
        return result

    def device(self) -> torch.device:
        return self.recorder.let("site.device").concrete()

    @property
    def members(self) -> int:
        return self.recorder.let("site.members").concrete()

    def noise(self, kind: str, seed: tuple[Node, Node] | None = None) -> Node:
        recorder = self.recorder
        if self._draws >= noise.MAX_DRAWS:
            raise Unfusable(f"draws noise more than {noise.MAX_DRAWS} times", FALLBACK)
        if seed is None:
            words = recorder.let("{}(given, context)", keywords.seed_of)
            seed = recorder.scalar(recorder.let("{}[0]", words)), recorder.scalar(recorder.let("{}[1]", words))
        self._draws += 1
        return ir.node(kind, F32, *seed, as_value(0.0 if self.step is None else self.step).node, attr=self._draws - 1)

    def total(self, part: Node) -> Node:
        """Branches add to the same total when they reach `fp.total` by the same calls."""
        place = tuple((frame.f_code, *bytecode.position(frame)) for frame in frames_of_trace(sys._getframe(2)))
        key = (place, sum(known == place for known, _ in self._totals))
        if sys.version_info < (3, 11) and key not in self._total_ids:
            lines, others = [call[:2] for call in place], self._total_ids.keys() - self._totals.keys()
            if any([call[:2] for call in other] == lines for other, _ in others):
                raise Unfusable(
                    "reaches fp.total by two ways through one line, which Python 3.10 cannot tell from two totals",
                    "Choose its argument in an earlier line.",
                )
        self._totals[key] = ir.node("total", F64, part, attr=self._total_ids.setdefault(key, len(self._total_ids)))
        return self._totals[key]

    # Finishing

    def _rounding(self) -> str:
        rounding = self.recorder.let("given.get('rounding', {})", self.default_rounding)
        if rounding.value not in ROUNDINGS:
            raise ValueError(f"rounding={rounding.value!r} is neither 'stochastic' nor 'nearest'.")
        self.recorder.guard("{} == {}", rounding, rounding.value)
        return rounding.value

    def _tick(self, position: int) -> Any:
        if self.step is None:
            return self.recorder.let("{}(context, {})", keywords.tick_of, position)
        return self.step + self.recorder.let("(given.get({}) or 0) * {}", keywords.STREAM, noise.STREAM_STRIDE)

    def settle(self, position: int) -> None:
        """Rounds an operand as its store will, so that what follows sees what would be read back."""
        port, operand = self.ports[position], self.operands[position]
        value = operand.node
        source = value.args[0] if value.op == "cast" else value
        copied = source.op == "decode" and source.args[0].op not in ("view", "along", "output")
        computed = value.axes & ELEMENT and not copied
        if self._rounding() == "stochastic" and port.dtype in NARROW and computed:
            bits = ir.node("rounding_bits", I32, as_value(self._tick(position)).node, attr=position)
            value = ir.node("dither", F32, value, bits, attr=port.dtype)
        if not port.single:
            operand.memory = Memory(ir.decode(ir.encode(value, port.dtype), port.dtype))

    def _returned(self, returned: Any) -> list[Value]:
        items = returned if isinstance(returned, (tuple, list)) else () if returned is None else (returned,)
        for item in items:
            if not (isinstance(item, Value) or is_number(item) or (torch.is_tensor(item) and item.numel() == 1)):
                remedy = "Return tensors that the rule computes or numbers, one or a tuple of them."
                raise self._called[-1].error(None, f"returns a {type(item).__name__}", remedy)
        return [self._as_result(as_value(item)) for item in items]

    def _as_result(self, value: Value) -> Value:
        remedy = "Return one number for each parameter, or one for each element."
        if isinstance(value.extent, Selection):
            raise self._called[-1].error(None, "returns what a mask selects", remedy)
        if value.extent is None or not value.elementwise or value.sizes == (self.sizes.product(self.sizes.of()),):
            return value
        if value.count == 1:
            return Value.of_shape(value.node, value.dtype, ())
        problem = f"returns shape {value.sizes} for a parameter of shape {self.sizes.of()}"
        raise self._called[-1].error(None, problem, remedy)

    def _counts(self, program: Program, outputs: int) -> tuple[int, ...]:
        """Program.counts."""
        nodes = ir.walk(program.roots)
        ports = [value.attr for value in nodes if value.op == "read"] + [store.port for store in program.stores]
        others = any(value.op == "reduce" and len(value.attr) > 2 for value in nodes)
        if not (others or any(port.own or port.crossed for port in ports) or program.ops & {"view", "along", "stage"}):
            return ()
        counts = [self.sizes.product(self.sizes.of(port.position if port.own else 0)) for port in self.ports]
        return (*counts, *[counts[0]] * outputs)

    def finish(self, returned: Any, skipped: bool = False) -> Variant:
        stores = []
        for port, operand, initial in zip(self.ports, self.operands, self.accesses.initial):
            if operand is not None and operand.node is not initial:
                self.settle(port.position)
                stores.append(Store(port, ir.encode(operand.node, port.dtype)))
        values = self._returned(returned)
        for position, value in enumerate((value for value in values if value.elementwise), len(self.ports)):
            stores.append(Store(Port(position, value.dtype), ir.encode(value.node, value.dtype)))
        scalars = tuple(value.node.to(F64) for value in values if not value.elementwise)
        program = Program(tuple(stores), scalars, tuple(self._totals.values()))
        if self.sizes.asked or any(port.crossed for port in self.ports):
            program = replace(program, counts=self._counts(program, len(values) - len(scalars)))
        for called in self._called:
            self.accesses.check_rebound(called, program, self.recorder.branched)
            if not (stores or scalars or self.accesses.written or self.recorder.branched or any(self.absent)):
                remedy = "Write in place, as in p.add_(x) or p -= x, or return a value."
                raise called.error(None, "changes nothing and returns nothing", remedy)
        described = None if skipped else tuple(results.describe(value, self.recorder) for value in values)
        several, factors = isinstance(returned, (tuple, list)), self.sizes.factors if program.counts else None
        return Variant(program, described, several, self.accesses.may_alias, self.sizes.asked, factors)
