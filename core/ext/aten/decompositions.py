"""ATen ops in terms of others: PyTorch's decompositions, and ours for common ops that it has none for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch._ops import OpOverload

aten = torch.ops.aten


def _for_each(name: str, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """The `_foreach` ops of optimisers."""
    op = getattr(aten, {"norm": "linalg_vector_norm"}.get(name, name))
    count = len(next(arg for arg in args if isinstance(arg, list | tuple)))
    rows = zip(*(arg if isinstance(arg, list | tuple) else [arg] * count for arg in args))
    if name in ("addcmul", "addcdiv"):
        return [op(*row[:3], value=row[3] if len(row) > 3 else 1) for row in rows]
    return [op(*row, **kwargs) for row in rows]


def _weight_norm_backward(grad: Any, v: Any, g: Any, norms: Any, axis: int) -> Any:
    grad, v = grad.to(norms.dtype), v.to(norms.dtype)
    dots = (grad * v).sum_to_size([n if at == axis else 1 for at, n in enumerate(v.shape)])
    norms = norms.reshape(dots.shape)
    return g.reshape(dots.shape) / norms * (grad - v * dots / norms**2), (dots / norms).reshape(g.shape)


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The inference path of `torch.nn.MultiheadAttention`. A mask hides where it is not zero; type 1 is by key."""
    q, k, v = (
        F.linear(*each).unflatten(2, (heads, -1)).transpose(1, 2)
        for each in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = q * (width // heads) ** -0.5 @ k.mT
    if mask is not None:
        by_key = mask.ndim == 2 and mask_type == 1
        scores = scores.masked_fill((mask[:, None, None] if by_key else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return out, weights.mean(1) if average else weights


def _encoder_layer(x: Any, *args: Any) -> Any:
    """The inference path of `torch.nn.TransformerEncoderLayer`."""
    attention, (gelu, norm_first, eps), norms, dense = args[:6], args[6:9], args[9:13], args[13:17]
    mask, mask_type = (*args[17:], None, None)[:2]
    activation = F.gelu if gelu else F.relu
    blocks: tuple[Callable[[Any], Any], ...] = (
        lambda y: _multi_head_attention(y, y, y, *attention, mask, False, False, mask_type)[0],  # type: ignore[call-arg]
        lambda y: F.linear(activation(F.linear(y, *dense[:2])), *dense[2:]),
    )
    for block, affine in zip(blocks, (norms[:2], norms[2:])):
        norm = functools.partial(F.layer_norm, normalized_shape=x.shape[-1:], weight=affine[0], bias=affine[1], eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


def _histogram(x: Any, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    """With no range given it would have to be read from the data."""
    if low >= high:
        raise NotImplementedError
    wide = x.flatten().to(torch.promote_types(x.dtype, torch.float32))
    inside = (wide >= low) & (wide <= high)
    index = torch.where(inside, (wide - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return index.new_zeros(bins).index_add(0, index, inside.long()).to(x.dtype)


def _distances(a: Any, b: Any, p: float, _: Any) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


_OURS: dict[Any, Callable[..., Any]] = {
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten.histc.default: _histogram,
    aten._cdist_forward.default: _distances,
}


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """A function of other ops that takes this one's arguments. It may raise for some of them."""
    if not isinstance(op, OpOverload):
        return None
    if op.name().startswith("aten::_foreach_"):
        return functools.partial(_for_each, op.overloadpacket.__name__.removeprefix("_foreach_"))
    return _OURS.get(op) or decomposition_table.get(op) or (op.decompose if op._can_decompose() else None)
