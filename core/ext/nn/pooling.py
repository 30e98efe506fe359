"""Max and average pooling over the last axes, with PyTorch's arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.autodiff.transforms import vjp
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor
from ext.docstrings import with_example
from ext.errors import InvalidArgument, ShapeError
from ext.nn.common import require_real, widened
from ext.nn.padding import bordered
from ext.ops import checks

Sizes = int | Sequence[int]


class _Axis(NamedTuple):
    """The pooling windows along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def windows(self, extent: int, ceil_mode: bool) -> int:
        """The number of windows. One that `ceil_mode` adds must start before the padding at the end."""
        count = (extent + 2 * self.padding - self.reach + (self.stride - 1) * ceil_mode) // self.stride + 1
        return count - (ceil_mode and (count - 1) * self.stride >= extent + self.padding)


@kl.elementwise
def _first_greatest(best: Any, value: Any) -> Any:
    return kl.where((value > best) | kl.isnan(value), value, best)


@kl.func
def _counted(start: Any, axis: Any, extent: Any, with_padding: Any) -> Any:
    """How many elements of a window count towards its average."""
    margin = axis.padding if with_padding else 0
    return min(start + axis.size, extent + margin) - max(start, -margin)


@kl.elementwise
def _divisors(window: Any, extent: int, axis: kl.Const[_Axis], with_padding: kl.Const[bool]) -> Any:
    return _counted(window * axis.stride - axis.padding, axis, extent, with_padding)


def _by_slices(x: DispatchTensor, axes: tuple[_Axis, ...], counts: tuple[int, ...], kind: str) -> DispatchTensor:
    first, out = x.ndim - len(axes), x if kind == "max" else widened(x)
    along = list(zip(range(first, x.ndim), axes, counts))
    ends = [(a.padding, max((n - 1) * a.stride + a.reach - a.padding - x.shape[at], 0)) for at, a, n in along]
    if any(map(any, ends)):
        out = bordered(out, ((0, 0),) * first + tuple(ends), -math.inf if kind == "max" else 0)
    for at, axis, count in reversed(along):  # so that a tie goes to the first element in row-major order
        starts, before = range(0, axis.reach, axis.dilation), (slice(None),) * at
        taps = [out[(*before, slice(s, s + (count - 1) * axis.stride + 1, axis.stride))] for s in starts]
        out = functools.reduce(_first_greatest if kind == "max" else operator.add, taps)
        if kind != "max":
            divisors = _divisors(ops.arange(count, device=x.device), x.shape[at], axis, kind == "mean")
            out = out / ops.reshape(divisors, (count, *[1] * (x.ndim - 1 - at)))
    return ops.astype(out, x.dtype, copy=False)


@extension(autodiff=True, name="ext.nn")
class _Pooled:
    @staticmethod
    def pooled(x: FloatTensor, axes: tuple[_Axis, ...], counts: tuple[int, ...], kind: str) -> FloatTensor:
        """Pool `counts` windows along each last axis.

        `kind` is "max", "mean", or "mean inside", which ignores padding.
        """
        return _by_slices(x, axes, counts, kind)

    @staticmethod
    def pooled_gradient(grad: FloatTensor, x: FloatTensor, axes: tuple[_Axis, ...], kind: str) -> FloatTensor:
        """The gradient of `x`."""
        pull_back = vjp(lambda given: _by_slices(given, axes, grad.shape[-len(axes) :], kind), x)[1]
        found: DispatchTensor = pull_back(grad)[0]
        return found


@kl.kernel
def _pool(x: kl.In, out: kl.Out, axes: kl.Const[tuple[_Axis, ...]], kind: kl.Const[str]) -> None:
    """With the kind "winner", it gives the argmax within each window."""
    plane, place = kl.global_id(0), [kl.global_id(1 + k) for k in range(3)]
    starts = [at * axis.stride - axis.padding for at, axis in zip(place, axes)]
    nothing = -math.inf if kind in ("max", "winner") else 0
    total, winner = kl.cast(nothing, kl.widened(x.dtype)), 0
    for i in range(axes[0].size):
        for j in range(axes[1].size):
            for k in range(axes[2].size):
                tap = [start + step * axis.dilation for start, step, axis in zip(starts, (i, j, k), axes)]
                value = kl.load(x, (plane, *tap), nothing)
                if kind == "winner":
                    number = (i * axes[1].size + j) * axes[2].size + k
                    winner = kl.where((value > total) | kl.isnan(value), number, winner)
                total = max(total, value) if nothing else total + value
    if not nothing:
        total /= math.prod([_counted(s, axis, n, kind == "mean") for s, axis, n in zip(starts, axes, x.shape[1:])])
    out[(plane, *place)] = winner if kind == "winner" else total


@kl.func
def _covering(position: Any, back: Any, axis: Any) -> Any:
    """A window that may cover a position, and the position's tap in it. The window is -1 if it has no such tap.

    It is `back` windows before the last one that starts at or before the position.
    """
    window = (position + axis.padding) // axis.stride - back
    offset = position + axis.padding - window * axis.stride
    return kl.where((offset < axis.reach) & (offset % axis.dilation == 0), window, -1), offset // axis.dilation


