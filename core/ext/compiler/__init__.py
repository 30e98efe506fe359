"""The IR, its lowering, and the parts from which a backend builds its compiler."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ext.compiler.base import ENTRY_POINT, Compiler
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.properties import MatrixInstruction, Properties, dtypes_with

if TYPE_CHECKING:
    from ext.compiler.passes import Lowering, lower
    from ext.compiler.printer import CPrinter, c_maths

__all__ = [
    "ENTRY_POINT",
    "CPrinter",
    "Compiler",
    "Kernel",
    "Lowering",
    "MatrixInstruction",
    "Node",
    "Properties",
    "c_maths",
    "dtypes_with",
    "lower",
    "walk",
]

# A process that finds all its kernels in the cache never needs these.
_LAZY = {"Lowering": "passes", "lower": "passes", "CPrinter": "printer", "c_maths": "printer"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
