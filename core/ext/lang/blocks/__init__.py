"""Block kernels: NumPy-like code on tiles, traced to block IR."""
