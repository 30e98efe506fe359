"""Turns each addition to a gradient into deterministic writes that cannot race.

A grid axis whose blocks add to the same elements becomes a loop within a block. To keep the device busy, that loop is
split into parts, as in split-K. Each part has its own copy of the gradient, and the copies are summed afterwards. Only
a gather keeps its atomics.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import reduce

from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Dim, shape_of
from ext.compiler.blocks.lowering import count_pieces
from ext.compiler.build import apply, cast, const, into
from ext.compiler.derivatives import pieces, scratch
from ext.compiler.derivatives.control import Copier, read, write
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.interchange import is_site
from ext.compiler.derivatives.memories import Temp
from ext.compiler.derivatives.partials import elementwise, plus
from ext.compiler.derivatives.pieces import Footprint
from ext.compiler.derivatives.scratch import Setting
from ext.compiler.derivatives.tiles import on_temp
from ext.compiler.ir import Block, Node, cursor, walk

_MOST_COPIED = 1 << 24  # elements, in all the copies of one gradient
_PARTS = 4  # blocks for each SM
_SHORTEST_K = 512  # the shortest k for which a part is worth its copy


def placed(body: Block, alone: Collection[int], setting: Setting, stop: Node | None) -> Block:
    """Edit a backward kernel in place. The gradients of the tensors in `alone` have no other term.

    With a `stop`, the kernel runs once for each slab up to there.
    """
    structure, grid = CodeStructure(body), body[-1]
    prints = {site: pieces.footprint(site, structure) for site in filter(is_site, structure.nodes)}
    prints = {site: found for site, found in prints.items() if not _gathers(site, found, structure)}
    bounds = pieces.bounds_of(grid)
    every = (pair for node in structure.nodes for pair in pieces.bounds_of(node).items())
    slab = {dim: (const(0, setting.index), stop) for dim, (low, _) in every if stop and low is setting.offset}
    serial = [dim for dim in bounds if any(dim not in found.owned for found in prints.values())]
    loops: list[Node] = []
    for dim in reversed(serial):
        loops.insert(0, Node("for", args=bounds[dim], attr=dim, blocks=grid.blocks, trace=grid.trace))
        grid.blocks = (loops[:1],)
    grid.attr = tuple(dim for dim in bounds if dim not in serial)
    grid.args = tuple(end for dim in grid.attr for end in bounds[dim])
    if not serial and (only := _only_loop(grid, prints, setting)):
        loops = [only]
    whole = {loop.attr: (loop.args[0], loop.args[1]) for loop in loops} | slab
    parts = _split(body, loops, prints, setting)
    lifted = {_lifted(site, body): found for site, found in prints.items()}
    structure, temps = CodeStructure(body), dict[Hashable, Temp]()
    for site in sorted(lifted, key=structure.position.__getitem__):
        found, k = lifted[site], site.attr.view.tensor
        own = dict(part for dim, part in parts.items() if dim not in found.owned)
        # Sites share a tensor if each block, or part, accesses the same region through both.
        region = {(dim, found.exact.index(dim) if dim in found.exact else site) for dim in found.owned}
        key = k, *own, frozenset(each for each in region if each[0] in bounds or each[0] in whole)
        fresh = key not in temps and pieces.runs_once(site, found, structure, [part for part, _ in parts.values()])
        fresh &= stop is None or (not slab.keys().isdisjoint(found.owned))
        if key not in temps:
            filled = fresh and pieces.covers(
                site, found, structure, setting.tensors.arrays[k].shape, setting.facts, whole
            )
            dtype = None if fresh and k in alone and not own else site.args[0].dtype
            temps[key] = Temp("share", dtype, k, parts=tuple(own.values()), zeroed=not filled, result=True)
        with into([]) as code:
            cursor.trace = site.trace
            _write(site, temps[key], [scratch.start_of(part, setting.index) for part in own], fresh, setting)
        block = structure.block_of(site)
        block[block.index(site) : block.index(site) + 1] = code
    return body


def _write(site: Node, temp: Temp, parts: Sequence[Node], fresh: bool, setting: Setting) -> None:
    (value, *index), shape = site.args, shape_of(site)
    dtype = temp.dtype or setting.tensors.arrays[site.attr.view.tensor].dtype
    if not fresh:
        value = plus(ir.emit("load", *parts, *index, dtype=dtype, shape=shape, attr=on_temp(temp)), value)
    value = elementwise(lambda each: cast(each, dtype), value)
    ir.emit("store", value, *parts, *index, shape=shape, attr=on_temp(temp, "intended"))


def _only_loop(grid: Node, prints: dict[Node, Footprint], setting: Setting) -> Node | None:
    """The loop in which a block does all its work, if that only sums gradients. Such a loop can be split too."""
    loop, *others = [node for node in grid.blocks[0] if node.blocks or node.op in ("set", *ir.WRITES)] or [grid]
    if others or loop.op != "for" or not setting.knows(*loop.args):
        return None
    own = set(walk(loop.blocks[0]))
    hands_on = any(node.op == "break" or (node.op == "set" and node.args[0] not in own) for node in own)
    writes_else = any(node.op in ir.WRITES and node not in prints for node in own)
    return None if hands_on or writes_else else loop


def _gathers(site: Node, found: Footprint, structure: CodeStructure) -> bool:
    starts = (low for dim, (low, _) in pieces.dims_around(site, structure).items() if dim in found.owned)
    loaded = any(node.op == "load" for node in structure.cone(starts))
    return found.gathers or not found.injective or (loaded and not pieces.runs_once(site, found, structure))


def _split(
    body: Block, loops: Sequence[Node], prints: dict[Node, Footprint], setting: Setting
) -> dict[Dim, tuple[Dim, Node]]:
    """Give the grid an axis for the parts of each loop. Returns that axis and its length, by the loop's dim."""
    grid, index, properties = body[-1], setting.index, setting.properties
    nodes, cpu = list(walk(body)), setting.properties.kind == "cpu"
    multiplied = {dim for node in nodes if node.op == "dot" for arg in node.args for dim in shape_of(arg)}
    runs = {shape_of(node)[-1] for node in nodes if node.op in ir.ACCESSES and len(shape_of(node)) > 1}
    rows = any(dim.extent and (dim.size or 0) >= 256 for node in nodes for dim in shape_of(node))

    def likely(dim: Dim) -> int:
        return dim.size or (128 << cpu if dim in multiplied else 256 if dim in runs else 1 if rows else 8)

    with into([]):
        spare, counts = const(properties.compute_units * (1 if multiplied else 2 if cpu else _PARTS), index), []
        for dim, ends in pieces.bounds_of(grid).items():
            spare = spare // apply("max", count_pieces(*ends, likely(dim)), 1) if setting.knows(*ends) else spare
        for site, found in prints.items():
            if any(loop.attr not in found.owned for loop in loops):
                size = reduce(Node.__mul__, setting.tensors.arrays[site.attr.view.tensor].shape, const(1, index))
                spare = apply("min", spare, apply("floordiv", _MOST_COPIED, apply("max", size, 1)))
        for loop in loops:
            least = _SHORTEST_K if loop.attr in multiplied else likely(loop.attr)
            count = (
                apply("min", spare, count_pieces(loop.args[0], loop.args[1], least))
                if setting.knows(*loop.args)
                else spare
            )
            counts.append(scratch.emitted(apply("max", count, 1), {setting.offset: const(0, index)}))
            spare = spare // counts[-1]
    parts = {}
    for loop, count in zip(loops, counts):
        if not setting.facts.ask(_is_several, count):
            continue
        dim, part = loop.attr, Dim("part", 1)
        with into([]) as prologue:
            grid.args, grid.attr = (const(0, index), scratch.emitted(count), *grid.args), (part, *grid.attr)
        body[-1:-1] = prologue
        grain = dim.size or (64 if dim in multiplied else 16 if dim in runs else 1)
        with into([]) as code:
            low, high = (scratch.emitted(end) if pieces.is_uniform(end) else end for end in loop.args)
            steps = (count_pieces(low, high, grain) + grid.args[1] - 1) // grid.args[1]
            first = low + scratch.start_of(part, index) * steps * grain
            loop.args = first, apply("min", high, first + steps * grain)
        grid.blocks[0][:0] = code
        parts[dim] = part, count
    return parts


