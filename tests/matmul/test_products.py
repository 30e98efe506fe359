"""The matmul kernel in each of its forms, against NumPy in float64."""

import attrs
import numpy as np
import pytest
from blocks import kernels, simulated

import ext
from ext import lang as kl
from ext.compiler.blocks import tile_sizes
from ext.compiler.blocks.tile_tables import MatmulSchedule
from ext.kernels.matmul import multiply_into
from ext.kernels.matmul_operands import operand_of
from ext.ops.products import product_into
from ext.quant import dequantize, quantize

GPUS = simulated.gpus()


def targets(*others):
    return pytest.mark.parametrize("target", [*others, *GPUS])


def whole(shape, dtype, seed=0):
    """Small integers, whose products sum exactly."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype.dtype)


def laid_out(values, device, transposed):
    return ext.asarray(values.mT.copy(), device=device).mT if transposed else ext.asarray(values, device=device)


def close(found, expected, tolerance):
    np.testing.assert_allclose(found.numpy().astype("f8"), expected, atol=tolerance * abs(expected).max())


SHAPES = {
    "a row": ((1, 600), (600, 70), False, True),
    "a few columns": ((70, 608), (608, 5), False, True),
    "a row, across the weights": ((1, 300), (300, 72), False, False),
    "odd": ((150, 201), (201, 71), False, False),
    "transposed": ((24, 136), (136, 136), True, True),
    "copied to align": ((257, 67), (67, 259), True, False),
    "broadcast": ((2, 1, 19, 40), (1, 3, 40, 24), False, False),
}


@targets("cpu", "hopper")
@pytest.mark.parametrize("shapes", SHAPES)
def test_dense_products_are_exact_on_small_integers(target, shapes):
    device, dtype = simulated.device(target), ext.float32 if target == "cpu" else ext.float16
    a, b = (whole(shape, dtype, seed) for seed, shape in enumerate(SHAPES[shapes][:2]))
    expected = a.astype("f") @ b.astype("f")
    given = (laid_out(x, device, flag) for x, flag in zip((a, b), SHAPES[shapes][2:]))
    out = ext.empty(expected.shape, dtype=dtype, device=device)
    product_into(out, *(ext.broadcast_to(x, (*expected.shape[:-2], *x.shape[-2:])) for x in given))
    np.testing.assert_array_equal(out.numpy(), expected)


def test_an_unaligned_product_fits_in_32_kib_with_small_cooperative_matrices():
    device = simulated.device("lavapipe")
    a, b = whole((64, 40), ext.float16), whole((100, 40), ext.float16, 1)
    out, given = ext.empty((64, 100), ext.float16, device=device), (ext.asarray(x, device=device) for x in (a, b))
    multiply_into(out, *map(operand_of, given), ext.float16, None, MatmulSchedule(64, 64))
    np.testing.assert_array_equal(out.numpy(), a.astype("f") @ b.astype("f").T)


def test_int8_fragments_are_aligned_when_rows_lie_across_k():
    device, a, b = simulated.device("fragments"), whole((20, 40), ext.int8), whole((40, 24), ext.int8, 1)
    out = ext.empty((20, 24), dtype=ext.int32, device=device)
    product_into(out, laid_out(a, device, True), laid_out(b, device, False))
    np.testing.assert_array_equal(out.numpy(), a.astype("i") @ b)


@pytest.mark.parametrize("transposed", [False, True])
def test_packed_panels_on_a_cpu_serve_every_edge(transposed):
    """The tiles are whole neither in panels nor in register blocks."""
    for m, n in (41, 99), (49, 23), (7, 121), (93, 57):
        a, b, out = whole((m, 291), ext.float32), whole((n, 291), ext.float32, 1), ext.empty((m, n), device="cpu")
        operands = (operand_of(laid_out(x, "cpu", transposed)) for x in (a, b))
        multiply_into(out, *operands, ext.float32, tiles=tile_sizes.MatmulSchedule(56, 104, 256))
        np.testing.assert_array_equal(out.numpy(), a @ b.T)


@targets("hopper", "ampere", "opaque", "webgpu")
@pytest.mark.parametrize("scheme", [None, "int4"])
@pytest.mark.slow
def test_every_candidate_gives_the_same_product(target, scheme):
    device, x, w = simulated.device(target), whole((20, 544), ext.float16), whole((70, 544), ext.float16, 1)
    w[:, ::32] = 7  # so that each scale is 1
    weights, bias = ext.asarray(w, device=device), ext.asarray(whole(70, ext.float32), device=device)
    a, b = operand_of(ext.asarray(x, device=device)), operand_of(quantize(weights, scheme) if scheme else weights)
    offered = tile_sizes.candidates(device.properties, ext.float16, 1, 20, 70, a.traits, b.traits)
    for position, tiles in enumerate(dict.fromkeys(each._replace(span=0) for _, each in offered)):
        out = ext.empty((20, 70), device=device)
        multiply_into(out, a, b, ext.float16, bias, tiles._replace(span=position % 3))
        np.testing.assert_array_equal(out.numpy(), x.astype("f") @ w.astype("f").T + bias.numpy(), str(tiles))


def test_jit_keeps_cublas_for_the_shapes_that_it_ran_faster_on_an_h200():
    hopper = attrs.evolve(simulated.device("hopper").properties, compute_units=132)
    slower = (90, 4096, 4096), (696, 4096, 4096), (3000, 1024, 4096), (200, 18944, 3584), (1978, 768, 3072)
    faster = (15335, 3072, 768), (8192, 2304, 768), (2048, 14336, 4096), (4096, 4096, 4096), (32, 2304, 768)
    chosen = [shape for shape in slower + faster if tile_sizes.rivals_a_library(hopper, ext.bfloat16, 1, *shape)]
    assert chosen == list(faster)


QUANTIZED = [
    (1, "int4", 32, ext.bfloat16),
    (11, "nvfp4", None, ext.float16),
    (9, "mxfp4", None, ext.bfloat16),
    (13, "int4", 128, ext.float16),
    (7, "int4", 32, ext.bfloat16),
    (2, "nf4", None, ext.bfloat16),
    (3, "int8", "channel", ext.bfloat16),
    (140, "nvfp4", None, ext.bfloat16),
]


@targets("cpu", "hopper")
@pytest.mark.parametrize(("rows", "scheme", "block", "dtype"), QUANTIZED)
def test_quantized_weights_serve_any_number_of_rows(target, rows, scheme, block, dtype):
    device, rng = simulated.device(target), np.random.default_rng(0)
    x = rng.standard_normal((rows, 1100)).astype(dtype.dtype)
    w = quantize(ext.asarray(rng.standard_normal((70, 1100), "f"), device=device), scheme, block=block)
    found = ext.nn.linear(ext.asarray(x, device=device), w)
    close(found, x.astype("f8") @ dequantize(w).numpy().T, 1e-3 if dtype is ext.float16 else 8e-3)


@targets("hopper")
@pytest.mark.parametrize(("scheme", "block"), [("int4", 32), ("nvfp4", None), ("uint4", 128)])
def test_weights_that_are_decoded_for_wgmma_are_within_a_rounding(target, scheme, block):
    """The identity reads the weights back. The tile's rows are no power of two."""
    device, values = simulated.device(target), np.random.default_rng(0).standard_normal((70, 160), "f")
    w = quantize(
        ext.asarray(values * 2.0 ** np.arange(-35, 35, dtype="f")[:, None], device=device), scheme, block=block
    )
    x, out = ext.eye(160, dtype=ext.bfloat16, device=device), ext.empty((160, 70), device=device)
    multiply_into(
        out, operand_of(x), operand_of(w), x.dtype, tiles=tile_sizes.MatmulSchedule(96, 64, 128, flipped=True)
    )
    np.testing.assert_allclose(out.numpy(), dequantize(w).numpy().T, rtol=2.0**-8 * 1.02)


