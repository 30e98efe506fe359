"""Tensors, op specs, and the one table that routes every call."""
