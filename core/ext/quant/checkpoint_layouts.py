"""How other libraries store a quantized matrix as several tensors, and how those become the parts of a scheme.

Codes are kept exactly. Scales widen to float32, and one that spans several rows is repeated for each, so that rows
can be picked and joined. A zero point z under a scale s becomes the offset -z * s.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ext.quant.bits import Bytes, as_bytes, as_words, packed, unpacked
from ext.quant.checkpoint_config import Encoding
from ext.quant.reading import Packed
from ext.quant.schemes import Scheme

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = Mapping[str, Array]

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight consecutive outputs
_FLOAT8 = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
_FLOATS = ("float32", "float16", "bfloat16")


class Mismatch(Exception):
    """The tensors are not what this encoding would have stored."""


def _checked(tensors: Tensors, name: str, kinds: tuple[str, ...], *shape: int) -> Array:
    """A tensor of one of these dtypes, and of this shape if one is given. -1 is any extent."""
    found = tensors[name]
    if found.dtype.name not in kinds:
        raise Mismatch(f"its {name} is {found.dtype.name}, not {' or '.join(kinds)}")
    if shape and (found.ndim != len(shape) or any(n not in (-1, own) for n, own in zip(shape, found.shape))):
        wanted = ", ".join("any" if n < 0 else str(n) for n in shape)
        raise Mismatch(f"its {name} has the shape {found.shape}, not ({wanted})")
    return found


def _count(extent: int, block: int) -> int:
    return -(-extent // block) if block else 1


def _word_count(fields: int, bits: int) -> int:
    return _count(fields * bits, 32)


def _by_row(tensors: Tensors, name: str, kinds: tuple[str, ...], shape: tuple[int, ...], encoding: Encoding) -> Array:
    """A tensor with an entry for each block, as float32 with a row for each of the matrix's."""
    grid = (*shape[:-2], *map(_count, shape[-2:], encoding.block))
    found = _checked(tensors, name, kinds)
    if [n for n in found.shape if n != 1] != [n for n in grid if n != 1]:
        raise Mismatch(f"its {name} has the shape {found.shape}, not {grid}")
    rows = np.arange(shape[-2]) // (encoding.block[0] or max(shape[-2], 1))
    return np.take(found.astype(np.float32).reshape(grid), rows, axis=-2)


def _scheme(name: str, encoding: Encoding) -> Scheme:
    return Scheme(name, encoding.block[1] or "channel")


def _integers(
    rows: Bytes, length: int, encoding: Encoding, scales: Array, zeros: Array | int, groups: Array | None = None
) -> Packed:
    """The matrix `(code - zero) * scale`, from rows of unsigned codes."""
    bits = max(1 << (encoding.bits - 1).bit_length(), 2)
    if bits != encoding.bits:
        rows = packed(unpacked(rows, encoding.bits, length), bits)
    words, half, shape = as_words(rows), 1 << bits - 1, (*rows.shape[:-1], length)
    if groups is None and np.all(zeros == half):
        signs = np.uint32(sum(half << at for at in range(0, 32, bits)))
        return Packed(_scheme(f"int{bits}", encoding), {"values": words ^ signs, "scales": scales}, shape)
    parts = {"values": words, "scales": scales, "offsets": -scales * np.asarray(zeros, np.float32)}
    if groups is None:
        return Packed(_scheme(f"uint{bits}", encoding), parts, shape)
    return Packed(_scheme(f"uint{bits}_act_order", encoding), parts | {"groups": groups.astype(np.uint32)}, shape)


