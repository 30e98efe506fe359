"""The text that `explain` and `ext compile` show for a launch and its backward kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ext.backend import lookup
from ext.compiler import Properties
from ext.compiler.derivatives.memories import Temp
from ext.lang.derived.calls import KernelCall
from ext.lang.derived.gradients import Gradient, Values

_KINDS = {
    "seed": "the gradient of {}",
    "share": "the gradient of {}",
    "spread": "the threads' parts of the gradient of {}",
    "copy": "a copy of {}",
    "owners": "the last writer of each element of {}",
    "scratch": "scratch",
}


def launches(call: KernelCall, properties: Properties) -> Iterator[tuple[KernelCall, list[str]]]:
    """The forward and backward launches on a target, each with a line for every extra tensor that it uses."""
    varying = tuple(k for k, tensor in enumerate(call.tensors) if tensor.tracked)
    gradient = Gradient.of(call, varying, properties) if varying else None
    if gradient is None or not gradient.kernels.forward:
        yield call, []
    if gradient is None:
        return
    meta, names = lookup.device("meta"), [role.name for role in call.roles()]
    values: Values = dict[Any, Any](enumerate(call.tensors))
    for kernel in (*gradient.kernels.forward, *gradient.kernels.backward):
        launch = gradient.call_of(kernel, values, call.numbers, meta)
        count = len(gradient.offsets) if kernel in gradient.kernels.backward else 1
        lines = [f"it runs for each of {count} slabs, which share the scratch memory"] * (count > 1)
        for temp in kernel.operands:
            if isinstance(temp, Temp):
                what = _KINDS[temp.kind].format(None if temp.tensor is None else names[temp.tensor])
                what += ", in parts that are summed afterwards" * bool(temp.parts)
                verb = "reads" if temp not in kernel.written else "adds to" if temp.zeroed else "writes"
                lines.append(f"{verb} {what}: {values[temp].dtype}{list(values[temp].shape)}")
        yield launch, lines


def describe(call: KernelCall, notes: list[str], properties: Properties, target: str) -> str:
    """One kernel's part of `explain`."""
    origin: Any = call.origin
    if origin.blocks:
        lines = origin.blocks.explain(origin, *call.request(), properties)
    else:
        count, group = math.prod(origin.grid.extents), origin.grid.group
        lines = [f"{count} groups of {math.prod(group)} threads" if group else f"{count} threads"]
    return "\n  ".join([f"{origin.subject} on {target}", *lines, *notes])


def explain(call: KernelCall, properties: Properties, target: str) -> str:
    """The text of `explain`."""
    return "\n".join(describe(*each, properties, target) for each in launches(call, properties))
