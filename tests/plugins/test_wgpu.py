"""The wgpu backend's engine and its choice of adapters."""

from __future__ import annotations

import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from support import python

import ext
from ext import lang as kl
from ext.backend import DeviceInfo
from ext.backend.work import Cost
from ext.errors import BackendUnavailable, CompileError, DeviceError, OutOfMemory
from ext_backend_wgpu import discovery, software_gl, trials
from ext_backend_wgpu.adapters import Adapter, lib
from ext_backend_wgpu.compiler import WgslCompiler
from ext_backend_wgpu.dialect import HARDWARE_EXP
from ext_backend_wgpu.engine import WgpuEngine
from ext_backend_wgpu.gpu import Gpu
from ext_backend_wgpu.queue import Queue


@pytest.fixture(scope="module")
def adapter() -> Adapter:
    return discovery.usable_adapters()[0]


@pytest.fixture
def queue(adapter: Adapter) -> Queue:
    return Queue(Gpu(adapter))


@pytest.fixture
def device(queue: Queue) -> Iterator[ext.Device]:
    """A device of the test's own. Its parameters travel in the uniform buffer."""
    engine = WgpuEngine(queue, WgslCompiler.named("webgpu"))
    yield ext.Device("wgpu", 0, queue.gpu.adapter.info, engine)
    engine.close()


def count_calls(monkeypatch: pytest.MonkeyPatch, owner: object, name: str) -> list[None]:
    calls: list[None] = []
    method = getattr(owner, name)

    def counted(*args: Any) -> Any:
        calls.append(None)
        return method(*args)

    monkeypatch.setattr(owner, name, counted)
    return calls


def run_python(script: str) -> subprocess.CompletedProcess[str]:
    # Without this variable Mesa's window-system layer complains on every start.
    environment = {"XDG_RUNTIME_DIR": tempfile.gettempdir(), **os.environ}
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)


@kl.kernel
def accumulate(x: kl.In, total: kl.InOut, weight: int) -> None:
    i = kl.global_id()
    total[i] = total[i] * 3 + x[i] * weight


def test_importing_the_plugin_or_using_a_target_starts_no_driver() -> None:
    script = "import sys, ext_backend_wgpu as p; [t() for t in p.WgpuBackend().targets().values()]"
    assert run_python(script + "; sys.exit('wgpu' in sys.modules)").returncode == 0


def test_a_missing_package_is_reported_with_the_remedy() -> None:
    done = run_python("import sys, ext; sys.modules['wgpu'] = None; ext.device('wgpu')")
    assert "BackendUnavailable" in done.stderr and "pip install" in done.stderr


