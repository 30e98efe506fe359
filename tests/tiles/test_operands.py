"""What the conformance suite leaves to the host: compile keys, rebinding, and mistakes inside kernels."""

import attrs
import numpy as np
import pytest

import ext
from ext import lang as kl
from ext import tiles
from ext.compiler import Lowering, lower, walk
from ext.errors import CompileError, KindMismatch
from ext.lang import aot, launching
from ext.lang.launching import Grid
from ext.reference.ndarray import PROPERTIES
from ext.testing.conformance.common import words_of
from ext.tiles import Operand, Space, groups, loop, subgroups, threads


@kl.kernel
def copy(w: kl.In, out: kl.Out):
    out[kl.global_id(0), kl.global_id(1)] = w[kl.global_id(0), kl.global_id(1)]


def dense(w, shape):
    out = ext.empty(shape)
    copy.launch(w, out, threads=shape)
    return out.numpy()


def test_buffers_numbers_and_sizes_of_one_class_never_recompile(monkeypatch):
    def read(rows, step, shift):
        codes, scales = np.arange(rows * 64).reshape(rows, 64) % 8, np.arange(rows * 4, dtype="f").reshape(rows, 4)
        w = Operand(ext.asarray(words_of(codes, 4)), "? * n + ?, k", packing="int4", numbers=(step, shift))
        w = w.scaled(Operand(ext.asarray(scales), "n, k // ?", numbers=[16]))
        chosen = np.arange(3) * step + shift
        expected = codes[chosen % rows] * (chosen >= 0)[:, None] * scales[:3].repeat(16, 1)
        np.testing.assert_array_equal(dense(w, (3, 64)), expected)

    read(8, 1, 0)
    monkeypatch.setattr(launching, "specialise", None)
    read(20, 3, 2)
    read(9, -1, 1)
    read(5, 2, -1)


def test_rebound_takes_values_scales_table_and_codebook_in_order():
    def tensors(seed):
        rng = np.random.default_rng(seed)
        host = [rng.integers(0, 4, (3, 16)), rng.random(3, "f"), rng.permutation(3).astype("u4"), rng.random(4, "f")]
        codes, scales, entries, book = host
        return [ext.asarray(each) for each in (words_of(codes, 2), *host[1:])], (book[codes] * scales[:, None])[entries]

    (values, scales, entries, book), before = tensors(0)
    w = Operand(values, "e, k", packing="uint2").codebook(book).indexed(Operand(entries, "t"), coordinate="e")
    w = w.scaled(Operand(scales, "e"))
    others, after = tensors(1)
    np.testing.assert_array_equal(dense(w.rebound(iter(others)), (3, 16)), after)
    np.testing.assert_array_equal(dense(w, (3, 16)), before)
    assert (w.axes, w.element, w.rebound(others).spec) == (("t", "k"), ext.uint32, w.spec)


@kl.kernel
def product(block: tiles.Region, a: kl.In, b: kl.In, out: kl.Out):
    block.store(out, block.multiply(a, b, "k"))


def matrix_product_ir(dtype):
    plan = Space(m=64, n=64, k=64).partition(
        groups(m=32, n=32), loop(k=16, stages=2), subgroups(m=16), loop(m=8), threads(m=1, n=8)
    )
    given = [Operand(ext.empty((64, 64), dtype=dtype, device="meta"), axes) for axes in ("m, k", "k, n", "m, n")]
    return aot.specialised(product, [plan, *given], Grid(plan.groups, plan.group), PROPERTIES)


def test_matrix_units_take_the_dtypes_that_they_have_and_are_emulated_where_not_printed():
    def uses_units(kernel):
        return any(node.op == "matrix_add" for node in walk(kernel.body))

    half = matrix_product_ir(ext.float16)
    assert uses_units(half) and not uses_units(matrix_product_ir(ext.float32))
    assert uses_units(lower(half, PROPERTIES, Lowering(native={"matrix"})))
    assert not uses_units(lower(half, PROPERTIES, Lowering()))
    assert not uses_units(lower(half, attrs.evolve(PROPERTIES, matrix=()), Lowering(native={"matrix"})))


