"""The matrix product through PyTorch, accumulated in at least float32 whatever PyTorch's settings are.

Those settings belong to the whole process, so they are read and never changed. Where they would let PyTorch round
the operands, as to TF32, the product is left to the portable kernel.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

OP = "ext.primitives.matrix_product"

_HALVES = (torch.float16, torch.bfloat16)
_SINGLES = (torch.float32, torch.complex64)
_DOUBLES = (torch.float64, torch.complex128)
_INT_MAX = 2**31 - 1


def matrix_product(a: torch.Tensor, b: torch.Tensor) -> Any:
    """The primitive. Integers and 8-bit floats are left to the portable kernel too."""
    dtype, shape = a.dtype, (*a.shape[:-1], b.shape[-1])
    if max(*shape, a.shape[-1]) > _INT_MAX:
        return NotImplemented
    if dtype in _HALVES and _sums_halves_in_float32(a):
        # With a 16-bit result, PyTorch lets cuBLAS round partial sums to 16 bits.
        batches = (x.reshape(-1, *x.shape[-2:]) for x in (a, b))
        return torch.bmm(*batches, out_dtype=torch.float32).to(dtype).reshape(shape)
    if not (dtype in _DOUBLES or (dtype in (*_HALVES, *_SINGLES) and _keeps_float32(a))):
        return NotImplemented
    if dtype in _HALVES:
        a, b = a.float(), b.float()
    # `torch.autocast` leaves a call with `out` alone.
    return torch.matmul(a, b, out=a.new_empty(shape)).to(dtype)


def _keeps_float32(x: torch.Tensor) -> bool:
    if x.is_mps:
        return True
    settings: Any = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return settings.matmul.fp32_precision in ("none", "ieee")


def _sums_halves_in_float32(x: torch.Tensor) -> bool:
    return x.is_cuda and _has_out_dtype(x.device) and not torch.backends.cuda.matmul.allow_fp16_accumulation


@cache
def _has_out_dtype(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
