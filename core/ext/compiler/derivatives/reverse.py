"""Reverse mode on structured IR, shared by thread kernels and block kernels.

A sweep emits a block forward, and then the transposes of its instructions in reverse. There is no tape. A branch saves
only what it read from variables and from mutable memory, and recomputes the rest. A loop's backward pass sweeps each
iteration. If the loop only accumulates, they run in any order. Otherwise they run from last to first, through
checkpoints.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import attrs

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.lowering import count_pieces
from ext.compiler.build import apply, assign, cast, const, emit, get, into, where
from ext.compiler.derivatives import checkpoints, control, dataflow, partials
from ext.compiler.derivatives.checkpoints import Slots
from ext.compiler.derivatives.control import LOOPS, Copier, read, write
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.memories import Temp, Tensors, refusal
from ext.compiler.ir import Block, Node, cursor, walk
from ext.dtypes import DType

_REPEATABLE = opcodes.PURE | ir.PURE | ir.FOLDS | dataflow.MARKS | {"dot", "result", "sort", "start", "stop"}


class Derivation(NamedTuple):
    """The backward kernels of a launch. A varying tensor's gradient is the sum of its temps that are results.

    For a tensor in `passing`, its own seed is added too. If it has owners, that happens only where they are 0.
    """

    #: Replaces the launch, if it must save values for the backward pass.
    forward: list[Block]
    backward: list[Block]
    temps: list[Temp]
    passing: frozenset[int]
    #: The stop and the width of the slabs, if the backward kernels run in slabs.
    slabs: tuple[Node, Node] | None = None


class State(NamedTuple):
    """Part of a loop's carried state: its size in 32-bit words, and a function that allocates its checkpoints."""

    words: int
    slots: Callable[[int], Slots]


@attrs.define(eq=False)
class Loop:
    """What the forward pass saves for a loop's backward pass."""

    counters: dict[Node, tuple[str, Node, Block]]
    unordered: bool
    #: The `get` of each variable just before the loop, and a slot there for copying memory.
    entries: dict[Node, Node] = attrs.Factory(dict)
    slot: Node | None = None
    #: The number of iterations, if the bounds do not give it.
    count: Node | None = None


class _Frame(NamedTuple):
    """The backward pass of one block. Inner blocks add to its values' gradients through `cells`."""

    members: set[Node]
    code: Block
    sums: dict[Node, Node]
    cells: dict[Node, Node]


