"""The portable FFT's plans: the factors of a length, and its twiddles. They are independent of any device."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ext.compiler import Properties
from ext.dtypes import DType

PRIMES = (2, 3, 5, 7, 11, 13)  # a length with any other factor goes through Bluestein's convolution
MAX_RADIX = 16
FINE_BITS = 10
_ACROSS = 8  # adjacent transforms that a group should take at once, if each one's points are strided


class Plan(NamedTuple):
    """A transform of `length` points in passes over memory, each made of stages with these radices.

    `tables` holds, on the host or on a device:
      "stages0", "stages1", ...: each pass's twiddles, for its radices and then for them in reverse;
      "coarse", "fine": the powers of exp(-2 pi i / length) are their products, if there are several passes;
      "pairs": exp(-pi i k / length), if a real signal is taken as `length` complex points;
      "chirp", "filter": for Bluestein's algorithm, in which `length` is that of the convolution.
    """

    length: int
    passes: tuple[tuple[int, ...], ...]
    tables: dict[str, Any]


def capacity(properties: Properties, dtype: DType) -> int:
    """The most points that one group transforms: 16 for each of 512 threads at most, within its shared memory."""
    room = properties.max_shared_bytes // dtype.itemsize * 15 // 17
    return min(room, MAX_RADIX * min(properties.max_group_size, 512) * 8 // dtype.itemsize)


def factors_of(n: int) -> list[int] | None:
    """The prime factors, largest first; None if one is too large."""
    found = []
    for prime in PRIMES[::-1]:
        while n % prime == 0:
            found.append(prime)
            n //= prime
    return found if n == 1 else None


def _grouped(factors: list[int], most: int) -> tuple[int, ...]:
    """Group the factors into the fewest products of at most `most`, of about equal size."""
    for count in range(1, len(factors) + 1):
        products = [1] * count
        for factor in factors:
            products[products.index(min(products))] *= factor
        if max(products) <= most:
            return tuple(sorted(products, reverse=True))
    return tuple(factors) or (1,)


def good_length(least: int) -> int:
    """A fast length of at least `least`: a power of two, or three or five times one."""
    return min(odd << max(-(-least // odd) - 1, 0).bit_length() for odd in (1, 3, 5))


def loaded_powers(radix: int) -> list[int]:
    """The powers of a stage's twiddle that are stored. Each other one is the product of two of them."""
    return [power for power in range(1, radix) if power < 4 or power % 4 == 0]


def roots(numerators: Any, denominator: int) -> Any:
    """exp(-2 pi i numerators / denominator), in double precision."""
    return np.exp(-2j * np.pi * (np.asarray(numerators) % denominator / denominator))


def _stage_twiddles(radices: tuple[int, ...]) -> NDArray[np.complex128]:
    rows = [np.zeros(0, complex)]
    for order in (radices, radices[::-1]):
        for stage in range(1, len(order)):
            done = math.prod(order[:stage])
            rows += [roots(power * np.arange(done), done * order[stage]) for power in loaded_powers(order[stage])]
    return np.concatenate(rows)


@functools.lru_cache(maxsize=1024)
def stage_offsets(radices: tuple[int, ...]) -> int:
    """Where the twiddles for the reversed radices start."""
    return sum(len(loaded_powers(radices[stage])) * math.prod(radices[:stage]) for stage in range(1, len(radices)))


def make_plan(n: int, dtype: DType, room: int, apart: bool, paired: bool = False) -> Plan:
    """The plan for n points in a complex dtype. A group holds `room` points, and `apart` says that they are strided.

    If `paired`, each point packs two adjacent samples of a real signal.
    """
    factors = factors_of(n)
    length = n if factors is not None else good_length(2 * n - 1)
    factors = factors_of(length) or []
    alone = length <= (room // 2 if apart else room)
    lengths = (length,) if alone else _grouped(factors, max(room // _ACROSS, MAX_RADIX))
    passes = tuple(_grouped(factors_of(each) or [], MAX_RADIX) for each in lengths)
    tables = {f"stages{number}": _stage_twiddles(radices) for number, radices in enumerate(passes)}
    if len(passes) > 1:
        tables["fine"] = roots(np.arange(1 << FINE_BITS), length)
        tables["coarse"] = roots(np.arange(0, length, 1 << FINE_BITS), length)
    if paired:
        tables["pairs"] = roots(np.arange(n), 2 * n)
    if length != n:
        # j k = (j^2 + k^2 - (k - j)^2) / 2 makes the transform a convolution with a chirp, whose spectrum is constant.
        tables["chirp"] = chirp = roots(np.arange(n, dtype=np.uint64) ** 2, 2 * n)
        wrapped = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
        spectrum = np.fft.fft(wrapped, norm="forward")
        tables["filter"] = spectrum[None] if alone else spectrum.conj()
    return Plan(length, passes, {name: table.astype(dtype.dtype) for name, table in tables.items()})
