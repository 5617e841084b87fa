"""The form in which Vectors are pickled. docs/formats.md describes it, and every later release must open it."""

from __future__ import annotations

from typing import Any

from ..memory.layout import Layout
from ..memory.operand import Borrowed
from ..memory.owned import Owned
from ..versioning import Format
from . import arithmetic

FORMAT = Format("Vector")


def dump(memory: Owned) -> dict[str, Any]:
    segments = memory.layout.segments
    memory.layout.require_whole("pickling", "Save state_dict() with torch.distributed.checkpoint.")
    return {
        "format": FORMAT.number,
        "tensors": dict(zip(memory.layout.names, memory.carve_segments())),
        "ties": {segment.name: list(segment.aliases) for segment in segments if segment.aliases},
        "buffers": [segment.name for segment in segments if segment.buffer],
        "align": {segment.name: segment.align for segment in segments if segment.align > 1},
    }


def load(state: dict[str, Any]) -> Owned:
    source = Borrowed(state["tensors"], state["buffers"])
    layout = Layout.of(
        segment._replace(aliases=tuple(state["ties"].get(segment.name, ())), align=state["align"].get(segment.name, 1))
        for segment in source.layout.segments
    )
    memory = Owned.allocate(layout.fresh())
    arithmetic.COPY.run((memory, source), arithmetic.NO_NUMBERS)
    return memory
