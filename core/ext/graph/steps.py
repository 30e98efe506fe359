"""A trace: the steps that a function took, on numbered slots in place of storages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from ext import dtypes
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import entries, trees
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.graph.expressions import Gather, Load, Number, Reduction, Value, in_order, leaves, substituted
from ext.kernels.tile_sources import TileSource
from ext.lang import BlockKernel
from ext.lang.launching import LaunchPlan, Origin
from ext.lang.routines import RoutinePlan

Source = Literal["argument", "captured", "allocated", "returned by a call"]


class Slot(Storage):
    """Stands for a storage, so a tensor over it can go through an op's checks and planning."""

    __slots__ = ("device", "source", "whole", "lasting", "used_bytes")

    def __init__(self, device: Device, source: Source, whole: Layout | None = None) -> None:
        super().__init__(self)
        self.device = device
        self.source = source
        #: What it was allocated as.
        self.whole = whole
        #: Whether its contents can be seen after the function returns.
        self.lasting = self.is_outside
        #: The bytes of it, from its start, that the trace's tensors lie in.
        self.used_bytes = 0

    @property
    def is_outside(self) -> bool:
        """Whether it was there before the function ran."""
        return self.source in ("argument", "captured")

    @property
    def nbytes(self) -> int:
        """The size that it was allocated with."""
        return self.whole.nbytes if self.whole else 0


class Place(NamedTuple):
    """A tensor of a trace. Equal places name the same elements in the same order."""

    slot: Slot
    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, slot: Any, layout: Layout) -> Place:
        """The place of a layout."""
        strides = tuple(stride if n > 1 else 0 for n, stride in zip(layout.shape, layout.strides))
        return cls(slot, layout.shape, layout.dtype, strides, layout.offset)

    @property
    def layout(self) -> Layout:
        """Its layout."""
        return Layout.of(*self[1:])

    @property
    def tensor(self) -> DispatchTensor:
        """A tensor over its slot, for a kernel's host code."""
        return DispatchTensor(self.slot.device, self.slot, self.layout)

    def squeezed(self, rows: tuple[int, int] | None = None) -> Place:
        """With only the axes along which it varies. `rows` is the extent and the stride of one more, put first."""
        axes = [*[rows] * bool(rows), *((self.shape[k], self.strides[k]) for k in sorted(self.axes))]
        shape, strides = zip(*axes) if axes else ((), ())
        return self._replace(shape=shape, strides=strides)

    @property
    def axes(self) -> frozenset[int]:
        """The axes along which it varies."""
        return frozenset(k for k, (n, stride) in enumerate(zip(self.shape, self.strides)) if stride and n > 1)


@attrs.frozen(eq=False)
class LaunchStep:
    """The launch of a kernel, or of a library's routine. It has no plan yet if fusion has changed its arguments."""

    device: Device
    origin: Origin
    slots: Sequence[Slot]
    numbers: Sequence[Any]
    writes: frozenset[Slot]
    names: tuple[str, ...]
    plan: LaunchPlan | None = None

    @property
    def reads(self) -> frozenset[Slot]:
        """It may leave part of what it writes as it was, so that counts too."""
        return frozenset(self.slots)

    @property
    def is_routine(self) -> bool:
        """Whether a vendor's library does the work."""
        return isinstance(self.plan, RoutinePlan)

    @property
    def layouts(self) -> list[Layout]:
        """Those of its tensors, one for each of `slots`."""
        return [token for token in self.origin.tokens if isinstance(token, Layout)]


@attrs.frozen(eq=False, slots=False)
class PointwiseStep:
    """Elementwise work. All its places have one shape, and each thread loads its elements before it stores any."""

    device: Device
    outputs: tuple[tuple[Place, Value], ...]
    names: tuple[str, ...]
    #: The launch that does just this, until fusion changes it.
    launch: LaunchStep | None = None
    loads: list[Place] = attrs.field(init=False)
    reads: frozenset[Slot] = attrs.field(init=False)
    writes: frozenset[Slot] = attrs.field(init=False)

    @property
    def values(self) -> list[Value]:
        """What it stores, in the order of its outputs."""
        return [value for _, value in self.outputs]

    def __attrs_post_init__(self) -> None:
        loads = [leaf.place for leaf in leaves(self.values) if isinstance(leaf, Load)]
        object.__setattr__(self, "loads", loads)
        object.__setattr__(self, "reads", frozenset(place.slot for place in loads))
        object.__setattr__(self, "writes", frozenset(place.slot for place, _ in self.outputs))