@kl.block
def _part_of_a_product(x: kl.In, w: kl.In, stop: int, out: kl.Out, rounded: kl.Const[bool]):
    for m, n in kl.grid(kl.tiles(x.shape[0], size=8), kl.tiles(w.shape[0], size=16)):
        acc = kl.zeros((m, n))
        for k in kl.tiles(stop):
            acc += x[m, k] @ (w[n, k].astype(x.dtype) if rounded else w[n, k]).T
        out[m, n] = acc


@targets("hopper")
@pytest.mark.parametrize(
    ("scheme", "block", "rounded"), [("uint4", 128, False), ("nvfp4", 16, False), ("int4", 32, True)]
)
def test_a_thin_sum_may_stop_within_a_block_of_scales(target, scheme, block, rounded):
    device, rng = simulated.device(target), np.random.default_rng(0)
    x, values = rng.standard_normal((8, 512)).astype(ext.bfloat16.dtype), rng.standard_normal((16, 512), "f")
    values[:, 256:] = 0 if scheme == "nvfp4" else np.nan
    w, out = quantize(ext.asarray(values, device=device), scheme, block=block), ext.empty((8, 16), device=device)
    _part_of_a_product.launch(ext.asarray(x, device=device), w, 171, out, rounded)
    dense = dequantize(w).numpy()[:, :171].astype(x.dtype if rounded else "f")
    close(out, x[:, :171].astype("f8") @ dense.astype("f8").T, 1e-3 if rounded else 1e-6)


