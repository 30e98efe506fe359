"""Attention over a paged KV cache."""

from __future__ import annotations

import math

from ext import dtypes, ops
from ext.compiler import Properties
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor, QuantizedTensor
from ext.errors import ShapeError
from ext.kernels import attention as prefill
from ext.kernels import decode, decode_cpu, decode_tiles
from ext.lang.recording import replayed
from ext.nn.common import as_entries, as_int32, require_real, shaped
from ext.nn.paging import paged
from ext.nn.sdpa import WIDEST_HEAD, checked_window, forward_for, operand_dtype
from ext.ops import checks
from ext.tiles.operand import Operand

_SHORTEST_PROMPT = 16  # queries; fewer would leave most of a tile empty, so they take the split-KV decode kernel
_LONGEST_WHOLE = 4096  # tokens; in a batch of uneven lengths, a longer sequence would finish last if it were not split


@extension(name="ext.nn")
class _Attention:
    @staticmethod
    def paged_attention(
        q: FloatTensor,
        k_pool: FloatTensor | QuantizedTensor,
        v_pool: FloatTensor | QuantizedTensor,
        table: IntTensor,
        lengths: IntTensor,
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> FloatTensor:
        """Attention of q [b, h, d] or [b, t, h, d] over a paged KV cache.

        The pools are [pages, page, kv_h, d], and each h / kv_h query heads share a KV head. `table` [b, pages] lists
        each sequence's pages, and `lengths` [b] counts its tokens. The t queries are a sequence's last tokens. Each
        sees the tokens up to itself, or only the last `window` of those. `scale` defaults to 1 / sqrt(d). A query that
        sees nothing gives zeros. One that sees a token with no page gives NaN.

        >>> keys, values = ext.ones((4, 2, 1, 4)), ext.full((4, 2, 1, 4), 7.0)  # 4 pages of 2 tokens
        >>> table, lengths = ext.asarray([[3, 1]]), ext.asarray([3])
        >>> ext.nn.paged_attention(ext.ones((1, 1, 4)), keys, values, table, lengths).tolist()
        [[[7.0, 7.0, 7.0, 7.0]]]
        """
        raise NotImplementedError


paged_attention = _Attention.paged_attention


@implements(paged_attention, KERNELS)
@replayed
def _paged_attention(
    q: DispatchTensor,
    k_pool: DispatchTensor,
    v_pool: DispatchTensor,
    table: DispatchTensor,
    lengths: DispatchTensor,
    scale: float | None,
    window: int | None,
) -> DispatchTensor:
    require_real("paged_attention", q, k_pool, v_pool)
    fits = q.ndim in (3, 4) and k_pool.ndim == 4 and v_pool.shape == k_pool.shape and q.shape[-1] == k_pool.shape[3]
    fits = fits and table.ndim == 2 and table.shape[:1] == lengths.shape == q.shape[:1]
    if not fits or not k_pool.shape[2] or q.shape[-2] % k_pool.shape[2]:
        raise ShapeError(
            "paged_attention needs q [b, h, d] or [b, t, h, d], pools [pages, page, kv_h, d] with kv_h dividing h, a "
            f"table [b, pages] and lengths [b], got {q.shape}, {k_pool.shape}, {v_pool.shape}, {table.shape} and "
            f"{lengths.shape}"
        )
    device, reach = q.device, checked_window("paged_attention", window) or (1 << 31) - 1
    _, t, _, d = full = q.shape if q.ndim == 4 else (q.shape[0], 1, *q.shape[1:])
    if not q.size:
        return ops.empty_like(q)
    entries, lengths = Operand(as_entries(table), "b, s"), as_int32(lengths)
    pools = paged(k_pool, entries), paged(v_pool, entries)
    scale = 1 / math.sqrt(d) if scale is None else float(checks.real("paged_attention", "scale", scale))
    if t >= _SHORTEST_PROMPT and d <= WIDEST_HEAD and k_pool.size and table.size:
        alike = all(
            pool.kind == "quantized" or pool.dtype is q.dtype or pool.dtype.bits == 8 for pool in (k_pool, v_pool)
        )
        factor = operand_dtype(q.dtype) if alike else dtypes.widened(q.dtype)
        variant, out = (
            prefill.AttentionVariant(factor, 1e-30 < scale < 1e30, ragged_queries=True),
            ops.empty(full, dtype=q.dtype, device=device),
        )
        before = None if window is None else reach - 1
        dense = k_pool.dtype is v_pool.dtype is q.dtype and k_pool.kind == v_pool.kind == "float"
        kernel = forward_for(q, table.shape[1] * k_pool.shape[1], before, 0) if dense else prefill.forward
        kernel.launch(q, *pools, lengths, scale, before, 0, None, None, variant, out, None)
        prefill.nan_if_unmapped.launch(entries.values, lengths, *k_pool.shape[:2], reach, out)
        return out
    limits = k_pool.shape[0], scale * math.log2(math.e), reach if reach < table.shape[1] * k_pool.shape[1] else None
    return shaped(_decoded(shaped(q, full), k_pool, v_pool, entries, lengths, limits), q.shape)


def _decoded(
    q: DispatchTensor,
    k_pool: DispatchTensor,
    v_pool: DispatchTensor,
    entries: Operand,
    lengths: DispatchTensor,
    limits: tuple[int, float, int | None],
) -> DispatchTensor:
    """The decode path, for a few queries. `limits` are the kernels' pages, scale and window."""
    (b, t, h, d), properties, table = q.shape, q.device.properties, entries.values
    sharing, on_cpu = h // k_pool.shape[2], properties.kind == "cpu"
    by_tiles = decode_tiles.serves(q, k_pool, v_pool) and table.size > 0
    shape = decode_cpu.shape_for(sharing, d) if on_cpu else decode.shape_for(properties, sharing, d)
    groups = b * t * (k_pool.shape[2] * -(-sharing // decode_tiles.ROWS) if by_tiles else h // shape.heads)
    tokens = limits[2] or table.shape[1] * k_pool.shape[1]
    # A multiprocessor holds four groups with three stages, or six with two, which may save a second wave.
    crowded = by_tiles and 4 < groups / properties.compute_units <= 6 and tokens <= _LONGEST_WHOLE
    splits = 1 if crowded else _splits(properties, groups, tokens)
    real = dtypes.widened(q.dtype)
    parts = ops.empty((b, t, h, splits, d), dtype=q.dtype if splits == 1 else real, device=q.device)
    sizes = None if splits == 1 else ops.empty((b, t, h, splits), dtype=real, device=q.device)
    cache = paged(k_pool, entries), paged(v_pool, entries), table, lengths
    if by_tiles:
        own, *results = (
            x if x is None else shaped(x, (b, t, h // sharing, sharing, *x.shape[3:])) for x in (q, parts, sizes)
        )
        decode_tiles.attend_for(d, 2 if crowded else 3).launch(own, *cache, *results, *limits)
    else:
        grid = {"groups": (b, t, splits, h // shape.heads), "group": (1, 1, 1, shape.group)}
        (decode_cpu if on_cpu else decode).attend.launch(q, *cache, parts, sizes, *limits, shape, **grid)
    if sizes is None:
        return parts
    decode.merge(parts, sizes, merged := ops.empty(q.shape, dtype=q.dtype, device=q.device))
    return merged


def _splits(properties: Properties, groups: int, tokens: int) -> int:
    """The number of KV splits: enough to fill the device.

    On a GPU a long sequence gets more, or it would finish last.
    """
    units = properties.compute_units
    if properties.kind == "cpu":
        return max(min(2 * units // groups, tokens // 256, decode.MOST_SPLITS), 1)
    resident = 4 * units
    waves = min(max(groups * tokens // (2048 * resident), 1), 4)
    # A last wave that is mostly empty would cost as much as a full one.
    options = (max(each * resident // groups, 1) for each in range(waves, 5 if waves > 1 else 2))
    wanted = max(options, key=lambda n: round(n * groups / (n * groups + -n * groups % resident), 1))
    return max(min(wanted, tokens // 32, decode.MOST_SPLITS), 1)
