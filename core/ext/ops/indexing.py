"""`x[key]`, by NumPy's rules for integers, slices, None, `...`, integer tensors and masks."""

from __future__ import annotations

import math
import operator
from typing import Any

import attrs
import numpy as np

from ext import debug
from ext.backend.layout import Layout
from ext.cache import Memo
from ext.dispatch import memory
from ext.dispatch.extents import Extent, SymbolicRange
from ext.dispatch.quantized import PackedTensor, cuts_rows
from ext.dispatch.tensor import DispatchTensor
from ext.dispatch.watching import watchers
from ext.errors import (
    DeviceMismatch,
    InvalidArgument,
    KindMismatch,
    OutOfBounds,
)
from ext.lang.pointwise import broadcast_shapes
from ext.lang.shortcuts import plain_token
from ext.ops import gathering
from ext.ops.bounds import in_range
from ext.ops.checks import default_integer
from ext.ops.conversion import asarray
from ext.ops.manipulation import expand_dims, permute_dims, reshape, window
from ext.ops.sets import masked, nonzero

_windows: Memo[Any, Layout] = Memo(1024)


@attrs.frozen
class Selection:
    """A view, and row-major positions within its `count` axes from `axis` on.

    The positions are None for the whole view.
    """

    view: DispatchTensor
    index: DispatchTensor | None = None
    axis: int = 0
    count: int = 0
    may_repeat: bool = False

    @property
    def merged(self) -> tuple[int, ...]:
        """The view's shape, with the indexed axes as one."""
        shape, end = self.view.shape, self.axis + self.count
        return (*shape[: self.axis], math.prod(shape[self.axis : end]), *shape[end:])


def _item(x: DispatchTensor, item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, list | np.ndarray | range | tuple | bool | np.bool_):
        if (host := np.asarray(item)).dtype == bool:
            return host  # its indices are found on the host, so that nothing is read back
        item = asarray(item if host.size else np.zeros(host.shape, np.int32), device=x.device)
    if isinstance(item, DispatchTensor) and item.kind in ("int", "bool"):
        if item.device.root is not x.device.root:
            raise DeviceMismatch(f"indexing: the tensor is on {x.device} and an index is on {item.device}")
        return item
    try:
        return operator.index(item)
    except TypeError:
        got = item.dtype if isinstance(item, DispatchTensor) else type(item).__name__
        raise KindMismatch(
            f"indexing: an index is an integer, a slice, None, ... or an integer or bool tensor, not {got}"
        ) from None


def _without_masks(x: DispatchTensor, items: list[Any]) -> tuple[DispatchTensor, list[Any]]:
    """Replace each mask with the indices at which it is true. A 0-d mask first gives `x` a new axis."""
    masks = [isinstance(item, np.ndarray) or getattr(item, "kind", None) == "bool" for item in items]
    if not any(masks):
        return x, items
    spans = [item.ndim if mask else int(item is not None and item is not ...) for item, mask in zip(items, masks)]
    spare, axis = x.ndim - sum(spans), 0
    plain: list[Any] = []
    if spare < 0:
        raise OutOfBounds(f"indexing: too many indices for shape {x.shape}")
    for item, mask, span in zip(items, masks, spans):
        if mask and not span:
            x, item, span = expand_dims(x, axis), item[None], 1
        if mask and any(n not in (0, m) for n, m in zip(item.shape, x.shape[axis:])):
            raise OutOfBounds(f"indexing: a mask of shape {item.shape} does not fit shape {x.shape} at axis {axis}")
        if isinstance(item, np.ndarray):
            plain += (asarray(each, dtype=default_integer(x.device), device=x.device) for each in np.nonzero(item))
        else:
            plain += nonzero(item) if mask else [item]
        axis += spare if item is ... else span
    return x, plain


def select(x: DispatchTensor, key: Any) -> Selection:
    """The `Selection` that a key names, with its indices checked."""
    items = [_item(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    may_repeat = any(isinstance(item, DispatchTensor) and item.kind == "int" for item in items)
    x, items = _without_masks(x, items)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise OutOfBounds(f"indexing: too many indices for shape {x.shape}" if spare < 0 else "indexing: two `...`")
    # Beside a tensor, NumPy counts integers as index arrays too, which decides where the result's axes go.
    places = [position for position, item in enumerate(items) if isinstance(item, DispatchTensor | int)]
    adjacent = not places or places[-1] - places[0] == len(places) - 1
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare
    basic: list[int | range | SymbolicRange | None] = []
    tensors: dict[int, DispatchTensor] = {}
    extents = iter(x.shape)
    for item in items:
        extent = 1 if item is None else next(extents)
        if isinstance(item, DispatchTensor):
            tensors[sum(not isinstance(each, int) for each in basic)] = item
            item = slice(None)
        symbolic = isinstance(item, slice) and Extent in (type(extent), type(item.start), type(item.stop))
        try:
            basic.append(None if item is None else SymbolicRange.of(extent, item) if symbolic else range(extent)[item])
        except IndexError:
            raise OutOfBounds(f"indexing: index {item} is outside an axis of length {extent}") from None
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"indexing: {error}") from None
    view = window(x, tuple(basic))
    if not tensors:
        return Selection(view)
    broadcast_shapes("indexing", [tensor.shape for tensor in tensors.values()])
    index = None
    for axis, tensor in tensors.items():
        own = in_range(tensor, view.shape[axis], "indexing", True)
        index = own if index is None else index * view.shape[axis] + own
    if not adjacent:
        view = permute_dims(view, [*tensors, *(axis for axis in range(view.ndim) if axis not in tensors)])
    return Selection(view, index, min(tensors) if adjacent else 0, len(tensors), may_repeat)


def _basic_key(x: DispatchTensor, key: Any) -> tuple[Layout, Any] | None:
    """The cache key for the layout of `x[key]`, if `key` holds no tensor and `x` is neither tracked nor watched."""
    if x._node is not None or x.device.level is not None or watchers or debug.level:
        return None
    try:
        return x._layout, key if key.__class__ is int else plain_token(key, None, [])
    except TypeError:
        return None


def getitem(x: DispatchTensor, key: Any) -> DispatchTensor:
    """A view for a basic index, and a copy if the key holds tensors."""
    if isinstance(x, PackedTensor):
        return _packed_rows(x, key if isinstance(key, tuple) else (key,))
    if key.__class__ is DispatchTensor and key.device is x.device and x.ndim:  # the usual keys take one op
        if key.kind == "int":
            return gathering.slices(x, key, 0, "indexing")
        if key.kind == "bool" and key.shape == x.shape:
            return masked(x, key)
    known = _basic_key(x, key)
    if (layout := _windows.get(known)) is not None:
        return memory.view_with(x, layout)
    found = select(x, key)
    if found.index is None:
        if known is not None:
            _windows.put(known, found.view._layout)
        return found.view
    return gathering.take_checked(reshape(found.view, found.merged), found.index, found.axis)


def _packed_rows(x: PackedTensor, key: tuple[Any, ...]) -> DispatchTensor:
    """Whole rows of a quantized tensor, which stay packed."""
    named = [item for item in key if item is not None and item is not ...]
    if len(named) >= x.ndim or any(item is ... for item in key[:-1]):
        last = key[-1]
        if not isinstance(last, slice) or range(x.shape[-1])[last] != range(x.shape[-1]):
            raise cuts_rows("indexing")
        key = (*key[:-1], slice(None))
    return x.rows(lambda part: getitem(part, key))
