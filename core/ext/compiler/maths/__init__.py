"""Portable maths: each function of `opcodes.MATHS_UNARY` and `MATHS_BINARY` in basic instructions."""

from __future__ import annotations

from ext.compiler.ir import Node


def expand(op: str, *args: Node) -> Node:
    """Emit the function `op` on float32 or float64 operands of any width."""
    raise NotImplementedError(op)
