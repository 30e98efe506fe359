"""Reads four-bit values as fragments, in which four lanes hold neighbouring pairs of a row.

Each lane reads whole words. A byte is a pair, so the four transpose the bytes of their words, and only then decode.
"""

from __future__ import annotations

import itertools

from ext.compiler.blocks.gpu.layouts import with_runs
from ext.compiler.blocks.gpu.registers import RegisterTile, Threads
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.linear import Linear
from ext.compiler.build import cast, const, emit, lane, pack, where
from ext.compiler.ir import Node
from ext.compiler.runs import Run
from ext.dtypes import int32, uint32

#: For each bit of a lane's index, which bytes of its own word and its partner's a lane takes without and with that bit.
_EXCHANGES = {1: (0x6240, 0x3715), 2: (0x5410, 0x3276)}


def read_nibbles(tiles: TileValues, load: Node, layout: Linear, width: int) -> None:
    """Give a load of rows its value in such a layout, from runs of `width`, if it is of four-bit values."""
    port, box, threads = tiles.lowering.analysis.port(load), tiles.box(load), tiles.threads
    wide, sample = with_runs(layout, box, 1, width), tiles.tiling.sample(load, 1, width)
    levels = [level for level in (sample.scale, *sample.offsets) if level]
    plain = load.attr.detail == 0 and not port.written and layout not in tiles.entries[load].held
    if not (plain and sample.nibbles and sample.decode) or any(8 * level.width > width for level in levels):
        return

    def read() -> dict[int, Run]:
        return {keys[0]: port.run(index, None, width, load.dtype) for keys, index in tiles.vectors(load, wide, width)}

    with tiles.beside(load) as entry:
        values, runs = dict[int, Node](), tiles.fetched(load, wide, read)
        for first, run in runs.items():
            assert run.nibbles and run.decode
            codes = run.decode(pack([_transposed(threads, lane(run.nibbles[0], k)) for k in range(width // 8)]))
            for owner in range(4):
                scale, *offsets = (level and _of_lane(threads, level, owner) for level in (run.scale, *run.offsets))
                places = list(itertools.product(range(0, width, 8), (0, 1)))
                own = pack([lane(codes, word + 2 * owner + k) for word, k in places])
                decoded = Run(own, factor=run.factor, scale=scale, offsets=tuple(filter(None, offsets))).value(
                    load.dtype
                )
                values |= {first | owner * width + sum(place): lane(decoded, k) for k, place in enumerate(places)}
        entry.held[layout] = RegisterTile(
            layout, {key: values.get(key, const(0, load.dtype)) for key in box.keys(layout)}
        )


def _transposed(threads: Threads, word: Node) -> Node:
    """Byte j of lane i becomes byte i of lane j."""
    for bit, (low, high) in _EXCHANGES.items():
        choice = where(threads.has(bit), const(high, uint32), low)
        word = emit("pair_bytes", word, threads.shuffle(word, bit), choice, dtype=uint32)
    return word


def _of_lane(threads: Threads, level: Node, owner: int) -> Node:
    """The scales or offsets that one of the four has."""
    source = cast(threads.id, int32) & (1 << threads.lane_bits) - 4 | owner
    return pack([emit("shuffle", lane(level, k), source, dtype=level.dtype) for k in range(level.width)])
