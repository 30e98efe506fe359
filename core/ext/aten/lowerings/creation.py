"""Ops that make tensors, random ones too."""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops, random
from ext import lang as kl
from ext.aten.lowerings.pointwise import converted, fits
from ext.aten.lowerings.table import CallInfo, lowers
from ext.dispatch.tensor import DispatchTensor as Tensor


def _full(call: CallInfo, value: Any) -> Tensor:
    single = converted(value, call.dtype) if isinstance(value, Tensor) else None
    return ops.broadcast_to(
        ops.full((), value, call.dtype, device=call.device) if single is None else single, call.shape
    )


def _filling(names: str, position: int) -> None:
    """The value is the argument at a position."""
    register = lowers(names, kinds="number", when=lambda call, *args: fits(args[position], call.dtype))
    register(lambda call, *args: _full(call, args[position]))


_filling("scalar_tensor prims::scalar_tensor", 0)
_filling("full full_like fill.Scalar fill.Tensor prims::fill", 1)
_filling("new_full", 2)
lowers("ones ones_like new_ones", kinds="any")(lambda call, *_: _full(call, 1))


@lowers("zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided empty_permuted", kinds="any")
@lowers("_efficientzerotensor new_empty new_empty_strided prims::empty_strided prims::empty_permuted", kinds="any")
def _zeros(call: CallInfo, *_: Any) -> Tensor:
    return _full(call, 0)


@lowers("prims::iota")
def _iota(call: CallInfo, length: int, start: int, step: int, *_: Any) -> Tensor:
    return ops.arange(start, start + length * step, step, call.dtype, device=call.device)


def _counts_in_integers(call: CallInfo, *args: Any) -> bool:
    return call.dtype.is_integer and not any(isinstance(each, float) for each in args[:3])


@lowers("arange arange.start arange.start_step", when=_counts_in_integers)
def _arange(call: CallInfo, *args: Any) -> Tensor:
    named = dict(zip(call.names, args))
    return _iota(call, call.shape[0], named.get("start", 0), named.get("step", 1))


def _is_real(call: CallInfo, *_: Any) -> bool:
    return call.dtype.is_float


@lowers("rand rand_like", when=_is_real, draws=True)
def _rand(call: CallInfo, *_: Any) -> Tensor:
    return random.uniform(call.key, call.shape, dtype=call.dtype)


@lowers("randn randn_like", when=_is_real, draws=True)
def _randn(call: CallInfo, *_: Any) -> Tensor:
    return random.normal(call.key, call.shape, dtype=call.dtype)


@lowers("uniform", kinds="float", draws=True)
def _uniform(call: CallInfo, _: Tensor, low: float, high: float, generator: None) -> Tensor:
    return _rand(call) * float(high - low) + float(low)


@lowers("normal_functional", kinds="float", draws=True)
def _normal(call: CallInfo, _: Tensor, mean: float, deviation: float, generator: None) -> Tensor:
    return _randn(call) * float(deviation) + float(mean)


@lowers("bernoulli bernoulli.p bernoulli.Tensor", draws=True)
def _bernoulli(call: CallInfo, *args: Any) -> Tensor:
    return random.bernoulli(call.key, args[-2], call.shape)


def _bounds(call: CallInfo, args: Any) -> tuple[int, int]:
    named = dict(zip(call.names, args))
    return named.get("low", 0), named["high"]


def _is_narrow(call: CallInfo, *args: Any) -> bool:
    low, high = _bounds(call, args)
    return call.dtype.is_integer and 0 < high - low < 1 << 32


@lowers("randint randint.low randint_like randint_like.low_dtype", when=_is_narrow, draws=True)
def _randint(call: CallInfo, *args: Any) -> Tensor:
    return random.integers(call.key, *_bounds(call, args), call.shape, dtype=call.dtype)


@lowers("randperm", draws=True)
def _randperm(call: CallInfo, n: int, *_: Any) -> Tensor:
    return random.permutation(call.key, n)


@kl.elementwise
def _dropped_out(x: Any, kept: Any, scale: float) -> Any:
    return x * kl.cast(kept, dtypes.float32) * scale


@lowers("native_dropout", kinds="float", draws=True)
def _dropout(call: CallInfo, x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if training is False else p
    kept = random.bernoulli(call.key, 1.0 - p, x.shape)
    return _dropped_out(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


@lowers("native_dropout_backward", kinds="float")
def _dropout_backward(call: CallInfo, grad: Tensor, kept: Tensor, scale: float) -> Any:
    return _dropped_out(grad, kept, float(scale))
