"""Analyses a block kernel's pieces: whether their sizes affect the result, and which elements each one accesses."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.ir import Dim, shape_of
from ext.compiler.derivatives import control
from ext.compiler.derivatives.affine import affine
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.memories import index_of
from ext.compiler.derivatives.tangents import plain_kind
from ext.compiler.ir import Node


def bounds_of(loop: Node) -> dict[Dim, tuple[Node, Node]]:
    """The start and the stop of each dim that an instruction runs over."""
    dims = loop.attr if loop.op == "grid" else (loop.attr,) if loop.op == "for" else ()
    return dict(zip(dims, zip(loop.args[::2], loop.args[1::2])))


def dims_around(node: Node, structure: CodeStructure) -> dict[Dim, tuple[Node, Node]]:
    """The dims of the loops that enclose a node, outermost first."""
    return {dim: ends for loop in reversed(structure.around(node)) for dim, ends in bounds_of(loop).items()}


def is_uniform(node: Node) -> bool:
    """Whether a scalar depends only on the launch's parameters."""
    pending, seen = [node], set()
    while pending:
        if (each := pending.pop()) not in seen:
            if each.op not in ("const", "scalar") and (each.op not in opcodes.LANEWISE or shape_of(each)):
                return False
            seen.add(each)
            pending += each.args
    return True


def summed_dim(node: Node) -> Dim | None:
    """The dim that a matmul or a reduction sums over."""
    if node.op not in ("dot", "reduce"):
        return None
    return shape_of(node.args[0])[1 if node.op == "dot" else node.attr.axis]


def _sums(term: Node, structure: CodeStructure) -> Iterator[Node]:
    """What a term adds up, through additions and constant factors."""
    alone = len(structure.users[term]) == 1
    if alone and (term.op in ("add", "sub", "neg", "result") or ir.is_transposition(term)):
        for arg in term.args:
            yield from _sums(arg, structure)
    elif alone and term.op == "mul" and any(map(is_uniform, term.args)):
        yield from _sums(term.args[is_uniform(term.args[0])], structure)
    else:
        plain = term.op == "dot" or (term.op == "reduce" and plain_kind(term.attr) == "add")
        yield term if alone and plain else Node("other")


def rigid_dims(structure: CodeStructure, ignored: Collection[Node] = ()) -> set[Dim]:
    """The dims whose tile size affects some value. Any other may be tiled differently in each derived kernel."""
    found: set[Dim | None] = set()
    nodes, summed = [node for node in structure.nodes if node not in ignored], set[Node]()
    for loop in (node for node in nodes if node.op == "for"):
        chains = control.accumulations(loop, structure)
        sums = [each for chain in chains or () for term in control.terms_of(chain) for each in _sums(term, structure)]
        if chains is None or any(summed_dim(each) is not loop.attr for each in sums):
            found.add(loop.attr)
        summed.update(each for each in sums if summed_dim(each) is loop.attr)
    for node in nodes:
        shape = shape_of(node)
        found.update(dim for dim in shape if shape.count(dim) > 1)
        if node.op in ("start", "stop", "iota"):
            dim = shape[0] if shape else node.attr
            if not all(_is_position(user, dim) for user in structure.users[node] if user not in ignored):
                found.add(dim)
        elif node.op in ("scan", "sort"):
            found.add(shape[node.attr if node.op == "sort" else node.attr.axis])
        elif node.op in ir.WRITES:
            found.update(dims_around(node, structure).keys() - set(shape))
        elif node not in summed:
            found.add(summed_dim(node))
    return {dim for dim in found if dim and dim.site}


def _is_position(node: Node, dim: Dim) -> bool:
    parts = {(arg.op, shape_of(arg)[0] if shape_of(arg) else arg.attr) for arg in node.args}
    return node.op == "add" and parts == {("iota", dim), ("start", dim)}


class Footprint(NamedTuple):
    """How an access's index depends on the loops around it."""

    #: Whether the elements of one tile are all different.
    injective: bool
    #: Whether its index depends on a loaded value.
    gathers: bool
    #: The dims whose pieces never share an element, each with the tensor axis that separates them.
    owned: dict[Dim, int]
    #: For each axis of the tensor, the dim whose positions are its index exactly, or None.
    exact: tuple[Dim | None, ...]


def _digits_are_apart(digits: Sequence[tuple[int, int | None]]) -> bool:
    """Whether a mixed-radix sum determines its digits. Each digit is a coefficient, and how many values it takes."""
    reach: float = 0
    for factor, count in sorted(digits, key=lambda digit: digit[0]):
        if factor <= reach:
            return False
        reach += factor * (count - 1) if count else float("inf")
    return True


def footprint(access: Node, structure: CodeStructure) -> Footprint:
    """Analyse a load or a write."""
    shape, around = shape_of(access), dims_around(access, structure)
    told, gathers, owned, exact = set[int](), False, dict[Dim, int](), []
    for axis, coordinate in enumerate(index_of(access)):
        terms: dict[Any, int] = affine(coordinate)
        others = [term for term in terms if isinstance(term, Node) and not is_uniform(term)]
        gathers |= any(node.op == "load" for node in structure.cone(others))
        iotas = {term[1]: factor for term, factor in terms.items() if isinstance(term, tuple) and term[0] == "iota"}
        starts = {term[1]: factor for term, factor in terms.items() if isinstance(term, tuple) and term[0] == "start"}
        within = {k: (abs(factor), shape[k].size) for k, factor in iotas.items()}
        if not any(map(shape_of, others)) and _digits_are_apart(list(within.values())):
            told.update(iotas)
        digits = dict[Any, tuple[int, int | None]](within)
        for dim, factor in starts.items():
            low, high = around[dim]
            count = high.attr - low.attr if low.op == high.op == "const" else None
            own = next((k for k in iotas if shape[k] is dim and iotas[k] == factor), None)
            digits[dim if own is None else own] = abs(factor), count
        if not others and _digits_are_apart(list(digits.values())):
            owned |= dict.fromkeys(starts, axis)
        dims = {shape[k] for k in iotas} | starts.keys()
        dim = next(iter(dims), ir.ONE)
        count = 1 if dim.extent or not dim.site else 2
        whole = len(dims) == 1 and len(terms) == len(iotas) + len(starts) == count and set(terms.values()) == {1}
        exact.append(dim if whole and bool(starts) != bool(dim.extent) else None)
    injective = all(k in told or dim.size == 1 for k, dim in enumerate(shape))
    return Footprint(injective, gathers, owned, tuple(exact))


def runs_once(access: Node, found: Footprint, structure: CodeStructure, apart: Collection[Dim] = ()) -> bool:
    """Whether an access touches each element at most once.

    The pieces of the dims in `apart` are known to be disjoint.
    """
    dims = dims_around(access, structure).keys() - found.owned.keys() - set(apart)
    return found.injective and not dims and all(each.op != "loop" for each in structure.around(access))


def covers(
    access: Node,
    found: Footprint,
    structure: CodeStructure,
    extents: Sequence[Node],
    facts: Facts,
    whole: dict[Dim, Any],
) -> bool:
    """Whether an access that runs once touches every element. `whole` has the bounds of loops that were split."""
    if any(each.op == "if" or control.can_break(each) for each in structure.around(access)):
        return False
    around = dims_around(access, structure) | whole
    for dim, extent in zip(found.exact, extents):
        if dim is None or found.exact.count(dim) > 1:
            return False
        low, high = (None, dim.extent) if dim.extent else around[dim]
        if (low and not control.is_zero(low)) or not facts.same(high, extent):
            return False
    return found.owned.keys() <= set(found.exact)
