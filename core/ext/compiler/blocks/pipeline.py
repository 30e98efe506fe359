"""The passes from a traced block kernel to thread IR, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ext.compiler.blocks.analysis import Analysis
from ext.compiler.blocks.chunks import cut_axes
from ext.compiler.blocks.cpu.lowering import CpuLowering
from ext.compiler.blocks.gpu.lowering import GpuLowering
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.ir import Dim, Program, Schedule
from ext.compiler.blocks.lowering import BlockLowering
from ext.compiler.blocks.products import choose_products
from ext.compiler.blocks.schedule import Choice, Scheduler
from ext.compiler.blocks.simplify import simplify, use_fast_maths
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.blocks.variables import merge_variables
from ext.compiler.ir import Block, Kernel, Node, Trace
from ext.compiler.passes.simplify import without_dead_code
from ext.compiler.properties import Properties
from ext.errors import ResourceLimit


class Lowered(NamedTuple):
    """A kernel, and the choices behind it."""

    kernel: Kernel
    choice: Choice
    #: The start, the stop and the step of each axis of the grid.
    grid: tuple[tuple[Node, Node, int], ...]
    notes: tuple[tuple[Trace, str], ...]


def prepare(program: Program, schedule: Schedule, properties: Properties) -> Analysis:
    """The passes that come before the schedule."""
    program = merge_variables(simplify(program))
    if properties.kind == "gpu":
        program = use_fast_maths(program)
    return Analysis(choose_products(program, dict(schedule.sizes), properties))


def lower(
    program: Program,
    schedule: Schedule,
    properties: Properties,
    facts: Facts,
    buffers: Sequence[Node],
    scalars: Sequence[Node],
    prologue: Block,
) -> Lowered:
    """Lower with the best choice that fits the device. The kernel's last scalar is the number of groups.

    `prologue` computes the scalars that views use in their own accesses.
    """
    analysis, refusal = prepare(program, schedule, properties), None
    for choice in Scheduler(analysis, schedule, properties):
        chunks: dict[Dim, int] = {dim: size for dim, size in choice.steps.items() if dim.extent}
        own = Analysis(cut_axes(analysis.program, chunks)) if chunks else analysis
        tiling, persistent = Tiling(own, choice.steps), choice.persistent
        if persistent and chunks:
            continue
        if properties.kind == "cpu":
            lowering: BlockLowering = CpuLowering(tiling, properties, facts)
        else:
            lowering = GpuLowering(tiling, properties, facts, choice.threads, choice.stages, None, persistent)
        body, groups = [*prologue, *lowering.run()], lowering.groups
        if choice.resident > 1 and "resident" in properties.intrinsics:
            body.insert(0, Node("resident", attr=choice.resident))
        kernel = Kernel(
            program.name, tuple(buffers), (*scalars, groups), (groups,), (choice.threads,), program.index, body
        )
        kernel = attrs.evolve(kernel, body=without_dead_code(body))
        refusal = _over_limits(kernel, properties)
        if refusal is None:
            grid = tuple((*own.bounds[dim], tiling.step(dim)) for dim in own.program.grid.attr)
            return Lowered(kernel, choice, grid, tuple(lowering.notes))
    assert refusal
    raise refusal


def _over_limits(kernel: Kernel, properties: Properties) -> ResourceLimit | None:
    for space, limit in (("shared", properties.max_shared_bytes), ("local", properties.max_local_bytes)):
        if (needed := kernel.array_bytes(space)) > limit:
            return ResourceLimit.over(kernel.name, f"bytes of {space} memory", needed, limit)
    return None
