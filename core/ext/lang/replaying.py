"""Eager calls of built-in ops that repeat their launches, without the Python that chose them.

What such an op allocates and launches follows from its tensors' layouts and its plain arguments. When those have been
seen a few times, one call is recorded and written out as a function with no loops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ext import debug
from ext.backend.opened import Device
from ext.backend.plugins import registry
from ext.cache import Memo
from ext.dispatch import memory, watching
from ext.dispatch.generate import define
from ext.dispatch.spec import Entry, Op
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.lang import launching
from ext.lang.recording import EXACT, Recording, token

_SIGHTINGS = 3  # before a call is recorded, so that shapes and numbers that keep changing pay for no recording
_LENT = "lent"  # ends the key of a call whose memory another library allocates, which an unrolled replay would bypass
_OURS = ("ext.", "ext_backend_cpu.", "ext_backend_cuda.", "ext_cupy_engine.")


def is_ours(op: Op, backend: str) -> bool:
    """Whether all that may serve an op is known to depend on nothing but its arguments."""
    registered = (op.implementations.get((key, False)) for key in (backend, KERNELS))
    names = (op.id, *(str(getattr(each.function, "__module__", "")) for each in registered if each))
    ours = all(name.startswith(_OURS) and not name.startswith("ext.testing.") for name in names)
    return ours and not registry.backend(backend).catch_all(op)


class _OfOurOps(Recording):
    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        self.complete &= device is self.device and is_ours(op, device.backend)
        return proceed()


def replaying(op: Op, backend: str, inner: Entry) -> Entry:
    """An untracked entry that replays where it can, and otherwise calls `inner`."""
    if op.writes or op.is_async or op.options.views or not is_ours(op, backend):
        return inner
    sightings: Memo[int, int] = Memo(256)

    def missed(key: tuple[Any, ...], device: Device, storages: list[Storage], *args: Any) -> Any:
        if sightings.put(hash(key), (sightings.get(hash(key)) or 0) + 1) < _SIGHTINGS:
            return inner(device, *args)
        with watching.only(recording := _OfOurOps(device, storages)):
            result = inner(device, *args)
        replay = recording.finish(result) and recording.unrolled()
        if replay and key[-1] == _LENT:
            replay = lambda device, *given: recording.replay(given)  # noqa: E731
        device._plans.put(key, replay or False)
        return result

    args = [f"a{position}" for position in range(len(op.schemas))]
    listed = "".join(f"{arg}, " for arg in args)
    tokens = []
    for arg, schema in zip(args, op.schemas):  # the usual cases of `token`, written out
        usual = f"(storages.append({arg}._storage) or {arg}._layout) if {arg}.__class__ is T else " * bool(schema.kinds)
        tokens.append(f"{usual}{arg} if {arg}.__class__ in exact else () if {arg} is False else token({arg}, storages)")
    lines = [
        f"if watchers or debug.level: return inner(device, {listed})",
        "storages = []",
        f"try: key = (op, Op.revisions, {', '.join(tokens)})",
        "except TypeError: key = None",
        f"if key is None: return inner(device, {listed})",
        "count = len(storages)",
        "if count > 1 and (count > 2 or storages[0] is storages[1]): key += (aliasing(storages),)",
        f"if lenders: key += ({_LENT!r},)",
        "replay = device._plans.get(key)",
        f"if replay is None: return missed(key, device, storages, {listed})",
        "if replay:",
        "    try: return replay(device, *storages)",
        "    except MemoryError: pass  # the usual way makes room, or says what is short",
        f"return inner(device, {listed})",
    ]
    names = {"watchers": watching.watchers, "lenders": memory.lenders, "debug": debug, "aliasing": launching.aliasing}
    names |= {"op": op, "Op": Op, "T": DispatchTensor, "inner": inner, "missed": missed, "token": token}
    names["exact"] = EXACT
    return define(f"def entry(device, {listed})", lines, f"replaying entry of {op.id}", names)
