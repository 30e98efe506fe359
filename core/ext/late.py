"""Names from higher layers that lower ones call: operators, adding gradients, resolving tracked entries.

Each is imported on first use, so that static imports only ever point down.
"""

import importlib
from typing import Any

_HOMES = {
    "tracked_routes": "ext.autodiff.entries",
    "replaying": "ext.lang.replaying",
    "track": "ext.autodiff.graph",
    "trial_failure": "ext.ops.trial",
    "copy": "ext.ops.conversion",
    "assign": "ext.ops.primitives",
    "getitem": "ext.ops.indexing",
    "setitem": "ext.ops.assignment",
    "update": "ext.ops.updating",
    "pick": "ext.ops.gathering",
    "put": "ext.ops.gathering",
    "duplicate": "ext.interop.pickling",
    "moved": "ext.ops.conversion",
    "shown": "ext.interop.showing",
    "pickled": "ext.interop.pickling",
    "to_capsule": "ext.interop.dlpack",
    "from_foreign": "ext.interop.dlpack",
    "resolved": "ext.interop.sharing",
    "host_array": "ext.interop.interfaces",
    "cuda_interface": "ext.interop.interfaces",
    "sum_to": "ext.ops.reductions",
    "tiles_for_gradient": "ext.kernels.tile_sizes",
    "with_primitives": "ext.ops.unfused",
}


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    value = globals()[name] = getattr(importlib.import_module(_HOMES.get(name, "ext.ops")), name)
    return value
