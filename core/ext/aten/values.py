"""What PyTorch would make of each tensor in a stage. Our own tensor has the same elements, in any layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import attrs

from ext import ops
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType


@attrs.frozen(eq=False, slots=False)
class Value:
    """A tensor, by identity. A view has the `base` whose memory it shares, and its `offset` from that one's start."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    base: Value | None = None
    offset: int = 0

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def root(self) -> Value:
        """What owns its memory."""
        return self.base or self

    @cached_property
    def is_dense(self) -> bool:
        """Whether it is contiguous with its axes in some order."""
        return same_strides(self.shape, self.strides, dense_strides(self.shape, self.strides))


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides)) if all(shape) else 0


def same_strides(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return not all(shape) or all(n == 1 or one == other for n, one, other in zip(shape, a, b))


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def dense_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Strides with no gaps, in the order of these."""
    found, step = [0] * len(shape), 1
    for axis in reversed(memory_order(strides)):
        found[axis], step = step, step * shape[axis]
    return tuple(found)


def unpermuted(x: DispatchTensor, order: Sequence[int]) -> DispatchTensor:
    """Undo `permute_dims`."""
    return ops.permute_dims(x, [order.index(axis) for axis in range(x.ndim)])


def laid_out(x: DispatchTensor, strides: Sequence[int], copy: bool = False) -> DispatchTensor:
    """`x`, or a copy, that is dense with its axes in the order of these strides."""
    if not copy and same_strides(x.shape, x.strides, dense_strides(x.shape, strides)):
        return x
    order = memory_order(strides)
    return unpermuted(ops.astype(ops.permute_dims(x, order), x.dtype), order)
