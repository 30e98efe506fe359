"""`kl.elementwise`: a function of scalars as a broadcasting op, with a derived gradient."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ext.autodiff.rules import Rule
from ext.compiler import Node, build
from ext.dispatch import declare, hints
from ext.dispatch.spec import Implementation, Op, Options
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.dtypes import widened
from ext.errors import Overwritten, SpecError
from ext.lang.frontend import flow, statements, values
from ext.lang.frontend.context import current, in_block_kernel
from ext.lang.frontend.functions import Builtin, Func
from ext.lang.frontend.guards import Guards
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Complex, Weak
from ext.lang.parameters import ANY_INPUT, Role, roles_of
from ext.lang.pointwise import Pointwise

_OPERAND = DenseTensor | complex
_RESULTS = DenseTensor | tuple[DenseTensor, ...]


class Elementwise(NamedTuple):
    """What an op keeps of the function that defines it."""

    pointwise: Pointwise
    #: Checks and converts the op's arguments before the kernel gets them.
    prepare: Callable[..., Sequence[Any]] | None
    #: Gives the op for the gradients of the arguments at some positions, from some number of results.
    derivative: Callable[[tuple[int, ...], int], Callable[..., Any]]
    #: The ops for its tangents, by the positions of the perturbed arguments.
    tangents: dict[tuple[int, ...], Callable[..., Any]]
    #: Applies the function to tiles, if a block kernel that runs as Python calls the op. Otherwise `NotImplemented`.
    on_tiles: Callable[[Sequence[Any]], Any]


def elementwise(function: Callable[..., Any] | str) -> Callable[..., Any]:
    """Make a broadcasting op, for every backend, from a function of scalars or from its source text.

    Its arguments are tensors and numbers, or `kl.Const[...]` values; it may return a tuple. Its gradient is derived
    from its code, through branches and loops, unless `ext.backward` gives one. Kernels can call it as a helper.

    >>> @kl.elementwise
    ... def leaky(x, slope):
    ...     return x if x > 0 else x * slope
    >>> leaky(ext.asarray([-2.0, 3.0]), 0.5).tolist()
    [-1.0, 3.0]
    >>> ext.grad(leaky)(ext.asarray(-2.0), 0.5).item()
    0.5
    """
    body = Func(function)
    roles = roles_of(body, hints.caller_locals(1), ANY_INPUT)
    if all(role.const for role in roles):
        raise SpecError(f"{body.name}: an elementwise function needs a parameter that can be a tensor")
    caller = lift(f"{body.function.__module__}.{body.function.__qualname__}", body.name, body, roles, _RESULTS)
    caller.__module__ = body.function.__module__
    return caller


def lift(
    id: str,
    name: str,
    body: Func | Builtin,
    roles: Sequence[Role],
    result: Any,
    prepare: Callable[..., Sequence[Any]] | None = None,
) -> Callable[..., Any]:
    """Declare the op. `prepare` may check and convert the arguments before the kernel gets them."""
    own = list(body.signature.parameters.values()) if isinstance(body, Func) else []
    given = own or [inspect.Parameter(role.name, inspect.Parameter.POSITIONAL_ONLY) for role in roles]
    scalar = body
    if isinstance(body, Func) and any(parameter.kind is parameter.KEYWORD_ONLY for parameter in own):
        scalar = Builtin(lambda *args: statements.inline_in_order(body, args))
    pointwise = Pointwise(name, scalar, roles)

    @functools.wraps(body.function)
    def declared(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    parameters = [p.replace(annotation=Any if role.const else _OPERAND) for p, role in zip(given, roles)]
    declared.__signature__ = inspect.Signature(parameters, return_annotation=result)  # type: ignore[attr-defined]
    caller: Callable[..., Any] = declare.declare(id, name, declared, Options(autodiff=True, cheap=True), {})
    caller.__ext_func__ = body  # type: ignore[attr-defined]
    op = declare.op_of(caller)

    def with_kernel(*args: Any) -> Any:
        return pointwise(*(prepare(*args) if prepare else args))

    def with_primitives(*args: Any) -> Any:
        from ext.lang import unfused  # few backends need it, so `import ext` does not load it

        return unfused.with_primitives(op, pointwise, prepare(*args) if prepare else args)

    def on_tiles(args: Sequence[Any]) -> Any:
        if not in_block_kernel() or any(isinstance(each, DispatchTensor) for each in args):
            return NotImplemented
        named = {p.name: each for p, each in zip(given, args) if p.kind is p.KEYWORD_ONLY}
        return body(*args[: len(args) - len(named)], **named)

    derivative = _derivatives(id, pointwise, op.parameters)
    op.default = Implementation(with_primitives, with_primitives)
    op.elementwise = Elementwise(pointwise, prepare, derivative, {}, on_tiles)
    kernel = Implementation(with_kernel, with_kernel if prepare else pointwise, derived=True)
    # What was registered for this id before its declaration stays.
    op.implementations.setdefault((KERNELS, False), kernel)
    op.rules.setdefault("backward", _derived_rule(derivative, pointwise, op.parameters))
    return caller


def elementwise_of(op: Op) -> Elementwise:
    """The function behind an op that is known to be elementwise."""
    assert op.elementwise is not None
    return op.elementwise


def _derivatives(id: str, pointwise: Pointwise, names: Sequence[str]) -> Callable[..., Callable[..., Any]]:
    """What gives the op that takes the arguments and a weight for each result, and returns the wanted gradients."""

    @functools.lru_cache(maxsize=64)
    def derivative(wanted: tuple[int, ...], weights: int) -> Callable[..., Any]:
        roles = [*pointwise.roles, *[ANY_INPUT] * weights]
        roles = [attrs.evolve(role, name=f"x{k}") for k, role in enumerate(roles)]
        body = Builtin(lambda *args: _pull_back(pointwise.function, args[: len(names)], args[len(names) :], wanted))
        label = f"gradient of {pointwise.name.lstrip('_')}"
        op = lift(f"{id}.gradient[{','.join(map(str, wanted))}]/{weights}", label, body, roles, _RESULTS)
        del declare.OPS[declare.op_of(op).id]
        return op

    return derivative


def _derived_rule(derivative: Callable[..., Callable[..., Any]], pointwise: Pointwise, names: Sequence[str]) -> Rule:
    """The rule runs one more elementwise op, so it has derivatives of every order."""

    def backward(grad: Any, needs: frozenset[str], guards: Guards, *args: Any) -> Mapping[str, DispatchTensor]:
        if not guards.hold():
            raise Overwritten(f"{pointwise.name}: a value that it captures has changed since the forward pass")
        wanted = tuple(position for position, name in enumerate(names) if name in needs)
        weights = [0.0 if weight is None else weight for weight in (grad if isinstance(grad, tuple) else (grad,))]
        return dict(zip((names[position] for position in wanted), derivative(wanted, len(weights))(*args, *weights)))

    kept = tuple((f"the argument {name}", position, False) for position, name in enumerate(names))
    given = ("grad", "needs", "witness", *(label for label, _, _ in kept))
    return Rule(backward, backward, given, kept, False, lambda: pointwise.guards, derived=True)


def _parts(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Complex) else (value,)


def _pull_back(function: Any, args: Sequence[Any], weights: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, ...]:
    """For each wanted argument, the sum over the results of weight times derivative. One forward pass a real input."""
    from ext.compiler.jvp import tangents

    def fresh(node: Node) -> Node:  # so that the same node in two places is two variables
        return build.get(build.var(node))

    inputs = list(args)
    for position in wanted:
        parts = [fresh(part) for part in _parts(args[position])]
        inputs[position] = Complex(*parts) if len(parts) == 2 else parts[0]
    with build.into([]) as block:
        result = statements.call(function, inputs, {})
    pairs = [
        (values.bare(part), weight)
        for each, whole in zip(result if type(result) is tuple else (result,), weights)
        for part, weight in zip(_parts(each), _parts(whole))
        if isinstance(part, Node | Weak) and values.dtype_of(part).is_float
    ]
    body = flow.structured(block)

    def derivative(node: Node) -> Any:
        total: Any = None
        found = tangents(body, {node: build.const(1, node.dtype)}, [part for part, _ in pairs])
        for tangent, (_, weight) in zip(found, pairs):
            # A result that nothing uses must not pass on its NaN: where(x > 0, sqrt(x), 0) has a gradient at -1.
            form = values.common([tangent, weight, values.Form(current().real, weak=True)])
            tangent, weight = (
                build.cast(values.convert(v, form.dtype), widened(form.dtype)) for v in (tangent, weight)
            )
            term = weight * build.where(weight.eq(0) & ~(abs(tangent) < math.inf), 0, tangent)
            total = term if total is None else operate("add", total, term)
        return values.convert(0 if total is None else total, node.dtype)

    shares = [[derivative(node) for node in _parts(inputs[position])] for position in wanted]
    return tuple(Complex(*share) if len(share) == 2 else share[0] for share in shares)
