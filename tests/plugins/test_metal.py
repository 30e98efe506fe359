"""The metal backend's real engine and real MSL, on the stand-ins in `metal_shim`.

The stand-in for `Metal` must not leak into other tests, so each of these runs in a process of its own.
"""

from __future__ import annotations

import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import ext
from ext import lang as kl
from ext.errors import BackendUnavailable, CompileError, DeviceError, OutOfMemory, ResourceLimit, Unsupported
from ext.testing.suite import AREAS

SHIM = Path(__file__).with_name("metal_shim")


def python(*arguments: str) -> str:
    """The output of a process that finds the stand-ins. It must succeed, and keep stderr silent."""
    path = os.pathsep.join(filter(None, [str(SHIM), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def on_stand_in(test: Callable[[Any], None]) -> Callable[[], None]:
    """Run a test in its own process, and give it the `Metal` module."""
    if __name__ == "__main__" and sys.argv[1] == test.__name__:
        test(importlib.import_module("Metal"))
        print("ran")

    def run() -> None:
        assert python(__file__, test.__name__) == "ran\n"

    functools.update_wrapper(run, test)
    del run.__wrapped__  # type: ignore[attr-defined]  # pytest would take `metal` for a fixture
    return run


@pytest.mark.parametrize(
    "area", [pytest.param(area, marks=[pytest.mark.slow] * (area in ("arrays", "gradients", "ops"))) for area in AREAS]
)
def test_the_conformance_suite_passes_on_apple_silicon(area: str) -> None:
    python("-m", "ext", "check", "metal:0", "-k", f"{area}.")


def test_private_memory_and_subgroups_of_one_pass_on_a_discrete_gpu() -> None:
    words = ("transfers.", "groups.subgroup_operations", "any_size[float32-200]")
    python("-m", "ext", "check", "metal:1", *(f"-k{word}" for word in words))


@pytest.mark.skipif(sys.platform == "darwin", reason="it is about other systems")
def test_off_macos_the_backend_says_why_it_is_unavailable() -> None:
    with pytest.raises(BackendUnavailable, match="only on macOS"):
        ext.device("metal")


def test_importing_the_plugin_loads_no_driver_and_no_printer() -> None:
    python("-c", "import sys, ext_backend_metal; assert not {'Metal', 'ext.compiler.printer'} & {*sys.modules}")


@kl.kernel
def weigh(out: kl.Out, weights: tuple[int, ...]) -> None:
    for k, weight in enumerate(weights):
        out[k] = weight


@kl.kernel
def count_lanes(out: kl.Out) -> None:
    out[kl.global_id()] = kl.subgroup_sum(1)


@kl.kernel
def add_all(xs: tuple[kl.In, ...], out: kl.Out) -> None:
    out[0] = sum(x[0] for x in xs)


def integers(size: int) -> ext.DispatchTensor:
    return ext.asarray(np.ones(size, np.int32), device="metal")


@on_stand_in
def test_the_device_reports_what_msl_can_reach(metal: Any) -> None:
    device = ext.device("auto", api="metal")
    assert (device.name, device.api) == ("metal:0", "metal")
    assert {(each.m, each.n, each.k, each.c_layout) for each in device.properties.matrix} == {(8, 8, 8, None)}
    assert not ext.device("metal:1").properties.matrix
    with pytest.raises(Unsupported, match="float64"):
        ext.asarray(np.zeros(1), device=device)


@on_stand_in
def test_a_gpu_that_is_too_old_is_named(metal: Any) -> None:
    metal._devices[:] = [metal.MTLDevice("an antique", set(), 32)]
    with pytest.raises(BackendUnavailable, match="an antique"):
        ext.device("metal")


@on_stand_in
def test_fast_maths_is_off_before_macos_15_too(metal: Any) -> None:
    metal.MTLCompileOptions._has_math_mode = False
    assert (integers(1) + 1).item() == 2


@on_stand_in
def test_thirty_buffers_fit_beside_the_parameters(metal: Any) -> None:
    out = integers(1)
    add_all.launch([integers(1) for _ in range(29)], out, threads=1)
    assert out.item() == 29
    with pytest.raises(ResourceLimit, match=r"31 buffers.*30"):
        add_all.launch([integers(1) for _ in range(30)], out, threads=1)


@on_stand_in
def test_parameters_over_4_kb_travel_in_a_buffer(metal: Any) -> None:
    outs = [integers(1100) for _ in range(2)]
    for start, out in enumerate(outs):
        weigh.launch(out, list(range(start, start + 1100)), threads=1)
    for start, out in enumerate(outs):
        assert out.numpy().tolist() == list(range(start, start + 1100))


@on_stand_in
def test_each_pipelines_own_limits_are_checked(metal: Any) -> None:
    metal._devices[0]._pipeline_threads = 384
    with pytest.raises(ResourceLimit, match=r"512 threads.*384"):
        count_lanes.launch(integers(512), groups=1, group=512)
    metal._devices[0]._width = 16
    with pytest.raises(Unsupported, match=r"32.*16"):
        count_lanes.launch(integers(64), groups=1, group=64)
    assert (integers(1) + 1).item() == 2


@on_stand_in
def test_launches_and_uploads_share_command_buffers(metal: Any) -> None:
    total = integers(8)
    for _ in range(5000):
        total = total + integers(8)
    assert total.numpy().tolist() == [5001] * 8
    assert metal._devices[0]._commits < 200


@on_stand_in
def test_an_upload_of_odd_size_leaves_the_next_bytes_alone(metal: Any) -> None:
    for name in ("metal:0", "metal:1"):
        engine = ext.device(name).engine
        buffer = engine.allocate(8)
        engine.write(buffer, np.full(8, 1, np.uint8))
        engine.write(buffer, np.full(5, 2, np.uint8))
        assert engine.read(buffer, 3, 4).tolist() == [2, 2, 1, 1]


@on_stand_in
def test_a_failed_command_buffer_is_raised_once(metal: Any) -> None:
    for code, kind in ((1, DeviceError), (metal.MTLCommandBufferErrorOutOfMemory, OutOfMemory)):
        metal._devices[0]._next_error = metal.NSError("GPU Hang Error", code)
        with pytest.raises(kind, match="GPU Hang Error"):
            (integers(1) + 1).numpy()
        assert (integers(1) + 1).item() == 2


@on_stand_in
def test_memory_beyond_the_working_set_is_refused_until_some_is_freed(metal: Any) -> None:
    metal._devices[0]._working_set = 16 << 20
    held = integers(3 << 20)
    with pytest.raises(OutOfMemory):
        integers(2 << 20)
    del held
    integers(2 << 20)


@on_stand_in
def test_closing_and_exiting_end_the_open_encoder(metal: Any) -> None:
    (integers(1) + 1).device.close()
    integers(1) + 1


@on_stand_in
def test_the_shim_refuses_what_metal_would(metal: Any) -> None:
    engine = ext.device("metal").engine
    kernel = importlib.import_module("ext.compiler").Kernel("sample", (), (), (), None, ext.int32, [])
    template = (
        "#include <metal_stdlib>\nusing namespace metal;\n"
        "kernel void ext_kernel(device int* out [[buffer(0)]], const device int* x [[buffer(1)]]) {\n"
        "  threadgroup int held[4];\n  BODY;\n}"
    )
    engine.load(kernel, template.replace("BODY", "out[0] = held[x[0]]").encode())
    for body in (
        "double wide = 0",
        "long long wide = 0",
        "out[0] = 1.5 * x[0]",
        "int* pointer = nullptr",
        "device int* pointer = held",
        "*reinterpret_cast<device int*>(held + 1) = 0",
        "x[0] = 0",
        "out[0] = as_type<int>(1L)",
        "out[0] = erf(1.0f)",
        "atomic_fetch_add_explicit(out, 1, memory_order_relaxed)",
        "atomic_fetch_add_explicit(reinterpret_cast<device atomic_long*>(out), 1, memory_order_relaxed)",
    ):
        with pytest.raises(CompileError, match="sample"):
            engine.load(kernel, template.replace("BODY", body).encode())


@on_stand_in
def test_the_shim_shows_a_missing_barrier(metal: Any) -> None:
    from ext.testing import cases
    from ext_backend_metal.printer import Printer

    os.environ["EXT_CACHE_BYTES"] = "0"
    Printer.templates = {**Printer.templates, "barrier": ""}
    case = next(case for case in cases() if "tiled_matrix_product" in case.name)
    assert "CheckFailed" in case.run(ext.device("metal")).detail
