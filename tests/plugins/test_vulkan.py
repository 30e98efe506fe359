"""What is particular to the vulkan backend: its modules, its memory, its stream and its refusals."""

from __future__ import annotations

import gc
import itertools
import subprocess
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import attrs
import numpy as np
import pytest
from support import run

import ext
from ext import lang as kl
from ext.backend import Launch
from ext.backend.plugins import registry
from ext.backend.work import Cost
from ext.errors import BackendUnavailable, DeviceError, OutOfMemory, ResourceLimit
from ext.lang import aot
from ext.lang.launching import Grid
from ext_backend_vulkan import adapter, discovery, stream
from ext_backend_vulkan.compiler import SpirvCompiler
from ext_backend_vulkan.driver import lib, vk
from ext_backend_vulkan.engine import VulkanEngine
from ext_backend_vulkan.memory import Block

TARGETS = registry.backend("vulkan").targets()


@pytest.fixture
def device(monkeypatch: pytest.MonkeyPatch) -> Iterator[Any]:
    """A device with an engine of its own, so that tensors of other tests outlive this one."""
    chosen = discovery.usable_adapters()[0]
    opened = ext.Device("vulkan", 0, registry.probe("vulkan")[0], VulkanEngine(chosen))
    yield opened
    monkeypatch.undo()
    opened.engine.close()


def blank(shape: Any, dtype: ext.DType = ext.float32) -> ext.DispatchTensor:
    return ext.empty(shape, dtype=dtype, device="meta")


def specialised(compiler: Any, kernel: Any, *args: Any) -> Any:
    return aot.specialised(kernel, args, Grid((4,), (64,)), compiler.properties)


def python(code: str, **variables: str) -> str:
    done = run(sys.executable, "-c", code, env=variables)
    return done.stdout + done.stderr


@kl.kernel
def _everything(x: kl.In, flags: kl.InOut, out: kl.InOut, totals: kl.InOut, turns: int) -> None:
    i = kl.global_id()
    piece = kl.load(x, i * 8, -np.inf, width=8)
    own, cells = kl.local(4, ext.int8), kl.shared(2, ext.float32)
    for turn in range(turns):
        own[turn] = kl.clz(i) + kl.popcount(turn)
        if flags[turn]:
            break
        piece = kl.sqrt(piece) / kl.exp(piece)
    kl.atomic_max(cells, 0, kl.where(kl.isnan(piece[0]), np.nan, -0.0))
    kl.atomic_add(cells, 0, 1e-40)
    kl.store(out, i * 8, piece + kl.group_sum(max(piece)))
    flags[i] = own[i & 3] < 0
    kl.atomic_add(totals, 0, cells[0])


@kl.kernel
def _count(totals: kl.InOut) -> None:
    kl.atomic_add(totals, 0, 1.0)


@kl.kernel
def _weigh(out: kl.InOut, weights: tuple[int, ...]) -> None:
    out[kl.global_id()] += sum(weight * (k + 1) for k, weight in enumerate(weights))


