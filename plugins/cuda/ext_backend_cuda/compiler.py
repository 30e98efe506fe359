"""CUDA C++, compiled to a cubin by NVRTC. Special instructions are inline PTX, which needs no header."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import ClassVar

from ext.compiler import Compiler, Kernel, Lowering, Node, Properties, lower, walk
from ext.errors import BackendUnavailable
from ext_backend_cuda import fragments, mma, rings
from ext_cupy_engine.printer import NATIVE, GpuPrinter
from ext_cupy_engine.rtc import RuntimeCompiler

#: The most shared memory that one group can ask for, by compute capability; the default target first.
SHARED_KIB = {90: 227, 75: 64, 80: 163, 86: 99, 89: 99, 100: 227, 120: 99}


@functools.cache
def nvrtc() -> RuntimeCompiler:
    """NVRTC, from its wheel, a conda environment or the CUDA toolkit."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        return RuntimeCompiler(ctypes.CDLL(path), "nvrtc", "CUBIN")
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendUnavailable(f"NVRTC cannot be loaded; install nvidia-cuda-nvrtc ({error})") from error


class _Printer(GpuPrinter):
    prelude = """\
__device__ inline float from_half(unsigned h) {
  float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"((unsigned short)h)); return f;
}
__device__ inline unsigned to_half(float f) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
#if __CUDA_ARCH__ >= 800
// Packed weights on their way to the matrix units leave L1 to the other factor, and come from memory in long runs.
__device__ inline uint4 read_once(const unsigned* place) {
  uint4 r;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(place));
  return r;
}
__device__ inline float min_nan(float a, float b) {
  float r; asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
}
__device__ inline float max_nan(float a, float b) {
  float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
}
#endif"""
    templates: ClassVar[Mapping[str, str]] = {
        **GpuPrinter.templates,
        "shuffle": "__shfl_sync(0xffffffffu, {0}, {1})",
        "from_half": "from_half({0})",
        "to_half": "to_half({0})",
        "min.float32": "min_nan({0}, {1})",
        "max.float32": "max_nan({0}, {1})",
    }

    def __init__(self, kernel: Kernel, hopper: bool) -> None:
        super().__init__(kernel)
        self._rings, self._maps = rings.RingPrinter(self, hopper), len(rings.mapped_rings(kernel))
        self._streams = any(node.op == "fragments_add" for node in walk(kernel.body))

    def access(self, node: Node) -> str:
        memory, offset = node.args[:2]
        if self._streams and (node.op, node.width, memory.attr, memory.dtype.name) == (
            "read_words",
            4,
            "read",
            "uint32",
        ):
            return f"read_once({self.value(memory)} + {self.value(offset)})"
        return super().access(node)

    def statement(self, node: Node) -> list[str]:
        if node.op.startswith("ring") or node.op == "fragments_wait":
            return self._rings.statement(node)
        if node.op.startswith(("fragments", "pair")):
            return fragments.statement(self, node)
        return mma.statement(self, node) if node.op.startswith("matrix") else super().statement(node)

    def parameter_struct(self) -> str:
        text = super().parameter_struct()
        if self._maps:
            text = text.replace(" };", f" TensorMap maps[{self._maps}]; }};").replace("aligned(8)", "aligned(128)")
        return f"{rings.PRELUDE}\n{text}" if any(node.op == "ring" for node in walk(self.kernel.body)) else text

    def parameter_block(self) -> str:
        return "const __grid_constant__ Params p" if self._maps else super().parameter_block()


class CudaCompiler(Compiler):
    """Compiles for one compute capability."""

    language = "cuda"
    extension = "cu"

    def __init__(self, capability: int, shared_bytes: int, multiprocessors: int = 132) -> None:
        ampere, self._hopper = capability >= 80, capability == 90  # later chips have no wgmma
        intrinsics = ["fragments", "ring"] * ampere + ["tensor_map", "wide_multiply"] * self._hopper
        super().__init__(
            Properties(
                subgroup_size=32,
                compute_units=multiprocessors,
                max_groups=(2**31 - 1, 65535, 65535),
                max_shared_bytes=shared_bytes,
                matrix=mma.INSTRUCTIONS if ampere else (),
                intrinsics=frozenset(intrinsics),
            )
        )
        self._options = (f"--gpu-architecture=sm_{capability}{'a' * self._hopper}", "--std=c++17", "-w")
        recent = {"min.float32", "max.float32", "matrix"} if ampere else set()
        self._lowering = Lowering(native=NATIVE | recent, words=True)

    def source(self, kernel: Kernel) -> str:
        printer = _Printer(lower(kernel, self.properties, self._lowering), self._hopper)
        return printer.program(kernel.group_size(self.properties.group_size))

    def compile(self, kernel: Kernel) -> bytes:
        return nvrtc().compile(self.source(kernel), self._options, kernel.name)

    def version(self) -> str:
        return f"nvrtc {nvrtc().version} {self._options}"
