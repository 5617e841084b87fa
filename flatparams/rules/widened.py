"""In the plain loop a rule gets the real tensors, so it can tell them apart, and torch computes on wider copies."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import weakref
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..tracing import bytecode, expressions
from ..tracing.widening import CONVERSIONS

_OF_THE_REAL = ("grad", "grad_fn", "requires_grad", "is_leaf", "data_ptr", "untyped_storage")
_CASTS = ("float", "to", "type", "type_as", "as_tensor", "asarray")
_WIDTH = frozenset({"dtype", "element_size", "itemsize", "bits"})


def _tensors(arguments: Iterable[Any]) -> list[Tensor]:
    items = (item for each in arguments for item in (each if type(each) in (list, tuple) else [each]))
    return [item for item in items if isinstance(item, Tensor)]


class Redirected(TorchFunctionMode):
    """Gives each torch function the working copies in place of the real tensors, whose ids are the keys."""

    def __init__(self, copies: Mapping[int, Tensor], widened: Iterable[Tensor], largest: float) -> None:
        """`largest` is the largest value that the real 16-bit tensors hold."""
        self.copies, self.largest = copies, largest
        # Those that would be 16-bit. Torch copies such a tensor to make it float32.
        self.widened = weakref.WeakValueDictionary({id(tensor): tensor for tensor in widened})

    def _working(self, value: Any) -> Any:
        return (
            type(value)(map(self._working, value))
            if type(value) in (list, tuple)
            else self.copies.get(id(value), value)
        )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        if name in _OF_THE_REAL:
            return function(*args, **kwargs)
        working, keywords = self._working(args), {key: self._working(value) for key, value in kwargs.items()}
        if name.startswith("nan_to_num") and id(working[0] if working else keywords["input"]) in self.widened:
            keywords |= zip(("input", "nan", "posinf", "neginf"), working)
            limits = {"posinf": self.largest, "neginf": -self.largest}
            keywords |= {key: limit for key, limit in limits.items() if keywords.get(key) is None}
            working = (keywords.pop("input"),)
        result = function(*working, **keywords)
        if not isinstance(result, Tensor):
            return result
        if self.widened and result.dtype == torch.float32:
            sources = [each for each in _tensors([*working, *keywords.values()]) if each.is_floating_point()]
            sources = [each for each in sources if each.ndim] or sources
            if sources and all(id(each) in self.widened for each in sources) and not self._widens(name, args, kwargs):
                self.widened[id(result)] = result
            elif name in _CASTS and sources and result is sources[0] and id(result) in self.widened:
                return result.clone()
        return next((real for real in (*args, kwargs.get("out")) if self.copies.get(id(real)) is result), result)

    def _widens(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
        """Whether the call asks for float32. As `p.dtype` of a widened p, that stands for p's 16 bits."""
        if name != "float" and not any(each is torch.float32 for each in (*args, *kwargs.values())):
            return False
        return not any(id(self._working(each)) in self.widened for each in expressions.dtype_owners())


def _only_converts(code: CodeType, offset: int) -> bool:
    """Whether the test at `offset` chooses between branches that at most convert and copy tensors, or raise."""
    later = [each for each, _ in bytecode.instructions(code) if each.offset > offset and each.opname != "TO_BOOL"]
    if "JUMP" not in later[0].opname:
        return False
    end, plain = later[0].argval, True
    for each in later[1:]:
        if each.offset >= end or each.opname == "RAISE_VARARGS":
            return plain or each.opname == "RAISE_VARARGS"
        if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            end = max(end, each.argval)
        elif each.opname.startswith("RETURN"):
            end = later[-1].offset + 1
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            plain &= each.argval in CONVERSIONS | {"data", "dtype"} or isinstance(
                vars(torch).get(each.argval), torch.dtype
            )
        elif each.opname == "LOAD_GLOBAL":
            plain &= each.argval == "torch"
        else:
            number = each.opname.startswith(("LOAD_CONST", "LOAD_SMALL")) and type(each.argval) in (int, float)
            plain &= not number and not each.opname.startswith(("BINARY", "INPLACE", "UNARY"))
    return plain


def _reads_range(code: CodeType, half: bool) -> bool:
    """Whether it has `torch.finfo(...).max` or the like. Methods and modules' functions are loaded in other ways."""
    ends = ("max", "min", *(("tiny", "smallest_normal") if half else ()))
    pairs = itertools.pairwise(each for each, _ in bytecode.instructions(code)) if "finfo" in code.co_names else ()
    return any(
        each.opname == "LOAD_ATTR" and each.argrepr in ends and before.opname != "LOAD_GLOBAL" for before, each in pairs
    )


def _reads_bits(code: CodeType) -> bool:
    """Whether it has `nextafter` or `view(torch.int16)`."""
    loads = " ".join(each.argval for each, _ in bytecode.instructions(code) if each.opcode in dis.hasname)
    return bool(re.search(r"\bnextafter_?\b|\bview torch (u?int16|short)\b", loads))


@functools.lru_cache(maxsize=1024)
def _branches_on_width(code: CodeType, half: bool) -> bool:
    if _reads_range(code, half) or _reads_bits(code):
        return True
    holders: set[str] = set()

    def is_width(path: expressions.Path) -> bool:
        return bool(path.attributes() & _WIDTH) or (path.kind == "local" and path.key in holders)

    for event in expressions.events(code):
        if event.kind == "bind" and is_width(event.operands[1]):
            holders.add(event.operands[0].key)
        tests = event.kind in ("is", "compare") and any(map(is_width, event.operands))
        if tests and not _only_converts(code, event.offset):
            return True
    return any(_branches_on_width(each, half) for each in code.co_consts if isinstance(each, CodeType))


def has_a_branch_for_16_bits(function: FunctionType, half: bool) -> bool:
    """Whether it, or a helper, does more for some dtypes than convert them. It then gets its tensors as they are.

    A trace finds this out by trying both. The loop may run a rule only once, so it reads the instructions.
    `half` says whether some tensors are float16.
    """
    pending, seen = [function], set()
    while pending:
        function = pending.pop()
        if function in seen or f"{function.__module__}.".startswith(("torch.", "numpy.", "flatparams.")):
            continue
        seen.add(function)
        if _branches_on_width(function.__code__, half):
            return True
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for use in bytecode.uses(function.__code__, frozenset(cells)):
            value: Any = cells[use.name].cell_contents if use.kind == "cell" else function.__globals__.get(use.name)
            for name in use.attributes:
                value = getattr(value, name, None)
            value = value.func if isinstance(value, functools.partial) else getattr(value, "__func__", value)
            value = value.__wrapped__ if getattr(type(value), "is_rule", False) else value
            pending += [value] if isinstance(value, FunctionType) else []
    return False
