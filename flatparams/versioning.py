"""Each kind of stored thing has a format number of its own, and opens every earlier one. docs/formats.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


class Format:
    def __init__(self, kind: str, *migrations: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """The first migration turns format 1 into format 2, and so on."""
        self.kind, self.migrations, self.number = kind, migrations, len(migrations) + 1

    def opened(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of `stored` in the present format. What has no number is of format 1."""
        number, state = stored.get("format", 1), dict(stored)
        if type(number) is not int or number < 1:
            raise ValueError(f"This {self.kind} has the format {number!r}, which no flatparams writes. Is it damaged?")
        if number > self.number:
            raise ValueError(f"This {self.kind} was stored in format {number}, which needs a newer flatparams.")
        for migrate in self.migrations[number - 1 :]:
            state = migrate(state)
        return state | {"format": self.number}
