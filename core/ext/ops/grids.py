"""Tensors laid out by position: even steps, diagonals, triangles and meshes."""

from __future__ import annotations

from typing import Literal

from ext import dtypes
from ext import lang as kl
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument, ShapeError
from ext.ops import checks
from ext.ops.arithmetic import floor, where
from ext.ops.conversion import astype, copy
from ext.ops.creation import Where, arange, empty, fitted, number
from ext.ops.manipulation import broadcast_to, reshape


def _above(subject: str, shape: tuple[int, ...], k: int, device: Where) -> DispatchTensor:
    """How far each element of a matrix lies above diagonal k."""
    if len(shape) < 2:
        raise ShapeError(f"{subject} needs at least two axes, got shape {shape}")
    (rows, columns), (offset,) = shape[-2:], checks.integers(subject, "k", [k])
    offset = max(min(offset, columns), -rows)
    return arange(-offset, columns - offset, device=device) - reshape(arange(rows, device=device), (rows, 1))


@extension(name="ext")
class _Made:
    @staticmethod
    def eye(
        n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: DType | None = None, *, device: Where = None
    ) -> DenseTensor:
        """A matrix with ones on diagonal k, and zeros elsewhere; float32 unless `dtype` says otherwise."""
        shape = checks.shape_of("eye", [n_rows, n_rows if n_cols is None else n_cols])
        return astype(_above("eye", shape, k, device) == 0, dtype or dtypes.float32, copy=False)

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
        """`num` evenly spaced values from `start` to `stop`, which is left out unless `endpoint`."""
        (count,) = checks.shape_of("linspace", [num])
        start, stop = (fitted("linspace", number(end), dtypes.complex128) for end in (start, stop))
        imaginary = isinstance(start, complex) or isinstance(stop, complex)
        wanted = dtypes.as_dtype(dtype or (complex if imaginary else float))
        if imaginary and not wanted.is_complex:
            raise DTypeError(f"linspace: the ends are complex, and dtype is {wanted}")
        k, steps = arange(count, device=device), max(count - bool(endpoint), 1)
        precise = dtypes.float64 if dtypes.float64 in k.device.properties.dtypes else dtypes.float32
        step = stop / steps - start / steps if abs(stop - start) == float("inf") else (stop - start) / steps
        # Each half counts from its own end, so that both ends are exact.
        first, second = (end + astype(k - at, precise) * step for end, at in ((start, 0), (stop, steps)))
        found = where(k == 0, start, where(k == steps, stop, where(k <= steps // 2, first, second)))
        return astype(floor(found) if wanted.is_integer else found, wanted, copy=False)


@kl.kernel
def _mark_diagonal(out: kl.Out, k: int) -> None:
    i, j = kl.global_id(0), kl.global_id(1)
    out[i, j] = kl.cast(j - i == k, out.dtype)


@implements(_Made.eye, KERNELS)
def _eye(n_rows: int, n_cols: int | None, k: int, dtype: DType | None, device: Where) -> DispatchTensor:
    shape = checks.shape_of("eye", [n_rows, n_rows if n_cols is None else n_cols])
    (offset,), out = (
        checks.integers("eye", "k", [k]),
        empty(shape, dtype and checks.dtype_of("eye", dtype), device=device),
    )
    _mark_diagonal.launch(out, max(min(offset, shape[1]), -shape[0]), threads=shape)
    return out


@extension(autodiff=True, name="ext")
class _Grids:
    @staticmethod
    def tril(x: DenseTensor, /, k: int = 0) -> DenseTensor:
        """Matrices in the last two axes, with zeros above diagonal k."""
        return where(_above("tril", x.shape, k, x.device) <= 0, x, False)

    @staticmethod
    def triu(x: DenseTensor, /, k: int = 0) -> DenseTensor:
        """Matrices in the last two axes, with zeros below diagonal k."""
        return where(_above("triu", x.shape, k, x.device) >= 0, x, False)


def meshgrid(*arrays: DenseTensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[DispatchTensor, ...]:
    """Each vector, repeated along the axes of all the others. With "xy" the first two axes are swapped."""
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


eye = _Made.eye
linspace = _Made.linspace
tril = _Grids.tril
triu = _Grids.triu
