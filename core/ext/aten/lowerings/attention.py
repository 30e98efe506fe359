"""The four ATen ops of scaled dot-product attention, and their gradients. Their tensors are [b, h, t, d]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ext import nn, ops
from ext.aten.lowerings.table import CallInfo, lowers
from ext.aten.rewrites import ATTENTIONS
from ext.dispatch.tensor import DispatchTensor as Tensor
from ext.nn import sdpa


def _serves(call: CallInfo, *args: Any) -> bool:
    """It gives one answer for a forward op and its backward op, since only ours can read our logsumexp."""
    named = dict(zip(call.names, args))
    q, k, v = named["query"], named["key"], named["value"]
    # CUDA's flash op alone, which has no mask, counts a causal query's position from the end.
    aligned = "attn_mask" in named or "attn_bias" in named or not named["is_causal"] or q.shape[2] == k.shape[2]
    fits = q.ndim == 4 and q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3]
    return call.paired and aligned and fits and not named["dropout_p"] and sdpa.has_kernels(q, k, v, call.device)


def _swapped(x: Tensor) -> Tensor:
    return ops.permute_dims(x, (0, 2, 1, 3))


def _arguments(named: dict[str, Any], whole_mask: bool = False) -> tuple[Any, ...]:
    """Those of `flash_attention`. Our causal queries are the last positions, and PyTorch's the first."""
    q, k, v = (_swapped(named[name]) for name in ("query", "key", "value"))
    mask, causal, (t, s) = named.get("attn_mask", named.get("attn_bias")), named["is_causal"], (q.shape[1], k.shape[1])
    if mask is not None and not whole_mask:
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.strides)]
    if causal and t != s:
        seen = ops.arange(t, device=q.device)[:, None] >= ops.arange(s, device=q.device)
        mask = seen if mask is None else ops.where(seen, mask, -math.inf) if mask.kind == "float" else seen & mask
    scale = 1 / math.sqrt(q.shape[3]) if named["scale"] is None else float(named["scale"])
    return q, k, v, mask, None, scale, None, 0 if causal and t == s else None, None


def _resized(rows: Tensor, count: int, width: int) -> Tensor:
    """The first `count` of each row, padded to a width."""
    return nn.pad(rows[..., :count], [(0, 0), (0, 0), (0, width - count)]) if width > count else rows[..., :count]


@lowers(" ".join(ATTENTIONS), kinds="float", when=_serves)
def _attention(call: CallInfo, *args: Any) -> Sequence[Tensor | None]:
    q, k, v, mask, _, scale, _, after, _ = given = _arguments(dict(zip(call.names, args)))
    # The other results are the state of a generator, and the like.
    rest = [ops.zeros(each.shape, each.dtype, device=call.device) if each else None for each in call.results[2:]]
    if not call.wanted[1]:
        return _swapped(nn.attention(q, k, v, causal=after == 0, scale=scale, mask=mask)), None, *rest
    (out, sums), shape = sdpa.flash_attention(*given), call.result(1).shape
    return _swapped(out), ops.reshape(_resized(sums, q.shape[1], shape[2]), shape), *rest


@lowers(" ".join(f"{name}_backward" for name in ATTENTIONS), kinds="float", when=_serves)
def _attention_backward(call: CallInfo, grad: Tensor, *args: Any) -> Sequence[Tensor | None]:
    named = dict(zip(call.names[1:], args))
    needs = frozenset(name for name, wanted in zip(("q", "k", "v", "mask"), call.wanted) if wanted)
    given, (b, h, t, _) = _arguments(named, "mask" in needs), grad.shape
    sums = _resized(ops.reshape(named["logsumexp"], (b, h, -1)), t, sdpa.padded_length(t))
    found = sdpa.flash_backward((_swapped(grad), sums), (_swapped(named["out"]), sums), needs, *given)
    return [*(_swapped(found[name]) if name in needs else None for name in "qkv"), found["mask"]]
