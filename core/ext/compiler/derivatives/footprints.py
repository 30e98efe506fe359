"""Dependence analysis for thread kernels: whether two threads, or two accesses, can touch the same element."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from ext.compiler.blocks.analysis import repeats
from ext.compiler.derivatives import control
from ext.compiler.derivatives.affine import affine, distance
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.memories import index_of, written_value
from ext.compiler.ir import Node


def _width(access: Node) -> int:
    return (access if access.op == "load" else written_value(access)).width


def corner(access: Node) -> tuple[int, ...] | None:
    """An access's index, if it is constant."""
    index = index_of(access)
    return tuple(each.attr for each in index) if all(each.op == "const" and each.attr >= 0 for each in index) else None


def box(sites: Sequence[Node]) -> list[int]:
    """The smallest shape that contains some accesses with constant indices."""
    ends = [[n + 1 for n in corner(site) or ()] for site in sites]
    for site, end in zip(sites, ends):
        end[-1:] = [n + _width(site) - 1 for n in end[-1:]]
    return [max(column) for column in zip(*ends)]


def is_private(sites: Sequence[Node], group: tuple[int, ...] | None, axes: int) -> bool:
    """Whether these accesses never touch one element from two threads of a launch."""
    if group is None:
        ids: list[dict[Hashable, int]] = [{("thread_id", axis): 1} for axis in range(axes)]
    elif math.prod(group) == 1 or len(group) == 1:
        ids = [{("group_id", axis): size} for axis, size in enumerate(group)]
        ids[0] |= {("local_index", None): 1} if math.prod(group) > 1 else {}
    else:
        return False
    rank = len(index_of(sites[0]))
    return all(any(_follows(sites, axis, own, axis == rank - 1) for axis in range(rank)) for own in ids)


def _follows(sites: Sequence[Node], axis: int, own: dict[Hashable, int], last: bool) -> bool:
    """Whether, along an axis, all these accesses stay in a range that depends only on an id."""
    sums = [affine(index_of(site)[axis]) for site in sites]
    offsets = [each.pop(None, 0) for each in sums]
    step = sums[0].get(min(own, key=own.__getitem__), 0) // min(own.values())
    reach = max(offset + (_width(site) if last else 1) for offset, site in zip(offsets, sites)) - min(offsets)
    return reach <= abs(step) and all(each == {term: n * step for term, n in own.items()} for each in sums)


def may_follow(second: Node, first: Node, structure: CodeStructure, alone: bool) -> bool:
    """Whether an access may touch an element after another has.

    With `alone`, only one thread's accesses can overlap.
    """
    loops = [each for each in structure.around(first) if repeats(each) and structure.within(second, each)]
    later = structure.position[second] > structure.position[first]
    if not alone:
        return later or bool(loops)
    if are_apart(first, second, loops, structure):
        return False
    for depth in reversed(range(len(loops))):
        if _trails(first, second, loops[depth], structure):
            return False
        if not _moves_on(first, second, loops[depth : depth + 1], structure):
            return True
    return later


def are_apart(a: Node, b: Node, loops: Sequence[Node], structure: CodeStructure) -> bool:
    """Whether two accesses of one thread never overlap, in any iterations of the loops that enclose both."""
    pairs = list(zip(index_of(a), index_of(b)))
    for axis, (ours, theirs) in enumerate(pairs):
        gap, widths = distance(theirs, ours), (_width(a), _width(b)) if axis == len(pairs) - 1 else (1, 1)
        if gap is not None and not -widths[1] < gap < widths[0]:
            fixed = not loops or control.invariant_cone(ours, loops[-1], structure) is not None
            if fixed or _moves_on(a, b, loops, structure, but=axis):
                return True
    return False


def _moves_on(a: Node, b: Node, loops: Sequence[Node], structure: CodeStructure, but: int | None = None) -> bool:
    """Whether two accesses can overlap only within the same iteration of each of these loops."""
    pairs = list(zip(index_of(a), index_of(b)))

    def advances(loop: Node, axis: int) -> bool:
        wide = max(_width(a), _width(b)) if axis == len(pairs) - 1 else 1
        return axis != but and distance(*pairs[axis]) == 0 and abs(_pace(pairs[axis][0], loop, structure)) >= wide

    return all(any(advances(loop, axis) for axis in range(len(pairs))) for loop in loops)


def _trails(first: Node, second: Node, loop: Node, structure: CodeStructure) -> bool:
    """Whether, in each iteration, one access is already past everything that the other touches then or later."""
    pairs = list(zip(index_of(first), index_of(second)))
    for axis, (ours, theirs) in enumerate(pairs):
        pace, gap = _pace(ours, loop, structure, signed=True), distance(theirs, ours) or 0
        wide = max(_width(first), _width(second)) if axis == len(pairs) - 1 else 1
        if pace * gap > 0 and abs(gap) >= wide:
            return True
    return False


def _pace(index: Node, loop: Node, structure: CodeStructure, signed: bool = False) -> int:
    """A lower bound on an index's step in each iteration, or 0 if that is unknown. If `signed`, with its direction."""
    terms = affine(index)
    moving = [t for t in terms if isinstance(t, Node) and control.invariant_cone(t, loop, structure) is None]
    if len(moving) != 1:
        return 0
    term: Hashable = moving[0]
    factor, counters = terms[term], control.counters_of(loop, structure)
    if moving[0].op == "mul" and not signed and _is_step_of_range(moving[0].args[1], loop, structure):
        (term, _), *others = affine(moving[0].args[0]).items()
        factor = 0 if others else 1
    if not (isinstance(term, Node) and term.op == "get" and term.args[0] in counters):
        return 0
    op, step, _ = counters[term.args[0]]
    return factor * int(step.attr) * (1 if op == "add" else -1) if step.op == "const" else 0


def _is_step_of_range(step: Node, loop: Node, structure: CodeStructure) -> bool:
    """Whether a loop's trip count is 0 whenever this step is 0."""
    test = next(node for node in loop.blocks[0] if node.op == "if").args[0]
    counts = (node for node in structure.cone([test]) if node.op == "select" and control.is_zero(node.args[2]))
    tests = (arg for count in counts if count.args[0].op == "and" for arg in count.args[0].args)
    return any(each.op == "ne" and each.args[0] is step and control.is_zero(each.args[1]) for each in tests)
