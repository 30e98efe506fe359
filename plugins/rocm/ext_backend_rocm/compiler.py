"""HIP, compiled to a code object by hiprtc."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import ClassVar

from ext.compiler import Compiler, Kernel, Lowering, Node, Properties, lower
from ext.errors import CompileError
from ext_backend_rocm import hiprtc
from ext_backend_rocm.matrices import Unit, unit_of
from ext_cupy_engine.printer import NATIVE, GpuPrinter

#: Lanes in a wave, by architecture.
WAVES = {"gfx942": 64, "gfx90a": 64, "gfx908": 64, "gfx1100": 32, "gfx1030": 32}
# In a code object's metadata, which is MessagePack.
_WAVE_SIZE = re.compile(rb"\xaf\.wavefront_size(.)", re.DOTALL)


class _Printer(GpuPrinter):
    templates: ClassVar[Mapping[str, str]] = {
        **GpuPrinter.templates,
        "shuffle": "(unsigned int)__builtin_amdgcn_ds_bpermute({1} << 2, (int){0})",
        "from_half": "(float)__builtin_bit_cast(_Float16, (unsigned short){0})",
        "to_half": "__builtin_bit_cast(unsigned short, (_Float16){0})",
    }

    def __init__(self, kernel: Kernel, unit: Unit | None) -> None:
        super().__init__(kernel)
        self._unit = unit

    def statement(self, node: Node) -> list[str]:
        if self._unit and node.op.startswith("matrix"):
            return self._unit.statement(self, node)
        return super().statement(node)


class HipCompiler(Compiler):
    """Compiles for one architecture, such as "gfx942" or "gfx90a:sramecc+:xnack-"."""

    language = "hip"
    extension = "hip"

    def __init__(self, architecture: str, wave: int, compute_units: int = 104) -> None:
        self._unit = unit_of(architecture, wave)
        super().__init__(
            Properties(
                subgroup_size=wave,
                compute_units=compute_units,
                max_groups=(2**22 - 1, 65535, 65535),  # an axis holds fewer than 2^32 threads
                max_shared_bytes=64 << 10,
                matrix=(self._unit.instruction,) if self._unit else (),
            )
        )
        self._options = (f"--offload-arch={architecture}", "-O3", "-w")

    def source(self, kernel: Kernel) -> str:
        printer = _Printer(lower(kernel, self.properties, Lowering(native=NATIVE | {"matrix"}, words=True)), self._unit)
        return printer.program(kernel.group_size(self.properties.group_size))

    def compile(self, kernel: Kernel) -> bytes:
        code, wanted = hiprtc.build(self.source(kernel), self._options, kernel.name), self.properties.subgroup_size
        # A shuffle past the end of a wave would read the wrong lane. ROCm 7.2 has no macro for the size.
        if other := {size[0] for size in _WAVE_SIZE.findall(code)} - {wanted}:
            raise CompileError(f"{kernel.name} is written for waves of {wanted}, and hiprtc chose {min(other)}")
        return code

    def version(self) -> str:
        return f"hiprtc {hiprtc.version()} {self._options}"
