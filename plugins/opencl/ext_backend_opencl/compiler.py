"""The part of the OpenCL C compiler that needs no driver."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal

import attrs

from ext.compiler import Compiler, Kernel, Properties
from ext_backend_opencl.dialect import Dialect

_POINTER_BYTES = 8


class OpenCLCompiler(Compiler):
    """Prints OpenCL C. With no driver to build it, the code is that text.

    Subgroups of more than one lane need inline PTX or Intel's extensions, the two ways to fix their size.
    """

    language = "opencl"
    extension = "cl"

    def __init__(self, properties: Properties, dialect: Dialect) -> None:
        self.dialect = dialect
        super().__init__(properties)

    def narrow(self, properties: Properties) -> Properties:
        # One pointer is kept for a parameter block that does not fit beside the buffers.
        pointers = self.dialect.argument_bytes // _POINTER_BYTES - 1
        return attrs.evolve(properties, max_buffers=min(properties.max_buffers, pointers))

    def transfer(self, kernel: Kernel) -> Literal["immediate", "uniform"]:
        needed = len(kernel.buffers) * _POINTER_BYTES + kernel.parameters.size
        return "immediate" if needed <= self.dialect.argument_bytes else "uniform"

    def source(self, kernel: Kernel) -> str:
        from ext_backend_opencl.printer import print_kernel

        return print_kernel(kernel, self.properties, self.dialect, self.transfer(kernel) == "immediate")

    def compile(self, kernel: Kernel) -> bytes:
        return self.source(kernel).encode()

    def version(self) -> str:
        return repr(self.dialect)


TARGETS: Mapping[str, Callable[[], Compiler]] = {
    "generic": lambda: OpenCLCompiler(Properties(max_group_size=256), Dialect()),
    "nvidia": lambda: OpenCLCompiler(Properties(subgroup_size=32), Dialect(ptx=80, argument_bytes=4096)),
    "intel": lambda: OpenCLCompiler(Properties(subgroup_size=16, max_group_size=256), Dialect()),
}
