"""What `vmap` and `jvp` share: storage that wraps tensors of the level below, and moving tensors between levels."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from ext import ops
from ext.autodiff import saving, views, writes
from ext.autodiff.graph import Argument, Leaf, ancestry, attach, now
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import entries, levels, memory, table, trees
from ext.dispatch.callers import route
from ext.dispatch.families import Living, family_of
from ext.dispatch.levels import TransformLevel, VirtualDevice
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.spec import Implementation, Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import NoGradient, Unsupported
from ext.ops.assignment import last_equal
from ext.scopes import scope


class Shadow(Storage):
    """The storage of a tensor inside a transform. `frame` is the layout of `base`, without any batch axis.

    A view's offset is relative to the frame's, so `base` and `tangent` may each start anywhere in their own memory.
    """

    __slots__ = ("device", "frame", "base", "tangent", "varies", "pinned", "source", "detached", "packed", "_writes")

    def __init__(self, device: VirtualDevice, frame: Layout, base: DispatchTensor | None, varies: bool = False) -> None:
        self.device, self.frame, self.varies = device, frame, varies
        #: None until the memory is first needed.
        self.base = base
        self.tangent: DispatchTensor | None = None
        #: Whether tensors outside this storage use the memory of `base`, and so would not see it replaced.
        self.pinned = False
        #: The storage that this one was detached from, and those that were detached from this one.
        self.source: weakref.ref[Shadow] | None = None
        self.detached: Living[Shadow] | None = None
        #: The quantized tensor whose values these are, one level down.
        self.packed: PackedTensor | None = None
        self._writes, self.rewritten, self.kept = 0, 0, None

    @property
    def buffer(self) -> Any:
        self.device.level.refuse_memory()

    @property
    def identity(self) -> int:
        return id(self) if self.base is None else self.base._storage.identity

    @property
    def version(self) -> int:
        return self._writes + (0 if self.base is None else self.base._version())

    @version.setter
    def version(self, value: int) -> None:
        self._writes += value - self.version

    @property
    def used(self) -> bool:
        """Whether it has memory."""
        return self.base is not None

    @property
    def aliased(self) -> bool:  # type: ignore[override]
        return self.pinned or (self.source is not None and self.source() is not None)

    def replace(self, base: DispatchTensor) -> None:
        """Wrap other memory."""
        version, self.base = self.version, base
        self.version = version


def shadow_of(x: DispatchTensor) -> Shadow:
    """The storage of a dense tensor on a virtual device."""
    return x._storage  # type: ignore[return-value]


def laid_out(frame: Layout, device: Device, batch: int | None = None) -> DispatchTensor:
    """An uninitialised tensor with a frame's shape and strides, perhaps after a batch axis."""
    lead, span = () if batch is None else (batch,), frame.end - frame.start
    if frame.contiguous:
        return memory.allocate(device, Layout.of((*lead, *frame.shape), frame.dtype))
    room = memory.allocate(device, Layout.of((*lead, span), frame.dtype))
    return memory.view(room, (*lead, *frame.shape), (*[span] * len(lead), *frame.strides), frame.offset - frame.start)


def viewable(x: DispatchTensor) -> DispatchTensor:
    """`x`, or a copy if the gradient of a view of `x` could not be located by its position in memory."""
    return ops.asarray(x, copy=True) if x.tracked and not views.one_to_one(family_of(x).layout) else x


def viewed(base: DispatchTensor, frame: Layout, layout: Layout, batched: bool) -> DispatchTensor:
    """The view of `base` that corresponds to the view `layout` of `frame`."""
    if layout is frame:
        return base
    own, scale = base._layout, frame.dtype.itemsize // layout.dtype.itemsize  # 2 for a part of complex numbers
    shape, strides = layout.shape, layout.strides
    if batched:
        shape, strides = (own.shape[0], *shape), (own.strides[0] * scale, *strides)
    offset = layout.offset + (own.offset - frame.offset) * scale
    if layout.dtype is not frame.dtype:
        if base._followed():
            raise NoGradient(f"a view of {frame.dtype} as {layout.dtype} has no gradient outside its transform")
        return DispatchTensor(base.device, base._storage, Layout.of(shape, layout.dtype, strides, offset))
    if not base.tracked:
        return memory.view(base, shape, strides, offset - own.offset)
    views.node_of(base)
    region = Layout.of(shape, layout.dtype, strides, offset)
    return views.view_at(base, region, views.member_node(family_of(base), region))


def has_own_derivative(op: Op, backend: str) -> bool:
    """Whether an op's derivative may differ from that of the code which computes it."""
    own = any((key, True) in op.implementations for key in (backend, table.KERNELS))
    return own or op.has_written_backward or "tangent" in op.rules


def _is_layout_arithmetic(op: Op, backend: str) -> bool:
    plain = op in views.PURE_VIEWS or op.id == "ext.window" or not has_own_derivative(op, backend)
    return op.options.views and op.default is not None and plain and "batching" not in op.rules


