"""First and second derivatives of every differentiable op against PyTorch's, at zeros, ties and edges.

docs/ops.md explains where the two may differ: the rules in `compare`, and the points in `DIFFERENT`.
"""

import itertools
import math
import operator
import re

import numpy as np
import pytest
import torch
from ops.test_differential import CASES as EVERY_OP
from torch.nn import functional

import ext

INF, NAN = math.inf, math.nan
REALS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, 1e-3, 40.0, -800.0, 1e30, INF, -INF, NAN]
COMPLEXES = [0j, 1 + 0j, -1 + 0j, 1j, -1j, 2 + 0j, -2 + 0j, 0.5 + 0j, 2j, 0.5j, 0.5 - 2j]
ROWS = [
    [0, 0, 0],
    [0, -3, 0],
    [0, -3, 2],
    [2, 2, 2],
    [2, -2, 1],
    [-1, 3, 3],
    [1, 2, 3],
    [1, INF, 2],
    [-INF, 1, 1],
    [NAN, 1, 2],
]
FINITE_ROWS = ROWS[:7]
COMPLEX_ROWS = [[0j, 0, 0], [0, 3j, 0], [1j, -1, 0], [1 + 1j, 1 + 1j, 2]]
MATRICES = [
    [[0, 0], [0, 0]],
    [[1, 0], [0, 1]],
    [[3, 0], [0, -2]],
    [[1, -1], [1, 1]],
    [[0, 2], [0, 0]],
    [[1, 2], [3, 5]],
]
# Singular values have derivatives only where they differ from each other and from 0.
DISTINCT = [[[3, 0], [0, -2]], [[1, 2], [3, 5]], [[0, 1, 0], [2, 0, 2]], [[1j, 0], [2, 1 - 1j], [0, 3]]]

# Name -> the cases, each a label, ext's function, PyTorch's, and the lists of arguments.
CASES = {}


def case(name, arguments, theirs=None, ours=None, label=""):
    functions = ours or operator.attrgetter(name)(ext), theirs or operator.attrgetter(name)(torch)
    CASES.setdefault(name, []).append((label, *functions, arguments))


def grid(*axes):
    """One call of an elementwise op on every combination."""
    return [list(zip(*itertools.product(*axes)))]


def each(*axes):
    """A call for every combination."""
    return list(itertools.product(*axes))


def both(name, arguments, call, theirs=None, label=""):
    """A case in which `call` takes either library's function."""
    functions = operator.attrgetter(name)(ext), theirs or operator.attrgetter(name)(torch)
    case(name, arguments, lambda *a: call(functions[1], *a), lambda *a: call(functions[0], *a), label)


SMOOTH = (
    "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "sinh",
    "cosh", "tanh", "asinh", "acosh", "atanh", "reciprocal", "square", "negative", "positive", "abs", "real", "conj",
)  # fmt: skip
for name in (*SMOOTH, "floor", "ceil", "trunc", "round", "sign"):
    case(name, grid(REALS))
for name in (*SMOOTH, "imag", "sign"):
    case(name, grid(COMPLEXES), torch.sgn if name == "sign" else None, label="complex")
for name in ("add", "subtract", "multiply", "divide", "pow"):
    case(name, grid(COMPLEXES, COMPLEXES), label="complex")
    case(name, grid(REALS, REALS))
for name in ("remainder", "atan2", "hypot", "copysign", "logaddexp", "maximum", "minimum", "nextafter"):
    case(name, grid(REALS, REALS))
case("floor_divide", grid(REALS, REALS), lambda a, b: torch.div(a, b, rounding_mode="floor"))
for number in (0, 1, 2, 3, 5, -1, -2, 0.0, 1.0, 2.0, 0.5, 1.5, -0.5):
    both("pow", grid(REALS), lambda f, x, n=number: f(x, n), label=f"x ** {number}")
    both("pow", grid(REALS), lambda f, x, n=number: f(n, x), label=f"{number} ** x")
    both("pow", grid(COMPLEXES), lambda f, x, n=number: f(x, n), label=f"complex ** {number}")
