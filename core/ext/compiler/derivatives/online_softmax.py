"""Finds the row maxima that only stabilise a softmax, and so need no derivative.

A row's maximum is a constant if shifting it, at all its uses, changes nothing that the kernel writes. For a running
maximum, each sum that is rescaled with it equals the plain sum of its terms at the final maximum. That form is the one
differentiated, and its iterations are independent. So an online softmax gets the backward pass of flash attention.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Dim, shape_of
from ext.compiler.build import apply, cast, const, into, where
from ext.compiler.derivatives import control, pieces
from ext.compiler.derivatives.control import Copier, read, write
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.partials import elementwise
from ext.compiler.derivatives.scratch import emitted
from ext.compiler.derivatives.tangents import plain_kind
from ext.compiler.ir import Block, Node, cursor, walk


class _Change(NamedTuple):
    """Under a shift d, a value becomes `x + k d` ("add") or `x exp(k d)` ("mul"), or does anything else ("other").

    k is a number times powers of scalars. A value that does not change has None in place of this.
    """

    kind: str
    number: float = 1
    powers: frozenset[tuple[Node, int]] = frozenset()


Law: TypeAlias = _Change | None
_SHIFT, _OTHER = _Change("add"), _Change("other")
_LOGARITHMS = {"exp": 1, "log": 1, "exp2": math.log(2), "log2": 1 / math.log(2)}


def _constant(node: Node) -> float | None:
    while node.op in ("arrange", "cast"):
        node = node.args[0]
    return node.attr if node.op == "const" else None


def _combined(kind: str, a: Law, b: Law, sign: int = 1) -> Law:
    """The change whose k is that of `a`, plus or minus that of `b`."""
    if any(law and law.kind != kind for law in (a, b)) or (a and b and a.powers != b.powers):
        return _OTHER
    if not b:
        return a
    number = (a.number if a else 0) + sign * b.number
    return None if abs(number) < 1e-6 * abs(b.number) else b._replace(number=number)


def _is_same(a: Law, b: Law) -> bool:
    return a == b or (a is not None and _combined(a.kind, a, b, -1) is None)


def _is_neutral(node: Node, law: Law) -> bool:
    """Whether a constant keeps its value under a change."""
    value = _constant(node)
    return law is not None and value is not None and abs(value) == {"add": math.inf, "mul": 0}.get(law.kind)


def _common(nodes: Sequence[Node], laws: Sequence[Law]) -> Law:
    law = next(filter(None, laws), None)
    return law if all(_is_same(law, own) or _is_neutral(node, law) for node, own in zip(nodes, laws)) else _OTHER


def _product(nodes: Sequence[Node], laws: Sequence[Law], sign: int = 1) -> Law:
    for side in (0, 1) if sign > 0 else (0,):
        law, factor = laws[side], nodes[1 - side]
        if law and law.kind == "add" and not laws[1 - side] and pieces.is_uniform(factor):
            if factor.op == "const":
                return law._replace(number=law.number * factor.attr**sign) if factor.attr else _OTHER
            powers = Counter(dict(law.powers))
            powers[factor] += sign
            return law._replace(powers=frozenset((node, power) for node, power in powers.items() if power))
    return _combined("mul", *laws, sign)  # type: ignore[call-arg, arg-type]


def _sum(nodes: Sequence[Node], laws: Sequence[Law], sign: int = 1) -> Law:
    scales = any(law and law.kind == "mul" for law in laws)
    return _common(nodes, laws) if scales else _combined("add", laws[0], laws[1], sign)


def _rare_outcome(test: Node, laws: Mapping[Node, Law]) -> bool | None:
    """A test's outcome for a fully masked row, whose maximum is -inf and whose sum is 0. None for any other test."""
    while test.op == "arrange":
        test = test.args[0]
    for side in (0, 1) if test.op in opcodes.COMPARISONS else ():
        law, limit = laws.get(test.args[1 - side]), test.args[side]
        if _is_neutral(limit, law) and test.op in ("eq", "ne"):
            return test.op == "eq"
        if _is_neutral(limit, law) and _constant(limit) == -math.inf and test.op == ("lt", "le")[side]:
            return test.op == "le"
    return None


