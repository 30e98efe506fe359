"""The block level: programs on tiles, and their way down to thread IR."""
