"""A call's backward graph without its saved tensors. The other library holds those between the two passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs

from ext import ops
from ext.autodiff.graph import AutogradNode, Leaf, ancestry, now
from ext.autodiff.rules import Rule
from ext.autodiff.saving import Saved
from ext.autodiff.transforms import collect
from ext.autodiff.views import node_of
from ext.autodiff.writes import holders
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.cache import Memo
from ext.dispatch import trees
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Like, Storage
from ext.errors import NoGradient, Overwritten, Unsupported
from ext.interop.programs import CallTransform, Function, Positions, Tensors, picked, placed

_ATOMS = frozenset({type(None), bool, int, float, str, Layout, Device, Op, Rule})


@attrs.frozen
class _Hole:
    """A placeholder for a node, a `Saved` or a tensor. `number` indexes the nodes, or the tensors."""

    kind: type
    number: int


class _View(NamedTuple):
    """A saved tensor in the memory of one of a tape's sources. `shift` is relative to that source's offset."""

    source: int
    like: Like
    strides: tuple[int, ...]
    shift: int


class _Captured(NamedTuple):
    """A saved tensor that something else owns, such as a weight that the op's body captures."""

    memory: Any
    version: int
    layout: Layout | None


_REPLACED = (AutogradNode, Saved, DispatchTensor, _Hole)


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    if value.__class__ in _ATOMS:
        return value
    if isinstance(value, _REPLACED):
        return replace(value)
    if value.__class__ in (list, tuple):
        return value.__class__([_replaced(item, replace) for item in value])
    found = ((step, child, _replaced(child, replace)) for step, child in trees.children(value))
    return trees.rebuilt(value, {step: new for step, old, new in found if new is not old})


@functools.lru_cache(maxsize=64)
def _fields(cls: Any) -> list[str]:
    return [
        name for each in cls.__mro__ for name in vars(each).get("__slots__", ()) if name not in ("time", "__weakref__")
    ]


def _dense(layout: Layout) -> Layout:
    """The same elements, with the axes in the order of their strides."""
    axes = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
    return Layout.of(
        tuple(picked(layout.shape, axes)), layout.dtype, tuple(picked(layout.strides, axes)), layout.offset
    )


def _covers(frame: Layout, layout: Layout) -> bool:
    """Whether a layout over the same storage names only a frame's elements."""
    within = frame.dtype is layout.dtype and frame.start <= layout.start and layout.end <= frame.end
    return frame is layout or (within and _dense(frame).contiguous)


