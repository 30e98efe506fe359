"""The one table of quantized formats. Each is a tree of levels, from which its parts and its operand follow.

A row is the last axis. Every part but those of the whole tensor has one row for each, which starts a new word.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from ext.compiler.arguments import Binding
from ext.dispatch.tensor import DispatchTensor, Like
from ext.dtypes import DType, float16, float32, uint32
from ext.errors import InvalidArgument, ShapeError
from ext.tiles.operand import Operand
from ext.tiles.packing import FIELDS

Block = int | str


class StoredPart(NamedTuple):
    """One stored part. Each of its elements, a dtype or a packing, covers `span` values of a row."""

    part: str
    element: DType | str
    span: Block = 1
    scales: tuple[StoredPart, ...] = ()
    offsets: tuple[StoredPart, ...] = ()
    factor: float = 1.0
    codebook: str | None = None
    #: A part that names each column's block, if blocks are not runs of columns.
    order: str | None = None

    def tree(self) -> Iterator[StoredPart]:
        """This level and all under it."""
        yield self
        for level in (*self.scales, *self.offsets):
            yield from level.tree()


def _scaled(packing: str, scale: DType | str = float32, *coarser: StoredPart) -> Callable[[Block, int], StoredPart]:
    return lambda block, bits: StoredPart("values", packing, scales=(StoredPart("scales", scale, block), *coarser))


def _indices(scale: DType | str, *coarser: StoredPart) -> Callable[[Block, int], StoredPart]:
    def level(block: Block, bits: int) -> StoredPart:
        return StoredPart(
            "values", f"uint{bits}", scales=(StoredPart("scales", scale, block), *coarser), codebook="codebook"
        )

    return level


def _affine(packing: str, order: str | None = None) -> Callable[[Block, int], StoredPart]:
    def level(block: Block, bits: int) -> StoredPart:
        scales, offsets = (StoredPart(part, float32, block, order=order) for part in ("scales", "offsets"))
        return StoredPart("values", packing, scales=(scales,), offsets=(offsets,))

    return level


def _planes(
    high: str | None, scales: tuple[StoredPart, ...], *offsets: StoredPart, low: str = "uint4"
) -> Callable[[Block, int], StoredPart]:
    """The low bits, and the higher ones as an offset under the same scales: no bit of a word goes spare."""
    upper = (StoredPart("high", high, scales=scales, factor=16.0),) if high else ()
    return lambda block, bits: StoredPart("values", low, scales=scales, offsets=(*upper, *offsets))


_HALF = (StoredPart("scales", float16, 32),)
_MINIMA = StoredPart("offsets", float16, 32)
_SUPER = StoredPart("super_scales", float16, 256)
_K_SCALES = (StoredPart("scales", "uint8", 32), _SUPER)
_K_MINIMA = StoredPart("offsets", "uint8", 32, scales=(StoredPart("super_offsets", float16, 256),), factor=-1.0)
_Q2_MINIMA = _K_MINIMA._replace(element="uint4", span=16)
_SIGNED_SCALES = (StoredPart("scales", "int8", 16), _SUPER)


class Format(NamedTuple):
    """A row of the table."""

    levels: Callable[[Block, int], StoredPart]
    block: Block
    #: The code that a block's greatest magnitude maps to, or with offsets its greatest value. If it is negative, the
    #: scale takes the sign that makes it so. None for a format that only files have.
    largest: float | None = None
    bits: int = 0


FORMATS = {
    "int8": Format(_scaled("int8"), 32, 127),
    "int4": Format(_scaled("int4"), 32, 7),
    "int2": Format(_scaled("int2"), 32, 1),
    "fp8_e4m3": Format(_scaled("e4m3"), "channel", 448),
    "fp8_e5m2": Format(_scaled("e5m2"), "channel", 57344),
    "mxfp4": Format(_scaled("e2m1", "ue8m0"), 32, 6),
    "nvfp4": Format(_scaled("e2m1", "e4m3", StoredPart("tensor_scale", float32, "tensor")), 16, 6),
    "nf4": Format(_indices(float32), 64, 1, bits=4),
    "codebook": Format(_indices(float32), 64, 1),
    **{f"uint{bits}": Format(_affine(f"uint{bits}"), 32, (1 << bits) - 1) for bits in (8, 4, 2)},
    # GPTQ's, when it has quantized the columns in the order of their activations' size.
    **{f"uint{bits}_act_order": Format(_affine(f"uint{bits}", "groups"), 128) for bits in (8, 4, 2)},
    # GGUF's. Its signed 5-bit code q - 16 is the low bits less 16 times the inverted high one.
    "Q8_0": Format(_scaled("int8", float16), 32, 127),
    "Q4_0": Format(_scaled("int4", float16), 32, -8),
    "Q4_1": Format(_planes(None, _HALF, _MINIMA), 32, 15),
    "Q5_0": Format(_planes(None, _HALF, StoredPart("high", "uint1", scales=_HALF, factor=-16.0)), 32),
    "Q5_1": Format(_planes("uint1", _HALF, _MINIMA), 32),
    "Q2_K": Format(_planes(None, (StoredPart("scales", "uint4", 16), _SUPER), _Q2_MINIMA, low="uint2"), 16),
    "Q3_K": Format(
        _planes(None, _SIGNED_SCALES, StoredPart("high", "uint1", scales=_SIGNED_SCALES, factor=-4.0), low="uint2"), 16
    ),
    "Q4_K": Format(_planes(None, _K_SCALES, _K_MINIMA), 32),
    "Q5_K": Format(_planes("uint1", _K_SCALES, _K_MINIMA), 32),
    "Q6_K": Format(_planes("int2", _SIGNED_SCALES), 16),
    "IQ4_NL": Format(_indices(float16), 32, -127, bits=4),
    "IQ4_XS": Format(_indices("int8", _SUPER), 32, bits=4),
    # Unlike ue8m0 its scales have no NaN, so they go through a table.
    "MXFP4": Format(
        lambda *_: StoredPart(
            "values", "e2m1", scales=(StoredPart("scales", "uint8", 32, codebook="powers"),), factor=2.0
        ),
        32,
    ),
}
ALIASES = {"fp8": "fp8_e4m3"}

#: The quantiles of a normal distribution, as QLoRA defines them.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
#: What the indices of GGUF's IQ4 types stand for.
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@attrs.frozen(cache_hash=True)
class Scheme:
    """A format by name, how many values share a scale, and for a codebook the bits of an index.

    >>> scheme: ext.quant.Scheme = ext.quant.quantize(ext.ones((2, 64)), "int4").scheme
    >>> scheme.name, scheme.block
    ('int4', 32)
    """

    name: str
    #: A number of values along the last axis, "channel" for a whole row, or "tensor".
    block: Block
    bits: int = 0

    def __attrs_post_init__(self) -> None:
        known = FORMATS.get(self.name) if isinstance(self.name, str) else None
        if known is None:
            raise InvalidArgument(f"the scheme {self.name!r} is unknown; use one of {', '.join(FORMATS)}")
        if self.block not in ("channel", "tensor") and not (type(self.block) is int and 0 < self.block < 1 << 30):
            raise InvalidArgument(f"block={self.block!r} must be a positive integer, 'channel' or 'tensor'")
        fixed = self.name.isupper() or (self.block == "tensor" and ("fp4" in self.name or "uint" in self.name))
        if self.block != known.block and fixed:
            raise InvalidArgument(f"{self.name} cannot have block={self.block!r}; its own is {known.block}")
        if type(self.bits) is not int or not (
            0 < self.bits <= 16 if self.name == "codebook" else self.bits == known.bits
        ):
            raise InvalidArgument(f"{self.name} cannot have indices of {self.bits!r} bits")

    @property
    def shared(self) -> frozenset[str]:
        """The parts that belong to the whole tensor."""
        levels = list(levels_of(self).tree())
        tables = [name for each in levels for name in (each.codebook, each.order) if name]
        return frozenset([each.part for each in levels if each.span == "tensor"] + tables)

    def parts(self, shape: tuple[int, ...]) -> Mapping[str, Like]:
        """The name, shape and dtype of each dense tensor that a tensor of this shape is made of."""
        return _parts(self, shape)

    def bind(self, parts: Mapping[str, DispatchTensor], shape: tuple[int, ...]) -> Binding:
        """Those tensors as one argument of a kernel."""
        return _operand(levels_of(self), parts, len(shape), shape).__kernel_binding__(False)

    def __str__(self) -> str:
        return f"{self.name} " + (f"in blocks of {self.block}" if isinstance(self.block, int) else f"per {self.block}")


@functools.lru_cache(maxsize=256)
def levels_of(scheme: Scheme) -> StoredPart:
    """The scheme's values, with the other levels under them."""
    return FORMATS[scheme.name].levels(scheme.block, scheme.bits)


