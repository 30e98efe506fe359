"""Turns ops of a trace into launches of our own kernels, by running their host code on slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ext.backend.layout import Layout
from ext.backend.opened import Device
from ext.dispatch import memory, table, watching
from ext.dispatch.declare import op_of
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.reduce import fold_into
from ext.kernels.tile_sizes import rivals_a_library
from ext.ops.primitives import Primitives
from ext.ops.products import product_into
from ext.tracing.recorder import Recorder
from ext.tracing.steps import Called, Folded, Mapped, Slot, Step

_BRIEF = 1 << 23  # multiplications, which take a library about as long as calling it does


def _rehearsed(run: Callable[[], object], name: str) -> list[Step]:
    def lend(device: Device, layout: Layout) -> Slot:
        return Slot(device, "allocated", layout)

    with watching.only(recorder := Recorder([name])), memory.lending(lend):
        run()
    return recorder.steps


def with_reduction_kernels(steps: Sequence[Step]) -> list[Step]:
    """The steps, with launches for each reduction that is in no group."""

    def launches(step: Folded) -> list[Step]:
        x, out = (DispatchTensor(step.device, place.slot, place.layout) for place in (step.source, step.target))
        divisor = step.divisor.value if step.divisor else 1.0
        return _rehearsed(lambda: fold_into([out], x, step.fold, step.axes, divisor), step.names[0])

    return [each for step in steps for each in (launches(step) if isinstance(step, Folded) else [step])]


def with_own_products(steps: Sequence[Step]) -> list[Step]:
    """The steps, with launches for the products that are brief, or that elementwise work follows."""
    followed = {slot for step in steps if isinstance(step, Mapped) for slot in step.reads}
    found: list[Step] = []
    for step in steps:
        if isinstance(step, Called) and _is_better_here(step, bool(step.writes & followed)):
            found += _launches(step)
        else:
            found.append(step)
    return found


def _is_better_here(step: Called, followed: bool) -> bool:
    device = step.device
    if step.op is not op_of(Primitives.matrix_product) or device.engine.compiler is None:
        return False
    (a, b), out = step.args, step.result._layout
    native = table.routes(step.op, device.backend, False)[0].label == "native"
    if not native or a.dtype.is_complex or not out.contiguous or out.offset:
        return False
    *_, m, k = a.shape
    return a.size * b.shape[-1] <= _BRIEF or (
        followed and rivals_a_library(device.properties, a.dtype, m, b.shape[-1], k)
    )


def _launches(step: Called) -> list[Step]:
    slot = step.result._storage
    slot.source, slot.whole = "allocated", step.result._layout
    return _rehearsed(lambda: product_into(step.result, *step.args), "matrix_product")
