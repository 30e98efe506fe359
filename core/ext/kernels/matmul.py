"""The one matmul kernel, for dense, batched, strided, quantized and projected operands alike.

Split-K serves a matmul with too few tiles to fill the device, or with a very long k. Each split writes its own float32
matrix, and a second kernel adds those in order, so results are reproducible bit for bit.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler.blocks import tile_sizes
from ext.compiler.blocks.ir import Schedule
from ext.compiler.blocks.tile_tables import MatmulSchedule
from ext.dispatch import memory
from ext.dispatch.structs import struct
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels.matmul_operands import MatmulOperand, aligned
from ext.kernels.tile_sources import TileSource, store, tile_of

_SMALL_OPERAND = 1 << 16  # elements


class MatmulOptions(NamedTuple):
    """The kernel's compile-time options. A pair has one item for each operand."""

    #: The dtype that each operand is cast to, if any, and the accumulator's dtype.
    casts: tuple[DType | None, DType | None]
    total: DType
    transposed: tuple[bool, bool] = (False, False)
    #: Whether the operands are swapped, so that b is the MMA's A operand.
    flipped: bool = False
    #: The block size of each operand's separate scales; 0 for one scale per row.
    blocks: tuple[int, int] = (0, 0)


@kl.func
def read(x: Any, batch: Any, rows: Any, k: Any, form: Any, side: int) -> Any:
    """An operand's [rows, k] tile. Its batch axes broadcast."""
    at = tuple([each % extent for each, extent in zip(batch[len(batch) + 2 - len(x.shape) :], x.shape)])
    tile = tile_of(x, (*at, k, rows)).T if form.transposed[side] else tile_of(x, (*at, rows, k))
    return tile if form.casts[side] is None else tile.astype(form.casts[side])


@kl.func
def accumulate(left: Any, right: Any, m: Any, n: Any, start: Any, stop: Any, form: Any, scales: Any = None) -> Any:
    """Accumulate `left(k) @ right(k).T`. Block scales are applied at each step, and other scales at the end."""
    first, second = (1, 0) if form.flipped else (0, 1)
    acc = kl.zeros((n, m) if form.flipped else (m, n), dtypes.float32 if any(form.blocks) else form.total)

    def scaled(tile: Any, position: Any, by_block: bool) -> Any:
        for side in () if scales is None else (0, 1):
            if (form.blocks[side] > 0) == by_block:
                own = scales[side][(m, n)[side], position // max(form.blocks[side], 1)]
                tile = tile * (own[:, None] if side == first else own)
        return tile

    for k in kl.tiles(start, stop):
        both = left(k), right(k)
        acc += scaled(both[first] @ both[second].T, k.start, True)
    acc = scaled(acc, 0, False)
    return acc.T if form.flipped else acc


@kl.func
def _with_bias(tile: Any, bias: Any, index: Any) -> Any:
    """The bias's leading axes align with the last batch axes."""
    return tile if bias is None else tile + bias[(*index[len(index) - 1 - bias.ndim : -2], index[-1])]


@struct
class _Product(TileSource):
    a: kl.In
    b: kl.In
    scales: tuple[kl.In, ...] | None
    bias: kl.In | None
    #: The length of each split of k, if any. The result's first axis then numbers the splits.
    span: int | None
    form: kl.Const[MatmulOptions]

    @kl.func
    def tile(self, index: Any) -> Any:
        a, b, span, form, at, (m, n) = self.a, self.b, self.span, self.form, index[:-2], index[-2:]
        depth = a.shape[-2 if form.transposed[0] else -1]
        start = 0 if span is None else at[0] * span * tile_sizes.SPAN_UNIT
        stop = depth if span is None else min(start + span * tile_sizes.SPAN_UNIT, depth)
        left, right = (lambda k: read(a, at, m, k, form, 0)), (lambda k: read(b, at, n, k, form, 1))
        return _with_bias(accumulate(left, right, m, n, start, stop, form, self.scales), self.bias, index)

    def fusible_inputs(self) -> Sequence[str]:
        """An operand is read once for each tile of the other, so a prologue pays only in a small matmul."""
        small = all(math.prod(getattr(x, "shape", [math.inf])) <= _SMALL_OPERAND for x in (self.a, self.b))
        return ("a", "b") if small else ()


@struct
class _SplitSum(TileSource):
    parts: kl.In
    bias: kl.In | None

    @kl.func
    def tile(self, index: Any) -> Any:
        acc = kl.zeros(index[-2:], self.parts.dtype)
        for s in kl.tiles(self.parts.shape[0], size=4):
            acc += self.parts[(s, *index)].sum(axis=0)
        return _with_bias(acc, self.bias, index)


@functools.lru_cache(maxsize=256)
def schedule_of(tiles: MatmulSchedule) -> Schedule:
    """These tile sizes, for a kernel whose loops are named m, n and k."""
    sizes = (("k", tiles.k), ("m", tiles.m), ("n", tiles.n))
    return Schedule(tuple((name, size) for name, size in sizes if size), tiles.subgroups, tiles.stages)


def options_for(a: MatmulOperand, b: MatmulOperand, dtype: DType, tiles: MatmulSchedule) -> MatmulOptions:
    """The options for multiplying two operands in a dtype."""
    total = dtypes.widened(dtype) if dtype.is_float else dtype if dtype.bits >= 32 else dtypes.int32
    few = min(tiles.m, tiles.n)
    # A GEMV applies scales to its accumulator, which is exact and faster than rounding each value.
    exact = (few <= (2 if each.scales_pairs and dtype is dtypes.bfloat16 else each.exact_rows) for each in (a, b))
    casts = (None if each.dtype is dtype or (tiles.thin and own) else dtype for each, own in zip((a, b), exact))
    return MatmulOptions(tuple(casts), total, (a.transposed, b.transposed), tiles.flipped, (a.block, b.block))  # type: ignore[arg-type]


def multiply_into(
    out: DispatchTensor,
    a: MatmulOperand,
    b: MatmulOperand,
    dtype: DType,
    bias: Any = None,
    tiles: MatmulSchedule | None = None,
) -> None:
    """`out = a @ b.mT + bias`, for a [..., m, k] and b [..., n, k] that may be rounded to `dtype`."""
    *batch, m, n = out.shape
    if not out.size:
        return
    properties, count = out.device.properties, math.prod(batch)
    a, b = aligned(a, n), aligned(b, m)
    tiles = tiles or tile_sizes.choose(properties, dtype, count, m, n, a.traits, b.traits)
    form, scales = options_for(a, b, dtype, tiles), None if a.scales is None else (a.scales, b.scales)
    if not tiles.span:
        store(out, _Product(a.source, b.source, scales, bias, None, form), schedule_of(tiles))
        return
    shape = (-(-a.depth // (tiles.span * tile_sizes.SPAN_UNIT)), *out.shape)
    parts = memory.allocate(out.device, Layout.of(shape, dtypes.float32 if scales else form.total))
    store(parts, _Product(a.source, b.source, scales, None, tiles.span, form), schedule_of(tiles))
    store(out, _SplitSum(parts, bias))
