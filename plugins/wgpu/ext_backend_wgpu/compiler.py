"""The WGSL compiler: core's lowering, this package's passes, and the printer."""

from __future__ import annotations

from typing import Literal

import attrs

from ext import dtypes
from ext.compiler import Compiler, Kernel, Properties, dtypes_with, walk
from ext.compiler.ir import Block
from ext.errors import ResourceLimit
from ext_backend_wgpu.dialect import MAX_PARAMETER_BYTES, Dialect, block_bytes

# Shader compilers take minutes over more, and end the process if their stack runs out. naga nests 127 braces deep.
MAX_INSTRUCTIONS = 100_000
MAX_NESTING = 100

# WGSL promises too little of its maths functions: exp may be off by 3 + 2|x| ulp, and sin by 2^-11.
# Subgroups reduce integers by shuffles: NVIDIA's compiler can guard its one instruction for that (REDUX) with an
# unrelated predicate, and the result is then -1.
_NATIVE = frozenset(
    {f"{op}.{dtype}" for op in ("min", "max") for dtype in ("int32", "uint32", "float32")}
    | {"subgroup_add.float32", "shared_words.float32", "shared_words.uint32"}
)

_TARGETS = {
    # A desktop GPU with subgroups of 32.
    "vulkan": (
        Properties(subgroup_size=32, max_buffers=32, max_buffer_bytes=(1 << 31) - 256),
        Dialect(
            max_group_x=1024,
            immediate_bytes=128,
            float_atomics=True,
            component_writes=True,
            accurate=("from_half", "to_half", "exp.float32"),
        ),
    ),
    # The standard's default limits, and no extension.
    "webgpu": (
        Properties(
            dtypes=dtypes_with(int64=False, float64=False),
            max_group_size=256,
            max_shared_bytes=16384,
            max_local_bytes=8192,
            max_buffers=8,
            max_buffer_bytes=1 << 27,
            atomics_64=False,
        ),
        Dialect(),
    ),
}


class WgslCompiler(Compiler):
    """Its code is WGSL text, which wgpu translates for the driver when the engine loads it."""

    language = "wgsl"
    extension = "wgsl"

    def __init__(self, properties: Properties, dialect: Dialect | None = None) -> None:
        self.dialect = dialect or Dialect()
        super().__init__(properties)

    @classmethod
    def named(cls, target: str) -> WgslCompiler:
        """The compiler for "vulkan" or "webgpu", which needs no adapter."""
        return cls(*_TARGETS[target])

    def narrow(self, properties: Properties) -> Properties:
        largest = min(properties.max_group_size, self.dialect.max_group_x)
        return attrs.evolve(
            properties,
            max_group_size=largest,
            group_size=min(properties.group_size, largest),
            # Arrays are indexed in 32 bits.
            max_buffer_bytes=min(properties.max_buffer_bytes, (1 << 32) - 256),
            matrix=(),
        )

    def transfer(self, kernel: Kernel) -> Literal["immediate", "uniform"]:
        return "immediate" if block_bytes(kernel) <= self.dialect.immediate_bytes else "uniform"

    def check(self, kernel: Kernel) -> None:
        super().check(kernel)
        _refuse_over(kernel, "bytes of parameters", block_bytes(kernel), MAX_PARAMETER_BYTES)

    def source(self, kernel: Kernel) -> str:
        from ext.compiler import Lowering, lower
        from ext.compiler.passes.long_bits import hide_long_bits
        from ext.compiler.passes.roundings import round_by_floor
        from ext_backend_wgpu.cells import lower_cells
        from ext_backend_wgpu.floats import guard_floats
        from ext_backend_wgpu.ordering import keep_order
        from ext_backend_wgpu.printer import WgslPrinter

        _check_size(kernel)
        lowered = lower(kernel, self.properties, Lowering(native=self._native(kernel), words=True))
        lowered = lowered if self.dialect.rounds_doubles else round_by_floor(lowered)
        lowered = guard_floats(keep_order(hide_long_bits(lowered)), self.dialect)
        lowered = lower_cells(lowered, self.properties, self.dialect)
        _check_size(lowered)
        printer = WgslPrinter(lowered)
        return printer.module(kernel.group_size(self.properties.group_size), self.transfer(kernel))

    def compile(self, kernel: Kernel) -> bytes:
        return self.source(kernel).encode()

    def version(self) -> str:
        return repr(self.dialect)

    def _native(self, kernel: Kernel) -> frozenset[str]:
        native = _NATIVE | set(self.dialect.accurate)
        if "exp.float32" in native:  # its trial has tested `exp2`
            native |= {"exp2.float32"}
        # atomic<f32> has no compare-exchange and cannot be shared, and an array has only one type.
        if self.dialect.float_atomics and all(
            node.attr == "add" and node.args[0].args[0].op == "buffer"
            for node in walk(kernel.body)
            if node.op == "atomic" and node.dtype is dtypes.float32
        ):
            native |= {"atomic_add.float32"}
        return native


def _check_size(kernel: Kernel) -> None:
    _refuse_over(kernel, "instructions", sum(1 for _ in walk(kernel.body)), MAX_INSTRUCTIONS)
    _refuse_over(kernel, "levels of nested branches and loops", _nesting(kernel.body), MAX_NESTING)


def _nesting(body: Block) -> int:
    depth, level = 0, [body]
    while level := [inner for block in level for node in block for inner in node.blocks]:
        depth += 1
    return depth


def _refuse_over(kernel: Kernel, resource: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise ResourceLimit.over(kernel.name, resource, needed, limit)
