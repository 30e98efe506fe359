"""Normalises control flow for reverse mode, and analyses what a loop does with its variables."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Access, Dim, shape_of
from ext.compiler.build import assign, break_if, const, emit, get, into
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.ir import Block, Node, cursor, runs_once, walk

LOOPS = ("loop", "for")


class Copier(dict[Any, Any]):
    """Maps old values, variables, dims and memories to new ones, and copies instructions through that map."""

    def __missing__(self, old: Any) -> Any:
        if isinstance(old, Node) and old.op == "view" and old.args[0] in self:
            return Node("view", old.dtype, args=(self[old.args[0]], *old.args[1:]), attr=old.attr)
        return old

    def shape(self, old: Node) -> ir.Shape:
        """An old value's shape, in the new dims."""
        return tuple(self[dim] for dim in shape_of(old))

    def like(self, old: Node, op: str, *args: Node, dtype: dtypes.DType | None = None, attr: Any = None) -> Node:
        """Emit an instruction with the shape and the width of an old one."""
        node = ir.emit(op, *args, dtype=dtype or old.dtype, shape=self.shape(old), attr=attr)
        node.width = old.width
        return node

    def head(self, old: Node) -> Node:
        """Copy an instruction, with empty blocks. A loop gets new dims."""
        attr, cursor.trace = old.attr, old.trace
        if old.op in ("for", "grid"):
            self.update({dim: attrs.evolve(dim) for dim in (attr if old.op == "grid" else [attr])})
        if isinstance(attr, Dim) or old.op == "grid":
            attr = tuple(self[dim] for dim in attr) if old.op == "grid" else self[attr]
        elif isinstance(attr, Access) and attr.view in self:
            attr = Access(self[attr.view], attr.detail)
        self[old] = node = self.like(old, old.op, *(self[arg] for arg in old.args), attr=attr)
        node.blocks = tuple([] for _ in old.blocks)
        return node

    def emit(self, nodes: Iterable[Node]) -> None:
        """Copy instructions, with their blocks."""
        for old in nodes:
            if old.op in ("constant", "given"):
                self[old] = self[old.args[0]]
                continue
            for source, target in zip(old.blocks, self.head(old).blocks):
                with into(target):
                    self.emit(source)


def read(variable: Node, *position: Node) -> Node:
    """Emit a `get` of a scalar or tile variable."""
    return Copier().like(variable, "get", variable, *position)


def write(variable: Node, value: Node, *position: Node) -> None:
    """Emit a `set` of a scalar or tile variable."""
    shape = shape_of(variable)
    ir.emit("set", variable, ir.filled(value, shape), *position, shape=shape)


def replace(block: Block, changes: dict[Node, Node]) -> None:
    """Replace all uses of some values."""
    for node in walk(block):
        node.args = tuple(changes.get(arg, arg) for arg in node.args)


def _leaves(block: Block) -> bool:
    return any(node.op == "break" or (node.op == "if" and any(map(_leaves, node.blocks))) for node in block)


def can_break(loop: Node) -> bool:
    """Whether a loop holds a `break` of its own."""
    return _leaves(loop.blocks[0])


def without_breaks(block: Block, left: Node | None = None) -> Block:
    """Equivalent code with no run-once loops, in which a loop can break only in its last instruction."""
    with into([]) as result:
        for position, node in enumerate(block):
            cursor.trace = node.trace
            if node.op == "break":
                assert left
                assign(left, True)
                break
            if node.op == "if" and _leaves([node]):
                assert left
                sides, rest = list(node.blocks), block[position + 1 :]
                stays = next((k for k in (0, 1) if not _leaves(sides[k]) and _ends_in_break(sides[1 - k])), None)
                if stays is not None:
                    sides[stays], rest = sides[stays] + rest, []
                emit("if", *node.args, blocks=tuple(without_breaks(side, left) for side in sides))
                if rest:
                    emit("if", get(left), blocks=([], without_breaks(rest, left)))
                break
            if node.op in LOOPS and can_break(node):
                once = node.op == "loop" and runs_once(node)
                with into([]) as body:
                    flag = emit("var", dtype=dtypes.bool)
                    body += without_breaks(node.blocks[0], flag)
                    if not once:
                        break_if(get(flag))
                node.blocks = (body,)
                result += body if once else [node]
            else:
                node.blocks = tuple(map(without_breaks, node.blocks))
                result.append(node)
    return result


def _ends_in_break(block: Block) -> bool:
    return bool(block) and block[-1].op == "break"


def outer_variables(loop: Node, ops: tuple[str, ...] = ("get", "set")) -> list[Node]:
    """The variables from before a loop that it reads or sets."""
    nodes = list(walk(loop.blocks[0]))
    own = set(nodes)
    return list(dict.fromkeys(node.args[0] for node in nodes if node.op in ops and node.args[0] not in own))


