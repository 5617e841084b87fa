"""What the two code generators share: naming values once, in scopes that follow the loops of the kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from .ir import I64, Node, node, walk
from .ops import BLOCK, MEMBER, OPS
from .schedule import Pass

LOOPS = ("fold", "ranked")


class Emitter:
    """A subclass renders arithmetic in `arithmetic`, and each structural op in a method `_<op>`."""

    def __init__(self, work: Pass) -> None:
        self.work = work
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def arithmetic(self, value: Node) -> str:
        raise NotImplementedError

    def emit(self, root: Node) -> str:
        for value in walk([root], lambda value: value in self.names or value.op in LOOPS):
            if value not in self.names:
                render = getattr(self, f"_{value.op}") if OPS[value.op].structural else self.arithmetic
                self.names[value] = render(value)
        return self.names[root]

    def hoist(self, roots: Iterable[Node], axes: int) -> None:
        """Emits here all under `roots` that does not vary along `axes`, so that no loop repeats it."""
        for value in walk(roots, self.names.__contains__):
            if not value.axes & (axes | MEMBER | BLOCK):
                self.emit(value)

    def at_member(self, name: str) -> None:
        """Within the present scope, values are those of this member of the stack, also inside a loop over another."""
        self.names = {known: its for known, its in self.names.items() if not known.axes & MEMBER}
        self.names[node("member", I64)] = name

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = dict(self.names)
        yield
        self.names = outer
