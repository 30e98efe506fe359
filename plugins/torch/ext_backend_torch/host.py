"""PyTorch's CPU device."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch

import ext
from ext.backend import Engine
from ext.backend.known import install_hint
from ext_backend_torch import discovery
from ext_backend_torch.addressed import AddressedEngine

_COUNTED_BYTES = 1 << 16


class CpuEngine(AddressedEngine):
    """A launch returns when it is done, as PyTorch's own ops do."""

    def __init__(self, owner: Engine) -> None:
        super().__init__(torch.device("cpu"), owner)
        self._counted: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    @classmethod
    def open(cls) -> CpuEngine:
        """The engine whose kernels run on `cpu`, or in the interpreter if that is not installed."""
        if discovery.installed("ext_backend_cpu"):
            return cls(ext.device("cpu").engine)
        warnings.warn(f"kernels on torch:0 will run in ext's slow interpreter; {install_hint('cpu')}", stacklevel=2)
        return cls(ext.device("ndarray").engine)

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        buffer = super().allocate(nbytes)
        if nbytes >= _COUNTED_BYTES:
            self._counted[id(buffer)] = buffer
        return buffer

    def import_memory(self, address: int, nbytes: int, owner: Any) -> torch.UntypedStorage:
        return torch.from_numpy(self._owner.import_memory(address, nbytes, owner)).untyped_storage()

    def bytes_in_use(self) -> int:
        """PyTorch keeps no count on the CPU. This one has only the large buffers that were allocated here."""
        buffers = (reference() for reference in self._counted.valuerefs())
        return sum(buffer.nbytes() for buffer in buffers if buffer is not None)
