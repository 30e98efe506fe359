"""Hoists a cross-thread reduction out of a loop: each thread keeps a partial result, and they are merged at the end."""

from __future__ import annotations

from collections.abc import Iterator

from ext.compiler.blocks.analysis import Analysis
from ext.compiler.blocks.gpu import reductions
from ext.compiler.blocks.gpu.registers import RegisterTile
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.build import assign, const, get, var
from ext.compiler.ir import Block, Node, walk


def accumulations(loop: Node, analysis: Analysis) -> Iterator[tuple[Node, Block]]:
    """Finds each `v = v + reduce(t)` whose variable has no other use in the loop, with its other instructions."""
    body, users, inside = loop.blocks[0], analysis.users, set(walk(loop.blocks[0]))
    for update in () if any(node.op == "break" for node in inside) else body:
        if update.op != "set" or update.args[0].attr is not None or update.args[0] in inside:
            continue
        variable, joined = update.args
        sides = {arg.op: arg for arg in joined.args}
        if len(joined.args) != 2 or sides.keys() != {"get", "result"}:
            continue
        before, result, fold = sides["get"], sides["result"], sides["result"].args[0]
        combiner = [node.op for node in fold.attr.body]
        own = fold.op == "reduce" and fold.attr.identity and len(fold.args) == 1 and combiner == [joined.op]
        chain = ((fold, result), (result, joined), (before, joined), (joined, update))
        if (
            own
            and all(node in body and users[node] == [user] for node, user in chain)
            and inside.intersection(users[variable]) == {before, update}
        ):
            yield fold, [result, before, joined, update]


class Partial:
    """One hoisted reduction. Create it before the loop."""

    def __init__(self, tiles: TileValues, fold: Node) -> None:
        self._tiles, self._fold, self._layout = tiles, fold, tiles.layouts.homes[fold]
        box, start = tiles.box(fold.args[0]), const(fold.attr.identity[0], fold.args[0].dtype)
        self._totals = {key: var(start) for key in box.keys(self._layout) if not key & box.mask(fold.attr.axis)}

    def add(self) -> None:
        """Accumulate the current iteration's tile."""
        for key, own in reductions.within_threads(self._tiles, self._fold).items():
            assign(self._totals[key], self._fold.attr.combine([get(self._totals[key])], own, ())[0])

    def results(self) -> list[RegisterTile]:
        """Merge the threads' partial results."""
        return reductions.across_threads(
            self._tiles, self._fold, {key: [get(each)] for key, each in self._totals.items()}
        )
