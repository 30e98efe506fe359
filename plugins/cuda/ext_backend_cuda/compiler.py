"""CUDA C++, compiled to a cubin by NVRTC. Special instructions are inline PTX, which needs no header."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from ext.compiler import Compiler, Kernel, Lowering, Node, Properties, lower, walk
from ext.compiler.build import emit
from ext.compiler.rewrite import rewrite
from ext_backend_cuda import dependent_launches, mma, ordering, pipelines, tensor_cores
from ext_backend_cuda.tensor_maps import tensor_maps
from ext_backend_cuda.toolkit import nvrtc
from ext_cupy_engine.printer import NATIVE, GpuPrinter

#: The most shared memory that one group can ask for, by compute capability; the default target first.
SHARED_KIB = {90: 227, 75: 64, 80: 163, 86: 99, 89: 99, 100: 227, 120: 99}


def _as_lop3(flip: Node) -> tuple[Node, Node, Node, int] | None:
    """The operands and the truth table of a decoder's `x & a ^ b` or `y ^ (x ^ y) & a`, for constants a and b.

    Left to itself, the compiler gives each two immediates, and so two instructions.
    """
    for masked, other in (flip.args, flip.args[::-1]):
        if masked.op == "and" and masked.args[1].op == "const":
            value, mask = masked.args
            if other.op == "const":
                return value, mask, other, 0x6A
            if value.op == "xor" and value.args[1] is other:
                return value.args[0], mask, other, 0xE2
    return None


def _paired(old: Node, args: Sequence[Node]) -> Node | None:
    """One instruction rounds two floats into a word, at four times the rate of rounding a single float."""
    if old.op != "or" or args[1].op != "shl" or args[1].args[1].op != "const" or args[1].args[1].attr != 16:
        return None
    masked = args[0], args[1].args[0]
    low, high = (
        each.args[0] if each.op == "and" and each.args[1].op == "const" and each.args[1].attr == 0xFFFF else each
        for each in masked
    )
    half = {"to_half": "float16", "to_bfloat": "bfloat16"}.get(low.op)
    return emit("pair", *low.args, *high.args, dtype=old.dtype, attr=half) if half and low.op == high.op else None


class _Printer(GpuPrinter):
    prelude = """\
