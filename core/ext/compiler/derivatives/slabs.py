"""Bounds the scratch memory of a backward pass, by running it for one slab (a range of one grid axis) at a time.

A linear layer with a cross-entropy has a gradient for every logit, which both of its matmuls read. Only the gradients
of one slab of the vocabulary exist at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from ext import dtypes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Dim
from ext.compiler.build import apply, cast, const, into
from ext.compiler.derivatives import control, pieces, scratch
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.interchange import is_site
from ext.compiler.derivatives.scratch import Setting
from ext.compiler.ir import Block, Node, walk

GRAIN = 256  # each slab starts at a multiple of this
_FREE = 1 << 22  # scratch of up to this many elements is never worth another launch
_TIMES = 2  # scratch may be this many times the size of the launch's tensors


class Slabs(NamedTuple):
    """The backward kernels run once for each offset in `range(0, stop, width)`."""

    stop: Node
    width: Node


def widen_grid(body: Block, setting: Setting) -> None:
    """If a block only loops over independent matmuls, make that loop an axis of the grid."""
    grid = body[-1]
    *before, loop = grid.blocks[0]
    if loop.op != "for" or not setting.knows(*loop.args) or control.can_break(loop):
        return
    inner = [node for each in loop.blocks[0] if each.op == "for" for node in walk([each])]
    if any(node.blocks or node.op in ("dot", "var", *ir.WRITES) for node in before):
        return
    if any(node.op == "dot" for node in inner) and not any(node.op == "store" for node in walk([loop])):
        with into([]) as code:
            grid.args += tuple(map(scratch.emitted, loop.args))
        body[-1:-1], grid.attr, grid.blocks = code, (*grid.attr, loop.attr), (before + loop.blocks[0],)


def _elements(shapes: Iterable[Sequence[Node]]) -> Node:
    """The total number of elements, as a float, which cannot overflow."""
    sizes = (reduce(Node.__mul__, (cast(n, dtypes.float32) for n in each), const(1, dtypes.float32)) for each in shapes)
    return reduce(Node.__add__, sizes, const(0, dtypes.float32))


def in_slabs(body: Block, room: Sequence[Sequence[Node]], setting: Setting) -> Slabs | None:
    """Edit a backward program to do one slab, if the scratch tensors of these shapes are too large for it."""
    grid, structure, arrays = body[-1], CodeStructure(body), setting.tensors.arrays
    bounds, sites = pieces.bounds_of(grid), list(filter(is_site, structure.nodes))
    dims = [dim for dim, (low, high) in bounds.items() if control.is_zero(low) and setting.knows(high) and dim.site]
    with into([]):
        needed, allowed = _elements(room), apply("max", _elements(array.shape for array in arrays) * _TIMES, _FREE)
        if not dims or not setting.facts.ask(float.__gt__, needed, allowed):
            return None

        def summed(dim: Dim) -> Node:
            """The size of the gradients that every slab adds to."""
            shared = (site for site in sites if dim not in pieces.footprint(site, structure).owned)
            return _elements(arrays[site.attr.view.tensor].shape for site in shared)

        dim = dims[setting.facts.ask(_least, *map(summed, dims)) or 0]
        stop, grain = bounds[dim][1], math.lcm(GRAIN, dim.size or 1)
        count = cast(apply("ceil", needed / allowed), stop.dtype)
        width = ((stop - 1) // count // grain + 1) * grain
    with into([]) as code:
        low, ends = setting.offset, list(grid.args)
        at = 2 * grid.attr.index(dim)
        ends[at : at + 2] = low, low + apply("min", scratch.emitted(width), scratch.emitted(stop) - low)
    body[-1:-1], grid.args = code, tuple(ends)
    return Slabs(stop, width)


def _least(*sizes: float) -> int:
    return sizes.index(min(sizes))
