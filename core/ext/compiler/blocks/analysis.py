"""Queries on a block program: a node's users, its enclosing loops, and how an index varies across its tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ext import dtypes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Program, shape_of
from ext.compiler.blocks.memory import Port, slope_of
from ext.compiler.ir import Block, Node, runs_once, walk


def is_view(node: Node) -> bool:
    """Whether a node only rearranges its operand's elements, or widens them to float32."""
    widens = node.op == "cast" and node.args[0].dtype.is_narrow_float and node.dtype is dtypes.float32
    return ir.is_transposition(node) or (widens and bool(shape_of(node)))


def viewed(node: Node) -> Node:
    """The source of a chain of views."""
    while is_view(node):
        node = node.args[0]
    return node


def repeats(node: Node) -> bool:
    """Whether this is a loop that may run more than once."""
    return node.op == "for" or (node.op == "loop" and not runs_once(node))


def cone_of(roots: Iterable[Node], within: Callable[[Node], bool], position: Mapping[Node, int]) -> Block:
    """`Analysis.cone`, given each instruction's position."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and node in position and within(node):
            found.add(node)
            pending += node.args
    return sorted(found, key=position.__getitem__)


class Analysis:
    """The analysis of one program. It is valid until the program changes."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes = list(walk(program.body))
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.parent: dict[Node, Node] = {}
        #: The start and the stop of each dim's loop.
        self.bounds: dict[ir.Dim, tuple[Node, Node]] = {}
        self._slopes: dict[Node, tuple[int | None, ...]] = {}
        self._ports: dict[tuple[int, bool], Port] = {}
        for node in self.nodes:
            for arg in dict.fromkeys(node.args):
                self.users[arg].append(node)
            self.parent |= {child: node for block in node.blocks for child in block}
            if node.op in ("for", "grid"):
                dims = node.attr if node.op == "grid" else (node.attr,)
                self.bounds |= dict(zip(dims, zip(node.args[::2], node.args[1::2])))
            if shape_of(node):
                self._slopes[node] = self._slopes_of(node)

    def around(self, node: Node) -> Iterator[Node]:
        """The instructions that enclose a node, innermost first."""
        while node in self.parent:
            node = self.parent[node]
            yield node

    def loop_of(self, node: Node) -> Node | None:
        """The innermost loop that repeats a node."""
        return next(filter(repeats, self.around(node)), None)

    def depth(self, node: Node) -> int:
        """How many loops repeat a node."""
        return sum(map(repeats, self.around(node)))

    def statement_of(self, node: Node, owner: Node) -> Node:
        """The top-level instruction of `owner`'s blocks that is, or contains, a node."""
        return next(each for each in (node, *self.around(node)) if self.parent.get(each) is owner)

    def readers(self, node: Node) -> list[Node]:
        """A node's users, with views looked through, in program order."""
        found = (reader for user in self.users[node] for reader in (self.readers(user) if is_view(user) else [user]))
        return sorted(set(found), key=self.position.__getitem__)

    def port(self, access: Node) -> Port:
        """The `Port` of a load, a store or an atomic."""
        key = id(access.attr.view), access.op == "load"
        if key not in self._ports:
            self._ports[key] = Port(access.attr.view, self.program.index, writes=access.op != "load")
        return self._ports[key]

    def is_steady(self, node: Node) -> bool:
        """Whether a node can be recomputed anywhere from the same operands."""
        return node.op in ir.PURE or (node.op == "load" and not self.port(node).written)

    def cone(self, roots: Iterable[Node], within: Callable[[Node], bool]) -> Block:
        """The backward slice of the roots, in program order. It stops at nodes that fail `within`."""
        return cone_of(roots, within, self.position)

    def ahead(self, roots: Sequence[Node], loop: Node) -> Block | None:
        """The code that computes some of a loop body's values ahead of their iteration; None if that is impossible."""
        cone = self.cone(roots, lambda node: loop in self.around(node))
        return cone if all(self.is_steady(node) or node.op in ("start", "stop") for node in cone) else None

    def slope(self, node: Node, axis: int) -> int | None:
        """A value's constant stride along an axis; None if it has none."""
        return self._slopes[node][axis] if node in self._slopes else 0

    def is_uniform(self, node: Node) -> bool:
        """Whether all of a tile's elements are known to be equal."""
        return all(slope == 0 for slope in self._slopes.get(node, ()))

    def _slopes_of(self, node: Node) -> tuple[int | None, ...]:
        axes = range(len(shape_of(node)))
        if node.op == "iota":
            return (1,)
        if node.op == "arrange":
            return tuple(0 if axis is None else self.slope(node.args[0], axis) for axis in node.attr)
        if node.op in ir.PURE or node.op == "load":
            return tuple(slope_of(node, [self.slope(arg, axis) for arg in node.args]) for axis in axes)
        return (None,) * len(axes)
