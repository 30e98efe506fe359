"""Fuses through a concatenation, by cutting the elementwise step that reads it where its parts meet."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from ext.backend.layout import Layout, are_disjoint
from ext.graph import reindexing
from ext.graph.expressions import Load, substituted
from ext.graph.steps import Place, PointwiseStep, Slot, Step

_MAX_PARTS = 8


def cut_at_parts(steps: Sequence[Step]) -> list[Step] | None:
    """The steps with each part in a tensor of its own, which one piece of its reader takes. None if none was cut."""
    writers, readers = defaultdict(list), defaultdict(list)
    for position, step in enumerate(steps):
        for slot in step.writes:
            writers[slot].append(position)
        for slot in step.reads:
            readers[slot].append(position)
    found: list[list[Step]] = [[step] for step in steps]
    for slot, positions in writers.items():
        if not 1 < len(positions) <= _MAX_PARTS or slot.lasting or not slot.whole or len(readers[slot]) != 1:
            continue
        (last,) = readers[slot]
        involved = [step for position in (*positions, last) for step in found[position]]
        works = [step for step in involved if isinstance(step, PointwiseStep)]
        if last <= positions[-1] or not len(works) == len(involved) == len(positions) + 1:
            continue
        parts = [place for work in works[:-1] for place, _ in work.outputs if place.slot is slot]
        if not all(are_disjoint(a.layout, b.layout) for a, b in itertools.combinations(parts, 2)):
            continue
        own = {part: _compact(part) for part in parts}
        if pieces := _pieces(works[-1], own):
            for position, work in zip(positions, works):
                outputs = tuple((own.get(place, place), value) for place, value in work.outputs)
                found[position] = [PointwiseStep(work.device, outputs, work.names)]
            found[last] = [*pieces]
    cut = [step for each in found for step in each]
    return None if all(a is b for a, b in zip(cut, steps)) else cut


def _compact(part: Place) -> Place:
    layout = Layout.of(part.shape, part.dtype)
    return Place.of(Slot(part.slot.device, "allocated", layout), layout)


def _pieces(reader: PointwiseStep, own: dict[Place, Place]) -> list[PointwiseStep] | None:
    """The reader in pieces along one axis, such that each of its loads lies within one part."""
    slot = next(iter(own)).slot
    for part in own:
        view = next(place for place in reader.loads if place.slot is slot)
        reader = reindexing.moved(reader, reindexing.splitting(part, view))
    views = [place for place in reader.loads if place.slot is slot]
    for axis, extent in enumerate(views[0].shape):
        moving = [view for view in views if view.strides[axis] > 0]
        starts = {math.ceil((part.offset - view.offset) / view.strides[axis]) for view in moving for part in own}
        edges = [0, *sorted(start for start in starts if 0 < start < extent), extent]
        pieces = [_within(reindexing.moved(reader, _slicing(axis, *pair)), own) for pair in itertools.pairwise(edges)]
        if len(pieces) <= len(own) and all(pieces):
            return [piece for piece in pieces if piece]
    return None


def _slicing(axis: int, start: int, stop: int) -> reindexing.Move:
    def move(place: Place) -> Place:
        shape = (*place.shape[:axis], stop - start, *place.shape[axis + 1 :])
        kept = [k for k, extent in enumerate(shape) if extent > 1] or [axis]
        shape, strides = (tuple(each[k] for k in kept) for each in (shape, place.strides))
        return Place.of(place.slot, Layout.of(shape, place.dtype, strides, place.offset + start * place.strides[axis]))

    return move


def _within(piece: PointwiseStep, own: dict[Place, Place]) -> PointwiseStep | None:
    """A piece that reads the parts' own tensors, if it can."""
    slot, renamed = next(iter(own)).slot, {}
    for view in (place for place in piece.loads if place.slot is slot):
        found = next((move(compact) for part, compact in own.items() if (move := reindexing.onto(part, view))), None)
        if found is None:
            return None
        renamed[view] = found
    values = substituted(piece.values, lambda load: Load(renamed.get(load.place, load.place)))
    return PointwiseStep(piece.device, tuple(zip((place for place, _ in piece.outputs), values)), piece.names)
