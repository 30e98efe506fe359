"""Runs a function of scalars over broadcast tensors, as one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import attrs

from ext import dtypes
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.cache import Memo
from ext.compiler import Node, Properties, build, opcodes, walk
from ext.compiler.arguments import View
from ext.compiler.ir import Block, runs_once
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dispatch.watching import Watcher, around, capturing, watchers
from ext.dtypes import DType
from ext.errors import CompileError, DTypeError, KindMismatch, ShapeError
from ext.lang import launching, traversal
from ext.lang.frontend import flow, mathematics, statements, values
from ext.lang.frontend.context import compiling
from ext.lang.frontend.functions import Builtin, Func
from ext.lang.frontend.guards import Guards
from ext.lang.frontend.values import Complex
from ext.lang.launching import LaunchPlan, Origin
from ext.lang.parameters import ANY_INPUT, Arguments, Constant, Group, Role
from ext.lang.specialise import Declarations, real_dtype

_COSTLY = opcodes.MATHS_UNARY | opcodes.MATHS_BINARY | {"loop"}


def broadcast_shapes(subject: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The shape that all of these broadcast to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if extent != 1:
                if result[axis] not in (1, extent):
                    raise ShapeError(f"{subject}: shapes {' and '.join(map(str, shapes))} do not broadcast")
                result[axis] = extent
    return tuple(result)


def broadcast_strides(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A layout's strides when it is broadcast to a shape."""
    own = (stride if extent > 1 else 0 for extent, stride in zip(layout.shape, layout.strides))
    return (*(0,) * (len(shape) - len(layout.shape)), *own)


def _collapsed(layouts: Sequence[Layout], shape: tuple[int, ...]) -> list[Layout]:
    """Broadcast the layouts, sort their axes by the last layout's strides, and merge the axes that all can merge."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    given = zip(shape, zip(*(broadcast_strides(layout, shape) for layout in layouts)))
    for extent, strides in sorted(given, key=lambda axis: -abs(axis[1][-1])):
        if axes and all(outer == inner * extent for outer, inner in zip(axes[-1][1], strides)):
            axes[-1] = (axes[-1][0] * extent, strides)
        elif extent != 1:
            axes.append((extent, strides))
    extents, columns = zip(*axes or [(1, (1,) * len(layouts))])
    return [Layout.of(extents, each.dtype, strides, each.offset) for each, strides in zip(layouts, zip(*columns))]


@attrs.frozen(eq=False, slots=False)
class TracedFunction:
    """A function's IR on scalars. `inputs` holds each argument's nodes, and `results` a number for each result."""

    inputs: list[list[Node]]
    body: Block
    results: list[Any]
    several: bool
    dtypes: list[DType]
    guards: Guards

    @cached_property
    def loops(self) -> bool:
        """Whether it has a loop that may iterate more than once."""
        return any(node.op == "loop" and not runs_once(node) for node in walk(self.body))

    @cached_property
    def lanewise(self) -> bool:
        """Whether it is pure arithmetic, which works on vectors unchanged."""
        return all(node.op in opcodes.LANEWISE for node in self.body)

    @cached_property
    def suits_tiles(self) -> bool:
        """Whether it has only real arithmetic and branches, so that it works on tiles."""
        plain = opcodes.LANEWISE | {"if", "var", "get", "set", "loop", "break"}
        real = not any(isinstance(each, Complex) for each in self.results)
        return real and not self.loops and all(node.op in plain and node.width == 1 for node in walk(self.body))

    @cached_property
    def copies(self) -> bool:
        """Whether it only casts. A cast gives the same bits in any kernel."""
        return all(node.op == "cast" for node in self.body)

    @cached_property
    def multiplies(self) -> bool:
        """Whether a result may come from a float multiplication, as most maths functions' results do."""
        return any(node.op in _COSTLY or node.op in ("mul", "div") for node in walk(self.body) if node.dtype.is_float)

    @cached_property
    def is_reproducible(self) -> bool:
        """Whether it gives the same bits in any kernel, with nothing that a compiler may contract or approximate."""
        floats = {node.op for node in walk(self.body) if node.dtype.is_float}
        return not (floats & {*_COSTLY, "div"} or ("mul" in floats and floats & {"add", "sub"}))

    @cached_property
    def compares(self) -> bool:
        """Whether it tests two non-constant floats for equality."""
        tests = (node.args for node in walk(self.body) if node.op in ("eq", "ne", "le"))
        return any(a is not b and a.dtype.is_float and "const" not in (a.op, b.op) for a, b in tests)

    @cached_property
    def weight(self) -> int:
        """An estimate of its instruction count."""
        return sum(20 if node.op in _COSTLY else 1 for node in walk(self.body))


class _Prepared(NamedTuple):
    plan: LaunchPlan
    layouts: list[Layout]
    several: bool


