"""Prints a kernel as a WGSL module, once `ordering`, `floats` and `cells` have run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from ext import dtypes
from ext.compiler import ENTRY_POINT, CPrinter, Kernel, Node, opcodes, walk
from ext.dtypes import DType
from ext_backend_wgpu.barriers import ordering_buffers
from ext_backend_wgpu.dialect import HARDWARE_EXP

# WGSL's only compare-exchange may fail although the values are equal.
_COMPARE_EXCHANGE = """fn compare_exchange_{array}(at: u32, value: {type}, expected: {type}) -> {type} {{
  var found: {type};
  loop {{
    let result = atomicCompareExchangeWeak(&{array}[at], expected, value);
    found = result.old_value;
    if (result.exchanged || found != expected) {{ break; }}
  }}
  return found;
}}"""

# atomicAnd and then atomicOr would blend the values of two threads that write the same element.
_WRITE_BITS = """fn write_bits_{array}(at: u32, mask: u32, bits: u32) {{
  var word = atomicLoad(&{array}[at]);
  loop {{
    let result = atomicCompareExchangeWeak(&{array}[at], word, (word & ~mask) | bits);
    if (result.exchanged) {{ break; }}
    word = result.old_value;
  }}
}}"""

_HELPERS = {"atomic_compare_exchange": _COMPARE_EXCHANGE, "write_bits": _WRITE_BITS}
_OPERATORS = "add sub mul div udiv urem shl shr eq ne lt le and or xor neg not not.bool xor.bool get set break"
_HIGH, _LOW = "u32(bitcast<u64>({0}) >> 32u)", "u32(bitcast<u64>({0}))"


class WgslPrinter(CPrinter):
    """Buffer `i` is binding `i` of group 0. The parameters are immediates, or the uniform buffer of group 1."""

    types: ClassVar[Mapping[DType, str]] = {
        dtypes.bool: "bool",
        dtypes.int32: "i32",
        dtypes.uint32: "u32",
        dtypes.int64: "i64",
        dtypes.uint64: "u64",
        dtypes.float32: "f32",
        dtypes.float64: "f64",
    }
    suffixes: ClassVar[Mapping[DType, str]] = {
        dtypes.int32: "i",
        dtypes.uint32: "u",
        dtypes.int64: "li",
        dtypes.uint64: "lu",
        dtypes.float32: "f",
        dtypes.float64: "lf",
    }
    templates: ClassVar[Mapping[str, str]] = {
        **{op: CPrinter.templates[op] for op in _OPERATORS.split()},
        **{op: f"{op}({{0}})" for op in ("abs", "sqrt", "exp2", "floor", "ceil", "trunc", "round")},
        **{op: f"{op}({{0}}, {{1}})" for op in ("min", "max")},
        "exp": "hardware_exp({0}, zero)",
        "fma": "fma({0}, {1}, {2})",
        "select": "select({2}, {1}, {0})",
        "popcount": "countOneBits({0})",
        "clz": "countLeadingZeros({0})",
        # Vulkan counts bits only in 32-bit integers.
        **dict.fromkeys(
            ("popcount.int64", "popcount.uint64"), f"{{type}}(countOneBits({_HIGH}) + countOneBits({_LOW}))"
        ),
        **dict.fromkeys(
            ("clz.int64", "clz.uint64"),
            f"{{type}}(select(countLeadingZeros({_HIGH}), 32u + countLeadingZeros({_LOW}), {_HIGH} == 0u))",
        ),
        "from_half": "unpack2x16float({0}).{attr}",
        "to_half": "pack2x16float(vec2({0}, 0.0f))",
        "to_halves": "pack2x16float(vec2({0}, {1}))",
        "hardware_group": "group[{attr}]",
        "local_index": "i32(own)",
        "barrier": "workgroupBarrier()",
        "shuffle": "subgroupShuffle({0}, {1})",
        "subgroup_add": "subgroupAdd({0})",
        "read": "{0}[{1}]",
        "write": "{0}[{1}] = {2}",
        "read_lane": "{0}[{1}][{2}]",
        "write_lane": "{0}[{1}][{2}] = {3}",
        **{
            f"atomic_{op}": f"atomic{op.title()}(&{{0}}[{{1}}], {{2}})"
            for op in ("add", "min", "max", "and", "or", "xor", "exchange", "store")
        },
        "atomic_load": "atomicLoad(&{0}[{1}])",
        "atomic_compare_exchange": "compare_exchange_{0}({1}, {2}, {3})",
        "write_bits": "write_bits_{0}({1}, {2}, {3})",
    }
    wrap_through_unsigned = False

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._ordering_buffers = ordering_buffers(kernel)
        self._atomic = {node.args[0] for node in walk(kernel.body) if node.op in ("atomic", "write_bits")}
        self._helpers: dict[str, None] = {}

    def module(self, threads: int, transfer: str) -> str:
        """The whole module, for groups of this size."""
        body = self.body()
        space = "var<immediate>" if transfer == "immediate" else "@group(1) @binding(0) var<uniform>"
        lines = [self.parameter_struct(), f"{space} p: Params;"]
        for i, buffer in enumerate(self.kernel.buffers):
            access = "read" if buffer.attr == "read" else "read_write"
            lines += [f"@group(0) @binding({i}) var<storage, {access}> b{i}: array<{self._cell(buffer)}>;"]
        lines += [*map(self.declare_array, self.shared_arrays()), *self._helpers]
        lines += [
            f"@compute @workgroup_size({threads})",
            f"fn {ENTRY_POINT}(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) own: u32) {{",
            "  let zero = p.zero;",
        ]
        return "\n".join([*lines, body, "}\n"])

    def parameter_struct(self) -> str:
        fields = [f"s{i}: {self.type(scalar)}" for i, scalar in enumerate(self.kernel.scalars)]
        return f"struct Params {{ {', '.join([*fields, '@align(8) zero: u32'])} }}"

    def statement(self, node: Node) -> list[str]:
        lines = super().statement(node)
        return ["storageBarrier();", *lines] if node in self._ordering_buffers else lines

    def loop_head(self, node: Node) -> str:
        return "loop {"

    def declare(self, node: Node, initial: str) -> str:
        return f"{'var' if node.op == 'var' else 'let'} {self.names[node]} = {initial};"

    def declare_array(self, array: Node) -> str:
        space = "<workgroup>" if array.op == "shared" else ""
        return f"var{space} {self.names[array]}: array<{self._cell(array)}, {max(array.attr, 1)}>;"

    def type(self, node: Node) -> str:
        return self.types[node.dtype] if node.width == 1 else f"vec{node.width}<u32>"

    def vector(self, lanes: list[str]) -> str:
        return f"vec{len(lanes)}<u32>({', '.join(lanes)})"

    def constant(self, value: float, dtype: DType, width: int = 1) -> str:
        # A constant expression that is infinite or NaN is an error.
        if dtype.is_float and not math.isfinite(value):
            return self._opaque(Node("const", dtype, attr=value))
        return super().constant(value, dtype, width)

    def cast(self, text: str, source: DType, target: DType) -> str:
        if source.is_integer and target.is_integer and source.category != target.category:
            resized = dtypes.integer(target.bits, signed=source.category == "int")
            return self.bitcast(text if resized is source else self.cast(text, source, resized), resized, target)
        return f"{self.types[target]}({text})"

    def bitcast(self, text: str, source: DType, target: DType) -> str:
        return f"bitcast<{self.types[target]}>({text})"

    def expression(self, node: Node) -> str:
        op, args = node.op, node.args
        if op == "opaque":
            return self._opaque(args[0])
        if op not in opcodes.LANEWISE and op != "shuffle":
            return super().expression(node)
        texts = [self.value(arg) for arg in args]
        if all(arg.op == "const" for arg in args):
            # WGSL would evaluate this when it compiles, and refuse what overflows.
            texts[0] = self._opaque(args[0])
        if op == "exp":
            self._helpers[HARDWARE_EXP] = None
        if op in ("cast", "bitcast"):
            return (self.cast if op == "cast" else self.bitcast)(texts[0], args[0].dtype, node.dtype)
        if op in ("shl", "shr", "shuffle"):
            texts[1] = f"{args[1].attr}u" if args[1].op == "const" else f"u32({texts[1]})"
        return self.fill(op, args[0].dtype, node, texts)

    def access(self, node: Node) -> str:
        memory, cell = node.args[:2]
        op = f"atomic_{node.attr}" if node.op == "atomic" else node.op
        texts = [self.value(arg) for arg in node.args]
        if cell.op == "const" and memory.op != "buffer" and cell.attr >= memory.attr:
            # A constant index outside an array is an error, even in a branch that never runs.
            texts[1] = self._opaque(cell)
        if op in _HELPERS:
            self._helpers[_HELPERS[op].format(array=texts[0], type=self.type(memory))] = None
        return self.fill(op, memory.dtype, node, texts)

    def _cell(self, memory: Node) -> str:
        return f"atomic<{self.type(memory)}>" if memory in self._atomic else self.type(memory)

    def _opaque(self, node: Node) -> str:
        """A value about which the shader compiler knows nothing."""
        if node.dtype is dtypes.bool:
            return f"({self.value(node)} != (zero != 0u))"
        word = dtypes.integer(node.dtype.bits, signed=False)
        if node.op == "const":
            bits = self.constant(int(np.asarray(node.attr, node.dtype.dtype).view(word.dtype)), word)
        else:
            bits = self.bitcast(self.value(node), node.dtype, word)
        # A sum, unlike `|`, is a new value each time that it is applied, and leaves no bit known.
        return self.bitcast(f"{bits} + {self.types[word]}(zero)", word, node.dtype)
