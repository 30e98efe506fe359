"""The active `ext.vmap` and `ext.jvp` calls, and the virtual devices that their tensors are on.

A tensor inside a transform is an ordinary one with the layout of one example. Its storage stands for tensors one level
down: a batch, or a primal and its tangent. Views, writes and autodiff therefore work on it unchanged. Its device has
a row of its own in the table, so a plain call never tests for a transform.

Each level hides the tracking of the levels below. A tensor that is tracked on a virtual device belongs to a gradient
that is being taken inside the transform.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn

from ext.backend.device import Device
from ext.cache import Memo
from ext.dispatch.watching import forget_others_at_fork
from ext.errors import Unsupported
from ext.scopes import scope

if TYPE_CHECKING:
    from ext.backend.layout import Layout
    from ext.dispatch.spec import Op
    from ext.dispatch.tensor import DispatchTensor

#: The suffix of a backend's name in the table's row for its virtual devices.
TRANSFORMED = " under a transform"

#: By thread, the innermost open level. It is usually empty, which is quick to test.
active: dict[int, TransformLevel] = {}
forget_others_at_fork(active)
_serials = itertools.count()


class VirtualDevice(Device):
    """A device as one level sees it. It compares equal to the real one."""

    level: TransformLevel

    def __init__(self, level: TransformLevel, root: Device) -> None:
        vars(self).update(vars(root))
        self.level, self.row, self._root = level, root.backend + TRANSFORMED, root
        self._plans = Memo(64)
        #: The same device, one level down.
        self.below: Device = root if level.outer is None else level.outer.over(root)

    @property
    def root(self) -> Device:
        return self._root

    def close(self) -> None:
        self._root.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other.root is self._root

    def __hash__(self) -> int:
        return hash(self._root)


class TransformLevel:
    """One call of a transform. `ext.transforms` has the two kinds."""

    #: "vmap" or "jvp".
    kind: str
    #: The length of the batch, under vmap.
    size: int

    def __init__(self, outer: TransformLevel | None) -> None:
        self.outer = outer
        self.serial = next(_serials)
        self.ended = False
        self._devices: dict[Device, VirtualDevice] = {}

    def over(self, root: Device) -> VirtualDevice:
        """This level's view of a real device."""
        return self._devices.get(root) or self._devices.setdefault(root, VirtualDevice(self, root))

    def outside(self) -> AbstractContextManager[None]:
        """A context for work on what `lower` and `tangent` return."""
        return within(self.outer)

    def call(self, op: Op, device: VirtualDevice, *args: Any) -> Any:
        """The table's entry for untracked calls on this level."""
        raise NotImplementedError

    def allocate(self, device: Device, layout: Layout) -> DispatchTensor:
        """An uninitialised tensor. It is allocated once it is known whether it is batched or has a tangent."""
        raise NotImplementedError

    def enter(self, x: DispatchTensor, written: bool = False) -> DispatchTensor:
        """Lift a tensor to this level. One that will be `written` is lifted in place, with its views, if possible."""
        raise NotImplementedError

    def varies(self, x: DispatchTensor) -> bool:
        """Whether a tensor on this level is batched, or has a tangent."""
        raise NotImplementedError

    def expand(self, x: DispatchTensor, keep: bool = True) -> None:
        """Prepare a tensor for a write of values that vary. Without `keep`, all its elements will be written."""
        raise NotImplementedError

    def lower(self, x: DispatchTensor) -> DispatchTensor:
        """The same memory one level down: the primal, or the batch along a new first axis if the tensor varies."""
        raise NotImplementedError

    def tangent(self, x: DispatchTensor) -> DispatchTensor | None:
        """The memory of a tensor's tangent, one level down and with the primal's strides; None for zero."""
        return None

    def detach(self, x: DispatchTensor) -> DispatchTensor:
        """The same memory, with no derivative on this level or any below."""
        raise NotImplementedError

    def moved(self, x: DispatchTensor, root: Device) -> DispatchTensor:
        """An untracked copy on this level's view of another device."""
        raise NotImplementedError

    def read(self, x: DispatchTensor) -> DispatchTensor:
        """The tensor one level down that has the values of this one."""
        raise NotImplementedError

    def followed(self, x: DispatchTensor) -> bool:
        """Whether this level, or one below, takes a derivative through a tensor."""
        raise NotImplementedError

    def refuse_memory(self) -> NoReturn:
        """Raise the error for code that wants the memory of one of this level's tensors."""
        raise Unsupported(
            f"{self.kind}: a tensor inside it has no memory of its own, so no library can be given it; "
            f"call the library from an op that has an @ext.{'batching' if self.kind == 'vmap' else 'tangent'} rule"
        )


def current() -> TransformLevel | None:
    """This thread's innermost level."""
    return active.get(threading.get_ident()) if active else None


@scope
def within(level: TransformLevel | None) -> Generator[None, None, None]:
    """A context in which this is the thread's innermost level."""
    thread = threading.get_ident()
    before = active.get(thread)
    try:
        if level is not None:
            active[thread] = level
        elif before is not None:
            del active[thread]
        yield
    finally:  # it calls nothing, so Ctrl-C cannot strike here
        if before is not None:
            active[thread] = before
        elif thread in active:
            del active[thread]


def innermost(tensors: Iterable[DispatchTensor], start: TransformLevel | None = None) -> TransformLevel | None:
    """The innermost level of some tensors; None if all are on real devices."""
    for tensor in tensors:
        level = tensor.device.level
        if level and (start is None or (not level.ended, level.serial) > (not start.ended, start.serial)):
            start = level
    return start


def entered(op: Op, level: TransformLevel, args: Sequence[Any]) -> list[Any]:
    """An op's arguments, with each tensor on a level."""
    return op.visit(args, lambda tensor, schema, path: level.enter(tensor, schema.written))


def settled(x: DispatchTensor) -> DispatchTensor:
    """Lower a tensor to the lowest level that can represent it."""
    while (level := x.device.level) and x._node is None and not level.varies(x):
        x = level.lower(x)
    return x