def _is_several(count: int) -> bool:
    return count > 1


def _lifted(site: Node, body: Block) -> Node:
    """Accumulate in a variable while the index stays the same. Returns the site, which may now be after a loop."""
    structure = CodeStructure(body)
    cone, anchor = structure.cone(site.args[1:]), None
    for owner in structure.around(site)[:-1]:
        own = [node for node in cone if structure.within(node, owner)]
        dims = {dim for node in walk([owner]) for dim in pieces.bounds_of(node)}
        if not dims.isdisjoint(shape_of(site)) or any(
            node.op not in ir.PURE and (node.op not in ("start", "stop") or node.attr in dims) for node in own
        ):
            break
        anchor = anchor if owner.op == "if" else (owner, own)
    if anchor is None:
        return site
    cursor.trace, new = site.trace, Copier()
    with into([]) as before:
        total = new.like(site.args[0], "var")
    with into([]) as adding:
        write(total, plus(read(total), site.args[0]))
    with into([]) as after:
        new.emit(anchor[1])
        new[site.args[0]] = read(total)
        moved = new.head(site)
    block, outer = structure.block_of(site), structure.block_of(anchor[0])
    block[block.index(site) : block.index(site) + 1] = adding
    outer[outer.index(anchor[0]) : outer.index(anchor[0]) + 1] = [*before, anchor[0], *after]
    return moved
