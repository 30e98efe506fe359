"""Takes the blocks of GGUF's quantized types apart into the parts of their schemes, with no loss."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ext.quant.bits import Bytes, columns, deinterleaved, packed, unpacked
from ext.quant.gguf_header import Stored
from ext.quant.reading import Packed, library, mapped
from ext.quant.schemes import FORMATS, IQ4, Scheme

Parts: TypeAlias = dict[str, Bytes]

_MAPPED_BYTES = 1 << 22  # mapped pages count as the process's memory
_BYTES_AT_ONCE = 1 << 20  # each pass over them then runs from the processor's cache
_THREADS = 8  # NumPy lets go of the GIL for each pass, but more threads would only wait for it


def _half(blocks: Bytes, at: int) -> Bytes:
    return columns(blocks, at, at + 2)


def _planes(blocks: Bytes, at: int, count: int, bits: int, run: int) -> Bytes:
    """`count` fields, which start at a byte and lie in planes."""
    return deinterleaved(columns(blocks, at, at + count * bits // 8), bits, run)


def _k_scales(blocks: Bytes) -> Parts:
    """Eight 6-bit scales and minima in 12 bytes: four of each whole, and the others' high bits above those."""
    scales, offsets, rest = (columns(blocks, at, at + 4).view("<u4") for at in (4, 8, 12))
    found = {"super_scales": _half(blocks, 0), "super_offsets": _half(blocks, 2)}
    for name, first, low in (("scales", scales, rest), ("offsets", offsets, rest >> 4)):
        found[name] = np.hstack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030]).view(np.uint8)
    return found


def _signed_scales(low: Bytes, high: Bytes) -> Bytes:
    """6-bit scales with a bias of 32, from their packed low four and high two bits."""
    count = 2 * low.shape[1]
    return (unpacked(low, 4, count) | unpacked(high, 2, count) << 4) - np.uint8(32)


def _q2_k(blocks: Bytes) -> Parts:
    both = columns(blocks, 0, 16)
    found = {
        "scales": packed(both & np.uint8(15), 4),
        "offsets": packed(both >> np.uint8(4), 4),
        "values": _planes(blocks, 16, 256, 2, 32),
    }
    return found | {"super_scales": _half(blocks, 80), "super_offsets": _half(blocks, 82)}


#: For each type: from blocks, one a row, to the bytes of each part. Flipping the top bit of a code that is stored with
#: a bias gives its two's complement.
TAKE_APART: dict[str, Callable[[Bytes], Parts]] = {
    "Q8_0": lambda b: {"scales": _half(b, 0), "values": columns(b, 2, 34)},
    "Q4_0": lambda b: {"scales": _half(b, 0), "values": _planes(b, 2, 32, 4, 16) ^ np.uint8(0x88)},
    "Q4_1": lambda b: {"scales": _half(b, 0), "offsets": _half(b, 2), "values": _planes(b, 4, 32, 4, 16)},
    "Q5_0": lambda b: {"scales": _half(b, 0), "high": ~columns(b, 2, 6), "values": _planes(b, 6, 32, 4, 16)},
    "Q5_1": lambda b: {
        "scales": _half(b, 0),
        "offsets": _half(b, 2),
        "high": columns(b, 4, 8),
        "values": _planes(b, 8, 32, 4, 16),
    },
    "Q2_K": _q2_k,
    "Q3_K": lambda b: {
        "high": ~_planes(b, 0, 256, 1, 32),
        "values": _planes(b, 32, 256, 2, 32),
        "scales": _signed_scales(_planes(b, 96, 16, 4, 8), _planes(b, 104, 16, 2, 4)),
        "super_scales": _half(b, 108),
    },
    "Q4_K": lambda b: {**_k_scales(b), "values": _planes(b, 16, 256, 4, 32)},
    "Q5_K": lambda b: {**_k_scales(b), "high": _planes(b, 16, 256, 1, 32), "values": _planes(b, 48, 256, 4, 32)},
    "Q6_K": lambda b: {
        "values": _planes(b, 0, 256, 4, 64),
        "high": _planes(b, 128, 256, 2, 32) ^ np.uint8(0xAA),
        "scales": columns(b, 192, 208),
        "super_scales": _half(b, 208),
    },
    "IQ4_NL": lambda b: {"scales": _half(b, 0), "values": _planes(b, 2, 32, 4, 16)},
    "IQ4_XS": lambda b: {
        "super_scales": _half(b, 0),
        "scales": _signed_scales(columns(b, 4, 8), columns(b, 2, 4)),
        "values": _planes(b, 8, 256, 4, 16),
    },
    "MXFP4": lambda b: {"scales": columns(b, 0, 1), "values": _planes(b, 1, 32, 4, 16)},
}
_TABLES = {"codebook": np.array(IQ4, np.float32), "powers": np.ldexp(np.float32(1), np.arange(256) - 128)}


def repacked(tensor: Stored) -> Packed:
    """A tensor of one of those types."""
    kind = tensor.kind.name
    scheme = Scheme(kind, FORMATS[kind].block, FORMATS[kind].bits)
    return Packed(scheme, {name: _TABLES[name] for name in scheme.shared}, tensor.shape, fill=partial(_fill, tensor))


def _fill(tensor: Stored, parts: Mapping[str, NDArray[Any]]) -> None:
    block_bytes = library("gguf").GGML_QUANT_SIZES[tensor.kind][1]
    count, size = math.prod(tensor.rows[:-1]), tensor.rows[-1]
    many, few = (max(each // max(size, 1), 1) for each in (_MAPPED_BYTES, _BYTES_AT_ONCE))

    def fill_from(start: int) -> None:
        whole = mapped(tensor.path, tensor.start + start * size, (min(many, count - start), size))
        for first in range(0, len(whole), few):
            rows = whole[first : first + few]
            for name, part in TAKE_APART[tensor.kind.name](rows.reshape(-1, block_bytes)).items():
                target = parts[name].reshape(count, -1).view(np.uint8)[start + first :][: len(rows)]
                used = part.size // len(rows)
                target[:, :used], target[:, used:] = part.reshape(len(rows), used), 0

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS)) as pool:
        list(pool.map(fill_from, range(0, count if size else 0, many)))