@attrs.frozen(eq=False)
class ReductionStep:
    """A reduction along some axes. The target has the others."""

    device: Device
    source: Place
    target: Place
    fold: str
    axes: tuple[int, ...]
    divisor: Number | None
    names: tuple[str, ...]

    @property
    def loads(self) -> list[Place]:
        """Its source."""
        return [self.source]

    @property
    def reads(self) -> frozenset[Slot]:
        """The source's slot."""
        return frozenset([self.source.slot])

    @property
    def writes(self) -> frozenset[Slot]:
        """The target's slot."""
        return frozenset([self.target.slot])


@attrs.frozen(eq=False)
class GatherStep:
    """`target[o, m, i] = source[o, index[o, m, i], i]`. The rest is as for `Gather`."""

    device: Device
    source: Place
    index: Place
    target: Place
    report: Place | None
    subject: int
    from_end: bool
    names: tuple[str, ...]

    @property
    def loads(self) -> list[Place]:
        """Its source and its index."""
        return [self.source, self.index]

    @property
    def reads(self) -> frozenset[Slot]:
        """Their slots."""
        return frozenset([self.source.slot, self.index.slot])

    @property
    def writes(self) -> frozenset[Slot]:
        """The slots of the target and the report."""
        return frozenset(place.slot for place in (self.target, self.report) if place)