@targets("cpu", "hopper", "ampere")
@pytest.mark.parametrize(
    ("scheme", "blocks"), [("fp8", ("tensor", "channel")), ("fp8", (128, 128)), ("int8", ("channel", 64))]
)
@pytest.mark.slow
def test_both_sides_may_be_quantized(target, scheme, blocks):
    device, rng = simulated.device(target), np.random.default_rng(0)
    x, w = (
        quantize(ext.asarray(rng.standard_normal(shape, "f"), device=device), scheme, block=block)
        for shape, block in zip(((2, 35, 416), (72, 416)), blocks)
    )
    expected = dequantize(x).numpy().astype("f8") @ dequantize(w).numpy().T
    close(ext.nn.linear(x, w), expected, 1e-3 if target == "cuda" else 1e-5)


def test_explain_names_the_pipeline_and_the_instruction():
    device = simulated.device("hopper")

    def explained(kernel, dtype, scheme=None):
        a, w, bias = (ext.zeros(shape, dtype=dtype, device=device) for shape in ((256, 256), (256, 256), 256))
        return kernel.explain(a, quantize(w, scheme) if scheme else w, bias, ext.zeros((256, 256), device=device))

    decoded = explained(kernels.matmul, ext.bfloat16, "int4")
    assert "left operand in registers" in decoded and "TMA" in decoded and "wgmma" in decoded
    assert "is computed into shared memory, in" in explained(kernels.matmul.schedule(n=32), ext.bfloat16, "int4")
    assert "thin matmul, by mma" in explained(kernels.matmul.schedule(m=16), ext.bfloat16, "int4")
    assert all("wgmma m64n128k32" in explained(kernels.matmul, dtype) for dtype in (ext.int8, ext.float8_e4m3fn))


@pytest.mark.parametrize("target", ["cpu", "vulkan", "wgpu", "opencl", *GPUS[:1]])
def test_a_long_sum_is_as_accurate_as_numpys(target):
    device = simulated.device(target)
    ones = ext.ones(20_000_000, device=device)
    assert (ones @ ones).item() == 20_000_000
    x = np.random.default_rng(0).random(4_000_000, "f")
    exact, given = x.astype("f8") @ x.astype("f8"), ext.asarray(x, device=device)
    results = [ext.jit(ext.matmul)(given, given).item() for _ in range(2)]
    assert results[0] == results[1] == pytest.approx(exact, abs=max(2e-6 * exact, 1.1 * abs(x @ x - exact)))


@targets("cpu", "hopper")
@pytest.mark.parametrize(("rows", "count"), [(100, 3), (3, 5)])
def test_routed_rows_meet_their_own_experts_forward_and_backward(target, rows, count):
    device, dtype = simulated.device(target), ext.float32 if target == "cpu" else ext.float16
    x, w, grad = (whole(shape, dtype, k) for k, shape in enumerate(((rows, 72), (count, 40, 72), (rows, 40))))
    experts = np.random.default_rng(1).integers(-1, count + 1, rows)
    chosen = w.astype("f")[experts % count] * ((experts >= 0) & (experts < count))[:, None, None]
    expected = [
        np.einsum("tk,tnk->tn", x.astype("f"), chosen),
        np.einsum("tn,tnk->tk", grad.astype("f"), chosen),
        np.stack([grad[experts == e].astype("f").T @ x[experts == e].astype("f") for e in range(count)]),
    ]
    x[experts < 0] = grad[experts == count] = np.nan
    *inputs, grad, experts = (ext.asarray(each, device=device) for each in (x, w, grad, experts.astype("i")))
    out, pull_back = ext.vjp(lambda x, w: ext.nn.routed_linear(x, w, experts), *inputs)
    for found, wanted in zip((out, *pull_back(grad)), expected, strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted)


