"""What is particular to the opencl backend: its dialects, its caches, lazy allocation and PoCL's quirks."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
import pytest
from support import run

import ext
from ext import lang as kl
from ext.errors import CompileError, ResourceLimit
from ext.lang.aot import specialised
from ext.lang.launching import Grid
from ext_backend_opencl import devices, pocl
from ext_backend_opencl.building import DeviceCompiler
from ext_backend_opencl.compiler import TARGETS
from ext_backend_opencl.engine import OpenCLEngine

SOFTMAX = """
import ext
x = ext.asarray([[1.0, 1.0]], device="opencl")
assert ext.nn.softmax(x + x).numpy().tolist() == [[0.5, 0.5]]
"""


def python(script: str, **environment: object) -> subprocess.CompletedProcess[str]:
    return run(sys.executable, "-c", script, env=environment)


@pytest.fixture
def processor() -> ext.Device:
    """PoCL's device."""
    platforms = [device.platform.name for device in devices.usable()]
    return ext.device(f"opencl:{platforms.index(pocl.PLATFORM)}")


@pytest.fixture
def engine(processor: ext.Device) -> Iterator[OpenCLEngine]:
    """An engine that nothing else uses."""
    made = OpenCLEngine(devices.usable()[processor.index])
    yield made
    made.close()


@kl.kernel
def everything(halves: kl.InOut, totals: kl.InOut, counts: kl.InOut) -> None:
    i, held = kl.global_id(), kl.shared(1, ext.float32)
    piece = kl.load(halves, i * 8, width=8)
    kl.atomic_add(held, 0, kl.group_max(max(piece)))
    kl.barrier()
    kl.atomic_add(totals, 0, held[0])
    kl.atomic_compare_exchange(counts, 0, kl.popcount(counts[1]), kl.clz(counts[2]))
    kl.store(halves, i * 8, kl.exp(piece))


def ir_of_everything(properties: Any) -> Any:
    args = [ext.empty(512, dtype=dtype, device="meta") for dtype in (ext.float16, ext.float64, ext.int64)]
    return specialised(everything, args, Grid((1,), (64,)), properties)


def test_importing_the_plugin_loads_no_driver_and_no_printer() -> None:
    python("import sys, ext_backend_opencl; assert not {'pyopencl', 'ext.compiler.printer'} & set(sys.modules)")


def test_with_no_platform_the_error_names_the_remedy(tmp_path: Path) -> None:
    script = "import ext; print({status.name: status.reason for status in ext.backends()}['opencl'])"
    assert "pocl-opencl-icd" in python(script, OCL_ICD_VENDORS=tmp_path).stdout


