"""Horizontal fusion: independent small elementwise steps, such as an optimiser's updates, share one launch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ext import dtypes
from ext.compiler import build
from ext.compiler.arguments import View
from ext.graph.expressions import Recipe, leaves
from ext.graph.launches import Inputs, kernel_name
from ext.graph.steps import LaunchStep, PointwiseStep, Slot, Step
from ext.lang.frontend import values
from ext.lang.frontend.functions import Builtin, Func
from ext.lang.launching import Grid, Origin
from ext.lang.parameters import ANY_INPUT, Constant, Group, Role
from ext.lang.threads import groups

_MAX_ELEMENTS = 1 << 16  # of one step: beyond this a launch costs less than narrow accesses do
_MAX_PARAMETERS = 160  # tensors and numbers, which every backend's parameter block holds
_MAX_TENSORS = 40


@Builtin
def _apply(recipes: Any, inputs: Any, outputs: Any) -> None:
    at, given, targets = values.bare(groups.global_id(0)), iter(inputs), iter(outputs)
    for recipe, count in recipes:
        own, written = [next(given) for _ in range(count)], [next(targets) for _ in recipe.results]
        with build.if_((at >= 0) & (at < written[0].shape[0])):
            loaded = [each.load([at], 1, None) if isinstance(each, View) else each for each in own]
            for target, result in zip(written, recipe.emit(loaded, 1)):
                target.store([at], result, False)
        at = at - written[0].shape[0]


def _side_by_side(recipes: Any, inputs: Any, outputs: Any) -> None:
    _apply(recipes, inputs, outputs)


_KERNEL = Func(_side_by_side)
_ROLES = (
    Role("recipes", const=(object,)),
    Role("inputs", items=ANY_INPUT),
    Role("outputs", items=Role("a result", "out")),
)


def _is_small(step: Step) -> bool:
    if not isinstance(step, PointwiseStep) or step.device.properties.kind == "cpu":  # a CPU's launches cost little
        return False
    shape, found = step.outputs[0][0].shape, (*step.loads, *(place for place, _ in step.outputs))
    # A double among the arguments would change the precision of the others' weak floats.
    return len(shape) == 1 and shape[0] <= _MAX_ELEMENTS and all(dtypes.component(p.dtype).bits < 64 for p in found)


def _together(parts: Sequence[PointwiseStep]) -> LaunchStep:
    given = [leaves(part.values) for part in parts]
    inputs = Inputs.of([leaf for own in given for leaf in own])
    targets = [place for part in parts for place, _ in part.outputs]
    recipes = tuple((Recipe.of(part.values, own), len(own)) for part, own in zip(parts, given))
    tokens = [Constant(recipes), Group(None, len(inputs.tokens)), *inputs.tokens]
    tokens += (Group(None, len(targets)), *(place.layout for place in targets))
    names = tuple(name for part in parts for name in part.names)
    grid = Grid((sum(math.prod(part.outputs[0][0].shape) for part in parts),), None)
    origin = Origin(kernel_name(names), _KERNEL, _ROLES, False, tokens, grid)
    slots = [*inputs.slots, *(place.slot for place in targets)]
    return LaunchStep(parts[0].device, origin, slots, inputs.numbers, frozenset(p.slot for p in targets), names)


def fused_horizontally(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps in fewer launches. Small ones wait until a later step depends on them, or they fill a launch."""
    waiting: list[PointwiseStep] = []
    reads, writes, tensors, parameters = set[Slot](), set[Slot](), 0, 0
    for step in (*steps, None):
        small = isinstance(step, PointwiseStep) and _is_small(step)
        own = (
            (len(step.loads) + len(step.outputs), len(leaves(step.values)))
            if isinstance(step, PointwiseStep) and small
            else (0, 0)
        )
        room = min(_MAX_TENSORS, waiting[0].device.properties.max_buffers) if waiting else 0
        full = tensors + own[0] > room or parameters + 2 * own[0] + own[1] > _MAX_PARAMETERS
        plain = isinstance(step, PointwiseStep | LaunchStep) and (not waiting or step.device is waiting[0].device)
        if waiting and (not step or not plain or full or step.writes & (reads | writes) or step.reads & writes):
            yield waiting[0] if len(waiting) == 1 else _together(waiting)
            waiting, reads, writes, tensors, parameters = [], set(), set(), 0, 0
        if isinstance(step, PointwiseStep) and small:
            waiting.append(step)
            reads, writes = reads | step.reads, writes | step.writes
            tensors, parameters = tensors + own[0], parameters + 2 * own[0] + own[1]
        elif step:
            yield step
