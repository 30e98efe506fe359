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


def _distances_backward(grad: Any, a: Any, b: Any, p: float, distances: Any) -> Any:
    if p not in (1, 2):
        raise NotImplementedError
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    weights = grad if p == 1 else torch.where(distances == 0, 0, grad / distances)
    return (weights.unsqueeze(-1) * (gaps.sign() if p == 1 else gaps)).sum(-2)


def _index_reduce(x: Any, axis: int, index: Any, source: Any, how: str, *, include_self: bool = True) -> Any:
    index = index.long().reshape([-1 if at == axis % x.ndim else 1 for at in range(x.ndim)]).expand(source.shape)
    return x.scatter_reduce(axis, index, source, how, include_self=include_self)


def _trilinear(a: Any, b: Any, c: Any, *axes: Any) -> Any:
    """`F.bilinear` and its gradients, as an einsum. `axes` has those that each operand lacks, then those to sum."""
    every = range(a.ndim + len(axes[0]))
    *inputs, output = ("".join(chr(97 + k) for k in every if k not in own) for own in axes[:4])
    return torch.einsum(f"{','.join(inputs)}->{output}", a, b, c)


def _shrink_backward(grad: Any, x: Any, threshold: float) -> Any:
    return torch.where(x.abs() <= threshold, 0, grad)


def _angle(x: Any) -> Any:
    if x.is_complex():
        return torch.atan2(*torch.view_as_real(x).unbind(-1)[::-1])
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x < 0, torch.pi, torch.where(x.isnan(), x, 0))


def _cholesky_inverse(factor: Any, upper: bool = False) -> Any:
    return torch.cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device), factor, upper)


def _search_rows(
    keys: Any, values: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Any:
    """`searchsorted` in each row of the keys, by bisection: each step decides one bit of the result."""
    count, right, dtype = keys.shape[-1], right or side == "right", torch.result_type(keys, values)
    keys = (keys if sorter is None else keys.gather(-1, sorter)).to(dtype)
    rows = (values.reshape(-1) if keys.ndim == 1 else values).to(dtype)
    found = torch.zeros_like(rows, dtype=torch.int64)
    for bit in reversed(range(count.bit_length())):
        ahead = found + (1 << bit)
        key = keys.gather(-1, ahead.clamp(max=count) - 1)
        found = torch.where((ahead > count) | (key > rows if right else key >= rows), found, ahead)
    return found.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


_OURS: dict[Any, Callable[..., Any]] = {
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten.histc.default: _histogram,
    aten._cdist_forward.default: _distances,
    aten._cdist_backward.default: _distances_backward,
    aten.index_reduce.default: _index_reduce,
    aten._trilinear.default: _trilinear,
    aten.softshrink_backward.default: _shrink_backward,
    aten.hardshrink_backward.default: _shrink_backward,
    aten.angle.default: _angle,
    aten.cholesky_inverse.default: _cholesky_inverse,
    aten.searchsorted.Tensor: _search_rows,
    aten.bucketize.Tensor: lambda x, edges, **options: torch.searchsorted(edges, x, **options),
}


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """A function of other ops that takes this one's arguments. It may raise for some of them."""
    if not isinstance(op, OpOverload):
        return None
    if op.name().startswith("aten::_foreach_"):
        return functools.partial(_for_each, op.overloadpacket.__name__.removeprefix("_foreach_"))
    return _OURS.get(op) or decomposition_table.get(op) or (op.decompose if op._can_decompose() else None)
