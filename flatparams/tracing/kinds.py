"""What a proxy answers when a rule asks what it is, or which it is."""

from __future__ import annotations

from typing import Any

from .errors import FALLBACK, Unfusable


def identity_error() -> Unfusable:
    return Unfusable(
        "asks which tensor it has, but a fused rule runs once for all parameters",
        f"Choose parameters by name, with select() or a {{glob: value}} keyword. {FALLBACK}",
    )


def apparent_class(proxy: Any) -> type:
    return type(proxy)
