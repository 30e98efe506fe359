"""ATen ops as functions of `ext` ops. All others reach these through PyTorch's decompositions."""

from ext.aten.lowerings import attention, creation, indexing, layers, pointwise, reductions, views, windows
from ext.aten.lowerings.table import LOWERINGS

__all__ = ["LOWERINGS", "attention", "creation", "indexing", "layers", "pointwise", "reductions", "views", "windows"]
