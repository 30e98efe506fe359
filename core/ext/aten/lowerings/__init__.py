"""ATen ops as functions of `ext` ops. All others reach these through PyTorch's decompositions."""

from ext.aten.lowerings import (  # noqa: F401 - each registers its lowerings
    attention,
    creation,
    indexing,
    layers,
    linalg,
    pointwise,
    reductions,
    scans,
    special,
    views,
    windows,
)
from ext.aten.lowerings.table import LOWERINGS

__all__ = ["LOWERINGS", "views"]
