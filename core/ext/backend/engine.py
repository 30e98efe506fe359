"""The engine contract: one device's memory and queue."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ext.backend.layout import Layout
from ext.cache import Store
from ext.compiler import Compiler, Kernel, Properties
from ext.errors import Unsupported


class Routine(NamedTuple):
    """A call of a vendor's library. It is a `Launch`'s program only on an engine whose own backend made it."""

    name: str
    #: Takes the launch's buffers, which may repeat, and its parameters: each tensor's offset, in elements.
    #: A recording of the work that it queues must keep its result alive.
    call: Callable[[Any, Any], object]


class Launch(NamedTuple):
    """One run of a kernel. It is never empty, and it is within the device's limits.

    >>> launch = ext.backend.Launch(None, (), b"", grid=(8, 1, 1), group=128, extents=(1000,))
    >>> launch.grid[0] * launch.group  # the threads that an engine starts
    1024
    """

    #: What `Engine.load` returned.
    program: Any
    #: One buffer for each of `Kernel.buffers`. They are all different.
    buffers: list[Any]
    #: The scalars, packed as `Kernel.parameters` says.
    parameters: bytes
    #: The hardware grid, in groups.
    grid: tuple[int, int, int]
    #: Threads in each group, which is one-dimensional.
    group: int
    #: The logical size on each axis, for a target that runs the grid itself.
    extents: tuple[int, ...]


class Native(NamedTuple):
    """The native array type of a backend that has none of its own.

    >>> buffer, layout = ext.backend.Native(bytearray(24), ext.backend.Layout.of((2, 3), ext.float32))
    >>> len(buffer) == layout.nbytes
    True
    """

    buffer: Any
    layout: Layout


class Engine(ABC):
    """Owns one device's memory pool, cache store and queue. Any thread may call it.

    A buffer is any object. It starts at a multiple of 16 bytes, and is freed when the last reference to it goes,
    in order with the work queued so far. Work may run later than its call, but always in order.

    >>> class Bytes(ext.backend.Engine):
    ...     def allocate(self, nbytes):
    ...         return np.empty(nbytes, np.uint8)
    ...     def write(self, buffer, data):
    ...         buffer[: data.size] = data
    ...     def read(self, buffer, offset, nbytes):
    ...         return buffer[offset : offset + nbytes].copy()
    >>> Bytes(ext.compiler.Properties()).allocate(64).nbytes
    64
    """

    #: DLPack's (device type, index), if other libraries can share this device's memory by address.
    dlpack_device: tuple[int, int] | None = None
    #: Why a backend that has a language runs no kernels on this device, and the remedy.
    no_kernels: str | None = None
    #: Whether its recordings hold addresses, so that `replay` takes None for a launch that is as it was last time.
    remembers_addresses = False

    def __init__(self, target: Compiler | Properties) -> None:
        """`target` is the device's compiler, or only its properties if it has a library and no compiler."""
        self.compiler = target if isinstance(target, Compiler) else None
        self.properties = target.properties if isinstance(target, Compiler) else target
        self.cache = Store()

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A buffer of at least `nbytes`, which may be 0. On `MemoryError` the core trims and tries once more."""

    @abstractmethod
    def write(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        """Copy contiguous bytes to the start of a buffer. `data` is not empty, and may change after the call."""

    @abstractmethod
    def read(self, buffer: Any, offset: int, nbytes: int) -> NDArray[np.uint8]:
        """Wait for queued work, and copy bytes into a new array. The range is not empty, and may be unaligned."""

    def load(self, kernel: Kernel, code: bytes) -> Any:
        """A program from what the compiler made of `kernel`. It is freed when the last reference to it goes."""
        raise Unsupported(f"{type(self).__name__} has no compiler, so it cannot run {kernel.name}")

    def _enable(self, family: str) -> bool:
        """Whether kernels may use a family of `Properties.intrinsics` that the process must first ask for."""
        return False

    def launch(self, launch: Launch) -> None:
        """Queue one run of a program."""
        raise Unsupported(f"{type(self).__name__} has no compiler, so it cannot launch kernels")

    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    def record(self, launches: Sequence[Launch], varying: Sequence[int]) -> Any:
        """Record these launches for cheap replay, as a CUDA graph does. It does not run them.

        Those at the positions in `varying` are given anew each time, so it must not keep their buffers.
        """
        given = set(varying)
        return [None if position in given else launch for position, launch in enumerate(launches)]

    def replay(self, recording: Any, varied: Sequence[Launch]) -> None:
        """Queue a recording's launches. `varied` has the varying ones, with other buffers and parameters.

        One thread at a time replays a recording, and earlier replays of it may still be running.
        """
        given = iter(varied)
        for launch in recording:
            self.launch(launch or next(given))

    def repeat(self, memo: dict[Any, Any], buffers: Sequence[Any], run: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """The new buffers that `run` returns, after its allocations, writes, launches and ops on `buffers`.

        With the same `memo`, which starts empty, `run` does the same work on other `buffers`; any further ones that it
        uses stay the same and alive. So an engine that sends its work elsewhere can have that repeated there instead.
        """
        return run()

    def mark(self) -> Any:
        """A timing event after the work queued so far. A device without events synchronises instead."""
        self.synchronize()
        return time.perf_counter()

    def seconds(self, first: Any, last: Any) -> float:
        """The time between two marks. It waits for them."""
        return float(last - first)

    def to_native(self, buffer: Any, layout: Layout, writable: bool) -> Any:
        """The backend's own array over a buffer, with no copy. It keeps the buffer alive.

        `Unsupported`, for a dtype that those arrays lack, passes the call on to the op's next implementation.
        """
        return Native(buffer, layout)

    def from_native(self, array: Any) -> tuple[Any, Layout]:
        """The buffer and layout of a native array; `TypeError` for anything else.

        For a view of an array from `to_native`, this must give the same buffer object.
        """
        if not isinstance(array, Native):
            raise TypeError("expected an ext.backend.Native")
        return array

    def context(self) -> AbstractContextManager[object] | None:
        """A context that makes this device, stream and allocator current for a native implementation, if needed."""
        return None

    def address(self, buffer: Any) -> int:
        """Where a buffer starts. An engine with a `dlpack_device` has this and `import_memory`."""
        raise Unsupported(f"{type(self).__name__} cannot share its memory")

    def import_memory(self, address: int, nbytes: int, owner: Any) -> Any:
        """A buffer over another library's memory, at a multiple of 16 bytes. It keeps `owner` alive."""
        raise Unsupported(f"{type(self).__name__} cannot use another library's memory")

    def stream(self) -> int | None:
        """The native handle of this thread's stream; None if the device has no streams."""
        return None

    def use_stream(self, stream: int) -> AbstractContextManager[object]:
        """Puts this thread's work on another library's stream, after the work so far and before what follows."""
        return nullcontext()

    def order(self, first: int, then: int) -> None:
        """Make one native stream wait for what is queued on another."""

    def siblings(self) -> Sequence[str]:
        """The full names of a server's devices, if this engine's address named only the server."""
        return ()

    def bytes_in_use(self) -> int | None:
        """The memory that live buffers hold, without what the pool keeps spare; None if it is not counted."""
        return None

    def trim(self) -> None:
        """Give spare pooled memory back."""

    def close(self) -> None:
        """Release the device. Queued work is done, and buffers and programs may still be dropped later."""
