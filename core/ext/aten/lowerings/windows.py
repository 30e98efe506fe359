"""Convolutions and pooling."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ext import dtypes, nn, ops
from ext import lang as kl
from ext.aten.lowerings.indexing import places
from ext.aten.lowerings.table import CallInfo, lowers
from ext.autodiff.transforms import vjp
from ext.dispatch.tensor import DispatchTensor as Tensor
from ext.nn.common import widened

Sizes = Sequence[int]


def transposed_layer(layer: Callable[[Tensor], Tensor], shape: Sizes, grad: Tensor) -> Tensor:
    """The transpose of a linear layer whose input has this shape."""
    found: Tensor = vjp(layer, ops.zeros(shape, grad.dtype, device=grad.device))[1](grad)[0]
    return found


def _convolver(w: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> Callable[..., Tensor]:
    layer = (nn.conv1d, nn.conv2d, nn.conv3d)[w.ndim - 3]
    return functools.partial(layer, stride=stride, padding=padding, dilation=dilation, groups=groups)


def _convolves(call: CallInfo, x: Any, w: Any, *args: Any) -> bool:
    """A transposed convolution is a gradient only if its added output is shorter than a stride."""
    named = dict(zip(call.names[2:], args))
    stride, added = named["stride"], named["output_padding"]
    whole = not named["transposed"] or all(more < step for more, step in zip(added * 3, stride * 3))
    return whole and 3 <= x.ndim == w.ndim <= 5 and w.size > 0 and min(named["padding"]) >= 0


@lowers("convolution", kinds="float", when=_convolves)
def _convolution(call: CallInfo, x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = settings
    convolve = _convolver(w, stride, padding, dilation, groups)
    if not transposed:
        return convolve(x, w, bias)
    out = transposed_layer(lambda image: convolve(image, w), call.shape, x)
    return out if bias is None else out + ops.reshape(bias, (-1, *[1] * (x.ndim - 2)))


@lowers("convolution_backward", kinds="float", when=_convolves)
def _convolution_backward(call: CallInfo, grad: Tensor, x: Tensor, w: Tensor, _: Any, *settings: Any) -> list[Any]:
    stride, padding, dilation, transposed, _, groups, _ = settings
    convolve = _convolver(w, stride, padding, dilation, groups)
    image, result = (grad, x) if transposed else (x, grad)
    shares: tuple[Callable[[], Tensor], ...] = (
        lambda: convolve(grad, w) if transposed else vjp(lambda each: convolve(each, w), x)[1](grad)[0],
        lambda: vjp(lambda each: convolve(image, each), w)[1](result)[0],
        lambda: ops.sum(grad, (0, *range(2, grad.ndim))),
    )
    return [share() if wanted else None for share, wanted in zip(shares, call.wanted)]


@kl.elementwise
def _better(best: Any, at: Any, value: Any, place: Any) -> Any:
    """PyTorch takes the first of the greatest, or the last NaN. The padding's place is -1."""
    taken = (place >= 0) & ((at < 0) | (value > best) | kl.isnan(value))
    return kl.where(taken, value, best), kl.where(taken, place, at)


