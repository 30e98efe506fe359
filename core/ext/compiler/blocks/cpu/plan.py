"""Decides which tiles get an array, and along which axis each one's vectors run.

Any other tile is computed inside the loop that uses it.
"""

from __future__ import annotations

import math

from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import repeats, viewed
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.products import Thin, updated_by
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.ir import Node

_SINKS = ir.WRITES | ir.FOLDS | {"set", "dot", "sort"}
_ITERATIONS = 32  # that a loop is taken to have


class ArrayPlan:
    """`stored` has the tiles with arrays. A `get` that is not in `copied` shares its variable's."""

    def __init__(self, tiling: Tiling, lanes: int) -> None:
        self._tiling, self._analysis, self._lanes = tiling, tiling.analysis, lanes
        self._nodes = [node for node in self._analysis.nodes if shape_of(node) or node.op in ir.FOLDS]
        self.stored: set[Node] = set()
        #: For each tile, the instructions whose loops compute or read it, and whether each reads it in place.
        self._sites: dict[Node, dict[Node, bool]] = {}
        for node in reversed(self._nodes):
            self._place(node)
        self.copied = {node for node in self._nodes if node.op == "get" and self._is_overwritten(node)}
        #: Each tile's vector axis, and whether a matmul decided it.
        self._axes: dict[Node, tuple[bool, int]] = {}
        for _ in range(2):  # a variable follows what its loop gives it
            for node in self._nodes:
                self._orient(node)

    def axis(self, node: Node) -> int | None:
        """A tile's vector axis; None if any will do."""
        return self._axes[node][1] if node in self._axes else None

    def _place(self, node: Node) -> None:
        analysis, sites, spread = self._analysis, dict[Node, bool](), False
        for user in analysis.users[node]:
            direct = user.op != "arrange" and not (user.op == "dot" and node in user.args[:2])
            further = {user: True} if user in self.stored or user.op in _SINKS else self._sites.get(user, {})
            for site, aligned in further.items():
                sites[site] = sites.get(site, True) and aligned and direct
            added = (
                (dim for dim, axis in zip(shape_of(user), user.attr) if axis is None) if user.op == "arrange" else ()
            )
            spread |= any(self._tiling.step(dim) > 1 for dim in added)
        self._sites[node] = sites
        repeated = spread or len(sites) > 1 or any(analysis.depth(site) > analysis.depth(node) for site in sites)
        changing = node.op == "load" and not analysis.is_steady(node)
        if node.op in ("dot", "result", "sort", "get") or changing or (repeated and not self._is_cheap(node)):
            self.stored.add(node)

    def _is_cheap(self, node: Node) -> bool:
        if node.op == "load":
            return bool(self._analysis.port(node).raw) and self._tiling.pattern(node).axis is not None
        if node.op == "cast":
            return node.args[0].op in ("load", "get", "result", "dot")
        slopes = (self._analysis.slope(node, axis) for axis in range(len(shape_of(node))))
        return node.op in ("arrange", "var") or node.op in _SINKS or None not in slopes

    def _is_overwritten(self, get: Node) -> bool:
        analysis, position = self._analysis, self._analysis.position
        for update in analysis.users[get.args[0]]:
            if update.op != "set" or position[update] < position[get]:
                continue
            value = update.args[1]
            writer = value if value.op == "dot" and updated_by(value, analysis) is update else update
            for site, aligned in self._sites[get].items():
                again = self._loops_over(update, site, get)
                if position[site] > position[writer] or (site is writer and not aligned) or again:
                    return True
        return False

    def _loops_over(self, update: Node, site: Node, get: Node) -> bool:
        """Whether a loop that starts after a `get` holds both a use of it and a `set`."""
        around = self._analysis.around
        return any(map(repeats, set(around(update)) & set(around(site)) - set(around(get))))

    def _orient(self, node: Node) -> None:
        op, axes = node.op, self._axes
        given = max((axes[arg] for arg in node.args if arg in axes), key=lambda each: each[0], default=None)
        if op == "dot" and isinstance(node.attr, Thin):
            axes[node] = True, node.attr.side
        elif op == "dot":
            axes[node] = True, min((1, 0), key=lambda axis: self._cost(node, axis))
        elif op == "load":
            axis = self._tiling.pattern(node).axis
            axes[node] = False, len(shape_of(node)) - 1 if axis is None else axis
        elif op == "sort":
            axes[node] = False, node.attr
        elif given is None:
            return
        elif op == "set":
            axes[node.args[0]] = given
        elif op == "arrange":
            if ir.is_transposition(node) and given[1] in node.attr:
                axes[node] = given[0], node.attr.index(given[1])
        elif op == "result" and node.args[0].op == "reduce":
            reduced = node.args[0].attr.axis
            if given[1] != reduced:
                axes[node] = given[0], given[1] - (given[1] > reduced)
        elif op in opcodes.LANEWISE or op in ("get", "result", "reduce", "scan"):
            axes[node] = given

    def _cost(self, dot: Node, axis: int) -> tuple[bool, int]:
        """Whether vectors along an axis would be partly empty, and how many elements must be transposed for them."""
        operand = dot.args[axis]
        count = math.prod(map(self._tiling.step, shape_of(operand))) * _ITERATIONS ** self._analysis.depth(
            viewed(operand)
        )
        return self._tiling.step(shape_of(dot)[axis]) < self._lanes, 0 if self.axis(operand) in (None, axis) else count
