"""The registry's fork guard, with stand-ins for the drivers."""

import pytest
from support import install_plugin, python

PRELUDE = """
import os, sys, ext

def in_child(function):
    if not (child := os.fork()):
        function()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def barred(name):
    try:
        ext.device(name)
    except ext.errors.BackendUnavailable as error:
        assert "spawn" in str(error), error
    else:
        raise AssertionError(name)
"""
DRIVER = """
from ext.backend import Backend, DeviceInfo, hookimpl
from ext.reference import ndarray
EXT_CONTRACT = 1

class Driver(Backend):
    name = __name__.removeprefix("plugin_")
    def probe(self): return [DeviceInfo("a stand-in")]
    def open(self, index): return ndarray.ext_backends()[0].open(0)

@hookimpl
def ext_backends(): return [Driver()]
"""
TORCH = """
from ext.backend.plugins import registry
import ext_backend_cuda

parent = os.getpid()
def probe(self):
    if os.getpid() != parent:
        os._exit(9)
    return [ext.backend.DeviceInfo("a stand-in")]
type(*ext_backend_cuda.ext_backends()).probe = probe
"""


def test_a_backend_that_only_the_child_loads_is_barred_too(tmp_path):
    for name in ("first", "second"):
        install_plugin(tmp_path, name, DRIVER)
    python(PRELUDE + "ext.device('first'); in_child(lambda: barred('second'))", env={"PYTHONPATH": tmp_path})


@pytest.mark.parametrize(
    "steps",
    [
        "assert len(registry.probe('torch')) == 2; in_child(lambda: (barred('cuda'), barred('torch:1')))",
        "registry.probe('cuda'); in_child(lambda: sys.exit(len(registry.probe('torch')) != 1))",
    ],
    ids=["in the parent", "in the child"],
)
def test_torch_looks_for_gpus_behind_the_guard(steps, tmp_path):
    pytest.importorskip("ext_backend_torch"), pytest.importorskip("ext_backend_cuda")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("cuda = '13.0'")
    python(PRELUDE + TORCH + steps, env={"PYTHONPATH": tmp_path})
