"""The IR's `amx_dot` in Intel's tile instructions, and the tile configuration that those need."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from ext_backend_cpu.codegen.text import I8, I64, POINTER, VOID, Function, Value, constant

#: `amx_dot` multiplies ROWS x DEPTH bytes by DEPTH x ROWS.
ROWS, DEPTH = 16, 32
#: Tile registers are not renamed, so consecutive products take turns with these: accumulators, and each operand's.
ACCUMULATORS, _LEFT, _RIGHT = (0, 1, 2, 3), (4, 5), (6, 7)
_ROW_BYTES = 4 * ROWS


def _configuration() -> bytes:
    """What `ldtilecfg` reads: palette 1, and the bytes in a row and the number of rows of each of 16 registers."""
    shapes = dict.fromkeys(ACCUMULATORS, (_ROW_BYTES, ROWS))
    shapes |= dict.fromkeys(_LEFT, (DEPTH, ROWS)) | dict.fromkeys(_RIGHT, (_ROW_BYTES, DEPTH // 4))
    widths, heights = zip(*(shapes.get(register, (0, 0)) for register in range(16)))
    return struct.pack("<B15x16H16B", 1, *widths, *heights)


@contextmanager
def configured(f: Function) -> Iterator[None]:
    """Code that may use tiles. The configuration is each thread's own, and other libraries change it between calls."""
    text = "".join(f"\\{byte:02X}" for byte in _configuration())
    f.globals[f'@tiles = private constant [64 x i8] c"{text}", align 64'] = None
    f.call(VOID, "llvm.x86.ldtilecfg", Value(POINTER, "@tiles"))
    yield
    f.call(VOID, "llvm.x86.tilerelease")  # or each context switch would save 8 KiB more


def dot(f: Function, number: int, out: Value, a: Value, b: Value, pitch: int) -> None:
    """A function's `number`th product. The rows of `a` are `pitch` words apart."""
    total, left, right = (constant(I8, each[number % len(each)]) for each in (ACCUMULATORS, _LEFT, _RIGHT))
    f.call(VOID, "llvm.x86.tilezero", total)
    f.call(VOID, "llvm.x86.tileloadd64", left, a, constant(I64, 4 * pitch))
    f.call(VOID, "llvm.x86.tileloadd64", right, b, constant(I64, _ROW_BYTES))
    f.call(VOID, "llvm.x86.tdpbusd", total, left, right)
    f.call(VOID, "llvm.x86.tilestored64", total, out, constant(I64, _ROW_BYTES))
