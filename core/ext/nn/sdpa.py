"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.autodiff.transforms import vjp
from ext.backend.device import Device
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import BoolTensor, DispatchTensor, FloatTensor, IntTensor
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument, KindMismatch, ShapeError
from ext.kernels import attention as kernels
from ext.lang.frontend.functions import Func
from ext.lang.recording import replayed
from ext.nn.classification import softmax
from ext.nn.common import as_int32, require_real, widened
from ext.ops import checks

Optional = DispatchTensor | None

WIDEST_HEAD = 512
_LARGE_TILES, _MANY_KEYS = kernels.forward.schedule(m=128, n=128), 768
# With no tensor cores, threads multiply from shared memory. Each needs a register tile large enough to repay its loads.
_FLOAT32_TILES = {
    kernels.forward: kernels.forward.schedule(m=128, n=64, subgroups=8, stages=2),
    kernels.backward_queries: kernels.backward_queries.schedule(m=64, n=64, subgroups=4, stages=2),
    kernels.backward_keys: kernels.backward_keys.schedule(m=64, n=64, subgroups=4, stages=2),
}
_FAR = 1 << 30  # a window that hides nothing


@extension(autodiff=True, name="ext.nn")
class _Attention:
    @staticmethod
    def attention(
        q: FloatTensor,
        k: FloatTensor,
        v: FloatTensor,
        *,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        mask: BoolTensor | FloatTensor | None = None,
        lengths: IntTensor | None = None,
        score: Func | None = None,
    ) -> FloatTensor:
        """`softmax(q k^T scale) v`, for q [b, t, h, d] and k, v [b, s, kv_h, d], in memory linear in t and s.

        Each h / kv_h query heads share a KV head (GQA). v's last axis may differ from d. `scale` defaults to 1 /
        sqrt(d).

        Query i is at position i + s - t. With `causal` it sees no later key, and with `window` only keys fewer than
        that many positions away. A query that sees nothing gives zeros.

        `mask` broadcasts to [b, h, t, s]. A boolean mask is true where a key is seen, and a float mask is added to the
        scores. `lengths` [b] hides each sequence's keys from that position on, and those may hold anything. `score` is
        a `kl.func` (s, b, h, i, j) -> s that modifies one scaled score, before any mask.

        >>> q = k = ext.ones((1, 3, 1, 4))  # equal scores, so each query averages the values that it sees
        >>> v = ext.ones((1, 3, 1, 4)) * ext.arange(3.0)[:, None, None]
        >>> ext.nn.attention(q, k, v, causal=True)[0, :, 0, 0].tolist()
        [0.0, 0.5, 1.0]
        """
        settings = _checked(q, k, v, causal, window, scale, mask, lengths, score)
        if has_kernels(q, k, v, q.device):
            return _Attention.flash_attention(q, k, v, mask, lengths, *settings, score)[0]
        return composed(q, k, v, mask, lengths, *settings, score)

    @staticmethod
    def flash_attention(
        q: FloatTensor,
        k: FloatTensor,
        v: FloatTensor,
        mask: BoolTensor | FloatTensor | None,
        lengths: IntTensor | None,
        scale: float,
        before: int | None,
        after: int | None,
        score: Func | None,
    ) -> tuple[FloatTensor, FloatTensor]:
        """The result, and each query's logsumexp in the kernels' units, as [b, h, t] with some padding."""
        raise NotImplementedError

    @staticmethod
    def flash_gradients(
        first: FloatTensor,
        result: FloatTensor,
        logsumexp: FloatTensor,
        wanted: tuple[str, ...],
        q: FloatTensor,
        k: FloatTensor,
        v: FloatTensor,
        mask: BoolTensor | FloatTensor | None,
        lengths: IntTensor | None,
        settings: tuple[float, int | None, int | None],
        score: Func | None,
    ) -> tuple[FloatTensor, ...]:
        """The gradients of the `wanted` ones among q, k, v and mask. `first` is the result's gradient."""
        return _composed_gradients(first, wanted, {"q": q, "k": k, "v": v, "mask": mask}, lengths, *settings, score)


attention = _Attention.attention
flash_attention = _Attention.flash_attention


def checked_window(subject: str, window: int | None) -> int | None:
    """A window's size, or None."""
    try:
        size = None if window is None else min(operator.index(window), _FAR)
    except TypeError:
        raise KindMismatch(f"{subject}: window must be an integer or None, got {window!r}") from None
    if size is not None and size < 1:
        raise InvalidArgument(f"{subject}: window={window} must be at least 1")
    return size


