"""Dropout, and the AdamW optimiser."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ext import dtypes, ops, random
from ext import lang as kl
from ext.dispatch import trees
from ext.dispatch.declare import extension
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor
from ext.errors import InvalidArgument, KindMismatch, ShapeError
from ext.nn.common import require_real
from ext.ops import checks


@kl.elementwise
def _drop(x: Any, dropped: Any, scale: float) -> Any:
    return kl.where(dropped, 0, x * scale)


@extension(autodiff=True, name="ext.nn")
class _Dropout:
    @staticmethod
    def dropout(x: FloatTensor, /, p: float, key: IntTensor | None = None, *, training: bool = True) -> FloatTensor:
        """Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p). A key always gives one mask.

        >>> ext.nn.dropout(ext.ones(6), 0.5, ext.random.key(0)).tolist()
        [2.0, 2.0, 0.0, 0.0, 2.0, 0.0]
        """
        if not 0 <= checks.real("dropout", "p", p) <= 1:
            raise InvalidArgument(f"dropout: p={p} must be from 0 to 1")
        if not (checks.flag("dropout", "training", training) and p):
            return x
        if key is None:
            raise InvalidArgument("dropout needs a key from ext.random, or training=False")
        out: DispatchTensor = _drop(x, random.bernoulli(key, p, x.shape), 1 / (1 - p) if p < 1 else 0.0)
        return out


dropout = _Dropout.dropout


class AdamWState(NamedTuple):
    """The number of steps taken, and the two moments, in the structure of the parameters."""

    step: DispatchTensor
    mean: Any
    square: Any


@kl.elementwise
def _corrections(step: Any, lr: Any, decay: float, first: float, second: float, dtype: kl.Const[Any]) -> Any:
    """The factors for the weight, the first moment and the root of the second. The betas are given as logarithms."""
    rate, count = kl.cast(lr, dtype), kl.cast(step, dtype)
    return rate * decay, rate / -kl.expm1(count * first), kl.rsqrt(-kl.expm1(count * second))


@kl.elementwise
def _update(
    x: Any,
    grad: Any,
    mean: Any,
    square: Any,
    decay: Any,
    rate: Any,
    unbias: Any,
    first: float,
    second: float,
    eps: float,
) -> Any:
    """`first` and `second` are 1 - beta1 and 1 - beta2."""
    g = kl.cast(grad, mean.dtype)
    mean, square = mean + (g - mean) * first, square + (g * g - square) * second
    moved = x - (decay * x + rate * mean / (kl.sqrt(square) * unbias + eps))
    return moved, kl.cast(mean, g.dtype), kl.cast(square, g.dtype)


def _child(tree: Any, step: Any, path: trees.Path) -> Any:
    if tree is None:
        return None
    try:
        if isinstance(tree, DispatchTensor):
            raise TypeError
        return getattr(tree, step) if isinstance(step, str) else tree[step[0]]
    except (LookupError, AttributeError, TypeError):
        raise KindMismatch(f"adamw: the gradients or the state have nothing for {trees.show(path)}") from None


def _over_leaves(update: Any, path: trees.Path, params: Any, *others: Any) -> tuple[Any, ...]:
    """The new parameters and moments, as three trees. Other trees are matched by key, not by order."""
    if isinstance(params, DispatchTensor):
        return update(path, params, *others) if params.kind == "float" else (params, None, None)
    steps = list(trees.children(params))
    if not steps:
        return params, None, None
    if isinstance(others[0], list | tuple | Mapping) and len(others[0]) > len(steps):
        raise KindMismatch(f"adamw: the gradients have more entries than {trees.show(path)}")
    found = {
        step: _over_leaves(update, (*path, step), child, *(_child(tree, step, (*path, step)) for tree in others))
        for step, child in steps
    }
    return tuple(trees.rebuilt(params, {step: new[k] for step, new in found.items()}) for k in range(3))


def adamw(
    params: Any,
    grads: Any,
    state: AdamWState | None = None,
    *,
    lr: float | DispatchTensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> tuple[Any, AdamWState]:
    """One step of AdamW over a tree of tensors. Returns the new parameters, and the state for the next step.

    It changes nothing in place. A gradient of None leaves its parameter unchanged. The moments are kept in at least
    float32.

    >>> params, grads = {"w": ext.ones(2)}, {"w": ext.asarray([3.0, -3.0])}
    >>> params, state = ext.nn.adamw(params, grads, lr=0.1, weight_decay=0.0)
    >>> params["w"].tolist()
    [0.9, 1.1]
    """
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise InvalidArgument(f"adamw: betas={betas!r} must be two numbers")
    if not all(0 <= checks.real("adamw", "each beta", beta) < 1 for beta in betas):
        raise InvalidArgument(f"adamw: betas={betas} must be at least 0, and less than 1")
    if isinstance(lr, DispatchTensor) and lr.ndim:
        raise ShapeError(f"adamw: lr must be one number, got shape {lr.shape}")
    for name, value in (
        ("lr", 0 if isinstance(lr, DispatchTensor) else lr),
        ("eps", eps),
        ("weight_decay", weight_decay),
    ):
        if not checks.real("adamw", name, value) >= 0:
            raise InvalidArgument(f"adamw: {name}={value} must not be negative")
    if state is None:
        if not (tensors := trees.leaves(params, DispatchTensor)):
            raise KindMismatch("adamw: params holds no tensor")
        state = AdamWState(ops.zeros((), dtypes.int32, device=tensors[0].device), None, None)
    elif not (isinstance(state, tuple | list) and len(state) == 3 and isinstance(state[0], DispatchTensor)):
        raise KindMismatch(f"adamw: state must be None or what the last step returned, got {type(state).__name__}")
    step, logarithms = state[0] + 1, [math.log(beta) if beta else -math.inf for beta in betas]

    @functools.cache
    def factors(device: Any, dtype: Any) -> Any:
        rate = lr.to(device) if isinstance(lr, DispatchTensor) else float(lr)
        return _corrections(step.to(device), rate, float(weight_decay), *logarithms, dtype)

    def update(path: trees.Path, x: DispatchTensor, grad: Any, mean: Any, square: Any) -> Any:
        if grad is None:
            return x, mean, square
        for each in (grad, mean, square):
            if each is not None and not (isinstance(each, DispatchTensor) and each.shape == x.shape):
                got = f"shape {each.shape}" if isinstance(each, DispatchTensor) else type(each).__name__
                raise ShapeError(f"adamw: {trees.show(path)} has shape {x.shape}, and its gradient or state {got}")
        require_real("adamw", x, grad)
        dtype = dtypes.widened(x.dtype)
        if mean is None:
            mean = square = ops.zeros_like(x, dtype)
        moved, *moments = _update(x, grad, mean, square, *factors(x.device, dtype), 1.0 - betas[0], 1.0 - betas[1], eps)
        return ops.astype(moved, x.dtype, copy=False), *moments

    new, mean, square = _over_leaves(update, ("params",), params, grads, state[1], state[2])
    return new, AdamWState(step, mean, square)
