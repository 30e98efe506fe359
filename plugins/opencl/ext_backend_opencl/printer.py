"""Prints a kernel as OpenCL C 1.2, with inline PTX for what NVIDIA's driver has no extension for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

from ext import dtypes
from ext.compiler import ENTRY_POINT, CPrinter, Kernel, Lowering, Node, Properties, c_maths, lower, opcodes, walk
from ext.compiler.ir import Block
from ext.compiler.rewrite import DONE, rewrite
from ext.dtypes import DType
from ext_backend_opencl.dialect import Dialect

# The full profile bounds the error of every one of these: 16 ulp for pow and erf, and at most 6 for the rest.
_MATHS = {**c_maths(""), "rsqrt": "rsqrt({0})"}
_ATOMICS = {
    **{op: f"{op}(AT, {{2}})" for op in ("add", "min", "max", "and", "or", "xor")},
    "exchange": "xchg(AT, {2})",
    "compare_exchange": "cmpxchg(AT, {3}, {2})",
}
_ATOMIC_PREFIXES = {"int32": "atomic", "uint32": "atomic", "int64": "atom", "uint64": "atom"}
_MAX_NESTED = 1000  # characters in an expression, which keeps it within Clang's 256 levels of brackets


def print_kernel(kernel: Kernel, properties: Properties, dialect: Dialect, immediate: bool) -> str:
    """The source of a kernel whose parameter block is an argument if `immediate`, and else in a buffer."""
    native = {*_MATHS, "from_half", "to_half"} - {"tanh.float32", "tanh.float64"}  # PoCL's never reaches 1
    if dialect.ptx:
        native |= {"atomic_add"}
    if dialect.ptx >= 80:
        native |= {"min.float32", "max.float32"}
    if kernel.group_size(properties.group_size) == 1:
        # A group of one thread needs no barriers, and a CPU's driver does far better without them.
        kernel = rewrite(kernel, lambda node, _: DONE if node.op == "barrier" else None)
    lowered = lower(kernel, properties, Lowering(native=frozenset(native), words=True))
    printer = PtxPrinter if dialect.ptx else NestingPrinter if dialect.nested else Printer
    return printer(lowered).program(properties, immediate)


class Printer(CPrinter):
    """Standard OpenCL C. Its only shuffle is Intel's, since the Khronos one has no fixed width."""

    types: ClassVar[Mapping[DType, str]] = {
        **CPrinter.types,
        dtypes.int8: "char",
        dtypes.uint8: "uchar",
        dtypes.uint16: "ushort",
        dtypes.uint32: "uint",
        dtypes.int64: "long",
        dtypes.uint64: "ulong",
    }
    suffixes: ClassVar[Mapping[DType, str]] = {**CPrinter.suffixes, dtypes.int64: "l", dtypes.uint64: "ul"}
    spaces: ClassVar[Mapping[str, str]] = {"buffer": "global", "shared": "local"}
    templates: ClassVar[Mapping[str, str]] = {
        **CPrinter.templates,
        **_MATHS,
        **{f"{op}.{dtype}": f"{op}({{0}})" for op in ("popcount", "clz") for dtype in _ATOMIC_PREFIXES},
        **{
            f"atomic_{op}.{dtype}": f"{prefix}_{call}".replace("AT", "(volatile {space} {type}*)({0} + {1})")
            for op, call in _ATOMICS.items()
            for dtype, prefix in _ATOMIC_PREFIXES.items()
        },
        "hardware_group": "get_group_id({attr})",
        "local_index": "get_local_id(0)",
        "barrier": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
        "read_words": "*(global const any_{type}*)({0} + {1})",
        "write_words": "*(global any_{type}*)({0} + {1}) = {2}",
        "shuffle": "intel_sub_group_shuffle({0}, (uint){1})",
        "from_half": "ext_from_half({0})",
        "to_half": "ext_to_half({0})",
    }
    #: Definitions, each printed only where the body has its key.
    helpers: ClassVar[Mapping[str, str]] = {
        "any_uint": "typedef uint __attribute__((may_alias)) any_uint;\n"
        "typedef uint2 __attribute__((may_alias)) any_uint2;\n"
        "typedef uint4 __attribute__((may_alias)) any_uint4;",
        "atom_": "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n"
        "#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable",
        # Loading and storing halves needs no extension, unlike computing with them.
        "ext_from_half": "float ext_from_half(uint bits) {\n"
        "  union { ushort bits; } held = {bits};\n"
        "  return vload_half(0, (private const half*)&held);\n}",
        "ext_to_half": "uint ext_to_half(float value) {\n"
        "  union { ushort bits; } held;\n"
        "  vstore_half_rte(value, 0, (private half*)&held);\n"
        "  return held.bits;\n}",
    }

    def program(self, properties: Properties, immediate: bool) -> str:
        """The whole translation unit."""
        group = self.kernel.group_size(properties.group_size)
        barriers = any(node.op == "barrier" for node in walk(self.kernel.body))
        arguments = [self._buffer(buffer, barriers) for buffer in self.kernel.buffers]
        arguments += ["const struct Params p" if immediate else "global const struct Params* block"]
        function = [
            f"__attribute__((reqd_work_group_size({group}, 1, 1)))",
            *self.subgroup_attributes(properties.subgroup_size),
            f"kernel void {ENTRY_POINT}({', '.join(arguments)}) {{",
            *(f"  local {self.declare_array(array)}" for array in self.shared_arrays()),
            *([] if immediate else ["  const struct Params p = *block;"]),
            self.body(),
            "}\n",
        ]
        text = "\n".join([self.parameter_struct(), *function])
        doubles = ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if "double" in text else []
        return "\n".join([*doubles, *(code for key, code in self.helpers.items() if key in text), text])

    def subgroup_attributes(self, size: int) -> list[str]:
        """What makes the driver use subgroups of this size."""
        return [f"__attribute__((intel_reqd_sub_group_size({size})))"] if size > 1 else []

    def _buffer(self, buffer: Node, barriers: bool) -> str:
        if buffer.attr == "read":
            return f"global const {self.type(buffer)}* restrict {self.names[buffer]}"
        # `restrict` would let the compiler keep an element in a register across a barrier.
        return f"global {self.type(buffer)}* {'' if barriers else 'restrict '}{self.names[buffer]}"

    def vector(self, lanes: list[str]) -> str:
        return f"(uint{len(lanes)})({', '.join(lanes)})"

    def bitcast(self, text: str, source: DType, target: DType) -> str:
        return f"as_{self.types[target]}({text})"


