"""Schedules, `explain`, `tune`, the caches, and block kernels inside the rest of the product."""

import re
import types

import numpy as np
import pytest
from blocks import kernels, simulated
from support import ROOT, cli

import ext
from ext import FloatTensor
from ext import lang as kl
from ext.compiler import walk
from ext.errors import DataRace, InvalidArgument, KindMismatch, ResourceLimit
from ext.lang.blocks.specialise import Blocks
from ext.testing import check_op

rng = np.random.default_rng(0)


def operands(device, m=40, n=24, k=72, dtype="f2"):
    arrays = [rng.integers(-3, 4, shape).astype(dtype) for shape in ((m, k), (n, k), (n,))]
    a, b, bias = (each.astype("f") for each in arrays)
    device = simulated.device(device)
    return [*(ext.asarray(each, device=device) for each in arrays), ext.empty((m, n), device=device)], np.maximum(
        a @ b.T + bias, 0
    )


def check(kernel, device, **sizes):
    args, expected = operands(device, **sizes)
    kernel.launch(*args)
    np.testing.assert_array_equal(args[-1].numpy(), expected)


@pytest.fixture
def compiles(monkeypatch):
    names, specialise = [], Blocks.specialise
    monkeypatch.setattr(
        Blocks,
        "specialise",
        lambda self, origin, *rest: names.append(origin.subject) or specialise(self, origin, *rest),
    )
    return names


@pytest.mark.parametrize("device", ["cpu", "hopper"])
def test_a_new_length_compiles_nothing(device, compiles):
    kernel = kl.block(kernels.matmul.__wrapped__)
    for m, n, k in [(40, 24, 72), (3, 136, 8), (129, 64, 200)]:
        check(kernel, device, m=m, n=n, k=k)
    assert compiles == ["matmul"]


