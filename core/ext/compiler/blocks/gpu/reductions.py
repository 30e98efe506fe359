"""Reductions, scans and sorts. Each processes an axis one index bit at a time, across registers or across threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ext import dtypes
from ext.compiler.blocks.gpu.registers import RegisterTile
from ext.compiler.blocks.gpu.shared import Buffer, converted, touch
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.ir import Fold, shape_of
from ext.compiler.blocks.linear import Linear, bits_of, subsets
from ext.compiler.build import apply, const, where
from ext.compiler.ir import Node

#: For each register key, one value from each of the reduction's tiles.
_Values: TypeAlias = dict[int, Sequence[Node]]
_BITS_AT_ONCE = 3  # that move from subgroups to registers in one exchange


def _register_tiles(layout: Linear, values: _Values) -> list[RegisterTile]:
    return [RegisterTile(layout, dict(zip(values, column))) for column in zip(*values.values())]


def _together(helds: Sequence[RegisterTile]) -> _Values:
    return {key: [held.values[key] for held in helds] for key in helds[0].values}


def _chosen(condition: Node | None, a: Sequence[Node], b: Sequence[Node]) -> Sequence[Node]:
    return [where(condition, *pair) for pair in zip(a, b)] if condition else a


def _through_memory(tiles: TileValues, layout: Linear, values: _Values, flipped: int) -> _Values:
    """Exchange through shared memory with the thread whose element indices differ in the bits `flipped`."""
    helds, order = _register_tiles(layout, values), [*filter(None, layout), *bits_of(Linear(values).span)]
    buffers = [Buffer.between(tiles.threads, held.dtype, order, [layout]) for held in helds]
    touch(writes=[buffer.region for buffer in buffers])
    for buffer, held in zip(buffers, helds):
        buffer.write(held)
    touch(reads=[buffer.region for buffer in buffers])
    found = [buffer.read(layout, [key ^ flipped for key in values]) for buffer in buffers]
    return {key: [each[key ^ flipped] for each in found] for key in values}


def _exchanged(tiles: TileValues, layout: Linear, values: _Values, bit: int) -> _Values:
    """The partner thread's values, across an index bit that is mapped to threads."""
    position = layout.index(bit)
    if position >= tiles.threads.lane_bits:
        return _through_memory(tiles, layout, values, bit)
    return {key: [tiles.threads.shuffle(value, 1 << position) for value in own] for key, own in values.items()}


def reduce(tiles: TileValues, node: Node) -> list[RegisterTile]:
    """Lower a reduction. A scalar result is in every thread, in a form that uniformity analysis accepts."""
    return across_threads(tiles, node, within_threads(tiles, node))


def within_threads(tiles: TileValues, node: Node) -> _Values:
    """The first step of a reduction: if its order is free, each thread combines its own elements."""
    fold: Fold = node.attr
    (operands, scalars), layout = fold.split(node.args), tiles.layouts.homes[node]
    scalars, helds = list(map(tiles.lowering.scalar, scalars)), [tiles.held(each, layout) for each in operands]
    if not fold.identity:
        return _together(helds)
    shape = shape_of(operands[0])
    values = _together([tiles.padded(held, shape, [fold.axis], filler) for held, filler in zip(helds, fold.identity)])
    combine = (fold.ordered or fold).combine
    for bit in (bit for bit in tiles.box(operands[0]).bits(fold.axis) if bit not in layout):
        lower = ((key, own) for key, own in values.items() if not key & bit)
        values = {key: combine(own, values[key | bit], scalars) if key | bit in values else own for key, own in lower}
    return values


