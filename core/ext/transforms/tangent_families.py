"""Tangent rules that serve whole families of ops: elementwise ones, and those that are linear in some arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from ext import ops
from ext.compiler import Node, build
from ext.dispatch import declare, trees
from ext.dispatch.callers import route
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.dtypes import widened
from ext.lang.elementwise_ops import elementwise_of, lift
from ext.lang.frontend import flow, statements, values
from ext.lang.frontend.context import current
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Complex
from ext.lang.parameters import ANY_INPUT
from ext.transforms.shadows import written_below


class Tangents(Mapping[str, Any]):
    """A call's tangents by parameter. It holds the names of those that have one, and gives zeros for the others."""

    def __init__(self, primals: Mapping[str, Any], given: dict[str, Any]) -> None:
        self._primals = primals
        #: Each in its argument's structure, with None for a tensor that has no tangent.
        self.given = given

    def __getitem__(self, name: str) -> Any:
        return self.filled(name, lambda x: ops.zeros_like(x) if x.kind == "float" else None)

    def __contains__(self, name: object) -> bool:
        return name in self.given

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def __len__(self) -> int:
        return len(self.given)

    def filled(self, name: str, zero: Callable[[DispatchTensor], Any]) -> Any:
        """One argument's tangent. `zero` supplies it for each tensor that has none. A number's tangent is 0."""

        def fill(primal: Any, tangent: Any) -> Any:
            if isinstance(primal, DispatchTensor):
                return zero(primal) if tangent is None else tangent
            theirs = dict(trees.children(tangent))
            return trees.rebuilt(primal, {step: fill(x, theirs.get(step)) for step, x in trees.children(primal)})

        primal = self._primals[name]
        return type(primal)(0) if isinstance(primal, int | float | complex) else fill(primal, self.given.get(name))

    def flat(self, op: Op) -> list[DispatchTensor | None]:
        """The tangent of each of `op.tensors`."""
        found = []
        for path, _, _ in op.tensors(list(self._primals.values())):
            tangent = self.given.get(path[0])
            for step in path[1:]:
                tangent = dict(trees.children(tangent)).get(step)
            found.append(tangent)
        return found


class Perturbed:
    """A call in which some tensor has a tangent, one level down."""

    def __init__(self, op: Op, values: dict[str, Any], tangents: Tangents) -> None:
        self.op, self.values, self.tangents = op, values, tangents

    def again(self, **changes: Any) -> Any:
        """Call the op with some other arguments."""
        given = list((self.values | changes).values())
        return written_below(self.op, given) if self.op.writes else route(self.op, given)

    @functools.cached_property
    def out(self) -> Any:
        """The op's result."""
        return self.again()


#: Gives the tangent of `out`, or `NotImplemented`.
Rule: TypeAlias = Callable[[Perturbed], Any]


def linear(*groups: str, bias: str | None = None, **constants: Any) -> Rule:
    """For an op that is linear in each group of parameters, such as "x1" and "x2" of a product, or "x values" of a sum.

    `bias` names a parameter that is added to the result. `constants` are the values that make an affine op linear.
    """

    def rule(call: Perturbed) -> Any:
        tangents, members = call.tangents, [group.split() for group in groups]
        if not set(tangents) <= {bias, *(name for names in members for name in names)}:
            return NotImplemented
        terms: list[Any] = []
        for names in [names for names in members if any(name in tangents for name in names)] or members[:1]:
            changes = {name: tangents.filled(name, ops.zeros_like) for name in names}
            if bias:
                changes[bias] = None if terms else tangents.given.get(bias)
            terms.append(call.again(**changes, **constants))
        return functools.reduce(operator.add, terms)

    return rule


def elementwise(call: Perturbed) -> Any:
    """One more elementwise op gives the tangents of all the float results."""
    op, results = call.op, call.out if isinstance(call.out, tuple) else (call.out,)
    if all(x.kind != "float" for x in results):
        return None
    wanted = tuple(position for position, name in enumerate(op.parameters) if name in call.tangents)
    known = elementwise_of(op).tangents
    pushed = known.get(wanted) or known.setdefault(wanted, _tangent_op(op, wanted))
    found = iter(pushed(*call.values.values(), *call.tangents.values()))
    tangents = tuple(next(found) if x.kind == "float" else None for x in results)
    return tangents if isinstance(call.out, tuple) else tangents[0]


def _tangent_op(op: Op, wanted: tuple[int, ...]) -> Callable[..., Any]:
    pointwise, count = elementwise_of(op).pointwise, len(op.parameters)
    roles = [*pointwise.roles, *[ANY_INPUT] * len(wanted)]
    roles = [attrs.evolve(role, name=f"x{k}") for k, role in enumerate(roles)]
    body = Builtin(lambda *args: _push_forward(pointwise.function, args[:count], dict(zip(wanted, args[count:]))))
    id = f"{op.id}.tangent[{','.join(map(str, wanted))}]"
    made = lift(id, f"tangent of {op.name}", body, roles, tuple[DenseTensor, ...])
    del declare.OPS[id]
    return made


def _parts(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Complex) else (value,)


def _push_forward(function: Any, args: Sequence[Any], directions: Mapping[int, Any]) -> tuple[Any, ...]:
    """For each float result, the sum over the inputs of derivative times direction."""
    from ext.compiler.jvp import tangents

    inputs = list(args)
    seeds: list[tuple[Node, Any]] = []
    for position, direction in directions.items():
        parts = [build.get(build.var(part)) for part in _parts(args[position])]  # one node in two places is two inputs
        inputs[position] = Complex(*parts) if len(parts) == 2 else parts[0]
        seeds += zip(parts, _parts(direction))
    with build.into([]) as block:
        result = statements.call(function, inputs, {})
    results = [x for x in (result if type(result) is tuple else (result,)) if values.dtype_of(_parts(x)[0]).is_float]
    outputs = [values.bare(part) for each in results for part in _parts(each)]
    body, live = flow.structured(block), [part for part in outputs if isinstance(part, Node)]
    totals: dict[int, Any] = {}
    for node, direction in seeds:
        for position, slope in enumerate(tangents(body, {node: build.const(1, node.dtype)}, live)):
            form = values.common([slope, direction, values.Form(current().real, weak=True)])
            slope, along = (build.cast(values.convert(v, form.dtype), widened(form.dtype)) for v in (slope, direction))
            # As in reverse mode, a zero tangent times an infinite slope is zero, and not NaN.
            term = along * build.where(along.eq(0) & ~(abs(slope) < math.inf), 0, slope)
            totals[position] = operate("add", totals[position], term) if position in totals else term
    sums, zero = iter(totals.values()), build.const(0, seeds[0][0].dtype)
    found = iter([next(sums) if isinstance(part, Node) else zero for part in outputs])
    return tuple(Complex(next(found), next(found)) if isinstance(each, Complex) else next(found) for each in results)
