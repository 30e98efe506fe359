"""Built-in ops written in other ops, for the calls that no rule covers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ext import dtypes, ops
from ext.dispatch.spec import Implementation, Op
from ext.dispatch.tensor import DispatchTensor

_LAYERS = "gelu silu linear rms_norm layer_norm standardised cross_entropy rope flash_attention flash_gradients"
#: The ops with a backward rule whose body has the same derivative.
DIFFERENTIABLE = frozenset({"ext.index_add", "ext.binned", *(f"ext.nn.{name}" for name in _LAYERS.split())})


def of(op: Op, kind: str) -> Implementation | None:
    """An op's default body, or the one here for "vmap" or "jvp"."""
    return Implementation(body, body) if (body := _BODIES[kind].get(op.id)) else op.default


def _reduce(x: DispatchTensor, op: str, dtype: Any) -> Any:
    """The public reductions have rules."""
    if op in ("add", "mul"):
        return (ops.sum if op == "add" else ops.prod)(x, 1, dtype)
    return ops.astype((ops.min if op == "min" else ops.max)(x, 1), dtype, copy=False)


def _rope(
    x: DispatchTensor, positions: DispatchTensor, base: float, interleaved: bool, frequencies: DispatchTensor | None
) -> Any:
    if frequencies is None or frequencies.ndim != 1 or 2 * frequencies.size > x.shape[-1]:
        return NotImplemented
    if positions.ndim > x.ndim - 2:
        return NotImplemented
    pairs, real = frequencies.size, dtypes.widened(x.dtype)
    angles = ops.astype(ops.broadcast_to(positions, x.shape[:-2]), real)[..., None, None] * ops.astype(
        frequencies, real
    )
    cos, sin, turning = ops.cos(angles), ops.sin(angles), x[..., : 2 * pairs]
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else (turning[..., :pairs], turning[..., pairs:])
    turned = ops.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
    return ops.concat([ops.astype(ops.reshape(turned, turning.shape), x.dtype), x[..., 2 * pairs :]], axis=-1)


def _flash_attention(q: DispatchTensor, k: DispatchTensor, v: DispatchTensor, mask: Any, *rest: Any) -> Any:
    """It materialises all the scores. Only kernels read the logsumexp, so that needs no derivative."""
    from ext.nn import sdpa

    stopped: Any = (None if x is None else x.detach() for x in (q, k, v, mask))
    return sdpa.composed(q, k, v, mask, *rest), sdpa.flash_attention(*stopped, *rest)[1]


def _paged_attention(
    q: DispatchTensor, k_pool: Any, v_pool: Any, table: DispatchTensor, lengths: DispatchTensor, *rest: Any
) -> DispatchTensor:
    """The kernel's values, with the derivative of attention over the gathered pages."""
    from ext import nn, quant

    scale, window = rest[:2]
    exact = nn.paged_attention(q.detach(), k_pool.detach(), v_pool.detach(), table, lengths, scale=scale, window=window)
    queries, real = q if q.ndim == 4 else q[:, None], dtypes.widened(q.dtype)
    pages = ops.clip(table, 0, k_pool.shape[0] - 1)
    k, v = (
        ops.reshape(quant.dequantize(x) if x.kind == "quantized" else x, (len(table), -1, *x.shape[3:]))
        for x in (ops.take(pool, pages, axis=0) for pool in (k_pool, v_pool))
    )
    own = lengths[:, None, None, None] + ops.arange(-queries.shape[1], 0, device=q.device)[:, None]
    behind = own - ops.arange(k.shape[1], device=q.device)
    seen = (behind >= 0) & (behind < (math.inf if window is None else window))
    used = ops.any(seen, axis=(1, 2))[..., None, None]  # a slot that no query sees may hold anything
    k, v = (ops.where(used, ops.astype(x, real), 0) for x in (k, v))
    found = ops.reshape(nn.attention(ops.astype(queries, real), k, v, scale=scale, mask=seen), q.shape)
    return exact + ops.astype(found - found.detach(), q.dtype)


_BOTH: dict[str, Callable[..., Any]] = {"ext.primitives.reduce": _reduce, "ext.nn.rope": _rope}
_BODIES: dict[str, dict[str, Callable[..., Any]]] = {
    "vmap": _BOTH,
    "jvp": _BOTH | {"ext.nn.flash_attention": _flash_attention, "ext.nn.paged_attention": _paged_attention},
}