def _positions(x: Tensor, counts: Sizes, *settings: Sizes) -> Tensor:
    """Where each window's greatest element lies in its plane."""
    rank, space = len(counts), x.shape[-len(counts) :]
    size, stride, padding, dilation = (list(each) * (rank // len(each)) for each in settings)
    ends = ((n - 1) * by + (k - 1) * step + 1 for n, by, k, step in zip(counts, stride, size, dilation))
    widths = [(before, max(end - before - n, 0)) for before, end, n in zip(padding, ends, space)]
    plane = ops.reshape(ops.arange(math.prod(space), dtype=dtypes.int32, device=x.device), space)
    padded = nn.pad(x, [(0, 0)] * (x.ndim - rank) + widths), nn.pad(plane, widths, constant_values=-1)
    found: Sequence[Tensor] = ()
    for tap in itertools.product(*map(range, size)):
        starts = (t * step for t, step in zip(tap, dilation))
        key = (..., *(slice(at, at + (n - 1) * by + 1, by) for at, n, by in zip(starts, counts, stride)))
        pair = [each[key] for each in padded]
        found = _better(*found, *pair) if found else pair
    return ops.broadcast_to(found[1], found[0].shape)


def _adaptive_windows(n: int, count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Where each of `count` windows over `n` elements starts and ends."""
    window = ops.arange(count, device=like.device)
    return window * n // count, ((window + 1) * n + count - 1) // count


@lowers("adaptive_max_pool2d adaptive_max_pool3d", kinds="float")
def _adaptive_maxima(call: CallInfo, x: Tensor, counts: Sizes) -> Sequence[Tensor]:
    """One axis at a time, from the last. A short window repeats its last element."""
    space = x.shape[-len(counts) :]
    found = x, ops.broadcast_to(ops.reshape(ops.arange(math.prod(space), device=x.device), space), x.shape)
    for axis in range(-1, -len(counts) - 1, -1):
        n, count = x.shape[axis], counts[axis]
        start, end = _adaptive_windows(n, count, x)
        taps = ops.minimum(start[:, None] + ops.arange(min(-(-n // count) + 1, n), device=x.device), end[:, None] - 1)
        windows = [ops.take(each, taps, axis) for each in found]
        chosen = ops.argmax(windows[0], axis, keepdims=True)
        values, at = (ops.squeeze(ops.take_along_axis(each, chosen, axis), axis) for each in windows)
        found = values, at
    return found


def _pooling(rank: int) -> None:
    max_pool, avg_pool = getattr(nn, f"max_pool{rank}d"), getattr(nn, f"avg_pool{rank}d")

    def is_narrowly_padded(call: CallInfo, x: Any, size: Sizes, stride: Sizes, padding: Sizes, *_: Any) -> bool:
        return all(2 * margin <= n for margin, n in zip([*padding] * rank, [*size] * rank))

    @lowers(f"max_pool{rank}d_with_indices", kinds="float", when=is_narrowly_padded)
    def maxima(call: CallInfo, x: Tensor, size: Sizes, stride: Sizes, padding: Sizes, step: Sizes, ceil: bool) -> Any:
        settings = size, stride or size, padding, step
        indices = _positions(x, call.shape[-rank:], *settings) if call.wanted[1] else None
        return max_pool(x, *settings, ceil_mode=ceil), indices

    @lowers(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward", kinds="float")
    def maxima_backward(call: CallInfo, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
        planes = math.prod(x.shape[:-rank])
        where = places((planes, x.size // planes), 1, ops.reshape(args[-1], (planes, -1)))
        zeros = ops.broadcast_to(ops.zeros((), x.dtype, device=x.device), (x.size,))
        return ops.reshape(ops.index_add(zeros, where, ops.reshape(grad, where.shape)), x.shape)

    @lowers(f"avg_pool{rank}d", kinds="float", when=lambda call, *args: args[-1] is None)
    def means(call: CallInfo, x: Tensor, size: Sizes, stride: Sizes, padding: Sizes, *flags: Any) -> Any:
        return avg_pool(x, size, stride or size, padding, ceil_mode=flags[0], count_include_pad=flags[1])

    @lowers(f"avg_pool{rank}d_backward", kinds="float", when=lambda call, *args: args[-1] is None)
    def means_backward(call: CallInfo, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return transposed_layer(lambda each: means(call, each, *settings), x.shape, grad)

    @lowers(f"_adaptive_avg_pool{rank}d_backward", kinds="float")
    def adaptive_backward(call: CallInfo, grad: Tensor, x: Tensor) -> Tensor:
        """Along each axis, a product with the matrix of each window's weights."""
        out = widened(grad)
        for axis in range(-rank, 0):
            start, end = (each[:, None] for each in _adaptive_windows(x.shape[axis], grad.shape[axis], x))
            at = ops.arange(x.shape[axis], device=x.device)
            weights = ops.astype((start <= at) & (at < end), out.dtype) / (end - start)
            out = ops.moveaxis(ops.moveaxis(out, axis, -1) @ weights, -1, axis)
        return out

    @lowers(f"_adaptive_avg_pool{rank}d", kinds="float", when=lambda call, x, counts: _divides(counts, x.shape))
    def adaptive(call: CallInfo, x: Tensor, counts: Sizes) -> Any:
        return avg_pool(x, [n // count for n, count in zip(x.shape[-rank:], counts)])


def _divides(counts: Sizes, shape: Sizes) -> bool:
    return not any(n % count for n, count in zip(shape[::-1], counts[::-1]))


_pooling(2)
_pooling(3)
