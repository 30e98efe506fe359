"""Per-thread hooks on op calls, allocations and launches, for tracing, profiling and a server's supervision."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from ext.scopes import scope

if TYPE_CHECKING:
    from ext.backend.device import Device
    from ext.dispatch.spec import Op
    from ext.dispatch.tensor import DispatchTensor, Storage


class Watcher:
    """The base class. Each hook does nothing, or just proceeds."""

    #: Whether the autotuner may run trials that this watcher does not see.
    allows_trials = True
    #: Whether a jitted function may replay. Its launches then carry the plans of the traced arguments.
    allows_replays = False
    #: Whether it captures launches and reductions to run later, and whether it lets an outer watcher capture them.
    captures = yields = False

    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        """Wraps an op's call."""
        return proceed()

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: Any,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        """Wraps a kernel's launch."""
        proceed()

    def capture_launch(
        self, device: Device, origin: Any, plan: Any, storages: Sequence[Storage], numbers: Sequence[Any]
    ) -> None:
        """Capture a launch. An elementwise function has no plan, because it has not been compiled."""

    def capture_fold(
        self, out: DispatchTensor, x: DispatchTensor, name: str, axes: Sequence[int], divisor: float | None
    ) -> bool:
        """Capture a reduction into a new tensor, or return False."""
        return False

    def capture_gather(
        self, x: DispatchTensor, index: DispatchTensor, out: DispatchTensor, check: tuple[Any, int, bool]
    ) -> bool:
        """Capture `kernels.gather.gather`, or return False."""
        return False

    def capture_tiles(self, out: DispatchTensor, source: Any, kernel: Any) -> None:
        """Capture `kernels.tile_sources.store`."""

    def differentiating(self, starts: bool) -> None:
        """A backward pass starts, or has ended."""

    def measuring(self, x: DispatchTensor, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What `x.shape` gives."""
        return shape

    def allocated(self, tensor: DispatchTensor) -> None:
        """A new tensor."""

    def uploaded(self, tensor: DispatchTensor, data: Any) -> None:
        """A new tensor has been filled with these bytes."""
        self.unseen()

    def trying(self) -> None:
        """The autotuner is about to run hidden trials, which need the tensors' current values."""

    def borrowed(self) -> None:
        """A new tensor has borrowed another library's memory."""

    def unseen(self) -> None:
        """A library has been given a tensor's memory."""

    def reading(self, tensor: DispatchTensor) -> None:
        """A tensor's values are about to leave `ext`."""

    def afterwards(self, action: Callable[[], None]) -> None:
        """Register host work that follows the launches so far, and must be repeated whenever they are."""

    def verifying(self, action: Callable[[], None], report: DispatchTensor) -> None:
        """As `afterwards`, for an action that reads a report and may raise. It must come before any later write."""

    def compiling(self, proceed: Callable[[], Any]) -> Any:
        """Wraps a kernel's compilation."""
        return proceed()


#: By thread. It is usually empty, which is quick to test.
watchers: dict[int, tuple[Watcher, ...]] = {}


def current() -> tuple[Watcher, ...]:
    """This thread's watchers, outermost first."""
    return watchers.get(threading.get_ident(), ())


def capturing() -> Watcher | None:
    """The watcher that captures this thread's work, unless an inner watcher needs that work to run."""
    return next((each if each.captures else None for each in reversed(current()) if not each.yields), None)


def tell(event: str, *args: Any) -> None:
    """Call one of `Watcher`'s notifications on each of this thread's."""
    for watcher in current():
        getattr(watcher, event)(*args)


def measured(x: DispatchTensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A tensor's shape, after this thread's watchers have made it symbolic if they need to."""
    for watcher in current():
        shape = watcher.measuring(x, shape)
    return shape


def around(event: str, proceed: Callable[[], Any], *args: Any) -> Any:
    """Run `proceed` inside the `calling`, `launching` or `compiling` hook of each of this thread's watchers."""
    for watcher in current():
        proceed = partial(getattr(watcher, event), proceed, *args)
    return proceed()


@scope
def only(*chosen: Watcher) -> Generator[None, None, None]:
    """A context in which this thread has just these watchers. Work that fills a cache runs under none."""
    thread = threading.get_ident()
    outer = watchers.get(thread, ())
    try:
        if chosen:
            watchers[thread] = chosen
        elif outer:
            del watchers[thread]
        yield
    finally:
        if outer:
            watchers[thread] = outer
        elif thread in watchers:
            del watchers[thread]


def also(watcher: Watcher) -> AbstractContextManager[None]:
    """A context in which this thread has one more watcher."""
    return only(*current(), watcher)


@scope
def backward_pass() -> Generator[None, None, None]:
    """A context that tells this thread's watchers that a backward pass is running."""
    tell("differentiating", True)
    try:
        yield
    finally:
        tell("differentiating", False)


def forget_others_at_fork(by_thread: dict[int, Any]) -> None:
    """A forked child reuses the ids of the parent's other threads, so it must drop their entries."""

    def forget() -> None:
        for thread in by_thread.keys() - {threading.get_ident()}:
            del by_thread[thread]

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forget)


forget_others_at_fork(watchers)
