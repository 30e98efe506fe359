"""Prints block IR, with each tile's axes and the names of the kernel's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ext.compiler.arguments import View
from ext.compiler.blocks.ir import Access, Fold, Program, shape_of
from ext.compiler.ir import Node
from ext.compiler.listing import Listing


class _BlockListing(Listing):
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        views = {name: value for name, value in arguments.items() if isinstance(value, View)}
        self._tensors = {id(view): name for name, view in views.items()}
        self._extents = {
            extent: f"{name}.shape[{axis}]"
            for name, view in views.items()
            for axis, extent in enumerate(view.shape)
            if extent is not None and extent.op != "const"
        }

    def name(self, node: Node) -> str:
        return self._extents.get(node) or super().name(node)

    def type_of(self, node: Node) -> str:
        return f"{node.dtype}{list(shape_of(node)) or ''}"

    def attribute(self, node: Node) -> str:
        if isinstance(access := node.attr, Access):
            tensor = self._tensors.setdefault(id(access.view), f"tensor{len(self._tensors)}")
            return f"[{tensor}, {access.detail}]" if node.op == "atomic" else f"[{tensor}]"
        if isinstance(fold := node.attr, Fold):
            return f"[{' '.join(each.op for each in fold.body)}, axis={fold.axis}]"
        return super().attribute(node)


def listing(program: Program, arguments: Mapping[str, Any]) -> str:
    """The program as text. `arguments` maps each parameter's name to its value in the kernel."""
    return _BlockListing(arguments).text(f"block {program.name}", program.body)
