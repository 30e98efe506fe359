"""PyTorch's mps device, where kernels are the metal backend's MSL, run through `torch.mps.compile_shader`.

It is not verified on hardware: it is written against PyTorch's source, and has run only on a stand-in.
"""

from __future__ import annotations

import os
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ext.backend import Launch
from ext.compiler import ENTRY_POINT, Kernel
from ext.errors import BackendUnavailable, CompileError, ResourceLimit
from ext_backend_metal.compiler import APPLE_SILICON, MetalCompiler
from ext_backend_torch.engine import TorchEngine


class Program(NamedTuple):
    """A compiled kernel, the library that holds it, and whether its parameter block is small enough for `setBytes`."""

    function: Any
    library: Any
    immediate: bool


class MpsEngine(TorchEngine):
    """An mps storage is a Metal buffer, which has no address to share. Work goes on PyTorch's one mps stream."""

    def __init__(self, device: torch.device) -> None:
        self._compiler = MetalCompiler(APPLE_SILICON)  # PyTorch does not tell a device's own limits
        super().__init__(device, self._compiler)
        self._lock = threading.RLock()  # that stream has one encoder, which PyTorch does not always guard

    @classmethod
    def open(cls, name: str) -> MpsEngine:
        """The engine for PyTorch's device `name`."""
        if not torch.backends.mps.is_available():
            raise BackendUnavailable(f"PyTorch {torch.__version__} cannot use mps here; use torch:0 or metal")
        if os.environ.get("PYTORCH_MPS_FAST_MATH", "0") != "0":
            raise BackendUnavailable(
                "with PYTORCH_MPS_FAST_MATH, PyTorch compiles kernels as if there were no NaNs or infinities; unset it"
            )
        return cls(torch.device(name))

    def write(self, buffer: torch.UntypedStorage, data: NDArray[np.uint8]) -> None:
        source = torch.from_numpy(data if data.flags.writeable else data.copy())  # PyTorch warns of read-only arrays
        with self._lock:
            self._bytes(buffer)[: data.size].copy_(source)

    def read(self, buffer: torch.UntypedStorage, offset: int, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        with self._lock:
            torch.from_numpy(data).copy_(self._bytes(buffer)[offset : offset + nbytes])
        return data

    def load(self, kernel: Kernel, code: bytes) -> Program:
        try:
            library = torch.mps.compile_shader(code.decode())
            function = getattr(library, ENTRY_POINT)
        except (SyntaxError, RuntimeError) as error:
            raise CompileError(f"PyTorch could not compile {kernel.name} for mps:\n{error}") from error
        threads, limit = kernel.group_size(self.properties.group_size), function.max_threads_per_threadgroup
        if threads > limit:
            raise ResourceLimit.over(kernel.name, "threads in a group", threads, limit)
        return Program(function, library, self._compiler.transfer(kernel) == "immediate")

    def launch(self, launch: Launch) -> None:
        program, buffers, parameters, (x, y, z), group, _ = launch
        # Arguments take Metal's slots in order. PyTorch takes no bytes, but passes a list of ints as packed int64.
        block: Any = np.frombuffer(parameters, np.int64).tolist() or [0]  # it refuses an empty list
        with self._lock:
            if not program.immediate:
                block = torch.tensor(block, dtype=torch.int64, device=self.torch_device)
            # `threads` counts threads, not groups, and must have as many axes as `group_size`.
            program.function(*map(self._bytes, buffers), block, threads=(x * group, y, z), group_size=(group, 1, 1))

    def synchronize(self) -> None:
        with self._lock:
            torch.mps.synchronize()

    def bytes_in_use(self) -> int:
        """PyTorch's own tensors on this GPU count too."""
        return int(torch.mps.current_allocated_memory())

    def trim(self) -> None:
        with self._lock:
            torch.mps.empty_cache()

    def _is_aligned(self, buffer: torch.UntypedStorage) -> bool:
        return True  # a storage is a whole Metal buffer

    def _bytes(self, buffer: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=torch.uint8, device=self.torch_device)
        return tensor.set_(buffer, 0, (buffer.nbytes(),), (1,))