def test_emulated_matrix_units_compute_the_product(monkeypatch):
    device = ext.device("cpu")
    claimed = attrs.evolve(device.properties, kind="gpu", matrix=PROPERTIES.matrix)
    monkeypatch.setattr(device, "properties", claimed)
    a, b = np.random.default_rng(0).integers(-4, 4, (2, 20, 20)).astype(np.float16)
    out, lanes = ext.zeros((20, 20)), claimed.subgroup_size
    levels = groups(m=32, n=16), loop(k=16, stages=1), subgroups(m=16), threads(m=4, n=64 // lanes)
    operands = Operand(ext.asarray(a), "m, k"), Operand(ext.asarray(b), "k, n"), Operand(out, "m, n")
    emitted = []
    monkeypatch.setattr(
        launching, "program_for", lambda *args, real=launching.program_for: emitted.append(args[0]) or real(*args)
    )
    Space(m=20, n=20, k=20).partition(*levels).launch(product, *operands)
    assert any(node.op == "matrix_add" for node in walk(emitted[-1].body))
    np.testing.assert_array_equal(out.numpy(), a.astype("f") @ b)


@pytest.mark.parametrize("axes", ["n, m, k", "k, n, m", "m, k, n"])
@pytest.mark.parametrize(
    "update",
    [
        "acc += part",
        "acc = part + acc",
        "acc = part if step.origin('k') == 0 else acc + part",
        "if step.origin('k') > 0: part = acc + part\n  acc = part",
        "acc = tiles.map(lambda a, b: a + b, acc, part)",
    ],
)
def test_a_carried_tile_takes_its_axes_in_any_order(axes, update):
    kernel = kl.kernel(
        "def k(block: tiles.Region, x: kl.In, out: kl.Out):\n acc = block.full('m, n', 0.0)\n"
        f" for step in block.steps():\n  part = step.reduce(step.load(x), 'k')\n  {update}\n block.store(out, acc)"
    )
    sizes = {"m": 3, "n": 5, "k": 7}
    x = np.arange(105, dtype="f").reshape([sizes[axis] for axis in axes.split(", ")])
    out = ext.empty((3, 5), device="ndarray")
    plan = Space(**sizes).partition(groups(m=4, n=4), loop(k=4), threads(m=2, k=2))
    plan.launch(kernel, Operand(ext.asarray(x, device="ndarray"), axes), Operand(out, "m, n"))
    np.testing.assert_array_equal(out.numpy(), np.einsum(axes.replace(", ", "") + "->mn", x))


@kl.kernel
def total(block: tiles.Region, x: kl.In, rows: kl.InOut, whole: kl.InOut):
    def add(value, m):
        kl.atomic_add(rows, m, value)

    acc = block.full("m", 0.0)
    for step in block.steps():
        acc += step.reduce(step.load(x), "k")
    tiles.map(add, acc, block.coordinates("m"))
    tiles.map(lambda value: kl.atomic_add(whole, 0, value), block.reduce(acc, "m"))


@pytest.mark.parametrize(
    "levels",
    [
        (groups(m=4, k=8), threads(m=1, k=2)),
        (groups(m=2, k=4), threads(m=2, k=1)),
        (groups(m=2, k=12), threads(k=4), loop(k=2)),
    ],
)
def test_an_atomic_in_a_map_counts_each_sum_once_however_it_is_split(levels, device):
    x, rows, whole = np.arange(55, dtype="f").reshape(5, 11), ext.zeros(5, device=device), ext.zeros(1, device=device)
    Space(m=5, k=11).partition(*levels).launch(total, Operand(ext.asarray(x, device=device), "m, k"), rows, whole)
    assert (rows.numpy().tolist(), whole.item()) == (x.sum(1).tolist(), x.sum())


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("block.load(plain)", "tiles.Operand"),
        ("block.store(row, block.load(x))", "reduce it first"),
        ("block.store(x, block.load(x))", "cannot be written"),
        ("block.reduce(block.load(x), 'q')", "distinct names"),
        ("block.multiply(x, row, 'n')", "both factors"),
        ("block.load(x)[0]", "cannot be indexed"),
        ("1 if block.load(x) else 0", "cannot be a condition"),
        ("t = block.full('m', 0.0)\n for step in block.steps(): t += step.load(x)", "same axes"),
        ("block.nothing", "no attribute"),
        ("whole = block.load(x)\n for step in block.steps(): whole + step.load(x)", "same level"),
        ("for step in kl.unroll(block.steps()): held = step.stage(x)\n block.load(held)", "stage the operand again"),
    ],
)
def test_a_mistake_with_tiles_names_its_remedy(body, words):
    kernel = kl.kernel(f"def k(block: tiles.Region, x: kl.In, row: kl.Out, plain: kl.In):\n {body}")
    plan = Space(m=4, n=8).partition(groups(m=2, n=8), loop(n=4), threads(n=2))
    with pytest.raises(CompileError, match=words):
        plan.launch(kernel, Operand(ext.ones((4, 8)), "m, n"), Operand(ext.ones(4), "m"), ext.ones(4))


def test_a_partitioning_runs_only_on_its_own_grid_and_packed_tensors_are_never_outputs():
    plan, x = Space(m=4, n=4, k=4).partition(groups(m=2, n=2, k=4), threads(m=1)), Operand(ext.ones((4, 4)), "m, k")
    with pytest.raises(CompileError, match="grid"):
        product.launch(plan, x, x, x, groups=plan.groups, group=(1, 1, 5))
    with pytest.raises(KindMismatch, match="cannot write"):
        copy.launch(ext.ones((4, 4)), ext.quant.quantize(ext.ones((4, 4)), "int4"), threads=(4, 4))