def test_a_process_may_fork_and_exit_with_work_queued() -> None:
    done = run_python(
        "import atexit, os, ext\n"
        "x = ext.ones(1 << 22, device='wgpu')\n"
        "for _ in range(10): x = x + x\n"
        # A driver's own exit handlers do not survive a fork, so the child runs only Python's.
        "if not os.fork(): del x; atexit._run_exitfuncs(); os._exit(0)\n"
        "assert os.wait()[1] == 0\n"
        "x = x + x"
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_adapters_name_their_api_and_hardware_comes_first() -> None:
    infos = [adapter.info for adapter in discovery.usable_adapters()]
    assert {info.api for info in infos} <= {"vulkan", "metal", "dx12", "opengl"}
    assert infos == sorted(infos, key=lambda info: info.software)
    assert ext.device("auto", api=infos[0].api, compiler="wgsl") is ext.device("webgpu")


def test_an_opengl_that_is_of_no_use_is_never_loaded() -> None:
    if software_gl.flaws() is None:
        pytest.skip("this machine has a GPU, or an OpenGL that works")
    python(
        """
        import ctypes, pathlib, ext
        ext.backends()
        assert not hasattr(ctypes.CDLL(None), "LLVMContextCreate")  # it would crash a later `import triton`
        assert "libEGL" not in pathlib.Path("/proc/self/maps").read_text()
        """
    )


@pytest.mark.parametrize("known", [None, ["llvmpipe, is flawed"]])
def test_opengl_is_searched_unless_its_flaws_are_known(known: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    searched = []
    monkeypatch.setattr(software_gl, "flaws", lambda: known)
    monkeypatch.setattr(discovery, "adapters", lambda keep, primary, opengl: searched.append(opengl) or [])
    with pytest.raises(BackendUnavailable, match="is flawed" if known else "found no adapter"):
        discovery.usable_adapters()
    assert searched == [not known]


def test_a_driver_that_cuts_loops_short_is_refused(
    adapter: Adapter, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    monkeypatch.setenv("EXT_CACHE_DIR", str(tmp_path))
    software = adapter._replace(info=adapter.info._replace(software=True))
    monkeypatch.setattr(discovery, "adapters", lambda keep, **apis: list(filter(keep, [software])))
    monkeypatch.setattr(trials, "_LOOP", trials._LOOP.replace("data[0]", "min(data[0], 65535u)"))
    with pytest.raises(BackendUnavailable, match=r"cuts long loops short.*lavapipe"):
        discovery.usable_adapters()


def test_an_opengl_without_compute_shaders_is_refused(adapter: Adapter, monkeypatch: pytest.MonkeyPatch) -> None:
    info = DeviceInfo("NVIDIA H200/PCIe/SSE2, 3.3.0 NVIDIA 580.178.04, through opengl", "opengl")
    monkeypatch.setattr(discovery, "adapters", lambda keep, **apis: list(filter(keep, [adapter._replace(info=info)])))
    with pytest.raises(BackendUnavailable, match="compute shaders"):
        discovery.usable_adapters()


def test_a_submission_ends_before_it_holds_too_much_work(
    device: Any, queue: Queue, monkeypatch: pytest.MonkeyPatch
) -> None:
    x = ext.zeros(8, device=device)
    device.synchronize()
    monkeypatch.setattr("ext_backend_wgpu.queue._WORTH_STARTING", 1 << 40)
    monkeypatch.setattr(Cost, "work", lambda cost, launch: device.engine._budget // 4)
    submissions = count_calls(monkeypatch, queue, "_send")
    for _ in range(10):
        x = x + 1
    assert len(submissions) == 2 and x.numpy()[0] == 10


def test_a_short_form_is_used_only_if_its_trial_is_accurate(queue: Queue, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(trials, "HARDWARE_EXP", HARDWARE_EXP.replace("r + 0.5f", "0.5f"))
    assert "exp.float32" not in trials.accurate_instructions(queue)
    queue.close()


def test_integers_are_reduced_by_shuffles_which_nvidia_compiles_rightly(
    device: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    @kl.kernel
    def spread(x: kl.In, out: kl.Out) -> None:
        own = x[kl.global_id()]
        out[kl.global_id()] = kl.group_max(own) - kl.group_min(own) + kl.group_sum(own)

    sources, load = [], device.engine.load
    monkeypatch.setattr(device.engine, "load", lambda kernel, code: sources.append(code) or load(kernel, code))
    x = ext.arange(64, dtype=ext.int32, device=device)
    spread.launch(x, out := ext.empty_like(x), groups=1, group=64)
    assert out.tolist() == [63 + 2016] * 64
    assert not any(name in sources[-1] for name in (b"subgroupMax", b"subgroupMin", b"subgroupAdd"))


def test_subgroups_are_used_only_where_their_size_is_fixed(adapter: Adapter, queue: Queue) -> None:
    assert (trials.subgroup_size(queue) > 1) == adapter.fixed_subgroups
    queue.gpu.adapter = adapter._replace(fixed_subgroups=False)
    assert trials.subgroup_size(queue) == 1
    queue.close()


@pytest.mark.parametrize(
    ("features", "wide"), [((), set()), (("float64",), set()), (("int64",), {ext.int64, ext.uint64})]
)
def test_a_64_bit_dtype_needs_the_adapters_feature(
    adapter: Adapter, features: tuple[str, ...], wide: set[ext.DType]
) -> None:
    engine = discovery.start(adapter._replace(features={name: adapter.features[name] for name in features}))
    assert engine.properties.dtypes & {ext.int64, ext.uint64, ext.float64, ext.complex128} == wide
    assert not engine.properties.atomics_64
    engine.close()


def test_writes_and_launches_keep_their_order(device: ext.Device) -> None:
    x, total = (ext.asarray(np.zeros(5, np.int32), device=device) for _ in range(2))
    expected = np.zeros(5, np.int32)
    for step in range(400):
        if step % 150 == 0:
            data = np.arange(5, dtype=np.int32) + step
            device.engine.write(x._storage.buffer, data.view(np.uint8))
        accumulate.launch(x, total, step, threads=5)
        expected = expected * 3 + data * step
    np.testing.assert_array_equal(total.numpy(), expected)


def test_small_launches_share_submissions_and_bind_groups(
    device: ext.Device, queue: Queue, monkeypatch: pytest.MonkeyPatch
) -> None:
    x = ext.ones(8, device=device)
    submissions, groups = count_calls(monkeypatch, queue, "_finish"), count_calls(monkeypatch, queue.gpu, "bind")
    for _ in range(300):
        x = x + 1
    assert x.numpy()[0] == 301
    assert len(submissions) < 10 and len(groups) < 10


def test_large_work_starts_at_once_and_then_in_growing_batches(queue: Queue, monkeypatch: pytest.MonkeyPatch) -> None:
    program = queue.gpu.program("idle", b"@compute @workgroup_size(256) fn main() {}", (), None)
    submissions = count_calls(monkeypatch, queue, "_finish")
    for module in ("ext.backend.work", "ext_backend_wgpu.queue"):  # a launch takes 10 us, and a submission 100
        monkeypatch.setattr(f"{module}.perf_counter", lambda: 1e-5 * launched + 1e-4 * len(submissions))
    for launches, expected in ((1, 1), (100, 4), (1, 1)):
        submissions.clear()
        for launched in range(launches):  # noqa: B007
            queue.make_room(1, 1 << 40)
            queue.dispatch(program, [], b"", (4096, 1, 1), 256)
        assert len(submissions) == expected
        queue.wait()
    queue.close()


def test_a_cached_bind_group_keeps_no_buffer_in_use_and_trimming_drops_it(device: ext.Device, queue: Queue) -> None:
    x = ext.ones(1 << 16, device=device)
    before = device.engine.bytes_in_use()
    y = (x + x) * 2
    del x
    device.engine.trim()  # releases memory that the open pass uses
    assert device.engine.bytes_in_use() == before
    assert not queue._bind_groups
    assert (y.numpy() == 4).all()


def test_a_buffer_that_dies_in_a_cycle_is_released_only_when_the_pool_drops_it(
    device: ext.Device, queue: Queue
) -> None:
    cycle: list[Any] = [device.engine.allocate(256)]
    cycle.append(cycle)
    raw = cycle[0].memory.raw
    del cycle
    gc.collect()
    assert raw not in [dropped for _, dropped in queue.gpu._dropped]
    device.engine._pool.trim()
    assert raw in [dropped for _, dropped in queue.gpu._dropped]


@pytest.mark.parametrize(("offset", "nbytes"), [(0, 1), (1, 2), (3, 2), (5, 1022), (1026, 1)])
def test_any_range_of_bytes_can_be_read_in_pieces(
    queue: Queue, device: ext.Device, monkeypatch: pytest.MonkeyPatch, offset: int, nbytes: int
) -> None:
    monkeypatch.setattr("ext_backend_wgpu.queue._PIECE_BYTES", 256)
    data = np.random.default_rng(0).integers(0, 256, 1027, np.uint8)
    buffer = device.engine.allocate(data.size)
    device.engine.write(buffer, data)
    np.testing.assert_array_equal(device.engine.read(buffer, offset, nbytes), data[offset : offset + nbytes])


def test_a_shader_that_wgpu_rejects_is_a_compile_error_and_the_device_goes_on(device: ext.Device, queue: Queue) -> None:
    with pytest.raises(CompileError, match="could not compile broken"):
        queue.gpu.program("broken", b"fn main( {", (), None)
    assert float(ext.ones((), device=device) + 1) == 2


def test_the_drivers_lack_of_memory_is_a_memory_error(device: ext.Device, queue: Queue) -> None:
    queue.gpu._reports.append((lib.WGPUErrorType_OutOfMemory, "not enough memory left"))
    with pytest.raises(OutOfMemory):
        device.engine.allocate(1 << 20)
    assert device.engine.bytes_in_use() == 0


def test_invalid_commands_are_never_submitted_and_end_the_device(device: ext.Device, queue: Queue) -> None:
    x = ext.ones(4, device=device)
    program = queue.gpu.program("idle", b"@compute @workgroup_size(1) fn main() {}", (), None)
    queue.dispatch(program, [], b"", (1, 1 << 31, 0), 1)
    with pytest.raises(DeviceError, match="record its commands"):
        device.synchronize()
    with pytest.raises(DeviceError, match="dropped"):
        x.numpy()


def test_a_lost_device_raises_instead_of_ending_the_process(device: ext.Device, queue: Queue) -> None:
    x = ext.ones(4, device=device)
    device.synchronize()
    lib.wgpuDeviceDestroy(queue.gpu.device)
    for _ in range(2):
        with pytest.raises(DeviceError):
            (x + x).numpy()


def test_a_closed_device_can_be_opened_again_while_its_tensors_remain() -> None:
    done = run_python(
        "import ext\n"
        "for turn in range(3):\n"
        "    x = ext.ones(9, device='wgpu') * turn\n"
        "    assert float(ext.sum(x)) == 9 * turn\n"
        "    x.device.close()"
    )
    assert (done.returncode, done.stderr) == (0, "")
