"""Writes a large result over an input that nothing needs afterwards, such as a loss's gradient over its logits."""

from __future__ import annotations

from collections.abc import Sequence

from ext.graph.expressions import Load
from ext.graph.steps import Place, PointwiseStep, Slot, Step, TileStep, UploadStep, dense_tensors

_MIN_BYTES = 1 << 26  # below this, the memory is not worth compiling a kernel whose tensors alias


def reused_slots(steps: Sequence[Step]) -> dict[Slot, Slot]:
    """For some temporaries, the earlier one whose memory they can take."""
    first: dict[Slot, Step] = {}
    last: dict[Slot, Step] = {}
    for step in steps:
        for slot in step.reads | step.writes:
            first.setdefault(slot, step)
            last[slot] = step
    found: dict[Slot, Slot] = {}
    for step in steps:
        inputs, outputs = _aligned_places(step)
        dying = [
            x for x in inputs if _is_large_temporary(x.slot) and last[x.slot] is step and x.slot not in step.writes
        ]
        dying = [x for x in dying if not isinstance(first[x.slot], UploadStep)]
        for out in (out for out in outputs if _is_large_temporary(out.slot) and first[out.slot] is step):
            donor = next((x for x in dying if x[1:] == out[1:] and x.slot.nbytes >= out.slot.nbytes), None)
            if donor and [each.slot for each in outputs].count(out.slot) == 1:
                dying.remove(donor)
                found[out.slot] = found.get(donor.slot, donor.slot)
    return found


def _is_large_temporary(slot: Slot) -> bool:
    return slot.nbytes >= _MIN_BYTES and not slot.lasting


def _aligned_places(step: Step) -> tuple[list[Place], list[Place]]:
    """The inputs that a step reads only at the index that it is writing, and its outputs."""
    if isinstance(step, PointwiseStep):
        inputs, read, work = step.loads, step.loads, step
    elif isinstance(step, TileStep):
        work = step.epilogue or PointwiseStep(step.device, ((step.target, Load(step.target)),), ())
        loads = [x for x in work.loads if x != step.target]
        inputs = [*loads, *(Place.of(x._storage, x._layout) for x in step.source.elementwise_inputs())]
        read = [*loads, *(Place.of(x._storage, x._layout) for x in dense_tensors(step.source))]
    else:
        return [], []
    slots = [x.slot for x in read]
    return [x for x in inputs if slots.count(x.slot) == 1], [place for place, _ in work.outputs]
