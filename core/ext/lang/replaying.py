"""Eager calls of built-in ops that repeat their launches, without the Python that chose them.

What such an op allocates and launches follows from its tensors' layouts and its plain arguments. When those have been
seen a few times, one call is recorded and written out as a function with no loops.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ext import debug
from ext.backend.engine import Launch
from ext.backend.opened import Device
from ext.backend.plugins import registry
from ext.cache import Memo
from ext.dispatch import memory, watching
from ext.dispatch.generate import define
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.spec import Entry, Op
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dtypes import DType
from ext.lang import launching
from ext.lang.launching import Plan

_SIGHTINGS = 3  # before a call is recorded, so that shapes and numbers that keep changing pay for no recording
_OURS = ("ext.", "ext_backend_cpu.", "ext_backend_cuda.", "ext_cupy_engine.")
_EXACT = frozenset({int, str, type(None), DType, Device})  # these stand for themselves in a key


class _Launched(NamedTuple):
    plan: Plan
    slots: list[int]
    parameters: bytes


def _is_ours(op: Op, backend: str) -> bool:
    """Whether all that may serve an op is known to depend on nothing but its arguments."""
    registered = (op.implementations.get((key, False)) for key in (backend, KERNELS))
    names = (op.id, *(str(getattr(each.function, "__module__", "")) for each in registered if each))
    ours = all(name.startswith(_OURS) and not name.startswith("ext.testing.") for name in names)
    return ours and not registry.backend(backend).catch_all(op)


class _Recorder(watching.Watcher):
    """Slots are numbered: the arguments' storages, and then those that the call allocates or that outlive it."""

    def __init__(self, device: Device, given: Sequence[Storage]) -> None:
        self._device, self._given = device, len(given)
        self._slots = weakref.WeakKeyDictionary({storage: given.index(storage) for storage in given})
        #: For each later slot, its size in bytes, or the storage itself.
        self._later: list[int | Storage] = []
        self._steps: list[_Launched | Callable[[], None]] = []
        self._complete = True

    def _note(self, storage: Storage, what: int | Storage) -> None:
        self._slots[storage] = self._given + len(self._later)
        self._later.append(what)

    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        self._complete &= device is self._device and _is_ours(op, device.backend)
        return proceed()

    def allocated(self, tensor: DispatchTensor) -> None:
        self._complete &= tensor.device is self._device
        self._note(tensor._storage, tensor._layout.nbytes)

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: Plan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        proceed()
        for storage in storages:
            if storage not in self._slots:
                self._complete &= isinstance(storage, memory.PerThread)
                self._note(storage, storage)
        self._complete &= all(self._slots[storages[position]] >= self._given for position in plan.written)
        slots = [self._slots[storages[position]] for position in plan.own]
        self._steps.append(_Launched(plan, slots, plan.pack(*numbers, *plan.sizes) if numbers else plan.packed))

    def afterwards(self, action: Callable[[], None]) -> None:
        self._steps.append(action)

    def verifying(self, action: Callable[[], None], report: DispatchTensor) -> None:
        self._steps.append(action)

    def unseen(self) -> None:
        self._complete = False

    def reading(self, tensor: DispatchTensor) -> None:
        self._complete = False

    def replay(self, result: Any) -> Callable[..., Any] | None:
        """What repeats the call, given the device and the arguments' storages; None if nothing can."""
        results = result if isinstance(result, tuple) else (result,)
        if not self._complete or any(each.__class__ is not DispatchTensor for each in results):
            return None
        made = [self._slots.get(each._storage, -1) for each in results]
        if min(made, default=-1) < self._given or len(set(made)) < len(made):
            return None
        constants: list[Any] = []

        def constant(value: Any) -> str:
            constants.append(value)
            return f"c{len(constants) - 1}"

        def buffers(slots: Sequence[int]) -> list[str]:
            """The statements that give these slots their buffers."""
            lines = []
            for slot in sorted(set(slots) - ready):
                what = self._later[slot - self._given] if slot >= self._given else None
                source = f"s{slot}" if what is None else constant(what)
                lines.append(
                    f"b{slot} = engine.allocate({source})" if isinstance(what, int) else f"b{slot} = {source}.buffer"
                )
            ready.update(slots)
            return lines

        ready: set[int] = set()
        lines = ["engine = device.engine"]
        last = {slot: step for step in self._steps if isinstance(step, _Launched) for slot in step.slots}
        for step in self._steps:
            if not isinstance(step, _Launched):
                lines.append(f"{constant(step)}()")
                continue
            plan, listed = step.plan, ", ".join(f"b{slot}" for slot in step.slots)
            rest = ", ".join(map(constant, (step.parameters, plan.grid, plan.group, plan.extents)))
            lines += buffers(step.slots)
            lines.append(f"engine.launch(record(Launch, ({constant(plan.program)}, [{listed}], {rest})))")
            lines += [f"del b{slot}" for slot in set(step.slots) if last[slot] is step and slot not in made]
        lines += buffers(made)
        for k, (slot, each) in enumerate(zip(made, results)):
            lines += [
                f"storage = new(Storage); storage.buffer = b{slot}; storage.version = storage.rewritten = 0",
                f"t{k} = new(T); t{k}.device = device; t{k}._storage = storage",
                f"t{k}._layout = {constant(each._layout)}",
                f"t{k}._node = t{k}._native = t{k}._family = storage.kept = None",
            ]
        listed = "".join(f"t{k}, " for k in range(len(results)))
        lines.append(f"return record({constant(type(result))}, ({listed}))" if results is result else "return t0")
        found: Callable[..., Any] = _factory(len(constants), self._given, tuple(lines))(*constants)
        return found


