"""An engine whose memory has addresses, so that another backend's engine can work in it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ext.backend import Engine, Launch
from ext.compiler import Kernel
from ext_backend_torch.engine import TorchEngine


class AddressedEngine(TorchEngine):
    """Kernels and transfers go through `owner`, the engine of the backend that owns this kind of memory."""

    def __init__(self, device: torch.device, owner: Engine) -> None:
        super().__init__(device, owner.compiler or owner.properties)
        self.dlpack_device = owner.dlpack_device
        self._owner = owner

    def write(self, buffer: torch.UntypedStorage, data: NDArray[np.uint8]) -> None:
        self._owner.write(self._lent(buffer), data)

    def read(self, buffer: torch.UntypedStorage, offset: int, nbytes: int) -> NDArray[np.uint8]:
        return self._owner.read(self._lent(buffer), offset, nbytes)

    def load(self, kernel: Kernel, code: bytes) -> Any:
        return self._owner.load(kernel, code)

    def launch(self, launch: Launch) -> None:
        program, buffers, *rest = launch
        self._owner.launch(Launch._make((program, [self._lent(buffer) for buffer in buffers], *rest)))

    def address(self, buffer: torch.UntypedStorage) -> int:
        return int(buffer.data_ptr())

    def _lent(self, buffer: torch.UntypedStorage) -> Any:
        """The owner's buffer over one of ours. It is not kept, because `resize_` and `share_memory_` move a storage."""
        return self._owner.import_memory(buffer.data_ptr(), buffer.nbytes(), buffer)
