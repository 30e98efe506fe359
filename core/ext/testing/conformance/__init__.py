"""The conformance cases, in a module for each area. Their oracles are NumPy, Python and the interpreter."""
