"""Composes a tile source, such as a matmul, with its prologue and its epilogue, into the source of one block kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from ext import lang as kl
from ext.dispatch.structs import struct
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.graph.expressions import Load, Number, Recipe, Value, leaves, rounded
from ext.graph.launches import kernel_name
from ext.graph.steps import LaunchStep, Place, TileStep
from ext.kernels.tile_sources import TileSource, pieces_of, scheduled
from ext.lang.blocks import tiles
from ext.lang.frontend.functions import Builtin
from ext.lang.parameters import ANY_INPUT, Arguments, Fields, Role


@kl.func
def _loaded(x: Any, axes: Any, index: Any) -> Any:
    """A tile of a tensor that varies along only some axes, ready to broadcast. With no `axes`, x is a number."""
    if axes is None:
        return x
    first = len(index) - len(pieces_of(index))
    cut = [k for k in axes if k >= first]
    return x[tuple([index[k] if k in axes else None for k in range(len(index)) if k in axes or (cut and k > cut[0])])]


@struct
class _Elementwise(TileSource):
    """A function of another source's tile, if there is one, and of the same tile of some tensors."""

    inner: TileSource | None
    inputs: tuple[DispatchTensor | Number, ...]
    axes: tuple[tuple[int, ...] | None, ...]
    function: Builtin
    #: For a prologue, the shape of the tensor that it replaces.
    shape: tuple[int, ...]

    @kl.func
    def tile(self, index: Any) -> Any:
        own = () if self.inner is None else (self.inner.tile(index),)  # first, so that no load waits in registers
        found = self.function(*own, *[_loaded(x, axes, index) for x, axes in zip(self.inputs, self.axes)])
        return found if own else kl.full(pieces_of(index), found[0])

    @classmethod
    @functools.cache
    def _fields(cls) -> Fields:
        constants = (Role(name, const=(object,)) for name in ("axes", "function"))
        inner, shape = Role("inner", "in", optional=True), Role("shape", items=Role("an extent", numbers=(int,)))
        return Fields(cls, (inner, Role("inputs", items=ANY_INPUT), *constants, shape))


@functools.lru_cache(maxsize=4096)
def _on_tiles(recipe: Recipe, first: DType | None) -> Builtin:
    """With `first`, its first argument is rounded to that dtype, as if it had been stored."""

    def on_numbers(head: Any, *rest: Any) -> tuple[Any, ...]:
        return tuple(recipe.emit([rounded(head, first) if first else head, *rest], 1))

    return Builtin(lambda *args: tiles.active().lift(on_numbers, args))


def _applied(roots: Sequence[Value], shape: tuple[int, ...], step: TileStep | None = None) -> _Elementwise:
    """The source of some values. It takes a step's target from that step's source."""
    own = [Load(step.target)] if step else []
    given = [leaf for leaf in leaves(roots) if leaf not in own]
    function = _on_tiles(Recipe.of(roots, [*own, *given]), step.target.dtype if step else None)
    inputs = tuple(leaf.place.squeezed().tensor if isinstance(leaf, Load) else leaf for leaf in given)
    axes = tuple(tuple(sorted(leaf.place.axes)) if isinstance(leaf, Load) else None for leaf in given)
    return _Elementwise(step.source if step else None, inputs, axes, function, shape)


def fusible_inputs(step: TileStep) -> dict[str, Place]:
    """The tensors that a prologue could replace, by the names of their fields."""
    given = {name: getattr(step.source, name) for name in step.source.fusible_inputs()}
    return {name: Place.of(x._storage, x._layout) for name, x in given.items() if type(x) is DispatchTensor and x.size}


def with_prologue(step: TileStep, field: str, value: Value, names: Sequence[str]) -> TileStep:
    """The step, computing a value in place of one of its `fusible_inputs`."""
    source = attrs.evolve(step.source, **{field: _applied([value], getattr(step.source, field).shape)})  # type: ignore[misc]
    # Its loads may need more shared memory than the operand's did, so the scheduler chooses the pipeline's depth.
    kernel = scheduled(step.kernel, attrs.evolve(step.kernel._schedule, stages=None))
    return attrs.evolve(step, source=source, kernel=kernel, names=(*names, *step.names))


def launch_of(step: TileStep) -> LaunchStep:
    """The launch of a step's kernel."""
    work, arguments = step.epilogue, Arguments(step.kernel.name)
    source = _applied(work.values, (), step) if work else step.source
    targets = [place for place, _ in work.outputs] if work else [step.target]
    arguments.add(step.kernel._roles, (source, [place.tensor for place in targets]))
    origin = step.kernel._origin(arguments)
    if len(step.names) > 1:
        origin = origin._replace(subject=kernel_name(step.names))
    slots: Any = arguments.storages
    return LaunchStep(step.device, origin, slots, arguments.numbers, step.writes, step.names)
