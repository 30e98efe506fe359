"""The transposes of the block IR's instructions. A load becomes an `atomic` on its tensor's gradient, for now."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from ext import dtypes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Access, Dim, Fold, shape_of
from ext.compiler.build import cast, const, into, where
from ext.compiler.derivatives import checkpoints, partials, pieces, scratch
from ext.compiler.derivatives.checkpoints import Slots
from ext.compiler.derivatives.control import Copier, read, write
from ext.compiler.derivatives.memories import Temp, index_of, refusal, written_value
from ext.compiler.derivatives.partials import elementwise, plus
from ext.compiler.derivatives.reverse import Reverse, State, words_of
from ext.compiler.derivatives.scratch import ScratchTensor, Setting
from ext.compiler.derivatives.tangents import combined, plain_kind, shares_of_ties, spread_along, sum_along
from ext.compiler.ir import Node, cursor

_MOST_SLOTS = 16


def on_temp(temp: Temp, detail: Any = 0) -> Access:
    """The attr of an access to a temp."""
    return Access(temp, detail)  # type: ignore[arg-type]


def transposed(tile: Node) -> Node:
    """Emit a matrix's transpose."""
    return ir.arrange(tile, (1, 0), shape_of(tile)[::-1])


def product(a: Node, b: Node) -> Node:
    """Emit `a @ b`."""
    return ir.emit("dot", a, b, dtype=a.dtype, shape=(shape_of(a)[0], shape_of(b)[1]))