class Pointwise:
    """A function from numbers to a number, or to a tuple of them."""

    def __init__(self, name: str, function: Func | Builtin, roles: Sequence[Role]) -> None:
        self.name = name
        self.function = function
        self.roles = roles
        #: The guards of the latest call.
        self.guards = Guards()
        self._traces: Memo[tuple[Any, ...], TracedFunction] = Memo(256)

    def __call__(self, *args: Any) -> Any:
        """The results, in new tensors of the broadcast shape."""
        arguments = self.flatten(args)
        device, storages = arguments.device, arguments.storages
        if device is None:
            raise KindMismatch(f"{self.name}: no argument is a tensor; convert one with ext.asarray")
        if watchers and (graph := capturing()) and device.engine.compiler:
            return self._captured(graph, device, arguments, None)
        key = (self, launching.aliasing(storages), *arguments.tokens)
        prepared = device._plans.get(key)
        if prepared is None or not prepared.plan.guards.hold():
            prepared = device._plans.put(key, self._prepare(device, arguments, None))
        plan, layouts, several = prepared
        self.guards = plan.guards
        results = [memory.allocate(device, layout) for layout in layouts]
        for result in results:
            storages.append(result._storage)
        launching.run(device, plan, storages, arguments.numbers)
        return tuple(results) if several else results[0]

    def into(self, out: DispatchTensor, *args: Any) -> None:
        """Write the one result to `out`, whose shape the arguments broadcast to."""
        arguments, device = self.flatten(args), out.device
        if watchers and (graph := capturing()) and device.engine.compiler and not out._layout.overlaps_itself:
            self._captured(graph, device, arguments, out)
            return
        arguments.storages.append(out._storage)
        key = (self, launching.aliasing(arguments.storages), out._layout, None, *arguments.tokens)
        prepared = device._plans.get(key)
        if prepared is None or not prepared.plan.guards.hold():
            prepared = device._plans.put(key, self._prepare(device, arguments, out._layout))
        launching.run(device, prepared.plan, arguments.storages, arguments.numbers)

    def fills(self, out: DispatchTensor, *args: Any) -> bool:
        """Whether the one result has the shape and the dtype of `out`."""
        tokens = self.flatten(args).tokens
        shape = broadcast_shapes(self.name, [token.shape for token in tokens if isinstance(token, Layout)])
        return shape == out.shape and self.trace(out.device.properties, tokens).dtypes == [out.dtype]

    def _captured(self, graph: Watcher, device: Device, arguments: Arguments, out: DispatchTensor | None) -> Any:
        """Hand the launch to a tracer. It is compiled only if it is not fused."""
        target = None if out is None else out._layout
        found = device._plans.get(key := (self, "captured", target, *arguments.tokens))
        if found is None or not found[0].hold():
            launch = around("compiling", partial(self.as_launch, arguments, target, device.properties))
            scalar = around("compiling", launch[0].scalar)
            found = device._plans.put(key, (scalar[0].guards, launch[0]._replace(scalar=lambda: scalar), *launch[1:]))
        self.guards, origin, layouts, several = found
        results = [memory.allocate(device, layout) for layout in layouts] if out is None else [out]
        if results[0].size:
            for result in results:
                result._storage.version += 1
            storages = [*arguments.storages, *(result._storage for result in results)]
            graph.capture_launch(device, origin, None, storages, arguments.numbers)
        return tuple(results) if several else results[0]

    def flatten(self, args: Sequence[Any]) -> Arguments:
        """Check and flatten the function's arguments."""
        arguments = Arguments(self.name)
        arguments.add(self.roles, args)
        return arguments

    def trace(self, properties: Properties, tokens: Sequence[Any], real: DType | None = None) -> TracedFunction:
        """Compile the function on one element of each argument. That also gives the results' dtypes."""
        classes = tuple(token.dtype if isinstance(token, Layout) else token for token in tokens)
        real = real or real_dtype(classes)
        traced = self._traces.get((properties, classes, real))
        if traced is not None and traced.guards.hold():
            return traced
        context = statements.new_context(properties, dtypes.int32, real)
        with compiling(context) as block:
            elements, inputs = map(list, zip(*map(_element, tokens)))
            try:
                result = statements.call(self.function, elements, {})
            except CompileError as problem:
                if problem.trace or isinstance(self.function, Func):
                    raise
                raise DTypeError(f"{self.name}: {problem.message}") from None  # a built-in op has no line to show
            several = type(result) is tuple
            results = list(result) if several else [result]
            if not results or not all(map(_is_scalar, results)):
                raise CompileError(
                    f"{self.name} must return a number or a tuple of numbers, not {values.describe(result)}"
                )
            found = [values.dtype_of(each) for each in results]
            found = found if context.asked_for_float32 else [_result_dtype(dtype, tokens) for dtype in found]
            results = [values.cast(each, dtypes.widened(dtype)) for each, dtype in zip(results, found)]
            traced = TracedFunction(inputs, flow.structured(block), results, several, found, context.guards)
        return self._traces.put((properties, classes, real), traced)

    def as_launch(
        self, arguments: Arguments, out: Layout | None, properties: Properties
    ) -> tuple[Origin, list[Layout], bool]:
        """The launch that fills `out` or new tensors, the outputs' layouts, and whether they form a tuple."""
        tokens = arguments.tokens
        inputs = [token for token in tokens if isinstance(token, Layout)]
        shape = broadcast_shapes(self.name, [layout.shape for layout in [*inputs, *filter(None, [out])]])
        if out is not None and shape != out.shape:
            raise ShapeError(f"{self.name}: shape {shape} does not fit a target of shape {out.shape}")
        traced = self.trace(properties, tokens)
        outputs = [out] if out is not None else [Layout.of(shape, dtype) for dtype in traced.dtypes]
        origin = origin_of(self.name, self.function, tokens, outputs, traced.loops, properties)

        def scalar() -> tuple[TracedFunction, Sequence[Any], Sequence[Layout]]:
            """As in `specialise`, weak floats are float64 if any argument is, or if the function casts to float64."""
            double = any(node.dtype is dtypes.float64 for node in walk(traced.body))
            exact = self.trace(properties, tokens, dtypes.float64 if double else real_dtype([*tokens, *outputs]))
            return exact, origin.tokens[3 : 3 + len(tokens)], origin.tokens[-len(outputs) :]

        return origin._replace(scalar=scalar), outputs, traced.several

    def _prepare(self, device: Device, arguments: Arguments, out: Layout | None) -> _Prepared:
        origin, outputs, several = self.as_launch(arguments, out, device.properties)
        storages = arguments.storages + [Storage(None) for _ in outputs if out is None]
        return _Prepared(launching.plan(device, origin, storages), outputs, several)


