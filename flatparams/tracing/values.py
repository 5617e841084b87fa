"""Value stands for one parameter's tensor while a rule is traced."""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from ..kernels import ir
from ..kernels.ir import F32, F64, I64, OTHER, STORAGE, Node
from ..kernels.maps import Map
from ..kernels.ops import MEMBER
from . import kinds
from .errors import FALLBACK, NoKernel, Unfusable
from .numbers import Number, Recorder
from .sizes import Shape, Sizes
from .windows import Window, lone

# Literals that are compiled in. Any other is a kernel argument, so that changing it needs no new kernel.
_COMPILED_IN = (0, 1, -1, 2, 0.5, math.inf, -math.inf)


class Tracer(Protocol):
    """What the proxies and the functions on them ask of the running trace."""

    recorder: Recorder
    reads_bits: bool
    accesses: Any
    widest: torch.dtype
    on_device: bool
    peeked: bool
    captures: Any
    sizes: Sizes
    depth: int
    falls_back: bool

    @property
    def members(self) -> int: ...
    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def device(self) -> torch.device: ...
    def noise(self, kind: str, seed: tuple[Node, Node] | None = None) -> Node: ...
    def total(self, part: Node) -> Node: ...


class _Current(threading.local):
    trace: Tracer


current = _Current()


