"""Where a tensor's elements lie in its buffer."""

from __future__ import annotations

import math

from ext.cache import Memo
from ext.dtypes import DType

_KINDS = {"bool": "bool", "int": "int", "uint": "int", "float": "float", "complex": "float"}


class Layout:
    """Shape, signed strides and offset, counted in elements, and a dtype. Get one from `Layout.of`.

    Equal layouts are usually one object, so hot paths key their memos by identity and pay for no hashing.

    >>> layout = ext.backend.Layout.of((2, 3), ext.float32)
    >>> layout.strides, layout.nbytes, layout.contiguous
    ((3, 1), 24, True)
    """

    __slots__ = (
        "shape",
        "strides",
        "offset",
        "dtype",
        "kind",
        "size",
        "nbytes",
        "contiguous",
        "start",
        "end",
    )

    def __init__(self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], offset: int) -> None:
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.dtype = dtype
        self.kind = _KINDS[dtype.category]
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        #: Row-major with no gaps.
        self.contiguous = not self.size or all(
            n == 1 or stride == dense for n, stride, dense in zip(shape, strides, row_major(shape))
        )
        reach = [(n - 1) * stride for n, stride in zip(shape, strides)]
        #: The elements of the buffer from `start` up to `end` hold the whole tensor.
        self.start = offset + sum(step for step in reach if step < 0) if self.size else 0
        self.end = offset + sum(step for step in reach if step > 0) + 1 if self.size else 0

    @staticmethod
    def of(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None = None, offset: int = 0) -> Layout:
        """The layout with these fields; row-major if there are no strides."""
        key = (shape, dtype, strides, offset)
        found = _layouts.get(key)
        if found is not None:
            return found
        if strides is None:
            return _layouts.put(key, Layout.of(shape, dtype, row_major(shape), offset))
        return _layouts.put(key, Layout(shape, dtype, strides, offset if all(shape) else 0))

    @property
    def overlaps_itself(self) -> bool:
        """Whether several indices name one element, as in a broadcast."""
        return self.size > 1 and any(n > 1 and not stride for n, stride in zip(self.shape, self.strides))

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.dtype}, strides={self.strides}, offset={self.offset})"


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def are_disjoint(a: Layout, b: Layout) -> bool:
    """Whether two layouts of one buffer surely share no element."""
    if a.dtype is not b.dtype or min((*a.strides, *b.strides, 0)) < 0:
        return False
    if a.end <= b.start or b.end <= a.start:
        return True

    def arc(x: Layout, period: int) -> int:
        """How far it reaches within one period."""
        return 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.strides) if stride % period)

    periods = {*a.strides, *b.strides} - {0}
    return any(arc(a, each) <= (b.offset - a.offset) % each <= each - arc(b, each) for each in periods)


_layouts: Memo[tuple[object, ...], Layout] = Memo(8192)
