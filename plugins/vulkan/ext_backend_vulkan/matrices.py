"""The IR's matrix instructions as SPV_KHR_cooperative_matrix, with one function variable for each fragment of a sum."""

from __future__ import annotations

from collections.abc import Sequence

from ext.compiler import MatrixInstruction, Node
from ext.dtypes import DType, bfloat16, float32
from ext_backend_vulkan.spirv import Module
from ext_backend_vulkan.storage import SUBGROUP, Storage

_A, _B, _ACCUMULATOR = 0, 1, 2  # a matrix type's uses
_ROW_MAJOR, _COLUMN_MAJOR = 0, 1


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
        type = self._type(float32, shape.m, shape.n, _ACCUMULATOR)
        if node.op == "matrix":
            self._clear(node, shape, type)
        elif node.op == "matrix_add":
            self._add(node, shape, type, offsets)
        else:
            self._store(node, type, offsets[0])

    def _type(self, dtype: DType, rows: int, columns: int, use: int) -> str:
        module = self._module
        module.extend("SPV_KHR_cooperative_matrix")
        module.require("CooperativeMatrixKHR")
        if dtype is bfloat16:
            module.extend("SPV_KHR_bfloat16")
            module.require("BFloat16TypeKHR")
            module.require("BFloat16CooperativeMatrixKHR")
            element = module.declare("%bf16", "TypeFloat", 16, "BFloat16KHR")
        else:
            element = module.type(dtype)
        numbers = map(module.constant, (SUBGROUP, rows, columns, use))
        return module.declare(f"{element}_{rows}x{columns}_{'abc'[use]}", "TypeCooperativeMatrixKHR", element, *numbers)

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
        layout = _ROW_MAJOR if strides[1] == 1 else _COLUMN_MAJOR
        return pointer, self._module.constant(layout), self._module.constant(max(strides) * memory.dtype.itemsize // 16)

    def _add(self, node: Node, shape: MatrixInstruction, type: str, offsets: Sequence[str]) -> None:
        module, variables = self._module, self._sums[node.args[0]]
        (rows, columns, _), (depth, *strides) = node.args[0].attr, node.attr
        types = self._type(shape.input, shape.m, shape.k, _A), self._type(shape.input, shape.k, shape.n, _B)

        def load(use: int, *corner: int) -> str:
            memory, offset = node.args[1 + 2 * use : 3 + 2 * use]
            place = self._place(memory, (offsets[use], offset.dtype), corner, strides[2 * use : 2 * use + 2])
            return module.compute("CooperativeMatrixLoadKHR", types[use], *place, *self._storage.visible(memory))

        sums = {corner: module.compute("Load", type, variable) for corner, variable in variables.items()}
        for k in range(0, depth, shape.k):
            right = {column: load(_B, k, column) for column in range(0, columns, shape.n)}
            for row in range(0, rows, shape.m):
                left = load(_A, row, k)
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
