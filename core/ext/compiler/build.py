"""Helpers for writing IR at the cursor."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, contextmanager

from ext import dtypes
from ext.compiler.ir import Block, Node, Term, apply, const, cursor, emit, splat
from ext.dtypes import DType
from ext.scopes import scope

__all__ = [
    "apply",
    "assign",
    "bitcast",
    "break_if",
    "cast",
    "const",
    "counting",
    "emit",
    "get",
    "if_",
    "if_else",
    "into",
    "lane",
    "loop",
    "pack",
    "pick",
    "reduce",
    "splat",
    "unsigned",
    "var",
    "where",
]


@scope
def into(block: Block) -> Generator[Block, None, None]:
    """A context in which the cursor is at the end of `block`."""
    outer, trace = getattr(cursor, "block", []), cursor.trace
    cursor.block = block
    try:
        yield block
    finally:
        cursor.block, cursor.trace = outer, trace


def cast(value: Node, dtype: DType) -> Node:
    """Convert by value."""
    return value if value.dtype is dtype else emit("cast", value, dtype=dtype, width=value.width)


def bitcast(value: Node, dtype: DType) -> Node:
    """Read the same bits as another dtype of the same size."""
    return value if value.dtype is dtype else emit("bitcast", value, dtype=dtype, width=value.width)


def unsigned(value: Node) -> Node:
    """The bits of an integer or a float, as an unsigned integer."""
    dtype = dtypes.integer(value.dtype.bits, signed=False)
    return cast(value, dtype) if value.dtype.is_integer else bitcast(value, dtype)


def where(condition: Node, a: Term, b: Term) -> Node:
    """Choose lane by lane. One of `a` and `b` may be a Python number."""
    nodes = [term for term in (a, b) if isinstance(term, Node)]
    dtype, width = nodes[0].dtype, max(node.width for node in (condition, *nodes))
    args = (splat(term if isinstance(term, Node) else const(term, dtype), width) for term in (condition, a, b))
    return emit("select", *args, dtype=dtype, width=width)


def pack(lanes: Sequence[Node]) -> Node:
    """A vector of scalars. A single scalar is returned unchanged."""
    return lanes[0] if len(lanes) == 1 else emit("pack", *lanes, dtype=lanes[0].dtype, width=len(lanes))


def lane(value: Node, position: int) -> Node:
    """One lane of a vector. A scalar counts as the same value in every lane."""
    if value.width == 1:
        return value
    if value.op == "const":
        return Node("const", value.dtype, attr=value.attr)
    if value.op in ("pack", "splat"):
        return value.args[position if value.op == "pack" else 0]
    if value.op == "pick":
        return lane(value.args[0], value.attr[position])
    return emit("extract", value, dtype=value.dtype, attr=position)


def pick(value: Node, positions: Iterable[int]) -> Node:
    """A vector of some of a vector's lanes, in any order. A scalar counts as the same value in every lane."""
    chosen = tuple(positions)
    if chosen == tuple(range(value.width)):
        return value
    if value.width == 1 or value.op in ("const", "splat") or len(set(chosen)) == 1:
        return splat(lane(value, chosen[0]), len(chosen))
    if value.op == "pack":
        return pack([value.args[position] for position in chosen])
    if value.op == "pick":
        return pick(value.args[0], (value.attr[position] for position in chosen))
    return emit("pick", value, dtype=value.dtype, width=len(chosen), attr=chosen)


def reduce(op: str, value: Node) -> Node:
    """Combine a vector's lanes with one of `opcodes.REDUCTIONS`."""
    return value if value.width == 1 else emit("reduce", value, dtype=value.dtype, attr=op)


def var(initial: Node) -> Node:
    """Declare a variable that starts at `initial`."""
    variable = emit("var", dtype=initial.dtype, width=initial.width)
    assign(variable, initial)
    return variable


def get(variable: Node) -> Node:
    """The variable's current value."""
    return emit("get", variable, dtype=variable.dtype, width=variable.width)


def assign(variable: Node, value: Term) -> None:
    """Give the variable a new value."""
    node = value if isinstance(value, Node) else const(value, variable.dtype)
    emit("set", variable, splat(node, variable.width))


def if_else(condition: Node) -> tuple[AbstractContextManager[Block], AbstractContextManager[Block]]:
    """Emit a branch on a scalar, and return a context for each side."""
    then, otherwise = emit("if", condition, blocks=([], [])).blocks
    return into(then), into(otherwise)


def if_(condition: Node) -> AbstractContextManager[Block]:
    """A context whose instructions run only where the scalar `condition` holds."""
    return if_else(condition)[0]


def loop() -> AbstractContextManager[Block]:
    """A context whose instructions repeat until a break."""
    return into(emit("loop", blocks=([],)).blocks[0])


def break_if(condition: Node) -> None:
    """Leave the innermost loop where the scalar `condition` holds."""
    with if_(condition):
        emit("break")


@contextmanager
def counting(stop: Node | int, step: int = 1, start: Node | None = None) -> Generator[Node, None, None]:
    """A context that loops, with a counter that goes up from `start` while it is below `stop`."""
    dtype = next((each.dtype for each in (stop, start) if isinstance(each, Node)), dtypes.int32)
    counter = var(start or const(0, dtype))
    with loop():
        position = get(counter)
        break_if(position >= stop)
        yield position
        assign(counter, position + step)