class Transform(TransformLevel):
    """The part of a level that `vmap` and `jvp` share."""

    def __init__(self, given: Iterable[DispatchTensor]) -> None:
        outer = levels.innermost(given, levels.current())
        super().__init__(None if outer is None or outer.ended else outer)
        self._started = now()
        self._adopted: Living[DispatchTensor] = Living()

    def transformed(self, op: Op, device: VirtualDevice, args: Sequence[Any]) -> Any:
        """A call in which some tensor varies: it is batched, or has a tangent."""
        raise NotImplementedError

    def assemble(self, like: DispatchTensor, make: Callable[[DispatchTensor], DispatchTensor]) -> DispatchTensor:
        """A tensor on this level, which wraps `make` applied to each tensor that `like` wraps."""
        raise NotImplementedError

    @scope
    def running(self) -> Generator[None, None, None]:
        """The context of the transformed function. Afterwards, the tensors that it moved here are moved back."""
        try:
            with levels.within(self):
                yield
        finally:
            self.ended = True
            for x in self._adopted.items():
                if x.device.level is self and (self.kind == "jvp" or not self.varies(x)):
                    _rebind(x, self.lower(x))

    def leave(self, x: DispatchTensor) -> DispatchTensor:
        """A result of the transformed function, on this level."""
        x = self.enter(x)
        if x.tracked and any(node.time < self._started for node in ancestry([x._node], self._started)):
            raise NoGradient(f"{self.kind}: a result depends on a tensor from outside in a way that has no gradient")
        return x

    def call(self, op: Op, device: VirtualDevice, *args: Any) -> Any:
        if self.ended:
            return route(op, self._lowered(op, device, args, self.escaped))
        if op.is_async:
            raise Unsupported(f"{self.kind}: {op.name} is async, so it cannot be transformed")
        if _is_layout_arithmetic(op, device.backend):
            return self.by_body(op, op.default, device, args)
        tensors = [tensor for _, tensor, _ in op.tensors(args)]
        if op.options.views:
            for tensor in tensors:
                for part in entries.parts(tensor):
                    shadow_of(part).pinned = True
        if any(map(self.varies, tensors)):
            return self.transformed(op, device, args)
        return self.unchanged(op, device, args)

    def unchanged(self, op: Op, device: VirtualDevice, args: Sequence[Any]) -> Any:
        """The same call, one level down."""
        given = self._lowered(op, device, args, self.lower)
        with self.outside():
            result = written_below(op, given) if op.writes else route(op, given)
            return trees.map_leaves(lambda x: self.wrap(x, op.options.views), result, DispatchTensor)

    def _lowered(self, op: Op, device: VirtualDevice, args: Sequence[Any], lower: Any) -> list[Any]:
        given = op.visit(args, lambda tensor, schema, path: lower(tensor))
        return [device.below if arg is device else arg for arg in given]

    def by_body(self, op: Op, body: Implementation | None, device: Device, args: Sequence[Any]) -> Any:
        """Run a function that is made of ops, or of launches, on this level. It may give `NotImplemented`."""
        if body is None or body.wants_engine:
            return NotImplemented
        with levels.within(self):
            return entries.tensor_entry(op, body, lambda *_: NotImplemented)(device, *args)

    def allocate(self, device: Device, layout: Layout) -> DispatchTensor:
        if self.ended:
            return memory.allocate(device.root, layout)
        return DispatchTensor(device, Shadow(self.over(device.root), layout, None), layout)

    def wrap(self, x: DispatchTensor, pinned: bool = False) -> DispatchTensor:
        """Wrap a tensor from the level below, as one that does not vary."""
        if isinstance(x, PackedTensor):
            made = PackedTensor(x.scheme, {k: self.wrap(part, pinned) for k, part in x.parts.items()}, x.shape, x.dtype)
            shadow_of(made.values).packed = x
            return made
        x, device = viewable(self.below(x)), self.over(x.device.root)
        storage = Shadow(device, x._layout, x)
        storage.pinned = pinned
        return DispatchTensor(device, storage, x._layout)

    def below(self, x: DispatchTensor) -> DispatchTensor:
        """A tensor on the level just under this one."""
        if self.outer is not None:
            return self.outer.enter(x)
        while x.device.level is not None:
            x = x.device.level.escaped(x)
        return x

    def escaped(self, x: DispatchTensor) -> DispatchTensor:
        """One of this level's tensors, for use outside it."""
        if not self.ended or x.tracked or (self.kind == "vmap" and self.varies(x)):
            raise Unsupported(
                f"{self.kind}: a tensor from inside it is used outside; return the tensor from the function, "
                "and pass it to an op as an argument"
            )
        return self.lower(x)

    def enter(self, x: DispatchTensor, written: bool = False) -> DispatchTensor:
        if x.device.level is self:
            return x
        if written:
            x = self.outer.enter(x, True) if self.outer else x
            if x.device.level is self.outer and self._adopt(x):
                return x
        return self.wrap(x, pinned=True)

    def _adopt(self, x: DispatchTensor) -> bool:
        """Move a tensor and its views to this level in place, if nothing else uses its memory."""
        if isinstance(x, PackedTensor) or x._storage.aliased or isinstance(x._storage, memory.Borrowed | memory.Twin):
            return False
        saving.preserve(x._storage)
        family = x._family
        members = [x] if x.tracked or family is None else family.relatives.items()
        if writes.holders(x) > len(members) + x.tracked or any(each._family is not family for each in members):
            return False
        if x.tracked:
            if isinstance(family_of(x).node, Leaf | Argument):
                return False
            base = attach(x, views.node_of(x))
            base._family, x._family = x._family, None
        else:
            base = DispatchTensor(x.device, x._storage, x._layout if family is None else family.layout)
        device = self.over(x.device.root)
        storage = Shadow(device, base._layout, base)
        for each in members:
            each.device, each._storage, each._node, each._native = device, storage, None, None
            self._adopted.add(each)
        return True

    def varies(self, x: DispatchTensor) -> bool:
        if isinstance(x, PackedTensor):
            return any(map(self.varies, x.parts.values()))
        return x.device.level is self and shadow_of(x).varies

    def lower(self, x: DispatchTensor) -> DispatchTensor:
        if isinstance(x, PackedTensor):
            return self.lower_packed(x)
        storage = shadow_of(x)
        if storage.base is None:
            storage.replace(laid_out(storage.frame, storage.device.below))
        assert storage.base is not None
        return viewed(storage.base, storage.frame, x._layout, storage.varies and self.kind == "vmap")

    def lower_packed(self, x: PackedTensor) -> DispatchTensor:
        """`lower`, for a quantized tensor."""
        parts, known = {name: self.lower(part) for name, part in x.parts.items()}, shadow_of(x.values).packed
        same = known is not None and known.dtype is x.dtype and all(known.parts.get(k) is v for k, v in parts.items())
        return known if same and known is not None else PackedTensor(x.scheme, parts, x.shape, x.dtype)

    def refuse_aliased(self, storage: Shadow, others: bool = False) -> None:
        """Raise if a storage cannot start to vary, because its aliases would not see the change."""
        if storage.aliased or others:
            what = "batched values" if self.kind == "vmap" else "values that have a tangent"
            raise (Unsupported if self.kind == "vmap" else NoGradient)(
                f"{self.kind}: {what} are written to a tensor that is an unmapped argument, or shares its memory with "
                "another; write to a copy, or allocate it with device=x.device, where x is an argument of the function"
            )

    def detach(self, x: DispatchTensor) -> DispatchTensor:
        source, batched = shadow_of(x), self.kind == "vmap" and self.varies(x)
        storage = Shadow(source.device, x._layout, self.lower(x).detach(), batched)
        storage.pinned, storage.source = source.aliased, weakref.ref(source)
        source.detached = source.detached or Living()
        source.detached.add(storage)
        return DispatchTensor(x.device, storage, x._layout)

    def moved(self, x: DispatchTensor, root: Device) -> DispatchTensor:
        with self.outside():
            return self.assemble(x, lambda part: part.to(root))

    def followed(self, x: DispatchTensor) -> bool:
        if x.kind != "float":
            return False
        storage = shadow_of(x)
        return storage.tangent is not None or (storage.base is not None and storage.base._followed())


