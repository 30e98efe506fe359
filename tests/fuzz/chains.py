"""Random chains of ops, views and writes in place, on values that are exact, so that NumPy's must be equal."""

import math
import random

import numpy as np

import ext

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float32 float64 complex64"
ALONG_AN_AXIS = "sum sum max min argmax any sort cumulative_sum take concat"
EXTENTS = (0, 1, 1, 2, 3, 4, 5, 8, 8, 16, 17, 32, 33, 64, 70, 130)


def data_for(shape, dtype, seed):
    """Any integers, but small whole floats, with a few that are not finite for odd seeds."""
    rng = np.random.default_rng(seed)
    if dtype.is_integer and seed % 2:
        return rng.integers(*ext.dtypes.int_range(dtype), shape, dtype.dtype, endpoint=True)
    data = np.asarray(rng.integers(-6 * (dtype.category != "uint"), 7, shape))
    if dtype.is_float and seed % 2:
        data = np.where(rng.random(shape) < 0.01, rng.choice([math.nan, math.inf, -math.inf], shape), data)
    data = data + 1j * rng.integers(-3, 4, shape) if dtype.is_complex else data > 0 if dtype is ext.bool else data
    return np.array(data).astype(dtype.dtype)


def wide(x):
    """What NumPy can compute in."""
    return x.astype(np.float32) if ext.dtypes.as_dtype(x.dtype).is_narrow_float else x


def cast(xp, x, dtype):
    if xp is ext:
        return ext.astype(x, dtype)
    if dtype.is_integer and wide(x).dtype.kind == "f":
        x = np.clip(np.nan_to_num(x.astype(float), nan=0), -99 * (dtype.category == "int"), 99)
    return np.array(x).astype(dtype.dtype)


def call(xp, name, *arrays, **options):
    """A function that both libraries have. A float result has its first operand's dtype."""
    if xp is ext:
        return getattr(ext, name)(*arrays, **options)
    given = [wide(x) if isinstance(x, np.ndarray) else x for x in arrays]
    result = np.array(getattr(np, name)(*given, **options))
    own = arrays[-1 if name == "where" else 0].dtype
    return result.astype(own) if result.dtype.kind == "f" and own.kind != "c" else result


def small(xp, x):
    """Whole numbers below 7, or NaN."""
    return x if ext.dtypes.as_dtype(x.dtype).category in ("bool", "complex") else call(xp, "remainder", x, 7)


