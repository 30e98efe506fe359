"""The IR's matrix instructions as SPV_KHR_cooperative_matrix, with a variable for each fragment of an accumulator."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler import MatrixInstruction, Node
from ext.dtypes import DType, bfloat16, float32, uint32
from ext_backend_vulkan.layouts import ACCUMULATOR, A, B, sides
from ext_backend_vulkan.spirv import Module
from ext_backend_vulkan.storage import SUBGROUP, Storage

ROW_MAJOR, COLUMN_MAJOR = 0, 1


def element_type(module: Module, dtype: DType) -> str:
    """The type of a matrix's elements. Nothing else is ever bfloat16."""
    if dtype is not bfloat16:
        return module.type(dtype)
    module.extend("SPV_KHR_bfloat16")
    module.require("BFloat16TypeKHR")
    module.require("BFloat16CooperativeMatrixKHR")
    return module.declare("%bf16", "TypeFloat", 16, "BFloat16KHR")


def pair_type(module: Module, dtype: DType) -> str:
    """The vector of two elements."""
    element = element_type(module, dtype)
    return module.declare(f"{element}x2", "TypeVector", element, 2)


def matrix_type(module: Module, shape: MatrixInstruction, use: int) -> str:
    """The type of one of an instruction's matrices."""
    module.extend("SPV_KHR_cooperative_matrix")
    module.require("CooperativeMatrixKHR")
    element, (rows, columns) = element_type(module, float32 if use == ACCUMULATOR else shape.input), sides(shape, use)
    numbers = map(module.constant, (SUBGROUP, rows, columns, use))
    return module.declare(f"{element}_{rows}x{columns}_{'abc'[use]}", "TypeCooperativeMatrixKHR", element, *numbers)


class Matrices:
    """Fragments are addressed in vectors of 16 bytes, which shows the driver how they are aligned."""

    def __init__(self, module: Module, storage: Storage, instructions: Sequence[MatrixInstruction]) -> None:
        self._module = module
        self._storage = storage
        self._instructions = instructions
        self._sums: dict[Node, dict[tuple[int, int], str]] = {}  # by each fragment's first row and column

    def emit(self, node: Node, offsets: Sequence[str]) -> None:
        """Emit `matrix`, `matrix_add` or `matrix_store`, given the offset into each of its memories."""
        shape = self._instructions[(node.args[0] if node.args else node).attr[2]]
        type = matrix_type(self._module, shape, ACCUMULATOR)
        if node.op == "matrix":
            self._clear(node, shape, type)
        elif node.op == "matrix_add":
            self._add(node, shape, type, offsets)
        else:
            self._store(node, type, offsets[0])

    def inspect(self, node: Node, matrix: str | None) -> str:
        """Emit one of the probe's instructions, whose attr starts with an instruction's position and a use.

        `matrix_load(buffer)` reads a dense matrix, `matrix_length` counts a lane's elements, and `matrix_bits(matrix)`
        has the element whose index ends the attr in its low bits.
        """
        module, shape, use = self._module, self._instructions[node.attr[0]], node.attr[1]
        type, word = matrix_type(module, shape, use), module.type(uint32)
        if node.op == "matrix_length":
            return module.compute("CooperativeMatrixLengthKHR", word, type)
        if matrix is None:
            place = self._place(node.args[0], (module.constant(0), uint32), (0, 0), (sides(shape, use)[1], 1))
            return module.compute("CooperativeMatrixLoadKHR", type, *place)
        dtype = float32 if use == ACCUMULATOR else shape.input
        value = module.compute("CompositeExtract", element_type(module, dtype), matrix, node.attr[2])
        if dtype.bits == 16:
            value = module.compute("CompositeConstruct", pair_type(module, dtype), value, value)
        return module.compute("Bitcast", word, value)

    def _clear(self, node: Node, shape: MatrixInstruction, type: str) -> None:
        module = self._module
        zero = module.declare(f"{type}_zero", "ConstantComposite", module.constant(0, float32), type=type)
        self._sums[node] = {
            (row, column): module.variable(module.fresh("sum"), "Function", type)
            for row in range(0, node.attr[0], shape.m)
            for column in range(0, node.attr[1], shape.n)
        }
        for variable in self._sums[node].values():
            module.do("Store", variable, zero)

    def _place(
        self, memory: Node, offset: tuple[str, DType], corner: Sequence[int], strides: Sequence[int]
    ) -> tuple[str, str, str]:
        """The pointer, layout and stride of the fragment that starts at this row and column of a block."""
        pointer = self._storage.vector(memory, *offset, corner[0] * strides[0] + corner[1] * strides[1])
        layout = ROW_MAJOR if strides[1] == 1 else COLUMN_MAJOR
        return pointer, self._module.constant(layout), self._module.constant(max(strides) * memory.dtype.itemsize // 16)

    def _add(self, node: Node, shape: MatrixInstruction, type: str, offsets: Sequence[str]) -> None:
        module, variables = self._module, self._sums[node.args[0]]
        (rows, columns, _), (depth, *strides) = node.args[0].attr, node.attr
        types = matrix_type(module, shape, A), matrix_type(module, shape, B)

        def load(use: int, *corner: int) -> str:
            memory, offset = node.args[1 + 2 * use : 3 + 2 * use]
            place = self._place(memory, (offsets[use], offset.dtype), corner, strides[2 * use : 2 * use + 2])
            return module.compute("CooperativeMatrixLoadKHR", types[use], *place, *self._storage.visible(memory))

        sums = {corner: module.compute("Load", type, variable) for corner, variable in variables.items()}
        for k in range(0, depth, shape.k):
            right = {column: load(B, k, column) for column in range(0, columns, shape.n)}
            for row in range(0, rows, shape.m):
                left = load(A, row, k)
                for column, factor in right.items():
                    operands = left, factor, sums[row, column]
                    sums[row, column] = module.compute("CooperativeMatrixMulAddKHR", type, *operands)
        for corner, variable in variables.items():
            module.do("Store", variable, sums[corner])

    def _store(self, node: Node, type: str, offset: str) -> None:
        module, memory = self._module, node.args[1]
        first, count, *strides = node.attr
        for (row, column), variable in self._sums[node.args[0]].items():
            if first <= row < first + count:
                pointer, *layout = self._place(memory, (offset, node.args[2].dtype), (row - first, column), strides)
                value = module.compute("Load", type, variable)
                module.do("CooperativeMatrixStoreKHR", pointer, value, *layout, *self._storage.available(memory))
