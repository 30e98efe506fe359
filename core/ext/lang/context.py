"""The state of the specialisation that this thread is compiling."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from ext.compiler import Node, Properties
from ext.compiler.alignment import Multiples
from ext.compiler.build import into
from ext.compiler.ir import Block, cursor
from ext.dtypes import DType
from ext.errors import CompileError
from ext.lang.guards import Guards

MAX_STEPS = 500_000  # statements and expressions, counted after unrolling and inlining
MAX_UNROLL = 4096
MAX_CALL_DEPTH = 32


@attrs.define
class Context:
    """`real` is the dtype in which weakly typed floats are held. With no `rank`, there is no launch to ask about."""

    properties: Properties
    index: DType
    real: DType
    rank: int = 0
    group: tuple[int, ...] | None = None
    extents: tuple[Node, ...] = ()
    checked: bool = True
    guards: Guards = attrs.Factory(Guards)
    steps: int = 0
    #: Tells which power of two divides an integer.
    multiple: Multiples = attrs.Factory(Multiples)
    #: The float behind each `int(x)`. Python's int has no width, so one that is converted again starts from there.
    truncated: dict[Node, Node] = attrs.Factory(dict)
    #: Whether a float was cast to float32 by name.
    asked_for_float32: bool = False


_active = threading.local()


def current() -> Context:
    """The context in force."""
    context: Context | None = getattr(_active, "context", None)
    if context is None:
        raise CompileError("this function only works inside a kernel; run the kernel with .launch(...)")
    return context


@contextmanager
def compiling(context: Context) -> Iterator[Block]:
    """Compile into a new block under `context`."""
    outer = getattr(_active, "context", None)
    _active.context = context
    try:
        with into([]) as body:
            yield body
    finally:
        _active.context = outer


def error(message: str) -> CompileError:
    """A `CompileError` at the line that is being compiled."""
    return CompileError(message, cursor.trace)
