"""The kernel-argument protocol: host binding, compile key, kernel-side view.

Anything that a kernel's tensor parameter takes besides a plain tensor answers `__kernel_binding__(written)` with a
`Binding`, or raises if it cannot be written.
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
    #: One node of the kernel's index dtype for each axis; None for an axis with no end.
    shape: tuple[Any, ...]
    #: How many values a GPU's thread should read at once, if they are computed.
    _run_length = 8
    #: If not 0, the last axis is only known to be contiguous in memory within aligned runs of this length.
    _contiguous_run = 0
    #: Whether the host has checked that TMA can read it.
    _is_tensor_map = False

    @abstractmethod
    def load(self, index: Sequence[Node], width: int, default: Any, dtype: DType | None = None) -> Any:
        """The value at `index`, or `width` of them along the last axis. Outside: `default`, or 0 if it is None."""

    @abstractmethod
    def store(self, index: Sequence[Node], value: Any, intended: bool) -> None:
        """Write a value, or a vector along the last axis. `intended`: writing outside is no mistake."""

    @abstractmethod
    def atomic(self, kind: str, index: Sequence[Node], *operands: Any) -> Node:
        """Update one element in one step, and return what it held."""

    def _run(self, index: Sequence[Node], width: int) -> Run:
        """As `load` with zeros outside, but a product may apply the scales after it has summed."""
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