class Tape:
    """The graph of one call. Its sources are the arguments, the results at `kept`, and then the residuals."""

    def __init__(self, wanted: Positions, leaves: Tensors, results: Tensors, started: int) -> None:
        self.wanted, self.device = wanted, leaves[0].device
        self.kept: Positions = ()
        roots = [node_of(x) if x.tracked else None for x in results]
        order = ancestry([node for node in (*roots, *(x._node for x in leaves)) if node], started)
        numbers: dict[Any, int] = {
            node: number for number, node in enumerate(node for node in order if node.time >= started)
        }
        if not all(node.copyable for node in numbers):
            raise NoGradient("its graph cannot be copied")
        self._views: list[Any] = []
        self._frames: list[Any] = []

        def hole(value: Any) -> Any:
            if isinstance(value, AutogradNode):
                return _Hole(AutogradNode, numbers[value]) if value in numbers else value
            kept = isinstance(value, Saved)
            self._views.append(value.restore("a tensor", False) if kept else value._untracked())
            return _Hole(Saved if kept else DispatchTensor, len(self._views) - 1)

        def state(node: Any) -> dict[str, Any]:
            found = {name: getattr(node, name, None) for name in _fields(node.__class__)}
            for name, value in found.items() if node.__class__ is not Leaf else ():
                if value.__class__ not in _ATOMS and name != "paths":
                    found[name] = _replaced(value, hole)
            return found

        self._nodes = [(type(node), state(node)) for node in numbers]
        self._roots, self._leaves = (
            [numbers.get(node) for node in each] for each in (roots, [x._node for x in leaves])
        )

    def release(self, arguments: Tensors, results: list[DispatchTensor]) -> list[DispatchTensor]:
        """Release the tensors once the graph itself is gone, and return the residuals. A result may be replaced."""
        device, anchors = self.device, dict[int, DispatchTensor]()

        def anchored(x: DispatchTensor) -> tuple[Any, Layout | None]:
            if x.kind == "quantized" or x.device is not device:
                return x, None
            return anchors.setdefault(id(x._storage), DispatchTensor(device, x._storage, x._layout)), x._layout

        kept, outputs = [anchored(x) for x in self._views], [anchored(x) for x in results]
        self._views.clear()
        results.clear()
        own = {key for key, anchor in anchors.items() if holders(anchor) == 1}
        for x, layout in outputs:  # the other library may write to a result, so nothing else may hold its memory
            x = x if layout is None else DispatchTensor(device, x._storage, layout)
            results.append(x if layout is None or id(x._storage) in own else ops.asarray(x, copy=True))
        if not kept:
            self._frames = [None] * len(arguments)
            return []
        known = [(x._storage, x._layout) for x in (*arguments, *results)]
        residuals: list[DispatchTensor] = []

        def located(storage: Storage, layout: Layout) -> _View | _Captured:
            source = next((n for n, (s, frame) in enumerate(known) if s is storage and _covers(frame, layout)), None)
            if source is None and id(storage) not in own and all(x._storage is not storage for x in arguments):
                return _Captured(storage, storage.version, layout)
            if source is None:
                source, frame = len(known), _dense(layout)
                if frame.contiguous:
                    residuals.append(DispatchTensor(device, storage, frame))
                else:
                    residuals.append(ops.asarray(DispatchTensor(device, storage, layout), copy=True))
                    storage, frame, layout = residuals[-1]._storage, residuals[-1]._layout, residuals[-1]._layout
                known.append((storage, frame))
            return _View(
                source, Like(layout.shape, layout.dtype), layout.strides, layout.offset - known[source][1].offset
            )

        views = [_Captured(x, x._version(), None) if at is None else located(x._storage, at) for x, at in kept]
        used, first = {view.source for view in views if isinstance(view, _View)}, len(arguments)
        self.kept = tuple(n for n in range(len(results)) if first + n in used)
        sources = [n for n in range(len(known)) if n < first or n in used]
        self._views = [v._replace(source=sources.index(v.source)) if isinstance(v, _View) else v for v in views]
        self._frames = [_form(known[n][1]) if n in used else None for n in sources]
        return residuals

    def pull(self, step: CallTransform, sources: Tensors, grads: Tensors) -> Tensors | None:
        """The result of a "vjp" step.

        None if this tape cannot compute it, as when a source has different strides now.
        """
        pairs = zip(self._frames, sources, strict=True)
        if not set(step.inputs) <= set(self.wanted) or any(f and f != _form(x._layout) for f, x in pairs):
            return None
        tensors = [self._tensor(view, sources) for view in self._views]
        nodes: list[Any] = [object.__new__(cls) for cls, _ in self._nodes]

        def filled(hole: Any) -> Any:
            if not isinstance(hole, _Hole):
                return hole
            if hole.kind is AutogradNode:
                return nodes[hole.number]
            return Saved(tensors[hole.number]) if hole.kind is Saved else tensors[hole.number]

        for node, (_, state) in zip(nodes, self._nodes):
            node.time = now()
            for name, value in state.items():
                setattr(node, name, _replaced(value, filled))
        roots = ((nodes[n], grad) for n, grad in zip(picked(self._roots, step.outputs), grads) if n is not None)
        seeds = [
            (node, grad if grad.dtype is node.layout.dtype else ops.astype(grad, node.layout.dtype))
            for node, grad in roots
        ]
        leaves = [
            nodes[n] for position, n in zip(self.wanted, self._leaves) if position in step.inputs and n is not None
        ]
        found = collect(seeds, nodes, dict.fromkeys(leaves, self.device), False)
        return [found[leaf] for leaf in leaves]

    def _tensor(self, view: _View | _Captured, sources: Tensors) -> DispatchTensor:
        if isinstance(view, _View):
            x, (shape, dtype) = sources[view.source], (view.like.shape, view.like.dtype)
            return DispatchTensor(
                x.device, x._storage, Layout.of(shape, dtype, view.strides, x._layout.offset + view.shift)
            )
        x = view.memory if view.layout is None else DispatchTensor(self.device, view.memory, view.layout)
        if x._version() != view.version:
            raise Overwritten(
                "a tensor that an op captures has been overwritten since its forward pass; write to a copy"
            )
        return x

    def serves_for(self, other: Tape) -> bool:
        """Whether two calls' tapes differ only in their sources' values."""
        try:
            return (self._frames, self._views, self._nodes) == (other._frames, other._views, other._nodes)
        except (ValueError, TypeError):  # arrays that have no truth value
            return False

    def keeps_other_numbers(self, other: Tape) -> bool:
        """Whether two calls that did the same work saved different Python numbers."""
        ours, theirs = (trees.leaves(tape._nodes, (int, float)) for tape in (self, other))
        return self._frames == other._frames and len(ours) == len(theirs) and repr(ours) != repr(theirs)


