"""The memory that an access targets, and the extra tensors that a derived kernel takes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal

import attrs

from ext.compiler.blocks.ir import ACCESSES, Access
from ext.compiler.build import const, into
from ext.compiler.ir import Node, walk
from ext.dtypes import DType
from ext.errors import NoGradient, show_lines

RULE = "or launch the kernel from an op that has an @ext.backward rule"


def refusal(node: Node, problem: str, remedy: str) -> NoGradient:
    """The error for an instruction that prevents a derivative."""
    return NoGradient(f"{problem}; {remedy}, {RULE}{show_lines(node.trace)}")


@attrs.define(eq=False)
class Temp:
    """A tensor that the host allocates. It is a placeholder for a view, until the kernel is bound to its arguments.

    seed        the gradient of a written tensor; a copy that may be changed, if it is also a `result`
    share       a part of a tensor's gradient, after one leading axis for each of `parts`
    spread      the first elements of a tensor's gradient, with a last axis that has each thread's or lane's part
    copy        a written tensor as it was before the launch, to be written again
    owners      for each element of a written tensor, a tag of the store that came last; 0 for none
    scratch     values that one kernel leaves for a later one
    """

    kind: Literal["seed", "share", "spread", "copy", "owners", "scratch"]
    #: None for the dtype of its tensor.
    dtype: DType | None
    tensor: int | None = None
    #: The extents of a spread or a scratch tensor, which the host can evaluate.
    shape: tuple[Node, ...] = ()
    parts: tuple[Node, ...] = ()
    zeroed: bool = False
    #: Whether it is a term of its tensor's final gradient.
    result: bool = False

    def view(self, dtype: DType) -> Node:
        """Its placeholder in thread IR."""
        return Node("view", dtype, args=(Node("temp", dtype, attr=self),), attr=True)


def is_tiled(access: Node) -> bool:
    """Whether an access belongs to the block IR."""
    return isinstance(access.attr, Access)


def kind_of(atomic: Node) -> str:
    """Which of `opcodes.ATOMICS` an atomic is."""
    return str(atomic.attr.detail if is_tiled(atomic) else atomic.attr)


def written_value(write: Node) -> Node:
    """The value of a store or an atomic."""
    return write.args[not is_tiled(write)]


def index_of(access: Node) -> tuple[Node, ...]:
    """An access's index."""
    compares = access.op == "atomic" and kind_of(access) == "compare_exchange"
    return access.args[(not is_tiled(access)) + (access.op != "load") + compares :]


class Tensors:
    """A launch's dense tensors, identified by position. A written tensor overlaps no other."""

    def __init__(self, arrays: Sequence[Any], written: Iterable[int]) -> None:
        self.arrays, self.written = arrays, frozenset(written)
        self._by_offset = {array.node.args[1]: k for k, array in enumerate(arrays)}
        self._known: dict[int, tuple[Any, Hashable]] = {}

    @cached_property
    def index(self) -> DType:
        """The dtype of indices."""
        offset: Node = next(iter(self._by_offset))
        return offset.dtype

    def of(self, access: Node) -> Any:
        """A tensor's position, a local or shared memory, or a `Temp`. For an operand, the set of its tensors."""
        return self.behind(access.attr.view if is_tiled(access) else access.args[0], access.op != "load")

    def behind(self, view: Any, writes: bool = False) -> Any:
        """`of`, given the access's view."""
        if id(view) not in self._known:
            self._known[id(view)] = view, self._find(view, writes)
        return self._known[id(view)][1]

    def _find(self, view: Any, writes: bool) -> Hashable:
        if isinstance(view, Temp):
            return view
        if not isinstance(view, Node):
            position = next((k for k, array in enumerate(self.arrays) if array is view), None)
            return self._reached(view, writes) if position is None else position
        memory = view.args[0]
        if memory.op != "buffer":
            return memory.attr if memory.op == "temp" else memory
        position = self._by_offset.get(view.args[1])
        if position is not None:
            return position if view.args == self.arrays[position].node.args else frozenset([position])
        return frozenset(k for k, array in enumerate(self.arrays) if array.node.args[0] is memory)

    def _reached(self, view: Any, writes: bool) -> frozenset[int]:
        index = [const(0, self.index)] * len(view.shape)
        with into([]) as block:
            view.store(index, const(0, view.dtype), True) if writes else view.load(index, 1, 0)
        return frozenset(self.used_by(block))

    def used_by(self, block: list[Node]) -> set[int]:
        """The tensors that some code reads or writes."""
        found: set[int] = set()
        for node in walk(block):
            views = [arg for arg in node.args if arg.op == "view" and node.op != "inside"]
            for memory in [self.of(node)] if node.op in ACCESSES else map(self.behind, views):
                found |= memory if isinstance(memory, frozenset) else {memory} if isinstance(memory, int) else set()
            if node.op not in ACCESSES:
                found |= {k for k, array in enumerate(self.arrays) if array.node.args[0] in node.args}
        return found
