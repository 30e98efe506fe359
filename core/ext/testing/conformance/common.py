"""Inputs and assertions that the cases share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import ext
from ext import dtypes
from ext.testing.checks import CheckFailed, assert_close

INTEGERS = tuple(dtype for dtype in dtypes.ALL if dtype.is_integer)
FLOATS = (ext.float16, ext.bfloat16, ext.float32, ext.float64)
REALS = tuple(dtype for dtype in dtypes.ALL if not dtype.is_complex)


def sample(shape: int | tuple[int, ...], dtype: ext.DType = ext.float32, seed: int = 0) -> Any:
    """Random data: normal floats, or integers over their whole range."""
    rng = np.random.default_rng(seed)
    if dtype.is_integer:
        return rng.integers(*dtypes.int_range(dtype), shape, dtype.dtype, endpoint=True)
    data: Any = np.asarray(rng.standard_normal(shape))
    if dtype.is_complex:
        data = data + 1j * rng.standard_normal(shape)
    return np.asarray(data > 0 if dtype is ext.bool else data.astype(dtype.dtype))


def put(device: ext.Device, data: Any, dtype: ext.DType | None = None) -> ext.DispatchTensor:
    """Data on the device."""
    return ext.asarray(data, dtype=dtype, device=device)


def blank(device: ext.Device, shape: int | tuple[int, ...], dtype: ext.DType = ext.float32) -> ext.DispatchTensor:
    """An output filled with 7, so that an element which nothing wrote is noticed."""
    return put(device, np.full(shape, 7).astype(dtype.dtype))


def same(actual: Any, expected: Any, what: str = "the result") -> None:
    """Require equal values."""
    assert_close(actual, expected, rtol=0, atol=0, what=what)


def require(holds: bool, problem: str) -> None:
    """Require a condition."""
    if not holds:
        raise CheckFailed(problem)


@contextmanager
def raises(kind: type[Exception], *words: object) -> Iterator[None]:
    """Require an error of this kind, whose message has these words."""
    try:
        yield
    except kind as error:
        require(all(str(word) in str(error) for word in words), f"the message {str(error)!r} should name {words}")
    else:
        raise CheckFailed(f"{kind.__name__} was not raised")


def words_of(codes: Any, bits: int) -> Any:
    """Rows of integers, packed in uint32 words with the first in the low bits."""
    per_word = 32 // bits
    padded = np.pad(codes, [(0, 0)] * (np.ndim(codes) - 1) + [(0, -np.shape(codes)[-1] % per_word)])
    fields = padded.astype(np.uint32).reshape(*padded.shape[:-1], -1, per_word) & (1 << bits) - 1
    return (fields << np.arange(per_word, dtype=np.uint32) * bits).sum(-1, np.uint32)


def meanings(packing: str) -> Any:
    """The value of each code of a packing. For floats it comes from ml_dtypes."""
    import ml_dtypes

    floats = {"e2m1": "float4_e2m1fn", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "ue8m0": "float8_e8m0fnu"}
    if packing in floats:
        return (
            np.arange(16 if packing == "e2m1" else 256, dtype=np.uint8)
            .view(getattr(ml_dtypes, floats[packing]))
            .astype("f")
        )
    count = 1 << int(packing.partition("int")[2])
    codes = np.arange(count, dtype=np.float32)
    return codes if packing.startswith("u") else np.where(codes < count // 2, codes, codes - count)