def _examples(compiler: Any) -> list[Any]:
    halves = blank(4096, ext.float16)
    return [
        specialised(compiler, _everything, halves, blank(9, ext.bool), halves, blank(2), 3),
        specialised(compiler, _count, blank(2)),
        specialised(compiler, _weigh, blank(9, ext.int32), [1] * 70),
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_the_listing_assembles_to_the_module_which_is_valid(target: str, tmp_path: Path) -> None:
    compiler, path = TARGETS[target](), tmp_path / "module.spv"
    for kernel in _examples(compiler):
        command = ["spirv-as", "--target-env", "vulkan1.2", "-o", str(path), "-"]
        subprocess.run(command, input=compiler.source(kernel), text=True, check=True)
        assert path.read_bytes()[12:] == compiler.compile(kernel)[12:]  # past the generator's number
        subprocess.run(["spirv-val", "--target-env", "vulkan1.2", path], check=True)


def test_a_module_asks_only_for_what_its_target_has() -> None:
    def capabilities(compiler: Any) -> set[str]:
        lines = (line.split() for kernel in _examples(compiler) for line in compiler.source(kernel).split("\n"))
        return {words[1] for words in lines if words[:1] == ["OpCapability"]}

    assert capabilities(TARGETS["baseline"]()) == {"Shader"}
    assert capabilities(TARGETS["desktop"]()) >= {
        "AtomicFloat32AddEXT",
        "GroupNonUniformShuffle",
        "RoundingModeRTE",
        "SignedZeroInfNanPreserve",
        "StorageBuffer8BitAccess",
    }


@kl.kernel
def _normalise(x: kl.In, out: kl.InOut, read_back: kl.Const[bool]) -> None:
    piece = kl.load(x, kl.global_id() * 4, width=4)
    if read_back:
        out[kl.global_id()] = 1
    kl.store(out, kl.global_id() * 4, piece * kl.group_sum(sum(piece)))


def test_aligned_vectors_move_as_sixteen_bytes_and_buffers_stay_cached_unless_a_barrier_orders_them() -> None:
    compiler = TARGETS["desktop"]()
    plain, ordered = (
        compiler.source(specialised(compiler, _normalise, blank(1024), blank(1024), flag)) for flag in (False, True)
    )
    assert "OpLoad %i32x4" in plain and "Coherent" not in plain and "Aliased" not in plain
    assert "%b1_f32 Coherent" in ordered and "%b1_i32x4 Aliased" in ordered


def test_no_two_buffers_share_a_block_type() -> None:
    compiler = TARGETS["desktop"]()
    for kernel in _examples(compiler):
        lines = [line.split() for line in compiler.source(kernel).split("\n")]
        types = [words[3] for words in lines if words[2:3] == ["OpVariable"] and words[4] == "StorageBuffer"]
        assert types and len(set(types)) == len(types)


def test_local_arrays_that_nvidias_driver_cannot_compile_are_refused() -> None:
    def lookup(x: kl.InOut) -> None:
        table = kl.local(4096, ext.float32)
        table[int(x[0])] = x[1]
        x[2] = table[int(x[3])]

    desktop, nvidia = TARGETS["desktop"](), TARGETS["nvidia"]()
    desktop.check(specialised(desktop, kl.kernel(lookup), blank(4)))
    with pytest.raises(ResourceLimit, match="16384 bytes of local"):
        nvidia.check(specialised(nvidia, kl.kernel(lookup), blank(4)))


def test_parameters_are_pushed_where_they_fit_and_refused_beyond_a_uniform_buffer() -> None:
    compiler: Any = TARGETS["baseline"]()
    few, many = (specialised(compiler, _weigh, blank(9, ext.int32), [1] * count) for count in (2, 70))
    assert (compiler.transfer(few), compiler.transfer(many)) == ("immediate", "uniform")
    assert "PushConstant" in compiler.source(few) and "PushConstant" not in compiler.source(many)
    small = SpirvCompiler(compiler.properties, attrs.evolve(compiler.features, max_uniform_bytes=256))
    with pytest.raises(ResourceLimit, match=f"{many.parameters.size} bytes of parameters.* 256"):
        small.check(many)


def test_each_launch_keeps_its_own_uniform_parameters(device: Any) -> None:
    out = ext.zeros(3, dtype=ext.int32, device=device)
    for step in range(700):  # more than all the batches hold
        _weigh.launch(out, [step] * 70, threads=3)
    assert out.numpy().tolist() == [sum(range(700)) * sum(range(71))] * 3


def launches_of(device: Any, calls: list[tuple[Any, int, int]]) -> list[Any]:
    """For each (tensor, weight, number of weights), a launch of `_weigh` that has not run."""
    launches: list[Any] = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device.engine, "launch", launches.append)
        for out, weight, count in calls:
            _weigh.launch(out, [weight] * count, threads=3)
    return launches


