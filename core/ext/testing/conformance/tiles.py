"""Tiles give the same answer under any partitioning, up to the ragged edges."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np

import ext
from ext import Device, DType, tiles
from ext import lang as kl
from ext.errors import Refusal
from ext.testing.capabilities import NO_ASYNC_COPIES, NO_FRAGMENTS
from ext.testing.checks import assert_close
from ext.testing.conformance.common import blank, put, raises, same, sample, words_of
from ext.testing.suite import case, case_over, needs
from ext.tiles import Operand, Region, Space, groups, loop, subgroups, threads


@kl.func
def _halved_if_odd(value: Any, column: Any) -> Any:
    if column % 2:
        return value / 2
    return value


@kl.kernel
def _statistics(block: Region, x: kl.In, bias: kl.In, mapped: kl.Out, sums: kl.Out, tops: kl.Out) -> None:
    total, top = block.full("m", 0.0), block.full("m", -1e9)
    for step in block.steps():
        tile = tiles.map(_halved_if_odd, step.load(step.stage(x)) + step.load(bias), step.coordinates("n"))
        step.store(mapped, kl.where(tile > 0, tile, 2 * tile))
        total += step.reduce(kl.exp(tile), "n")
        top = max(top, step.reduce(tile - 20, "n", "max"))
    block.store(sums, total)
    block.store(tops, top)


_WAYS = {
    "alone": (groups(m=2), loop(n=8)),
    "shuffled": (groups(m=4), loop(n=16), threads(m=2, n=4)),
    "shared": (groups(m=3), loop(n=12), subgroups(n=6), loop(m=1), threads(n=2)),
}


@case_over(_WAYS)
def tiles_map_reduce_and_stage_up_to_the_edges(device: Device, way: str) -> None:
    x, bias = sample((9, 40)), sample(40, seed=1)
    mapped, sums, tops = blank(device, (9, 40)), blank(device, 8), blank(device, 8)
    given = (Operand(put(device, x), "m, n"), Operand(put(device, bias), "n"), Operand(mapped, "m, n"))
    Space(m=7, n=37).partition(*_WAYS[way]).launch(_statistics, *given, Operand(sums, "m"), Operand(tops, "m"))
    tile = ((x + bias) / (1 + np.arange(40) % 2))[:7, :37]
    assert_close(mapped, np.pad(np.where(tile > 0, tile, 2 * tile), ((0, 2), (0, 3)), constant_values=7))
    assert_close(sums, np.append(np.exp(tile).sum(1), 7))
    assert_close(tops, np.append(tile.max(1) - 20, 7))


@kl.kernel
def _counting(block: Region, x: kl.In, counts: kl.InOut, before: kl.Out) -> None:
    total = block.full("m", 0)
    for step in block.steps():
        total += step.reduce(step.load(x), "n")
        tiles.map(lambda m, _: kl.atomic_add(counts, (0, m), 1), step.coordinates("m"), step.coordinates("n"))
    old = tiles.map(lambda m, value: kl.atomic_add(counts, (1, m), value), block.coordinates("m"), total)
    for step in block.steps():
        step.store(before, old)


@case_over(_WAYS)
def a_mapped_function_writes_once_for_each_element_in_the_space(device: Device, way: str) -> None:
    x, counts, before = (
        np.arange(360, dtype=np.int32).reshape(9, 40),
        blank(device, (2, 9), ext.int32),
        blank(device, (7, 37), ext.int32),
    )
    plan = Space(m=7, n=37).partition(*_WAYS[way])
    plan.launch(_counting, Operand(put(device, x), "m, n"), counts, Operand(before, "m, n"))
    same(counts, 7 + np.pad(np.array([[37] * 7, x[:7, :37].sum(1)], np.int32), ((0, 0), (0, 2))))
    same(before, np.full((7, 37), 7, np.int32))


@kl.kernel
def _multiply(block: Region, a: kl.In, b: kl.In, out: kl.Out, over: kl.Const[str]) -> None:
    block.store(out, block.multiply(a, b, over))


_PRODUCTS = {
    "dots": (groups(m=2, n=4), loop(k=32), threads(n=2, k=8)),
    "outer": (groups(m=4, n=8), loop(k=2), threads(m=2, n=4)),
    "staged": (groups(m=8, n=16), loop(k=8, stages=2), loop(k=4), threads(m=2, n=4)),
}


@case_over(_PRODUCTS)
def a_product_reads_packed_factors_and_nothing_past_the_space(device: Device, way: str) -> None:
    a, codes, scales = sample((9, 80)), sample((19, 80), ext.int8) >> 4, sample((19, 5))
    a[:, 72:] = np.nan
    w = Operand(put(device, words_of(codes, 4)), "n, k", packing="int4").scaled(
        Operand(put(device, scales), "n, k // 16")
    )
    left = Operand(put(device, a), "m, k") if way == "dots" else Operand(put(device, a.T.copy()), "k, m")
    out = blank(device, (9, 19))
    Space(m=9, n=19, k=72).partition(*_PRODUCTS[way]).launch(_multiply, left, w, Operand(out, "m, n"), "k")
    assert_close(out, a[:, :72] @ (codes * scales.repeat(16, 1))[:, :72].T)


@case_over(((ext.float16, "m k", "k n"), (ext.float16, "k m", "n k"), (ext.bfloat16, "m k", "n k")))
def a_product_on_matrix_units(device: Device, dtype: DType, left: str, right: str) -> None:
    sizes, lanes = {"m": 40, "n": 72, "k": 88}, min(max(device.properties.subgroup_size, 4), 64)
    a, b = (sample(tuple(sizes[axis] for axis in axes.split()), dtype, len(axes)) for axes in (left, right))
    levels = (
        groups(m=32, n=32),
        loop(k=32, stages=2),
        subgroups(m=32, n=16),
        loop(m=lanes // 4, k=2),
        threads(m=1, n=4),
    )
    factors = [Operand(put(device, data), axes.replace(" ", ", ")) for data, axes in ((a, left), (b, right))]
    out = blank(device, (40, 72))
    Space(**sizes).partition(*levels).launch(_multiply, *factors, Operand(out, "m, n"), "k")
    formula = f"{left},{right}->mn".replace(" ", "")
    assert_close(out, np.einsum(formula, a.astype(float), b.astype(float)), rtol=1e-4)


_RINGS = [(16, 128, "m k", "k n"), (16, 128, "k m", "n k"), (32, 64, "m k", "n k"), (32, 64, "k m", "k n")]


@case_over([(dtype, *ring) for dtype, ring in zip((ext.float16, ext.bfloat16) * 2, _RINGS)])
def a_product_copies_several_steps_ahead(
    device: Device, dtype: DType, height: int, width: int, left: str, right: str
) -> None:
    needs(device, NO_ASYNC_COPIES)
    offered = device.properties.intrinsics
    held, sizes = {"m": 200, "n": 136, "k": 344}, {"m": 200, "n": 136, "k": 333}
    a, b = (sample((2, *(held[axis] for axis in axes.split())), dtype, len(axes)) for axes in (left, right))
    formula, cut = f"t{left},t{right}->tmn".replace(" ", ""), np.s_[: sizes["k"]]
    wide = (
        x.astype(float)[(..., *(cut if axis == "k" else np.s_[:] for axis in s.split()))]
        for x, s in ((a, left), (b, right))
    )
    expected = np.einsum(formula, *wide)
    each = 8 if dtype is ext.float16 else 2
    steps = loop(k=64, stages=3), subgroups(m=height, n=width), loop(m=8, n=4 * each), threads(m=1, n=each)
    factors = [Operand(put(device, data), f"t {axes}".replace(" ", ", ")) for data, axes in ((a, left), (b, right))]
    for given in (factors, *[[each.tensor_map() for each in factors]] * ("tensor_map" in offered)):
        out = blank(device, expected.shape)
        plan = Space(t=2, **sizes).partition(groups(t=1, m=128, n=128), *steps)
        plan.launch(_multiply, *given, Operand(out, "t, m, n"), "k")
        assert_close(out, expected, rtol=1e-4)


@case_over(((ext.bfloat16, "int4", 128, 1), (ext.float16, "int4", "channel", 19), (ext.bfloat16, "int4", 32, 5)))
def few_rows_meet_packed_weights_in_registers(device: Device, dtype: DType, scheme: str, block: Any, rows: int) -> None:
    needs(device, NO_FRAGMENTS)
    x, q = sample((rows, 680), dtype), ext.quant.quantize(put(device, sample((77, 680), seed=1)), scheme, block=block)
    expected = x.astype(float) @ ext.quant.dequantize(q).numpy().T
    assert_close(ext.nn.linear(put(device, x), q), expected)


@case
def a_strided_dilated_padded_convolution_is_a_product(device: Device) -> None:
    image, filters = sample((2, 9, 8, 3)), sample((3, 2, 3, 5), seed=1)
    for stride, dilation, pad in ((2, 2, 1), (1, 3, 2)):
        padded = np.pad(image, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * dilation + 1, dilation + 1), (1, 2))
        expected = np.einsum("byxcij,ijcf->byxf", windows[:, ::stride, ::stride, :, ::dilation, ::dilation], filters)
        patches = Operand(put(device, image), "b, ?*y + ?*i - ?, ?*x + ?*j - ?, c", numbers=(stride, dilation, pad) * 2)
        out = blank(device, expected.shape)
        space = Space(b=2, y=out.shape[1], x=out.shape[2], f=5, i=3, j=2, c=tiles.static(3))
        plan = space.partition(groups(b=1, y=2, x=4, f=4), loop(i=1, j=1, stages=1), threads(y=1, x=2))
        plan.launch(
            _multiply, patches, Operand(put(device, filters), "i, j, c, f"), Operand(out, "b, y, x, f"), "i j c"
        )
        assert_close(out, expected)


@case
def ragged_groups_each_meet_their_own_expert(device: Device) -> None:
    x, w, out = sample((8, 6)), sample((4, 6, 5), seed=1), blank(device, (8, 5))
    ends, experts = (Operand(put(device, each, ext.uint32), "g") for each in ([2, 2, 7], [3, 0, 1]))
    rows, results = (
        Operand(each, axes).indexed(ends, run="m") for each, axes in ((put(device, x), "m, k"), (out, "m, n"))
    )
    routed = Operand(put(device, w), "e, k, n").indexed(experts, coordinate="e")
    plan = Space(g=3, m=8, n=5, k=6).partition(groups(g=1, m=2, n=4), loop(k=2), threads(m=1))
    plan.launch(_multiply, rows, routed, results, "k")
    assert_close(out, np.concatenate([x[:2] @ w[3], x[2:7] @ w[1], np.full((1, 5), 7)]))


@kl.kernel
def _through_a_stage(block: Region, x: kl.In, out: kl.Out) -> None:
    block.store(out, block.load(block.stage(x)))


@case
def a_tensor_map_is_read_as_tiles_or_refused(device: Device) -> None:
    data, out = sample((6, 16)), blank(device, (6, 16))
    scales = Operand(put(device, words_of([[127, 128, 126, 130]] * 6, 8)), "m, k // 4", packing="ue8m0")
    x, plan = Operand(put(device, data), "m, k").tensor_map().scaled(scales), Space(m=6, k=16)
    with nullcontext() if "tensor_map" in device.properties.intrinsics else raises(Refusal, "no tensor maps"):
        plan.partition(groups(m=4, k=8), threads(m=1)).launch(_through_a_stage, x, Operand(out, "m, k"))
        same(out, data * np.repeat([1, 2, 0.5, 8], 4))


@kl.kernel
def _copy(block: Region, x: kl.In, out: kl.Out) -> None:
    block.store(out, block.load(x))


@case
def a_table_is_read_where_its_keys_are_cut(device: Device) -> None:
    data, entries = sample((4, 8)), put(device, [2, 0, 3], ext.uint32)
    for keys, level, expected in (
        ("t // 2", groups(t=2), data[[2, 2, 0, 0, 3, 3]]),
        ("t", groups(t=2), np.pad(data[[2, 0, 3]], ((0, 3), (0, 0)))),
        ("t", groups(d=4), data[[2] * 6]),
    ):
        x, out = (
            Operand(put(device, data), "e, d").indexed(Operand(entries, keys), coordinate="e"),
            blank(device, (6, 8)),
        )
        Space(t=tiles.static(6), d=tiles.static(8)).partition(level).launch(_copy, x, Operand(out, "t, d"))
        same(out, expected)
