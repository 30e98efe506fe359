"""Every public op that moves data, by family. A new op takes one line: see `work`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import ext
from ext import DType
from ext.cli.benchmark.inputs import FLOATS, INTEGERS, LAYERS, MASKS, REALS, SINGLE, WIDE, Draw, Input

Arguments = Callable[[Draw], Sequence[Any]]
#: It takes a library's module, and then the arguments.
Call = Callable[..., Any]


class Workload(NamedTuple):
    """One op on one kind of arguments."""

    family: str
    #: Its path in `ext`, perhaps followed by a space and what sets this workload apart.
    name: str
    arguments: Arguments
    calls: dict[str, Call | None]
    #: Whether it also takes the gradients of the float arguments.
    gradient: bool
    #: What must agree: the "values", only their "sizes" or "moments", or only the "shape".
    check: str


WORKLOADS: list[Workload] = []

#: The public functions that make views, answer on the host, read files, or transform functions.
MOVE_NO_DATA = {
    "__array_namespace_info__", "backends", "backward", "broadcast_arrays", "broadcast_shapes", "broadcast_to",
    "can_cast", "device", "devices", "empty", "empty_like", "expand_dims", "extension", "finfo", "forward",
    "from_dlpack", "grad", "gradients", "iinfo", "implements", "isdtype", "jit", "matrix_transpose", "moveaxis",
    "profile", "result_type", "shapes", "squeeze", "struct", "unstack", "value_and_grad", "vjp", "fft.register",
    "fft.scipy_backend", "quant.load", "quant.save", "quant.sort_columns", "quant.weight_names",
    "random.fold_in", "random.key", "split", "batching", "checkpoint", "jvp", "op", "tangent", "tree_map", "vmap",
}  # fmt: skip


def _named(path: str) -> Call:
    return lambda library, *args: attrgetter(path)(library)(*args)


def work(
    family: str,
    names: str,
    arguments: Arguments,
    ours: Call | None = None,
    *,
    torch: Call | str | None = "",
    numpy: Call | str | None = "",
    gradient: bool = False,
    check: str = "values",
) -> None:
    """Put some ops, separated by commas, in a family.

    `ours` is by default the named op, called with the arguments. `torch` and `numpy` are by default the same call in
    those libraries; each may be another function's path, a call of its own, or None. With `gradient`, the op also
    joins the family of gradients.
    """
    for name in map(str.strip, names.split(",")):
        own = ours or _named(name.partition(" ")[0])
        peers = {"torch": torch, "numpy": numpy}
        calls = {key: (_named(call) if call else own) if isinstance(call, str) else call for key, call in peers.items()}
        WORKLOADS.append(Workload(family, name, arguments, {"ext": own, **calls}, False, check))
        if gradient:
            WORKLOADS.append(Workload("gradients", name, arguments, {"ext": own, "torch": calls["torch"]}, True, check))


def one(among: Sequence[DType] = FLOATS, *span: float, **options: Any) -> Arguments:
    """One tensor."""
    return lambda d: (d.tensor(among, *span, **options),)


def two(among: Sequence[DType] = FLOATS, *span: float) -> Arguments:
    """A tensor, and one that broadcasts to it."""

    def draw(d: Draw) -> tuple[Any, ...]:
        x = d.tensor(among, *span)
        shape = d.choice([x.shape, x.shape, x.shape[-1:], (*x.shape[:-1], 1)])
        return x, x if shape == x.shape else x._replace(shape=shape, form="dense")

    return draw


def along(among: Sequence[DType] = FLOATS, *span: float) -> Arguments:
    """A tensor and an axis."""
    return lambda d: (x := d.tensor(among, *span), d.axis(x))


def over(among: Sequence[DType] = FLOATS, *span: float) -> Arguments:
    """A tensor, and one axis, all axes, or all but one."""

    def draw(d: Draw) -> tuple[Any, ...]:
        x = d.tensor(among, *span)
        axes, kept = tuple(range(len(x.shape))), d.axis(x)
        return x, d.choice([kept, kept, kept, axes, axes[:kept] + axes[kept + 1 :] or axes])

    return draw


def _signs(d: Draw) -> tuple[Any, ...]:
    """Factors whose products are exact in any order, and an axis."""
    return (x := d.tensor(WIDE))._replace(form="signs"), d.axis(x)


def matrices(among: Sequence[DType] = FLOATS) -> Arguments:
    """One tensor with at least two axes."""
    return one(among, ranks=(2, 2, 3))


def _host(x: Any) -> dict[str, Any]:
    """The keywords that make a new tensor beside `x`, in any library."""
    return {"dtype": x.dtype, "device": x.device}


# Elementwise


def _added_in_place(xp: Any, x: Any, y: Any) -> Any:
    x += y
    return x


family = partial(work, "elementwise")
family("abs, negative, sign, square", one(REALS))
family("positive", one(REALS), torch="clone")  # PyTorch's own returns its argument
family("asinh, atan, ceil, cos, cosh, exp, expm1, floor, round, sin, sinh, tanh, trunc", one())
family("isfinite, isinf, isnan, signbit", one())
family("acosh, log, log10, log1p, log2, reciprocal, sqrt", one(FLOATS, 1, 9))
family("acos, asin, atanh, tan", one(FLOATS, -0.5, 0.5))
family("add, subtract, multiply, maximum, minimum, greater, greater_equal, less, less_equal, not_equal", two(REALS))
family("equal", two(REALS), torch="eq")
family("atan2, copysign, divide, hypot, logaddexp, pow", two(FLOATS, 1, 3))
family("floor_divide, remainder", two((*INTEGERS, ext.float32), 1, 65))
family("nextafter", two(WIDE))
family("bitwise_and, bitwise_or, bitwise_xor, bitwise_left_shift, bitwise_right_shift", two(INTEGERS, 0, 15))
family("bitwise_invert", one(INTEGERS), torch="bitwise_not")
family("logical_and, logical_or, logical_xor", two(MASKS))
family("logical_not", one(MASKS))
family("clip", lambda d: (d.tensor(), -1.0, 2.0))
family("multiply by a number", lambda d: (d.tensor(), 0.75))
family("add in place", two(REALS), _added_in_place)
family("where", lambda d: ((x := d.tensor(REALS))._replace(dtype=ext.bool, high=0.5), x, x))
family("conj", one([ext.complex64]), torch="conj_physical")
for part in ("real", "imag"):  # PyTorch and NumPy give views
    family(part, one([ext.complex64]), lambda xp, x, part=part: getattr(xp, part)(x) * 2)
family("diff", along(), lambda xp, x, axis: xp.diff(x, axis=axis))
family("tril, triu", matrices())
family("linalg.cross", lambda d: (d.like((d.size(ext.float32) // 3, 3), ext.float32),) * 2)

# Copies


def _copy(xp: Any, x: Any) -> Any:
    if xp.__name__ == "torch":
        return x.clone(memory_format=xp.contiguous_format)
    return xp.asarray(x, copy=True) if xp is ext else xp.array(x, order="C")


def _permuted(d: Draw) -> tuple[Any, ...]:
    x = d.tensor(REALS, ranks=(3, 4))._replace(form="dense")
    return x, d.choice([(0, 2, 1), (2, 0, 1), (1, 0, 2)] if len(x.shape) == 3 else [(0, 2, 3, 1), (0, 2, 1, 3)])


def _assigned(xp: Any, x: Any, key: Any, value: Any) -> Any:
    x = _copy(xp, x)
    x[key] = value
    return x


family = partial(work, "copies")
family("asarray", one(REALS), _copy)
family("asarray of a transpose", lambda d: (d.tensor(REALS, ranks=(2, 2, 3))._replace(form="transposed"),), _copy)
family(
    "permute_dims",
    _permuted,
    lambda xp, x, axes: _copy(xp, xp.permute_dims(x, axes)),
    torch=lambda t, x, axes: x.permute(axes).contiguous(),
)
family("reshape", lambda d: (d.tensor(ranks=(2, 3))._replace(form="sliced"), (-1,)))
family(
    "astype",
    one([ext.int32, ext.bfloat16, ext.float16]),
    lambda xp, x: xp.astype(x, xp.float32),
    torch=lambda t, x: x.float(),
)
family("flip", along(), lambda xp, x, axis: _copy(xp, xp.flip(x, axis)), torch=lambda t, x, axis: x.flip(axis))
family("concat", lambda d: (x := d.tensor(), x, d.axis(x)), lambda xp, a, b, axis: xp.concat([a, b], axis))
family("stack", lambda d: (x := d.tensor(), x, d.axis(x)), lambda xp, a, b, axis: xp.stack([a, b], axis))
family("roll", lambda d: (x := d.tensor(), d.extent(1, 64), d.axis(x)))
family("tile", lambda d: (d.tensor(), d.choice([(2,), (2, 1)])))
family("repeat", lambda d: (x := d.tensor(), 2, d.axis(x)), torch="repeat_interleave")
family(
    "meshgrid",
    lambda d: [d.like((n,), ext.float32) for n in d.shape(d.size(ext.float32), [2])],
    lambda xp, *x: xp.meshgrid(*x, indexing="ij"),
    torch=lambda t, *x: [each.contiguous() for each in t.meshgrid(*x, indexing="ij")],
)
family("fft.fftshift, fft.ifftshift", one())
family("zeros_like, ones_like", one(REALS))
family("full_like", lambda d: (d.tensor(), 1.5))
for name in ("zeros", "ones"):
    family(name, one(REALS), lambda xp, x, name=name: getattr(xp, name)(x.shape, **_host(x)), numpy=None)
family("full", one(), lambda xp, x: xp.full(x.shape, 1.5, **_host(x)))
family("arange", one(INTEGERS, ranks=[1]), lambda xp, x: xp.arange(len(x), **_host(x)))
family("linspace", one(WIDE, ranks=[1]), lambda xp, x: xp.linspace(0, 1, len(x), **_host(x)))
family("eye", one(ranks=[2]), lambda xp, x: xp.eye(*x.shape, **_host(x)))
for name in ("fftfreq", "rfftfreq"):
    family(
        f"fft.{name}", one(SINGLE, ranks=[1]), lambda xp, x, name=name: getattr(xp.fft, name)(len(x), device=x.device)
    )

# Reductions and scans

family = partial(work, "reductions")
family("sum", over(REALS))
family("mean", over())
family("prod", _signs)
family("max", over(REALS), torch="amax")
family("min", over(REALS), torch="amin")
family("argmax, argmin", along(REALS))
family("any", over(MASKS, 0, 1e-7))
family("all", over(MASKS, 0, 1 - 1e-7))
family("count_nonzero", over((*MASKS, ext.float32)))
for name in ("var", "std"):
    family(name, over(), torch=lambda t, x, axis, name=name: getattr(x, name)(axis, correction=0))
family(
    "linalg.vector_norm",
    along(),
    lambda xp, x, axis: xp.linalg.vector_norm(x, axis=axis),
    torch=lambda t, x, axis: t.linalg.vector_norm(x, dim=axis),
)
family("allclose", two(WIDE), lambda xp, a, b: xp.asarray(xp.allclose(a, b), device=a.device))
family("linalg.matrix_norm", matrices())
family("vecdot", lambda d: (x := d.tensor(ranks=(2, 3)), x), torch="linalg.vecdot")
family("linalg.trace", one(WIDE, ranks=[2]), torch="trace")

work("scans", "cumulative_sum", along(REALS), lambda xp, x, axis: xp.cumulative_sum(x, axis=axis), torch="cumsum")
work(
    "scans",
    "cumulative_prod",
    _signs,
    lambda xp, x, axis: xp.cumulative_prod(x, axis=axis),
    torch="cumprod",
)

# Sorting and compaction


def _top_k(d: Draw) -> tuple[Any, ...]:
    x = d.rows(16, 200_000)
    return x, min(d.extent(1, 100), x.shape[1] // 2)


def _numpy_top_k(np: Any, x: Any, k: int) -> Any:
    return np.sort(np.take_along_axis(x, np.argpartition(x, -k)[:, -k:], 1))[:, ::-1]


def _odd(d: Draw) -> tuple[Any, ...]:
    """Of two middle values, PyTorch's median is the lesser."""
    x = d.tensor(WIDE)
    return x._replace(shape=tuple(n | 1 for n in x.shape)), d.axis(x)


