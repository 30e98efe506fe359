"""Elementwise ops that need the dtype of their tensor: clipping, and the next float."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension
from ext.dispatch.tensor import DenseTensor, DispatchTensor, FloatTensor
from ext.errors import DTypeError
from ext.ops import checks
from ext.ops.arithmetic import where
from ext.ops.conversion import astype
from ext.ops.creation import fitted


@kl.elementwise
def _clipped(x: Any, low: Any, high: Any) -> Any:
    raised = kl.where((x < low) | (low != low), low, x)
    found = kl.where((raised > high) | (high != high), high, raised)
    return kl.where(found != found, kl.trunc(found), found)  # `trunc` keeps a NaN, and has no gradient


@kl.elementwise
def _stepped(x1: Any, x2: Any, dtype: kl.Const[Any], word: kl.Const[Any]) -> Any:
    """The next bit pattern, found without comparing floats that a GPU might flush."""
    a, b = kl.cast(x1, dtype), kl.cast(x2, dtype)
    own, goal, one = kl.bitcast(a, word), kl.bitcast(b, word), kl.cast(1, word)
    sign = one << word.bits - 1
    size, other = own & ~sign, goal & ~sign
    outward = ((own ^ goal) & sign == 0) & (other > size)
    moved = kl.where(size == 0, goal & sign | one, kl.where(outward, own + one, own - one))
    found = kl.bitcast(kl.where((own == goal) | (size | other == 0), goal, moved), dtype)
    return kl.where(kl.isnan(a), a, kl.where(kl.isnan(b), b, found))


@extension(autodiff=True, name="ext", cheap=True)
class _Limits:
    @staticmethod
    def clip(
        x: DenseTensor, /, min: DenseTensor | float | None = None, max: DenseTensor | float | None = None
    ) -> DenseTensor:
        """`x`, clamped below by `min` and then above by `max`. NaN propagates. A float keeps its dtype; others promote.

        >>> ext.clip(ext.asarray([-5, 2, 9]), 0, 4).tolist()
        [0, 2, 4]
        """
        dtype = checks.result_type(x, *(each for each in (min, max) if each is not None))
        if dtype.is_complex or dtype is dtypes.bool:
            raise DTypeError(f"clip is not defined on {dtype}")
        dtype = x.dtype if x.kind == "float" else dtype
        low, high = dtypes.int_range(dtype) if dtype.is_integer else (-math.inf, math.inf)

        def bound(given: Any, end: float) -> Any:
            if isinstance(given, DispatchTensor):
                return given
            idle = given is None or (given <= low if end == low else given >= high)
            held = fitted("clip", end if idle else given, dtype)
            return dtype.dtype.type(held) if dtype.is_integer else held

        clipped = _clipped(astype(x, dtype, copy=False), bound(min, low), bound(max, high))
        return astype(clipped, dtype, copy=False)

    @staticmethod
    def nextafter(x1: FloatTensor | float, x2: FloatTensor | float, /) -> FloatTensor:
        """The float that follows `x1` in the direction of `x2`.

        >>> (ext.nextafter(ext.ones(1), ext.full(1, 2.0)) == 1 + 2**-23).tolist()
        [True]
        """
        dtype = checks.result_type(x1, x2)
        if dtype.is_complex:
            raise DTypeError(f"nextafter is not defined on {dtype}")
        return astype(_stepped(x1, x2, dtype, dtypes.integer(dtype.bits, signed=False)), dtype, copy=False)


clip = _Limits.clip
nextafter = _Limits.nextafter


@backward(nextafter)
def _nextafter_backward(grad: DispatchTensor, x1: Any, x2: Any) -> dict[str, Any]:
    return {"x1": where(x1 != x2, grad, 0), "x2": None}
