"""Plans and launches the CPU's FFT, which puts a different transform in each SIMD lane.

A long signal, or one in a small batch, takes the four-step algorithm: it is viewed as a matrix, whose columns and then
rows are transformed.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ext import dtypes
from ext.backend.layout import Layout
from ext.compiler import Properties
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.fft import lanes
from ext.fft.planning import Plan, factors_of, roots
from ext.fft.plans import Plans, tables_on
from ext.fft.spec import Spec
from ext.kernels.sizing import fresh, viewed
from ext.lang.recording import replayed
from ext.ops.gathering import around

_SPARE = 32  # points past the signal that a ragged last vector may touch in the buffer
_ROOMY_BYTES = 1 << 18  # a larger buffer crowds the L2 cache, and using half the lanes is then faster
_MOST_WASTED = 1 << 13  # points in lanes that hold no signal

#: For one axis: the length of each pass, the kernel's `ends`, the complex dtype and the vectors' width.
_Route = tuple[tuple[int, ...], int, DType, int]


def _radices(n: int) -> tuple[int, ...]:
    found = []
    for radix in lanes.RADICES:
        while n % radix == 0 and (radix, n & -n) != (8, 16):  # 4 x 4 is quicker than 8 x 2
            found.append(radix)
            n //= radix
    return tuple(found)


def _padded(table: Any, filler: Any = 0) -> Any:
    """Pad a table to a multiple of every vector width, so that its length never causes a recompile."""
    return np.concatenate([table, np.full(-len(table) % 16 + 16, filler, table.dtype)])


def _pair_twiddles(n: int) -> Any:
    return -1j * roots(np.arange(n // 2 + 17), 2 * n)


def _pass_tables(n: int, ends: int, dtype: DType) -> dict[str, Any]:
    radices, twiddles = _radices(n), []
    for stage, radix in enumerate(radices):
        done = math.prod(radices[:stage])
        twiddles.append(roots(np.outer(np.arange(done), np.arange(1, radix)), done * radix).ravel())
    twiddles += [_pair_twiddles(n) if ends in (lanes.FROM_PAIRS, lanes.TO_PAIRS) else np.zeros(0)]
    rows = 2 * np.append(np.arange(n).reshape(radices[::-1]).T, n)
    places = rows if ends == lanes.FROM_REALS else (rows[:, None] + [0, 1]).ravel()
    if ends == lanes.TO_REALS:  # the floats beyond the input are zeros, and land on points that are filled in later
        places = places[: 2 * n]
    return {
        "places": _padded(places.astype(np.int32), 2 * n + 2),
        "radices": _padded(np.array(radices, np.int32)),
        "twiddles": _padded(np.concatenate(twiddles).astype(dtype.dtype)),
    }


def _make_plan(lengths: tuple[int, ...], ends: int, dtype: DType, width: int) -> Plan:
    n, tables = math.prod(lengths), dict[str, Any]()
    for number, length in enumerate(lengths):
        own = _pass_tables(length, ends if len(lengths) == 1 else lanes.COMPLEX, dtype)
        tables |= {f"{name}{number}": table for name, table in own.items()}
    if len(lengths) > 1:
        k, real = np.arange(lengths[0]), dtypes.component(dtype).dtype
        fine = roots(np.outer(k, np.arange(width)), n)
        tables["fine"] = np.stack([fine.real, fine.imag], 1).reshape(-1, width).astype(real)
        tables["coarse"] = roots(np.outer(np.arange(0, lengths[1], width), k), n).astype(dtype.dtype)
        if ends != lanes.COMPLEX:
            tables["pairs"] = _padded(_pair_twiddles(n).astype(dtype.dtype).view(real))
    return Plan(n, tuple(map(_radices, lengths)), tables)


@functools.lru_cache(maxsize=1024)
def _route(spec: Spec, properties: Properties) -> _Route | None:
    (axis,), (n,), dtype = spec.axes, spec.lengths, dtypes.complex_of(spec.dtype)
    (outer, _, inner), factors = around(spec.shape, axis), factors_of(n)
    if factors is None or not set(factors) <= set(lanes.RADICES):
        return None
    real = {"r2c": (lanes.FROM_PAIRS, lanes.FROM_REALS), "c2r": (lanes.TO_PAIRS, lanes.TO_REALS)}
    ends = real[spec.kind][n % 2] if spec.kind in real else lanes.COMPLEX
    paired, widest = ends in (lanes.FROM_PAIRS, lanes.TO_PAIRS), max(2 * properties.vector_bytes // dtype.itemsize, 2)
    n, signals = n // 2 if paired else n, outer if inner == 1 else inner

    def fits(length: int, width: int) -> bool:
        whole = ends == lanes.COMPLEX and length % 16 == 0 and width < widest
        return (length + _SPARE * (not whole)) * width * dtype.itemsize <= lanes.BUFFER_BYTES

    def is_full(width: int) -> bool:
        return 2 * signals > width or (width - signals) * n * (1 if inner == 1 else outer) <= _MOST_WASTED

    for width in (widest, max(widest // 2, 2)):
        if fits(n, width) and is_full(width) and (width < widest or n * width * dtype.itemsize <= _ROOMY_BYTES):
            return (n,), ends, dtype, width
    if inner == 1 and (paired or ends == lanes.COMPLEX):
        first = next(each for each in range(math.isqrt(n), 0, -1) if n % each == 0)
        return ((first, n // first), ends, dtype, widest) if fits(n // first, widest) else None
    return None


@functools.lru_cache(maxsize=1024)
def serves(spec: Spec, properties: Properties) -> bool:
    """Whether `transform` can do every axis with its vectors well filled."""
    roomy = properties.kind == "cpu" and properties.max_shared_bytes >= lanes.BUFFER_BYTES
    return roomy and all(_route(step, properties) for step in spec.split())


def _floats(x: DispatchTensor, shape: tuple[int, ...]) -> DispatchTensor:
    """A contiguous tensor, reshaped, with each complex number as two floats on the last axis."""
    parts = 1 + x.dtype.is_complex
    layout = Layout.of((*shape[:-1], shape[-1] * parts), dtypes.component(x.dtype), None, x._layout.offset * parts)
    return DispatchTensor(x.device, x._storage, layout)


def _form(x: DispatchTensor, axis: int) -> tuple[DispatchTensor, int]:
    outer, n, inner = around(x.shape, axis)
    if inner == 1:
        return _floats(x, (1, outer, n)), lanes.ROWS
    return _floats(x, (outer, n, inner)), lanes.COMPLEX_COLUMNS if x.dtype.is_complex else lanes.COLUMNS


def _launch(
    ends: tuple[tuple[DispatchTensor, int], ...],
    plan: Plan,
    number: int,
    width: int,
    *numbers: Any,
    cross_twiddles: Any = None,
) -> None:
    (x, form), (out, out_form) = ends
    signals = x.shape[1] if form == lanes.ROWS else x.shape[2] // (1 + (form == lanes.COMPLEX_COLUMNS))
    tables = (plan.tables[f"{name}{number}"] for name in ("places", "radices", "twiddles"))
    arguments = (x, out, *tables, cross_twiddles, math.prod(plan.passes[number]), *numbers, (form, out_form), width)
    lanes.transform_lanes.launch(*arguments, groups=(x.shape[0], -(-signals // width)), group=1)


def _as_matrices(tensors: tuple[DispatchTensor, ...], plan: Plan, width: int, sign: float, *scales: float) -> None:
    """The four-step FFT of rows of complex floats, in two passes.

    `tensors` are the input, the scratch and the output.
    """
    rows, (first, second), columns = len(tensors[0]), map(math.prod, plan.passes), lanes.COMPLEX_COLUMNS
    source, middle = (viewed(each, (rows, first, 2 * second)) for each in tensors[:2])
    cross_twiddles = plan.tables["coarse"], plan.tables["fine"]
    _launch(
        ((source, columns), (middle, columns)),
        plan,
        0,
        width,
        lanes.COMPLEX,
        sign,
        1.0,
        1.0,
        cross_twiddles=cross_twiddles,
    )
    target = viewed(tensors[2], (rows, second, 2 * first))
    _launch(((middle, lanes.ROWS), (target, columns)), plan, 1, width, lanes.COMPLEX, 1.0, *scales)


@replayed
def _along_one(x: DispatchTensor, spec: Spec, route: _Route, names: tuple[str, ...], *tables: Any) -> DispatchTensor:
    (lengths, ends, _, width), (axis,), out = route, spec.axes, fresh(x, spec.result_shape, spec.result_dtype)
    plan = Plan(math.prod(lengths), tuple(map(_radices, lengths)), dict(zip(names, tables)))
    sign, scale = -1.0 if spec.inverse else 1.0, spec.scale * (0.5 if ends == lanes.FROM_PAIRS else 1)
    if len(lengths) == 1:
        odd = scale if ends == lanes.TO_REALS else scale * sign
        _launch((_form(x, axis), _form(out, axis)), plan, 0, width, ends, sign, scale, odd)
        return out
    rows = x.size // x.shape[axis]
    source, target = (_floats(each, (rows, each.shape[axis])) for each in (x, out))
    spare, threads = fresh(source, (rows, 2 * plan.length)), (rows, plan.length // 2 // width + 1)
    if ends == lanes.COMPLEX:
        _as_matrices((source, spare, target), plan, width, sign, scale, scale * sign)
    elif ends == lanes.FROM_PAIRS:
        _as_matrices((source, target, spare), plan, width, 1.0, 1.0, 1.0)
        lanes.untangle_rows.launch(spare, target, plan.tables["pairs"], 1.0, scale, width, threads=threads)
    else:
        lanes.untangle_rows.launch(source, target, plan.tables["pairs"], -1.0, 1.0, width, threads=threads)
        _as_matrices((target, spare, target), plan, width, 1.0, scale, -scale)
    return out


def transform(x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
    """A transform of a contiguous tensor, for a spec that it `serves`."""
    for step in spec.split():
        route = _route(step, x.device.properties)
        assert route
        tables = tables_on(x.device, plans, _make_plan, *route).tables
        x = _along_one(x, step, route, tuple(tables), *tables.values())
    return x
