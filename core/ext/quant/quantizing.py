"""Quantizing and dequantizing, on the tensor's own device."""

from __future__ import annotations

import math

import numpy as np

from ext import dtypes, ops
from ext import lang as kl
from ext.dispatch.declare import extension, implements
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, QuantizedTensor
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument, ShapeError
from ext.quant import encoding
from ext.quant.schemes import ALIASES, FORMATS, IQ4, NF4, Scheme

_CODEBOOKS = {"nf4": NF4, "IQ4_NL": IQ4}


@extension(name="ext.quant")
class _Quantizing:
    @staticmethod
    def quantize(
        w: FloatTensor,
        scheme: str,
        *,
        block: int | str | None = None,
        codebook: FloatTensor | None = None,
        search: bool = False,
    ) -> QuantizedTensor:
        """Pack `w` along its last axis, with a scale for each `block` of values, each "channel" or the "tensor".

        The schemes are "int8", "int4", "int2", "fp8_e4m3", "fp8_e5m2", "mxfp4", "nvfp4", "nf4", and "codebook" with a
        table of 2 to 65,536 entries; "uint8", "uint4" and "uint2", which have offsets; and GGUF's "Q8_0", "Q4_0",
        "Q4_1" and "IQ4_NL". Ties go to even, and overflow saturates. A block of zeros comes back as zeros, and a NaN or
        infinity makes NaN of all that shares a scale with it. `search` tries many scales for each block, and keeps the
        one with the least error.

        >>> q = ext.quant.quantize(ext.ones((2, 64)), "int4", block=32)
        >>> q.shape, q.values.shape, q.scales.shape
        ((2, 64), (2, 8), (2, 2))
        """
        raise NotImplementedError

    @staticmethod
    def dequantize(q: QuantizedTensor, *, dtype: DType | None = None) -> FloatTensor:
        """The dense tensor that `q` stands for, in its own dtype or another.

        >>> q = ext.quant.quantize(ext.linspace(0, 7, 32)[None], "int4")
        >>> ext.quant.dequantize(q)[0, ::8].tolist()
        [0.0, 2.0, 4.0, 5.0]
        """
        raise NotImplementedError


quantize = _Quantizing.quantize
dequantize = _Quantizing.dequantize


def _scheme(name: str, block: int | str | None, codebook: DispatchTensor | None) -> Scheme:
    known = FORMATS.get(name := ALIASES.get(name, name)) if isinstance(name, str) else None
    if known is None or known.largest is None:
        listed = ", ".join(each for each, row in FORMATS.items() if row.largest)
        raise InvalidArgument(
            f"quantize: the scheme {name!r} is {'only read' if known else 'unknown'}; use one of {listed}"
        )
    if (codebook is None) == (name == "codebook"):
        raise InvalidArgument("quantize: the scheme 'codebook', and no other, takes its table as codebook=")
    if codebook is not None and (codebook.ndim != 1 or not 2 <= codebook.size <= 1 << 16 or codebook.dtype.is_complex):
        raise ShapeError(f"quantize: a codebook is 2 to 65,536 real numbers on one axis, got shape {codebook.shape}")
    block = known.block if block is None else int(block) if isinstance(block, np.integer) else block
    return Scheme(name, block, known.bits if codebook is None else (codebook.size - 1).bit_length())


@implements(quantize, KERNELS)
def _quantize(
    w: DispatchTensor, scheme: str, block: int | str | None, codebook: DispatchTensor | None, search: bool
) -> DispatchTensor:
    chosen = _scheme(scheme, block, codebook)
    if w.dtype.is_complex:
        raise DTypeError(f"quantize is not defined on {w.dtype}")
    likes, shared = chosen.parts(w.shape), {}
    if search and chosen.block == "tensor":
        raise InvalidArgument("quantize: search=True needs a scale for each block or channel, not block='tensor'")
    if chosen.name in _CODEBOOKS:
        shared["codebook"] = ops.asarray(_CODEBOOKS[chosen.name], dtype=dtypes.float32, device=w.device)
    elif codebook is not None:
        # Repeats of the first entry fill the table. Being later, they are never the nearest alone.
        table = shared["codebook"] = ops.empty(likes["codebook"].shape, device=w.device)
        table[:] = codebook[0]
        table[: codebook.size] = codebook
    largest = FORMATS[chosen.name].largest or 0
    if chosen.name == "nvfp4":
        shared["tensor_scale"] = encoding.tensor_scale(w, largest * 448, None)
    elif chosen.block == "tensor":
        shared["scales"] = encoding.tensor_scale(w, largest, shared.get("codebook"))
    parts = encoding.encode(ops.reshape(w, (math.prod(w.shape[:-1]), w.shape[-1])), chosen, shared, bool(search))
    parts = {name: ops.reshape(part, likes[name].shape) for name, part in parts.items()}
    return PackedTensor(chosen, parts | shared, w.shape, w.dtype)


@kl.kernel
def _unpack(q: kl.In, out: kl.Out, width: kl.Const[int]) -> None:
    *row, piece = (kl.global_id(axis) for axis in range(q.ndim))
    at = (*row, piece * width)
    kl.store(out, at, kl.load(q, at, width=width, dtype=out.dtype))


@implements(dequantize, KERNELS)
def _dequantize(q: DispatchTensor, dtype: DType | None) -> DispatchTensor:
    out = ops.empty(q.shape, dtype=q.dtype if dtype is None else dtypes.as_dtype(dtype), device=q.device)
    if not out.dtype.is_float:
        raise DTypeError(f"dequantize: dtype={out.dtype} is no real floating-point type")
    width = 32 if q.device.properties.kind == "cpu" else 8
    _unpack.launch(q, out, width, threads=(*q.shape[:-1], -(-q.shape[-1] // width)))
    return out
