"""Keeps a shader compiler from learning that a 64-bit integer is a single bit.

NVIDIA's Vulkan driver (580) turns `(x & 1) * y` and `float(x & 1)` into selects, whose test reads an undefined word.
"""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler.build import cast, emit
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.rewrite import rewrite


def hide_long_bits(kernel: Kernel) -> Kernel:
    """For a lowered kernel. The driver cannot know that an extent's sign is zero, so an xor with it hides a value."""

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if not (exposed := _exposed(old)):
            return None
        sign = cast(kernel.extents[0] >> kernel.index.bits - 1, args[0].dtype)
        return emit(old.op, *(arg ^ sign if k in exposed else arg for k, arg in enumerate(args)), dtype=old.dtype)

    return rewrite(kernel, rule) if any(map(_exposed, walk(kernel.body))) else kernel


def _exposed(node: Node) -> list[int]:
    """The operands to hide: the usual masks of one bit, and what is multiplied or converted, however it was made."""
    if not (node.args and node.args[0].dtype.is_integer and node.args[0].dtype.bits == 64):
        return []
    if node.op in ("and", "urem"):
        return [
            k for k, arg in enumerate(node.args) if arg.op == "const" and arg.attr == (1 if node.op == "and" else 2)
        ]
    consumes = node.op == "mul" or (node.op == "cast" and node.dtype.is_float)
    return [k for k, arg in enumerate(node.args) if consumes and arg.op not in ("const", "scalar")]
