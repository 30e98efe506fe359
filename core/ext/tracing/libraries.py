"""Replaces a library's matrix product by our own kernel, where fusion or replay gains more than the library would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ext.backend.layout import Layout
from ext.backend.opened import Device
from ext.dispatch import memory, table, watching
from ext.dispatch.declare import op_of
from ext.dispatch.tensor import Storage
from ext.kernels.tile_sizes import rivals_a_library
from ext.lang.launching import Plan
from ext.ops.primitives import Primitives
from ext.ops.products import product_into
from ext.tracing.steps import Called, Mapped, Slot, Step
from ext.tracing.tracer import Tracer

_BRIEF = 1 << 23  # multiplications, which take a library about as long as calling it does


class _Rehearsal(Tracer):
    allows_trials = False

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: Plan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        super().launching(lambda: None, device, plan, storages, numbers)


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
    def lend(device: Device, layout: Layout) -> Slot:
        return Slot(device, "allocated", layout)

    slot = step.result._storage
    slot.source, slot.whole = "allocated", step.result._layout
    with watching.only(rehearsal := _Rehearsal()), memory.lending(lend):
        watching.around(
            "calling",
            lambda: product_into(step.result, *step.args),
            op_of(Primitives.matrix_product),
            step.device,
            step.args,
        )
    return rehearsal.steps
