"""Every misuse of an operand or a partitioning is a `Refusal` on the host, with its reason and its numbers."""

import pickle

import pytest

import ext
from ext import lang as kl
from ext import tiles
from ext.errors import Refusal
from ext.tiles import Operand, Space, groups, loop, threads
from ext.tiles.refusals import REASONS


def floats(*shape):
    return ext.zeros(shape)


def words(*shape):
    return ext.zeros(shape, dtype=ext.uint32)


def table(keys):
    return Operand(words(*[2] * len(keys.split(","))), keys)


def indices(bits=4):
    return Operand(words(4), "k", packing=f"uint{bits}")


def pool():
    return Operand(floats(4, 2, 8), "b, s, d")


def mapped():
    return Operand(floats(4, 4, 8), "b, s, d").tensor_map()


@kl.kernel
def subscript(x: kl.In, out: kl.Out):
    out[(0,) * out.ndim] = x[(0,) * x.ndim]


@kl.kernel
def raw(x: kl.In, out: kl.Out, dtype: kl.Const[object], width: kl.Const[int]):
    out[0] = tiles.vectors(x, dtype, width)[0]


@kl.kernel
def load(block: tiles.Region, x: kl.In):
    for step in block.steps():
        step.load(x)


@kl.kernel
def totals(block: tiles.Region, x: kl.In, out: kl.Out):
    for step in block.steps():
        step.store(out, step.reduce(step.load(x), "k"))


def sum_rows(*levels):
    Space(m=2, k=8).partition(*levels).launch(totals, Operand(floats(2, 8), "m, k"), Operand(floats(2), "m"))


def run(x, *levels, **extents):
    Space(**extents).partition(*levels).launch(load, x)


def as_vectors(x, dtype, width):
    raw.launch(x, floats(8), dtype, width, threads=1)


