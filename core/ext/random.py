"""Counter-based random numbers: a key and a position decide each one, so the bits are the same on every backend.

The generator is Threefry-2x32 with 20 rounds. A key is a uint32 tensor of shape (2,), and results are on its device.
Using a key twice gives the same numbers twice: `split` it first.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ext import dtypes, ops
from ext import lang as kl
from ext.compiler.blocks.ir import Schedule
from ext.dispatch.declare import extension, implements
from ext.dispatch.structs import struct
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import BoolTensor, DenseTensor, DispatchTensor, FloatTensor, IntTensor
from ext.dtypes import DType, uint32
from ext.errors import DTypeError, InvalidArgument, ResourceLimit
from ext.kernels.sizing import running_dtype
from ext.kernels.tile_sources import TileSource, store, tile_elements
from ext.lang.randomness import fraction, gaussian, threefry
from ext.ops import checks
from ext.ops.creation import Shape, Where
from ext.suggestions import refusing

__all__ = ["bernoulli", "bits", "fold_in", "integers", "key", "normal", "permutation", "split", "uniform"]


@kl.func
def _high_product(a: Any, b: Any) -> Any:
    """The high word of a product, with no 64-bit integers."""
    middle = (a >> 16) * (b & 0xFFFF) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16)
    return (a >> 16) * (b >> 16) + (middle >> 16) + ((a & 0xFFFF) * (b >> 16) + (middle & 0xFFFF) >> 16)


@kl.elementwise
def _number_at(
    k0: Any, k1: Any, position: Any, first: Any, second: Any, what: kl.Const[str], bits: kl.Const[int]
) -> Any:
    """The number at one position. `first` and `second` are the low bound and the span, or a probability's two words."""
    a, b = threefry(k0, k1, position)
    if what == "pair":
        return a, b
    if what == "bits":
        return a ^ b
    if what == "long":
        return kl.cast(b, dtypes.uint64) << 32 | kl.cast(a, dtypes.uint64)
    if what == "uniform":
        return fraction(a, b, bits)
    if what == "hit":
        return _hit(k0, k1, position, False, first, second)
    if what == "integer":  # the top word of a 64-bit fraction times the span, whose bias is under 2^-32
        below = _high_product(a, second) + kl.cast(a * second + _high_product(b, second) < a * second, uint32)
        return kl.cast(below, first.dtype) + first
    return gaussian(k0, k1, position, bits)


@kl.elementwise
def _threshold(p: Any) -> Any:
    """Whether p is at least 1, and the first two words of its binary fraction. Every step is exact."""
    scaled = kl.where(p > 0, p, 0) * 2.0**32
    return p >= 1, kl.cast(scaled, uint32), kl.cast((scaled - kl.floor(scaled)) * 2.0**32, uint32)


@kl.elementwise
def _hit(k0: Any, k1: Any, position: Any, certain: Any, high: Any, low: Any) -> Any:
    """Whether a uniform 64-bit fraction is below a threshold. Its leading bits are those of `uniform`."""
    a, b = threefry(k0, k1, position)
    return certain | (a ^ b < high) | ((a ^ b == high) & (a < low))


def _words(subject: str, key: DispatchTensor) -> tuple[DispatchTensor, DispatchTensor]:
    if key.shape != (2,) or key.dtype is not uint32:
        raise InvalidArgument(f"{subject}: a key is uint32[2], got {key.dtype}{list(key.shape)}; use ext.random.key")
    return key[0], key[1]


def _extents(subject: str, key: DispatchTensor, shape: Shape) -> tuple[int, ...]:
    extents = checks.shape_of(subject, shape)
    if math.prod(extents) >> 31:
        raise ResourceLimit.over(subject, "numbers from one key", math.prod(extents), (1 << 31) - 1)
    _words(subject, key)
    return extents


def _counters(key: DispatchTensor, extents: tuple[int, ...]) -> tuple[DispatchTensor, ...]:
    """The key's two words, and the position of each number."""
    return key[0], key[1], ops.reshape(ops.arange(math.prod(extents), dtype=uint32, device=key.device), extents)


