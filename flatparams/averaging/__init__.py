"""Averages of models in memory."""

from .average import average

__all__ = ["average"]
