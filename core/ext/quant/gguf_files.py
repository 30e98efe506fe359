"""GGUF files and their shards. A block's bytes are taken apart into the parts of its scheme, with no loss."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ext import dtypes
from ext.errors import FileError, Unsupported
from ext.quant.files import Packed, library
from ext.quant.gguf_header import Stored, read_header
from ext.quant.schemes import FORMATS, Scheme, levels_of
from ext.tiles.packing import FIELDS

Bytes: TypeAlias = NDArray[np.uint8]
Parts: TypeAlias = dict[str, NDArray[Any]]

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_PLAIN = {
    **{f"I{bits}": dtypes.integer(bits, signed=True) for bits in (8, 16, 32, 64)},
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
}
_BLOCKS_AT_ONCE = 1 << 14  # a byte for each code is several times the packed size


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Within each `run` of bytes, GGUF puts consecutive values in the same bits of consecutive bytes."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & np.uint8((1 << bits) - 1)).reshape(len(data), -1)


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2")


def _k_scales(blocks: Bytes) -> Parts:
    """Eight 6-bit scales and minima in 12 bytes: four of each whole, and the others' high bits above those."""
    whole, rest = blocks[:, 4:12], blocks[:, 12:16]
    found: Parts = {"super_scales": _half(blocks, 0), "super_offsets": _half(blocks, 2)}
    for name, first, low in (("scales", whole[:, :4], rest & 15), ("offsets", whole[:, 4:], rest >> 4)):
        found[name] = np.hstack([first & 63, low | first >> 6 << 4])
    return found


# For each type: from blocks, one a row, to the codes and halves of each part. Flipping the top bit of a code that
# is stored with a bias gives its two's complement.
_TAKE_APART: dict[str, Callable[[Bytes], Parts]] = {
    "Q8_0": lambda b: {"scales": _half(b, 0), "values": b[:, 2:]},
    "Q4_0": lambda b: {"scales": _half(b, 0), "values": _fields(b[:, 2:], 4, 16) ^ 8},
    "Q4_1": lambda b: {"scales": _half(b, 0), "offsets": _half(b, 2), "values": _fields(b[:, 4:], 4, 16)},
    "Q5_0": lambda b: {"scales": _half(b, 0), "high": _fields(b[:, 2:6], 1, 1) ^ 1, "values": _fields(b[:, 6:], 4, 16)},
    "Q5_1": lambda b: {
        "scales": _half(b, 0),
        "offsets": _half(b, 2),
        "high": _fields(b[:, 4:8], 1, 1),
        "values": _fields(b[:, 8:], 4, 16),
    },
    "Q4_K": lambda b: {**_k_scales(b), "values": _fields(b[:, 16:], 4, 32)},
    "Q5_K": lambda b: {**_k_scales(b), "high": _fields(b[:, 16:48], 1, 32), "values": _fields(b[:, 48:], 4, 32)},
    "Q6_K": lambda b: {
        "values": _fields(b[:, :128], 4, 64),
        "high": _fields(b[:, 128:192], 2, 32) ^ 2,
        "scales": b[:, 192:208],
        "super_scales": _half(b, 208),
    },
    "IQ4_NL": lambda b: {"scales": _half(b, 0), "values": _fields(b[:, 2:], 4, 16)},
    "MXFP4": lambda b: {"scales": b[:, :1], "values": _fields(b[:, 1:], 4, 16)},
}


def _words(codes: Bytes, bits: int) -> NDArray[np.uint32]:
    """Rows of codes, packed with the first in the low bits."""
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    packed = np.zeros((len(codes), codes.shape[1] * bits // 8), np.uint8)
    for position in range(8 // bits):
        packed |= codes[:, position :: 8 // bits] << position * bits
    return packed.view("<u4")


def _repacked(kind: str, data: Bytes, shape: tuple[int, ...], block_bytes: int) -> Packed:
    scheme = Scheme(kind, FORMATS[kind].block, FORMATS[kind].bits)
    elements = {level.part: level.element for level in levels_of(scheme).tree()}
    rows = data.reshape(int(np.prod(shape[:-1])), data.shape[-1])
    likes = scheme.parts(shape)
    parts = {name: np.empty((len(rows), likes[name].shape[-1]), likes[name].dtype.dtype) for name in elements}
    step = max(_BLOCKS_AT_ONCE * block_bytes // max(rows.shape[1], 1), 1)
    for first in range(0, len(rows) if rows.size else 0, step):
        some = rows[first : first + step]
        for name, part in _TAKE_APART[kind](some.reshape(-1, block_bytes)).items():
            element, part = elements[name], part.reshape(len(some), -1)
            parts[name][first : first + step] = _words(part, FIELDS[element].bits) if isinstance(element, str) else part
    parts = {name: part.reshape(likes[name].shape) for name, part in parts.items()}
    if kind == "IQ4_NL":
        parts["codebook"] = np.array(library("gguf.quants").IQ4_NL.kvalues, np.float32)
    if kind == "MXFP4":
        parts["powers"] = np.ldexp(np.float32(1), np.arange(256) - 128)
    return Packed(scheme, parts, shape)


class GgufReader:
    """One file, or all the shards that its name speaks of."""

    def __init__(self, path: Path) -> None:
        paths = [path]
        if match := _SHARD.fullmatch(path.name):
            paths = [path.with_name(f"{match[1]}-{n + 1:05}-of-{match[3]}{match[4]}") for n in range(int(match[3]))]
        self.paths = paths or [path]
        self._path = path
        headers = [read_header(each) for each in self.paths]
        self.metadata = headers[0][0]
        if (count := self.metadata.get("split.count", 0)) not in (0, len(headers)):
            raise FileError(
                f"load: {path} is one of {count} shards; give them their names back, NAME-00001-of-NNNNN.gguf and so on"
            )
        self._tensors: dict[str, Stored] = {}
        for _, tensors in headers:
            if twice := tensors.keys() & self._tensors.keys():
                raise FileError(f"load: two shards of {path} hold {min(twice)!r}")
            self._tensors |= tensors
        self.names = list(self._tensors)

    def read(self, name: str, dequantize: bool) -> NDArray[Any] | Packed:
        gguf, tensor = library("gguf"), self._tensors[name]
        kind = tensor.kind.name
        if kind in _PLAIN:
            return tensor.data.view(_PLAIN[kind].dtype).reshape(tensor.shape)
        if kind in _TAKE_APART:
            return _repacked(kind, tensor.data, tensor.shape, gguf.GGML_QUANT_SIZES[tensor.kind][1])
        if not dequantize:
            raise Unsupported(
                f"load: {name!r} in {self._path} is {kind}, which cannot stay packed; pass dequantize=True"
            )
        if not tensor.data.size:  # the package fails on these
            return np.empty(tensor.shape, np.float32)
        try:
            dense: NDArray[Any] = gguf.quants.dequantize(tensor.data, tensor.kind)
        except NotImplementedError as error:
            raise Unsupported(
                f"load: {name!r} in {self._path} is {kind}, which the gguf package cannot decode"
            ) from error
        return dense
