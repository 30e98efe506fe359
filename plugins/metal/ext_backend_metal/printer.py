"""Prints a kernel in the Metal Shading Language."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from ext import dtypes
from ext.compiler import ENTRY_POINT, CPrinter, Kernel, Lowering, MatrixInstruction, Node, Properties, c_maths, lower
from ext.dtypes import DType
from ext_backend_metal import matrices

# The specification holds these to 4 ulp. MSL lacks some other functions, and the core expands all the rest.
_PRECISE = ("exp", "exp2", "log", "log2", "rsqrt", "sqrt")
_EXACT = ("floor", "ceil", "trunc", "round", "abs", "fma", "copysign")
_LOWERING = Lowering(native=frozenset({*_PRECISE, "copysign", "from_half", "to_half", "matrix"}), words=True)

_CELL = "reinterpret_cast<{space} atomic_{type}*>({0} + {1})"
_ATOMICS = {"exchange": "exchange", **{op: f"fetch_{op}" for op in ("add", "min", "max", "and", "or", "xor")}}

# Definitions, each printed only where the body has its key.
_HELPERS = {
    "any_uint": """typedef uint __attribute__((may_alias)) any_uint;
typedef uint2 __attribute__((may_alias)) any_uint2;
typedef uint4 __attribute__((may_alias)) any_uint4;""",
    # MSL has only the weak form, which may fail although the cell holds what was expected.
    "ext_compare_exchange": """template <typename Cell, typename T>
T ext_compare_exchange(Cell cell, T expected, T value) {
  T found = expected;
  while (!atomic_compare_exchange_weak_explicit(
      cell, &found, value, memory_order_relaxed, memory_order_relaxed)) {
    if (found != expected) break;
  }
  return found;
}""",
}


def print_kernel(kernel: Kernel, properties: Properties) -> str:
    """The source of a library that holds this one kernel."""
    return Printer(lower(kernel, properties, _LOWERING), properties.matrix).program(properties)


class Printer(CPrinter):
    """MSL is C++14 with address spaces on every pointer, and with no `double` or `long long`."""

    types: ClassVar[Mapping[DType, str]] = {
        dtypes.bool: "bool",
        dtypes.int8: "char",
        dtypes.uint8: "uchar",
        dtypes.int16: "short",
        dtypes.uint16: "ushort",
        dtypes.int32: "int",
        dtypes.uint32: "uint",
        dtypes.int64: "long",
        dtypes.uint64: "ulong",
        dtypes.float32: "float",
    }
    suffixes: ClassVar[Mapping[DType, str]] = {**CPrinter.suffixes, dtypes.int64: "L", dtypes.uint64: "UL"}
    spaces: ClassVar[Mapping[str, str]] = {"buffer": "device", "shared": "threadgroup"}
    templates: ClassVar[Mapping[str, str]] = {
        **CPrinter.templates,
        **{f"{op}.float32": c_maths("")[f"{op}.float32"] for op in _EXACT},
        **{f"{op}.float32": f"precise::{op}({{0}})" for op in _PRECISE},
        **{f"{op}.{name}": f"{op}({{0}})" for op in ("popcount", "clz") for name in ("int32", "uint32")},
        **dict.fromkeys(("popcount.int64", "popcount.uint64"), "popcount(uint({0})) + popcount(uint({0} >> 32))"),
        **dict.fromkeys(("clz.int64", "clz.uint64"), "({0} >> 32) != 0 ? clz(uint({0} >> 32)) : 32u + clz(uint({0}))"),
        **{
            f"atomic_{op}": f"atomic_{name}_explicit({_CELL}, {{2}}, memory_order_relaxed)"
            for op, name in _ATOMICS.items()
        },
        "atomic_compare_exchange": f"ext_compare_exchange({_CELL}, {{3}}, {{2}})",
        "hardware_group": "group[{attr}]",
        "local_index": "int(own)",
        "barrier": "threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup)",
        "shuffle": "simd_shuffle({0}, ushort({1}))",
        "read_words": "*reinterpret_cast<const device any_{type}*>({0} + {1})",
        "write_words": "*reinterpret_cast<device any_{type}*>({0} + {1}) = {2}",
        "from_half": "float(as_type<half>(ushort({0})))",
        "to_half": "uint(as_type<ushort>(half({0})))",
    }

    def __init__(self, kernel: Kernel, instructions: Sequence[MatrixInstruction]) -> None:
        super().__init__(kernel)
        self._instructions = instructions

    def statement(self, node: Node) -> list[str]:
        if node.op.startswith("matrix"):
            return matrices.statement(self, node, self._instructions)
        return super().statement(node)

    def program(self, properties: Properties) -> str:
        """The whole translation unit. The parameter block takes the slot after the last buffer's."""
        buffers = self.kernel.buffers
        arguments = [
            *(f"{self._pointer(buffer)} b{slot} [[buffer({slot})]]" for slot, buffer in enumerate(buffers)),
            f"constant Params& p [[buffer({len(buffers)})]]",
            "uint3 group [[threadgroup_position_in_grid]]",
            "uint own [[thread_index_in_threadgroup]]",
        ]
        # Given the group size, Metal spills registers instead of lowering the pipeline's thread limit.
        threads = -(-self.kernel.group_size(properties.group_size) // 32) * 32
        text = "\n".join(
            [
                self.parameter_struct(),
                f"[[max_total_threads_per_threadgroup({min(threads, properties.max_group_size)})]]",
                f"kernel void {ENTRY_POINT}(",
                ",\n".join(f"    {argument}" for argument in arguments) + ") {",
                *(f"  threadgroup {self.declare_array(array)}" for array in self.shared_arrays()),
                self.body(),
                "}\n",
            ]
        )
        helpers = (code for key, code in _HELPERS.items() if key in text)
        return "\n".join(["#include <metal_stdlib>", "using namespace metal;", *helpers, text])

    def _pointer(self, buffer: Node) -> str:
        return f"{'const ' if buffer.attr == 'read' else ''}device {self.type(buffer)}*"

    def bitcast(self, text: str, source: DType, target: DType) -> str:
        return f"as_type<{self.types[target]}>({text})"