def _law_of(node: Node, known: Mapping[Node, Law], rows: set[Dim]) -> Law:
    op, args = node.op, node.args
    laws = [known.get(arg) for arg in args]
    if op in ("given", "constant") or not any(laws):
        return laws[1] if op == "given" else None
    law, shape = laws[0], shape_of(node)
    across = shape[node.attr.axis] if op == "scan" else pieces.summed_dim(node)
    if _OTHER in laws or across in rows or any(shape.count(dim) > 1 for dim in rows):
        return _OTHER
    if op in ("arrange", "result", "get") or (op == "cast" and node.dtype.is_float):
        return law
    if op in ("add", "sub", "neg"):
        pair = (args, laws) if op != "neg" else ((const(0, node.dtype), *args), (None, law))
        return _sum(pair[0], pair[1], 1 if op == "add" else -1)
    if op in ("mul", "div", "fma"):
        product = _product(args[:2], laws[:2], -1 if op == "div" else 1)
        return _sum((node, args[2]), (product, laws[2])) if op == "fma" else product
    if op == "dot":
        return _combined("mul", laws[0], laws[1])
    if op in _LOGARITHMS and law and law.kind == ("add" if "exp" in op else "mul"):
        return _Change("mul" if "exp" in op else "add", law.number * _LOGARITHMS[op], law.powers)
    if op in ("min", "max"):
        return _common(args, laws)
    if op in opcodes.COMPARISONS:
        return _OTHER if _common(args, laws) == _OTHER else None
    if op == "select" and not law:
        rare = _rare_outcome(args[0], known)
        if rare is not None and _constant(args[2 - rare]) is not None:
            return laws[1 + rare]
        return _common(args[1:], laws[1:])
    if op in ir.FOLDS and law and (kind := plain_kind(node.attr)):
        return law if kind != "add" or law.kind == "mul" else _OTHER
    return _OTHER


def _laws(nodes: Sequence[Node], seeds: Mapping[Node, Law], rows: set[Dim]) -> dict[Node, Law] | None:
    """How each value changes when the seeds shift; None if a write or a condition would change."""
    known, sets = dict(seeds), [node for node in nodes if node.op == "set"]
    for _ in range(8):
        before = dict(known)
        for node in nodes:
            if node not in seeds and node.op not in ("set", "var"):
                known[node] = _law_of(node, known, rows)
        for node in sets:
            if node.args[0] not in seeds:
                known[node.args[0]] = known.get(node.args[0]) or known.get(node.args[1])
        if known == before:
            break
    else:
        return None
    for node in sets:
        law = known.get(node.args[0])
        if node.args[0] not in seeds and _common([node, node.args[1]], [law, known.get(node.args[1])]) != law:
            known[node.args[0]] = _OTHER
            return _laws(nodes, {**seeds, node.args[0]: _OTHER}, rows)
    decisive = (node for node in nodes if node.blocks or node.op in ir.ACCESSES)
    return None if any(known.get(arg) for node in decisive for arg in node.args) else known


def _rows_of(row_max: Node) -> set[Dim]:
    return set(shape_of(row_max)) - {ir.ONE}


def without_stabilisers(block: Block) -> set[Node]:
    """Rewrite a block in place. Returns the instructions that now give values only, and no derivatives."""
    spent: set[Node] = set()
    for node in reversed(list(walk(block))):
        is_maximum = node.op == "result" and node.args[0].op == "reduce" and plain_kind(node.args[0].attr) == "max"
        if (
            not (is_maximum or node.op == "var")
            or not node.dtype.is_float
            or len(_rows_of(node)) < len(shape_of(node)) - shape_of(node).count(ir.ONE)
        ):
            continue
        structure = CodeStructure(block)
        if node.op == "var":
            spent.update(_unfuse(node, structure))
        elif node not in spent and _laws(structure.nodes, {node: _SHIFT}, _rows_of(node)) is not None:
            with into([]) as marks:
                changes = {node: Copier().like(node, "constant", node)}
            control.replace(block, changes)
            _insert_after(node, marks, structure)
    return spent


def _insert_after(node: Node, code: Block, structure: CodeStructure) -> None:
    block = structure.block_of(node)
    block[block.index(node) + 1 : block.index(node) + 1] = code


