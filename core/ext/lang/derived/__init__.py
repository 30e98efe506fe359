"""Launches under transforms: their gradients, their tangents and their batches, as kernels derived from the IR."""
