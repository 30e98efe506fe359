"""The kernels that turn rows of floats into scales and packed codes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ext import dtypes, ops, tiles
from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import float32, int32, uint32
from ext.quant.schemes import FORMATS, Scheme, levels_of
from ext.tiles.packing import FIELDS

# A smaller scale might be flushed to zero, or have a reciprocal that is infinite.
_LEAST_SCALE = 2.0**-126


@kl.func
def _bits_of_fp8(value: Any, dtype: Any) -> Any:
    return kl.cast(kl.bitcast(kl.cast(value, dtype), dtypes.uint8), uint32)


@kl.func
def _quotient(a: Any, b: Any) -> Any:
    """a / b. Some GPUs divide a little inexactly, which one correction mends: a tie must stay a tie."""
    rough = a / b
    better = kl.fma(kl.fma(-rough, b, a), 1 / b, rough)
    return kl.where(kl.isfinite(better) & (rough != 0), better, rough)


@kl.func
def _greatest(w: Any, row: Any, first: Any, count: Any) -> Any:
    """The greatest magnitude in a block; NaN if it holds a NaN or an infinity."""
    top = kl.cast(0, float32)
    for k in range(first, min(first + count, w.shape[1])):
        top = max(top, abs(kl.cast(w[row, k], float32)))
    return kl.where(kl.isfinite(top), top, math.nan)


@kl.func
def _scale_for(top: Any, largest: Any) -> Any:
    """The scale that takes the greatest magnitude to the greatest code, and never to infinity and back."""
    scale = _quotient(top, largest)
    scale = kl.where(kl.isfinite(scale * largest), scale, scale * (1 - 2.0**-23))
    return kl.where(top > 0, max(scale, _LEAST_SCALE), top)


@kl.func
def _largest(given: Any, codebook: Any) -> Any:
    """The greatest magnitude of a code."""
    return given if codebook is None else _greatest_of(codebook)


@kl.func
def _greatest_of(codebook: Any) -> Any:
    top = kl.cast(0, float32)
    for entry in range(codebook.shape[0]):
        top = max(top, abs(codebook[entry]))
    return top


@kl.kernel
def _float_scales(w: kl.In, scales: kl.Out, block: int, largest: float, codebook: kl.In | None) -> None:
    row, b = kl.global_id(0), kl.global_id(1)
    scales[row, b] = _scale_for(_greatest(w, row, b * block, block), _largest(largest, codebook))


@kl.kernel
def _packed_scales(w: kl.In, words: kl.Out, block: int, tensor_scale: kl.In | None) -> None:
    row, j = kl.global_id(0), kl.global_id(1)
    word = kl.cast(0, uint32)
    for field in range(4):
        top = _greatest(w, row, min((4 * j + field), (w.shape[1] + block - 1) // block) * block, block)
        if tensor_scale is None:
            # 2^(floor(log2(top)) - 2), since the greatest power of two among e2m1's values is 4.
            exponent = kl.bitcast(abs(top), uint32) >> 23
            code = kl.where(exponent == 255, exponent, max(exponent, 3) - 2)
        else:
            code = _bits_of_fp8(_quotient(top, 6 * tensor_scale[()]), dtypes.float8_e4m3fn)
        word |= code << 8 * field
    words[row, j] = word


@kl.func
def _nearest_e2m1(x: Any) -> Any:
    """Its steps are 0.5 below 2, 1 below 4 and 2 above, and each stretch starts at an even code."""
    size = abs(x)
    code = kl.where(size < 2, kl.round(size * 2), kl.where(size < 4, kl.round(size) + 2, kl.round(size * 0.5) + 4))
    return kl.cast(min(code, 7), uint32) | kl.bitcast(x, uint32) >> 28 & 8


@kl.func
def _nearest_entry(x: Any, codebook: Any, bits: int) -> Any:
    best, distance = 0, abs(codebook[0] - x)
    for entry in range(1, 1 << bits):
        own = abs(codebook[entry] - x)
        if own < distance or (own == distance and entry % 2 == 0 and best % 2 == 1):
            best, distance = entry, own
    return kl.cast(best, uint32)


@kl.kernel
def _codes(w: kl.In, scales: kl.In, codebook: kl.In | None, words: kl.Out, packing: kl.Const[str]) -> None:
    row, j = kl.global_id(0), kl.global_id(1)
    bits, per_word = FIELDS[packing].bits, FIELDS[packing].per_word
    word = kl.cast(0, uint32)
    for field in range(min(per_word, w.shape[1] - j * per_word)):
        k = j * per_word + field
        scale = scales[row, k]
        x = kl.where(scale > 0, _quotient(kl.cast(w[row, k], float32), scale), 0)
        if codebook is not None:
            code = _nearest_entry(x, codebook, bits)
        elif packing == "e2m1":
            code = _nearest_e2m1(x)
        elif packing in ("e4m3", "e5m2"):
            code = _bits_of_fp8(
                min(max(x, -57344), 57344), dtypes.float8_e4m3fn if packing == "e4m3" else dtypes.float8_e5m2
            )
        else:
            largest = (1 << bits - 1) - 1
            code = kl.cast(min(max(kl.cast(kl.round(x), int32), -largest), largest) & (1 << bits) - 1, uint32)
        word |= code << field * bits
    words[row, j] = word


@kl.kernel
def _tensor_scale(top: kl.In, scale: kl.Out, largest: float, codebook: kl.In | None) -> None:
    own = kl.cast(top[()], float32)
    found = _scale_for(kl.where(kl.isfinite(own), own, math.nan), _largest(largest, codebook))
    # Zeros get a scale under which other values can be written later, unless no code might be zero.
    scale[()] = 1 if own == 0 and codebook is None else found


def tensor_scale(w: DispatchTensor, largest: float, codebook: DispatchTensor | None) -> DispatchTensor:
    """One scale for a whole tensor."""
    scale = ops.empty((), device=w.device)
    top = ops.maximum(ops.max(w), -ops.min(w)) if w.size else ops.zeros((), device=w.device)
    _tensor_scale.launch(top, scale, largest, codebook, threads=1)
    return scale


def encode(rows: DispatchTensor, scheme: Scheme, shared: Mapping[str, DispatchTensor]) -> dict[str, DispatchTensor]:
    """The parts that a matrix has for each of its rows, given those of the whole tensor."""
    n, values = rows.shape[1], levels_of(scheme)
    likes = scheme.parts(rows.shape)
    parts = {
        name: ops.empty(likes[name].shape, dtype=likes[name].dtype, device=rows.device)
        for name in likes.keys() - shared
    }
    finest = values.scales[0]
    block = scheme.block if isinstance(scheme.block, int) else max(n, 1)
    if scheme.block == "tensor":
        scales = tiles.Operand(shared["scales"], "row, k ->")
    elif isinstance(finest.element, str):
        _packed_scales.launch(rows, parts["scales"], block, shared.get("tensor_scale"), threads=parts["scales"].shape)
        scales = tiles.Operand(parts["scales"], "row, k // ?", packing=finest.element, numbers=[block])
        if "tensor_scale" in shared:
            scales = scales.scaled(tiles.Operand(shared["tensor_scale"], ""))
    else:
        largest, codebook = FORMATS[scheme.name].largest, shared.get("codebook")
        _float_scales.launch(rows, parts["scales"], block, largest, codebook, threads=parts["scales"].shape)
        scales = tiles.Operand(parts["scales"], "row, k // ?", numbers=[block])
    _codes.launch(rows, scales, shared.get("codebook"), parts["values"], values.element, threads=parts["values"].shape)
    return parts
