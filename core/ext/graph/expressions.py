"""The values of elementwise work, as a graph, and as a recipe that emits their IR inside any kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import attrs

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.rewrite import Rewriter
from ext.dtypes import DType
from ext.lang.frontend import mathematics, values
from ext.lang.frontend.context import current
from ext.lang.frontend.values import Complex
from ext.lang.parameters import Number as Number
from ext.lang.pointwise import TracedFunction, lane_of

if TYPE_CHECKING:
    from ext.graph.steps import Place


class Load(NamedTuple):
    """An element of a tensor. A table has one more axis, of the extent and stride in `rows`, which `Gather` picks."""

    place: Place
    rows: tuple[int, int] | None = None


@attrs.frozen(eq=False)
class Applied:
    """A function's results. It has a value for each of the function's inputs, or for each part of a complex number."""

    function: TracedFunction
    args: tuple[Value, ...]


class Result(NamedTuple):
    """One of those results, rounded to the dtype of the tensor that held it."""

    applied: Applied
    position: int
    dtype: DType


@attrs.frozen(eq=False)
class Reduction:
    """A reduction along some axes of a group, rounded to a dtype. `source` is that of its elements."""

    fold: str
    value: Value
    axes: tuple[int, ...]
    dtype: DType
    source: DType
    divisor: Number | None
    #: If it merges the states that a first pass left, all their parts. `value` is then the first.
    states: tuple[Value, ...] = ()


@attrs.frozen(eq=False)
class Gather:
    """The row of a table at an index. With a `report`, a bad index is written there under the op's number."""

    table: Load
    index: Value
    report: Place | None
    subject: int
    from_end: bool


Value: TypeAlias = Load | Number | Result | Reduction | Gather

# A product is combined with this run-time zero, so that no compiler joins it with the next op's sum. Eagerly it
# is rounded in between, and `sqrt(x * x - y * y)` must not turn to NaN where x equals y.
_ZERO = Number(0, dtypes.uint32)


def _needs_fence(item: Any) -> bool:
    wide = isinstance(item, Result) and item.dtype.category in ("float", "complex") and not item.dtype.is_narrow_float
    return wide and item.applied.function.multiplies


def _ingredients(item: Value | Applied) -> Sequence[Value | Applied]:
    if isinstance(item, Gather):
        return [item.table, item.index]
    if isinstance(item, Reduction):
        return [item.value, *item.states, *([item.divisor] if item.divisor else [])]
    return item.args if isinstance(item, Applied) else [item.applied] if isinstance(item, Result) else ()


def in_order(roots: Sequence[Value]) -> list[Value | Applied]:
    """All that some values are made of, each once, and after its own ingredients."""
    found: dict[Value | Applied, None] = {}

    def visit(item: Value | Applied) -> None:
        if item not in found:
            for inner in _ingredients(item):
                visit(inner)
            found[item] = None

    for root in roots:
        visit(root)
    return list(found)


def leaves(roots: Sequence[Value]) -> list[Load | Number]:
    """The loads and numbers that some values are made of."""
    items = in_order(roots)
    return [item for item in items if isinstance(item, Load | Number)] + [_ZERO] * any(map(_needs_fence, items))


def functions(roots: Sequence[Value]) -> list[TracedFunction]:
    """The function of each application in some values."""
    return [item.function for item in in_order(roots) if isinstance(item, Applied)]


def free_axes(roots: Sequence[Value]) -> dict[Value | Applied, frozenset[int]]:
    """The axes along which each of the values, and all that they are made of, varies."""
    found: dict[Value | Applied, frozenset[int]] = {_ZERO: frozenset()}
    for item in in_order(roots):
        own = (
            item.place.axes
            if isinstance(item, Load)
            else frozenset().union(*map(found.__getitem__, _ingredients(item)))
        )
        found[item] = own.difference(item.axes) if isinstance(item, Reduction) else own
    return found


def operands(result: Result) -> tuple[Recipe, list[Value]]:
    """The recipe of one function's result, and the values that it takes."""
    given = [*result.applied.args, *[_ZERO] * _needs_fence(result)]
    call = (result.applied.function, *range(len(result.applied.args)))
    rounding = (len(given), result.position, result.dtype, len(given) - 1 if _needs_fence(result) else None)
    return Recipe((call, rounding), (len(given) + 1,)), given