def _checked(
    q: DispatchTensor,
    k: DispatchTensor,
    v: DispatchTensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    mask: Optional,
    lengths: Optional,
    score: Func | None,
) -> tuple[float, int | None, int | None]:
    """The scale, and how many positions a query sees before and after its own."""
    require_real("attention", q, k, v, mask)
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    if not fits or (q.shape[2] % k.shape[2] if k.shape[2] else q.shape[2]):
        raise ShapeError(
            "attention needs q [b, t, h, d], and k and v [b, s, kv_h, d] with kv_h dividing h, got "
            f"{q.shape}, {k.shape} and {v.shape}"
        )
    if not q.dtype is k.dtype is v.dtype:
        raise DTypeError(f"attention needs one dtype for q, k and v, got {q.dtype}, {k.dtype} and {v.dtype}; cast them")
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if mask is not None and (mask.ndim > 4 or any(n not in (1, m) for n, m in zip(mask.shape[::-1], full[::-1]))):
        raise ShapeError(f"attention: the mask {mask.shape} does not broadcast to [b, h, t, s], which is {full}")
    if lengths is not None and lengths.shape != q.shape[:1]:
        raise ShapeError(
            f"attention: lengths must have the shape {q.shape[:1]}, one for each sequence, got {lengths.shape}"
        )
    if score is not None and not isinstance(score, Func):
        raise KindMismatch(f"attention: score must be a kl.func, got {type(score).__name__}; decorate it with @kl.func")
    if score is not None and not _takes_five(score):
        raise KindMismatch(f"attention: score must take (s, b, h, i, j), and {score.name} takes {score.signature}")
    size = checked_window("attention", window)
    reach = None if size is None else size - 1
    factor = 1 / math.sqrt(q.shape[3] or 1) if scale is None else float(checks.real("attention", "scale", scale))
    return factor, reach, 0 if causal else reach


def _takes_five(score: Func) -> bool:
    try:
        return bool(score.signature.bind(*range(5)))
    except TypeError:
        return False


def has_kernels(q: Any, k: Any, v: Any, device: Device) -> bool:
    """Whether `flash_attention` serves tensors of these shapes."""
    fits = min(q.size, k.size, v.size) > 0 and max(q.shape[3], v.shape[3]) <= WIDEST_HEAD
    return fits and device.engine.compiler is not None


@functools.lru_cache(maxsize=64)
def _as_op(score: Func) -> Any:
    return kl.elementwise(score.function)


def composed(
    q: DispatchTensor,
    k: DispatchTensor,
    v: DispatchTensor,
    mask: Optional,
    lengths: Optional,
    scale: float,
    before: int | None,
    after: int | None,
    score: Func | None,
) -> DispatchTensor:
    """For a backend with no compiler, and for empty or very wide tensors. It materialises all the scores."""
    sharing, shift = q.shape[2] // max(k.shape[2], 1), k.shape[1] - q.shape[1]
    b, h, i, j = (
        ops.reshape(ops.arange(n, dtype=dtypes.int32, device=q.device), (n, *[1] * rest))
        for n, rest in zip((q.shape[0], q.shape[2], q.shape[1], k.shape[1]), (3, 2, 1, 0))
    )
    seen = j >= 0 if lengths is None else j < lengths[:, None, None, None]
    queries, keys, values = (ops.permute_dims(widened(x), (0, 2, 1, 3)) for x in (q, k, v))
    keys, values = (
        ops.repeat(x if lengths is None else ops.where(seen.mT, x, 0), sharing, axis=1) for x in (keys, values)
    )
    s = queries @ keys.mT * scale
    s = s if score is None else _as_op(score)(s, b, h, i, j)
    if mask is not None:
        s, seen = (s, seen & mask) if mask.dtype is dtypes.bool else (s + mask, seen & (mask != -math.inf))
    seen = seen if after is None else seen & (j - i <= shift + after)
    seen = seen if before is None else seen & (j - i >= shift - before)
    some = ops.any(ops.broadcast_to(seen, s.shape), axis=-1, keepdims=True)
    weights = (
        ops.where(some, softmax(ops.where(seen, s, ops.where(some, -math.inf, ops.zeros_like(s)))), 0) if s.size else s
    )
    return ops.astype(ops.permute_dims(weights @ values, (0, 2, 1, 3)), q.dtype)