@functools.lru_cache(maxsize=1024)
def _parts(scheme: Scheme, shape: tuple[int, ...]) -> Mapping[str, Like]:
    if not shape:
        raise ShapeError("a quantized tensor needs at least one axis")
    parts = {}
    for level in levels_of(scheme).tree():
        count = -(-shape[-1] // level.span) if isinstance(level.span, int) else 1
        if level.order:
            parts[level.order] = Like(shape[-1:], uint32)
        if isinstance(level.element, DType):
            parts[level.part] = Like(() if level.span == "tensor" else (*shape[:-1], count), level.element)
            continue
        field = FIELDS[level.element]
        parts[level.part] = Like((*shape[:-1], -(-count // field.per_word)), uint32)
        if level.codebook:
            parts[level.codebook] = Like((1 << field.bits,), float32)
    return parts


def _operand(level: StoredPart, parts: Mapping[str, DispatchTensor], rank: int, shape: Any = None) -> Operand:
    last = "group" if level.order else "0" if level.span == "channel" else f"k // {level.span}"
    indices = [*(f"row{axis}" for axis in range(rank - 1)), last]
    projection = "" if level.span == "tensor" else ", ".join(indices)
    packing = level.element if isinstance(level.element, str) else None
    operand = Operand(parts[level.part], projection, packing=packing, shape=shape).scaled(level.factor)
    if level.order:
        operand = operand.indexed(Operand(parts[level.order], "k"), coordinate="group")
    for scale in level.scales:
        operand = operand.scaled(_operand(scale, parts, rank))
    for offset in level.offsets:
        operand = operand.offset(_operand(offset, parts, rank))
    return operand.codebook(parts[level.codebook]) if level.codebook else operand
