"""`ext.checkpoint`: a function whose graph is dropped after the forward pass, and built again in the backward pass."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

from ext.autodiff import saving
from ext.autodiff.calls import ResultNode
from ext.autodiff.graph import AutogradNode, Leaf, ancestry, attach, now
from ext.autodiff.saving import Saved
from ext.autodiff.totals import backpropagate
from ext.autodiff.views import node_of
from ext.backend.device import Device
from ext.dispatch import entries, levels, memory, trees, watching
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import KindMismatch, NoGradient, Overwritten

P = ParamSpec("P")
R = TypeVar("R")


class _Reads(watching.Watcher):
    """Notes each storage that a function uses but did not allocate, with its version at that time."""

    yields = True

    def __init__(self) -> None:
        self.versions: dict[int, tuple[weakref.ref[Storage], int]] = {}
        #: Whether it wrote to one of those, or to an argument.
        self.wrote = False
        self._own: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()

    def exempt(self, tree: Any) -> None:
        """Do not note the tensors in a tree."""
        self._own.update((id(storage), storage) for storage in _storages(tree))

    def alive(self) -> dict[int, tuple[weakref.ref[Storage], int]]:
        """The noted storages that have outlived the function."""
        return {key: found for key, found in self.versions.items() if found[0]() is not None}

    def _note(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            known = self.versions.get(id(storage))
            outside = id(storage) not in self._own and not isinstance(storage, memory.PerThread)
            if outside and (known is None or known[0]() is None):
                self.versions[id(storage)] = weakref.ref(storage), storage.version

    def allocated(self, tensor: DispatchTensor) -> None:
        self.exempt(tensor)

    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        self._note(_storages(args))
        if op.writes:  # a write bumps the version before this sees it
            targets = _storages([tensor for _, tensor, schema in op.tensors(args) if schema.written])
            self.wrote |= any(id(storage) not in self._own for storage in targets)
        result = proceed()
        self._own.update((id(each), each) for each in _storages(result) if id(each) not in self.versions)
        return result

    def launching(self, proceed: Callable[[], None], device: Device, plan: Any, storages: Any, numbers: Any) -> None:
        self._note(storages)
        written = (storages[position] for position in plan.written)
        self.wrote |= any(id(each) not in self._own and not isinstance(each, memory.PerThread) for each in written)
        proceed()


def _storages(tree: Any) -> list[Storage]:
    """The real storages behind the tensors in a tree."""
    found = []
    for tensor in trees.leaves(tree, DispatchTensor):
        for part in entries.parts(tensor):
            while part.device.level:
                part = part.device.level.lower(part)
            found.append(part._storage)
    return found


class _Recomputed(AutogradNode):
    """A call whose parents are the tracked tensors that it was given or captured."""

    __slots__ = ("function", "kept", "level", "period", "captured", "layouts")

    function: Callable[..., Any]
    kept: Any
    level: levels.TransformLevel | None
    #: The graph's times before and after the forward pass.
    period: tuple[int, int]
    captured: dict[int, tuple[weakref.ref[Storage], int]]
    layouts: list[Any]

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        started, ended = self.period
        if any(getattr(storage(), "version", None) != version for storage, version in self.captured.values()):
            raise _changed("a tensor that its function captures has been overwritten or replaced")
        again = now()
        result, reads = _run(self.function, self.kept, self.level)
        outputs = trees.leaves(result, DispatchTensor)
        if [(x.shape, x.dtype) for x in outputs] != self.layouts or not self.captured.keys() <= reads.versions.keys():
            raise _changed("its function uses or returns other tensors")
        if not all(outputs[position].tracked for position in gradient):
            raise _changed("its function's result is no longer tracked")
        seeds = [(node_of(outputs[position]), share) for position, share in gradient.items()]
        order, parents = ancestry([node for node, _ in seeds], started), set(self.parents)
        if any(ended <= node.time < again or (node.time < started and node not in parents) for node in order):
            raise _changed("its function captures another tracked tensor")
        targets = {parent for parent, want in zip(self.parents, wanted) if want}
        reached = backpropagate(seeds, order, targets, tracked, started)
        return [reached.get(parent) for parent in self.parents]


def _changed(what: str) -> Overwritten:
    return Overwritten(f"checkpoint: since the forward pass, {what}; pass what changes as an argument")


def _run(function: Callable[..., Any], kept: Any, level: levels.TransformLevel | None) -> tuple[Any, _Reads]:
    args, kwargs = given = trees.map_leaves(lambda saved: saved.restore("checkpoint: an argument", True), kept, Saved)
    reads, versions = _Reads(), [(storage, storage.version) for storage in _storages(given)]
    reads.exempt(given)
    with levels.within(level), watching.also(reads):
        result = function(*args, **kwargs)
    reads.wrote |= any(storage.version != version for storage, version in versions)
    return result, reads


def checkpoint(f: Callable[P, R]) -> Callable[P, R]:
    """Activation checkpointing: a function with the same results and gradients, which saves only its arguments.

    `f` runs again in the backward pass. It may capture tracked tensors, but may write only to tensors that it
    allocated.

    >>> layer = ext.checkpoint(lambda x: ext.tanh(x * 2))
    >>> ext.grad(layer)(ext.asarray(0.0)).item()
    2.0
    """
    if not callable(f):
        raise KindMismatch(f"checkpoint takes a function, got {type(f).__name__}")

    @functools.wraps(f)
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        for tensor in trees.leaves((args, kwargs), DispatchTensor):
            if tensor.tracked:
                node_of(tensor)
        level, kept = levels.current(), saving.keep(trees.copied((args, kwargs)))
        started = now()
        result, reads = _run(f, trees.copied(kept), level)
        outputs = trees.leaves(result, DispatchTensor)
        nodes = {
            position: node
            for position, x in enumerate(outputs)
            if x.tracked and x.device.level is level and (node := node_of(x)).time >= started
        }
        order = ancestry(list(nodes.values()), started)
        parents = [node for node in order if node.time < started]
        if not parents or any(node.time >= started and node.__class__ is Leaf for node in order):
            return result  # type: ignore[no-any-return]  # a leaf that it made could not be made again
        if reads.wrote:
            raise NoGradient("checkpoint: the function writes to a tensor that it did not make, and would do so twice")
        call = _Recomputed(parents, parents[0].layout, parents[0].checkpointing)
        call.function, call.kept, call.level, call.period = f, kept, level, (started, call.time)
        call.captured, call.layouts = reads.alive(), [(x.shape, x.dtype) for x in outputs]
        standing = (
            attach(x, ResultNode(call, x._layout, position)) if position in nodes else x
            for position, x in enumerate(outputs)
        )
        return trees.map_leaves(lambda _: next(standing), result, DispatchTensor)  # type: ignore[no-any-return]

    return checkpointed
