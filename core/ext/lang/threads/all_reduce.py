"""The reduction across threads that `kl.group_sum`, the built-in reductions and `tiles` all use.

Threads first combine within each subgroup, by shuffles. The subgroups' partial results then meet in shared memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from ext.compiler import Node, build
from ext.lang.frontend import statements, values
from ext.lang.frontend.context import current
from ext.lang.frontend.functions import Builtin
from ext.lang.threads import arrays, groups

#: The scalars or vectors that are combined together, such as a maximum and its position.
State: TypeAlias = tuple[Any, ...]
_MOST_READS = 16  # values that each thread reads from shared memory; more are first halved by a tree


@Builtin
def all_reduce(states: Sequence[State], combine: Any, count: int, stride: int, in_subgroup: Any = None) -> Any:
    """Reduce each state over teams of `count` threads, whose indices are `stride` apart. All of them get the result.

    `combine(a, b)` merges two states, in any order. If the team is the whole group, `in_subgroup(value)` may stand for
    the shuffles. The result then always comes from shared memory, so uniformity analysis lets it decide a barrier.
    """
    if count == 1:
        return tuple(states)
    size = groups.subgroup_size()
    if in_subgroup:
        return _across_subgroups([tuple(map(in_subgroup, state)) for state in states], combine, count, stride, size)
    lanes = min(count & -count, max(size // stride, 1)) if stride.bit_count() == 1 else 1
    for step in range(lanes.bit_length() - 1):
        partner = values.bare(groups.subgroup_lane()) ^ stride << step
        others = [tuple(groups.subgroup_shuffle(each, partner) for each in state) for state in states]
        states = [statements.call(combine, pair, {}) for pair in zip(states, others)]
    return tuple(states) if lanes == count else _across_subgroups(states, combine, count, stride, lanes)


def _across_subgroups(states: Sequence[State], combine: Any, count: int, stride: int, lanes: int) -> Sequence[State]:
    """Each run of `lanes` members of a team has one partial result, which is a row of the team's buffer."""
    threads, thread = groups.group_size(None), values.bare(groups.local_index())
    rows, teams = -(-count // lanes), threads // (count * stride)
    member, first = thread // stride % count, build.const(0, thread.dtype)
    if teams > 1:
        first += thread // (count * stride) * (rows * stride)
    if stride > 1:
        first += thread % stride
    own, leads = member // lanes, (member % lanes).eq(0)
    forms = [(values.dtype_of(each), _width(each)) for each in states[0]]
    nbytes = teams * rows * stride * sum(dtype.itemsize * width for dtype, width in forms)
    batch = max(min(len(states), current().properties.max_shared_bytes // (4 * nbytes)), 1)
    buffers = [arrays.shared((batch, teams * rows * stride, width), dtype).trusted() for dtype, width in forms]

    def index(position: int, row: Node | int) -> list[Node]:
        return [build.const(position, thread.dtype), first + row * stride, build.const(0, thread.dtype)]

    def write(position: int, state: State) -> None:
        for buffer, each in zip(buffers, state):
            buffer.store(index(position, own), each, False)

    def read(position: int, row: Node | int) -> State:
        return tuple(buffer.load(index(position, row), width, None) for buffer, (_, width) in zip(buffers, forms))

    def merged(position: int, *some: Node | int) -> State:
        return functools.reduce(lambda *pair: statements.call(combine, pair, {}), [read(position, n) for n in some])

    results: list[State] = []
    for start in range(0, len(states), batch):
        part, left = states[start : start + batch], rows
        groups.barrier()  # threads may still be reading the previous batch, or the previous iteration of a loop
        with build.if_(leads):
            for position, state in enumerate(part):
                write(position, state)
        groups.barrier()
        while left > 2 and left * len(part) * sum(width for _, width in forms) > _MOST_READS:
            kept = (left + 1) // 2
            with build.if_(leads & (own < left - kept)):
                for position in range(len(part)):
                    write(position, merged(position, own, own + kept))
            groups.barrier()
            left = kept
        results += (merged(position, *range(left)) for position in range(len(part)))
    return tuple(results)


def _width(value: Any) -> int:
    return values.common(value if isinstance(value, values.Complex) else [value]).width
