"""Every public op and operator against NumPy, on seeded draws of mixed dtypes and Python operands.

A call gives NumPy's values in the dtype that docs/ops.md states, or a typed error that opens with the op's name.
Where NumPy has an answer, the error must be one of `REFUSALS`.
"""

import enum
import functools
import inspect
import itertools
import operator
import random
import re
import warnings

import ml_dtypes
import numpy as np
import pytest

import ext

BF16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = {
    "b": [np.dtype(bool)],
    "i": [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)],
    "f": [np.dtype("float16"), BF16, np.dtype("float32"), np.dtype("float64")],
    "c": [np.dtype("complex64"), np.dtype("complex128")],
}
DEFAULTS = {"b": np.dtype(bool), "i": np.dtype("int64"), "f": np.dtype("float32"), "c": np.dtype("complex64")}
NUMBERS = {
    "b": [True, False, np.True_],
    "i": [0, 1, 2, 3, -1, -3, 300, -200, 70_000, 2**31, 2**40 + 1, 2**63, np.int64(2), np.int8(-2), np.uint8(3)],
    "f": [0.0, 0.5, 1.5, -2.5, 2.0, 300.5, -1e10, np.inf, np.nan, np.float64(1.5), np.float32(0.5), np.float16(2)],
    "c": [1j, 2 - 0.5j, 2 + 0j, np.complex64(1 + 1j)],
}
REFUSALS = [
    "no integer dtype holds both",  # uint64 with a signed integer, for which NumPy takes float64
    "does not fit in",  # a Python integer that NumPy would wrap
    r"^(less|greater|max|min|arg|sort|searchsorted|clip|nextafter)\w*\b.* complex",  # which NumPy orders
    r"^(astype|full|full_like|i?[rh]fft\w*|log_softmax|softmax)\b.* complex",  # whose imaginary parts NumPy drops
    r"^imag needs",
    r"^(nextafter|where|softmax|log_softmax): \w+ must be a tensor of kind",
    r"^(clip|cumulative_sum|cumulative_prod) is not defined (on|in) bool",
    r"^cumulative_\w+: .* needs an axis",
]


def kind(x):
    dtype = x if isinstance(x, np.dtype) else np.asarray(x).dtype
    return "f" if dtype == BF16 else dtype.kind.replace("u", "i")


class Draw(random.Random):
    def dtype(self, kinds="biiiffc"):
        return self.choice(DTYPES[self.choice(kinds)])

    def array(self, shape=(2, 3), kinds="biiiffc", edges=True):
        """Small values with many ties; with `edges`, also the ends of an integer's range, infinities and NaN."""
        dtype = self.dtype(kinds)
        pool = {"b": [False, True], "i": [0, 1, 2, 3, 7], "f": [0, 1, -1, 0.5, -2.5, 2, 3, 7.25]}.get(kind(dtype))
        pool = pool or [0, 1, 2, 1j, 0.5 - 2j, -1.5 + 0.25j]
        pool += [-1, -3] * (dtype.kind == "i")
        if edges and self.random() < 0.5:
            pool += [np.iinfo(dtype).min, np.iinfo(dtype).max] if kind(dtype) == "i" else []
            pool += [np.inf, -np.inf, np.nan, -0.0] if kind(dtype) == "f" else []
        return np.array(self.choices(pool, k=int(np.prod(shape))), dtype).reshape(shape)

    def tame(self, shape=(2, 3), kinds="biiiffc"):
        return self.array(shape, kinds, edges=False)

    def number(self, kinds="biiiffc"):
        return self.choice(NUMBERS[self.choice(kinds)])

    def operand(self, kinds="biiiffc"):
        return self.number(kinds) if self.random() < 0.5 else self.array(self.choice([(2, 3), (3,), ()]), kinds)

    def pair(self, kinds="biiiffc"):
        return self.sample([self.array(kinds=kinds), self.operand(kinds)], 2)

    def sequence(self, shape=(3,)):
        items = self.tame(shape).tolist()
        return self.choice([items, tuple(items), range(3)])

    def indices(self, shape, extent):
        dtype = self.dtype("i")
        choices = range(-extent * (dtype.kind == "i"), extent)
        return np.array(self.choices(choices, k=int(np.prod(shape))), dtype).reshape(shape)

    def axis(self):
        return self.choice([0, 1, -1, np.int64(1)])

    def axes(self):
        return self.choice([0, -1, None, (0, 1), (1,), ()])

    def one(self, *choices):
        return self.choice(choices)


