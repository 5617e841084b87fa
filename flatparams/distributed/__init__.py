"""Averages and copies a model between the processes of a `torch.distributed` group."""

from .collectives import average_, broadcast_

__all__ = ["average_", "broadcast_"]
