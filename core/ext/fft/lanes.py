"""The FFT kernel for CPUs. Each SIMD lane holds a different transform, so the butterflies need no shuffles.

A thread reads one signal for each lane into a buffer, in digit-reversed order, and transforms them there in place. Row
2k of the buffer has the real parts of point k, and row 2k + 1 the imaginary parts. Lengths and radices are run-time
values, so one compilation serves them all. An inverse is the forward transform between two conjugations.
"""

from __future__ import annotations

from typing import Any

from ext import lang as kl
from ext.fft.butterflies import dft, times
from ext.kernels.lanes import interleaved, picked, prefetch, transposed, vector_at

RADICES = (8, 9, 6, 4, 5, 3, 2)
BUFFER_BYTES = 1 << 20
_L1_BYTES = 1 << 15  # the size of the L1 cache

# The pre- and post-processing. A real signal of even length is packed as half as many complex points.
COMPLEX, FROM_PAIRS, TO_PAIRS, FROM_REALS, TO_REALS = range(5)
# How signals lie in a tensor of floats: [outer, signal, float]; or [outer, point, signal], alone or in complex pairs.
ROWS, COLUMNS, COMPLEX_COLUMNS = range(3)


@kl.func
def _get(buffer: Any, row: Any, width: int) -> Any:
    return complex(vector_at(buffer, (row, 0), width), vector_at(buffer, (row + 1, 0), width))


@kl.func
def _put(buffer: Any, row: Any, point: Any) -> None:
    buffer[row, 0], buffer[row + 1, 0] = point.real, point.imag


@kl.func
def _untangled(a: Any, b: Any, twiddle: Any) -> Any:
    """Twice the values k and n/2 - k of a real signal's spectrum, from those of its pairs' spectrum; or the reverse."""
    even, odd = a + b.conjugate(), times(a - b.conjugate(), twiddle)
    return even + odd, (even - odd).conjugate()


@kl.func
def _prefetch_column(x: Any, point: Any, form: int, width: int) -> None:
    """Prefetch. The hardware does not predict a walk down columns, where every step is on another page."""
    first = kl.group_id(1) * width * (1 if form == COLUMNS else 2)
    for line in kl.unroll(2):
        prefetch(x, (kl.group_id(0), point + 16, first + line * width))


@kl.func
def _read(x: Any, buffer: Any, places: Any, sign: Any, form: int, width: int) -> None:
    o, first = kl.group_id(0), kl.group_id(1) * width
    if form == ROWS:
        for start in range(0, x.shape[2], width):
            rows = [kl.load(x, (o, first + lane, start), width=width) for lane in range(width)]
            for k, column in enumerate(transposed(rows)):
                buffer[places[start + k], 0] = column * sign if k % 2 else column
    else:
        for j in range(x.shape[1]):
            _prefetch_column(x, j, form, width)
            if form == COLUMNS:
                buffer[places[j], 0] = kl.load(x, (o, j, first), width=width)
            else:
                pairs = kl.load(x, (o, j, 2 * first), width=2 * width)
                real, imag = picked(pairs, 0, 2 * width, 2), picked(pairs, 1, 2 * width, 2)
                _put(buffer, places[2 * j], complex(real, imag * sign))


@kl.func
def _write(out: Any, buffer: Any, apart: Any, scales: Any, cross_twiddles: Any, form: int, width: int) -> None:
    o, first = kl.group_id(0), kl.group_id(1) * width
    if form == ROWS:
        for start in range(0, out.shape[2], width):
            columns = [vector_at(buffer, ((start + k) * apart, 0), width) * scales[k % 2] for k in range(width)]
            for lane, row in enumerate(transposed(columns)):
                kl.store(out, (o, first + lane, start), row)
    else:
        for k in range(out.shape[1]):
            _prefetch_column(out, k, form, width)
            if form == COLUMNS:
                scale = kl.where(k % 2 == 0, *scales)
                kl.store(out, (o, k, first), vector_at(buffer, (k * apart, 0), width) * scale)
            else:
                point = _get(buffer, 2 * k, width)
                if cross_twiddles is not None:
                    coarse, fine = cross_twiddles
                    point = times(point, times(_get(fine, 2 * k, width), coarse[kl.group_id(1), k]))
                kl.store(out, (o, k, 2 * first), interleaved(point.real * scales[0], point.imag * scales[1]))


@kl.func
def _stage(buffer: Any, twiddles: Any, blocks: Any, done: Any, radix: int, width: int, meanwhile: Any) -> None:
    """Combine transforms of `done` points, `radix` at a time. The earlier stages have `done - 1` twiddles in all."""
    for block in range(blocks[0], blocks[1], done * radix):
        for k in range(done):
            meanwhile(block + k * radix, radix)
            rows = [2 * (block + k + r * done) for r in range(radix)]
            points: Any = [_get(buffer, row, width) for row in rows]
            if done > 1:
                start = done - 1 + k * (radix - 1)
                points = (points[0], *[times(point, twiddles[start + r]) for r, point in enumerate(points[1:])])
            for row, point in zip(rows, dft(points)):
                _put(buffer, row, point)


