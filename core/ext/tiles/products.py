"""The one matrix-product kernel, for floats and operands alike, and the partitioning that suits each device."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.dispatch import memory
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import Refusal
from ext.lang import tuning
from ext.lang.specialise import classify
from ext.tiles import schedules
from ext.tiles.operand import Operand
from ext.tiles.packing import decoding_order
from ext.tiles.region import Region
from ext.tiles.schedules import RUN
from ext.tiles.space import Space, groups
from ext.tiles.spec import changed

_WORTH_PANELS = 48  # rows of `a`
_WORTH_SHUFFLING = 128  # rows of packed values


@kl.kernel
def _product(block: Region, a: kl.In, b: kl.In, bias: kl.In | None, out: kl.Out, dtype: kl.Const[Any]) -> None:
    total = block.multiply(a, b, "k", dtype)
    block.store(out, total if bias is None else total + block.load(bias))


@kl.kernel
def _copy(block: Region, source: kl.In, out: kl.Out) -> None:
    block.store(out, block.load(source))


@kl.kernel
def _shuffle(a: kl.In, out: kl.Out, order: kl.Const[Any]) -> None:
    *row, run = (kl.global_id(axis) for axis in range(a.ndim))
    at = (*row, run * RUN)
    values = kl.load(a, at, width=RUN)
    kl.store(out, at, kl.vector(*[values[k] for k in order]))


# A factor is read once for each tile of the other, so only a small one is worth computing there.
_product._fusing(a=1 << 14, b=1 << 14, out=math.inf)
_shuffle._fusing(a=math.inf)
_copy._fusing(source=math.inf)


def _in_decoding_order(a: Operand, b: Operand, extents: Mapping[str, int]) -> Operand:
    """A copy of the few rows of `a`, shuffled once as the packed values of `b` come out of their words."""
    device = a.values.device
    spec: Any = b.values.__kernel_binding__(False).key if isinstance(b.values, PackedTensor) else b.spec
    if spec.packing is None or spec.packing.per_word.bit_count() > 1:
        return a
    order = tuple(decoding_order(spec.packing, RUN, device.properties.vector_bytes // 4))
    *rows, runs = (*(extents[axis] for axis in a.axes[:-1]), -(-extents["k"] // RUN))
    copy = memory.allocate(device, Layout.of((*rows, runs * RUN), dtypes.widened(a.element)))
    _shuffle.launch(a, copy, order, threads=(*rows, runs))
    shuffled = Operand(copy, ", ".join(a.axes), width=RUN)
    return shuffled._with(changed(shuffled.spec, order=order))


def as_stored(x: DispatchTensor, axes: str) -> Operand:
    """A tensor with these axes, whose last two are swapped if that is how it lies in memory."""
    *batch, rows, columns = axes.split()
    if x.strides[-1] != 1 and x.strides[-2] == 1:
        x = memory.view(x, (*x.shape[:-2], *x.shape[:-3:-1]), (*x.strides[:-2], *x.strides[:-3:-1]))
        rows, columns = columns, rows
    return Operand(x, ", ".join([*batch, rows, columns]))


def _in_panels(b: Operand, width: int, dtype: DType, extents: Mapping[str, int]) -> Operand:
    """A copy of `b` in which the rows of each `width` columns follow each other, so that a cache holds them all."""
    t, k, count = extents["t"] if "t" in b.axes else 1, extents["k"], -(-extents["n"] // width)
    whole = memory.allocate(b.values.device, Layout.of((t * count * k * width,), dtype))
    panels = memory.view(whole, (t, count, k, count * width), (count * k * width, (k - 1) * width, width, 1))
    copy = Operand(panels, ("t, k, n -> t" if "t" in b.axes else "k, n -> 0") + f", n // {width}, k, n")
    Space(t=t, k=k, n=count * width).partition(groups(t=1, k=4, n=width)).launch(_copy, b, _fitted(copy))
    return copy


def _fitted(target: Operand) -> Operand:
    return target._with(changed(target.spec, fitted=True))


def _mapped(factor: Operand) -> Operand:
    try:
        return factor.tensor_map()
    except Refusal:
        return factor


def multiply_into(out: Operand, a: Operand, b: Operand, bias: Operand | None = None, **extents: int) -> None:
    """`out = a @ b + bias`, on the axes "m", "n" and "k", and a batch axis "t" that any of them may have.

    The buffer of `out` ends where the extents do.
    """
    extents = {"t": 1, **extents}
    m, n, k = extents["m"], extents["n"], extents["k"]
    dtype = a.element if b.spec.encoded else dtypes.promote(a.element, b.element)
    properties = out.values.device.properties
    along_k, plain = a.axes[-1] == b.axes[-1] == "k", a.spec.plain and b.spec.plain
    halves = dtype in (dtypes.float16, dtypes.bfloat16) and a.spec.plain and a.element is dtype
    rows, columns, depth = (1 << max(min(extent, 8192) - 1, 0).bit_length() for extent in (m, n, k))
    if properties.kind == "cpu" and plain and m >= _WORTH_PANELS and n > 1 and k > 1:
        width = schedules.panel(properties, dtype, columns)
        b, candidates = (
            _in_panels(b, width, dtypes.widened(dtype), extents),
            schedules.cpu_panels(width, narrow=width <= 16),
        )
    elif properties.kind == "cpu" and along_k:
        a = _in_decoding_order(a, b, extents) if n >= _WORTH_SHUFFLING else a
        candidates = schedules.cpu_dots(properties, b.spec.encoded, dtype, max(min(m, 6), 1), m * k <= 1 << 18)
    elif properties.kind == "cpu":
        candidates = schedules.cpu_outer(schedules.panel(properties, dtype, columns), max(min(m, 6), 1))
    elif along_k and halves and b.spec.encoded and "fragments" in properties.intrinsics and m <= 64 and _streams(b, m):
        candidates = schedules.streamed(min(rows, 16), columns, depth)
    elif along_k and rows <= 8:
        candidates = schedules.few_rows(properties, b.spec.encoded, dtype, rows, depth)
    elif halves and plain and b.element is dtype and "ring" in properties.intrinsics and all(map(_is_aligned, (a, b))):
        a, b = map(_mapped, (a, b)) if "tensor_map" in properties.intrinsics else (a, b)
        candidates = schedules.ringed(
            properties, rows << min(extents["t"].bit_length() - 1, 8) if extents["t"] else rows, columns
        )
    else:
        candidates = schedules.many_rows(properties, dtype, rows, columns)
    args, space = (a, b, bias, _fitted(out), dtype), Space(**extents)
    runs = [lambda each=each: space.partition(*each).launch(_product, *args) for each in candidates]
    tuning.fastest("the tile product", repr(candidates), runs, args, by_default=False)


def _is_aligned(factor: Operand) -> bool:
    layout = factor.values._layout
    return layout.size > 0 and layout.strides[-1] == 1 and classify(layout, 0)[0].aligned


def _streams(b: Operand, rows: int) -> bool:
    """For a row or two, matrix units only gain where the codes go to them as they are."""
    scheme = getattr(b.values, "scheme", None)
    exact = scheme and scheme.name == "int4" and (isinstance(scheme.block, str) or scheme.block % 128 == 0)
    return bool(exact) or rows > 2
