"""The IR's `mma` and `mma_load`: cooperative matrices that are built from registers, and unpacked to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ext.compiler import MatrixInstruction, Node
from ext.dtypes import float32, uint32
from ext_backend_vulkan.layouts import ACCUMULATOR, A, B, Orders
from ext_backend_vulkan.matrices import COLUMN_MAJOR, ROW_MAJOR, element_type, matrix_type, pair_type
from ext_backend_vulkan.spirv import Module
from ext_backend_vulkan.storage import Storage


class Fragments:
    """Elements are only bit-cast, inserted and extracted, so a driver can leave each in the register where it is."""

    def __init__(
        self, module: Module, storage: Storage, instructions: Sequence[MatrixInstruction], orders: Mapping[int, Orders]
    ) -> None:
        self._module = module
        self._storage = storage
        self._loaded: list[str] = []  # the latest matrix from `mma_load`, and its words so far
        self._instructions = instructions
        self._orders = orders
        self._factors: dict[tuple[str, ...], str] = {}  # by type and words
        self._sums: dict[str, tuple[str, str, int]] = {}  # the type, matrix and index of a variable's value

    def begin_block(self) -> None:
        """Forget the cached matrices, since control may reach here by another path."""
        self._factors.clear()
        self._sums.clear()

    def overwrite(self, variable: str) -> None:
        """Note a store to a variable."""
        self._sums.pop(variable, None)

    def load(self, node: Node, offset: str) -> str:
        """Emit `mma_load`. An `mma` of the same words takes the matrix itself, and a driver drops the words."""
        (which, use, pitch, by_rows, word), (memory, start, *_) = node.attr, node.args[0].args
        module, unit, order = self._module, self._instructions[which], self._order(which, use)
        type, element = matrix_type(module, unit, use), element_type(module, unit.input)
        if not word:
            pointer = self._storage.vector(memory, offset, node.args[1].dtype, start.attr)
            lines = map(module.constant, (ROW_MAJOR if by_rows else COLUMN_MAJOR, pitch // 4))
            operands = pointer, *lines, *self._storage.visible(memory)
            self._loaded = [module.compute("CooperativeMatrixLoadKHR", type, *operands)]
        halves = [module.compute("CompositeExtract", element, self._loaded[0], k) for k in order[2 * word :][:2]]
        pair = module.compute("CompositeConstruct", pair_type(module, unit.input), *halves)
        self._loaded.append(module.compute("Bitcast", module.type(uint32), pair))
        self._factors[type, *self._loaded[1:]] = self._loaded[0]
        return self._loaded[-1]

    def _order(self, which: int, use: int) -> Sequence[int]:
        """The driver's index of each of a lane's elements."""
        unit = self._instructions[which]
        table = (unit.a_layout, unit.b_layout)[use]
        assert table
        return self._orders[which][use] if which in self._orders else range(len(table[0]))

    def multiply_add(self, which: int, args: Sequence[str]) -> None:
        """Emit `mma`, given its variables and then its words."""
        module, unit = self._module, self._instructions[which]
        assert unit.a_layout and unit.c_layout
        first = len(unit.c_layout[0])
        second = first + len(unit.a_layout[0]) // 2
        variables, type = args[:first], matrix_type(module, unit, ACCUMULATOR)
        factors = self._factor(which, A, args[first:second]), self._factor(which, B, args[second:])
        total = module.compute("CooperativeMatrixMulAddKHR", type, *factors, self._addend(type, variables))
        for index, variable in enumerate(variables):
            module.do("Store", variable, module.compute("CompositeExtract", module.type(float32), total, index))
            self._sums[variable] = type, total, index

    def _factor(self, which: int, use: int, words: Sequence[str]) -> str:
        module, unit = self._module, self._instructions[which]
        type = matrix_type(module, unit, use)
        if (key := (type, *words)) not in self._factors:
            element = element_type(module, unit.input)
            pairs = [module.compute("Bitcast", pair_type(module, unit.input), word) for word in words]
            values = [module.compute("CompositeExtract", element, pair, half) for pair in pairs for half in (0, 1)]
            self._factors[key] = self._matrix(
                type, [value for _, value in sorted(zip(self._order(which, use), values))]
            )
        return self._factors[key]

    def _addend(self, type: str, variables: Sequence[str]) -> str:
        module, known = self._module, self._sums.get(variables[0])
        if known and all(self._sums.get(each) == (type, known[1], index) for index, each in enumerate(variables)):
            return known[1]
        return self._matrix(type, [module.compute("Load", module.type(float32), each) for each in variables])

    def _matrix(self, type: str, elements: Sequence[str]) -> str:
        matrix = self._module.declare(f"{type}_undefined", "Undef", type=type)
        for index, element in enumerate(elements):
            matrix = self._module.compute("CompositeInsert", type, element, matrix, index)
        return matrix
