"""Checkpoint files of any size: open, average, merge, compare and inspect them. docs/checkpoints.md is the manual."""

from .checkpoint import Checkpoint
from .combining import Summary
from .means import average
from .merges import merge
from .opening import open
from .posthoc import posthoc
from .reports import diff, inspect

__all__ = ["Checkpoint", "Summary", "average", "diff", "inspect", "merge", "open", "posthoc"]