def _column_groups(tensors: Tensors, name: str, length: int, encoding: Encoding) -> Array | None:
    """Each column's group, unless groups are runs of columns."""
    if name not in tensors:
        return None
    groups, size = _checked(tensors, name, ("int32", "int64"), length), encoding.block[1] or length
    if np.array_equal(groups, np.arange(length) // size):
        return None
    if groups.min() < 0 or groups.max() >= _count(length, size):
        raise Mismatch(f"its {name} names a group that has no scale")
    return groups


def _gptq(bias: int, tensors: Tensors, encoding: Encoding) -> Packed:
    """Codes are packed along the inputs, and zeros along the outputs. The first version stores a zero less one."""
    bits, words = encoding.bits, _checked(tensors, "qweight", ("int32",), -1, -1)
    outputs, length = words.shape[1], tensors["g_idx"].size if "g_idx" in tensors else len(words) * 32 // bits
    count = _count(length, encoding.block[1])
    _checked(tensors, "qweight", ("int32",), _word_count(length, bits), outputs)
    scales = _checked(tensors, "scales", _FLOATS, count, outputs).T.astype(np.float32)
    stored = as_bytes(_checked(tensors, "qzeros", ("int32",), count, _word_count(outputs, bits)))
    zeros = unpacked(stored, bits, outputs).T + np.uint8(bias) & np.uint8((1 << bits) - 1)
    groups = _column_groups(tensors, "g_idx", length, encoding)
    return _integers(as_bytes(words.T), length, encoding, scales, zeros, groups)


def _awq(tensors: Tensors, encoding: Encoding) -> Packed:
    """Codes and zeros are both packed along the outputs."""
    length, words = _checked(tensors, "qweight", ("int32",), -1, -1).shape
    count, outputs = _count(length, encoding.block[1]), 8 * words
    scales = _checked(tensors, "scales", _FLOATS, count, outputs).T.astype(np.float32)
    places: Array = (np.arange(0, outputs, 8)[:, None] + _AWQ_PLACES).reshape(-1)
    codes, zeros = (
        unpacked(as_bytes(_checked(tensors, name, ("int32",), rows, words)), 4, outputs).T
        for name, rows in (("qweight", length), ("qzeros", count))
    )
    return _integers(packed(codes, 4)[places], length, encoding, scales, zeros[places])


def _packed(tensors: Tensors, encoding: Encoding) -> Packed:
    """Signed codes and zeros are stored with a bias. The zeros are packed along the outputs."""
    bits, shape = encoding.bits, tuple(_checked(tensors, "weight_shape", ("int64", "int32"), -1).tolist())
    if len(shape) < 2 or min(shape) < 0:
        raise Mismatch(f"its weight_shape is {shape}")
    words = _checked(tensors, "weight_packed", ("int32",), *shape[:-1], _word_count(shape[-1], bits))
    scales = _by_row(tensors, "weight_scale", _FLOATS, shape, encoding)
    zeros: Array | int = 1 << bits - 1
    if "weight_zero_point" in tensors and tensors["weight_zero_point"].dtype == np.int32:
        grid = (*shape[:-2], _word_count(shape[-2], bits), scales.shape[-1])
        stored = _checked(tensors, "weight_zero_point", ("int32",), *grid).swapaxes(-1, -2)
        zeros = unpacked(as_bytes(stored), bits, shape[-2]).swapaxes(-1, -2)
    elif "weight_zero_point" in tensors:
        zeros += _by_row(tensors, "weight_zero_point", ("int8",), shape, encoding)
    groups = _column_groups(tensors, "weight_g_idx", shape[-1], encoding)
    return _integers(as_bytes(words), shape[-1], encoding, scales, zeros, groups)


def _matrix(tensors: Tensors, name: str, *kinds: str) -> Array:
    if tensors[name].ndim < 2:
        raise Mismatch(f"its {name} has the shape {tensors[name].shape}, and is no matrix")
    return _checked(tensors, name, kinds)


def _int8(tensors: Tensors, encoding: Encoding) -> Packed:
    """A signed byte for each code, whatever its width."""
    codes = _matrix(tensors, "weight", "int8")
    scales = _by_row(tensors, "weight_scale", _FLOATS, codes.shape, encoding)
    zeros: Array | int = 128
    if "weight_zero_point" in tensors:
        zeros += _by_row(tensors, "weight_zero_point", ("int8",), codes.shape, encoding)
    groups = _column_groups(tensors, "weight_g_idx", codes.shape[-1], encoding)
    return _integers(as_bytes(codes) ^ np.uint8(128), codes.shape[-1], encoding._replace(bits=8), scales, zeros, groups)


def _float8(tensors: Tensors, encoding: Encoding) -> Packed:
    """In spite of its name, `weight_scale_inv` multiplies the codes too."""
    codes = _matrix(tensors, "weight", *_FLOAT8)
    names = [name for name in tensors if name != "weight"]
    if len(names) != 1:
        raise Mismatch("it needs either a weight_scale or a weight_scale_inv")
    parts = {"values": as_words(as_bytes(codes)), "scales": _by_row(tensors, names[0], _FLOATS, codes.shape, encoding)}
    return Packed(_scheme(_FLOAT8[codes.dtype.name], encoding), parts, codes.shape)


def _float4(name: str, scale: str, tensors: Tensors, encoding: Encoding) -> Packed:
    """Two e2m1 codes a byte, and a byte for each scale. NVFP4's scale for the whole matrix is stored as a divisor."""
    codes = _matrix(tensors, "weight_packed", "uint8")
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    scales = _checked(tensors, "weight_scale", (scale,), *shape[:-1], _count(shape[-1], encoding.block[1]))
    parts: dict[str, Array] = {"values": as_words(codes), "scales": as_words(as_bytes(scales))}
    if name == "nvfp4":
        divisor = _checked(tensors, "weight_global_scale", _FLOATS).astype(np.float32)
        if divisor.size != 1 or not divisor.item() > 0:
            raise Mismatch("its weight_global_scale is not one positive number")
        parts["tensor_scale"] = np.array(1 / divisor.item(), np.float32)
    return Packed(_scheme(name, encoding), parts, shape)


def _mxfp4_blocks(tensors: Tensors, encoding: Encoding) -> Packed:
    """As `_float4`, but with an axis for the blocks."""
    blocks = _checked(tensors, "blocks", ("uint8",), *_matrix(tensors, "scales", "uint8").shape, 16)
    codes = blocks.reshape(*blocks.shape[:-2], 16 * blocks.shape[-2])
    return _float4("mxfp4", "uint8", {"weight_packed": codes, "weight_scale": tensors["scales"]}, encoding)


class CheckpointLayout(NamedTuple):
    """A matrix is the tensors whose names are a prefix, the separator and one of these keys."""

    convert: Callable[[Tensors, Encoding], Packed]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    separator: str = "."


_Q = ("qweight", "qzeros", "scales")
_PACKED, _PLAIN = ("weight_packed", "weight_scale"), ("weight", "weight_scale")
_ZEROS, _GROUPS = "weight_zero_point", "weight_g_idx"
LAYOUTS = {
    "gptq": CheckpointLayout(partial(_gptq, 1), _Q, ("g_idx",)),
    "gptq_v2": CheckpointLayout(partial(_gptq, 0), _Q, ("g_idx",)),
    "awq": CheckpointLayout(_awq, _Q),
    "packed": CheckpointLayout(_packed, (*_PACKED, "weight_shape"), (_ZEROS, _GROUPS)),
    "packed with zeros": CheckpointLayout(_packed, (*_PACKED, "weight_shape", _ZEROS), (_GROUPS,)),
    "int8": CheckpointLayout(_int8, _PLAIN, (_ZEROS, _GROUPS)),
    "int8 with zeros": CheckpointLayout(_int8, (*_PLAIN, _ZEROS), (_GROUPS,)),
    "float8": CheckpointLayout(_float8, ("weight",), ("weight_scale", "weight_scale_inv")),
    "nvfp4": CheckpointLayout(partial(_float4, "nvfp4", "float8_e4m3fn"), (*_PACKED, "weight_global_scale")),
    "mxfp4": CheckpointLayout(partial(_float4, "mxfp4", "uint8"), _PACKED),
    "mxfp4 blocks": CheckpointLayout(_mxfp4_blocks, ("blocks", "scales"), separator="_"),
}
