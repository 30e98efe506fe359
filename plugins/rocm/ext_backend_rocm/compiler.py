"""HIP, compiled to a code object by hiprtc."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import ext
from ext.compiler import Compiler, Kernel, Lowering, MatrixInstruction, Properties, lower
from ext_backend_rocm import hiprtc
from ext_cupy_engine.printer import NATIVE, GpuPrinter

#: Lanes in a wave, by architecture.
WAVES = {"gfx942": 64, "gfx90a": 64, "gfx908": 64, "gfx1100": 32, "gfx1030": 32}


class _Printer(GpuPrinter):
    # A shuffle past the end of a wave would read the wrong lane, so a wave of another size must not compile.
    prelude = """\
#if defined(__AMDGCN_WAVEFRONT_SIZE__) && __AMDGCN_WAVEFRONT_SIZE__ != WAVE
#error the wave size differs from the one that the kernel was specialised for
#endif"""
    templates: ClassVar[Mapping[str, str]] = {
        **GpuPrinter.templates,
        "shuffle": "(unsigned int)__builtin_amdgcn_ds_bpermute({1} << 2, (int){0})",
        "from_half": "(float)__builtin_bit_cast(_Float16, (unsigned short){0})",
        "to_half": "__builtin_bit_cast(unsigned short, (_Float16){0})",
    }


def _matrix(architecture: str) -> tuple[MatrixInstruction, ...]:
    """The 16x16x16 float16 product: MFMA on CDNA, and WMMA on RDNA 3, where the halves of a wave repeat A and B."""
    if architecture.startswith(("gfx908", "gfx90a", "gfx94")):
        depths = [range(4 * (lane // 16), 4 * (lane // 16) + 4) for lane in range(64)]
        rows = depths
    elif architecture.startswith("gfx11"):
        depths, rows = [range(16)] * 32, [range(lane // 16, 16, 2) for lane in range(32)]
    else:
        return ()
    a = tuple(tuple((lane % 16, k) for k in held) for lane, held in enumerate(depths))
    b, c = (tuple(tuple((row, lane % 16) for row in held) for lane, held in enumerate(each)) for each in (depths, rows))
    return (
        MatrixInstruction(
            m=16, n=16, k=16, input=ext.float16, accumulator=ext.float32, a_layout=a, b_layout=b, c_layout=c
        ),
    )


class HipCompiler(Compiler):
    """Compiles for one architecture, such as "gfx942" or "gfx90a:sramecc+:xnack-"."""

    language = "hip"
    extension = "hip"

    def __init__(self, architecture: str, wave: int, compute_units: int = 104) -> None:
        super().__init__(
            Properties(
                subgroup_size=wave,
                compute_units=compute_units,
                max_groups=(2**22 - 1, 65535, 65535),  # an axis holds fewer than 2^32 threads
                max_shared_bytes=64 << 10,
                matrix=_matrix(architecture),
            )
        )
        self._options = (f"--offload-arch={architecture}", f"-DWAVE={wave}", "-O3", "-w")

    def source(self, kernel: Kernel) -> str:
        printer = _Printer(lower(kernel, self.properties, Lowering(native=NATIVE, words=True)))
        return printer.program(kernel.group_size(self.properties.group_size))

    def compile(self, kernel: Kernel) -> bytes:
        return hiprtc.build(self.source(kernel), self._options, kernel.name)

    def version(self) -> str:
        return f"hiprtc {hiprtc.version()} {self._options}"
