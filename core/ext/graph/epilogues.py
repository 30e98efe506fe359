"""Prologue and epilogue fusion: elementwise work as an operand of a built-in kernel, such as the GEMM.

The operand is a `View`, as a quantized tensor is, so the work lands in each load or store after layouts are chosen.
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
from ext.graph.steps import LaunchStep, Place, PointwiseStep, Slot
from ext.lang.frontend import operators, values
from ext.lang.frontend.context import error
from ext.lang.frontend.values import Complex
from ext.lang.frontend.views import Array
from ext.lang.launching import Origin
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
    given = leaves([value])
    inputs, key = Inputs.of(given), _Prologue(Recipe.of([value], given), argument.place.dtype)
    tokens = [Group(key, len(given)), *inputs.tokens]
    return _with_argument(step, argument, inputs._replace(tokens=tokens), step.writes, (*names, *step.names))


def with_epilogue(step: LaunchStep, argument: FusibleArgument, work: PointwiseStep) -> LaunchStep:
    """The launch, handing what it would write to some work that is in the argument's coordinates."""
    roots, own = work.values, Load(argument.place)
    given, targets = [leaf for leaf in leaves(roots) if leaf != own], [place for place, _ in work.outputs]
    inputs, key = Inputs.of(given), _Epilogue(Recipe.of(roots, [own, *given]), argument.place.dtype)
    tokens = [Group(key, 2), Group(None, len(targets)), *(place.layout for place in targets)]
    tokens += [Group(None, len(given)), *inputs.tokens]
    parts = Inputs(tokens, [*(place.slot for place in targets), *inputs.slots], inputs.numbers)
    return _with_argument(
        step, argument, parts, step.writes - {argument.place.slot} | work.writes, (*step.names, *work.names)
    )


def _with_argument(
    step: LaunchStep, argument: FusibleArgument, new: Inputs, writes: frozenset[Slot], names: Any
) -> LaunchStep:
    tokens, at = step.origin.tokens, argument.position
    slot, number = sum(isinstance(token, Layout) for token in tokens[:at]), sum(map(count_numbers, tokens[:at]))
    numbers, blocks = [*step.numbers[:number], *new.numbers, *step.numbers[number:]], step.origin.blocks
    origin: Origin = step.origin._replace(
        subject=kernel_name(names),
        tokens=(*tokens[:at], *new.tokens, *tokens[at + 1 :]),
        blocks=blocks and blocks.given(numbers),
    )
    return LaunchStep(
        step.device, origin, [*step.slots[:slot], *new.slots, *step.slots[slot + 1 :]], numbers, writes, names
    )


@attrs.frozen
class _Prologue:
    recipe: Recipe
    dtype: DType

    def view(self, parts: Sequence[Any], numbers: Sequence[Node]) -> View:
        return _FusedView(self.recipe, self.dtype, parts, ())


@attrs.frozen
class _Epilogue(_Prologue):
    def view(self, parts: Sequence[Any], numbers: Sequence[Node]) -> View:
        return _FusedView(self.recipe, self.dtype, parts[1], parts[0])


class _FusedView(View):
    def __init__(self, recipe: Recipe, dtype: DType, inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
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
