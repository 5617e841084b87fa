"""Averages of models in memory."""

from .average import average
from .ema import EMA

__all__ = ["EMA", "average"]
