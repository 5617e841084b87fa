"""Vectors: their arithmetic, indices and stored form."""