class NestingPrinter(Printer):
    """Names only the values that need it. Unoptimised, PoCL takes time quadratic in the number of variables."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._uses = Counter(arg for node in walk(kernel.body) for arg in node.args)
        self._nested: set[Node] = set()

    def block(self, block: Block) -> list[str]:
        # A value that an inner block uses stays where it is, or a loop would compute it again.
        operands = {arg for node in block for arg in node.args}
        self._nested |= {node for node in block if node.op in opcodes.PURE and node in operands}
        return super().block(block)

    def statement(self, node: Node) -> list[str]:
        if node in self._nested and self._uses[node] == 1 and len(text := self.expression(node)) < _MAX_NESTED:
            self.names[node] = f"(({self.type(node)})({text}))"
            return []
        return super().statement(node)

    def expression(self, node: Node) -> str:
        if node.op == "select" and node.dtype.bits == 32 and node.width == 1:
            # Clang prints `?:` as branches, of which a table look-up would have thousands.
            return "select({2}, {1}, (int){0})".format(*map(self.value, node.args))
        return super().expression(node)


def _ptx_function(result: str, name: str, parameters: str, code: str, inputs: str, pure: bool = True) -> str:
    register = {"uint": "r", "float": "f", "double": "d"}[result]
    statement = f'__asm__{"" if pure else " volatile"}("{code}" : "={register}"(out) : {inputs});'
    return f"{result} {name}({parameters}) {{\n  {result} out;\n  {statement}\n  return out;\n}}"


class PtxPrinter(Printer):
    """OpenCL C for NVIDIA's driver, which has no subgroup extension and no atomics on floats."""

    templates: ClassVar[Mapping[str, str]] = {
        **Printer.templates,
        "shuffle": "ext_shuffle({0}, {1})",
        "min.float32": "ext_min({0}, {1})",
        "max.float32": "ext_max({0}, {1})",
        **dict.fromkeys(("atomic_add.float32", "atomic_add.float64"), "ext_add_{space}_{type}({0} + {1}, {2})"),
    }
    helpers: ClassVar[Mapping[str, str]] = {
        **Printer.helpers,
        # Lanes that a short last warp lacks count as exited, so the full mask is right there too.
        "ext_shuffle": _ptx_function(
            "uint",
            "ext_shuffle",
            "uint value, int lane",
            "shfl.sync.idx.b32 %0, %1, %2, 31, 0xffffffff;",
            '"r"(value), "r"(lane)',
            pure=False,
        ),
        "ext_from_half": _ptx_function(
            "float", "ext_from_half", "uint bits", "cvt.f32.f16 %0, %1;", '"h"((ushort)bits)'
        ),
        "ext_to_half": _ptx_function(
            "uint",
            "ext_to_half",
            "float value",
            "{ .reg .b16 h; cvt.rn.f16.f32 h, %1; cvt.u32.u16 %0, h; }",
            '"f"(value)',
        ),
        **{
            f"ext_{op}": _ptx_function(
                "float", f"ext_{op}", "float a, float b", f"{op}.NaN.f32 %0, %1, %2;", '"f"(a), "f"(b)'
            )
            for op in ("min", "max")
        },
        **{
            f"ext_add_{space}_{name}": _ptx_function(
                name,
                f"ext_add_{space}_{name}",
                f"{space} {name}* at, {name} value",
                f"atom.{ptx_space}.add.{ptx_type} %0, [%1], %2;",
                f'"l"((ulong)at), "{name[0]}"(value) : "memory"',
                pure=False,
            )
            for space, ptx_space in (("global", "global"), ("local", "shared"))
            for name, ptx_type in (("float", "f32"), ("double", "f64"))
        },
    }

    def subgroup_attributes(self, size: int) -> list[str]:
        return []