def _composed_gradients(grad: Any, wanted: tuple[str, ...], given: dict[str, Any], *rest: Any) -> tuple[Any, ...]:
    pullback = vjp(lambda *own: composed(*(given | dict(zip(wanted, own))).values(), *rest), *map(given.get, wanted))[1]
    return pullback(grad)


def operand_dtype(dtype: DType) -> DType:
    """The matmul operand dtype for tensors of a dtype. Softmax weights need more than 8 bits."""
    return dtypes.bfloat16 if dtype.bits == 8 else dtype


def _arguments(
    q: DispatchTensor, k: DispatchTensor, v: DispatchTensor, mask: Optional, lengths: Optional, *settings: Any
) -> tuple[Any, ...]:
    """The leading arguments of every kernel."""
    (scale, before, after, score), cells = settings, None
    if mask is not None:
        mask = _with_four_axes(mask)
        mask = ops.broadcast_to(mask, (*mask.shape[:2], q.shape[1], k.shape[1]))
        shape = (*mask.shape[:2], *(-(-n // kernels.CELL) for n in mask.shape[2:]))
        kernels.find_cells.launch(mask, cells := ops.empty(shape, dtype=dtypes.int32, device=q.device))
    late = 1e-30 < scale < 1e30 and score is None and (mask is None or mask.dtype is dtypes.bool)
    counts = None if lengths is None else as_int32(lengths)
    return (
        q,
        k,
        v,
        counts,
        scale,
        before,
        after,
        mask,
        cells,
        kernels.AttentionVariant(operand_dtype(q.dtype), late, score),
    )


def _with_four_axes(mask: DispatchTensor) -> DispatchTensor:
    return mask[(None,) * (4 - mask.ndim)] if mask.ndim < 4 else mask


def forward_for(q: DispatchTensor, keys: int, before: int | None, after: int | None) -> kl.BlockKernel:
    """The forward kernel. With many keys and wide heads, the default tiles would be bound by Hopper's L2 bandwidth."""
    seen = min(
        keys if after is None else keys - min(q.shape[1], keys) // 2, _FAR if before is None else before + (after or 0)
    )
    large = seen >= _MANY_KEYS and q.shape[1] > 64 and 64 < q.shape[3] <= 128 and q.dtype.bits == 16
    return _LARGE_TILES if large and "wgmma" in q.device.properties.intrinsics else kernels.forward


def _for_float32(kernel: kl.BlockKernel, q: DispatchTensor, v: DispatchTensor) -> kl.BlockKernel:
    fits = q.dtype is v.dtype is dtypes.float32 and 32 < q.shape[3] == v.shape[3] <= 64 and q.shape[1] >= 128
    return _FLOAT32_TILES.get(kernel, kernel) if fits and "wgmma" in q.device.properties.intrinsics else kernel


def _forward(arguments: tuple[Any, ...], *results: Optional) -> None:
    q, k, v, _, _, before, after, mask, *_ = arguments
    plain = mask is None and v.shape[3] == q.shape[3]  # anything more might not fit beside large tiles
    kernel = forward_for(q, k.shape[1], before, after) if plain else kernels.forward
    _for_float32(kernel, q, v).launch(*arguments, *results)


def _result_for(q: DispatchTensor, v: DispatchTensor) -> DispatchTensor:
    return ops.empty((*q.shape[:3], v.shape[3]), dtype=q.dtype, device=q.device)


def padded_length(t: int) -> int:
    """A row length of whole vectors. It is always longer than t, so that every length compiles to the same code."""
    return t + 4 - t % 4


def _for_each_query(q: DispatchTensor) -> DispatchTensor:
    (b, t, h, _), dtype = q.shape, dtypes.widened(q.dtype)
    return ops.empty((b, h, padded_length(t)), dtype=dtype, device=q.device)


def _untracked(
    q: DispatchTensor,
    k: DispatchTensor,
    v: DispatchTensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    mask: Optional,
    lengths: Optional,
    score: Func | None,
) -> Any:
    settings = _checked(q, k, v, causal, window, scale, mask, lengths, score)
    if not has_kernels(q, k, v, q.device):
        return NotImplemented
    _forward(_arguments(q, k, v, mask, lengths, *settings, score), out := _result_for(q, v), None)
    return out


_replayed = replayed(_untracked)


@implements(attention, KERNELS)
def _(
    q: DispatchTensor,
    k: DispatchTensor,
    v: DispatchTensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    mask: Optional,
    lengths: Optional,
    score: Func | None,
) -> Any:
    # A user's function may capture a value that changes, and only a launch checks for that.
    return (_replayed if score is None else _untracked)(q, k, v, causal, window, scale, mask, lengths, score)


@implements(_Attention.flash_attention, KERNELS)
def _(
    q: DispatchTensor,
    k: DispatchTensor,
    v: DispatchTensor,
    mask: Optional,
    lengths: Optional,
    scale: float,
    before: int | None,
    after: int | None,
    score: Func | None,
) -> tuple[DispatchTensor, DispatchTensor]:
    results = _result_for(q, v), _for_each_query(q)
    _forward(_arguments(q, k, v, mask, lengths, scale, before, after, score), *results)
    return results


@backward(_Attention.flash_attention)
def _(
    grad: Any,
    out: Any,
    needs: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    lengths: Any,
    scale: Any,
    before: Any,
    after: Any,
    score: Any,
) -> Any:
    wanted, settings, (result, logsumexp) = tuple(sorted(needs)), (scale, before, after), out
    return dict(
        zip(
            wanted,
            _Attention.flash_gradients(grad[0], result, logsumexp, wanted, q, k, v, mask, lengths, settings, score),
        )
    )


@implements(_Attention.flash_gradients, KERNELS)
def _(
    first: Any,
    result: Any,
    logsumexp: Any,
    wanted: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    lengths: Any,
    settings: Any,
    score: Any,
) -> Any:
    scale, before, after = settings
    found = flash_backward(
        (first, first), (result, logsumexp), frozenset(wanted), q, k, v, mask, lengths, scale, before, after, score
    )
    return tuple(found[name] for name in wanted)


@backward(_Attention.flash_gradients)
def _(
    wanted: Any, q: Any, k: Any, v: Any, mask: Any, lengths: Any, settings: Any, score: Any, grad: Any, first: Any
) -> Any:
    """The result and the logsumexp only save recomputation, so all the gradient flows to q, k and v."""
    given = {"q": q, "k": k, "v": v, "mask": mask}
    pullback = vjp(
        lambda first, given: _composed_gradients(first, wanted, given, lengths, *settings, score), first, given
    )[1]
    share, shares = pullback(grad)
    return {"first": share, "result": None, "logsumexp": None, **shares}


def flash_backward(
    grad: tuple[DispatchTensor, DispatchTensor],
    out: tuple[DispatchTensor, DispatchTensor],
    needs: frozenset[str],
    q: DispatchTensor,
    k: DispatchTensor,
    v: DispatchTensor,
    mask: Optional,
    lengths: Optional,
    scale: float,
    before: int | None,
    after: int | None,
    score: Func | None,
) -> dict[str, Any]:
    device, real, own = q.device, dtypes.widened(q.dtype), grad[0]
    if not own._layout.contiguous:  # such as the gradient of a sum, which no asynchronous copy could move
        own = ops.empty_like(out[0])
        own[...] = grad[0]
    kernels.row_dots.launch(out[0], own, dots := _for_each_query(q))
    given = (*_arguments(q, k, v, mask, lengths, scale, before, after, score), own, out[1], dots)
    keys_wanted = "k" in needs or "v" in needs
    # On a CPU, sequences and heads alone keep the cores busy, unless there are very few.
    sequences, cores = k.shape[0] * k.shape[2], device.properties.compute_units
    together = device.properties.kind == "cpu" and -(-sequences // cores) * cores < 1.4 * sequences
    together = together and keys_wanted and "q" in needs and "mask" not in needs
    found: dict[str, Any] = dict.fromkeys(("q", "k", "v", "mask"))
    if together:
        found["q"] = ops.zeros(q.shape, dtype=real, device=device)
    elif "q" in needs or "mask" in needs:
        summed = (
            ops.zeros(_with_four_axes(mask).shape, dtype=real, device=device)
            if mask is not None and "mask" in needs
            else None
        )
        found["q"] = ops.empty(q.shape, dtype=q.dtype, device=device)
        _for_float32(kernels.backward_queries, q, v).launch(*given, found["q"], summed)
        found["mask"] = (
            summed if summed is None or mask is None else ops.astype(ops.reshape(summed, mask.shape), mask.dtype)
        )
    if keys_wanted:
        make = ops.zeros if together and lengths is not None else ops.empty
        found["k"], found["v"] = (make(x.shape, dtype=x.dtype, device=device) for x in (k, v))
        _for_float32(kernels.backward_keys, q, v).launch(
            *given, found["q"] if together else None, found["k"], found["v"]
        )
    return found | {"q": ops.astype(found["q"], q.dtype, copy=False)} if together else found
