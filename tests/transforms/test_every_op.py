"""`vmap` and `jvp` on every built-in op: against a loop over examples, and against finite differences."""

import itertools
import random
import re
import zlib

import numpy as np
import pytest

import ext
from ext import fft, linalg, nn, quant
from ext import lang as kl
from ext.dispatch import trees
from ext.dispatch.declare import OPS
from ext.transforms import batches, batching_rules, bodies, tangent_rules

SIZE = 3


@kl.func
def tilted(s, b, h, i, j):
    return s + 0.3 * b * j


def written(x, key, value):
    y = ext.asarray(x, copy=True)
    y[key] = value
    return y


def cached(pool, positions, values):
    pool = ext.asarray(pool, copy=True)
    nn.paged_write(pool, ext.asarray([[2, 0], [1, -1]], device=pool.device), positions, values)
    return pool


def packed(w, scheme="int8"):
    return quant.quantize(w.detach().astype(ext.float32), scheme, block="channel")


def definite(a):
    return a @ a.mT + 3 * ext.eye(a.shape[-1], dtype=a.dtype, device=a.device)


# An expression of a, b, c and so on, then those arguments. A letter gives the kind, and numbers the shape: f is any
# float, u lies in (0.1, 0.9), z is complex, m a mask, k a key, and i<n> an integer below n. F is never perturbed.
_REAL = "abs acos asin asinh atan atanh ceil cos cosh exp expm1 floor log log10 log1p log2 negative positive reciprocal"
_REAL += " round sign sin sinh sqrt square tan tanh trunc isfinite isinf isnan signbit"
_PAIRS = "add subtract multiply divide pow atan2 copysign hypot logaddexp maximum minimum remainder floor_divide"
_PAIRS += " nextafter equal not_equal less less_equal greater greater_equal"
_BITS = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
CASES = [
    *(f"ext.{name}(a) | u2,3" for name in _REAL.split()),
    *(f"ext.{name}(a, b) | u3 u2,1" for name in _PAIRS.split()),
    *(f"ext.{name}(a, b) | i4:3 i4:" for name in _BITS.split()),
    *(f"ext.logical_{name}(a, b) | m3 m2,3" for name in ("and", "or", "xor")),
    *(f"ext.{name}(a) | z2,3" for name in ("real", "imag", "conj", "abs", "exp")),
    *(f"nn.{name}(a) | f2,3" for name in ("erf", "gelu", "relu", "sigmoid", "silu", "softmax", "log_softmax")),
    *(f"ext.{name}(a), ext.{name}(a, axis=0, keepdims=True) | f2,3" for name in ("sum", "prod", "mean", "max", "min")),
    *(f"ext.{name}(a, keepdims=True), ext.{name}(a, axis=-2) | f2,3" for name in ("argmax", "argmin", "var", "std")),
    *(f"ext.{name}(a), ext.{name}(a, axis=1) | m2,3" for name in ("any", "all", "count_nonzero")),
    *(
        f"fft.{name}(a) | z2,4"
        for name in [
            "fft",
            "ifft",
            "irfft",
            "hfft",
            "fft2",
            "ifft2",
            "irfft2",
            "hfft2",
            "fftn",
            "ifftn",
            "irfftn",
            "hfftn",
        ]
    ),
    *(
        f"fft.{name}(a) | f2,4"
        for name in ["rfft", "ihfft", "rfft2", "ihfft2", "rfftn", "ihfftn", "fftshift", "ifftshift"]
    ),
    *(f"nn.{kind}_pool{n}d(a, 2, 1, 1) | f1,2{',3' * n}" for kind in ("max", "avg") for n in (1, 2, 3)),
    *"""
    ext.acosh(a + 1), ext.bitwise_invert(b), ext.logical_not(c) | u3 i4:2 m2
    a * b + 2 / a | z2 f2,2
    ext.where(a, b, c), ext.clip(b, c, 0.5) | m3 f2,3 f
    ext.sum(a), ext.max(a), a + b | f f3
    ext.astype(a, ext.complex128), ext.astype(a, ext.int32), ext.asarray([a, a], copy=True) | f3
    ext.full((2, 3), a), ext.full_like(b, a), ext.zeros_like(b), ext.ones_like(b) | f f2
    ext.reshape(a.T, -1), ext.permute_dims(a, (1, 0)), ext.matrix_transpose(a), ext.flip(a, 0) | f2,3
    ext.expand_dims(a, 1), ext.squeeze(a), ext.moveaxis(a, 0, -1), ext.broadcast_to(a, (2, 2, 4, 3)) | f2,1,3
    ext.broadcast_arrays(a, b), ext.meshgrid(b, b), ext.unstack(a), ext.split(b, 3) | f2,1 f3
    ext.concat([a, b], axis=-1), ext.concat([a, b], axis=None), ext.stack([a, a * 2], axis=1) | f2,3 f2,1
    ext.concat([a, b]) | f2 i4:3
    ext.tril(a), ext.triu(a, k=1), ext.roll(a, 1, 0), ext.roll(a, 2) | f2,3
    ext.tile(a, (2, 1)), ext.repeat(a, 2, axis=1) | f2,3
    ext.diff(a, prepend=b), ext.median(a, axis=1), ext.median(a) | f2,4 f2,1
    ext.cumulative_sum(a, axis=0), ext.cumulative_prod(a, axis=1, include_initial=True) | f2,3
    ext.sort(a, axis=0), ext.argsort(a), ext.top_k(a, 2) | f2,4
    ext.searchsorted(ext.sort(a), b) | F4 F2,2
    ext.isin(a, b) | i4:3 i4:2
    ext.take(a, b, axis=1), a[:, b], a[b[0, 0] % 2], a[1, ::-1] | f2,3 i3:2,2
    ext.take_along_axis(a, b, axis=0), a[b, b] | f3,3 i3:2,3
    a[ext.asarray([True, False, True])] | f3,2
    ext.index_add(a, b, c, axis=1) | f2,3 i3:4 f2,4
    ext.bincount(ext.asarray([0, 2, 2]), a) | f3
    written(a, b, c) | f3,2 i3:4 f4,2
    written(a, (slice(None), b), c) | f2,3 i3:4 f4
    written(a, (1, slice(1, None)), b), written(a, c, b), written(a, c, 2.0) | f2,3 f m2,3
    ext.matmul(a, b), a @ b[:, 0], a[0] @ b, a[0] @ b[:, 0] | f2,3 f3,2
    a @ b, c @ b, a @ c | f2,1,2,3 f2,3,2 f3
    a @ b | z2,2 z2,2
    ext.tensordot(a, b, axes=1), ext.vecdot(a, b.T), linalg.outer(a[0], b[0]), ext.einsum('ij,jk->ki', a, b) | f2,3 f3,2
    linalg.cholesky(definite(a)), linalg.inv(definite(a)), linalg.det(a), linalg.slogdet(a) | f3,3
    linalg.solve(definite(a), b), linalg.solve(definite(a), b[:, 0]) | f3,3 f3,2
    linalg.eigvalsh(definite(a)), linalg.eigh(definite(a))[1] ** 2 | f3,3
    ext.sum(linalg.eigvals(a) ** 3), ext.sum(ext.abs(linalg.eig(a)[1])) | f2,2
    linalg.qr(a), linalg.svd(a, full_matrices=False)[0] ** 2 | f3,2
    linalg.svdvals(a), linalg.matrix_norm(a, ord='nuc') | f3,2
    linalg.pinv(a), linalg.matrix_rank(a), linalg.matrix_norm(a), linalg.vector_norm(a, axis=0, ord=3) | f3,2
    linalg.matrix_power(a, 3), linalg.trace(a), linalg.diagonal(a, offset=1), linalg.cross(a, b) | f3,3 f3
    fft.fft(a, n=3, axis=0), fft.convolve(a, b) | f2,4 f3
    fft.stft(a, 4, 2, b) | f8 u4
    fft.istft(a, 4, 2, b) | z3,3 U4
    nn.softmax(a, 0), nn.pad(a, ((1, 0), (0, 2)), constant_values=2), nn.pad(a, 1, 'reflect') | f2,3
    nn.linear(a, b, c) | f2,3 f4,3 f4
    nn.linear(a, packed(b), c) | f2,4 F3,4 f3
    nn.embedding(a, b) | i3:2 f3,2
    nn.embedding(a, packed(b)), quant.dequantize(packed(b, 'int4')) | i3:2 F3,8
    nn.routed_linear(a, b, c - 1) | f3,2 f2,3,2 i4:3
    nn.routed_linear(a, packed(b), c) | f3,4 F2,3,4 i2:3
    nn.rms_norm(a, b), nn.layer_norm(a, b, c) | f2,3 f3 f3
    nn.group_norm(a, 2, b), nn.batch_norm(a, weight=b, training=True), nn.batch_norm(a, b, b * b + 1) | f2,4,2 f4
    nn.cross_entropy(a, b), nn.cross_entropy(a, b, reduction='none', ignore_index=1) | f2,3 i3:2
    nn.conv1d(a, b, c, groups=2, padding=1) | f2,4,3 f2,2,2 f2
    nn.conv2d(a, b, stride=2) | f2,3,3 f1,2,2,2
    nn.conv3d(a, b) | f1,1,2,2,2 f2,1,1,2,1
    nn.rope(a, b), nn.rope(a, b, frequencies=c, interleaved=True) | f2,3,1,4 i5:3 F1
    nn.attention(a, b, c, causal=True) | f2,3,2,2 f2,3,1,2 f2,3,1,2
    nn.attention(a, b, b, mask=c, lengths=d + 1, score=tilted) | f2,2,1,2 f2,3,1,2 f2,3 i3:2
    nn.paged_attention(a, b, b * 2, c, d + 1) | f2,2,2 f3,2,1,2 i3:2,2 i4:2
    cached(a, b, c) | f3,2,1,2 i4:2 f2,1,2
    nn.dropout(a, 0.5, b) | f2,3 k
    ext.random.split(a), ext.random.fold_in(a, b), ext.random.bits(a, 2), ext.random.permutation(a, 4) | k i9:
    ext.random.uniform(a, 3), ext.random.normal(a), ext.random.integers(a, 0, 9), ext.random.bernoulli(a, b) | k U3
    """.strip().split("\n    "),
]
#: Their results' shapes depend on values, so no batch can hold them. `test_vmap.py` has the refusals.
DATA_DEPENDENT = {"nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values", "allclose"}
#: Kernels' implementations call these, and those never run on a transform's tensors.
BELOW_KERNELS = re.compile(r"ext\.(linalg\.cores\.\w+|primitives\.lanewise|sort_words|quant\.sort_columns)")


