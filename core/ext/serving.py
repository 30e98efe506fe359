"""For the remote plugin: taking tensors apart, and running what a server was sent.

This is not public: that plugin is released with the core, and requires the same version.
A dense tensor is `DispatchTensor(device, Storage(buffer), layout)`, and all tensors over one buffer must share one
`Storage`. A quantized one is `PackedTensor(scheme, parts, shape, dtype)`.
"""

from __future__ import annotations

import functools
import importlib
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ext import dtypes
from ext.backend import lookup
from ext.backend.contract import DeviceInfo
from ext.backend.device import Device
from ext.backend.engine import Launch
from ext.backend.host import HostEngine
from ext.backend.layout import Layout
from ext.backend.plugins import registry
from ext.cache import Memo
from ext.compiler import Properties, untrusted
from ext.dispatch import declare, entries, table, watching
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.spec import Entry, Op
from ext.dispatch.structs import is_struct
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import InvalidArgument, Unsupported
from ext.graph import traces
from ext.graph.executable import Executable
from ext.lang import launching, programs
from ext.lang.launching import LaunchPlan
from ext.ops.primitives import assign

__all__ = [
    "ForeignKernel",
    "Op",
    "PackedTensor",
    "Storage",
    "call",
    "entry",
    "find_op",
    "fused",
    "is_struct",
    "layout_of",
    "meta_with",
    "op_ids",
    "raise_reported",
    "storage_of",
    "supervised",
    "unwatched",
]

#: A dense tensor's storage, whose `buffer` is the engine's, and its layout there.
storage_of: Callable[[DispatchTensor], Storage] = operator.attrgetter("_storage")
layout_of: Callable[[DispatchTensor], Layout] = operator.attrgetter("_layout")

LIBRARIES = ("ext.ops", "ext.nn", "ext.quant", "ext.fft.executor", "ext.linalg", "ext.random")
_GRADIENT = re.compile(r"(.*)\.gradient\[([0-9]{1,2}(?:,[0-9]{1,2})*)\]/([0-9]{1,2})")
_MAX_ORDER = 8  # of a derivative


def find_op(id: str) -> Op | None:
    """The op with this id: a built-in one, a plugin's, one of an imported module, or the derived gradient of those."""
    if id not in declare.OPS and (match := _GRADIENT.fullmatch(id)) and id.count(".gradient[") <= _MAX_ORDER:
        base, wanted = find_op(match[1]), tuple(map(int, match[2].split(",")))
        if base and base.elementwise and max(wanted) < len(base.parameters):
            return declare.op_of(base.elementwise.derivative(wanted, int(match[3])))
    if id not in declare.OPS:
        _declare_installed()
    return declare.OPS.get(id)


def op_ids() -> list[str]:
    """The ids that `find_op` knows now, without the derived gradients."""
    _declare_installed()
    return sorted(declare.OPS)


def _declare_installed() -> None:
    registry.load()
    for name in (*LIBRARIES, "ext.retired"):
        importlib.import_module(name)


def entry(op: Op, device: Device) -> Entry:
    """The untracked entry of an op. It takes the device and a value for each parameter, which `op.tensors` checks.

    An op that is implemented only for other backends, such as the client's own, runs its kernel or its default body.
    """
    found = table.entry(op, device.backend, False)
    if op.options.backends and device.backend not in (*op.options.backends, "meta"):
        kernel = op.implementations.get((table.KERNELS, False)) if device.engine.compiler else None
        for implementation in filter(None, (op.default, kernel)):
            found = entries.tensor_entry(op, implementation, found)
    return found


def call(op: Op, device: Device, args: Sequence[Any]) -> Any:
    """Run a built-in op untracked, where a trace can see it."""
    return table.call(op, device, False, args)


@functools.lru_cache(maxsize=16)
def meta_with(properties: Properties) -> Device:
    """A `meta` device with another's properties, on which ops choose the dtypes that they would choose there."""
    engine: Any = lookup.device("meta").engine
    twin = type(engine)(type(engine.compiler)(properties))
    return Device("meta", -1, DeviceInfo("shapes and dtypes only", software=True), twin)


