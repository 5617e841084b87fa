"""What a rule reads from outside itself. Each such value is guarded, or else the rule is traced at every call."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import operator
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from . import bytecode, expressions, kinds, watch
from .constants import is_constant, same_constant
from .errors import FALLBACK, RuleError, Unfusable, UntraceableType, frames_of_trace, is_users, rule_error
from .functions import FUNCTIONS, total
from .numbers import Recorder, is_number
from .stages import FACTORIES
from .standins import BUILTINS, ONCE, STAND_INS, StandIn, class_in_loop, stateful
from .values import Value
from .watch import CONTAINERS

_PURE_PACKAGES = ("torch", "math", "operator", "_operator", "functools", "_functools", "builtins", "flatparams")
_NOT_HELPERS = ("torch.", "numpy.", "flatparams.tracing.", "flatparams.kernels.")
_IMPURE_BUILTINS = ("globals", "eval", "open", "input", "__import__")
_PURE_IN_TORCH = ("is_tensor", "promote_types")
_SETTINGS = ("get_", "is_", "are_", "current_", "initial_", "device_count")
_NESTED = 256  # a container inside another is watched up to this size, since watching it takes a copy at every call


def _package(value: Any) -> str:
    return (value.__name__ if isinstance(value, types.ModuleType) else value.__module__ or "").partition(".")[0]


def _library(value: object) -> bool:
    """Whether it is a module, function or class whose results depend on its arguments alone."""
    if isinstance(value, types.BuiltinFunctionType) and not isinstance(value.__self__, (types.ModuleType, type(None))):
        return False
    plain = isinstance(value, (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type))
    return isinstance(value, np.ufunc) or (plain and _package(value) in _PURE_PACKAGES)


def _reads_settings(value: Any) -> bool:
    """Whether it is a function of torch's that computes on no tensor, as get_num_threads does."""
    if not callable(value) or isinstance(value, (type, np.ufunc)) or not _library(value) or _package(value) != "torch":
        return False
    name = value.__name__.removeprefix("special_")
    known = name in FUNCTIONS or name.rstrip("_") in FUNCTIONS or name in _PURE_IN_TORCH or name in FACTORIES
    # That table has every function that takes tensors.
    return not (known or value in torch.overrides.get_testing_overrides())


def _helper(value: Any) -> types.FunctionType | None:
    """The function to trace through, if `value` is one."""
    function = value.__wrapped__ if getattr(type(value), "is_rule", False) else value
    traced = isinstance(function, types.FunctionType) and not f"{function.__module__}.".startswith(_NOT_HELPERS)
    return function if traced else None


def _container(holder: Any) -> Any:
    """It, or the dict of its attributes, or None. Importing a submodule changes a module, so those are left out."""
    container = holder if isinstance(holder, CONTAINERS) else getattr(holder, "__dict__", None)
    return container if isinstance(container, CONTAINERS) and not isinstance(holder, types.ModuleType) else None


def _is_data(value: Any, depth: int = 2) -> bool:
    """Whether a rule that uses it runs no code by that."""
    if type(value) in (dict, list, tuple, set) and depth and len(value) <= _NESTED:
        return all(_is_data(item, depth - 1) for item in _contents(value))
    return type(value) in (torch.Tensor, torch.nn.Parameter, np.ndarray) or is_constant(value)


def _contents(container: Any) -> list[Any]:
    return [*container.values(), *container] if isinstance(container, dict) else list(container)