def invariant_cone(value: Node, loop: Node, structure: CodeStructure) -> Block | None:
    """The part of a loop that computes a loop-invariant value; None if the value may vary."""
    cone = structure.cone([value], lambda node: structure.within(node, loop))
    return cone if all(node.op in opcodes.PURE for node in cone) else None


def counters_of(loop: Node, structure: CodeStructure) -> dict[Node, tuple[str, Node, Block]]:
    """A loop's induction variables. For each: "add" or "sub", the step, and the code that computes the step."""
    found, body = {}, loop.blocks[0]
    for variable in outer_variables(loop, ("set",)):
        first, *others = (use for use in structure.users[variable] if use.op == "set" and structure.within(use, loop))
        value = first.args[1]
        if others or first not in body or value.op not in ("add", "sub") or not value.dtype.is_integer:
            continue
        for own, step in (value.args, value.args[::-1])[: 1 + (value.op == "add")]:
            cone = invariant_cone(step, loop, structure)
            if own.op == "get" and own.args == (variable,) and own in body and cone is not None:
                found[variable] = value.op, step, cone
    return {variable: how for variable, how in found.items() if variable.width == 1 and not shape_of(variable)}


def additions_to(variable: Node, loop: Node, structure: CodeStructure) -> list[list[Node]] | None:
    """Each chain from a `get` through additions to a `set`, if a loop does nothing else with a variable."""
    uses = [use for use in structure.users[variable] if structure.within(use, loop)]
    chains = []
    for first, last in zip(uses[::2], uses[1::2]):
        chain = [first]
        while chain[-1] is not last:
            users = structure.users[chain[-1]]
            if len(users) != 1 or structure.block_of(users[0]) is not structure.block_of(first):
                return None
            if not (users[0] is last or users[0].op == "add" or (users[0].op, users[0].args[0]) == ("sub", chain[-1])):
                return None
            chain.append(users[0])
        if (first.op, last.op) != ("get", "set"):
            return None
        chains.append(chain)
    return None if len(uses) % 2 or variable.attr is not None else chains


def accumulations(loop: Node, structure: CodeStructure) -> list[list[Node]] | None:
    """The accumulation chains of a `for` that carries nothing but sums, and so may run in any order."""
    if loop.op != "for" or can_break(loop):
        return None
    found = [additions_to(variable, loop, structure) for variable in outer_variables(loop, ("set",))]
    return None if None in found else [chain for chains in found for chain in chains or ()]


def terms_of(chain: list[Node]) -> Iterator[Node]:
    """What a chain adds to its variable."""
    return (arg for before, link in itertools.pairwise(chain[:-1]) for arg in link.args if arg is not before)


def is_zero(node: Node) -> bool:
    """Whether a value is the constant 0, in every element."""
    while node.op in ("arrange", "splat", "cast"):
        node = node.args[0]
    return node.op == "const" and node.attr == 0


def forward_variables(block: Block) -> Block:
    """In place, replace each `get` whose value is known with that value, and remove additions of zero."""
    new: dict[Node, Node] = {}

    def visit(nodes: Block, known: dict[Node, Node | None]) -> None:
        with into([]) as result:
            for node in nodes:
                node.args, cursor.trace = tuple(new.get(arg, arg) for arg in node.args), node.trace
                if node.blocks:
                    changed = {each.args[0] for each in walk([node]) if each.op == "set"}
                    kept = {variable: value for variable, value in known.items() if variable not in changed}
                    for inner in node.blocks:
                        visit(inner, dict(known if node.op == "if" else kept))
                    known = kept
                elif node.op == "var" and node.attr is None:
                    known[node] = None
                elif node.op == "set" and node.args[0].attr is None:
                    known[node.args[0]] = node.args[1]
                elif node.op == "get" and node.args[0] in known:
                    value = known[node.args[0]] or const(0, node.dtype, node.width)
                    new[node] = ir.filled(value, shape_of(node))
                    continue
                elif node.op == "get" and node.args[0].attr is None:
                    known[node.args[0]] = node
                elif node.op == "add" and any(map(is_zero, node.args)):
                    new[node] = ir.filled(node.args[is_zero(node.args[0])], shape_of(node))
                    continue
                result.append(node)
        nodes[:] = result

    visit(block, {})
    return block


def with_zeros(block: Block) -> Block:
    """In place, initialise each tile variable before its first read, as lowering requires."""
    structure = CodeStructure(block)
    for node in structure.nodes:
        if node.op == "var" and shape_of(node) and node.attr is None and structure.users[node]:
            first, own = structure.users[node][0], structure.block_of(node)
            if first.op != "set" or structure.block_of(first) is not own:
                with into([]) as code:
                    cursor.trace = node.trace
                    write(node, const(0, node.dtype))
                own[own.index(node) + 1 : own.index(node) + 1] = code
    return block
