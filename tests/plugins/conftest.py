"""Outside CI, the tests of a plugin whose software driver or tools are missing are skipped, without importing them."""

import os
import shutil
from fnmatch import fnmatch

import pytest

import ext


def _runs_on(backend, driver):
    try:
        return driver in ext.device(backend).description
    except ext.errors.BackendUnavailable:
        return False


_NEEDS = {
    "test_wgpu*.py": ("lavapipe", lambda: _runs_on("wgpu", "llvmpipe")),
    "test_vulkan*.py": (
        "lavapipe and spirv-tools",
        lambda: _runs_on("vulkan", "llvmpipe") and shutil.which("spirv-val"),
    ),
    "test_opencl.py": (
        "PoCL and clang-19",
        lambda: _runs_on("opencl", "Portable Computing") and shutil.which("clang-19"),
    ),
    "test_metal.py": ("clang++-19", lambda: shutil.which("clang++-19")),
}


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip(self.reason, allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    for pattern, (what, present) in _NEEDS.items():
        if fnmatch(module_path.name, pattern) and not os.environ.get("CI") and not present():
            module = _Skipped.from_parent(parent, path=module_path)
            module.reason = f"it needs {what}"
            return module
    return None
