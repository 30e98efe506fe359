"""Turns ops of a trace into launches of our own kernels, by running their host code on slots."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.compiler.blocks.tile_sizes import rivals_a_library
from ext.dispatch import memory, watching
from ext.dispatch.tensor import DispatchTensor
from ext.graph.recorder import Recorder
from ext.graph.steps import Folded, Launched, Place, PointwiseStep, Slot, Step, Taken
from ext.kernels.gather import gather
from ext.kernels.reduce import fold_into
from ext.ops.products import product_into

_BRIEF = 1 << 23  # multiplications, which take a library about as long as calling it does


def _rehearsed(run: Callable[[], object], name: str) -> list[Step]:
    def lend(device: Device, layout: Layout) -> Slot:
        return Slot(device, "allocated", layout)

    with watching.only(recorder := Recorder([name])), memory.lending(lend):
        run()
    return recorder.steps


def with_kernels(steps: Sequence[Step]) -> list[Step]:
    """The steps, with launches for each reduction and gather that is in no group."""

    def launches(step: Folded | Taken) -> list[Step]:
        x, out = _tensor(step.source), _tensor(step.target)
        if isinstance(step, Taken):
            check = step.report and _tensor(step.report), step.subject, step.from_end
            return _rehearsed(lambda: gather(x, _tensor(step.index), out, check), step.names[0])
        divisor = step.divisor.value if step.divisor else 1.0
        return _rehearsed(lambda: fold_into([out], x, step.fold, step.axes, divisor), step.names[0])

    return [each for step in steps for each in (launches(step) if isinstance(step, Folded | Taken) else [step])]


def _tensor(place: Place) -> DispatchTensor:
    return DispatchTensor(place.slot.device, place.slot, place.layout)


def with_own_products(steps: Sequence[Step]) -> list[Step]:
    """The steps, with launches for the products that are brief, or that elementwise work follows."""
    followed = {slot for step in steps if isinstance(step, PointwiseStep) for slot in step.reads}
    found: list[Step] = []
    for step in steps:
        if isinstance(step, Launched) and is_library_product(step) and _is_better_here(step, step.slots[2] in followed):
            a, b, out = (DispatchTensor(step.device, *each) for each in zip(step.slots, step.layouts))
            found += _rehearsed(partial(product_into, out, a, b), "matrix_product")
        else:
            found.append(step)
    return found


def is_library_product(step: Launched) -> bool:
    """Whether a vendor's library multiplies its first two tensors."""
    return step.is_routine and step.origin.subject == "matrix_product"


def _is_better_here(step: Launched, followed: bool) -> bool:
    (a, b, _), properties = step.layouts, step.device.properties
    if step.device.engine.compiler is None or a.dtype.is_complex:
        return False
    *batch, m, k = a.shape
    # cuBLAS has no fast kernel for odd extents, even with aligned rows.
    odd = any(x.shape[-1 if x.strides[-1] == 1 else -2] % 8 for x in step.layouts) and min(m, k, b.shape[-1]) >= 64
    aligned = not any(max(x.strides[-2:]) % 8 or x.offset % 8 for x in step.layouts)
    if odd and aligned and a.dtype.bits == 16 and "wgmma" in properties.intrinsics:
        return True
    if a.size * b.shape[-1] <= _BRIEF:
        return True
    return followed and rivals_a_library(properties, a.dtype, math.prod(batch), m, b.shape[-1], k)
