"""Ops that are a function from a tile's index to its values, such as a matmul, and the block kernel that stores one.

`ext.jit` captures the source instead of the launch, and composes it with the elementwise ops before and after it.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from ext import lang as kl
from ext.compiler import Properties
from ext.compiler.arguments import Binding
from ext.compiler.blocks.ir import MAX_PIECE, Schedule
from ext.dispatch import watching
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.sizing import power_of_two, tile_size
from ext.lang.blocks.tiles import Piece
from ext.lang.frontend.functions import Builtin, Func
from ext.lang.parameters import Fields

_DEFAULT = Schedule()


class TileSource:
    """The base of an `ext.struct` whose fields are annotated as a kernel's parameters, with a `kl.func` method `tile`.

    `tile(index)` takes an integer for each leading axis of the result, and a piece for each axis that `store` cuts.
    """

    __ext_fields__: ClassVar[tuple[str, ...]]
    tile: ClassVar[Func]

    def fusible_inputs(self) -> Sequence[str]:
        """The fields that may hold another source in place of a tensor. `tile` reads them with `tile_of`."""
        return ()

    def elementwise_inputs(self) -> Sequence[DispatchTensor]:
        """The tensors that `tile` reads only at its own index, so that the result may overwrite them."""
        return ()

    @classmethod
    @functools.cache
    def _fields(cls) -> Fields:
        return Fields.of(cls, cls.__name__.lstrip("_"), ())

    @classmethod
    @functools.cache
    def _kernel_name(cls) -> str:
        """It is private, so that a trace names the kernel after the op that launches it."""
        return re.sub("_?([A-Z])", r"_\1", cls.__name__).lower()

    def __kernel_binding__(self, written: bool) -> Binding:
        return Binding(self._fields(), tuple(getattr(self, name) for name in self.__ext_fields__), ())


_is_tuple = Builtin(lambda value: isinstance(value, tuple))


@kl.func
def tile_of(x: Any, index: Any) -> Any:
    """A tile of a tensor, or of a source."""
    return x.tile(index) if _is_tuple(x) else x[index]


@Builtin
def pieces_of(index: Any) -> tuple[Any, ...]:
    """The pieces of an index, which are the shape of its tile."""
    return tuple(item for item in index if isinstance(item, Piece))


@kl.func
def positions_of(index: Any) -> Any:
    """An index's coordinates, as integers and tiles that broadcast together."""
    count = len(pieces_of(index))
    tiles = [piece.index[(..., *[None] * (count - 1 - k))] for k, piece in enumerate(index[-count:])]
    return (*index[:-count], *tiles)


@kl.func
def _unravelled(flat: Any, extents: Any) -> Any:
    index: tuple[Any, ...] = ()
    for extent in extents[:0:-1]:
        flat, index = flat // extent, (flat % extent, *index)
    return (flat, *index) if len(extents) else ()


@kl.func
def _store_tile(source: Any, outs: Any, flat: Any, pieces: Any) -> None:
    index = (*_unravelled(flat, outs[0].shape[: -len(pieces)]), *pieces)
    found = source.tile(index)
    for out, tile in zip(outs, found if _is_tuple(found) else (found,)):
        out[index] = tile


@kl.block
def _store_matrices(source: kl.In, outs: tuple[kl.Out, ...]) -> None:
    *batch, rows, columns = outs[0].shape
    for flat, m, n in kl.grid(range(math.prod(batch)), kl.tiles(rows), kl.tiles(columns)):
        _store_tile(source, outs, flat, (m, n))


@kl.block
def _store_boxes(source: kl.In, outs: tuple[kl.Out, ...]) -> None:
    *batch, planes, rows, columns = outs[0].shape
    for flat, p, m, n in kl.grid(range(math.prod(batch)), kl.tiles(planes), kl.tiles(rows), kl.tiles(columns)):
        _store_tile(source, outs, flat, (p, m, n))


def tile_elements(properties: Properties) -> int:
    """The size of a tile of elementwise work. The interpreter pays a Python call for each op on each tile."""
    return MAX_PIECE if "python" in properties.intrinsics else 4096 if properties.kind == "cpu" else 1024


def box_schedule(out: DispatchTensor) -> Schedule:
    """Tile sizes for the last three axes of memory-bound work, so that small images fill a block too."""
    properties, sizes = out.device.properties, {}
    room = min(max(power_of_two(out.size // (8 * properties.compute_units)), 128), tile_elements(properties))
    for name, extent in zip("nmp", out.shape[::-1]):
        sizes[name] = tile_size(extent, room, room if properties.kind == "cpu" else 32 if name == "n" else 2)
        room //= sizes[name]
    return Schedule(tuple(sorted(sizes.items())))


#: A copy of a kernel with another schedule, and perhaps another name.
scheduled = functools.lru_cache(maxsize=512)(kl.BlockKernel._with_schedule)


def store(out: DispatchTensor, source: TileSource, schedule: Schedule = _DEFAULT) -> None:
    """Fill a tensor that the source does not read.

    Its last two axes are cut into tiles, and the schedule calls them m and n. A size for p cuts the axis before too.
    """
    if not out.size:
        return
    kernel = _store_boxes if "p" in dict(schedule.sizes) else _store_matrices
    kernel = scheduled(kernel, schedule, source._kernel_name())
    if watching.watchers and (graph := watching.capturing()):
        out._storage.version += 1
        graph.capture_tiles(out, source, kernel)
    else:
        kernel.launch(source, (out,))
