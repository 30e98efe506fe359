"""The kernel-argument protocol: host binding, compile key, kernel-side view.

A tensor parameter also accepts any object with a `__kernel_binding__(written)` method. That returns a `Binding`, or
raises if `written` is true and the object cannot be written.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ext.compiler.ir import Node
from ext.compiler.runs import Run
from ext.dtypes import DType


class View(ABC):
    """An array as a kernel sees it. Its methods emit IR."""

    #: What the kernel sees as `x.dtype`.
    dtype: DType
    #: One node of the kernel's index dtype for each axis; None for an unbounded axis.
    shape: tuple[Any, ...]
    #: How many values a GPU thread should read at once, if they are decoded or computed.
    _run_length = 8
    #: If not 0, the last axis is only known to be contiguous in memory within aligned runs of this length.
    _contiguous_run = 0
    #: Whether the host has checked that TMA can read it.
    _is_tensor_map = False

    @abstractmethod
    def load(self, index: Sequence[Node], width: int, default: Any, dtype: DType | None = None) -> Any:
        """The value at `index`, or `width` values along the last axis. Out of bounds gives `default`, or 0 if None."""

    @abstractmethod
    def store(self, index: Sequence[Node], value: Any, intended: bool) -> None:
        """Write a value, or a vector along the last axis. If `intended`, a write out of bounds is not a mistake."""

    @abstractmethod
    def atomic(self, kind: str, index: Sequence[Node], *operands: Any) -> Node:
        """Update one element atomically, and return its old value."""

    def _run(self, index: Sequence[Node], width: int) -> Run:
        """As a zero-filled `load`, but with the scales kept apart, so that a matmul can apply them after summing."""
        return Run(self.load(index, width, 0))

    def _prefetch(self, index: Sequence[Node]) -> None:
        """Hint that the values here will soon be read."""


class Key(Protocol):
    """The structure of an argument. It is hashable and holds no sizes; equal keys share compiled code."""

    def view(self, parts: Sequence[Any], numbers: Sequence[Node]) -> Any:
        """What the kernel sees, given a view for each of the binding's parts and a node for each of its numbers."""
        ...


class Binding(NamedTuple):
    """An argument on the host. Its parts are tensors or other bound arguments, of which only the first is written."""

    key: Key
    parts: tuple[Any, ...]
    #: Integers, which arrive in the kernel's index dtype.
    numbers: tuple[int, ...] = ()
