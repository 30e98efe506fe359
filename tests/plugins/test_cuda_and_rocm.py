"""The cuda and rocm targets, with no GPU. With one, CuPy's side is tried too."""

import contextlib
import ctypes
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, cli, required_compiler

import ext
import ext_cupy_engine
from ext import FloatTensor
from ext.backend.plugins import registry
from ext.cache import Store
from ext.compiler import Kernel, Node
from ext.dispatch.watching import Watcher, also
from ext.errors import BackendUnavailable, CompileError
from ext.serving import meta_with
from ext_backend_cuda import driver, mma, toolkit

STATUS = {status.name: status for status in ext.backends()}
EXTENTS = (Node("scalar", ext.int32, attr=1),)
EMPTY = Kernel("empty", (), EXTENTS, EXTENTS, None, ext.int32, [])
on_a_gpu = pytest.mark.skipif(not STATUS["cuda"].available, reason="there is no NVIDIA GPU")


@pytest.mark.parametrize(
    ("target", "quantized", "instructions"),
    [
        ("sm_90", False, ["cp.async.bulk.tensor", "wgmma.mma_async"]),
        ("sm_80", False, ["cp.async.cg", "ldmatrix", "mma.sync"]),
        ("sm_90", True, ["cp.async.bulk.tensor", "mma.sync"]),
        ("sm_80", True, ["read_long(b", "mma.sync"]),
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


@pytest.mark.parametrize("unit", mma.instructions(75), ids=lambda unit: unit.input.name)
def test_turings_smaller_instructions_add_up_to_the_whole(unit):
    """By PTX's layouts, in which lane 4 * i + j holds word j of a row i or i + 8 of A, B's transpose and the sums."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (16, unit.k)), rng.integers(-9, 9, (unit.k, 8))

    def held(matrix, layout, words):
        return matrix[tuple(np.moveaxis(layout, 2, 0))].reshape(8, 4, words, -1)

    def rows(lanes, chosen):
        return np.concatenate([lanes[:, :, k].reshape(8, -1) for k in chosen])

    left, right, sums = held(a, unit.a_layout, 4), held(b, unit.b_layout, 2), np.zeros((8, 4, 4), int)
    for piece in mma.pieces(unit, 75):
        x, y = rows(left, piece.a), rows(right, piece.b).T
        assert piece.shape == f"m{len(x)}n8k{len(y)}"
        sums[:, :, piece.sums] += np.concatenate((x @ y).reshape(-1, 8, 4, 2), axis=2)
    np.testing.assert_array_equal(sums, held(a @ b, unit.c_layout, 4)[..., 0])


def test_an_architecture_that_hiprtc_does_not_know_is_an_error_and_no_crash():
    known = required_compiler("rocm:gfx90a")
    assert known.compile(EMPTY).startswith(b"\x7fELF")
    with pytest.raises(CompileError):
        type(known)("gfx9999", 64).compile(EMPTY)


def test_code_for_another_wave_size_is_refused():
    known = required_compiler("rocm:gfx90a")
    with pytest.raises(CompileError, match="written for waves of 32, and hiprtc chose 64"):
        type(known)("gfx90a", 32).compile(EMPTY)


@pytest.mark.parametrize(("backend", "survives"), [("rocm", True), ("cuda", False)])
def test_an_fft_that_overwrites_its_input_gets_a_copy_on_rocm(backend, survives, monkeypatch):
    class Overwriting:
        def __init__(self, *args): ...

        def fft(self, x, out, direction):
            out[...] = np.fft.rfft(x)
            ctypes.memset(x.ctypes.data, 0, x.nbytes)

    cufft = SimpleNamespace(Plan1d=Overwriting, CUFFT_R2C=0, CUFFT_FORWARD=0, CuFFTError=ZeroDivisionError)
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(cufft=cufft))
    monkeypatch.setattr(ext.fft, "register", lambda name, capability: registered.append(capability))
    monkeypatch.setattr(ext, "implements", lambda *args, **options: id)
    monkeypatch.setattr(ext_cupy_engine, "when_declared", lambda *args: None)
    registered, data = [], np.arange(8, dtype="f")
    ext_cupy_engine.implement(backend)
    x = ext.asarray(data, device="cpu")
    monkeypatch.setattr(x.device.engine, "context", contextlib.nullcontext)
    spec = ext.fft.Spec("r2c", False, "backward", (0,), (8,), x.shape, x.dtype)
    found = registered[0].execute(x, spec, SimpleNamespace(device=Store()))
    np.testing.assert_allclose(found.numpy(), np.fft.rfft(data))
    assert np.array_equal(x.numpy(), data) == survives


RANGES = {(12, 1): (50, 90), (12, 9): (50, 121), (13, 0): (75, 121)}


@pytest.mark.parametrize(
    ("cuda", "capability", "versions", "cupy", "outcome"),
    [
        (13, 90, [(13, 0)], 13, (13, 0)),
        (13, 90, [(13, 0), (12, 9)], 13, (13, 0)),
        (14, 90, [(13, 0)], None, (13, 0)),
        (13, 90, [(12, 1)], 12, (12, 1)),
        (12, 90, [(13, 0), (12, 9)], 12, (12, 9)),
        (13, 70, [(13, 0), (12, 9)], 12, (12, 9)),
        (12, 90, [(13, 0)], 12, "NVRTC 13.0 is too new for the driver.*plugins/cuda12"),
        (12, 90, [(13, 0), (12, 9)], 13, "CuPy is built for CUDA 13.*plugins/cuda12"),
        (13, 61, [(13, 0)], 13, "CUDA 13 has dropped sm_61.*plugins/cuda12"),
        (13, 70, [(13, 0)], None, "sm_75 to sm_121, and not for sm_70.*plugins/cuda12"),
        (12, 120, [(12, 1)], 12, "not for sm_120.*--upgrade nvidia-cuda-nvrtc-cu12"),
        (12, 35, [(12, 9)], 12, "not for sm_35.*vulkan"),
        (11, 80, [(12, 9)], 12, "update it"),
        (13, 90, [], 13, "cannot be loaded.*plugins/cuda`"),
    ],
)
def test_the_probe_loads_the_nvrtc_that_suits_or_gives_the_remedy(
    cuda, capability, versions, cupy, outcome, monkeypatch
):
    loaded = []

    def load(among):
        if not among:
            raise OSError("it is absent")
        first, last = RANGES[among[0]]
        loaded.append(among[0])
        return SimpleNamespace(version=among[0], architectures=lambda: range(first, last + 1))

    monkeypatch.setattr(driver, "version", lambda: cuda)
    monkeypatch.setattr(driver, "gpus", lambda: [driver.Gpu("A GPU", capability, 0, 0)])
    monkeypatch.setattr(toolkit, "nvrtc", toolkit.nvrtc.__wrapped__)
    monkeypatch.setattr(toolkit, "_default", lambda: load(versions))
    monkeypatch.setattr(toolkit, "_wheel_12", lambda: load([each for each in versions if each[0] == 12]))
    monkeypatch.setattr(toolkit, "_is_installed", lambda name: name == f"cupy-cuda{cupy}x")
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__spec__=object()))
    if isinstance(outcome, str):
        with pytest.raises(BackendUnavailable, match=outcome):
            registry.backend("cuda").probe()
    else:
        assert len(registry.backend("cuda").probe()) == 1 and loaded == [outcome]


def test_nvrtc_lists_every_target():
    required_compiler("cuda:sm_90")
    assert {f"sm_{each}" for each in toolkit.nvrtc(90).architectures()} > registry.backend("cuda").targets().keys()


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
    unit = ext.device("cuda").properties.matrix[0]
    a, b = (np.random.default_rng(n).integers(-9, 9, (16, n)).astype(np.float16) for n in (16, 8))

    def held(matrix, layout):
        return np.ascontiguousarray(matrix[tuple(np.moveaxis(layout, 2, 0))])

    c = cupy.zeros((32, 4), np.float32)
    cupy.RawKernel(source, "mma")(
        (1,), (32,), (cupy.array(held(a, unit.a_layout)), cupy.array(held(b, unit.b_layout)), c)
    )
    np.testing.assert_array_equal(c.get(), held(a.astype(float) @ b, unit.c_layout))
