"""Turns fused elementwise work into a launch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext.graph.expressions import Load, Number, Recipe, functions, leaves
from ext.graph.steps import LaunchStep, PointwiseStep, Slot
from ext.lang import pointwise
from ext.lang.frontend.functions import Builtin


class Inputs(NamedTuple):
    """The leaves of some values, as a launch's arguments."""

    tokens: list[Any]
    slots: list[Slot]
    numbers: list[Any]

    @classmethod
    def of(cls, given: Sequence[Load | Number]) -> Inputs:
        tokens = [leaf.place.layout if isinstance(leaf, Load) else leaf.dtype for leaf in given]
        slots = [leaf.place.slot for leaf in given if isinstance(leaf, Load)]
        return cls(tokens, slots, [leaf.value for leaf in given if isinstance(leaf, Number)])


def kernel_name(names: Sequence[str]) -> str:
    """The name of a kernel that fuses these ops."""
    return "+".join(names if len(names) <= 4 else (*names[:3], f"{len(names) - 3} more"))


@functools.lru_cache(maxsize=1024)
def _as_function(recipe: Recipe) -> Builtin:
    return Builtin(lambda *inputs: tuple(recipe.emit(inputs, 1)))


def pointwise_launch(work: PointwiseStep) -> LaunchStep:
    """The launch of a kernel that does nothing else."""
    roots, name = work.values, kernel_name(work.names)
    if work.launch and (work.launch.plan or all(each.guards.hold() for each in functions(roots))):
        return work.launch  # without a plan, it would be compiled for what its function captures now
    given, targets = leaves(roots), [place for place, _ in work.outputs]
    inputs, loops = Inputs.of(given), any(function.loops for function in functions(roots))
    function, layouts = _as_function(Recipe.of(roots, given)), [place.layout for place in targets]
    origin = pointwise.origin_of(name, function, inputs.tokens, layouts, loops, work.device.properties)
    slots = [*inputs.slots, *(place.slot for place in targets)]
    return LaunchStep(work.device, origin, slots, inputs.numbers, work.writes, work.names)