class Case:
    def __init__(self, text):
        source, specs = text.split(" | ")
        self.specs, self.rng = specs.split(), np.random.default_rng(zlib.crc32(text.encode()))
        function = eval(f"lambda {', '.join('abcd'[: len(self.specs)])}: ({source},)", globals())
        self.f = lambda *args: trees.leaves(function(*args), ext.Tensor)
        self.floats = [n for n, spec in enumerate(self.specs) if spec[0] in "fuz"]
        self.tolerance = 2e-3 if "packed" in text else 1e-6
        self.step = 1e-2 if "packed" in text else 1e-6

    def draw(self, position, *lead):
        kind, rest = self.specs[position][0], self.specs[position][1:]
        bound, _, extents = rest.rpartition(":")
        shape, rng = (*lead, *(int(n) for n in extents.split(",") if n)), self.rng
        makers = {
            "f": lambda: rng.normal(size=shape),
            "u": lambda: rng.uniform(0.1, 0.9, shape),
            "z": lambda: rng.normal(size=shape) + 1j * rng.normal(size=shape),
            "m": lambda: rng.random(shape) < 0.5,
            "i": lambda: rng.integers(int(bound), size=shape),
            "k": lambda: rng.integers(1 << 32, size=(*lead, 2), dtype=np.uint32),
        }
        return ext.asarray(np.asarray(makers[kind.lower()]()))

    def arguments(self, axes):
        return [self.draw(n, *[SIZE] * (axis is not None)) for n, axis in enumerate(axes)]

    def patterns(self, count):
        """Which arguments are mapped: all, and then some of the other choices."""
        every = [axes for axes in itertools.product((0, None), repeat=len(self.specs)) if 0 in axes]
        return every[:1] + random.Random(str(self.specs)).sample(every[1:], min(count, len(every) - 1))

    def loss(self, f):
        """A real number that depends on each float result in a way that is not linear."""
        return lambda *args: sum(ext.sum(ext.sin(ext.real(x * (1 + 2j)))) for x in f(*args) if x.kind == "float")

    def by_differences(self, f, args, tangents):
        ends = [f(*(x if t is None else x + h * t for x, t in zip(args, tangents))) for h in (self.step, -self.step)]
        pairs = zip(*(trees.leaves(end, ext.Tensor) for end in ends))
        return [(a - b) / (2 * self.step) for a, b in pairs if a.kind == "float"]

    def directions(self, args, chosen):
        """Tangents for the chosen arguments."""
        return [
            self.draw(n, *[SIZE] * (x.ndim > self.draw(n).ndim)) if n in chosen else None for n, x in enumerate(args)
        ]

    def same(self, found, wanted, looser=1):
        found, wanted = trees.leaves(found, ext.Tensor), trees.leaves(wanted, ext.Tensor)
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]
        for a, b in zip(found, wanted):
            assert a.device.level is None and not a.tracked
            np.testing.assert_allclose(a.numpy(), b.numpy(), self.tolerance * looser, self.tolerance * looser)


