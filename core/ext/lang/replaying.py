"""Table entries that replay the launches of a built-in op, without the Python that chose them.

What such an op allocates and launches follows from its tensors' layouts and its plain arguments. When those have been
seen a few times, one call is recorded as a command list, and unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ext import debug
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.backend.plugins import registry
from ext.cache import Memo
from ext.dispatch import memory, watching
from ext.dispatch.generate import define
from ext.dispatch.spec import Entry, Op
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.lang import launching
from ext.lang.recording import EXACT, Recording, token
from ext.lang.unrolling import unrolled

_WARMUP_CALLS = 3  # before a call is recorded, so that shapes and numbers that keep changing pay for no recording
_HOOKED = object()  # ends the key of a call under an allocator hook, which an unrolled replay would bypass
_OURS = ("ext.", "ext_backend_cpu.", "ext_backend_cuda.", "ext_cupy_engine.")


def is_ours(op: Op, backend: str) -> bool:
    """Whether all that may serve an op is known to depend on nothing but its arguments."""
    registered = (op.implementations.get((key, False)) for key in (backend, KERNELS))
    names = (op.id, *(str(getattr(each.function, "__module__", "")) for each in registered if each))
    ours = all(f"{name}.".startswith(_OURS) and not name.startswith("ext.testing.") for name in names)
    return ours and not registry.backend(backend).catch_all(op)


class _BuiltinRecording(Recording):
    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        self.complete &= device is self.device and is_ours(op, device.backend)
        return proceed()


def call_or_record(
    call_counts: Memo[int, int], key: Any, device: Device, storages: list[Storage], function: Any, *args: Any
) -> Any:
    """Make a call that has no replay yet. If its key has been seen often enough, keep one under that, or False."""
    if call_counts.put(hash(key), (call_counts.get(hash(key)) or 0) + 1) < _WARMUP_CALLS:
        return function(*args)
    with watching.only(recording := _BuiltinRecording(device, storages)):
        result = function(*args)
    replay = recording.finish(result) and unrolled(recording.commands)
    if replay and key[-1] is _HOOKED:
        replay = lambda device, *given: recording.commands.replay(given)  # noqa: E731
    device._plans.put(key, replay or False)
    return result


def _viewing(inner: Entry) -> Entry:
    """An entry that remembers the layouts of the views that `inner` makes of its first argument."""
    known: Memo[Any, Layout] = Memo(512)

    def entry(device: Device, x: Any, *rest: Any) -> Any:
        if watching.watchers or debug.level or x.__class__ is not DispatchTensor:
            return inner(device, x, *rest)
        others: list[Storage] = []
        try:
            key = (Op.revisions, x._layout, *[arg if arg.__class__ in EXACT else token(arg, others) for arg in rest])
        except TypeError:
            key = None
        if (layout := known.get(key)) is not None:
            return memory.view_with(x, layout)
        found = inner(device, x, *rest)
        is_view = found.__class__ is DispatchTensor and found._storage is x._storage and found is not x
        if key and is_view and not others and found.dtype is x.dtype:
            known.put(key, found._layout)
        return found

    return entry


def replaying(op: Op, backend: str, inner: Entry) -> Entry:
    """An untracked entry that replays where it can, and otherwise calls `inner`."""
    if op.is_async or not is_ours(op, backend):
        return inner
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
        "if allocator_hooks: key += (hooked,)",
        "replay = device._plans.get(key)",
        f"if replay is None: return call_or_record(call_counts, key, device, storages, inner, device, {listed})",
        "if replay:",
        "    try: return replay(device, *storages)",
        "    except MemoryError: pass  # the usual way makes room, or says what is short",
        f"return inner(device, {listed})",
    ]
    names = {
        "watchers": watching.watchers,
        "allocator_hooks": memory.allocator_hooks,
        "debug": debug,
        "aliasing": launching.aliasing,
    }
    names |= {"op": op, "Op": Op, "T": DispatchTensor, "inner": inner, "call_or_record": call_or_record, "token": token}
    names |= {"exact": EXACT, "hooked": _HOOKED, "call_counts": Memo(256)}
    entry = define(f"def entry(device, {listed})", lines, f"replaying entry of {op.id}", names)
    return _viewing(entry) if op.options.views and op.flat else entry
