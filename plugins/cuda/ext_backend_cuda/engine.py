"""What NVIDIA's driver adds to the CuPy engine: tensor maps, and recordings as CUDA graphs."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from cupy_backends.cuda.api import runtime

from ext.backend import Launch
from ext.compiler import Kernel
from ext_backend_cuda import driver
from ext_backend_cuda.tensor_maps import TensorMaps, tensor_maps
from ext_cupy_engine.engine import CupyEngine


class _NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("group", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class _Node:
    """One launch of a graph."""

    def __init__(self, launch: Launch) -> None:
        self.program, self.handle = launch.program, c_void_p()
        self.arguments = ctypes.create_string_buffer(self.program.argument_bytes)
        start = ctypes.addressof(self.arguments)
        self._pointers = (c_void_p * (len(launch.buffers) + 1))(*range(start, start + 8 * len(launch.buffers) + 1, 8))
        sizes = launch.grid, (launch.group, 1, 1), self.program.shared_bytes
        self.parameters = byref(_NodeParameters(self.program.function, *sizes, ctypes.addressof(self._pointers)))
        self._latest: Any = None
        self.take(launch)

    def take(self, launch: Launch) -> bool:
        """Fill in a launch's arguments, and tell whether they are new."""
        given = [buffer.ptr for buffer in launch.buffers], launch.parameters
        if given == self._latest:
            return False
        self.program.pack_into(self.arguments, 0, *given[0], given[1])
        self._latest = given
        return True


class _Graph:
    def __init__(self, launches: Sequence[Launch], varying: Sequence[int]) -> None:
        nodes, graph, self._runnable = list(map(_Node, launches)), c_void_p(), c_void_p()
        self._varying = [nodes[position] for position in varying]
        self._update = driver.library().cuGraphExecKernelNodeSetParams
        driver.call("cuGraphCreate", byref(graph), 0)
        weakref.finalize(self, driver.library().cuGraphDestroy, graph).atexit = False
        for before, node in zip([None, *nodes], nodes):
            after = (byref(before.handle), c_size_t(1)) if before else (None, c_size_t(0))
            driver.call("cuGraphAddKernelNode", byref(node.handle), graph, *after, node.parameters)
        driver.call("cuGraphInstantiateWithFlags", byref(self._runnable), graph, c_ulonglong(0))
        weakref.finalize(self, driver.library().cuGraphExecDestroy, self._runnable).atexit = False

    def launch(self, varied: Sequence[Launch], stream: int) -> None:
        """Changing a node leaves the launches that are already queued as they were."""
        for node, launch in zip(self._varying, varied):
            if node.take(launch):
                latest, node._latest = node._latest, None  # an interruption here must not pass for an update
                driver.check("updating a graph", self._update(self._runnable, node.handle, node.parameters))
                node._latest = latest
        driver.call("cuGraphLaunch", self._runnable, c_void_p(stream))


class CudaEngine(CupyEngine):
    """One NVIDIA GPU."""

    def load(self, kernel: Kernel, code: bytes) -> Any:
        program = super().load(kernel, code)
        if tensor_maps(kernel):
            maps = TensorMaps(kernel)
            program.lay_out(len(kernel.buffers), maps.size, maps.completed)
        return program

    def record(self, launches: Sequence[Launch], varying: Sequence[int]) -> Any:
        graph = self._on_device(_Graph, launches, varying) if len(launches) > 1 else None
        return graph, super().record(launches, varying), [self.stream()]

    def replay(self, recording: Any, varied: Sequence[Launch]) -> None:
        (graph, launches, latest), stream = recording, self.stream()
        capturing = stream and self._on_device(runtime.streamIsCapturing, stream)  # for another library's graph
        if stream != latest[0] and not capturing:
            self.order(latest[0], stream)  # replays share their temporaries
            latest[0] = stream
        if graph is None or capturing:
            super().replay(launches, varied)
        elif runtime.getDevice() == self.index:
            graph.launch(varied, stream)
        else:
            self._on_device(graph.launch, varied, stream)