def _classes(d: Draw) -> tuple[Any, ...]:
    """Integers with some repeats, or with many."""
    return (d.tensor(INTEGERS, 0, d.extent(100, d.size(ext.int32)), ranks=(1, 1, 2)),)


family = partial(work, "sorting")
family("sort", along(REALS), torch=lambda t, x, axis: x.sort(dim=axis, stable=True)[0])
family(
    "argsort",
    along(REALS),
    torch=lambda t, x, axis: x.argsort(dim=axis, stable=True),
    numpy=lambda np, x, axis: x.argsort(axis, stable=True),
)
family("top_k", _top_k, lambda xp, x, k: xp.top_k(x, k)[0], torch=lambda t, x, k: x.topk(k)[0], numpy=_numpy_top_k)
family(
    "searchsorted",
    lambda d: (d.like((d.extent(16, 1e6),), ext.float32, form="sorted"), d.tensor(SINGLE)._replace(form="dense")),
)
family("isin", lambda d: (x := _classes(d)[0], x._replace(shape=(d.extent(8, 1e4),), form="dense")))
family("median", _odd, torch=lambda t, x, axis: x.median(axis)[0])
family("bincount", lambda d: (d.tensor(INTEGERS, 0, d.extent(10, 1e5), ranks=[1]),))
family("unique_values", _classes, torch="unique", numpy=lambda np, x: np.sort(np.unique(x)))
family("unique_counts", _classes, torch=lambda t, x: x.unique(return_counts=True))
family("unique_inverse", _classes, torch=lambda t, x: x.unique(return_inverse=True))
family(
    "unique_all",
    _classes,
    lambda xp, x: xp.unique_all(x)[::2],
    torch=lambda t, x: x.unique(return_inverse=True, return_counts=True)[:2],
)


