"""Slicing quantized tensors, and bad arguments to `quantize`."""

import numpy as np
import pytest

import ext
from ext import errors
from ext.quant import dequantize, quantize

DATA = np.random.default_rng(0).standard_normal((3, 4, 40)).astype("f")


@pytest.mark.parametrize(
    "key", [1, np.s_[::-1], np.s_[:, 1:3], np.s_[..., :], np.s_[None, 2, ...], np.s_[[2, 0], 1, 0:40]]
)
@pytest.mark.parametrize("scheme", ["nvfp4", "nf4"])
def test_whole_rows_stay_packed(scheme, key):
    q = quantize(ext.asarray(DATA), scheme)
    assert q[key].kind == "quantized"
    np.testing.assert_array_equal(dequantize(q[key]).numpy(), dequantize(q).numpy()[key])


@pytest.mark.parametrize("scheme", ["nvfp4", "nf4"])
def test_concat_take_and_reshape_keep_rows_packed(scheme):
    def rearranged(library, x, again):
        joined = library.concat([x[:, ::-1], again[:, :2]], axis=-2)
        return library.take(library.reshape(joined[::-1], (2, -1, 40)), library.asarray([[8, 0], [-1, 3]]), axis=1)

    q, again = (quantize(ext.asarray(DATA), scheme) for _ in range(2))
    expected, jitted = rearranged(np, *[dequantize(q).numpy()] * 2), ext.jit(lambda q: rearranged(ext, q, q))
    for found in (rearranged(ext, q, again), jitted(q), jitted(again), jitted(q)):
        assert found.scheme == q.scheme
        np.testing.assert_array_equal(dequantize(found).numpy(), expected)


@pytest.mark.parametrize(
    "change",
    [
        *(lambda q, key=key: q[key] for key in (np.s_[..., :8], np.s_[0, 0, 0], np.s_[..., ::-1], np.s_[..., None])),
        lambda q: q.mT,
        lambda q: ext.reshape(q, (24, 20)),
        lambda q: ext.concat([q, q], axis=-1),
        lambda q: ext.concat([q, q], axis=None),
        lambda q: ext.concat([dequantize(q), q]),
        lambda q: ext.concat([q, quantize(dequantize(q), "int4", block=8)]),
        lambda q: ext.concat([quantize(dequantize(q) * n, "nvfp4") for n in (1, 2)]),
        lambda q: ext.take(q, [0], axis=2),
        lambda q: q.__setitem__(0, 1.0),
    ],
)
def test_what_would_cut_or_move_the_packed_axis_is_refused(change):
    with pytest.raises(ext.ExtError, match="dequantize"):
        change(quantize(ext.asarray(DATA), "int4"))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (1,)])
def test_empty_and_tiny_tensors_round_trip(shape):
    for scheme in ("int8", "nvfp4", "fp8"):
        np.testing.assert_allclose(dequantize(quantize(ext.ones(shape), scheme)).numpy(), np.ones(shape), rtol=1e-6)


@pytest.mark.parametrize(
    ("scheme", "options", "words"),
    [
        ("Q4_K", {}, "only read"),
        ("int4", {"block": 0}, "positive integer"),
        ("int4", {"block": "row"}, "channel"),
        ("mxfp4", {"block": "tensor"}, "its own is 32"),
        ("uint4", {"block": "tensor"}, "its own is 32"),
        ("Q4_0", {"block": 64}, "its own is 32"),
        ("int4", {"block": "tensor", "search": True}, "each block or channel"),
        ("codebook", {}, "codebook="),
        ("int4", {"codebook": [1.0, 2.0]}, "codebook="),
        ("codebook", {"codebook": [1.0]}, "2 to 65,536"),
    ],
)
def test_a_bad_scheme_is_explained(scheme, options, words):
    given = {name: ext.asarray(value) if name == "codebook" else value for name, value in options.items()}
    with pytest.raises(errors.InvalidArgument, match=words):
        quantize(ext.ones(8), scheme, **given)