def fused(
    function: Callable[[Sequence[Storage]], Sequence[DispatchTensor]], device: Device
) -> Callable[[Sequence[Storage]], Sequence[DispatchTensor]]:
    """Jit a function of storages. It must read no mutable state, and write to no storage."""
    programs: dict[tuple[int, ...] | None, Executable] = {}

    def run(storages: Sequence[Storage]) -> Sequence[DispatchTensor]:
        if (key := launching.aliasing(storages)) not in programs:
            programs.clear()
            programs[key] = traces.of_storages(function, device, storages)
        return programs[key].run(list(dict.fromkeys(storages)), {})  # type: ignore[no-any-return]

    return run


def unwatched() -> AbstractContextManager[None]:
    """A context whose work no trace or profile sees, such as running an op on `meta` in order to send it."""
    return watching.only()


def raise_reported(device: Device) -> None:
    """Raise what queued kernels have reported, such as a bad index. It waits only if one of them may have."""
    if device._check:
        device._check()


def supervised(sizes: Mapping[Storage, int], admit: Callable[[DispatchTensor], None]) -> AbstractContextManager[None]:
    """A context for running an op on untrusted arguments, in this thread.

    `admit` sees each tensor that is allocated, and may raise. The tensor is then zeroed. Each launch is proved to stay
    inside those tensors, and inside the bytes that `sizes` gives for the arguments' storages.
    """
    return watching.also(_Supervisor(sizes, admit))


_proved: Memo[tuple[Any, ...], bool] = Memo(4096)
_views_of = functools.lru_cache(maxsize=256)(untrusted.views_of)
_UNKNOWN = 1 << 62  # the size of a storage that a library or a cache allocated


class _Sized(Storage):
    __slots__ = ("nbytes",)
    nbytes: int


class _Supervisor(watching.Watcher):
    allows_trials = False

    def __init__(self, sizes: Mapping[Storage, int], admit: Callable[[DispatchTensor], None]) -> None:
        self._sizes = sizes
        self._admit = admit

    def allocated(self, tensor: DispatchTensor) -> None:
        engine, layout = tensor.device.engine, tensor._layout
        storage = tensor._storage = _Sized(tensor._storage.buffer)  # a table of sizes would keep temporaries alive
        storage.nbytes = layout.nbytes
        self._admit(tensor)
        if not layout.size:
            return
        if isinstance(engine, HostEngine):
            HostEngine.to_native(engine, storage.buffer, Layout.of((layout.nbytes,), dtypes.uint8), True).fill(0)
            return
        with watching.only():  # a recording must not capture this as part of the op
            assign(tensor, 0)

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: LaunchPlan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        own = [storages[position] for position in plan.own]
        sizes = [self._sizes.get(storage, getattr(storage, "nbytes", _UNKNOWN)) for storage in own]
        key = (plan, *sizes, *numbers)
        if plan.kernel and not _proved.get(key):  # a library's routine stays inside its tensors' layouts
            untrusted.check_launch(plan.kernel, _views_of(plan.kernel), sizes, plan.pack(*numbers, *plan.sizes))
            _proved.put(key, True)
        proceed()


class ForeignKernel:
    """An untrusted kernel from `ext.compiler.serial.dumps`, compiled for a device."""

    def __init__(self, device: Device, text: str, name: str = "kernel") -> None:
        compiler = device.engine.compiler
        if compiler is None:
            raise Unsupported(f"{name}: {device.backend} has no compiler, so it runs ops but no kernels")
        self._device, self.kernel = device, untrusted.admit(text, name)
        self._views = untrusted.views_of(self.kernel)
        self._program = programs.program_for(self.kernel, device.engine, compiler)

    def launch(self, storages: Sequence[Storage], sizes: Sequence[int], parameters: bytes) -> None:
        """Run it on distinct storages, after proving that it stays within the first `sizes` bytes of each."""
        kernel, limits = self.kernel, self._device.properties
        extents = untrusted.check_launch(kernel, self._views, sizes, parameters)
        if len({id(storage.buffer) for storage in storages}) != len(kernel.buffers) or len(storages) != len(sizes):
            raise InvalidArgument(f"{kernel.name} takes {len(kernel.buffers)} distinct buffers")
        group, count = kernel.group_size(limits.group_size), math.prod(extents)
        grid = launching.fold(count if kernel.group else -(-count // group), limits, kernel.name)
        for storage, buffer in zip(storages, kernel.buffers):
            storage.version += buffer.attr == "write"
        if count:
            buffers = [storage.buffer for storage in storages]
            self._device.engine.launch(Launch(self._program, buffers, parameters, grid, group, extents))
