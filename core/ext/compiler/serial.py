"""The IR as text: a versioned JSON form that round-trips, its digest, and a listing for people."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from ext import dtypes
from ext.compiler.ir import Block, Kernel, Node
from ext.compiler.listing import Listing
from ext.compiler.verify import verify
from ext.errors import CompileError

FORMAT_VERSION = 1


class _Numbering:
    """Numbers nodes in order of first use. A row is [op, dtype, width, operands, attr, blocks]."""

    def __init__(self) -> None:
        self.numbers: dict[Node, int] = {}
        self.rows: list[list[Any]] = []
        self._constants: dict[tuple[Any, ...], int] = {}

    def number(self, node: Node) -> int:
        if node not in self.numbers:
            if node.op == "const":
                key = (node.dtype, node.width, repr(node.attr))
                if key in self._constants:
                    return self._constants[key]
                self._constants[key] = len(self.rows)
            args = [self.number(arg) for arg in node.args]
            blocks = [self.block(block) for block in node.blocks]
            attr = node.attr.hex() if isinstance(node.attr, float) else node.attr
            self.numbers[node] = len(self.rows)
            self.rows.append([node.op, node.dtype.name, node.width, args, attr, blocks])
        return self.numbers[node]

    def block(self, block: Block | tuple[Node, ...]) -> list[int]:
        return [self.number(node) for node in block]


def dumps(kernel: Kernel) -> str:
    """What the kernel computes, as JSON. Names and source lines are left out.

    >>> from ext.compiler import Kernel, Node, serial
    >>> threads = Node("scalar", ext.int32, attr=1)
    >>> kernel = Kernel("ids", (), (threads,), (threads,), None, ext.int32, [Node("thread_id", ext.int32, attr=0)])
    >>> "thread_id" in serial.dumps(kernel)
    True
    """
    numbering = _Numbering()
    lists = {name: numbering.block(getattr(kernel, name)) for name in ("buffers", "scalars", "extents", "body")}
    head = {"version": FORMAT_VERSION, "group": kernel.group, "index": kernel.index.name}
    return json.dumps({**head, **lists, "nodes": numbering.rows}, separators=(",", ":"))


def digest(kernel: Kernel) -> str:
    """A hash that two kernels share only if they compute the same thing in the same way."""
    return hashlib.sha256(dumps(kernel).encode()).hexdigest()


def loads(text: str, name: str = "kernel") -> Kernel:
    """Read what `dumps` wrote, and verify it.

    >>> from ext.compiler import Kernel, Node, serial
    >>> threads = Node("scalar", ext.int32, attr=1)
    >>> kernel = Kernel("ids", (), (threads,), (threads,), None, ext.int32, [Node("thread_id", ext.int32, attr=0)])
    >>> [node.op for node in serial.loads(serial.dumps(kernel)).body]
    ['thread_id']
    """
    try:
        data = json.loads(text)
        if data["version"] != FORMAT_VERSION:
            raise ValueError(f"its format version is {data['version']!r}, and this release reads {FORMAT_VERSION}")
        nodes: dict[int, Node] = {}
        placed = [n for row in data["nodes"] for block in row[5] for n in block] + data["body"]
        if len(set(placed)) < len(placed):
            raise ValueError("an instruction appears in two places")
        for op, dtype_name, width, args, attr, blocks in data["nodes"]:
            dtype = dtypes.void if dtype_name == "void" else dtypes.BY_NAME[dtype_name]
            value = float.fromhex(attr) if op == "const" and dtype.is_float else attr
            value = tuple(value) if isinstance(value, list) else value
            inner = tuple([nodes[n] for n in block] for block in blocks)
            nodes[len(nodes)] = Node(op, dtype, width, tuple(nodes[n] for n in args), value, inner)
        buffers, scalars, extents, body = (
            tuple(nodes[n] for n in data[part]) for part in ("buffers", "scalars", "extents", "body")
        )
        group = None if data["group"] is None else tuple(data["group"])
        kernel = Kernel(name, buffers, scalars, extents, group, dtypes.BY_NAME[data["index"]], list(body))
        verify(kernel)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise CompileError(f"this is not a serialised kernel: {error}") from error
    return kernel


def listing(kernel: Kernel) -> str:
    """The kernel as indented text, one instruction a line.

    >>> from ext.compiler import Kernel, Node, serial
    >>> threads = Node("scalar", ext.int32, attr=1)
    >>> kernel = Kernel("ids", (), (threads,), (threads,), None, ext.int32, [Node("thread_id", ext.int32, attr=0)])
    >>> print(serial.listing(kernel))
    kernel ids over (%0) group=None
      %0: int32 = scalar[1]
      %1: int32 = thread_id[0]
    """
    printer = Listing()
    for parameter in kernel.buffers + kernel.scalars:
        printer.name(parameter)
    head = f"kernel {kernel.name} over ({', '.join(map(printer.name, kernel.extents))}) group={kernel.group}"
    return printer.text(head, kernel.body)
