"""A matmul's operands, in shared memory and as MMA fragments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ext.compiler.blocks.analysis import viewed
from ext.compiler.blocks.gpu.layouts import freeing, lanes_of, with_runs
from ext.compiler.blocks.gpu.nibbles import read_nibbles
from ext.compiler.blocks.gpu.registers import RegisterTile
from ext.compiler.blocks.gpu.shared import Buffer, Matrix, needs_no_exchange, touch
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.linear import Linear, bits_of, log2, subsets
from ext.compiler.blocks.products import decoded_run, is_held
from ext.compiler.build import cast, emit, lane
from ext.compiler.ir import Node
from ext.dtypes import DType, uint32


class DotOperand:
    """One operand of a `dot`. In every form, its padding along k is zero."""

    def __init__(self, tiles: TileValues, dot: Node, side: int) -> None:
        self._tiles, self.dot, self.node, self.side = tiles, dot, dot.args[side], side
        self.box, self.summed = tiles.box(self.node), 1 - side
        #: The layout that gives each thread the rows, or the columns, for its part of the result.
        axes = (0, None) if side == 0 else (None, 1)
        self.following = tiles.layouts.homes[dot].then(tiles.box(dot).onto(self.box, axes))

    def held(self, layout: Linear) -> RegisterTile:
        """In registers."""
        tiles, base = self._tiles, viewed(self.node)
        held, position = tiles.held(self.node, layout), tiles.positions(self.node)(self.box.mask(self.summed))
        unclean = any(tiles.box(base).mask(axis) & position for axis in tiles.unclean(base))
        return tiles.padded(held, shape_of(self.node), [self.summed] * unclean, 0)

    def major(self, buffer: Buffer) -> int:
        """The axis that is contiguous in a buffer."""
        return int(buffer.address(self.box.flat(0, 1)) == 1)

    def staged(self, kind: object, make: Callable[[int, Linear], Buffer], major: int | None = None) -> Buffer:
        """The operand in shared memory. `make` gets the contiguous axis (`major`, if given) and the store's layout."""
        tiles, positions = self._tiles, self._tiles.positions(self.node)
        with tiles.beside(viewed(self.node)) as entry:
            if entry.copied and major in (None, self.major(entry.copied.through(positions))):
                return entry.copied.through(positions)
            if (key := (kind, positions, self.box.sizes, self.summed, major)) not in entry.staged:
                layout = tiles.layouts.natural(self.node)
                if major is None:
                    major = self._contiguous(layout)
                layout = freeing(layout, self.box, self.box.bits(major)[: log2(max(4 // self.node.dtype.itemsize, 1))])
                buffer = make(major, layout)
                buffer = buffer.alternated() if viewed(self.node) in tiles.alternating else buffer
                if isinstance(buffer, Matrix) and self.node not in tiles.layouts.homes:
                    layout = self._across_banks(layout, major)
                with tiles.postponing():
                    held = self.held(layout)
                tiles.staged.append(buffer.region)
                touch(writes=[buffer.region])
                buffer.write(
                    RegisterTile(layout, {key: cast(value, buffer.dtype) for key, value in held.values.items()})
                )
                entry.staged[key] = buffer
            return entry.staged[key]

    def _across_banks(self, layout: Linear, major: int) -> Linear:
        """Avoid bank conflicts among the eight lanes that store at once, when a padded row needs fewer than eight."""
        lines = self.box.bits(1 - major)[:3]
        own = [image for image in layout if image in lines]
        if layout[0] != self.box.run(layout, major) << self.box.shifts[major] or not layout[0] & self.box.mask(major):
            return layout
        return Linear(own.pop() if image in lines else image for image in layout)

    def _contiguous(self, layout: Linear) -> int:
        """The axis along which a layout's neighbouring threads and vectors lie."""
        lowest = next((bit for bit in layout if bit), 1)
        return int(bool(lowest & self.box.mask(1)))

    def plain(self, dtype: DType, across: bool) -> Buffer:
        """In shared memory, for scalar reads. With `across`, k is the outer axis."""

        def make(major: int, layout: Linear) -> Buffer:
            if across and dtype.bits == 32:
                return Matrix.padded(self._tiles.threads, dtype, self.box, major, words=True)
            order = [*self.box.bits(major), *self.box.bits(1 - major)]
            return Buffer.between(self._tiles.threads, dtype, order, (layout, self.following))

        return self.staged((dtype, across), make, self.side if across else None)

    def panels(self) -> Buffer:
        """In the swizzled form that `wgmma` and `ldmatrix` read. They can transpose only 16-bit elements."""
        tiles, dtype = self._tiles, self.node.dtype
        major = None if dtype.bits == 16 else self.summed
        return self.staged("panels", lambda major, _: Buffer.panels(tiles.threads, dtype, self.box, major), major)

    def padded(self) -> Buffer:
        """In shared memory, as `mma_load` reads it. Bytes lie along k, so that each fragment starts aligned."""
        threads, dtype = self._tiles.threads, self.node.dtype
        major = self.summed if dtype.bits == 8 else None
        return self.staged("padded", lambda major, _: Matrix.padded(threads, dtype, self.box, major, words=True), major)

    def layout(self, table: Sequence[Sequence[tuple[int, int]]]) -> Linear:
        """The layout of its fragments."""
        lanes = lanes_of(table, self.box)
        return Linear((*lanes, *self.following[len(lanes) :]))

    def in_registers(self, layout: Linear) -> bool:
        """Whether its fragments, which have this layout, need no shared memory."""
        home = self._tiles.layouts.homes.get(self.node)
        if home is not None:
            return needs_no_exchange(home, layout)
        return self.side == 0 and is_held(self.dot, self._tiles.tiling, self._tiles.lowering.properties)

    def fragments(self, layout: Linear) -> RegisterTile:
        """As MMA fragments in registers."""
        tiles = self._tiles
        run = self.side == 0 and decoded_run(self.dot, tiles.tiling, tiles.lowering.properties)
        if run and not read_nibbles(tiles, self.node, layout, run):
            return tiles.moved(self.held(with_runs(layout, self.box, 1, run)), layout, shape_of(self.node))
        return self.held(layout)


class Fragments:
    """Supplies an operand's registers for each MMA instruction."""

    def __init__(self, tiles: TileValues, operand: DotOperand, table: Sequence[Sequence[tuple[int, int]]]) -> None:
        self._threads, self._operand, self._layout = tiles.threads, operand, operand.layout(table)
        self._each = 4 // operand.node.dtype.itemsize
        self._keys = [operand.box.flat(*place) for place in table[0]]
        self._words: dict[int, Node] = {}
        self._values: dict[int, Node] = {}
        self._fast = "ldmatrix" in tiles.lowering.properties.intrinsics
        self.buffer: Buffer | None = None
        self._which = tiles.lowering.properties.matrix.index(operand.dot.attr)
        if operand.in_registers(self._layout):
            self._values = operand.fragments(self._layout).values
        else:
            self.buffer = operand.panels() if self._fast else operand.padded()

    def at(self, first: int) -> list[Node]:
        """The words of the fragment whose first element is at this position."""
        keys = [first | key for key in self._keys]
        for start in range(0, len(keys), self._each):
            if keys[start] in self._words:
                continue
            if self.buffer is None:
                self._words[keys[start]] = self._threads.pack([self._values[key] for key in keys[start:][: self._each]])
            elif self._fast:
                self._load_matrices(self.buffer, keys[start])
            else:
                self._words[keys[start]] = self._load_word(self.buffer, first, start // self._each)
        return [self._words[key] for key in keys[:: self._each]]

    def _load_word(self, buffer: Buffer, first: int, word: int) -> Node:
        operand, lanes, major = self._operand, self._threads.lane_bits, self._operand.major(buffer)
        pitch = buffer.address(operand.box.flat(major, 1 - major)) // buffer.per_word
        if not word:
            self._corner = buffer.offset(Linear((*[0] * lanes, *self._layout[lanes:])), first)
        attr = self._which, operand.side, pitch, major == 1, word
        return emit("mma_load", buffer.region.view, self._corner, dtype=uint32, attr=attr)

    def _load_matrices(self, buffer: Buffer, key: int) -> None:
        """One `ldmatrix.x4`: four matrices of 8 rows of 16 bytes, each of which gives every lane one word."""
        operand, box, layout = self._operand, self._operand.box, self._layout
        major = operand.major(buffer)
        inner = self._keys[:: self._each][1:3]  # in the instruction's order, so that no word changes its register
        outer = box.mask(1 - operand.summed) & ~layout.span & ~sum(inner)
        choosing = [*inner, *bits_of(outer), 0][:2]
        rows = Linear((*box.bits(1 - major)[:3], *choosing, *layout[5:]))
        first = key & ~sum(choosing)
        words = emit(
            "ldmatrix",
            buffer.region.view,
            buffer.offset(rows, first),
            dtype=uint32,
            width=4,
            attr=major != operand.summed,
        )
        self._words |= {first | more: lane(words, k) for k, more in enumerate(subsets(choosing))}