@kl.kernel
def _unpool(
    grad: kl.In, winners: kl.In | None, out: kl.Out, axes: kl.Const[tuple[_Axis, ...]], kind: kl.Const[str]
) -> None:
    """Each element gathers from the windows that cover it, so there are no atomics."""
    plane, place = kl.global_id(0), [kl.global_id(1 + k) for k in range(3)]
    total, counts = kl.cast(0, kl.widened(grad.dtype)), [-(-axis.reach // axis.stride) for axis in axes]
    for i in range(counts[0]):
        for j in range(counts[1]):
            for k in range(counts[2]):
                windows, taps = zip(*[_covering(*each) for each in zip(place, (i, j, k), axes)])
                share = kl.load(grad, (plane, *windows))
                if winners is not None:
                    number = (taps[0] * axes[1].size + taps[1]) * axes[2].size + taps[2]
                    total += kl.where(kl.load(winners, (plane, *windows)) == number, share, 0)
                else:
                    along = zip(windows, axes, out.shape[1:])
                    sizes = [_counted(w * axis.stride - axis.padding, axis, n, kind == "mean") for w, axis, n in along]
                    total += share / max(math.prod(sizes), 1)
    out[(plane, *place)] = total


def _planes(x: DispatchTensor, rank: int) -> DispatchTensor:
    """With one leading axis, and three to pool."""
    return ops.reshape(x, (math.prod(x.shape[:-rank]), *[1] * (3 - rank), *x.shape[-rank:]))


def _three(axes: tuple[_Axis, ...]) -> tuple[_Axis, ...]:
    return (_Axis(1, 1, 0, 1),) * (3 - len(axes)) + axes


@implements(_Pooled.pooled, KERNELS)
def _run_pooled(x: DispatchTensor, axes: tuple[_Axis, ...], counts: tuple[int, ...], kind: str) -> DispatchTensor:
    out = ops.empty((*x.shape[: -len(axes)], *counts), x.dtype, device=x.device)
    planes = _planes(out, len(axes))
    _pool.launch(_planes(x, len(axes)), planes, _three(axes), kind, threads=planes.shape)
    return out


@implements(_Pooled.pooled_gradient, KERNELS)
def _run_gradient(grad: DispatchTensor, x: DispatchTensor, axes: tuple[_Axis, ...], kind: str) -> DispatchTensor:
    out, winners = ops.empty_like(x), None
    shares, planes = _planes(grad, len(axes)), _planes(out, len(axes))
    if kind == "max":
        winners = ops.empty_like(shares, dtypes.uint8 if math.prod(axis.size for axis in axes) < 256 else dtypes.int32)
        _pool.launch(_planes(x, len(axes)), winners, _three(axes), "winner", threads=shares.shape)
    _unpool.launch(shares, winners, planes, _three(axes), kind, threads=planes.shape)
    return out


@backward(_Pooled.pooled)
def _pooled_backward(grad: DispatchTensor, x: DispatchTensor, axes: tuple[_Axis, ...], kind: str) -> dict[str, Any]:
    return {"x": _Pooled.pooled_gradient(grad, x, axes, kind)}


def _sizes(subject: str, name: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    sizes = checks.integers(subject, name, given)
    if len(sizes) not in (1, rank) or min(sizes) < least:
        raise InvalidArgument(f"{subject}: {name}={given!r} must be one integer or {rank}, each at least {least}")
    return sizes * (rank // len(sizes))


def _checked_pool(
    x: DispatchTensor, rank: int, kind: str, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> DispatchTensor:
    subject = f"{'max' if kind == 'max' else 'avg'}_pool{rank}d"
    require_real(subject, x)
    given = {
        "kernel_size": size,
        "stride": size if stride is None else stride,
        "padding": padding,
        "dilation": dilation,
    }
    axes = tuple(
        map(_Axis, *(_sizes(subject, name, each, rank, int(name != "padding")) for name, each in given.items()))
    )
    if any(2 * axis.padding > axis.size for axis in axes):
        raise InvalidArgument(f"{subject}: padding={padding} must be at most half of kernel_size={size}")
    ceil_mode, extents = checks.flag(subject, "ceil_mode", ceil_mode), x.shape[-rank:]
    counts = tuple(axis.windows(extent, ceil_mode) for axis, extent in zip(axes, extents))
    if x.ndim < rank or min(*counts, *extents) < 1:
        raise ShapeError(f"{subject}: no window of kernel_size={size} fits the last {rank} axes of shape {x.shape}")
    lacks_infinity = x.dtype is dtypes.float8_e4m3fn
    out = _Pooled.pooled(widened(x) if lacks_infinity else x, axes, counts, kind)
    return ops.astype(out, x.dtype) if lacks_infinity else out


def _declare(rank: int) -> Any:
    def max_pool(
        x: FloatTensor,
        /,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> FloatTensor:
        """The maximum of each window of the last axes. In a tie, the first element gets the gradient."""
        return _checked_pool(x, rank, "max", kernel_size, stride, padding, dilation, ceil_mode)

    def avg_pool(
        x: FloatTensor,
        /,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> FloatTensor:
        """The mean of each window of the last axes. The padding counts as zeros, if `count_include_pad`."""
        kind = "mean" if checks.flag(f"avg_pool{rank}d", "count_include_pad", count_include_pad) else "mean inside"
        return _checked_pool(x, rank, kind, kernel_size, stride, padding, 1, ceil_mode)

    for function, result in ((max_pool, "[2.0, 4.0]"), (avg_pool, "[1.5, 3.5]")):
        function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
        function.__doc__ = with_example(
            str(function.__doc__),
            f"x = ext.broadcast_to(ext.arange(1.0, 5.0), {(1, 1, *[2] * (rank - 1), 4)})",
            f"ext.nn.{function.__name__}(x, 2).flatten().tolist()",
            result,
        )
    methods = {function.__name__: staticmethod(function) for function in (max_pool, avg_pool)}
    declared = extension(autodiff=True, name="ext.nn")(type("_Pooling", (), methods))
    return [getattr(declared, name) for name in methods]


max_pool1d, avg_pool1d = _declare(1)
max_pool2d, avg_pool2d = _declare(2)
max_pool3d, avg_pool3d = _declare(3)