@attrs.frozen(eq=False, slots=False)
class FusedGroup:
    """Reductions, gathers and elementwise work in one index space. An output's stride is 0 where it does not vary."""

    device: Device
    outputs: tuple[tuple[Place, Value], ...]
    names: tuple[str, ...]
    #: The steps that do the same, one after another.
    members: tuple[PointwiseStep | ReductionStep | GatherStep, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents of its axes. A reduction's partial states have fewer positions along the split one."""
        return (self.loads or self.places)[0].shape

    @property
    def values(self) -> list[Value]:
        """What it stores, in the order of its outputs."""
        return [value for _, value in self.outputs]

    @cached_property
    def loads(self) -> list[Place]:
        """What it reads."""
        return [leaf.place for leaf in leaves(self.values) if isinstance(leaf, Load)]

    @property
    def places(self) -> list[Place]:
        """All that it reads and writes."""
        return [*self.loads, *(place for place, _ in self.outputs)]

    @cached_property
    def reductions(self) -> list[Reduction]:
        """Each after those that it is made of."""
        return [item for item in in_order(self.values) if isinstance(item, Reduction)]

    @cached_property
    def gathers(self) -> list[Gather]:
        """Each after those that it is made of."""
        return [item for item in in_order(self.values) if isinstance(item, Gather)]

    @cached_property
    def reads(self) -> frozenset[Slot]:
        """The slots of its loads."""
        return frozenset(place.slot for place in self.loads)

    @cached_property
    def writes(self) -> frozenset[Slot]:
        """The slots of its outputs and reports."""
        reports = (each.report.slot for each in self.gathers if each.report)
        return frozenset([*(place.slot for place, _ in self.outputs), *reports])


@attrs.frozen(eq=False, slots=False)
class TileStep:
    """A tile source, such as a matmul, and its epilogue. The source's tensors are over slots."""

    device: Device
    source: TileSource
    #: The kernel that stores it, with its schedule.
    kernel: BlockKernel
    target: Place
    names: tuple[str, ...]
    #: The work that takes the target's values instead, in the target's coordinates.
    epilogue: PointwiseStep | None = None

    @cached_property
    def reads(self) -> frozenset[Slot]:
        """The slots of the source's tensors and of the epilogue's other inputs."""
        own: Any = frozenset(x._storage for x in dense_tensors(self.source))
        return own | self.epilogue.reads - {self.target.slot} if self.epilogue else own  # type: ignore[no-any-return]

    @property
    def writes(self) -> frozenset[Slot]:
        """The epilogue's slots, or the target's."""
        return self.epilogue.writes if self.epilogue else frozenset([self.target.slot])


@attrs.frozen(eq=False)
class ExternCall:
    """An op whose work cannot be seen, such as a native implementation. Its tensors are over slots."""

    device: Device
    op: Op
    args: Sequence[Any]
    result: Any
    reads: frozenset[Slot]
    writes: frozenset[Slot]


@attrs.frozen(eq=False)
class UploadStep:
    """Bytes from the host."""

    device: Device
    slot: Slot
    data: Any
    reads: frozenset[Slot] = frozenset()

    @property
    def writes(self) -> frozenset[Slot]:
        """Its slot."""
        return frozenset([self.slot])


@attrs.frozen(eq=False)
class CheckStep:
    """A check of the errors that the launches so far have reported, which may raise."""

    device: Device
    action: Callable[[], None]
    reads: frozenset[Slot]
    writes: frozenset[Slot] = frozenset()


@attrs.frozen(eq=False)
class BackwardMarker:
    """The start or the end of a backward pass."""

    opens: bool
    device: Any = None
    reads: frozenset[Slot] = frozenset()
    writes: frozenset[Slot] = frozenset()


Step: TypeAlias = (
    LaunchStep
    | PointwiseStep
    | ReductionStep
    | GatherStep
    | FusedGroup
    | TileStep
    | ExternCall
    | UploadStep
    | CheckStep
    | BackwardMarker
)


def renamed(step: Step, names: Mapping[Slot, Slot]) -> Step:
    """A step on other slots. It is no `FusedGroup`, and has no epilogue."""

    def move(place: Place) -> Place:
        return place._replace(slot=names.get(place.slot, place.slot))

    def moved(x: Any) -> DispatchTensor:
        return DispatchTensor(x.device, names.get(x._storage, x._storage), x._layout)

    def each(slots: Any) -> Any:
        return type(slots)(names.get(slot, slot) for slot in slots)

    if not any(slot in names for slot in step.reads | step.writes):
        return step
    if isinstance(step, PointwiseStep):
        values = substituted(step.values, lambda load: Load(move(load.place)))
        return PointwiseStep(step.device, tuple(zip((move(place) for place, _ in step.outputs), values)), step.names)
    if isinstance(step, LaunchStep):
        return attrs.evolve(step, slots=each(step.slots), writes=each(step.writes))
    if isinstance(step, ExternCall):
        args, result = map_dense(moved, (step.args, step.result))
        return attrs.evolve(step, args=args, result=result, reads=each(step.reads), writes=each(step.writes))
    if isinstance(step, TileStep):
        return attrs.evolve(step, source=map_dense(moved, step.source), target=move(step.target))
    fields = attrs.asdict(step, recurse=False)
    changes: Any = {name: move(value) for name, value in fields.items() if isinstance(value, Place)}
    return attrs.evolve(step, **changes)


def handle(device: Device, storage: Storage) -> DispatchTensor:
    """An empty tensor that stands for a storage."""
    return DispatchTensor(device, storage, Layout.of((0,), dtypes.uint8))


def dense_tensors(tree: Any) -> Iterator[DispatchTensor]:
    """The tensors of a tree, with its parts for each quantized one."""
    return (part for tensor in trees.leaves(tree, DispatchTensor) for part in entries.parts(tensor))


def map_dense(function: Any, tree: Any) -> Any:
    """A tree with a function applied to each of its `dense_tensors`."""

    def one(tensor: DispatchTensor) -> Any:
        if not isinstance(tensor, PackedTensor):
            return function(tensor)
        parts = {name: function(part) for name, part in tensor.parts.items()}
        return PackedTensor(tensor.scheme, parts, tensor.shape, tensor.dtype)

    return trees.map_leaves(one, tree, DispatchTensor)
