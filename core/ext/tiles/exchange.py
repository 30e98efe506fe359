"""Combines the values of the threads over which a cut has spread an axis."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler import Node, build
from ext.lang.frontend import values
from ext.lang.frontend.context import current
from ext.lang.threads import arrays, groups
from ext.tiles.box import counting, digit, index
from ext.tiles.levels import Cut


def across(op: str, own: Sequence[Node], cuts: Sequence[Cut]) -> list[Node]:
    """Each value combined over the threads that differ only in these cuts, in all of them."""
    found = list(own)
    for cut in cuts:
        assert cut.stride and cut.count
        span = cut.stride * cut.count
        if span.bit_count() == 1 and span <= current().properties.subgroup_size:
            lane = values.bare(groups.subgroup_lane())
            for step in range(cut.count.bit_length() - 1):
                partner = lane ^ cut.stride << step
                found = [build.apply(op, each, groups.subgroup_shuffle(each, partner)) for each in found]
        else:
            found = _through_shared_memory(op, found, cut)
    return found


def _through_shared_memory(op: str, own: Sequence[Node], cut: Cut) -> list[Node]:
    assert cut.stride and cut.count
    count, thread = groups.group_size(None), values.bare(groups.local_index())
    lanes = [build.lane(each, k) for each in own for k in range(each.width)]
    room = current().properties.max_shared_bytes // (4 * count * lanes[0].dtype.itemsize)
    batch = max(min(len(lanes), room), 1)
    buffer = arrays.shared((batch, count), lanes[0].dtype).trusted()
    first = thread - digit(cut) * cut.stride
    results: list[Node] = []
    for start in range(0, len(lanes), batch):
        rows = list(enumerate(lanes[start : start + batch]))
        groups.barrier()
        for row, value in rows:
            buffer.store([index(row), thread], value, False)
        groups.barrier()
        totals = [build.var(buffer.load([index(row), first], 1, None)) for row, _ in rows]
        with counting(index(cut.count - 1)) as iteration:
            for row, total in enumerate(totals):
                other = buffer.load([index(row), first + (iteration + 1) * cut.stride], 1, None)
                build.assign(total, build.apply(op, build.get(total), other))
        results += map(build.get, totals)
    width = own[0].width
    return [build.pack(results[start : start + width]) for start in range(0, len(results), width)]
