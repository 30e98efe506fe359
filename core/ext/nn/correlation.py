"""A convolution and its two gradients, as matmuls over an image's patches (implicit GEMM).

Images are [batch, channel, *space], and weights [group, filter, channel, *taps]. The kernels need a channels-last
layout. Any other image is copied once, and every result is channels-last.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ext import dtypes, ops
from ext.compiler.blocks.tile_sizes import Traits
from ext.dispatch.tensor import DispatchTensor
from ext.kernels import depthwise
from ext.kernels.matmul import multiply_into
from ext.kernels.matmul_operands import MatmulOperand, operand_of
from ext.kernels.patches import Patches, Sweep
from ext.kernels.sizing import vector_width

_DEPTHWISE = 8  # up to this many channels times filters in a group, a matmul is not worth using
_POSITIONS_AT_ONCE = 2048
_TAPS_IN_A_ROW = 32  # the most that a CPU's depthwise kernel unrolls


def _last(x: DispatchTensor, count: int) -> DispatchTensor:
    """The first `count` axes after the batch, moved to the end."""
    return ops.moveaxis(x, tuple(range(1, count + 1)), tuple(range(-count, 0)))


def _in_runs(x: DispatchTensor) -> DispatchTensor:
    """`x`, or a copy, whose last axis is contiguous and zero-padded to a multiple of 16 bytes."""
    unit, length = min(16 // x.dtype.itemsize, 8), x.shape[-1]
    if x._layout.contiguous and not (length | x._layout.offset) % unit:
        return x
    make = ops.zeros if length % unit else ops.empty
    out = make((*x.shape[:-1], length + -length % unit), dtype=x.dtype, device=x.device)
    out[..., :length] = x
    return out


def _split(image: DispatchTensor, groups: int) -> DispatchTensor:
    """As [batch, *space, group, channel]."""
    return _last(ops.reshape(image, (image.shape[0], groups, -1, *image.shape[2:])), 2)


def _as_matrix(image: DispatchTensor, sweeps: Sequence[Sweep], transposed: bool) -> MatmulOperand:
    """The patches of an image from `_in_runs`, as a matrix (im2col, with no copy)."""
    if all(each == Sweep(n, 1, 1, each.step, 0) for each, n in zip(sweeps, image.shape[1:])):
        return operand_of(ops.moveaxis(ops.reshape(image, (-1, *image.shape[-2:])), 0, 1), transposed)
    patches = Patches(image, sweeps)
    traits = Traits(patches.rows if transposed else patches.depth, image.dtype.itemsize, False, False)
    return MatmulOperand(patches, image.dtype, traits, transposed)


def _is_depthwise(groups: int, filters: int, channels: int) -> bool:
    return groups > 1 and filters * channels <= _DEPTHWISE


def _prepared(image: DispatchTensor, groups: int, filters: int) -> DispatchTensor:
    """An image as the kernels read it."""
    split = _split(image, groups)
    return _in_runs(split.mT if _is_depthwise(groups, filters, split.shape[-1]) else split)


def _depthwise_into(
    out: DispatchTensor, image: DispatchTensor, w: DispatchTensor, bias: DispatchTensor | None, sweeps: Sequence[Sweep]
) -> None:
    """`out` is [position, group, filter]. The other tensors are as `kernels/depthwise.py` describes."""
    properties, pitch, (length, taps, stride, step, origin) = out.device.properties, image.shape[-1], sweeps[-1]
    if properties.kind != "cpu" or taps > _TAPS_IN_A_ROW:
        depthwise.forward.launch(Patches(image, sweeps), w, bias, ops.moveaxis(out, 2, 0), w.shape[2], pitch)
        return
    run, width = 8 if length % 7 else 7, max(vector_width(properties, out.dtype), 4)
    windows = tuple(tuple(n * stride + tap * step for tap in range(taps)) for n in range(run))
    rows = Patches(ops.reshape(image, (*image.shape[:-2], -1)), sweeps[:-1])
    target = ops.moveaxis(ops.reshape(out, (-1, length, *out.shape[1:])), 3, 1)
    threads = *target.shape[:2], -(-length // run), -(-out.shape[1] // width)
    settings = origin, windows, tuple(sorted(set(itertools.chain(*windows)))), stride, pitch, width
    depthwise.forward_by_rows.launch(rows, w, bias, target, *settings, threads=threads)


def _correlated(
    image: DispatchTensor, w: DispatchTensor, bias: DispatchTensor | None, sweeps: Sequence[Sweep]
) -> DispatchTensor:
    """The result as [batch, *space, filter], for a prepared image."""
    (groups, filters, channels), space = w.shape[:3], [each.outputs for each in sweeps]
    out = ops.empty((image.shape[0] * math.prod(space), groups, filters), dtype=image.dtype, device=image.device)
    bias = None if bias is None else ops.reshape(bias, (groups, filters))
    w = ops.reshape(w, (groups, filters, channels, -1))
    if _is_depthwise(groups, filters, channels):
        _depthwise_into(out, image, _in_runs(ops.moveaxis(w, 0, -1)), None if bias is None else bias.mT, sweeps)
    else:
        matrix = operand_of(ops.reshape(_in_runs(w.mT), (groups, filters, -1)))
        multiply_into(ops.moveaxis(out, 0, 1), _as_matrix(image, sweeps, False), matrix, out.dtype, bias)
    return ops.reshape(out, (image.shape[0], *space, groups * filters))


def forward(
    x: DispatchTensor, w: DispatchTensor, bias: DispatchTensor | None, sweeps: Sequence[Sweep]
) -> DispatchTensor:
    """The convolution. No axis is empty."""
    return ops.moveaxis(_correlated(_prepared(x, *w.shape[:2]), w, bias, sweeps), -1, 1)


def _phases(sweep: Sweep, length: int) -> list[tuple[slice, slice, Sweep | None]]:
    """For each phase (input position modulo the stride): its positions, the taps that reach them, and their sweep."""
    found: list[tuple[slice, slice, Sweep | None]] = []
    apart = sweep.stride // math.gcd(sweep.stride, sweep.step)
    for phase in range(min(sweep.stride, length)):
        reaching = [t for t in range(sweep.taps) if (phase - sweep.origin - t * sweep.step) % sweep.stride == 0]
        first, outputs = (*reaching, 0)[0], len(range(phase, length, sweep.stride))
        origin = (phase - sweep.origin - first * sweep.step) // sweep.stride
        own = Sweep(outputs, len(reaching), 1, -apart * sweep.step // sweep.stride, origin) if reaching else None
        found.append((slice(phase, None, sweep.stride), slice(first, None, apart), own))
    return found


def input_gradient(
    grad: DispatchTensor, w: DispatchTensor, space: Sequence[int], sweeps: Sequence[Sweep]
) -> DispatchTensor:
    """Each phase of a strided convolution is a separate convolution, so no multiplication is by an inserted zero."""
    w = ops.moveaxis(w, 1, 2)
    image, shape = _prepared(grad, *w.shape[:2]), (grad.shape[0], *space, w.shape[0] * w.shape[1])
    phases = [tuple(zip(*each)) for each in itertools.product(*map(_phases, sweeps, space))]
    reached = [(places, w[(..., *taps)], own) for places, taps, own in phases if None not in own]
    if len(reached) == len(phases) == 1:
        return ops.moveaxis(_correlated(image, reached[0][1], None, reached[0][2]), -1, 1)
    out = (ops.empty if len(reached) == len(phases) else ops.zeros)(shape, dtype=grad.dtype, device=grad.device)
    for places, weights, own in reached:
        out[(slice(None), *places)] = _correlated(image, weights, None, own)
    return ops.moveaxis(out, -1, 1)


def weight_gradient(grad: DispatchTensor, x: DispatchTensor, groups: int, sweeps: Sequence[Sweep]) -> DispatchTensor:
    """As [group, filter, channel, *taps]."""
    filters, channels, taps = grad.shape[1] // groups, x.shape[1] // groups, [each.taps for each in sweeps]
    image, rows = _prepared(x, groups, filters), ops.reshape(_split(grad, groups), (-1, groups, filters))
    if _is_depthwise(groups, filters, channels):
        shape = (-(-rows.shape[0] // _POSITIONS_AT_ONCE), filters, channels, math.prod(taps), groups)
        parts, given = ops.empty(shape, dtype=dtypes.widened(x.dtype), device=x.device), ops.moveaxis(rows, 2, 0)
        depthwise.weight_gradient.launch(Patches(image, sweeps), given, _POSITIONS_AT_ONCE, parts, image.shape[-1])
        out = ops.moveaxis(ops.astype(ops.sum(parts, axis=0), x.dtype, copy=False), -1, 0)
    else:
        out = ops.empty((groups, filters, math.prod(taps) * image.shape[-1]), dtype=x.dtype, device=x.device)
        multiply_into(out, operand_of(ops.moveaxis(rows, 0, 2)), _as_matrix(image, sweeps, True), x.dtype)
        out = ops.reshape(out, (groups, filters, -1, image.shape[-1]))[..., :channels].mT
    return ops.reshape(out, (groups, filters, channels, *taps))
