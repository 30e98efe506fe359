"""Declare a tensor op once, write its kernel once in Python, and call it with gradients on any device."""

import importlib as _importlib
import typing as _typing
from math import e, inf, nan, pi

from ext import errors, lang
from ext import moved as _moved
from ext import wiring as _wiring
from ext.autodiff.recomputing import checkpoint
from ext.autodiff.rules import backward, batching, forward, tangent
from ext.autodiff.transforms import Gradients, grad, gradients, value_and_grad, vjp
from ext.backend.device import Device
from ext.backend.lookup import backends, device, devices
from ext.dispatch.declare import extension, implements, op, shapes
from ext.dispatch.structs import struct
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import BoolTensor, DispatchTensor, FloatTensor, IntTensor, Like, Mut, QuantizedTensor
from ext.dispatch.trees import tree_map
from ext.dtypes import (
    DType,
    bfloat16,
    bool,
    complex64,
    complex128,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from ext.errors import ExtError
from ext.suggestions import MissingName as _MissingName

if _typing.TYPE_CHECKING:
    from ext import fft, interop, linalg, nn, quant, random, testing, tiles
    from ext.graph.function import jit
    from ext.graph.profiling import profile
    from ext.interop.dlpack import from_dlpack
    from ext.ops import *  # noqa: F403
    from ext.transforms.batches import vmap
    from ext.transforms.tangents import jvp

__version__ = "0.1.0"
__array_api_version__ = "2025.12"

_moved.install()
_wiring.install()

newaxis = None
Tensor = DispatchTensor

__all__ = [
    "BoolTensor", "DType", "Device", "DispatchTensor", "ExtError", "FloatTensor", "Gradients", "IntTensor",
    "KERNELS", "Like", "Mut", "QuantizedTensor", "Tensor", "backends", "backward", "device", "devices", "extension",
    "forward", "from_dlpack", "grad", "gradients", "implements", "jit", "profile", "shapes", "struct",
    "value_and_grad", "vjp", "batching", "checkpoint", "jvp", "op", "tangent", "tree_map", "vmap",
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float8_e4m3fn",
    "float8_e5m2", "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "e", "inf", "nan",
    "newaxis", "pi",
    "errors", "fft", "interop", "lang", "linalg", "nn", "quant", "random", "testing", "tiles",
    # The ops, which are declared on first use.
    "__array_namespace_info__", "abs", "acos", "acosh", "add", "all", "any", "arange", "argmax", "argmin",
    "argsort", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "broadcast_arrays",
    "broadcast_shapes", "broadcast_to", "can_cast", "ceil", "clip", "concat", "conj", "copysign", "cos", "cosh",
    "count_nonzero", "cumulative_prod", "cumulative_sum", "diff", "divide", "empty", "empty_like", "equal", "exp",
    "expand_dims", "expm1", "eye", "finfo", "flip", "floor", "floor_divide", "full", "full_like", "greater",
    "greater_equal", "hypot", "iinfo", "imag", "isdtype", "isfinite", "isin", "isinf", "isnan", "less",
    "less_equal", "linspace", "log", "log10", "log1p", "log2", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min",
    "minimum", "moveaxis", "multiply", "negative", "nextafter", "nonzero", "not_equal", "ones", "ones_like",
    "permute_dims", "positive", "pow", "prod", "real", "reciprocal", "remainder", "repeat", "reshape",
    "result_type", "roll", "round", "searchsorted", "sign", "signbit", "sin", "sinh", "sort", "sqrt", "square",
    "squeeze", "stack", "std", "subtract", "sum", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile",
    "tril", "triu", "trunc", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack", "var",
    "vecdot", "where", "zeros", "zeros_like",
    "allclose", "bincount", "einsum", "median", "split", "index_add", "top_k",
]  # fmt: skip

_HOMES = {"from_dlpack": "ext.interop.dlpack", "jit": "ext.graph.function", "profile": "ext.graph.profiling"}
_HOMES |= {"jvp": "ext.transforms.tangents", "vmap": "ext.transforms.batches"}


def _load(name: str) -> _typing.Any:
    # The built-in ops and the libraries are declared on first use, which keeps `import ext` quick.
    if name in ("fft", "interop", "linalg", "nn", "quant", "random", "testing", "tiles"):
        return _importlib.import_module(f"ext.{name}")
    if name not in __all__:
        raise _MissingName("ext", name)
    home = _HOMES.get(name, "ext.ops")
    value = globals()[name] = getattr(_importlib.import_module(home), name)
    return value


if not _typing.TYPE_CHECKING:  # a type checker should still report a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