# The manual's rules for dtypes.


def promoted(*operands):
    def weak(x):
        return type(x) in (bool, int, float, complex, np.float64, np.complex128)

    operands = [x for x in operands if x is not None]
    top = max(map(kind, operands), key="bifc".index)
    typed = [x.dtype if hasattr(x, "dtype") else DEFAULTS[kind(x)] for x in operands if not weak(x)]
    if np.dtype("uint64") in typed and any(type(x) is np.int64 for x in operands):
        typed.remove(np.dtype("int64"))
    own = {dtype for dtype in typed if kind(dtype) == top}
    if top == "c":
        return np.result_type("complex64", *own, *(dtype for dtype in typed if dtype == "float64"))
    if BF16 in own and len(own) > 1:
        own = own - {BF16} | {DEFAULTS["f"]}
    return np.result_type(*own) if own else DEFAULTS[top]


def floating(*operands):
    return promoted(*operands, 1.0)


def real(*operands):
    dtype = promoted(*operands)
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def real_floating(x, *rest):
    return real(x, 1.0)


def counting(*operands):
    return np.dtype("int8") if promoted(*operands) == DEFAULTS["b"] else promoted(*operands)


def summed(x, axis=None, dtype=None):
    return dtype or (x.dtype if kind(x) in "fc" else np.dtype("uint64" if x.dtype.kind == "u" else "int64"))


def first(x, *rest):
    return x.dtype


def first_floating(x, *rest):
    return floating(x)


def spectrum(x, *rest):
    return promoted(x, 1j) if kind(x) in "fc" else np.dtype("complex128")


def signal(x, *rest):
    return np.finfo(spectrum(x)).dtype


def always(*dtypes):
    return lambda *args: np.dtype(dtypes[0]) if len(dtypes) == 1 else [np.dtype(each) for each in dtypes]


def as_numpy(*args):
    return None


# Name -> what draws the arguments, the rule for the dtype, and the reference if it is not NumPy's of that name.
CASES = {}


def case(names, draw, dtype, reference=None):
    CASES.update(dict.fromkeys(names.split(), (draw, dtype, reference)))


def unary(d):
    return [d.array()]


def reduced(d):
    return d.array(), d.axes()


def accumulated(axis):
    def draw(d):
        x = d.tame()
        return x, axis(d), d.one(None, None, promoted(x, d.tame(kinds="f" if kind(x) == "i" else "bif")))

    return draw


def integers(d):
    return d.pair("bbiiiiiif")


def factors(d, shapes=(((2, 3), (3, 2)), ((3,), (3,)), ((2, 2, 3), (3,)), ((2, 0), (0, 3)), ((2, 2), (2, 2)))):
    return [d.tame(shape) for shape in d.choice(shapes)]


def joined(d):
    return [d.array(), d.array()], d.axis()


def search(d):
    keys = d.array((6,), "biiif")
    return keys[np.argsort(wide(keys))], d.operand("biiff"), d.one("left", "right")


def filled(d):
    return d.one(0, 1, 2.5, True, 300, -1, 1j), d.one(None, d.dtype())


def unique(name):
    def reference(x):
        values, indices, inverse, counts = np.unique(x, True, True, True, equal_nan=False)
        found = {"all": (indices, inverse, counts), "counts": (counts,), "inverse": (inverse,), "values": ()}[name]
        return (values, *found) if found else values

    return reference


def exact(x):
    """Python compares its numbers by value, where NumPy rounds a 64-bit integer to a double."""
    return np.asarray(x).astype(object)


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


