"""Spreads, counts and differences."""

from __future__ import annotations

from ext import dtypes
from ext.dispatch.declare import extension
from ext.dispatch.tensor import DenseTensor, DispatchTensor, FloatTensor, IntTensor
from ext.errors import ShapeError
from ext.ops import checks, reductions
from ext.ops.arithmetic import imag, real, sqrt, where
from ext.ops.conversion import astype, copy
from ext.ops.creation import beside
from ext.ops.manipulation import broadcast_to, concat, moveaxis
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
    """The square root, with the gradient 0 at 0, as a length needs."""
    return where(x == 0, 0, sqrt(x)) if x.tracked else sqrt(x)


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
        """The sum of squared distances from the mean, over n - correction; NaN unless that is positive."""
        return rounded_back(_variance(x, axis, correction, keepdims), x)

    @staticmethod
    def std(x: DenseTensor, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> FloatTensor:
        """The square root of `var`."""
        return rounded_back(root(_variance(x, axis, correction, keepdims)), x)

    @staticmethod
    def count_nonzero(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False) -> IntTensor:
        """How many elements are not zero."""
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
        """Each element less the one before it along an axis, `n` times over, after joining `prepend` and `append`.

        Either may be one number.
        """
        at, (times,) = checks.axis_of("diff", axis, x.ndim), checks.integers("diff", "n", [n])
        if times < 0:
            raise ShapeError(f"diff: n={n} must not be negative")
        given, end = [part for part in (prepend, x, append) if part is not None], (*x.shape[:at], 1, *x.shape[at + 1 :])
        tensors = [part if isinstance(part, DispatchTensor) else beside(x, part) for part in given]
        parts = [part if part.ndim else broadcast_to(part, end) for part in tensors]
        found = moveaxis(concat(parts, axis=at) if len(parts) > 1 else x, at, 0)
        for _ in range(min(times, found.shape[0])):
            found = found[1:] != found[:-1] if found.kind == "bool" else found[1:] - found[:-1]
        return moveaxis(found if times else copy(found), 0, at)


var = _Statistics.var
std = _Statistics.std
count_nonzero = _Statistics.count_nonzero
diff = _Statistics.diff