both("where", grid(REALS, REALS), lambda f, a, b: f(a > b, a, b))
case("clip", grid(REALS, *[[0.0, 1.0, -1.0, INF, -INF]] * 2))
for ends in ((0, 1), (0, None), (None, 0), (1, 1), (2, 1)):
    both("clip", grid(REALS), lambda f, x, ends=ends: f(x, *ends), label=str(ends))
case("astype", grid(REALS), lambda x: x.to(torch.complex128), lambda x: ext.astype(x, ext.complex128))
case("asarray", each(ROWS), lambda x: torch.stack([x[0], x[0]]), lambda x: ext.asarray([x[0], x[0]]))

for rows, label in ((ROWS, ""), (COMPLEX_ROWS, "complex")):
    for name in ("sum", "prod", "mean"):
        case(name, each(rows), label=label)
    for name, correction in each(("var", "std"), (0, 1)):
        both(name, each(rows), lambda f, x, c=correction: f(x, correction=c), label=f"{label} {correction}")
    both("cumulative_sum", each(rows), lambda f, x: f(x, 0), torch.cumsum, label)
    both("cumulative_prod", each(rows), lambda f, x: f(x, 0), torch.cumprod, label)
    for order in (0, 1, 2, 3, 1.5, 0.5, -1, -2, -0.5, INF, -INF):
        both("linalg.vector_norm", each(rows), lambda f, x, p=order: f(x, ord=p), label=f"{label} {order}".strip())
for order in ("fro", "nuc", 1, -1, 2, -2, INF, -INF):
    matrices = DISTINCT if order in ("nuc", 2, -2) else MATRICES
    both("linalg.matrix_norm", each(matrices), lambda f, x, p=order: f(x, ord=p), label=str(order))
for name, theirs in (("max", torch.amax), ("min", torch.amin)):
    case(name, each(ROWS), theirs)
    both(name, each(MATRICES), lambda f, x: f(x, 1), theirs, "axis")
case("sort", each(ROWS), lambda x: torch.sort(x, stable=True)[0])
case(
    "sort",
    each(ROWS),
    lambda x: torch.sort(x, stable=True, descending=True)[0],
    lambda x: ext.sort(x, descending=True),
    "descending",
)
case("diff", each(ROWS))

for name in ("matmul", "linalg.matmul", "linalg.vecdot"):
    case(name, each(ROWS, ROWS[1::3]) + each(COMPLEX_ROWS, COMPLEX_ROWS[2:]))
case("vecdot", each(COMPLEX_ROWS, COMPLEX_ROWS[2:]), torch.linalg.vecdot)
case("linalg.outer", each(ROWS, ROWS[1::3]), torch.outer)
for name in ("tensordot", "linalg.tensordot"):
    case(name, each(MATRICES, MATRICES[4:]), torch.tensordot)
case("linalg.trace", each(MATRICES), torch.trace)

SQUARES = [[[1, 2], [3, 5]], [[0, 2], [-1, 0.5]], [[1j, 2], [0.5, 1 - 1j]]]
HERMITIAN = each([[[2, 1], [1, 3]], [[4, 1j, 0], [-1j, 3, 1], [0, 1, 2]]])
OBLONG = each([*DISTINCT[1:], [[1j, 0, 1], [2, 1 - 1j, 0]], [[1, 0], [2, 1], [0, 3], [1, 1]]])


def sizes(parts):
    """One number from several results, whatever the signs and phases of their vectors."""
    return sum(((1 + abs(part) ** 2) ** 2)[..., 0].sum() + (abs(part) ** 2)[0].sum() for part in parts)


def adjoint(x):
    return (torch if isinstance(x, torch.Tensor) else ext).conj(x).mT


def complement(basis, k):
    """The projection on the columns after the first k."""
    return basis[:, k:] @ adjoint(basis[:, k:])


def without_full_basis(x):
    return torch.eye(len(x)) - x @ torch.linalg.pinv(x)


for name in ("inv", "det"):
    case(f"linalg.{name}", each(SQUARES))
