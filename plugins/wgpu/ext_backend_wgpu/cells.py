"""Gives each memory the one element type that WGSL allows it, and rewrites accesses in terms of that.

WGSL has no pointer casts and nothing under 32 bits, and an array is atomic as a whole or not at all. After this
pass a memory is an array of cells, each a scalar or a vector of words. Offsets count cells, in a uint32, and
there are no masks. The instructions are:

    read(memory, cell), write(memory, cell, value)
    read_lane(memory, cell, lane), write_lane(memory, cell, lane, value)       one word of a vector
    atomic(memory, cell, [value, [expected]])      attr: one of ATOMICS, "load" or "store"
    write_bits(memory, cell, mask, bits)           replaces some bits of an atomic word, and loses no other write
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ext.compiler import Kernel, Node, Properties, opcodes, walk
from ext.compiler.alignment import constant_apart
from ext.compiler.build import bitcast, cast, const, emit, lane, pack, unsigned
from ext.compiler.rewrite import DONE, Rewriter
from ext.dtypes import DType, int32, uint32, uint64
from ext_backend_wgpu.dialect import Dialect


def lower_cells(kernel: Kernel, properties: Properties, dialect: Dialect) -> Kernel:
    """Replace the memories of a lowered kernel, and every access to them."""
    uses: dict[Node, list[Node]] = defaultdict(list)
    for node in walk(kernel.body):
        if node.args and node.args[0].op in opcodes.MEMORIES:
            uses[node.args[0]].append(node)
    roomy = {
        space: _spread_bytes(kernel, space) <= limit
        for space, limit in (("shared", properties.max_shared_bytes), ("local", properties.max_local_bytes))
    }
    layouts = {
        memory: _layout(memory, uses[memory], roomy.get(memory.op, False), dialect)
        for memory in (*kernel.buffers, *kernel.arrays)
    }
    return _Cells(layouts).kernel(kernel)


class _Layout(NamedTuple):
    """`cells` is the new memory, and `packed` says that it holds its elements' bytes as words."""

    cells: Node
    packed: bool
    atomic: bool
    #: For one access, how many cells further on it lies than its offset says.
    further: int = 0


