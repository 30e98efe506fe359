"""Writing to a pool of pages."""

from __future__ import annotations

from ext import lang as kl
from ext import ops
from ext.dispatch import memory
from ext.dispatch.declare import extension, implements
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor, Mut, QuantizedTensor
from ext.errors import ShapeError, Unsupported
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
        """Put values [b, heads, d] or [b, t, heads, d] in a pool [pages, page, heads, d], through a table [b, pages].

        `positions` is [b, t], or [b] for the first of each sequence's. A position that is negative or has no page is
        skipped. A quantized pool gets new scales for these rows; one for the whole pool stays, and values saturate.
        """
        raise NotImplementedError


paged_write = _Paging.paged_write


def paged(pool: DispatchTensor, table: Operand) -> Operand:
    """A pool as sequences, over (b, s, h, d)."""
    return Operand(pool, "b, s, h, d").paged(table)


@kl.kernel
def _scatter(positions: kl.In, sources: tuple[kl.In, ...], pools: tuple[kl.Out, ...]) -> None:
    b, t, h, k = kl.global_id(0), kl.global_id(1), kl.global_id(2), kl.global_id(3)
    given = positions[b, t] if positions.ndim == 2 else positions[b]
    s = given if positions.ndim == 2 or given < 0 else given + t
    for source, pool in zip(sources, pools):
        kl.store(pool, (b, s, h, k), kl.load(source, (b, t, h, k)))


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
    pools = [paged(target, entries) for target in targets]
    _scatter.launch(as_int32(positions), sources, pools, threads=(*rows.shape[:3], longest))
