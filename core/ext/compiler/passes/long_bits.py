"""Keeps a shader compiler from learning that a 64-bit integer is a single bit.

NVIDIA's Vulkan driver (580) turns `(x & 1) * y` and `float(x & 1)` into selects, whose test reads an undefined word.
"""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler.build import cast, emit
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.rewrite import rewrite
from ext.dtypes import DType


def opaque_zero(kernel: Kernel, dtype: DType) -> Node:
    """A zero that a driver cannot fold. It is the sign of a grid's extent, which only we know to be positive."""
    return cast(kernel.extents[0] >> kernel.index.bits - 1, dtype)


def hide_long_bits(kernel: Kernel) -> Kernel:
    """For a lowered kernel. An xor with an opaque zero hides what is known about a value's bits."""

    def hidden(value: Node) -> Node:
        return value ^ opaque_zero(kernel, value.dtype)

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if _narrows(old):
            return hidden(cast(args[0], old.dtype))
        if not (exposed := _exposed(old)):
            return None
        return emit(old.op, *(hidden(arg) if k in exposed else arg for k, arg in enumerate(args)), dtype=old.dtype)

    return rewrite(kernel, rule) if any(_narrows(node) or _exposed(node) for node in walk(kernel.body)) else kernel


def _is_long(node: Node) -> bool:
    return node.dtype.is_integer and node.dtype.bits == 64


def _narrows(node: Node) -> bool:
    """A bit of a 32-bit value that was cut from a long one is a bit of that one too."""
    return node.op == "cast" and _is_long(node.args[0]) and node.dtype.is_integer and not _is_long(node)


def _exposed(node: Node) -> list[int]:
    """The operands to hide: those of whatever the driver could fold to `x & 1`, and what is multiplied or converted."""
    if not (node.args and _is_long(node.args[0])):
        return []
    if node.op in ("and", "or"):
        return [0, 1]
    if node.op in ("shl", "shr"):
        return [1]
    if node.op in ("udiv", "urem"):  # hiding any other constant would cost a full division
        return [1] if node.args[1].op != "const" or node.args[1].attr == 2 else []
    consumes = node.op == "mul" or (node.op == "cast" and node.dtype.is_float)
    return [k for k, arg in enumerate(node.args) if consumes and arg.op not in ("const", "scalar")]
