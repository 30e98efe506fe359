"""The side that has handles: it turns ops, transfers and launches into messages."""
