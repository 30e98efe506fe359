"""The lines of `Jitted.explain`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ext.graph.steps import ExternCall, LaunchStep, Slot, Step, UploadStep


def explained(steps: Sequence[Step], reasons: Mapping[Slot, str]) -> list[str]:
    """A line for each kernel, library call and upload."""
    return list(_backward(steps, reasons))[::-1]


def _backward(steps: Sequence[Step], reasons: Mapping[Slot, str]) -> Iterator[str]:
    readers: dict[Slot, tuple[int, Step]] = {}
    for position, step in reversed(list(enumerate(steps))):
        if isinstance(step, LaunchStep):
            slot = min((each for each in step.writes if each in readers), key=lambda s: readers[s][0], default=None)
            why = reasons.get(slot) or _by_reader(readers[slot][1]) if slot else None
            line = f"{'call' if step.is_routine else 'kernel'} on {step.device}: {', '.join(step.names)}"
            yield line + (f" (ends here: {why})" if why and not step.is_routine else "")
        elif isinstance(step, ExternCall | UploadStep):
            yield (
                f"call on {step.device}: {step.op.name}" if isinstance(step, ExternCall) else f"upload to {step.device}"
            )
        if isinstance(step, LaunchStep | ExternCall):
            readers |= dict.fromkeys(step.reads, (position, step))


def _by_reader(step: Step) -> str:
    if isinstance(step, ExternCall):
        return f"a library's {step.op.name.rpartition('.')[2]} reads it"
    if isinstance(step, LaunchStep) and step.is_routine:
        return f"a library's {step.names[0]} reads it"
    return f"{getattr(step, 'names', ('a kernel',))[0]} needs it in memory"
