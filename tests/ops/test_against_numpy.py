"""The built-in ops' corners and errors. The conformance suite has their common cases."""

import copy
import itertools

import numpy as np
import pytest

import ext
from ext import errors
from ext.testing import assert_close, check_gradients

DATA = np.random.default_rng(0).standard_normal((4, 5, 6)).astype(np.float32)
ITEMS = [1, -2, slice(None), slice(3, 0, -2), slice(9, None), None, ..., [2, 0], [[1], [-1]]]


def test_every_short_index_matches_numpy():
    x = ext.asarray(DATA, device="ndarray")
    for key in itertools.product(ITEMS, repeat=3):
        if key.count(...) > 1:
            continue
        assert_close(x[key], DATA[key], what=f"x[{key}]")
        expected, target = DATA.copy(), ext.asarray(DATA, device="ndarray")
        expected[key] = target[key] = 9
        assert_close(target, expected, what=f"x[{key}] = 9")


@pytest.mark.parametrize("seed", range(40))
def test_reshape_is_a_view_exactly_when_numpys_is(seed):
    rng = np.random.default_rng(seed)
    key, order = (
        tuple(slice(None, None, rng.choice([1, 1, 2, -1])) for _ in range(3)),
        rng.permutation(3) if seed % 2 else range(3),
    )
    base = ext.asarray(DATA, device="ndarray")
    ours, theirs = ext.permute_dims(base[key], list(order)), DATA[key].transpose(order)
    a, b, c = theirs.shape
    for shape in ((a * b, c), (a, 1, b * c), (-1,), (a, b, 1, c), (c, b, a)):
        result = ext.reshape(ours, shape)
        assert_close(result, theirs.reshape(shape))
        assert (result._storage is base._storage) == np.shares_memory(theirs.reshape(shape), DATA)


def test_promotion_matches_numpy_within_a_category_and_floats_win_across():
    names = (
        ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"],
        ["float16", "float32", "float64", "complex64"],
    )
    for a, b in itertools.chain(*(itertools.product(each, each) for each in names)):
        x, y = (ext.ones(1, dtype=name, device="ndarray") for name in (a, b))
        assert (x + y).dtype == ext.result_type(x, y) == np.result_type(a, b)
    half, whole = ext.ones(1, dtype=ext.float16), ext.asarray([1])
    found = [half * whole, half * 0.1, whole * 0.1, whole / whole, half + ext.astype(half, ext.bfloat16), half * 1j]
    assert [each.dtype for each in found] == [ext.float16] * 2 + [ext.float32] * 3 + [ext.complex64]


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (1, "int64"),
        (1.5, "float32"),
        ([True], "bool"),
        ([1, 2.5], "float32"),
        (1j, "complex64"),
        (np.ones(2), "float64"),
        ([np.ones(2)], "float64"),
        (np.ones(2, ">i2"), "int16"),
        ([], "float32"),
    ],
)
def test_asarray_keeps_an_arrays_dtype_and_gives_python_numbers_the_default(given, dtype):
    x = ext.asarray(given)
    assert x.dtype.name == dtype
    assert_close(x, given)


def test_numbers_arrive_exactly(device):
    assert ext.asarray([2**64 - 1, 1], dtype=ext.uint64, device=device).numpy().tolist() == [2**64 - 1, 1]
    assert ext.full(1, 2**63 + 1, dtype=ext.uint64, device=device).item() == 2**63 + 1
    assert ext.full(1, 0.1, dtype=ext.float64, device=device).item() == 0.1
    assert (ext.asarray([2**60], device=device) + 1).item() == 2**60 + 1
    assert (ext.asarray([1], dtype=ext.uint8, device=device) < 300).item()
    assert (ext.asarray([0.1], dtype=ext.float16, device=device) == 0.1).item()
    assert_close(ext.arange(1, 0, -0.1, dtype=ext.float64, device=device), np.arange(1, 0, -0.1))
    assert_close(ext.arange(250, 0, -100, dtype=ext.uint8, device=device), [250, 150, 50])


def test_a_long_float32_sum_stays_accurate(device):
    data = np.full((3_000_000, 2), 0.1, np.float32)
    for axis in (None, 0):
        assert_close(ext.sum(ext.asarray(data, device=device), axis=axis), data.sum(axis, np.float64), rtol=5e-6)


def test_in_place_operators_write_through_views():
    x = ext.arange(4)
    view = x[1:3]
    view *= 10
    x[::2] += 1
    assert x.numpy().tolist() == [1, 10, 21, 3]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ext.take_along_axis(x, ext.asarray([[[1, 1, 0]]], device=x.device), axis=2),
        lambda x: ext.take(x, ext.asarray([[1, 1], [0, -1]], device=x.device), axis=1),
        lambda x: ext.concat([x, x[0]], axis=None),
        lambda x: ext.moveaxis(ext.flip(ext.squeeze(x[:1], 0)), 0, -1),
        lambda x: ext.min(x, axis=(0, 2)) + ext.mean(x, axis=(0, 2)),
        lambda x: x[0, 0] @ x.mT,
        lambda x: x @ x[0].mT,
        lambda x: ext.square(x) % 0.77 + ext.sign(x) - (+x),
        lambda x: ext.nn.cross_entropy(x, ext.ones((4, 5), dtype=ext.int8, device=x.device), reduction="none"),
    ],
)
def test_gradients_of_the_rarer_forms_match_finite_differences(function):
    check_gradients(function, ext.asarray(DATA, device="ndarray"))


