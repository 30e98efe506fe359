"""Specialises a block kernel for its arguments' classes and sizes, and computes the grid of each launch."""

from __future__ import annotations

import ast
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs

from ext import debug, dtypes
from ext.compiler import Kernel, Node, Properties, walk
from ext.compiler.blocks import ir, pipeline
from ext.compiler.blocks.host import Facts, Host
from ext.compiler.blocks.ir import Fit, Program, Schedule
from ext.compiler.blocks.listing import listing
from ext.compiler.blocks.schedule import Choice, Scheduler, subgroup_width
from ext.compiler.ir import Block
from ext.dtypes import DType
from ext.errors import CompileError, InvalidArgument, ResourceLimit, ShapeError, show_lines
from ext.lang.blocks.tensors import Tensor, wrapped
from ext.lang.blocks.tracer import BlockTracer
from ext.lang.frontend import flow, statements
from ext.lang.frontend.context import Context, compiling
from ext.lang.frontend.functions import Func
from ext.lang.launching import Grid, Origin, Variant
from ext.lang.parameters import NARROW_LIMIT
from ext.lang.specialise import Declarations, Emitted, Request, real_dtype

_BLOCKS_PER_SM = 4  # the grid's size for each SM, when the host cannot compute the number of blocks


class PythonBody(NamedTuple):
    """The attr of a `python` instruction: what the interpreter needs to run a block kernel as Python."""

    function: Func
    arguments: Mapping[str, Any]
    real: DType
    #: The tile size for each call site of `kl.tiles`.
    sizes: Mapping[Hashable, int]
    by_element: frozenset[Func]


class TracedBlock(NamedTuple):
    """A block kernel's IR for one launch, with the front end's state."""

    program: Program
    context: Context
    declarations: Declarations
    #: The code that builds the arguments.
    prologue: Block
    arguments: dict[str, Any]
    tracer: BlockTracer
    facts: Facts

    @property
    def scalars(self) -> tuple[Node, ...]:
        """The launch's numbers, then its tensors' scalars."""
        return (*self.declarations.numbers, *self.declarations.sizes)


def _host(declarations: Declarations, numbers: Sequence[Any], sizes: Sequence[int]) -> Host:
    pairs = zip((*declarations.numbers, *declarations.sizes), (*numbers, *sizes))
    return Host({scalar: value for scalar, value in pairs if scalar.dtype.is_integer})


