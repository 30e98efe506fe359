"""The conformance suite, on every backend that can run here."""

import pytest
from support import required_device

import ext
from ext import testing

WITHOUT_A_GPU = ["ndarray", "cpu", "wgpu", "vulkan", "opencl"]
ON_A_GPU = [status.name for status in ext.backends() if status.available and status.name in ("cuda", "rocm", "metal")]
CASES = testing.cases()


@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
@pytest.mark.parametrize("backend", WITHOUT_A_GPU + ON_A_GPU)
def test_the_backend_conforms(backend, case):
    status, detail = case.run(required_device(backend))
    if status == "skipped":
        pytest.skip(detail)
    assert status == "passed", detail


@pytest.mark.parametrize("backend", WITHOUT_A_GPU + ON_A_GPU)
def test_no_primitive_is_missing(backend):
    assert testing.missing_primitives(required_device(backend)) == []
