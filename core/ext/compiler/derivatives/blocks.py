"""The gradient of a block kernel, from its program to the kernels that compute it.

1. The stores are analysed. Where one may overwrite another, the forward pass tags each element with its last writer.
2. Maxima that only keep exponentials in range lose their derivatives (`online_softmax`).
3. The program is transposed (`tiles`). The forward pass saves the results of its outermost loops.
4. Each gradient that sums matmuls over the grid gets a kernel whose blocks own its tiles (`interchange`).
   If those kernels would need too much scratch memory, they run for one slab of the grid at a time (`slabs`).
5. In each kernel, every other sum over the grid becomes a loop within a block (`grid_reductions`).
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from ext import dtypes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Access, Program, shape_of
from ext.compiler.blocks.simplify import simplify
from ext.compiler.blocks.variables import merge_variables
from ext.compiler.build import assign, cast, const, emit, get, into, where
from ext.compiler.derivatives import (
    control,
    dataflow,
    grid_reductions,
    interchange,
    online_softmax,
    pieces,
    scratch,
    slabs,
)
from ext.compiler.derivatives.affine import affine
from ext.compiler.derivatives.batches import within_grid
from ext.compiler.derivatives.control import Copier
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.memories import Temp, Tensors, index_of, refusal
from ext.compiler.derivatives.partials import elementwise, widen
from ext.compiler.derivatives.reverse import Derivation
from ext.compiler.derivatives.scratch import ScratchTensor, Setting
from ext.compiler.derivatives.tangents import plain_kind, sum_along
from ext.compiler.derivatives.tiles import Tiles, on_temp
from ext.compiler.ir import Block, Node, cursor, walk

_GOLDEN = 0x9E3779B1  # its multiples of small numbers are far apart, so tags do not collide


def prepared(body: Block, tensors: Tensors) -> Block:
    """A program with common subexpressions merged, and with no derivative that passes through a float's bits."""
    body = merge_variables(simplify(Program("", within_grid(body), tensors.index))).body
    _merge_loads(body, tensors, {}, {})
    structure = CodeStructure(body)
    for node in structure.nodes:
        if node.op == "bitcast" and node.dtype.is_float:
            _mark_element(node, structure)
    return simplify(Program("", body, tensors.index)).body


def _merge_loads(block: Block, tensors: Tensors, seen: dict[Any, Node], same: dict[Node, Node]) -> None:
    for node in block:
        node.args = tuple(same.get(arg, arg) for arg in node.args)
        for inner in node.blocks:
            _merge_loads(inner, tensors, dict(seen), same)
        steady = node.op == "load" and isinstance(k := tensors.of(node), int) and k not in tensors.written
        if steady or node.op in ("start", "stop", *ir.PURE):
            args = ((arg.dtype, repr(arg.attr)) if arg.op == "const" else arg for arg in node.args)
            same[node] = seen.setdefault((node.op, node.dtype, node.attr, shape_of(node), *args), node)


def _uncast(node: Node) -> Node:
    while node.op == "cast":
        node = node.args[0]
    return node


def _mark_element(node: Node, structure: CodeStructure) -> None:
    """A tile's subscript is traced as a masked sum of bits. Make it a sum of floats, which has a derivative."""
    result = _uncast(node.args[0])
    if result.op != "result" or result.args[0].op != "reduce" or plain_kind(result.args[0].attr) != "add":
        return
    choice = _uncast(result.args[0].args[0])
    if choice.op != "select" or choice.args[1].op != "bitcast" or not control.is_zero(choice.args[2]):
        return
    test, tile = choice.args[0], choice.args[1].args[0]
    while test.op == "arrange":
        test = test.args[0]
    if test.op == "eq" and test.args[0].op == "iota" and not shape_of(test.args[1]) and tile.dtype is node.dtype:
        with into([]) as code:
            cursor.trace = node.trace
            only = elementwise(lambda c, own: where(c, own, 0), choice.args[0], widen(tile, tile))
            node.op, node.args = "cast", (sum_along(only, result.args[0].attr.axis),)
        block = structure.block_of(node)
        block[block.index(node) : block.index(node)] = code


