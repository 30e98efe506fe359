"""Variances, counts and differences."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, FloatTensor, IntTensor
from ext.errors import ShapeError
from ext.ops import checks, reductions
from ext.ops.arithmetic import imag, real, sqrt, where
from ext.ops.conversion import astype, copy
from ext.ops.creation import beside
from ext.ops.manipulation import broadcast_to, concat, reshape
from ext.ops.reduce_paths import folded
from ext.ops.reductions import Axes


def floating(x: DispatchTensor) -> DispatchTensor:
    """`x` in the float dtype that it is computed in: float32 for integers and smaller floats."""
    return astype(x, dtypes.widened(x.dtype) if x.kind == "float" else dtypes.float32, copy=False)


def rounded_back(result: DispatchTensor, x: DispatchTensor) -> DispatchTensor:
    """A real result in the dtype of `x`, if that is a smaller float."""
    return astype(result, x.dtype) if x.dtype.is_narrow_float else result


def squared_size(x: DispatchTensor) -> DispatchTensor:
    """|x|^2."""
    return real(x) ** 2 + imag(x) ** 2 if x.dtype.is_complex else x * x


def root(x: DispatchTensor) -> DispatchTensor:
    """The square root, with the gradient 0 at 0, as a norm needs."""
    return where(x == 0, 0, sqrt(x)) if x._followed() else sqrt(x)


def _variance(x: DispatchTensor, axis: Axes, correction: float, keepdims: bool) -> DispatchTensor:
    wide = floating(x)
    total = reductions.sum(
        squared_size(wide - reductions.mean(wide, axis=axis, keepdims=True)), axis=axis, keepdims=keepdims
    )
    freedom = (x.size // total.size if total.size else 1) - checks.real("var", "correction", correction)
    return total / float(freedom) if freedom > 0 else total * float("nan")


@extension(autodiff=True, name="ext")
class _Statistics:
    @staticmethod
    def var(x: DenseTensor, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> FloatTensor:
        """The sum of squared distances from the mean, over n - correction; NaN unless that is positive.

        >>> ext.var(ext.asarray([1.0, 3.0, 5.0]), correction=1).item()
        4.0
        """
        return rounded_back(_variance(x, axis, correction, keepdims), x)

    @staticmethod
    def std(x: DenseTensor, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> FloatTensor:
        """The square root of `var`.

        >>> ext.std(ext.asarray([1.0, 3.0, 5.0]), correction=1).item()
        2.0
        """
        return rounded_back(root(_variance(x, axis, correction, keepdims)), x)

    @staticmethod
    def count_nonzero(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False) -> IntTensor:
        """How many elements are not zero.

        >>> ext.count_nonzero(ext.asarray([0, 3, 0, 5])).item()
        2
        """
        return reductions.sum(astype(x, dtypes.bool, copy=False), axis=axis, keepdims=keepdims)

    @staticmethod
    def diff(
        x: DenseTensor,
        /,
        n: int = 1,
        axis: int = -1,
        *,
        prepend: DenseTensor | complex | None = None,
        append: DenseTensor | complex | None = None,
    ) -> DenseTensor:
        """The `n`-th difference of neighbours along an axis, after joining `prepend` and `append` to `x`.

        Either may be one number.

        >>> ext.diff(ext.asarray([1, 4, 9, 16])).tolist()
        [3, 5, 7]
        """
        at, (times,) = checks.axis_of("diff", axis, x.ndim), checks.integers("diff", "n", [n])
        if times < 0:
            raise ShapeError(f"diff: n={n} must not be negative")
        given, end = [part for part in (prepend, x, append) if part is not None], (*x.shape[:at], 1, *x.shape[at + 1 :])
        tensors = [part if isinstance(part, DispatchTensor) else beside(x, part) for part in given]
        parts = [part if part.ndim else broadcast_to(part, end) for part in tensors]
        found = concat(parts, axis=at) if len(parts) > 1 else x
        for _ in range(min(times, found.shape[at])):
            later, earlier = (found[(*[slice(None)] * at, part)] for part in (slice(1, None), slice(-1)))
            found = later != earlier if found.kind == "bool" else later - earlier
        return found if times else copy(found)


var = _Statistics.var
std = _Statistics.std
count_nonzero = _Statistics.count_nonzero
diff = _Statistics.diff


def _degrees_of_freedom(name: str, x: DispatchTensor, axis: Axes, correction: float) -> float:
    """The degrees of freedom, which divide the sum of squares."""
    count = math.prod(x.shape[each] for each in checks.axes_of(name, axis, x.ndim))
    freedom = count - checks.real(name, "correction", correction)
    return freedom if freedom > 0 else math.nan


def _spread(name: str, x: DispatchTensor, axis: Axes, correction: float, keepdims: bool) -> Any:
    if x.dtype.is_complex:
        return NotImplemented
    x = x if x.kind == "float" else floating(x)
    return folded(name, x, name, axis, keepdims, x.dtype, _degrees_of_freedom(name, x, axis, correction))


implements(var, KERNELS)(lambda x, axis, correction, keepdims: _spread("var", x, axis, correction, keepdims))
implements(std, KERNELS)(lambda x, axis, correction, keepdims: _spread("std", x, axis, correction, keepdims))


@implements(count_nonzero, KERNELS)
def _count_nonzero(x: DispatchTensor, axis: Axes, keepdims: bool) -> Any:
    return folded("count_nonzero", x, "count", axis, keepdims, checks.default_integer(x.device))


@backward(var)
def _var_backward(grad: DispatchTensor, x: DispatchTensor, axis: Axes, correction: float) -> dict[str, Any]:
    wide = floating(x)
    mean = reductions.mean(wide, axis=axis, keepdims=True)
    return {
        "x": (wide - mean)
        * (reshape(floating(grad), mean.shape) * (2 / _degrees_of_freedom("var", x, axis, correction)))
    }


@backward(std)
def _std_backward(
    grad: DispatchTensor, out: DispatchTensor, x: DispatchTensor, axis: Axes, correction: float
) -> dict[str, Any]:
    """The gradient is 0 where the standard deviation is 0."""
    flat = out == 0
    return _var_backward(where(flat, 0, floating(grad) / where(flat, 1, 2 * floating(out))), x, axis, correction)