def origin_of(
    name: str, function: Any, inputs: Sequence[Any], outputs: Sequence[Layout], loops: bool, properties: Properties
) -> Origin:
    """The launch of a function of scalars on some tokens, whose layouts broadcast to those of the outputs."""
    merged = _collapsed([*(token for token in inputs if isinstance(token, Layout)), *outputs], outputs[0].shape)
    merged, way, grid = traversal.chosen(merged, len(outputs), loops, properties)
    views = iter(merged)
    tokens = [Constant(function), Constant(tuple(way)), Group(None, len(inputs))]
    tokens += [next(views) if isinstance(token, Layout) else token for token in inputs]
    tokens += [Group(None, len(outputs)), *views]
    return Origin(name, _MAP, _MAP_ROLES, way.is_ragged, tokens, grid)


def _element(token: Any) -> tuple[Any, list[Node]]:
    if not isinstance(token, Layout):
        declarations = Declarations([token])
        return declarations.next(ANY_INPUT), declarations.numbers
    dtype = dtypes.widened(dtypes.component(token.dtype))
    parts = [Node("scalar", dtype, attr=1) for _ in range(1 + token.dtype.is_complex)]
    return Complex(*parts) if token.dtype.is_complex else parts[0], parts


def _is_scalar(value: Any) -> bool:
    parts = value if isinstance(value, Complex) else (value,)
    return all(map(values.is_real, parts)) and values.common(parts).width == 1


def _result_dtype(computed: DType, tokens: Sequence[Any]) -> DType:
    """Floats under 32 bits are computed in float32, and a float32 result is cast back to their dtype."""
    found = {
        token.dtype if isinstance(token, Layout) else token for token in tokens if isinstance(token, Layout | DType)
    }
    floats = {dtypes.component(dtype) for dtype in found if dtype.is_float or dtype.is_complex}
    only = floats.pop() if len(floats) == 1 else computed
    return only if computed is dtypes.float32 and only.is_narrow_float else computed


def lane_of(value: Any, k: int) -> Any:
    """One lane of a real or complex vector; any other value as it is."""
    if isinstance(value, Complex):
        return Complex(*(lane_of(part, k) for part in value))
    return build.lane(value, k) if isinstance(value, Node) else value


@Builtin
def _apply(function: Any, given: tuple[Any, ...], inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
    way = traversal.Traversal(*given)
    width, default = way.width, 0 if way.is_ragged else None
    if way.shifted:
        every = tuple(traversal.unmasked(way, (*inputs, *outputs)))
        inputs, outputs = every[: len(inputs)], every[len(inputs) :]

    def compute(index: tuple[Node, ...], loaded: list[Any]) -> None:
        results = [statements.call(function, [lane_of(value, k) for value in loaded], {}) for k in range(width)]
        for position, out in enumerate(outputs):
            lanes = [values.cast(each[position] if type(each) is tuple else each, out.dtype) for each in results]
            out.store(index, mathematics.vector(*lanes), intended=way.is_ragged)

    if way.transposed:
        traversal.in_tiles(way, inputs, compute)
        return
    # All loads come first, so that they are in flight together.
    places = way.places(outputs[0].shape)
    loads = [[each.load(at, width, default) if isinstance(each, View) else each for each in inputs] for at in places]
    for index, loaded in zip(places, loads):
        compute(index, loaded)


def _map(function: Any, way: Any, inputs: Any, outputs: Any) -> None:
    _apply(function, way, inputs, outputs)


_MAP = Func(_map)
_MAP_ROLES = (
    Role("function", const=(object,)),
    Role("way", const=(object,)),
    Role("inputs", items=ANY_INPUT),
    Role("outputs", items=Role("the target", "out")),
)
