"""Binds a traced function to operands, and runs it on an engine."""
