"""Runs the front end on the classes of a launch's arguments, to give the IR of one specialisation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ext import dtypes
from ext.backend.layout import Layout
from ext.compiler import Kernel, Node, Properties, build, walk
from ext.compiler.arguments import Key
from ext.compiler.ir import Block
from ext.compiler.uniformity import check_convergence
from ext.dtypes import DType
from ext.errors import CompileError
from ext.lang.frontend import flow, statements, values
from ext.lang.frontend.context import Context, compiling, current
from ext.lang.frontend.functions import Func
from ext.lang.frontend.guards import Guards
from ext.lang.frontend.values import Complex, Weak
from ext.lang.frontend.views import Array
from ext.lang.parameters import Constant, Group, Negative, Role


class TensorClass(NamedTuple):
    """What compiled code may assume of a tensor. It holds no sizes."""

    dtype: DType
    #: For each axis, the stride if it is built into the code (1, or 0 on the last axis), else None.
    strides: tuple[int | None, ...]
    #: The offset and the other strides are multiples of 16 bytes.
    aligned: bool
    #: So is the last extent.
    divisible: bool
    #: Tensors with the same number share storage.
    buffer: int


def classify(layout: Layout, buffer: int) -> tuple[TensorClass, list[int]]:
    """A layout's class, and its run-time scalars: the offset, the extents, and the strides that are not compiled in."""
    dtype, shape, last = layout.dtype, layout.shape, len(layout.shape) - 1
    # The stride of an axis of length 1 never matters, so it must not cause a recompile.
    strides = [stride if n > 1 else int(axis == last) for axis, (n, stride) in enumerate(zip(shape, layout.strides))]
    fixed = tuple(s if s == 1 or (s == 0 and axis == last) else None for axis, s in enumerate(strides))
    free = [stride for stride, known in zip(strides, fixed) if known is None]
    lanes = max(16 // dtype.itemsize, 1)
    aligned = not any(number % lanes for number in (layout.offset, *free))
    halves = 2 if dtype.is_complex else 1
    found = TensorClass(dtype, fixed, aligned, bool(shape) and not shape[-1] % lanes, buffer)
    return found, [layout.offset * halves, *shape, *(stride * halves for stride in free)]


class Request(NamedTuple):
    """The compile key: everything that decides a specialisation, except the values that the kernel captures."""

    function: Func
    checked: bool
    #: The launch's tokens, with a `TensorClass` for each layout.
    classes: tuple[Any, ...]
    rank: int
    group: tuple[int, ...] | None
    index_dtype: DType


def real_dtype(classes: Sequence[Any]) -> DType:
    """The dtype of weak floats: float64 only if some argument has it."""
    found = (each.dtype if isinstance(each, TensorClass | Layout) else each for each in classes)
    double = any(dtype is dtypes.float64 or dtype is dtypes.complex128 for dtype in found)
    return dtypes.float64 if double else dtypes.float32


class Emitted(Func):
    """A kernel that was derived from another's IR. It keeps the source's Python function, but does not compile it."""

    def __init__(self, source: Func) -> None:
        self.function, self.name, self._lines = source.function, source.name, source._lines

    def prepare(self, declarations: Declarations) -> Callable[[], Block]:
        """Emit the code that builds its arguments, and return a function that emits its body."""
        raise NotImplementedError


class TracedKernel(NamedTuple):
    """A thread kernel, with the front end's state."""

    kernel: Kernel
    context: Context
    declarations: Declarations


def specialise(request: Request, roles: Sequence[Role], properties: Properties, name: str) -> tuple[Kernel, Guards]:
    """Run the front end. The kernel's scalars are the launch's numbers, then the tensors', then the extents."""
    found = trace_threads(request, roles, properties, name)
    return found.kernel, found.context.guards


def trace_threads(request: Request, roles: Sequence[Role], properties: Properties, name: str) -> TracedKernel:
    """`specialise`, but returning the front end's state too."""
    found = _trace(request, roles, properties, name, real_dtype(request.classes))
    if found.context.real is dtypes.float32 and any(n.dtype is dtypes.float64 for n in walk(found.kernel.body)):
        return _trace(request, roles, properties, name, dtypes.float64)  # the kernel casts to float64
    return found


def _trace(request: Request, roles: Sequence[Role], properties: Properties, name: str, real: DType) -> TracedKernel:
    function, index = request.function, request.index_dtype
    extents = tuple(Node("scalar", index, attr=1) for _ in range(request.rank))
    context = statements.new_context(properties, index, real, request.rank, request.group, extents, request.checked)
    declarations = Declarations(request.classes)
    with compiling(context) as block:
        arguments = [declarations.next(role) for role in roles]
        if isinstance(function, Emitted):
            block += function.prepare(declarations)()
        elif statements.inline_in_order(function, arguments) is not None:
            where = ((function.function.__code__.co_filename, function.tree.lineno),)
            raise CompileError(f"{name} returns a value; a kernel writes its results to kl.Out parameters", where)
        body = block if isinstance(function, Emitted) else flow.structured(block)
    if not any(node.width > 1 for node in walk(body)):
        # With no vector accesses alignment cannot matter, so all classes share one binary.
        for scalar in declarations.sizes:
            scalar.attr = 1
    scalars = (*declarations.numbers, *declarations.sizes, *extents)
    kernel = Kernel(name, tuple(declarations.buffers.values()), scalars, extents, request.group, index, body)
    check_convergence(kernel)
    return TracedKernel(kernel, context, declarations)


class Declarations:
    """Turns argument classes, in order, into launch parameters and their kernel values."""

    def __init__(self, classes: Sequence[Any]) -> None:
        self._classes: Iterator[Any] = iter(classes)
        self.buffers: dict[int, Node] = {}
        self.numbers: list[Node] = []
        self.sizes: list[Node] = []
        self.arrays: list[Array] = []
        #: Each bound argument's value, key, parts and numbers, by the id of the value.
        self.bound: dict[int, tuple[Any, ...]] = {}

    def next(self, role: Role) -> Any:
        """The value of the next argument."""
        token = next(self._classes)
        if isinstance(token, TensorClass):
            return self._tensor(token, role)
        if isinstance(token, Group):
            numbers = [self._number(Negative) for _ in range(token.numbers)]
            parts = tuple(self.next(each) for each in role.of_parts(token))
            return parts if token.key is None else self.bind(token.key, parts, numbers)
        if isinstance(token, Constant):
            return values.adopt(token.value)
        if isinstance(token, tuple):
            return token[1]
        return None if token is None else self._number(token)

    def bind(self, key: Key, parts: Sequence[Any], numbers: Sequence[Node]) -> Any:
        """The value of a bound argument."""
        value = key.view(parts, numbers)
        self.bound[id(value)] = value, key, tuple(parts), tuple(numbers)
        return value

    def _number(self, kind: type | DType) -> Any:
        if kind is complex or (isinstance(kind, DType) and kind.is_complex):
            part = dtypes.component(kind) if isinstance(kind, DType) else float
            return Complex(self._number(part), self._number(part))
        context = current()
        python = {bool: dtypes.bool, int: context.index, Negative: context.index, float: context.real}
        dtype = kind if isinstance(kind, DType) else python[kind]
        carrier = dtypes.widened(dtype) if dtype.is_float or dtype.bits >= 32 else dtypes.int32
        scalar = Node("scalar", carrier, attr=1)
        self.numbers.append(scalar)
        return (
            Weak(scalar)
            if kind is float or kind is int
            else build.cast(build.cast(scalar, dtype), dtypes.widened(dtype))
        )

    def _tensor(self, found: TensorClass, role: Role) -> Array:
        element, index = dtypes.component(found.dtype), current().index
        buffer = self.buffers.setdefault(found.buffer, Node("buffer", element, attr="read"))
        if role.access != "in":
            buffer.attr = "write"
        halves = 2 if found.dtype.is_complex else 1
        multiple = 16 // element.itemsize if found.aligned else halves

        def size(known_multiple: int) -> Node:
            self.sizes.append(Node("scalar", index, attr=known_multiple))
            return self.sizes[-1]

        offset, rank = size(multiple), len(found.strides)
        shape = [
            size(16 // found.dtype.itemsize if found.divisible and axis == rank - 1 else 1) for axis in range(rank)
        ]
        strides = [size(multiple) if known is None else build.const(known * halves, index) for known in found.strides]
        self.arrays.append(Array(buffer, found.dtype, offset, shape, strides, role.access or "in"))
        return self.arrays[-1]
