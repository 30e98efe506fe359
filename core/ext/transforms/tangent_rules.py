"""Which tangent rule each built-in op has. The others get their backward rule transposed, or run their default body."""

from __future__ import annotations

from typing import Any

from ext import ops
from ext.dispatch.callers import route
from ext.dispatch.declare import OPS
from ext.dispatch.spec import Op
from ext.transforms.tangent_families import Perturbed, Rule, elementwise, linear


def of(op: Op) -> Rule | None:
    """An op's rule, unless the user has given one."""
    if op.elementwise and (op.id.startswith("ext.") or not op.has_written_backward):
        return elementwise
    return RULES.get(op.id)


def _gather(call: Perturbed) -> Any:
    """The primitive has no gradient, and an outer transform may want one."""
    pick, index = OPS["ext.pick"], call.values["index"]
    call.out = route(pick, [call.values["x"], index])
    return route(pick, [call.tangents["x"], index])


def _convert(call: Perturbed) -> Any:
    return ops.astype(call.tangents["x"], call.out.dtype) if call.out.kind == "float" else None


def _softmax(call: Perturbed) -> Any:
    """Its Jacobian is symmetric."""
    return route(OPS["ext.nn.softmax_gradient"], [call.tangents["x"], call.out, call.values["axis"], False])


RULES: dict[str, Rule] = {
    "ext.primitives.assign": linear("target source"),
    "ext.primitives.gather": _gather,
    "ext.primitives.scatter": linear("target values"),
    "ext.primitives.scatter_add": linear("target values"),
    "ext.primitives.matrix_product": linear("a", "b"),
    "ext.convert": _convert,
    "ext.concat": linear("arrays"),
    "ext.index_add": linear("x values"),
    "ext.binned": linear("weights"),
    "ext.matmul": linear("x1", "x2"),
    "ext.nn.softmax": _softmax,
    "ext.nn.bordered": linear("x", value=0),
    "ext.nn.linear": linear("x", "w", bias="bias"),
    "ext.nn.linear_transposed": linear("grad", "w"),
    "ext.nn.routed_linear": linear("x", "w"),
    "ext.nn.routed_outer": linear("rows", "x"),
    "ext.nn.correlate": linear("x", "w", bias="bias"),
    "ext.nn.correlate_to_input": linear("result", "w"),
    "ext.nn.correlate_to_weights": linear("result", "x"),
    "ext.nn.paged_write": linear("pool values"),
    "ext.fft.overlap_add": linear("frames"),
    "ext.fft.circular": linear("x", "h"),
}
_LINEAR_IN_X = "sum mean pick embed running_sum roll tril triu nn.extended nn.rope fft.transform fft.framed"
RULES |= {f"ext.{name}": linear("x") for name in _LINEAR_IN_X.split()}
