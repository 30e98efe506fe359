"""Runs the portable FFT: finds a plan and its tables on the device, and launches its passes."""

from __future__ import annotations

import functools
import math
from typing import Any

from ext import dtypes, ops
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.compiler import Properties
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.fft import planning
from ext.fft.kernel import GroupShape, run_pass
from ext.fft.planning import Plan
from ext.fft.plans import Plans, tables_on
from ext.fft.spec import Spec
from ext.lang.recording import replayed
from ext.ops.gathering import around


def plan_on(device: Device, n: int, dtype: DType, apart: bool, plans: Plans, paired: bool = False) -> Plan:
    """The plan for n points, with its tables on the device."""
    room = planning.capacity(device.properties, dtype)
    return tables_on(device, plans, planning.make_plan, n, dtype, room, apart, paired)


@functools.lru_cache(maxsize=1024)
def _shape(
    properties: Properties, dtype: DType, radices: tuple[int, ...], partial: bool, first: bool, inner: bool
) -> GroupShape:
    length, most = math.prod(radices), min(properties.max_group_size, 512)
    threads = min(length // radices[0], most)
    reads, writes = inner or partial, inner or (partial and not first)
    wanted = max(128 // threads, 16 if reads else 1)
    columns = max(min(wanted, most // threads, planning.capacity(properties, dtype) // (length + 1)), 1)
    columns = 1 << columns.bit_length() - 1
    return GroupShape(length, radices, threads, columns, reads, writes if len(radices) > 1 else reads, partial, inner)


def launch_passes(
    x: DispatchTensor,
    out: DispatchTensor,
    plan: Plan,
    *,
    mirror: int | None = None,
    signs: tuple[float, float] = (1.0, 1.0),
    scale: float = 1.0,
    before: Any = None,
    between: Any = None,
    after: Any = None,
) -> None:
    """The forward transform of [outer, n, inner], with the pre- and post-processing of `run_pass`."""
    (outer, _, inner), done, dtype = x.shape, 1, plan.tables["stages0"].dtype
    for number, radices in enumerate(plan.passes):
        first, last = number == 0, number == len(plan.passes) - 1
        target = out if last else ops.empty((outer, plan.length, inner), dtype=dtype, device=x.device)
        shape = _shape(x.device.properties, dtype, radices, len(plan.passes) > 1, first, inner > 1)
        pieces, pairs = plan.length // shape.length, plan.tables.get("pairs") if first else None
        if pairs is not None:
            shape = shape._replace(paired="r2c" if mirror is None else "c2r")
        run_pass.launch(
            x,
            target,
            plan.tables[f"stages{number}"],
            *((None, None, before) if first else (plan.tables["coarse"], plan.tables["fine"], None)),
            between,
            after if last else None,
            pairs,
            pieces,
            done,
            mirror if first else None,
            signs[0] if first else 1.0,
            *((signs[1], scale) if last else (1.0, 1.0)),
            shape,
            groups=-(-outer * pieces * inner // shape.columns),
            group=shape.threads * shape.columns,
        )
        x, done = target, done * shape.length


def transform(x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
    """A transform over one axis."""
    (n,), dtype, apart = spec.lengths, dtypes.complex_of(spec.dtype), around(x.shape, spec.axes[0])[2] > 1
    paired = spec.kind != "c2c" and n % 2 == 0 and n > 2 and not apart and planning.factors_of(n) is not None
    # Untangling the spectrum takes a whole signal in one group.
    paired &= spec.kind == "c2r" or n // 2 <= planning.capacity(x.device.properties, dtype)
    length, passes, tables = plan_on(x.device, n // 2 if paired else n, dtype, apart, plans, paired)
    return _planned(x, spec, length, passes, tuple(tables), *tables.values())


@replayed
def _planned(x: DispatchTensor, spec: Spec, length: int, passes: Any, names: Any, *tables: Any) -> DispatchTensor:
    (axis,), (n,), dtype = spec.axes, spec.lengths, dtypes.complex_of(spec.dtype)
    outer, _, inner = folded = around(x.shape, axis)
    plan = Plan(length, passes, dict(zip(names, tables)))
    result = ops.empty(spec.result_shape, dtype=spec.result_dtype, device=x.device)
    source = memory.view(x, folded, None) if x._layout.contiguous else ops.reshape(x, folded)
    out = memory.view(result, around(result.shape, axis), None)
    sign, mirror = -1.0 if spec.inverse else 1.0, n if spec.kind == "c2r" else None
    chirp, spectrum = plan.tables.get("chirp"), plan.tables.get("filter")
    if "pairs" in plan.tables and mirror:
        points = DispatchTensor(x.device, result._storage, Layout.of((outer, length, 1), dtype))
        launch_passes(source, points, plan, mirror=n, signs=(sign, 1.0), scale=spec.scale)
    elif chirp is None:
        launch_passes(source, out, plan, mirror=mirror, signs=(sign, sign), scale=spec.scale)
    elif len(plan.passes) == 1:
        chirps = {"before": chirp, "between": spectrum, "after": chirp}
        launch_passes(source, out, plan, mirror=mirror, signs=(sign, -sign), scale=spec.scale, **chirps)
    else:
        middle = ops.empty((outer, plan.length, inner), dtype=dtype, device=x.device)
        launch_passes(source, middle, plan, mirror=mirror, signs=(sign, -1.0), before=chirp, after=spectrum)
        launch_passes(middle, out, plan, signs=(1.0, -sign), scale=spec.scale, after=chirp)
    return result
