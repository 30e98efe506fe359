"""Layers whose weights may be quantized. Kernels decode them on load, and never make a dense copy."""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor, QuantizedTensor
from ext.errors import ShapeError, Unsupported
from ext.kernels import byte_products, routed
from ext.kernels.gather import gather
from ext.kernels.matmul import multiply_into
from ext.kernels.matmul_operands import as_codes, operand_of
from ext.lang.recording import replayed
from ext.nn.common import as_entries, as_rows, require_real, shaped
from ext.ops import bounds, gathering
from ext.quant.integers import as_integers
from ext.quant.quantizing import dequantize

_FEW_ROWS = 8  # up to here a matmul is memory-bound, and a vendor's library is no faster


def _result_dtype(x: DispatchTensor, w: DispatchTensor) -> dtypes.DType:
    return x.dtype if w.kind == "quantized" else dtypes.promote(x.dtype, w.dtype)


def _require_dense(subject: str, w: DispatchTensor) -> None:
    if w.kind == "quantized":
        raise Unsupported(f"{subject}: {w.device.backend} has no compiler, so it cannot read quantized weights")


def _check_linear(x: DispatchTensor, w: DispatchTensor, bias: DispatchTensor | None) -> None:
    require_real("linear", x, w, bias)
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:] or (bias is not None and bias.shape != w.shape[:1]):
        given = f"x {x.shape}, w {w.shape}" + ("" if bias is None else f" and bias {bias.shape}")
        raise ShapeError(f"linear needs x [..., in], w [out, in] and bias [out], got {given}")


def _check_routed(x: DispatchTensor, w: DispatchTensor, experts: DispatchTensor) -> None:
    require_real("routed_linear", x, w)
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[2] or experts.shape != x.shape[:1]:
        given = f"x {x.shape}, w {w.shape} and experts {experts.shape}"
        raise ShapeError(f"routed_linear needs x [t, in], w [e, out, in] and experts [t], got {given}")


def _checked_ids(ids: DispatchTensor, w: DispatchTensor) -> DispatchTensor:
    if w.ndim != 2:
        raise ShapeError(f"embedding needs a table of shape [count, size], got {w.shape}")
    return bounds.in_range(ids, w.shape[0], "embedding", False)


@extension(autodiff=True, name="ext.nn")
class _Weighted:
    @staticmethod
    def linear(
        x: FloatTensor | QuantizedTensor, w: FloatTensor | QuantizedTensor, bias: FloatTensor | None = None
    ) -> FloatTensor:
        """`x @ w.T + bias`, for x [..., in] and w [out, in]. With quantized weights the result has the dtype of `x`.

        If both are int8, or both the same fp8 format, their codes go straight to tensor cores. A CPU uses integer
        arithmetic if `x` is int8 or Q8_0, and the weights have integer codes.

        >>> x, w = ext.ones((1, 32)), ext.ones((2, 32))
        >>> ext.nn.linear(x, w, ext.asarray([0.0, 1.0])).tolist()
        [[32.0, 33.0]]
        >>> ext.nn.linear(x, ext.quant.quantize(w, "int4")).tolist()
        [[32.0, 32.0]]
        """
        _check_linear(x, w, bias)
        _require_dense("linear", w)
        _require_dense("linear", x)
        product = x @ w.mT
        return product if bias is None else ops.astype(product + bias, product.dtype, copy=False)

    @staticmethod
    def routed_linear(x: FloatTensor, w: FloatTensor | QuantizedTensor, experts: IntTensor) -> FloatTensor:
        """A mixture of experts: `x[t] @ w[experts[t]].T` for x [t, in] and w [e, out, in]. A bad expert gives zeros.

        >>> w = ext.stack([ext.ones((1, 4)), -ext.ones((1, 4))])  # two experts
        >>> ext.nn.routed_linear(ext.ones((3, 4)), w, ext.asarray([1, 0, 1])).tolist()
        [[-4.0], [4.0], [-4.0]]
        """
        raise NotImplementedError

    @staticmethod
    def embedding(ids: IntTensor, w: FloatTensor | QuantizedTensor) -> FloatTensor:
        """The rows of w [count, size] at `ids`, as `[*ids.shape, size]`. An id out of range raises `OutOfBounds`.

        >>> ext.nn.embedding(ext.asarray([1, 1, 0]), ext.asarray([[1.0, 2.0], [3.0, 4.0]])).tolist()
        [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
        """
        _require_dense("embedding", w)
        return gathering.take_checked(w, _checked_ids(ids, w), 0)


linear = _Weighted.linear
routed_linear = _Weighted.routed_linear
embedding = _Weighted.embedding


@extension(autodiff=True, name="ext.nn")
class _Routed:
    @staticmethod
    def routed_outer(rows: FloatTensor, x: FloatTensor, experts: IntTensor, count: int) -> FloatTensor:
        """For each of `count` experts, `rows.T @ x` over the rows that are routed to it."""
        raise NotImplementedError


routed_outer = _Routed.routed_outer


@extension(name="ext.nn")
class _Transposed:
    @staticmethod
    def linear_transposed(
        grad: FloatTensor, w: FloatTensor | QuantizedTensor, experts: IntTensor | None = None
    ) -> FloatTensor:
        """`grad @ w` for a matrix, with each row's own expert if there are any."""
        raise NotImplementedError


