"""Where torch's two forms of spectral normalization keep their tensors."""

from __future__ import annotations

import re
from typing import Any

_PARAMETRIZED = re.compile(r"((?:.*\.)?parametrizations\.[^.]+)\.(\d+)\._u")


def spectral_names(u: str) -> tuple[str, str, int] | None:
    """If a left singular vector had this name: the weight's, the right one's, and the parametrizations before it."""
    if match := _PARAMETRIZED.fullmatch(u):
        return f"{match[1]}.original", f"{u[:-1]}v", int(match[2])
    return (f"{u[:-2]}_orig", f"{u[:-1]}v", 0) if u.endswith("_u") else None


def spectral_axis(owner: Any, leaf: str) -> int | None:
    """The weight's axis that the buffer `leaf` of `owner` runs along."""
    hooks = vars(owner).get("_forward_pre_hooks", {}).values()
    holders = [owner] if leaf == "_u" else [hook for hook in hooks if getattr(hook, "name", None) == leaf[:-2]]
    return next((holder.dim for holder in holders if isinstance(getattr(holder, "dim", None), int)), None)
