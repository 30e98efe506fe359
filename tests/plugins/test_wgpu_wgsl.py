"""What the wgpu backend does about WGSL's gaps: small elements, constants, fast maths and size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import pytest

import ext
from ext import lang as kl
from ext import testing
from ext.compiler import Kernel, Node, Properties, build
from ext.errors import ResourceLimit
from ext.lang import aot
from ext.lang.launching import Grid
from ext_backend_wgpu import compiler, discovery
from ext_backend_wgpu.compiler import WgslCompiler
from ext_backend_wgpu.dialect import Dialect
from ext_backend_wgpu.engine import WgpuEngine
from ext_backend_wgpu.gpu import Gpu
from ext_backend_wgpu.queue import Queue


@pytest.fixture(scope="module")
def plain() -> Iterator[ext.Device]:
    """A device with no extension: the paths that other adapters take, and this one would not."""
    adapter = discovery.usable_adapters()[0]._replace(features={})
    engine = WgpuEngine(Queue(Gpu(adapter)), WgslCompiler.named("webgpu"))
    yield ext.Device("wgpu", 0, adapter.info, engine)
    engine.close()


@pytest.fixture(params=["full", "plain"])
def device(request: pytest.FixtureRequest, plain: ext.Device) -> ext.Device:
    return plain if request.param == "plain" else ext.device("wgpu")


@pytest.fixture
def loaded(monkeypatch: pytest.MonkeyPatch) -> list[tuple[Kernel, str]]:
    """The kernels that engines load during a test, with their code."""
    seen, load = [], WgpuEngine.load

    def spy(engine: WgpuEngine, kernel: Kernel, code: bytes) -> Any:
        seen.append((kernel, code.decode()))
        return load(engine, kernel, code)

    monkeypatch.setattr(WgpuEngine, "load", spy)
    return seen


@pytest.mark.parametrize(
    "name",
    [
        "numbers.floats_compare_round_and_floor_as_numpy_does[float32]",
        "numbers.compensated_sums_keep_what_plain_sums_lose[float32]",
        "numbers.maths_is_accurate_over_the_whole_range[float32]",
        "numbers.every_code_of_a_small_float_decodes_and_ties_round_to_even[float16]",
        "memory.vectors_are_checked_lane_by_lane_at_any_alignment[float32-4]",
        "memory.atomics_lose_no_update[float32]",
        "memory.a_kernel_takes_many_arguments",
        "groups.group_reductions_and_scans_work_at_any_size[float32-200]",
        "transfers.a_dtype_that_the_device_lacks_is_refused",
    ],
)
def test_standard_webgpu_conforms(plain: ext.Device, name: str) -> None:
    (case,) = (case for case in testing.cases() if case.name == name)
    assert case.run(plain) == ("passed", "")


@kl.kernel
def scatter(x: kl.In, places: kl.In, out: kl.InOut) -> None:
    i = kl.global_id()
    out[places[i]] = x[i]


@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
def test_threads_that_write_parts_of_one_word_lose_nothing(device: ext.Device, dtype: Any) -> None:
    rng = np.random.default_rng(0)
    data, expected = rng.integers(-128, 128, 50_000).astype(dtype), np.full(50_003, 7, dtype)
    for places in (np.arange(50_000), rng.permutation(50_003)[:50_000]):
        out = ext.asarray(expected, device=device)
        scatter.launch(*(ext.asarray(a, device=device) for a in (data, places.astype(np.int32))), out, threads=50_000)
        expected[places] = data
        np.testing.assert_array_equal(out.numpy(), expected)


def test_threads_that_write_one_small_element_leave_one_of_their_values(device: ext.Device) -> None:
    data, places = (1 << np.arange(4096) % 8).astype(np.uint8), np.arange(4096, dtype=np.int32) // 8
    out = ext.zeros(512, dtype=ext.uint8, device=device)
    scatter.launch(ext.asarray(data, device=device), ext.asarray(places, device=device), out, threads=4096)
    assert np.isin(out.numpy(), data).all()


@kl.kernel
def reverse_twice(x: kl.In, out: kl.Out, size: kl.Const[int]) -> None:
    own, held, mine = kl.local_id(), kl.shared(size, x.dtype), kl.local(size // 4, x.dtype)
    for k in range(own, size, 4):
        held[k] = x[k]
    kl.barrier()
    for k in range(size // 4):
        mine[k] = held[size - 1 - own * (size // 4) - k]
    for k in range(size // 4):
        out[size - 1 - own * (size // 4) - k] = mine[k]


@pytest.mark.parametrize(("size", "packed"), [(64, False), (8200, True)])
def test_small_elements_of_arrays_are_packed_only_to_fit(
    plain: ext.Device, loaded: list[tuple[Kernel, str]], size: int, packed: bool
) -> None:
    data = np.random.default_rng(0).integers(-128, 128, size, np.int8)
    out = ext.empty(size, dtype=ext.int8, device=plain)
    reverse_twice.launch(ext.asarray(data, device=plain), out, size, groups=1, group=4)
    np.testing.assert_array_equal(out.numpy(), data)
    assert ("write_bits_shared" in loaded[0][1]) == packed


@kl.kernel
def vector_copy(x: kl.In, out: kl.Out, width: kl.Const[int]) -> None:
    start = kl.global_id() * width
    kl.store(out, start, kl.load(x, start, width=width))


@pytest.mark.parametrize("dtype", [ext.bool, ext.float16, ext.float32])
def test_aligned_vectors_move_16_bytes_at_once(
    plain: ext.Device, loaded: list[tuple[Kernel, str]], dtype: ext.DType
) -> None:
    x = ext.ones(1024, dtype=dtype, device=plain)
    vector_copy.launch(x, ext.empty_like(x), 16 // dtype.itemsize, threads=64)
    assert loaded[-1][1].count("array<vec4<u32>>") == 2


@kl.kernel
def exchange(x: kl.In, scratch: kl.InOut, where: kl.Const[str]) -> None:
    own, held = kl.local_id(), kl.shared(8, x.dtype)
    held[own] = x[own]
    if where == "across":
        scratch[own] = 1
    for _ in range(x.shape[0]):
        kl.barrier()
        if where == "loop":
            scratch[7 - own] += 1
    scratch[7 - own] += held[7 - own]


@pytest.mark.parametrize(("where", "fenced"), [("after", False), ("across", True), ("loop", True)])
def test_a_barrier_fences_buffers_only_between_accesses_that_conflict(
    plain: ext.Device, loaded: list[tuple[Kernel, str]], where: str, fenced: bool
) -> None:
    exchange.launch(ext.ones(8, device=plain), ext.ones(8, device=plain), where, groups=1, group=8)
    assert ("storageBarrier" in loaded[-1][1]) == fenced


@kl.kernel
def specials(x: kl.In, out: kl.Out, bits: kl.Out) -> None:
    infinity, few = x[0], kl.local(2, ext.float32)
    values = (math.inf, -math.inf, math.nan, infinity * 0.0, infinity - infinity, 3e38 + x[1], 1e-45, -0.0)
    for k, value in enumerate(values):
        out[k] = value
    out[8] = kl.bitcast(kl.cast(0x7FC00001, ext.int32), ext.float32)
    bits[0], bits[1] = -(1 << 31), infinity * 0.0 != x[1]
    if x[1] < 0:
        few[5] = 1
        bits[0] = few[7]


def test_constants_that_wgsl_cannot_write_keep_their_values(device: ext.Device) -> None:
    out, bits = ext.empty(9, device=device), ext.empty(2, dtype=ext.int32, device=device)
    specials.launch(ext.asarray(np.array([np.inf, 3e38], np.float32), device=device), out, bits, threads=1)
    expected = np.array([np.inf, -np.inf, np.nan, np.nan, np.nan, np.inf, 1e-45, -0.0, np.nan], np.float32)
    np.testing.assert_array_equal(out.numpy(), expected)
    assert np.signbit(out.numpy()[7]) and bits.numpy().tolist() == [-(1 << 31), 1]


@kl.kernel
def extremes(x: kl.In, out: kl.Out) -> None:
    i = kl.global_id()
    a, b, c = x[i, 0], x[i, 1], x[i, 2]
    if a > 1:
        out[0, i] = 1.0
    else:
        out[0, i] = a
    out[1, i], out[2, i], out[3, i] = kl.where(a < b, b, a), max(a, b, c), min(max(a, b), c, 2.0)


@pytest.mark.parametrize("formula", [lambda x: -x + x, lambda x: x + -x, lambda x: -x - -x, lambda x: -x / x])
def test_a_value_does_not_cancel_its_own_negation(device: ext.Device, formula) -> None:
    data = np.array([np.inf, -np.inf, np.nan, 2], np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ext.jit(formula)(ext.asarray(data, device=device)).numpy(), formula(data))


def test_choices_and_chains_of_extremes_keep_nan(device: ext.Device) -> None:
    data = np.array(list(itertools.product([-np.inf, -3e38, 0.5, 3e38, np.inf, np.nan], repeat=3)), np.float32)
    out, (a, b, c) = ext.empty((4, len(data)), device=device), data.T
    extremes.launch(ext.asarray(data, device=device), out, threads=len(data))
    least = np.minimum(np.minimum(np.maximum(a, b), c), 2)
    np.testing.assert_array_equal(out.numpy(), [np.where(a > 1, 1, a), np.where(a < b, b, a), data.max(1), least])


def test_a_quotient_or_root_that_is_a_float_comes_out_exact(device: ext.Device) -> None:
    quotients, divisors = np.random.default_rng(0).integers(1, 4000, (2, 10_000)).astype(np.float32)
    found = ext.asarray(quotients * divisors, device=device) / ext.asarray(divisors, device=device)
    np.testing.assert_array_equal(found.numpy(), quotients)
    np.testing.assert_array_equal(ext.sqrt(found * found).numpy(), quotients)


@kl.kernel
def weighted(out: kl.Out, weights: tuple[int, ...]) -> None:
    out[0] = sum(weight * (k + 1) for k, weight in enumerate(weights))


@pytest.mark.parametrize(("count", "transfer"), [(3, "immediate"), (100, "uniform")])
def test_parameters_are_immediates_where_they_fit(loaded: list[tuple[Kernel, str]], count: int, transfer: str) -> None:
    out = ext.empty(1, dtype=ext.int32, device="wgpu")
    weighted.launch(out, list(range(count)), threads=1)
    assert int(out[0]) == sum(k * (k + 1) for k in range(count))
    kernel, code = loaded[0]
    assert out.device.engine.compiler is not None
    assert out.device.engine.compiler.transfer(kernel) == transfer and f"var<{transfer}> p" in code


@pytest.mark.parametrize(
    ("body", "hidden"),
    [
        ("(x[0] + x[1]) - x[2]", 1),
        ("(x[0] * x[1]) * x[2]", 1),
        ("x[0] * x[1] + x[0] * x[2]", 1),
        ("x[0] * x[1] + x[2] * x[3] + x[4] * x[5]", 0),
        ("((x[0] * 0.1 + 0.2) * x[0] + 0.3) * x[0] + 0.4", 0),
    ],
)
def test_no_driver_sees_what_it_could_regroup_and_dot_products_cost_nothing(body: str, hidden: int) -> None:
    kernel = kl.kernel(f"def k(data: kl.In, out: kl.Out):\n x = [data[k] for k in kl.unroll(6)]\n out[0] = {body}")
    target, x = WgslCompiler.named("vulkan"), ext.empty(6, device="meta")
    assert target.source(aot.specialised(kernel, [x, x], Grid((1,), None), target.properties)).count("(zero)") == hidden


def test_a_group_is_no_larger_than_its_x_limit() -> None:
    narrowed = WgslCompiler(Properties(max_group_size=1024), Dialect(max_group_x=128)).properties
    assert (narrowed.max_group_size, narrowed.group_size) == (128, 128)


def nested_kernel(depth: int, length: int) -> Kernel:
    """A kernel that squares a number `length` times, inside `depth` branches."""
    count, buffer = Node("scalar", ext.int32, attr=1), Node("buffer", ext.int32, attr="write")
    view = Node("view", ext.int32, args=(buffer, build.const(0, ext.int32)), attr=False)
    body = block = list[Node]()
    for level in range(depth):
        with build.into(block):
            block = build.emit("if", count > level, blocks=([], [])).blocks[0]
    with build.into(block):
        value = count
        for _ in range(length):
            value = value * value
        build.emit("store", view, value)
    return Kernel("large", (buffer,), (count,), (count,), None, ext.int32, body)


def test_a_kernel_that_would_overflow_a_drivers_stack_is_refused(plain: ext.Device) -> None:
    target = WgslCompiler.named("webgpu")
    deepest = nested_kernel(compiler.MAX_NESTING - 1, 1)
    plain.engine.load(deepest, target.compile(deepest))
    with pytest.raises(ResourceLimit, match=f"{compiler.MAX_NESTING + 1} levels"):
        target.compile(nested_kernel(compiler.MAX_NESTING + 1, 1))
    with pytest.raises(ResourceLimit, match=f"instructions, and the device allows {compiler.MAX_INSTRUCTIONS}"):
        target.compile(nested_kernel(0, compiler.MAX_INSTRUCTIONS))
    with pytest.raises(ResourceLimit, match="bytes of parameters"):
        target.check(attrs.evolve(deepest, scalars=deepest.scalars * 5000))