def _form(layout: Layout) -> tuple[Any, ...]:
    strides = [stride * (n > 1) for n, stride in zip(layout.shape, layout.strides)] if layout.size else []
    return layout.shape, layout.dtype, strides


def record(function: Function, tensors: Tensors, wanted: Positions) -> tuple[Tensors, Tape | None, Tensors]:
    """A function's results, a tape for the gradients at `wanted` if one is possible, and that tape's residuals."""
    started = now()
    leaves = [x.track() for x in picked(tensors, wanted)]
    try:
        results = list(function(placed(leaves, wanted, tensors)))
    except NoGradient:  # the backward pass will raise it, if there is one
        return function(tensors), None, ()
    try:
        tape = Tape(wanted, leaves, results, started)
    except (NoGradient, Overwritten):
        tape = None
    results = [x._untracked() for x in results]
    del leaves
    return results, tape, tape.release(tensors, results) if tape else ()


@attrs.define
class _Shared:
    """The latest tape of a site, and how many forward passes still wait for their backward pass."""

    tape: Tape | None = None
    waiting: int = 0
    usable: bool = True


class Site(NamedTuple):
    """A call in a compiled graph, whose forward pass can hand only arrays to its backward pass.

    Those arrays are chosen ahead of time, on `meta`. Calls with the same `key` share one tape. Sometimes they cannot,
    as when the op takes another path on the real device. The residuals are then left unwritten, and the backward pass
    reruns the op.
    """

    name: str
    tapes: Memo[Hashable, _Shared]
    key: Hashable

    def forward(
        self, function: Function, tensors: Tensors, wanted: Positions, kept: Positions, likes: Sequence[Like]
    ) -> Tensors:
        """The results, and then residuals of these shapes."""
        shared = self.tapes.get(key := self._key(tensors)) or self.tapes.put(key, _Shared())
        results, tape, residuals = record(function, tensors, wanted) if shared.usable else (function(tensors), None, ())
        fits = tape and tape.kept == kept and [Like(x.shape, x.dtype) for x in residuals] == list(likes)
        if tape and fits and shared.tape and not shared.tape.serves_for(tape):
            fits = shared.tape.keeps_other_numbers(tape)
            if fits and shared.waiting:
                raise Unsupported(
                    f"{self.name} keeps a Python number that changes from call to call, before the last call's "
                    "backward pass has used it. A compiled graph cannot carry both; save the number as a tensor"
                )
        if fits:
            shared.tape, shared.waiting = tape, shared.waiting + 1
            return [*results, *residuals]
        shared.tape, shared.usable = None, False
        return [*results, *(ops.empty(like.shape, like.dtype, device=tensors[0].device) for like in likes)]

    def backward(self, tensors: Tensors) -> Tape | None:
        """The tape of the forward pass on these arguments."""
        shared = self.tapes.get(self._key(tensors)) or _Shared()
        shared.waiting = max(shared.waiting - 1, 0)
        return shared.tape

    def _key(self, tensors: Tensors) -> Hashable:
        return self.key, tensors[0].device, *(x.shape for x in tensors)
