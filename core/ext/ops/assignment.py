"""Writes to a tensor when it, or what is written, is tracked.

Nothing is written in place. The tensor takes the place of a new result, which is sound only while no other tensor
shares its memory: a view would keep the old values, and the old place in the graph.
"""

from __future__ import annotations

import sys
from typing import Any

from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import NoGradient
from ext.ops.arithmetic import maximum, where
from ext.ops.conversion import astype
from ext.ops.creation import arange, full, full_like
from ext.ops.gathering import take_checked
from ext.ops.manipulation import reshape


def _holders(x: DispatchTensor) -> int:
    return sys.getrefcount(x._storage)


def require_sole_owner(subject: str, x: DispatchTensor, value: Any) -> DispatchTensor:
    """Refuse a write that other tensors could not follow. Returns a stand-in for `x` as it is now."""
    if x.tracked and not x._node.parents:
        raise NoGradient(f"{subject}: the target came from .track(), and would lose its gradient; write to a copy")
    given = [each for each in (x, value) if isinstance(each, DispatchTensor) and each._storage is x._storage]
    known = {id(tensor) for each in given for tensor in (each, each.detach())}
    alone = _holders(DispatchTensor(x.device, Storage(None), x._layout))
    if _holders(x) - alone >= len(known) or x._storage.__class__ is not Storage or x._layout.overlaps_itself:
        raise NoGradient(
            f"{subject}: this write has a gradient, and the target shares its memory with a view or another library; "
            "write x = x + y, or x[i] = x[i] + y, or write to ext.asarray(x, copy=True)"
        )
    return x if x.tracked else memory.view(x, x.shape, x.strides)


def take_over(x: DispatchTensor, result: DispatchTensor) -> None:
    """Make `x` a tracked result of its shape."""
    result = astype(result, x.dtype, copy=False)
    # A rule that kept `x` itself, untracked, must find that it has changed.
    if not x.tracked:
        result = astype(result, x.dtype)
        result._storage.version = x._storage.version + 1
    x._storage, x._layout, x._node, x._native, x._recipe = result._storage, result._layout, result._node, None, None
    x._plain = result.detach()


def updated(x: DispatchTensor, key: Any, value: Any) -> DispatchTensor:
    """What `x` would be after `x[key] = value`, made of ops with gradients."""
    given = value if isinstance(value, DispatchTensor) else full((), value, dtype=x.dtype, device=x.device)
    numbers = reshape(arange(given.size, device=x.device), given.shape)
    sources = full_like(x, -1, dtype=numbers.dtype)  # where several values meet, this tells which one won
    sources[key] = numbers
    if not given.size:
        return astype(x, x.dtype)
    return where(sources < 0, x, take_checked(reshape(astype(given, x.dtype, copy=False), -1), maximum(sources, 0), 0))
