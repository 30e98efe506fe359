"""The block IR, and its lowering to thread IR."""