def _masked(d: Draw) -> tuple[Any, ...]:
    x = d.tensor(REALS)
    return x, x._replace(dtype=ext.bool, high=d.choice([0.01, 0.1, 0.5, 0.9]))


family = partial(work, "compaction")
family("nonzero", lambda d: _masked(d)[1:], torch=lambda t, x: x.nonzero(as_tuple=True))
family("x[mask]", _masked, lambda xp, x, mask: x[mask])
family("x[mask]=number", _masked, lambda xp, x, mask: _assigned(xp, x, mask, 0))

# Gathers


def _taken(d: Draw) -> tuple[Any, ...]:
    x = d.tensor(REALS)
    axis = d.choice([0, d.axis(x)])
    return x, d.indices((d.extent(x.shape[axis] / 2, x.shape[axis]),), x.shape[axis]), axis


def _picked(d: Draw) -> tuple[Any, ...]:
    x = d.tensor()
    return x, d.indices(x.shape, x.shape[axis := d.axis(x)]), axis


def _added(d: Draw) -> tuple[Any, ...]:
    x, index, axis = _taken(d)
    x = x._replace(dtype=ext.float32)
    return x, index, d.like((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), x.dtype), axis


def _numpy_index_add(np: Any, x: Any, index: Any, values: Any, axis: int) -> Any:
    np.add.at(out := x.copy(), (*[slice(None)] * axis, index), values)
    return out


