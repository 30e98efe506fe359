"""Block IR to thread IR for a CPU: one thread runs a block, in loops of vectors over arrays that stay in its cache."""
