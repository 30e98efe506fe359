"""The IR's matrix instructions as the 16x16x16 float16 product: MFMA on CDNA, and WMMA on RDNA 3."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

import ext
from ext.compiler import CPrinter, MatrixInstruction, Node

_SIDE = 16
_LINE = "(int)(threadIdx.x & 15)"


@attrs.frozen
class Unit:
    """A matrix unit. A lane holds part of a row of A, and of a column of B and of C. Its low four bits say which.

    Each 16 lanes are a team, and the teams hold different parts.
    """

    #: The builtin's call, on a, b and c.
    call: str
    wave: int
    #: How many consecutive positions along k a lane holds. With all 16, the teams hold the same values.
    depths: int
    #: The rows of C between one team and the next, and between one of a lane's elements and the next.
    team_rows: int
    element_rows: int

    @property
    def sums(self) -> int:
        """The elements of C in a lane."""
        return _SIDE * _SIDE // self.wave

    @property
    def instruction(self) -> MatrixInstruction:
        """The unit as `Properties.matrix` reports it."""
        lanes = [divmod(lane, _SIDE) for lane in range(self.wave)]
        a = tuple(tuple((line, team * self.depths % _SIDE + i) for i in range(self.depths)) for team, line in lanes)
        b = tuple(tuple((k, line) for line, k in held) for held in a)
        c = tuple(
            tuple((team * self.team_rows + i * self.element_rows, line) for i in range(self.sums))
            for team, line in lanes
        )
        return MatrixInstruction(
            m=_SIDE, n=_SIDE, k=_SIDE, input=ext.float16, accumulator=ext.float32, a_layout=a, b_layout=b, c_layout=c
        )

    def statement(self, printer: CPrinter, node: Node) -> list[str]:
        """The lines of `matrix`, `matrix_add` or `matrix_store`. An accumulator is an array of fragments."""
        if node.op == "matrix":
            printer.names[node] = name = f"v{len(printer.names)}"
            shape = f"[{node.attr[0] // _SIDE}][{node.attr[1] // _SIDE}]"
            return [f"{_vector('float', self.sums)} {name}{shape} = {{}};"]
        total, *places = map(printer.value, node.args)
        starts = [f"{memory} + {offset}" for memory, offset in zip(places[::2], places[1::2])]
        rows, columns, _ = node.args[0].attr
        if node.op == "matrix_add":
            lines = self._add(total, rows, columns, starts, node.attr)
        else:
            lines = self._store(total, columns, starts[0], node.attr)
        team = f"int team = (int)(threadIdx.x & {self.wave - 1}) >> 4;"
        return ["{", *printer.indent([team, *lines]), "}"]

    def _load(self, name: str, own: str, line: int, k: int, strides: Sequence[int]) -> str:
        """Gather this lane's part of a fragment. The compiler merges consecutive reads."""
        places = (line * strides[0] + (k + i) * strides[1] for i in range(self.depths))
        halves = ", ".join(f"__builtin_bit_cast(_Float16, {own}[{place}])" for place in places)
        return f"{_vector('_Float16', self.depths)} {name} = {{{halves}}};"

    def _add(self, total: str, rows: int, columns: int, starts: list[str], attr: tuple[int, ...]) -> list[str]:
        depth, a_row, a_depth, b_depth, b_column = attr
        a, b = (a_row, a_depth), (b_column, b_depth)
        lines = [
            f"const unsigned short* {name} = {start} + {_LINE} * {across} + team * {self.depths % _SIDE * along};"
            for name, start, (across, along) in zip("ab", starts, (a, b))
        ]
        for k in range(0, depth, _SIDE):
            lines += [self._load(f"right{k}_{n}", "b", n, k, b) for n in range(0, columns, _SIDE)]
            for m in range(0, rows, _SIDE):
                lines.append(self._load(f"left{k}_{m}", "a", m, k, a))
                for n in range(0, columns, _SIDE):
                    sums = f"{total}[{m // _SIDE}][{n // _SIDE}]"
                    lines.append(f"{sums} = {self.call.format(f'left{k}_{m}', f'right{k}_{n}', sums)};")
        return lines

    def _store(self, total: str, columns: int, start: str, attr: tuple[int, ...]) -> list[str]:
        first, count, stride, _ = attr
        return [
            f"float* own = {start} + team * {self.team_rows * stride} + {_LINE};",
            *(
                f"own[{(m + i * self.element_rows) * stride + n}] = {total}[{(first + m) // _SIDE}][{n // _SIDE}][{i}];"
                for m in range(0, count, _SIDE)
                for n in range(0, columns, _SIDE)
                for i in range(self.sums)
            ),
        ]


def _vector(element: str, lanes: int) -> str:
    return f"{element} __attribute__((vector_size({lanes} * sizeof({element}))))"


_MFMA = Unit("__builtin_amdgcn_mfma_f32_16x16x16f16({}, {}, {}, 0, 0, 0)", 64, depths=4, team_rows=4, element_rows=1)
_WMMA = Unit("__builtin_amdgcn_wmma_f32_16x16x16_f16_w32({}, {}, {})", 32, depths=16, team_rows=1, element_rows=2)


def unit_of(architecture: str, wave: int) -> Unit | None:
    """The matrix unit of an architecture, if it has one for waves of this size."""
    for unit, prefixes in ((_MFMA, ("gfx908", "gfx90a", "gfx94")), (_WMMA, ("gfx11",))):
        if architecture.startswith(prefixes) and wave == unit.wave:
            return unit
    return None
