"""Reverse-mode differentiation: the graph, backward rules, checkpointing, and the table's tracked entries."""
