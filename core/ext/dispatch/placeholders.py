"""Tells an op's default body from a placeholder, such as `...`.

A function's source may be lost, and bytecode changes with each Python. So bodies are compared with samples that the
running interpreter has compiled.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

_Step: TypeAlias = tuple[str, Any]


def is_placeholder(function: Callable[..., Any]) -> bool:
    """Whether its first statement returns None or `...`, or raises `NotImplementedError`."""
    prologue, samples = _samples()
    body = [step for step in _steps(inspect.unwrap(function)) if step[0] not in prologue]
    return any(body[: len(sample)] == sample for sample in samples)


def _steps(function: Callable[..., Any]) -> list[_Step]:
    return [(each.opname, each.argval) for each in dis.get_instructions(function)]


@functools.cache
def _samples() -> tuple[set[str], list[list[_Step]]]:
    """The instructions that may come before a function's first statement, and how each placeholder starts."""
    free = None

    def raising(cell: object) -> Iterator[None]:  # with every kind of prologue
        pass  # noqa: PIE790
        raise NotImplementedError(lambda: (cell, free))
        yield

    def empty() -> None: ...

    steps = _steps(raising)
    before = list(itertools.takewhile(lambda step: step[1] != "NotImplementedError", steps))
    prologue = {name for name, _ in before}
    returning = ([step for step in _steps(each) if step[0] not in prologue] for each in (empty, lambda: ...))
    return prologue, [[steps[len(before)]], *returning]
