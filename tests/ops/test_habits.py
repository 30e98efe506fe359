"""NumPy's methods, lists in a tensor's place, and hints for the names that `ext` lacks."""

import itertools

import numpy as np
import pytest

import ext
from ext import errors

DATA = np.array([[[3.0, -1, 2], [0, 5, 5]]])


CALLS = """sum() sum(-1,keepdims=True) mean(1) mean(dtype='float32') var(axis=(0,2),ddof=1) std(1) max() min(1)
argmax(2) argmin() any(1) all() flatten() reshape(3,2) reshape((-1,)) transpose() transpose(1,0,2)
transpose((2,0,1)) squeeze() squeeze(0) astype('int32') copy()"""


@pytest.mark.parametrize("call", CALLS.split())
def test_a_method_is_numpys(call):
    found, expected = (eval(f"x.{call}", {"x": x}) for x in (ext.asarray(DATA, device="ndarray"), DATA))
    assert isinstance(found, ext.Tensor)
    np.testing.assert_allclose(found.numpy(), expected, strict=True)


def test_copies_are_copies_and_numpys_functions_still_take_host_tensors():
    x = ext.asarray(DATA, device="ndarray")
    x.copy()[...] = x.flatten()[...] = x.astype(x.dtype)[...] = 0
    assert x.tolist() == DATA.tolist()
    for function in (np.mean, np.std, np.argmax, np.squeeze, np.transpose, lambda v: np.reshape(v, 6)):
        np.testing.assert_allclose(function(x), function(DATA))
    with pytest.raises(ext.errors.InvalidArgument, match="no out="):
        x.sum(out=x)


def test_a_list_joins_the_other_tensors_in_device_and_precision():
    x = ext.asarray(DATA[0], device="ndarray")
    for found, expected in (
        (ext.add(x, [0.1, 0.2, 0.3]), DATA[0] + [0.1, 0.2, 0.3]),
        (ext.concat([x, [[7, 8, 0.1]]]), [*DATA[0], [7, 8, 0.1]]),
        (ext.take(x, [2, 0], 1), DATA[0][:, [2, 0]]),
        (ext.take(x, [], 1), DATA[0][:, []]),
        (ext.where([True, False, True], x, range(3)), [[3, 1, 2], [0, 1, 5]]),
        (ext.linalg.solve([[2, 0], [0, 4]], x), DATA[0] / [[2], [4]]),
    ):
        assert found.device is x.device
        np.testing.assert_array_equal(found.numpy(), expected)
    assert ext.sum([[1, 2], [3, 4]], 0).tolist() == [4, 6] and ext.nn.softmax([1, 1]).tolist() == [0.5, 0.5]
    assert ext.zeros_like([1, 2]).dtype is ext.int64 and ext.unique_values((2, 1, 2)).tolist() == [1, 2]
    assert ext.grad(lambda v: ext.sum([v[0], 2 * v[1]]))(x).tolist() == [[1] * 3, [2] * 3]
    with pytest.raises(ext.errors.InvalidArgument, match=r"^sum: cannot read"):
        ext.sum([[1], [2, 3]])


@pytest.mark.parametrize(
    ("module", "name", "instead"),
    [
        (ext, "concatenate", "ext.concat"),
        (ext, "arctan2", "ext.atan2"),
        (ext, "relu", "ext.nn.relu"),
        (ext, "cumulative_summ", "ext.cumulative_sum"),
        (ext.linalg, "norm", "ext.linalg.vector_norm"),
        (ext.nn, "tanh", "ext.tanh"),
        (ext, "rfft", "ext.fft.rfft"),
        (ext.random, "randint", "ext.random.integers"),
        (ext.empty(2, device="meta"), "cumsum", "ext.cumulative_sum"),
        (ext.empty(2, device="meta"), "clip", "ext.clip"),
    ],
)
def test_a_missing_name_gets_the_one_that_we_have(module, name, instead):
    with pytest.raises(AttributeError, match=f"has no attribute '{name}'; use {instead}"):
        getattr(module, name)


