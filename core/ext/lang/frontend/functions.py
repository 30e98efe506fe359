"""The callables of the kernel language: functions that are inlined, and built-ins that emit IR."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Callable
from functools import cached_property
from typing import Any

import attrs

from ext.errors import CompileError, SpecError
from ext.lang.frontend import source
from ext.lang.frontend.context import current


class Func:
    """A Python function whose body is compiled into each kernel that calls it."""

    def __init__(self, function: Any, depth: int = 2) -> None:
        """`depth` counts the frames up to the user's. A source string may use that frame's names."""
        if isinstance(function, str):
            function = source.from_text(function, sys._getframe(depth))
        if not isinstance(function, types.FunctionType):
            raise SpecError(f"expected a Python function or its source text, got {function!r}")
        self.function = function
        self.name = function.__name__
        self._lines = source.lines_of(function)
        functools.update_wrapper(self, function)

    @cached_property
    def tree(self) -> source.Definition:
        """The function's syntax tree."""
        return source.parse(self.function, self._lines)

    @cached_property
    def signature(self) -> inspect.Signature:
        """The function's own signature."""
        return inspect.signature(self.function, follow_wrapped=False)

    def __get__(self, record: object, owner: type | None = None) -> Any:
        """Bind a struct's method, in a block kernel that runs as Python."""
        return functools.partial(self, record) if isinstance(record, tuple) else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            context = current()
        except CompileError:
            raise CompileError(f"{self.name} is a kl.func, and only runs inside a kernel") from None
        return context.call(self, args, kwargs)


def func(function: Callable[..., Any] | str) -> Func:
    """Make a helper that kernels can call. It is inlined, so it takes and returns any kernel values.

    >>> @kl.func
    ... def square(x):
    ...     return x * x
    >>> kl.elementwise(lambda x: square(x) + 1)(ext.asarray([2.0, 3.0])).tolist()
    [5.0, 10.0]
    """
    return Func(function)


class Builtin:
    """A function that runs at compile time, on kernel values."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    @cached_property
    def signature(self) -> inspect.Signature:
        """The function's signature."""
        return inspect.signature(self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if level := current().level:
            return level.call(self, args, kwargs, lambda _, args, kwargs: self.function(*args, **kwargs))
        return self.function(*args, **kwargs)


@attrs.frozen(eq=False)
class Closure:
    """A function that was defined inside a kernel. It reads the names of `frame`."""

    tree: source.Definition
    signature: inspect.Signature
    frame: Any


@attrs.frozen(eq=False)
class Method:
    """A `Func` found on the class of a kernel value."""

    function: Func
    receiver: Any


@functools.lru_cache(maxsize=1024)
def local_names(tree: source.Definition) -> frozenset[str]:
    """The names that a function's body binds."""
    return frozenset(() if isinstance(tree, ast.Lambda) else assigned_names(tree.body))


def assigned_names(statements: list[Any]) -> dict[str, None]:
    """The names that these statements bind, in source order."""
    found: dict[str, None] = {}
    pending = statements[::-1]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[node.name] = None
        elif isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                found[node.id] = None
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            pending += reversed(list(ast.iter_child_nodes(node)))
    return found
