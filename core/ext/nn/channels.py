"""Batch and group normalisation, of [batch, channels, ...]. They compute in at least float32."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ext import lang as kl
from ext import ops
from ext.dispatch.declare import extension
from ext.dispatch.tensor import DispatchTensor, FloatTensor
from ext.errors import InvalidArgument, ShapeError
from ext.nn.common import require_real, widened
from ext.nn.normalisation import layer_norm
from ext.nn.standardising import standardised
from ext.ops import checks

Optional = DispatchTensor | None


def _check(subject: str, x: DispatchTensor, eps: float, *vectors: Optional) -> None:
    require_real(subject, x, *vectors)
    if x.ndim < 2 or any(each is not None and each.shape != x.shape[1:2] for each in vectors):
        given = " and ".join(str(each.shape) for each in (x, *vectors) if each is not None)
        raise ShapeError(f"{subject} needs x [batch, channels, ...], and the other tensors [channels], got {given}")
    if not checks.real(subject, "eps", eps) >= 0:
        raise InvalidArgument(f"{subject}: eps={eps} must not be negative")


@kl.elementwise
def _affine(x: Any, centre: Any, scale: Any, shift: Any, dtype: kl.Const[Any]) -> Any:
    return kl.cast((x - centre) * scale + shift, dtype)


def _by_channel(x: DispatchTensor, dtype: Any, *vectors: DispatchTensor | float) -> DispatchTensor:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    out: DispatchTensor = _affine(x, *(v if isinstance(v, float) else ops.reshape(v, shape) for v in vectors), dtype)
    return out


@extension(autodiff=True, name="ext.nn")
class _Channels:
    @staticmethod
    def batch_norm(
        x: FloatTensor,
        running_mean: FloatTensor | None = None,
        running_var: FloatTensor | None = None,
        weight: FloatTensor | None = None,
        bias: FloatTensor | None = None,
        *,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> FloatTensor:
        """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel, with the running statistics.

        With `training` it uses the batch's statistics instead, and updates the running ones **in place**.

        >>> ext.nn.batch_norm(ext.asarray([[1.0], [3.0]]), training=True).tolist()
        [[-1.0], [1.0]]
        """
        _check("batch_norm", x, eps, running_mean, running_var, weight, bias)
        if not 0 <= checks.real("batch_norm", "momentum", momentum) <= 1:
            raise InvalidArgument(f"batch_norm: momentum={momentum} must be from 0 to 1")
        if checks.flag("batch_norm", "training", training):
            others, count = (0, *range(2, x.ndim)), x.shape[0] * math.prod(x.shape[2:])
            if count < 2:
                raise ShapeError(f"batch_norm: training needs two or more values for each channel, got shape {x.shape}")
            for running, statistic in ((running_mean, ops.mean), (running_var, partial(ops.var, correction=1))):
                if running is not None:
                    new = statistic(widened(x.detach()), axis=others)
                    running.detach()[...] = (1 - momentum) * running.detach() + momentum * new
            folded = ops.reshape(x, (*x.shape[:2], count // x.shape[0]))
            return ops.reshape(standardised(folded, weight, bias, float(eps)), x.shape)
        if running_mean is None or running_var is None:
            raise InvalidArgument("batch_norm needs running_mean and running_var, or training=True")
        mean, variance = running_mean, widened(running_var)
        scale = (1 if weight is None else weight) / ops.sqrt(variance + eps)
        return _by_channel(x, x.dtype, mean, scale, 0.0 if bias is None else bias)

    @staticmethod
    def group_norm(
        x: FloatTensor,
        num_groups: int,
        weight: FloatTensor | None = None,
        bias: FloatTensor | None = None,
        *,
        eps: float = 1e-5,
    ) -> FloatTensor:
        """Normalises each sample's groups of adjacent channels, then scales and shifts each channel.

        >>> ext.nn.group_norm(ext.asarray([[1.0, 3.0, 10.0, 30.0]]), num_groups=2).tolist()
        [[-1.0, 1.0, -1.0, 1.0]]
        """
        _check("group_norm", x, eps, weight, bias)
        (groups,) = checks.integers("group_norm", "num_groups", [num_groups])
        if groups < 1 or x.shape[1] % groups:
            raise ShapeError(f"group_norm: {x.shape[1]} channels cannot be cut into {groups} equal groups")
        plain = weight is None and bias is None
        rows = ops.reshape(x if plain else widened(x), (x.shape[0] * groups, math.prod(x.shape[1:]) // groups))
        out = ops.reshape(layer_norm(rows, eps=eps), x.shape)
        if plain:
            return out
        return _by_channel(out, x.dtype, 0.0, 1.0 if weight is None else weight, 0.0 if bias is None else bias)


batch_norm = _Channels.batch_norm
group_norm = _Channels.group_norm
