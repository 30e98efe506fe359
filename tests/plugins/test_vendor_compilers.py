"""Every area of the conformance suite compiles for cuda and rocm, with an architecture's own properties.

No GPU is needed, and no result is checked: the cases run on a device that only notes their kernels.
"""

import copy
import sys
from types import SimpleNamespace

import pytest
from support import LIBRARY_AREAS, conformance_areas, required_compiler, target

import ext
from ext import testing
from ext.backend import DeviceInfo
from ext.compiler import ENTRY_POINT, opcodes, serial, walk
from ext.errors import CompileError
from ext.reference.ndarray import ListingCompiler, NdarrayEngine
from ext.testing import capabilities
from ext.testing.suite import AREAS

# Each target, and a GPU that has it. A vendor's first target compiles every kernel.
GPUS = {
    "cuda:sm_90": "NVIDIA H100",
    "cuda:sm_80": "NVIDIA A100",
    "cuda:sm_75": "Tesla T4",
    "rocm:gfx942": "AMD Instinct MI300X (gfx942)",
    "rocm:gfx90a": "AMD Instinct MI250X (gfx90a)",
    "rocm:gfx1100": "AMD Radeon RX 7900 XTX (gfx1100)",
}
# The others compile only some areas. sm_75 differs in its tensor cores, and in how it takes a minimum or a maximum.
AREAS_OF = {
    "cuda:sm_80": AREAS.keys() - LIBRARY_AREAS | {"quantized", "layers"},
    "cuda:sm_75": {"numbers", "groups", "tiles", "blocks"},
    "rocm:gfx90a": AREAS.keys() - LIBRARY_AREAS,
    "rocm:gfx1100": AREAS.keys() - LIBRARY_AREAS | {"quantized", "layers"},
}
OF_THE_ENGINE = {capabilities.NO_EVENTS, capabilities.NO_RECORDINGS, capabilities.NO_MEMORY_COUNT}


class Recorder(NdarrayEngine):
    """Notes kernels. Its memory stays at zero, unless it is told to interpret them."""

    def __init__(self, properties):
        super().__init__(ListingCompiler(properties))
        self.kernels, self.interprets = {}, False

    def allocate(self, nbytes):
        buffer = super().allocate(nbytes)
        buffer[: 1 << 26] = 0
        return buffer

    def load(self, kernel, code):
        self.kernels[id(kernel)] = kernel
        return kernel

    def launch(self, launch):
        self.kernels[id(launch.program)] = launch.program
        if self.interprets:
            super().launch(launch)


def recorder(name):
    # Named as a backend with no implementations of its own, so that every op comes down to its kernel.
    return ext.Device("opencl", 0, DeviceInfo("a recorder"), Recorder(target(name).properties))


def may_lack(name):
    gpu = SimpleNamespace(backend=name.partition(":")[0], description=GPUS[name])
    return capabilities.expected_skips(gpu) | OF_THE_ENGINE


def kernels_of(area, device, expected_skips):
    """The kernels of an area's cases, by digest."""
    engine, cases = device.engine, [case for case in testing.cases() if case.area == area]
    engine.kernels.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capabilities, "expected_skips", lambda device: expected_skips)
        # A case must go on past its first wrong result, to reach its later kernels.
        for module in [each for name, each in sys.modules.items() if name.startswith("ext.testing.")]:
            for check in {"assert_close", "require"} & vars(module).keys():
                patch.setattr(module, check, lambda *args, **kwargs: None)
        for case in cases:
            if case.run(device).status == "failed":  # it needs real values, such as an index to refuse
                with pytest.MonkeyPatch.context() as inner:
                    inner.setattr(engine, "interprets", True)
                    status, detail = case.run(device)
                assert status != "failed", f"{case.name}: {detail}"
    return {serial.digest(kernel): kernel for kernel in engine.kernels.values()}


def depends_on_the_architecture(kernel):
    special = opcodes.INTRINSICS | opcodes.SUBGROUP | {"atomic"}
    return any(node.op in special for node in walk(kernel.body))


def compile_together(compiler, kernels):
    """Compile kernels as one translation unit, which takes a fraction of the time that they take one by one."""
    sources = {compiler.source(kernel): kernel.name for kernel in kernels}
    entries = [f"entry_{n}_" for n in range(len(sources))]
    unit = "".join(
        f'namespace of_{entry} {{\n#line 1 "{name}"\n{source.replace(ENTRY_POINT, entry)}\n}}\n'
        for entry, (source, name) in zip(entries, sources.items())
    )
    whole = copy.copy(compiler)
    whole.source = lambda kernel: unit
    code = whole.compile(kernels[0])
    assert code.startswith(b"\x7fELF") and [entry for entry in entries if entry.encode() not in code] == []


@pytest.fixture(scope="module")
def targets():
    """For each target: its recorder, and the digests that this process has compiled for it."""
    return {name: (recorder(name), set()) for name in GPUS}


@pytest.mark.parametrize("area", conformance_areas("language"))
@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_an_areas_kernels_compile(vendor, area, targets):
    names = [name for name in GPUS if name.startswith(vendor)]
    for name in (name for name in names if area in AREAS_OF.get(name, AREAS)):
        compiler, (device, compiled) = required_compiler(name), targets[name]
        kernels = kernels_of(area, device, may_lack(name))
        assert kernels
        shared = targets[names[0]][1] if name != "cuda:sm_75" else ()
        new = {
            digest: kernel
            for digest, kernel in kernels.items()
            if digest not in compiled and (digest not in shared or depends_on_the_architecture(kernel))
        }
        if new:
            compile_together(compiler, list(new.values()))
        compiled.update(new)


@pytest.mark.parametrize("name", GPUS)
def test_a_target_has_lost_no_capability(name):
    assert capabilities.lacking(recorder(name)) - may_lack(name) == set()


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("cuda:sm_90", ["wgmma.mma_async", "cp.async.bulk.tensor", "cp.async.cg", "mma.sync"]),
        ("cuda:sm_80", ["cp.async.cg", "ldmatrix", "mma.sync"]),
        ("cuda:sm_75", ["ldmatrix", "mma.sync.aligned.m16n8k8"]),
        ("rocm:gfx942", ["__builtin_amdgcn_mfma"]),
        ("rocm:gfx90a", ["__builtin_amdgcn_mfma"]),
        ("rocm:gfx1100", ["__builtin_amdgcn_wmma"]),
    ],
)
@pytest.mark.parametrize("area", ["tiles", "blocks"])
@pytest.mark.slow
def test_the_suite_reaches_a_targets_own_instructions(name, instructions, area, targets):
    kernels = kernels_of(area, targets[name][0], may_lack(name)).values()
    compiler = target(name)
    sources = [compiler.source(kernel) for kernel in kernels if depends_on_the_architecture(kernel)]
    assert [each for each in instructions if not any(each in source for source in sources)] == []


@pytest.mark.parametrize("name", ["cuda:sm_80", "rocm:gfx90a"])
def test_one_bad_kernel_fails_its_whole_unit_by_name(name, targets):
    compiler = copy.copy(required_compiler(name))
    first, *_, last = kernels_of("limits", targets[name][0], may_lack(name)).values()
    sound = compiler.source
    compiler.source = lambda kernel: sound(kernel).replace("threadIdx", "threadIdy" if kernel is last else "threadIdx")
    with pytest.raises(CompileError, match=rf"{last.name}[(:]\d+.*threadIdy"):
        compile_together(compiler, [first, last])
