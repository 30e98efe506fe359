"""`ext.jit` and `ext.profile`. Both watch what a function does to its devices; the first fuses and replays it."""
