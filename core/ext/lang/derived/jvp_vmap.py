"""A launch inside `ext.jvp` or `ext.vmap`, as the launch of a derived kernel one level down."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ext import debug, dtypes
from ext.autodiff import saving
from ext.compiler.derivatives import batches, blocks, dataflow, tangents
from ext.compiler.derivatives.memories import Temp, Tensors
from ext.compiler.ir import Block
from ext.dispatch.levels import TransformLevel
from ext.dispatch.tensor import DispatchTensor
from ext.lang.derived.calls import KernelCall
from ext.lang.derived.sources import Rewritten, Source, derived
from ext.lang.frontend.views import Array
from ext.lang.launching import Grid
from ext.lang.parameters import NARROW_LIMIT


class _Tangent(Rewritten):
    """The `jvp` kernel. It takes the source's tensors, and then the tangents of the `varying` ones."""

    def __init__(self, source: Source, varying: Sequence[int]) -> None:
        tensors, twins = source.tensors, {k: Temp("share", None, k) for k in varying}
        body = blocks.prepared(source.body, tensors) if source.trace else source.body
        dataflow.active_in(body, tensors, varying)
        written: set[int | Temp] = {*tensors.written, *(twins[k] for k in varying if k in tensors.written)}
        super().__init__(source, "jvp", body, [*range(len(tensors.arrays)), *twins.values()], written)
        self._twins = twins

    def finished(self, body: Block, substitutes: Mapping[int | Temp, Array], arrays: Sequence[Array]) -> Block:
        own = self.source.tensors
        twins = {k: substitutes[twin] for k, twin in self._twins.items()}
        return tangents.with_tangents(body, Tensors(arrays[: len(own.arrays)], own.written), twins)


class _Batched(Rewritten):
    """The `vmap` kernel. It takes the source's tensors, and the `varying` ones have a leading batch axis."""

    def __init__(self, source: Source, varying: Sequence[int]) -> None:
        tensors = source.tensors
        super().__init__(source, "vmap", source.body, range(len(tensors.arrays)), tensors.written)
        self._varying = varying
        self.obstacle = batches.obstacle(source.body, tensors, varying)

    def substitutes(self, arrays: Sequence[Array]) -> Mapping[int | Temp, Array]:
        return {k: _example(array) if k in self._varying else array for k, array in enumerate(arrays)}

    def finished(self, body: Block, substitutes: Mapping[int | Temp, Array], arrays: Sequence[Array]) -> Block:
        tensors = Tensors(list(substitutes.values()), self.source.tensors.written)
        wholes = {k: arrays[k] for k in self._varying}
        if self.source.trace:
            return batches.batch_blocks(body, tensors, wholes)
        return batches.batch_threads(body, tensors, wholes, self.source.context.group is not None)


def _example(whole: Array) -> Array:
    buffer, offset, *rest = whole.node.args
    strides = rest[len(rest) // 2 :][1 : len(whole.shape)]
    return Array(buffer, whole.dtype, offset, whole.shape[1:], strides, whole.access)


def launch_below(call: KernelCall, level: TransformLevel, run: Callable[[KernelCall], None]) -> None:
    """Run a launch on a transform's untracked tensors. `run` makes a launch one level down."""
    written = call.written()
    if any(map(level.varies, call.tensors)):
        for k in written:
            level.expand(call.tensors[k], call.tensors[k]._storage.used)  # type: ignore[attr-defined]
    varying = tuple(k for k, tensor in enumerate(call.tensors) if level.varies(tensor))
    with level.outside():
        lowered = [level.lower(tensor) for tensor in call.tensors]
        if not varying:
            calls = [call.on(lowered)]
        elif level.kind == "jvp":
            pushed: list[Any] = [level.tangent(call.tensors[k]) for k in varying]
            kernel, grid = _kept(call, _Tangent, varying), call.origin.grid
            calls = [kernel.call([*lowered, *pushed], call.numbers, (), grid, _schedule(call))]
        else:
            calls = _batched(call, lowered, varying, level.size)
        for each in calls:
            for k in each.written():
                if each.tensors[k]._storage.kept:
                    saving.preserve(each.tensors[k]._storage)
            run(each)


def _schedule(call: KernelCall) -> Any:
    return call.origin.blocks and call.origin.blocks.schedule


def _kept(call: KernelCall, kind: type[Any], varying: tuple[int, ...], wide: bool = False) -> Any:
    plans, key = call.device.root._plans, (kind, varying, wide, *call.key)
    kernel = plans.get(key)
    if kernel is None or not kernel.source.context.guards.hold():
        kernel = plans.put(key, derived(call, (kind, varying), lambda source: kind(source, varying), wide=wide)[0])
    return kernel


def _batched(
    call: KernelCall, lowered: Sequence[DispatchTensor], varying: tuple[int, ...], size: int
) -> list[KernelCall]:
    grid = call.origin.grid
    if not call.origin.blocks:
        grid = Grid((size, *grid.extents), grid.group and (1, *grid.group))
    reaches = (max(x.size, x._layout.end * (1 + x.dtype.is_complex)) for x in lowered)
    wide = max(math.prod(grid.extents) * math.prod(grid.group or ()), *reaches) > NARROW_LIMIT
    kernel = _kept(call, _Batched, varying, wide and dtypes.int64 in call.device.properties.dtypes)
    if not kernel.obstacle:
        return [kernel.call(lowered, call.numbers, (), grid, _schedule(call))]
    if debug.level:
        debug.log(f"{call.origin.subject} under vmap: a launch for each of {size} examples, since {kernel.obstacle}")
    return [call.on([x[n] if k in varying else x for k, x in enumerate(lowered)]) for n in range(size)]
