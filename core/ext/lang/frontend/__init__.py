"""Python source to IR, for kernels of both kinds: values, expressions, statements and control flow."""
