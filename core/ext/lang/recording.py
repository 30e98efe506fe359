"""Records the allocations and launches of an eager call as a command list, which later calls replay."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ext import debug
from ext.backend.device import Device
from ext.dispatch import memory, watching
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dtypes import DType
from ext.lang import launching
from ext.lang.commands import Allocation, Callback, Command, CommandList, LaunchCommand, TensorRef
from ext.lang.launching import LaunchPlan
from ext.lang.unrolling import unrolled

F = TypeVar("F", bound=Callable[..., Any])

#: These stand for themselves in a key.
EXACT = frozenset({int, str, type(None), DType, Device})
_MAX_UNROLLED = 32


class Recording(watching.Watcher):
    """Watches a call as it runs, and makes a `CommandList` of it."""

    def __init__(self, device: Device, given: Sequence[Storage]) -> None:
        self.device, self._arguments = device, len(given)
        #: Whether nothing else has touched the device.
        self.complete = True
        self._cells = weakref.WeakKeyDictionary({storage: given.index(storage) for storage in given})
        #: What each cell after the arguments' holds.
        self._others: list[Allocation | Storage] = []
        self._commands: list[Command] = []
        self._results: list[TensorRef] = []
        self._assemble: Callable[[Sequence[DispatchTensor]], Any] | None = None

    def _new_cell(self, storage: Storage, contents: Allocation | Storage) -> None:
        self._cells[storage] = self._arguments + len(self._others)
        self._others.append(contents)

    def allocated(self, tensor: DispatchTensor) -> None:
        self.complete &= tensor.device is self.device
        self._new_cell(tensor._storage, Allocation(tensor.device, tensor._layout))

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: LaunchPlan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        proceed()
        for storage in storages:
            if storage not in self._cells:
                self.complete &= isinstance(storage, memory.PerThread)
                self._new_cell(storage, storage)
        self._commands.append(LaunchCommand(device, plan, [self._cells[each] for each in storages], tuple(numbers)))

    def afterwards(self, action: Callable[[], None]) -> None:
        self._commands.append(Callback("afterwards", (action,)))

    def verifying(self, action: Callable[[], None], report: DispatchTensor) -> None:
        self._commands.append(Callback("verifying", (action, report)))

    def unseen(self) -> None:
        self.complete = False

    def reading(self, tensor: DispatchTensor) -> None:
        self.complete = False

    def finish(self, result: Any) -> bool:
        """Take the call's result, and tell whether the call can be replayed."""
        tensors: Any = () if result is None else (result,)
        if isinstance(result, tuple):
            tensors, self._assemble = result, functools.partial(tuple.__new__, result.__class__)
        elif result.__class__ is PackedTensor:
            form = result.scheme, tuple(result.parts), result.shape, result.dtype
            tensors, self._assemble = result.parts.values(), functools.partial(_packed, *form)
        known = all(each.__class__ is DispatchTensor and each._storage in self._cells for each in tensors)
        if not (self.complete and known):
            return False
        self._results = [TensorRef(self.device, self._cells[x._storage], x._layout) for x in tensors]
        self._cells.clear()
        return True

    @functools.cached_property
    def commands(self) -> CommandList:
        """The finished recording. A call that is never repeated does not pay for it."""
        return CommandList(self._arguments, self._others, self._commands, self._results, self._assemble)

    @functools.cached_property
    def fast_replay(self) -> Callable[..., Any] | None:
        """The commands unrolled, unless there are so many that this would take long."""
        return unrolled(self.commands) if len(self._commands) <= _MAX_UNROLLED else None


def _packed(scheme: Any, names: Sequence[str], shape: tuple[int, ...], dtype: DType, parts: Any) -> PackedTensor:
    return PackedTensor(scheme, dict(zip(names, parts)), shape, dtype)


def token(arg: Any, storages: list[Storage], trusted: bool = False) -> Any:
    """What stands in a key for an argument that is not `EXACT`. Equal numbers such as 0.0 and -0.0 differ.

    An object of any other class is a `TypeError`, unless its equality is `trusted`.
    """
    kind = arg.__class__
    if kind is DispatchTensor:
        storages.append(arg._storage)
        return arg._layout
    if kind is float or kind is bool:
        return kind, arg or repr(arg)
    if kind is list or isinstance(arg, tuple):
        return (kind, *[item if item.__class__ in EXACT else token(item, storages, trusted) for item in arg])
    if kind is PackedTensor:
        storages += arg.storages
        return (kind, *arg.structure)
    if not trusted:
        raise TypeError(kind)
    return kind, arg


def replayed(function: F) -> F:
    """Run a function once for each set of layouts and plain values, and from then on only its launches.

    It takes tensors, the first of which says where it runs, and hashable values. It returns dense tensors or None.
    What it does may depend on nothing else, so its kernels capture nothing that changes.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if watching.watchers and watching.capturing():
            return function(*args)
        device, storages = args[0].device, list[Storage]()
        key = (function, token(args, storages, True), launching.aliasing(storages))
        try:
            found = device._plans.get(key)
        except TypeError:  # the function will say what is wrong with it
            return function(*args)
        if found is not None:
            if (
                not (watching.watchers or memory.allocator_hooks or debug.level)
                and device.level is None
                and found.fast_replay
            ):
                with contextlib.suppress(MemoryError):  # the other way makes room
                    return found.fast_replay(device, *storages)
            return found.commands.replay(storages)
        with watching.also(recording := Recording(device, storages)):
            result = function(*args)
        if recording.finish(result):
            device._plans.put(key, recording)
        return result

    return call  # type: ignore[return-value]
