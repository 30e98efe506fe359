"""Declare a tensor op once, write its kernel once in Python, and call it with gradients on any device."""

import importlib as _importlib
import typing as _typing

from ext import errors, lang
from ext.autodiff.rules import backward, forward
from ext.autodiff.transforms import Gradients, grad, gradients, value_and_grad, vjp
from ext.backend.opened import Device, backends, device, devices
from ext.dispatch.declare import extension, implements, shapes
from ext.dispatch.structs import struct
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import BoolTensor, DispatchTensor, FloatTensor, IntTensor, Like, Mut, QuantizedTensor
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

if _typing.TYPE_CHECKING:
    from ext import fft, nn, quant, testing, tiles
    from ext.ops import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [
    "BoolTensor",
    "DType",
    "Device",
    "DispatchTensor",
    "ExtError",
    "FloatTensor",
    "Gradients",
    "IntTensor",
    "KERNELS",
    "Like",
    "Mut",
    "QuantizedTensor",
    "abs",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "asarray",
    "astype",
    "atan2",
    "backends",
    "backward",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_to",
    "ceil",
    "complex128",
    "complex64",
    "concat",
    "conj",
    "cos",
    "device",
    "devices",
    "divide",
    "empty",
    "empty_like",
    "equal",
    "errors",
    "exp",
    "expand_dims",
    "expm1",
    "extension",
    "fft",
    "flip",
    "float16",
    "float32",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
    "floor",
    "floor_divide",
    "forward",
    "full",
    "full_like",
    "grad",
    "gradients",
    "greater",
    "greater_equal",
    "imag",
    "implements",
    "int16",
    "int32",
    "int64",
    "int8",
    "isfinite",
    "isinf",
    "isnan",
    "lang",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "nn",
    "not_equal",
    "ones",
    "ones_like",
    "permute_dims",
    "positive",
    "pow",
    "quant",
    "real",
    "remainder",
    "reshape",
    "result_type",
    "roll",
    "round",
    "shapes",
    "sign",
    "sin",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "struct",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "testing",
    "tiles",
    "trunc",
    "uint16",
    "uint32",
    "uint64",
    "uint8",
    "value_and_grad",
    "vjp",
    "where",
    "zeros",
    "zeros_like",
]


def _load(name: str) -> _typing.Any:
    # The built-in ops and the libraries are declared on first use, which keeps `import ext` quick.
    if name in ("fft", "nn", "quant", "testing", "tiles"):
        return _importlib.import_module(f"ext.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'ext' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module("ext.ops"), name)
    return value


if not _typing.TYPE_CHECKING:  # a type checker should still report a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
