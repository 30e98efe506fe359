"""The layers' gradients against PyTorch's, and their errors. The conformance suite checks their values."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ext
from ext import errors, nn
from ext.quant import dequantize, quantize
from ext.testing import assert_close

RNG = np.random.default_rng(0)
EXPERTS, IDS, POSITIONS = np.array([2, 0, 5, 2]), np.array([[1, 4], [1, 0]]), np.array([3, 50])


def torch_rope(x):
    angles = torch.tensor(POSITIONS)[:, None, None] * 100.0 ** (-torch.arange(3, dtype=torch.float64) / 3)
    turned = torch.complex(x[..., :3], x[..., 3:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


def torch_routed(x, w):
    return torch.einsum("tk,tnk->tn", x, F.pad(w, (0, 0, 0, 0, 0, 3))[EXPERTS])


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (nn.linear, F.linear, [(2, 3, 5), (4, 5), (4,)]),
        (nn.linear, F.linear, [(5,), (4, 5)]),
        (lambda x, w: nn.routed_linear(x, w, ext.asarray(EXPERTS)), torch_routed, [(4, 5), (3, 2, 5)]),
        (lambda w: nn.embedding(ext.asarray(IDS), w), lambda w: F.embedding(torch.tensor(IDS), w), [(5, 3)]),
        (nn.rms_norm, lambda x, w: F.rms_norm(x, (5,), w, 1e-6), [(3, 5), (5,)]),
        (nn.layer_norm, lambda x, w, b: F.layer_norm(x, (5,), w, b), [(3, 5), (5,), (5,)]),
        (lambda x: nn.rope(x, ext.asarray(POSITIONS), base=100), torch_rope, [(2, 2, 6)]),
    ],
)
def test_values_and_gradients_are_pytorchs(ours, theirs, shapes):
    arrays = [RNG.standard_normal(shape) for shape in shapes]
    expected, pull = torch.func.vjp(theirs, *map(torch.tensor, arrays))
    found, back = ext.vjp(ours, *map(ext.asarray, arrays))
    grad = RNG.standard_normal(expected.shape)
    assert_close(ours(*map(ext.asarray, arrays)), expected)
    for mine, peer in zip((found, *back(ext.asarray(grad))), (expected, *pull(torch.tensor(grad))), strict=True):
        assert_close(mine, peer)


def test_a_replayed_layer_uses_the_new_tensors_whichever_of_them_alias():
    a, b = (RNG.standard_normal((4, 4)).astype("f") for _ in range(2))
    x, y = ext.asarray(a), ext.asarray(b)
    results = [nn.linear(*pair) for pair in ((x, x), (x, y), (y, x), (y, y))]
    for found, expected in zip(results, (a @ a.T, a @ b.T, b @ a.T, b @ b.T)):
        assert_close(found, expected)


@pytest.mark.parametrize("dtype", [ext.int8, ext.uint32, ext.int64, ext.uint64])
def test_an_expert_of_any_integer_dtype_never_wraps_into_range(dtype):
    low, high = np.iinfo(dtype.dtype).min, np.iinfo(dtype.dtype).max
    experts = ext.asarray(np.array([1, high, low or high, min(2**32 + 1, high)], dtype.dtype))
    assert nn.routed_linear(ext.ones((4, 2)), ext.ones((2, 1, 2)), experts).numpy().ravel().tolist() == [2, 0, 0, 0]


@pytest.mark.parametrize(("scheme", "block"), [("nvfp4", 16), ("fp8", "tensor"), ("nf4", "channel")])
def test_a_write_quantizes_from_each_sequences_first_position(scheme, block):
    values = ext.asarray(RNG.standard_normal((2, 3, 1, 16)).astype("f"))
    pool = quantize(ext.zeros((3, 2, 1, 16)), scheme, block=block)
    nn.paged_write(pool, ext.asarray([[2, 0], [1, 1]]), ext.asarray([1, -1]), values)
    expected = np.zeros((6, 1, 16))
    expected[[5, 0, 1]] = values.numpy()[0]
    found = dequantize(pool).numpy().reshape(6, 1, 16)
    assert not found[2:5].any()
    np.testing.assert_allclose(found, expected, atol=0.45)


def ones(*shape):
    return ext.ones(shape)


def ints(*shape):
    return ext.zeros(shape, dtype=ext.int32)


POOL = (4, 2, 2, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.linear(ones(2, 3), ones(3, 2)), errors.ShapeError, r"x \(2, 3\), w \(3, 2\)"),
        (lambda: nn.linear(ones(3), ones(2, 3), ones(3)), errors.ShapeError, "bias"),
        (lambda: nn.routed_linear(ones(2, 3), ones(1, 2, 3), ints(3)), errors.ShapeError, "experts"),
        (lambda: nn.embedding(ext.asarray([5]), quantize(ones(5, 8), "int4")), errors.OutOfBounds, "index 5"),
        (lambda: nn.rms_norm(ones(2, 3), ones(2)), errors.ShapeError, "weight"),
        (lambda: nn.layer_norm(ones(3), eps=-1), errors.InvalidArgument, "eps"),
        (lambda: nn.rope(ones(2, 1, 3), ints(2)), errors.ShapeError, "pairs"),
        (lambda: nn.rope(ones(2, 1, 4), ints(3)), errors.ShapeError, "positions"),
        (
            lambda: nn.paged_attention(ones(1, 3, 8), ones(*POOL), ones(*POOL), ints(1, 2), ints(1)),
            errors.ShapeError,
            "dividing",
        ),
        (
            lambda: nn.paged_attention(ones(1, 2, 8), ones(*POOL), ones(*POOL), ints(1, 2), ints(1), window=0),
            ValueError,
            "window",
        ),
        (
            lambda: nn.paged_attention(ones(1, 2, 8).track(), ones(*POOL), ones(*POOL), ints(1, 2), ints(1)),
            errors.NoGradient,
            "tracked",
        ),
        (lambda: nn.paged_write(ones(*POOL), ints(1, 2), ints(2), ones(1, 2, 8)), errors.ShapeError, "positions"),
        (
            lambda: nn.paged_write(quantize(ones(*POOL), "int8", block="tensor"), ints(1, 2), ints(1), ones(1, 2, 8)),
            errors.Unsupported,
            "blocks",
        ),
    ],
)
def test_bad_arguments_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
