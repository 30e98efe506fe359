"""`ext.vmap`: a function of one example, run once on a batch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ext import debug, ops
from ext.autodiff.rules import backward, tangent
from ext.autodiff.transforms import vjp
from ext.backend.layout import Layout
from ext.backend.plugins import registry
from ext.dispatch import entries, trees
from ext.dispatch.callers import route
from ext.dispatch.declare import extension
from ext.dispatch.levels import VirtualDevice
from ext.dispatch.quantized import PackedTensor, cuts_rows
from ext.dispatch.schema import RESULT
from ext.dispatch.spec import Implementation, Op
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.errors import InvalidArgument, KindMismatch, ShapeError, Unsupported
from ext.ops import checks
from ext.transforms import batching_rules, bodies
from ext.transforms.batching_families import Batched, spread
from ext.transforms.shadows import Shadow, Transform, has_own_derivative, laid_out, shadow_of, viewable, written_below
from ext.transforms.tangents import jvp


class Batch(Transform):
    """One call of a vmapped function."""

    kind = "vmap"

    def __init__(self, size: int, given: Sequence[DispatchTensor]) -> None:
        super().__init__(given)
        self.size = size

    def batched(self, whole: DispatchTensor) -> DispatchTensor:
        """Wrap a tensor from the level below, whose first axis is the batch, as one example."""
        if isinstance(whole, PackedTensor):
            shared = whole.scheme.shared
            parts = {k: self.wrap(part, True) if k in shared else self.batched(part) for k, part in whole.parts.items()}
            return PackedTensor(whole.scheme, parts, whole.shape[1:], whole.dtype)
        whole, device = viewable(self.below(whole)), self.over(whole.device.root)
        frame = Layout.of(whole.shape[1:], whole.dtype, whole.strides[1:], whole._layout.offset)
        return DispatchTensor(device, Shadow(device, frame, whole, True), frame)

    def whole(self, x: DispatchTensor) -> DispatchTensor:
        """`lower`, with a batch axis even if the tensor is not batched."""
        return self.lower(x) if self.varies(x) else spread(self.lower(x), self.size)

    def lower_packed(self, x: PackedTensor) -> DispatchTensor:
        if not self.varies(x):
            return super().lower_packed(x)
        if any(self.varies(x.parts[name]) for name in x.scheme.shared):
            raise Unsupported(f"vmap: tensors in {x.scheme} that differ in their shared parts cannot form a batch")
        parts = {k: self.lower(part) if k in x.scheme.shared else self.whole(part) for k, part in x.parts.items()}
        return PackedTensor(x.scheme, parts, (self.size, *x.shape), x.dtype)

    def expand(self, x: DispatchTensor, keep: bool = True) -> None:
        if isinstance(x, PackedTensor):
            for name in x.parts.keys() - x.scheme.shared:
                self.expand(x.parts[name])
            return
        storage = shadow_of(x)
        if storage.varies:
            return
        self.refuse_aliased(storage, bool(storage.detached and storage.detached.items()))
        with self.outside():
            whole = laid_out(storage.frame, storage.device.below, self.size)
            if storage.base is not None and (keep or x._layout is not storage.frame):
                whole[...] = storage.base
        storage.replace(whole)
        storage.varies = True

    def assemble(self, like: DispatchTensor, make: Callable[[DispatchTensor], DispatchTensor]) -> DispatchTensor:
        return (self.batched if self.varies(like) else self.wrap)(make(self.lower(like)))

    def read(self, x: DispatchTensor) -> DispatchTensor:
        if self.varies(x):
            raise Unsupported(
                "vmap: a batched tensor has a value for each example, so it cannot be read or decide a shape; "
                "return it, or choose with ext.where"
            )
        return self.lower(x)

    def transformed(self, op: Op, device: VirtualDevice, args: Sequence[Any]) -> Any:
        tensors, built_in = op.tensors(args), op.id.startswith("ext.")
        for _, tensor, schema in tensors:
            if schema.written and op.id != "ext.raise_if_outside":
                self.expand(tensor, op.id != "ext.primitives.assign")
        if not self.size:
            return self._without_examples(op, device, args)
        if (result := self._by_rule(op, args, tensors)) is not NotImplemented:
            return result
        followed = any(tensor._followed() for _, tensor, _ in tensors)
        if followed and has_own_derivative(op, device.backend) and op.id not in bodies.DIFFERENTIABLE and not op.writes:
            return self._with_own_derivative(op, args)
        for body in (bodies.of(op, "vmap"),) if built_in else _users_bodies(op, device, followed):
            try:
                if (result := self.by_body(op, body, device, args)) is not NotImplemented:
                    return result
            except Unsupported:
                if built_in or op.writes:
                    raise
        return self._by_loop(op, args)

    def _by_rule(self, op: Op, args: Sequence[Any], tensors: Sequence[Any]) -> Any:
        own, derived = op.rules.get("batching"), batching_rules.of(op)
        if own is None and derived is None:
            return NotImplemented
        batched = frozenset(path[0] for path, tensor, _ in tensors if self.varies(tensor))
        with self.outside():
            given = op.visit(args, lambda x, schema, path: self.whole(x) if path[0] in batched else self.lower(x))
            values = dict(zip(op.parameters, given))
            result = own({**values, "batched": batched, "size": self.size}) if own else NotImplemented
            if result is NotImplemented and derived:
                result = derived(Batched(op, values, batched, self.size))
            return result if result is NotImplemented else self._results(op, given, result)

    def _results(self, op: Op, given: Sequence[Any], result: Any) -> Any:
        """A batch of results, each of which can be written without changing another tensor."""
        taken = {part._storage.identity for x in trees.leaves(given, DispatchTensor) for part in entries.parts(x)}

        def example(x: DispatchTensor, schema: Any, path: trees.Path) -> DispatchTensor:
            if x.shape[:1] != (self.size,):
                raise ShapeError(
                    f"{op.name}: its batching rule gave {trees.show(path)} the shape {x.shape}, "
                    f"which does not start with the batch of {self.size}"
                )
            shared = x._storage.identity in taken or x._layout.overlaps_itself
            if shared and x.kind != "quantized" and not op.options.views:
                x = ops.asarray(x, copy=True)
            taken.add(x._storage.identity)
            return self.batched(x)

        return op.result.visit(result, example, (RESULT,), op.name)

    def _with_own_derivative(self, op: Op, args: Sequence[Any]) -> Any:
        """Wrap the call in one op, so that an outer derivative uses the op's rules and not its body."""
        tensors = [tensor for _, tensor, _ in op.tensors(args)]
        axes, followed = [0 if self.varies(x) else None for x in tensors], [x._followed() for x in tensors]
        plan = _MappedOp(op, op.visit(args, lambda *_: _HOLE), axes, followed)
        with self.outside():
            results = iter(_Mapped.mapped([self.lower(x) for x in tensors], plan))
            return trees.map_leaves(lambda _: self.batched(next(results)), plan.form, _Hole)

    def _by_loop(self, op: Op, args: Sequence[Any]) -> Any:
        """The last resort, for an op that only a library implements."""
        if debug.level:
            debug.log(f"{op.name} under vmap: a loop over {self.size} examples")

        def example(position: int) -> Any:
            given = op.visit(args, lambda x, *_: self.lower(x)[position] if self.varies(x) else self.lower(x))
            return written_below(op, given) if op.writes else route(op, given)

        def joined(*column: Any) -> Any:
            if isinstance(column[0], DispatchTensor):
                return self.batched(ops.concat([x[None] for x in column]))
            if any(each != column[0] for each in column):
                raise Unsupported(f"vmap: {op.name} returns a {type(column[0]).__name__} that differs by example")
            return column[0]

        with self.outside():
            return trees.tree_map(joined, *map(example, range(self.size)))

    def _without_examples(self, op: Op, device: VirtualDevice, args: Sequence[Any]) -> Any:
        """Only the results' shapes matter."""

        def blank(x: DispatchTensor, *_: Any) -> DispatchTensor:
            return ops.empty(x.shape, x.dtype, device="meta")

        def nothing(x: DispatchTensor) -> DispatchTensor:
            return self.batched(ops.empty((0, *x.shape), x.dtype, device=device.below))

        with self.outside():
            return trees.map_leaves(nothing, route(op, op.visit(args, blank)), DispatchTensor)


