"""The conformance suite, on every backend that can run here."""

import functools
import os
import re
import subprocess

import pytest
from support import recent_spirv_tools, required_device

import ext
from ext import testing

WITHOUT_A_GPU = ["ndarray", "cpu", "wgpu", "vulkan", "opencl"]
ON_A_GPU = [status.name for status in ext.backends() if status.available and status.name in ("cuda", "rocm", "metal")]

# PoCL takes seconds over each matrix product.
SLOW_ON_OPENCL = re.compile(r"matmul_matches_numpy\[(?!float16)|\[matmul]|complex_gradients|a_scheme_rounds.*fp")
OPTIMISED_WHOLE = "ops.matmul_matches_numpy[float32]"


def marks(backend, case):
    return pytest.mark.slow if backend == "opencl" and SLOW_ON_OPENCL.search(case.name) else ()


def loaded_by(engine, monkeypatch):
    """A list that collects the code that an engine loads."""
    found, load = [], engine.load
    monkeypatch.setattr(engine, "load", lambda kernel, code: found.append(code) or load(kernel, code))
    return found


@functools.cache
def validator():
    return recent_spirv_tools() / "spirv-val"


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(backend, case, id=f"{backend}-{case.name}", marks=marks(backend, case))
        for backend in WITHOUT_A_GPU + ON_A_GPU
        for case in testing.cases()
    ],
)
def test_the_backend_conforms(backend, case, monkeypatch):
    device = required_device(backend)
    if backend == "opencl" and case.name != OPTIMISED_WHOLE:
        # PoCL's optimiser doubles the suite's time, nearly all of it on a few long kernels.
        monkeypatch.setattr("ext_backend_opencl.pocl._LONGEST_OPTIMISED", 20_000)
    modules = loaded_by(device.engine, monkeypatch) if backend == "vulkan" and os.environ.get("CI") else []
    status, detail = case.run(device)
    for code in modules:  # lavapipe runs ill-typed SPIR-V
        done = subprocess.run([validator(), "--target-env", "vulkan1.2", "-"], input=code, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
    if status == "skipped":
        pytest.skip(detail)
    assert status == "passed", detail


@pytest.mark.parametrize("backend", WITHOUT_A_GPU + ON_A_GPU)
def test_no_primitive_is_missing(backend):
    assert testing.missing_primitives(required_device(backend)) == []
