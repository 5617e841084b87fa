"""Runs one model's code on K sets of weights at once."""
