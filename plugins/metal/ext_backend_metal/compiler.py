"""The MSL compiler, and the limits that the language and Apple's GPU families set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal

import attrs

from ext import dtypes
from ext.compiler import Compiler, Kernel, MatrixInstruction, Properties

_BUFFER_SLOTS = 31
_SET_BYTES_LIMIT = 4096

#: The Apple7 family and later: every Mac with Apple silicon. MSL keeps a simdgroup matrix's layout private.
#: The specification's table gives a product one element type, but Metal's header lets the accumulator's differ.
APPLE_SILICON = Properties(
    subgroup_size=32,
    compute_units=8,  # Metal does not tell; this is the smallest M1's count, rounded up
    max_groups=((1 << 22) - 1, 65535, 65535),  # a thread's position in the grid has 32 bits an axis
    matrix=tuple(
        MatrixInstruction(m=8, n=8, k=8, input=dtype, accumulator=dtypes.float32)
        for dtype in (dtypes.float16, dtypes.float32)
    ),
)
#: The Intel and AMD GPUs of the Mac2 family, where the width of a SIMD-group may differ between pipelines.
OTHER_MACS = attrs.evolve(APPLE_SILICON, subgroup_size=1, matrix=())


class MetalCompiler(Compiler):
    """Prints MSL 2.3. The compiled code is that text, which Metal compiles on loading, through a system-wide cache."""

    language = "msl"
    extension = "metal"

    def narrow(self, properties: Properties) -> Properties:
        return attrs.evolve(
            properties,
            dtypes=properties.dtypes - {dtypes.float64, dtypes.complex128},
            atomics_64=False,
            max_buffers=min(properties.max_buffers, _BUFFER_SLOTS - 1),  # the parameter block takes one
        )

    def transfer(self, kernel: Kernel) -> Literal["immediate", "uniform"]:
        return "immediate" if kernel.parameters.size <= _SET_BYTES_LIMIT else "uniform"

    def source(self, kernel: Kernel) -> str:
        from ext_backend_metal.printer import print_kernel

        return print_kernel(kernel, self.properties)

    def compile(self, kernel: Kernel) -> bytes:
        return self.source(kernel).encode()

    def version(self) -> str:
        return "MSL 2.3"


TARGETS: Mapping[str, Callable[[], Compiler]] = {
    "apple7": lambda: MetalCompiler(APPLE_SILICON),
    "mac2": lambda: MetalCompiler(OTHER_MACS),
}
