"""The SPIR-V compiler: what it asks of lowering, and how parameters reach its code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from ext.compiler import Compiler, Kernel, Properties, walk
from ext.errors import ResourceLimit
from ext_backend_vulkan.features import Features

if TYPE_CHECKING:
    from ext_backend_vulkan.spirv import Module


class SpirvCompiler(Compiler):
    """Emits SPIR-V 1.5 for Vulkan 1.2, with no outside tool. `source` is the same module as assembly text."""

    language = "spirv"
    extension = "spv"

    def __init__(self, properties: Properties, features: Features) -> None:
        super().__init__(properties)
        self.features = features

    def source(self, kernel: Kernel) -> str:
        return self._module(kernel).listing()

    def compile(self, kernel: Kernel) -> bytes:
        return self._module(kernel).binary()

    def version(self) -> str:
        layouts = [(each.a_layout, each.b_layout, each.c_layout) for each in self.properties.matrix if each.c_layout]
        return repr((self.features, *layouts))

    def transfer(self, kernel: Kernel) -> Literal["immediate", "uniform"]:
        return "immediate" if kernel.parameters.size <= self.features.max_push_bytes else "uniform"

    def check(self, kernel: Kernel) -> None:
        super().check(kernel)
        size, limit = kernel.parameters.size, self.features.max_uniform_bytes
        if size > limit:
            raise ResourceLimit.over(kernel.name, "bytes of parameters", size, limit)

    def _module(self, kernel: Kernel) -> Module:
        # A process that finds all its kernels in the cache never needs these.
        from ext.compiler import Lowering, lower
        from ext.compiler.passes.long_bits import hide_long_bits
        from ext.compiler.passes.roundings import round_by_floor
        from ext_backend_vulkan.arithmetic import adapt_arithmetic
        from ext_backend_vulkan.emitter import Emitter
        from ext_backend_vulkan.halves import adapt_halves

        lowered = lower(kernel, self.properties, Lowering(native=self._native(kernel), words=True))
        lowered = lowered if self.features.rounds_doubles else round_by_floor(lowered)
        lowered = adapt_halves(adapt_arithmetic(hide_long_bits(lowered), self.features))
        group_size = kernel.group_size(self.properties.group_size)
        pushed = self.transfer(kernel) == "immediate"
        return Emitter(lowered, self.features, self.properties.matrix, group_size, pushed).module()

    def _native(self, kernel: Kernel) -> frozenset[str]:
        """The maths functions stay portable, since Vulkan lets sin be off by 2^-11 and log by 2^-21."""
        native = {"min.float32", "max.float32"}
        if self.features.shared_layout:
            native |= {"shared_words", "matrix"}
        if self.features.accurate_exp2:
            native |= {"exp.float32", "exp2.float32"}
        if self.features.half_mode_widths:
            native |= {"from_half", "to_half"}
        # The other atomics on floats work on the bits, and a shared array that holds bits cannot add floats.
        on_shared_bits = any(
            node.op == "atomic" and node.dtype.is_float and node.attr != "add" and node.args[0].args[0].op == "shared"
            for node in walk(kernel.body)
        )
        if not on_shared_bits:
            native |= {f"atomic_add.float{width}" for width in self.features.atomic_add_widths}
        return frozenset(native)
