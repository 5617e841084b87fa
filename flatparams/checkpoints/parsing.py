"""First steps in reading a file: its first bytes, limits on what it may describe, and JSON within those limits."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

MAX_HEADER = 100_000_000  # bytes of JSON or pickle; the safetensors format has the same limit
MAX_DEPTH = 64
_START_BYTES = 64
LFS_START = b"version https://git-lfs"
LFS_POINTER = "it is a Git LFS pointer, not the file itself. Run 'git lfs pull'."


class NoWeights(ValueError):
    """A file is whole, but is no checkpoint."""


def listing(names: Iterable[object], most: int = 5) -> str:
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def start_of(path: Path) -> bytes:
    """A file's first bytes. Raises if it has none worth reading."""
    if not path.is_file():
        return b""
    with path.open("rb") as stream:
        start = stream.read(_START_BYTES)
    if not start or start.startswith(LFS_START):
        raise ValueError(f"{path}: {LFS_POINTER if start else 'it is empty.'}")
    return start


def check_header(size: int, path: Path) -> None:
    if size > MAX_HEADER:
        raise ValueError(f"{path}: its header takes {size} bytes; the limit is {MAX_HEADER}.")


def check_depth(depth: int, path: Path) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path}: its contents are nested more than {MAX_DEPTH} deep, which is the limit.")


def parse_json(text: bytes, path: Path) -> Any:
    try:
        found = json.loads(text)
    except RecursionError:
        check_depth(MAX_DEPTH + 1, path)
    except ValueError as error:
        cause = LFS_POINTER if text.startswith(LFS_START) else f"its JSON is malformed ({error})."
        raise ValueError(f"{path}: {cause}") from None
    level: list[Any] = [[found]]
    depth = 0
    while level:
        check_depth(depth, path)
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level, depth = [value for value in values if isinstance(value, (dict, list))], depth + 1
    return found


def _object(found: Any, path: Path) -> dict[str, Any]:
    if not isinstance(found, dict):
        raise ValueError(f"{path}: its JSON is malformed: it is not an object.")
    return found


def json_object(text: bytes, path: Path) -> dict[str, Any]:
    return _object(parse_json(text, path), path)


def read_json(path: Path) -> Any:
    check_header(path.stat().st_size, path)
    return parse_json(path.read_bytes(), path)


def read_object(path: Path) -> dict[str, Any]:
    return _object(read_json(path), path)


def json_bytes(value: Any) -> bytes:
    """As the Hugging Face libraries write their files."""
    return (json.dumps(value, indent=2) + "\n").encode()