def looped(f, axes):
    def mapped(*args):
        rows = [f(*(x if axis is None else x[n] for x, axis in zip(args, axes))) for n in range(SIZE)]
        return [ext.stack(column) for column in zip(*(trees.leaves(row, ext.Tensor) for row in rows))]

    return mapped


@pytest.fixture(autouse=True)
def no_loops(monkeypatch):
    monkeypatch.setenv("EXT_DEVICE", "ndarray")
    monkeypatch.setattr(batches.Batch, "_by_loop", lambda self, op, args: pytest.fail(f"{op.id} ran in a loop"))


def sampled(texts, one_in):
    return [pytest.param(t, marks=pytest.mark.slow if zlib.crc32(t.encode()) % one_in else ()) for t in texts]


@pytest.mark.parametrize("text", CASES)
def test_a_batch_equals_a_loop_and_a_tangent_equals_finite_differences(text):
    case = Case(text)
    for axes in case.patterns(3):
        args = case.arguments(axes)
        case.same(ext.vmap(case.f, axes)(*args), looped(case.f, axes)(*args))
    args = case.arguments([None] * len(case.specs))
    for chosen in {tuple(case.floats), *((n,) for n in case.floats)}:
        tangents = case.directions(args, chosen)
        result, found = ext.jvp(case.f, args, tangents)
        case.same(result, case.f(*args))
        case.same(found, case.by_differences(case.f, args, tangents)) if "nextafter" not in text else None


