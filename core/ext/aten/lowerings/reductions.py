"""Reductions, sorts and Fourier transforms. PyTorch gives a tensor with no axes the axis 0, and we do not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ext import dtypes, fft, ops
from ext.aten.lowerings.pointwise import converted
from ext.aten.lowerings.table import CallInfo, Kinds, lowers
from ext.dispatch.tensor import DispatchTensor as Tensor


def with_an_axis(x: Tensor) -> Tensor:
    """`x`, as a vector if it has no axes."""
    return x if x.ndim else x[None]


def _axes(x: Tensor, given: Any, none_is_all: bool = True) -> tuple[int, ...] | None:
    if given is None or not x.ndim or (given == [] and none_is_all):
        return None
    return (given,) if isinstance(given, int) else tuple(given)


def _reduction(names: str, function: Callable[..., Tensor], kinds: Kinds = "real", casts: bool = True) -> None:
    """An empty list of axes means all, but in `prims`, `any` and `all`."""

    @lowers(names, kinds=kinds)
    def reduction(call: CallInfo, x: Tensor, *args: Any) -> Tensor:
        named = dict(zip(call.names[1:], args))
        axes = _axes(x, named.get("dim", named.get("dims")), casts and "dims" not in named)
        # A wider float or integer is what the terms are summed in anyway.
        exact = call.dtype is dtypes.int64 and x.kind != "float" and function is ops.sum and x.dtype.category != "uint"
        return ops.reshape(function(x if exact or not casts else converted(x, call.dtype), axes), call.shape)


_reduction("sum sum.dim_IntList prims::sum", ops.sum, "number")
_reduction("mean mean.dim", ops.mean, "number")
_reduction("prod prod.dim_int prims::prod", ops.prod)
_reduction("max amax prims::amax", ops.max)
_reduction("min amin prims::amin", ops.min)
_reduction("any any.dim any.dims", ops.any, casts=False)
_reduction("all all.dim all.dims", ops.all, casts=False)


def _has_freedom(call: CallInfo, x: Any, axes: Any, correction: float | None, *_: Any) -> bool:
    return bool(x.size // call.result(0).size > (1 if correction is None else correction))


@lowers("var.correction var_mean.correction", kinds="float", when=_has_freedom)
def _variance(call: CallInfo, x: Tensor, axes: Any, correction: float | None, _: bool) -> list[Tensor]:
    found = [ops.var(x, _axes(x, axes), correction=1 if correction is None else correction)]
    if any(call.wanted[1:]):
        found.append(ops.mean(x, _axes(x, axes)))
    return [ops.reshape(each, call.shape) for each in found]


def _extreme(name: str, value: Callable[..., Tensor], position: Callable[..., Tensor]) -> None:
    @lowers(f"arg{name}")
    def where_extreme(call: CallInfo, x: Tensor, axis: int | None, _: bool) -> Tensor:
        return ops.reshape(position(with_an_axis(x), axis), call.shape)

    @lowers(f"{name}.dim")
    def extreme(call: CallInfo, x: Tensor, axis: int, _: bool) -> list[Tensor | None]:
        pairs = zip((value, position), call.wanted)
        return [ops.reshape(each(with_an_axis(x), axis), call.shape) if wanted else None for each, wanted in pairs]


_extreme("max", ops.max, ops.argmax)
_extreme("min", ops.min, ops.argmin)


@lowers("sort sort.stable")
def _sort(call: CallInfo, x: Tensor, *args: Any) -> list[Tensor]:
    (axis, descending), x = args[-2:], with_an_axis(x)
    if not call.wanted[1]:
        return [ops.reshape(ops.sort(x, axis, descending=descending), call.shape)]
    order = ops.argsort(x, axis, descending=descending)
    return [ops.reshape(each, call.shape) for each in (ops.take_along_axis(x, order, axis), order)]


@lowers("topk", when=lambda call, x, *_: x.ndim)
def _top(call: CallInfo, x: Tensor, k: int, axis: int, largest: bool, _: bool) -> Sequence[Tensor]:
    if largest:
        return ops.top_k(x, k, axis)
    order = ops.argsort(x, axis)[(*[slice(None)] * (axis % x.ndim), slice(k))]
    return ops.take_along_axis(x, order, axis), order


@lowers("kthvalue", when=lambda call, x, *_: x.ndim)
def _kth(call: CallInfo, x: Tensor, k: int, axis: int, _: bool) -> list[Tensor]:
    return [ops.reshape(ops.moveaxis(each, axis, 0)[-1], call.shape) for each in _top(call, x, k, axis, False, True)]


@lowers("median median.dim", when=lambda call, x, *_: x.ndim and x.size)
def _median(call: CallInfo, x: Tensor, axis: int | None = None, _: bool = False) -> list[Tensor]:
    """The lower of the middle two, or the first NaN."""
    x, axis = (ops.reshape(x, -1), 0) if axis is None else (x, axis)
    at = ops.moveaxis(ops.moveaxis(ops.argsort(x, axis), axis, 0)[(x.shape[axis] - 1) // 2, None], 0, axis)
    if x.kind == "float":
        at = ops.where(ops.any(ops.isnan(x), axis, keepdims=True), ops.argmax(x, axis, keepdims=True), at)
    return [ops.reshape(each, call.shape) for each in (ops.take_along_axis(x, at, axis), at)]


@lowers("nanmedian nanmedian.dim", when=lambda call, x, *_: x.ndim and x.size)
def _median_of_numbers(call: CallInfo, x: Tensor, axis: int | None = None, _: bool = False) -> list[Tensor]:
    """NaNs sort last."""
    x, axis = (ops.reshape(x, -1), 0) if axis is None else (x, axis)
    middle = ops.maximum(ops.count_nonzero(x == x, axis=axis, keepdims=True) - 1, 0) // 2
    at = ops.take_along_axis(ops.argsort(x, axis), middle, axis)
    return [ops.reshape(each, call.shape) for each in (ops.take_along_axis(x, at, axis), at)]


def _searches(call: CallInfo, keys: Any, values: Any, narrow: bool, right: bool, side: Any, sorter: Any) -> bool:
    return bool(keys.ndim == 1 and keys.dtype is values.dtype and sorter is None)


@lowers("searchsorted.Tensor", when=_searches)
def _search(call: CallInfo, keys: Tensor, values: Tensor, narrow: bool, right: bool, side: Any, _: None) -> Tensor:
    return ops.searchsorted(keys, values, "right" if right or side == "right" else "left")


def _transforms(call: CallInfo, x: Any, axes: Sequence[int], *_: Any) -> bool:
    return bool(axes) and x.size > 0 and not x.dtype.is_narrow_float


def _norm(scaling: int, forward: bool) -> Any:
    """ATen divides by 1, by the root of the length, or by the length."""
    return ("backward", "ortho", "forward")[scaling if forward else 2 - scaling]


@lowers("_fft_c2c", kinds="number", when=_transforms)
def _complex_fft(call: CallInfo, x: Tensor, axes: Sequence[int], scaling: int, forward: bool) -> Tensor:
    return (fft.fftn if forward else fft.ifftn)(x, axes=axes, norm=_norm(scaling, forward))


@lowers("_fft_r2c", kinds="number", when=_transforms)
def _real_fft(call: CallInfo, x: Tensor, axes: Sequence[int], scaling: int, half: bool) -> Tensor:
    return (fft.rfftn if half else fft.fftn)(x, axes=axes, norm=_norm(scaling, True))


@lowers("_fft_c2r", kinds="number", when=_transforms)
def _inverse_real_fft(call: CallInfo, x: Tensor, axes: Sequence[int], scaling: int, _: int) -> Tensor:
    return fft.irfftn(x, [call.shape[axis] for axis in axes], axes, _norm(scaling, False))
