"""RMS and layer normalisation. They compute in at least float32."""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, Like
from ext.dtypes import DType
from ext.errors import InvalidArgument, ShapeError
from ext.kernels import rows
from ext.kernels.reduce import fold
from ext.kernels.sizing import fresh, power_of_two
from ext.nn.common import as_rows, require_real, shaped, widened
from ext.nn.standardising import standardised, standardised_gradients
from ext.ops import checks

_MAX_FUSED = 16384  # the longest row whose gradients one block sums
_MAX_ROWS = 1024  # of one running sum

Optional = DispatchTensor | None


def _check(subject: str, x: DispatchTensor, weight: Optional, bias: Optional, eps: float) -> None:
    require_real(subject, x, weight, bias)
    if not x.shape or any(each is not None and each.shape != x.shape[-1:] for each in (weight, bias)):
        given = " and ".join(str(each.shape) for each in (x, weight, bias) if each is not None)
        raise ShapeError(f"{subject} needs x [..., n], and a weight and bias [n], got {given}")
    if not checks.real(subject, "eps", eps) >= 0:
        raise InvalidArgument(f"{subject}: eps={eps} must not be negative")


def _scaled(x: DispatchTensor, centred: DispatchTensor, weight: Optional, bias: Optional, eps: float) -> DispatchTensor:
    result = centred / ops.sqrt(ops.mean(centred * centred, axis=-1, keepdims=True) + eps)
    result = result if weight is None else result * weight
    return ops.astype(result if bias is None else result + bias, x.dtype, copy=False)


@extension(autodiff=True, name="ext.nn")
class _Normalisation:
    @staticmethod
    def rms_norm(x: FloatTensor, weight: FloatTensor | None = None, *, eps: float = 1e-6) -> FloatTensor:
        """`x / sqrt(mean(x^2) + eps) * weight` along the last axis, in the dtype of `x`.

        >>> ext.nn.rms_norm(ext.asarray([[1.0, 7.0]])).tolist()
        [[0.2, 1.4]]
        """
        _check("rms_norm", x, weight, None, eps)
        return _scaled(x, widened(x), weight, None, eps)

    @staticmethod
    def layer_norm(
        x: FloatTensor, weight: FloatTensor | None = None, bias: FloatTensor | None = None, *, eps: float = 1e-5
    ) -> FloatTensor:
        """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, in the dtype of `x`.

        >>> ext.nn.layer_norm(ext.asarray([[1.0, 7.0]])).tolist()
        [[-1.0, 1.0]]
        """
        _check("layer_norm", x, weight, bias, eps)
        wide = widened(x)
        return _scaled(x, wide - ops.mean(wide, axis=-1, keepdims=True), weight, bias, eps)


rms_norm = _Normalisation.rms_norm
layer_norm = _Normalisation.layer_norm


def _is_long(x: DispatchTensor) -> bool:
    """Whether a row is too long for one block, as those of `group_norm` often are."""
    return x.shape[1] > _MAX_FUSED


def _by_rows(x: DispatchTensor, weight: Optional, bias: Optional, eps: float, centre: bool) -> DispatchTensor:
    matrix = as_rows(x)
    if centre and weight is None and bias is None and _is_long(matrix):
        return shaped(standardised(matrix[None], None, None, float(eps)), x.shape)
    out = ops.empty_like(matrix)
    if x.size:
        rows.normalise.launch(matrix, weight, bias, out, float(eps), centre)
    return shaped(out, x.shape)


@implements(rms_norm, KERNELS)
def _rms_norm(x: DispatchTensor, weight: Optional, eps: float) -> DispatchTensor:
    _check("rms_norm", x, weight, None, eps)
    return _by_rows(x, weight, None, eps, centre=False)


@implements(layer_norm, KERNELS)
def _layer_norm(x: DispatchTensor, weight: Optional, bias: Optional, eps: float) -> DispatchTensor:
    _check("layer_norm", x, weight, bias, eps)
    return _by_rows(x, weight, bias, eps, centre=True)


@extension(autodiff=True, name="ext.nn")
class _Gradients:
    @staticmethod
    def norm_gradients(
        grad: FloatTensor,
        x: FloatTensor,
        weight: FloatTensor | None,
        eps: float,
        centre: bool,
        for_weight: DType | None,
        for_bias: DType | None,
    ) -> tuple[FloatTensor, ...]:
        """For matrices: the gradient of `x`, and then those of the weight and the bias, if their dtypes are given."""
        g, wide = widened(grad), widened(x)
        centred = wide - ops.mean(wide, axis=1, keepdims=True) if centre else wide
        factor = 1 / ops.sqrt(ops.mean(centred * centred, axis=1, keepdims=True) + eps)
        scaled, pulled = centred * factor, g if weight is None else g * weight
        along = pulled - scaled * ops.mean(pulled * scaled, axis=1, keepdims=True)
        found = (along - ops.mean(pulled, axis=1, keepdims=True) if centre else along) * factor
        return found, *(ops.sum(terms, axis=0) for terms, wanted in ((g * scaled, for_weight), (g, for_bias)) if wanted)


@implements(_Gradients.norm_gradients, KERNELS)
def _norm_gradients(
    grad: DispatchTensor,
    x: DispatchTensor,
    weight: Optional,
    eps: float,
    centre: bool,
    for_weight: DType | None,
    for_bias: DType | None,
) -> Any:
    (count, n), properties, wanted = x.shape, x.device.properties, (for_weight, for_bias)
    if _is_long(x) and centre and weight is None and for_bias is None:
        return (standardised_gradients(grad[None], x[None], None, eps)[0][0],)
    if not x.size or _is_long(x):
        return NotImplemented
    # Writing a block's partial sums costs as much as a few rows, so use the fewest blocks that fill the device.
    blocks = properties.compute_units * (4 if properties.kind == "cpu" else 12288 // power_of_two(max(n, 1024)) or 1)
    unit = max(2048 // power_of_two(n), 1)
    span = -(-min(-(-count // blocks), _MAX_ROWS) // unit) * unit
    shares = [fresh(x, (-(-count // span), n), dtypes.widened(x.dtype)) if dtype else None for dtype in wanted]
    rows.normalise_gradient.launch(grad, x, weight, out := ops.empty_like(x), *shares, span, eps, centre)
    return out, *(
        fold(each, "add", (0,), [dtype])[0] for each, dtype in zip(shares, wanted) if dtype and each is not None
    )


def _backward(
    grad: DispatchTensor,
    x: DispatchTensor,
    weight: Optional,
    bias: Any,
    eps: float,
    needs: frozenset[str],
    centre: bool,
) -> dict[str, Any]:
    wanted = {
        name: each.dtype for name, each in (("weight", weight), ("bias", bias)) if name in needs and each is not None
    }
    found, *others = _Gradients.norm_gradients(
        as_rows(grad), as_rows(x), weight, float(eps), centre, wanted.get("weight"), wanted.get("bias")
    )
    return {"x": shaped(found, x.shape), **dict(zip(wanted, others))}


@backward(rms_norm)
def _rms_norm_backward(
    grad: DispatchTensor, x: DispatchTensor, weight: Optional, eps: float, needs: Any
) -> dict[str, Any]:
    return _backward(grad, x, weight, None, eps, needs, centre=False)


@backward(layer_norm)
def _layer_norm_backward(
    grad: DispatchTensor, x: DispatchTensor, weight: Optional, bias: Like, eps: float, needs: Any
) -> dict[str, Any]:
    return _backward(grad, x, weight, bias, eps, needs, centre=True)