case("linalg.eigvalsh", HERMITIAN)
for name in ("svdvals", "pinv"):
    case(f"linalg.{name}", OBLONG)
case("linalg.solve", each(SQUARES[:2], [[1, 2], *SQUARES[:1]]) + each(SQUARES[2:], SQUARES[2:]))
case("linalg.cross", each(FINITE_ROWS[2:4], FINITE_ROWS[5:]))
both("linalg.slogdet", each(SQUARES), lambda f, x: f(x)[0] + f(x)[1])
for upper in (False, True):  # on its own, PyTorch's complex gradient has a part that is not Hermitian
    both("linalg.cholesky", HERMITIAN, lambda f, x, upper=upper: f(x + adjoint(x), upper=upper), label=str(upper))
both("linalg.eigh", HERMITIAN, lambda f, x: sizes(f(x)))
both("linalg.eig", each(SQUARES), lambda f, x: sum((abs(part) ** 4).sum() for part in f(x)))
both("linalg.qr", OBLONG, lambda f, x: sizes(f(x)))
both("linalg.svd", OBLONG, lambda f, x: sizes(f(x, full_matrices=False)))
both("linalg.svd", OBLONG, lambda f, x: operator.matmul(*f(x, full_matrices=False)[::2]), label="polar")
case("linalg.svd", OBLONG[2::2], without_full_basis, lambda x: complement(ext.linalg.svd(x).U, 2), "full")
case("linalg.qr", OBLONG[2::2], without_full_basis, lambda x: complement(ext.linalg.qr(x, "complete").Q, 2), "full")
for count in (0, 3, -2):
    both("linalg.matrix_power", each(SQUARES), lambda f, x, n=count: f(x, n), label=str(count))
case("median", each([[1, 3, 2], [4, -1, 0, 2]]), lambda x: torch.quantile(x, 0.5))
both("split", each(ROWS), lambda f, x: f(x, [1])[1], torch.tensor_split)
case("bincount", each(FINITE_ROWS), lambda w: torch.stack([w[1], w[0] + w[2]]), lambda w: ext.bincount([1, 0, 1], w))

EDGES = each([[[0, INF], [NAN, -0.0]], [[2, 2], [2, 2]]])
for name in ("linalg.diagonal", "tril", "triu"):
    case(name, EDGES)
for name in ("matrix_transpose", "linalg.matrix_transpose"):
    case(name, EDGES, torch.t)
for name, theirs, rest in (
    ("reshape", None, [(4,)]),
    ("broadcast_to", None, [(3, 2, 2)]),
    ("permute_dims", torch.permute, [(1, 0)]),
    ("moveaxis", None, [0, 1]),
    ("expand_dims", torch.unsqueeze, [1]),
    ("squeeze", None, []),
    ("flip", None, [(0,)]),
    ("roll", None, [1]),
    ("tile", None, [(2, 1)]),
    ("repeat", torch.repeat_interleave, [2]),
    ("fft.fftshift", None, []),
    ("fft.ifftshift", None, []),
):
    both(name, EDGES, lambda f, x, rest=rest: f(x, *rest), theirs)
for name in ("concat", "stack"):
    both(name, EDGES, lambda f, x: f([x, x], 1))
both("unstack", EDGES, lambda f, x: f(x)[1], torch.unbind)
both("broadcast_arrays", EDGES, lambda f, x: f(x, x[0])[1], torch.broadcast_tensors)
both("meshgrid", EDGES, lambda f, x: f(x[0], x[1], indexing="xy")[0])


def indices(x, values):
    return torch.tensor(values) if isinstance(x, torch.Tensor) else ext.asarray(values, device=x.device)


both("take", each(ROWS), lambda f, x: f(x, indices(x, [1, 1, 0])))
both("take_along_axis", each(ROWS), lambda f, x: f(x, indices(x, [1, 1, 0]), 0), torch.take_along_dim)

for name in (name for name in ext.fft.__all__ if "fft" in name and not name.endswith(("freq", "shift"))):
    case(f"fft.{name}", each(MATRICES[::4]))
