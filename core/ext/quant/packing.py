"""Quantizing and dequantizing, on the tensor's own device."""

from __future__ import annotations

import math

from ext import dtypes, ops
from ext import lang as kl
from ext.dispatch.declare import extension, implements
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, QuantizedTensor
from ext.errors import DTypeError, InvalidArgument, ShapeError
from ext.quant.schemes import BITS, BlockScheme


@extension(name="ext.quant")
class _Packing:
    @staticmethod
    def quantize(w: FloatTensor, scheme: str, *, block: int = 32) -> QuantizedTensor:
        """Pack `w` as "int8", "int4" or "int2", with one scale for each `block` elements of the last axis.

        A block's largest magnitude gets the largest positive code. Ties go to even. A block that holds NaN or
        infinity comes back as NaN.
        """
        raise NotImplementedError

    @staticmethod
    def dequantize(q: QuantizedTensor) -> FloatTensor:
        """The dense tensor that `q` stands for."""
        raise NotImplementedError


quantize = _Packing.quantize
dequantize = _Packing.dequantize


@kl.kernel
def _scale(w: kl.In, scales: kl.Out, block: int, largest: kl.Const[int]) -> None:
    row, b = kl.global_id(0), kl.global_id(1)
    top = kl.cast(0, dtypes.float32)
    for k in range(b * block, min((b + 1) * block, w.shape[1])):
        top = max(top, abs(kl.cast(w[row, k], dtypes.float32)))
    scales[row, b] = top / largest


@kl.kernel
def _pack(w: kl.In, scales: kl.In, words: kl.Out, block: int, bits: kl.Const[int]) -> None:
    row, j = kl.global_id(0), kl.global_id(1)
    largest = (1 << bits - 1) - 1
    word = kl.cast(0, dtypes.uint32)
    for field in kl.unroll(32 // bits):
        k = j * (32 // bits) + field
        code = kl.cast(
            kl.round(kl.load(w, (row, k)) / kl.load(scales, (row, k // block))), dtypes.int32
        )  # 0 / 0 gives 0
        word |= kl.cast(max(-largest, min(code, largest)) & (1 << bits) - 1, dtypes.uint32) << field * bits
    words[row, j] = word


@kl.kernel
def _unpack(q: kl.In, out: kl.Out) -> None:
    index = tuple(kl.global_id(axis) for axis in range(q.ndim))
    out[index] = q[index]


@implements(quantize, KERNELS)
def _quantize(w: DispatchTensor, scheme: str, block: int) -> DispatchTensor:
    if not isinstance(scheme, str) or scheme not in BITS:
        raise InvalidArgument(f"quantize: the scheme {scheme!r} is unknown; use one of {', '.join(BITS)}")
    if type(block) is not int or not 0 < block < 1 << 30:
        raise InvalidArgument(f"quantize: block={block!r} must be a positive integer")
    if w.dtype.is_complex:
        raise DTypeError(f"quantize is not defined on {w.dtype}")
    if not w.shape:
        raise ShapeError("quantize needs a tensor with at least one axis")
    *outer, n = w.shape
    rows, bits = ops.reshape(w, (math.prod(outer), n)), BITS[scheme]
    scales = ops.empty((rows.shape[0], -(-n // block)), device=w.device)
    words = ops.empty((rows.shape[0], -(-n * bits // 32)), dtype=dtypes.uint32, device=w.device)
    _scale.launch(rows, scales, block, (1 << bits - 1) - 1, threads=scales.shape)
    _pack.launch(rows, scales, words, block, bits, threads=words.shape)
    words, scales = (ops.reshape(part, (*outer, part.shape[1])) for part in (words, scales))
    return PackedTensor(BlockScheme(scheme, block), words, scales, w.shape, w.dtype)


@implements(dequantize, KERNELS)
def _dequantize(q: DispatchTensor) -> DispatchTensor:
    out = ops.empty(q.shape, dtype=q.dtype, device=q.device)
    _unpack.launch(q, out, threads=q.shape)
    return out
