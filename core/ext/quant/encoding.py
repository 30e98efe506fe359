"""The kernels that turn rows of floats into scales and packed codes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ext import dtypes, ops, tiles
from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import float32, int32, uint32
from ext.quant.integers import fields_of
from ext.quant.rounding import bits_of_fp8, nearest, searched
from ext.quant.schemes import FORMATS, Scheme, levels_of
from ext.tiles.packing import FIELDS

# A smaller scale might be flushed to zero, or have a reciprocal that is infinite.
_LEAST_SCALE = 2.0**-126
_GREATEST_HALF = 65504
_ROUNDING = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


@kl.func
def _quotient(a: Any, b: Any) -> Any:
    """a / b. Some GPUs divide a little inexactly, which one correction mends: a tie must stay a tie."""
    rough = a / b
    better = kl.fma(kl.fma(-rough, b, a), 1 / b, rough)
    return kl.where(kl.isfinite(better) & (rough != 0), better, rough)


@kl.func
def _range(w: Any, row: Any, first: Any, stop: Any) -> tuple[Any, Any, Any]:
    """A block's least and greatest value, and its greatest magnitude, which is NaN if it holds a NaN or an infinity."""
    low, high = kl.cast(math.inf, float32), kl.cast(-math.inf, float32)
    for k in range(first, stop):
        x = kl.cast(w[row, k], float32)
        low, high = min(low, x), max(high, x)
    amax = kl.where(first < stop, max(abs(low), abs(high)), 0)
    return low, high, kl.where(kl.isfinite(amax), amax, math.nan)


@kl.func
def _scale_for(amax: Any, largest: Any) -> Any:
    """The scale that takes the greatest magnitude to the greatest code, and never to infinity and back."""
    scale = _quotient(amax, largest)
    scale = kl.where(kl.isfinite(scale * largest), scale, scale * (1 - 2.0**-23))
    return kl.where(amax > 0, max(scale, _LEAST_SCALE), amax)


@kl.func
def _largest(given: Any, codebook: Any) -> Any:
    """The greatest magnitude of a code."""
    return given if codebook is None else _greatest_of(codebook)


@kl.func
def _greatest_of(codebook: Any) -> Any:
    amax = kl.cast(0, float32)
    for entry in range(codebook.shape[0]):
        amax = max(amax, abs(codebook[entry]))
    return amax


@kl.func
def _saturated(x: Any, dtype: Any) -> Any:
    return min(max(x, -_GREATEST_HALF), _GREATEST_HALF) if dtype is dtypes.float16 else x


@kl.kernel
def _float_scales(
    w: kl.In,
    scales: kl.Out,
    offsets: kl.Out | None,
    block: int,
    largest: float,
    codebook: kl.In | None,
    searching: kl.Const[str | None],
) -> None:
    """`searching` is the packing of the values, if their scales are to be searched for."""
    row, b = kl.global_id(0), kl.global_id(1)
    first, stop = b * block, min(b * block + block, w.shape[1])
    low, high, amax = _range(w, row, first, stop)
    if offsets is not None:
        scale = _scale_for(kl.where(amax > 0, high * 0.5 - low * 0.5, amax), largest * 0.5)
    else:
        scale = _scale_for(amax, _largest(abs(largest), codebook))
        scale = kl.where(largest < 0 and high == amax, -scale, scale)
    offset = kl.where(amax > 0, low, amax)
    if searching is not None and abs(scale) > _LEAST_SCALE:
        found, shift = searched(w, row, first, stop, low, high, searching, codebook, largest, offsets is not None)
        if found != 0 and kl.isfinite(4 * amax):  # near overflow, only the plain scale is safe
            scale, offset = found, shift
    scales[row, b] = _saturated(scale, scales.dtype)
    if offsets is not None:
        offsets[row, b] = _saturated(offset, offsets.dtype)


@kl.func
def _best_scale_code(w: Any, row: Any, first: Any, stop: Any, amax: Any, plain: Any, tensor_scale: Any) -> Any:
    """Of a packed scale and its neighbours, the one under which e2m1 values lose least."""
    below, above, greatest = (0, 1, 252) if tensor_scale is None else (2, 6, 126)
    best, least = plain, kl.cast(math.inf, float32)
    for trial in range(-below, above + 1):
        code = kl.cast(min(max(kl.cast(plain, int32) + trial, 1), greatest), uint32)
        if tensor_scale is None:
            scale = kl.bitcast(code << 23, float32)
        else:
            scale = kl.cast(kl.bitcast(kl.cast(code, dtypes.uint8), dtypes.float8_e4m3fn), float32) * tensor_scale[()]
        error = kl.cast(0, float32)
        for k in range(first, stop):
            x = kl.cast(w[row, k], float32)
            lost = (nearest(x / scale, "e2m1", None)[1] * scale - x) / amax
            error += lost * lost
        if error < least:
            best, least = code, error
    return best


