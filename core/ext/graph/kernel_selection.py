"""Selects built-in kernels for reductions, gathers and matmuls, by running their host code on slots."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.compiler.blocks.tile_sizes import rivals_a_library
from ext.dispatch import memory, watching
from ext.dispatch.tensor import DispatchTensor
from ext.graph import composition
from ext.graph.recorder import Recorder
from ext.graph.steps import GatherStep, LaunchStep, PointwiseStep, ReductionStep, Slot, Step, TileStep
from ext.kernels.gather import gather
from ext.kernels.reduce import fold_into
from ext.ops.products import product_into

_SMALL_MATMUL = 1 << 23  # multiplications, which take a library about as long as calling it does


def _launches_of(run: Callable[[], object], name: str) -> list[Step]:
    def new_slot(device: Device, layout: Layout) -> Slot:
        return Slot(device, "allocated", layout)

    with watching.only(recorder := Recorder([name])), memory.allocating_with(new_slot):
        run()
    return recorder.steps


def with_kernels(steps: Sequence[Step]) -> list[Step]:
    """The steps, with launches for each tile source, and for each reduction and gather that is in no group."""

    def launches(step: Step) -> list[Step]:
        if isinstance(step, GatherStep):
            check = step.report and step.report.tensor, step.subject, step.from_end
            given = step.source.tensor, step.index.tensor, step.target.tensor
            return _launches_of(partial(gather, *given, check), step.names[0])
        if isinstance(step, ReductionStep):
            x, out, divisor = step.source.tensor, step.target.tensor, step.divisor.value if step.divisor else 1.0
            return _launches_of(partial(fold_into, [out], x, step.fold, step.axes, divisor), step.names[0])
        return [composition.launch_of(step) if isinstance(step, TileStep) else step]

    return [each for step in steps for each in launches(step)]


def with_own_matmuls(steps: Sequence[Step]) -> list[Step]:
    """The steps, with our GEMM in place of a library's where the matmul is small, or has an epilogue to fuse."""
    followed = {slot for step in steps if isinstance(step, PointwiseStep) for slot in step.reads}
    found: list[Step] = []
    for step in steps:
        if (
            isinstance(step, LaunchStep)
            and is_library_matmul(step)
            and _prefers_own_kernel(step, step.slots[2] in followed)
        ):
            a, b, out = (DispatchTensor(step.device, *each) for each in zip(step.slots, step.layouts))
            found += _launches_of(partial(product_into, out, a, b), "matrix_product")
        else:
            found.append(step)
    return found


def is_library_matmul(step: LaunchStep) -> bool:
    """Whether a vendor's library multiplies its first two tensors."""
    return step.is_routine and step.origin.subject == "matrix_product"


def _prefers_own_kernel(step: LaunchStep, followed: bool) -> bool:
    (a, b, _), properties = step.layouts, step.device.properties
    if step.device.engine.compiler is None or a.dtype.is_complex:
        return False
    *batch, m, k = a.shape
    # cuBLAS has no fast kernel for odd extents, even with aligned rows.
    odd = any(x.shape[-1 if x.strides[-1] == 1 else -2] % 8 for x in step.layouts) and min(m, k, b.shape[-1]) >= 64
    aligned = not any(max(x.strides[-2:]) % 8 or x.offset % 8 for x in step.layouts)
    if odd and aligned and a.dtype.bits == 16 and "wgmma" in properties.intrinsics:
        return True
    if a.size * b.shape[-1] <= _SMALL_MATMUL:
        return True
    return followed and rivals_a_library(properties, a.dtype, math.prod(batch), m, b.shape[-1], k)
