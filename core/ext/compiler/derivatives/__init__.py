"""Transforms of whole kernels, at both levels of the IR: reverse mode, forward mode and batching."""
