"""Which devices `auto` takes on trust, what the trial kernels catch, and how long their verdict lasts."""

import attrs
import pytest
from support import required_device

import ext
from ext.backend import DeviceInfo, trust
from ext.backend.plugins import registry
from ext.compiler import walk
from ext.ops.trial import trial_failure
from ext.reference import ndarray
from ext.reference.ndarray import ListingCompiler, NdarrayEngine

PROPERTIES = attrs.evolve(ndarray.PROPERTIES, intrinsics=frozenset())


class NarrowerThanItSays(NdarrayEngine):
    def launch(self, launch):
        lanes = 16 if launch.program.name == "_subgroups" else 32
        NdarrayEngine(ListingCompiler(attrs.evolve(PROPERTIES, subgroup_size=lanes))).launch(launch)


class SkipsMatrices(NdarrayEngine):
    def launch(self, launch):
        if any(node.op == "matrix_add" for node in walk(launch.program.body)):
            launch.buffers[-1][:] = 0
        else:
            super().launch(launch)


def simulated(engine, description="a GPU, driver 1"):
    return ext.Device("rocm", 0, DeviceInfo(description), engine(ListingCompiler(PROPERTIES)))


@pytest.mark.parametrize(("engine", "part"), [(NarrowerThanItSays, "subgroups"), (SkipsMatrices, "matrix")])
def test_the_trial_names_what_is_wrong(engine, part):
    assert part in trial_failure(simulated(engine))


def test_a_verdict_lasts_until_the_driver_changes_or_the_doctor_renews_it(monkeypatch, tmp_path):
    monkeypatch.setenv("EXT_CACHE_DIR", str(tmp_path))
    registry.load()
    verdicts = ["wrong", None, MemoryError, None]

    def trial(device):
        if verdicts[0] is MemoryError:
            raise verdicts.pop(0)
        return verdicts.pop(0)

    monkeypatch.setattr(trust.trial, "failure", trial)
    old, new = simulated(NdarrayEngine), simulated(NdarrayEngine, "a GPU, driver 2")
    assert [trust.objection(old) for _ in range(2)] == ["wrong", "wrong; `ext doctor` tries again"]
    assert trust.run_trial(old) is trust.objection(old) is None
    with pytest.raises(MemoryError):
        trust.objection(new)
    assert trust.objection(new) is trust.objection(new) is None and not verdicts


@pytest.mark.parametrize("name", ["vulkan", "wgpu", "opencl"])
def test_only_nvidias_driver_is_spared_the_trial(name):
    device = required_device(name)
    nvidias = "NVIDIA" in device.description and "Mesa" not in device.description and device.api in (None, "vulkan")
    assert registry.backend(name).is_verified(0) == nvidias
    assert trial_failure(device) is None


def test_cuda_is_never_tried(monkeypatch):
    monkeypatch.setattr(trust.trial, "failure", lambda device: "wrong")
    registry.load()
    assert (
        trust.objection(ext.Device("cuda", 0, DeviceInfo("NVIDIA H200"), NdarrayEngine(ListingCompiler(PROPERTIES))))
        is None
    )
