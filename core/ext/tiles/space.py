"""A space of named axes, and its partitioning by levels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext.compiler import Node
from ext.compiler.arguments import Binding
from ext.errors import InvalidArgument, KindMismatch
from ext.lang.threads.kernels import Kernel
from ext.tiles.levels import Cuts, Level, groups, loop, subgroups, threads  # noqa: F401  (old pickles name these here)
from ext.tiles.refusals import refuse
from ext.tiles.region import Region
from ext.tiles.spec import size_class


class _Static(NamedTuple):
    extent: int


def static(extent: int) -> Any:
    """An extent of a `Space` that is compiled into the kernel.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     block.store(out, block.coordinates("n"))
    >>> out = ext.zeros(4)
    >>> plan = tiles.Space(n=tiles.static(4)).partition(tiles.groups(n=2), tiles.threads(n=1))
    >>> plan.launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    return _Static(extent)


class PartitionKey(Cuts):
    """A partitioning's compile key."""

    def view(self, parts: Sequence[Any], numbers: Sequence[Node]) -> Any:
        """The region of the running group."""
        return Region._of_group(self, numbers)


@functools.lru_cache(maxsize=1024)
def _plan(*fields: Any) -> tuple[PartitionKey, int]:
    plan = PartitionKey(*fields)
    kinds = [level.kind for level in plan.levels]
    parallel = [kind for kind in kinds if kind in ("subgroups", "threads")]
    if "groups" in kinds[1:] or parallel not in ([], ["subgroups"], ["threads"], ["subgroups", "threads"]):
        raise refuse("levels_order")
    return plan, plan.thread_count()


class Space:
    """Named axes with their extents, which are run-time numbers unless they are marked `tiles.static`.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     block.store(out, block.coordinates("n"))
    >>> out = ext.zeros(3)
    >>> tiles.Space(n=3).partition(tiles.groups(n=2), tiles.threads(n=1)).launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [0.0, 1.0, 2.0]
    """

    def __init__(self, **extents: int) -> None:
        try:
            #: The extent of each axis.
            self.extents = {axis: operator.index(getattr(n, "extent", n)) for axis, n in extents.items()}
        except TypeError:
            raise KindMismatch(f"Space: each extent must be an integer, got {extents}") from None
        if min(self.extents.values(), default=0) < 0:
            raise InvalidArgument(f"Space: an extent is negative in {self.extents}")
        self._fixed = tuple(n if isinstance(extents[axis], _Static) else None for axis, n in self.extents.items())

    def partition(self, *levels: Level) -> Partitioning:
        """The space cut by each level in turn, coarsest first."""
        return Partitioning(self, levels)


class Partitioning:
    """A space and its levels, from which the launch's grid follows. Get one from `Space.partition`.

    >>> from ext import tiles
    >>> @kl.kernel
    ... def fill(block: tiles.Region, out: kl.Out):
    ...     block.store(out, block.coordinates("n"))
    >>> out = ext.zeros(4)
    >>> plan: tiles.Partitioning = tiles.Space(n=4).partition(tiles.groups(n=2), tiles.threads(n=1))
    >>> plan.launch(fill, tiles.Operand(out, "n"))
    >>> out.tolist()
    [0.0, 1.0, 2.0, 3.0]
    """

    def __init__(self, space: Space, levels: Sequence[Level]) -> None:
        if not all(isinstance(level, Level) for level in levels):
            raise KindMismatch("Space.partition takes levels: tiles.groups(...), loop, subgroups and threads")
        extents = space.extents
        cut = levels[0].sizes if levels and levels[0].kind == "groups" else ()
        spread = tuple(axis for axis, size in cut if extents.get(axis, 0) > size)
        multiples = tuple(map(size_class, extents.values()))
        plan, count = _plan(tuple(extents), space._fixed, multiples, tuple(levels), spread)
        #: The launch's `groups=` and `group=`.
        self.groups = tuple(-(-extents[axis] // size) for axis, size in cut) or (1,)
        self.group = (*(1,) * (len(self.groups) - 1), count)
        self._binding = Binding(plan, (), tuple(n for n, fixed in zip(extents.values(), space._fixed) if fixed is None))

    def launch(self, kernel: Kernel, /, *args: Any, **kwargs: Any) -> None:
        """Launch a kernel whose first parameter is a `tiles.Region`, with these arguments for the others."""
        kernel.launch(self, *args, groups=self.groups, group=self.group, **kwargs)

    def __kernel_binding__(self, written: bool) -> Binding:
        return self._binding
