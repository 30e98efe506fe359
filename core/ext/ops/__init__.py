"""The built-in ops, in a file for each family. They are the Array API, and `ext` exports them all."""

# ruff: noqa: I001
from ext.ops.arithmetic import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift,
    bitwise_or, bitwise_right_shift, bitwise_xor, ceil, conj, copysign, cos, cosh, divide, exp, expm1, floor,
    floor_divide, hypot, imag, isfinite, isinf, isnan, log, log1p, log2, log10, logaddexp, logical_and, logical_not,
    logical_or, logical_xor, maximum, minimum, multiply, negative, positive, pow, real, reciprocal, remainder, round,
    sign, signbit, sin, sinh, sqrt, square, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from ext.ops.checks import result_type
from ext.ops.comparisons import equal, greater, greater_equal, less, less_equal, not_equal
from ext.ops.contraction import einsum
from ext.ops.conversion import asarray, astype
from ext.ops.creation import arange, empty, empty_like, full, full_like, ones, ones_like, zeros, zeros_like
from ext.ops.everyday import allclose, bincount, median, split
from ext.ops.gathering import take, take_along_axis
from ext.ops.grids import eye, linspace, meshgrid, tril, triu
from ext.ops.inspection import __array_namespace_info__, can_cast, finfo, iinfo, isdtype
from ext.ops.limits import clip, nextafter
from ext.ops.manipulation import (
    broadcast_arrays, broadcast_shapes, broadcast_to, concat, expand_dims, flip, matrix_transpose, moveaxis,
    permute_dims, reshape, squeeze, stack, unstack,
)  # fmt: skip
from ext.ops.products import matmul, tensordot, vecdot
from ext.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, sum
from ext.ops.repeating import repeat, roll, tile
from ext.ops.scans import cumulative_prod, cumulative_sum
from ext.ops.scattering import index_add
from ext.ops.sets import isin, nonzero, unique_all, unique_counts, unique_inverse, unique_values
from ext.ops.sorting import argsort, searchsorted, sort, top_k
from ext.ops.statistics import count_nonzero, diff, std, var

__all__ = [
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
