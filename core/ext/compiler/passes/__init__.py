"""Lowering: expands the language's semantics into instructions that every target has.

What is left for a target to print:

- Values are bool, int32, uint32, int64, uint64, float32 and float64. Integer arithmetic wraps.
- add sub mul div, and or xor not, eq ne lt le, select, cast, bitcast, popcount, clz; on floats also neg abs
  sqrt floor ceil trunc round fma. `ne` is true of NaN, and the other comparisons false.
- udiv and urem take unsigned operands and a divisor that is not zero. shl and shr take a count below the width,
  and shr is arithmetic on signed operands. A cast from float to integer gets a value in range.
- read(memory, offset, mask), write(memory, offset, mask, value) and atomic(memory, offset, mask, value,
  [expected]), with `offset` counted in the memory's elements. An element under 32 bits is an integer, extended
  to a 32-bit value by a read and truncated by a write. A compare_exchange is strong, and on float memory works
  on the bits, as an unsigned integer. Only atomics on 32- and 64-bit integers are required.
- shuffle(value, lane), on uint32 and with a lane that exists, if the subgroup size is over 1.
- var, get, set, if, loop, break, barrier and local_index.
- With "matrix" in `Lowering.native`, and only where an instruction divides every size, each memory has a stride of
  1, and its offsets and other stride are multiples of 16 bytes. All are counted in elements:
  matrix, with attr (rows, columns, the instruction's position in `Properties.matrix`);
  matrix_add(matrix, a, offset, b, offset), with attr (depth, then a's and b's row and column strides);
  matrix_store(matrix, memory, offset), with attr (first row, rows, row stride, 1).
- Whatever else the target lists in `Lowering.native`, and what its other `Lowering` choices keep.
"""

from __future__ import annotations

import attrs

from ext.compiler.ir import Kernel
from ext.compiler.passes.atomics import lower_atomics
from ext.compiler.passes.bitfields import keep_words
from ext.compiler.passes.divisions import share_reciprocals
from ext.compiler.passes.grid import lower_grid
from ext.compiler.passes.interior import split_interiors
from ext.compiler.passes.matrices import lower_matrices
from ext.compiler.passes.memory import lower_memory, remove_masks
from ext.compiler.passes.narrow import lower_narrow
from ext.compiler.passes.numbers import lower_maths, lower_numbers
from ext.compiler.passes.options import Lowering
from ext.compiler.passes.simplify import simplify
from ext.compiler.passes.subgroups import lower_subgroups
from ext.compiler.passes.vectors import lower_lanes, scalarise
from ext.compiler.properties import Properties
from ext.compiler.verify import verify

__all__ = ["Lowering", "lower"]


def lower(kernel: Kernel, properties: Properties, options: Lowering) -> Kernel:
    """Run every pass. The buffers and scalars keep their order, and the parameter block its layout.

    >>> from ext.compiler import Kernel, Lowering, Node, Properties, lower, walk
    >>> threads, i = Node("scalar", ext.int32, attr=1), Node("thread_id", ext.int32, attr=0)
    >>> buffer = Node("buffer", ext.int32, attr="write")
    >>> zero, one = (Node("const", ext.int32, attr=value) for value in (0, 1))
    >>> view = Node("view", ext.int32, args=(buffer, zero, threads, one), attr=True)
    >>> body = [i, Node("store", args=(view, i, i), attr=False)]
    >>> kernel = Kernel("iota", (buffer,), (threads,), (threads,), None, ext.int32, body)
    >>> ops = {node.op for node in walk(lower(kernel, Properties(), Lowering()).body)}
    >>> "thread_id" in ops, "hardware_group" in ops
    (False, True)
    """
    if options.vectors:
        options = attrs.evolve(options, words=False)
    kernel = simplify(kernel)
    kernel = lower_matrices(kernel, properties, options)
    kernel = lower_lanes(kernel, options)
    kernel = lower_subgroups(kernel, properties, options)
    kernel = lower_narrow(kernel, options)
    kernel = lower_memory(kernel, options)
    kernel = lower_atomics(kernel, options)
    kernel = split_interiors(simplify(kernel)) if options.vectors else scalarise(kernel)
    kernel = simplify(kernel)
    kernel = lower_maths(keep_words(kernel) if options.words else kernel, options)
    kernel = lower_numbers(kernel, options)
    if not options.grid:
        kernel = lower_grid(kernel, properties)
    kernel = simplify(kernel)
    if "exact_fma" in properties.intrinsics:
        kernel = share_reciprocals(kernel)
    if not options.masks:
        kernel = remove_masks(kernel)
    verify(kernel)
    return kernel