class Reverse(ABC):
    """Derives one kernel, and may edit its body. A subclass handles the memory and the other instructions of its IR."""

    def __init__(self, body: Block, tensors: Tensors, active: set[Any], index: DType) -> None:
        self.tensors, self.active, self.index = tensors, active, index
        #: The variables and memories that hold gradients.
        self.sinks: set[Any] = set()
        self._frames: list[_Frame] = []
        self._adjoints: dict[Node, Node] = {}
        self._loops: dict[Node, Loop] = {}
        self._sums: set[Node] = set()
        before = CodeStructure(body)
        for node in before.nodes:
            if node.op == "loop" and not control.can_break(node):
                raise refusal(node, "this loop never ends", "give it a break")
            if node.op in LOOPS:
                chains = control.accumulations(node, before)
                self._loops[node] = Loop(control.counters_of(node, before), chains is not None)
                self._sums.update(end for chain in chains or () for end in (chain[0], chain[-1]))
        self.body = self._with_entries(control.without_breaks(body))
        self.structure = CodeStructure(self.body)

    def _with_entries(self, block: Block) -> Block:
        with into([]) as result:
            for node in block:
                cursor.trace, node.blocks = node.trace, tuple(map(self._with_entries, node.blocks))
                loop, counter = self._loops.get(node), None
                if loop:
                    variables = [each for each in control.outer_variables(node) if each.attr is None]
                    loop.entries, loop.slot = {each: read(each) for each in variables}, emit("slot", blocks=([],))
                    if control.can_break(node):
                        counter = emit("var", dtype=self.index)
                        with into([]) as counting:
                            assign(counter, get(counter) + 1)
                        node.blocks[0][:0] = counting
                result.append(node)
                if loop and counter:
                    loop.count = get(counter)
        return result

    # What a subclass provides

    @abstractmethod
    def is_steady(self, load: Node) -> bool:
        """Whether a load gives the same value wherever it is repeated."""

    @abstractmethod
    def replay(self, node: Node, new: Copier) -> None:
        """Emit one instruction of the forward pass that has no blocks."""

    @abstractmethod
    def transpose(self, node: Node, gradient: Node | None, new: Copier) -> None:
        """Emit the backward pass of an instruction that is neither lane-wise nor an access to a variable."""

    @abstractmethod
    def state_of(self, variable: Node, loop: Node) -> State:
        """How to checkpoint a new loop-carried variable."""

    @abstractmethod
    def slot_count(self, words: int, loop: Node) -> int:
        """How many checkpoints of a loop's state to keep."""

    def places_for(self, loop: Node, position: Node, count: int) -> Slots:
        """Storage for the iteration number of each checkpoint."""
        return checkpoints.in_variables(position, count)

    def shadow_memory(self, loop: Node, slot: Block, new: Copier) -> Callable[[set[Any]], list[State]]:
        """Give a loop's backward pass its own view of mutable memory.

        Returns a function that takes what is live in that pass, and gives the memory that the loop carries.
        """
        return lambda live: []

    def fitted(self, share: Node, old: Node, new: Copier) -> Node:
        """A term of a gradient, in the form of its value."""
        return partials.widen(share, old)

    # Sweeps

    def sweep(self, block: Block, new: Copier) -> None:
        """Emit a block forward, and then backward."""
        saved: dict[Node, Node] = {}
        self._forward(block, new, saved, None, emit("slot", blocks=([],)).blocks[0])
        self._backward(block, new, saved)

    def _is_repeatable(self, node: Node) -> bool:
        return node.op in _REPEATABLE or (node.op == "load" and self.is_steady(node))

    def _forward(self, block: Block, new: Copier, saved: dict[Node, Node], branch: Node | None, top: Block) -> None:
        for node in block:
            cursor.trace = node.trace
            if node.op == "if":
                for side, target in zip(node.blocks, new.head(node).blocks):
                    with into(target):
                        self._forward(side, new, saved, node, top)
                continue
            self._plainly([node], new)
            if branch and node.dtype is not dtypes.void and node.op != "var" and not self._is_repeatable(node):
                with into(top):
                    saved[node] = new.like(node, "var")
                write(saved[node], new[node])

    def _plainly(self, block: Block, new: Copier) -> None:
        for node in block:
            cursor.trace = node.trace
            if node.blocks:
                for source, target in zip(node.blocks, new.head(node).blocks):
                    with into(target):
                        self._plainly(source, new)
            elif node.op not in ("report", "prefetch"):
                self.replay(node, new)

    def add(self, old: Node, share: Node | None, new: Copier) -> None:
        """Add to the gradient of an old value."""
        if share is not None and old in self.active:
            sums = self._frames[-1].sums
            sums[old] = partials.plus(sums.get(old), self.fitted(share, old, new))

    def _declare(self, old: Node, new: Copier) -> Node:
        variable = new.like(old, "var", dtype=dtypes.widened(old.dtype))
        self.sinks.add(variable)
        return variable

    def _backward(self, block: Block, new: Copier, saved: dict[Node, Node]) -> None:
        self._frames.append(frame := _Frame(set(block), cursor.block, {}, {}))
        for node in block:
            if node.op == "var" and node in self.active and node.dtype.is_float:
                if node.attr is not None:
                    problem = "the gradient of a loop that carries tiles has no reverse-mode derivative of its own"
                    raise refusal(node, problem, "take ext.jvp of the gradient")
                self._adjoints[node] = self._declare(node, new)
        for node in reversed(block):
            cursor.trace, gradient = node.trace, frame.sums.pop(node, None)
            if node in frame.cells:
                gradient = partials.plus(gradient, read(frame.cells[node]))
            if node.op == "if":
                emit("if", new[node.args[0]], blocks=tuple(self._branch(side, new, saved) for side in node.blocks))
            elif node.op in LOOPS:
                self._loop(node, new)
            elif node.op in ("get", "set"):
                self._variable(node, gradient, new)
            elif node.op == "given":
                self.add(node.args[1], gradient, new)
            elif node.op not in opcodes.LANEWISE:
                self.transpose(node, gradient, new)
            elif gradient:
                args = [new[arg] for arg in node.args]
                for position, arg in enumerate(node.args):
                    if arg in self.active and arg.dtype.is_float:
                        self.add(arg, partials.scaled(new[node], args, position, gradient), new)
        self._frames.pop()
        for old, share in frame.sums.items():
            owner = next(each for each in reversed(self._frames) if old in each.members)
            if old not in owner.cells:
                with into(owner.code):
                    owner.cells[old] = self._declare(old, new)
            write(owner.cells[old], partials.plus(read(owner.cells[old]), share))

    def _variable(self, node: Node, gradient: Node | None, new: Copier) -> None:
        adjoint = self._adjoints.get(node.args[0])
        if adjoint and node.op == "set":
            self.add(node.args[1], read(adjoint), new)
            if node not in self._sums:
                write(adjoint, const(0, adjoint.dtype, adjoint.width))
        elif adjoint and gradient and node not in self._sums:
            write(adjoint, partials.plus(read(adjoint), gradient))

    def _branch(self, side: Block, new: Copier, saved: dict[Node, Node]) -> Block:
        with into([]) as code:
            for node in side:
                if node in saved:
                    new[node] = read(saved[node])
                elif self._is_repeatable(node):
                    self.replay(node, new)
            self._backward(side, new, saved)
        return code

    # Loops

    def _loop(self, node: Node, outer: Copier) -> None:
        loop, new = self._loops[node], Copier(outer)
        body = node.blocks[0][: -2 if loop.count else None]
        if not any(self._matters(each) for each in walk(body)):
            return
        for variable in control.outer_variables(node):
            new[variable] = new.like(variable, "var", attr=variable.attr)
        for variable, entry in loop.entries.items():
            write(new[variable], outer[entry])
        if loop.unordered:
            with into([]) as holder, into(new.head(node).blocks[0]):
                self.sweep(body, new)
            cursor.block += holder
            return
        finish = self.shadow_memory(node, outer[loop.slot].blocks[0], new)
        position = Node("parameter", self.index)
        with into([]) as reverse, self._iteration(node, position, own := Copier(new), outer):
            self.sweep(body, own)
        live = dataflow.live_in(reverse, self.tensors, self._writes_gradient)
        carried = [each for each in control.outer_variables(node, ("set",)) if each not in loop.counters]
        state = [self.state_of(new[each], node) for each in carried if dataflow.is_read(new[each], live)]
        state += finish(live)
        for array in (each for each in control.outer_variables(node) if each.attr is not None):
            if dataflow.is_read(new[array], live):
                raise refusal(array, "this loop's gradient has no derivative", "take ext.jvp of the gradient")

        def backward(at: Node) -> None:
            control.replace(reverse, {position: at})
            cursor.block += reverse

        def advance(at: Node) -> None:
            with self._iteration(node, at, own := Copier(new), outer):
                self._plainly(body, own)

        cursor.trace = node.trace
        ends = [outer[end] for end in node.args]
        count = outer[loop.count] if loop.count else count_pieces(ends[0], ends[1], node.attr.size)
        if not state:
            checkpoints.descending(count, backward)
            return
        slots = self.slot_count(sum(part.words for part in state), node)
        copies = [part.slots(slots) for part in state]
        checkpoints.revolve(count, slots, copies, partial(self.places_for, node), advance, backward)

    def _matters(self, node: Node) -> bool:
        return node in self.active or dataflow.target_of(node, self.tensors) in self.active or node.op == "barrier"

    def _writes_gradient(self, node: Node) -> bool:
        return dataflow.target_of(node, self.tensors) in self.sinks

    @contextmanager
    def _iteration(self, node: Node, position: Node, new: Copier, outer: Copier) -> Iterator[None]:
        """A context for one iteration of a loop, with its counters set."""
        loop = self._loops[node]
        for variable, (op, step, cone) in loop.counters.items():
            (own := Copier(new)).emit(cone)
            distance = cast(position, variable.dtype) * own[step]
            assign(new[variable], apply(op, outer[loop.entries[variable]], distance))
        if node.op == "loop":
            yield
            return
        first, last = (outer[end] for end in node.args)
        start, size = first + position * node.attr.size, node.attr.size
        bounds = start, where(last - start > size, start + size, last)
        piece = new.head(node)
        piece.args = bounds
        with into(piece.blocks[0]):
            yield


def words_of(variable: Node) -> int:
    """The 32-bit words of a variable. A piece whose size is not yet chosen counts as 64."""
    return math.prod(dim.size or 64 for dim in shape_of(variable)) * variable.width * max(variable.dtype.bits // 32, 1)
