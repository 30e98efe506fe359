"""RMS and layer normalisation. One group takes one row, and computes in at least float32."""

from __future__ import annotations

from ext import lang as kl
from ext import ops
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor
from ext.errors import InvalidArgument, ShapeError
from ext.lang.recording import replayed
from ext.nn.common import as_rows, require_real, shaped, widened
from ext.ops import checks
from ext.ops.folding import power_of_two, vector_width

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
        """`x / sqrt(mean(x^2) + eps) * weight` along the last axis, in the dtype of `x`."""
        _check("rms_norm", x, weight, None, eps)
        return _scaled(x, widened(x), weight, None, eps)

    @staticmethod
    def layer_norm(
        x: FloatTensor, weight: FloatTensor | None = None, bias: FloatTensor | None = None, *, eps: float = 1e-5
    ) -> FloatTensor:
        """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, in the dtype of `x`."""
        _check("layer_norm", x, weight, bias, eps)
        wide = widened(x)
        return _scaled(x, wide - ops.mean(wide, axis=-1, keepdims=True), weight, bias, eps)


rms_norm = _Normalisation.rms_norm
layer_norm = _Normalisation.layer_norm


@kl.kernel
def _normalise(
    x: kl.In,
    weight: kl.In | None,
    bias: kl.In | None,
    out: kl.Out,
    eps: float,
    centre: kl.Const[bool],
    width: kl.Const[int],
) -> None:
    row, n = kl.group_id(), x.shape[1]
    starts = range(kl.local_id() * width, n, kl.group_size() * width)
    zeros = kl.vector(kl.cast(0, kl.widened(x.dtype)), width=width)
    mean, totals, squares = 0, zeros, zeros
    if centre:
        for start in starts:
            totals += kl.load(x, (row, start), width=width)
        mean = kl.group_sum(sum(totals)) / n
    for start in starts:
        centred = kl.load(x, (row, start), mean, width=width) - mean
        squares += centred * centred
    factor = 1 / kl.sqrt(kl.group_sum(sum(squares)) / n + eps)
    for start in starts:
        value = (kl.load(x, (row, start), width=width) - mean) * factor
        if weight is not None:
            value *= kl.load(weight, start, width=width)
        kl.store(out, (row, start), value if bias is None else value + kl.load(bias, start, width=width))


def _by_rows(x: DispatchTensor, weight: Optional, bias: Optional, eps: float, centre: bool) -> DispatchTensor:
    rows, properties = as_rows(x), x.device.properties
    out, width = ops.empty(rows.shape, dtype=x.dtype, device=x.device), vector_width(properties, x.dtype)
    wanted = min(max(power_of_two(rows.shape[1] // width // 2), 32), properties.group_size)
    group = 1 if properties.kind == "cpu" else wanted
    _normalise.launch(rows, weight, bias, out, float(eps), centre, width, groups=rows.shape[0], group=group)
    return shaped(out, x.shape)


@implements(rms_norm, KERNELS)
@replayed
def _rms_norm(x: DispatchTensor, weight: Optional, eps: float) -> DispatchTensor:
    _check("rms_norm", x, weight, None, eps)
    return _by_rows(x, weight, None, eps, centre=False)


@implements(layer_norm, KERNELS)
@replayed
def _layer_norm(x: DispatchTensor, weight: Optional, bias: Optional, eps: float) -> DispatchTensor:
    _check("layer_norm", x, weight, bias, eps)
    return _by_rows(x, weight, bias, eps, centre=True)