def _users_bodies(op: Op, device: VirtualDevice, followed: bool) -> list[Implementation | None]:
    """The bodies to try. A kernel is faster, but a plain call would take the default body's gradient."""
    kernel = op.implementations.get((KERNELS, False)) if registry.backend(device.backend).language else None
    return [op.default, kernel] if followed else [kernel, op.default]


class _Hole:
    """A placeholder for a tensor in a tree."""


_HOLE = _Hole()


class _MappedOp:
    """An op as a function of its tensors, which are mapped over `axes`. `form` is the structure of its result."""

    def __init__(self, op: Op, args: Sequence[Any], axes: list[int | None], followed: list[bool]) -> None:
        self.op, self.args, self.axes, self.followed = op, args, axes, followed
        self.form: Any = None

    def example(self, tensors: Sequence[DispatchTensor]) -> list[DispatchTensor]:
        """The op's results for one example."""
        given = iter(tensors)
        result = route(self.op, list(trees.map_leaves(lambda _: next(given), self.args, _Hole)))
        self.form = trees.map_leaves(lambda _: _HOLE, result, DispatchTensor)
        return trees.leaves(result, DispatchTensor)

    def pulled(self, tensors: Sequence[DispatchTensor], grads: Any) -> Any:
        """For one example, the gradients of the tracked tensors, and None for the others."""
        chosen = [x if followed else None for x, followed in zip(tensors, self.followed)]
        pullback = vjp(lambda own: self.example([x if y is None else y for x, y in zip(tensors, own)]), chosen)[1]
        return pullback(grads)[0]


