"""Reads four-bit values as fragments, in which four lanes hold neighbouring pairs of a row.

Each lane reads whole words. A byte is a pair, so the four transpose the bytes of their words, and only then decode.
"""

from __future__ import annotations

from collections.abc import Iterator

from ext.compiler.blocks.gpu.layouts import with_runs
from ext.compiler.blocks.gpu.pairs import code_unit, from_bytes, split_scales, times_split
from ext.compiler.blocks.gpu.registers import RegisterTile, Threads
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.linear import Linear
from ext.compiler.blocks.products import uncast
from ext.compiler.build import cast, const, emit, lane, pack, where
from ext.compiler.ir import Node
from ext.compiler.runs import Run
from ext.dtypes import DType, bfloat16, float32, int32, uint32

#: For each bit of a lane's index, which bytes of its own word and its partner's a lane takes without and with that bit.
_EXCHANGES = {1: (0x6240, 0x3715), 2: (0x5410, 0x3276)}


def read_nibbles(tiles: TileValues, operand: Node, layout: Linear, width: int) -> bool:
    """Give an operand its value in a fragment layout, from runs of `width`. False unless it loads four-bit values."""
    load, threads = uncast(operand), tiles.threads
    port, box = tiles.lowering.analysis.port(load), tiles.box(load)
    wide, sample = with_runs(layout, box, 1, width), tiles.tiling.sample(load, 1, width)
    levels = [level for level in (sample.scale, *sample.offsets) if level]
    if load.attr.detail != 0 or port.written or not (sample.nibbles and sample.decode):
        return False
    if any(8 * level.width > width for level in levels):
        return False
    # float16 has too little range to hold a scale in two parts.
    paired = operand.dtype is bfloat16 and operand.args[0] is load and load.dtype is float32
    paired = paired and sample.scale is not None and not sample.offsets
    node, decode = (operand, _in_pairs) if paired else (load, _one_by_one)
    if layout in tiles.entries[node].held:
        return True

    def read() -> dict[int, Run]:
        return {keys[0]: port.run(index, None, width, load.dtype) for keys, index in tiles.vectors(load, wide, width)}

    with tiles.beside(load):
        values, places = dict[int, Node](), [word + k for word in range(0, width, 8) for k in (0, 1)]
        for first, run in tiles.fetched(load, wide, read).items():
            assert run.nibbles
            words = [_transposed(threads, lane(run.nibbles[0], k)) for k in range(width // 8)]
            for owner, decoded in enumerate(decode(threads, run, words, node.dtype)):
                values |= {first | owner * width + place: value for place, value in zip(places, decoded)}
    held = {key: values.get(key, const(0, node.dtype)) for key in box.keys(layout)}
    tiles.entries[node].held[layout] = RegisterTile(layout, held)
    return True


def _one_by_one(threads: Threads, run: Run, words: list[Node], dtype: DType) -> Iterator[list[Node]]:
    """For each of the four lanes, the values that came from its run."""
    assert run.decode
    codes = run.decode(pack(words))
    for owner in range(4):
        scale, *offsets = (level and _of_lane(threads, level, owner) for level in (run.scale, *run.offsets))
        own = pack([lane(codes, 8 * word + 2 * owner + k) for word in range(len(words)) for k in (0, 1)])
        decoded = Run(own, factor=run.factor, scale=scale, offsets=tuple(filter(None, offsets))).value(dtype)
        yield [lane(decoded, k) for k in range(own.width)]


def _in_pairs(threads: Threads, run: Run, words: list[Node], half: DType) -> Iterator[list[Node]]:
    """The same, with bfloat16x2 instructions."""
    assert run.nibbles and run.scale
    codes = [from_bytes(threads, word, run.nibbles[1], half) for word in words]
    scales = split_scales(run.scale * (run.factor / code_unit(run.nibbles[1], half)), half)
    for owner in range(4):
        pairs = times_split([each[owner] for each in codes], _of_lane(threads, scales, owner), half)
        yield [threads.unpack(pair, half, k) for pair in pairs for k in (0, 1)]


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
