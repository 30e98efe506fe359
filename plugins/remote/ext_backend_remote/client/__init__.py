"""The client. It holds handles, and turns ops, transfers and launches into messages."""
