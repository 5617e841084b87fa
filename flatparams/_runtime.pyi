from collections.abc import Callable, Sequence
from typing import Any, overload

from torch import Tensor

# Enums of csrc/, as names. A name's position is its value.
HEADER: tuple[str, ...]
FIELDS: tuple[str, ...]
REDUCTIONS: tuple[str, ...]
MOVES: tuple[str, ...]
FLOATS: tuple[str, ...]  # the dtypes that select_ranks reads

# How a segment's memory is reached: Access in csrc/forms.h.
DIRECT: int
SHARD: int
OPAQUE: int

# The bits of an operand's role in a Binding.
WRITTEN: int
OPTIONAL: int

INTERPRETER: int  # the device of a Queue that runs in Triton's interpreter
MAX_NARROW_COUNT: int  # an optimizer's count is Missing if it is a float32 and would pass this
MAX_OPERANDS: int  # of a Binding, besides the members of a stack
HAS_SHORTCUT: bool  # whether csrc/shortcut.h reads tensors directly

# A tensor no longer fits its layout.
class Stale(Exception): ...

# A kernel needs tensors that are None. The argument lists them as (operand, segment); counts follow the operands.
class Missing(Exception): ...

# A written operand shares memory with another in a way that the program does not allow.
class Overlap(Exception): ...

def trust(plain: type, /) -> None: ...
def ties(named: Any, /) -> tuple[tuple[Any, ...], tuple[Any, ...], bool]: ...
def writes(tensors: tuple[Tensor, ...], /) -> int: ...  # the sum of their version counters
def trained(leaves: tuple[Tensor, ...], /) -> bytes: ...  # whether each requires grad
def use_huge_pages(address: int, size: int, /) -> None: ...
def offer_pages(address: int, size: int, /) -> None: ...
def dtype_code(tensor: Tensor, /) -> int: ...
def select_ranks(parts: Any, ranks: Any, magnitude: bool, wide: bool, load: Any = None) -> bytearray: ...

class Guard:
    def __init__(self, whole: list[Any], entries: list[Any], check: Callable[[], bool] | None) -> None: ...
    def holds(self) -> bool: ...

class Forms:
    def __init__(self, rows: list[Any], /) -> None: ...

class Offsets:
    def __init__(self, buffers: Sequence[int], offsets: Sequence[int], /) -> None: ...

class Table:
    stamp: int
    pointers: list[int]
    @overload
    def __init__(self, forms: Forms, offsets: Offsets, buffers: list[int], watchers: list[Tensor], /) -> None: ...
    @overload
    def __init__(
        self,
        forms: Forms,
        tensors: tuple[Any, ...],
        gradients: bool,
        guard: Guard | None,
        matches: Callable[[int, Tensor], bool],
        watchers: list[Tensor],
        versioned: bool,
    ) -> None: ...
    def refresh(self) -> bool: ...
    def touch(self) -> None: ...

class Route:
    def __init__(
        self,
        move: int,
        operand: int,
        scratch: int,
        itemsize: int,
        offset: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        outputs: int,
        slab: int,
        /,
    ) -> None: ...

# A pass's address, its cost, and the slot and kind of each reduction.
_Pass = tuple[int, int, Sequence[tuple[int, int]]]

class Kernel:
    def __init__(
        self,
        id: int,
        passes: Sequence[_Pass],
        uses: int,
        writes: int,
        slots: int,
        returns: bool,
        /,
    ) -> None: ...
    def follow(
        self,
        sweeps: Sequence[tuple[_Pass, int, int, int, int, bool, Sequence[Route]]],
        bounds: Sequence[int],
        scratch: Sequence[tuple[int, bool]],
        /,
    ) -> None: ...

class Call:
    passes: int
    slots: int
    words: int
    queues: Any
    def redirect(self, operand: int, segment: int, pointer: int, /) -> None: ...
    def launch(self, index: int, /) -> None: ...
    def sweep(self, segments: Sequence[int], first: int, last: int, scratch: Sequence[tuple[int, int]], /) -> None: ...
    def count_only(self, segments: Sequence[int], /) -> None: ...
    def finish(self) -> None: ...
    def rows(self) -> list[tuple[int, tuple[Any, ...]]]: ...
    def row_of(self) -> list[int]: ...
    def kernels(self) -> tuple[int, ...]: ...
    def reduced_address(self) -> int: ...

def load_function(device: int, code: bytes, name: str, shared_bytes: int, /) -> int: ...
def capturing(stream: int, /) -> bool: ...

class Queue:
    def __init__(
        self,
        device: int,
        stream: int,
        frame: int,
        capacity: int,
        reduced: int,
        launches: Sequence[tuple[int, Any, int, int, int, Sequence[int]]],
        /,
    ) -> None: ...
    def submit(self, call: Call, first: int, last: int, begins: bool, /) -> None: ...
    def launch(self, launch: tuple[int, Any, int, int, int, Sequence[int]], /) -> None: ...

class Binding:
    def __init__(
        self,
        segments: Sequence[tuple[int, int, int, int, int, bool]],
        forms: list[Forms],
        entries: Sequence[Sequence[int]],
        roles: Sequence[int],
        staged: Sequence[tuple[int, int]],
        members: int,
        stacked: int,
        ready: Sequence[int],
        stream: bool,
        may_alias: bool,
        /,
    ) -> None: ...
    def prepare(
        self,
        classes: tuple[Any, ...],
        resolve: Callable[[int, int], Kernel],
        operands: tuple[Any, ...],
        numbers: list[Any],
        steps: Any,
        context: list[Any],
    ) -> Call: ...
    def recycle(self, call: Call, /) -> None: ...
    def execute(
        self,
        classes: tuple[Any, ...],
        resolve: Callable[[int, int], Kernel],
        operands: tuple[Any, ...],
        numbers: list[Any],
        steps: Any,
        context: list[Any],
    ) -> bytearray | None: ...
