"""Rearranges packed bit fields on the host. Each row is a little-endian stream of bits, with its first field lowest."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]


def as_bytes(rows: NDArray[Any]) -> Bytes:
    """The bytes of each row."""
    return np.ascontiguousarray(rows).view(np.uint8)


def as_words(rows: Bytes) -> NDArray[np.uint32]:
    """Rows of bytes, padded with zeros to whole words."""
    if spare := -rows.shape[-1] % 4:
        rows = np.pad(rows, [*[(0, 0)] * (rows.ndim - 1), (0, spare)])
    return np.ascontiguousarray(rows).view("<u4")


def unpacked(rows: Bytes, bits: int, count: int) -> Bytes:
    """The first `count` fields of each row, one a byte. A field may straddle bytes."""
    period = bits // np.gcd(bits, 8)  # bytes
    per_period = 8 * period // bits
    if spare := -rows.shape[-1] % period:
        rows = np.pad(rows, [*[(0, 0)] * (rows.ndim - 1), (0, spare)])
    codes = np.empty((*rows.shape[:-1], rows.shape[-1] // period * per_period), np.uint8)
    for position in range(per_period):
        byte, shift = divmod(position * bits, 8)
        field = rows[..., byte::period] >> np.uint8(shift)
        if shift + bits > 8:
            field |= rows[..., byte + 1 :: period] << np.uint8(8 - shift)
        codes[..., position::per_period] = field & np.uint8((1 << bits) - 1)
    return codes[..., :count]


def packed(codes: Bytes, bits: int) -> Bytes:
    """The inverse of `unpacked`, for fields of 1, 2, 4 or 8 bits."""
    per_byte = 8 // bits
    rows = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // per_byte)), np.uint8)
    for position in range(per_byte):
        own = codes[..., position::per_byte]
        rows[..., : own.shape[-1]] |= own << np.uint8(position * bits)
    return rows


def columns(rows: Bytes, start: int, stop: int) -> Bytes:
    """A contiguous copy of some bytes of each row. NumPy moves one wide item much faster than a short run of bytes."""
    return rows[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)


@functools.cache
def _swaps(bits: int) -> list[tuple[int, int]]:
    """The steps that transpose a square of fields: each swaps the bits of a mask with those some distance above."""
    n, swaps = 8 // bits, []
    for step in (1, 2, 4)[: n.bit_length() - 1]:
        corner = [8 * row + bits * column for row in range(n) for column in range(n) if column & step > row & step]
        swaps.append((step * (8 - bits), sum((1 << bits) - 1 << at for at in corner)))
    return swaps


def deinterleaved(rows: Bytes, bits: int, run: int) -> Bytes:
    """Packs fields that lie in planes: in each `run` of bytes, neighbours have the same bits of consecutive bytes.

    With n fields a byte, n bytes are a square matrix of fields. Transposing it leaves one plane in each byte. `rows` is
    contiguous, and is overwritten.
    """
    n = 8 // bits
    words = rows.reshape(-1).view(f"<u{n}")
    change = np.empty_like(words)  # with a new array for each step, allocating takes longer than the work
    for distance, mask in _swaps(bits):
        np.right_shift(words, distance, out=change)
        change ^= words
        change &= mask
        words ^= change
        change <<= distance
        words ^= change
    planes, lowest = np.empty((rows.size // run, n), f"V{run // n}"), change.view(np.uint8)[: len(words)]
    for plane in range(n):
        if plane:
            words >>= 8
        np.copyto(lowest, words, casting="unsafe")
        planes[:, plane] = lowest.view(planes.dtype)
    return planes.view(np.uint8).reshape(rows.shape)
