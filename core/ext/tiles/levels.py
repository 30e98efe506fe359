"""The levels that cut named axes over groups, subgroups, threads and loops."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Literal, NamedTuple

import attrs

from ext.errors import KindMismatch
from ext.tiles.refusals import refuse


class Level(NamedTuple):
    """Cuts each of some axes into parts of a size. Neighbouring parts differ on the last one named."""

    kind: Literal["groups", "subgroups", "threads", "loop"]
    sizes: tuple[tuple[str, int], ...]
    stages: int = 0


def _level(kind: Any, sizes: dict[str, int], stages: int = 0) -> Level:
    try:
        return Level(kind, tuple((axis, operator.index(n)) for axis, n in sizes.items()), operator.index(stages))
    except TypeError:
        raise KindMismatch(f"tiles.{kind}: sizes and stages must be integers, got {sizes} and {stages!r}") from None


def groups(**sizes: int) -> Level:
    """A level that gives each part, of these sizes, to a group.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     block.store(out, block.full("n", block.origin("n")))
    >>> out = ext.zeros(4)
    >>> tiles.Space(n=4).partition(tiles.groups(n=2), tiles.threads(n=1)).launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [0.0, 0.0, 2.0, 2.0]
    """
    return _level("groups", sizes)


def subgroups(**sizes: int) -> Level:
    """A level that gives each part to a subgroup: to as many threads as the `threads` level after it has parts.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     block.store(out, block.coordinates("n"))
    >>> out = ext.zeros(4)
    >>> plan = tiles.Space(n=4).partition(tiles.groups(n=4), tiles.subgroups(n=2), tiles.threads(n=1))
    >>> plan.launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    return _level("subgroups", sizes)


def threads(**sizes: int) -> Level:
    """A level that gives each part to a thread.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     block.store(out, block.coordinates("n"))
    >>> out = ext.zeros(4)
    >>> tiles.Space(n=4).partition(tiles.groups(n=4), tiles.threads(n=2)).launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    return _level("threads", sizes)


def loop(*, stages: int = 0, **sizes: int) -> Level:
    """A level whose parts are the iterations of a loop.

    With `stages`, `Region.multiply` pipelines its operands through that many shared-memory buffers.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     for step in block.steps():
    ...         step.store(out, step.full("n", step.origin("n")))
    >>> out = ext.zeros(4)
    >>> plan = tiles.Space(n=4).partition(tiles.groups(n=4), tiles.loop(n=2), tiles.threads(n=1))
    >>> plan.launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [0.0, 0.0, 2.0, 2.0]
    """
    return _level("loop", sizes, stages)


class Cut(NamedTuple):
    """What one level does to one axis. Under a parallel level, a thread has part `local_index // stride % count`."""

    level: int
    size: int
    #: None where it follows from a run-time extent.
    count: int | None  # type: ignore[assignment]
    stride: int | None = None


@attrs.frozen(cache_hash=True, slots=False)
class Cuts:
    """A partitioning's structure."""

    axes: tuple[str, ...]
    #: For each axis its static extent, or None.
    fixed: tuple[int | None, ...]
    #: For each axis, a power of two that divides its extent.
    multiples: tuple[int, ...]
    levels: tuple[Level, ...]
    #: The axes that lie in more than one group.
    spread: tuple[str, ...] = ()

    @functools.cached_property
    def cuts(self) -> dict[str, list[Cut]]:
        """Each axis's cuts, coarsest first."""
        cuts: dict[str, list[Cut]] = {axis: [] for axis in self.axes}
        parallel = []
        for number, level in enumerate(self.levels):
            for axis, size in level.sizes:
                if axis not in cuts:
                    raise refuse("axis_missing", what=f"level {number}", axis=axis, axes=self.axes)
                outer = cuts[axis][-1].size if cuts[axis] else self.fixed[self.axes.index(axis)]
                if not 0 < size <= 1 << 20 or (cuts[axis] and cuts[axis][-1].size % size):
                    raise refuse("level_size", level=number, axis=axis, size=size, within=outer or "nothing else")
                if level.kind in ("subgroups", "threads"):
                    if outer is None:
                        raise refuse("axis_not_static", what=f"a level of {level.kind}", axis=axis)
                    parallel.append((axis, len(cuts[axis])))
                cuts[axis].append(Cut(number, size, None if outer is None else max(-(-outer // size), 1)))
        stride = 1
        for axis, position in reversed(parallel):
            cuts[axis][position] = cuts[axis][position]._replace(stride=stride)
            stride *= cuts[axis][position].count or 1
        return cuts

    def thread_count(self, after: int = -1) -> int:
        """The threads that share one part of a level; by default, those of a group."""
        return math.prod(c.count or 1 for cuts in self.cuts.values() for c in cuts if c.stride and c.level > after)

    def size(self, axis: str, depth: int) -> int | None:
        """An axis's length below the levels before `depth`; None if it is known only at run time."""
        cuts = self.cuts[axis]
        if made := [cut for cut in cuts if cut.level < depth]:
            return made[-1].size
        if cuts:
            return cuts[0].count and cuts[0].count * cuts[0].size
        extent = self.fixed[self.axes.index(axis)]
        return extent if extent is None else max(extent, 1)
