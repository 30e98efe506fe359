"""Records the allocations and launches that a function makes, to make them again without running it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ext import debug
from ext.backend.device import Device
from ext.backend.engine import Launch
from ext.backend.layout import Layout
from ext.dispatch import memory, watching
from ext.dispatch.generate import define
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dtypes import DType
from ext.lang import launching
from ext.lang.launching import LaunchPlan

F = TypeVar("F", bound=Callable[..., Any])

#: These stand for themselves in a key.
EXACT = frozenset({int, str, type(None), DType, Device})
_MAX_UNROLLED = 32


class _Launched(NamedTuple):
    plan: LaunchPlan
    slots: list[int]
    numbers: tuple[Any, ...]
    #: The slots that it is the first to use, and those that nothing uses afterwards.
    fresh: list[int]
    done: list[int]


class _Action(NamedTuple):
    """One of `Watcher`'s notifications, whose first argument is work on the host."""

    event: str
    args: tuple[Any, ...]


class Recording(watching.Watcher):
    """Storages lie in numbered slots: the given ones, then those that the call allocates or that outlive it."""

    def __init__(self, device: Device, given: Sequence[Storage]) -> None:
        self.device, self._given = device, len(given)
        #: Whether nothing else has touched the device.
        self.complete = True
        self._slots = weakref.WeakKeyDictionary({storage: given.index(storage) for storage in given})
        #: For each later slot, the layout to allocate, or the storage itself.
        self._later: list[Layout | Storage] = []
        self._steps: list[_Launched | _Action] = []
        self._used = set(range(len(given)))
        #: What makes a result of several tensors out of them, and the slot and layout of each.
        self._assemble: Callable[[Sequence[DispatchTensor]], Any] | None = None
        self._results: list[tuple[int, Layout]] = []
        #: The slots of results that no launch uses.
        self._unused: list[int] = []

    def _note(self, storage: Storage, what: Layout | Storage) -> None:
        self._slots[storage] = self._given + len(self._later)
        self._later.append(what)

    def _first_used(self, slots: Sequence[int]) -> list[int]:
        fresh = sorted(set(slots) - self._used)
        self._used.update(fresh)
        return fresh

    def allocated(self, tensor: DispatchTensor) -> None:
        self.complete &= tensor.device is self.device
        self._note(tensor._storage, tensor._layout)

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
            if storage not in self._slots:
                self.complete &= isinstance(storage, memory.PerThread)
                self._note(storage, storage)
        slots = [self._slots[storage] for storage in storages]
        self._steps.append(_Launched(plan, slots, tuple(numbers), self._first_used(slots), []))

    def afterwards(self, action: Callable[[], None]) -> None:
        self._steps.append(_Action("afterwards", (action,)))

    def verifying(self, action: Callable[[], None], report: DispatchTensor) -> None:
        self._steps.append(_Action("verifying", (action, report)))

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
        known = all(each.__class__ is DispatchTensor and each._storage in self._slots for each in tensors)
        if not (self.complete and known):
            return False
        self._results = [(self._slots[x._storage], x._layout) for x in tensors]
        self._slots.clear()
        kept = [slot for slot, _ in self._results]
        last = {slot: step for step in self._steps if isinstance(step, _Launched) for slot in step.slots}
        for slot in last.keys() - kept:
            last[slot].done.append(slot)
        self._unused = self._first_used(kept)
        return True

    def replay(self, given: Sequence[Storage]) -> Any:
        """Do it all again on other storages, in sight of the watchers, and give the result."""
        device, storages = self.device, dict(enumerate(given))

        def provide(slots: Sequence[int]) -> None:
            for slot in slots:
                what = self._later[slot - self._given]
                storages[slot] = memory.allocate(device, what)._storage if isinstance(what, Layout) else what

        for step in self._steps:
            if isinstance(step, _Action):
                watching.tell(step.event, *step.args)
                step.args[0]()
                continue
            provide(step.fresh)
            launching.run(device, step.plan, [storages[slot] for slot in step.slots], step.numbers)
            for slot in step.done:
                del storages[slot]
        provide(self._unused)
        results = [DispatchTensor(device, storages[slot], layout) for slot, layout in self._results]
        return self._assemble(results) if self._assemble else results[0] if results else None

    @functools.cached_property
    def quick(self) -> Callable[..., Any] | None:
        """`unrolled`, unless there are so many steps that writing them out would take long."""
        return self.unrolled() if len(self._steps) <= _MAX_UNROLLED else None

    def _given_and_written(self, step: _Launched) -> list[int]:
        return [slot for slot in map(step.slots.__getitem__, step.plan.written) if slot < self._given]

    def unrolled(self) -> Callable[..., Any] | None:
        """`replay` for a thread with no watcher, written out as a function of the device and the storages.

        None unless each result has new memory of its own. A caller may start again after a `MemoryError`, so nothing
        may be allocated once an argument has been written.
        """
        launches, made = [each for each in self._steps if isinstance(each, _Launched)], [s for s, _ in self._results]
        writes = [k for k, step in enumerate(launches) if self._given_and_written(step)]
        late = writes and (self._unused or any(step.fresh for step in launches[writes[0] + 1 :]))
        if late or min(made, default=self._given) < self._given or len(set(made)) < len(made):
            return None
        constants: list[Any] = []

        def constant(value: Any) -> str:
            constants.append(value)
            return f"c{len(constants) - 1}"

        def provided(slot: int) -> str:
            what = self._later[slot - self._given]
            if isinstance(what, Layout):
                return f"b{slot} = engine.allocate({constant(what.nbytes)})"
            return f"b{slot} = {constant(what)}.buffer"

        read = sorted({slot for step in launches for slot in step.slots if slot < self._given})
        lines = ["engine = device.engine", *(f"b{slot} = s{slot}.buffer" for slot in read)]
        for step in self._steps:
            if isinstance(step, _Action):
                lines.append(f"{constant(step.args[0])}()")
                continue
            plan, listed = step.plan, ", ".join(f"b{step.slots[position]}" for position in step.plan.own)
            parameters = plan.pack(*step.numbers, *plan.sizes)
            rest = ", ".join(map(constant, (parameters, plan.grid, plan.group, plan.extents)))
            lines += map(provided, step.fresh)
            lines += [f"s{slot}.version += 1" for slot in self._given_and_written(step)]
            lines.append(f"engine.launch(record(Launch, ({constant(plan.program)}, [{listed}], {rest})))")
            lines += [f"del b{slot}" for slot in sorted(step.done) if slot >= self._given]
        lines += map(provided, self._unused)
        for k, (slot, layout) in enumerate(self._results):
            lines += [
                f"storage = new(Storage); storage.buffer = b{slot}; storage.version = storage.rewritten = 0",
                f"t{k} = new(T); t{k}.device = device; t{k}._storage = storage",
                f"t{k}._layout = {constant(layout)}",
                f"t{k}._node = t{k}._native = t{k}._family = storage.kept = None",
            ]
        listed = "".join(f"t{k}, " for k in range(len(made)))
        lines.append(
            f"return {constant(self._assemble)}(({listed}))" if self._assemble else "return " + "t0" * len(made)
        )
        found: Callable[..., Any] = _factory(len(constants), self._given, tuple(lines))(*constants)
        return found


def _packed(scheme: Any, names: Sequence[str], shape: tuple[int, ...], dtype: DType, parts: Any) -> PackedTensor:
    return PackedTensor(scheme, dict(zip(names, parts)), shape, dtype)


@functools.lru_cache(maxsize=512)
def _factory(constants: int, given: int, lines: tuple[str, ...]) -> Callable[..., Any]:
    """Calls that differ only in their constants share one piece of code."""
    head = f"def replay(device, {', '.join(f's{slot}' for slot in range(given))}):"
    names = {"new": object.__new__, "record": tuple.__new__, "Launch": Launch, "Storage": Storage, "T": DispatchTensor}
    body = [head, *(f"    {line}" for line in lines), "return replay"]
    return define(f"def factory({', '.join(f'c{k}' for k in range(constants))})", body, "replay", names)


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
            if not (watching.watchers or memory.lenders or debug.level) and device.level is None and found.quick:
                with contextlib.suppress(MemoryError):  # the other way makes room
                    return found.quick(device, *storages)
            return found.replay(storages)
        with watching.also(recording := Recording(device, storages)):
            result = function(*args)
        if recording.finish(result):
            device._plans.put(key, recording)
        return result

    return call  # type: ignore[return-value]
