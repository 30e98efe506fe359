"""The torch backend, on each of PyTorch's devices that there is, and its mps engine on a stand-in."""

import asyncio
import gc
import importlib.util
import shutil
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ext
from ext import FloatTensor, QuantizedTensor, testing
from ext import lang as kl
from ext.backend.plugins import registry
from ext.errors import BackendUnavailable, CompileError, KindMismatch, OutOfMemory, ResourceLimit, Unsupported
from ext.testing.capabilities import NO_RECORDINGS, lacking

torch = pytest.importorskip("torch")
plugin = pytest.importorskip("ext_backend_torch")

PLACES = [place.name for place in plugin.discovery.places()]
CASES = {case.name: case for case in testing.cases()}
DATA = np.arange(12, dtype=np.float32).reshape(3, 4)

on_a_gpu = pytest.mark.skipif("cuda:0" not in PLACES, reason="it needs a GPU")


@pytest.fixture(params=range(len(PLACES)), ids=PLACES)
def device(request):
    return ext.device(f"torch:{request.param}")


@ext.extension("torch", autodiff=True)
class Ops:
    @staticmethod
    def apply(x: FloatTensor, function: object) -> FloatTensor: ...

    @staticmethod
    def codes(q: QuantizedTensor) -> ext.IntTensor: ...


@ext.extension("torch")
class Writes:
    @staticmethod
    def accumulate(x: ext.Mut[FloatTensor]) -> None: ...

    @staticmethod
    async def accumulate_later(x: ext.Mut[FloatTensor]) -> None: ...


ext.implements(Ops.apply, "torch")(lambda x, function: function(x))
ext.implements(Ops.codes, "torch")(lambda q: q.parts["values"].clone())
ext.backward(Ops.apply)(lambda grad, function: {"x": Ops.apply(grad, function)})


@ext.implements(Writes, "torch")
class _Writes:
    @staticmethod
    def accumulate(x):
        x.cumsum_(0)

    @staticmethod
    async def accumulate_later(x):
        await asyncio.sleep(0)
        x.cumsum_(0)


def conforms(name, device):
    status, detail = CASES[name].run(device)
    assert status == "passed", detail


def address(x):
    return ext.fft.Capability.array(x).data_ptr()


@pytest.mark.parametrize(
    "name",
    [
        "device.the_clock_counts_seconds",
        "transfers.every_dtype_survives_a_round_trip[bfloat16]",
        "transfers.views_read_back_at_any_offset_and_stride[uint8]",
        "transfers.an_upload_is_a_copy_taken_at_the_call",
        "transfers.threads_share_a_device",
        "memory.an_empty_tensor_can_be_bound",
        "memory.one_buffer_can_be_passed_twice",
        "ops.matmul_matches_numpy[bfloat16]",
        "ops.matmul_matches_numpy[complex64]",
        "fft.a_real_inverse_ignores_what_a_real_signal_cannot_have[12]",
        "fft.several_axes_of_any_strides_leave_the_input_alone",
        "limits.an_impossible_allocation_is_refused_and_the_device_goes_on",
        "leaks.device_memory_returns_without_the_cycle_collector",
    ],
)
def test_a_sample_of_the_conformance_suite_passes(name, device):
    conforms(name, device)


def test_the_host_device_lacks_only_recordings_beyond_what_cpu_lacks():
    device = ext.device("torch:0")
    assert lacking(device) == lacking(ext.device("cpu")) | {NO_RECORDINGS}


