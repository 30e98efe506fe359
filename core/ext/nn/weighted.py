"""Layers whose weights may be quantized: they are read as they lie, and never copied."""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, FloatTensor, IntTensor, QuantizedTensor
from ext.errors import ShapeError, Unsupported
from ext.lang.recording import replayed
from ext.nn.common import as_entries, as_rows, require_real, shaped
from ext.ops import bounds, gathering
from ext.tiles.operand import Operand
from ext.tiles.products import as_stored, multiply_into

_FEW_ROWS = 8  # up to here a product is bound by memory, and a vendor's library has no edge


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
    def linear(x: FloatTensor, w: FloatTensor | QuantizedTensor, bias: FloatTensor | None = None) -> FloatTensor:
        """`x @ w.T + bias`, for x [..., in] and w [out, in]. With quantized weights the result has the dtype of `x`."""
        _check_linear(x, w, bias)
        _require_dense("linear", w)
        product = x @ w.mT
        return product if bias is None else ops.astype(product + bias, product.dtype, copy=False)

    @staticmethod
    def routed_linear(x: FloatTensor, w: FloatTensor | QuantizedTensor, experts: IntTensor) -> FloatTensor:
        """`x[t] @ w[experts[t]].T` for x [t, in] and w [e, out, in]; zeros where there is no such expert."""
        raise NotImplementedError

    @staticmethod
    def embedding(ids: IntTensor, w: FloatTensor | QuantizedTensor) -> FloatTensor:
        """The rows of w [count, size] that `ids` name, as [*ids.shape, size]. An id outside raises `OutOfBounds`."""
        _require_dense("embedding", w)
        return gathering.take_checked(w, _checked_ids(ids, w), 0)


linear = _Weighted.linear
routed_linear = _Weighted.routed_linear
embedding = _Weighted.embedding


@extension(name="ext.nn")
class _Transposed:
    @staticmethod
    def linear_transposed(
        grad: FloatTensor, w: FloatTensor | QuantizedTensor, experts: IntTensor | None = None
    ) -> FloatTensor:
        """`grad @ w` for a matrix, with each row's own expert if there are any."""
        raise NotImplementedError


def _product(x: DispatchTensor, w: DispatchTensor, axes: str, bias: Any, experts: Any) -> DispatchTensor:
    """A matrix times weights whose last two axes are "n" and "k", in either order."""
    (rows, k), n = x.shape, w.shape[-2 if axes == "n k" else -1]
    out = ops.empty((rows, n), dtype=_result_dtype(x, w), device=x.device)
    if experts is None:
        added = None if bias is None else Operand(bias, "n")
        multiply_into(Operand(out, "m, n"), Operand(x, "m, k"), as_stored(w, axes), added, m=rows, n=n, k=k)
    else:
        routed = as_stored(w, f"e {axes}").indexed(Operand(as_entries(experts), "t"), coordinate="e")
        # A row with no expert must give zeros even if it holds NaN, so it is read through the table too.
        own = Operand(ops.broadcast_to(x, (w.shape[0], rows, k)), "m, e, t, k -> e, t, k")
        own = own.indexed(Operand(as_entries(experts), "t"), coordinate="e")
        multiply_into(Operand(out, "t, m, n -> t, n"), own, routed, t=rows, m=1, n=n, k=k)
    return out


@implements(linear, KERNELS)
@replayed
def _linear(x: DispatchTensor, w: DispatchTensor, bias: DispatchTensor | None) -> Any:
    _check_linear(x, w, bias)
    rows = as_rows(x)
    if w.kind == "float" and x.dtype is w.dtype and rows.shape[0] > _FEW_ROWS:
        return NotImplemented  # `matmul` takes the backend's BLAS, if it has one
    return shaped(_product(rows, w, "n k", bias, None), (*x.shape[:-1], w.shape[0]))


@implements(routed_linear, KERNELS)
@replayed
def _routed_linear(x: DispatchTensor, w: DispatchTensor, experts: DispatchTensor) -> DispatchTensor:
    _check_routed(x, w, experts)
    return _product(x, w, "n k", None, experts)


@implements(_Transposed.linear_transposed, KERNELS)
@replayed
def _linear_transposed(grad: DispatchTensor, w: DispatchTensor, experts: DispatchTensor | None) -> DispatchTensor:
    return _product(grad, w, "k n", None, experts)


@kl.kernel
def _look_up(w: kl.In, ids: kl.In, out: kl.Out, width: kl.Const[int]) -> None:
    row, first = kl.global_id(0), kl.global_id(1) * width
    kl.store(out, (row, first), kl.load(w, (ids[row], first), width=width, dtype=out.dtype))


@implements(embedding, KERNELS)
def _embedding(ids: DispatchTensor, w: DispatchTensor) -> DispatchTensor:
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
        shares["w"] = as_rows(grad).mT @ as_rows(x)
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
        every = ops.arange(w.shape[0], dtype=dtypes.uint32, device=w.device)
        own = as_entries(experts)[:, None] == every[:, None, None]
        shares["w"] = ops.where(own, grad, 0).mT @ ops.where(own, x, 0)
    return shares