_SMOOTH = [
    t
    for t in CASES[CASES.index("a * b + 2 / a | z2 f2,2") :]
    if re.search(r"\| .*\b[fuz]", t) and "paged_att" not in t and "cached" not in t
]


@pytest.mark.parametrize("text", sampled(_SMOOTH, 4))
def test_transforms_compose_with_grad_and_each_other(text):
    case = Case(text)
    loss, floats = case.loss(case.f), tuple(case.floats)
    gradient = ext.grad(loss, floats)
    for axes in case.patterns(1):
        args, batch, loop = case.arguments(axes), ext.vmap(case.f, axes), looped(case.f, axes)
        case.same(ext.vmap(gradient, axes)(*args), looped(gradient, axes)(*args))
        case.same(ext.grad(case.loss(batch), floats)(*args), ext.grad(case.loss(loop), floats)(*args))
    tangents = case.directions(args, floats)
    case.same(ext.jvp(batch, args, tangents), ext.jvp(loop, args, tangents))
    if "packed" in text:
        return
    args = case.arguments([None] * len(case.specs))
    tangents = case.directions(args, floats)
    wanted = case.by_differences(gradient, args, tangents)
    case.same(ext.jvp(gradient, args, tangents)[1], wanted, 100)
    if "svdvals" not in text:
        case.same(ext.grad(lambda *xs: ext.jvp(loss, xs, tangents)[1], floats)(*args), wanted, 100)


def test_every_function_of_tensors_has_a_case():
    used = set(re.findall(r"(\w+)\(", " ".join(CASES))) | {"paged_write", "quantize"} | DATA_DEPENDENT
    for module in (ext, nn, fft, linalg, quant, ext.random):
        for name in set(module.__all__) - used:
            op = getattr(getattr(module, name), "__ext_op__", None)
            takes_tensors = op and any(schema.all_kinds() for schema in op.schemas)
            assert not takes_tensors or BELOW_KERNELS.fullmatch(op.id), f"{module.__name__}.{name} has no case"


def test_every_built_in_op_has_a_rule_or_a_body():
    for module in (fft, linalg, nn, quant, ext.random):  # each declares its ops when they are first named
        [getattr(module, name) for name in module.__all__]
    for id, op in list(OPS.items()):
        if not id.startswith("ext.") or BELOW_KERNELS.fullmatch(id) or not any(s.all_kinds() for s in op.schemas):
            continue
        own = "backward" in op.rules and not op.options.views and id not in bodies.DIFFERENTIABLE
        assert batching_rules.of(op) or (bodies.of(op, "vmap") and not own), f"{id} has no way to run on a batch"
        floats = any("float" in schema.all_kinds() for schema in op.schemas) and op.result.may_hold_floats()
        derived = tangent_rules.of(op) or "backward" in op.rules or bodies.of(op, "jvp")
        assert derived or not floats, f"{id} has no tangent"
    assert batching_rules.RULES.keys() | tangent_rules.RULES.keys() | bodies.DIFFERENTIABLE <= set(OPS)