def _rebind(x: DispatchTensor, other: DispatchTensor) -> None:
    x.device, x._storage, x._layout, x._node = other.device, other._storage, other._layout, other._node
    x._family = family_of(other) if other.kind == "float" else None
    if other.tracked:
        x._plain = other._plain
    elif x._family is not None:
        x._family.relatives.add(x)


def written_below(op: Op, args: Sequence[Any]) -> Any:
    """Call an op that writes. The primitives write differentiably, since an outer transform may track their tensors."""
    tensors = op.tensors(args)
    for _, tensor, schema in tensors:
        if schema.written and tensor._storage.kept:
            saving.preserve(tensor._storage)
    if not any(tensor.tracked for _, tensor, _ in tensors):
        return route(op, list(args))
    if op.id == "ext.raise_if_outside":
        return route(op, [args[0], args[1]._untracked()])
    if op.id == "ext.primitives.assign":
        args[0][...] = args[1]
    elif op.id.startswith("ext.primitives.scatter"):
        _tracked_scatter(op.id.endswith("add"), *args)
    elif op.default and op.id.startswith("ext."):
        return op.default.call(*args)
    else:
        return route(op, list(args))
    return None


def _tracked_scatter(adds: bool, target: DispatchTensor, index: DispatchTensor, values: DispatchTensor) -> None:
    (outer, extent, inner), count, last = target.shape, index.shape[1], None
    if values.tracked and not adds and count > 1:
        rows, columns = (ops.arange(n, device=index.device) for n in (outer, inner))
        places = ops.reshape((rows[:, None, None] * extent + index) * inner + columns, -1)
        last = ops.reshape(last_equal(places, target.size), index.shape) // inner % count
    writes.prepare("a write in place", target, values)
    writes.write(target, values, index, last, adds)
