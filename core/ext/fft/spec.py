"""`Spec`: one transform, validated once. Backends see nothing else of a request."""

from __future__ import annotations

import functools
import math
from typing import Literal

import attrs

from ext import dtypes
from ext.dtypes import DType
from ext.errors import DTypeError, InvalidArgument, ShapeError

Kind = Literal["c2c", "r2c", "c2r"]
Norm = Literal["backward", "ortho", "forward"]
#: The norm under which the other direction has the same scale.
OPPOSITE: dict[str, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@attrs.frozen(cache_hash=True)
class Spec:
    """A transform of a non-empty tensor of `shape` and `dtype`, over distinct `axes` of these `lengths`.

    "r2c" is forward, and keeps length // 2 + 1 values on the last of the axes. "c2r" is its inverse. After the other
    axes are done, it ignores the imaginary parts that a real signal could not have.

    >>> spec = ext.fft.Spec("r2c", False, "ortho", axes=(1,), lengths=(16,), shape=(3, 16), dtype=ext.float32)
    >>> spec.result_shape, spec.scale
    ((3, 9), 0.25)
    """

    kind: Kind
    inverse: bool
    norm: Norm
    axes: tuple[int, ...]
    lengths: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: DType

    @property
    def scale(self) -> float:
        """The normalisation factor."""
        count = math.prod(self.lengths)
        return count**-0.5 if self.norm == "ortho" else 1 / count if self.inverse == (self.norm == "backward") else 1.0

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        last = self.lengths[-1] // 2 + 1 if self.kind == "r2c" else self.lengths[-1]
        return tuple(last if axis == self.axes[-1] else extent for axis, extent in enumerate(self.shape))

    @property
    def result_dtype(self) -> DType:
        """The dtype of the result."""
        return dtypes.component(self.dtype) if self.kind == "c2r" else dtypes.complex_of(self.dtype)

    def split(self, most: int = 1) -> tuple[Spec, ...]:
        """A sequence of transforms, of at most `most` axes each, that is equivalent to this one."""
        return _split(self, most)


@functools.lru_cache(maxsize=1024)
def _split(spec: Spec, most: int) -> tuple[Spec, ...]:
    pairs = list(zip(spec.axes, spec.lengths))[::-1]
    alone = spec.kind == "c2r" and len(pairs) > 1
    groups = [pairs[:1]] * alone + [pairs[start : start + most] for start in range(alone, len(pairs), most)]
    steps, shape, dtype = [], spec.shape, spec.dtype
    for group in groups[::-1] if spec.kind == "c2r" else groups:
        axes, lengths = zip(*group[::-1])
        kind = spec.kind if group is groups[0] else "c2c"
        steps.append(Spec(kind, spec.inverse, spec.norm, axes, lengths, shape, dtype))
        shape, dtype = steps[-1].result_shape, steps[-1].result_dtype
    return tuple(steps)


@functools.lru_cache(maxsize=1024)
def validated(
    kind: Kind,
    inverse: bool,
    norm: Norm,
    axes: tuple[int, ...],
    lengths: tuple[int, ...],
    shape: tuple[int, ...],
    dtype: DType,
) -> Spec:
    """The spec, if its parts fit together."""
    if norm not in OPPOSITE or (kind, inverse) not in (("c2c", False), ("c2c", True), ("r2c", False), ("c2r", True)):
        raise InvalidArgument(f"fft: there is no {kind!r} transform with inverse={inverse} and norm={norm!r}")
    if dtype.is_complex == (kind == "r2c") or dtypes.component(dtype) not in (dtypes.float32, dtypes.float64):
        raise DTypeError(f"fft: a {kind} transform does not take {dtype}")
    whole = all(type(n) is int for n in (*axes, *lengths)) and min(lengths, default=0) > 0
    if not (whole and len(set(axes) & set(range(len(shape)))) == len(axes) == len(lengths)):
        raise ShapeError(f"fft: shape {shape} has no axes {axes} of lengths {lengths}")
    if [shape[axis] for axis in axes] != [*lengths[:-1], lengths[-1] // 2 + 1 if kind == "c2r" else lengths[-1]]:
        raise ShapeError(f"fft: shape {shape} does not fit a {kind} transform of lengths {lengths} on axes {axes}")
    return Spec(kind, bool(inverse), norm, axes, lengths, shape, dtype)
