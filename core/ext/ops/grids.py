"""Tensors whose values depend on position: `linspace`, diagonals, triangles and meshes."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from ext import dtypes
from ext import lang as kl
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument, ShapeError
from ext.kernels.positions import triangle
from ext.ops import checks
from ext.ops.arithmetic import where
from ext.ops.comparisons import equal, greater_equal, less_equal
from ext.ops.conversion import astype, copy
from ext.ops.creation import Where, arange, double_among, empty, empty_like, fitted, number
from ext.ops.manipulation import broadcast_to, reshape


def _positions(subject: str, shape: tuple[int, ...], k: int, device: Where) -> tuple[DispatchTensor, DispatchTensor]:
    """A matrix's rows, and its columns counted from diagonal k."""
    if len(shape) < 2:
        raise ShapeError(f"{subject} needs at least two axes, got shape {shape}")
    (rows, columns), (offset,) = shape[-2:], checks.integers(subject, "k", [k])
    offset, dtype = max(min(offset, columns), -rows), dtypes.int32 if rows + columns < 1 << 31 else None
    down = reshape(arange(rows, dtype=dtype, device=device), (rows, 1))
    return down, arange(-offset, columns - offset, dtype=dtype, device=device)


@kl.elementwise
def _spaced(k: Any, start: Any, stop: Any, step: Any, steps: Any, dtype: kl.Const[DType]) -> Any:
    """Each half counts from its own end, so that both ends are exact."""
    early, precise = k <= steps // 2, step.real.dtype
    end, count = kl.where(early, start, stop), kl.where(early, k, k - steps)
    found = kl.where(count == 0, end, end + kl.cast(count, precise) * step)
    return kl.cast(kl.floor(found) if dtype.is_integer else found, dtype)


@extension(name="ext")
class _Made:
    @staticmethod
    def eye(
        n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: DType | None = None, *, device: Where = None
    ) -> DenseTensor:
        """A matrix with ones on diagonal k, and zeros elsewhere; float32 unless `dtype` says otherwise.

        >>> ext.eye(2, 3, k=1).tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
        """
        shape = checks.shape_of("eye", [n_rows, n_rows if n_cols is None else n_cols])
        return astype(equal(*_positions("eye", shape, k, device)), dtype or dtypes.float32, copy=False)

    @staticmethod
    def linspace(
        start: complex,
        stop: complex,
        /,
        num: int,
        *,
        dtype: DType | None = None,
        device: Where = None,
        endpoint: bool = True,
    ) -> DenseTensor:
        """`num` evenly spaced values from `start` to `stop`, which is left out unless `endpoint`.

        >>> ext.linspace(0, 1, 5).tolist()
        [0.0, 0.25, 0.5, 0.75, 1.0]
        """
        (count,), real = checks.shape_of("linspace", [num]), double_among(start, stop) or dtypes.float32
        start, stop = (fitted("linspace", number(end), dtypes.complex128) for end in (start, stop))
        imaginary = isinstance(start, complex) or isinstance(stop, complex)
        wanted = dtypes.as_dtype(dtype or (dtypes.complex_of(real) if imaginary else real))
        if imaginary and not wanted.is_complex:
            raise DTypeError(f"linspace: the ends are complex, and dtype is {wanted}")
        k = arange(count, dtype=dtypes.int32 if count < 1 << 31 else None, device=device)
        steps = max(count - bool(endpoint), 1)
        precise = dtypes.float64 if dtypes.float64 in k.device.properties.dtypes else dtypes.float32
        step = stop / steps - start / steps if abs(stop - start) == float("inf") else (stop - start) / steps
        with np.errstate(over="ignore"):
            numbers = np.array([start, stop, step], (dtypes.complex_of(precise) if imaginary else precise).dtype)
        return astype(_spaced(k, *numbers, steps, wanted), wanted, copy=False)


@extension(autodiff=True, name="ext")
class _Grids:
    @staticmethod
    def tril(x: DenseTensor, /, k: int = 0) -> DenseTensor:
        """Matrices in the last two axes, with zeros above diagonal k.

        >>> ext.tril(ext.asarray([[1, 2], [3, 4]])).tolist()
        [[1, 0], [3, 4]]
        """
        return where(greater_equal(*_positions("tril", x.shape, k, x.device)), x, False)

    @staticmethod
    def triu(x: DenseTensor, /, k: int = 0) -> DenseTensor:
        """Matrices in the last two axes, with zeros below diagonal k.

        >>> ext.triu(ext.asarray([[1, 2], [3, 4]])).tolist()
        [[1, 2], [0, 4]]
        """
        return where(less_equal(*_positions("triu", x.shape, k, x.device)), x, False)


def meshgrid(*arrays: DenseTensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[DispatchTensor, ...]:
    """Each vector, repeated along the axes of all the others. With "xy" the first two axes are swapped.

    >>> [x.tolist() for x in ext.meshgrid(ext.arange(3), ext.arange(2))]
    [[[0, 1, 2], [0, 1, 2]], [[0, 0, 0], [1, 1, 1]]]
    """
    if indexing not in ("xy", "ij"):
        raise InvalidArgument(f"meshgrid: indexing={indexing!r} is unknown; use 'xy' or 'ij'")
    vectors, places = [reshape(checks.tensor("meshgrid", x), -1) for x in arrays], list(range(len(arrays)))
    places[:2] = places[:2][:: -1 if indexing == "xy" else 1]
    shape = [vectors[place].size for place in places]
    spaced = (
        reshape(each, [each.size if axis == at else 1 for axis in range(len(shape))])
        for each, at in zip(vectors, places)
    )
    return tuple(copy(broadcast_to(each, shape)) for each in spaced)


def _in_one_launch(out: DispatchTensor, x: DispatchTensor | None, k: int, upper: bool) -> DispatchTensor:
    shape = (math.prod(out.shape[:-2]), *out.shape[-2:])
    triangle(None if x is None else reshape(x, shape), reshape(out, shape), int(k), upper)
    return out


@implements(_Made.eye, KERNELS)
def _eye(n_rows: int, n_cols: int | None, k: int, dtype: DType | None, device: Where) -> Any:
    shape = checks.shape_of("eye", [n_rows, n_rows if n_cols is None else n_cols])
    out = empty(shape, dtype and checks.dtype_of("eye", dtype), device=device)
    return _in_one_launch(out, None, checks.integers("eye", "k", [k])[0], True)


def _triangle(subject: str, x: DispatchTensor, k: int) -> Any:
    if x.ndim < 2 or x.dtype.is_complex or x.kind == "bool":
        return NotImplemented
    return _in_one_launch(empty_like(x), x, checks.integers(subject, "k", [k])[0], subject == "triu")


implements(_Grids.tril, KERNELS)(lambda x, k: _triangle("tril", x, k))
implements(_Grids.triu, KERNELS)(lambda x, k: _triangle("triu", x, k))

eye = _Made.eye
linspace = _Made.linspace
tril = _Grids.tril
triu = _Grids.triu