@kl.func
def _all_stages(x: Any, out: Any, buffer: Any, radices: Any, twiddles: Any, n: Any, rows: bool, width: int) -> None:
    """The first stages combine adjacent points, so they finish each part while it is in the L1 cache."""
    near, done, stage, first_done, first_stage = 1, 1, 0, 1, 0
    while near < n and near * radices[stage] * 2 * width * x.dtype.itemsize <= _L1_BYTES:
        near, stage = near * radices[stage], stage + 1

    def fetch_ahead(point: Any, count: int) -> None:
        """During two stages, prefetch the result's rows and the next group's input, each as one contiguous range."""
        if rows and stage < 2:
            o, first, start = kl.group_id(0), kl.group_id(1) * width, (stage * n + point) * width
            for line in range(count):
                prefetch(out, (o, first, start + line * width))
                prefetch(x, (o, first + width, start + line * width))

    for phase in range(2):
        size = n if phase else near
        for part in range(0, n, size):
            done, stage = first_done, first_stage
            while done < size:
                for radix in RADICES:
                    if radices[stage] == radix:
                        _stage(buffer, twiddles, (part, part + size), done, radix, width, fetch_ahead)
                done, stage = done * radices[stage], stage + 1
        first_done, first_stage = done, stage


@kl.kernel(unchecked=True)
def transform_lanes(
    x: kl.In,
    out: kl.Out,
    places: kl.In,
    radices: kl.In,
    twiddles: kl.In,
    cross_twiddles: tuple[kl.In, ...] | None,
    n: int,
    ends: kl.Const[int],
    sign: float,
    even: float,
    odd: float,
    forms: kl.Const[tuple[int, int]],
    width: kl.Const[int],
) -> None:
    """Transforms of n complex points. `places` has the buffer's row for each float of a signal.

    The input's odd floats are multiplied by `sign`, and the result's floats by `even` and `odd`. After the stages'
    twiddles come those for `_untangled`. With `cross_twiddles`, point k of signal j is multiplied by
    exp(-2 pi i j k / length).
    """
    buffer = kl.shared((BUFFER_BYTES // (width * x.dtype.itemsize), width), x.dtype)
    nothing = kl.vector(kl.cast(0, x.dtype), width=width)
    _read(x, buffer, places, sign, forms[0], width)
    if ends == TO_PAIRS:
        buffer[1, 0], buffer[2 * n + 1, 0] = nothing, nothing
        for k in range(n // 2 + 1):
            low, high = places[2 * k], places[2 * (n - k)]
            a, b = _untangled(_get(buffer, low, width), _get(buffer, high, width), twiddles[n - 1 + k])
            _put(buffer, high, b)
            _put(buffer, low, a)
    elif ends == TO_REALS:
        buffer[1, 0] = nothing
        for k in range(1, n // 2 + 1):
            _put(buffer, places[2 * (n - k)], _get(buffer, places[2 * k], width).conjugate())
    elif ends == FROM_REALS:
        for k in range(n):
            buffer[2 * k + 1, 0] = nothing

    _all_stages(x, out, buffer, radices, twiddles, n, forms == (ROWS, ROWS), width)
    if ends == FROM_PAIRS:
        _put(buffer, 2 * n, _get(buffer, 0, width))
        for k in range(n // 2 + 1):
            a, b = _untangled(_get(buffer, 2 * k, width), _get(buffer, 2 * (n - k), width), twiddles[n - 1 + k])
            _put(buffer, 2 * (n - k), b)
            _put(buffer, 2 * k, a)
    _write(out, buffer, 2 if ends == TO_REALS else 1, (even, odd), cross_twiddles, forms[1], width)


@kl.kernel
def untangle_rows(x: kl.In, out: kl.Out, twiddles: kl.In, sign: float, scale: float, width: kl.Const[int]) -> None:
    """`_untangled` for rows of floats that are too long for the buffer. One of the tensors has one more point.

    With a `sign` of -1 it takes a spectrum, and gives the conjugate of its pairs' spectrum.
    """
    row, first, n = kl.global_id(0), kl.global_id(1) * width, min(x.shape[1], out.shape[1]) // 2
    low, high = [kl.load(x, (row, 2 * start), width=2 * width) for start in (first, n - first - (width - 1))]
    a = complex(picked(low, 0, 2 * width, 2), picked(low, 1, 2 * width, 2) * sign)
    b = complex(picked(high, 2 * width - 2, -1, -2), picked(high, 2 * width - 1, -1, -2) * sign)
    at_zero = kl.vector(*range(width)) + first == 0
    if sign < 0:
        a, b = [complex(each.real, kl.where(at_zero, 0, each.imag)) for each in (a, b)]
    else:
        b = kl.where(at_zero, a, b)
    pairs = kl.load(twiddles, 2 * first, width=2 * width)
    a, b = _untangled(a, b, complex(picked(pairs, 0, 2 * width, 2), picked(pairs, 1, 2 * width, 2)))
    # The last vectors of the two halves overlap, and one thread writes both.
    backwards = [picked(part, width - 1, -1, -1) for part in (b.real, b.imag)]
    kl.store(out, (row, 2 * first), interleaved(a.real, a.imag) * scale)
    kl.store(out, (row, 2 * (n - first - (width - 1))), interleaved(*backwards) * scale)
