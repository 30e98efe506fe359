"""Private ops that only remote clients of release 0.1.0 still call. A server implements them with today's ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from ext import dtypes, ops, random
from ext.dispatch.declare import declare
from ext.dispatch.spec import Options
from ext.dispatch.tensor import DenseTensor, FloatTensor, IntTensor
from ext.linalg import singular
from ext.ops import gathering


def _spread(values: FloatTensor, index: IntTensor, extent: int) -> FloatTensor:
    """Zeros with a middle axis of `extent`, and each value added at its index."""
    wide = dtypes.widened(values.dtype)
    out = ops.zeros((index.shape[0], extent, index.shape[2]), dtype=wide, device=values.device)
    gathering.put(out, ops.astype(values, wide, copy=False), index, adds=True)
    return ops.astype(out, values.dtype, copy=False)


def _singular_values(x: FloatTensor) -> FloatTensor:
    """The singular values of the matrices in the last two axes."""
    return singular.singular_values(x)


def _draw(
    k0: DenseTensor | int, k1: DenseTensor | int, position: DenseTensor | int, span: Any, what: str, bits: int
) -> DenseTensor | tuple[DenseTensor, ...]:
    """The random number at each position. One that lies "below" the span is an integer from 0."""
    first, what = np.uint32(0), "integer" if what == "below" else what
    found: DenseTensor | tuple[DenseTensor, ...] = random._number_at(k0, k1, position, first, span, what, bits)
    return found


_BODIES: dict[str, Any] = {
    "ext.spread": _spread,
    "ext.linalg.singular_values": _singular_values,
    "ext.random._draw": _draw,
}
#: An op stays declared for as long as its caller lives.
CALLERS = [declare(id, id.rpartition(".")[2], body, Options(), {}) for id, body in _BODIES.items()]
