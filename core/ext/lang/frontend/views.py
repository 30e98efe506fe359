"""Tensors, shared arrays and local arrays as a kernel sees them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Literal

from ext import dtypes
from ext.compiler import build
from ext.compiler.arguments import View
from ext.compiler.ir import Node
from ext.dtypes import DType
from ext.lang.frontend import operators, values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.values import Complex

Access = Literal["in", "out", "inout"]


class Array(View):
    """Plain elements in some memory. A complex array is a real one with one more axis, of length 2."""

    def __init__(
        self,
        memory: Node,
        dtype: DType,
        offset: Node,
        shape: Sequence[Node],
        strides: Sequence[Node],
        access: Access,
    ) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.access = access
        if dtype.is_complex:
            shape, strides = (*shape, build.const(2, offset.dtype)), (*strides, build.const(1, offset.dtype))
        self.node = Node("view", memory.dtype, args=(memory, offset, *shape, *strides), attr=current().checked)

    def load(self, index: Sequence[Node], width: int, default: Any, dtype: DType | None = None) -> Any:
        if self.access == "out":
            raise error("a kl.Out parameter cannot be read; declare it as kl.InOut")
        if self.dtype.is_complex:
            pairs = [self._read(place, 2, default) for place in self._pairs(index, width)]
            value: Any = Complex(*(build.pack([build.lane(pair, part) for pair in pairs]) for part in (0, 1)))
        else:
            value = self._read(index, width, default)
        if not is_zero(default):
            value = operators.select(self.inside(index, width), value, default)
        return value if dtype is None else values.cast(value, dtype)

    def _prefetch(self, index: Sequence[Node]) -> None:
        build.emit("prefetch", self.node, *index)

    def trusted(self) -> Array:
        """The same array with no bounds checks, for a library whose indices are known to be in bounds."""
        twin = copy.copy(self)
        twin.node = Node("view", self.node.dtype, args=self.node.args, attr=False)
        return twin

    def shaped_by(self, other: Array) -> Array:
        """The same array, described by the extents and strides of another whose values are known to be equal."""
        twin = copy.copy(self)
        twin.node = Node("view", self.node.dtype, args=(*self.node.args[:2], *other.node.args[2:]), attr=self.node.attr)
        return twin

    def inside(self, index: Sequence[Node], width: int) -> Node:
        """The mask of the lanes that are in bounds."""
        if self.dtype.is_complex:
            return build.pack(
                [build.emit("inside", self.node, *at, dtype=dtypes.bool) for at in self._pairs(index, width)]
            )
        return build.emit("inside", self.node, *index, dtype=dtypes.bool, width=width)

    def store(self, index: Sequence[Node], value: Any, intended: bool) -> None:
        self._require_writable()
        value, view = values.cast(value, self.dtype), self._checked() if intended else self.node
        if not index and values.common(value if isinstance(value, Complex) else [value]).width > 1:
            raise error("a vector cannot be stored in an array with no axes")
        if not isinstance(value, Complex):
            build.emit("store", view, value, *index, attr=intended)
            return
        for k, place in enumerate(self._pairs(index, values.common(value).width)):
            build.emit("store", view, build.pack([build.lane(part, k) for part in value]), *place, attr=intended)

    def atomic(self, kind: str, index: Sequence[Node], *operands: Any) -> Node:
        self._require_writable()
        if self.access == "out":
            raise error("an atomic reads what it updates; declare the parameter as kl.InOut")
        if self.node.args[0].op == "local":
            raise error("a local array belongs to one thread, and needs no atomics")
        bitwise = kind in ("and", "or", "xor")
        if self.dtype.bits < 32 or not (self.dtype.is_integer or (self.dtype.is_float and not bitwise)):
            raise error(f"atomic_{kind} needs a 32- or 64-bit integer{' or float' * (not bitwise)}, got {self.dtype}")
        nodes = (values.convert(operand, self.dtype, 1) for operand in operands)
        return build.emit("atomic", self.node, *nodes, *index, dtype=self.dtype, attr=kind)

    def _require_writable(self) -> None:
        if self.access == "in":
            raise error("a kl.In parameter cannot be written; declare it as kl.Out or kl.InOut")

    def _checked(self) -> Node:
        return self.node if self.node.attr else Node("view", self.node.dtype, args=self.node.args, attr=True)

    def _read(self, index: Sequence[Node], width: int, default: Any) -> Node:
        intended = default is not None
        view = self._checked() if intended else self.node
        raw = build.emit("load", view, *index, dtype=view.dtype, width=width, attr=intended)
        element = dtypes.component(self.dtype)  # another argument may view the buffer as another dtype of this size
        return build.cast(build.bitcast(raw, element), dtypes.widened(element))

    def _pairs(self, index: Sequence[Node], width: int) -> list[tuple[Node, ...]]:
        zero = build.const(0, current().index)
        return [(*index[:-1], index[-1] + k, zero) if k else (*index, zero) for k in range(width)]


def is_zero(default: Any) -> bool:
    """Whether a load's default is zero, which a masked load already gives."""
    return default is None or (type(default) is int and default == 0)


def index_of(view: View, key: Any) -> list[Node]:
    """A subscript as one scalar of the index dtype for each axis."""
    items = key if type(key) is tuple else (key,)
    if len(items) != len(view.shape):
        raise error(f"a {len(view.shape)}-D array needs {len(view.shape)} indices, got {len(items)}")
    return [coordinate(item) for item in items]


def coordinate(item: Any) -> Node:
    """An integer in the index dtype. If it does not fit, the result is out of bounds for every axis."""
    index, item = current().index, values.bare(item)
    # Clamp before narrowing, so that an index cannot wrap back in bounds. The limit is beyond any extent.
    far = (1 << index.bits - 1) - (1 << 16)
    if type(item) is int:
        return build.const(max(-far, min(item, far)), index)
    if not isinstance(item, Node) or not item.dtype.is_integer or item.width != 1:
        hint = "; read a vector with kl.load(x, index, width=)" if isinstance(item, slice) else ""
        raise error(f"an index must be an integer, got {values.describe(item)}{hint}")
    if not dtypes.fits(dtypes.int_range(item.dtype)[1], index):
        item = build.apply("min", item, far)
    if not dtypes.fits(dtypes.int_range(item.dtype)[0], index):
        item = build.apply("max", item, -far)
    return build.cast(item, index)
