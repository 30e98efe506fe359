"""Passes a launch through each transform of its tensors, from the innermost down to a real device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext.dispatch import levels
from ext.errors import KindMismatch
from ext.lang.derived import jvp_vmap, tracking
from ext.lang.derived.calls import KernelCall, TrackedArguments
from ext.lang.launching import Grid


def call_of(kernel: Any, args: Sequence[Any], grid: Grid | None = None) -> KernelCall:
    """A kernel's launch on some arguments, one for each parameter."""
    arguments = TrackedArguments(kernel.name)
    arguments.add(kernel._roles, args)
    if not arguments.tensors:
        raise KindMismatch(f"{kernel.name}: no argument is a tensor, so its device is unknown")
    return KernelCall(kernel._origin(arguments, grid), arguments.tensors, arguments.numbers)


def run(call: KernelCall) -> None:
    """Run a launch, whether or not its tensors are tracked or inside a transform."""
    if level := levels.innermost(call.tensors):
        if level.ended:
            run(call.on([level.escaped(x) if x.device.level is level else x for x in call.tensors]))
            return
        if any(x.device.level is not level for x in call.tensors):
            entered = {k: level.enter(call.tensors[k], True) for k in call.written()}
            call = call.on([entered[k] if k in entered else level.enter(x) for k, x in enumerate(call.tensors)])
    if any(x._node is not None for x in call.tensors):
        tracking.launch_tracked(call, run)
    elif level:
        jvp_vmap.launch_below(call, level, run)
    else:
        call.submit()