def test_an_expert_with_several_tiles_of_rows_on_a_cpu():
    test_routed_rows_meet_their_own_experts_forward_and_backward("cpu", 1700, 2)


@targets("cpu", "webgpu")
def test_rows_are_grouped_stably_across_shares(target):
    from ext.kernels.routed import grouped

    experts = np.random.default_rng(0).integers(0, 4, 5000).astype("I")
    order, starts = grouped(ext.asarray(experts, device=simulated.device(target)), 2)
    np.testing.assert_array_equal(order.numpy(), np.argsort(np.minimum(experts, 2), kind="stable"))
    assert starts.numpy().tolist() == [0, (experts < 1).sum(), (experts < 2).sum(), 5000]


@targets("webgpu")
def test_a_quotient_that_is_rounded_is_exact(target):
    @ext.lang.block
    def thirds(x: ext.lang.In, by: float, out: ext.lang.Out):
        for m in ext.lang.grid(ext.lang.tiles(x.shape[0])):
            out[m] = ext.lang.floor(x[m] / by)

    device, x = simulated.device(target), np.arange(2048, dtype="f2")
    thirds.launch(ext.asarray(x, device=device), 41.0, out := ext.empty(2048, device=device))
    np.testing.assert_array_equal(out.numpy(), x.astype("f") // 41)


@kl.block
def _two_products(x: kl.In, y: kl.In, w: kl.In, out: kl.Out):
    for m, n in kl.grid(kl.tiles(x.shape[0], size=2), kl.tiles(w.shape[0], size=16)):
        first, second = kl.zeros((m, n)), kl.zeros((m, n))
        for k in kl.tiles(x.shape[1], size=64):
            weights = w[n, k].T
            first += x[m, k] @ weights
            second += y[m, k] @ weights
        out[0, m, n], out[1, m, n] = first, second


@kl.block
def _both_scaled(x: kl.In, y: kl.In, scales: kl.In, out: kl.Out):
    for m, n in kl.grid(kl.tiles(x.shape[0], size=32), kl.tiles(y.shape[0], size=32)):
        acc = kl.zeros((m, n))
        for k in kl.tiles(x.shape[1], size=64):
            own = scales[k]
            acc += (x[m, k] * own).astype(x.dtype) @ (y[n, k] * own).astype(x.dtype).T
        out[m, n] = acc


@kl.block
def _outer_and_inner(x: kl.In, rows: int, outer: kl.Out, inner: kl.Out):
    for m, k in kl.grid(kl.tiles(rows, size=16), kl.tiles(1, size=1)):
        column = x[m, k]
        outer[m, :] = column @ kl.full((k, 2), 1.0)
        inner[k, :] = column.T @ kl.full((m, 2), 1.0)


@targets("webgpu")
def test_a_column_is_padded_for_the_product_that_sums_it(target):
    device = simulated.device(target)
    x, (outer, inner) = ext.asarray([[1.0], [2.0], [np.nan]], device=device), ext.zeros((2, 2, 2), device=device)
    _outer_and_inner.launch(x, 2, outer, inner)
    assert outer.tolist() == [[1, 1], [2, 2]] and inner[0].tolist() == [3, 3]


@targets("hopper", "ampere", "webgpu")
def test_a_prefetched_load_may_have_two_uses(target):
    device = simulated.device(target)
    x, y, w = values = [whole((rows, 256), ext.float16, seed) for seed, rows in enumerate((2, 2, 16))]
    own, out = [ext.asarray(each, device=device) for each in values], ext.empty((2, 2, 16), device=device)
    _two_products.launch(*own, out)
    np.testing.assert_array_equal(out.numpy(), np.stack([x, y]).astype("f") @ w.T)
    _both_scaled.launch(own[0], own[2], own[1][0], out[0])
    np.testing.assert_array_equal(out[0].numpy(), (x * y[0]).astype("f") @ (w * y[0]).T)
