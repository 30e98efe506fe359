"""Convolutions in one to three dimensions, with PyTorch's axes and meaning."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from ext import dtypes, ops
from ext.autodiff.rules import backward
from ext.autodiff.transforms import vjp
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor
from ext.errors import InvalidArgument, ShapeError
from ext.kernels.patches import Sweep
from ext.lang.recording import replayed
from ext.nn import correlation
from ext.nn.common import require_real, widened

Sizes = int | Sequence[int]


def _sweeps(numbers: Sequence[int]) -> list[Sweep]:
    return [Sweep(*numbers[k : k + len(Sweep._fields)]) for k in range(0, len(numbers), len(Sweep._fields))]


def _by_taps(x: DispatchTensor, w: DispatchTensor, sweeps: Sequence[Sweep]) -> DispatchTensor:
    """One matmul for each tap, for a backend with no compiler."""
    (groups, filters, channels), space = w.shape[:3], [each.outputs for each in sweeps]
    ends = ((each.outputs - 1) * each.stride + (each.taps - 1) * each.step + 1 for each in sweeps)
    sizes = [max(end, n - each.origin) for end, n, each in zip(ends, x.shape[2:], sweeps)]
    padded = ops.zeros((*x.shape[:2], *sizes), dtype=dtypes.widened(x.dtype), device=x.device)
    padded[(..., *(slice(-each.origin, n - each.origin) for n, each in zip(x.shape[2:], sweeps)))] = widened(x)
    total: Any = 0
    for tap in itertools.product(*(range(each.taps) for each in sweeps)):
        starts = (t * each.step for t, each in zip(tap, sweeps))
        window = padded[(..., *(slice(at, at + e.outputs * e.stride, e.stride) for at, e in zip(starts, sweeps)))]
        total = total + widened(w[(..., *tap)]) @ ops.reshape(window, (x.shape[0], groups, channels, -1))
    return ops.astype(ops.reshape(total, (x.shape[0], groups * filters, *space)), x.dtype, copy=False)


@extension(autodiff=True, name="ext.nn")
class _Correlation:
    """Weights are [group, filter, channel, *taps], and `sweeps` has the fields of each axis's `Sweep`."""

    @staticmethod
    def correlate(x: FloatTensor, w: FloatTensor, bias: FloatTensor | None, sweeps: Sequence[int]) -> FloatTensor:
        """A convolution of tensors that have one dtype and no empty axis."""
        out = _by_taps(x, w, _sweeps(sweeps))
        return out if bias is None else out + ops.reshape(bias, (-1, *[1] * (x.ndim - 2)))

    @staticmethod
    def correlate_to_input(
        result: FloatTensor, w: FloatTensor, space: Sequence[int], sweeps: Sequence[int]
    ) -> FloatTensor:
        """The gradient of an input of this size, from the result's."""
        x = ops.zeros((result.shape[0], w.shape[0] * w.shape[2], *space), dtype=w.dtype, device=w.device)
        return vjp(lambda x: _by_taps(x, w, _sweeps(sweeps)), x)[1](result)[0]  # type: ignore[no-any-return]

    @staticmethod
    def correlate_to_weights(result: FloatTensor, x: FloatTensor, groups: int, sweeps: Sequence[int]) -> FloatTensor:
        """The weights' gradient, from the result's."""
        shape = (groups, result.shape[1] // groups, x.shape[1] // groups, *(each.taps for each in _sweeps(sweeps)))
        w = ops.zeros(shape, dtype=x.dtype, device=x.device)
        return vjp(lambda w: _by_taps(x, w, _sweeps(sweeps)), w)[1](result)[0]  # type: ignore[no-any-return]


_correlate = _Correlation.correlate
_to_input, _to_weights = _Correlation.correlate_to_input, _Correlation.correlate_to_weights


@implements(_correlate, KERNELS)
@replayed
def _run(x: DispatchTensor, w: DispatchTensor, bias: DispatchTensor | None, sweeps: Sequence[int]) -> DispatchTensor:
    return correlation.forward(x, w, bias, _sweeps(sweeps))


@implements(_to_input, KERNELS)
@replayed
def _run_to_input(
    result: DispatchTensor, w: DispatchTensor, space: Sequence[int], sweeps: Sequence[int]
) -> DispatchTensor:
    return correlation.input_gradient(result, w, space, _sweeps(sweeps))


@implements(_to_weights, KERNELS)
@replayed
def _run_to_weights(result: DispatchTensor, x: DispatchTensor, groups: int, sweeps: Sequence[int]) -> DispatchTensor:
    return correlation.weight_gradient(result, x, groups, _sweeps(sweeps))


@backward(_correlate)
def _correlate_backward(
    grad: DispatchTensor, x: DispatchTensor, w: DispatchTensor, sweeps: Sequence[int], needs: frozenset[str]
) -> dict[str, Any]:
    shares = {
        "x": lambda: _to_input(grad, w, x.shape[2:], sweeps),
        "w": lambda: _to_weights(grad, x, w.shape[0], sweeps),
        "bias": lambda: ops.sum(grad, axis=(0, *range(2, grad.ndim))),
    }
    return {name: shares[name]() for name in needs}


@backward(_to_input)
def _to_input_backward(
    grad: DispatchTensor, result: DispatchTensor, w: DispatchTensor, sweeps: Sequence[int]
) -> dict[str, Any]:
    return {"result": _correlate(grad, w, None, sweeps), "w": _to_weights(result, grad, w.shape[0], sweeps)}


@backward(_to_weights)
def _to_weights_backward(
    grad: DispatchTensor, result: DispatchTensor, x: DispatchTensor, sweeps: Sequence[int]
) -> dict[str, Any]:
    return {"result": _correlate(x, grad, None, sweeps), "x": _to_input(result, grad, x.shape[2:], sweeps)}


def _each(subject: str, name: str, given: Sizes, rank: int, least: int) -> list[int]:
    sizes = list(map(operator.index, given if isinstance(given, Sequence) else [given]))
    if len(sizes) not in (1, rank) or not all(least <= size < 1 << 24 for size in sizes):
        raise InvalidArgument(f"{subject}: {name}={given!r} must be an integer of at least {least}, or {rank} of them")
    return sizes * (rank // len(sizes))


def _convolved(
    rank: int, x: Any, w: Any, bias: Any, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
) -> DispatchTensor:
    subject = f"conv{rank}d"
    require_real(subject, x, w, bias)
    if groups < 1:
        raise InvalidArgument(f"{subject}: groups={groups} must be at least 1")
    fits = w.ndim == rank + 2 and x.ndim in (rank + 1, rank + 2) and x.shape[-rank - 1] == groups * w.shape[1]
    if not fits or w.shape[0] % groups or 0 in w.shape[2:] or (bias is not None and bias.shape != w.shape[:1]):
        given = f"x {x.shape}, w {w.shape}" + ("" if bias is None else f", bias {bias.shape}")
        raise ShapeError(
            f"{subject} needs x [batch, in, ...] and w [out, in / groups, ...] with {rank} more axes each, bias [out], "
            f"and groups that divide out; got {given} and groups={groups}"
        )
    if x.ndim == rank + 1:
        return _convolved(rank, x[None], w, bias, stride, padding, dilation, groups)[0]
    strides, steps = _each(subject, "stride", stride, rank, 1), _each(subject, "dilation", dilation, rank, 1)
    reaches = [(taps - 1) * step for taps, step in zip(w.shape[2:], steps)]
    if isinstance(padding, str) and not (padding == "valid" or (padding == "same" and max(strides) == 1)):
        raise InvalidArgument(f"{subject}: padding={padding!r} must be 'valid', or 'same' with a stride of 1, or sizes")
    if isinstance(padding, str):
        added = reaches if padding == "same" else [0] * rank
    else:
        added = [2 * each for each in _each(subject, "padding", padding, rank, 0)]
    space = [(n + more - reach - 1) // by + 1 for n, more, reach, by in zip(x.shape[2:], added, reaches, strides)]
    if min(space) < 1:
        raise ShapeError(f"{subject}: with its padding, x {x.shape} is smaller than w {w.shape} at dilation {dilation}")
    dtype = dtypes.promote(x.dtype, w.dtype)
    x, w, bias = (None if each is None else ops.astype(each, dtype, copy=False) for each in (x, w, bias))
    if not (x.size and w.size):
        zeros = ops.zeros((x.shape[0], w.shape[0], *space), dtype=dtype, device=x.device)
        return zeros if bias is None else zeros + ops.reshape(bias, (w.shape[0], *[1] * rank))
    sweeps = itertools.chain(*zip(space, w.shape[2:], strides, steps, (-(more // 2) for more in added)))
    return _correlate(x, ops.reshape(w, (groups, -1, *w.shape[1:])), bias, tuple(sweeps))


@extension(autodiff=True, name="ext.nn")
class _Convolution:
    @staticmethod
    def conv1d(
        x: FloatTensor,
        w: FloatTensor,
        bias: FloatTensor | None = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> FloatTensor:
        """`conv2d` for x [batch, in, length] and w [out, in / groups, taps].

        >>> ext.nn.conv1d(ext.asarray([[[1.0, 2.0, 4.0]]]), ext.asarray([[[-1.0, 1.0]]])).tolist()
        [[[1.0, 2.0]]]
        """
        return _convolved(1, x, w, bias, stride, padding, dilation, groups)

    @staticmethod
    def conv2d(
        x: FloatTensor,
        w: FloatTensor,
        bias: FloatTensor | None = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> FloatTensor:
        """The cross-correlation of x [batch, in, height, width] with w [out, in / groups, rows, columns], plus bias.

        `stride`, `padding` and `dilation` are one integer, or one for each axis. `padding` adds zeros on both sides,
        and may be "valid" or "same". The batch axis may be absent. The result's channels are contiguous in memory.

        >>> ext.nn.conv2d(ext.ones((1, 3, 8, 8)), ext.ones((4, 3, 3, 3)), stride=2, padding=1).shape
        (1, 4, 4, 4)
        """
        return _convolved(2, x, w, bias, stride, padding, dilation, groups)

    @staticmethod
    def conv3d(
        x: FloatTensor,
        w: FloatTensor,
        bias: FloatTensor | None = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> FloatTensor:
        """`conv2d` for x [batch, in, depth, height, width], and w with as many axes.

        >>> ext.nn.conv3d(ext.ones((1, 1, 2, 2, 3)), ext.ones((1, 1, 2, 2, 2))).tolist()
        [[[[[8.0, 8.0]]]]]
        """
        return _convolved(3, x, w, bias, stride, padding, dilation, groups)


conv1d, conv2d, conv3d = _Convolution.conv1d, _Convolution.conv2d, _Convolution.conv3d