def _unfuse(row_max: Node, structure: CodeStructure) -> Iterable[Node]:
    """If a variable is a running maximum, differentiate a copy of its loop in which the maximum is already final."""
    block, sets = structure.block_of(row_max), [use for use in structure.users[row_max] if use.op == "set"]
    if len(sets) != 2 or sets[1].args[1].op != "max" or sets[1] in block:
        return ()
    loop = next(each for each in structure.around(sets[1]) if each in block)
    inside, step = list(walk([loop])), structure.block_of(sets[1])
    if loop.op != "for" or any(node.op in (*ir.WRITES, "break") for node in inside):
        return ()
    carried, own, entries, gets, updates = control.outer_variables(loop, ("set",)), set(inside), {}, {}, {}
    for variable in carried:
        first, *uses = structure.users[variable]
        within = [use for use in uses if use in own]
        later = [use for use in uses if use not in own]
        if (
            variable not in block
            or first not in block
            or first.op != "set"
            or [use.op for use in within] != ["get", "set"]
        ):
            return ()
        if any(use not in step for use in within) or any(
            use.op == "set" or structure.position[use] < structure.position[loop] for use in later
        ):
            return ()
        entries[variable], gets[variable], updates[variable] = first.args[1], within[0], within[1].args[1]
    rows, new, sums = _rows_of(row_max), updates[row_max], [each for each in carried if each is not row_max]
    fixed: dict[Node, Law] = dict.fromkeys(carried)
    by_new = _laws(inside, fixed | {new: _SHIFT}, rows)
    if by_new is None or any(
        (by_new[updates[each]] or _Change("mul")).kind != "mul" for each in sums if updates[each] in by_new
    ):
        return ()
    scales = {each: by_new.get(updates[each]) for each in sums}
    by_old = _laws(inside, fixed | scales | {row_max: _SHIFT, new: None}, rows)
    if by_old is None or any(by_old.get(updates[each]) for each in sums):
        return ()
    after = structure.nodes[structure.position[inside[-1]] + 1 :]
    if _laws(after, scales | {row_max: _SHIFT}, rows) is None:
        return ()

    with into([]) as code:
        cursor.trace = loop.trace
        finals = {each: read(each) for each in carried}
        still, finals = _normalised(row_max, finals, scales)
        copy = Copier({each: Copier().like(each, "var") for each in carried})
        for each in sums:
            start = elementwise(Node.__sub__, still, entries[row_max])
            write(copy[each], _rescaled(entries[each], start, scales[each]))
        copy.emit([loop])
        control.replace([copy[loop]], {copy[gets[row_max]]: still, copy[new]: still})
        _fold_rescaling(list(map(copy.__getitem__, step)), still)
        results = {each: copy.like(each, "given", finals[each], read(copy[each])) for each in sums} | {row_max: still}
    control.replace(block, {use: results[each] for each in carried for use in structure.users[each] if use in after})
    _insert_after(loop, code, structure)
    return inside


def _rate(law: _Change, like: Node) -> Node:
    rate = const(law.number, like.dtype)
    for factor, power in sorted(law.powers, key=lambda pair: pair[1]):
        for _ in range(abs(power)):
            rate = apply("mul" if power > 0 else "div", rate, cast(emitted(factor), like.dtype))
    return rate


def _rescaled(value: Node, shift: Node, law: Law) -> Node:
    """A sum, rescaled for a new maximum."""
    if law is None or control.is_zero(value):
        return value
    factor = elementwise(lambda by, rate: cast(apply("exp", by * rate), value.dtype), shift, _rate(law, shift))
    own, shape = shape_of(factor), shape_of(value)
    if own:
        factor = ir.arrange(
            factor, [own.index(dim) if dim in own and dim is not ir.ONE else None for dim in shape], shape
        )
    return elementwise(Node.__mul__, value, factor)


def _normalised(row_max: Node, finals: dict[Node, Node], scales: Mapping[Node, Law]) -> tuple[Node, dict[Node, Node]]:
    """A finite maximum, and the sums at that maximum. Where possible it is the logsumexp, so the weights sum to 1."""
    base = moved = elementwise(lambda own: where(own.eq(-math.inf), 0, own), finals[row_max])
    for total, law in scales.items():
        if law and shape_of(total) == shape_of(row_max) and total.dtype is row_max.dtype:

            def logsumexp(own: Node, size: Node, rate: Node) -> Node:
                found = own - apply("log", size) / rate
                return where((size > 1) & (abs(found) < math.inf), found, own)

            moved = elementwise(logsumexp, base, finals[total], _rate(law, row_max))
            break
    shift = elementwise(Node.__sub__, moved, base)
    return Copier().like(row_max, "constant", moved), {
        each: _rescaled(finals[each], shift, scales[each]) for each in scales
    }


def _fold_rescaling(step: Block, still: Node) -> None:
    """Drop the factors exp(final - final), and the guards against a maximum of -inf."""
    same: dict[Node, Node] = {}
    seen: dict[object, Node] = {}
    values: dict[Node, float] = {}
    for node in step:
        node.args = args = tuple(same.get(arg, arg) for arg in node.args)
        known = [values.get(arg, _constant(arg)) for arg in args]
        if node.op == "select" and (rare := _rare_outcome(args[0], {still: _SHIFT})) is not None:
            same[node] = args[1 + rare] if shape_of(args[1 + rare]) == shape_of(node) else node
        elif node.op == "sub" and args[0] is args[1]:
            values[node] = 0
        elif node.op in ("exp", "exp2") and known[0] == 0:
            values[node] = 1
        elif args and args[0] in values and (node.op in ("arrange", "cast") or (node.op == "div" and known[0] == 0)):
            values[node] = values[args[0]]
        elif node.op == "mul" and 0 in known and pieces.is_uniform(args[1 - known.index(0)]):
            values[node] = 0
        elif node.op == "mul" and 1 in known and shape_of(other := args[1 - known.index(1)]) == shape_of(node):
            same[node] = other
        elif node.op in ir.PURE:
            key = (
                node.op,
                node.dtype,
                node.attr,
                shape_of(node),
                *(arg.attr if arg.op == "const" else arg for arg in args),
            )
            same[node] = seen.setdefault(key, node)
