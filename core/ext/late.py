"""The functions behind a tensor's operators and methods, and behind their gradients.

They belong to higher layers, which are written with tensors. So each is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

# ruff: noqa: F403
if TYPE_CHECKING:
    from ext.autodiff.graph import track as track
    from ext.interop.dlpack import from_foreign as from_foreign
    from ext.interop.dlpack import to_capsule as to_capsule
    from ext.interop.interfaces import cuda_interface as cuda_interface
    from ext.interop.interfaces import host_array as host_array
    from ext.interop.pickling import duplicate as duplicate
    from ext.interop.pickling import pickled as pickled
    from ext.interop.sharing import resolved as resolved
    from ext.interop.showing import shown as shown
    from ext.ops import *
    from ext.ops.assignment import setitem as setitem
    from ext.ops.conversion import copy as copy
    from ext.ops.conversion import moved as moved
    from ext.ops.gathering import pick as pick
    from ext.ops.gathering import put as put
    from ext.ops.indexing import getitem as getitem
    from ext.ops.primitives import Primitives as Primitives
    from ext.ops.primitives import assign as assign
    from ext.ops.reductions import sum_to as sum_to
    from ext.ops.updating import update as update

#: The module of each name that `ext.ops` does not export.
_HOMES = {
    "track": "ext.autodiff.graph",
    "from_foreign": "ext.interop.dlpack",
    "to_capsule": "ext.interop.dlpack",
    "cuda_interface": "ext.interop.interfaces",
    "host_array": "ext.interop.interfaces",
    "duplicate": "ext.interop.pickling",
    "pickled": "ext.interop.pickling",
    "resolved": "ext.interop.sharing",
    "shown": "ext.interop.showing",
    "setitem": "ext.ops.assignment",
    "copy": "ext.ops.conversion",
    "moved": "ext.ops.conversion",
    "pick": "ext.ops.gathering",
    "put": "ext.ops.gathering",
    "getitem": "ext.ops.indexing",
    "Primitives": "ext.ops.primitives",
    "assign": "ext.ops.primitives",
    "sum_to": "ext.ops.reductions",
    "update": "ext.ops.updating",
}


def _load(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    value = globals()[name] = getattr(importlib.import_module(_HOMES.get(name, "ext.ops")), name)
    return value


if not TYPE_CHECKING:  # a type checker should still report a misspelt name
    __getattr__ = _load
