"""Every public op that moves data, in a file for each family."""

import importlib

from ext.cli.benchmark.workloads.table import WORKLOADS, Workload

__all__ = ["MOVE_NO_DATA", "WORKLOADS", "Workload"]

#: The public functions that make views, answer on the host, read files, or transform functions.
MOVE_NO_DATA = {
    "__array_namespace_info__", "backends", "backward", "broadcast_arrays", "broadcast_shapes", "broadcast_to",
    "can_cast", "device", "devices", "empty", "empty_like", "expand_dims", "extension", "finfo", "forward",
    "from_dlpack", "grad", "gradients", "iinfo", "implements", "isdtype", "jit", "matrix_transpose", "moveaxis",
    "profile", "result_type", "shapes", "squeeze", "struct", "unstack", "value_and_grad", "vjp", "fft.register",
    "fft.scipy_backend", "quant.load", "quant.save", "quant.sort_columns", "quant.weight_names",
    "random.fold_in", "random.key", "split", "batching", "checkpoint", "jvp", "op", "tangent", "tree_map", "vmap",
}  # fmt: skip

# In the order of the report. A seed draws the same rows only while this order stays.
for _family in (
    "elementwise", "copies", "reductions", "sorting", "gathers", "layers", "randomness", "products",
    "factorisations", "fourier",
):  # fmt: skip
    importlib.import_module(f"{__name__}.{_family}")