@attrs.frozen
class Blocks:
    """See `launching.Blocks`."""

    schedule: Schedule
    numbers: tuple[Any, ...]

    def trace(self, origin: Origin, request: Request, sizes: Sequence[int], properties: Properties) -> TracedBlock:
        """Run the front end."""
        found = self._trace(origin, request, sizes, properties, real_dtype(request.classes))
        if found.context.real is dtypes.float32 and any(n.dtype is dtypes.float64 for n in walk(found.program.body)):
            found = self._trace(origin, request, sizes, properties, dtypes.float64)  # the kernel casts to float64
        if isinstance(origin.function, Emitted):
            return found
        loops = (node.target for node in ast.walk(origin.function.tree) if isinstance(node, ast.For))
        written = {name.id for target in loops for name in ast.walk(target) if isinstance(name, ast.Name)}
        cut = {dim.name for dim in found.tracer.dims if dim.site}
        for name, _ in self.schedule.sizes:
            if name not in cut | written - {dim.name for dim in found.tracer.dims}:
                raise InvalidArgument(
                    f"{origin.subject}: the schedule gives a size to {name!r}, which is not the variable of a kl.tiles "
                    f"loop; it has {', '.join(sorted(cut)) or 'none'}"
                )
        return found

    def _trace(
        self, origin: Origin, request: Request, sizes: Sequence[int], properties: Properties, real: DType
    ) -> TracedBlock:
        function, declarations = origin.function, Declarations(request.classes)
        if isinstance(function, Emitted):  # it has no Python to run
            properties = attrs.evolve(properties, intrinsics=properties.intrinsics - {"python"})
        context = statements.new_context(properties, request.index_dtype, real)
        where = ((function.function.__code__.co_filename, function.tree.lineno),)
        with compiling(context) as block:
            arguments = {role.name: declarations.next(role) for role in origin.roles}
            emit = function.prepare(declarations) if isinstance(function, Emitted) else None
            prologue, facts = list(block), Facts(_host(declarations, self.numbers, sizes))
            if emit:
                program = Program(origin.subject, [*prologue, *emit()], context.index)
                return TracedBlock(program, context, declarations, prologue, arguments, BlockTracer(facts), facts)
            context.level = tracer = BlockTracer(facts)
            given = [wrapped(value, name, partial(Tensor, tracer)) for name, value in arguments.items()]
            if statements.inline_in_order(function, given) is not None:
                raise CompileError(
                    f"{origin.subject} returns a value; a kernel writes its results to kl.Out parameters", where
                )
            body = _with_one_grid(flow.structured(block))
        context.level = None
        fits = dict.fromkeys(fit for access in _unconditional(body) for fit in tracer.fits.get(access, ()))
        program = Program(origin.subject, body, context.index, tuple(fits))
        return TracedBlock(program, context, declarations, prologue, arguments, tracer, facts)

    def lower(self, trace: TracedBlock) -> pipeline.Lowered:
        """Run the passes. Views emit their own accesses, so these need the front end's context."""
        with compiling(trace.context):
            buffers = tuple(trace.declarations.buffers.values())
            return pipeline.lower(
                trace.program,
                self.schedule,
                trace.context.properties,
                trace.facts,
                buffers,
                trace.scalars,
                trace.prologue,
            )

    def start(self, trace: TracedBlock) -> Choice:
        """The first schedule that lowering would try."""
        with compiling(trace.context):
            properties = trace.context.properties
            return Scheduler(
                pipeline.prepare(trace.program, self.schedule, properties), self.schedule, properties
            ).start()

    def specialise(self, origin: Origin, request: Request, sizes: Sequence[int], properties: Properties) -> Variant:
        """See `launching.Blocks`."""
        trace = self.trace(origin, request, sizes, properties)
        if debug.level >= debug.IR:
            debug.log(f"block IR of {origin.subject}:\n{listing(trace.program, trace.arguments)}")
        check_fits(trace.program, trace.facts.host)
        if "python" in trace.context.properties.intrinsics:
            return Variant(self._as_python(origin, trace), trace.context.guards, _grid_function(trace, (), (1,)))
        lowered = self.lower(trace)
        choice = lowered.choice
        most = choice.resident * properties.compute_units if choice.persistent else None
        return Variant(
            lowered.kernel, trace.context.guards, _grid_function(trace, lowered.grid, (choice.threads,), most)
        )

    def explain(self, origin: Origin, request: Request, sizes: Sequence[int], properties: Properties) -> list[str]:
        """The lines of `BlockKernel.explain`."""
        trace = self.trace(origin, request, sizes, properties)
        if "python" in trace.context.properties.intrinsics:
            steps, lines = self.start(trace).steps, ["it runs as Python, one block after another, with no tensor cores"]
        else:
            kernel, (steps, threads, stages, _, persistent), _, notes = self.lower(trace)
            subgroups, shared = threads // subgroup_width(properties), kernel.array_bytes("shared")
            lines = [f"subgroups={subgroups} ({threads} threads); stages={stages}; {shared} bytes of shared memory"]
            lines += ["persistent groups, which start a block's copies during the last one's epilogue"] * persistent
            if properties.kind == "cpu":
                lines = [f"one thread a block; no stages; {shared} bytes of scratch memory"]
            lines += (f"{os.path.basename(at[-1][0])}:{at[-1][1]}: {text}" if at else text for at, text in notes)
        dims = trace.program.dims()
        tiles = [f"{dim}={steps.get(dim) or dim.size}" for dim in dims if dim.site and (dim in steps or dim.size)]
        tiles += (f"a whole axis of {dim} in chunks of {steps[dim]}" for dim in dims if dim.extent and dim in steps)
        return [f"tiles: {', '.join(dict.fromkeys(tiles)) or 'whole axes only'}", *lines]

    def neighbours(
        self, origin: Origin, request: Request, sizes: Sequence[int], properties: Properties
    ) -> list[dict[str, int]]:
        """Candidates for autotuning, as arguments of `BlockKernel.schedule`. The first is the default."""
        if "python" in properties.intrinsics:
            return [{}]
        trace, fixed = self.trace(origin, request, sizes, properties), dict(self.schedule.sizes)
        steps, threads, stages, *_ = self.lower(trace).choice
        knobs = {dim.name: size for dim, size in steps.items() if dim.site and dim.name not in {*fixed, "_"}}
        found = [{**knobs, name: max(int(size * by), 1)} for name, size in knobs.items() for by in (0.5, 2)]
        found += ({name: max(int(size * by), 1) for name, size in knobs.items()} for by in (0.25, 0.5))
        if properties.kind == "gpu" and not self.schedule.subgroups:
            own = threads // subgroup_width(properties)
            found += ({**knobs, "subgroups": count} for count in (own // 2, own * 2) if count)
        if stages > 1 and not self.schedule.stages:
            found += ({**knobs, "stages": count} for count in (stages - 1, stages + 1))
        return [
            {},
            *(dict(each) for each in dict.fromkeys(tuple(each.items()) for each in found) if dict(each) != knobs),
        ]

    def _as_python(self, origin: Origin, trace: TracedBlock) -> Kernel:
        steps, given = self.start(trace).steps, dict(self.schedule.sizes)
        sizes = {dim.site: dim.size or given.get(dim.name) or steps.get(dim, 64) for dim in trace.tracer.dims}
        script = PythonBody(
            origin.function, trace.arguments, trace.context.real, sizes, frozenset(trace.tracer.by_element)
        )
        groups, buffers = Node("scalar", trace.context.index, attr=1), tuple(trace.declarations.buffers.values())
        body = [*trace.prologue, Node("python", attr=script)]
        return Kernel(origin.subject, buffers, (*trace.scalars, groups), (groups,), (1,), groups.dtype, body)


def _with_one_grid(body: Block) -> Block:
    """The body, ending in its one `grid`. Accesses before the grid that would race with a block are refused."""
    nodes = list(walk(body))
    for node in nodes:
        if (
            node.op not in ir.INSTRUCTIONS
            or node.width > 1
            or (node.op in ir.ACCESSES and not isinstance(node.attr, ir.Access))
        ):
            raise CompileError(
                "vectors, and local and shared arrays, belong to thread kernels; use tiles here", node.trace
            )
    grids = [node for node in nodes if node.op == "grid"]
    if not grids:
        return [Node("grid", attr=(), blocks=(body,))]
    if len(grids) > 1:
        raise CompileError("a block kernel has one kl.grid; launch two kernels, so that one ends first", grids[1].trace)
    if grids[0] not in body:
        raise CompileError(
            "a kl.grid cannot be inside a run-time condition or loop, nor be left by break or return; use continue",
            grids[0].trace,
        )
    inside = set(walk(grids[0].blocks[0]))
    if outside := next((node for node in nodes if node.op in ir.WRITES and node not in inside), None):
        raise CompileError("this write is outside the kl.grid, so every block would repeat it", outside.trace)
    written = (node for node in nodes[: nodes.index(grids[0])] if node.op == "load")
    targets = {node.attr.view for node in inside if node.op in ir.WRITES}
    if early := next((node for node in written if node.attr.view in targets), None):
        raise CompileError(
            "this read is before the kl.grid, so it races with other blocks' writes to the same tensor", early.trace
        )
    return body[: body.index(grids[0]) + 1]


def _unconditional(block: Block) -> Iterator[Node]:
    """The instructions that run in every iteration of their enclosing loops."""
    for node in block:
        yield node
        leaves = any(each.op == "break" for inner in node.blocks for each in walk(inner))
        if node.op in ("for", "grid") and not leaves:
            yield from _unconditional(node.blocks[0])
        elif node.op == "if" and leaves:
            return


def check_fits(program: Program, host: Host) -> None:
    """Refuse a launch in which a piece would run past its tensor's extent."""
    ends = list(map(host, program.grid.args))
    if any(None not in pair and pair[0] >= pair[1] for pair in zip(ends[::2], ends[1::2])):
        return
    fit: Fit
    for fit in program.fits:
        start, stop, extent = host(fit.start) or 0, host(fit.stop), host(fit.extent)
        if start < stop and (start < 0 or stop > extent):
            raise ShapeError(
                f"{program.name}: the piece {fit.piece} runs from {start} to {stop}, and {fit.place} has {extent} "
                f"elements; if padding is meant, use kl.load or kl.store{show_lines(fit.trace)}"
            )


def _grid_function(
    trace: TracedBlock, axes: Sequence[tuple[Node, Node, int]], group: tuple[int], most: int | None = None
) -> Callable[..., Grid | None]:
    facts, program, declarations = trace.facts, trace.program, trace.declarations
    spare = trace.context.properties.compute_units * _BLOCKS_PER_SM

    def grid_for(origin: Origin, sizes: Sequence[int]) -> Grid | None:
        assert isinstance(origin.blocks, Blocks)
        host = _host(declarations, origin.blocks.numbers, sizes)
        if not facts.hold(host):
            return None
        check_fits(program, host)
        ends = [(host(start), host(stop), step) for start, stop, step in axes]
        known = not any(None in each for each in ends)
        count = math.prod(len(range(*each)) for each in ends) if known else spare
        if count > NARROW_LIMIT and program.index is dtypes.int32:
            raise ResourceLimit.over(program.name, "blocks", count, NARROW_LIMIT)
        return Grid(
            (min(count, most or count),),
            group,
            tuple(k for k, scalar in enumerate(declarations.numbers) if scalar in host.used),
        )

    return grid_for