@kl.kernel
def _packed_scales(w: kl.In, words: kl.Out, block: int, tensor_scale: kl.In | None, search: kl.Const[bool]) -> None:
    row, j = kl.global_id(0), kl.global_id(1)
    word = kl.cast(0, uint32)
    for field in range(4):
        first = min((4 * j + field), (w.shape[1] + block - 1) // block) * block
        stop = min(first + block, w.shape[1])
        amax = _range(w, row, first, stop)[2]
        if tensor_scale is None:
            # 2^(floor(log2(amax)) - 2), since the greatest power of two among e2m1's values is 4.
            exponent = kl.bitcast(abs(amax), uint32) >> 23
            code = kl.where(exponent == 255, exponent, max(exponent, 3) - 2)
        else:
            code = bits_of_fp8(_quotient(amax, 6 * tensor_scale[()]), dtypes.float8_e4m3fn)
        if search and amax > 0:
            code = _best_scale_code(w, row, first, stop, amax, code, tensor_scale)
        word |= code << 8 * field
    words[row, j] = word


@kl.kernel
def _codes(
    w: kl.In, scales: kl.In, offsets: kl.In | None, codebook: kl.In | None, words: kl.Out, packing: kl.Const[str]
) -> None:
    row, j = kl.global_id(0), kl.global_id(1)
    bits, per_word = FIELDS[packing].bits, FIELDS[packing].per_word
    word = kl.cast(0, uint32)
    for field in range(min(per_word, w.shape[1] - j * per_word)):
        k = j * per_word + field
        x, scale = kl.cast(w[row, k], float32), kl.cast(scales[row, k], float32)
        x = x if offsets is None else x - kl.cast(offsets[row, k], float32)
        word |= nearest(kl.where(abs(scale) > 0, _quotient(x, scale), 0), packing, codebook)[0] << field * bits
    words[row, j] = word


@kl.kernel
def _byte_blocks(w: kl.In, scales: kl.Out, codes: kl.Out, block: kl.Const[int]) -> None:
    """What `_float_scales` and `_codes` give for int8, in one pass with a CPU's vectors: activations need the speed."""
    row, lanes = kl.group_id(0), kl.properties().vector_bytes // 4
    amaxes, stored = kl.shared(lanes, int32), kl.shared(lanes, float32)
    for first in range(0, scales.shape[1], lanes):
        count = min(scales.shape[1] - first, lanes)
        for b in range(count):  # as integers, NaN is the greatest magnitude
            amaxes[b] = max(
                kl.bitcast(kl.load(w, (row, (first + b) * block), width=block, dtype=float32), int32) & ~(-1 << 31)
            )
        amax = kl.bitcast(kl.load(amaxes, 0, width=lanes), float32)
        scale = _saturated(_scale_for(kl.where(kl.isfinite(amax), amax, math.nan), 127.0), scales.dtype)
        kl.store(scales, (row, first), scale)
        stored[0] = kl.cast(kl.cast(scale, scales.dtype), float32)
        for b in range(count):
            x, own = kl.load(w, (row, (first + b) * block), width=block, dtype=float32), stored[b]
            whole = min(max(_quotient(x, own), -128), 127) + _ROUNDING
            kl.store(codes, (row, (first + b) * block), kl.where(own > 0, kl.bitcast(whole, uint32), 0))


@kl.kernel
def _tensor_scale(amax: kl.In, scale: kl.Out, largest: float, codebook: kl.In | None) -> None:
    own = kl.cast(amax[()], float32)
    found = _scale_for(kl.where(kl.isfinite(own), own, math.nan), _largest(largest, codebook))
    # Zeros get a scale under which other values can be written later, unless no code might be zero.
    scale[()] = 1 if own == 0 and codebook is None else found


def tensor_scale(w: DispatchTensor, largest: float, codebook: DispatchTensor | None) -> DispatchTensor:
    """One scale for a whole tensor."""
    scale = ops.empty((), device=w.device)
    amax = ops.maximum(ops.max(w), -ops.min(w)) if w.size else ops.zeros((), device=w.device)
    _tensor_scale.launch(amax, scale, largest, codebook, threads=1)
    return scale


def encode(
    rows: DispatchTensor, scheme: Scheme, shared: Mapping[str, DispatchTensor], search: bool = False
) -> dict[str, DispatchTensor]:
    """The parts that a matrix has for each of its rows, given those of the whole tensor."""
    n, values = rows.shape[1], levels_of(scheme)
    likes = scheme.parts(rows.shape)
    parts = {
        name: ops.empty(likes[name].shape, dtype=likes[name].dtype, device=rows.device)
        for name in likes.keys() - shared
    }
    finest = values.scales[0]
    block = scheme.block if isinstance(scheme.block, int) else max(n, 1)
    offsets, codebook, threads = None, shared.get("codebook"), parts.get("scales", rows).shape
    if values.element == "int8" and scheme.block == 32 and not search and rows.device.properties.kind == "cpu":
        _byte_blocks.launch(
            rows, parts["scales"], fields_of(parts["values"], dtypes.uint8), block, groups=rows.shape[0], group=1
        )
        return parts
    if scheme.block == "tensor":
        scales = tiles.Operand(shared["scales"], "row, k ->")
    elif isinstance(finest.element, str):
        _packed_scales.launch(rows, parts["scales"], block, shared.get("tensor_scale"), search, threads=threads)
        scales = tiles.Operand(parts["scales"], "row, k // ?", packing=finest.element, numbers=[block])
        if "tensor_scale" in shared:
            scales = scales.scaled(tiles.Operand(shared["tensor_scale"], ""))
    else:
        how = block, FORMATS[scheme.name].largest, codebook, values.element if search else None
        _float_scales.launch(rows, parts["scales"], parts.get("offsets"), *how, threads=threads)
        scales = tiles.Operand(parts["scales"], "row, k // ?", numbers=[block])
        if "offsets" in parts:
            offsets = tiles.Operand(parts["offsets"], "row, k // ?", numbers=[block])
    _codes.launch(rows, scales, offsets, codebook, parts["values"], values.element, threads=parts["values"].shape)
    return parts