class Tiles(Reverse):
    """Derives the body of a grid. `kept` has the scratch tensors in which the forward pass saves values.

    For a store that may be overwritten, `tags` has its tensor's owners and its own tag.
    """

    def __init__(
        self,
        grid: Node,
        active: set[Any],
        setting: Setting,
        kept: Mapping[Node, ScratchTensor],
        tags: Mapping[Node, tuple[Temp, Node]],
    ) -> None:
        super().__init__(grid.blocks[0], setting.tensors, active, setting.index)
        self._grid, self._setting, self._kept, self._tags = grid, setting, kept, tags
        self._results: dict[Node, dict[int, Node]] = defaultdict(dict)
        self._blocks: dict[Dim, tuple[Node, Node]] = {}
        self.seeds: dict[int, Temp] = {}
        self.shares: dict[int, Temp] = {}

    def run(self, new: Copier) -> None:
        """Emit the backward grid."""
        grid = new.head(self._grid)
        self._blocks = pieces.bounds_of(grid)
        with into(grid.blocks[0]):
            self.sweep(self.body, new)

    def is_steady(self, load: Node) -> bool:
        return True

    def replay(self, node: Node, new: Copier) -> None:
        if node in self._kept:
            new[node] = self._kept[node].load(new)
        elif node.op not in ir.WRITES:
            new.emit([node])

    def state_of(self, variable: Node, loop: Node) -> State:
        def slots(count: int) -> Slots:
            if not shape_of(variable):
                return checkpoints.in_variables(variable, count)
            room = Copier().like(variable, "var", attr=count)
            return Slots(lambda k: write(room, read(variable), k), lambda k: write(variable, read(room, k)))

        return State(words_of(variable), slots)

    def slot_count(self, words: int, loop: Node) -> int:
        properties = self._setting.properties
        room = properties.max_shared_bytes // 32 if properties.kind == "cpu" else properties.max_local_bytes * 8
        return max(min(room // words, _MOST_SLOTS), 2)

    def fitted(self, share: Node, old: Node, new: Copier) -> Node:
        share = partials.widen(share, old)
        while shape_of(share) and not shape_of(old):
            share = sum_along(share, len(shape_of(share)) - 1)
        return ir.filled(share, new.shape(old))

    def transpose(self, node: Node, gradient: Node | None, new: Copier) -> None:
        op, args = node.op, node.args
        if op in ir.WRITES:
            if written_value(node) in self.active and (k := self.tensors.of(node)) in self.active:
                self.add(args[0], self._seed(node, k, new), new)
        elif op in ir.FOLDS:
            if shares := self._results.pop(node, None):
                self._fold(node, shares, new)
        elif gradient is None:
            return
        elif op == "result":
            self._results[args[0]][node.attr] = gradient
        elif op == "arrange":
            self.add(args[0], _unarranged(gradient, node.attr, new.shape(args[0])), new)
        elif op == "load":
            k = self.tensors.of(node)
            share = self.shares.setdefault(k, Temp("share", gradient.dtype, k, zeroed=True, result=True))
            self.sinks.add(share)
            new.like(
                node, "atomic", gradient, *(new[arg] for arg in args), attr=on_temp(share, "add")
            ).dtype = dtypes.void
        elif op == "dot":
            if self._setting.properties.matrix:
                gradient = partials.rounded(gradient, partials.factor_dtype(node))
            self.add(args[0], product(gradient, transposed(new[args[1]])), new)
            self.add(args[1], product(transposed(new[args[0]]), gradient), new)

    def _seed(self, store: Node, k: int, new: Copier) -> Node:
        index, seed = [new[each] for each in index_of(store)], self.seeds.setdefault(k, Temp("seed", None, k))
        share = new.like(store, "load", *index, dtype=store.attr.view.dtype, attr=on_temp(seed))
        if store not in self._tags:
            return share
        owners, tag = self._tags[store]
        last = new.like(store, "load", *index, dtype=tag.dtype, attr=on_temp(owners))
        return elementwise(lambda a, b, own: where(a.eq(b), own, 0), last, new[tag], partials.widen(share, share))

    # Reductions and scans

    def _fold(self, node: Node, shares: Mapping[int, Node], new: Copier) -> None:
        fold, source = node.attr, node.args[0]
        kind, axis, shape = plain_kind(fold), fold.axis, new.shape(source)
        if node.op == "reduce" and kind == "add":
            self.add(source, spread_along(shares[0], axis, shape), new)
        elif node.op == "reduce" and kind:
            chosen, count = shares_of_ties(new[source], ir.results_of(new[node])[0], axis)
            each = elementwise(partials.over, shares[0], count)
            self.add(source, elementwise(lambda c, own: where(c, own, 0), chosen, spread_along(each, axis, shape)), new)
        elif kind == "add":
            summed = ir.results_of(new.like(node, "scan", self._moved(shares[0], axis, -1, node), attr=fold))[0]
            self.add(source, self._moved(summed, axis, -1, node), new)
        else:
            self._recurrence(node, shares, new)

    def _moved(self, tile: Node, axis: int, sign: int, old: Node, by: int = 0) -> Node:
        """A tile reversed along an axis if `sign` is -1, and then shifted. That has to go through memory."""
        place = scratch.place_for(tile, self._blocks, self._setting)
        if place is None:
            problem = "this gradient needs scratch memory, whose size the host cannot know"
            raise refusal(old, problem, "give kl.grid bounds that are not loaded")
        dim, shape = shape_of(tile)[axis], shape_of(tile)
        place.store(Copier(), tile)
        index, first = place.coordinates(Copier()), const(0, self.index)
        if dim in place.spanned and shape.index(dim) == axis:
            first = scratch.start_of(dim, self.index) - scratch.emitted(place.spanned[dim])
        first = first - by if sign > 0 else first + scratch.length_of(dim, self.index) + (by - 1)
        change: Callable[..., Node] = Node.__add__ if sign > 0 else Node.__rsub__
        index[len(place.counted) + axis] = scratch.along(shape, axis, self.index, change, first)
        return place.load(Copier(), index)

    def _recurrence(self, node: Node, shares: Mapping[int, Node], new: Copier) -> None:
        """With y[i] = f(y[i - 1], x[i]), the gradient of y[i] is its own share plus df/dleft of that of y[i + 1]."""
        fold, axis, shape = node.attr, node.attr.axis, new.shape(node.args[0])
        count, (tiles, scalars) = len(fold.results), fold.split([new[arg] for arg in node.args])
        floats = [k for k in range(count) if tiles[k].dtype.is_float]
        dtype = reduce(dtypes.promote, (dtypes.widened(tiles[k].dtype) for k in floats))
        zero, position = ir.filled(const(0, dtype), shape), scratch.along(shape, axis, self.index)
        given = {k: elementwise(lambda each: cast(each, dtype), share) for k, share in shares.items()}
        if node.op == "reduce":
            last = scratch.length_of(shape[axis], self.index) - 1
            given = {
                k: elementwise(
                    lambda at, end, own: where(at.eq(end), own, 0), position, last, spread_along(each, axis, shape)
                )
                for k, each in given.items()
            }
        totals = ir.results_of(ir.emit("scan", *tiles, *scalars, shape=shape, attr=fold))
        values = [*(self._moved(each, axis, 1, node, by=1) for each in totals), *tiles, *scalars]
        slopes: dict[tuple[int, int], Node] = {}
        for j, parameter in enumerate(fold.parameters):
            if parameter.dtype.is_float:
                units = [const(1, dtypes.widened(parameter.dtype)) if k == j else None for k in range(len(values))]
                for r, slope in enumerate(combined(fold, values, units)[1]):
                    if slope:
                        slopes[j, r] = ir.filled(elementwise(lambda each: cast(each, dtype), slope), shape)
        links = {pair for pair in slopes if pair[0] < count}
        for via, j, r in itertools.product(floats, repeat=3):
            links |= {(j, r)} if {(j, via), (via, r)} <= links else set()
        order = sorted(links)
        operands = [self._moved(slopes[pair], axis, -1, node, by=1) if pair in slopes else zero for pair in order]
        operands += (self._moved(given[k], axis, -1, node) if k in given else zero for k in floats)
        scan = ir.emit("scan", *operands, shape=shape, attr=_affine_maps(axis, order, floats, dtype))
        found = {k: self._moved(each, axis, -1, node) for k, each in zip(floats, ir.results_of(scan)[len(order) :])}
        for j, arg in enumerate(node.args, count):
            if arg in self.active and arg.dtype.is_float:
                terms = (elementwise(partials.times, found[r], slopes[j, r]) for r in floats if (j, r) in slopes)
                rest, first = reduce(plus, terms, None) or zero, found.get(j - count, zero)
                self.add(arg, elementwise(lambda at, a, b: where(at.eq(0), a, b), position, first, rest), new)


def _affine_maps(axis: int, links: Sequence[tuple[int, int]], rows: Sequence[int], dtype: dtypes.DType) -> Fold:
    """The composition of maps `v -> M v + b`. Its values are the entries `links` of M, and then b."""
    keys: list[Any] = [*links, *rows]
    left, right = ({key: Node("parameter", dtype) for key in keys} for _ in range(2))
    with into([]) as body:
        cursor.trace = ()
        matrix = [
            [right[j, via] * left[via, r] for via in rows if (j, via) in right and (via, r) in left] for j, r in links
        ]
        vector = [
            [right[j], *(partials.times(left[via], right[j, via]) for via in rows if (j, via) in right)] for j in rows
        ]
        results = [reduce(Node.__add__, terms) if terms else const(0, dtype) for terms in (*matrix, *vector)]
    return Fold(axis, (*left.values(), *right.values()), body, tuple(results))


def _unarranged(gradient: Node, axes: Sequence[int | None], shape: ir.Shape) -> Node:
    """The transpose of `arrange`: a sum along each broadcast axis."""
    sources = list(axes)
    for axis in reversed(range(len(axes))):
        if axes[axis] is None and (shape_of(gradient)[axis] is not ir.ONE or not shape):
            gradient = sum_along(gradient, axis)
            del sources[axis]
    back = tuple(sources.index(k) if k in sources else None for k in range(len(shape)))
    return ir.emit("arrange", gradient, dtype=gradient.dtype, shape=shape, attr=back) if shape else gradient
