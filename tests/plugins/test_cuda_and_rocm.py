"""The cuda and rocm targets, with no GPU. With one, CuPy's side is tried too."""

import shutil

import numpy as np
import pytest
from support import ROOT, cli, required_compiler

import ext
from ext import FloatTensor
from ext.backend.plugins import registry
from ext.compiler import Kernel, Node
from ext.dispatch.watching import Watcher, also
from ext.errors import BackendUnavailable, CompileError
from ext.serving import meta_with

STATUS = {status.name: status for status in ext.backends()}
on_a_gpu = pytest.mark.skipif(not STATUS["cuda"].available, reason="there is no NVIDIA GPU")


@pytest.mark.parametrize(
    ("target", "quantized", "instructions"),
    [
        ("sm_90", False, ["cp.async.bulk.tensor", "wgmma.mma_async"]),
        ("sm_80", False, ["cp.async.cg", "ldmatrix", "mma.sync"]),
        ("sm_90", True, ["read_once(b", "mma.sync"]),
    ],
)
def test_a_large_product_compiles_to_the_targets_own_instructions(target, quantized, instructions):
    compiler, kernels = required_compiler(f"cuda:{target}"), []

    class Noting(Watcher):
        def launching(self, proceed, device, plan, storages, numbers):
            kernels.append(plan.kernel)

    x = ext.empty((4096, 4096), dtype=ext.bfloat16, device=meta_with(compiler.properties))
    with also(Noting()):
        ext.nn.linear(x[:16], ext.quant.quantize(x, "int4", block=128)) if quantized else x @ x
    assert [each for each in instructions if each not in compiler.source(kernels[-1])] == []
    assert compiler.compile(kernels[-1]).startswith(b"\x7fELF")


def test_an_architecture_that_hiprtc_does_not_know_is_an_error_and_no_crash():
    known = required_compiler("rocm:gfx90a")
    extents = (Node("scalar", ext.int32, attr=1),)
    kernel = Kernel("empty", (), extents, extents, None, ext.int32, [])
    assert known.compile(kernel).startswith(b"\x7fELF")
    with pytest.raises(CompileError):
        type(known)("gfx9999", 64).compile(kernel)


def test_waves_are_32_or_64_wide():
    targets = registry.backend("rocm").targets()
    assert [targets[name]().properties.subgroup_size for name in ("gfx90a", "gfx942", "gfx1100")] == [64, 64, 32]


@pytest.mark.parametrize("target", ["cuda", "rocm:gfx90a"])
def test_the_example_compiles_from_the_command_line(target):
    required_compiler("cuda:sm_90" if target == "cuda" else target)
    assert "__global__" in cli("compile", f"{ROOT}/examples/train.py:matmul_add_relu_kernel", "--target", target).stdout


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "rocm:gfx1100"])
def test_a_matrix_layout_covers_each_element_equally_often(target):
    backend, architecture = target.split(":")
    instructions = registry.backend(backend).targets()[architecture]().properties.matrix
    assert instructions
    for each in instructions:
        for layout, shape in (
            (each.a_layout, (each.m, each.k)),
            (each.b_layout, (each.k, each.n)),
            (each.c_layout, (each.m, each.n)),
        ):
            counts = np.zeros(shape, int)
            np.add.at(counts, tuple(np.reshape(layout, (-1, 2)).T), 1)
            assert counts.min() == counts.max() > 0


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="there is an NVIDIA driver")
def test_with_no_driver_cuda_is_listed_with_the_reason():
    assert not STATUS["cuda"].available and "no NVIDIA driver" in STATUS["cuda"].reason
    with pytest.raises(BackendUnavailable, match="no NVIDIA driver"):
        ext.device("cuda")


@on_a_gpu
def test_a_cupy_implementation_runs_on_the_engines_stream_and_pool():
    import cupy

    @ext.extension
    class Ops:
        @staticmethod
        def op(x: FloatTensor, view: bool) -> FloatTensor: ...

    @ext.implements(Ops.op, "cuda")
    def _(x, view):
        assert cupy.cuda.get_current_stream().ptr == 0
        return x[::-1] if view else cupy.maximum(x, 0).T[1:]

    data = np.arange(-600, 600, dtype=np.float32).reshape(30, 40)
    x = ext.asarray(data, device="cuda")[:, ::-1]
    engine, foreign = x.device.engine, cupy.get_default_memory_pool().total_bytes()
    before = engine.bytes_in_use()
    with cupy.cuda.Stream(non_blocking=True):
        result = Ops.op(x, False)
    assert engine.bytes_in_use() > before and cupy.get_default_memory_pool().total_bytes() == foreign
    np.testing.assert_array_equal((result + 0).numpy(), np.maximum(data[:, ::-1], 0).T[1:])
    Ops.op(x, True)[...] = 0
    np.testing.assert_array_equal(x.numpy(), data[:, ::-1])


@on_a_gpu
def test_the_reported_matrix_layout_is_the_hardwares():
    import cupy

    source = r"""extern "C" __global__ void mma(const unsigned* a, const unsigned* b, float* c) {
      a += 4 * threadIdx.x; b += 2 * threadIdx.x; c += 4 * threadIdx.x;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }"""
    mma = ext.device("cuda").properties.matrix[0]
    a, b = (np.random.default_rng(n).integers(-9, 9, (16, n)).astype(np.float16) for n in (16, 8))

    def held(matrix, layout):
        return np.ascontiguousarray(matrix[tuple(np.moveaxis(layout, 2, 0))])

    c = cupy.zeros((32, 4), np.float32)
    cupy.RawKernel(source, "mma")(
        (1,), (32,), (cupy.array(held(a, mma.a_layout)), cupy.array(held(b, mma.b_layout)), c)
    )
    np.testing.assert_array_equal(c.get(), held(a.astype(float) @ b, mma.c_layout))