def derive(body: Block, varying: Collection[int], setting: Setting) -> Derivation:
    """The gradient of a launch for some of its tensors."""
    tensors = setting.tensors
    body = prepared(body, tensors)
    writes = _Writes(body, dataflow.active_in(body, tensors, varying), varying, setting)
    with into([]) as forward:
        (twin := Copier()).emit(body)
    writes.make_additions_plain()
    grid = body[-1]
    spent = online_softmax.without_stabilisers(grid.blocks[0])
    tags = {tag for _, tag in writes.tags.values()}
    dataflow.pruned(body, tensors, lambda node: node.op in ir.WRITES or node in tags)
    structure = CodeStructure(body)
    pinned = {dim.site for dim in pieces.rigid_dims(structure, spent)}
    for dim in (dim for node in (*structure.nodes, *walk(forward)) for dim in pieces.bounds_of(node)):
        if dim.site in pinned:
            setting.pin(dim)
    kept = _worth_keeping(body, structure, twin, setting)
    places = {value: place for value, (_, place) in kept.items()}

    deriver = Tiles(grid, dataflow.active_in(body, tensors, varying), setting, places, writes.tags)
    with into([]) as adjoint:
        (new := Copier()).emit(body[:-1])
        deriver.run(new)
    shares = set(deriver.shares.values())

    def is_site(node: Node) -> bool:
        return node.op == "atomic" and node.attr.view in shares

    dataflow.pruned(adjoint, tensors, is_site)
    backward, cut = list[Block](), None
    if adjoint:
        adjoint = dataflow.pruned(control.forward_variables(adjoint), tensors, is_site)
    if adjoint:
        adjoint = simplify(Program("", adjoint, setting.index)).body
        counts = [node.attr.view.tensor for node in walk(adjoint) if is_site(node)]
        alone = {k for k in counts if counts.count(k) == 1} - writes.passing
        slabs.widen_grid(adjoint, setting)
        with into([]) as trial:
            Copier().emit(adjoint)
        backward = interchange.separated(trial, setting)
        room = _scratch_of(backward[:1]) - _scratch_of([adjoint])
        if cut := slabs.in_slabs(adjoint, [temp.shape for temp in room], setting):
            backward = interchange.separated(adjoint, setting)
        backward = [grid_reductions.placed(each, alone, setting, cut and cut.stop) for each in backward]

    used = {tensors.of(node): None for kernel in backward for node in walk(kernel) if node.op in ir.ACCESSES}
    kept = {value: each for value, each in kept.items() if places[value].temp in used}
    temps = dict.fromkeys((*(each for each in used if isinstance(each, Temp)), *writes.owners.values()))
    forwards = _saving(forward, twin, kept, writes, setting)
    return Derivation(forwards, backward, list(temps), frozenset(writes.passing), cut)


def _scratch_of(kernels: Sequence[Block]) -> set[Temp]:
    return {node.attr.view for kernel in kernels for node in walk(kernel) if node.op == "store"}


def _worth_keeping(
    body: Block, structure: CodeStructure, twin: Copier, setting: Setting
) -> dict[Node, tuple[Node, ScratchTensor]]:
    """Each `get` of an outermost loop's result, with that loop and a scratch tensor for the value."""
    found, last = {}, dict[Node, Node]()
    for node in body[-1].blocks[0]:
        left = node.op == "get" and node.args[0] in last and not node.args[1:]
        if left and (place := scratch.place_to_keep(node, body, structure, setting)):
            found[node] = last[node.args[0]], place
        for variable in (each.args[0] for each in walk([node]) if each.op == "set"):
            last.pop(variable, None)
            last |= {variable: node} if node.op == "for" and node in twin else {}
    return found


