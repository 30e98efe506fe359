"""Registering an op's rules for transforms: `ext.backward`, `ext.forward`, `ext.tangent` and `ext.batching`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ext.dispatch import declare
from ext.dispatch.spec import Implementation, Op, positional
from ext.dispatch.tensor import Like
from ext.errors import SpecError

F = TypeVar("F", bound=Callable[..., Any])

SPECIAL = ("grad", "out", "needs", "saved")


class Rule(NamedTuple):
    """A backward rule. `inputs` are the (name, position, shape only) of the arguments that it names."""

    function: Callable[..., Any]
    call: Callable[..., Any]
    names: tuple[str, ...]
    inputs: tuple[tuple[str, int, bool], ...]
    out_is_like: bool
    #: Called after the op has run. The rule receives its result as "witness".
    witness: Callable[[], Any] | None = None
    #: As for an `Implementation`.
    derived: bool = False


def backward(op: Any, *, replace: bool = False) -> Callable[[F], F]:
    """Register an op's gradient (its VJP): a function that returns a dict from parameter names to gradients.

    The function's parameter names say what is saved for it: `grad`, `out`, any input, `needs` (the names of the inputs
    that want a gradient) and `saved` (from `ext.forward`). Annotate one as `ext.Like` to save only its shape and dtype.
    A gradient of None is zero, and broadcast axes are summed for you.

    >>> @ext.op
    ... def cube(x: ext.FloatTensor) -> ext.FloatTensor:
    ...     return x**3
    >>> @ext.backward(cube)
    ... def _(grad, x):
    ...     return {"x": 3 * x * x * grad}
    >>> ext.grad(cube)(ext.asarray(2.0)).item()
    12.0
    """
    return declare.rule_decorator(op, "backward", _rule, replace)


def forward(op: Any, *, replace: bool = False) -> Callable[[F], F]:
    """Register a function that replaces an op when it is tracked. It returns `(result, saved)` for the backward rule.

    >>> @ext.op
    ... def sine(x: ext.FloatTensor) -> ext.FloatTensor:
    ...     return ext.sin(x)
    >>> @ext.forward(sine)
    ... def _(x):
    ...     return ext.sin(x), ext.cos(x)
    >>> @ext.backward(sine)
    ... def _(grad, saved):
    ...     return {"x": grad * saved}
    >>> ext.grad(sine)(ext.asarray(0.0)).item()
    1.0
    """
    return declare.rule_decorator(op, "forward", _forward, replace)


def tangent(op: Any, *, replace: bool = False) -> Callable[[F], F]:
    """Register an op's forward-mode derivative (its JVP): a function that returns the result's tangent.

    Its parameters may be `tangents`, `out` and any input. `tangents[name]` has the structure of that argument, and is
    zeros unless `name in tangents`. A tangent of None is zero. Return `NotImplemented` to leave a call to the derived
    rule.

    >>> @ext.op
    ... def cube(x: ext.FloatTensor) -> ext.FloatTensor:
    ...     return x**3
    >>> @ext.tangent(cube)
    ... def _(tangents, x):
    ...     return 3 * x * x * tangents["x"]
    >>> ext.jvp(cube, (ext.asarray(2.0),), (ext.asarray(1.0),))[1].item()
    12.0
    """
    return declare.rule_decorator(op, "tangent", partial(_named, "tangent", ("tangents", "out")), replace)


def batching(op: Any, *, replace: bool = False) -> Callable[[F], F]:
    """Register a function that replaces an op under `ext.vmap`. Each tensor that it returns has the batch as axis 0.

    Its parameters may be `batched`, `size` and any input. `batched` holds the names of the inputs whose tensors have
    the batch as axis 0, and `size` is the batch size. Return `NotImplemented` to leave a call to the derived rule.

    >>> @ext.op
    ... def total(x: ext.FloatTensor) -> ext.FloatTensor:
    ...     return ext.sum(x)
    >>> @ext.batching(total)
    ... def _(x, size):
    ...     return x.reshape(size, -1).sum(axis=1)
    >>> ext.vmap(total)(ext.ones((2, 3))).tolist()
    [3.0, 3.0]
    """
    return declare.rule_decorator(op, "batching", partial(_named, "batching", ("batched", "size")), replace)


class Named(NamedTuple):
    """A tangent or batching rule, and the values that it names."""

    function: Callable[..., Any]
    call: Callable[..., Any]
    names: tuple[str, ...]

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self.call(*(values[name] for name in self.names))


def _named(role: str, special: tuple[str, ...], op: Op, function: Callable[..., Any]) -> Named:
    if role == "tangent":
        declare.require_autodiff(op, "a tangent rule")
    signature = _signature(op, function, role, special)
    return Named(function, positional(function, signature), tuple(signature.parameters))


def _signature(op: Op, function: Callable[..., Any], role: str, special: tuple[str, ...]) -> inspect.Signature:
    """The signature of a rule, which may name the op's parameters and some special values."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise SpecError(f"{op.name}: its {role} rule must be a plain function, also for an async op")
    signature = inspect.signature(function)
    for name, parameter in signature.parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or name not in (*special, *op.parameters):
            choices = ", ".join((*special, *op.parameters))
            raise SpecError(f"{op.name}: its {role} rule names {name!r}, and may only name {choices}")
        if name in special and name in op.parameters:
            raise SpecError(f"{op.name}: {name!r} in its {role} rule could mean two things; rename the op's parameter")
    return signature


def _forward(op: Op, function: Callable[..., Any]) -> Implementation:
    declare.require_autodiff(op, "a forward rule")
    return op.adopt(function, "forward rule")


def _rule(op: Op, function: Callable[..., Any]) -> Rule:
    declare.require_autodiff(op, "a backward rule")
    signature = _signature(op, function, "backward", SPECIAL)
    likes = {name for name, parameter in signature.parameters.items() if _is_like(parameter.annotation, function)}
    inputs = tuple(
        (name, op.parameters.index(name), name in likes) for name in signature.parameters if name not in SPECIAL
    )
    return Rule(function, positional(function, signature), tuple(signature.parameters), inputs, "out" in likes)


def _is_like(annotation: Any, function: Callable[..., Any]) -> bool:
    if isinstance(annotation, str):
        return annotation.rpartition(".")[2] == "Like" or getattr(function, "__globals__", {}).get(annotation) is Like
    return annotation is Like
