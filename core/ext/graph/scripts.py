"""A script: a function's calls to `ext`, with symbolic sizes. It runs in place of the function for other shapes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ext.dispatch.extents import Formula, Name, evaluated
from ext.dispatch.tensor import DispatchTensor
from ext.graph.guards import StateGuards
from ext.graph.signatures import leaves

#: The values of one run, by number. A body that is nested in another needs them.
KNOWN = Name(0)


class ScriptMismatch(Exception):
    """A script does not hold for a call. It has written to nothing that the caller can see."""


class Same(NamedTuple):
    """A result that must be an earlier object."""

    number: int


class Line(NamedTuple):
    """A formula, and for each leaf of its value: a `Name` to give it, or what it must be."""

    formula: Formula | Name
    results: Sequence[Any]
    #: The numbers that nothing reads afterwards.
    done: list[int]


class _Values(dict[int, Any]):
    __slots__ = ("__weakref__",)


class Body(NamedTuple):
    """A function: the name of each leaf of its arguments, if it has one, its lines, and its result."""

    inputs: Sequence[Name | None]
    lines: Sequence[Line]
    result: Any

    def run(self, known: dict[int, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call it."""
        known.update((name.number, leaf) for name, leaf in zip(self.inputs, leaves((args, kwargs))) if name)
        for formula, results, done in self.lines:
            _bind(known, results, leaves(evaluated(formula, known)))
            for number in done:
                del known[number]
        return evaluated(self.result, known)


def _bind(known: dict[int, Any], results: Sequence[Any], values: Sequence[Any]) -> None:
    if len(values) != len(results):
        raise ScriptMismatch
    for expected, found in zip(results, values):
        if expected.__class__ is Name:
            known[expected.number] = found
        elif expected.__class__ is Same:
            if found is not known[expected.number]:
                raise ScriptMismatch
        elif type(found) is not type(expected) or found != expected:
            raise ScriptMismatch


def nested(known: dict[int, Any], bodies: Sequence[Body]) -> Callable[..., Any]:
    """The function that runs a body within another. The list was empty until that body had been recorded."""
    return partial(bodies[0].run, known)


def captured(reference: weakref.ref[DispatchTensor]) -> DispatchTensor:
    """A tensor that the function reached by itself."""
    if (tensor := reference()) is None:
        raise ScriptMismatch
    return tensor


class Script(NamedTuple):
    """Call it as the function, while its `state` holds. It may raise `ScriptMismatch`."""

    body: Body
    state: StateGuards
    #: Whether it writes to a tensor that the caller can see.
    writes: bool
    #: The arguments' extents when it was recorded, and the mean number of bytes that its steps then wrote.
    extents: Sequence[int]
    nbytes: float

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        known = _Values()
        known[KNOWN.number] = weakref.proxy(known)
        try:
            return self.body.run(known, *args, **kwargs)
        except Exception as error:  # the function may catch it
            if self.writes:
                raise
            raise ScriptMismatch from error
