"""Writing to a paged KV cache."""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.dispatch import memory
from ext.dispatch.declare import extension, implements
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor, Mut, QuantizedTensor
from ext.errors import ShapeError, Unsupported
from ext.kernels.sizing import power_of_two, vector_width
from ext.lang.recording import replayed
from ext.nn.common import as_entries, as_int32, as_rows, require_real
from ext.quant import encoding
from ext.quant.schemes import FORMATS, Scheme
from ext.tiles.operand import Operand


@extension(name="ext.nn")
class _Paging:
    @staticmethod
    def paged_write(
        pool: Mut[FloatTensor] | Mut[QuantizedTensor], table: IntTensor, positions: IntTensor, values: FloatTensor
    ) -> None:
        """Write values [b, heads, d] or [b, t, heads, d] to a pool [pages, page, heads, d], through a table [b, pages].

        `positions` is [b, t], or [b] for each sequence's first position. A position that is negative or has no page is
        skipped. A quantized pool gets new scales for these rows. A scale for the whole pool does not change, so values
        saturate. If several rows land in one slot, the last wins. With t = 1, the sequences' slots must differ.

        >>> pool, table = ext.zeros((3, 2, 1, 1)), ext.asarray([[2, 0]])  # 3 pages of 2 tokens
        >>> ext.nn.paged_write(pool, table, ext.asarray([1]), ext.ones((1, 2, 1, 1)))  # positions 1 and 2
        >>> pool[..., 0, 0].tolist()
        [[1.0, 0.0], [0.0, 0.0], [0.0, 1.0]]
        """
        raise NotImplementedError


paged_write = _Paging.paged_write


def paged(pool: DispatchTensor, table: Operand) -> Operand:
    """A pool as sequences, over (b, s, h, d)."""
    return Operand(pool, "b, s, h, d").paged(table)


@kl.func
def _position(positions: Any, b: Any, t: Any) -> Any:
    """A row's position in its sequence."""
    given = positions[b, t] if positions.ndim == 2 else positions[b]
    return given if positions.ndim == 2 or given < 0 else given + t


@kl.kernel
def _claim(positions: kl.In, table: kl.In, owners: kl.InOut, count: int, clear: kl.Const[bool]) -> None:
    b, t = kl.global_id(0), kl.global_id(1)
    s, page = _position(positions, b, t), owners.shape[1]
    if s >= 0 and s // page < table.shape[1] and table[b, s // page] < owners.shape[0]:
        at = (table[b, s // page], s % page, 0, 0)
        if clear:
            owners[at] = 0
        else:
            kl.atomic_max(owners, at, kl.cast(b * count + t, owners.dtype))


@kl.kernel
def _scatter(
    positions: kl.In, owners: kl.In | None, sources: tuple[kl.In, ...], pools: tuple[kl.Out, ...], width: kl.Const[int]
) -> None:
    b, t, h, k = kl.global_id(0), kl.global_id(1), kl.global_id(2), kl.global_id(3) * width
    s = _position(positions, b, t)
    if owners is None or kl.load(owners, (b, s, 0, 0)) == b * sources[0].shape[1] + t:
        for source, pool in zip(sources, pools):
            kl.store(pool, (b, s, h, k), kl.load(source, (b, t, h, k), width=width))


def _owners(pool: DispatchTensor, table: Operand, positions: DispatchTensor, count: int) -> Operand:
    """The number of the last row that lands in each slot. The other slots are never touched."""
    owners = ops.empty((*pool.shape[:2], 1, 1), dtype=dtypes.int32, device=pool.device)
    for clear in (True, False):
        _claim.launch(positions, table.values, owners, count, clear, threads=(positions.shape[0], count))
    return paged(owners, table)


def _encoded(pool: PackedTensor, values: DispatchTensor) -> dict[str, DispatchTensor]:
    scheme = pool.scheme
    whole = scheme.block == "tensor" and not scheme.name.startswith("fp8")
    if not isinstance(scheme, Scheme) or FORMATS[scheme.name].largest is None or whole:
        raise Unsupported(f"paged_write cannot write {scheme}; quantize the pool in blocks or per channel")
    parts = encoding.encode(as_rows(values), scheme, {name: pool.parts[name] for name in scheme.shared})
    return {name: ops.reshape(part, (*values.shape[:-1], part.shape[1])) for name, part in parts.items()}


@implements(paged_write, KERNELS)
@replayed
def _paged_write(
    pool: DispatchTensor, table: DispatchTensor, positions: DispatchTensor, values: DispatchTensor
) -> None:
    require_real("paged_write", pool, values)
    rows = values[:, None] if values.ndim == 3 else values
    fits = pool.ndim == rows.ndim == 4 and rows.shape[2:] == pool.shape[2:] and table.ndim == 2
    if not fits or table.shape[0] != rows.shape[0] or positions.shape not in (rows.shape[:1], rows.shape[:2]):
        raise ShapeError(
            "paged_write needs pool [pages, page, heads, d], table [b, pages], positions [b] or [b, t], and values "
            f"[b, heads, d] or [b, t, heads, d], got {pool.shape}, {table.shape}, {positions.shape} and {values.shape}"
        )
    if isinstance(pool, PackedTensor):
        parts = _encoded(pool, rows)
        sources, targets = [parts[name] for name in sorted(parts)], [pool.parts[name] for name in sorted(parts)]
    else:
        sources, targets = [ops.asarray(rows, copy=memory.may_overlap(rows, pool) or None)], [pool]
    entries, longest = Operand(as_entries(table), "b, s"), max(source.shape[3] for source in sources)
    pools, positions = [paged(target, entries) for target in targets], as_int32(positions)
    # A decode step cannot repeat a position, and is too short to pay for two more launches.
    owners = _owners(pool, entries, positions, rows.shape[1]) if rows.shape[1] > 1 and pool.size else None
    properties = pool.device.properties
    lanes = min(power_of_two(longest), 64) if properties.kind == "cpu" else vector_width(properties, pool.dtype)
    width = 1 if isinstance(pool, PackedTensor) else lanes
    _scatter.launch(positions, owners, sources, pools, width, threads=(*rows.shape[:3], -(-longest // width)))
