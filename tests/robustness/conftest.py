import os
import sys
from pathlib import Path

import pytest
from support import required_device, run

import ext

ON_A_GPU = [status.name for status in ext.backends() if status.available and status.name in ("cuda", "rocm", "metal")]


@pytest.fixture(params=["ndarray", "cpu", "wgpu", "vulkan", "opencl", *ON_A_GPU])
def backend(request):
    required_device(request.param)
    return request.param


@pytest.fixture
def scenario():
    """Runs a function of `scenarios.py` in a new process, which must end in time, silently and with status 0."""

    def start(name, *args, **env):
        if not hasattr(os, "fork"):
            pytest.skip("needs POSIX")
        env = {"EXT_NUM_THREADS": 2, "OPENBLAS_NUM_THREADS": 1, **env}  # idle threads spin
        done = run(sys.executable, Path(__file__).with_name("scenarios.py"), name, *args, env=env, timeout=240)
        assert done.stderr == ""

    return start
