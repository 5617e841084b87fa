"""One run of a rule on proxies, which gives a Program and the Python function that computes its scalars."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels import ir, noise
from ..kernels.ir import ELEMENT, F32, F64, I32, I64, NARROW, STORAGE, Node, Program, Slot, Store
from . import functions  # noqa: F401  (fills the table that `call` reads)
from .captures import Captures
from .errors import FALLBACK, Unfusable, rule_error
from .numbers import Number, Recorder
from .values import Value, as_value, call, current, typed

ROUNDINGS = ("stochastic", "nearest")
# A call's context is a list of these. The seed and the tick are drawn when first needed, then kept for the call.
OPERANDS, SEED, TICK, EXTRA = range(4)
REQUIRED = inspect.Parameter.empty
_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


class Site(NamedTuple):
    """What a rule can learn about the parameter that it runs on."""

    shape: tuple[int, ...]
    device: torch.device
    members: int


class Spread:
    """A keyword with a value for each parameter (rows), each member of a stack (columns), or both.

    The kernel reads it from memory, so it may be the result of earlier work on a GPU. The caller sees to its size.
    """

    def __init__(self, values: Tensor, members: bool) -> None:
        self.values = values.detach().to(torch.float64).contiguous()
        self.members = members
        self.stride = self.values.shape[1] if len(self.values) > 1 else 0
        self._copies = {self.values.device: self.values}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = (
                self.values.to(device, non_blocking=True) if device.type == "cuda" else self.values.cpu()
            )
        return self._copies[device]


class Result(NamedTuple):
    elementwise: bool
    per_parameter: bool
    dtype: torch.dtype


class Variant(NamedTuple):
    """One branch of a rule, for one set of dtypes."""

    program: Program
    results: tuple[Result, ...] | None  # None if this branch skips the parameter
    returns_tuple: bool
    may_alias: bool  # whether it is right when a read operand is the written one
    shaped: bool  # whether it looked at the parameter's shape


def split_seed(seed: Any) -> tuple[int, int]:
    high, low = divmod(operator.index(seed) % (1 << 64), 1 << 32)
    return low, high


def _seed(given: Mapping[str, Any], context: list[Any]) -> tuple[int, int]:
    seed = given.get("seed")
    if seed is None:
        if context[SEED] is None:
            context[SEED] = int(torch.randint((1 << 63) - 1, (), device="cpu"))
        seed = context[SEED]
    return split_seed(seed)


def _tick(context: list[Any], position: int) -> int:
    if context[TICK] is None:
        context[TICK] = context[OPERANDS][position].clock.tick()
    return context[TICK]


class _Mode(TorchFunctionMode):
    """Sees every torch call in a rule, also those on no proxy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        flat = [
            item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, (tuple, list)) else [arg])
        ]
        literal = name in ("tensor", "as_tensor", "scalar_tensor") and args and isinstance(args[0], (int, float))
        if literal or any(isinstance(item, (Value, Number)) for item in flat):
            return call(name, *args, **kwargs)
        if "rand" in name or name.rstrip("_") in ("normal", "uniform", "bernoulli", "multinomial"):
            raise Unfusable(f"draws random numbers with {name}", f"Use torch.randn_like or torch.rand_like. {FALLBACK}")
        result = function(*args, **kwargs)
        current.trace.captures.volatile |= isinstance(result, Tensor)
        return result