class Captures:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._copies: dict[types.FunctionType, types.FunctionType] = {}
        self._containers: dict[int, tuple[Any, types.FunctionType, bytecode.Use]] = {}
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._totals = self._watched = False
        self.mutable: list[Any] = []  # what it reads from outside and no guard covers
        self.subclasses = False  # whether it names a subclass of Tensor
        self.users = False  # whether a user's function is running, and not one of this library's
        self.names: set[str] = set()  # the globals and attributes in the user's code
        self.steps: list[Any] = []  # the torch functions that it called, each with its numbers

    @property
    def volatile(self) -> bool:
        return self.recorder.volatile or bool(self.mutable)

    def shimmed(self, function: types.FunctionType) -> types.FunctionType:
        """A copy of `function`, and of the helpers that it calls, that finds stand-ins for builtins and modules."""
        if function in self._copies:
            return self._copies[function]
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        closure = {name: types.CellType() for name in cells}
        scope = BUILTINS | function.__globals__
        copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, tuple(closure.values()))
        copy.__kwdefaults__ = function.__kwdefaults__
        self._copies[function] = copy
        if _package(function) != "flatparams":
            self._guard_function(function)
        for use in bytecode.uses(code, frozenset(cells)):
            name = use.name
            if use.kind == "store":
                raise _error(function, use, f"assigns to {name!r}, which lives outside it", "Return the value instead.")
            if use.kind == "import":
                self.recorder.volatile |= name.partition(".")[0] not in ("math", "flatparams")
            elif use.kind == "cell":
                self._watch(function, use, cells[name].cell_contents, "{}.cell_contents", cells[name])
                closure[name].cell_contents = self._stand_in(cells[name].cell_contents)
            elif name in function.__globals__:
                self._watch(function, use, function.__globals__[name], "{}.get({})", function.__globals__, name)
                scope[name] = self._stand_in(function.__globals__[name])
            else:
                self.recorder.volatile |= not hasattr(builtins, name) or name in _IMPURE_BUILTINS
                if _package(function) != "flatparams":
                    self.recorder.guard("{} not in {}", name, function.__globals__)
        return copy

    def _guard_function(self, function: types.FunctionType) -> None:
        self.recorder.guard("{}.__code__ is {}", function, function.__code__)
        if function.__defaults__:
            self.recorder.guard("{}.__defaults__ is {}", function, function.__defaults__)
        if function.__kwdefaults__:
            self.recorder.guard("{}.__kwdefaults__ == {}", function, dict(function.__kwdefaults__))
        self.names |= bytecode.names(function.__code__)
        self._watched |= watch.is_needed(function.__code__)

    def _stand_in(self, value: Any) -> Any:
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, self._make_stand_in(value)
        return self._stand_ins[id(value)][1]

    def _make_stand_in(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return value if _package(value) == "flatparams" else StandIn(value, replace=self._stand_in)
        if helper := _helper(value):
            defaults = (*(helper.__defaults__ or ()), *(helper.__kwdefaults__ or {}).values())
            if not is_constant(defaults):
                self._mutable(defaults)
            return StandIn(value, self.shimmed(helper), self._stand_in)
        if _reads_settings(value):
            return StandIn(value, functools.partial(self._setting, value))
        return STAND_INS.get(id(value), value)

    def _setting(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function.__name__.startswith(_SETTINGS) and not kwargs and is_constant(args):
            found = self.recorder.fixed(function, *args)
            self.recorder.volatile |= not is_constant(found)
            return found
        self.recorder.volatile = True
        return function(*args, **kwargs)

    def _mutable(self, value: Any) -> None:
        self._watched |= not _is_data(value)
        self.mutable.append(value)

    def _watch(self, function: types.FunctionType, use: bytecode.Use, root: Any, template: str, *holders: Any) -> None:
        """Guards what `use` reaches from `root`, which `template` finds in the `holders`."""
        path = [root]
        for attribute in use.attributes:
            if is_constant(path[-1]) or isinstance(path[-1], torch.Tensor) or not hasattr(path[-1], attribute):
                break
            path.append(getattr(path[-1], attribute))
        value = path[-1]
        if stateful(value):
            problem = f"uses {'.'.join([use.name, *use.attributes])}, which has a state of its own"
            raise _error(function, use, problem, "Pass a number as a keyword, or use torch.rand_like and seed=.")
        self._totals |= value is total
        if _package(function) == "flatparams" and use.kind == "global":
            return  # nothing rebinds this library's globals
        self.subclasses |= isinstance(value, type) and issubclass(value, torch.Tensor) and value is not torch.Tensor
        fixed = (callable(value) and _library(value)) or isinstance(
            value, (torch.dtype, torch.memory_format, torch.layout)
        )
        if isinstance(root, types.ModuleType) and _library(root) and (fixed or root is math):
            return
        found = self.recorder.let(template, *holders)
        for attribute in use.attributes[: len(path) - 1]:
            found = self.recorder.let("getattr({}, {}, None)", found, attribute)
        if is_constant(value):
            self.recorder.guard("{0} is {1}[0] or {2}({0}, {1}[0])", found, (found.value,), same_constant)
        elif _helper(value) or (_library(value) and not isinstance(value, types.ModuleType)):
            self.recorder.guard("{} is {}", found, value)
            # Reached through an object, it runs as it is and not as its stand-in.
            if not all(isinstance(each, types.ModuleType) for each in path[:-1]):
                self._watched = True
                self.recorder.volatile |= _reads_settings(value)
            if _helper(value) and _package(_helper(value)) != "flatparams":
                self.recorder.guard("len(vars({})) == {}", found, len(vars(value)))
                if vars(_helper(value)).keys() - {"__wrapped__"}:
                    self._mutable(value)
            self._stand_in(value)
        else:
            self._mutable(value)
            # As in stats["norms"].append(x), or a method that appends to self.norms.
            inner = _contents(_container(getattr(value, "__self__", value)) or ())[:_NESTED]
            path += [item for item in inner if isinstance(item, CONTAINERS) and len(item) <= _NESTED]
        for container in map(_container, path):
            if container is not None:
                self._containers.setdefault(id(container), (container, function, use))

    def note(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.steps.append((name, [each for each in (*args, *kwargs.values()) if is_number(each)]))

    def casts_like_widened(self, targets: Sequence[Any]) -> bool:
        """Whether a cast is `m.to(p.dtype)` or `m.type_as(p)` of a widened p, which does not ask for float32."""
        likes = [*targets, *expressions.dtype_owners()] if self.users else []
        return any(type(each) is Value and each.stored != each.dtype for each in likes)

    def refuse_handler(self) -> None:
        """For an operation on a value from the kernel that in the plain loop may raise, as 1 / x.item() does."""
        if any(is_users(frame) and bytecode.is_handled(frame) for frame in frames_of_trace(sys._getframe())):
            raise Unfusable(
                "would catch an error from a number that the kernel computes, and a kernel raises none",
                f"Test for the case with torch.where(x == 0, a, b). {FALLBACK}",
            )

    @contextlib.contextmanager
    def running(self, function: types.FunctionType) -> Iterator[None]:
        self.users = _package(function) != "flatparams"
        watched = self.recorder.decides = self.users and (self._watched or self.recorder.volatile)
        token = kinds.class_in_loop.set(class_in_loop)
        try:
            with (
                self._unchanged(),
                torch.no_grad(),
                watch.Watch(function, self)() if watched else contextlib.nullcontext(),
            ):
                yield
        except NotImplementedError as error:
            if not (self.users and str(error).startswith("has dtype")):
                raise
            raise UntraceableType(f"A tensor given to rule {function.__name__!r} {error}. {FALLBACK}") from None
        finally:
            kinds.class_in_loop.reset(token)
            self.users = False

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Undoes and refuses a change to a captured list, dict or object, which would be left holding proxies."""
        watched = [(*entry, entry[0].copy()) for entry in self._containers.values()]
        try:
            yield
        finally:
            changed = []
            for container, function, use, saved in watched:
                if len(saved) != len(container) or any(map(operator.is_not, _contents(saved), _contents(container))):
                    if isinstance(container, set) and container == saved:
                        continue  # a copy of a set may have another order
                    changed.append((function, use, f"changes {use.name!r}, which lives outside it"))
                    container.clear()
                    (container.extend if hasattr(container, "extend") else container.update)(saved)
        if changed:
            raise _error(*changed[0], "Return the value instead.")

    def refuse_loop(self, error: RuleError) -> RuleError:
        """`error`, closed to a fallback if the rule needs the whole model at once."""
        if self._totals and not error.mistake:
            error.args = (error.args[0].replace(FALLBACK, "A rule with fp.total cannot fall back to a plain loop."),)
            error.mistake = True
        return error


def _error(function: types.FunctionType, use: bytecode.Use, problem: str, remedy: str) -> RuleError:
    return rule_error(function, function.__code__.co_filename, use.line, f"{problem}, {ONCE}", f"{remedy} {FALLBACK}")
