"""The IR: nodes in nested blocks, and the kernel that holds them. `opcodes` lists the instructions."""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeAlias

import attrs
import numpy as np

from ext import dtypes
from ext.compiler import opcodes
from ext.dtypes import DType

Trace: TypeAlias = tuple[tuple[str, int], ...]
Block: TypeAlias = "list[Node]"
Term: TypeAlias = "Node | int | float"


class Node:
    """An instruction, and the value that it yields. Operators on nodes append instructions at the cursor.

    >>> x = ext.compiler.Node("const", ext.float32, attr=2.0)
    >>> root = ext.compiler.Node("sqrt", ext.float32, args=(x,))
    >>> root.op, root.args[0].attr
    ('sqrt', 2.0)
    """

    __slots__ = ("op", "dtype", "width", "args", "attr", "blocks", "trace")

    def __init__(
        self,
        op: str,
        dtype: DType = dtypes.void,
        width: int = 1,
        args: tuple[Node, ...] = (),
        attr: Any = None,
        blocks: tuple[Block, ...] = (),
        trace: Trace = (),
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.width = width
        self.args = args
        self.attr = attr
        self.blocks = blocks
        self.trace = trace

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{'' if self.width == 1 else f'x{self.width}'}>"

    # fmt: off
    def __add__(self, other: Term) -> Node: return apply("add", self, other)
    def __radd__(self, other: Term) -> Node: return apply("add", other, self)
    def __sub__(self, other: Term) -> Node: return apply("sub", self, other)
    def __rsub__(self, other: Term) -> Node: return apply("sub", other, self)
    def __mul__(self, other: Term) -> Node: return apply("mul", self, other)
    def __rmul__(self, other: Term) -> Node: return apply("mul", other, self)
    def __truediv__(self, other: Term) -> Node: return apply("div", self, other)
    def __rtruediv__(self, other: Term) -> Node: return apply("div", other, self)
    def __floordiv__(self, other: Term) -> Node: return apply("floordiv", self, other)
    def __mod__(self, other: Term) -> Node: return apply("mod", self, other)
    def __and__(self, other: Term) -> Node: return apply("and", self, other)
    def __or__(self, other: Term) -> Node: return apply("or", self, other)
    def __xor__(self, other: Term) -> Node: return apply("xor", self, other)
    def __lshift__(self, other: Term) -> Node: return apply("shl", self, other)
    def __rshift__(self, other: Term) -> Node: return apply("shr", self, other)
    def __lt__(self, other: Term) -> Node: return apply("lt", self, other)
    def __le__(self, other: Term) -> Node: return apply("le", self, other)
    def __gt__(self, other: Term) -> Node: return apply("lt", other, self)
    def __ge__(self, other: Term) -> Node: return apply("le", other, self)
    def __neg__(self) -> Node: return apply("neg", self)
    def __abs__(self) -> Node: return apply("abs", self)
    def __invert__(self) -> Node: return apply("not", self)
    # fmt: on

    def eq(self, other: Term) -> Node:
        """Emit a test of equality; `==` compares the nodes themselves."""
        return apply("eq", self, other)

    def ne(self, other: Term) -> Node:
        """Emit a test of inequality."""
        return apply("ne", self, other)


class _Cursor(threading.local):
    """Where this thread appends instructions, and the source line that they come from."""

    block: Block
    trace: Trace = ()


cursor = _Cursor()


def emit(
    op: str,
    *args: Node,
    dtype: DType = dtypes.void,
    width: int = 1,
    attr: Any = None,
    blocks: tuple[Block, ...] = (),
) -> Node:
    """Append one instruction at the cursor."""
    node = Node(op, dtype, width, args, attr, blocks, cursor.trace)
    cursor.block.append(node)
    return node


def const(value: Any, dtype: DType, width: int = 1) -> Node:
    """A constant, wrapped or rounded to `dtype`."""
    if dtype.is_integer:
        low, _ = dtypes.int_range(dtype)
        value = (int(value) - low) % (1 << dtype.bits) + low
    elif dtype.is_float:
        with np.errstate(over="ignore"):
            value = float(dtype.dtype.type(float(value)))
    else:
        value = bool(value)
    return Node("const", dtype, width, attr=value)


def splat(value: Node, width: int) -> Node:
    """Broadcast a scalar to every lane of a vector. A value that already has this width is returned unchanged."""
    if value.width == width:
        return value
    if value.op == "const":
        return Node("const", value.dtype, width, attr=value.attr)
    return emit("splat", value, dtype=value.dtype, width=width)


def apply(op: str, *terms: Term) -> Node:
    """Emit an arithmetic instruction. Numbers take the nodes' dtype, and scalars their width."""
    nodes = [term for term in terms if isinstance(term, Node)]
    dtype, width = nodes[0].dtype, max(node.width for node in nodes)
    args = (splat(term, width) if isinstance(term, Node) else const(term, dtype, width) for term in terms)
    return emit(op, *args, dtype=dtypes.bool if op in opcodes.COMPARISONS else dtype, width=width)


def walk(block: Block) -> Iterator[Node]:
    """Every instruction of a block and of the blocks inside it, in program order.

    >>> from ext.compiler import Node, walk
    >>> [node.op for node in walk([Node("loop", blocks=([Node("barrier"), Node("break")],))])]
    ['loop', 'barrier', 'break']
    """
    pending = [iter(block)]
    while pending:
        for node in pending[-1]:
            yield node
            if node.blocks:
                pending.extend(iter(inner) for inner in reversed(node.blocks))
                break
        else:
            pending.pop()


def runs_once(loop: Node) -> bool:
    """Whether a loop has no back edge, and exists only as a target for its breaks."""
    body = loop.blocks[0]
    return bool(body) and body[-1].op == "break"


_STRUCT_CODES = {"int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d"}


@attrs.frozen(eq=False, slots=False)
class Kernel:
    """One specialisation of a kernel.

    `extents` are the scalars that hold the launch's size on each axis: groups if `group` gives a group
    shape, else threads. The last axis varies fastest. `index` is the dtype of ids, extents and offsets.

    >>> from ext.compiler import Kernel, Node
    >>> threads = Node("scalar", ext.int32, attr=1)
    >>> kernel = Kernel("ids", (), (threads,), (threads,), None, ext.int32, [Node("thread_id", ext.int32, attr=0)])
    >>> kernel.parameters.size, kernel.array_bytes("shared")
    (8, 0)
    """

    name: str
    buffers: tuple[Node, ...]
    scalars: tuple[Node, ...]
    extents: tuple[Node, ...]
    group: tuple[int, ...] | None
    index: DType
    body: Block

    @cached_property
    def arrays(self) -> tuple[Node, ...]:
        """The shared and local memories in use."""
        used = (arg.args[0] if arg.op == "view" else arg for node in walk(self.body) for arg in node.args)
        return tuple(dict.fromkeys(memory for memory in used if memory.op in ("shared", "local")))

    def array_bytes(self, space: str) -> int:
        """The size of all "shared" or all "local" arrays, each padded to 16 bytes."""
        sizes = (array.attr * array.dtype.itemsize for array in self.arrays if array.op == space)
        return sum(-(-size // 16) * 16 for size in sizes)

    def group_size(self, default: int) -> int:
        """Threads in a group; `default` where the launch left the choice to the device."""
        return default if self.group is None else math.prod(self.group)

    @cached_property
    def scalar_offsets(self) -> tuple[int, ...]:
        """Each scalar's byte offset in the parameter block: in order, naturally aligned, as in a C struct."""
        offsets, end = [], 0
        for scalar in self.scalars:
            end += -end % scalar.dtype.itemsize
            offsets.append(end)
            end += scalar.dtype.itemsize
        return tuple(offsets)

    @cached_property
    def parameters(self) -> struct.Struct:
        """The format of the parameter block, whose size is a multiple of 8."""
        return struct.Struct("@" + "".join(_STRUCT_CODES[scalar.dtype.name] for scalar in self.scalars) + "0q")
