"""Keeps float arithmetic in the order that was written. WGSL lets a driver reassociate, and has no way to forbid it.

A driver can only regroup two operations if it sees that one feeds the other, so a rounded result passes through
`opaque`, one integer instruction, on its way to the next. Three forms go without, and matmuls and polynomials are
made of them:

- A product that only one sum uses. The two become an fma.
- An fma's addend that is itself an fma or a product, if no factor occurs twice in that chain: nothing cancels or
  factors out.
- `(x + constant) * y`, where y is known only at run time: distributing would add an instruction.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import attrs

from ext.compiler import Kernel, Node, opcodes, walk
from ext.compiler.build import apply
from ext.compiler.ir import Block, runs_once
from ext.compiler.rewrite import DONE, Rewriter
from ext_backend_wgpu.floats import opaque, without_sign

_ROUNDING = frozenset({"add", "sub", "mul", "div", "fma", "sqrt"})
_SENSITIVE = _ROUNDING | opcodes.COMPARISONS | {"exp", "exp2"}
# A driver sees through these to their operands.
_TRANSPARENT = frozenset({"neg", "abs", "select", "min", "max", "bitcast"})
_READS = frozenset({"read", "read_words"})


def keep_order(kernel: Kernel) -> Kernel:
    """Rewrite a lowered kernel so that no driver can reassociate its floats."""
    return _Order(kernel).kernel(kernel)


class _Inputs:
    """What each value depends on, as far as a driver can tell."""

    def __init__(self, kernel: Kernel) -> None:
        #: The values that depend on memory or on a parameter, and so never fold to a constant.
        self.unknown: set[Node] = set(kernel.scalars)
        #: How many loops surround each instruction, and the innermost of them in which its value may change.
        self.depth: dict[Node, int] = {}
        self.changes: Counter[Node] = Counter()
        self._scan(kernel.body, [])

    def _scan(self, block: Block, assigned: list[set[Node]]) -> None:
        for node in block:
            self.depth[node] = len(assigned)
            subject = node.args[0] if node.op == "set" else node
            if not self.unknown.isdisjoint(node.args) or (node.op in _READS and node.args[0].op != "local"):
                self.unknown.add(subject)
            changes = [self.changes[each] for each in node.args]
            if node.op == "get":
                first = self.depth[node.args[0]]
                changes += [n + 1 for n in range(first, len(assigned)) if node.args[0] in assigned[n]]
            self.changes[subject] = max(changes, default=0)
            for inner in node.blocks:
                repeats = node.op == "loop" and not runs_once(node)
                written = [{each.args[0] for each in walk(inner) if each.op == "set"}] if repeats else []
                self._scan(inner, assigned + written)
            if node.op in _READS and node.args[0].attr != "read":
                self.changes[node] = len(assigned)


class _MultiplyAdd(NamedTuple):
    """`a * b + addend`, where either term may be negated."""

    a: Node
    b: Node
    addend: Node
    negate_product: bool = False
    negate_addend: bool = False


@attrs.define
class _Chain:
    """A sum of products, each added straight to the ones before."""

    factors: set[Hashable] = attrs.Factory(set)
    #: The loop depth of the outermost variable that carries it.
    depth: float = float("inf")


class _Order(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        nodes = list(walk(kernel.body))
        uses = Counter(arg for node in nodes for arg in node.args)
        self._inputs = _Inputs(kernel)
        self._links: dict[Node, _MultiplyAdd] = {}
        self._fused: set[Node] = set()
        for node in nodes:
            self._find_link(node, uses)
        self._chains = {
            node.args[0]: _Chain(depth=self._inputs.depth[node.args[0]])
            for node in nodes
            if node.op == "set" and node.args[1] in self._links
        }
        #: The values in which a driver can see a rounded result. An accumulator holds one.
        self._exposed = set(self._chains)
        # A driver may forward a store to a later load.
        reread = {node.args[0] for node in nodes if node.op in _READS}
        self._stores = {node for node in nodes if node.op in ("write", "write_words") and node.args[0] in reread}
        self._stores |= {node.args[3] for node in self._stores if node.args[3].op == "pack"}

    def _find_link(self, node: Node, uses: Counter[Node]) -> None:
        if node.op == "fma":
            self._links[node] = _MultiplyAdd(node.args[0], node.args[1], node.args[2])
        elif node.op in ("add", "sub") and node.dtype.is_float:
            for side in (1, 0):
                product, minus = node.args[side], node.op == "sub"
                if product.op == "mul" and uses[product] == 1:
                    a, b = product.args
                    self._links[node] = _MultiplyAdd(a, b, node.args[1 - side], minus and side == 1, minus and not side)
                    self._fused.add(product)
                    return

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        op = old.op
        on_floats = op in _SENSITIVE and old.args[0].dtype.is_float
        if (on_floats and op in _ROUNDING) or (op in (*_TRANSPARENT, "get") and not self._exposed.isdisjoint(old.args)):
            self._exposed.add(old)
        if old in self._fused:
            return DONE
        if old in self._links:
            return self._multiply_add(old, self._links[old])
        if on_floats and op == "mul":
            self._chains[old] = _Chain(set(map(_identity, old.args)))
            return apply(op, *self._factors(old.args[0], old.args[1], None))
        if op == "set" and old.args[1] in self._links:
            variable, chain = self._chains[old.args[0]], self._chains[old.args[1]]
            variable.factors |= chain.factors
            return None
        if op == "set":
            return self.copy(old, [args[0], self._hidden(old.args[1])])
        if on_floats or old in self._stores:
            hidden = {arg: self._hidden(arg) for arg in dict.fromkeys(old.args)}
            return self.copy(old, [hidden[arg] for arg in old.args])
        return None

    def _hidden(self, old: Node) -> Node:
        return opaque(self.value(old)) if old in self._exposed else self.value(old)

    def _factors(self, a: Node, b: Node, addend: Node | None) -> list[Node]:
        def factor(own: Node, other: Node) -> Node:
            terms = (self._links[own].addend,) if own in self._links else own.args if own.op in ("add", "sub") else ()
            constants = {_identity(term) for term in terms if term.op == "const"}
            # (x + 1) * y is one fma, and (x - c) * y + c is an interpolation, which drivers have other formulas for.
            kept = constants - {1, addend and _identity(addend)} and other in self._inputs.unknown and other is not own
            return self.value(own) if kept else self._hidden(own)

        return [factor(a, b), factor(b, a)]

    def _multiply_add(self, old: Node, link: _MultiplyAdd) -> Node:
        previous = without_sign(link.addend)
        chain = self._chains.get(previous.args[0] if previous.op == "get" else previous)
        factors, depth = {_identity(link.a), _identity(link.b)}, self._inputs.depth[old]
        # Unrolling a loop repeats a factor that does not change in it.
        invariant = min(self._inputs.changes[link.a], self._inputs.changes[link.b]) < depth
        if chain and chain.factors.isdisjoint(factors) and not (invariant and chain.depth < depth):
            addend = self.value(link.addend)
        else:
            addend, chain = self._hidden(link.addend), _Chain()
        chain.factors |= factors
        self._chains[old] = chain
        a, b = self._factors(link.a, link.b, link.addend)
        return apply("fma", -a if link.negate_product else a, b, -addend if link.negate_addend else addend)


def _identity(factor: Node) -> Hashable:
    """Equal for factors that a driver knows to be equal but for their signs."""
    factor = without_sign(factor)
    if factor.op == "const":
        magnitude: float = abs(factor.attr)
        return magnitude
    return factor.args[0] if factor.op == "get" else factor
