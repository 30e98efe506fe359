"""Norms, diagonals and traces."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Literal

from ext import ops
from ext.dispatch import memory
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, FloatTensor
from ext.dtypes import DType
from ext.errors import InvalidArgument
from ext.linalg.arguments import require_matrices
from ext.linalg.singular import singular_values
from ext.ops import checks
from ext.ops.conversion import copy
from ext.ops.reduce_paths import folded
from ext.ops.reductions import Axes
from ext.ops.statistics import floating, root, rounded_back, squared_size


def _extreme(sizes: DispatchTensor, greatest: bool, axis: Axes, keepdims: bool = False) -> DispatchTensor:
    """The maximum or the minimum of some magnitudes. The maximum of none is 0."""
    reduce = ops.min if not greatest else ops.max if sizes.size else ops.sum
    return reduce(sizes, axis=axis, keepdims=keepdims)


def _norm(x: DispatchTensor, order: float, axis: Axes, keepdims: bool) -> DispatchTensor:
    sizes = ops.abs(x)
    if math.isinf(order):
        return _extreme(sizes, order > 0, axis, keepdims)
    if order in (0, 1):
        return ops.sum(sizes if order else ops.astype(x != 0, sizes.dtype), axis=axis, keepdims=keepdims)
    # Dividing by the dominant magnitude keeps the powers from overflowing. The norm does not depend on it.
    unit = _extreme(sizes.detach(), order > 0 or not sizes.size, axis, keepdims=True)
    unit = ops.where((unit > ops.finfo(unit).smallest_normal) & ops.isfinite(unit), unit, 1)
    powers = squared_size(x / unit) if order == 2 else (sizes / unit) ** float(order)
    if 0 < order < 1 and x._followed():  # the power is infinitely steep at 0, where the gradient is taken to be 0
        powers = ops.where(sizes == 0, 0, powers)
    total = ops.sum(powers, axis=axis, keepdims=keepdims)
    found = root(total) if order == 2 else ops.where(total == 0, 0 if order > 0 else math.inf, total ** (1 / order))
    return found * ops.reshape(unit, found.shape)


@extension(autodiff=True, name="ext.linalg")
class _Norms:
    @staticmethod
    def vector_norm(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False, ord: float = 2) -> FloatTensor:
        """`sum(abs(x) ** ord) ** (1 / ord)` over some axes or all. 0 counts non-zeros; inf takes the greatest.

        >>> ext.linalg.vector_norm(ext.asarray([3.0, 4.0])).item()
        5.0
        """
        if not isinstance(ord, Real) or ord != ord:
            raise InvalidArgument(f"vector_norm: ord={ord!r} must be a number")
        return rounded_back(_norm(floating(x), ord, axis, keepdims), x)

    @staticmethod
    def matrix_norm(
        x: DenseTensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
    ) -> FloatTensor:
        """A norm of the matrices in the last two axes: "fro", "nuc", or 1, 2 or inf with either sign.

        >>> ext.linalg.matrix_norm(ext.asarray([[1.0, -2.0], [3.0, 4.0]]), ord=1).item()
        6.0
        """
        require_matrices("matrix_norm", x)
        if ord in ("fro", None):
            found = _norm(floating(x), 2, (-2, -1), False)
        elif ord == "nuc":
            found = ops.sum(singular_values(floating(x)), axis=-1)
        elif ord in (2, -2):
            found = _extreme(singular_values(floating(x)), ord == 2, -1)
        elif ord in (1, -1, math.inf, -math.inf):
            sums = ops.sum(ops.abs(floating(x)), axis=-2 if ord in (1, -1) else -1)
            found = _extreme(sums, ord in (1, math.inf), -1)
        else:
            raise InvalidArgument(
                f"matrix_norm: ord={ord!r} is unknown; use 'fro', 'nuc', 1, 2, inf or their negatives"
            )
        return rounded_back(found[..., None, None] if keepdims else found, x)

    @staticmethod
    def diagonal(x: DenseTensor, /, *, offset: int = 0) -> DenseTensor:
        """A copy of one diagonal of the matrices in the last two axes; above the main one for a positive offset.

        >>> ext.linalg.diagonal(ext.asarray([[1, 2], [3, 4]])).tolist()
        [1, 4]
        """
        require_matrices("diagonal", x)
        (k,) = checks.integers("diagonal", "offset", [offset])
        rest = x[..., max(-k, 0) :, max(k, 0) :]
        if not x._followed():
            strides = (*rest.strides[:-2], sum(rest.strides[-2:]))
            return copy(memory.view(rest, (*rest.shape[:-2], min(rest.shape[-2:])), strides))
        positions = ops.arange(min(rest.shape[-2:]), device=x.device)
        return rest[..., positions, positions]

    @staticmethod
    def trace(x: DenseTensor, /, *, offset: int = 0, dtype: DType | None = None) -> DenseTensor:
        """The sum of `diagonal`, in the dtype that `sum` would use.

        >>> ext.linalg.trace(ext.asarray([[1, 2], [3, 4]])).item()
        5
        """
        return ops.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


vector_norm = _Norms.vector_norm
matrix_norm = _Norms.matrix_norm
diagonal = _Norms.diagonal
trace = _Norms.trace


@implements(vector_norm, KERNELS)
def _length(x: DispatchTensor, axis: Axes, keepdims: bool, ord: float) -> Any:
    """The 2-norm of real floats takes one pass."""
    plain = x.dtype.is_float and isinstance(ord, Real) and ord == 2
    return folded("vector_norm", x, "norm", axis, keepdims, x.dtype) if plain else NotImplemented


@implements(matrix_norm, KERNELS)
def _frobenius(x: DispatchTensor, keepdims: bool, ord: Any) -> Any:
    return _length(x, (-2, -1), keepdims, 2) if ord in ("fro", None) and x.ndim > 1 else NotImplemented
