"""Finds a private name, so that its absence costs speed or one feature, and never the import."""

from __future__ import annotations

import pkgutil
from typing import Any, NoReturn

import torch


def changed(name: str, job: str) -> RuntimeError:
    return RuntimeError(
        f"flatparams needs {name} to {job}, and it is missing or has changed (torch is {torch.__version__}). "
        "Upgrade flatparams, or go back to the version with which this worked."
    )


def private(path: str, fallback: Any) -> Any:
    """The object at "module:attribute", or else `fallback`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return fallback


def required(path: str, job: str) -> Any:
    """The callable at "module:attribute", or else one that says what is missing."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise changed(path.replace(":", "."), job)

    return private(path, refuse)
