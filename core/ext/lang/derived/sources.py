"""The IR from which kernels are derived, and the launches of those kernels.

A derived kernel's arguments are, in order: its source's numbers, the extents of the tensors that it does not take, a
chunk's offset, and dense tensors. It is specialised by copying its IR onto those arguments, so it can be a source in
turn.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import attrs

from ext import dtypes
from ext.compiler import Node, Properties, build, opcodes, walk
from ext.compiler.arguments import View
from ext.compiler.blocks.host import Facts, Host
from ext.compiler.blocks.ir import ACCESSES, ONE, WRITES, Dim, Schedule
from ext.compiler.derivatives.control import Copier, with_zeros
from ext.compiler.derivatives.memories import Temp, Tensors
from ext.compiler.derivatives.slabs import GRAIN
from ext.compiler.ir import Block
from ext.dispatch.tensor import DispatchTensor
from ext.dispatch.watching import around
from ext.errors import ResourceLimit, Unsupported
from ext.lang import launching
from ext.lang.blocks.specialise import Blocks, TracedBlock, check_fits
from ext.lang.derived.calls import KernelCall
from ext.lang.frontend.context import Context, compiling, current
from ext.lang.frontend.values import Weak, retuple
from ext.lang.frontend.views import Array
from ext.lang.launching import Grid, Origin
from ext.lang.parameters import NARROW_LIMIT, Group, Role
from ext.lang.specialise import Declarations, Emitted, Request, trace_threads

_MOST_VARIANTS = 16
_WIDE = Group(None, 0, wide=True)


@attrs.frozen(eq=False)
class Source:
    """One trace of a launch, in which no two tensors share a buffer."""

    origin: Origin
    body: Block
    context: Context
    declarations: Declarations
    tensors: Tensors
    facts: Facts
    #: None for a thread kernel.
    trace: TracedBlock | None
    #: A parameter of derived kernels only: the start of the current slab of the backward pass.
    offset: Node

    @classmethod
    def of(cls, call: KernelCall, request: Request, sizes: Sequence[int], properties: Properties) -> Source:
        """Run the front end."""
        origin, trace, facts = call.origin, None, Facts(Host({}))
        if isinstance(origin.blocks, Blocks):
            trace = origin.blocks.trace(origin, request, sizes, properties)
            body, context, declarations, facts = trace.program.body, trace.context, trace.declarations, trace.facts
        else:
            kernel, context, declarations = trace_threads(request, origin.roles, properties, origin.subject)
            body = kernel.body
        tensors = Tensors(declarations.arrays, call.written())
        offset = Node("scalar", context.index, attr=GRAIN)
        source = cls(origin, body, context, declarations, tensors, facts, trace, offset)
        facts.host = source.host(call, sizes)
        return source

    def host(self, call: KernelCall, sizes: Sequence[int]) -> Host:
        """An evaluator of its scalars, for one launch."""
        scalars = (self.offset, *self.declarations.numbers, *self.declarations.sizes, *self.context.extents)
        values = zip(scalars, (0, *call.numbers, *sizes, *call.origin.grid.extents))
        return Host({scalar: value for scalar, value in values if scalar.dtype.is_integer})


class Derivative(Protocol):
    """Anything that is derived from a source."""

    @property
    def source(self) -> Source: ...


D = TypeVar("D", bound=Derivative)


def derived(
    call: KernelCall, how: Any, make: Callable[[Source], D], properties: Properties | None = None, wide: bool = False
) -> tuple[D, Host]:
    """Apply `make` to a launch's IR, cached under `how`. Returns the result, and an evaluator of the IR's scalars.

    Given `properties`, the result is for that target, and is not cached. With `wide`, it has 64-bit indices.
    """
    origin, device = call.origin, call.device.root
    if properties is None and device.engine.compiler is None:
        raise Unsupported(f"{origin.subject}: {device.backend} has no compiler, so it runs ops but no kernels")
    request, sizes = launching.request_for(origin, range(len(call.tensors)))
    request = request._replace(index_dtype=dtypes.int64) if wide else request
    key: Any = ("derived", how, request, origin.blocks and origin.blocks.schedule)
    known: list[D] = [] if properties else device.engine.cache.get("kernels", key, list) or []
    known = [each for each in known if each.source.context.guards.hold()]
    found = next((each for each in known if each.source.facts.hold(each.source.host(call, sizes))), None)
    if found is None:

        def made() -> D:
            source = Source.of(call, request, sizes, properties or device.properties)
            with compiling(source.context):
                return make(source)

        found = around("compiling", made)
        if properties is None:
            device.engine.cache.put("kernels", key, [found, *known[: _MOST_VARIANTS - 1]])
    host = found.source.host(call, sizes)
    if found.source.trace:
        check_fits(found.source.trace.program, host)
    return found, host


class Binder(Copier):
    """Copies a source's IR onto the arguments of a derived kernel."""

    def __init__(self, source: Source, declarations: Declarations) -> None:
        super().__init__(zip(source.declarations.numbers, declarations.numbers))
        self._source, self._declarations = source, declarations
        self._views: dict[tuple[Any, ...], Array] = {}

    def bind(self, old: Array | Temp, new: Array) -> None:
        """Substitute an array for one of the source's arrays, or for a scratch tensor."""
        self[old] = self._views[(old,) if isinstance(old, Temp) else old.node.args] = new
        if isinstance(old, Array):
            self.update(pair for pair in zip(old.node.args, new.node.args) if pair[0].op != "const")

    def bind_operands(self, block: Block) -> None:
        """Rebuild each quantized tensor and operand that a block kernel's code uses."""
        for node in walk(block):
            if node.op in ACCESSES and not isinstance(view := getattr(node.attr, "view", None), Temp | None):
                self[view] = self._rebuilt(view)

    def _rebuilt(self, value: Any) -> Any:
        if id(value) in self._source.declarations.bound and value not in self:
            _, key, parts, numbers = self._source.declarations.bound[id(value)]
            self[value] = self._declarations.bind(key, self._rebuilt(parts), self._rebuilt(numbers))
        if isinstance(value, tuple):
            return retuple(value, list(map(self._rebuilt, value)))
        if isinstance(value, Weak):
            return Weak(self[value.node])
        return self[value] if isinstance(value, View | Node) else value

    def __missing__(self, old: Any) -> Any:
        if isinstance(old, Dim) and old.extent and old is not ONE:
            with build.into([]):
                self[old] = attrs.evolve(old, extent=self._again(old.extent))
        elif isinstance(old, Node) and old.op == "view":
            array = self._views.get((old.args[0].attr,) if old.args[0].op == "temp" else old.args)
            args = array.node.args if array else tuple(self[arg] for arg in old.args)
            self[old] = Node("view", old.dtype, args=args, attr=old.attr)
        elif isinstance(old, Node) and old.op in opcodes.LANEWISE:
            return self._again(old)
        return self.get(old, old)

    def _again(self, scalar: Node) -> Node:
        """Emit an expression of the launch's parameters."""
        if scalar.op in opcodes.LEAVES:
            found: Node = self[scalar]
            return found
        return build.emit(scalar.op, *map(self._again, scalar.args), dtype=scalar.dtype)


