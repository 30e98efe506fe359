"""For lavapipe, which without AVX-512 rounds a float64's ties toward zero, and leaves large ones unrounded."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler.build import apply, where
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.rewrite import rewrite
from ext.dtypes import float64


def _is_affected(node: Node) -> bool:
    return node.op in ("round", "trunc") and node.dtype is float64


def _rule(old: Node, args: Sequence[Node]) -> Node | None:
    if not _is_affected(old):
        return None
    (x,) = args
    below = apply("floor", x)
    odd = (apply("floor", below * 0.5) * 2).ne(below)
    up = x < 0 if old.op == "trunc" else (x - below > 0.5) | (x - below).eq(0.5) & odd
    return where(up, apply("ceil", x), below)


def round_by_floor(kernel: Kernel) -> Kernel:
    """Write a lowered kernel's float64 `round` and `trunc` in terms of `floor` and `ceil`."""
    return rewrite(kernel, _rule) if any(map(_is_affected, walk(kernel.body))) else kernel
