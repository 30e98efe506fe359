"""The kernels behind the built-in ops. They check nothing, and allocate nothing."""