def _saving(
    forward: Block, twin: Copier, kept: dict[Node, tuple[Node, ScratchTensor]], writes: _Writes, setting: Setting
) -> list[Block]:
    """The forward pass, with the saves for the backward pass.

    A scatter takes two kernels: the first picks the winner.
    """
    if not kept and not writes.tags:
        return []
    tensors, structure = setting.tensors, CodeStructure(forward)
    block = forward[-1].blocks[0]
    for value, (loop, place) in kept.items():
        for dim in (*place.counted, *place.shape):
            twin[dim].size = dim.size
        with into([]) as code:
            place.store(twin, control.read(twin[value.args[0]]))
        at = block.index(twin[loop]) + 1
        block[at:at] = code
    claims = {}
    for old, (owners, tag) in writes.tags.items():
        store, scatters = twin[old], owners in writes.scattered
        index, shape = list(index_of(store)), shape_of(store)
        with into([]) as code:
            cursor.trace = store.trace
            op, how = ("store", "intended") if old in writes.exclusive and not scatters else ("atomic", "exchange")
            claim = ir.emit(op, ir.filled(twin[tag], shape), *index, shape=shape, attr=on_temp(owners, how))
            if scatters:
                claims[claim] = structure.block_of(store)
                last = ir.emit("load", *index, dtype=tag.dtype, shape=shape, attr=on_temp(owners))
                index[0] = elementwise(lambda a, b, at: where(a.eq(b), at, -1), last, twin[tag], index[0])
                store.args = (store.args[0], *index)
        own = structure.block_of(store)
        own[own.index(store) : own.index(store)] = code
    if not claims:
        return [forward]
    with into([]) as first:
        (copy := Copier()).emit(forward)
    for claim, own in claims.items():
        own.remove(claim)
    return [dataflow.pruned(first, tensors, {copy[claim] for claim in claims}.__contains__), forward]