@extension(autodiff=True, name="vmap")
class _Mapped:
    @staticmethod
    def mapped(tensors: list[DispatchTensor], plan: Any) -> list[DispatchTensor]:
        """An op over a batch. Its derivatives are the op's own, over the batch."""
        return vmap(plan.example, (plan.axes,))(tensors)  # type: ignore[no-any-return]


@backward(_Mapped.mapped)
def _mapped_backward(grad: Any, tensors: list[DispatchTensor], plan: _MappedOp) -> dict[str, Any]:
    return {"tensors": vmap(plan.pulled, (plan.axes, 0))(tensors, grad)}


@tangent(_Mapped.mapped)
def _mapped_tangent(tangents: Any, tensors: list[DispatchTensor], plan: _MappedOp) -> Any:
    pushed = vmap(lambda xs, ts: jvp(plan.example, (xs,), (ts,))[1], (plan.axes, plan.axes))
    return pushed(tensors, [t if wanted else None for t, wanted in zip(tangents["tensors"], plan.followed)])


def _with_axes(subject: str, path: trees.Path, axes: Any, value: Any, visit: Callable[..., Any]) -> Any:
    """`value` with each tensor replaced by `visit(path, tensor, axis)`. One axis may apply to a whole subtree."""
    if trees.is_container(axes):
        rows = trees.matched(f"vmap: {subject}", path, axes, value)
        return trees.rebuilt(value, {k: _with_axes(subject, (*path, k), axis, x, visit) for k, axis, x in rows})
    if axes is not None and (isinstance(axes, bool) or not hasattr(axes, "__index__")):
        raise KindMismatch(f"vmap: {subject} holds integers and None, not {axes!r}")
    if isinstance(value, DispatchTensor):
        return visit(path, value, None if axes is None else operator.index(axes))
    if axes is not None and getattr(value, "ndim", 0) > 0:
        raise KindMismatch(f"vmap: {trees.show(path)} is a {type(value).__name__}; convert it with ext.asarray")
    found = ((k, x, _with_axes(subject, (*path, k), axes, x, visit)) for k, x in trees.children(value))
    return trees.rebuilt(value, {k: new for k, old, new in found if new is not old})


def _moved(x: DispatchTensor, source: int, destination: int) -> DispatchTensor:
    if isinstance(x, PackedTensor) and x.ndim - 1 in (source, destination):
        raise cuts_rows("vmap")
    if source == destination:
        return x
    if isinstance(x, PackedTensor):
        return x.rows(lambda part: _moved(part, source, destination))
    return ops.moveaxis(x, source, destination)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that maps `f` over an axis of its arguments, and runs each op once for the whole batch.

    `in_axes` is an axis, None for an argument that all examples share, or a tuple with one of these for each positional
    argument, nested as far as that argument is. Keyword arguments are mapped over axis 0, as in JAX. `out_axes` says
    in the same way where the batch goes in the result.

    >>> ext.vmap(ext.vecdot, in_axes=(0, None))(ext.asarray([[1.0, 2.0], [3.0, 4.0]]), ext.ones(2)).tolist()
    [3.0, 7.0]
    """
    if not callable(f):
        raise KindMismatch(f"vmap takes a function, got {type(f).__name__}")

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        def each_input(visit: Callable[..., Any]) -> tuple[Any, Any]:
            return _with_axes("in_axes", ("args",), in_axes, args, visit), _with_axes("", ("kwargs",), 0, kwargs, visit)

        sizes: dict[int, trees.Path] = {}

        def measure(path: trees.Path, x: DispatchTensor, axis: int | None) -> DispatchTensor:
            if axis is not None:
                sizes.setdefault(x.shape[checks.axis_of(f"vmap: {trees.show(path)}", axis, x.ndim)], path)
            return x

        each_input(measure)
        if not sizes:
            raise InvalidArgument("vmap: no tensor is mapped, so nothing gives the size of the batch")
        if len(sizes) > 1:
            listed = " and ".join(f"{size} in {trees.show(path)}" for size, path in sizes.items())
            raise ShapeError(f"vmap: the mapped axes must have one length, and have {listed}")
        level = Batch(next(iter(sizes)), trees.leaves((args, kwargs), DispatchTensor))

        def enter(path: trees.Path, x: DispatchTensor, axis: int | None) -> DispatchTensor:
            return level.enter(x) if axis is None else level.batched(_moved(x, axis % x.ndim, 0))

        def leave(path: trees.Path, x: DispatchTensor, axis: int | None) -> DispatchTensor:
            x = level.leave(x)
            if axis is None and level.varies(x):
                raise InvalidArgument(f"vmap: out_axes is None for {trees.show(path)}, which differs by example")
            if axis is None:
                return level.lower(x)
            whole = level.lower(x) if level.varies(x) else ops.asarray(level.whole(x), copy=True)
            return _moved(whole, 0, checks.axis_of(f"vmap: out_axes of {trees.show(path)}", axis, whole.ndim))

        given, named = each_input(enter)
        with level.running():
            result = f(*given, **named)
            with level.outside():
                return _with_axes("out_axes", ("result",), out_axes, result, leave)

    return mapped
