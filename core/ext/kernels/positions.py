"""Kernels that compute from an element's index: `tril`, `triu`, `eye` and `roll`."""

from __future__ import annotations

from ext import lang as kl
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.sizing import is_aligned, vector_width


@kl.kernel
def _triangle(x: kl.In | None, out: kl.Out, k: int, upper: kl.Const[bool], width: kl.Const[int]) -> None:
    at = kl.global_id(0), kl.global_id(1), kl.global_id(2) * width
    above = kl.vector(*range(width)) + (at[2] - at[1])
    if x is None:
        kl.store(out, at, above == k)
    else:
        kl.store(out, at, kl.where(above >= k if upper else above <= k, kl.load(x, at, width=width), 0))


def triangle(x: DispatchTensor | None, out: DispatchTensor, k: int, upper: bool = True) -> None:
    """One side of diagonal k of real [batch, rows, columns], and zeros elsewhere. With no `x`, ones on the diagonal."""
    (batch, rows, columns), properties = out.shape, out.device.properties
    width = 1 if properties.kind == "cpu" else min(vector_width(properties, out.dtype), 8) if is_aligned(out) else 2
    _triangle.launch(x, out, max(min(k, columns), -rows), upper, width, threads=(batch, rows, -(-columns // width)))


@kl.kernel
def rolled(x: kl.In, out: kl.Out, shifts: tuple[int, ...]) -> None:
    """One thread per element. Each shift lies between 0 and its axis's length."""
    at = [kl.global_id(axis) for axis in range(x.ndim)]
    out[at] = x[tuple([kl.where(i < shift, i - shift + n, i - shift) for i, shift, n in zip(at, shifts, x.shape)])]
