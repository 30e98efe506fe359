"""Records the allocations and launches that a function makes, to make them again without running it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ext.backend.layout import Layout
from ext.backend.opened import Device
from ext.dispatch import memory, watching
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.lang import launching
from ext.lang.launching import Plan

F = TypeVar("F", bound=Callable[..., Any])


class _Step(NamedTuple):
    """A launch, after allocating the slots that it is the first to use."""

    fresh: list[Layout]
    plan: Plan
    slots: list[int]
    numbers: Sequence[Any]


class Recording(watching.Watcher):
    """Storages are numbered: those that were given, then those allocated. It watches one thread."""

    def __init__(self, device: Device, given: Sequence[Storage]) -> None:
        self.device = device
        self.steps: list[_Step] = []
        self.fresh: list[Layout] = []
        self.slots = {storage: slot for slot, storage in enumerate(given)}
        #: Whether nothing else has touched the device.
        self.complete = True
        self._count = len(given)

    def allocated(self, tensor: DispatchTensor) -> None:
        self.complete &= tensor.device is self.device
        self.slots[tensor._storage] = self._count
        self.fresh.append(tensor._layout)
        self._count += 1

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: Plan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        proceed()
        self.complete &= all(storage in self.slots for storage in storages)
        self.steps.append(_Step(self.fresh, plan, [self.slots.get(each, 0) for each in storages], tuple(numbers)))
        self.fresh = []

    def unseen(self) -> None:
        self.complete = False

    def replay(self, storages: list[Storage]) -> None:
        """Do it all again, appending what is allocated to the given storages."""
        device = self.device
        for fresh, plan, slots, numbers in self.steps:
            for layout in fresh:
                storages.append(memory.allocate(device, layout)._storage)
            launching.run(device, plan, [storages[slot] for slot in slots], numbers)
        for layout in self.fresh:
            storages.append(memory.allocate(device, layout)._storage)


def replayed(function: F) -> F:
    """Run a function once for each set of layouts and plain values, and from then on only its launches.

    It takes tensors, the first of which says where it runs, and hashable values. It returns one dense tensor or None.
    What it does may depend on nothing else, so its kernels capture nothing that changes.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if watching.watchers and watching.capturing():
            return function(*args)
        key: list[Any] = [function]
        storages = []
        for arg in args:
            if arg.__class__ is DispatchTensor:
                key.append(arg._layout)
                storages.append(arg._storage)
            elif arg.__class__ is PackedTensor:
                key += arg.structure
                storages += arg.storages
            else:
                key += (arg.__class__, arg)
        device, whole = args[0].device, (*key, launching.aliasing(storages))
        try:
            found = device._plans.get(whole)
        except TypeError:  # the function will say what is wrong with it
            return function(*args)
        if found is None:
            with watching.also(recording := Recording(device, storages)):
                result = function(*args)
            slot = recording.slots.get(result._storage) if result.__class__ is DispatchTensor else None
            if recording.complete and (result is None or slot is not None):
                recording.slots.clear()
                device._plans.put(whole, (recording, slot, None if slot is None else result._layout))
            return result
        recording, slot, layout = found
        recording.replay(storages)
        return None if slot is None else DispatchTensor(device, storages[slot], layout)

    return call  # type: ignore[return-value]