class Memory:
    """What a tensor and its views share."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.twins: list[Memory] = []  # see Value.view_or_copy
        self.doubtful = False  # whether a twin has been written since


@dataclass(frozen=True)
class Selection:
    """The extent of `x[mask]`, whose length no trace can know. It is computed on all of x, and used under the mask."""

    mask: Node
    extent: Shape | None

    def refuse(self) -> Unfusable:
        return Unfusable(
            "needs the length or the order of what a mask selects, which differ from parameter to parameter",
            f"Choose with torch.where(mask, a, b) instead. {FALLBACK}",
        )


Extent = Shape | Selection | None


class Value:
    memory: Memory
    elementwise: bool  # if not, it is one value for the parameter, or for the whole model
    extent: Extent  # its shape, unless that is the parameter's for an elementwise one, or () for another
    window: Window | None = None  # unless it shows all of its memory in row-major order
    number = False  # whether it stands for a Python number, which an operator such as += does not change in place

    __array_ufunc__ = None
    __class__ = property(kinds.apparent_class)
    is_sparse = False

    def __init__(self, node: Node, dtype: torch.dtype, elementwise: bool, extent: Extent = None) -> None:
        self.memory, self.dtype, self.elementwise, self.extent = Memory(node), dtype, elementwise, extent
        self.stored = dtype  # the dtype that it would have, were 16-bit operands not widened

    @classmethod
    def of_shape(cls, node: Node, dtype: torch.dtype, shape: Shape) -> Value:
        """From a node with a value for each element."""
        if not shape and node.type != OTHER:
            return typed(lone(node), dtype, False)
        return cls(node, dtype, True, None if shape == current.trace.sizes.of() else shape)

    @property
    def node(self) -> Node:
        if self.window is None:
            return self.memory.node
        seen = self.window.read(self.memory.node, self.dtype)
        return seen if self.elementwise else lone(seen).to(_computed_in(self.dtype, False))

    @property
    def like_parameter(self) -> bool:
        return self.elementwise and self.extent is None

    @property
    def sizes(self) -> Shape:
        if isinstance(self.extent, Selection):
            raise self.extent.refuse()
        return current.trace.sizes.of() if self.like_parameter else self.extent or ()

    @property
    def count(self) -> int:
        return current.trace.sizes.product(self.sizes) if self.elementwise else 1

    def shaped_like(self, other: Value) -> bool:
        return (self.elementwise, self.extent) == (other.elementwise, other.extent) or (
            (self.extent, other.extent) != (None, None) and self.sizes == other.sizes
        )

    def seen(self) -> Window:
        return self.window or Window(self.count, Map(self.sizes, current.trace.sizes.strides(self.sizes)))

    def is_view(self, other: Value) -> bool:
        """Whether both show the same elements of one memory."""
        return self.memory is other.memory and self.window == other.window and self.shaped_like(other)

    def alias(self) -> Value:
        """Another tensor over the same memory."""
        view = object.__new__(Value)
        vars(view).update(vars(self))
        return view

    def through(self, map: Map) -> Value:
        """A view along a map of its memory."""
        view, sizes = self.alias(), current.trace.sizes
        if not (self.elementwise or self.window):
            view.extent = map.sizes or None
            return (
                view
                if map.numel == 1
                else Value.of_shape(typed(self.node, self.dtype, True).node, self.dtype, map.sizes)
            )
        window, own = Window(self.seen().count, map), map.sizes == sizes.of()
        view.elementwise = own or bool(map.sizes) or self.node.type == OTHER
        view.extent = None if own or not view.elementwise else map.sizes
        view.window = None if window.is_whole(sizes) and view.elementwise else window
        return view

    def copied(self) -> Value:
        copy = Value(self.node, self.dtype, self.elementwise, self.extent)
        copy.stored = self.stored
        return copy

    def view_or_copy(self, result: Value) -> Value:
        """`result`, where torch gives some parameters a view and others a copy. A write that shows which is refused."""
        result.memory, result.window = Memory(result.node), None
        for twin in [self.memory, *self.memory.twins]:
            twin.twins.append(result.memory)
            result.memory.twins.append(twin)
        return result

    def __hash__(self) -> NoReturn:
        raise kinds.identity_error()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Unfusable("copies or pickles a tensor outside torch", f"Use clone(). {FALLBACK}")

    def as_lone(self) -> Value:
        """Itself, but as one value for the parameter if it has one element."""
        if not self.elementwise or isinstance(self.extent, Selection) or self.count != 1:
            return self
        return Value.of_shape(as_value(self).node, self.dtype, ())

    def as_number(self) -> Value:
        number = Value(self.node, self.dtype, False)
        number.number = True
        return number

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(function, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "grad":
            raise Unfusable("reads .grad", "Pass flat.grad as another argument.", mistake=True)
        if name == "requires_grad" or not hasattr(Tensor, name):
            remedy = "Check the spelling, or choose parameters outside the rule, with select() or a glob."
            raise Unfusable(f"reads .{name}, which a rule's tensors lack", remedy, mistake=True)
        return functools.partial(call, name, self) if callable(getattr(Tensor, name)) else call(name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("memory", "dtype", "elementwise", "stored", "extent", "window", "number", "data"):
            raise Unfusable(f"sets .{name}, which a rule's tensors lack", "Set it outside the rule.", mistake=True)
        object.__setattr__(self, name, value)

    @property
    def data(self) -> Value:
        return self.alias()

    @data.setter
    def data(self, source: Any) -> None:
        source = as_value(source)
        if source.dtype != self.dtype or not source.shaped_like(self):
            raise Unfusable("assigns .data of another dtype or shape", "Write in place, with copy_().", mistake=True)
        if source.window:
            source = source.view_or_copy(source.copied())
        if source.memory is not self.memory:
            current.trace.accesses.rebind(self)
            self.memory, self.window = source.memory, None

    def become(self, view: Value) -> Value:
        """What a method such as `t_` does."""
        if current.trace.accesses.is_argument(self):
            raise Unfusable("changes the shape of an argument", "Use the form that gives a view.", mistake=True)
        vars(self).update(vars(view), window=view.window)
        current.trace.accesses.writes += 1
        return self

    def assign(self, source: Any) -> Value:
        """What an in-place operation does with its result."""
        source = as_value(source)
        if source.elementwise and not self.elementwise and source.extent is not None and source.count == 1:
            source = Value(lone(source.node), source.dtype, False)
        if source.elementwise and not self.elementwise:
            raise Unfusable(
                "writes a whole tensor into a per-parameter value", "Reduce it first, with sum() or norm()."
            )
        if not self.dtype.is_floating_point and source.dtype.is_floating_point and source.node.op != "decode":
            raise Unfusable(
                f"writes floating-point values into a {self.dtype} tensor", "Convert that tensor to float first."
            )
        current.trace.accesses.write(self)
        if source.elementwise and source.extent != self.extent:
            extra = max(len(source.sizes) - len(self.sizes), 0)
            if current.trace.sizes.broadcast([source.sizes, self.sizes]) != (1,) * extra + self.sizes:
                problem = f"writes shape {source.sizes} into shape {self.sizes}"
                raise current.trace.sizes.misfit(problem, "Check the state's shape, and keepdim=.")
            source = expanded(source, (1,) * extra + self.sizes)
        node = source.node
        if OTHER not in (node.type, self.memory.node.type):
            node = typed(as_held(source, self.dtype), self.dtype, self.elementwise or bool(self.window)).node
        if self.window:
            node = self.window.written(self.memory.node, node, self.dtype, current.trace.sizes)
        self.memory.node = node
        return self

    def __bool__(self) -> bool:
        differs = "from element to element" if self.elementwise else "from parameter to parameter, inside the kernel"
        raise Unfusable(
            f"branches on a tensor, which differs {differs}",
            f"Choose with torch.where(condition, a, b) instead. {FALLBACK}",
        )

    def __float__(self, *_: Any, **__: Any) -> NoReturn:
        raise Unfusable(
            "takes a tensor's value out of torch, which would stop the kernel",
            f"Keep it a tensor: use torch's functions on it, and return it if you need it. {FALLBACK}",
        )

    __int__ = __index__ = __array__ = __format__ = __str__ = __float__

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Any:
        raise Unfusable("loops over a tensor", f"Write it with operations on the whole tensor. {FALLBACK}")

    def __getitem__(self, index: Any) -> Value:
        if self.node.axes & MEMBER and index in (0, -1):
            member = ir.const(0, I64) if index == 0 else ir.node("members", I64) - 1
            return Value(ir.substitute([self.node], {ir.node("member", I64): member})[0], self.dtype, self.elementwise)
        if takes_all(index):
            return self.alias()
        if self._is_mask(index):
            selection = Selection(as_value(index).node, None if self.like_parameter else self.sizes)
            selected = typed(as_value(self).node, self.dtype, True, selection)
            selected.stored = self.stored
            return selected
        return call(operator.getitem, self, index)

    def _is_mask(self, index: Any) -> bool:
        fits = isinstance(index, Value) and index.dtype == torch.bool and index.shaped_like(self)
        return fits and self.node.type != OTHER

    def __setitem__(self, index: Any, source: Any) -> None:
        items = index if type(index) is tuple else (index,)
        if self._is_mask(index) and not as_value(source).elementwise:
            call("masked_fill_", self, index, source)
        elif self._is_mask(index) and source.extent == self[index].extent:
            everywhere = as_value(source).copied()
            everywhere.extent = source.extent.extent
            call("copy_", self, call("where", index, everywhere, self))
        elif any(isinstance(item, (Value, Tensor, list, tuple, bool)) for item in items):
            call(_put_, self, index, source)
        elif not (isinstance(source, Value) and source.is_view(self[index])):  # as after x[0] += 1
            call("copy_", self[index], source)


def takes_all(index: Any) -> bool:
    """Whether it is `...` or `:`."""
    return index is Ellipsis or (isinstance(index, slice) and index.start is index.stop is index.step is None)


def _put_(target: Tensor, index: Any, source: Any) -> None:
    target[index] = source


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Applies a torch function, or the function or method of a name."""
    return current.trace.apply(function, args, kwargs)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Value, *others: Any) -> Any:
        sources = (*others, self) if reflected else (self, *others)
        if not self.number:
            return call(name, *sources)
        values = [as_value(source) for source in sources]
        if not all(value.number for value in values):
            return call(name.removesuffix("_"), *sources)
        if name.startswith(("div", "pow", "floor_divide", "remainder")):
            current.trace.captures.refuse_handler()
        if name.startswith(("add", "sub", "neg")) and all(value.dtype == torch.bool for value in values):
            sources = tuple(typed(value.node, torch.int64, False) for value in values)  # True + True is 2
        return call(name.removesuffix("_"), *sources).as_number()

    return method