def across_threads(tiles: TileValues, node: Node, values: _Values) -> list[RegisterTile]:
    """The second step of a reduction: combine across lanes and subgroups."""
    fold: Fold = node.attr
    shape, box, layout = shape_of(node.args[0]), tiles.box(node.args[0]), tiles.layouts.homes[node]
    scalars = list(map(tiles.lowering.scalar, fold.split(node.args)[1]))
    bits, lanes, shuffled = box.bits(fold.axis), tiles.threads.lane_bits, False
    if fold.identity:
        bits.sort(key=lambda bit: layout.index(bit) if bit in layout else -1)

    def joined(key: int, bit: int, left: Sequence[Node], right: Sequence[Node]) -> Sequence[Node]:
        real = None if fold.identity else tiles.inside(shape, layout.without(bit), key | bit, fold.axis)
        return _chosen(real, fold.combine(left, right, scalars), left)

    for position, bit in enumerate(bits):
        if bit in layout[lanes:]:
            moving = [each for each in bits[position:] if each in layout[lanes:]][:_BITS_AT_ONCE]
            keys = [key | more for key in values for more in subsets(moving)]
            target = layout.without(sum(moving))
            values = _together(
                [converted(tiles.threads, held, target, keys) for held in _register_tiles(layout, values)]
            )
            layout, shuffled = target, False
        if bit in layout:
            other = _exchanged(tiles, layout, values, bit)
            upper = None if fold.identity else tiles.threads.has(1 << layout.index(bit))
            sides = (
                (key, _chosen(upper, other[key], own), _chosen(upper, own, other[key])) for key, own in values.items()
            )
            values = {key: joined(key, bit, left, right) for key, left, right in sides}
            layout, shuffled = layout.without(bit), True
        else:
            lower = ((key, own) for key, own in values.items() if not key & bit)
            values = {
                key: joined(key, bit, own, values[key | bit]) if key | bit in values else own for key, own in lower
            }
    if len(shape) == 1 and (shuffled or not bits):
        values = _through_memory(tiles, layout, values, 0)
    positions = box.onto(tiles.box(node), [None if k == fold.axis else k - (k > fold.axis) for k in range(len(shape))])
    return _register_tiles(layout.then(positions), {positions(key): own for key, own in values.items()})


def scan(tiles: TileValues, node: Node) -> list[RegisterTile]:
    """Lower a scan, as an up-sweep and a down-sweep over the axis's index bits."""
    fold: Fold = node.attr
    operands, scalars = fold.split(node.args)
    scalars = [tiles.lowering.scalar(each) for each in scalars]
    layout = home = tiles.layouts.homes[node]
    totals = values = _together([tiles.held(operand, home) for operand in operands])
    levels: list[tuple[int, Node | None, _Values]] = []
    for bit in tiles.box(node).bits(fold.axis):
        if bit in layout:
            upper, other = tiles.threads.has(1 << layout.index(bit)), _exchanged(tiles, layout, totals, bit)
            left = {key: _chosen(upper, other[key], own) for key, own in totals.items()}
            right = {key: _chosen(upper, own, other[key]) for key, own in totals.items()}
            levels.append((bit, upper, left))
            layout = layout.without(bit)
        else:
            left = {key: own for key, own in totals.items() if not key & bit}
            right = {key ^ bit: own for key, own in totals.items() if key & bit}
            levels.append((bit, None, left))
        totals = {key: fold.combine(own, right[key], scalars) if key in right else own for key, own in left.items()}

    # For each key: its exclusive prefix, and the condition under which a thread has one (None for always).
    before: dict[int, tuple[Sequence[Node], Node | None]] = {}

    def after(key: int, own: Sequence[Node]) -> Sequence[Node]:
        return _chosen(before[key][1], fold.combine(before[key][0], own, scalars), own) if key in before else own

    for bit, chooser, left in reversed(levels):
        for key, own in left.items():
            if chooser is None:
                before[key | bit] = after(key, own), None
            elif key in before:
                earlier, some = before[key]
                before[key] = _chosen(chooser, after(key, own), earlier), some and some | chooser
            else:
                before[key] = own, chooser
    return _register_tiles(home, {key: after(key, own) for key, own in values.items()})


def sort(tiles: TileValues, node: Node) -> RegisterTile:
    """A bitonic network, with the padding as the greatest value."""
    box, layout, axis = tiles.box(node), tiles.layouts.homes[node], node.attr
    greatest, bits = dtypes.int_range(node.dtype)[1], box.bits(axis)
    given = tiles.padded(tiles.held(node.args[0], layout), shape_of(node), [axis], greatest).values
    keys = {key & ~box.mask(axis) | more for key in given for more in subsets(b for b in bits if b not in layout)}
    values = {key: given.get(key) or const(greatest, node.dtype) for key in sorted(keys)}
    for stage in range(len(bits)):
        for bit in reversed(bits[: stage + 1]):
            deciding = bit | sum(bits[stage + 1 : stage + 2])  # an element takes the greater where one of them is set
            odd = Linear(int(bool(image & deciding)) for image in layout)
            flipped = tiles.threads.of(odd).ne(0)
            if bit in layout:
                other = {
                    key: own[0]
                    for key, own in _exchanged(tiles, layout, _together([RegisterTile(layout, values)]), bit).items()
                }
            else:
                other = {key: values[key ^ bit] for key in values}
            for key, own in list(values.items()):
                ops = ("min", "max")[:: -1 if (key & deciding).bit_count() % 2 else 1]
                usual = apply(ops[0], own, other[key])
                values[key] = where(flipped, apply(ops[1], own, other[key]), usual) if odd.span else usual
    return RegisterTile(layout, {key: values[key] for key in box.keys(layout)})
