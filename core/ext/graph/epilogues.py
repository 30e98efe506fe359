"""Prologue and epilogue fusion: elementwise work as an operand of a built-in kernel, such as the GEMM.

The kernel is compiled from its unchanged source, with a `View` in place of one tensor, as it is for a quantized tensor.
So the work lands in each load or store, and a kernel keeps its tuned schedule and its split of a long axis.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from ext import dtypes
from ext.backend.layout import Layout
from ext.compiler import Node, build
from ext.compiler.arguments import View
from ext.dtypes import DType
from ext.graph.expressions import Load, Recipe, Value, leaves, rounded
from ext.graph.launches import Inputs, kernel_name
from ext.graph.steps import LaunchStep, Place, PointwiseStep
from ext.lang.frontend import operators, values
from ext.lang.frontend.context import error
from ext.lang.frontend.values import Complex
from ext.lang.frontend.views import Array
from ext.lang.parameters import Group, Role, count_numbers, with_roles


class FusibleArgument(NamedTuple):
    """A tensor argument that its kernel only loads or only stores, each element at most once."""

    position: int
    role: Role
    place: Place


def fusible_arguments(step: LaunchStep) -> Iterator[FusibleArgument]:
    """The arguments of a launch that work can be fused into."""
    slots = iter(step.slots)
    arguments = [] if step.is_routine else list(with_roles(step.origin.roles, step.origin.tokens))
    largest = max((token.size for _, token in arguments if isinstance(token, Layout)), default=0)
    for position, (role, token) in enumerate(arguments):
        if isinstance(token, Layout):
            slot = next(slots)
            if token.size and largest <= role.fuses and step.slots.count(slot) == 1:
                yield FusibleArgument(position, role, Place.of(slot, token))


def with_prologue(step: LaunchStep, argument: FusibleArgument, value: Value, names: Sequence[str]) -> LaunchStep:
    """The launch, computing a value in place of reading an argument. The value has at least one load."""
    return _with_operand(step, argument, [value], [], (*names, *step.names))


def with_epilogue(step: LaunchStep, argument: FusibleArgument, work: PointwiseStep) -> LaunchStep:
    """The launch, handing what it would write to some work that is in the argument's coordinates."""
    return _with_operand(step, argument, work.values, [place for place, _ in work.outputs], (*step.names, *work.names))


def _with_operand(
    step: LaunchStep,
    argument: FusibleArgument,
    roots: Sequence[Value],
    targets: Sequence[Place],
    names: tuple[str, ...],
) -> LaunchStep:
    """The launch with an operand that computes `roots`. With `targets`, it stores them whenever it is written."""
    own = [Load(argument.place)] if targets else []
    given = [leaf for leaf in leaves(roots) if leaf not in own]
    inputs, key = Inputs.of(given), _FusedOperand(Recipe.of(roots, [*own, *given]), argument.place.dtype)
    stored = Group(None, len(targets)), *(place.layout for place in targets)
    operand = Group(key, 2), *stored, Group(None, len(given)), *inputs.tokens
    before, after = step.origin.tokens[: argument.position], step.origin.tokens[argument.position + 1 :]
    slot, number = step.slots.index(argument.place.slot), sum(map(count_numbers, before))
    slots = [*step.slots[:slot], *(place.slot for place in targets), *inputs.slots, *step.slots[slot + 1 :]]
    numbers = [*step.numbers[:number], *inputs.numbers, *step.numbers[number:]]
    blocks = step.origin.blocks and step.origin.blocks.given(numbers)
    origin = step.origin._replace(subject=kernel_name(names), tokens=(*before, *operand, *after), blocks=blocks)
    writes = step.writes - {argument.place.slot} | {place.slot for place in targets}
    return LaunchStep(step.device, origin, slots, numbers, writes, names)


@attrs.frozen
class _FusedOperand:
    """The compile key. Its two parts are the tensors that it stores to, and its inputs."""

    recipe: Recipe
    dtype: DType

    def view(self, parts: Sequence[Any], numbers: Sequence[Node]) -> View:
        return _FusedView(self.recipe, self.dtype, *parts)


class _FusedView(View):
    def __init__(self, recipe: Recipe, dtype: DType, outputs: Sequence[Array], inputs: Sequence[Any]) -> None:
        self._recipe, self._inputs, self._outputs = recipe, inputs, outputs
        self._model = next(each for each in (*outputs, *inputs) if isinstance(each, Array))
        self.dtype, self.shape = dtype, self._model.shape

    def _loaded(self, index: Sequence[Node], width: int) -> list[Any]:
        return [each.load(index, width, 0) if isinstance(each, Array) else each for each in self._inputs]

    def load(self, index: Sequence[Node], width: int, default: Any, dtype: DType | None = None) -> Any:
        (value,) = self._recipe.emit(self._loaded(index, width), width)
        value = operators.select(self._model.inside(index, width), value, 0 if default is None else default)
        return values.cast(value, dtype or dtypes.widened(self.dtype))

    def store(self, index: Sequence[Node], value: Any, intended: bool) -> None:
        own = rounded(value, self.dtype)
        width = values.common(own if isinstance(own, Complex) else [own]).width
        for target, result in zip(self._outputs, self._recipe.emit([own, *self._loaded(index, width)], width)):
            parts = [build.splat(part, width) for part in (result if isinstance(result, Complex) else [result])]
            target.store(index, Complex(*parts) if len(parts) == 2 else parts[0], True)

    def atomic(self, kind: str, index: Sequence[Node], *operands: Any) -> Node:
        raise error("an argument that is fused takes no atomics")
