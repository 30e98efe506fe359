"""The vulkan backend under Khronos's validators.

On lavapipe ill-typed SPIR-V runs, and a missing barrier changes nothing, so right answers prove too little.
The layer is chosen when the process first starts Vulkan, so each test runs this file as a program.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest
from plugins import test_vulkan_blocks as blocks
from support import ROOT, recent_spirv_tools

import ext
from ext import lang as kl
from ext import testing
from ext.testing import capabilities
from ext_backend_vulkan import cooperative, emitter, layouts, stream
from ext_backend_vulkan.adapter import Adapter
from ext_backend_vulkan.driver import ffi, lib, listed

LAYER = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": os.pathsep.join(
        [
            "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
            "VALIDATION_CHECK_ENABLE_SYNCHRONIZATION_VALIDATION_QUEUE_SUBMIT",
        ]
    ),
    # The layer remembers the modules that it has passed, and the driver looks for a display without this.
    "VK_LAYER_DISABLES": "VK_VALIDATION_FEATURE_DISABLE_SHADER_VALIDATION_CACHE_EXT",
    "NODEVICE_SELECT": "1",
    "GALLIVM_PERF": "nopt",  # the layer sees the same calls, and lavapipe compiles sooner
}


def validated(folder: Path, variant: str, *words: str) -> str:
    """All that is printed by the cases whose names have one of `words`. Their modules go into `folder`."""
    done = subprocess.run(
        [sys.executable, __file__, str(folder), variant, *words],
        env=os.environ
        | LAYER
        | {"EXT_CACHE_BYTES": "0", "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def objections(folder: Path) -> list[str]:
    """What spirv-val says of the modules in a folder."""
    modules = sorted(folder.glob("*.spv"))
    assert modules
    command = [recent_spirv_tools() / "spirv-val" if _layer_knows_cooperative_matrices() else "spirv-val"]
    command += ["--target-env", "vulkan1.2"]
    runs = (subprocess.run([*command, path], capture_output=True, text=True, check=False) for path in modules)
    return [f"{run.args[-1]}: {run.stderr}" for run in runs if run.returncode or run.stderr]


QUICK = {"transfers", "language", "numbers", "memory", "groups", "tiles", "replay"}


@pytest.mark.parametrize(
    "areas",
    [pytest.param(QUICK, id="some"), pytest.param({"device", "corners", "limits"}, id="more", marks=pytest.mark.slow)],
)
def test_the_suite_draws_no_message_from_the_layer_or_from_spirv_val(tmp_path: Path, areas: set[str]) -> None:
    """`tests/test_conformance.py` gives spirv-val the modules of every area."""
    assert validated(tmp_path, "as it is", *(f"{area}." for area in areas)) == ""
    assert objections(tmp_path) == []


def test_a_device_with_no_optional_feature_is_asked_for_none(tmp_path: Path) -> None:
    cases = ("strided_views", "lane_by_lane", "atomics", "shared_memory_in_a_loop", "subgroup_op", "lacks")
    assert validated(tmp_path, "no features", *cases) == ""
    assert objections(tmp_path) == []


def test_a_required_subgroup_size_is_asked_for_correctly(tmp_path: Path) -> None:
    assert validated(tmp_path, "required size", "subgroup_op", "the_largest_group") == ""


@pytest.mark.parametrize(
    "variant",
    [
        "few blocks on registers",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("all blocks", "all blocks on registers")),
    ],
)
def test_block_kernels_are_right_and_draw_no_message(tmp_path: Path, variant: str) -> None:
    assert validated(tmp_path, variant) == ""
    assert objections(tmp_path) == []


@pytest.mark.parametrize("fault", ["no barriers", "no barriers between batches"])
def test_the_layer_reports_a_missing_barrier(tmp_path: Path, fault: str) -> None:
    assert "SYNC-HAZARD" in validated(tmp_path, fault, "one_buffer_can_be_passed_twice")


def test_recordings_draw_no_message_unless_they_lack_barriers(tmp_path: Path) -> None:
    sound, _, faulty = validated(tmp_path, "recordings").partition("with no barriers")
    assert sound == ""
    assert "SYNC-HAZARD" in faulty and "Validation Error: [ VUID" not in faulty


def test_both_validators_report_an_ill_typed_instruction(tmp_path: Path) -> None:
    assert "FAdd" in validated(tmp_path, "ill-typed")
    assert any("FAdd" in text for text in objections(tmp_path))


def _layer_knows_cooperative_matrices() -> bool:
    layers = listed(lib.vkEnumerateInstanceLayerProperties)
    layer = next(each for each in layers if ffi.string(each.layerName).decode() == LAYER["VK_INSTANCE_LAYERS"])
    return bool(layer.specVersion >= 1 << 22 | 3 << 12 | 256)


def _alter(variant: str) -> None:
    patch = pytest.MonkeyPatch()
    if not _layer_knows_cooperative_matrices():  # Debian 12's does not, nor does its spirv-val
        offers = Adapter._offers
        patch.setattr(Adapter, "_offers", lambda self, name: name != cooperative.EXTENSION and offers(self, name))
        pinned = capabilities.expected_skips
        patch.setattr(capabilities, "expected_skips", lambda device: pinned(device) | {capabilities.NO_MATRIX})
    if variant == "no features":
        patch.setattr(Adapter, "has", lambda self, *features: False)
        patch.setattr(Adapter, "_subgroup_size", 1)
        patch.setattr(capabilities, "expected_skips", lambda device: None)
    elif variant == "required size":
        patch.setattr(Adapter, "required_subgroup_size", property(lambda self: self._subgroup_size))
    elif variant.endswith("on registers"):
        patch.setattr(layouts, "_paired", blocks.rotated)
    elif variant == "no barriers between batches":
        patch.setattr(stream, "_BATCH_COMMANDS", 1)
        patch.setattr(stream, "_BATCHES", 16)


@kl.kernel
def _add(x: kl.In, out: kl.Out, terms: tuple[int, ...]) -> None:
    out[kl.global_id()] = x[kl.global_id()] + sum(terms)


def _replay(device: ext.Device) -> Any:
    """Drops one recording under queued work, and returns another.

    Each launch reads what the last one wrote, since the layer lets two dispatches write to one buffer unordered.
    """
    a, b, given = (ext.zeros(4, dtype=ext.int32, device=device) for _ in range(3))

    def step(x: Any) -> None:
        chain = [a, b, a, b, x, a, b, a, b, a]
        for source, target, count in zip(chain, chain[1:], [2, 70, 70] * 3):
            _add.launch(source, target, [1] * count, threads=4)

    for _ in range(2):
        jitted = ext.jit(step)
        for _ in range(25):
            jitted(given)
    assert a.numpy()[0] == 50 * 426
    return jitted


def _main(folder: str, variant: str, *words: str) -> None:
    _alter(variant)
    device = ext.device("vulkan")
    engine: Any = device.engine
    load = engine.load

    def keep(kernel: Any, code: bytes) -> Any:
        Path(folder, f"{hashlib.sha256(code).hexdigest()[:16]}.spv").write_bytes(code)
        return load(kernel, code)

    engine.load = keep
    if variant.startswith("no barriers"):
        engine._stream._barrier = lambda *args: None
    if variant == "ill-typed":
        emitter._INSTRUCTIONS["add"] = ("FAdd",) * 4
        with suppress(ext.errors.CompileError):
            ext.asarray([1, 2], dtype=ext.int32, device=device) + 1
    if variant == "recordings":
        alive = [_replay(device)]
        print("with no barriers", flush=True)
        engine._stream.separate = lambda commands: None
        alive.append(_replay(device))
    if variant.startswith("few blocks"):
        blocks.check_kernel(device, "float16", "attention", subgroups=2, **blocks.SMALL["attention"])
    if variant.startswith("all blocks"):
        for dtype in ("float16", "float32")[: 1 if variant.endswith("on registers") else 2]:
            blocks.check_attention(device, dtype)
            for name in blocks.SHAPES:
                blocks.check_kernel(device, dtype, name)
    for case in testing.cases():
        if any(word in case.name for word in words):
            status, detail = case.run(device)
            if status == "failed":
                print(case.name, detail)
    device.close()  # the layer now reports every object that is left


if __name__ == "__main__":
    _main(*sys.argv[1:])
