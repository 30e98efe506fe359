"""Activity and liveness analysis, through variables and memory: which values carry a derivative, and what is live."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import cone_of, repeats
from ext.compiler.derivatives.memories import Tensors, kind_of, refusal, written_value
from ext.compiler.ir import Block, Node, walk

#: `constant(x)` stops the gradient of x. `given(x, y)` is x with the derivative of y, which has the same value.
MARKS = frozenset({"constant", "given"})
_STEPS = opcodes.COMPARISONS | opcodes.ROUNDINGS | {"floordiv", "constant", "inside", "report", "prefetch"}
_DECODING = frozenset({"lookup", "pair", "pair_fma"})
_KNOWN = ir.INSTRUCTIONS | MARKS | opcodes.PURE | _DECODING | {"shuffle", "subgroup_reduce", "barrier", "prefetch"}


class CodeStructure:
    """Each instruction's position and users. It is valid until the code changes."""

    def __init__(self, block: Block) -> None:
        self.nodes = list(walk(block))
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.parent = {child: node for node in self.nodes for inner in node.blocks for child in inner}
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self._top = block
        for node in self.nodes:
            for arg in node.args:
                self.users[arg].append(node)

    def around(self, node: Node) -> list[Node]:
        """The instructions that enclose a node, innermost first."""
        found = []
        while node in self.parent:
            found.append(node := self.parent[node])
        return found

    def within(self, node: Node, owner: Node) -> bool:
        """Whether a node is inside another, at any depth."""
        return owner in self.around(node)

    def block_of(self, node: Node) -> Block:
        """The block that holds a node."""
        blocks = self.parent[node].blocks if node in self.parent else (self._top,)
        return blocks[0] if len(blocks) == 1 or node in blocks[0] else blocks[1]

    def cone(self, roots: Iterable[Node], within: Callable[[Node], bool] = lambda node: True) -> Block:
        """The backward slice of the roots, in program order. It stops at instructions that fail `within`."""
        return cone_of(roots, within, self.position)


def target_of(node: Node, tensors: Tensors) -> Any:
    """The variable or the memory that an instruction writes, or None."""
    return node.args[0] if node.op == "set" else tensors.of(node) if node.op in ir.WRITES else None


def _flows(node: Node, tensors: Tensors) -> Iterator[tuple[Any, Any]]:
    """The (source, sink) pairs along which an instruction passes a derivative."""
    op, args = node.op, node.args
    if op == "set":
        yield args[1], args[0]
    elif op in ir.ACCESSES:
        memory = tensors.of(node)
        for each in memory if isinstance(memory, frozenset) else [memory]:
            if op != "load":
                yield written_value(node), each
            if op != "store":
                yield each, node
    elif op == "given":
        yield args[1], node
    elif op == "get":
        yield args[0], node
    elif op == "result" and not node.dtype.is_float:
        yield from ((arg, node) for arg in args[0].args if not arg.dtype.is_float)
    elif op == "cast" and args[0].dtype.is_float and not node.dtype.is_float:
        return  # rounding ends a derivative. A float's bits keep theirs, so that using them can be refused
    elif op not in _STEPS and not node.blocks:
        yield from ((arg, node) for arg in args[: 1 if op in ("shuffle", "copysign") else None])


def _reach(edges: dict[Any, list[Any]], start: Iterable[Any]) -> set[Any]:
    found, pending = set(), list(start)
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += edges.get(each, ())
    return found


def active_in(block: Block, tensors: Tensors, varying: Collection[int]) -> set[Any]:
    """The values, variables and memories that depend on the varying tensors, and that a written float depends on."""
    later, earlier = defaultdict(list), defaultdict(list)
    for node in walk(block):
        for source, sink in _flows(node, tensors):
            later[source].append(sink)
            earlier[sink].append(source)
    varied = _reach(later, varying)
    results = (k for k in tensors.written if tensors.arrays[k].dtype.is_float or tensors.arrays[k].dtype.is_complex)
    active = varied & _reach(earlier, results)
    for node in walk(block):
        _check(node, tensors, active)
    return active


