"""Replays for the operators that are no ops: `x += y`, `x[key] = y` and their like."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ext import debug
from ext.backend.device import Device
from ext.cache import Memo
from ext.dispatch.memory import allocator_hooks
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dispatch.watching import watchers
from ext.lang.launching import aliasing
from ext.lang.recording import EXACT
from ext.lang.replaying import call_or_record

F = TypeVar("F", bound=Callable[..., Any])


def plain_token(arg: Any, device: Device | None, storages: list[Storage]) -> Any:
    """What stands for an argument in a key. It is a `TypeError` unless that alone decides what is done with it.

    A tensor must be dense, untracked and on the device. Borrowed memory could overlap another tensor's unseen.
    """
    kind = arg.__class__
    if kind is DispatchTensor:
        if arg._node is not None or arg.device is not device or arg._storage.__class__ is not Storage:
            raise TypeError(kind)
        storages.append(arg._storage)
        return arg._layout
    if kind in EXACT or arg is ...:
        return arg
    if kind is float or kind is bool:
        return kind, arg or repr(arg)
    if kind is slice:
        if arg.start.__class__ in EXACT and arg.stop.__class__ in EXACT and arg.step.__class__ in EXACT:
            return kind, arg.start, arg.stop, arg.step
    elif kind is tuple or kind is list:
        return (kind, *[item if item.__class__ in EXACT else plain_token(item, device, storages) for item in arg])
    raise TypeError(kind)


def shortcut(function: F) -> F:
    """Replay a function as a built-in op is. It takes a tensor, a plain argument and any other.

    It calls only ops and kernels. It gives new tensors, or else writes to its arguments and gives None.
    """
    call_counts: Memo[int, int] = Memo(256)

    @functools.wraps(function)
    def call(x: DispatchTensor, how: Any, other: Any) -> Any:
        plain = x.__class__ is DispatchTensor and x._node is None and x._storage.__class__ is Storage
        if not plain or watchers or allocator_hooks or debug.level or x.device.level is not None:
            return function(x, how, other)
        device, storages = x.device, [x._storage]
        try:
            own = how if how.__class__ in EXACT else plain_token(how, device, storages)
            key: Any = (function, Op.revisions, x._layout, own, plain_token(other, device, storages))
        except TypeError:
            key = None
        if key is None:
            storages.clear()  # a write that has a gradient counts the references to its target's storage
            return function(x, how, other)
        if (count := len(storages)) > 1 and (count > 2 or storages[0] is storages[1]):
            key += (aliasing(storages),)
        if (replay := device._plans.get(key)) is None:
            return call_or_record(call_counts, key, device, storages, function, x, how, other)
        if replay:
            try:
                return replay(device, *storages)
            except MemoryError:  # the usual way makes room. Nothing is written before the last allocation.
                pass
        return function(x, how, other)

    return call  # type: ignore[return-value]
