"""Matmuls, softmax, layer norm and cross-entropy.

A backward op is our layer's own gradient. `ext.jit` drops the forward pass that `vjp` makes, where nothing reads it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ext import dtypes, nn, ops
from ext.aten import rewrites
from ext.aten.lowerings.pointwise import converted
from ext.aten.lowerings.reductions import with_an_axis
from ext.aten.lowerings.table import CallInfo, lowers
from ext.autodiff.transforms import vjp
from ext.dispatch.tensor import DispatchTensor as Tensor
from ext.nn.classification import softmax_gradient
from ext.nn.common import widened

_REDUCTIONS: Any = ("none", "mean", "sum")


@lowers("mm bmm mv dot", kinds="number")
def _product(call: CallInfo, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@lowers("addmm", when=lambda call, *_: call.dtype.is_float)
def _product_and_sum(call: CallInfo, added: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    if alpha == beta == 1 and added.shape == b.shape[1:] and a.size:
        return nn.linear(a, b.mT, added)
    product = a @ b if alpha == 1 else widened(a @ b) * float(alpha)
    return product + (added if beta == 1 else widened(added) * float(beta)) if beta else product


@lowers("addbmm", kinds="float")
def _summed_products(call: CallInfo, added: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    depth = a.shape[0] * a.shape[2]
    a, b = ops.reshape(ops.moveaxis(a, 0, 1), (a.shape[1], depth)), ops.reshape(b, (depth, b.shape[2]))
    return _product_and_sum(call, added, a, b, beta, alpha)


@lowers("_softmax", kinds="float")
def _softmax(call: CallInfo, x: Tensor, axis: int, _: Any) -> Tensor:
    return ops.reshape(nn.softmax(with_an_axis(converted(x, call.dtype)), axis), call.shape)


@lowers("_safe_softmax", kinds="float")
def _safe_softmax(call: CallInfo, x: Tensor, axis: int, _: Any) -> Tensor:
    hidden = ops.max(with_an_axis(x), axis, keepdims=True) == -math.inf
    return ops.reshape(ops.where(hidden, 0.0, _softmax(call, x, axis, None)), call.shape)


@lowers("_log_softmax", kinds="float")
def _log_softmax(call: CallInfo, x: Tensor, axis: int, _: Any) -> Tensor:
    return ops.reshape(nn.log_softmax(with_an_axis(converted(x, call.dtype)), axis), call.shape)


@lowers("_softmax_backward_data", kinds="float")
def _softmax_backward(call: CallInfo, grad: Tensor, y: Tensor, axis: int, _: Any, log: bool = False) -> Tensor:
    return ops.reshape(softmax_gradient(with_an_axis(grad), with_an_axis(y), axis, log), call.shape)


@lowers("_log_softmax_backward_data", kinds="float")
def _log_softmax_backward(call: CallInfo, grad: Tensor, y: Tensor, axis: int, _: Any) -> Tensor:
    return _softmax_backward(call, grad, y, axis, None, log=True)


def _normalised(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    rows = ops.reshape(x, (*x.shape[: x.ndim - len(shape)], math.prod(shape)))
    weight, bias = (None if each is None else ops.reshape(each, -1) for each in (weight, bias))
    return ops.reshape(nn.layer_norm(rows, weight, bias, eps=eps), x.shape)


@lowers("native_layer_norm", kinds="float", when=lambda call, *args: args[-1] >= 0)
def _layer_norm(call: CallInfo, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    found, axes = [_normalised(x, shape, weight, bias, eps)], tuple(range(-len(shape), 0))
    if any(call.wanted[1:]):
        found += ops.mean(widened(x), axes, keepdims=True), 1 / ops.sqrt(ops.var(widened(x), axes, keepdims=True) + eps)
    return found


@lowers(rewrites.layer_norm_backward, kinds="float", when=lambda call, *args: args[-2] >= 0)
def _layer_norm_backward(
    call: CallInfo, grad: Tensor, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, _: Any
) -> list[Tensor | None]:
    given = {n: each for n, each in enumerate((x, weight, bias)) if call.wanted[n]}

    def layer(own: dict[int, Tensor]) -> Tensor:
        return _normalised(own.get(0, x), shape, own.get(1, weight), own.get(2, bias), eps)

    (found,) = vjp(layer, given)[1](grad)
    return [found.get(n) for n in range(3)]


@lowers(rewrites.cross_entropy, kinds="float")
def _cross_entropy(call: CallInfo, logits: Tensor, labels: Tensor, reduction: int, ignored: int) -> Tensor:
    labels = labels if dtypes.fits(ignored, labels.dtype) else converted(labels, dtypes.int32)
    return nn.cross_entropy(logits, labels, reduction=_REDUCTIONS[reduction], ignore_index=ignored)


@lowers(rewrites.cross_entropy_backward, kinds="float")
def _cross_entropy_backward(call: CallInfo, grad: Tensor, logits: Tensor, *args: Any) -> Any:
    return vjp(lambda x: _cross_entropy(call, x, *args), logits)[1](grad)
