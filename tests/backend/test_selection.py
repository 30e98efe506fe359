import re
import sys
import tomllib
from types import SimpleNamespace

import pytest
from support import ROOT, required_device

import ext
from ext.backend import DeviceInfo, selection
from ext.backend.known import KNOWN, not_installed
from ext.errors import BackendMismatch, BackendUnavailable, InvalidArgument

PRIORITIES = {"cuda": 90, "metal": 80, "vulkan": 70, "wgpu": 60, "cpu": 40, "ndarray": 0, "meta": None}
HOST = {"cpu": [DeviceInfo("")], "ndarray": [DeviceInfo("", software=True)], "meta": [DeviceInfo("")]}
VULKAN, METAL, DX12, LAVAPIPE = (
    DeviceInfo("", "vulkan"),
    DeviceInfo("", "metal"),
    DeviceInfo("", "dx12"),
    DeviceInfo("", "vulkan", True),
)

# The installed backends and their devices; none means installed and unsupported.
MACHINES = {
    "linux": {"vulkan": [VULKAN], "wgpu": [VULKAN], "metal": []},
    "linux, no spirv plugin": {"wgpu": [VULKAN]},
    "linux, spirv unsupported": {"vulkan": [], "wgpu": [VULKAN]},
    "linux, nvidia": {"cuda": [DeviceInfo("")], "vulkan": [VULKAN]},
    "linux, software": {"vulkan": [LAVAPIPE], "wgpu": [LAVAPIPE], "cuda": []},
    "linux, hardware only through wgpu": {"vulkan": [LAVAPIPE], "wgpu": [VULKAN]},
    "mac": {"metal": [METAL], "wgpu": [METAL], "vulkan": []},
    "mac, no msl plugin": {"wgpu": [METAL]},
    "mac, msl unsupported": {"metal": [], "wgpu": [METAL]},
    "windows": {"wgpu": [VULKAN, DX12]},
    "bare": {},
}


def choose(machine, name="auto", api=None, compiler=None):
    devices = HOST | MACHINES[machine]

    def probe(key):
        if not devices.get(key):
            raise BackendUnavailable(f"{key}: {'it lacks support' if key in devices else 'install it'}")
        return devices[key]

    backends = {key: SimpleNamespace(language=KNOWN[key].language, priority=PRIORITIES[key]) for key in devices}
    platform = "metal" if machine.startswith("mac") else "vulkan"
    return "{}:{}".format(
        *next(selection.candidates(backends, probe, name=name, api=api, compiler=compiler, platform_api=platform))
    )


@pytest.mark.parametrize(
    ("machine", "asked", "expected"),
    [
        ("linux", {}, "vulkan:0"),
        ("linux", {"api": "vulkan"}, "vulkan:0"),
        ("linux, no spirv plugin", {}, "wgpu:0"),
        ("linux, spirv unsupported", {"api": "vulkan"}, "wgpu:0"),
        ("mac", {}, "metal:0"),
        ("mac", {"api": "metal"}, "metal:0"),
        ("mac, no msl plugin", {}, "wgpu:0"),
        ("mac, msl unsupported", {}, "wgpu:0"),
        ("linux, nvidia", {}, "cuda:0"),
        ("linux, nvidia", {"api": "vulkan"}, "vulkan:0"),
        ("linux, software", {}, "cpu:0"),
        ("linux, software", {"api": "vulkan"}, "vulkan:0"),
        ("linux, hardware only through wgpu", {"api": "vulkan"}, "wgpu:0"),
        ("linux", {"compiler": "spirv"}, "vulkan:0"),
        ("mac", {"compiler": "msl"}, "metal:0"),
        ("linux", {"compiler": "wgsl"}, "wgpu:0"),
        ("linux", {"api": "vulkan", "compiler": "wgsl"}, "wgpu:0"),
        ("mac", {"api": "metal", "compiler": "wgsl"}, "wgpu:0"),
        ("windows", {"api": "dx12"}, "wgpu:1"),
        ("windows", {"name": "wgpu", "api": "dx12"}, "wgpu:1"),
        ("bare", {}, "cpu:0"),
    ],
)
def test_the_rule_chooses(machine, asked, expected):
    assert choose(machine, **asked) == expected