class _Writes:
    """Analyses a program's writes, and tags each store that may be overwritten."""

    def __init__(self, body: Block, active: set[Any], varying: Collection[int], setting: Setting) -> None:
        self._setting, self._structure = setting, CodeStructure(body)
        self._top = body[-1].blocks[0]
        self._additions: list[tuple[Node, Node]] = []
        self.tags: dict[Node, tuple[Temp, Node]] = {}
        self.owners: dict[int, Temp] = {}
        self.scattered: set[Temp] = set()
        #: The stores whose elements no other block accesses.
        self.exclusive: set[Node] = set()
        self.passing: set[int] = set()
        sites = defaultdict(list)
        for node in self._structure.nodes:
            if node.op in ir.ACCESSES:
                sites[setting.tensors.of(node)].append(node)
        for memory, own in sites.items():
            if isinstance(memory, frozenset) and memory & setting.tensors.written and own[0].op == "load":
                raise refusal(own[0], "an operand that is read and written has no derivative", "pass a dense tensor")
        for k in sorted(setting.tensors.written):
            self._look_at(k, sites[k], k in active, k in varying)

    def _look_at(self, k: int, sites: Sequence[Node], active: bool, varies: bool) -> None:
        structure = self._structure
        updates = dict(filter(None, (self._update(node, sites) for node in sites if node.op == "store")))
        self._additions += updates.items()
        stores = [node for node in sites if node.op == "store" and node not in updates]
        additions = [node for node in sites if node.op == "atomic" or node in updates]
        for load in (node for node in sites if node.op == "load" and node not in updates.values()):
            if not all(self._comes_first(load, write) for write in (*stores, *additions)):
                problem = "this reads what the kernel may have written, which a gradient cannot follow"
                raise refusal(load, problem, "keep the tile in a variable, use two kernels")
        if not active:
            return
        for store, addition in itertools.product(stores, additions):
            if not self._comes_first(store, addition):
                problem = "this store may overwrite what the kernel has added, which a gradient cannot follow"
                raise refusal(store, problem, "add the tiles in a variable")
        prints = {store: pieces.footprint(store, structure) for store in stores}
        once = all(pieces.runs_once(store, prints[store], structure) for store in stores)
        once = once and all(self._are_apart(a, b) for a, b in itertools.combinations(stores, 2))
        extents, facts = self._setting.tensors.arrays[k].shape, self._setting.facts
        if varies and once and any(pieces.covers(each, prints[each], structure, extents, facts, {}) for each in stores):
            return
        self.passing.update([k] * varies)
        if stores and (varies or not once):
            self.owners[k] = owners = Temp("owners", dtypes.int32, k, zeroed=True)
            self.scattered.update([owners] * any(each.gathers or not each.injective for each in prints.values()))
            for number, store in enumerate(stores):
                self.tags[store] = owners, self._tag(store, number, prints[store])
                self.exclusive.update([store] * (len(stores) == 1 and once))

    def _update(self, store: Node, sites: Sequence[Node]) -> tuple[Node, Node] | None:
        """A store and its load, if they are `x[i] += v` and nothing else."""
        total, structure = _uncast(store.args[0]), self._structure
        position = sites.index(store)
        load = sites[position - 1]
        if not position or load.op != "load" or load.args != store.args[1:] or total.op not in ("add", "sub"):
            return None
        chain = [load]
        while chain[-1] is not store and len(structure.users[chain[-1]]) == 1:
            chain += structure.users[chain[-1]]
        plain = all((node.op == "cast" and node.dtype.is_float) or node is total for node in chain[1:-1])
        first = total.op == "add" or _uncast(total.args[0]) is load
        near = structure.block_of(load) is structure.block_of(store) and pieces.footprint(store, structure).injective
        return (store, load) if chain[-1] is store and total in chain and plain and first and near else None

    def make_additions_plain(self) -> None:
        """Turn each `x[i] += v` into an atomic, whose transpose does not need the old value."""
        for store, load in self._additions:
            load.op, load.args, load.attr = "arrange", (const(0, load.dtype),), (None,) * len(shape_of(load))
            if not shape_of(load):
                load.op, load.attr = "cast", None
            store.op, store.attr = "atomic", Access(store.attr.view, "add")

    def _comes_first(self, first: Node, second: Node) -> bool:
        """Whether, for each element, one access finishes before the other starts."""
        structure = self._structure
        if self._are_apart(first, second):
            return True
        shared = [loop for loop in structure.around(first)[:-1] if loop.op != "if" and structure.within(second, loop)]
        shared = [loop for loop in shared if loop.op == "for" or loop.blocks[0][-1].op != "break"]
        owned = pieces.footprint(first, structure).owned if index_of(first) == index_of(second) else {}
        return structure.position[first] < structure.position[second] and all(loop.attr in owned for loop in shared)

    def _are_apart(self, a: Node, b: Node) -> bool:
        """Whether two accesses have disjoint ranges on some axis."""

        def span(access: Node, coordinate: Node) -> tuple[Node, Node] | None:
            low, width = const(0, coordinate.dtype), const(1, coordinate.dtype)
            for term, factor in affine(coordinate).items():
                if isinstance(term, tuple) and term[0] == "iota" and factor > 0:
                    if (extent := shape_of(access)[term[1]].extent) is None:
                        return None
                    width += (cast(extent, low.dtype) - 1) * factor
                elif term is None or (isinstance(term, Node) and self._setting.knows(term)):
                    low += cast(term, low.dtype) * factor if term else factor
                else:
                    return None
            return low, low + width

        with into([]):
            spans = [(span(a, ours), span(b, theirs)) for ours, theirs in zip(index_of(a), index_of(b))]
        ask = self._setting.facts.ask
        return any(ours and theirs and ask(_are_disjoint, *ours, *theirs) for ours, theirs in spans)

    def _tag(self, store: Node, number: int, found: pieces.Footprint) -> Node:
        """Before a store, emit an odd tag for each element. It differs from any other write's to the same place."""
        structure, index, shape = self._structure, self._setting.index, shape_of(store)
        with into([]) as code:
            cursor.trace, digits = store.trace, []
            for dim in pieces.dims_around(store, structure):
                if dim not in found.owned and (dim not in shape or shape.count(dim) > 1):
                    digits.append(scratch.start_of(dim, index))
            for axis, dim in enumerate(shape):
                if dim.extent is None and shape.count(dim) == 1 and dim not in found.owned:
                    digits.append(scratch.along(shape, axis, index, Node.__add__, scratch.start_of(dim, index)))
                elif not found.injective:
                    start = [scratch.start_of(dim, index)] if dim.extent is None else []
                    digits.append(scratch.along(shape, axis, index, Node.__add__ if start else None, *start))
            if any(loop.op == "loop" and loop.blocks[0][-1].op != "break" for loop in structure.around(store)):
                self._top.insert(0, counter := Node("var", index))
                assign(counter, get(counter) + 1)
                digits.append(get(counter))
            tag = emit("cast", const(number, dtypes.uint32), dtype=dtypes.uint32)
            for digit in digits:
                tag = elementwise(lambda so_far, own: so_far * _GOLDEN + cast(own, dtypes.uint32), tag, digit)
            tag = elementwise(lambda own: cast(own * 2 + 1, dtypes.int32), tag)
        block = structure.block_of(store)
        block[block.index(store) : block.index(store)] = code
        return tag


def _are_disjoint(start: int, stop: int, first: int, last: int) -> bool:
    return stop <= first or last <= start
