"""Averages of models in memory."""
