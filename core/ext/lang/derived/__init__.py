"""Launches under `grad`, `jvp` and `vmap`, which run kernels derived from the IR."""
