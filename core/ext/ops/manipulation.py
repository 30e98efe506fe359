"""Ops that rearrange elements: views, and joining tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ext.autodiff import saving, views
from ext.autodiff.graph import AutogradNode
from ext.autodiff.rules import backward
from ext.backend.layout import Layout
from ext.dispatch import memory
from ext.dispatch.declare import extension, implements, op_of
from ext.dispatch.extents import SymbolicRange
from ext.dispatch.quantized import PackedTensor, cuts_rows
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, Like, QuantizedTensor
from ext.errors import InvalidArgument, ShapeError
from ext.lang import pointwise
from ext.ops import checks, conversion
from ext.ops.creation import Shape, empty, zeros
from ext.ops.primitives import assign

# One item for each axis: an index that drops it, or a range that keeps it. None adds an axis.
Window = tuple[int | range | SymbolicRange | None, ...]


@extension(autodiff=True, name="ext", cheap=True, views=True)
class _Views:
    @staticmethod
    def reshape(
        x: DenseTensor | QuantizedTensor, /, shape: Shape, *, copy: bool | None = None
    ) -> DenseTensor | QuantizedTensor:
        """The elements in row-major order, in a new shape, one extent of which may be -1. A view where possible.

        >>> ext.reshape(ext.arange(6), (2, -1)).tolist()
        [[0, 1, 2], [3, 4, 5]]
        """
        shape = _complete(checks.integers("reshape", "shape", shape), x)
        if isinstance(x, PackedTensor):
            if shape[-1:] != x.shape[-1:]:
                raise cuts_rows("reshape")
            return x.rows(lambda part: reshape(part, (*shape[:-1], part.shape[-1]), copy=copy))
        strides = None if copy else _reshaped_strides(x._layout, shape)
        if strides is None and copy is False:
            raise InvalidArgument(f"reshape: strides {x.strides} allow no view of shape {shape}, and copy=False")
        return memory.view(conversion.copy(x) if strides is None else x, shape, strides)

    @staticmethod
    def permute_dims(x: DenseTensor, /, axes: Sequence[int]) -> DenseTensor:
        """A view whose axis `i` is the axis `axes[i]` of `x`.

        >>> ext.permute_dims(ext.ones((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
        """
        order = checks.axes_of("permute_dims", axes, x.ndim)
        if len(order) != x.ndim:
            raise ShapeError(f"permute_dims: {axes} does not name all {x.ndim} axes")
        return memory.view(x, tuple(x.shape[axis] for axis in order), tuple(x.strides[axis] for axis in order))

    @staticmethod
    def matrix_transpose(x: DenseTensor, /) -> DenseTensor:
        """A view with the last two axes swapped.

        >>> ext.matrix_transpose(ext.ones((5, 2, 3))).shape
        (5, 3, 2)
        """
        shape, strides = x.shape, x.strides
        if len(shape) < 2:
            raise ShapeError(f"matrix_transpose needs at least two axes, got shape {shape}")
        return memory.view(x, (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))

    @staticmethod
    def broadcast_to(x: DenseTensor, /, shape: Shape) -> DenseTensor:
        """A view that repeats `x` to fill `shape`. It cannot be written.

        >>> ext.broadcast_to(ext.asarray([1, 2]), (2, 2)).tolist()
        [[1, 2], [1, 2]]
        """
        shape = checks.shape_of("broadcast_to", shape)
        if pointwise.broadcast_shapes("broadcast_to", [x.shape, shape]) != shape:
            raise ShapeError(f"broadcast_to: shape {x.shape} does not broadcast to {shape}")
        return memory.view(x, shape, pointwise.broadcast_strides(x._layout, shape))

    @staticmethod
    def window(x: DenseTensor, key: Window) -> DenseTensor:
        """The view that a checked basic index selects."""
        return memory.view(x, *_windowed(x._layout, key))


reshape = _Views.reshape
permute_dims = _Views.permute_dims
matrix_transpose = _Views.matrix_transpose
broadcast_to = _Views.broadcast_to
window = _Views.window
views.PURE_VIEWS.update(map(op_of, (reshape, permute_dims, matrix_transpose, broadcast_to)))


def _windowed(layout: Layout, key: Window) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """A window's shape, strides and offset in elements."""
    shape, strides, shift, own = [], [], 0, iter(layout.strides)
    for item in key:
        stride = 0 if item is None else next(own)
        if isinstance(item, int):
            shift += item * stride
        elif isinstance(item, SymbolicRange):
            shift += item.start * stride if item.length else 0
            shape.append(item.length)
            strides.append(item.step * stride)
        else:
            span = range(1) if item is None else item
            shift += span.start * stride if span else 0
            shape.append(len(span))
            strides.append(span.step * stride if len(span) > 1 else stride)
    return tuple(shape), tuple(strides), shift


def _window_of(layout: Layout, key: Window) -> Layout:
    shape, strides, shift = _windowed(layout, key)
    return Layout.of(shape, layout.dtype, strides, layout.offset + shift)


@implements(window, KERNELS, autodiff=True)
def _tracked_window(x: DispatchTensor, key: Window) -> DispatchTensor:
    layout = _window_of(x._layout, key)
    parent, (frame, region) = views.locate(x)
    place = views.Subregion(frame, layout if region is x._layout else _window_of(region, key))
    # An index tensor selects a window of the whole tensor, whose gradient needs no copy.
    node = (
        AutogradNode((x._node,), layout, parent.checkpointing)
        if layout is x._layout
        else views.Read(parent, layout, place)
    )
    view = views.view_at(x, layout, node)
    if parent.checkpointing == "balanced":
        saving.offer_recipe(op_of(window), (x, key), view)
    return view


def _complete(shape: tuple[int, ...], x: DispatchTensor) -> tuple[int, ...]:
    known = math.prod(extent for extent in shape if extent != -1)
    filled = tuple(x.size // known if extent == -1 and known else extent for extent in shape)
    if shape.count(-1) > 1 or min(filled, default=0) < 0 or math.prod(filled) != x.size:
        raise ShapeError(f"reshape: the {x.size} elements of shape {x.shape} cannot take the shape {shape}")
    return filled


def _reshaped_strides(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The strides of a view of this shape, if each new axis lies within one contiguous group of old axes."""
    if layout.contiguous:
        return Layout.of(shape, layout.dtype).strides
    runs: list[tuple[int, int]] = []  # (length, stride), outermost first
    for extent, stride in zip(layout.shape, layout.strides):
        if runs and runs[-1][1] == stride * extent:
            runs[-1] = (runs[-1][0] * extent, stride)
        elif extent > 1:
            runs.append((extent, stride))
    strides, left, step = [], 1, 1
    for extent in reversed(shape):
        if left == 1 and extent > 1:
            left, step = runs.pop()
        if left % extent:
            return None
        strides.append(step)
        left, step = left // extent, step * extent
    return tuple(reversed(strides))


@extension(autodiff=True, name="ext")
class _Joining:
    @staticmethod
    def embed(x: DenseTensor, shape: tuple[int, ...], key: Window) -> DenseTensor:
        """Zeros of `shape`, with `x` in one window: the adjoint of `window`."""
        out = zeros(shape, dtype=x.dtype, device=x.device)
        assign(window(out, key), x)
        return out

    @staticmethod
    def concat(
        arrays: Sequence[DenseTensor | QuantizedTensor], /, axis: int | None = 0
    ) -> DenseTensor | QuantizedTensor:
        """Join tensors along an axis; with None, after flattening each. Quantized ones of one scheme stay packed.

        >>> ext.concat([ext.asarray([1, 2]), ext.asarray([3, 4])]).tolist()
        [1, 2, 3, 4]
        """
        parts = [reshape(part, -1) for part in arrays] if axis is None else arrays
        shape, keys = _places([part.shape for part in parts], axis or 0)
        if packed := [part for part in parts if isinstance(part, PackedTensor)]:
            if (axis or 0) % len(shape) == len(shape) - 1:
                raise cuts_rows("concat")
            others = parts[1:] if parts[0] is packed[0] else parts
            return packed[0].joined(others, lambda each: concat(each, axis=axis))
        out = empty(shape, dtype=checks.result_type(*parts), device=parts[0].device)
        for part, key in zip(parts, keys):
            assign(window(out, key), part)
        return out

    @staticmethod
    def stack(arrays: Sequence[DenseTensor], /, axis: int = 0) -> DenseTensor:
        """Join tensors of one shape along a new axis.

        >>> ext.stack([ext.asarray([1, 2]), ext.asarray([3, 4])]).tolist()
        [[1, 2], [3, 4]]
        """
        if len({part.shape for part in arrays}) > 1:
            raise ShapeError(f"stack: shapes {', '.join(str(part.shape) for part in arrays)} differ")
        return concat([expand_dims(part, axis) for part in arrays], axis=axis)


concat = _Joining.concat
stack = _Joining.stack
embed = _Joining.embed


def _places(shapes: Sequence[tuple[int, ...]], axis: int) -> tuple[tuple[int, ...], list[Window]]:
    axis = checks.axis_of("concat", axis, len(shapes[0]))
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    if any((len(shape), shape[:axis], shape[axis + 1 :]) != (len(shapes[0]), before, after) for shape in shapes):
        raise ShapeError(f"concat: shapes {', '.join(map(str, shapes))} differ outside axis {axis}")
    ends = [0, *itertools.accumulate(shape[axis] for shape in shapes)]
    keys: list[Window] = [(*map(range, before), range(*pair), *map(range, after)) for pair in itertools.pairwise(ends)]
    return (*before, ends[-1], *after), keys


@backward(reshape)
def _reshape_backward(grad: DispatchTensor, x: Like) -> dict[str, Any]:
    return {"x": reshape(grad, x.shape)}


@backward(permute_dims)
def _permute_backward(grad: DispatchTensor, axes: Sequence[int]) -> dict[str, Any]:
    order = checks.axes_of("permute_dims", axes, grad.ndim)
    return {"x": permute_dims(grad, [order.index(axis) for axis in range(grad.ndim)])}


@backward(matrix_transpose)
def _transpose_backward(grad: DispatchTensor) -> dict[str, Any]:
    return {"x": grad.mT}


@backward(broadcast_to)
def _broadcast_backward(grad: DispatchTensor) -> dict[str, Any]:
    return {"x": grad}


@backward(embed)
def _embed_backward(grad: DispatchTensor, key: Window) -> dict[str, Any]:
    return {"x": window(grad, key)}


@backward(concat)
def _concat_backward(grad: DispatchTensor, arrays: Like, axis: int | None) -> dict[str, Any]:
    likes: Any = arrays
    _, keys = _places([(like.size,) if axis is None else like.shape for like in likes], axis or 0)
    return {"arrays": [reshape(window(grad, key), like.shape) for like, key in zip(likes, keys)]}


@extension(autodiff=True, name="ext", views=True)
class _Derived:
    @staticmethod
    def expand_dims(x: DenseTensor, /, axis: int | tuple[int, ...] = 0) -> DenseTensor:
        """A view with new axes of length 1, at these places of the result.

        >>> ext.expand_dims(ext.ones((2, 3)), axis=1).shape
        (2, 1, 3)
        """
        count = len(checks.integers("expand_dims", "axis", axis))
        new, old = checks.axes_of("expand_dims", axis, x.ndim + count), iter(x.shape)
        return reshape(x, tuple(1 if each in new else next(old) for each in range(x.ndim + count)))

    @staticmethod
    def squeeze(x: DenseTensor, /, axis: int | tuple[int, ...] | None = None) -> DenseTensor:
        """A view without these axes, which have length 1; by default without all such axes.

        >>> ext.squeeze(ext.ones((1, 3, 1)), axis=0).shape
        (3, 1)
        """
        axis = tuple(each for each, extent in enumerate(x.shape) if extent == 1) if axis is None else axis
        axes = checks.axes_of("squeeze", axis, x.ndim)
        if any(x.shape[each] != 1 for each in axes):
            raise ShapeError(f"squeeze: axis {axis} of shape {x.shape} does not have length 1")
        return reshape(x, tuple(extent for each, extent in enumerate(x.shape) if each not in axes))

    @staticmethod
    def moveaxis(x: DenseTensor, source: int | tuple[int, ...], destination: int | tuple[int, ...], /) -> DenseTensor:
        """A view with some axes moved, and the rest in their old order.

        >>> ext.moveaxis(ext.ones((2, 3, 4)), 0, -1).shape
        (3, 4, 2)
        """
        origins, targets = (checks.axes_of("moveaxis", given, x.ndim) for given in (source, destination))
        if len(origins) != len(targets):
            raise ShapeError(f"moveaxis: {source} and {destination} differ in length")
        order = [axis for axis in range(x.ndim) if axis not in origins]
        for target, origin in sorted(zip(targets, origins)):
            order.insert(target, origin)
        return permute_dims(x, order)

    @staticmethod
    def flip(x: DenseTensor, /, axis: int | tuple[int, ...] | None = None) -> DenseTensor:
        """A view with these axes, or all, reversed.

        >>> ext.flip(ext.asarray([[1, 2], [3, 4]]), axis=1).tolist()
        [[2, 1], [4, 3]]
        """
        axes = checks.axes_of("flip", axis, x.ndim)
        return window(x, tuple(range(extent)[:: -1 if each in axes else 1] for each, extent in enumerate(x.shape)))

    @staticmethod
    def unstack(x: DenseTensor, /, axis: int = 0) -> tuple[DenseTensor, ...]:
        """Views of the slices along an axis.

        >>> [row.tolist() for row in ext.unstack(ext.asarray([[1, 2], [3, 4]]))]
        [[1, 2], [3, 4]]
        """
        at, whole = checks.axis_of("unstack", axis, x.ndim), [range(extent) for extent in x.shape]
        return tuple(window(x, (*whole[:at], position, *whole[at + 1 :])) for position in whole[at])

    @staticmethod
    def broadcast_arrays(*arrays: DenseTensor) -> tuple[DenseTensor, ...]:
        """Views of tensors in the shape that they all broadcast to.

        >>> [x.shape for x in ext.broadcast_arrays(ext.ones((2, 1)), ext.ones(3))]
        [(2, 3), (2, 3)]
        """
        shape = pointwise.broadcast_shapes("broadcast_arrays", [each.shape for each in arrays])
        return tuple(broadcast_to(each, shape) for each in arrays)


def broadcast_shapes(*shapes: Shape) -> tuple[int, ...]:
    """The shape that all of these broadcast to.

    >>> ext.broadcast_shapes((2, 1), (3,))
    (2, 3)
    """
    return pointwise.broadcast_shapes("broadcast_shapes", [checks.shape_of("broadcast_shapes", s) for s in shapes])


unstack = _Derived.unstack
broadcast_arrays = _Derived.broadcast_arrays
expand_dims = _Derived.expand_dims
squeeze = _Derived.squeeze
moveaxis = _Derived.moveaxis
flip = _Derived.flip
