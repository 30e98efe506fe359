"""What NVIDIA's driver adds to the CuPy engine: tensor maps, and recordings as CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cupy_backends.cuda.api import runtime

from ext.backend import Launch
from ext.compiler import Kernel
from ext_backend_cuda.dependent_launches import BufferUses
from ext_backend_cuda.graphs import Graph
from ext_backend_cuda.tensor_maps import TensorMaps, tensor_maps
from ext_cupy_engine.engine import FAILURES, CupyEngine


class CudaEngine(CupyEngine):
    """One NVIDIA GPU."""

    remembers_addresses = True

    def load(self, kernel: Kernel, code: bytes) -> Any:
        program = super().load(kernel, code)
        program.uses = BufferUses.of(kernel)
        if tensor_maps(kernel):
            maps = TensorMaps(kernel)
            program.lay_out(len(kernel.buffers), maps.size, maps.completed)
        return program

    def record(self, launches: Sequence[Launch], varying: Sequence[int]) -> Graph:
        return self._on_device(Graph, self, launches, varying)

    def replay(self, recording: Graph, varied: Sequence[Launch | None]) -> None:
        if runtime.getDevice() != self.index:
            return self._on_device(self.replay, recording, varied)
        stream = self.stream()
        try:
            capturing = bool(stream and runtime.streamIsCapturing(stream))  # for another library's graph
            if stream != recording.stream and not capturing:
                self.order(recording.stream, stream)  # replays share their temporaries
            recording.run(varied, stream, capturing)
        except FAILURES as error:
            raise self._failure(error) from error
