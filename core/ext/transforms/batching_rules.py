"""Which batching rule each built-in op has. The others run their default body on the batch."""

from __future__ import annotations

import math
from typing import Any

from ext import ops
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor
from ext.errors import Unsupported
from ext.ops import checks
from ext.ops.gathering import pick
from ext.transforms import layer_rules
from ext.transforms.batching_families import (
    Batched,
    Rule,
    along_axes,
    broadcasting,
    first_of,
    folded,
    leading,
    merged,
    padded,
    split,
    with_first,
)

_elementwise = broadcasting()


def of(op: Op) -> Rule | None:
    """An op's rule, unless the user has given one."""
    return _elementwise if op.elementwise else RULES.get(op.id)


def _assign(call: Batched) -> Any:
    if "source" not in call.batched:
        return call.again()
    ndim = len(call.shape("target"))
    return (
        call.again(source=padded(call.values["source"], ndim)) if len(call.shape("source")) <= ndim else NotImplemented
    )


def _scatter(call: Batched) -> None:
    whole = call.values["target"]
    call.again(target=(target := merged(whole)), **{name: merged(call.whole(name)) for name in ("index", "values")})
    if target._storage != whole._storage:
        whole[...] = split(target, call.size)


def _gather(call: Batched) -> DispatchTensor:
    """Examples that share `x` do not copy it. `pick` is the primitive, with a gradient."""
    if "x" in call.batched:
        return split(pick(merged(call.values["x"]), merged(call.whole("index"))), call.size)
    return split(pick(call.values["x"], merged(call.values["index"], 1)), call.size, 1)


def _position(call: Batched) -> Any:
    x, axis, shape = call.values["x"], call.values["axis"], call.shape("x")
    if axis is not None:
        return call.again(axis=checks.axis_of(call.op.name, axis, len(shape)) + 1)
    found = call.again(x=ops.reshape(x, (call.size, math.prod(shape))), axis=1, keepdims=False)
    return padded(found, len(shape)) if call.values["keepdims"] else found


def _concat(call: Batched) -> Any:
    arrays, axis = call.values["arrays"], call.values["axis"]
    if axis is None:
        return call.again(arrays=[ops.reshape(x, (call.size, x.size // call.size)) for x in arrays], axis=1)
    return call.again(axis=checks.axis_of("concat", axis, arrays[0].ndim - 1) + 1)


def _matmul(call: Batched) -> Any:
    """A batch of vectors is a matrix, so one matmul reads a shared operand."""
    (a, b), left, right = call.values.values(), call.shape("x1"), call.shape("x2")
    if not left or not right or left[-1] != right[-2:][0]:
        return NotImplemented
    if call.batched == {"x1"} and len(right) <= 2:
        return a @ b
    if call.batched == {"x2"} and len(right) == 1 and len(left) <= 2:
        return b @ (a.mT if len(left) == 2 else a)
    a, b = a[..., None, :] if len(left) == 1 else a, b[..., None] if len(right) == 1 else b
    ndim = max(len(left), len(right), 2)
    found = (padded(a, ndim) if "x1" in call.batched else a) @ (padded(b, ndim) if "x2" in call.batched else b)
    return ops.squeeze(found, (-2,) * (len(left) == 1) + (-1,) * (len(right) == 1))


def _more_columns(call: Batched) -> Any:
    """Examples that share their matrices share one factorisation."""
    if "a" in call.batched:
        return NotImplemented
    last = len(call.shape("b")) - 1
    return split(call.again(b=merged(call.values["b"], last)), call.size, last)


def _fourier(call: Batched) -> Any:
    return call.again(axes=tuple(axis % len(call.shape("x")) + 1 for axis in call.values["axes"]))


def _covered(call: Batched) -> Any:
    """Its check is on the host, one window at a time, and makes no launch."""
    window = call.values["window"]
    for position in range(call.size):
        found = call.again(window=window[position])
    return ops.broadcast_to(found, (call.size,))


def _quantize(call: Batched) -> Any:
    found = leading(w=1)(call)
    if found is not NotImplemented and found.scheme.shared - {"codebook"}:
        raise Unsupported(f"vmap: {found.scheme} has a scale for the whole tensor, which a batch cannot hold")
    return found


_MATRICES = "cholesky inv det slogdet qr eigh svd eig"
_REDUCTIONS = "sum prod mean max min any all var std count_nonzero linalg.vector_norm"

RULES: dict[str, Rule] = {
    "ext.primitives.assign": _assign,
    "ext.primitives.gather": _gather,
    "ext.primitives.scatter": _scatter,
    "ext.primitives.scatter_add": _scatter,
    "ext.primitives.matrix_product": lambda call: call.whole("a") @ call.whole("b"),
    "ext.pick": _gather,
    "ext.in_range": leading(index=0),
    "ext.raise_if_outside": lambda call: call.again(),
    "ext.convert": leading(x=0),
    "ext.nextafter": _elementwise,
    "ext.concat": _concat,
    "ext.embed": with_first(shape=int, key=range),
    "ext.argmax": _position,
    "ext.argmin": _position,
    "ext.matmul": _matmul,
    "ext.tril": leading(x=2),
    "ext.triu": leading(x=2),
    "ext.running_sum": folded("x"),
    "ext.running_product": folded("x"),
    "ext.sorted_order": folded("rows"),
    "ext.sorted_rows": folded("rows"),
    "ext.sorted_places": folded("values"),
    "ext.linalg.primitives.solve": first_of(_more_columns, leading(a=2, b=2)),
    "ext.linalg.primitives.solve_triangular": first_of(_more_columns, leading(a=2, b=2)),
    "ext.linalg.adjugate": leading(a=2),
    "ext.linalg.decomposed": leading(x=2),
    "ext.linalg.recomposed": leading(x=2, weights=1, parts=0),
    "ext.linalg.pinv": leading(x=2, rtol=0),
    "ext.linalg.matrix_norm": leading(x=2),
    "ext.fft.transform": _fourier,
    "ext.fft.framed": leading(x=1),
    "ext.fft.overlap_add": leading(frames=2),
    "ext.fft.circular": broadcasting(1),
    "ext.fft.covered": _covered,
    "ext.quant.quantize": _quantize,
    "ext.quant.dequantize": leading(q=1),
    **{f"ext.linalg.primitives.{name}": leading(a=2) for name in _MATRICES.split()},
    **{f"ext.{name}": along_axes for name in _REDUCTIONS.split()},
    **{f"ext.nn.{name}": rule for name, rule in layer_rules.RULES.items()},
}