MISUSES = [
    ("projection_unreadable", {"text": "m * n"}, lambda: Operand(floats(4), "m * n")),
    ("projection_unreadable", {}, lambda: Operand(floats(4), "m // 0")),
    ("projection_unreadable", {}, lambda: Operand(floats(4), "m // 2 + 1")),
    ("projection_unreadable", {}, lambda: Operand(floats(4), "m -> n")),
    ("projection_unreadable", {}, lambda: Operand(floats(4), "m +")),
    ("projection_rank", {"dimensions": 1, "rank": 2}, lambda: Operand(floats(4, 4), "m")),
    ("runtime_count", {"expected": 2, "given": 1}, lambda: Operand(floats(4), "? * m + ?", numbers=[2])),
    ("runtime_count", {"expected": 0, "given": 1}, lambda: Operand(floats(4), "m", numbers=[2])),
    ("runtime_number", {"position": 1, "value": 0}, lambda: Operand(floats(4), "(m + ?) // ?", numbers=[0, 0])),
    ("runtime_number", {"value": 2**31}, lambda: Operand(floats(4), "? * m", numbers=[2**31])),
    ("shape_unfit", {"held": (32,)}, lambda: Operand(words(4), "k", packing="int4", shape=[33])),
    ("packing_unknown", {"packing": "int3"}, lambda: Operand(words(4), "k", packing="int3")),
    ("packed_not_u32", {"dtype": ext.int32}, lambda: Operand(ext.zeros(4, dtype=ext.int32), "k", packing="int4")),
    ("width_unfit", {"width": 4, "extent": 6}, lambda: Operand(floats(6), "k", width=4)),
    ("width_unfit", {"stride": 2}, lambda: Operand(floats(8)[::2], "k", width=4)),
    ("written_encoded", {}, lambda: subscript.launch(floats(1), indices(), threads=1)),
    ("axis_missing", {"axis": "n"}, lambda: indices().scaled(Operand(floats(4), "n"))),
    ("axis_missing", {"axis": "k"}, lambda: run(indices(), groups(m=1), m=4)),
    ("axis_missing", {"axis": "n"}, lambda: Space(m=4).partition(groups(n=1))),
    ("codebook_of_values_not_indices", {}, lambda: Operand(words(4), "k", packing="int4").codebook(floats(16))),
    ("codebook_of_values_not_indices", {}, lambda: Operand(floats(4), "k").codebook(floats(16))),
    ("codebook_not_plain", {}, lambda: indices().codebook(floats(4, 4))),
    ("codebook_not_plain", {}, lambda: indices().codebook(Operand(floats(16), "i", width=4))),
    ("codebook_not_plain", {}, lambda: indices().codebook(Operand(floats(16), "i").scaled(2))),
    ("codebook_not_plain", {}, lambda: indices(2).codebook(indices())),
    ("codebook_short", {"entries": 15, "bits": 4}, lambda: indices().codebook(floats(15))),
    ("table_not_u32", {"dtype": ext.float32}, lambda: pool().indexed(Operand(floats(2), "t"), coordinate="b")),
    ("table_not_u32", {}, lambda: pool().indexed(indices(), coordinate="b")),
    ("table_not_u32", {}, lambda: pool().indexed(Operand(words(4), "t", width=2), run="b")),
    ("table_rank", {"keys": 2, "rank": 1}, lambda: pool().indexed(Operand(words(4), "t + u"), coordinate="b")),
    ("placed_twice", {"kind": "pages"}, lambda: pool().paged(table("b, s")).indexed(table("t"), coordinate="d")),
    ("placed_axis_missing", {"axis": "e"}, lambda: pool().indexed(table("t"), coordinate="e")),
    ("placed_axis_missing", {"axis": "x"}, lambda: pool().paged(table("b, x"))),
    ("placed_along_vector", {"width": 8}, lambda: indices().indexed(table("t"), coordinate="k")),
    ("placed_along_vector", {"width": 4}, lambda: Operand(floats(8), "m", width=4).indexed(table("g"), run="m")),
    (
        "placed_along_vector",
        {"axis": "b", "width": 4},
        lambda: pool().scaled(Operand(words(1), "b", packing="e4m3")).indexed(table("t"), coordinate="b"),
    ),
    (
        "keys_cut_at_two_levels",
        {"keys": ("f", "g"), "level": 0},
        lambda: run(
            Operand(floats(4), "m").indexed(table("f, g"), run="m"), groups(f=1, m=4), loop(g=1), m=4, f=2, g=2
        ),
    ),
    ("paging_keys", {"keys": ("b",)}, lambda: pool().paged(table("b"))),
    ("paging_not_direct", {"axis": "s"}, lambda: Operand(floats(4, 2), "b, 2 * s").paged(table("b, s"))),
    ("paging_moved_by_runs", {}, lambda: pool().indexed(table("g"), run="s").paged(table("b, s"))),
    ("paging_moved_by_runs", {}, lambda: mapped().paged(table("b, s"))),
    ("scales_of_a_pool_unpaged", {"axis": "b"}, lambda: pool().scaled(Operand(floats(4), "b")).paged(table("b, s"))),
    ("scales_of_a_pool_unpaged", {"axis": "s"}, lambda: pool().paged(table("b, s")).offset(Operand(floats(2), "s"))),
    ("tensor_map_layout", {"strides": (3, 1)}, lambda: Operand(floats(4, 3), "m, k").tensor_map()),
    ("index_of_a_tensor_map", {}, lambda: mapped().indexed(table("t"), coordinate="b")),
    ("tensor_map_scales", {}, lambda: mapped().scaled(Operand(floats(4), "b"))),
    ("tensor_map_read_directly", {}, lambda: subscript.launch(mapped(), floats(1), threads=1)),
    ("tensor_map_read_directly", {}, lambda: as_vectors(mapped(), ext.float32, 1)),
    ("tensor_map_unsupported", {}, lambda: run(mapped(), groups(b=1, s=1, d=8), b=4, s=4, d=8)),
    ("rebound_tensor_map", {}, lambda: mapped().rebound([floats(4, 4, 8)])),
    ("rebound_count", {"expected": 2, "given": 1}, lambda: indices().codebook(floats(16)).rebound([words(4)])),
    ("rebound_layout", {"position": 0, "given": "uint32[5]"}, lambda: indices().rebound([words(5)])),
    (
        "vectors_element",
        {"bound": ext.float32, "asked": ext.int32},
        lambda: as_vectors(Operand(floats(8), "k"), ext.int32, 1),
    ),
    ("vectors_width", {"bound": 2, "asked": 4}, lambda: as_vectors(Operand(floats(8), "k", width=2), ext.float32, 4)),
    ("levels_order", {}, lambda: Space(m=4).partition(loop(m=2), groups(m=1))),
    ("level_size", {"size": 3, "within": 4}, lambda: Space(m=4).partition(groups(m=4), threads(m=3))),
    ("sum_in_parts", {"axis": "k"}, lambda: sum_rows(groups(m=1, k=4))),
    ("sum_in_parts", {"axis": "k"}, lambda: sum_rows(groups(m=1, k=8), threads(k=4), loop(k=4))),
    ("codebook_not_plain", {}, lambda: indices().codebook(Operand(floats(16), "entry", shape=[3]))),
    ("table_not_u32", {}, lambda: pool().paged(Operand(words(2, 2), "b, s", boundary="clamp"))),
    ("axis_not_static", {"axis": "m"}, lambda: Space(m=4).partition(threads(m=1))),
    ("axis_not_static", {"axis": "k"}, lambda: run(indices(), groups(m=1), m=4, k=4)),
]


@pytest.mark.parametrize(("reason", "numbers", "misuse"), MISUSES, ids=[misuse[0] for misuse in MISUSES])
def test_a_misuse_is_refused_with_its_numbers(reason, numbers, misuse):
    with pytest.raises(Refusal, match=reason) as caught:
        misuse()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert error.reason == reason
        assert {name: error.numbers[name] for name in numbers} == numbers


def test_every_reason_has_a_test():
    assert {reason for reason, _, _ in MISUSES} == set(REASONS)
