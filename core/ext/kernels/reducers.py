"""The arithmetic of each kind of reduction. A kind is a string, and its state is a tuple of scalars or vectors.

| fold | state | results |
|---|---|---|
| add, mul, min, max, any, all, count | the running value | it; for mean, it over a divisor |
| extremes | the least integer, and the greatest | both |
| argmax, argmin | the extreme, and its position | the position |
| var, std | the count, the mean, and the sum of squared distances from it | the sum over a divisor, or its root |
| moments | the same | the mean's distance from the first element; the sum over a divisor |
| dot | the sums of x y and of y, for a second tensor y | both over a divisor |
| covariance | the same, with x's distance from its first element | both over a divisor |
| softmax, log_softmax | the maximum, and the sum of exp(x - maximum) | the maximum; the sum's reciprocal or logarithm |
| norm | the sums of the squares of x scaled up, as it is, and scaled down | the root of the one that is in range |
"""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.dtypes import DType

POSITIONS, MOMENTS, POWERS = ("argmax", "argmin"), ("var", "std", "moments"), ("softmax", "log_softmax")
TRUTHS, PRODUCTS = ("any", "all", "count"), ("dot", "covariance")
#: The reductions that `ext.jit` can fuse into a block kernel.
FUSABLE = ("add", "mean", "min", "max", "any", "all", "var", "std", *POSITIONS)
_LEAST, _GREATEST = ("min", "argmin", "all", "extremes"), ("max", "argmax", "any", *POWERS)


def neutral(fold: str, dtype: DType) -> Any:
    """The reduction's identity element in a dtype."""
    if fold in TRUTHS:
        return int(fold == "all")
    low, high = (-math.inf, math.inf) if dtype.is_float or dtype.is_complex else dtypes.int_range(dtype)
    return high if fold in _LEAST else low if fold in _GREATEST else int(fold == "mul")


def state_dtypes(fold: str, running: DType, position: DType) -> tuple[DType, ...]:
    """The dtype of each part of a state."""
    if fold in POSITIONS:
        return running, position
    return (running,) * (2 if fold in (*POWERS, *PRODUCTS, "extremes") else 3 if fold in (*MOMENTS, "norm") else 1)


@kl.func
def combine(fold: str, a: Any, b: Any) -> Any:
    """Combine two values of a reduction whose state is a single value."""
    if fold in _LEAST:
        return kl.minimum(a, b)
    return kl.maximum(a, b) if fold in _GREATEST else a * b if fold == "mul" else a + b


@kl.func
def _beats(fold: str, new: Any, best: Any) -> Any:
    """Whether a value is strictly more extreme. NaN is the most extreme of all."""
    return ~(new <= best if fold == "argmax" else new >= best) & (best == best)


@kl.func
def _fade(a: Any, b: Any) -> Any:
    """exp(-|a - b|), which is 1 also for equal infinities. A GPU has an instruction for exp2."""
    gap = kl.where(a == b, 0, abs(a - b))
    return kl.exp2(gap * -math.log2(math.e)) if kl.properties().kind == "gpu" and a.dtype.bits == 32 else kl.exp(-gap)


@kl.func
def _norm_scale(dtype: DType) -> float:
    return 2.0**600 if dtype.bits == 64 else 2.0**86


@kl.func
def step(fold: str, state: Any, value: Any, position: Any, inside: Any, seen: Any) -> Any:
    """Add the thread's `seen`th element, counted from 1, to a state. It is the identity unless `inside`."""
    if fold in POSITIONS:
        better = _beats(fold, value, state[0])
        return kl.where(better, value, state[0]), kl.where(better, position, state[1])
    if fold in MOMENTS:  # Welford's update
        count, mean, squares = state
        distance = kl.where(inside, value - mean, 0)
        move = distance * (1 / seen)
        return kl.where(inside, seen, count), mean + move, squares + distance * (distance - move)
    if fold in POWERS:
        return join(fold, state, (value, 1))
    if fold == "extremes":
        return join(fold, state, (value, kl.where(inside, value, state[1])))
    if fold == "norm":
        sizes = value * _norm_scale(value.dtype), value, value * (1 / _norm_scale(value.dtype))
        return tuple([total + size * size for total, size in zip(state, sizes)])
    return (combine(fold, state[0], value),)


@kl.func
def join(fold: str, a: Any, b: Any) -> Any:
    """Merge two states."""
    if fold in POSITIONS:
        second = _beats(fold, b[0], a[0]) | (~_beats(fold, a[0], b[0]) & (b[1] < a[1]))
        return kl.where(second, b[0], a[0]), kl.where(second, b[1], a[1])
    if fold in MOMENTS:  # Chan's formula
        count, distance = a[0] + b[0], b[1] - a[1]
        move = distance * (b[0] / kl.maximum(count, 1))
        return count, a[1] + move, a[2] + b[2] + distance * a[0] * move
    if fold in POWERS:
        fade, rises = _fade(a[0], b[0]), b[0] > a[0]
        return kl.maximum(a[0], b[0]), kl.where(rises, a[1], b[1]) * fade + kl.where(rises, b[1], a[1])
    if fold == "extremes":
        return kl.minimum(a[0], b[0]), kl.maximum(a[1], b[1])
    return tuple([combine(fold, *pair) for pair in zip(a, b)])


@kl.func
def _of_vector(fold: str, value: Any) -> Any:
    if value.dtype.is_complex and fold != "mul":
        return complex(sum(value.real), sum(value.imag))
    if fold == "mul":
        lanes = [
            complex(value.real[k], value.imag[k]) if value.dtype.is_complex else value[k] for k in range(value.width)
        ]
        return math.prod(lanes)
    return min(value) if fold in _LEAST else max(value) if fold in _GREATEST else sum(value)


@kl.func
def of_lanes(fold: str, state: Any, nowhere: int) -> Any:
    """Merge the states in a vector's lanes. `nowhere` is greater than every position."""
    if state[0].width == 1:
        return state
    if fold in POSITIONS:
        best = _of_vector(fold, state[0])
        return best, min(kl.where(_beats(fold, best, state[0]), nowhere, state[1]))
    if fold in MOMENTS:
        count = sum(state[0])
        mean = sum(state[0] * state[1]) / kl.maximum(count, 1)
        return count, mean, sum(state[2] + state[0] * (state[1] - mean) * (state[1] - mean))
    if fold in POWERS:
        top = max(state[0])
        return top, sum(state[1] * _fade(state[0], top))
    if fold == "extremes":
        return min(state[0]), max(state[1])
    return tuple([_of_vector(fold, each) for each in state])


@kl.func
def results(fold: str, state: Any, divisor: Any) -> Any:
    """Turn a final state into the reduction's results."""
    if fold in POSITIONS:
        return (state[1],)
    if fold == "extremes":
        return state
    if fold == "moments":
        return state[1], state[2] / divisor
    if fold in PRODUCTS:
        return state[0] / divisor, state[1] / divisor
    if fold in MOMENTS:
        return (state[2] / divisor if fold == "var" else kl.sqrt(state[2] / divisor),)
    if fold in POWERS:
        total = kl.where(kl.isfinite(state[0]), state[1], math.nan)
        return state[0], 1 / total if fold == "softmax" else kl.log(total)
    if fold == "norm":
        scale = _norm_scale(state[1].dtype)
        tiny, huge = state[1] < scale**-0.7, kl.isinf(state[1])
        root = kl.sqrt(kl.where(tiny, state[0], kl.where(huge, state[2], state[1])))
        return (kl.where(tiny, root * (1 / scale), kl.where(huge, root * scale, root)),)
    return (state[0] / divisor if fold == "mean" else state[0],)
