"""Elementwise work in the coordinates of a view of one of its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from ext.graph.expressions import Load, substituted
from ext.graph.steps import Place, PointwiseStep

Move: TypeAlias = Callable[[Place], Place]


def moved(work: PointwiseStep, move: Move) -> PointwiseStep:
    """The same work on other places."""
    values = substituted(work.values, lambda load: Load(move(load.place)))
    return PointwiseStep(work.device, tuple(zip((move(place) for place, _ in work.outputs), values)), work.names)


def merging(work: PointwiseStep, lead: Place) -> Move:
    """What orders the work's axes as one of its places lies, and merges them wherever all its places allow."""
    places, axes = [*work.loads, *(place for place, _ in work.outputs)], list[tuple[int, int]]()
    for k in sorted((k for k, n in enumerate(lead.shape) if n > 1), key=lambda k: -abs(lead.strides[k])):
        fits = axes and all(place.strides[axes[-1][0]] == place.strides[k] * lead.shape[k] for place in places)
        axes.append((k, lead.shape[k] * (axes.pop()[1] if fits else 1)))
    shape = tuple(extent for _, extent in axes)
    return lambda place: place._replace(shape=shape, strides=tuple(place.strides[k] for k, _ in axes))


def is_injective(place: Place) -> bool:
    """Whether it surely names no element twice."""
    reach = 1
    for stride, extent in sorted((abs(stride), n) for stride, n in zip(place.strides, place.shape) if n > 1):
        if stride < reach:
            return False
        reach += stride * (extent - 1)
    return True


def covers(view: Place, whole: Place) -> bool:
    """Whether a view that lies within some place has each of its elements once."""
    return math.prod(view.shape) == math.prod(whole.shape) and is_injective(view)


def onto(anchor: Place, view: Place) -> Move | None:
    """What takes each place of the anchor's shape to the view's shape, such that the anchor becomes the view.

    It is None unless each step along an axis of the view is the same step in the anchor's coordinates.
    """
    axes = sorted((k for k, n in enumerate(anchor.shape) if n > 1), key=lambda k: -anchor.strides[k])
    if view.dtype is not anchor.dtype or not is_injective(anchor) or any(anchor.strides[k] < 0 for k in axes):
        return None

    def digits(distance: int) -> list[int] | None:
        found, rest = [0] * len(anchor.shape), abs(distance)
        for axis in axes:
            found[axis], rest = divmod(rest, anchor.strides[axis])
        return None if rest else [-digit for digit in found] if distance < 0 else found

    found = [digits(distance) for distance in (view.offset - anchor.offset, *view.strides)]
    if None in found:
        return None
    start, *steps = (each or [] for each in found)
    for axis, extent in enumerate(anchor.shape):
        reach = [(n - 1) * step[axis] for n, step in zip(view.shape, steps)]
        if start[axis] + sum(min(r, 0) for r in reach) < 0 or start[axis] + sum(max(r, 0) for r in reach) >= extent:
            return None

    def move(place: Place) -> Place:
        offset, *strides = (sum(map(int.__mul__, step, place.strides)) for step in (start, *steps))
        return Place(place.slot, view.shape, place.dtype, tuple(strides), place.offset + offset)

    return move


def splitting(anchor: Place, view: Place) -> Move:
    """What cuts the view's axes wherever one runs across two of the anchor's, and other places of its shape alike."""
    pieces = []
    for axis, (extent, stride) in enumerate(zip(view.shape, map(abs, view.strides))):
        for boundary in sorted(anchor.strides, reverse=True):
            if 0 < stride < boundary < stride * extent and boundary % stride == 0 == extent % (boundary // stride):
                pieces.append((axis, extent // (boundary // stride), extent := boundary // stride))
        pieces.append((axis, extent, 1))
    shape = tuple(extent for _, extent, _ in pieces)
    return lambda place: place._replace(shape=shape, strides=tuple(place.strides[k] * step for k, _, step in pieces))
