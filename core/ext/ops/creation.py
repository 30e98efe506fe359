"""Ops that make tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ext import dtypes, late
from ext import lang as kl
from ext.backend import lookup
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.cache import Memo
from ext.dispatch import memory
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.dtypes import DType
from ext.errors import DeviceMismatch, DTypeError, ExtError, InvalidArgument, KindMismatch
from ext.ops import checks
from ext.ops.primitives import assign

Shape = int | Sequence[int]
Where = Device | str | None

_layouts: Memo[tuple[Any, ...], Layout] = Memo(4096)


def empty(shape: Shape, dtype: DType | None = None, *, device: Where = None) -> DispatchTensor:
    """An uninitialised tensor; float32 unless `dtype` says otherwise.

    >>> x = ext.empty((2, 3), dtype=ext.float16)
    >>> x.shape, x.dtype
    ((2, 3), ext.float16)
    """
    layout = _layouts.get((shape, dtype)) if shape.__class__ is tuple else None
    if layout is None:
        extents = checks.shape_of("empty", shape)
        layout = Layout.of(extents, dtypes.float32 if dtype is None else checks.dtype_of("empty", dtype))
        if dtype is None or dtype is layout.dtype:
            _layouts.put((extents, dtype), layout)
    return memory.allocate(device if isinstance(device, Device) else lookup.device(device), layout)


def fitted(subject: str, value: Any, dtype: DType) -> Any:
    """A Python number that `dtype` can represent."""
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float | complex):
        raise KindMismatch(f"{subject}: the value must be a number, got {type(value).__name__}")
    if isinstance(value, complex):
        if not dtype.is_complex:
            raise DTypeError(f"{subject}: {value} is complex, and the tensor is {dtype}")
        return value
    if isinstance(value, int) and dtype.is_integer and not dtypes.fits(value, dtype):
        raise InvalidArgument(f"{subject}: {value} does not fit in {dtype}")
    if dtype.is_integer or dtype is dtypes.bool:
        low, high = dtypes.int_range(dtype)
        return bool(value) if dtype is dtypes.bool else 0 if value != value else int(max(low, min(value, high)))
    try:
        return float(value)
    except OverflowError:
        raise InvalidArgument(
            f"{subject}: an integer of {int(value).bit_length()} bits does not fit in {dtype}"
        ) from None


def number(value: Any) -> Any:
    """The element of a 0-d tensor, which waits for its device. Anything else is returned unchanged."""
    return value.item() if isinstance(value, DispatchTensor) and not value.ndim else value


def double_among(*values: Any) -> DType | None:
    """float64 if any value is a double-precision tensor. `number` loses that information."""
    found = any(isinstance(x, DispatchTensor) and dtypes.component(x.dtype) is dtypes.float64 for x in values)
    return dtypes.float64 if found else None


@extension(autodiff=True, name="ext")
class _Filled:
    @staticmethod
    def full(
        shape: Shape, fill_value: DenseTensor | complex, dtype: DType | None = None, *, device: Where = None
    ) -> DenseTensor:
        """A tensor filled with one value, or with a broadcast tensor. By default, its dtype follows the value's.

        >>> ext.full((2, 2), 7).tolist()
        [[7, 7], [7, 7]]
        """
        if isinstance(fill_value, DispatchTensor):
            if device is not None and lookup.device(device).root is not fill_value.device.root:
                raise DeviceMismatch(f"full: the value is on {fill_value.device}, not {device}; move it with .to()")
            spread: DispatchTensor = late.broadcast_to(fill_value, shape)
            return spread.astype(dtype or fill_value.dtype)
        if dtype is None:
            own = type(fill_value) if type(fill_value) in (bool, float, complex) else getattr(fill_value, "dtype", None)
            dtype = checks.default_integer(lookup.device(device)) if own is None else dtypes.as_dtype(own)
        out = empty(checks.shape_of("full", shape), dtypes.as_dtype(dtype), device=device)
        assign(out, fitted("full", fill_value, out.dtype))
        return out


@extension(name="ext")
class _Creation:
    @staticmethod
    def arange(
        start: float,
        /,
        stop: float | None = None,
        step: float = 1,
        dtype: DType | None = None,
        *,
        device: Where = None,
    ) -> DenseTensor:
        """The values from `start` up to but not including `stop`, `step` apart; from 0 if there is one bound.

        >>> ext.arange(1, 10, 3).tolist()
        [1, 4, 7]
        """
        start, step, count, found = _progression(start, stop, step, dtype, device)
        return memory.upload((start + step * np.arange(count, dtype=object)).astype(found.dtype), lookup.device(device))


def _progression(start: Any, stop: Any, step: Any, dtype: DType | None, device: Where) -> tuple[Any, Any, int, DType]:
    dtype = dtype or double_among(start, stop, step)
    start, stop, step = number(start), number(stop), number(step)
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(n, int | float | np.number) and math.isfinite(n) for n in (start, stop, step)) or not step:
        raise InvalidArgument(
            f"arange: needs finite numbers and a step that is not 0, got {start!r}, {stop!r}, {step!r}"
        )
    whole = all(isinstance(n, int | np.integer) for n in (start, stop, step))
    count = max(-((int(start) - int(stop)) // int(step)) if whole else math.ceil((stop - start) / step), 0)
    found = dtypes.as_dtype(dtype or (checks.default_integer(lookup.device(device)) if whole else dtypes.float32))
    if found.is_integer:
        if not whole:
            raise DTypeError(f"arange: {found} needs integer bounds and step, got {start}, {stop}, {step}")
        for value in (start, int(start) + int(step) * (count - 1)) if count else ():
            fitted("arange", value, found)
    return start, step, count, found


@kl.kernel
def _count(out: kl.Out, start: int | float, step: int | float) -> None:
    i = kl.global_id()
    dtype = kl.widened(out.dtype) if out.dtype.bits >= 32 or out.dtype.is_float else dtypes.int32
    out[i] = kl.cast(start, dtype) + kl.cast(i, dtype) * kl.cast(step, dtype)


@implements(_Creation.arange, KERNELS)
def _arange(start: Any, stop: Any, step: Any, dtype: DType | None, device: Device) -> DispatchTensor:
    start, step, count, found = _progression(start, stop, step, dtype, device)
    out = empty((count,), dtype=found, device=device)
    _count.launch(out, start, step, threads=count)
    return out


full = _Filled.full
arange = _Creation.arange


def _constant(subject: str, shape: Shape, value: float, dtype: DType | None, device: Where) -> DispatchTensor:
    try:
        return full(shape, value, dtype and checks.dtype_of(subject, dtype), device=device)
    except ExtError:
        checks.shape_of(subject, shape)  # so that a bad shape is reported in this function's name
        raise


def zeros(shape: Shape, dtype: DType | None = None, *, device: Where = None) -> DispatchTensor:
    """A tensor of zeros; float32 unless `dtype` says otherwise.

    >>> ext.zeros((2, 2)).tolist()
    [[0.0, 0.0], [0.0, 0.0]]
    """
    return _constant("zeros", shape, 0.0, dtype, device)


def ones(shape: Shape, dtype: DType | None = None, *, device: Where = None) -> DispatchTensor:
    """A tensor of ones; float32 unless `dtype` says otherwise.

    >>> ext.ones((2, 2)).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """
    return _constant("ones", shape, 1.0, dtype, device)


def beside(x: DispatchTensor, value: complex) -> DispatchTensor:
    """A number as a 0-d tensor, on the device of `x` and in the dtype that the two promote to."""
    return full((), value, dtype=checks.result_type(x, value), device=x.device)


def _like(subject: str, x: DispatchTensor, dtype: DType | None, device: Where) -> dict[str, Any]:
    x = checks.tensor(subject, x)
    dtype = x.dtype if dtype is None else checks.dtype_of(subject, dtype)
    return {"shape": x.shape, "dtype": dtype, "device": device or x.device}


def empty_like(x: DispatchTensor, /, dtype: DType | None = None, *, device: Where = None) -> DispatchTensor:
    """An uninitialised, contiguous tensor with the shape, and by default the dtype and device, of `x`.

    >>> ext.empty_like(ext.ones((2, 3))).shape
    (2, 3)
    """
    if x.__class__ is DispatchTensor and dtype is None and device is None:
        layout = x._layout
        return memory.allocate(x.device, Layout.of(layout.shape, layout.dtype))
    return empty(**_like("empty_like", x, dtype, device))


def _filled_like(x: DispatchTensor, value: float) -> DispatchTensor:
    return full(x._layout.shape, value, x._layout.dtype, device=x.device)


def full_like(
    x: DispatchTensor, /, fill_value: DispatchTensor | complex, dtype: DType | None = None, *, device: Where = None
) -> DispatchTensor:
    """As `empty_like`, holding one value.

    >>> ext.full_like(ext.ones(2), 7).tolist()
    [7.0, 7.0]
    """
    if x.__class__ is DispatchTensor and dtype is None and device is None and fill_value.__class__ is float:
        return _filled_like(x, fill_value)
    like = _like("full_like", x, dtype, device)
    value = fill_value if isinstance(fill_value, DispatchTensor) else fitted("full_like", fill_value, like["dtype"])
    return full(fill_value=value, **like)


def zeros_like(x: DispatchTensor, /, dtype: DType | None = None, *, device: Where = None) -> DispatchTensor:
    """As `empty_like`, holding zeros.

    >>> ext.zeros_like(ext.asarray([4, 5])).tolist()
    [0, 0]
    """
    if x.__class__ is DispatchTensor and dtype is None and device is None:
        return _filled_like(x, 0.0)
    return zeros(**_like("zeros_like", x, dtype, device))


def ones_like(x: DispatchTensor, /, dtype: DType | None = None, *, device: Where = None) -> DispatchTensor:
    """As `empty_like`, holding ones.

    >>> ext.ones_like(ext.asarray([4, 5])).tolist()
    [1, 1]
    """
    if x.__class__ is DispatchTensor and dtype is None and device is None:
        return _filled_like(x, 1.0)
    return ones(**_like("ones_like", x, dtype, device))