def _check(node: Node, tensors: Tensors, active: set[Any]) -> None:
    op, args = node.op, node.args
    if op not in _KNOWN or (op in _DECODING and node in active):
        raise refusal(node, f"the instruction {op} has no derivative", "write this with @ in a @kl.block")
    if op == "sort" and node in active:
        raise refusal(node, "kl.sort has no derivative", "sort with ext.sort outside the kernel")
    if op in ir.ACCESSES:
        memory = tensors.of(node)
        if isinstance(memory, frozenset) and memory & active and (op != "load" or node in active):
            problem = "a derivative cannot pass through a quantized tensor or an operand"
            raise refusal(node, problem, "detach its parts, pass a dense tensor")
        if op == "atomic" and node in active:
            problem = "the value that an atomic returns depends on the order of the threads, and has no derivative"
            raise refusal(node, problem, "read the total in a second kernel")
        if op == "atomic" and memory in active and kind_of(node) != "add":
            raise refusal(node, f"atomic_{kind_of(node)} has no derivative", "use atomic_add or a reduction")
    elif node in active and node.dtype.is_float and (op == "bitcast" or (op == "cast" and not args[0].dtype.is_float)):
        raise bits_refusal(node)


def bits_refusal(node: Node) -> Exception:
    """The error for a derivative that would pass through a float's bits."""
    return refusal(node, "a bit cast of a float has no derivative", "use arithmetic on the float")


def live_in(block: Block, tensors: Tensors, is_root: Callable[[Node], bool]) -> set[Any]:
    """The instructions that the roots need, and the variables and memories that those read."""
    needs: dict[Any, list[Any]] = defaultdict(list)
    roots = []

    def scan(nodes: Block, owner: Node | None, loop: Node | None) -> None:
        for node in nodes:
            needs[node] += node.args[node.op == "set" :]
            needs[node] += [owner] if owner else []
            if (target := target_of(node, tensors)) is not None:
                needs["reads", target].append(node)
            if node.op == "get":
                needs[node].append(("reads", node.args[0]))
            elif node.op == "load":
                needs[node].append(("reads", tensors.of(node)))
            elif node.op == "set":
                needs[node].append(node.args[0])
            elif node.op == "break":
                needs[loop].append(node)
            elif node.op not in (*ir.WRITES, "inside"):
                needs[node] += (("reads", tensors.behind(arg)) for arg in node.args if arg.op == "view")
            needs[node] += (("reads", tensors.of(arg)) for arg in node.args if arg.op == "atomic")
            if is_root(node):
                roots.append(node)
            for inner in node.blocks:
                scan(inner, node, node if node.op in ("loop", "for") else loop)

    scan(block, None, None)
    needs.pop(None, None)
    return _reach(needs, roots)


def is_read(memory: Any, live: set[Any]) -> bool:
    """Whether live code reads a variable or a memory."""
    return ("reads", memory) in live


def pruned(block: Block, tensors: Tensors, is_root: Callable[[Node], bool]) -> Block:
    """Remove, in place, what the roots do not need. A `slot` is replaced by its contents."""
    live = live_in(block, tensors, is_root)

    def prune(nodes: Block) -> Block:
        kept: Block = []
        for node in nodes:
            if node in live:
                for inner in node.blocks:
                    prune(inner)
                kept += node.blocks[0] if node.op == "slot" else [node]
        nodes[:] = kept
        return nodes

    return prune(block)


def reads_before_writing(block: Block, tensors: Tensors, read: int, written: int) -> bool:
    """Whether each thread or block has made all its loads from one tensor before it writes another."""
    structure, sites = CodeStructure(block), defaultdict(list)
    for node in structure.nodes:
        for k in tensors.used_by([node]) if not node.blocks else ():
            sites[k].append(node)
    for load, write in itertools.product(sites[read], sites[written]):
        shared = (each for each in structure.around(load) if structure.within(write, each))
        if structure.position[load] > structure.position[write] or any(map(repeats, shared)):
            return False
    return True