case("sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh", lambda d: [d.tame()], floating)
case("asin acos atan asinh acosh atanh reciprocal", unary, floating)
case("positive negative sign conj floor ceil trunc round bitwise_invert", unary, first)
case("abs real imag", unary, real)
case("square", unary, counting)
case("isnan isinf isfinite signbit logical_not", unary, as_numpy)
case("add subtract multiply maximum minimum", Draw.pair, promoted)
case("floor_divide remainder", Draw.pair, counting)
case(
    "pow",
    lambda d: d.one(d.pair("biiff"), d.sample([d.tame(kinds="c"), d.one(d.tame(), 2, -1, 0.5, 1j)], 2)),
    counting,
    lambda a, b: np.power(a, np.broadcast_to(b, np.broadcast(a, b).shape).copy() if kind(b) == "f" else b),  # not sqrt
)
case("divide atan2 hypot copysign logaddexp", Draw.pair, floating)
case("bitwise_and bitwise_or bitwise_xor", integers, promoted)
case("bitwise_left_shift bitwise_right_shift", integers, counting)
case("equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor", Draw.pair, as_numpy)
case(
    "nextafter",
    lambda d: [d.array(kinds="f"), d.one(0, 1.5, np.inf)],
    as_numpy,
    lambda a, b: np.nextafter(a, a.dtype.type(b)),
)
case("where", lambda d: [d.array(kinds="b"), d.operand(), d.operand()], lambda c, a, b: promoted(a, b))
case(
    "clip",
    lambda d: [d.array(), d.one(None, d.operand(), d.operand("if")), d.one(None, d.operand("if"), d.operand("if"))],
    lambda x, *ends: x.dtype if kind(x) == "f" else promoted(x, *ends),
)

case("sum prod", accumulated(Draw.axes), summed)
case("cumulative_sum cumulative_prod", accumulated(Draw.axis), summed, None)
case("mean", lambda d: [d.tame(), d.axes()], first_floating)
case("var std", lambda d: [d.tame(), d.axes()], real_floating)
case("max min", reduced, first)
case("any all", reduced, as_numpy)
case("count_nonzero", reduced, always("int64"))
case("argmax argmin", lambda d: [d.array(), d.one(None, d.axis())], always("int64"))
case("sort", lambda d: [d.array(), d.axis()], first)
case("argsort", lambda d: [d.array(), d.axis()], always("int64"), functools.partial(np.argsort, stable=True))
case("searchsorted", search, always("int64"))
case("isin", lambda d: d.pair(), always(bool), lambda a, b: np.equal.outer(exact(a), exact(b).ravel()).any(-1))
case("nonzero", unary, always("int64"))
case("unique_values", unary, first, unique("values"))
case("unique_counts", unary, lambda x: [x.dtype, DEFAULTS["i"]], unique("counts"))
case("unique_inverse", unary, lambda x: [x.dtype, DEFAULTS["i"]], unique("inverse"))
case("unique_all", unary, lambda x: [x.dtype, *[DEFAULTS["i"]] * 3], unique("all"))
case(
    "diff",
    lambda d: [d.array(), {"axis": d.axis(), "n": d.one(1, 2), **d.one({}, {"prepend": d.one(0, 0.5, 1j)})}],
    lambda x, prepend=None, **rest: promoted(x, prepend),
    lambda x, **rest: np.diff(
        x, **rest | {k: np.asarray(v, promoted(x, v)) for k, v in rest.items() if k == "prepend"}
    ),
)