@pytest.mark.parametrize(
    ("target", "flags", "mark"),
    [
        ("generic", "--target=spir64", "vload_half"),
        ("intel", "--target=spir64 -cl-no-stdinc -include opencl-c.h", "intel_reqd_sub_group_size(16)"),
        ("nvidia", "--target=nvptx64-nvidia-nvcl -Xclang -cl-ext=+all", "shfl.sync"),
    ],
)
def test_each_dialect_is_valid_opencl_c(target: str, flags: str, mark: str) -> None:
    compiler = TARGETS[target]()
    source = compiler.source(ir_of_everything(compiler.properties))
    assert mark in source and "any_uint4" in source
    command = ["clang-19", "-x", "cl", "-cl-std=CL1.2", "-fsyntax-only", *flags.split(), "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@kl.kernel
def weigh(out: kl.Out, weights: tuple[int, ...]) -> None:
    for k, weight in enumerate(weights):
        out[k] = weight


def test_parameters_that_do_not_fit_the_arguments_travel_in_a_buffer(processor: ext.Device) -> None:
    outs = [ext.empty(300, dtype=ext.int32, device=processor) for _ in range(3)]
    kernel = specialised(weigh, [outs[0], [0] * 300], Grid((1,), None), processor.properties)
    assert processor.engine.compiler and processor.engine.compiler.transfer(kernel) == "uniform"
    for start, out in enumerate(outs):
        weigh.launch(out, list(range(start, start + 300)), threads=1)
    for start, out in enumerate(outs):
        assert out.numpy().tolist() == list(range(start, start + 300))


def test_memory_beyond_the_devices_is_refused_when_it_is_allocated(engine: OpenCLEngine) -> None:
    size, held = engine.properties.max_buffer_bytes, []
    with pytest.raises(MemoryError):
        for _ in range(64):
            held.append(engine.allocate(size))
    held.clear()
    engine.trim()
    assert engine.bytes_in_use() == 0
    engine.allocate(size)


@kl.kernel
def hoard(out: kl.Out, words: kl.Const[int]) -> None:
    held = kl.local(words, ext.int32)
    held[kl.local_id()] = kl.local_id()
    kl.barrier()
    out[kl.local_id()] = held[out.shape[0] - 1]


def test_local_arrays_that_would_overflow_a_processors_stack_are_refused(processor: ext.Device) -> None:
    out = ext.empty(128, dtype=ext.int32, device=processor)
    hoard.launch(out, 4096, groups=1, group=128)
    assert out.numpy().tolist() == [0] * 127 + [127]
    with pytest.raises(ResourceLimit, match="16777216 bytes of local arrays in a group"):
        hoard.launch(out, 4096, groups=1, group=1024)


def test_the_short_header_for_pocl_declares_what_the_printer_calls(processor: ext.Device) -> None:
    device = devices.usable()[processor.index]
    source = TARGETS["generic"]().source(ir_of_everything(processor.properties))
    text, flags = next(pocl.builds(source, device.driver_version))
    cl._cl._Program(cl.Context([device]), text)._build(f"-w{flags}".encode())


def test_a_failed_build_is_a_compile_error_with_the_log(engine: OpenCLEngine) -> None:
    with pytest.raises(CompileError, match=r"(?s)everything.*nonsense"):
        engine.load(ir_of_everything(engine.properties), b"nonsense")


def test_a_binary_loads_in_another_context_and_a_refused_one_is_rebuilt(
    processor: ext.Device, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(pocl, "PLATFORM", None)  # so that PoCL takes the path of every other driver
    device = devices.usable()[processor.index]
    first, second = (DeviceCompiler(cl.Context([device]), device) for _ in range(2))
    out = ext.empty(1, dtype=ext.int32, device="meta")
    kernel = specialised(weigh, [out, [0]], Grid((1,), None), first.properties)
    code = first.compile(kernel)
    assert second.entry_point(kernel, b"stale").num_args == 2
    monkeypatch.setattr(second, "source", None)
    assert second.entry_point(kernel, code).num_args == 2


def test_a_second_process_compiles_nothing(tmp_path: Path) -> None:
    folders = {"EXT_CACHE_DIR": tmp_path / "ext", "POCL_CACHE_DIR": tmp_path / "pocl"}
    assert python(SOFTMAX, **folders).stderr == ""
    built = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")}
    log = python(SOFTMAX, EXT_DEBUG=1, **folders).stderr
    assert "loaded from the disk cache" in log and "compiled" not in log
    assert built == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")}


def test_a_home_folder_that_cannot_be_written_does_no_harm(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    python(SOFTMAX, XDG_CACHE_HOME=tmp_path / "file", POCL_CACHE_DIR=tmp_path)


def test_exit_is_silent_with_work_still_queued(tmp_path: Path) -> None:
    script = "import ext; x = ext.asarray([1.0], device='opencl'); y = [ext.tanh(x) for _ in range(99)]"
    assert python(script, POCL_CACHE_DIR=tmp_path).stderr == ""


def test_a_long_run_of_launches_and_uploads_stays_in_order(processor: ext.Device) -> None:
    total = ext.asarray(np.zeros(4, np.int32), device=processor)
    for step in range(5000):
        total = total + ext.asarray(np.full(4, step, np.int32), device=processor)
    assert total.numpy().tolist() == [4999 * 2500] * 4
