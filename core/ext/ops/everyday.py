"""Functions of NumPy's that the Array API lacks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import BoolTensor, DenseTensor, DispatchTensor, FloatTensor, IntTensor
from ext.errors import DeviceMismatch, DTypeError, InvalidArgument, KindMismatch, ShapeError, attributed
from ext.kernels import histogram
from ext.ops import arithmetic, checks, reductions
from ext.ops.conversion import astype
from ext.ops.creation import arange, zeros
from ext.ops.gathering import put, take
from ext.ops.manipulation import moveaxis, reshape
from ext.ops.reductions import Axes
from ext.ops.sets import extremes
from ext.ops.sorting import searchsorted, sort
from ext.ops.statistics import diff, floating, rounded_back


@extension(autodiff=True, name="ext", views=True)
class _Splitting:
    @staticmethod
    def split(x: DenseTensor, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[DenseTensor]:
        """Views of a number of equal parts along an axis, or of the parts between a list of indices.

        >>> [part.tolist() for part in ext.split(ext.arange(5), [2])]
        [[0, 1], [2, 3, 4]]
        """
        at, given = checks.axis_of("split", axis, x.ndim), indices_or_sections
        given = given.tolist() if hasattr(given, "tolist") else given
        cuts = checks.integers("split", "indices_or_sections", given)
        if not isinstance(given, Sequence):
            if cuts[0] < 1 or x.shape[at] % cuts[0]:
                raise ShapeError(f"split: axis {axis} of shape {x.shape} has no {given} equal parts; pass the indices")
            cuts = tuple(x.shape[at] // cuts[0] * part for part in range(1, cuts[0]))
        return [x[(*[slice(None)] * at, slice(*ends))] for ends in itertools.pairwise((0, *cuts, None))]


@kl.elementwise
def _is_close(a: Any, b: Any, rtol: float, atol: float, equal_nan: kl.Const[bool]) -> Any:
    gap = abs(a - b)
    close = ((gap <= atol + rtol * abs(b)) & (gap < math.inf)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@extension(autodiff=True, name="ext")
class _Everyday:
    @staticmethod
    def close_everywhere(
        a: DenseTensor | complex, b: DenseTensor | complex, rtol: float, atol: float, equal_nan: bool
    ) -> BoolTensor:
        """`allclose`, as a tensor."""
        dtype = checks.result_type(a, b)
        if dtype.category not in ("float", "complex"):  # float32 would round large integers
            device = (a if isinstance(a, DispatchTensor) else b).device  # type: ignore[union-attr]
            dtype = dtypes.float64 if dtypes.float64 in device.properties.dtypes else dtypes.float32
        a, b = (astype(x, dtypes.widened(dtype), copy=False) if isinstance(x, DispatchTensor) else x for x in (a, b))
        a, b = (x if isinstance(x, DispatchTensor) else x + 0.0 for x in (a, b))
        return reductions.all(_is_close(a, b, rtol, atol, equal_nan))

    @staticmethod
    def median(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False) -> FloatTensor:
        """The middle value over some axes or all, or the mean of the two middle ones. NaN if any value is.

        >>> ext.median(ext.asarray([4.0, 1.0, 9.0, 2.0])).item()
        3.0
        """
        axes = checks.axes_of("median", axis, x.ndim)
        shape = [1 if each in axes else n for each, n in enumerate(x.shape) if keepdims or each not in axes]
        count = math.prod(x.shape[each] for each in axes)
        rows = sort(reshape(moveaxis(floating(x), axes, tuple(range(-len(axes), 0))), (*shape, count)))
        if not count:
            return rounded_back(reductions.mean(rows, axis=-1), x)
        low, high, last = rows[..., (count - 1) // 2], rows[..., count // 2], rows[..., -1]
        return rounded_back(arithmetic.where(last != last, last, low if count % 2 else low / 2 + high / 2), x)

    @staticmethod
    def bincount(x: IntTensor | BoolTensor, /, weights: DenseTensor | None = None, minlength: int = 0) -> DenseTensor:
        """How often each integer from 0 occurs in a vector, or the sum of its weights. It waits for the device.

        >>> ext.bincount(ext.asarray([0, 2, 2])).tolist()
        [1, 0, 2]
        """
        (length,) = checks.shape_of("bincount", [minlength])
        if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
            given = x.shape if weights is None else f"{x.shape} and {weights.shape}"
            raise ShapeError(f"bincount needs a vector, and as many weights, got {given}")
        index = astype(x, dtypes.uint8) if x.kind == "bool" else x
        least, most = extremes(index).tolist() if x.size else (0, -1)
        if least < 0:
            raise InvalidArgument(f"bincount: the values must not be negative, got {least}")
        length = max(length, most + 1)
        if weights is None:
            return _Everyday.counted(index, length)
        index = astype(index, checks.default_integer(x.device), copy=False)
        return rounded_back(_Everyday.binned(floating(weights), index, length), weights)

    @staticmethod
    def counted(index: IntTensor, length: int) -> IntTensor:
        """How often each integer below `length` occurs."""
        return diff(searchsorted(sort(index), arange(length + 1, device=index.device)))

    @staticmethod
    def binned(weights: FloatTensor, index: IntTensor, length: int) -> FloatTensor:
        """The sum of the weights at each index."""
        out = zeros((1, length, 1), weights.dtype, device=index.device)
        put(out, reshape(weights, (1, index.size, 1)), reshape(index, (1, index.size, 1)), adds=True)
        return reshape(out, length)


@implements(_Everyday.counted, KERNELS)
def _counted(index: DispatchTensor, length: int) -> Any:
    if not histogram.can_tabulate(index, length):
        return NotImplemented
    table = histogram.tabulated(index, zeros(1, index.dtype, device=index.device), length, "add")
    return astype(table, checks.default_integer(index.device), copy=False)


@backward(_Everyday.binned)
def _binned_backward(grad: DispatchTensor, index: DispatchTensor) -> dict[str, DispatchTensor]:
    return {"weights": take(grad, index)}


split = _Splitting.split
median = _Everyday.median
bincount = _Everyday.bincount


def allclose(
    a: DenseTensor | complex,
    b: DenseTensor | complex,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> bool:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` everywhere. It waits for the device.

    >>> ext.allclose(ext.asarray([1.0, 2.0]), ext.asarray([1.0, 2.001]), atol=0.01)
    True
    """
    tolerances = checks.real("allclose", "rtol", rtol), checks.real("allclose", "atol", atol)
    try:
        return bool(_Everyday.close_everywhere(a, b, *tolerances, checks.flag("allclose", "equal_nan", equal_nan)))
    except (KindMismatch, ShapeError, DeviceMismatch, DTypeError) as error:
        raise attributed(error, "allclose") from None