case("matmul linalg.matmul", factors, promoted)
case("vecdot linalg.vecdot", lambda d: [d.tame(), d.tame((3,))], promoted)
case("linalg.outer", lambda d: [d.tame((2,)), d.tame((3,))], promoted)
case(
    "tensordot linalg.tensordot",
    lambda d: [d.tame(), d.tame((3, 2)), d.one(0, 1, ([0, 1], [1, 0]), (1, 0))],
    lambda a, b, axes: promoted(a, b),
    np.tensordot,
)
case(
    "einsum",
    lambda d: [d.one("ij,jk", "ij,ji->", "...j,jk->k..."), d.tame(), d.tame((3, 2))],
    lambda text, a, b: promoted(a, b),
)
case("linalg.diagonal", lambda d: [d.array(), {"offset": d.one(0, 1, -1, 5)}], lambda x, offset: x.dtype)
case("linalg.trace", lambda d: [d.tame(), {"offset": d.one(0, 1, -1, 5)}], lambda x, offset: summed(x))
case(
    "linalg.vector_norm",
    lambda d: [d.array(), {"axis": d.one(None, 0, (0, 1)), "ord": d.one(0, 1, 2, 3, 0.5, -1, np.inf, -np.inf)}],
    lambda x, **rest: real_floating(x),
)
case(
    "linalg.matrix_norm",
    lambda d: [d.tame(), {"ord": d.one("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)}],
    lambda x, ord: real_floating(x),
)


def invertible(d):
    x = d.tame((2, 3, 3), "iffc")
    return (x + 100 * np.eye(3)).astype(x.dtype)


case("linalg.inv linalg.det linalg.cholesky", lambda d: [invertible(d)], floating)
case("linalg.eigvalsh linalg.svdvals", lambda d: [invertible(d)], real_floating)
case("linalg.pinv", lambda d: [invertible(d)[:, 1:]], floating)
case("linalg.solve", lambda d: [invertible(d), d.tame(d.one((3,), (3, 2), (2, 2)))], floating)
case(
    "linalg.slogdet",
    lambda d: [invertible(d)],
    lambda x: [floating(x), real_floating(x)],
    lambda x: np.linalg.slogdet(x.astype(complex if kind(x) == "c" else float)),
)
case("linalg.matrix_rank", lambda d: [d.tame()], always("int64"), lambda x: np.linalg.matrix_rank(x + 0.0j))
case(
    "linalg.matrix_power",
    lambda d: [d.tame((2, 2)), d.one(0, 1, 2, 5)] if d.random() < 0.7 else [invertible(d), -2],
    lambda x, n: floating(x) if n < 0 else x.dtype,
    lambda x, n: np.linalg.matrix_power(x.astype("f8") if x.dtype.kind == "f" else x, n),
)
case("linalg.cross", lambda d: [d.tame(kinds="iffc"), d.tame((3,))], promoted)
case("median", lambda d: [d.array(d.one((2, 3), (3, 4)), "biiff"), d.axes()], first_floating)
case("split", lambda d: [d.array(), d.one(1, 2, 3, [1], [2, 1, 9], []), d.axis()], first)
case(
    "bincount",
    lambda d: [d.indices((5,), 3) % 3, d.one(None, d.tame((5,), "iff")), d.one(0, 6, -1)],
    lambda x, weights, least: np.dtype("int64") if weights is None else floating(weights),
    lambda x, weights, least: np.bincount(x.astype(int), weights, least),
)

case("concat stack", joined, lambda arrays, axis: promoted(*arrays))
case("unstack", lambda d: [d.array(), d.axis()], first, lambda x, axis: np.unstack(x, axis=axis))
case("flip", reduced, first)
case("expand_dims", lambda d: [d.array(), d.one(0, -1, (0, 3), 4)], first)
case("squeeze", lambda d: [d.array((1, 3, 1)), *d.one([], [0], [(0, -1)], [1])], first)
case("reshape", lambda d: [d.array(), d.one(-1, 6, (3, 2), [1, -1], (4, -1))], first)
case("broadcast_to", lambda d: [d.array((3,)), d.one(3, (2, 3), (0, 3), (3, 2))], first)
case("broadcast_arrays", lambda d: [d.array((2, 1)), d.array((3,))], as_numpy)
case("meshgrid", lambda d: [d.array((2,)), d.array((3,)), {"indexing": d.one("xy", "ij")}], lambda *a, indexing: None)
case("matrix_transpose linalg.matrix_transpose", unary, first)
case("permute_dims", lambda d: [d.array(), d.one((1, 0), [0, 1], (-1, 0), (0, 0))], first)
case("moveaxis", lambda d: [d.array((1, 2, 3)), d.axis(), d.axis()], first)
case("roll", lambda d: [d.array(), *d.one((1, None), (-4, 0), (1, (0, 1)), ((1, 2), (0, 1)))], first)
case("tile", lambda d: [d.array(), d.one(2, 0, (2, 1), (1, 1, 2))], first)
case("repeat", lambda d: [d.array(), d.one(2, 0, -1, abs(d.indices((3,), 3)).astype("int8")), d.axis()], first)
case("take", lambda d: [d.array(), d.indices((4,), 2), d.axis()], first, lambda x, i, at: x.take(i.astype(int), at))
case(
    "take_along_axis",
    lambda d: [d.array(), d.indices((2, 3), 2), d.axis()],
    first,
    lambda x, i, axis: np.take_along_axis(x, i.astype(int), axis),
)
case("tril triu", lambda d: [d.array(), d.one(0, 1, -1, 9)], first)

case("astype", lambda d: [d.tame(kinds="bic"), d.dtype()], lambda x, dtype: dtype)
case("asarray", lambda d: [d.one(d.sequence(), d.array(), d.one(True, 2, 0.5, 1j))], promoted)
case(
    "zeros ones",
    lambda d: [d.one(2, (2, 0), [1, 2], ()), d.one(None, d.dtype())],
    lambda s, dtype: dtype or DEFAULTS["f"],
)
case("zeros_like ones_like", lambda d: [d.array(), d.one(None, d.dtype())], lambda x, dtype: dtype or x.dtype)
case("full", lambda d: [(2,), *filled(d)], lambda shape, value, dtype: dtype or promoted(value))
case("full_like", lambda d: [d.array(), *filled(d)], lambda x, value, dtype: dtype or x.dtype)
case("eye", lambda d: [2, d.one(None, 3), d.one(0, 1, -5), d.dtype()], lambda *args: args[-1])
case("arange", lambda d: [d.one(0, -2, 0.5), d.one(3, 4.25, -4), d.one(1, 2, -1, 0.75)], promoted)
case("linspace", lambda d: [d.one(0, -2, 0.5, 1j), d.one(3, 4.25), d.one(0, 1, 4)], floating)

case("fft.fft fft.ifft fft.rfft fft.ihfft", lambda d: [d.tame(), d.one(None, 2, 4), d.axis()], spectrum)
case("fft.irfft fft.hfft", lambda d: [d.tame(), d.one(None, 2, 5), d.axis()], signal)
for suffix in "2n":
    case(" ".join(f"fft.{name}{suffix}" for name in ("fft", "ifft", "rfft", "ihfft")), lambda d: [d.tame()], spectrum)
    case(f"fft.irfft{suffix} fft.hfft{suffix}", lambda d: [d.tame()], signal)
case("fft.fftshift fft.ifftshift", lambda d: [d.array(), d.one(None, 1, (0, 1))], first)
case("fft.fftfreq fft.rfftfreq", lambda d: [d.one(1, 4, 5), d.one(1, 0.5)], always("float32"))
case(
    "fft.convolve",
    lambda d: [d.tame((4,)), d.tame((3,)), d.one("full", "same", "valid")],
    lambda x, h, mode: np.result_type(*(spectrum(a) if kind(a) == "c" else signal(a) for a in (x, h))),
    np.convolve,
)
case("nn.log_softmax", lambda d: [d.tame(), d.axis()], first, log_softmax)
case("nn.softmax", lambda d: [d.tame(), d.axis()], first, lambda x, axis: np.exp(log_softmax(x, axis)))


def floats(*shapes):
    return lambda d: [d.tame(shape, "f") for shape in shapes]


def rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight


case("nn.rms_norm", floats((2, 3), (3,)), first, rms_norm)
case("nn.layer_norm", floats((2, 3), (3,), (3,)), first, lambda x, w, b: rms_norm(x - x.mean(-1)[:, None], w, 1e-5) + b)
case("nn.linear", floats((2, 3), (4, 3), (4,)), lambda x, w, b: promoted(x, w), lambda x, w, b: x @ w.T + b)
case(
    "nn.embedding",
    lambda d: [abs(d.indices((4,), 2)) % 2, d.array(kinds="f")],
    lambda i, w: w.dtype,
    lambda i, w: w[i.astype(int)],
)
case(
    "nn.routed_linear",
    lambda d: [*floats((2, 3), (2, 4, 3))(d), d.indices((2,), 2) % 2],
    lambda x, w, experts: promoted(x, w),
    lambda x, w, experts: np.einsum("ti,toi->to", x, w[experts.astype(int)]),
)
case(
    "nn.cross_entropy",
    lambda d: [d.tame(kinds="f"), d.indices((2,), 3) % 3],
    first,
    lambda x, labels: -log_softmax(x, 1)[[0, 1], labels.astype(int)].mean(),
)

# What NumPy has no values for. Other tests compare these with PyTorch, SciPy, JAX or the Array API's tables.
ELSEWHERE = {
    *("nn.conv1d", "nn.conv2d", "nn.conv3d", "top_k", "index_add"),
    "backends", "backward", "device", "devices", "extension", "forward", "from_dlpack", "grad", "gradients",
    "implements", "jit", "profile", "shapes", "struct", "value_and_grad", "vjp", "__array_namespace_info__", "empty",
    "empty_like", "fft.stft", "fft.istft", "fft.register", "fft.scipy_backend", "nn.rope", "nn.paged_attention",
    "nn.paged_write", "nn.attention", "batching", "checkpoint", "jvp", "op", "tangent", "tree_map", "vmap",
    "allclose", "linalg.qr", "linalg.svd", "linalg.eigh", "linalg.eig", "linalg.eigvals", "nn.relu",
    "nn.gelu", "nn.silu", "nn.sigmoid", "nn.erf", "nn.pad", "nn.batch_norm", "nn.group_norm", "nn.dropout", "nn.adamw",
    *(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)),
}  # fmt: skip
QUERIES = {"result_type", "can_cast", "isdtype", "finfo", "iinfo", "broadcast_shapes"}

BINARY = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip
OPERATORS = {
    **BINARY, **{f"i{symbol}": name for symbol, name in BINARY.items()},
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "neg": "negative", "pos": "positive", "abs": "abs", "invert": "bitwise_invert",
}  # fmt: skip


def wide(x):
    return x.astype("float32") if isinstance(x, np.ndarray) and x.dtype == BF16 else x


def each_array(convert, x):
    if isinstance(x, list) and x and isinstance(x[0], np.ndarray):
        return [convert(item) for item in x]
    return convert(x) if isinstance(x, np.ndarray) else x


def numpy_function(name):
    if name.startswith("fft.") and not hasattr(np.fft, name[4:]):
        return operator.attrgetter(name)(pytest.importorskip("scipy"))
    if name.startswith("cumulative"):
        return lambda x, axis, dtype: getattr(np, name)(x, axis=axis, dtype=dtype)
    return operator.attrgetter(name)(np)


def expected_of(name, args, kwargs):
    """NumPy's results, and their dtypes by the manual. A float result is computed in double precision."""
    _, rule, reference = CASES[name]
    if any(getattr(x, "dtype", None) == "uint64" for x in args):
        args = [int(x) if type(x) is np.int64 else x for x in args]
    reference, dtype = reference or numpy_function(name), rule(*args, **kwargs)

    def precise(x):
        if isinstance(x, np.dtype):
            return np.result_type("float64", wide(np.zeros((), x))) if kind(x) in "fc" else x
        return each_array(lambda a: a.astype("complex128" if kind(a) == "c" else "float64"), x)

    if isinstance(dtype, np.dtype) and kind(dtype) in "fc" and rule is not first and name != "full_like":
        single = real(np.zeros((), dtype)) != "float64"
        if name in ("floor_divide", "remainder", "pow") and single:  # these magnify the rounding of an operand
            args = [np.asarray(x, "float32") if kind(x) != "c" else x for x in args]
        if name not in ("floor_divide", "remainder", "bitwise_invert") or all(kind(x) != "c" for x in args):
            args = list(map(precise, args))
    elif rule is first and name.startswith("nn."):
        args = list(map(precise, args))
    elif name != "nextafter":
        args = [each_array(wide, x) for x in args]
    found = reference(*args, **kwargs)
    found = [np.asarray(each) for each in (found if isinstance(found, tuple | list) else [found])]
    return found, dtype if isinstance(dtype, list) else [dtype] * len(found)


def answers_more(name, *args):
    """Whether this is a call that NumPy refuses, and whose answer the manual states."""
    if name in ("positive", "sign"):
        return kind(args[0]) == "b"
    if name == "pow" and kind(promoted(*args)) == "i":
        return np.ndim(args[1]) > 0 or isinstance(args[1], np.ndarray)  # negative exponents in a tensor
    return name.startswith(("logical", "clip", "equal", "not_equal", "less", "greater")) and any(
        type(x) is int and x == 2**63 for x in args
    )  # too large for int64


def check(name, function, args, in_place=False):
    """Compare one call. Returns whether it gave values."""
    *args, kwargs = args if isinstance(args[-1], dict) else (*args, {})
    call = f"{name}{(*args, kwargs)}"
    with warnings.catch_warnings(action="ignore"):
        try:
            expected, dtypes = expected_of(name, args, kwargs)
        except (TypeError, ValueError, OverflowError, IndexError):
            expected = None
    tensors = [each_array(lambda array: ext.asarray(array, device="ndarray"), x) for x in args]
    try:
        found = function(*tensors, **kwargs)
    except ext.ExtError as error:
        assert re.match(rf"{name.rpartition('.')[2]}\b", str(error)), call
        refusals = REFUSALS + ["in place"] * in_place
        assert expected is None or any(re.search(each, str(error)) for each in refusals), call
        return False
    if expected is None:
        assert answers_more(name, *args), call
        return False
    if in_place:
        assert found is tensors[0], call
        expected, dtypes = [expected[0].astype(dtypes[0])], [args[0].dtype]
    found = [each.numpy() for each in (found if isinstance(found, tuple | list) else [found])]
    assert len(found) == len(expected), call
    for position, (ours, theirs, dtype) in enumerate(zip(found, expected, dtypes)):
        dtype = dtype or (args[position].dtype if name in ("meshgrid", "broadcast_arrays") else theirs.dtype)
        assert (ours.dtype, ours.shape) == (dtype, theirs.shape), call
        if kind(dtype) in "bi" or name == "nextafter":
            np.testing.assert_array_equal(wide(ours), wide(theirs.astype(dtype)), err_msg=call)
            continue
        coarsest = [dtype, promoted(*args)] if in_place else [dtype]
        eps = max(float(ml_dtypes.finfo(each).eps) for each in coarsest if kind(each) in "fc")
        rounded, tolerance = wide(theirs.astype(dtype)), eps * (2 if dtype.itemsize == 2 else 32)
        if kind(dtype) == "c":  # libraries differ on the parts of a complex infinity
            ours, rounded = (np.where(np.isfinite(each), each, np.nan) for each in (ours, rounded))
        scale = np.abs(rounded).max() if name.startswith("fft.") and "shift" not in name else 0
        np.testing.assert_allclose(wide(ours), rounded, tolerance, tolerance * (1 + scale), err_msg=call)
    return True


def run(trial, seed, count):
    """At least `count` calls, and more until a third as many have given values."""
    draw, answered = Draw(seed), 0
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        for done in range(1, 10 * count):
            answered += trial(draw)
            if done >= count and 3 * answered >= count:
                return
    pytest.fail(f"{seed}: only {answered} calls gave values")


def op_trial(name):
    return lambda draw: check(name, operator.attrgetter(name)(ext), CASES[name][0](draw))


def operator_trial(symbol):
    name, in_place = OPERATORS[symbol], symbol[0] == "i" and symbol[1:] in BINARY

    def trial(draw):
        args = list(CASES[name][0](draw))
        args.sort(key=lambda x: -np.ndim(x) - isinstance(x, np.ndarray) if in_place else 0)
        if len(args) == 2 and draw.random() < 0.3:
            args = [draw.tame((3, 3)), draw.sequence()][:: 1 if in_place else draw.one(1, -1)]
        # Python turns `1 < x` into `x > 1`.
        mirrored = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}.get(symbol)
        if mirrored and not isinstance(args[0], np.ndarray):
            return check(OPERATORS[mirrored], lambda b, a: getattr(operator, symbol)(a, b), args[::-1])
        return check(name, getattr(operator, f"__{symbol}__"), args, in_place)

    return trial


@pytest.fixture(autouse=True)
def _on_ndarray(monkeypatch):
    monkeypatch.setenv("EXT_DEVICE", "ndarray")


@pytest.mark.parametrize("name", CASES)
def test_an_op_gives_numpys_values_or_a_typed_error(name):
    run(op_trial(name), name, 40)


@pytest.mark.parametrize("symbol", OPERATORS)
def test_an_operator_gives_numpys_values_or_a_typed_error(symbol):
    run(operator_trial(symbol), symbol, 40)


@pytest.mark.parametrize("name", CASES)
def test_an_argument_of_the_wrong_type_gets_an_error_that_names_the_op(name):
    args = [each_array(ext.asarray, x) for x in CASES[name][0](Draw(name))]
    *args, kwargs = args if isinstance(args[-1], dict) else (*args, {})
    function, wrong = operator.attrgetter(name)(ext), ["text", object(), [[1], "a"]]
    for position, value in itertools.product([*range(len(args)), *kwargs], wrong):
        given = [value if at == position else x for at, x in enumerate(args)]
        with pytest.raises(ext.ExtError, match=rf"^{name.rpartition('.')[2]}\b"):
            function(*given, **{key: value if key == position else x for key, x in kwargs.items()})


def tensor(*args):
    return ext.asarray(np.array(*args))


@pytest.mark.parametrize("seed", range(4))
def test_indexing_with_and_assigning_python_operands_matches_numpy(seed):
    draw = Draw(seed)
    for _ in range(40):
        array, mask = draw.tame(kinds="iffc"), draw.array((3,), "b")
        key = draw.one(0, (1, slice(None)), (0, [2, 0, 1]), (np.int8(1), ...), ([True, False], ...), (..., mask))
        ours, index = tensor(array), tuple(each_array(tensor, x) for x in key) if isinstance(key, tuple) else key
        np.testing.assert_array_equal(wide(ours[index].numpy()), wide(array[key]), strict=True)
        whole = array[key].shape[-1] == 3
        value = draw.one(1, True, 2.5, np.int8(3), draw.tame((), "b"), *[[1, 0, 2], (0.5, 1, 2)] * whole)
        array[key], ours[index] = value, each_array(tensor, value)
        np.testing.assert_array_equal(wide(ours.numpy()), wide(array), strict=True)


def test_questions_about_dtypes_and_shapes_get_numpys_answers():
    every = [dtype for group in DTYPES.values() for dtype in group if dtype != BF16]
    spellings = [float, int, bool, complex, "f4", "float", "nonsense", None, 3]
    for a in every:
        ours = tensor(0, a).dtype
        for b in [*every, *(dtype.name for dtype in every), *(dtype.type for dtype in every), *spellings]:
            equal = b is not None and a == b
            assert (ours == b, b == ours, ours != b) == (equal, equal, not equal), (a, b)
        assert ours in {a.name}
        for b in (b for b in every if kind(a) == kind(b) and kind(np.result_type(a, b)) == kind(a)):
            assert (ext.result_type(a, b), ext.can_cast(a, b)) == (np.result_type(a, b), np.can_cast(a, b))
        for group in ("bool", "integral", "unsigned integer", "real floating", "numeric"):
            assert ext.isdtype(ours, group) == np.isdtype(a, group)
        if kind(a) != "b":
            info = "iinfo" if kind(a) == "i" else "finfo"
            assert getattr(ext, info)(ours).max == getattr(np, info)(a).max
    assert ext.broadcast_shapes((2, 1), 3, ()) == np.broadcast_shapes((2, 1), 3, ())


def test_everyday_numpy_idioms(device):
    v, keys = ext.asarray([10.0, 20.0, 30.0], device=device), ext.asarray([0, 1, 255], dtype=ext.uint8, device=device)
    v[(v > 15) * (v < 25)] = 0
    whole = ext.asarray([0, 2, 2**24 + 1], device=device)
    for found, expected in (
        (v, [10, 0, 30]),
        (v[(v > 15) + (v > 5)], [10, 30]),
        (keys == [0, 2, 255], [True, False, True]),
        (keys + enum.IntEnum("Step", "one").one, [1, 2, 0]),
        (ext.isin(ext.full(1, np.inf, ext.float16, device=device), 70_000), [False]),
        (ext.clip(whole, 0.5, 1.5), [0.5, 1.5, 1.5]),
        (ext.searchsorted(keys, 300), 3),
        (ext.searchsorted(keys, -0.5), 0),
        (ext.sum(ext.stack([v, v], 1), 0), [40, 40]),
        (whole > 2.0**24, [False, False, True]),
        (whole == ext.astype(whole, ext.float32), [True, True, False]),
        (ext.stack(divmod(v, 7) + divmod(60, v + 1)), [[1, 0, 4], [3, 0, 2], [5, 60, 1], [5, 0, 29]]),
    ):
        assert found.numpy().tolist() == expected
    assert (30 in v[None], 20 in v[None], None in v, v == None, v != "auto") == (True, False, False, False, True)  # noqa: E711


def test_extra_positional_arguments_are_refused_with_the_names_to_use():
    with pytest.raises(ext.errors.KindMismatch, match=r"^max: got 3 positional .* pass keepdims= by name"):
        ext.max(ext.ones(2), 0, True)


def test_no_public_op_or_operator_is_left_out():
    modules = {"": ext, "linalg.": ext.linalg, "fft.": ext.fft, "nn.": ext.nn}
    public = {prefix + name: getattr(module, name) for prefix, module in modules.items() for name in module.__all__}
    functions = {name for name, value in public.items() if inspect.isfunction(value)}
    assert functions == CASES.keys() | QUERIES | ELSEWHERE
    operator_names = {name for name, value in vars(operator).items() if inspect.isbuiltin(value)}
    methods = {name[2:-2] for name in vars(ext.DispatchTensor) if name[:2] == "__" and name in operator_names}
    assert methods - {"index", "getitem", "setitem", "contains"} == OPERATORS.keys()
