"""Activation functions. Each is one elementwise kernel, which `ext.jit` fuses with its neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension
from ext.dispatch.tensor import DenseTensor, DispatchTensor, FloatTensor
from ext.errors import InvalidArgument
from ext.nn.common import require_real


@kl.func
def _logistic(x: Any, narrow: bool) -> Any:
    """The exponential never overflows, so the derived gradient is finite too."""
    negative = kl.where(x < 0, x, -x)
    if narrow and kl.properties().kind == "gpu":  # two hardware instructions, whose error is below a 16-bit float's
        small = kl.exp2(negative * math.log2(math.e))
        return kl.where(x < 0, small, 1) * kl.rsqrt(1 + small) ** 2
    small = kl.exp(negative)
    return kl.where(x < 0, small, 1) / (1 + small)


@kl.func
def _gated(x: Any, gate: Any) -> Any:
    return kl.where(x == -math.inf, 0, x * gate)


@kl.elementwise
def _relu(x: Any, narrow: kl.Const[bool]) -> Any:
    return kl.where(x <= 0, kl.cast(0, x.dtype), x)


@kl.elementwise
def _sigmoid(x: Any, narrow: kl.Const[bool]) -> Any:
    return _logistic(x * 1.0, narrow)


@kl.elementwise
def _erf(x: Any, narrow: kl.Const[bool]) -> Any:
    return kl.erf(x * 1.0)


@kl.elementwise
def _silu(x: Any, narrow: kl.Const[bool]) -> Any:
    real = x * 1.0
    return _gated(real, _logistic(real, narrow))


@kl.elementwise
def _gelu(x: Any, narrow: kl.Const[bool]) -> Any:
    real = x * 1.0
    return _gated(real, 0.5 + 0.5 * kl.erf(real * math.sqrt(0.5)))


@kl.elementwise
def _tanh_gelu(x: Any, narrow: kl.Const[bool]) -> Any:
    real = x * 1.0
    if narrow and kl.properties().kind == "gpu":  # beyond 9.5, the gate is within 2^-110 of 0 or 1
        near, unit = min(max(real, -9.5), 9.5), -math.sqrt(8 / math.pi) * math.log2(math.e)
        root = kl.rsqrt(1 + kl.exp2(near * kl.fma(near * near, 0.044715 * unit, unit)))
        return kl.where(real < -9.5, 0, real * root * root)
    near = min(max(real, -32), 32)  # the gate is 0 or 1 long before the cube overflows
    return _gated(real, _logistic(math.sqrt(8 / math.pi) * (near + 0.044715 * near * near * near), narrow))


# These gradients are hand-written. A derived one guards each product against 0 * inf, with 4 times the instructions.
@kl.elementwise
def _silu_gradient(grad: Any, x: Any, narrow: kl.Const[bool]) -> Any:
    gate = _logistic(x, narrow)
    return grad * gate * (1 + min(max(x, -1024), 1024) * (1 - gate))


@kl.elementwise
def _gelu_gradient(grad: Any, x: Any, by_tanh: kl.Const[bool], narrow: kl.Const[bool]) -> Any:
    near = min(max(x, -40), 40)
    if not by_tanh:
        density = kl.exp(-0.5 * near * near) * (1 / math.sqrt(2 * math.pi))
        return grad * (0.5 + 0.5 * kl.erf(x * math.sqrt(0.5)) + near * density)
    linear, cubic = math.sqrt(8 / math.pi) * near, 0.044715 * near * near
    gate = _logistic(linear * (1 + cubic), narrow)
    return grad * gate * (1 + (1 - gate) * linear * (1 + 3 * cubic))


def _apply(name: str, function: Callable[..., DispatchTensor], x: DispatchTensor) -> DispatchTensor:
    require_real(name, x)
    return function(x, x.dtype.is_narrow_float)


@extension(autodiff=True, name="ext.nn")
class _Activations:
    @staticmethod
    def relu(x: DenseTensor, /) -> DenseTensor:
        """`max(x, 0)`, with the gradient 0 at 0.

        >>> ext.nn.relu(ext.asarray([-1.0, 0.0, 2.0])).tolist()
        [0.0, 0.0, 2.0]
        """
        return _apply("relu", _relu, x)

    @staticmethod
    def gelu(x: DenseTensor, /, approximate: Literal["none", "tanh"] = "none") -> FloatTensor:
        """`x` times the standard normal distribution function, or GPT-2's approximation of that with "tanh".

        >>> ext.nn.gelu(ext.asarray([-1.0, 0.0, 2.0])).tolist()
        [-0.1587, 0.0, 1.9545]
        """
        if approximate not in ("none", "tanh"):
            raise InvalidArgument(f"gelu: approximate={approximate!r} is unknown; use 'none' or 'tanh'")
        return _apply("gelu", _gelu if approximate == "none" else _tanh_gelu, x)

    @staticmethod
    def silu(x: DenseTensor, /) -> FloatTensor:
        """`x * sigmoid(x)`, also called swish.

        >>> ext.nn.silu(ext.asarray([-1.0, 0.0, 2.0])).tolist()
        [-0.2689, 0.0, 1.7616]
        """
        return _apply("silu", _silu, x)

    @staticmethod
    def sigmoid(x: DenseTensor, /) -> FloatTensor:
        """`1 / (1 + exp(-x))`.

        >>> ext.nn.sigmoid(ext.asarray([-1.0, 0.0, 2.0])).tolist()
        [0.2689, 0.5, 0.8808]
        """
        return _apply("sigmoid", _sigmoid, x)

    @staticmethod
    def erf(x: DenseTensor, /) -> FloatTensor:
        """The error function.

        >>> ext.nn.erf(ext.asarray([-1.0, 0.0, 2.0])).tolist()
        [-0.8427, 0.0, 0.9953]
        """
        return _apply("erf", _erf, x)


relu = _Activations.relu
gelu = _Activations.gelu
silu = _Activations.silu
sigmoid = _Activations.sigmoid
erf = _Activations.erf


@backward(gelu)
def _gelu_backward(grad: DispatchTensor, x: DispatchTensor, approximate: str) -> dict[str, Any]:
    return {"x": _gelu_gradient(grad, x, approximate == "tanh", x.dtype.is_narrow_float)}


@backward(silu)
def _silu_backward(grad: DispatchTensor, x: DispatchTensor) -> dict[str, Any]:
    return {"x": _silu_gradient(grad, x, x.dtype.is_narrow_float)}
