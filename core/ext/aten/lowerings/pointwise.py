"""Elementwise ops. Operands first take the dtype that PyTorch promotes them to, since our rules differ."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch._inductor.inductor_prims  # noqa: F401 - it defines prims::fma

from ext import dtypes, nn, ops
from ext import lang as kl
from ext.aten.lowerings.table import CallInfo, Kinds, lowers
from ext.aten.values import memory_order, unpermuted
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor as Tensor
from ext.dtypes import DType


def fits(number: Any, dtype: DType) -> bool:
    """False for a number that PyTorch would wrap or refuse."""
    if isinstance(number, complex):
        return dtype.is_complex
    if not isinstance(number, int | float) or not dtype.is_integer:
        return True
    return math.isfinite(number) and dtypes.fits(int(number), dtype)


def _in_memory_order(function: Callable[..., Any], shape: tuple[int, ...], operands: Sequence[Any]) -> Tensor:
    """The result lies as the first whole operand does, so that an image's channels stay last between convolutions."""
    whole = (x for x in operands if isinstance(x, Tensor) and x.shape == shape and not x._layout.overlaps_itself)
    lead = next(whole, None)
    if lead is None or lead._layout.contiguous:
        return ops.broadcast_to(function(*operands), shape)
    order = memory_order(lead.strides)
    moved = (
        ops.permute_dims(ops.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape), order) if isinstance(x, Tensor) else x
        for x in operands
    )
    return unpermuted(function(*moved), order)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`x` in a dtype. A float wraps into a small integer, and a complex number loses its imaginary part."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_complex and not (dtype.is_complex or dtype is dtypes.bool):
        x = ops.real(x)
    if x.kind == "float" and dtype.is_integer and dtype.bits < 32:
        x = converted(x, dtypes.int32)
    return _in_memory_order(lambda each: ops.astype(each, dtype), x.shape, [x])


@lowers("_to_copy prims::convert_element_type", kinds="number")
def _convert(call: CallInfo, x: Tensor, *_: Any) -> Tensor:
    return converted(x, call.dtype)


def _promoted(call: CallInfo, operands: Sequence[Any]) -> list[Any]:
    """In a comparison a number is rounded to the tensor's dtype. In arithmetic on small floats it stays float32."""
    dtype, found = call.common or call.dtype, []
    for x in operands:
        if isinstance(x, Tensor):
            x = converted(x, dtype)
        elif x is not None and (dtype.is_integer or dtype is dtypes.bool or not any(map(_is_tensor, operands))):
            x = ops.full((), x, dtype, device=call.device)
        elif x is not None and not isinstance(x, complex):
            with np.errstate(over="ignore"):
                x = float(np.float64(x).astype(dtype.dtype) if call.common and dtype.is_float else x)
        found.append(x)
    return found


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def promoted_call(call: CallInfo, function: Callable[..., Any], *operands: Any) -> Tensor:
    """An elementwise function of operands that are promoted as PyTorch would promote them."""
    return _in_memory_order(function, call.shape, _promoted(call, operands))


def _numbers_fit(call: CallInfo, *args: Any) -> bool:
    return all(fits(each, call.common or call.dtype) for each in args)


def elementwise(
    names: str, function: Callable[..., Any], count: int = 1, kinds: Kinds = "real", compares: bool = False
) -> None:
    """Register an elementwise function. The first `count` arguments are operands, and it gets the others unchanged."""

    @lowers(names, when=_numbers_fit, kinds=kinds, compares=compares)
    def lowering(call: CallInfo, *args: Any) -> Tensor:
        return promoted_call(call, lambda *operands: function(*operands, *args[count:]), *args[:count])


def _on_own_dtype(names: str, function: Callable[..., Any], kinds: Kinds = "real") -> None:
    lowers(names, kinds=kinds)(lambda call, *args: _in_memory_order(function, call.shape, args))


@kl.elementwise
def _scaled_sum(a: Any, b: Any, alpha: Any) -> Any:
    return a + alpha * b