def test_listing_the_backend_does_not_import_pytorch_and_auto_never_takes_it():
    script = """
import sys, ext
assert ext.device("auto").backend != "torch"
assert next(status for status in ext.backends() if status.name == "torch").available
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert plugin.TorchBackend.priority is None


@pytest.mark.parametrize(("build", "owner"), [("cuda = '13.0'", "cuda"), ("cuda = None; hip = '7.0'", "rocm")])
def test_gpus_are_those_of_the_backend_that_pytorch_was_built_for(build, owner, tmp_path, monkeypatch):
    (backend,) = pytest.importorskip(f"ext_backend_{owner}").ext_backends()
    (tmp_path / "version.py").write_text(build)
    monkeypatch.setattr(torch.__spec__, "origin", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(registry, "_started", set())
    monkeypatch.setattr(type(backend), "probe", lambda self: ["one", "another"])
    assert plugin.discovery.places()[:3] == [("cpu", "cpu"), ("cuda:0", owner), ("cuda:1", owner)]


def test_a_device_says_which_of_pytorchs_it_is(device):
    assert device.engine.torch_device == torch.empty(1, device=PLACES[device.index]).device
    assert device.description == f"PyTorch on {device.engine.torch_device}"
    assert ext.device(f"libtorch:{device.index}") is device


def test_tensors_pass_in_and_out_of_an_implementation_with_no_copy(device):
    x, seen = ext.asarray(DATA, device=device), []

    def double(tensor):
        seen.extend([tensor, (tensor * 2)[1:].T])
        return seen[1]

    out = Ops.apply(x[:, 1::2], double)
    assert (seen[0].data_ptr(), seen[0].stride()) == (address(x) + 4, (4, 2))
    assert address(out) == seen[1].data_ptr()
    np.testing.assert_array_equal((out + 1).numpy(), DATA[1:, 1::2].T * 2 + 1)


def test_a_returned_view_is_known_to_be_the_arguments_memory(device):
    x = ext.asarray(DATA, device=device)
    out = Ops.apply(x, lambda tensor: tensor.T)
    x[...] = 0
    np.testing.assert_array_equal(out.numpy(), DATA.T)


def test_lazy_conjugates_and_negations_are_carried_out(device):
    data = (DATA + 1j * DATA).astype(np.complex64)
    x = ext.asarray(data, device=device)
    np.testing.assert_array_equal(Ops.apply(x, lambda z: z.clone().conj()).numpy(), data.conj())
    np.testing.assert_array_equal(Ops.apply(x, lambda z: z.clone().conj().imag).numpy(), -DATA)


def test_borrowed_memory_that_is_not_aligned_is_copied():
    tensor = torch.from_numpy(torch.arange(8.0).numpy()[1:])
    out = Ops.apply(ext.zeros(1, device="torch"), lambda x: tensor)
    assert (tensor.data_ptr() % 16, address(out) % 16, out.numpy().tolist()) == (4, 0, tensor.tolist())


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda x: x.numpy(), "PyTorch tensor"), (lambda x: x.to("meta"), "on cpu"), (lambda x: x.to_sparse(), "dense")],
)
def test_a_result_of_the_wrong_sort_is_refused(function, words):
    with pytest.raises(KindMismatch, match=words):
        Ops.apply(ext.asarray(DATA, device="torch"), function)


def test_running_out_of_memory_in_an_implementation_is_our_error(device):
    with pytest.raises(OutOfMemory):
        Ops.apply(ext.zeros(1, device=device), lambda x: x.new_empty(1 << 56))


def test_a_flipped_view_is_read_afresh_on_each_call_and_has_a_gradient(device):
    x = ext.asarray(DATA, device=device)
    flipped = x[::-1]
    np.testing.assert_array_equal(Ops.apply(flipped, torch.neg).numpy(), -DATA[::-1])
    x[...] = 1
    np.testing.assert_array_equal(Ops.apply(flipped, torch.neg).numpy(), -np.ones_like(DATA))
    w = x.track()
    gradient = ext.gradients(ext.sum(Ops.apply(w[::-1], torch.neg) * ext.asarray(DATA, device=device)))[w]
    np.testing.assert_array_equal(gradient.numpy(), -DATA[::-1])
    with pytest.raises(Unsupported, match="declined"):
        Ops.apply(flipped, lambda tensor: NotImplemented)


@pytest.mark.parametrize("write", [Writes.accumulate, lambda x: asyncio.run(Writes.accumulate_later(x))])
def test_a_write_to_a_flipped_view_reaches_its_tensor(write, device):
    x = ext.asarray(DATA, device=device)
    write(x[::-1])
    np.testing.assert_array_equal(x.numpy(), DATA[::-1].cumsum(0)[::-1])


def test_a_flipped_quantized_tensor_reaches_an_implementation(device):
    q = ext.quant.quantize(ext.asarray(np.tile(DATA, 8), device=device), "int8")
    np.testing.assert_array_equal(Ops.codes(q[::-1]).numpy(), q.values.numpy()[::-1])


def test_dlpack_shares_memory_both_ways_and_keeps_it_alive(device):
    if device.engine.dlpack_device is None:
        pytest.skip("mps memory has no address")
    theirs = torch.arange(8.0, device=device.engine.torch_device)
    storage, x = weakref.ref(theirs.untyped_storage()), ext.from_dlpack(theirs[1:], device=device)
    x += 1
    assert theirs.tolist() == [0, *range(2, 9)]
    assert torch.from_dlpack(x).data_ptr() == theirs[1:].data_ptr()
    native = ext.fft.Capability.array(x)
    del theirs, x
    gc.collect()
    assert storage() is not None
    del native
    assert storage() is None


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_product_is_pytorchs_only_while_that_keeps_float32(precision, device, monkeypatch, request):
    calls, matmul = [], torch.matmul
    monkeypatch.setattr(torch, "matmul", lambda *args, **options: calls.append(1) or matmul(*args, **options))
    for settings in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
        settings.fp32_precision = precision
    data = np.full((64, 64), 1 + 2**-14, np.float32)  # TF32 and bfloat16 would round it to 1
    with torch.autocast(device.engine.torch_device.type, torch.bfloat16):
        product = ext.asarray(data, device=device) @ ext.asarray(np.eye(64, dtype=np.float32), device=device)
    np.testing.assert_array_equal(product.numpy(), data)
    assert bool(calls) == (precision == "ieee" or PLACES[device.index] == "mps:0")


def test_a_product_of_halves_sums_in_float32(device):
    a = np.repeat(np.float16([[64, -64]]), 1 << 14, axis=1)  # any long run of these overflows float16
    a[0, -1] = -63
    product = ext.asarray(a, device=device) @ ext.asarray(np.ones((a.size, 8), np.float16), device=device)
    assert (product.dtype, product.numpy().tolist()) == (ext.float16, [[1] * 8])


def test_a_product_of_integers_wraps(device):
    x = ext.asarray(np.full((2, 2), 1 << 16 | 1, np.int32), device=device)
    assert (x @ x).numpy().tolist() == [[(1 << 18) + 2] * 2] * 2


@kl.kernel
def weigh(out: kl.Out, weights: tuple[int, ...]) -> None:
    for k, weight in enumerate(weights):
        out[k] = weight


@pytest.fixture
def reopen(monkeypatch):
    """Opens torch:0 afresh, with the engine that a function makes if one is given, for this test alone."""

    def opened(make=None):
        ext.device("torch").close()
        if make:
            monkeypatch.setattr(plugin.TorchBackend, "open", lambda self, index: make())
        return ext.device("torch")

    yield opened
    ext.device("torch").close()


def test_without_the_cpu_backend_kernels_are_interpreted(reopen, monkeypatch):
    ext.device("torch")
    monkeypatch.setattr(plugin.discovery, "installed", lambda package: False)
    with pytest.warns(UserWarning, match="install ext-backend-cpu"):
        device = reopen()
    assert device.engine.compiler.language == "ir"
    conforms("memory.one_buffer_can_be_passed_twice", device)


@on_a_gpu
def test_work_follows_pytorchs_current_stream():
    device, side = ext.device("torch:1"), torch.cuda.Stream()
    x = ext.zeros(1 << 20, device=device)
    (x + 1).numpy()
    with torch.cuda.stream(side):
        assert device.engine.stream() == side.cuda_stream
        torch.cuda._sleep(100_000_000)
        ext.fft.Capability.array(x, writable=True).fill_(2)
        assert Ops.apply(x + 1, torch.neg).numpy().max() == -3


@on_a_gpu
def test_another_stream_is_ordered_between_the_work_before_and_after():
    device, side = ext.device("torch:1"), torch.cuda.Stream()
    tensor = torch.ones(1 << 20, device="cuda:0")
    torch.cuda._sleep(100_000_000)
    tensor += 1
    with device.engine.use_stream(side.cuda_stream):
        assert torch.cuda.current_stream().cuda_stream == side.cuda_stream
        tensor *= 3
        torch.cuda._sleep(100_000_000)
        tensor += 1
    assert (tensor.min().item(), device.engine.stream()) == (7, 0)


class Shader:
    """A function from `torch.mps.compile_shader`, with its rules for arguments. It runs MSL as C++, on CPU tensors."""

    def __init__(self, function):
        self.function, self.max_threads_per_threadgroup = function, function.max_threads

    def __call__(self, *args, threads, group_size):
        bound = []
        for arg in args:
            if not isinstance(arg, torch.Tensor):
                assert isinstance(arg, list) and 0 < len(arg) * 8 <= 4096 and isinstance(arg[0], int)
                arg = torch.tensor(arg, dtype=torch.int64)
            bound.append(arg)
        assert len(bound) == len(self.function.slots) and bound[-1].nbytes >= self.function.parameter_bytes
        assert len(threads) == len(group_size) == 3 and not any(np.remainder(threads, group_size))
        groups = np.floor_divide(threads, group_size).tolist()
        assert self.function.run([arg.data_ptr() for arg in bound], groups, int(np.prod(group_size))) is None


@pytest.fixture(scope="module")
def msl():
    if not shutil.which("clang++-19"):
        pytest.skip("it needs clang++-19")
    spec = importlib.util.spec_from_file_location("msl", Path(__file__).with_name("metal_shim") / "msl.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def mps(msl, reopen, monkeypatch):
    from ext_backend_torch.mps import MpsEngine

    def compile_shader(source):
        function = msl.Function(source)
        return SimpleNamespace(**{function.name: Shader(function)})

    monkeypatch.setattr(torch.mps, "compile_shader", compile_shader)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    return reopen(lambda: MpsEngine(torch.device("cpu")))


@pytest.mark.parametrize(
    "name",
    [
        "transfers.views_read_back_at_any_offset_and_stride[float16]",
        "transfers.a_dtype_that_the_device_lacks_is_refused",
        "language.every_kind_of_scalar_arrives",
        "groups.ids_place_each_thread_in_its_group[3-5]",
    ],
)
def test_mps_conforms_on_a_stand_in(name, mps):
    conforms(name, mps)


def test_on_mps_parameters_over_4_kb_travel_in_a_tensor(mps):
    out = ext.empty(1100, dtype=ext.int32, device=mps)
    weigh.launch(out, list(range(1100)), threads=1)
    assert out.numpy().tolist() == list(range(1100))


def test_on_mps_what_pytorch_cannot_compile_or_dispatch_is_our_error(mps, monkeypatch):
    def refuse(source):
        raise SyntaxError("no such function")

    out = ext.empty(1, dtype=ext.int32, device=mps)
    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    with pytest.raises(CompileError, match=r"(?s)weigh.*no such function"):
        weigh.launch(out, [1], threads=1)
    library = SimpleNamespace(**{ext.compiler.ENTRY_POINT: SimpleNamespace(max_threads_per_threadgroup=32)})
    monkeypatch.setattr(torch.mps, "compile_shader", lambda source: library)
    with pytest.raises(ResourceLimit, match=r"64 threads.*32"):
        weigh.launch(out, [1], groups=1, group=64)


def test_mps_refuses_fast_maths(monkeypatch):
    from ext_backend_torch.mps import MpsEngine

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "1")
    with pytest.raises(BackendUnavailable, match="PYTORCH_MPS_FAST_MATH"):
        MpsEngine.open("mps:0")
