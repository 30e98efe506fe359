"""Random numbers inside a kernel: Threefry-2x32 with 20 rounds, on a key and a position."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext.dtypes import uint32
from ext.lang.frontend import mathematics as m
from ext.lang.frontend.functions import func
from ext.lang.threads.groups import properties, unroll

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_SINE = tuple((-1) ** k * (2 * math.pi) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(6))


@func
def threefry(k0: Any, k1: Any, low: Any) -> Any:
    """The two words for the counter (0, low)."""
    keys = (k0, k1, k0 ^ k1 ^ 0x1BD11BDA)
    a, b = k0, m.cast(low, uint32) + k1
    for group in unroll(5):
        for rotation in _ROTATIONS[group % 2]:
            a += b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + keys[(group + 1) % 3], b + keys[(group + 2) % 3] + (group + 1)
    return a, b


@func
def fraction(a: Any, b: Any, bits: int) -> Any:
    """A multiple of 2^-bits in [0, 1). A float with that many mantissa bits holds it exactly."""
    if bits <= 23:
        return m.cast((a ^ b) >> 32 - bits, dtypes.float32) * 2.0**-bits
    return m.cast(a, dtypes.float64) * 2.0**-32 + m.cast(b >> 12, dtypes.float64) * 2.0**-52


@func
def gaussian(k0: Any, k1: Any, position: Any, bits: int) -> Any:
    """A standard normal number, for a float of this many mantissa bits."""
    a, b = threefry(k0, k1, position)
    # The Box-Muller transform. A double takes its angle from a second Threefry block.
    c, d = threefry(k0, k1, ~m.cast(position, uint32)) if bits > 23 else (b, m.cast(0, uint32))
    radius = 1 - fraction(a, b if bits > 23 else m.cast(0, uint32), bits)
    if bits <= 23:  # 23 bits would cut the tails off at 5.6, so the tails also use the 9 spare bits of each word
        finer = (m.cast(~a, dtypes.float32) + m.cast((b & 511) + 1, dtypes.float32) * 2.0**-9) * 2.0**-32
        radius = m.where(~a < 1 << 17, finer, radius)
    turns, square = fraction(c, d, bits), -2 * m.log(radius)
    if (
        bits <= 23 and properties().kind == "gpu"
    ):  # the general functions cost twice as much, for cases that cannot occur here
        return m.where(square > 0, square * m.rsqrt(square), 0) * _sine(abs(turns - 0.5) - 0.25)
    return m.sqrt(square) * m.cos(2 * math.pi * turns)


@func
def _sine(turns: Any) -> Any:
    """The sine of at most a quarter turn, to float32's precision."""
    square, total = turns * turns, _SINE[-1]
    for coefficient in _SINE[-2::-1]:
        total = total * square + coefficient
    return total * turns


@func
def _words(key: Any) -> Any:
    assert key.dtype == uint32 and key.ndim == 1, "a key is uint32[2]; make one with ext.random.key"
    return key[0], key[1]


@func
def uniform(key: Any, position: Any) -> Any:
    """The float32 in [0, 1) that `ext.random.uniform` gives this key at this flat position, or at each of a tile's.

    >>> @kl.kernel
    ... def draw(key: kl.In, out: kl.Out):
    ...     out[kl.global_id()] = kl.uniform(key, kl.global_id())
    >>> out = ext.empty(2)
    >>> draw.launch(ext.random.key(0), out, threads=2)
    >>> out.tolist()
    [0.9477, 0.9786]
    """
    return fraction(*threefry(*_words(key), position), 23)


@func
def normal(key: Any, position: Any) -> Any:
    """The float32 that `ext.random.normal` gives this key at this flat position, or at each of a tile's.

    >>> @kl.kernel
    ... def draw(key: kl.In, out: kl.Out):
    ...     out[kl.global_id()] = kl.normal(key, kl.global_id())
    >>> out = ext.empty(2)
    >>> draw.launch(ext.random.key(0), out, threads=2)
    >>> out.tolist()
    [-0.8404, 0.2329]
    """
    return gaussian(*_words(key), position, 23)
