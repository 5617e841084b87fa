"""A rule sees 16-bit tensors as float32, unless it has a branch of its own for them, such as Kahan summation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..kernels.ir import NARROW
from .branches import Numbers
from .errors import RuleError
from .numbers import Number, formula_of
from .trace import Trace, Variant

Traced = tuple[Variant, Callable[[int], Numbers], bool]
# A branch that only converts to float32 and back does what widening does, and widening rounds better.
CONVERSIONS = frozenset(["to", "type", "type_as", "float", "half", "bfloat16", "copy_", "clone", "detach"])
_LARGE = 1e30  # only the ends of float32's and bfloat16's ranges are beyond it and its reciprocal


def _asks_for_dtype(trace: Trace) -> bool:
    asks = trace.reads_bits or "dtype" in trace.captures.names
    return asks and any(port.dtype in NARROW for port in trace.ports)


def _course(trace: Trace) -> list[Any]:
    """What the rule did, apart from conversions.

    The `eps` of torch.finfo may be that of what it computes in. The ends of the range must fit where it stores.
    """
    limits = "finfo" in trace.captures.names and "bits" not in trace.captures.names

    def counts(number: Any) -> bool:
        return not (limits and 1 / _LARGE < abs(number.value if type(number) is Number else number) < _LARGE)

    steps = (step for step in trace.captures.steps if step[0] not in CONVERSIONS)
    return [(name, [formula_of(number) for number in numbers if counts(number)]) for name, numbers in steps]


def _does_more(narrow: Trace, widened: Trace) -> bool:
    return (
        widened.reads_bits
        or _course(narrow) != _course(widened)
        or not narrow.accesses.written <= widened.accesses.written
    )


def traced(run: Callable[[bool, list[Trace]], Traced]) -> Traced:
    """`run(widens, traces)` traces the rule. One that reads a dtype is traced both ways, and they are compared."""
    traces: list[Trace] = []
    try:
        wide = run(True, traces)
    except Exception:
        if not (traces and _asks_for_dtype(traces[-1])):
            raise
        return run(False, traces)
    widened = traces[-1]
    if not _asks_for_dtype(widened):
        return wide
    try:
        narrow = run(False, traces)
    except RuleError as error:
        if not error.mistake or _does_more(traces[-1], widened):
            raise
        return _guarded(wide, traces[-1])
    except ArithmeticError:
        raise
    except Exception:  # it insists on float32
        return _guarded(wide, traces[-1])
    return _guarded(narrow, widened) if _does_more(traces[-1], widened) else _guarded(wide, traces[-1])


def _guarded(chosen: Traced, other: Trace) -> Traced:
    """The choice holds only for numbers that take the same branch in the other trace too."""
    variant, make, lasting = chosen
    holds = other.recorder.function(0)

    def make_both(id: int) -> Numbers:
        numbers = make(id)
        return lambda *arguments: holds(*arguments) and numbers(*arguments)

    shaped = variant.shaped or other.sizes.asked
    return variant._replace(shaped=shaped), make_both, lasting and not other.captures.volatile
