"""The wide benchmark of `ext bench --against`: what it runs, on which inputs, and beside which peers."""
