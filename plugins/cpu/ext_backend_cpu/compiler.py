"""The compiler: the device's properties, and a kernel as LLVM text, assembly or object code."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ext.compiler import Compiler, Kernel, Properties
from ext_backend_cpu import abi, cores, toolchain
from ext_backend_cpu.targets import NAMED, Target

if TYPE_CHECKING:
    from ext_backend_cpu.codegen.module import Module


class LlvmCompiler(Compiler):
    """Generates code for one processor. A subgroup is as many threads as a register has 32-bit lanes."""

    language = "llvm"
    extension = "ll"

    def __init__(self, target: Target, threads: int) -> None:
        self.target = target
        amx = ["amx"] * (target.has_amx and sys.platform == "linux")
        super().__init__(
            Properties(
                kind="cpu",
                subgroup_size=target.vector_bytes // 4,
                group_size=64,
                vector_bytes=target.vector_bytes,
                compute_units=threads,
                max_groups=(1 << 62, 1, 1),
                max_shared_bytes=4 << 20,
                max_local_bytes=1 << 18,
                intrinsics=frozenset([*(f"dot4.{kind}" for kind in target.byte_dots), *amx]),
            )
        )

    @classmethod
    def named(cls, name: str) -> LlvmCompiler:
        """The compiler for "native", or for one of `targets.NAMED`."""
        return cls(toolchain.host() if name == "native" else NAMED[name], cores.thread_count())

    def source(self, kernel: Kernel) -> str:
        return self._module(kernel).text

    def assembly(self, kernel: Kernel) -> str:
        """The machine instructions, for people to read."""
        text, huge = self._module(kernel)
        return toolchain.assembly(text, self.target, quick=huge)

    def compile(self, kernel: Kernel) -> bytes:
        text, huge = self._module(kernel)
        return toolchain.object_code(text, self.target, quick=huge)

    def version(self) -> str:
        parts = (toolchain.triple(self.target), self.target.cpu, self.target.features, abi.ARRAY_DATA)
        return f"LLVM {toolchain.VERSION} {parts}"

    def _module(self, kernel: Kernel) -> Module:
        # A process that finds all its kernels in the cache never needs the code generator.
        from ext_backend_cpu.codegen.module import generate

        return generate(kernel, self.properties, self.target)
