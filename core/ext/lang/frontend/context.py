"""The state of the specialisation that this thread is compiling."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol

import attrs

from ext.compiler import Node, Properties
from ext.compiler.alignment import Multiples
from ext.compiler.build import into
from ext.compiler.ir import Block, cursor
from ext.dtypes import DType
from ext.errors import CompileError
from ext.lang.frontend.guards import Guards
from ext.scopes import scope

MAX_STEPS = 500_000  # statements and expressions, counted after unrolling and inlining
MAX_UNROLL = 4096
MAX_CALL_DEPTH = 32


class BlockSemantics(Protocol):
    """What gives a block kernel's loops and calls their meaning."""

    def counting(self, count: Node, item: Callable[[Node], Any]) -> Any:
        """The `Iteration` for a range with `count` items."""

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[..., Any]) -> Any:
        """Make a call. `proceed` takes the same three, and makes it as a kernel of threads would."""


class NeedsNumber(CompileError):
    """Many numbers stand where Python takes one."""


@attrs.define
class Context:
    """`real` is the dtype in which weakly typed floats are held. With no `rank`, there is no launch to ask about."""

    #: What values need of the layers above them: calling a function, and arithmetic on complex numbers.
    call: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
    on_complex: Callable[..., Any]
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
    #: What a library keeps for the length of one kernel.
    kept: dict[object, Any] = attrs.Factory(dict)
    #: Set in a block kernel, with the file and the end of the latest call in its source.
    level: BlockSemantics | None = None
    site: tuple[str, int | None, int | None] | None = None


_active = threading.local()


def current() -> Context:
    """The context in force."""
    context: Context | None = getattr(_active, "context", None)
    if context is None:
        raise CompileError("this function only works inside a kernel; run the kernel with .launch(...)")
    return context


@scope
def compiling(context: Context) -> Generator[Block, None, None]:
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


def needs_number(message: str) -> NeedsNumber:
    """The same, as a `NeedsNumber`."""
    return NeedsNumber(message, cursor.trace)
