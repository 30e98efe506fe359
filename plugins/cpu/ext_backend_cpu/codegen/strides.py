"""How each value changes from one lane to the next, and where lanes part ways.

The lanes are the threads of a gang or, where threads run one at a time, those of the kernel's own vectors.
A stride of 0 means the same in every lane, another integer an arithmetic sequence, and None anything.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from ext.compiler import Kernel, Node, opcodes, walk
from ext.compiler.ir import Block, runs_once

_MAX_STRIDE = 1 << 16


def spans(body: Block) -> dict[Node, range]:
    """Each instruction's position in program order, together with those of the instructions inside it."""
    found: dict[Node, range] = {}
    for position, node in reversed(list(enumerate(walk(body)))):
        ends = [found[block[-1]].stop for block in node.blocks if block]
        found[node] = range(position, max(ends, default=position + 1))
    return found


class Strides:
    """The analysis of one lowered kernel, for gangs of `gang` threads along an axis, counted from the end.

    It sees more than `ext.compiler.uniformity` does: a loop's counter is the same in all the lanes that are
    still in the loop, so a loop of ragged length still reads consecutive memory.
    """

    def __init__(self, kernel: Kernel, gang: int, axis: int = -1) -> None:
        self.gang = gang
        #: The loops that lanes leave at different times, and the branches in which they do.
        self.divergent: set[Node] = set()
        self._axis = len(kernel.extents) + axis
        self._strides: dict[Node, int | None] = {}
        # Sequences of stride 1 that start at a multiple of the gang, so lanes differ only in the low bits.
        self._aligned: set[Node] = set()
        self._spans = spans(kernel.body)
        self._depths: dict[Node, int] = {}
        self._reads: dict[Node, list[int]] = defaultdict(list)
        self._zeroed: set[Node] = set()
        self._survey(kernel.body, {})
        self._changed = True
        while self._changed:
            self._changed = False
            self._block(kernel.body, [], frozenset())

    def of(self, node: Node) -> int | None:
        """A value's stride, among the lanes that compute it."""
        return self._strides.get(node, 0)

    def lanes(self, node: Node) -> int:
        """How many lanes a value has."""
        return self.gang * node.width

    def _survey(self, block: Block, untouched: dict[Node, Block]) -> None:
        """Find where variables are read, and which of them might be read while they are still zero."""
        for node in block:
            if node.op == "var":
                untouched[node] = block
            elif node.op in ("get", "set"):
                variable = node.args[0]
                home = untouched.pop(variable, None)
                if home is not None and (node.op == "get" or home is not block):
                    self._zeroed.add(variable)
                if node.op == "get":
                    self._reads[variable].append(self._spans[node].start)
            for inner in node.blocks:
                self._survey(inner, untouched)

    def _block(self, block: Block, path: list[Node], parted: frozenset[Node]) -> bool:
        """Visit a block inside `path`, of which `parted` lack some lanes. True if only some lanes break."""
        some_break = False
        for node in block:
            if node.op == "if":
                inner = parted if self.of(node.args[0]) == 0 else parted | {node}
                if any([self._block(side, [*path, node], inner) for side in node.blocks]):  # noqa: C419
                    some_break = True
                    parted |= {path[_innermost_loop(path)]}
                    self._mark_divergent(node)
            elif node.op == "loop":
                inner = parted | {node} if node in self.divergent and not runs_once(node) else parted
                if self._block(node.blocks[0], [*path, node], inner):
                    self._mark_divergent(node)
            elif node.op == "break":
                some_break |= not parted.isdisjoint(path[_innermost_loop(path) + 1 :])
            elif node.op == "var":
                self._depths[node] = len(path)
                if node in self._zeroed:
                    self._join(node, 0)
            elif node.op == "set":
                variable, value = node.args
                together = self._together(variable, path[self._depths[variable] :], parted)
                self._join(variable, self.of(value) if together else None)
            else:
                self._strides[node] = stride = self._stride(node)
                if stride is not None and abs(stride) > _MAX_STRIDE:
                    self._strides[node] = None
        return some_break

    def _mark_divergent(self, node: Node) -> None:
        self._changed |= node not in self.divergent
        self.divergent.add(node)

    def _join(self, variable: Node, stride: int | None) -> None:
        if self._strides.setdefault(variable, stride) not in (stride, None):
            self._strides[variable] = None
            self._changed = True

    def _together(self, variable: Node, path: list[Node], parted: frozenset[Node]) -> bool:
        """Whether every lane that can still read a variable takes part in an assignment inside `path`."""
        reads, repeated = self._reads[variable], False
        for region in path:
            if region in parted:
                span = self._spans[region]
                if region.op == "if" or repeated or not all(read in span for read in reads[:1] + reads[-1:]):
                    return False
            repeated |= region.op == "loop" and not runs_once(region)
        return True

    def _stride(self, node: Node) -> int | None:
        op, args = node.op, node.args
        strides = [self.of(arg) for arg in args]
        if op in opcodes.IDENTITIES:
            if self.gang == 1 or not (op == "local_index" or (op, node.attr) == ("thread_id", self._axis)):
                return 0
            self._aligned.add(node)
            return 1
        if op == "get":
            return strides[0]
        if op == "pack":
            return _sequence(args)
        if op in ("read", "atomic"):
            shared = op == "read" and args[0].op != "local" and node.width == 1 and strides[1:] == [0, 0]
            return 0 if shared or self.lanes(node) == 1 else None
        if op in ("pick", "lookup", "dot4"):
            return None if node.width > 1 else 0
        if op == "shuffle":
            return 0 if 0 in strides else None
        if op not in opcodes.LANEWISE or all(stride == 0 for stride in strides):
            return 0
        known = [stride for stride in strides if stride is not None]
        return self._affine(node, known) if node.dtype.is_integer and len(known) == len(args) else None

    def _affine(self, node: Node, strides: list[int]) -> int | None:
        op, args = node.op, node.args
        if op == "select":
            return strides[1] if strides[1] == strides[2] else None
        if op == "cast":
            if args[0] in self._aligned:
                self._aligned.add(node)
            # A sequence that wraps round is no sequence in a wider type.
            return strides[0] if node in self._aligned or node.dtype.bits <= args[0].dtype.bits else None
        if op in ("add", "sub"):
            return strides[0] + strides[1] if op == "add" else strides[0] - strides[1]
        if len(args) != 2:
            return None
        value, other = args[::-1] if args[0].op == "const" and op in ("mul", "and") else args
        if other.op != "const":
            return None
        stride, number = sum(strides), int(other.attr)
        if op in ("mul", "shl"):
            return stride * number if op == "mul" else stride << number
        if value not in self._aligned:
            return None
        if op == "and" and number % self.gang == self.gang - 1:
            self._aligned.add(node)
            return 1
        divisor = 1 << number if op == "shr" else number if op in ("and", "udiv") else 1
        return None if divisor % self.gang else 0


def _innermost_loop(path: list[Node]) -> int:
    return max(position for position, region in enumerate(path) if region.op == "loop")


def _sequence(lanes: tuple[Node, ...]) -> int | None:
    if all(lane is lanes[0] for lane in lanes):
        return 0
    if not all(lane.op == "const" and lane.dtype.is_integer for lane in lanes):
        return None
    steps = {after.attr - before.attr for before, after in pairwise(lanes)}
    return steps.pop() if len(steps) == 1 else None
