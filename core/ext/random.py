"""Counter-based random numbers: a key and a position decide each one, so the bits are the same on every backend.

The generator is Threefry-2x32 with 20 rounds. A key is a uint32 tensor of shape (2,), and results are on its device.
Using a key twice gives the same numbers twice: `split` it first.
"""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.dispatch.declare import extension
from ext.dispatch.tensor import BoolTensor, DispatchTensor, FloatTensor, IntTensor
from ext.dtypes import DType, uint32
from ext.errors import DTypeError, InvalidArgument, ResourceLimit
from ext.lang.randomness import fraction, gaussian, threefry
from ext.ops import checks
from ext.ops.creation import Shape, Where

__all__ = ["bernoulli", "bits", "fold_in", "integers", "key", "normal", "permutation", "split", "uniform"]


@kl.func
def _high_product(a: Any, b: Any) -> Any:
    """The high word of a product, with no 64-bit integers."""
    middle = (a >> 16) * (b & 0xFFFF) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16)
    return (a >> 16) * (b >> 16) + (middle >> 16) + ((a & 0xFFFF) * (b >> 16) + (middle & 0xFFFF) >> 16)


@kl.elementwise
def _draw(k0: Any, k1: Any, position: Any, span: Any, what: kl.Const[str], bits: kl.Const[int]) -> Any:
    a, b = threefry(k0, k1, position)
    if what == "pair":
        return a, b
    if what == "bits":
        return a ^ b
    if what == "uniform":
        return fraction(a, b, bits)
    if what == "below":  # the top word of a 64-bit fraction times the span, whose bias is under 2^-32
        size = kl.cast(span, uint32)
        return _high_product(a, size) + kl.cast(a * size + _high_product(b, size) < a * size, uint32)
    return gaussian(k0, k1, position, bits)


@kl.elementwise
def _threshold(p: Any) -> Any:
    """Whether p is at least 1, and the first two words of its binary fraction. Every step is exact."""
    scaled = kl.where(p > 0, p, 0) * 2.0**32
    return p >= 1, kl.cast(scaled, uint32), kl.cast((scaled - kl.floor(scaled)) * 2.0**32, uint32)


@kl.elementwise
def _hit(k0: Any, k1: Any, position: Any, certain: Any, high: Any, low: Any) -> Any:
    """Whether a uniform fraction of two words lies below a threshold. It starts with the bits of `uniform`."""
    a, b = threefry(k0, k1, position)
    return certain | (a ^ b < high) | ((a ^ b == high) & (a < low))


def _words(subject: str, key: DispatchTensor) -> tuple[DispatchTensor, DispatchTensor]:
    if key.shape != (2,) or key.dtype is not uint32:
        raise InvalidArgument(f"{subject}: a key is uint32[2], got {key.dtype}{list(key.shape)}; use ext.random.key")
    return key[0], key[1]


def _counters(subject: str, key: DispatchTensor, shape: Shape) -> tuple[DispatchTensor, ...]:
    """The key's two words, and the position of each number."""
    extents = checks.shape_of(subject, shape)
    if math.prod(extents) >> 31:
        raise ResourceLimit.over(subject, "numbers from one key", math.prod(extents), (1 << 31) - 1)
    positions = ops.reshape(ops.arange(math.prod(extents), dtype=uint32, device=key.device), extents)
    return *_words(subject, key), positions


def _drawn(subject: str, key: DispatchTensor, shape: Shape, what: str, bits: int = 0, span: int = 0) -> Any:
    return _draw(*_counters(subject, key, shape), uint32.dtype.type(span), what, bits)


def _real(subject: str, dtype: DType | None) -> tuple[DType, int]:
    """A float dtype, and the bits of its mantissa."""
    found = dtypes.as_dtype(dtype or dtypes.float32)
    if not found.is_float:
        raise DTypeError(f"{subject}: dtype={found} is no real floating-point type")
    return found, round(-math.log2(ops.finfo(found).eps))


def key(seed: int, *, device: Where = None) -> DispatchTensor:
    """The key for a seed of up to 64 bits."""
    (number,) = checks.integers("random.key", "seed", [seed])
    if not -(1 << 63) <= number < 1 << 64:
        raise InvalidArgument(f"random.key: the seed {seed} does not fit in 64 bits")
    return ops.asarray(list(divmod(number % (1 << 64), 1 << 32)), dtype=uint32, device=device)


