"""An op's call as other libraries see it: a function of a flat list of tensors, and the transforms applied to it.

A transform of a program is another program. So one PyTorch operator, or one JAX primitive, is closed under their
derivatives and batching, to any depth.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ext import ops
from ext.autodiff.transforms import vjp
from ext.dispatch.tensor import DispatchTensor
from ext.errors import NoGradient
from ext.transforms.batches import vmap
from ext.transforms.tangents import jvp

T = TypeVar("T")
Tensors: TypeAlias = Sequence[DispatchTensor]
Function: TypeAlias = Callable[[Tensors], Tensors]
Positions: TypeAlias = tuple[int, ...]
#: A shape, whose extents may be symbols, and a dtype of any library's.
Described: TypeAlias = tuple[Sequence[Any], Any]


class CallTransform(NamedTuple):
    """One transform of a function of `count` tensors. It holds only literals, so that a graph can store it.

    - "vjp" also takes a gradient for each result at `outputs`, and gives one for each argument at `inputs`.
    - "jvp" also takes a tangent for each argument at `inputs`, and gives one for each result at `outputs`.
    - "vmap" takes a batch along axis 0 of the arguments at `inputs`, and gives a batch of each result.
    """

    kind: str
    count: int  # type: ignore[assignment]
    inputs: Positions
    outputs: Positions = ()


def picked(items: Sequence[T], positions: Sequence[int]) -> list[T]:
    """The items at some positions."""
    return [items[position] for position in positions]


def placed(items: Sequence[T], positions: Sequence[int], others: Sequence[T]) -> list[T]:
    """`others`, with the items at these positions."""
    found = dict(zip(positions, items, strict=True))
    return [found.get(position, other) for position, other in enumerate(others)]


def is_derivative(steps: Sequence[CallTransform]) -> bool:
    """Whether one of some transforms differentiates."""
    return any(step.kind != "vmap" for step in steps)


def run(function: Function, steps: Sequence[CallTransform], tensors: Tensors) -> Tensors:
    """The results of a function after some transforms, the first of which is the innermost."""
    if not steps:
        return function(tensors)
    *inner, (kind, count, inputs, outputs) = steps
    own, more = list(tensors[:count]), list(tensors[count:])

    def of_inputs(*chosen: DispatchTensor) -> Tensors:
        results = run(function, inner, placed(chosen, inputs, own))
        return results if kind == "vmap" else picked(results, outputs)

    def tangents(*directions: DispatchTensor) -> Any:
        return jvp(of_inputs, primals, directions)[1]

    primals = picked(own, inputs)
    if kind == "vmap":
        return vmap(of_inputs)(*primals)  # type: ignore[no-any-return]
    if kind == "jvp":
        return tangents(*more)  # type: ignore[no-any-return]
    try:
        return vjp(of_inputs, *primals)[1](more)
    except NoGradient:
        if not is_derivative(inner):
            raise
    # Reverse mode cannot pass through what a forward rule saved. Forward mode can, and is linear, so transpose that.
    return vjp(tangents, *map(ops.zeros_like, primals))[1](more)


def described(
    plain: Callable[[Sequence[Described]], Sequence[Described]],
    steps: Sequence[CallTransform],
    given: Sequence[Described],
) -> Sequence[Described]:
    """The shapes and dtypes of what `run` returns. `plain` gives those of the untransformed function."""
    if not steps:
        return plain(given)
    *inner, (kind, count, inputs, outputs) = steps
    if kind == "vjp":
        return picked(given, inputs)
    if kind == "jvp":
        return picked(described(plain, inner, given[:count]), outputs)
    examples, size = [(shape[1:], dtype) for shape, dtype in picked(given, inputs)], given[inputs[0]][0][0]
    return [((size, *shape), dtype) for shape, dtype in described(plain, inner, placed(examples, inputs, given))]