@functools.lru_cache(maxsize=512)
def _factory(constants: int, given: int, lines: tuple[str, ...]) -> Callable[..., Any]:
    """Calls that differ only in their constants share one piece of code."""
    head = f"def replay(device, {', '.join(f's{slot}' for slot in range(given))}):"
    names = {"new": object.__new__, "record": tuple.__new__, "Launch": Launch, "Storage": Storage, "T": DispatchTensor}
    body = [head, *(f"    {line}" for line in lines), "return replay"]
    return define(f"def factory({', '.join(f'c{k}' for k in range(constants))})", body, "replay", names)


def _token(arg: Any, storages: list[Storage]) -> Any:
    """What stands in a key for an argument that is not `_EXACT`. Equal numbers such as 0.0 and -0.0 differ."""
    kind = arg.__class__
    if kind is float or kind is bool:
        return kind, arg or repr(arg)
    if kind is DispatchTensor:
        storages.append(arg._storage)
        return arg._layout
    if kind is list or isinstance(arg, tuple):
        return (kind, *[item if item.__class__ in _EXACT else _token(item, storages) for item in arg])
    if kind is PackedTensor:
        storages += arg.storages
        return (kind, *arg.structure)
    raise TypeError(kind)


def replaying(op: Op, backend: str, inner: Entry) -> Entry:
    """An untracked entry that replays where it can, and otherwise calls `inner`."""
    if op.writes or op.is_async or op.options.views or not _is_ours(op, backend):
        return inner
    sightings: Memo[int, int] = Memo(256)

    def missed(key: tuple[Any, ...], device: Device, storages: list[Storage], *args: Any) -> Any:
        if sightings.put(hash(key), (sightings.get(hash(key)) or 0) + 1) < _SIGHTINGS:
            return inner(device, *args)
        with watching.only(recorder := _Recorder(device, storages)):
            result = inner(device, *args)
        device._plans.put(key, recorder.replay(result) or False)
        return result

    args = [f"a{position}" for position in range(len(op.schemas))]
    listed = "".join(f"{arg}, " for arg in args)
    tokens = []
    for arg, schema in zip(args, op.schemas):  # the usual cases of `_token`, written out
        usual = f"(storages.append({arg}._storage) or {arg}._layout) if {arg}.__class__ is T else " * bool(schema.kinds)
        tokens.append(f"{usual}{arg} if {arg}.__class__ in exact else () if {arg} is False else token({arg}, storages)")
    lines = [
        f"if watchers or lenders or debug.level: return inner(device, {listed})",
        "storages = []",
        f"try: key = (op, Op.revisions, {', '.join(tokens)})",
        "except TypeError: key = None",
        f"if key is None: return inner(device, {listed})",
        "count = len(storages)",
        "if count > 1 and (count > 2 or storages[0] is storages[1]): key += (aliasing(storages),)",
        "replay = device._plans.get(key)",
        f"if replay is None: return missed(key, device, storages, {listed})",
        "if replay:",
        "    try: return replay(device, *storages)",
        "    except MemoryError: pass  # the usual way makes room, or says what is short",
        f"return inner(device, {listed})",
    ]
    names = {"watchers": watching.watchers, "lenders": memory.lenders, "debug": debug, "aliasing": launching.aliasing}
    names |= {"op": op, "Op": Op, "T": DispatchTensor, "inner": inner, "missed": missed, "token": _token}
    names["exact"] = _EXACT
    return define(f"def entry(device, {listed})", lines, f"replaying entry of {op.id}", names)