def test_allclose_is_numpys():
    values = [0.0, 1e-9, 1.0, 1 + 5e-6, 1.1, 2**24 + 1, np.inf, -np.inf, np.nan]
    for a, b, options in itertools.product(values, values, ({}, {"rtol": 0, "equal_nan": True})):
        assert ext.allclose(ext.asarray(np.array([a]), device="ndarray"), [b], **options) is np.allclose(
            a, b, **options
        )
    assert not ext.allclose(ext.asarray([2**24 + 1], device="ndarray"), 2**24, rtol=0)


def test_a_tensor_can_fill_or_bound_a_new_one():
    three = ext.asarray(3.0, device="ndarray")
    assert ext.grad(lambda v: ext.full((2, 2), v).sum())(three) == 4
    assert ext.full_like(ext.arange(2, device="ndarray"), three + 0.5).tolist() == [3, 3]
    assert ext.full((2, 2), [1, 2], device="ndarray").tolist() == [[1, 2], [1, 2]]
    assert ext.arange(0, three, three / 2).tolist() == ext.linspace(0, three / 2, 2).tolist() == [0, 1.5]
    tenth = ext.asarray(np.float64(0.1), device="ndarray")
    assert ext.arange(tenth, 1).tolist() == ext.linspace(tenth, 1, 1).tolist() == [0.1]
    with pytest.raises(ValueError, match="needs at least one tensor"):  # as SciPy expects
        ext.result_type(1, 2.0)
    with pytest.raises(ext.errors.KindMismatch, match="tracked"):
        ext.linspace(0, three.track(), 2)


@pytest.mark.parametrize("where", ["cpu", "ndarray"])
def test_writes_in_place_match_numpy_however_often_they_are_repeated(where):
    def step(x, y, index):
        x += y
        x[1:] -= x[:-1]  # NumPy reads all of an overlapping operand first
        x *= x[0]
        x /= 7.5
        x += x.T
        x **= 2
        x[:, 1], x[2] = y, -0.0
        x[index] = x[1:] % 3
        x[x > 2] = 0.5

    data = [np.random.default_rng(0).standard_normal(shape) for shape in ((4, 4), 4)] + [np.array([3, -1, 0])]
    ours = [ext.asarray(each, device=where) for each in data]
    for _ in range(6):
        step(*data), step(*ours)
        np.testing.assert_allclose(ours[0].numpy(), data[0], rtol=1e-9)


def test_a_replayed_write_is_one_launch_and_is_seen_by_what_kept_its_target():
    w, x = ext.ones(3, device="cpu").track(), ext.ones(3, device="cpu")
    for _ in range(5):
        loss = ext.sum(w * x)
        x += 1.0
        with pytest.raises(errors.Overwritten):
            ext.gradients(loss)
    with ext.profile() as found:
        x += 1.0
    assert [row.calls for row in found.rows] == [1]


@pytest.mark.parametrize("exponent", [-1, -0.5, 1.5, 3, 4.0])
def test_a_power_with_a_kernel_of_its_own_is_numpys(exponent):
    data = np.array([0, -0.0, -2, 0.3, 7, np.inf, -np.inf, np.nan], "f")
    x = ext.asarray(data, device="cpu")
    with np.errstate(all="ignore"):
        expected = np.power(data, np.full_like(data, exponent))
    np.testing.assert_allclose((x**exponent).numpy(), expected, rtol=3e-7)
    np.testing.assert_array_equal(ext.jit(lambda each: each**exponent)(x).numpy(), (x**exponent).numpy())
    slopes = ext.grad(lambda each: ext.sum(each**exponent))(x[3:5])
    np.testing.assert_allclose(slopes.numpy(), exponent * data[3:5] ** (exponent - 1.0), rtol=1e-6)