case(
    "fft.convolve",
    each(FINITE_ROWS, ROWS[1:2]),
    lambda x, h: functional.conv1d(x[None], h.flip(0)[None, None], padding=2)[0],
)
WINDOW = torch.hann_window(4, dtype=torch.float64)
both(
    "fft.stft",
    each([[0, 0, 1, 1, 0, -2]]),
    lambda f, x: f(x, 4),
    lambda x, n: torch.stft(x, n, window=WINDOW, return_complex=True),
)
both("fft.istft", each([COMPLEX_ROWS[:3]]), lambda f, x: f(x, 4), lambda x, n: torch.istft(x, n, window=WINDOW))

LOGITS = [*ROWS, [800, 0, -800], [-INF, -INF, 1]]
both("nn.softmax", each(LOGITS), lambda f, x: f(x, 0), torch.softmax)
both("nn.log_softmax", each(LOGITS), lambda f, x: f(x, 0), torch.log_softmax)
both("nn.cross_entropy", each(LOGITS), lambda f, x: f(x[None], indices(x, [2])), functional.cross_entropy)
case("nn.rms_norm", each(ROWS, ROWS[2:3]), lambda x, w: functional.rms_norm(x, (3,), w, 1e-6))
case("nn.layer_norm", each(ROWS, ROWS[2:3], ROWS[:1]), lambda x, w, b: functional.layer_norm(x, (3,), w, b))
case("nn.linear", each(MATRICES[::2], MATRICES[4:], [[0, 1]]), functional.linear)
both("einsum", each(MATRICES, MATRICES[4:]), lambda f, a, b: f("ij,kj->ik", a, b), torch.einsum)
for rank in (1, 2, 3):
    both(
        f"nn.conv{rank}d",
        each(ROWS[:3], ROWS[1:2]),
        lambda f, x, w, at=(None,) * (rank + 1): f(x[at], w[:2][at]),
        getattr(functional, f"conv{rank}d"),
    )
both("nn.embedding", EDGES, lambda f, w: f(indices(w, [1, 1]), w), functional.embedding)
both(
    "nn.routed_linear",
    each(MATRICES[::2], [MATRICES[4:]]),
    lambda f, x, w: f(x, w, indices(x, [1, 1])),
    lambda x, w, e: (w[e] @ x[..., None])[..., 0],
)


# A case's name and label -> the arguments at which ext differs on purpose.
DIFFERENT = {
    ("asin", "complex"): lambda z: (z.imag == 0) & (z.real > 1),
    ("acos", "complex"): lambda z: (z.imag == 0) & (z.real > 1),
    ("pow", "complex"): lambda a, b: ((a == 0) & (b.real <= 1)) | (b == 0),
    ("pow", "complex ** -2"): lambda z: z == 0,
    ("pow", "x ** 0.5"): lambda x: (x == 0) & np.signbit(x),
    ("pow", "x ** 1.5"): lambda x: (x == 0) & np.signbit(x),
    ("hypot", ""): lambda a, b: (a == 0) & (b == 0),
    ("clip", ""): lambda x, low, high: ((x < low) & (low == high)) | (np.isnan(x) & (high < low)),
}

# Ops with no gradient, or none in PyTorch. `tests/nn` has the gradient of `rope`, which is linear.
WITHOUT = re.compile(
    r"bitwise_.*|logical_.*|is.*|(not_)?equal|less.*|greater.*|signbit|any|all|arg.*|count_nonzero|nonzero|searchsorted"
    r"|(empty|zeros|ones|full)(_like)?|eye|arange|linspace|unique_.*|linalg\.matrix_rank|fft\.r?fftfreq|nn\.(rope|paged_.*)"
)


def weights(shape, is_complex):
    """Fixed, unequal and not 0."""
    steps = np.arange(math.prod(shape)).reshape(shape) % 3
    return np.asarray(1.5 + steps + (0.5j - 1j * steps if is_complex else 0))


def torch_derivatives(function, arrays):
    """The gradient for each argument, and then the gradients of each of those."""
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]

    def pull(y):
        if not y.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        weight = torch.tensor(weights(y.shape, y.is_complex()))
        return torch.autograd.grad(y, leaves, weight, create_graph=True, materialize_grads=True)

    first = pull(function(*leaves))
    return [[g.numpy(force=True) for g in row] for row in (first, *map(pull, first))]


