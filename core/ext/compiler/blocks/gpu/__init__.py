"""Block IR to thread IR for a GPU: a group holds each tile in its threads' registers, or in shared memory."""
