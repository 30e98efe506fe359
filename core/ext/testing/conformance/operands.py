"""One kernel source reads packed, scaled, projected, routed and paged operands."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

import ext
from ext import Device
from ext import lang as kl
from ext.testing.checks import assert_close
from ext.testing.conformance.common import blank, meanings, put, same, sample, words_of
from ext.testing.suite import case, case_over
from ext.tiles import Operand, vectors


@kl.kernel
def _read(w: kl.In, out: kl.Out, width: kl.Const[int], shift: kl.Const[int], default: kl.Const[Any]) -> None:
    *row, piece = (kl.global_id(axis) for axis in range(w.ndim))
    kl.store(out, (*row, piece * width), kl.load(w, (*row, piece * width + shift), default, width=width))


def _dense(w: Operand, shape: tuple[int, ...], width: int = 1, shift: int = 0, default: float = 0) -> Any:
    out = blank(w.values.device, shape)
    _read.launch(w, out, width, shift, default, threads=(*shape[:-1], -(-shape[-1] // width)))
    return out.numpy()


def _table(device: Device, entries: Any, keys: str) -> Operand:
    return Operand(put(device, np.array(entries, np.uint32)), keys)


@case
def the_first_value_is_in_the_low_bits(device: Device) -> None:
    for packing, word, expected in (
        ("int4", 0x3087E2F1, [1, -1, 2, -2, 7, -8, 0, 3]),
        ("e2m1", 0x5380F721, [0.5, 1, 6, -6, 0, -0.0, 1.5, 3]),
    ):
        found = _dense(Operand(put(device, [word], ext.uint32), "k", packing=packing), (8,))
        same(found.view(np.uint32), np.array(expected, np.float32).view(np.uint32))


@case_over(("int8", "int4", "int2", "e2m1", "e4m3", "e5m2", "ue8m0", "uint1", "uint3", "uint4", "uint12", "uint16"))
def every_code_decodes(device: Device, packing: str) -> None:
    table = meanings(packing)
    # The least ue8m0 is subnormal, which a GPU may flush.
    codes = (
        np.random.default_rng(0)
        .permutation(np.resize(np.arange(packing == "ue8m0", len(table)), 1 << 16))
        .reshape(-1, 256)
    )
    w = Operand(put(device, words_of(codes, len(table).bit_length() - 1)), "n, k", packing=packing)
    same(_dense(w, codes.shape, 32 if packing != "uint3" else 4), table[codes])


@case_over(((1, 0), (4, 0), (8, 3), (16, -16)))
def chained_scales_and_offsets_stop_at_the_edges(device: Device, width: int, shift: int) -> None:
    rng, n, k = np.random.default_rng(1), 3, 75
    codes, blocks, zeros = rng.integers(0, 16, (n, 80)), rng.integers(40, 70, (n, 5)), rng.integers(0, 4, (n, 4))
    rows, steps = sample(n), sample((n, 4), seed=2)
    offsets = Operand(put(device, words_of(zeros, 2)), "n, k // 24", packing="uint2")
    w = (
        Operand(put(device, words_of(codes, 4)), "n, k", packing="e2m1", shape=(n, k))
        .scaled(Operand(put(device, words_of(blocks, 8)), "n, k // 16", packing="e4m3"))
        .scaled(Operand(put(device, np.float32(0.25)), ""))
        .offset(offsets.scaled(Operand(put(device, steps), "n, k // 24")).scaled(-2))
        .offset(Operand(put(device, rows), "n"))
    )
    values = meanings("e2m1")[codes] * meanings("e4m3")[blocks].repeat(16, 1) * 0.25
    values += (zeros * steps * -2).repeat(24, 1)[:, :80] + rows[:, None]
    for default in (0, -9.0):
        expected = np.full((n + 1, 128), float(default))
        expected[:n, 16 : 16 + k] = values[:, :k]
        assert_close(_dense(w, (n + 1, 96), width, shift, default), expected[:, 16 + shift : 112 + shift])


@case_over(((2, 16), (4, 16), (5, 2)))
def a_codebook_gives_its_entries_and_zero_outside(device: Device, bits: int, width: int) -> None:
    codes, table = sample((3, 64), ext.uint8) % (1 << bits), sample((1 << bits) + 3) + 5
    w = Operand(put(device, words_of(codes, bits)), "n, k", packing=f"uint{bits}", shape=(3, 64))
    same(_dense(w.codebook(put(device, table)), (4, 80), width), np.pad(table[codes], ((0, 1), (0, 16))))


@case
def a_projection_takes_numbers_at_launch(device: Device) -> None:
    data, i, j = sample((5, 7)), *np.ogrid[:6, :9]
    x = put(device, data)
    for numbers in ((2, -3, 2, 3), (-1, 4, 1, 1), (0, 2, 5, 2)):
        a, b, c, d = numbers
        rows, columns = np.broadcast_arrays(a * i + b, (i - j * c + 9) // d)
        nearest = data[rows.clip(0, 4), columns.clip(0, 6)]
        inside = (rows == rows.clip(0, 4)) & (columns == columns.clip(0, 6))
        for boundary, expected in (("zero", nearest * inside), ("clamp", nearest)):
            w = Operand(x, "? * i + ?, (i - j * ? + 9) // ?", numbers=numbers, boundary=boundary)  # type: ignore[arg-type]
            same(_dense(w, (6, 9), 2), expected)
    same(_dense(Operand(x[0], "m, n -> m"), (8, 4), 4), np.append(data[0], 0)[:, None].repeat(4, 1))


@kl.kernel
def _number(out: kl.InOut, counts: kl.InOut) -> None:
    i, j = kl.global_id(0), kl.global_id(1) * 4
    kl.store(out, (i, j), kl.vector(0, 1, 2, 3) + j + 100 * i)
    kl.atomic_add(counts, (i, j), 1)


@case
def writes_outside_are_dropped(device: Device) -> None:
    pool, counts = blank(device, (3, 2, 8)), put(device, np.zeros(4, np.int32))
    paged = Operand(pool[:, :, :7], "b, s, d", shape=(None, None, 6)).paged(_table(device, [[2, 9, 0]], "b, s"))
    _number_pages.launch(paged, threads=(8, 2))
    expected = np.full((3, 2, 8), 7.0)
    expected[[2, 0], :, :6] = 100 * np.array([[0, 1], [4, 5]])[..., None] + np.arange(6)
    same(pool, expected)
    out = blank(device, (2, 6))
    _number.launch(Operand(out, "i - 1, j - 2", boundary="clamp"), Operand(counts, "i, j -> i + 1"), threads=(4, 3))
    same(out, 100 * np.arange(1, 3)[:, None] + np.arange(2, 8))
    same(counts, [0, 3, 3, 3])


@kl.kernel
def _number_pages(pool: kl.Out) -> None:
    s, d = kl.global_id(0), kl.global_id(1) * 4
    kl.store(pool, (0, s, d), kl.vector(0, 1, 2, 3) + d + 100 * s)


@case
def a_routed_operand_takes_its_key_as_an_index(device: Device) -> None:
    codes, scales = sample((3, 2, 16), ext.int8) >> 4, sample((3, 2))
    w = Operand(put(device, words_of(codes, 4)), "e, n, k", packing="int4").scaled(Operand(put(device, scales), "e, n"))
    routed = w.indexed(_table(device, [2, 0, 3, 2**32 - 1, 2], "t"), coordinate="e")
    experts = np.append(codes * scales[..., None], np.zeros((1, 2, 16)), 0)
    assert_close(_dense(routed, (6, 2, 16), 8), experts[[2, 0, 3, 3, 2, 3]])


@case
def runs_end_where_their_table_says(device: Device) -> None:
    data = sample((6, 4))
    for ends in ([2, 2, 5], [[1, 3], [3, 9]]):
        flat = [0, *np.ravel(ends)]
        expected = np.zeros((len(flat) - 1, 5, 4))
        for group, rows in enumerate(data[start:end] for start, end in itertools.pairwise(flat)):
            expected[group, : len(rows)] = rows
        w = Operand(put(device, data), "m, k").indexed(_table(device, ends, "f, g"[-3 * np.ndim(ends) + 2 :]), run="m")
        same(_dense(w, (*np.shape(ends), 5, 4), 4), expected.reshape(*np.shape(ends), 5, 4))


@case_over((4, 3))
def no_page_entry_reads_outside_the_pool(device: Device, page: int) -> None:
    whole, scales = sample((7, page, 8)), sample((5, page))
    entries = np.array([[3, 0, 5], [2**31, 4, 2**32 - 1]])
    table = _table(device, entries, "b, s")
    pool = Operand(put(device, whole)[1:6], "b, s, d").scaled(Operand(put(device, scales), "b, s").paged(table))
    pages = np.append(whole[1:6] * scales[..., None], np.zeros((1, page, 8)), 0)
    expected = np.pad(pages[entries.clip(0, 5)].reshape(2, 3 * page, 8), ((0, 1), (0, 2), (0, 0)))
    assert_close(_dense(pool.paged(table), expected.shape, 4), expected)
    covering = Operand(put(device, whole)[1:6], "b, s, d").paged(_table(device, [[3, 0]], "b, s"), covering=True)
    same(_dense(covering, (1, 3 * page, 8), 4)[0], whole[1:6][[3, 0, 0]].reshape(-1, 8))


@kl.kernel
def _raw(w: kl.In, exact: kl.Out, out: kl.InOut) -> None:
    i = kl.global_id()
    lines = vectors(out, ext.uint32, 2)
    lines[i] += vectors(w, ext.uint32, 2)[i]
    exact[i] = kl.load(w, i, dtype=ext.int32) // 2


@case
def a_reader_chooses_the_type_or_takes_raw_vectors(device: Device) -> None:
    codes = sample(16, ext.int8)
    exact, out = blank(device, 2, ext.int32), blank(device, 4, ext.uint32)
    w = Operand(put(device, words_of(codes, 8)), "k", packing="int8", width=2)
    _raw.launch(w, exact, Operand(out, "k", width=2), threads=2)
    same(out, words_of(codes, 8) + np.uint32(7))
    same(exact, codes[:2] // 2)