def ext_derivatives(function, arrays, device):
    def pull(inner):
        def pulled(*args):
            y, back = ext.vjp(inner, *args)
            return back(ext.asarray(weights(y.shape, y.dtype.is_complex), device=device))

        return pulled

    tensors = [ext.asarray(array, device=device) for array in arrays]
    yield [g.numpy() for g in pull(function)(*tensors)]
    for position in range(len(arrays)):
        yield [g.numpy() for g in pull(lambda *args, k=position: pull(function)(*args)[k])(*tensors)]


def compare(name, device):
    for label, ours, theirs, arguments in CASES[name]:
        for args in arguments:
            arrays = [np.array(arg, complex if np.iscomplexobj(arg) else float) for arg in args]
            elementwise = isinstance(args[0], tuple)
            each_or_any = (lambda mask: mask) if elementwise else np.any
            undefined = each_or_any(np.isnan(theirs(*map(torch.tensor, arrays)).numpy(force=True)))
            extreme = sum(each_or_any(~np.isfinite(array)) for array in arrays) > 0
            excused = DIFFERENT[name, label](*arrays) if (name, label) in DIFFERENT else False
            rows = zip(ext_derivatives(ours, arrays, device), torch_derivatives(theirs, arrays), strict=True)
            for row, (founds, expecteds) in enumerate(rows):
                for column, (found, expected) in enumerate(zip(founds, expecteds, strict=True)):
                    same = np.isclose(found, expected, 1e-7, 1e-9, equal_nan=True)
                    if np.iscomplexobj(expected):
                        same |= ~np.isfinite(found) & ~np.isfinite(expected)
                    free = (np.isnan(expected) & (extreme | (row > 0))) | (np.isnan(found) & undefined)
                    wrong = ~(same | free | excused)
                    where = [array[wrong] for array in arrays] if elementwise else args
                    what = f"derivative {column}" + f" of derivative {row - 1}" * (row > 0)
                    assert not wrong.any(), (
                        f"{name} {label}: {what} at {where} is {found[wrong]}, not {expected[wrong]}"
                    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_first_and_second_derivatives_are_pytorchs(name):
    compare(name, "ndarray")


@pytest.mark.parametrize("name", ["abs", "atan2", "reciprocal"])
def test_they_are_so_in_compiled_kernels(name):
    compare(name, "cpu")


def test_no_differentiable_op_is_left_out():
    assert {name for name in EVERY_OP if not WITHOUT.fullmatch(name)} - CASES.keys() == set()


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (lambda x: ext.linalg.vector_norm(x, ord=0.5), [0, -3], [0, -1]),
        (lambda x: ext.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: ext.clip(x[0], x[1], x[1]), [0, 1], [0, 1]),
        (lambda x: ext.where(x[0] > 0, ext.sqrt(x[0]), x[1]), [-1, 1], [0, 1]),
        (lambda x: ext.linalg.matrix_norm(x, ord="nuc"), [[0, 2], [0, 0]], [[0, 1], [0, 0]]),
        (lambda x: ext.linalg.matrix_norm(x, ord=2), [[1, 0], [0, 1]], [[0.5, 0], [0, 0.5]]),
        (lambda x: ext.sum(ext.unique_values(x)), [2, 2, 0], [1, 0, 1]),
    ],
)
def test_the_gradients_that_the_manual_states(function, at, expected):
    assert ext.grad(function)(ext.asarray(at, dtype=ext.float32, device="ndarray")).numpy().tolist() == expected


def test_a_third_derivative_of_singular_values_is_refused():
    def total(function):
        return lambda x: ext.sum(ext.grad(function)(x) ** 2)

    with pytest.raises(ext.errors.NoGradient):
        ext.grad(total(total(lambda x: ext.linalg.matrix_norm(x, ord=2))))(
            ext.asarray([[1.0, 2], [3, 5]], device="ndarray")
        )
