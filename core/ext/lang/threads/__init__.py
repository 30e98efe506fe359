"""Thread kernels: `kl.kernel`, and the built-ins that only they have."""
