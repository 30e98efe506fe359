"""Values saved for the backward pass: a tensor with its version or, under balanced checkpointing, a recipe for it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from ext import late
from ext.autodiff.graph import attach
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import table, trees
from ext.dispatch.families import Living
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import Overwritten

# A recipe runs at most this many ops. A longer chain saves a tensor, which bounds the recomputation.
MAX_RECIPE_OPS = 8
_exposed: dict[Storage, weakref.ref[Exposure]] = {}


class SavedRecipe:
    """How to recompute a cheap op's result. `pinned` has the bytes that this keeps alive, by storage id."""

    __slots__ = ("op", "device", "args", "cost", "pinned", "version")

    def __init__(self, op: Op, device: Device, args: list[Any], version: int) -> None:
        self.op = op
        self.device = device
        self.args = args
        self.version = version
        self.cost = 1
        self.pinned: dict[int, int] = {}
        for saved in trees.leaves(args, Saved):
            if isinstance(saved.source, SavedRecipe):
                self.cost += saved.source.cost
                self.pinned |= saved.source.pinned
            elif saved.node is None or saved.node.parents:  # a leaf's owner keeps its memory alive anyway
                self.pinned[id(saved.source._storage)] = saved.source._layout.nbytes


class Saved:
    """One saved tensor."""

    __slots__ = ("source", "node", "version", "__weakref__")

    def __init__(self, tensor: DispatchTensor) -> None:
        self.node = node = tensor._node
        self.source: Any = tensor if node is None else tensor._plain
        self.version = tensor._version()
        storage, dense = tensor._storage, tensor.__class__ is DispatchTensor
        recipe = getattr(tensor, "_recipe", None) if node is not None and node.checkpointing == "balanced" else None
        if dense and storage in _exposed:
            self.move_to(late.copy(self.source))
        elif recipe is not None and recipe.version == self.version:
            self.source = recipe
        elif dense:
            if storage.kept is None:
                storage.kept = Living()
            storage.kept.add(self)

    def move_to(self, copy: DispatchTensor) -> None:
        """Replace the saved tensor with a copy."""
        self.source, self.version = copy, copy._version()

    def restore(self, subject: str, tracked: bool) -> DispatchTensor:
        """The saved tensor. With `tracked`, it is attached to its original node."""
        source = self.source
        if isinstance(source, SavedRecipe):
            args = trees.map_leaves(lambda saved: saved.restore(subject, False), source.args, Saved)
            tensor: DispatchTensor = table.call(source.op, source.device, False, args)
        elif source._version() == self.version:
            tensor = source
        else:
            raise Overwritten(
                f"{subject} was kept for the backward pass and has been overwritten since; "
                "write to a copy, or write after taking the gradients"
            )
        return attach(tensor, self.node) if tracked and self.node is not None else tensor


def preserve(storage: Storage) -> None:
    """Copy out every saved tensor that uses this storage, so that the storage can be written."""
    copies: dict[Layout, DispatchTensor] = {}
    for saved in storage.kept.items() if storage.kept else ():
        if saved.version == storage.version:
            layout = saved.source._layout
            if layout not in copies:
                copies[layout] = late.copy(saved.source)
            saved.move_to(copies[layout])
    storage.kept = None


class Exposure:
    """While this lives, another library may write a storage undetected, so rules save copies of it."""


def expose(storage: Storage) -> Exposure:
    """Make it safe for the holder of the result to write a storage."""
    preserve(storage)
    exposure = reference() if (reference := _exposed.get(storage)) else None
    if exposure is None:
        exposure = Exposure()
        _exposed[storage] = weakref.ref(exposure, lambda _: _exposed.pop(storage, None))
    return exposure


def keep(value: Any) -> Any:
    """`value` with each tensor in it saved."""
    return Saved(value) if value.__class__ is DispatchTensor else trees.map_leaves(Saved, value, DispatchTensor)


def offer_recipe(op: Op, args: Sequence[Any], result: DispatchTensor) -> None:
    """Give a cheap op's result a recipe, if saving the recipe holds no more memory than saving the result."""
    recipe = SavedRecipe(op, result.device, keep(list(args)), result._version())
    if id(result._storage) in recipe.pinned:
        return  # a view of a saved tensor is cheaper to save directly
    if recipe.cost <= MAX_RECIPE_OPS and sum(recipe.pinned.values()) <= result._layout.nbytes * 9 // 8:
        result._recipe = recipe
