"""Declares a built-in elementwise op from a function of kernel values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ext import docstrings
from ext.dispatch.tensor import DispatchTensor
from ext.lang.elementwise_ops import lift
from ext.lang.frontend import values
from ext.lang.frontend.functions import Builtin
from ext.lang.parameters import ANY_INPUT

Ufunc = Callable[..., DispatchTensor]


def ufunc(
    name: str,
    doc: str,
    function: Callable[..., Any],
    names: str,
    result: Any,
    prepare: Callable[..., Sequence[Any]] | None = None,
    literals: tuple[float, ...] = (),
) -> Ufunc:
    """The op `ext.name`, whose parameters have these names. `prepare` converts the arguments on the host.

    Each of the `literals` gets a kernel of its own, when it is the last argument.
    """

    def on_any(*operands: Any) -> Any:
        """A kernel may call the op on tiles, or on small vectors and matrices."""
        whole = values.lifted_in(operands)
        return function(*operands) if whole is None else whole.lift(function, operands)

    roles = [attrs.evolve(ANY_INPUT, name=each) for each in names.split()]
    roles[-1].literals = literals
    caller = lift(f"ext.{name}", name, Builtin(on_any), roles, result, prepare)
    caller.__name__ = caller.__qualname__ = name
    caller.__module__, caller.__doc__ = "ext", docstrings.for_op(name, doc)
    return caller
