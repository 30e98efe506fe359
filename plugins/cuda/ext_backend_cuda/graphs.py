"""A recording as one CUDA graph: a kernel node for each launch, and a captured child graph for each library call."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from cupy_backends.cuda.api import driver as binding

from ext.backend import Launch
from ext.backend.engine import Routine
from ext.cache import Memo
from ext_backend_cuda import driver
from ext_backend_cuda.dependent_launches import are_disjoint, spans
from ext_cupy_engine.engine import CupyEngine

_NON_BLOCKING, _RELAXED = 1, 2
_SHARED_PERCENT = 14  # CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
_SMALL_KERNEL = 1 << 15  # threads; so few have no use for a large L1
#: A CUgraphEdgeData that lets a kernel start once all the groups of the one before have allowed it.
_PROGRAMMATIC = bytes([1, 0, 1, 0, 0, 0, 0, 0])


class _Owned(c_void_p):
    """A driver handle, which one function creates and another destroys."""

    #: Objects that must stay alive while the handle is in use.
    needs: object = None

    def until_dropped(self, destroy: str) -> _Owned:
        weakref.finalize(self, getattr(driver.library(), destroy), c_void_p(self.value)).atexit = False
        return self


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


class _KernelNode:
    add, update = "cuGraphAddKernelNode", "cuGraphExecKernelNodeSetParams"
    launch_cost, update_cost = 4, 2  # in microseconds, roughly

    def __init__(self, launch: Launch) -> None:
        self._program, self.handle = launch.program, c_void_p()
        self._arguments = ctypes.create_string_buffer(self._program.argument_bytes)
        start = ctypes.addressof(self._arguments)
        self._pointers = (c_void_p * (len(launch.buffers) + 1))(*range(start, start + 8 * len(launch.buffers) + 1, 8))
        self._sizes = launch.grid, (launch.group, 1, 1), self._program.shared_bytes
        self._described = byref(_NodeParameters(self._program.function, *self._sizes, ctypes.addressof(self._pointers)))

    def take(self, launch: Launch) -> None:
        self._program.pack_into(self._arguments, 0, *[buffer.ptr for buffer in launch.buffers], launch.parameters)
        self.early, self.written = (spans(launch.buffers, each) for each in self._program.uses)

    def described(self, stream: int) -> Any:
        return self._described

    def leave_room(self) -> None:
        """Keep all of an SM's shared memory available while a small kernel runs.

        Otherwise the next kernel's groups avoid its SMs, and double up on others. Older drivers refuse this hint.
        """
        grid, group, _ = self._sizes
        if math.prod(grid) * group[0] <= _SMALL_KERNEL:
            driver.library().cuGraphKernelNodeSetAttribute(self.handle, _SHARED_PERCENT, byref((c_uint * 16)(100)))

    def launch(self, stream: int) -> None:
        grid, group, shared = self._sizes
        binding.launchKernel(self._program.function, *grid, *group, shared, stream, ctypes.addressof(self._pointers), 0)


class _LibraryNode:
    add, update = "cuGraphAddChildGraphNode", "cuGraphExecChildGraphNodeSetParams"
    launch_cost, update_cost = 20, 100

    def __init__(self, launch: Launch, engine: CupyEngine, capture: Callable[[Callable[[], object]], _Owned]) -> None:
        self._routine, self._engine, self._capture, self.handle = launch.program, engine, capture, c_void_p()
        self._captured: Memo[tuple[Any, ...], _Owned] = Memo(8)

    def take(self, launch: Launch) -> None:
        self._given = tuple([(buffer.ptr, buffer.size) for buffer in launch.buffers]), launch.parameters

    def described(self, stream: int) -> Any:
        key = (stream, *self._given)  # a library's workspace belongs to one stream
        return self._captured.get(key) or self._captured.put(key, self._capture(lambda: self.launch(stream)))

    def launch(self, stream: int) -> object:
        spans, offsets = self._given
        return self._routine.call([self._engine.import_memory(*span, None) for span in spans], offsets)


class _Capturer:
    """Captures what a function queues into a graph. It has its own stream, on which nothing runs."""

    def __init__(self, engine: CupyEngine) -> None:
        self._thread: Any = engine._thread
        self._stream: _Owned | None = None

    def __call__(self, queue: Callable[[], object]) -> _Owned:
        if self._stream is None:
            driver.call("cuStreamCreate", byref(stream := _Owned()), _NON_BLOCKING)
            self._stream = stream.until_dropped("cuStreamDestroy_v2")
        thread, own, graph = self._thread, self._thread.stream, _Owned()
        try:
            driver.call("cuStreamBeginCapture_v2", self._stream, _RELAXED)
            thread.stream, thread.captured_for = self._stream.value, own
            graph.needs = queue()
        finally:
            thread.stream, thread.captured_for = own, None
            status = driver.library().cuStreamEndCapture(self._stream, byref(graph))
        driver.check("capturing a library's call", status)
        return graph.until_dropped("cuGraphDestroy")


class Graph:
    """A graph, with its addresses built in. It launches one by one at first, and whenever that beats updating it."""

    def __init__(self, engine: CupyEngine, launches: Sequence[Launch], varying: Sequence[int]) -> None:
        capture, varies = _Capturer(engine), set(varying)
        self._nodes: list[Any] = [
            _LibraryNode(each, engine, capture) if each.program.__class__ is Routine else _KernelNode(each)
            for each in launches
        ]
        for node, launch in zip(self._nodes, launches):
            node.take(launch)
        self._varying = [self._nodes[position] for position in varying]
        self._fixed = [launch.buffers for position, launch in enumerate(launches) if position not in varies]
        #: The nodes that have changed since the driver saw them.
        self._stale: set[Any] = set()
        self._graph: _Owned | None = None
        self._runnable: _Owned | None = None
        self._has_run = False
        has_edge_data = hasattr(driver.library(), "cuGraphAddDependencies_v2")  # since CUDA 12.3
        self._overlaps = has_edge_data and "dependent_launch" in engine.properties.intrinsics
        #: The node before each node, and the node after it.
        self._before, self._after = dict(zip(self._nodes[1:], self._nodes)), dict(zip(self._nodes, self._nodes[1:]))
        #: The nodes that start before the previous one has ended.
        self._overlapping: set[Any] = set()
        self._launching = sum(node.launch_cost for node in self._nodes)
        #: The stream on which it last ran.
        self.stream = engine.stream()

    def run(self, varied: Sequence[Launch | None], stream: int, in_a_capture: bool) -> None:
        """Changing a node does not affect the launches that are already queued."""
        updating = 0
        for node, launch in zip(self._varying, varied):
            if launch:
                self._stale.add(node)
                node.take(launch)
                updating += node.update_cost
        if stream != self.stream and not in_a_capture:
            self._stale.update(node for node in self._nodes if isinstance(node, _LibraryNode))
            self.stream = stream
        if in_a_capture or not self._has_run or len(self._nodes) == 1 or updating > self._launching:
            for node in self._nodes:
                node.launch(stream)
            self._has_run = True
            return
        library = driver.library()
        # A library may choose other kernels for other addresses, and then the driver refuses the update.
        if (
            self._runnable is None
            or self._has_unsafe_overlap()
            or any(
                getattr(library, node.update)(self._runnable, node.handle, node.described(stream))
                for node in self._stale
            )
        ):
            self._build(stream)
        self._stale.clear()
        driver.call("cuGraphLaunch", self._runnable, c_void_p(stream))

    def _may_overlap(self, node: Any) -> bool:
        before = self._before.get(node)
        kernels = isinstance(before, _KernelNode) and isinstance(node, _KernelNode)
        return self._overlaps and kernels and are_disjoint(self._before[node].written, node.early)

    def _has_unsafe_overlap(self) -> bool:
        """Whether new addresses make a kernel read early what the previous one writes."""
        changed = (each for node in self._stale for each in (node, self._after.get(node, node)))
        return any(each in self._overlapping and each.early and not self._may_overlap(each) for each in changed)

    def _build(self, stream: int) -> None:
        self._runnable = None
        driver.call("cuGraphCreate", byref(graph := _Owned()), 0)
        self._graph = graph.until_dropped("cuGraphDestroy")
        self._overlapping = set(filter(self._may_overlap, self._nodes))
        for node in self._nodes:
            before, early = self._before.get(node), node in self._overlapping
            after = (byref(before.handle), c_size_t(1)) if before and not early else (None, c_size_t(0))
            driver.call(node.add, byref(node.handle), graph, *after, node.described(stream))
            if node in self._after and self._after[node] in self._overlapping and self._after[node].early:
                node.leave_room()
            if before and early:
                edge = byref(before.handle), byref(node.handle), _PROGRAMMATIC
                driver.call("cuGraphAddDependencies_v2", graph, *edge, c_size_t(1))
        driver.call("cuGraphInstantiateWithFlags", byref(runnable := _Owned()), graph, c_ulonglong(0))
        self._runnable = runnable.until_dropped("cuGraphExecDestroy")