@extension(name="ext.random")
class _Drawing:
    @staticmethod
    def drawn(
        key: IntTensor, extents: tuple[int, ...], dtype: DType, what: str, bits: int, first: int, second: int
    ) -> DenseTensor:
        """`_number_at` at each position. A pair lies along one more axis."""
        found = _number_at(*_counters(key, extents), *_numbers(dtype, what, first, second), what, bits)
        return ops.stack(found, axis=-1) if what == "pair" else ops.astype(found, dtype, copy=False)


def _numbers(dtype: DType, what: str, first: int, second: int) -> tuple[Any, Any]:
    return (running_dtype(dtype) if what == "integer" else uint32).dtype.type(first), uint32.dtype.type(second)


@struct
class _Numbers(TileSource):
    """One row of numbers, or one row for each pair. `first` has one word, or a low and a high one."""

    key: kl.In
    first: tuple[uint32, ...]  # type: ignore[valid-type]
    second: uint32  # type: ignore[valid-type]
    what: kl.Const[str]
    bits: kl.Const[int]

    @kl.func
    def tile(self, index: Any) -> Any:
        (m, n), key, first = index, self.key, self.first[0]
        if len(self.first) == 2:
            first = kl.cast(self.first[1], dtypes.uint64) << 32 | kl.cast(first, dtypes.uint64)
        position = m.index[:, None] if self.what == "pair" else n.index
        found = _number_at(key[0], key[1], position, first, self.second, self.what, self.bits)
        return kl.where(n.index == 0, *found) if self.what == "pair" else found


