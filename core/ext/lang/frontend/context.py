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
    """Defines the meaning of loops and calls in a block kernel."""

    def counting(self, count: Node, item: Callable[[Node], Any]) -> Any:
        """The `Iteration` for a range with `count` items."""

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[..., Any]) -> Any:
        """Compile a call. `proceed` takes the same arguments, and compiles it as in a thread kernel."""


class NeedsNumber(CompileError):
    """A tile was used where Python needs one number."""


@attrs.define
class Context:
    """`real` is the dtype of weakly typed floats.

    `rank` is None where there is no launch, as in an elementwise function.
    """

    #: Callbacks into the layers above `values`: calling a function, and complex arithmetic.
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
    #: Alignment analysis: the power of two that divides an integer.
    multiple: Multiples = attrs.Factory(Multiples)
    #: The float behind each `int(x)`. Python's int has no width, so a later cast starts from the float.
    truncated: dict[Node, Node] = attrs.Factory(dict)
    #: Whether the kernel explicitly cast a float to float32.
    asked_for_float32: bool = False
    #: A library's cache, for the compilation of one kernel.
    kept: dict[object, Any] = attrs.Factory(dict)
    #: Set in a block kernel, with the file and the end of the latest call in its source.
    level: BlockSemantics | None = None
    site: tuple[str, int | None, int | None] | None = None


_active = threading.local()


def current() -> Context:
    """The current context."""
    context: Context | None = getattr(_active, "context", None)
    if context is None:
        raise CompileError("this function only works inside a kernel; run the kernel with .launch(...)")
    return context


def in_block_kernel() -> bool:
    """Whether this thread is tracing a block kernel, or running one as Python."""
    return bool((context := getattr(_active, "context", None)) and context.level)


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
    """As `error`, but a `NeedsNumber`."""
    return NeedsNumber(message, cursor.trace)
