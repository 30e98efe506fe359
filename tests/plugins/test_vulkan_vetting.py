"""Cooperative matrices are used only where a matmul on them is right and faster, or the driver is NVIDIA's."""

import pytest
from support import require

from ext.compiler import walk
from ext.errors import DeviceError
from ext_backend_vulkan import discovery, vetting
from ext_backend_vulkan.adapter import Adapter
from ext_backend_vulkan.engine import VulkanEngine


@pytest.fixture
def offered(monkeypatch, tmp_path):
    """Opens the device, and tells whether it offers cooperative matrices."""
    monkeypatch.setenv("EXT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Adapter, "verified", False)
    monkeypatch.setattr(vetting, "_SIDE", 256)
    require(discovery.usable_adapters()[0].properties.matrix, "it needs cooperative matrices")

    def opened():
        engine = discovery.start(0)
        engine.close()
        return bool(engine.properties.matrix)

    return opened


@pytest.mark.parametrize("fault", ["wrong", "lost"])
def test_matrices_that_fail_are_not_used(offered, monkeypatch, fault):
    load = VulkanEngine.load

    def faulty(engine, kernel, code):
        if any(node.op in ("matrix_add", "mma") for node in walk(kernel.body)) and kernel.name != "matrix_layouts":
            if fault == "lost":
                raise DeviceError("the device was lost")
            engine.launch = lambda launch: None
        return load(engine, kernel, code)

    monkeypatch.setattr(VulkanEngine, "load", faulty)
    assert not offered()


@pytest.mark.parametrize("faster", [True, False])
def test_hardware_must_be_faster_with_them_and_is_timed_once(offered, monkeypatch, faster):
    monkeypatch.setattr(discovery.usable_adapters()[0], "software", False)
    monkeypatch.setattr(vetting, "_seconds", lambda a, b: 1 if bool(a.device.properties.matrix) == faster else 2)
    assert offered() == faster
    monkeypatch.delattr(vetting, "_passes")
    assert offered() == faster


def test_nvidias_driver_is_not_tried(offered, monkeypatch):
    monkeypatch.setattr(Adapter, "verified", True)
    monkeypatch.delattr(vetting, "_passes")
    assert offered()