def test_a_whole_axis_is_compiled_for_each_short_length_and_for_ranges_of_long_ones(compiles):
    kernel, counts = kl.block(kernels.softmax.__wrapped__), []
    for length in (40, 44, 40, 5000, 5100, 44):
        x = rng.standard_normal((2, length), "f")
        kernel.launch(ext.asarray(x), out := ext.empty(x.shape))
        np.testing.assert_allclose(out.numpy(), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
        counts.append(len(compiles))
    assert counts == [1, 2, 2, 3, 3, 3]


def test_a_number_may_decide_the_grid(compiles):
    @kl.block
    def fill(out: kl.Out, count: int, value: int):
        for m in kl.grid(kl.tiles(count, size=4)):
            out[m] = value

    out = ext.zeros(12)
    for count, value in [(11, 1), (5, 2), (5, 3), (0, 4), (2, 5)]:
        fill.launch(out, count, value)
    assert out.numpy().tolist() == [5] * 2 + [3] * 3 + [1] * 6 + [0] and len(compiles) == 1


@pytest.mark.parametrize(
    ("device", "dtype", "words"),
    [
        ("hopper", "f2", ["tiles: m=128, n=128, k=64", "by TMA, in 3 stages", "wgmma m64n128k16", "layout"]),
        ("ampere", "f2", ["by cp.async", "mma m16n8k16", "bytes of shared memory"]),
        ("opaque", "f2", ["matrix instruction m16n16k16"]),
        ("hopper", "f", ["no tensor cores: its operands are float32 and float32", ".astype"]),
        ("webgpu", "f2", ["no tensor cores: this device has none"]),
        ("cpu", "f", ["register blocks of", "no tensor cores"]),
        ("ndarray", "f", ["as Python"]),
    ],
)
def test_explain_names_each_products_instruction_or_why_it_has_none(device, dtype, words):
    *inputs, out = operands(device, dtype=dtype)[0]
    text = kernels.matmul.explain(*inputs, ext.astype(out, ext.float16))
    assert [word for word in words if word not in text] == [], text


def test_a_persistent_group_takes_many_blocks():
    kernel, sizes = kernels.matmul.schedule(m=128, n=256, k=64, subgroups=8, stages=4), {"m": 300, "n": 264, "k": 136}
    assert "persistent" in kernel.explain(*operands("hopper", **sizes)[0])
    check(kernel, "hopper", **sizes)


@pytest.mark.parametrize(
    ("scheme", "options", "k"),
    [("int4", {}, 384), ("int4", {"block": 32}, 416), ("int8", {}, 384), ("nvfp4", {}, 320), ("uint4", {}, 256)],
)
def test_packed_weights_are_decoded_into_fragments(scheme, options, k):
    (x, w, bias, out), kernel = operands("hopper", m=24, n=72, k=k)[0], kernels.matmul.schedule(m=32, n=64)
    w = ext.quant.quantize(w * ext.asarray(rng.uniform(0.5, 2, w.shape), w.dtype, device=w.device), scheme, **options)
    text = kernel.explain(x, w, bias, out)
    assert "left operand in registers" in text and ("by shuffles" in text) == (scheme == "int8")
    kernel.launch(x, w, bias, out)
    decoded = ext.quant.dequantize(w).numpy().astype("f2").astype("f8")
    np.testing.assert_allclose(out.numpy(), np.maximum(x.numpy() @ decoded.T + bias.numpy(), 0), atol=1e-3)


def test_a_computed_left_operand_stays_in_registers():
    @kl.block
    def scaled(x: kl.In, gain: kl.In, w: kl.In, out: kl.Out):
        for m, n in kl.grid(kl.tiles(x.shape[0]), kl.tiles(w.shape[0], size=32)):
            acc = kl.zeros((m, n))
            for k in kl.tiles(x.shape[1]):
                acc += (x[m, k] * gain[k] + 1).astype(x.dtype) @ w[n, k].T
            out[m, n] = acc

    x, w, _, out = operands("hopper", m=70, k=328)[0]
    assert "left operand in registers" in scaled.explain(x, w[0], w, out)
    scaled.launch(x, w[0], w, out)
    x, w = (each.numpy().astype("f") for each in (x, w))
    np.testing.assert_array_equal(out.numpy(), (x * w[0] + 1) @ w.T)


@pytest.mark.parametrize("device", ["hopper", "webgpu"])
def test_threads_meet_once_after_a_loop_that_only_accumulates(device):
    @kl.block
    def totals(x: kl.In, sums: kl.Out, peaks: kl.Out, out: kl.Out):
        for n in kl.grid(kl.tiles(x.shape[1], size=32)):
            total, peak, first = kl.full((n,), 1.0), kl.full((n,), -9.0), 2.0
            for m in kl.tiles(x.shape[0]):
                total += x[m, n].sum(axis=0)
                peak = kl.maximum(x[m, n].max(axis=0), peak)
                first += x[m, n.start].sum()
            sums[n], peaks[n], out[n.start // 32] = total, peak, first

    x, device = rng.integers(-99, -1, (300, 45)).astype("f"), simulated.device(device)
    args = [ext.asarray(x, device=device), *(ext.empty(n, device=device) for n in (45, 45, 2))]
    totals.launch(*args)
    for found, expected in zip(args[1:], (x.sum(0) + 1, x.max(0, initial=-9), x.sum(0)[::32] + 2)):
        np.testing.assert_array_equal(found.numpy(), expected)
    (loop,) = loops_of(totals, args)
    assert not {"barrier", "shuffle"} & {node.op for node in loop}


def loops_of(kernel, args):
    call = kernel._call(args, {})
    body = call.origin.blocks.specialise(call.origin, *call.request(), args[0].device.properties).kernel.body
    return [list(walk(node.blocks[0])) for node in body if node.op == "loop"]


@pytest.mark.parametrize("device", ["fragments", "webgpu"])
def test_operands_in_two_buffers_need_one_barrier_an_iteration(device):
    kernel, args = kernels.matmul.schedule(m=32, n=32, k=16, subgroups=4), operands(device, k=80)[0]
    assert {sum(node.op == "barrier" for node in loop) for loop in loops_of(kernel, args)} == {1}
    check(kernel, device, k=80)


@pytest.mark.parametrize("name", ["attention", "linear_attention"])
def test_chained_and_carried_products_stay_on_tensor_cores(name):
    x = ext.empty((1, 256, 1, 64), dtype=ext.bfloat16, device=simulated.device("hopper"))
    text = getattr(kernels, name).explain(x, x, x, ext.empty_like(x), *[1.0] * (name == "attention"))
    assert (
        "no tensor cores" not in text and "left operand in registers" in text and re.search(r"TMA, in \d stages", text)
    )


def test_our_schedule_shrinks_to_fit_and_a_users_is_refused_with_the_numbers():
    x = ext.empty((1, 64, 1, 256), device=simulated.device("webgpu"))
    assert int(re.search(r"(\d+) bytes", kernels.attention.explain(x, x, x, ext.empty_like(x), 1.0))[1]) <= 16384
    for schedule, message in [
        (
            {"m": 128, "n": 128, "k": 256, "stages": 4},
            r"needs \d+ bytes of shared memory, and the device allows 232448",
        ),
        ({"m": 1024, "n": 1024}, r"needs \d+ registers for each thread"),
        ({"subgroups": 64}, "needs 2048 threads in a group, and the device allows 1024"),
    ]:
        with pytest.raises(ResourceLimit, match=message):
            check(kernels.matmul.schedule(**schedule), "hopper")


@pytest.mark.parametrize(
    ("schedule", "error", "message"),
    [
        ({"m": 0}, InvalidArgument, "from 1 to"),
        ({"m": 1.5}, KindMismatch, "must be an integer"),
        ({"subgroups": 3}, InvalidArgument, "power of two"),
        ({"rows": 8}, InvalidArgument, "'rows', which is not the variable of a kl.tiles loop; it has k, m, n"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, error, message):
    with pytest.raises(error, match=message):
        check(kernels.matmul.schedule(**schedule), "ndarray")


def test_tuning_stores_its_winner_and_leaves_the_arguments_alone(monkeypatch, tmp_path):
    @kl.block
    def double(x: kl.InOut):
        for m in kl.grid(kl.tiles(x.shape[0])):
            x[m] *= 2

    monkeypatch.setenv("EXT_CACHE_DIR", str(tmp_path))
    x = ext.ones(100)
    tuned = double.tune(x)
    assert x.numpy().tolist() == [1] * 100
    x.device.engine.cache.clear()
    monkeypatch.setattr("ext.lang.tuning._timed", lambda *args: pytest.fail("it searched again"))
    for kernel in (tuned, double.tune()):
        kernel.launch(x)
    assert x.numpy().tolist() == [4] * 100 and "tiles: m=" in tuned.explain(x)


@ext.extension(autodiff=True)
class Layers:
    @staticmethod
    def softmax(x: FloatTensor) -> FloatTensor:
        return ext.exp(x) / ext.sum(ext.exp(x), axis=1, keepdims=True)


@ext.implements(Layers.softmax, ext.KERNELS)
def _(x):
    kernels.softmax.launch(x, out := ext.empty_like(x))
    return out


@ext.backward(Layers.softmax)
def _(grad, out):
    return {"x": out * (grad - ext.sum(grad * out, axis=1, keepdims=True))}


def test_an_op_with_a_block_kernel_is_checked_jitted_and_given_to_pytorch(device):
    torch = pytest.importorskip("torch")
    x = rng.standard_normal((9, 20), "f")
    assert check_op(Layers.softmax, x, devices=[device]).routes[device].startswith("kernel")
    jitted = ext.jit(lambda x: Layers.softmax(x * 2) + 1)
    for shift in range(3):
        expected = torch.tensor(np.roll(x, shift) * 2).softmax(1) + 1
        np.testing.assert_allclose(jitted(ext.asarray(np.roll(x, shift), device=device)).numpy(), expected, rtol=1e-5)
    theirs = torch.tensor(x, requires_grad=True)
    found, expected = (
        torch.autograd.grad(f(theirs)[:, 0].sum(), theirs)[0]
        for f in (ext.interop.to_torch(Layers.softmax), torch.nn.Softmax(1))
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        (lambda node: node.op == "mbarrier_arrive", "deadlock"),
        (
            lambda node: node.op == "mbarrier_wait" and node.args[2].op == "xor",
            "may still be reading|before it has waited",
        ),
        (
            lambda node: node.op == "mbarrier_wait" and node.args[2].op != "xor",
            "before it has waited for what writes it",
        ),
        (lambda node: node.op == "wgmma_wait" and node.attr == 1, "may still be reading"),
        (lambda node: node.op == "wgmma_wait" and node.attr == 0, "a wgmma in flight"),
        (lambda node: node.op == "barrier", "a data race|may still be reading"),
    ],
)
def test_the_interpreter_finds_a_pipeline_that_lacks_a_wait(dropped, message, monkeypatch):
    drop(dropped, monkeypatch)
    *inputs, out = operands("hopper", m=128, n=64, k=320)[0]
    with pytest.raises(DataRace, match=message):
        kl.block(kernels.matmul.__wrapped__).schedule(subgroups=8, stages=3).launch(
            *inputs, ext.astype(out, ext.float16)
        )


@pytest.mark.parametrize(("dtype", "schedule"), [("f", {"n": 32, "stages": 1}), ("f2", {"n": 16, "stages": 2})])
def test_tma_waits_for_the_threads_that_read_what_it_overwrites(dtype, schedule, monkeypatch):
    """Without the fence, float32 attention was wrong by 0.4% on a full H200."""
    x = ext.asarray(rng.standard_normal((1, 96, 1, 32)).astype(dtype), device=simulated.device("hopper"))
    args = x, x, x, ext.empty_like(x), 0.2
    kernels.attention.schedule(m=32, **schedule).launch(*args)
    drop(lambda node: node.op == "fence_async", monkeypatch)
    with pytest.raises(DataRace, match="TMA overwrites what threads have read"):
        kl.block(kernels.attention.__wrapped__).schedule(m=32, **schedule).launch(*args)


def drop(dropped, monkeypatch):
    """Take some instructions out of each lowered kernel."""
    lower = Blocks.lower

    def spoiled(self, trace):
        lowered = lower(self, trace)
        for block in [lowered.kernel.body, *(inner for node in walk(lowered.kernel.body) for inner in node.blocks)]:
            block[:] = [node for node in block if not dropped(node)]
        return lowered

    monkeypatch.setattr(Blocks, "lower", spoiled)


def test_the_command_explains_and_compiles_with_no_gpu():
    path = f"{ROOT / 'tests/blocks/kernels.py'}:attention"
    given = [f"--arg={name}=bf16[2,512,4,64]" for name in ("q", "k", "v", "out")]
    text = cli("compile", path, "--target", "cuda:sm_90", "--explain", *given).stdout
    assert text.count("wgmma m64") == 2 and "asm" not in text
    source = cli("compile", path, "--target", "ir").stdout
    assert source.startswith("; attention on ir") and "no tensor cores" in source and "barrier" in source


@kl.elementwise
def scaled(x, factor):
    return x * factor


@ext.struct
class Affine:
    scale: kl.In
    shift: float

    @kl.func
    def at(self, x, m):
        return scaled(x[m], self.scale[m]) + self.shift


@pytest.mark.parametrize("target", ["ndarray", "cpu"])
def test_a_block_kernel_calls_a_structs_method_and_elementwise_ops(target):
    @kl.elementwise
    def capped(x):
        return x if x < 3 else 3

    @kl.elementwise
    def shifted(x, *, by):
        return x + by

    library = types.SimpleNamespace(shifted=shifted)

    @kl.block
    def apply(line: Affine, x: kl.InOut):
        for m in kl.grid(kl.tiles(x.shape[0])):
            x[m] = ext.negative(library.shifted(capped(line.at(x, m)), by=1))

    x = ext.arange(3.0, device=target)
    apply.launch(Affine(x + 1, 0.5), x)
    assert x.tolist() == [-1.5, -3.5, -4]


@pytest.mark.parametrize("target", ["ndarray", "cpu"])
@pytest.mark.parametrize("name", ["maximum", "hypot", "logaddexp", "remainder", "greater"])
def test_a_block_kernel_calls_a_built_in_op_on_tiles(target, name):
    op = getattr(ext, name)

    @kl.block
    def outer(x: kl.In, out: kl.Out):
        for m, n in kl.grid(kl.tiles(x.shape[0]), kl.tiles(x.shape[0])):
            out[m, n] = op(x[m][:, None], x[n][None, :])

    x, out = np.float32([0.3, -0.75, 2.5]), ext.empty((3, 3), device=target)
    outer.launch(ext.asarray(x, device=target), out)
    np.testing.assert_allclose(out.numpy(), getattr(np, name).outer(x, x), rtol=1e-6)
