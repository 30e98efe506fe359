"""For a plugin that runs ops and kernels in another process: finding an op by id, and running IR that it was sent."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Sequence

from ext.backend.engine import Launch
from ext.backend.opened import Device
from ext.backend.plugins import registry
from ext.compiler import untrusted
from ext.dispatch import declare
from ext.dispatch.spec import Op
from ext.dispatch.tensor import Storage
from ext.errors import InvalidArgument, Unsupported
from ext.lang import launching, programs

__all__ = ["ForeignKernel", "find_op"]

LIBRARIES = ("ext.ops", "ext.nn", "ext.quant")
_GRADIENT = re.compile(r"(.*)\.gradient\[([0-9]{1,2}(?:,[0-9]{1,2})*)\]/([0-9]{1,2})")
_MAX_ORDER = 8  # of a derivative


def find_op(id: str) -> Op | None:
    """The op with this id: a built-in one, a plugin's, one of an imported module, or the derived gradient of those."""
    if id not in declare.OPS and (match := _GRADIENT.fullmatch(id)) and id.count(".gradient[") <= _MAX_ORDER:
        base, wanted = find_op(match[1]), tuple(map(int, match[2].split(",")))
        if base and "derivative" in base.provided and max(wanted) < len(base.parameters):
            return declare.op_of(base.provided["derivative"](wanted, int(match[3])))
    if id not in declare.OPS:
        registry.load()
        for name in LIBRARIES:
            importlib.import_module(name)
    return declare.OPS.get(id)


class ForeignKernel:
    """A kernel from `ext.compiler.serial.dumps` that nobody vouches for, compiled for a device."""

    def __init__(self, device: Device, text: str, name: str = "kernel") -> None:
        compiler = device.engine.compiler
        if compiler is None:
            raise Unsupported(f"{name}: {device.backend} has no compiler, so it runs ops but no kernels")
        self._device, self.kernel = device, untrusted.admit(text, name)
        self._views = untrusted.views_of(self.kernel)
        self._program = programs.program_for(self.kernel, device.engine, compiler)

    def launch(self, storages: Sequence[Storage], sizes: Sequence[int], parameters: bytes) -> None:
        """Run it on distinct storages, of which it may reach the first `sizes` bytes, once that is proved."""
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
