"""Merges of fine-tunes."""