@extension(name="ext.random")
class _Random:
    @staticmethod
    def split(key: IntTensor, count: int = 2) -> IntTensor:
        """Independent new keys, as [count, 2]."""
        return ops.stack(_drawn("split", key, [count], "pair"), axis=-1)

    @staticmethod
    def fold_in(key: IntTensor, data: IntTensor | int) -> IntTensor:
        """A new key for the low 32 bits of an integer, such as a step's number."""
        low = data if isinstance(data, DispatchTensor) else uint32.dtype.type(data % (1 << 32))
        return ops.stack(_draw(*_words("fold_in", key), low, 0, "pair", 0), axis=-1)

    @staticmethod
    def bits(key: IntTensor, shape: Shape = ()) -> IntTensor:
        """Uniform uint32."""
        found: DispatchTensor = _drawn("bits", key, shape, "bits")
        return found

    @staticmethod
    def uniform(key: IntTensor, shape: Shape = (), *, dtype: DType | None = None) -> FloatTensor:
        """Uniform in [0, 1); float32 unless `dtype` says otherwise."""
        wanted, mantissa = _real("uniform", dtype)
        return ops.astype(_drawn("uniform", key, shape, "uniform", mantissa), wanted, copy=False)

    @staticmethod
    def normal(key: IntTensor, shape: Shape = (), *, dtype: DType | None = None) -> FloatTensor:
        """Standard normal. Backends differ in the last bits, as their logarithms and cosines do."""
        wanted, mantissa = _real("normal", dtype)
        return ops.astype(_drawn("normal", key, shape, "normal", max(mantissa, 23)), wanted, copy=False)

    @staticmethod
    def bernoulli(key: IntTensor, p: FloatTensor | float, shape: Shape | None = None) -> BoolTensor:
        """True with probability `p`, to within 2^-64. Its shape is that of `p`, broadcast with any that is given."""
        if isinstance(p, DispatchTensor):
            if p.dtype.is_complex:
                raise DTypeError(f"bernoulli: p must be real, got {p.dtype}")
            threshold = _threshold(p)
        elif math.isnan(checks.real("bernoulli", "p", p)):
            raise InvalidArgument("bernoulli: p is NaN")
        else:  # on the host, since float32 would round 1 - 1e-9 to 1
            words = divmod(int(math.ldexp(p, 64)) if 0 < p < 1 else 0, 1 << 32)
            threshold = bool(p >= 1), *map(uint32.dtype.type, words)
        extents = ops.broadcast_shapes(getattr(p, "shape", ()), () if shape is None else shape)
        found: DispatchTensor = _hit(*_counters("bernoulli", key, extents), *threshold)
        return found

    @staticmethod
    def integers(key: IntTensor, low: int, high: int, shape: Shape = (), *, dtype: DType | None = None) -> IntTensor:
        """Uniform in [low, high), a range of under 2^32 integers."""
        wanted = dtypes.as_dtype(dtype or checks.default_integer(key.device))
        first, end = checks.integers("integers", "low and high", [low, high])
        if not (
            wanted.is_integer
            and 0 < end - first < 1 << 32
            and dtypes.fits(first, wanted)
            and dtypes.fits(end - 1, wanted)
        ):
            raise InvalidArgument(f"integers: [{low}, {high}) must hold 1 to 2^32 - 1 values of {wanted}")
        return ops.astype(_drawn("integers", key, shape, "below", span=end - first), wanted) + first

    @staticmethod
    def permutation(key: IntTensor, n: int) -> IntTensor:
        """The integers below n, in a uniformly random order."""
        low, high = _drawn("permutation", key, [n], "pair")
        order = ops.argsort(low)
        return ops.take(order, ops.argsort(ops.take(high, order)))


split = _Random.split
fold_in = _Random.fold_in
bits = _Random.bits
uniform = _Random.uniform
normal = _Random.normal
bernoulli = _Random.bernoulli
integers = _Random.integers
permutation = _Random.permutation
