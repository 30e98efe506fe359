"""Maps any launch shape to a hardware grid of one-dimensional groups, folded to fit the device's limits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import attrs

from ext.compiler.build import apply, cast, emit, if_, into, unsigned
from ext.compiler.ir import Kernel, Node
from ext.compiler.properties import Properties
from ext.compiler.rewrite import rewrite
from ext.dtypes import int32, uint32


def lower_grid(kernel: Kernel, properties: Properties) -> Kernel:
    """Number the threads or groups of the folded grid, and let the surplus ones do nothing.

    The launcher fills each hardware axis to its limit before it lets the next one grow.
    """
    with into([]) as body:
        extents = [unsigned(extent) for extent in kernel.extents]
        count = extents[0].dtype
        flat = cast(emit("hardware_group", dtype=uint32, attr=0), count)
        span = 1
        for axis in (1, 2):
            span *= properties.max_groups[axis - 1]
            if span < (1 << kernel.index.bits - 1) - 1:
                flat = flat + cast(emit("hardware_group", dtype=uint32, attr=axis), count) * span
        if kernel.group is None:
            flat = flat * properties.group_size + cast(emit("local_index", dtype=int32), count)
        with if_(flat < reduce(Node.__mul__, extents)) as guarded:
            position = []
            for extent in reversed(extents[1:]):
                rest = apply("udiv", flat, extent)
                position.append(cast(flat - rest * extent, kernel.index))
                flat = rest
            position.append(cast(flat, kernel.index))

            def rule(old: Node, args: Sequence[Node]) -> Node | None:
                return position[-1 - old.attr] if old.op in ("thread_id", "group_id") else None

            guarded += rewrite(kernel, rule).body
    return attrs.evolve(kernel, body=body)