class Chain:
    """`run(xp, arrays)` takes an array for each of `inputs`, and returns every array that it made."""

    def __init__(self, seed, dtypes):
        self.rng = rng = random.Random(seed)
        self.dtypes = [dtype for name in DTYPES.split() if (dtype := getattr(ext, name)) in dtypes]
        shape = tuple(rng.choice(EXTENTS[rng.random() > 0.1 :]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3])))
        shape = shape if math.prod(shape) < 40_000 else shape[1:]
        first = rng.choice(self.dtypes)
        self.inputs = [(shape, first), (shape, rng.choice([first, first, *self.dtypes]))]
        self.steps, self.names = [], []
        pool = self.arrays(0)
        while len(self.steps) < 8:
            kind = rng.choice([self.view] * 3 + [self.binary] * 2 + [self.unary, self.along, self.product, self.write])
            i, j = rng.choice([len(pool) - 1, rng.randrange(len(pool))]), rng.randrange(len(pool))
            if made := kind(pool[i], pool[j]):
                self.names.append(f"{made[0]}({i}, {j}) on {pool[i].dtype}{list(pool[i].shape)}")
                self.steps.append((made[1], i, j))
                with np.errstate(all="ignore"):
                    pool.append(made[1](np, pool[i], pool[j]))

    def arrays(self, seed):
        return [data_for(shape, dtype, seed + 2 * n) for n, (shape, dtype) in enumerate(self.inputs)]

    def run(self, xp, arrays):
        pool = list(arrays)
        for step, i, j in self.steps:
            pool.append(step(xp, pool[i], pool[j]))
        return tuple(pool)

    def view(self, a, b):
        rng, order = self.rng, self.rng.sample(range(a.ndim), a.ndim)
        cuts = [np.s_[:], np.s_[:], np.s_[1:], np.s_[::-1], np.s_[::2], np.s_[:-1], np.s_[4:], np.s_[-1:]]
        key = (*(rng.choice([*cuts, *[n // 2] * (n > 0)]) for n in a.shape), *[None] * (rng.random() < 0.1), ...)
        return rng.choice(
            [
                (f"index {key}", lambda xp, a, b: a[key]),
                (f"permute {order}", lambda xp, a, b: xp.permute_dims(a, tuple(order))),
                ("reshape", lambda xp, a, b: xp.asarray(xp.reshape(a, a.shape[::-1]), copy=True)),
            ]
        )

    def partner(self, a, b):
        """What makes an operand for `a` out of `b`, or out of a view of `a`."""
        dtype, fits = ext.dtypes.as_dtype(a.dtype), all(m in (n, 1) for n, m in zip(a.shape[::-1], b.shape[::-1]))
        if fits and b.ndim <= a.ndim and (b.dtype.kind != "c" or dtype.is_complex):
            return lambda xp, a, b: b if b.dtype == a.dtype else cast(xp, small(xp, b), dtype)
        key = (*(self.rng.choice([np.s_[:], np.s_[::-1], np.s_[:1]]) for _ in a.shape), ...)
        return lambda xp, a, b: a[key]

    def binary(self, a, b):
        names = {"b": "logical_and logical_xor equal", "c": "add subtract equal"}.get(a.dtype.kind)
        names = names or "add subtract multiply maximum minimum less equal floor_divide remainder where"
        name = self.rng.choice((names + " bitwise_xor bitwise_and" * (a.dtype.kind in "iu")).split())
        other = self.partner(a, b)

        def step(xp, a, b):
            b = other(xp, a, b)
            if name == "where":
                return call(xp, name, call(xp, "less", a, b), a, b)
            result = call(xp, name, a, b)
            return small(xp, result) if name == "multiply" and ext.dtypes.as_dtype(a.dtype).is_float else result

        return name, step

    def unary(self, a, b):
        if a.dtype.kind == "c":
            name = self.rng.choice(["real", "imag", "conj", "negative"])
            return name, lambda xp, a, b: xp.asarray(call(xp, name, a), copy=True)
        dtype, name = self.rng.choice(self.dtypes), self.rng.choice(["abs", "negative", "sign", "cast", "cast"])
        if name == "cast" or a.dtype.kind == "b":
            return f"cast to {dtype}", lambda xp, a, b: cast(xp, small(xp, a), dtype)
        return name, lambda xp, a, b: call(xp, name, a)

    def along(self, a, b):
        if not (a.ndim and a.size) or a.dtype.kind in "bc":
            return None
        axis, dtype = self.rng.randrange(a.ndim), ext.dtypes.as_dtype(a.dtype)
        index = np.array([self.rng.randrange(-a.shape[axis], a.shape[axis]) for _ in range(5)], np.int32)
        name = self.rng.choice(ALONG_AN_AXIS.split())

        def step(xp, a, b):
            if name == "take":
                return call(xp, name, a, xp.asarray(index, device=a.device), axis=axis)
            if name == "concat":
                return xp.concat([a, xp.flip(a)], axis=axis)
            if name in ("sum", "cumulative_sum"):
                return small(xp, cast(xp, call(xp, name, a, axis=axis), dtype))
            result = call(xp, name, a, axis=axis)
            return cast(xp, result, ext.int32) if name == "argmax" else result

        return f"{name} along {axis}", step

    def product(self, a, b):
        if a.ndim < 2 or a.dtype.kind in "bc" or a.size * max(a.shape[-2:]) > 1 << 21:
            return None
        other, swap = self.partner(a, b), self.rng.random() < 0.5

        def step(xp, a, b):
            b = xp.broadcast_to(other(xp, a, b), a.shape)
            return small(xp, call(xp, "matmul", *((a.mT, b) if swap else (a, b.mT))))

        return "product" + " swapped" * swap, step

    def write(self, a, b):
        other, adds = self.partner(a, b), self.rng.random() < 0.5 and a.dtype.kind != "b"

        def step(xp, a, b):
            value = other(xp, a, b)
            if xp is ext and adds:
                a += value
            else:
                a[...] = call(np, "add", a, value) if adds else value.copy() if xp is np else value
            return a

        return "+=" if adds else "assign", step
