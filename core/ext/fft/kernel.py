"""The portable FFT's one kernel: a pass of Stockham's algorithm, in stages through registers and shared memory.

Tensors are [outer, n, inner]. A radix-R pass of an N-point transform reads a column's points N / R apart, and writes
them `done` apart, where `done` is the product of the earlier radices. A stage does the same within a group. An inverse
is the forward transform between two conjugations.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ext import lang as kl
from ext.fft.butterflies import dft, times
from ext.fft.planning import FINE_BITS, loaded_powers, stage_offsets
from ext.lang.frontend.functions import Builtin

_loaded_powers = Builtin(lambda radix: tuple(loaded_powers(radix)))
_stage_offsets = Builtin(stage_offsets)


class GroupShape(NamedTuple):
    """A group takes `columns` transforms of `length` points, each with `threads` threads."""

    length: int
    radices: tuple[int, ...]
    threads: int
    columns: int
    #: Whether neighbouring threads take neighbouring columns, not points, as they read and as they write.
    reads_across: bool
    writes_across: bool
    #: Whether a transform has other passes, and whether the tensors have an inner axis.
    partial: bool
    inner: bool
    #: "r2c" or "c2r" if each point packs two adjacent samples of a real signal, which halves the work.
    paired: str = ""


@kl.func
def _thread_position(shape: GroupShape, across: bool, radix: int) -> Any:
    """This thread's column within the group, and its butterflies in a stage."""
    own = kl.local_index()
    column, first = (own % shape.columns, own // shape.columns) if across else divmod(own, shape.threads)
    return column, [first + start for start in range(0, shape.length // radix, shape.threads)]


@kl.func
def _padded(position: Any) -> Any:
    """A padded position in shared memory, so that points that are 16 apart fall in different banks."""
    return position + position // 16


@kl.func
def _twiddled(points: Any, table: Any, start: int, done: int, k: Any) -> Any:
    powers = _loaded_powers(len(points))
    loaded = [table[start + row * done + k] for row in range(len(powers))]
    turned = points[:1]
    for r in kl.unroll(1, len(points)):
        high = loaded[powers.index(r if r < 4 else r - r % 4)]
        turned += (times(points[r], high if r in powers else times(high, loaded[r % 4 - 1])),)
    return turned


@kl.func
def _stages(
    inputs: Any, buffer: Any, table: Any, start: int, radices: Any, shape: GroupShape, buffer_in_use: bool
) -> Any:
    """Run the stages: from the inputs of this thread's first butterflies to the outputs of its last."""
    outputs, done = [dft(points) for points in inputs], 1
    column, butterflies = _thread_position(shape, shape.reads_across, radices[0])
    for stage in kl.unroll(1, len(radices)):
        if stage > 1 or buffer_in_use:
            kl.barrier()
        before, radix = radices[stage - 1], radices[stage]
        for j, points in zip(butterflies, outputs):
            if shape.length // before % shape.threads == 0 or j < shape.length // before:
                first = j // done * done * before + j % done
                for r, point in enumerate(points):
                    buffer[column, _padded(first + r * done)] = point
        kl.barrier()
        done *= before
        across = shape.writes_across if stage == len(radices) - 1 else shape.reads_across
        column, butterflies = _thread_position(shape, across, radix)
        apart = shape.length // radix
        # A thread with no butterfly of its own reads the last butterfly's points, so it reads nothing uninitialised.
        sources = [j if apart % shape.threads == 0 else min(j, apart - 1) for j in butterflies]
        inputs = [[kl.load(buffer, (column, _padded(j + r * apart))) for r in range(radix)] for j in sources]
        outputs = [dft(_twiddled(points, table, start, done, j % done)) for j, points in zip(butterflies, inputs)]
        start += len(_loaded_powers(radix)) * done
    return outputs


@kl.func
def _column(shape: GroupShape, own: Any, pieces: Any, inner: Any) -> Any:
    """A column's outer index, its number within its transform, and its inner index."""
    rest, i = divmod(kl.group_id() * shape.columns + own, inner if shape.inner else 1)
    o, piece = divmod(rest, pieces if shape.partial else 1)
    return o, piece, i


@kl.func
def _read(x: Any, o: Any, position: Any, i: Any, mirror: Any, sign: Any) -> Any:
    """A point, conjugated if `sign` is -1. With `mirror`, x is the first half of a Hermitian signal of that length."""
    if mirror is None:
        point = kl.load(x, (o, position, i))
        return complex(point.real, point.imag * sign)
    beyond = 2 * position > mirror
    point = kl.load(x, (o, kl.where(beyond, kl.where(position < mirror, mirror - position, -1), position), i))
    real = (position == 0) | (2 * position == mirror)
    return complex(point.real, kl.where(real, 0, point.imag * kl.where(beyond, -sign, sign)))


@kl.func
def _read_pair(x: Any, o: Any, position: Any, pairs: Any, mirror: Any, sign: Any) -> Any:
    """A point of the half-length transform: two adjacent real samples, or the value that becomes two."""
    if mirror is None:
        return complex(kl.load(x, (o, 2 * position, 0)), kl.load(x, (o, 2 * position + 1, 0)))
    low, high = [_read(x, o, at, 0, mirror, sign) for at in (position, position + mirror // 2)]
    odd = times(low - high, kl.load(pairs, position))
    return low + high + complex(-odd.imag, odd.real)


@kl.func
def _write_untangled(out: Any, o: Any, outputs: Any, buffer: Any, pairs: Any, scales: Any, shape: GroupShape) -> None:
    """The spectrum of a real signal, from that of its packed pairs. Values k and length - k depend on each other."""
    length, count = shape.length, shape.length // shape.radices[-1]
    column, butterflies = _thread_position(shape, False, shape.radices[-1])
    kl.barrier()
    for j, points in zip(butterflies, outputs):
        if count % shape.threads == 0 or j < count:
            for r, point in enumerate(points):
                buffer[column, j + r * count] = point
    kl.barrier()
    for k in range(butterflies[0], length // 2 + 1, shape.threads):
        a, b = buffer[column, k] * 0.5, buffer[column, kl.where(k == 0, 0, length - k)].conjugate() * 0.5
        turned = times(a - b, pairs[k])
        even, odd = a + b, complex(turned.imag, -turned.real)
        for at, point in ((k, even + odd), (length - k, (even - odd).conjugate())):
            kl.store(out, (o, at, 0), complex(point.real * scales[0], point.imag * scales[1]))


@kl.kernel
def run_pass(
    x: kl.In,
    out: kl.Out,
    table: kl.In,
    coarse: kl.In | None,
    fine: kl.In | None,
    before: kl.In | None,
    between: kl.In | None,
    after: kl.In | None,
    pairs: kl.In | None,
    pieces: int,
    done: int,
    mirror: int | None,
    sign_in: float,
    sign_out: float,
    scale: float,
    shape: kl.Const[GroupShape],
) -> None:
    """One pass. Points beyond x are 0, and those beyond `out` are dropped. A real `out` gets the real parts.

    Each input is multiplied by `before`, and each output by the conjugate of `after`. If `between` is given, the
    spectrum is multiplied by it, conjugated and transformed again before it leaves the registers.
    """
    length, radices = shape.length, shape.radices
    exchanges = len(radices) > 1 or shape.paired == "r2c"
    buffer = kl.shared((shape.columns, _padded(length) | 1), table.dtype) if exchanges else None
    apart, step = (pieces, done) if shape.partial else (1, 1)

    own, butterflies = _thread_position(shape, shape.reads_across, radices[0])
    o, piece, i = _column(shape, own, pieces, x.shape[2])
    inputs: Any = ()
    for j in butterflies:
        points: Any = ()
        for r in kl.unroll(radices[0]):
            number = j + r * (length // radices[0])
            if pairs is None:
                point = _read(x, o, piece + number * apart, i, mirror, sign_in)
            else:
                point = _read_pair(x, o, piece + number * apart, pairs, mirror, sign_in)
            if before is not None:
                point = times(point, kl.load(before, piece + number * apart))
            if coarse is not None and fine is not None:
                power = number * (piece % done) * (pieces // done)
                point = times(point, times(kl.load(coarse, power >> FINE_BITS), fine[power % (1 << FINE_BITS)]))
            points += (kl.cast(point, table.dtype),)
        inputs += (points,)
    outputs = _stages(inputs, buffer, table, 0, radices, shape, False)

    own, butterflies = _thread_position(shape, shape.writes_across, radices[-1])
    o, piece, i = _column(shape, own, pieces, x.shape[2])
    if shape.paired == "r2c":
        _write_untangled(out, o, outputs, buffer, pairs, (scale, scale * sign_out), shape)
        return
    if between is not None:
        row, spacing = o if between.shape[0] > 1 else 0, length // radices[-1]
        inputs = [
            [times(point, kl.load(between, (row, j + r * spacing))).conjugate() for r, point in enumerate(points)]
            for j, points in zip(butterflies, outputs)
        ]
        # With the radices reversed, the points that a thread has just made are those that it needs first.
        outputs = _stages(inputs, buffer, table, _stage_offsets(radices), radices[::-1], shape, True)
        radices = radices[::-1]
        own, butterflies = _thread_position(shape, shape.writes_across, radices[-1])

    first, count = piece // step * step * length + piece % step, length // radices[-1]
    for j, points in zip(butterflies, outputs):
        if count % shape.threads == 0 or j < count:
            for r, point in enumerate(points):
                position = first + (j + r * count) * step
                if after is not None:
                    point = times(point, kl.load(after, position).conjugate())
                scaled = complex(point.real * scale, point.imag * (scale * sign_out))
                kl.store(out, (o, position, i), scaled if out.dtype.is_complex else scaled.real)