def _spread_bytes(kernel: Kernel, space: str) -> int:
    """The size of a space's arrays if each small element had a word to itself."""
    sizes = (array.attr * max(array.dtype.itemsize, 4) for array in kernel.arrays if array.op == space)
    return sum(-(-size // 16) * 16 for size in sizes)


def _layout(memory: Node, uses: list[Node], roomy: bool, dialect: Dialect) -> _Layout:
    def layout(dtype: DType, width: int = 1, *, packed: bool = False, atomic: bool = False) -> _Layout:
        size = memory.attr
        if packed and memory.op != "buffer":
            size = -(-size * memory.dtype.itemsize // (4 * width))
        return _Layout(Node(memory.op, dtype, width, attr=size), packed, atomic)

    small = memory.dtype.bits < 32
    atomics = [use for use in uses if use.op == "atomic"]
    if atomics:
        return layout(atomics[0].dtype, atomic=True)
    if small and roomy:
        return layout(int32 if memory.dtype.category == "int" else uint32)
    if small and memory.op != "local" and any(use.op == "write" for use in uses):
        return layout(uint32, packed=True, atomic=True)
    if not small and all(use.op in ("read", "write") for use in uses):
        return layout(memory.dtype)
    widths = [_words(use) for use in uses]
    written = [] if dialect.component_writes else [_words(use) for use in uses if use.op.startswith("write")]
    return layout(uint32, min([max(widths, default=1), *written]), packed=True)


def _words(use: Node) -> int:
    """How many words an access touches."""
    if use.op == "read_words":
        return use.width
    return use.args[3].width if use.op == "write_words" else max(use.args[0].dtype.bits // 32, 1)


class _Cells(Rewriter):
    def __init__(self, layouts: dict[Node, _Layout]) -> None:
        super().__init__()
        self._layouts = layouts

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op in opcodes.MEMORIES:
            return self._layouts[old].cells
        if not args or args[0].op not in opcodes.MEMORIES:
            return None
        layout, element = self._layouts[old.args[0]], old.args[0].dtype
        # The printer hides a cast of a constant from the driver, which could then keep no local array in registers.
        offset = const(args[1].attr % (1 << 32), uint32) if args[1].op == "const" else cast(args[1], uint32)
        values = args[3:]
        if old.args[0].op == "shared" and layout.packed and element.bits == 32:
            offset, layout = _with_constant_apart(args[1], layout) or (offset, layout)
        if old.op == "atomic":
            return emit("atomic", layout.cells, offset, *values, dtype=old.dtype, attr=old.attr)
        if old.op == "read_words":
            return pack(_read_words(layout, _first_word(offset, element), old.width))
        if old.op == "read":
            return _read(layout, offset, element, old.dtype)
        if old.op == "write_words":
            words = [lane(values[0], k) for k in range(values[0].width)]
            _write_words(layout, _first_word(offset, element), words)
        else:
            _write(layout, offset, element, values[0])
        return DONE


def _with_constant_apart(offset: Node, layout: _Layout) -> tuple[Node, _Layout] | None:
    """A constant that is added to the cell's number, rather than to the word's, can join the instruction."""
    offset, added = constant_apart(offset) if offset.dtype is int32 else (offset, 0)
    cells, words = divmod(added, layout.cells.width)
    return (_plus(offset, words), layout._replace(further=cells)) if 0 < added < 1 << 16 else None


def _first_word(offset: Node, element: DType) -> Node:
    return offset << 1 if element.bits == 64 else _divide(offset, 32 // element.bits)


def _divide(value: Node, power_of_two: int) -> Node:
    return value >> power_of_two.bit_length() - 1 if power_of_two > 1 else value


def _plus(value: Node, step: int) -> Node:
    return value + step if step else value


def _first_bit(offset: Node, element: DType) -> Node:
    return (offset & 32 // element.bits - 1) * element.bits


def _extend(low_bits: Node, element: DType) -> Node:
    """A small integer's value, from a word that has it at the bottom."""
    spare = 32 - element.bits
    if element.category == "int":
        return cast(low_bits, int32) << spare >> spare
    return cast(low_bits, uint32) & (1 << element.bits) - 1


def _read(layout: _Layout, offset: Node, element: DType, dtype: DType) -> Node:
    if not layout.packed:
        return bitcast(_read_cell(layout, offset), dtype)
    words = _read_words(layout, _first_word(offset, element), max(element.bits // 32, 1))
    if element.bits < 32:
        return cast(_extend(words[0] >> _first_bit(offset, element), element), dtype)
    return bitcast(_join(words), dtype)


def _write(layout: _Layout, offset: Node, element: DType, value: Node) -> None:
    if not layout.packed:
        _write_cell(layout, offset, _extend(value, element) if element.bits < 32 else value)
        return
    word = _first_word(offset, element)
    if element.bits >= 32:
        _write_words(layout, word, _split(value))
        return
    shift = _first_bit(offset, element)
    mask = const((1 << element.bits) - 1, uint32) << shift
    bits = cast(value, uint32) << shift & mask
    if layout.atomic:
        emit("write_bits", layout.cells, word, mask, bits)
    else:
        _write_cell(layout, word, _read_cell(layout, word) & ~mask | bits)


def _read_words(layout: _Layout, first: Node, count: int) -> list[Node]:
    cells = layout.cells
    each = cells.width * cells.dtype.bits // 32
    cell = _plus(cast(_divide(first, each), uint32), layout.further)
    if count < each:
        place = cast(first, uint32) & each - 1
        return [emit("read_lane", cells, cell, _plus(place, k), dtype=uint32) for k in range(count)]
    return [word for k in range(count // each) for word in _split(_read_cell(layout, _plus(cell, k)))]


def _write_words(layout: _Layout, first: Node, words: list[Node]) -> None:
    cells = layout.cells
    each = cells.width * cells.dtype.bits // 32
    cell = _plus(cast(_divide(first, each), uint32), layout.further)
    if len(words) < each:
        place = cast(first, uint32) & each - 1
        for k, word in enumerate(words):
            emit("write_lane", cells, cell, _plus(place, k), word)
        return
    for k in range(len(words) // each):
        some = words[k * each : (k + 1) * each]
        _write_cell(layout, _plus(cell, k), pack(some) if cells.width > 1 else _join(some))


def _split(value: Node) -> list[Node]:
    """The words of a scalar or of a vector of words, the lowest first."""
    if value.dtype.bits == 64:
        bits = unsigned(value)
        return [cast(bits, uint32), cast(bits >> 32, uint32)]
    return [unsigned(lane(value, k)) for k in range(value.width)]


def _join(words: list[Node]) -> Node:
    return words[0] if len(words) == 1 else cast(words[1], uint64) << 32 | cast(words[0], uint64)


def _read_cell(layout: _Layout, cell: Node) -> Node:
    cells = layout.cells
    if layout.atomic:
        return emit("atomic", cells, cell, dtype=cells.dtype, attr="load")
    return emit("read", cells, cell, dtype=cells.dtype, width=cells.width)


def _write_cell(layout: _Layout, cell: Node, value: Node) -> None:
    value = bitcast(value, layout.cells.dtype)
    if layout.atomic:
        emit("atomic", layout.cells, cell, value, attr="store")
    else:
        emit("write", layout.cells, cell, value)