__device__ inline float from_half(unsigned h) {
  float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"((unsigned short)h)); return f;
}
__device__ inline unsigned to_half(float f) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
__device__ inline float exp2_flushing(float x) {
  float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r;
}
#if __CUDA_ARCH__ >= 800
__device__ inline unsigned to_bfloat(float f) {
  unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
// Packed weights on their way to the tensor cores leave L1 to the other operand, and come from memory in long runs.
#define READ_LONG(name, kind) __device__ inline uint4 name(const unsigned* place) { \\
  uint4 r; \\
  asm volatile("ld.global" kind ".L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];" \\
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(place)); \\
  return r; \\
}
READ_LONG(read_long, ".nc")
READ_LONG(read_long_now, "")
__device__ inline float min_nan(float a, float b) {
  float r; asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
}
__device__ inline float max_nan(float a, float b) {
  float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
}
#endif
#if __CUDA_ARCH__ >= 890
__device__ inline float from_e4m3(unsigned code) {
  unsigned pair; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)code)); return from_half(pair);
}
#endif"""
    templates: ClassVar[Mapping[str, str]] = {
        **GpuPrinter.templates,
        "shuffle": "__shfl_sync(0xffffffffu, {0}, {1})",
        "from_half": "from_half({0})",
        "from_e4m3": "from_e4m3({0})",
        "to_half": "to_half({0})",
        "to_bfloat": "to_bfloat({0})",
        "exp2.float32": "exp2_flushing({0})",
        "min.float32": "min_nan({0}, {1})",
        "max.float32": "max_nan({0}, {1})",
    }

    def __init__(self, kernel: Kernel, capability: int) -> None:
        super().__init__(kernel)
        self._capability = capability
        self._maps = max(tensor_maps(kernel), default=-1) + 1
        self._swizzled = pipelines.swizzled_memory(kernel)
        self.shared_alignment = 1024 if self._swizzled else 16
        self._pinned = ordering.early_reads(kernel)  # unlike `ld.global.nc`, a plain load stays before a barrier
        self._waits = dependent_launches.waits(kernel.body) if capability >= dependent_launches.FIRST_CAPABILITY else []
        self._streamed = dependent_launches.streamed_buffers(kernel)
        self._streams = capability >= 80 and any(node.op in ("mma", "wgmma") for node in walk(kernel.body))

    def block(self, block: list[Node]) -> list[str]:
        first = next((at for own, at in self._waits if own is block), None)
        if first is None:
            return super().block(block)
        waiting = self.indent(dependent_launches.wait_lines(self.kernel))
        return [*super().block(block[:first]), *waiting, *super().block(block[first:])]

    def access(self, node: Node) -> str:
        memory, offset = node.args[:2]
        if self._streams and (node.op, node.width, memory.attr, memory.dtype.name) == (
            "read_words",
            4,
            "read",
            "uint32",
        ):
            return f"read_long{'_now' * (node in self._pinned)}({self.value(memory)} + {self.value(offset)})"
        return f"__ldca(&{super().access(node)})" if node in self._pinned else super().access(node)

    def launch_bounds(self, group_size: int) -> str:
        return ", ".join(
            map(str, (group_size, *(node.attr for node in walk(self.kernel.body) if node.op == "resident")))
        )

    def shared_arrays(self) -> list[Node]:
        return sorted(super().shared_arrays(), key=lambda array: array is not self._swizzled)

    def statement(self, node: Node) -> list[str]:
        if node.op in ("resident", "streams_started"):
            return []
        if node.op == "let_next_start":
            return [dependent_launches.LET_NEXT_START]
        if node.op == "xor" and node.dtype.name == "uint32" and (found := _as_lop3(node)):
            self.names[node] = name = f"v{len(self.names)}"
            operands = ", ".join(f'"r"({self.value(each)})' for each in found[:3])
            return [f'unsigned {name}; asm("lop3.b32 %0, %1, %2, %3, {found[3]};" : "=r"({name}) : {operands});']
        if node.op in tensor_cores.OPS:
            return tensor_cores.statement(self, node, self._capability)
        if node.op in pipelines.OPS:
            return pipelines.statement(self, node, self._capability == 90, self._streamed)
        return mma.statement(self, node, self._capability) if node.op.startswith("matrix") else super().statement(node)

    def parameter_struct(self) -> str:
        text = super().parameter_struct()
        if self._maps:
            text = text.replace(" };", f" TensorMap maps[{self._maps}]; }};").replace("aligned(8)", "aligned(128)")
            text = f"struct alignas(128) TensorMap {{ unsigned char bytes[128]; }};\n{text}"
        return text

    def parameter_block(self) -> str:
        return "const __grid_constant__ Params p" if self._maps else super().parameter_block()


class CudaCompiler(Compiler):
    """Compiles for one compute capability."""

    language = "cuda"
    extension = "cu"

    def __init__(self, capability: int, shared_bytes: int, multiprocessors: int = 132) -> None:
        turing, ampere, hopper = (
            capability >= mma.TURING,
            capability >= 80,
            capability == 90,
        )  # later chips have no wgmma
        intrinsics = ["exact_fma"] + ["mma", "ldmatrix"] * turing + ["pair", "async_copy", "resident"] * ampere
        intrinsics += ["tensor_map", "tma", "wgmma"] * hopper
        intrinsics += ["dependent_launch"] * (capability >= dependent_launches.FIRST_CAPABILITY)
        super().__init__(
            Properties(
                subgroup_size=32,
                compute_units=multiprocessors,
                max_groups=(2**31 - 1, 65535, 65535),
                max_shared_bytes=shared_bytes,
                matrix=mma.instructions(capability),
                intrinsics=frozenset(intrinsics),
            )
        )
        self._capability = capability
        self._options = (f"--gpu-architecture=sm_{capability}{'a' * hopper}", "--std=c++17", "-w")
        recent = {"min.float32", "max.float32", "to_bfloat"} if ampere else set()
        recent |= {"from_e4m3"} if capability >= 89 else set()
        self._lowering = Lowering(native=NATIVE | recent | {"matrix"}, words=True)

    def source(self, kernel: Kernel) -> str:
        lowered = lower(kernel, self.properties, self._lowering)
        if "pair" in self.properties.intrinsics and any(
            node.op in ("to_half", "to_bfloat") for node in walk(lowered.body)
        ):
            lowered = rewrite(lowered, _paired)
        ordering.interleave(lowered)
        return _Printer(lowered, self._capability).program(kernel.group_size(self.properties.group_size))

    def compile(self, kernel: Kernel) -> bytes:
        return nvrtc(self._capability).compile(self.source(kernel), self._options, kernel.name)

    def version(self) -> str:
        return f"nvrtc {nvrtc(self._capability).version} {self._options}"
