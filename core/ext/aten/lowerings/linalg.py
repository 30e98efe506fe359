"""Linear algebra whose results are unique. Our singular vectors and eigenvectors may differ from PyTorch's in sign."""

from __future__ import annotations

from typing import Any

from ext import linalg, ops
from ext.aten.lowerings.table import CallInfo, lowers
from ext.dispatch.tensor import DispatchTensor as Tensor
from ext.lang.pointwise import broadcast_shapes
from ext.linalg.primitives import Primitives


def _is_wide(call: CallInfo, *_: Any) -> bool:
    return not call.dtype.is_narrow_float


@lowers("linalg_solve_triangular", kinds="float", when=_is_wide)
def _solve_triangular(call: CallInfo, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    if not left:
        return _solve_triangular(call, a.mT, b.mT, not upper, True, unit).mT
    if unit:
        a = ops.where(ops.eye(a.shape[-1], dtype=a.dtype, device=a.device) == 1, 1.0, a)
    batch = broadcast_shapes("solve_triangular", [a.shape[:-2], b.shape[:-2]])
    a, b = (ops.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return Primitives.solve_triangular(a, b, upper)


@lowers("cholesky_solve", kinds="float", when=_is_wide)
def _cholesky_solve(call: CallInfo, b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return _solve_triangular(call, lower.mT, _solve_triangular(call, lower, b, False, True, False), True, True, False)


@lowers("linalg_pinv.atol_rtol_tensor", kinds="float", when=lambda call, *args: _is_wide(call) and not args[-1])
def _pseudo_inverse(call: CallInfo, x: Tensor, atol: Tensor | None, rtol: Tensor | None, _: Any) -> Tensor:
    """Without `rtol`, a positive `atol` replaces the default relative tolerance."""
    u, s, vh = linalg.svd(x, full_matrices=False)
    floor = ops.zeros((), x.dtype, device=x.device) if atol is None else ops.astype(atol, x.dtype)
    default = ops.astype(floor <= 0, x.dtype) * (max(x.shape[-2:]) * ops.finfo(x.dtype).eps)
    cutoff = ops.maximum(floor, (default if rtol is None else ops.astype(rtol, x.dtype)) * s[..., 0])
    return (vh.mT * ops.where(s <= cutoff[..., None], 0.0, 1 / s)[..., None, :]) @ u.mT