_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow", "matmul": "matmul"}
_ARITHMETIC |= {"floordiv": "floor_divide", "mod": "remainder", "lshift": "bitwise_left_shift"}
_ARITHMETIC |= {"rshift": "bitwise_right_shift"}
for _method, _name in (_ARITHMETIC | {name: f"bitwise_{name}" for name in ("and", "or", "xor")}).items():
    setattr(Value, f"__{_method}__", _operator(_name))
    setattr(Value, f"__r{_method}__", _operator(_name, reflected=True))
    setattr(Value, f"__i{_method}__", _operator(_name + "_"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"):
    setattr(Value, f"__{_name}__", _operator(_name))
for _method, _name in {"invert": "bitwise_not", "pos": "positive"}.items():
    setattr(Value, f"__{_method}__", _operator(_name))
# As a method, `where` takes the tensor before the condition.
setattr(Value, "where", lambda self, condition, other: call("where", condition, self, other))  # noqa: B010


def as_value(source: Any) -> Value:
    """Reads a Value. A number becomes a 0-d one."""
    trace = current.trace
    if isinstance(source, Value):
        trace.accesses.read(source)
        return source
    if isinstance(source, Tensor):
        if source.numel() != 1:
            raise Unfusable(
                "uses a tensor that does not come from its arguments",
                f"Pass it in as a Vector, with one tensor per parameter. {FALLBACK}",
            )
        trace.recorder.volatile = True
    if isinstance(source, (Tensor, np.generic)):
        source = source.item()
    concrete = source.value if isinstance(source, Number) else source
    if isinstance(concrete, (complex, list, tuple)) and trace.depth:
        raise NoKernel
    if not isinstance(concrete, (int, float)):
        raise Unfusable(
            f"computes with a {type(concrete).__name__}, which is not a real number or a tensor",
            "Check the call's arguments.",
        )
    compiled = source is concrete and (source in _COMPILED_IN or source != source)
    node = ir.const(source, F64) if compiled else trace.recorder.scalar(source)
    if isinstance(concrete, bool):
        return Value(node.to(ir.BOOL), torch.bool, False).as_number()
    # A keyword counts as a float even when it is an int, so that going from 1 to 0.5 needs no new kernel.
    if isinstance(concrete, int) and (source is concrete or source.whole):
        return Value(ir.const(source, I64) if compiled else node.to(I64), torch.int64, False).as_number()
    return Value(node, torch.float32, False).as_number()


def _computed_in(dtype: torch.dtype, elementwise: bool) -> str:
    return F64 if dtype.is_floating_point and not elementwise else STORAGE[dtype][1]


def typed(node: Node, dtype: torch.dtype, elementwise: bool, extent: Extent = None) -> Value:
    """`node` as a tensor of `dtype`, rounded or wrapped to it. A 0-d float32 keeps float64's precision."""
    raw, computed = STORAGE[dtype]
    if raw != computed and dtype != torch.bool:
        node = ir.decode(ir.encode(node, dtype), dtype)
    return Value(node.to(_computed_in(dtype, elementwise)), dtype, elementwise, extent)


def typed_like(node: Node, dtype: torch.dtype, like: Value) -> Value:
    return typed(node, dtype, like.elementwise, like.extent)


def expanded(value: Value, shape: Shape | None) -> Value:
    """A view that broadcasts it to `shape`, which is None for the parameter's."""
    sizes = current.trace.sizes
    if shape is None and value.extent is None:
        return value if value.elementwise else value.view_or_copy(typed(value.node, value.dtype, True))
    shape = sizes.of() if shape is None else shape
    if -1 in shape or sizes.broadcast([value.sizes, shape]) != shape:
        raise sizes.misfit(f"expands shape {value.sizes} to {shape}", "Only an axis of size 1 can be expanded.")
    if not value.elementwise and sizes.product(shape) != 1:
        return value.view_or_copy(Value.of_shape(typed(value.node, value.dtype, True).node, value.dtype, shape))
    map = value.seen().map
    strides = (0,) * (len(shape) - len(map.sizes)) + tuple(0 if size == 1 else stride for size, stride in map.axes)
    return value.through(Map(shape, strides, map.offset))


def _broadcast(values: list[Value]) -> tuple[list[Node], Extent]:
    """Their nodes along the shape that they have together, and its extent."""
    extents = [value.extent for value in values if value.elementwise]
    axes = max((len(value.sizes) for value in values if not value.elementwise), default=0)
    if not extents:
        return [value.node for value in values], (1,) * axes or None
    if axes <= 1 and extents.count(extents[0]) == len(extents):
        return [value.node for value in values], extents[0]
    sizes = current.trace.sizes
    shape = sizes.broadcast([value.sizes for value in values])
    nodes = [(expanded(value, shape) if value.elementwise else value).node for value in values]
    return nodes, None if shape == sizes.of() else shape


def as_held(value: Value, dtype: torch.dtype) -> Node:
    """What a 0-d tensor of `dtype` would hold of it, for a user's rule to compare. See `typed`."""
    trace = current.trace
    rounds = dtype == trace.widest == torch.float32 and value.node.type == F64 and trace.captures.users
    return value.node.to(F32).to(F64) if rounds and not value.elementwise else value.node


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else dtype != torch.bool


def promote(*sources: Any, floating: bool = False) -> list[Value]:
    """The sources in their common dtype, by torch's rules: a 0-d value changes the kind of a tensor, not its width."""
    values = [as_value(source) for source in sources]
    for value in values:
        if value.node.type == OTHER:
            if value.node.args[0].op != "read":
                raise NoKernel
            raise NotImplementedError(
                f"has dtype {value.dtype}; arithmetic takes float16, bfloat16, float32 and float64"
            )
    elementwise = any(value.elementwise for value in values)
    tensors = [value for value in values if not value.number]
    deciding = [value for value in tensors if value.elementwise or value.extent] or tensors or values
    dtype = functools.reduce(torch.promote_types, (value.dtype for value in deciding))
    everything = [value.dtype for value in values] + [torch.float32] * floating
    if max(map(_kind, everything)) > _kind(dtype):
        dtype = functools.reduce(torch.promote_types, everything)
        dtype = torch.promote_types(dtype, current.trace.widest) if dtype.is_floating_point else dtype
    # As in torch, a number that meets a 0-d tensor is rounded to its dtype.
    meets = not elementwise and not all(value.number for value in values)
    nodes, extent = _broadcast(values)
    nodes = [as_held(value, dtype) if meets and value.number else node for value, node in zip(values, nodes)]
    return [Value(node.to(_computed_in(dtype, elementwise)), dtype, elementwise, extent) for node in nodes]