def _table(d: Draw) -> tuple[Any, ...]:
    rows = d.rows(32, 8192)
    count = d.extent(rows.shape[0] / 4, rows.shape[0] * 2)
    return d.indices(rows.shape[:1], count), rows._replace(shape=(count, rows.shape[1]))


def _pages(d: Draw) -> tuple[Input, Input]:
    """A pool of keys or values, and the table of its pages."""
    dtype, heads, width = d.dtype(LAYERS), d.choice([2, 4, 8]), d.choice([64, 128])
    pages = max(d.size(dtype) // (16 * heads * width), 1)
    batch = d.extent(1, min(64, pages))
    table = d.like((batch, pages // batch), ext.int32, form="distinct")
    return d.like((math.prod(table.shape), 16, heads, width), dtype, -1, 1), table


def _prompts(d: Draw) -> tuple[Any, ...]:
    """Values that fill the pool."""
    pool, table = _pages(d)
    return pool, table, pool._replace(shape=(table.shape[0], table.shape[1] * 16, *pool.shape[2:]))


def _paged_write(xp: Any, pool: Any, table: Any, values: Any) -> Any:
    if xp is ext:
        ext.nn.paged_write(pool, table, xp.zeros(len(table), **_host(table)), values)
    else:
        pool[table.reshape(-1)] = values.reshape(pool.shape)
    return pool


family = partial(work, "gathers")
family("take", _taken, torch=lambda t, x, index, axis: x.index_select(axis, index))
family("take_along_axis", _picked, torch=lambda t, x, index, axis: x.gather(axis, index))
family("x[indices]", _table, lambda xp, ids, x: x[ids])
family(
    "x[indices]=rows",
    lambda d: (x := d.rows(1, 4096), d.indices(x.shape[:1], 1)._replace(form="distinct"), x),
    _assigned,
)
family(
    "index_add",
    _added,
    torch=lambda t, x, index, values, axis: x.index_add(axis, index, values),
    numpy=_numpy_index_add,
)
family("nn.embedding", _table, torch="nn.functional.embedding", numpy=lambda np, ids, w: w[ids], gradient=True)
family("linalg.diagonal", one(ranks=[2]), torch="diagonal_copy", numpy=lambda np, x: x.diagonal().copy())
family("nn.paged_write", _prompts, _paged_write)

# Layers


def _numpy_log_softmax(np: Any, x: Any, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _numpy_softmax(np: Any, x: Any, axis: int) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _scores(d: Draw) -> tuple[Any, ...]:
    return d.choice([(d.rows(8, 4096), -1), (d.rows(4096, 260_000), -1), tuple(along(LAYERS)(d))])


def _labelled(d: Draw) -> tuple[Any, ...]:
    x = d.choice([d.rows(10, 4096), d.rows(4096, 260_000)])
    return x, d.indices(x.shape[:1], x.shape[1])


def _normed(count: int) -> Arguments:
    return lambda d: (x := d.rows(64, 16384), *[d.like(x.shape[1:], x.dtype)] * count)


def _numpy_rms_norm(np: Any, x: Any, weight: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def _rotated(d: Draw) -> tuple[Any, ...]:
    dtype, heads, width = d.dtype(LAYERS), d.extent(2, 32), d.choice([64, 128])
    tokens = max(d.size(dtype) // (heads * width), 1)
    return d.like((tokens, heads, width), dtype), d.indices((tokens,), 512)


def _torch_rope(t: Any, x: Any, positions: Any) -> Any:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 1e4 ** (-t.arange(half, device=x.device) / half)
    cos, sin, a, b = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x[..., :half], x[..., half:]
    return t.cat([a * cos - b * sin, b * cos + a * sin], -1)


family = partial(work, "softmax", gradient=True)
family("nn.softmax", _scores, torch="softmax", numpy=_numpy_softmax)
family("nn.log_softmax", _scores, torch="log_softmax", numpy=_numpy_log_softmax)
family(
    "nn.cross_entropy",
    _labelled,
    torch="nn.functional.cross_entropy",
    numpy=lambda np, x, labels: -np.take_along_axis(_numpy_log_softmax(np, x), labels[:, None], 1).mean(),
)

family = partial(work, "layers", gradient=True)
family(
    "nn.rms_norm",
    _normed(1),
    torch=lambda t, x, w: t.nn.functional.rms_norm(x, w.shape, w, 1e-6),
    numpy=_numpy_rms_norm,
)
family(
    "nn.layer_norm",
    _normed(2),
    torch=lambda t, x, w, b: t.layer_norm(x, w.shape, w, b),
    numpy=lambda np, x, w, b: _numpy_rms_norm(np, x - x.mean(-1, keepdims=True), w) + b,
)
family("nn.rope", _rotated, torch=_torch_rope, numpy=None)


def _images(axes: int, *options: Any) -> Arguments:
    """[batch, channels, *space]."""

    def draw(d: Draw) -> tuple[Any, ...]:
        dtype, channels = d.dtype(LAYERS if axes < 3 else SINGLE), 4 * d.extent(1, 64)
        side = max(d.extent(4, min((d.size(dtype) / channels) ** (1 / axes), 5e4 ** (1 / axes))), 4)
        return d.like((max(d.size(dtype) // (channels * side**axes), 2), channels, *[side] * axes), dtype), *options

    return draw


def _functional(name: str) -> str:
    return f"nn.functional.{name}"


def _torch_adamw(t: Any, x: Any, grad: Any) -> Any:
    x, steps = x.clone(), t.ones((), device=x.device)
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    t._fused_adamw_(
        [x], [grad], [t.zeros_like(x)], [t.zeros_like(x)], [], [steps], amsgrad=False, maximize=False, **options
    )
    return x


for name in ("relu", "sigmoid", "silu", "gelu"):
    work("elementwise", f"nn.{name}", one(LAYERS), torch=_functional(name), numpy=None, gradient=True)
work("elementwise", "nn.erf", one(), torch="erf", numpy=None)
family = partial(work, "layers", numpy=None, gradient=True)
for axes in (1, 2, 3):
    family(f"nn.avg_pool{axes}d", _images(axes, 2), torch=_functional(f"avg_pool{axes}d"))
    family(f"nn.max_pool{axes}d", _images(axes, 3, 2, 1), torch=_functional(f"max_pool{axes}d"))
family(
    "nn.batch_norm",
    _images(2),
    lambda xp, x: xp.nn.batch_norm(x, training=True),
    torch=lambda t, x: t.nn.functional.batch_norm(x, None, None, training=True),
)
family("nn.group_norm", _images(2, 4), torch=_functional("group_norm"))
family(
    "nn.pad",
    _images(2),
    lambda xp, x: xp.nn.pad(x, ((0, 0), (0, 0), (1, 2), (1, 2))),
    torch=lambda t, x: t.nn.functional.pad(x, (1, 2, 1, 2)),
)
family(
    "nn.dropout",
    one(LAYERS),
    lambda xp, x: xp.nn.dropout(x, 0.25, _key(x)),
    torch=lambda t, x: t.dropout(x, 0.25, True),
    check="moments",
)
family(
    "nn.adamw",
    lambda d: (x := d.rows(64, 8192, SINGLE), x),
    lambda xp, x, grad: xp.nn.adamw(x, grad)[0],
    torch=_torch_adamw,
    gradient=False,
)

# Random numbers. The input only gives them a shape, a dtype and a device.

_keys: dict[ext.Device, ext.DispatchTensor] = {}


def _key(x: Any) -> ext.DispatchTensor:
    if x.device not in _keys:
        _keys[x.device] = ext.random.key(1 << 32, device=x.device)  # no input is drawn from it
    return _keys[x.device]


def _generator(np: Any) -> Any:
    return np.random.Generator(np.random.SFC64(0))


family = partial(work, "random", check="moments")
family(
    "random.uniform",
    one(LAYERS),
    lambda xp, x: xp.random.uniform(_key(x), x.shape, dtype=x.dtype),
    torch="rand_like",
    numpy=lambda np, x: _generator(np).random(x.shape, x.dtype),
)
family(
    "random.normal",
    one(LAYERS),
    lambda xp, x: xp.random.normal(_key(x), x.shape, dtype=x.dtype),
    torch="randn_like",
    numpy=lambda np, x: _generator(np).standard_normal(x.shape, x.dtype),
)
family(
    "random.bernoulli",
    one(MASKS),
    lambda xp, x: xp.random.bernoulli(_key(x), 0.3, x.shape),
    torch=lambda t, x: t.empty_like(x).bernoulli_(0.3),
    numpy=lambda np, x: _generator(np).random(x.shape, "f") < 0.3,
)
family(
    "random.integers",
    one(INTEGERS),
    lambda xp, x: xp.random.integers(_key(x), 0, 1000, x.shape, dtype=x.dtype),
    torch=lambda t, x: t.randint_like(x, 1000),
    numpy=lambda np, x: _generator(np).integers(0, 1000, x.shape, x.dtype),
)
family(
    "random.permutation",
    one(INTEGERS, ranks=[1]),
    lambda xp, x: xp.random.permutation(_key(x), len(x)),
    torch=lambda t, x: t.randperm(len(x), device=x.device),
    numpy=lambda np, x: _generator(np).permutation(len(x)),
)
family(
    "random.bits",
    one([ext.int32]),
    lambda xp, x: xp.random.bits(_key(x), x.shape),
    torch=lambda t, x: t.empty_like(x).random_(),
    numpy=None,
    check="shape",
)
family(
    "random.split",
    one([ext.int32], ranks=[1]),
    lambda xp, x: xp.random.split(_key(x), len(x) // 2),
    torch=lambda t, x: t.empty((len(x) // 2, 2), **_host(x)).random_(),
    numpy=None,
    check="shape",
)

# Products


def _operands(d: Draw) -> tuple[Any, ...]:
    """[m, k] and [n, k]. Work grows faster than size, so they have a sixteenth of the row's bytes."""
    dtype = d.dtype(LAYERS)
    side = math.sqrt(d.size(dtype) / 16)
    m, n, k = (d.extent(side / 3, side * 3) for _ in range(3))
    return d.like((m, k), dtype, -1, 1), d.like((n, k), dtype, -1, 1)


def _filtered(rank: int, d: Draw) -> tuple[Any, ...]:
    """Images and filters, with a sixteenth of the row's bytes."""
    dtype, (channels, filters) = d.dtype(LAYERS), (d.choice([16, 32, 64, 128]) for _ in range(2))
    positions = max(d.size(dtype) // (16 * channels), 4**rank)
    side = d.extent(4, max(min(int(positions ** (1 / rank)), 224), 4))
    images = max(positions // side**rank, 1), channels, *(side,) * rank
    return d.like(images, dtype, -1, 1), d.like((filters, channels, *(d.choice([1, 3]),) * rank), dtype, -1, 1)


def _heads(d: Draw) -> tuple[Any, ...]:
    dtype, width = d.dtype(LAYERS), d.choice([64, 128])
    tokens = max(d.size(dtype) // (16 * width), 16)
    length = d.extent(16, min(tokens, 4096))
    heads = d.extent(1, min(tokens // length, 32))
    return (d.like((max(tokens // (length * heads), 1), length, heads, width), dtype, -1, 1),) * 3


def _torch_attention(t: Any, *qkv: Any, **options: Any) -> Any:
    return t.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)


def _decoding(d: Draw) -> tuple[Any, ...]:
    pool, table = _pages(d)
    return pool._replace(shape=(table.shape[0], 1, *pool.shape[2:])), pool, pool, table


def _paged_attention(xp: Any, q: Any, k: Any, v: Any, table: Any) -> Any:
    return xp.nn.paged_attention(q, k, v, table, xp.full(len(table), table.shape[1] * 16, **_host(table)))


def _routed(d: Draw) -> tuple[Any, ...]:
    x, w = _operands(d)
    return x, w._replace(shape=(8, *w.shape)), d.indices(x.shape[:1], 8)


def _torch_routed(t: Any, x: Any, w: Any, experts: Any) -> Any:
    out = x.new_zeros((len(x), w.shape[1]))
    for expert, weights in enumerate(w):
        rows = (experts == expert).nonzero()[:, 0]
        out[rows] = x[rows] @ weights.T
    return out


family = partial(work, "products")
family("matmul", _operands, lambda xp, a, b: a @ b.T)
family("tensordot", _operands, lambda xp, a, b: xp.tensordot(a, b, ([1], [1])))
family("einsum", _operands, lambda xp, a, b: xp.einsum("ik,jk->ij", a, b))
for rank in (1, 2, 3):
    family(f"nn.conv{rank}d", partial(_filtered, rank), torch=f"nn.functional.conv{rank}d", numpy=None, gradient=True)
family("linalg.outer", lambda d: [d.like((n,), ext.float32) for n in d.shape(d.size(ext.float32), [2])], torch="outer")
family("nn.linear", _operands, torch="nn.functional.linear", numpy=lambda np, x, w: x @ w.T, gradient=True)
family("nn.routed_linear", _routed, torch=_torch_routed, numpy=None)
family(
    "nn.attention",
    _heads,
    lambda xp, *qkv: xp.nn.attention(*qkv, causal=True),
    torch=partial(_torch_attention, is_causal=True),
    numpy=None,
    gradient=True,
)
family(
    "nn.paged_attention",
    _decoding,
    _paged_attention,
    torch=lambda t, q, k, v, table: _torch_attention(t, q, k[table].flatten(1, 2), v[table].flatten(1, 2)),
    numpy=None,
)

# Factorisations


def _systems(count: int = 1, *options: Any) -> Arguments:
    """Batches of matrices. Work grows far faster than size, so they have a small part of the row's bytes."""

    def draw(d: Draw) -> tuple[Any, ...]:
        size = min(d.size(dtype := d.dtype(WIDE)) // 16, 5 << 16)
        n = d.extent(4, min(max(math.isqrt(size), 4), 256))
        return *[d.like((max(size // n**2, 1), n, n), dtype, form="definite")] * count, *options

    return draw


family = partial(work, "linalg")
family("linalg.cholesky, linalg.det, linalg.eigvalsh, linalg.inv, linalg.matrix_rank, linalg.pinv", _systems())
family("linalg.slogdet, linalg.svdvals", _systems())
family("linalg.solve", _systems(2))
family("linalg.matrix_power", _systems(1, 5))
# Signs, orders and the vectors of close values are not unique.
family("linalg.eigh", _systems(), lambda xp, x: xp.linalg.eigh(x)[0])
family("linalg.svd", _systems(), lambda xp, x: xp.linalg.svd(x)[1])
family("linalg.qr", _systems(), check="sizes")
family("linalg.eig", _systems(), lambda xp, x: xp.linalg.eig(x)[0], check="moments")
family("linalg.eigvals", _systems(), check="moments")

# Fourier transforms, on lengths made of 2, 3 and 5


def _signals(dtype: DType, axes: int = 1, halved: bool = False) -> Arguments:
    def draw(d: Draw) -> tuple[Any, ...]:
        most = min(d.size(dtype) ** (1 / axes), 16384)
        smooth = [n for n in range(8, max(int(most), 16) + 1, 2) if 30**14 % n == 0]
        lengths = [d.choice(smooth) for _ in range(axes)]
        lengths[-1] = lengths[-1] // 2 + 1 if halved else lengths[-1]
        return (
            d.like(
                (max(d.size(dtype) // math.prod(lengths), 1), *lengths), dtype, form="hollow" if halved else "dense"
            ),
        )

    return draw


def _window(t: Any, x: Any) -> Any:
    return t.hann_window(256, device=x.device)


def _torch_convolve(t: Any, x: Any, h: Any) -> Any:
    n = x.shape[-1] + h.shape[-1] - 1
    padded = 1 << (n - 1).bit_length()
    return t.fft.irfft(t.fft.rfft(x, padded) * t.fft.rfft(h, padded), padded)[..., :n]


family = partial(work, "fft")
family("fft.fft, fft.ifft", _signals(ext.complex64))
family("fft.rfft, fft.ihfft", _signals(ext.float32))
family("fft.fft2, fft.ifft2, fft.fftn, fft.ifftn", _signals(ext.complex64, 2))
family("fft.rfft2, fft.rfftn", _signals(ext.float32, 2))
family("fft.ihfft2, fft.ihfftn", _signals(ext.float32, 2), numpy=None)
family("fft.irfft, fft.hfft", _signals(ext.complex64, halved=True))
family("fft.irfft2, fft.irfftn", _signals(ext.complex64, 2, halved=True))
family("fft.hfft2, fft.hfftn", _signals(ext.complex64, 2, halved=True), numpy=None)
family(
    "fft.convolve",
    lambda d: (d.rows(256, 16384, SINGLE), d.like((d.extent(16, 256),), ext.float32)),
    torch=_torch_convolve,
    numpy=_torch_convolve,
)
family(
    "fft.stft",
    lambda d: (d.like((4, max(d.size(ext.float32) // 16, 512)), ext.float32),),
    lambda xp, x: xp.fft.stft(x, 256, 64),
    torch=lambda t, x: t.stft(x, 256, 64, window=_window(t, x), return_complex=True),
    numpy=None,
)
family(
    "fft.istft",
    lambda d: (d.like((4, max(d.size(ext.complex64) // 512, 8), 129), ext.complex64, form="hollow"),),
    lambda xp, x: xp.fft.istft(x.mT, 256, 64),
    torch=lambda t, x: t.istft(x.mT, 256, 64, window=_window(t, x)),
    numpy=None,
)


def _torch_round_trip(t: Any, w: Any) -> Any:
    blocks = w.reshape(len(w), -1, 32)
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scales).round().to(t.int8) * scales).reshape(w.shape)


for name in ("quant.quantize", "quant.dequantize"):
    work(
        "layers",
        f"{name} and back",
        lambda d: (d.like((max(d.size(ext.float32) // 1024, 1), 1024), ext.float32),),
        lambda xp, w: xp.quant.dequantize(xp.quant.quantize(w, "int8", block=32)),
        torch=_torch_round_trip,
        numpy=None,
        check="moments",
    )