@pytest.mark.parametrize(
    ("machine", "asked", "error", "message"),
    [
        ("mac, msl unsupported", {"name": "metal"}, BackendUnavailable, "lacks support"),
        ("linux, spirv unsupported", {"name": "vulkan"}, BackendUnavailable, "lacks support"),
        ("mac, msl unsupported", {"api": "metal"}, BackendUnavailable, "lacks support.*compiler='wgsl'"),
        ("mac, no msl plugin", {"api": "metal"}, BackendUnavailable, "install it"),
        ("mac, msl unsupported", {"compiler": "msl"}, BackendUnavailable, "lacks support"),
        ("linux, spirv unsupported", {"compiler": "spirv"}, BackendUnavailable, "lacks support"),
        ("linux, no spirv plugin", {"compiler": "spirv"}, BackendUnavailable, "install it"),
        ("linux", {"api": "metal", "compiler": "wgsl"}, BackendUnavailable, "no working metal device"),
        ("bare", {"api": "vulkan"}, BackendUnavailable, "install ext-backend-wgpu"),
        ("linux", {"compiler": "msl"}, BackendMismatch, "needs the metal API, and this is the vulkan API"),
        ("mac", {"compiler": "spirv"}, BackendMismatch, "needs the vulkan API, and this is the metal API"),
        ("windows", {"api": "dx12", "compiler": "spirv"}, BackendMismatch, "vulkan API, and this is the dx12 API"),
        ("mac", {"api": "vulkan", "compiler": "msl"}, BackendMismatch, "metal API, and this is the vulkan API"),
        ("linux", {"name": "vulkan", "api": "metal"}, BackendMismatch, "vulkan API, and this is the metal API"),
        ("linux", {"name": "cpu", "compiler": "wgsl"}, BackendMismatch, "does not compile 'wgsl'"),
        ("linux", {"api": "glide"}, InvalidArgument, "vulkan, metal"),
        ("linux", {"compiler": "cobol"}, InvalidArgument, "wgsl"),
    ],
)
def test_the_rule_refuses_and_never_falls_back(machine, asked, error, message):
    with pytest.raises(error, match=message):
        choose(machine, **asked)


def test_one_device_is_one_object_under_every_name():
    assert ext.device() is ext.device("cpu") is ext.device("flex:0") is ext.device("auto", compiler="llvm")


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ("cpu:7", BackendUnavailable, "no device cpu:7"),
        ("cdua", BackendUnavailable, "did you mean 'cuda'"),
        *(
            (spec, InvalidArgument, "cannot read")
            for spec in ("", "cpu:", "cpu:-1", "cpu:x", "auto:1", "cpu:0:0", ":0")
        ),
        (0, InvalidArgument, "expected names"),
    ],
)
def test_a_bad_device_is_an_error_and_never_device_0(spec, error, message):
    with pytest.raises(error, match=message):
        ext.device(spec)


@pytest.mark.skipif(sys.platform != "linux", reason="it expects Vulkan to be the platform's API")
def test_the_rule_reaches_the_real_plugins():
    vulkan, wgpu = required_device("vulkan"), required_device("wgpu")
    assert ext.device("auto", api="vulkan") is ext.device("auto", compiler="spirv") is vulkan
    assert ext.device("auto", api="vulkan", compiler="wgsl") is ext.device("webgpu") is wgpu
    with pytest.raises(BackendMismatch, match="metal API, and this is the vulkan API"):
        ext.device("auto", compiler="msl")
    with pytest.raises(BackendUnavailable, match="only on macOS"):
        ext.device("auto", api="metal")


@pytest.mark.parametrize("name", KNOWN)
def test_an_install_hint_names_the_folder_of_each_package_that_no_index_has(name):
    folders = re.search(r"`pip install (.*)`", not_installed(name))[1].split()
    projects = [tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"] for folder in folders]
    needed = set(re.findall(r"'(ext-[a-z-]+)", str([each["dependencies"] for each in projects])))
    assert {each["name"] for each in projects} == needed | {KNOWN[name].distribution}
