"""A tensor's `repr`."""

from __future__ import annotations

import numpy as np

from ext import ops
from ext.dispatch.tensor import DispatchTensor
from ext.errors import ExtError, TracingError


def _values(x: DispatchTensor) -> str:
    """A large tensor shows its corners, and only those are read."""
    options = np.get_printoptions()
    edge, short = options["edgeitems"], x.size > options["threshold"]
    for axis, extent in enumerate(x.shape if short else ()):
        if extent > 2 * edge + 1:  # one more element than is shown, so that NumPy prints its ellipsis
            rows = ops.moveaxis(x, axis, 0)
            x = ops.moveaxis(ops.concat([rows[: edge + 1], rows[extent - edge :]]), 0, axis)
    array = x.numpy()
    wide = array.astype(np.float32) if x.dtype.is_narrow_float else array
    return np.array2string(wide, separator=", ", prefix="tensor(", threshold=0 if short else None)


def shown(x: DispatchTensor) -> str:
    """The values where they can be read, then the shape, dtype, device and tracking."""
    facts = f"shape={x.shape}, dtype={x.dtype}, device='{x.device}'" + ", tracked" * x.tracked
    try:
        values = "..." if x.device.backend == "meta" else _values(x.detach())
    except TracingError:
        values = "<traced>"
    except ExtError as error:
        values = f"<{type(error).__name__}: {error}>"
    return f"tensor({values}, {facts})"
