"""Kernels of threads: `kl.kernel`, and what only its threads can do."""