@implements(_Drawing.drawn, KERNELS)
def _fill_drawn(
    key: DispatchTensor, extents: tuple[int, ...], dtype: DType, what: str, bits: int, first: int, second: int
) -> DispatchTensor:
    count, pair, (high, low) = math.prod(extents), (2,) * (what == "pair"), divmod(first % (1 << 64), 1 << 32)
    out = ops.empty((count, 2) if pair else (1, count), dtype=dtype, device=key.device)
    source = _Numbers(key, (low, high) if what == "integer" and dtype.bits == 64 else (low,), second, what, bits)
    size = tile_elements(key.device.properties)
    store(out, source, Schedule((("m", size // 4), ("n", 2)) if pair else (("m", 1), ("n", size))))
    return ops.reshape(out, (*extents, *pair))


def _drawn(
    subject: str, key: DispatchTensor, shape: Shape, dtype: DType, what: str, bits: int = 0, *numbers: int
) -> DispatchTensor:
    return _Drawing.drawn(key, _extents(subject, key, shape), dtype, what, bits, *numbers or (0, 0))


def _real(subject: str, dtype: DType | None) -> tuple[DType, int]:
    """A float dtype, and the bits of its mantissa."""
    found = dtypes.as_dtype(dtype or dtypes.float32)
    if not found.is_float:
        raise DTypeError(f"{subject}: dtype={found} is no real floating-point type")
    return found, round(-math.log2(ops.finfo(found).eps))


def key(seed: int, *, device: Where = None) -> DispatchTensor:
    """The key for a seed of up to 64 bits.

    >>> ext.random.key(42).tolist()
    [0, 42]
    """
    (number,) = checks.integers("random.key", "seed", [seed])
    if not -(1 << 63) <= number < 1 << 64:
        raise InvalidArgument(f"random.key: the seed {seed} does not fit in 64 bits")
    return ops.asarray(list(divmod(number % (1 << 64), 1 << 32)), dtype=uint32, device=device)


@extension(name="ext.random")
class _Random:
    @staticmethod
    def split(key: IntTensor, count: int = 2) -> IntTensor:
        """Independent new keys, as [count, 2].

        >>> first, second = ext.random.split(ext.random.key(0))
        >>> ext.random.uniform(first).item(), ext.random.uniform(second).item()
        (0.8423, 0.0073)
        """
        return _drawn("split", key, [count], uint32, "pair")

    @staticmethod
    def fold_in(key: IntTensor, data: IntTensor | int) -> IntTensor:
        """A new key for the low 32 bits of an integer, such as a step's number.

        >>> key = ext.random.key(0)
        >>> [ext.random.uniform(ext.random.fold_in(key, step)).item() for step in range(2)]
        [0.8423, 0.0073]
        """
        low = data if isinstance(data, DispatchTensor) else uint32.dtype.type(data % (1 << 32))
        return ops.stack(_number_at(*_words("fold_in", key), low, 0, 0, "pair", 0), axis=-1)

    @staticmethod
    def bits(key: IntTensor, shape: Shape = ()) -> IntTensor:
        """Uniform uint32.

        >>> ext.random.bits(ext.random.key(0), 2).tolist()
        [4070199207, 4202968722]
        """
        return _drawn("bits", key, shape, uint32, "bits")

    @staticmethod
    def uniform(key: IntTensor, shape: Shape = (), *, dtype: DType | None = None) -> FloatTensor:
        """Uniform in [0, 1); float32 unless `dtype` says otherwise.

        >>> ext.random.uniform(ext.random.key(0), 2).tolist()
        [0.9477, 0.9786]
        """
        wanted, mantissa = _real("uniform", dtype)
        return _drawn("uniform", key, shape, wanted, "uniform", mantissa)

    @staticmethod
    def normal(key: IntTensor, shape: Shape = (), *, dtype: DType | None = None) -> FloatTensor:
        """Standard normal. Backends differ in the last bits, as their logarithms and cosines do.

        >>> ext.random.normal(ext.random.key(0), 2).tolist()
        [-0.8404, 0.2329]
        """
        wanted, mantissa = _real("normal", dtype)
        return _drawn("normal", key, shape, wanted, "normal", max(mantissa, 23))

    @staticmethod
    def bernoulli(key: IntTensor, p: FloatTensor | float, shape: Shape | None = None) -> BoolTensor:
        """True with probability `p`, to within 2^-64. Its shape is that of `p`, broadcast with any that is given.

        >>> ext.random.bernoulli(ext.random.key(0), 0.5, 4).tolist()
        [False, False, True, True]
        """
        extents = ops.broadcast_shapes(getattr(p, "shape", ()), () if shape is None else shape)
        extents = _extents("bernoulli", key, extents)
        if isinstance(p, DispatchTensor):
            if p.dtype.is_complex:
                raise DTypeError(f"bernoulli: p must be real, got {p.dtype}")
            found: DispatchTensor = _hit(*_counters(key, extents), *_threshold(p))
            return found
        if math.isnan(checks.real("bernoulli", "p", p)):
            raise InvalidArgument("bernoulli: p is NaN")
        if not 0 < p < 1:
            return ops.full(extents, bool(p >= 1), device=key.device)
        # On the host, since float32 would round 1 - 1e-9 to 1.
        return _drawn("bernoulli", key, extents, dtypes.bool, "hit", 0, *divmod(int(math.ldexp(p, 64)), 1 << 32))

    @staticmethod
    def integers(key: IntTensor, low: int, high: int, shape: Shape = (), *, dtype: DType | None = None) -> IntTensor:
        """Uniform in [low, high), a range of under 2^32 integers.

        >>> ext.random.integers(ext.random.key(0), 1, 7, 4).tolist()
        [3, 2, 6, 4]
        """
        wanted = dtypes.as_dtype(dtype or checks.default_integer(key.device))
        first, end = checks.integers("integers", "low and high", [low, high])
        if not (
            wanted.is_integer
            and 0 < end - first < 1 << 32
            and dtypes.fits(first, wanted)
            and dtypes.fits(end - 1, wanted)
        ):
            raise InvalidArgument(f"integers: [{low}, {high}) must hold 1 to 2^32 - 1 values of {wanted}")
        return _drawn("integers", key, shape, wanted, "integer", 0, first, end - first)

    @staticmethod
    def permutation(key: IntTensor, n: int) -> IntTensor:
        """The integers below n, in a uniformly random order.

        >>> ext.random.permutation(ext.random.key(0), 5).tolist()
        [4, 0, 2, 1, 3]
        """
        if dtypes.uint64 in key.device.properties.dtypes:
            return ops.argsort(_drawn("permutation", key, [n], dtypes.uint64, "long"))
        low, high = _drawn("permutation", key, [n], uint32, "pair").T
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


if not TYPE_CHECKING:  # a type checker should still report a misspelt name
    __getattr__ = refusing(__name__)