def _product(x: DispatchTensor, w: DispatchTensor, transposed: bool, bias: Any, experts: Any) -> DispatchTensor:
    """A matrix times weights whose last two axes are (n, k), or (k, n) if `transposed`."""
    dtype = _result_dtype(x, w)
    out = ops.empty((x.shape[0], w.shape[-2 + transposed]), dtype=dtype, device=x.device)
    if experts is not None:
        if out.size and not w.size:
            return ops.zeros_like(out)
        if out.size:
            groups = routed.grouped(as_entries(experts), w.shape[0])
            routed.multiply_routed(out, x, operand_of(w, transposed), dtype, groups)
        return out
    a, b = operand_of(x), operand_of(w, transposed)
    if isinstance(x, PackedTensor) and isinstance(w, PackedTensor):
        codes, weights = as_integers(x) if x.scheme.name in ("int8", "Q8_0") else None, as_integers(w)
        if codes and weights and codes.coding.block >= weights.coding.block:
            byte_products.multiply_into(out, codes, weights, x.shape[1], bias)
            return out
        left, right, units = as_codes(x), as_codes(w), x.device.properties.matrix
        if left and right and any(unit.input is left.dtype is right.dtype for unit in units):
            a, b, dtype = left, right, left.dtype
    multiply_into(out, a, b, dtype, bias)
    return out


def _as_rows(x: DispatchTensor) -> DispatchTensor:
    return x.rows(as_rows) if isinstance(x, PackedTensor) and x.ndim != 2 else as_rows(x)


@implements(linear, KERNELS)
def _linear(x: DispatchTensor, w: DispatchTensor, bias: DispatchTensor | None) -> Any:
    if x.kind == w.kind == "float" and x.dtype is w.dtype and x.ndim and x.size > _FEW_ROWS * x.shape[-1]:
        return NotImplemented  # `matmul` takes the backend's BLAS, if it has one
    return _own_linear(x, w, bias)


@replayed
def _own_linear(x: DispatchTensor, w: DispatchTensor, bias: DispatchTensor | None) -> DispatchTensor:
    _check_linear(x, w, bias)
    return shaped(_product(_as_rows(x), w, False, bias, None), (*x.shape[:-1], w.shape[0]))


@implements(routed_linear, KERNELS)
@replayed
def _routed_linear(x: DispatchTensor, w: DispatchTensor, experts: DispatchTensor) -> DispatchTensor:
    _check_routed(x, w, experts)
    return _product(x, w, False, None, experts)


@implements(_Transposed.linear_transposed, KERNELS)
@replayed
def _linear_transposed(grad: DispatchTensor, w: DispatchTensor, experts: DispatchTensor | None) -> DispatchTensor:
    return _product(grad, w, True, None, experts)


@implements(routed_outer, KERNELS)
@replayed
def _routed_outer(rows: DispatchTensor, x: DispatchTensor, experts: DispatchTensor, count: int) -> DispatchTensor:
    shape, dtype = (count, rows.shape[1], x.shape[1]), dtypes.promote(rows.dtype, x.dtype)
    if not (rows.size and x.size and count):
        return ops.zeros(shape, dtype=dtype, device=x.device)
    out = ops.empty(shape, dtype=dtype, device=x.device)
    routed.sum_by_expert(out, rows, x, routed.grouped(as_entries(experts), count))
    return out


@kl.kernel
def _look_up(w: kl.In, ids: kl.In, out: kl.Out, width: kl.Const[int]) -> None:
    row, first = kl.global_id(0), kl.global_id(1) * width
    kl.store(out, (row, first), kl.load(w, (ids[row], first), width=width, dtype=out.dtype))


@implements(embedding, KERNELS)
def _embedding(ids: DispatchTensor, w: DispatchTensor) -> DispatchTensor:
    if w.kind == "float" and w.ndim == 2 and ids.size and w.size:  # one kernel checks and gathers
        out = ops.empty((1, ids.size, w.shape[1]), dtype=w.dtype, device=w.device)
        with bounds.checking("embedding", ids, len(w), False) as check:
            gather(w[None], gathering.across(ids, 1, w.shape[1]), out, check)
        return shaped(out, (*ids.shape, w.shape[1]))
    chosen, size = shaped(_checked_ids(ids, w), (ids.size,)), w.shape[1]
    out = ops.empty((ids.size, size), dtype=w.dtype, device=w.device)
    width = 16 if w.device.properties.kind == "cpu" else 8
    _look_up.launch(w, chosen, out, width, threads=(ids.size, -(-size // width)))
    return shaped(out, (*ids.shape, size))


@backward(linear)
def _linear_backward(
    grad: DispatchTensor, x: DispatchTensor, w: DispatchTensor, needs: frozenset[str]
) -> dict[str, Any]:
    shares = {"bias": grad}
    if "x" in needs:
        packed = w.kind == "quantized"
        shares["x"] = shaped(_Transposed.linear_transposed(as_rows(grad), w), x.shape) if packed else grad @ w
    if "w" in needs:
        shares["w"] = as_rows(grad).mT @ as_rows(dequantize(x) if x.kind == "quantized" else x)
    return shares


@backward(routed_linear)
def _routed_backward(
    grad: DispatchTensor, x: DispatchTensor, w: DispatchTensor, experts: DispatchTensor, needs: frozenset[str]
) -> dict[str, Any]:
    shares = {}
    if "x" in needs:
        packed = w.kind == "quantized"
        shares["x"] = _Transposed.linear_transposed(grad, w, experts) if packed else routed_linear(grad, w.mT, experts)
    if "w" in needs:
        shares["w"] = routed_outer(grad, x, experts, w.shape[0])
    return shares


@backward(routed_outer)
def _routed_outer_backward(
    grad: DispatchTensor, rows: DispatchTensor, x: DispatchTensor, experts: DispatchTensor
) -> dict[str, Any]:
    return {"rows": routed_linear(x, grad, experts), "x": routed_linear(rows, grad.mT, experts)}
