"""The sizes of a rule's tensors, and the parameters that a trace holds for.

Most rules never look, and one trace serves all parameters. One that reduces along axes or broadcasts holds for a
pattern: the numbers of axes, and which sizes are 1 or equal. Every size in its program is then a product of the
example's sizes, and another parameter's take their place. Slices, literal sizes and stages pin it to the example.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .errors import Unfusable
from .numbers import Number, Recorder

Shape = tuple[int, ...]
# Each size in a program, with the positions in Site.atoms of its factors.
Factors = tuple[tuple[int, tuple[int, ...]], ...]


class Site(NamedTuple):
    """What a rule can learn about the parameter that it runs on."""

    shape: Shape
    device: torch.device
    members: int
    contiguous: bool  # whether all its operands are
    shapes: tuple[Shape, ...]  # of its operands
    atoms: Shape  # their distinct sizes above 1
    pattern: str
    exact: str

    def resizer(self, factors: Factors | None) -> Callable[[int], int]:
        if factors is None:
            return int
        return {size: math.prod(self.atoms[at] for at in atoms) if size else 0 for size, atoms in factors}.__getitem__


@functools.lru_cache(maxsize=4096)
def site_of(shapes: tuple[Shape, ...], device: torch.device, members: int, contiguous: bool, sharded: bool) -> Site:
    """How ranks share a tensor depends on its very sizes."""
    atoms = tuple(dict.fromkeys(size for shape in shapes for size in shape if size > 1))
    pattern = [[-1 - atoms.index(size) if size > 1 else size for size in shape] for shape in shapes]
    exact = repr(shapes)
    return Site(shapes[0], device, members, contiguous, shapes, atoms, exact if sharded else repr(pattern), exact)


class Sizes:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.site: Site = recorder.locals["site"]
        self.asked = False  # whether anything about a shape matters
        self.reordered = False  # whether torch may have laid some value out in another order than row-major
        self._pinned = False
        self._factors: dict[int, tuple[int, ...]] = {}
        self._handed_out: dict[str, Shape] = {}  # the sizes whose product each of these Numbers is

    def of(self, position: int = 0) -> Shape:
        """An operand's shape."""
        if not self._factors:
            self._require("pattern")
            self._factors = {0: (), 1: ()} | {size: (at,) for at, size in enumerate(self.site.atoms)}
            if not all(map(all, self.site.shapes)):
                self.pin()
        return self.site.shapes[position]

    def _require(self, field: str) -> None:
        self.asked = self.recorder.forked = True
        self.recorder.guard(f"site.{field} == {{}}", getattr(self.site, field))

    def pin(self) -> None:
        self._pinned = True
        self._require("exact")

    def contiguous(self) -> bool:
        self._require("contiguous")
        return self.site.contiguous

    def product(self, sizes: Sequence[int]) -> int:
        self.of()
        whole = math.prod(sizes)
        if not self._pinned:
            factors = tuple(sorted(at for size in sizes for at in self._factors[size]))
            if self._factors.setdefault(whole, factors) != factors:  # as 4 * 4 is, beside a 16
                self.pin()
        return whole

    def strides(self, shape: Shape) -> Shape:
        """Row-major ones."""
        return tuple(self.product(shape[axis:]) for axis in range(len(shape) + 1))[1:]

    def quotient(self, whole: int, part: int) -> int:
        rest = list(self._factors.get(whole, ()))
        for at in () if self._pinned else self._factors[part]:
            rest.remove(at) if at in rest else self.pin()
        return whole // part if self._pinned else self.product([self.site.atoms[at] for at in rest])

    @property
    def factors(self) -> Factors | None:
        return None if self._pinned else tuple(sorted(self._factors.items()))

    # Sizes as the rule has them

    def _number(self, sizes: Shape | None, template: str, *values: Any) -> Number:
        self.asked = True
        number = self.recorder.let(template, *values)
        number.varies = number.whole = True
        if sizes is not None:
            self._handed_out[number.name] = sizes
        return number

    def ndim(self) -> Number:
        return self._number(None, "len(site.shape)")

    def numel(self) -> Number:
        return self._number(self.site.shape, "{}(site.shape)", math.prod)

    def shape(self) -> tuple[Number, ...]:
        return tuple(self._number((self.site.shape[axis],), "site.shape[{}]", axis) for axis in range(self.ndim()))

    def number(self, size: int) -> Number | int:
        if size <= 1:
            return size
        atoms = [] if self._pinned else [f"site.atoms[{at}]" for at in self._factors[size]]
        return self._number((size,), " * ".join(atoms) or str(size))

    def size(self, given: Any) -> int:
        """A size that the rule gives, which may be -1."""
        if isinstance(given, Number) and given.name in self._handed_out:
            return self.product(self._handed_out[given.name])
        size = operator.index(given)
        if size < -1:
            raise Unfusable(f"asks for a size of {size}", "Sizes are not negative.", mistake=True)
        if size not in (1, -1):
            self.pin()
        return size

    def misfit(self, problem: str, remedy: str) -> Unfusable:
        return Unfusable(f"{problem}, for a parameter of shape {self.site.shape}", remedy, mistake=True)

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        whole = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(whole) - len(shape)):
                if size != 1 and whole[axis] not in (1, size):
                    listed = " and ".join(map(str, dict.fromkeys(filter(None, shapes))))
                    raise self.misfit(
                        f"combines shapes {listed}, which do not broadcast", "Check the state's shapes, and keepdim=."
                    )
                whole[axis] = size if size != 1 else whole[axis]
        return tuple(whole)