class Trace:
    def __init__(
        self,
        slots: Sequence[Slot],
        arguments: tuple[Any, ...],
        totals: dict[Hashable, int],
        stack: bool,
        on_device: bool,
    ) -> None:
        """`arguments` are those of numbers.ARGUMENTS. `on_device` lets the kernel read 0-d keywords on a GPU."""
        self.recorder = Recorder(*arguments)
        self.recorder.locals["as_value"] = as_value
        self.captures = Captures(self.recorder)
        self.on_device, self.peeked = on_device, False
        self.step: Any = None  # an optimizer's count: a Number, or a Value when it lives on the device
        self.default_rounding = "stochastic"
        self.slots = list(slots)
        self.widest = torch.float64 if any(slot.dtype == torch.float64 for slot in slots) else torch.float32
        self.absent = [bool(self.recorder.locals["absent"] >> slot.position & 1) for slot in slots]
        self.recorder.guard("absent == {}", self.recorder.locals["absent"])
        self.operands = [self._operand(slot, stack and slot is slots[-1]) for slot in slots]
        self._initial = [operand.node for operand in self.operands]
        self._total_ids, self._totals = totals, dict[Hashable, Node]()
        self._draws, self._shaped, self._written, self._read_after_write = 0, False, False, False
        self._frames: dict[Any, FrameType | None] = {}
        self._called: list[tuple[FunctionType, dict[str, Value], dict[str, Any], Sequence[Any]]] = []

    def _operand(self, slot: Slot, stacked: bool) -> Value:
        node = ir.decode(ir.read(slot, ir.node("member", I64) if stacked else None), slot.dtype)
        if self.absent[slot.position] and node.type != ir.OTHER:
            node = ir.const(0, node.type)
        dtype = torch.float32 if slot.dtype in NARROW else slot.dtype
        value = typed(node, dtype, False) if slot.single else Value(node, dtype, True)
        value.stored = slot.dtype
        return value

    def __enter__(self) -> Trace:
        self._outer = getattr(current, "trace", None)
        current.trace = self
        return self

    def __exit__(self, *_: object) -> None:
        if self._outer is None:
            del current.trace
        else:
            current.trace = self._outer

    # Calling the rule

    def keyword(self, name: str, default: Any = REQUIRED) -> Any:
        found = self.recorder.let("given.get({}, {})", name, default)
        if found.value is REQUIRED:
            raise TypeError(f"The rule needs a value for {name!r}.")
        return self.proxy(name, found)

    def proxy(self, name: str, found: Number) -> Any:
        """What the rule sees for a value that is looked up at every call."""
        recorder, value = self.recorder, found.value
        if type(value) in (int, float):
            recorder.guard("type({0}) is float or type({0}) is int", found)
            return found
        recorder.guard("type({}) is {}", found, type(value))
        if value is None or isinstance(value, (bool, str, torch.dtype)):
            recorder.branched = True
            recorder.guard("{} == {}", found, value)
            return value
        if isinstance(value, (tuple, list)):
            recorder.guard("len({}) == {}", found, len(value))
            return tuple(self.proxy(name, recorder.let("{}[{}]", found, index)) for index in range(len(value)))
        if isinstance(value, Spread):
            recorder.guard("{}.members == {}", found, value.members)
            offset = ir.field("segment") * recorder.scalar(recorder.let("{}.stride", found)).to(I64)
            offset = offset + ir.node("member", I64) if value.members else offset
            table = recorder.scalar(recorder.let("{}.on(site.device)", found))
            return Value(ir.node("peek", F64, table, offset), torch.float32, False)
        if isinstance(value, Tensor) and value.numel() == 1:
            peek = self.on_device and value.is_cuda and value.dtype in (torch.float32, torch.float64)
            recorder.guard(
                "{0}.numel() == 1 and {0}.is_cuda == {1} and {0}.dtype == {2}", found, value.is_cuda, value.dtype
            )
            if peek:
                self.peeked = True
                address = recorder.scalar(recorder.let("{}.to(site.device)", found))
                return typed(ir.node("peek", STORAGE[value.dtype][0], address, ir.const(0, I64)), value.dtype, False)
        elif not isinstance(value, np.generic):
            raise TypeError(
                f"{name}={value!r:.80} is not a number, a 0-d tensor, a boolean, a string, None, a tuple of these or a "
                "{glob: number} dict. Pass a Vector as a positional argument."
            )
        return self.proxy(name, recorder.let("{}.item()", found))

    def call(
        self,
        function: FunctionType,
        values: Sequence[Any],
        names: Sequence[str] | None = None,
        kept: Sequence[Any] = (),
    ) -> Any:
        """Runs `function` with `values` for its first arguments, or for `names`, and keywords for the others.

        `kept` are the values that the function is expected to update, such as an optimizer's state.
        """
        signature = _signature(function)
        bound = signature.bind_partial(**dict(zip(names, values))) if names else signature.bind_partial(*values)
        operands = {name: value for name, value in bound.arguments.items() if isinstance(value, Value)}
        for name, parameter in signature.parameters.items():
            if name not in bound.arguments and parameter.kind is not parameter.VAR_POSITIONAL:
                counted = name == "step" and self.step is not None
                bound.arguments[name] = self.step if counted else self.keyword(name, parameter.default)
        self._frames[function.__code__] = None
        try:
            with _Mode():
                returned = self.captures.shimmed(function)(*bound.args, **bound.kwargs)
        except Unfusable as error:
            raise error.located(function) from None
        frame = self._frames.pop(function.__code__)
        if frame is not None:
            self._called.append((function, operands, dict(frame.f_locals), kept))
        return returned

    # What the proxies report

    def note_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for code in [code for code, frame in self._frames.items() if frame is None]:
            frame: FrameType | None = sys._getframe(1)
            while frame is not None and frame.f_code is not code:
                frame = frame.f_back
            self._frames[code] = frame
        for arg in (*args, *kwargs.values()) if self._written else ():
            self._read_after_write |= any(
                arg is each and each.node is old for each, old in zip(self.operands, self._initial)
            )

    def note_write(self, target: Value, source: Value) -> None:
        self.note_call((source,), {})
        self._written |= any(target is operand for operand in self.operands)

    def measure(self, function: Callable[[tuple[int, ...]], int]) -> Number:
        self._shaped = True
        return self.recorder.let("{}(site.shape)", function)

    def shape(self) -> tuple[Number, ...]:
        return tuple(self.recorder.let("site.shape[{}]", dim) for dim in range(self.measure(len)))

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
            words = recorder.let("{}(given, context)", _seed)
            seed = recorder.scalar(recorder.let("{}[0]", words)), recorder.scalar(recorder.let("{}[1]", words))
        self._draws += 1
        return ir.node(kind, F32, *seed, as_value(0.0 if self.step is None else self.step).node, attr=self._draws - 1)

    def total(self, part: Node) -> Node:
        """Branches add to the same total when they reach `fp.total` by the same calls."""
        place, frame = [], sys._getframe(2)
        while frame.f_back and frame.f_code.co_name != "_trace_branch":
            place.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        key = (tuple(place), sum(known[0] == tuple(place) for known in self._totals))  # type: ignore[index]
        self._totals[key] = ir.node("total", F64, part, attr=self._total_ids.setdefault(key, len(self._total_ids)))
        return self._totals[key]

    # Finishing

    def _rounding(self) -> str:
        rounding = self.recorder.let("given.get('rounding', {})", self.default_rounding)
        if rounding.value not in ROUNDINGS:
            raise ValueError(f"rounding={rounding.value!r} is neither 'stochastic' nor 'nearest'.")
        self.recorder.guard("{} == {}", rounding, rounding.value)
        return rounding.value

    def settle(self, position: int) -> None:
        """Rounds an operand as its store will, so that what follows sees what would be read back."""
        slot, operand = self.slots[position], self.operands[position]
        value = operand.node
        source = value.args[0] if value.op == "cast" else value
        computed = value.axes & ELEMENT and source.op != "decode"
        if self._rounding() == "stochastic" and slot.dtype in NARROW and computed:
            tick = self.recorder.let("{}(context, {})", _tick, position) if self.step is None else self.step
            bits = ir.node("rounding_bits", I32, as_value(tick).node, attr=position)
            value = ir.node("dither", F32, value, bits, attr=slot.dtype)
        if not slot.single:
            operand.node = ir.decode(ir.encode(value, slot.dtype), slot.dtype)

    def finish(self, returned: Any, skipped: bool = False) -> Variant:
        stores = []
        for slot, operand, initial in zip(self.slots, self.operands, self._initial):
            if operand.node is not initial:
                self.settle(slot.position)
                stores.append(Store(slot, ir.encode(operand.node, slot.dtype)))
        updates = len(stores)
        items = returned if isinstance(returned, (tuple, list)) else () if returned is None else (returned,)
        results, scalars, position = [], [], len(self.slots)
        for value in map(as_value, items):
            self.note_call((value,), {})
            below = ir.walk([value.node], lambda node: node.op == "total")
            varies = any(node.op in ("reduce", "single", "field") for node in below) or not any(
                n.op == "total" for n in below
            )
            results.append(Result(value.elementwise, varies, value.dtype))
            if value.elementwise:
                stores.append(Store(Slot(position, value.dtype), ir.encode(value.node, value.dtype)))
                position += 1
            else:
                scalars.append(value.node.to(F64))
        program = Program(tuple(stores), tuple(scalars), tuple(self._totals.values()))
        self._refuse_lost_updates(program)
        may_alias = updates <= 1 and not self._read_after_write
        return Variant(
            program, None if skipped else tuple(results), isinstance(returned, (tuple, list)), may_alias, self._shaped
        )

    def _refuse_lost_updates(self, program: Program) -> None:
        used = set(ir.walk(program.roots))
        for function, operands, finals, kept in self._called:
            code = function.__code__
            for name, operand in operands.items():
                final = finals.get(name)
                if final is operand or not isinstance(final, Value):
                    continue
                unchanged = any(
                    operand is each and operand.node is old for each, old in zip(self.operands, self._initial)
                )
                expected = any(operand is each for each in kept)
                if (expected and unchanged) or (final.node not in used and (expected or not kept)):
                    remedy = f"Write in place: {name} -= ..., or {name}.copy_(...)."
                    problem = f"assigns to {name!r}, which changes a local variable and not the tensor"
                    raise self._lost(function, _line_of_assignment(function, name), problem, remedy)
            if not program.roots and not self.recorder.branched and not any(self.absent):
                remedy = "Write in place, as in p.add_(x) or p -= x, or return a value."
                raise self._lost(function, code.co_firstlineno, "changes nothing and returns nothing", remedy)

    @staticmethod
    def _lost(function: FunctionType, line: int, problem: str, remedy: str) -> Exception:
        error = rule_error(function, function.__code__.co_filename, line, problem, remedy)
        error.fusable = True
        return error


def _stored_names(instruction: dis.Instruction) -> tuple[Any, ...]:
    # From Python 3.13 one instruction may store a variable and load the next.
    return instruction.argval[:1] if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _line_of_assignment(function: FunctionType, name: str) -> int:
    code = function.__code__
    offsets = [
        instruction.offset
        for instruction in dis.get_instructions(code)
        if instruction.opname.startswith("STORE_") and name in _stored_names(instruction)
    ]
    lines = [line for start, end, line in code.co_lines() if line and offsets and start <= offsets[-1] < end]
    return lines[0] if lines else code.co_firstlineno
