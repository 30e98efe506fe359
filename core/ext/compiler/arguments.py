"""The kernel-argument protocol: host binding, compile key, kernel-side view.

Anything that a `kl.In` parameter takes besides a plain tensor answers `__kernel_binding__()` with a `Binding`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ext.compiler.ir import Node
from ext.dtypes import DType


class View(ABC):
    """An array as a kernel sees it. Its methods emit IR."""

    #: What the kernel sees as `x.dtype`.
    dtype: DType
    #: One node of the kernel's index dtype for each axis.
    shape: tuple[Node, ...]

    @abstractmethod
    def load(self, index: Sequence[Node], width: int, default: Any) -> Any:
        """The value at `index`, or `width` of them along the last axis. Outside: `default`, or 0 if it is None."""


class Key(Protocol):
    """The structure of an argument. It is hashable and holds no sizes; equal keys share compiled code."""

    def view(self, parts: Sequence[Any]) -> View:
        """The argument's view, given a view for each tensor and a node for each number among its parts."""
        ...


class Binding(NamedTuple):
    """An argument on the host: its key, and its parts, which are tensors, numbers or other bound arguments."""

    key: Key
    parts: tuple[Any, ...]
