"""`x += y`, and the other operators that work in place."""

from __future__ import annotations

from typing import Any

from ext import late
from ext.autodiff.views import one_to_one
from ext.autodiff.writes import overwrite
from ext.dispatch import memory, table, watching
from ext.dispatch.declare import op_of
from ext.dispatch.tensor import DispatchTensor
from ext.errors import DTypeError, ShapeError
from ext.lang.shortcuts import shortcut
from ext.ops.primitives import assign


@shortcut
def update(x: DispatchTensor, name: str, other: Any) -> None:
    """Write the result of the binary op with this name to its first operand."""
    squares = name == "pow" and other.__class__ in (int, float) and other == 2 and x.kind == "float"
    function, operands = (late.square, (x,)) if squares else (getattr(late, name), (x, other))
    if _is_plain(x, other) and _in_one_pass(function, x, operands):
        return
    result = function(*operands)
    if result.shape != x.shape:
        raise ShapeError(f"{name} in place: the result has shape {result.shape}, and the target {x.shape}")
    if result.kind != x.kind or result.dtype.is_complex != x.dtype.is_complex:
        raise DTypeError(f"{name} in place: the result is {result.dtype}, and the target {x.dtype}")
    if result.tracked:
        overwrite(f"{name} in place", x, result)
    else:
        assign(x, result)


def _is_plain(x: DispatchTensor, other: Any) -> bool:
    """Whether the operands are neither tracked nor watched, and each element of `x` is read only for its own result."""
    if x.__class__ is not DispatchTensor or x.tracked or x.device.level or not one_to_one(x._layout):
        return False
    if watching.watchers and watching.capturing():  # the tracer fuses the write
        return False
    if other.__class__ is not DispatchTensor:
        return other.__class__ in (bool, int, float)
    same = other._storage is x._storage and other._layout is x._layout
    return other.device is x.device and not other.tracked and (same or not memory.may_overlap(x, other))


def _in_one_pass(function: Any, x: DispatchTensor, operands: tuple[Any, ...]) -> bool:
    """Run an elementwise op's own kernel with `x` as its output, if that kernel serves the op."""
    op = op_of(function)
    if not (op.elementwise and op.implementations[table.KERNELS, False].derived and x.device.engine.compiler):
        return False
    if table.routes(op, x.device.backend, False)[0].label != "kernel":
        return False
    pointwise, prepare = op.elementwise.pointwise, op.elementwise.prepare
    given = prepare(*operands) if prepare else operands
    if fills := bool(pointwise.fills(x, *given)):
        pointwise.into(x, *given)
    return fills