def test_cross_entropy_matches_its_definition(device):
    labels, logits = np.array([5, 0, 2, 2, 1]), DATA[0] * 30
    expected = np.logaddexp.reduce(logits.astype(float), axis=1) - logits[range(5), labels]
    for reduction, wanted in (("none", expected), ("sum", expected.sum()), ("mean", expected.mean())):
        found = ext.nn.cross_entropy(
            *(ext.asarray(each, device=device) for each in (logits, labels)), reduction=reduction
        )
        assert_close(found, wanted)


def test_quantizing_rounds_ties_to_even_and_keeps_zero_blocks(device):
    data = np.array([[7, 0.5, 1.5, -2.5, 0, 0, 0, 0, 0.01]], np.float32)
    q = ext.quant.quantize(ext.asarray(data, device=device), "int4", block=4)
    assert_close(ext.quant.dequantize(q), [[7, 0, 2, -2, 0, 0, 0, 0, 0.01]])
    assert (q.shape, q.values.shape, q.scales.shape, q.scheme.name) == ((1, 9), (1, 2), (1, 3), "int4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + x[0, :2], errors.ShapeError, r"add: shapes \(4, 5, 6\) and \(2, 6\)"),
        (lambda x: x @ x, errors.ShapeError, "inner extent"),
        (lambda x: x + DATA, errors.KindMismatch, "ext.asarray"),
        (lambda x: DATA + x, errors.KindMismatch, "ext.asarray"),
        (lambda x: x & x, errors.DTypeError, "bitwise_and"),
        (lambda x: ext.where(x, 1, 0), errors.KindMismatch, "bool"),
        (lambda x: ext.astype(x, ext.uint8) + 300, errors.InvalidArgument, "300 does not fit in uint8"),
        (lambda x: ext.astype(x * 1j, ext.float32), errors.DTypeError, "drop a part"),
        (lambda x: ext.reshape(x, (7, -1)), errors.ShapeError, "120 elements"),
        (lambda x: ext.sum(x, axis=3), IndexError, "axis 3"),
        (lambda x: ext.sum(x, axis=(0, -3)), errors.ShapeError, "twice"),
        (lambda x: ext.max(x[:0]), errors.ShapeError, "nothing to reduce"),
        (lambda x: x[4], errors.OutOfBounds, "index 4 is outside an axis of length 4"),
        (lambda x: x[[0, 4]], errors.OutOfBounds, "index 4 is outside an axis of length 4"),
        (lambda x: x[0, 0, 0, 0], errors.OutOfBounds, "too many"),
        (lambda x: x[1.0], errors.KindMismatch, "not float"),
        (lambda x: x[0].__iadd__(x), errors.ShapeError, "in place"),
        (lambda x: bool(x), errors.ShapeError, "not one number"),
        (lambda x: np.asarray(x.track()), errors.KindMismatch, r"\.numpy\(\)"),
        (lambda x: ext.concat([x, x[0]]), errors.ShapeError, "differ"),
        (lambda x: ext.zeros(-1), errors.ShapeError, "negative"),
        (lambda x: ext.zeros(1, dtype="real"), errors.DTypeError, "not a dtype"),
        (lambda x: ext.asarray([[1], [2, 3]]), errors.InvalidArgument, "cannot read"),
        (lambda x: ext.asarray(["a"]), errors.DTypeError, "not a dtype"),
        (lambda x: ext.asarray([300], dtype=ext.uint8), errors.InvalidArgument, "300"),
        (lambda x: ext.quant.quantize(x, "int3"), errors.InvalidArgument, "int8, int4"),
        (lambda x: ext.quant.quantize(x, "int4") + 1, errors.KindMismatch, "dequantize"),
    ],
)
def test_bad_input_gets_a_typed_error_that_names_it(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(ext.asarray(DATA))
    assert isinstance(caught.value, ext.ExtError)


def test_a_copy_is_independent():
    w = ext.asarray(np.eye(2))
    assert_close(w @ w, np.eye(2))
    v = copy.deepcopy({"w": w})["w"]
    v *= 2
    assert_close(v @ w, 2 * np.eye(2))
    assert (copy.copy(w.track()).tracked, f"{v[0, 0]:.1f}") == (True, "2.0")


def test_integers_beyond_float16_can_be_multiplied_into_it():
    assert_close(ext.asarray([70000]) @ ext.asarray([2**-10], dtype=ext.float16), 70000 / 1024)
