"""Copies and pickles.

Format 1 is a call of `restore`, which must keep its name and module, on a dict of plain values.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ext import dtypes, ops
from ext.autodiff.graph import Argument, InputNode
from ext.backend import lookup
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor
from ext.errors import NoGradient, Unsupported
from ext.quant.schemes import Scheme

FORMAT_VERSION = 1


def duplicate(x: DispatchTensor) -> DispatchTensor:
    """What `copy.copy` and `copy.deepcopy` return. The copy of a leaf from `track` is a leaf of its own."""
    if not x.tracked or isinstance(x._node, InputNode | Argument):
        return ops.asarray(x, copy=True)
    if x._node.parents:
        raise NoGradient("copy: a tracked result would lose its history; use ext.asarray(x, copy=True)")
    return ops.asarray(x.detach(), copy=True).track(x._node.checkpointing)


def pickled(x: DispatchTensor) -> tuple[Any, ...]:
    """What `__reduce__` returns. Views become independent tensors."""
    if x.tracked and (x._node.parents or isinstance(x._node, InputNode)):
        raise NoGradient("pickle: a tracked result, or an argument of ext.grad, would lose its gradient; use .detach()")
    state: dict[str, Any] = {"shape": x.shape, "dtype": x.dtype.name, "device": x.device.name}
    state["checkpointing"] = x.checkpointing
    if isinstance(x, PackedTensor) and isinstance(x.scheme, Scheme):
        state |= {"scheme": (x.scheme.name, x.scheme.block, x.scheme.bits), "parts": x.parts}
    elif x.device.backend != "meta":
        state["data"] = x.numpy().tobytes()
    return restore, (FORMAT_VERSION, state)


def restore(version: int, state: dict[str, Any]) -> DispatchTensor:
    """The tensor, on the device of the same name."""
    if version != FORMAT_VERSION:
        raise Unsupported(f"this tensor was pickled in format {version}, and this release reads {FORMAT_VERSION}")
    shape, dtype = tuple(state["shape"]), dtypes.as_dtype(state["dtype"])
    if "scheme" in state:
        return PackedTensor(Scheme(*state["scheme"]), state["parts"], shape, dtype)
    device = lookup.device(state["device"])
    if "data" in state:
        x = ops.asarray(np.frombuffer(state["data"], dtype.dtype).reshape(shape), device=device)
    else:
        x = ops.empty(shape, dtype=dtype, device=device)
    return x if state["checkpointing"] is None else x.track(state["checkpointing"])
