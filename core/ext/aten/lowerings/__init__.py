"""ATen ops as functions of `ext` ops. All others reach these through PyTorch's decompositions."""

from ext.aten.lowerings import (  # noqa: F401 - each registers its lowerings
    attention,
    creation,
    experts,
    indexing,
    layers,
    linalg,
    pointwise,
    reductions,
    resizing,
    scans,
    special,
    views,
    windows,
)
from ext.aten.lowerings.table import lowering_of

__all__ = ["lowering_of", "views"]