class Rewritten(Emitted):
    """A derived kernel. Each of its `operands` is a position among the source's tensors, or a scratch tensor.

    It writes the operands in `written`. A subclass may take other arrays, and edit the copied IR.
    """

    def __init__(
        self, source: Source, name: str, body: Block, operands: Sequence[int | Temp], written: Collection[int | Temp]
    ) -> None:
        super().__init__(source.origin.function)
        self.source, self.body, self.operands, self.written = source, body, operands, written
        self.subject, index = f"{source.origin.subject}.{name}", source.context.index
        arrays = source.declarations.arrays
        self._absent = [(k, axis) for k, x in enumerate(arrays) if k not in operands for axis in range(len(x.shape))]
        #: The source's scalars that it takes as numbers, after the source's own.
        self._extra = [*(arrays[k].shape[axis] for k, axis in self._absent), source.offset]
        numbers = [scalar.dtype for scalar in (*source.declarations.numbers, *self._extra)]
        self._tokens = [*numbers, *[_WIDE] * (index is dtypes.int64)]
        self._roles = [Role(f"number {k}") for k in range(len(self._tokens))]
        self._roles += (Role(f"tensor {k}", "inout" if each in written else "in") for k, each in enumerate(operands))

    @classmethod
    def of(cls, source: Source, name: str, body: Block) -> Rewritten:
        """A kernel for some code, which takes only the tensors that the code accesses."""
        tensors, written = source.tensors, set[int | Temp]()
        used: dict[int | Temp, None] = dict.fromkeys(sorted(tensors.used_by(body)))
        for node in walk(body):
            views = (tensors.behind(arg) for arg in node.args if arg.op == "view")
            for memory in (tensors.of(node), *views) if node.op in ACCESSES else views:
                own = memory if isinstance(memory, frozenset) else [] if isinstance(memory, Node) else [memory]
                used |= dict.fromkeys(own)
                written.update(own if node.op in WRITES else ())
        return cls(source, name, body, list(used), written)

    def call(
        self,
        tensors: Sequence[DispatchTensor],
        numbers: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        grid: Grid,
        schedule: Schedule | None = None,
        offset: int = 0,
    ) -> KernelCall:
        """Its launch on its operands, given the numbers and shapes of the source's launch."""
        numbers = [*numbers, *(shapes[k][axis] for k, axis in self._absent), offset]
        blocks = Blocks(schedule or Schedule(), tuple(numbers)) if self.source.trace else None
        tokens = [*self._tokens, *(tensor._layout for tensor in tensors)]
        origin = Origin(self.subject, self, self._roles, True, tokens, grid, blocks=blocks)
        return KernelCall(origin, tensors, numbers)

    def prepare(self, declarations: Declarations) -> Callable[[], Block]:
        source, context = self.source, current()
        if context.index is not source.context.index:
            raise ResourceLimit(f"{self.subject} needs scratch memory of over {NARROW_LIMIT} elements")
        context.guards.extend(source.context.guards)
        binder, arrays = Binder(source, declarations), self.substitutes(declarations.arrays)
        binder.update(zip(reversed(source.context.extents), reversed(context.extents)))
        for old, number in zip(self._extra, declarations.numbers[len(source.declarations.numbers) :]):
            binder[old], number.attr = number, old.attr
        for operand, array in arrays.items():
            binder.bind(operand if isinstance(operand, Temp) else source.declarations.arrays[operand], array)
        binder.bind_operands(self.body)

        def emit() -> Block:
            with build.into([]) as body:
                binder.emit(self.body)
            return with_zeros(self.finished(body, arrays, declarations.arrays))

        return emit

    def substitutes(self, arrays: Sequence[Array]) -> Mapping[int | Temp, Array]:
        """Map each of the source's arrays and scratch tensors to one of this kernel's own arrays."""
        return dict(zip(self.operands, arrays))

    def finished(self, body: Block, substitutes: Mapping[int | Temp, Array], arrays: Sequence[Array]) -> Block:
        """The kernel's final body, given the copied IR."""
        return body
