"""Transforms of whole thread kernels and block kernels: reverse mode, forward mode and batching."""
