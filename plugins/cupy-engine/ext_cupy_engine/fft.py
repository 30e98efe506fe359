"""The FFT, through cuFFT or hipFFT. Plans are made here and kept by the engine; CuPy's own cache never sees them."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import ext
from ext import DispatchTensor
from ext.backend import Layout
from ext.errors import DeviceError, Unsupported
from ext.fft import Capability, Plans, Spec
from ext.lang import launching
from ext.lang.routines import RoutinePlan

_MAX_AXES = 3


class _Plan:
    """A library's plan with its workspace. Dropping it is safe in flight: both are freed in the stream's order."""

    def __init__(self, spec: Spec, batch: int) -> None:
        from cupy.cuda import cufft

        letters = {"r": "R", "c": "C"} if spec.dtype in (ext.float32, ext.complex64) else {"r": "D", "c": "Z"}
        kind = getattr(cufft, f"CUFFT_{letters[spec.kind[0]]}2{letters[spec.kind[2]]}")
        self.direction = cufft.CUFFT_INVERSE if spec.inverse else cufft.CUFFT_FORWARD
        self.lock = threading.Lock()
        if len(spec.lengths) == 1:
            self.plan = cufft.Plan1d(spec.lengths[0], kind, batch)
        else:
            last = spec.result_shape[spec.axes[-1]]
            self.plan = cufft.PlanNd(spec.lengths, None, 1, 1, None, 1, 1, kind, batch, "C", -1, last)
        # The library does not say how large its twiddles are. One for each point of each axis is about right.
        workspace = getattr(self.plan, "work_area", None)
        self.nbytes = (workspace.mem.size if workspace else 0) + sum(spec.lengths) * spec.dtype.itemsize


class VendorFft(Capability):
    """The library transforms up to three last axes of contiguous memory, and scales nothing."""

    def __init__(self, keeps_input: bool) -> None:
        """cuFFT keeps its input, except from complex to real. rocFFT, behind hipFFT, never promises to."""
        self._keeps_input = keeps_input

    def check(self, x: DispatchTensor, spec: Spec) -> None:
        if max(x.size, math.prod(spec.result_shape)) >> 31:
            raise Unsupported(f"fft: CuPy plans hold under 2^31 points, not shape {x.shape}; transform it in parts")

    def execute_view(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        if len(spec.axes) <= _MAX_AXES and spec.axes == tuple(range(x.ndim - len(spec.axes), x.ndim)):
            return super().execute_view(x, spec, plans)
        for step in spec.split(_MAX_AXES):
            last = tuple(range(x.ndim - len(step.axes), x.ndim))
            moved = x if step.axes == last else ext.moveaxis(x, step.axes, last)
            own = Spec(step.kind, step.inverse, step.norm, last, step.lengths, moved.shape, moved.dtype)
            x = super().execute_view(moved, own, plans)
            x = x if step.axes == last else ext.moveaxis(x, last, step.axes)
        return x

    def execute(self, x: DispatchTensor, spec: Spec, plans: Plans) -> DispatchTensor:
        if spec.kind == "c2r":  # the library overwrites its input, and expects that to be Hermitian
            from ext.fft.hermitian import hermitian

            x = hermitian(x, spec.lengths, spec.scale)
        elif not self._keeps_input:
            x = ext.asarray(x, copy=True)
        out = ext.empty(spec.result_shape, dtype=spec.result_dtype, device=x.device)
        layouts, engine = (x._layout, out._layout), x.device.engine
        plan = RoutinePlan("fft", layouts, partial(_transform, engine, spec, plans, layouts))
        launching.run(x.device, plan, [x._storage, out._storage], ())
        return out if spec.kind == "c2r" or spec.scale == 1 else out * spec.scale


def _transform(engine: Any, spec: Spec, plans: Plans, layouts: Sequence[Layout], buffers: Any, offsets: Any) -> _Plan:
    """A `Routine.call`. It looks its plan up each time, so that only the cache and CUDA graphs keep plans alive."""
    from cupy.cuda import cufft

    key = (spec.kind, spec.inverse, spec.dtype, spec.lengths, math.prod(layouts[0].shape[: -len(spec.axes)]))
    found = plans.device.get("fft.device", key, _Plan)
    x, out = (
        engine.to_native(buffer, each if at == each.offset else Layout.of(each.shape, each.dtype, None, at), True)
        for each, buffer, at in zip(layouts, buffers, offsets)
    )
    try:
        with nullcontext() if found and engine.is_current() else engine.context():
            if found is None:
                found = _Plan(spec, key[-1])
                plans.device.put("fft.device", key, found, found.nbytes)
            with found.lock:
                found.plan.fft(x, out, found.direction)
    except cufft.CuFFTError as error:
        kind = MemoryError if "ALLOC_FAILED" in str(error) else DeviceError
        raise kind(f"fft: the vendor's library reported {error} for shape {x.shape}") from error
    return found