def test_a_replay_issues_only_its_varying_launches_and_short_runs(device: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    engine, issued = device.engine, []
    out, first, other = (ext.zeros(3, dtype=ext.int32, device=device) for _ in range(3))
    fixed = [(out, weight, count) for weight, count in enumerate([70, 2, 70, 70, 2, 2, 70, 2, 70], 1)]
    launches = launches_of(device, [*fixed[:4], (first, 1, 2), *fixed[4:6], (first, 1, 2), *fixed[6:]])
    assert launches[0].program.uniform and not launches[1].program.uniform
    recording, varied = engine.record(launches, [4, 7]), launches_of(device, [(other, 2, 2), (other, 3, 2)])
    launch = engine.launch
    monkeypatch.setattr(engine, "launch", lambda each: issued.append(launch(each)))
    for _ in range(100):  # more than all the batches hold
        engine.replay(recording, varied)
    assert len(issued) == 400
    total = sum(weight * sum(range(count + 1)) for _, weight, count in fixed)
    assert [each.numpy()[0] for each in (out, first, other)] == [100 * total, 0, 1500]


@pytest.mark.parametrize("replayed", [False, True])
def test_a_batch_ends_before_it_holds_too_much_work(device: Any, monkeypatch: Any, replayed: bool) -> None:
    engine, out, sent = device.engine, ext.zeros(3, dtype=ext.int32, device=device), []
    launches = launches_of(device, [(out, 1, 70)] * 10)
    work, send = launches[0].program.cost.work(launches[0]), engine._stream._send
    engine._stream.budget = 4 * work + work // 2
    recording = engine.record(launches, [])
    engine.synchronize()
    monkeypatch.setattr(engine._stream, "_send", lambda batch: (sent.append(batch.work), send(batch)))
    engine.replay(recording if replayed else SimpleNamespace(parts=launches), [])
    assert out.numpy()[0] == 10 * sum(range(71)) and sent == [4 * work, 4 * work, 2 * work]


def test_the_estimate_of_work_grows_with_the_data_that_a_loop_reads() -> None:
    def work(body: str, nbytes: int) -> int:
        kernel = kl.kernel(f"def k(x: kl.In, out: kl.InOut):\n {body}")
        cost = Cost.of(specialised(TARGETS["desktop"](), kernel, blank(1000), blank(4)))
        return cost.work(Launch(None, [SimpleNamespace(nbytes=nbytes)], b"", (4, 1, 1), 64, (256,)))

    looping, straight = "for i in range(x.size): out[0] += x[i]", "out[0] += x[0]"
    assert work(looping, 1 << 30) > 500 * work(looping, 1 << 20)
    assert work(straight, 1 << 30) == work(straight, 1 << 20) > 0


def test_a_dropped_recording_lasts_until_queued_work_is_done(device: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    engine, out, freed = device.engine, ext.zeros(3, dtype=ext.int32, device=device), []
    destroy = engine._secondaries.destroy
    monkeypatch.setattr(engine._secondaries, "destroy", lambda commands: freed.append(destroy(commands)))
    before, given = engine.bytes_in_use(), ext.zeros(3, dtype=ext.int32, device=device)
    held = [ext.zeros(3, dtype=ext.int32, device=device)]
    launches = launches_of(device, [(given, 1, 2), *[(held[0], 1, 70)] * 3, *[(out, 2, 2)] * 3])
    recording = engine.record(launches, [0])
    weak = [weakref.ref(launch.buffers[0]) for launch in launches[:2]]
    engine.replay(recording, launches[:1])
    del launches, given, held
    assert [each() is not None for each in weak] == [False, True]
    del recording
    engine._collect()
    assert not freed and engine.bytes_in_use() == before
    assert out.numpy().tolist() == [18] * 3 and len(freed) == 1


def test_a_recording_may_outlive_its_engine(device: Any) -> None:
    engine, launches = device.engine, launches_of(device, [(ext.zeros(3, dtype=ext.int32, device=device), 1, 2)] * 3)
    recording = engine.record(launches, [])
    engine.replay(recording, [])
    engine.close()
    for use in (lambda: engine.replay(recording, []), lambda: engine.record(launches, [])):
        with pytest.raises((BackendUnavailable, DeviceError), match="closed"):
            use()


def test_a_corrected_quotient_or_root_keeps_zeros_infinities_and_nan(device: Any) -> None:
    compiler = device.engine.compiler
    compiler.features = attrs.evolve(compiler.features, exact_division=False)
    a, b = np.meshgrid(*[np.array([0, -0.0, 1, 4, -16, 2.0**100, np.inf, -np.inf, np.nan], np.float32)] * 2)
    x, y = (ext.asarray(each, device=device) for each in (a, b))
    with np.errstate(all="ignore"):
        for found, expected in (((x / y).numpy(), a / b), (ext.sqrt(x).numpy(), np.sqrt(a))):
            np.testing.assert_array_equal(found, expected)
            assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_exp_from_the_hardware_keeps_its_limits(device: Any) -> None:
    compiler = device.engine.compiler
    compiler.features = attrs.evolve(compiler.features, accurate_exp2=True)
    edges = np.array([0, 1e-9, 1, 80, 200, 1e9, 1e30, 3e38, np.inf, np.nan], np.float32)
    data = np.concatenate([edges, -edges])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(ext.exp(ext.asarray(data, device=device)).numpy(), np.exp(data), rtol=2e-5)


@kl.kernel
def _extremes(x: kl.In, out: kl.Out) -> None:
    row = kl.global_id()
    piece = kl.load(x, (row, 0), width=4)
    out[0, row], out[1, row], out[2, row] = max(piece), min(piece), min(max(max(piece), -1.0), piece[0])


def test_a_tree_of_minima_and_maxima_is_nan_only_if_a_leaf_is(device: Any) -> None:
    data = np.array(list(itertools.product([-np.inf, -3e38, 2, np.inf, np.nan], repeat=4)), np.float32)
    out = ext.empty((3, len(data)), device=device)
    _extremes.launch(ext.asarray(data, device=device), out, threads=len(data))
    np.testing.assert_array_equal(out.numpy(), [data.max(1), data.min(1), np.minimum(data.max(1), data[:, 0])])


@kl.kernel
def _scale(x: kl.In, out: kl.Out, rounded: kl.Const[bool]) -> None:
    piece = kl.load(x, kl.global_id() * 8, width=8) * 3
    kl.store(out, kl.global_id() * 8, kl.cast(piece, ext.float16) + 1 if rounded else piece + 1)


def test_halves_convert_in_pairs_and_a_rounding_is_hidden_from_the_driver(device: Any) -> None:
    compiler, halves = device.engine.compiler, blank(2048, ext.float16)
    compiler.features = attrs.evolve(compiler.features, half_mode_widths=(16,))
    plain, rounded = (compiler.source(specialised(compiler, _scale, halves, halves, flag)) for flag in (False, True))
    assert plain.count("OpFConvert %f16x2") == 4 and "OpBitwise" not in plain
    assert rounded.count("OpBitwiseOr") == 8
    data = np.random.default_rng(0).standard_normal(2048).astype(np.float16)
    out = ext.empty(2048, dtype=ext.float16, device=device)
    _scale.launch(ext.asarray(data, device=device), out, True, threads=256)
    np.testing.assert_array_equal(out.numpy(), data * 3 + 1)


def test_transfers_larger_than_staging_cross_in_chunks_at_any_offset(device: Any) -> None:
    data = np.random.default_rng(0).integers(0, 256, 5 * stream.STAGING_BYTES + 3, np.uint8)
    buffer = device.engine.allocate(data.size)
    device.engine.write(buffer, data)
    assert np.array_equal(device.engine.read(buffer, 5, data.size - 6), data[5:-1])


def test_many_buffers_share_few_allocations_which_trim_frees(device: Any) -> None:
    engine = device.engine
    blocks = engine._memory.blocks
    before = len(blocks)
    buffers = [engine.allocate(size) for size in range(0, 10_000, 2)]
    assert len(blocks) == before + 1
    del buffers
    engine.trim()
    assert len(blocks) == before


def test_free_stretches_never_overlap_and_join_up_again() -> None:
    rng, block = np.random.default_rng(0), Block(0, None, 1000, 0)
    held: list[tuple[int, int]] = []
    for size in rng.integers(1, 90, 2000).tolist():
        if (start := block.take(size)) is not None:
            held.append((start, start + size))
        if held and rng.random() < 0.45:
            block.give_back(*held.pop(rng.integers(len(held))))
        edges = [edge for stretch in sorted(held + block.gaps) for edge in stretch]
        assert [0, *edges[1::2]] == [*edges[::2], 1000]
    for stretch in held:
        block.give_back(*stretch)
    assert block.gaps == [(0, 1000)]


def test_the_limit_on_allocations_is_out_of_memory_and_freed_ones_count_no_more(device: Any) -> None:
    memory = device.engine._memory
    memory._max_blocks = len(memory.blocks) + 1
    held = ext.empty(10 << 20, device=device)
    with pytest.raises(OutOfMemory):
        ext.empty(20 << 20, device=device)
    del held
    ext.empty(20 << 20, device=device)


def test_a_dropped_pipeline_and_block_last_until_queued_work_is_done(device: Any) -> None:
    engine = device.engine
    total = ext.sum(ext.ones(10 << 20, dtype=ext.int32, device=device)[:100])
    blocks = len(engine._memory.blocks)
    engine.cache.clear()
    device._plans.clear()
    gc.collect()
    engine._collect()
    engine._pool.trim()
    assert engine._pipelines.alive and len(engine._memory.blocks) == blocks
    assert total.item() == 100
    assert not engine._pipelines.alive and len(engine._memory.blocks) == blocks - 1


def test_a_lost_device_keeps_raising_and_can_be_closed(device: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    class Losing:
        def __getattr__(self, name: str) -> Any:
            return (lambda *args: vk.VK_ERROR_DEVICE_LOST) if name == "vkQueueSubmit" else getattr(lib, name)

    x = ext.ones(3, device=device)
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match=r"DEVICE_LOST.*open it again"):
        patch.setattr(stream, "lib", Losing())
        device.synchronize()
    for use in (x.numpy, lambda: x + x):
        with pytest.raises(DeviceError, match="DEVICE_LOST"):
            use()


def test_a_closed_engine_refuses_work_and_its_buffers_may_die_later(device: Any) -> None:
    engine = device.engine
    buffer = engine.allocate(8)
    engine.close()
    for use in (engine.synchronize, lambda: engine.allocate(1 << 20), lambda: engine.read(buffer, 0, 8)):
        with pytest.raises((BackendUnavailable, DeviceError), match="closed"):
            use()


def test_matrix_shapes_are_reported_without_layouts(device: Any) -> None:
    shapes = device.properties.matrix
    assert {(each.input, each.accumulator) for each in shapes} == {(ext.float16, ext.float32)}
    assert all(each.a_layout is each.b_layout is each.c_layout is None for each in shapes)


def test_a_device_without_a_required_feature_is_refused_with_the_remedy(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(adapter, "extension_names", lambda *args: frozenset())
    with pytest.raises(BackendUnavailable, match="lacks VK_KHR_push_descriptor; update its driver"):
        discovery.usable_adapters.__wrapped__()


def test_a_driver_that_cuts_loops_short_is_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    launch = VulkanEngine.launch

    def cut_short(engine: VulkanEngine, record: Any) -> None:
        launch(engine, record._replace(parameters=np.array([65535, 1], np.int32).tobytes()))

    monkeypatch.setattr(VulkanEngine, "launch", cut_short)
    suspect = adapter.Adapter(discovery.usable_adapters()[0].handle)
    suspect.software = True
    monkeypatch.setattr(discovery, "Adapter", lambda handle: suspect)
    with pytest.raises(BackendUnavailable, match=r"after 65535.*newer Mesa"):
        discovery.usable_adapters.__wrapped__()
    monkeypatch.setattr(discovery, "usable_adapters", lambda: (suspect,))
    with pytest.raises(BackendUnavailable, match="after 65535"):
        discovery.start(0)


_OPEN = "import ext\ntry: ext.device('vulkan')\nexcept ext.errors.BackendUnavailable as error: print(error)"


def test_a_missing_driver_or_loader_is_named_with_the_remedy(tmp_path: Path) -> None:
    nothing = str(tmp_path / "none.json")
    assert "install your GPU's Vulkan driver" in python(_OPEN, VK_DRIVER_FILES=nothing, VK_ICD_FILENAMES=nothing)
    (tmp_path / "vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version')")
    assert "libvulkan1" in python(f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{_OPEN}")


def test_the_plugin_and_its_targets_load_no_driver() -> None:
    code = (
        "import sys, ext_backend_vulkan as plugin\n"
        "print([name for name in sys.modules if name.startswith(('vulkan', 'ext_backend_v'))])\n"
        "[make() for make in plugin.VulkanBackend().targets().values()]\n"
        "print('vulkan' in sys.modules)"
    )
    assert python(code) == "['ext_backend_vulkan']\nFalse\n"


def test_exit_is_silent_with_work_still_queued() -> None:
    code = "import ext\nx = ext.ones(1 << 22, device='vulkan')\nfor _ in range(20): x = ext.sin(x)"
    assert python(code, NODEVICE_SELECT="1") == ""
