"""Learns the layouts of a device's cooperative matrices, which Vulkan keeps private, by running small shaders."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.backend import Launch
from ext.cache import DiskCache
from ext.compiler import Kernel, MatrixInstruction, Node
from ext.compiler.build import const, emit, get, into, var
from ext.compiler.ir import Block
from ext.dtypes import DType, float32, int32, uint32
from ext.errors import CompileError
from ext_backend_vulkan.compiler import SpirvCompiler
from ext_backend_vulkan.engine import VulkanEngine
from ext_backend_vulkan.layouts import ACCUMULATOR, USES, Orders, Table, Unusable, sides, with_layouts

# The bits of a matrix's first element, by its width. They and their successors are ordinary numbers in every format.
_FIRST_BITS = {16: 0x3C00, 32: 0x3F800000}
_SUBGROUPS = 2  # in the trial


def learned(engine: VulkanEngine, identity: str) -> SpirvCompiler:
    """The engine's compiler, with the layouts that pass. `identity` names the device and the version of its driver."""
    compiler, cache = engine.compiler, DiskCache.from_environment()
    units = {which: unit for which, unit in enumerate(compiler.properties.matrix) if unit.input.bits == 16}
    if not units:
        return compiler
    key = hashlib.sha256(f"layouts {identity} {compiler.fingerprint}".encode()).hexdigest()
    if (entry := cache.get(key)) is None:
        entry = json.dumps([_verified(engine, unit) for unit in units.values()]).encode()
        engine.trim()
        cache.put(key, entry)
    found = {which: tables for which, tables in zip(units, _tuples(json.loads(entry))) if tables}
    return _offering(compiler, {which: with_layouts(units[which], tables) for which, tables in found.items()})