def substituted(
    roots: Sequence[Value],
    replace: Callable[[Load], Value],
    rebind: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple,
    known: Mapping[Any, Value] | None = None,
) -> list[Value]:
    """The values with each load replaced, and each reduction's axes. Those in `known` are replaced whole."""
    new: dict[Any, Any] = {}
    for item in in_order(roots):
        if known and item in known:
            new[item] = known[item]
        elif isinstance(item, Applied):
            new[item] = Applied(item.function, tuple(new[arg] for arg in item.args))
        elif isinstance(item, Result):
            new[item] = item._replace(applied=new[item.applied])
        elif isinstance(item, Gather):
            new[item] = attrs.evolve(item, table=new[item.table], index=new[item.index])
        elif isinstance(item, Reduction):
            states = tuple(new[each] for each in item.states)
            new[item] = attrs.evolve(item, value=new[item.value], axes=rebind(item.axes), states=states)
        else:
            new[item] = replace(item) if isinstance(item, Load) else item
    return [new[root] for root in roots]


@attrs.frozen(cache_hash=True)
class Recipe:
    """Some values without their leaves, which makes it a compile key. Inputs are numbered first, and then the lines."""

    #: A function with the numbers of its arguments; or an application's number, a position, a dtype and `_ZERO`'s.
    lines: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, roots: Sequence[Value], inputs: Sequence[Load | Number]) -> Recipe:
        """The recipe that takes the values' leaves in this order."""
        number: dict[Any, int] = {leaf: position for position, leaf in enumerate(inputs)}
        lines: list[tuple[Any, ...]] = []
        for item in in_order(roots):
            if isinstance(item, Applied):
                lines.append((item.function, *(number[arg] for arg in item.args)))
            elif isinstance(item, Result):
                lines.append(
                    (number[item.applied], item.position, item.dtype, number[_ZERO] if _needs_fence(item) else None)
                )
            else:
                continue
            number[item] = len(number)
        return cls(tuple(lines), tuple(number[root] for root in roots))

    def emit(self, inputs: Sequence[Any], width: int) -> list[Any]:
        """The results for these kernel values, which are scalars or vectors of this width."""
        known = list(inputs)
        for first, *rest in self.lines:
            if isinstance(first, TracedFunction):
                known.append(_inlined(first, [known[each] for each in rest], width))
            else:
                value = rounded(known[first][rest[0]], rest[1])
                known.append(value if rest[2] is None else _fenced(value, known[rest[2]]))
        return [known[each] for each in self.results]


def rounded(value: Any, dtype: DType) -> Any:
    """A value as it would come back from a tensor of this dtype."""
    return values.cast(values.cast(value, dtype), dtypes.widened(dtype))


def _fenced(value: Any, zero: Node) -> Any:
    if isinstance(value, Complex):
        return Complex(*(_fenced(part, zero) for part in value))
    bits = build.unsigned(value)
    hidden = build.cast(zero, bits.dtype)
    if "exact_fma" in current().properties.intrinsics:  # the product absorbs an added -0.0 instead, at no cost
        return value + build.bitcast(hidden ^ 1 << bits.dtype.bits - 1, value.dtype)
    return build.bitcast(bits ^ hidden, value.dtype)


class _Widening(Rewriter):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def copy(self, old: Node, args: Sequence[Node]) -> Node:
        if self._width == 1:
            return super().copy(old, args)
        if old.op == "const":
            return build.splat(old, self._width)
        return build.emit(old.op, *args, dtype=old.dtype, width=self._width, attr=old.attr)


def _inlined(function: TracedFunction, args: Sequence[Any], width: int) -> list[Any]:
    if width > 1 and not function.lanewise:
        lanes = [_inlined(function, [lane_of(arg, k) for arg in args], 1) for k in range(width)]
        return [mathematics.vector(*each) for each in zip(*lanes)]
    rewriter = _Widening(width)
    given = [part for arg in args for part in (arg if isinstance(arg, Complex) else [arg])]
    for node, part in zip((node for nodes in function.inputs for node in nodes), given, strict=True):
        rewriter.new[node] = build.splat(part, width)
    rewriter.block(function.body)
    return [
        Complex(*map(rewriter.value, each)) if isinstance(each, Complex) else rewriter.value(each)
        for each in function.results
    ]
