"""Thin matmuls whose weights TMA streams through shared memory, against NumPy in float64."""

import numpy as np
import pytest
from blocks import simulated
from quant.test_integer_products import drawn
from support import required_compiler

import ext
from ext import lang as kl
from ext.quant import dequantize, quantize

targets = pytest.mark.parametrize("target", ["hopper", *simulated.gpus()[:1]])


def normal(device, *shape):
    values = np.random.default_rng(len(shape)).standard_normal(shape).astype(ext.bfloat16.dtype)
    return ext.asarray(values, device=device), values.astype("f8")


def launch_and_compare(kernel, arguments, expected):
    out = ext.empty(expected.shape, device=arguments[0].device)
    if "tma" in out.device.properties.intrinsics:
        assert "arrives packed, by TMA" in kernel.explain(*arguments, out)
    kernel.launch(*arguments, out)
    np.testing.assert_allclose(out.numpy(), expected, atol=2e-6 * abs(expected).max())


@kl.block
def _window(x: kl.In, w: kl.In, first_row: int, start: int, stop: int, out: kl.Out):
    for m, n in kl.grid(kl.tiles(x.shape[0]), kl.tiles(out.shape[1])):
        acc = kl.zeros((m, n))
        for k in kl.tiles(256 * start, stop):
            acc += kl.load(x, (m, k)) @ kl.load(w, (n.index + first_row, k)).T
        out[m, n] = acc


@targets
@pytest.mark.parametrize(
    ("scheme", "block", "rows", "first_row", "start", "stop"),
    [
        ("int4", 32, 1, 0, 0, 1280),
        ("uint4", 128, 16, -3, 1, 1100),  # these scales are too few for TMA, so threads read them
        ("Q4_K", None, 2, 5, -1, 2000),
        ("Q8_0", None, 5, 0, 0, 700),
    ],
)
def test_a_window_may_reach_beyond_the_weights(target, scheme, block, rows, first_row, start, stop):
    device = simulated.device(target)
    (x, values), w = normal(device, rows, 1536), drawn(scheme, block, (60, 1536), device)
    weights, along = (
        np.pad(dequantize(w).numpy(), ((8, 8), (0, 0)))[8 + first_row :][:60],
        slice(max(256 * start, 0), stop),
    )
    kernel = _window.schedule(m=rows, n=48, k=512 if start == 0 else 256, subgroups=4, stages=2 + rows % 2)
    launch_and_compare(kernel, (x, w, first_row, start, stop), values[:, along] @ weights[:, along].T)


@kl.block
def _differences(x: kl.In, w: kl.In, out: kl.Out):
    for m, n in kl.grid(kl.tiles(x.shape[0]), kl.tiles(out.shape[1])):
        total = kl.zeros((n, m))
        for e in range(w.shape[0]):
            a, b = kl.zeros((n, m)), kl.zeros((n, m))
            for k in kl.tiles(x.shape[1]):
                a += w[e, n, k] @ x[m, k].T
                b += w[e, n.index + out.shape[1], k] @ x[m, k].T
            total += a - b
        out[m, n] = total.T


@targets
def test_two_streams_share_a_loop_that_runs_again(target):
    device = simulated.device(target)
    (x, values), w = normal(device, 3, 1280), quantize(normal(device, 3, 32, 1280)[0], "nvfp4")
    weights = dequantize(w, dtype=ext.float32).numpy().astype("f8").sum(0)
    kernel = _differences.schedule(m=3, n=16, k=256, subgroups=2, stages=3)
    launch_and_compare(kernel, (x, w), values @ (weights[:16] - weights[16:]).T)


@targets
def test_one_tile_may_be_both_operands(target):
    @kl.block
    def gram(x: kl.In, out: kl.Out):
        for m in kl.grid(kl.tiles(x.shape[0], size=8)):
            acc = kl.zeros((m, m))
            for k in kl.tiles(x.shape[1], size=256):
                acc += x[m, k] @ x[m, k].T
            out[m, m] = acc

    x, values = normal(simulated.device(target), 8, 512)
    gram.launch(x, out := ext.empty((8, 8), device=x.device))
    np.testing.assert_allclose(out.numpy(), values @ values.T, atol=1e-3)


def test_only_the_weights_are_read_before_the_previous_kernel_ends():
    compiler, device = required_compiler("cuda:sm_90"), simulated.device("hopper")
    from ext_backend_cuda.dependent_launches import BufferUses

    x, w, out = normal(device, 1, 1024)[0], drawn("int4", 32, (32, 1024), device), ext.empty((1, 32), device=device)
    call = _window.schedule(m=1, k=256)._call([x, w, 0, 0, 1024, out], {})
    kernel = call.origin.blocks.specialise(call.origin, *call.request(), compiler.properties).kernel
    early, written = ([kernel.buffers[k].dtype for k in each] for each in BufferUses.of(kernel))
    assert (early, written) == ([ext.uint32, ext.float32], [ext.float32])
    before, _, after = compiler.source(kernel).partition("griddepcontrol.wait")
    assert before.count("cp.async.bulk") == before.count("evict_first") == 2
    assert "launch_dependents" in after and "launch_dependents" not in before