def read_tables(engine: VulkanEngine, unit: MatrixInstruction) -> list[Table]:
    """For A, B and C, the place of each lane's elements, in the driver's order."""
    lanes = engine.properties.subgroup_size
    counts = [max(rows * columns // lanes, 1) for rows, columns in (sides(unit, use) for use in USES)]
    lengths, held = _elements(engine, unit, counts)
    if lengths != counts:  # several lanes hold each element
        if not all(count <= length <= count * lanes for count, length in zip(counts, lengths)):
            raise Unusable(f"a lane is said to hold {lengths} elements of A, B and C")
        _, held = _elements(engine, unit, lengths)
    return [tuple(tuple(divmod(index, sides(unit, use)[1]) for index in own) for own in held[use]) for use in USES]


def verify(engine: VulkanEngine, unit: MatrixInstruction, orders: Orders) -> None:
    """Raise `Unusable` unless `mma` in these layouts multiplies small integers exactly, twice into one accumulator."""
    rng, lanes = np.random.default_rng(0), engine.properties.subgroup_size
    a, b, c = (rng.integers(-8, 9, (_SUBGROUPS, *sides(unit, use))) for use in USES)
    other = rng.integers(-8, 9, a.shape)

    def words(matrices: NDArray[Any], table: Table | None, dtype: DType) -> NDArray[np.uint32]:
        rows, columns = np.moveaxis(np.array(table), -1, 0)
        own = matrices[:, rows, columns].astype(np.float32).astype(dtype.dtype)
        return np.ascontiguousarray(own).view(np.uint32).reshape(_SUBGROUPS * lanes, -1)

    inputs = [words(c, unit.c_layout, float32), words(b, unit.b_layout, unit.input)]
    inputs += [words(each, unit.a_layout, unit.input) for each in (a, other)]
    buffers = [Node("buffer", dtype, attr="read") for dtype in (float32, uint32, uint32, uint32)]
    out = Node("buffer", float32, attr="write")
    with into([]) as body:
        thread = emit("local_index", dtype=int32)

        def own(buffer: Node, count: int) -> list[Node]:
            return [Node("view", buffer.dtype, args=(buffer, thread * count + k), attr=False) for k in range(count)]

        start, right, *lefts = (
            [emit("load", view, dtype=view.dtype, attr=False) for view in own(buffer, data.shape[1])]
            for buffer, data in zip(buffers, inputs)
        )
        sums = [var(value) for value in start]
        for left in lefts:
            emit("mma", *sums, *left, *right, attr=0)
        for view, total in zip(own(out, len(sums)), sums):
            emit("store", view, get(total))
    kernel = _kernel([*buffers, out], _SUBGROUPS * lanes, body)
    code = _offering(engine.compiler, {0: (unit, orders)}).compile(kernel)
    found = _run(engine, kernel, code, inputs, inputs[0].size).view(np.float32)
    if not np.array_equal(found, words(c + (a + other) @ b, unit.c_layout, float32).view(np.float32).ravel()):
        raise Unusable("a product in these layouts is wrong")


def _verified(engine: VulkanEngine, unit: MatrixInstruction) -> list[Table] | None:
    try:
        tables = read_tables(engine, unit)
        verify(engine, *with_layouts(unit, tables))
    except (Unusable, CompileError):
        return None
    return tables


def _offering(compiler: SpirvCompiler, found: dict[int, tuple[MatrixInstruction, Orders]]) -> SpirvCompiler:
    """A compiler like this one, that prints `mma` for the instructions at these positions."""
    if not found:
        return compiler
    matrix = tuple(found[which][0] if which in found else unit for which, unit in enumerate(compiler.properties.matrix))
    return SpirvCompiler(
        attrs.evolve(compiler.properties, matrix=matrix, intrinsics=frozenset({"mma", "mma_load"})),
        attrs.evolve(compiler.features, element_orders=tuple((which, found[which][1]) for which in found)),
    )


def _elements(
    engine: VulkanEngine, unit: MatrixInstruction, counts: Sequence[int]
) -> tuple[list[int], list[list[list[int]]]]:
    """For A, B and C, how many elements a lane holds, and the row-major index of each lane's first `count`."""
    from ext_backend_vulkan.emitter import Emitter

    lanes, each = engine.properties.subgroup_size, len(USES) + sum(counts)
    widths = [32 if use == ACCUMULATOR else 16 for use in USES]
    inputs = [
        (np.arange(np.prod(sides(unit, use))) + _FIRST_BITS[bits]).astype(f"uint{bits}")
        for use, bits in enumerate(widths)
    ]
    buffers = [Node("buffer", float32 if use == ACCUMULATOR else unit.input, attr="read") for use in USES]
    out = Node("buffer", uint32, attr="write")
    with into([]) as body:  # in lowered form
        first = emit("local_index", dtype=int32) * each
        values = [emit("matrix_length", dtype=uint32, attr=(0, use)) for use in USES]
        for use, count in enumerate(counts):
            matrix = emit("matrix_load", buffers[use], attr=(0, use))
            values += [emit("matrix_bits", matrix, dtype=uint32, attr=(0, use, index)) for index in range(count)]
        for position, value in enumerate(values):
            emit("write", out, first + position, const(True, dtypes.bool), value)
    kernel = _kernel([*buffers, out], lanes, body)
    code = Emitter(kernel, engine.compiler.features, [unit], lanes, pushed=True).module().binary()
    found = _run(engine, kernel, code, inputs, lanes * each).reshape(lanes, each).astype(np.int64)
    lengths, *held = np.split(found, np.cumsum([len(USES), *counts[:-1]]), axis=1)
    return lengths[0].tolist(), [(own % (1 << bits) - _FIRST_BITS[bits]).tolist() for own, bits in zip(held, widths)]


def _kernel(buffers: Sequence[Node], threads: int, body: Block) -> Kernel:
    groups = Node("scalar", int32, attr=1)
    return Kernel("matrix_layouts", tuple(buffers), (groups,), (groups,), (threads,), int32, body)


def _run(
    engine: VulkanEngine, kernel: Kernel, code: bytes, inputs: Sequence[NDArray[Any]], words: int
) -> NDArray[np.uint32]:
    """Run one group, and return the words of its last buffer."""
    buffers = [engine.allocate(size) for size in (*(data.nbytes for data in inputs), 4 * words)]
    for buffer, data in zip(buffers, inputs):
        engine.write(buffer, data.ravel().view(np.uint8))
    program, threads = engine.load(kernel, code), kernel.group_size(1)
    engine.launch(Launch(program, buffers, kernel.parameters.pack(1), (1, 1, 1), threads, (1,)))
    return engine.read(buffers[-1], 0, 4 * words).view(np.uint32)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