@lowers("add.Tensor add.Scalar prims::add", when=_numbers_fit, kinds="number")
def _add(call: CallInfo, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return promoted_call(call, ops.add, a, b) if alpha == 1 else promoted_call(call, _scaled_sum, a, b, alpha)


@lowers("sub.Tensor sub.Scalar prims::sub", when=_numbers_fit, kinds="number")
def _subtract(call: CallInfo, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    if alpha == 1:
        return promoted_call(call, ops.subtract, a, b)
    return promoted_call(call, lambda x, y, factor: _scaled_sum(x, y, -factor), a, b, alpha)


@lowers("rsub.Tensor rsub.Scalar", when=_numbers_fit, kinds="number")
def _subtract_from(call: CallInfo, a: Any, b: Any, alpha: Any) -> Tensor:
    return _subtract(call, b, a, alpha)


@kl.elementwise
def _fmod(a: Any, b: Any) -> Any:
    if a.dtype.is_float:
        return kl.fmod(a, b)
    rest = a % b
    return kl.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding == "floor":
        return ops.floor_divide(a, b)
    if (a if _is_tensor(a) else b).kind == "float":
        return ops.trunc(ops.divide(a, b)) if rounding else ops.divide(a, b)
    return (a - _fmod(a, b)) // b


@kl.elementwise
def _power(x: Any, exponent: kl.Const[float]) -> Any:
    """The exponents that PyTorch also treats apart."""
    if abs(exponent) == 0.5:
        return kl.sqrt(x) if exponent > 0 else kl.rsqrt(x)
    whole = x if abs(exponent) == 1 else x * x if abs(exponent) == 2 else x * x * x
    return whole if exponent > 0 else 1 / whole


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar prims::pow", when=_numbers_fit)
def _pow(call: CallInfo, x: Any, y: Any) -> Tensor:
    if call.dtype.is_float and not _is_tensor(y) and y in (1, 2, 3, 0.5, -0.5, -1, -2):
        return promoted_call(call, lambda each: _power(each, float(y)), x)
    return promoted_call(call, ops.pow, x, y)


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@kl.elementwise
def _sign(x: Any) -> Any:
    return kl.cast(x > 0, dtypes.int32) - kl.cast(x < 0, dtypes.int32)


@kl.elementwise
def _exp2(x: Any) -> Any:
    return kl.exp2(x)


@kl.elementwise
def _ignoring_nan(a: Any, b: Any, greater: kl.Const[bool]) -> Any:
    return kl.where((b != b) | ((a > b) if greater else (a < b)), a, b)


@kl.elementwise
def _threshold_gradient(grad: Any, x: Any, threshold: Any) -> Any:
    return kl.where(x <= threshold, 0, grad)


@lowers("where.self prims::where", kinds="number")
def _where(call: CallInfo, condition: Tensor, a: Any, b: Any) -> Tensor:
    operands = [*_promoted(call, [a, b]), converted(condition, dtypes.bool)]
    return _in_memory_order(lambda x, y, chosen: ops.where(chosen, x, y), call.shape, operands)


@lowers("masked_fill.Scalar masked_fill.Tensor", when=_numbers_fit, kinds="number")
def _masked_fill(call: CallInfo, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(call, mask, value, x)


@lowers("complex", kinds="number")
def _complex(call: CallInfo, real: Tensor, imaginary: Tensor) -> Tensor:
    out = ops.empty(call.shape, call.dtype, device=call.device)
    for part, source in enumerate((real, imaginary)):
        memory.component(out, part)[...] = source
    return out


@lowers("polar", kinds="number")
def _polar(call: CallInfo, size: Tensor, angle: Tensor) -> Tensor:
    return _complex(call, size * ops.cos(angle), size * ops.sin(angle))


def _whole_or(function: Callable[..., Any], x: Tensor) -> Any:
    return function(x) if x.kind == "float" else x


for _name in "sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split():  # noqa: SIM905
    elementwise(f"{_name} prims::{_name}", getattr(ops, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(f"{_name} prims::{_name}", functools.partial(_whole_or, getattr(ops, _name)))
for _name in ("maximum", "minimum", "atan2", "hypot", "nextafter"):
    elementwise(f"{_name} prims::{_name}", getattr(ops, _name), 2)
for _name in ("and", "or", "xor"):
    _names = f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor prims::bitwise_{_name}"
    elementwise(_names, getattr(ops, f"bitwise_{_name}"), 2)
    _on_own_dtype(f"logical_{_name}", getattr(ops, f"logical_{_name}"))
for _name, _function in zip(
    ("eq", "ne", "lt", "le", "gt", "ge"),
    (ops.equal, ops.not_equal, ops.less, ops.less_equal, ops.greater, ops.greater_equal),
):
    elementwise(f"{_name}.Tensor {_name}.Scalar prims::{_name}", _function, 2, "number", compares=True)

elementwise("mul.Tensor mul.Scalar prims::mul", ops.multiply, 2, "number")
elementwise("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode prims::div", _divide, 2, "number")
elementwise("prims::fma", lambda a, b, c: _scaled_sum(c, a, b), 3)  # Dynamo writes the steps of optimisers with it
elementwise("floor_divide floor_divide.Scalar", ops.floor_divide, 2)
elementwise("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor prims::remainder", ops.remainder, 2)
elementwise("fmod.Tensor fmod.Scalar prims::fmod", _fmod, 2)
elementwise("copysign.Tensor copysign.Scalar", ops.copysign, 2)
elementwise("fmax prims::fmax", lambda a, b: _ignoring_nan(a, b, True), 2)
elementwise("fmin prims::fmin", lambda a, b: _ignoring_nan(a, b, False), 2)
elementwise("__lshift__.Tensor __lshift__.Scalar prims::shift_left", ops.bitwise_left_shift, 2)
elementwise("__rshift__.Tensor __rshift__.Scalar prims::shift_right_arithmetic", ops.bitwise_right_shift, 2)
elementwise("clamp clamp.Tensor", _clamp, 3)
elementwise("clamp_min clamp_min.Tensor", ops.maximum, 2)
elementwise("clamp_max clamp_max.Tensor", ops.minimum, 2)
elementwise("neg prims::neg", ops.negative, 1, "number")
elementwise("reciprocal prims::reciprocal", ops.reciprocal)
elementwise("rsqrt prims::rsqrt", lambda x: _power(x, -0.5))
elementwise("exp2 prims::exp2", _exp2)
elementwise("sign sgn prims::sign", _sign)
elementwise("bitwise_not prims::bitwise_not", ops.bitwise_invert)
elementwise("conj_physical _conj_physical prims::conj_physical", ops.conj, 1, "number")
elementwise("erf prims::erf", nn.erf)
elementwise("relu", nn.relu)
elementwise("sigmoid", nn.sigmoid)
elementwise("silu", nn.silu)
elementwise("gelu", nn.gelu)
elementwise("threshold_backward", _threshold_gradient, 3)
_on_own_dtype("abs prims::abs", ops.abs, "number")
_on_own_dtype("logical_not", ops.logical_not)
_on_own_dtype("isnan", ops.isnan)
_on_own_dtype("isinf", ops.isinf)
_on_own_dtype("prims::isfinite", ops.isfinite)
_on_own_dtype("signbit prims::signbit", ops.signbit)
