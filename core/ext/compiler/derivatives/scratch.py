"""Scratch tensors, in which a block kernel saves tiles for another kernel, or for itself in another order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

import attrs

from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.host import Facts
from ext.compiler.blocks.ir import Access, Dim, shape_of
from ext.compiler.blocks.lowering import count_pieces, quotient
from ext.compiler.build import apply, cast, const, emit, into
from ext.compiler.derivatives import dataflow, pieces
from ext.compiler.derivatives.control import Copier
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.memories import Temp, Tensors
from ext.compiler.derivatives.partials import elementwise, factor_dtype
from ext.compiler.ir import Block, Node, walk
from ext.compiler.properties import Properties
from ext.dtypes import DType

_OPERANDS = 5  # how many tiles a backward kernel is assumed to have in shared memory


@attrs.frozen(eq=False)
class Setting:
    """What the derivation of a block kernel may ask about its launch."""

    tensors: Tensors
    facts: Facts
    properties: Properties
    #: The tile size of each call site of `kl.tiles` that must be the same in every kernel.
    sizes: Mapping[Hashable, int]
    #: The parameter that holds a slab's start. The host evaluates it as 0.
    offset: Node

    @property
    def index(self) -> DType:
        """The dtype of indices."""
        return self.tensors.index

    def pin(self, dim: Dim) -> int:
        """Fix the size of a dim's pieces."""
        dim.size = dim.size or self.sizes.get(dim.site, 64)
        return dim.size

    def knows(self, *scalars: Node) -> bool:
        """Whether the host can evaluate some scalars."""
        return all(pieces.is_uniform(each) and self.facts.host(each) is not None for each in scalars)


def emitted(scalar: Node, given: Mapping[Node, Node] | None = None) -> Node:
    """Emit a scalar that depends only on the launch's parameters. `given` may replace some of those."""
    known = dict(given or {})

    def again(node: Node) -> Node:
        if node not in known:
            leaf = node.op in opcodes.LEAVES
            known[node] = node if leaf else emit(node.op, *map(again, node.args), dtype=node.dtype)
        return known[node]

    return again(scalar)


def start_of(dim: Dim, index: DType) -> Node:
    """Emit the start of a dim's current piece."""
    return emit("start", dtype=index, attr=dim)


def length_of(dim: Dim, index: DType) -> Node:
    """Emit the length of a dim's current piece."""
    if dim.extent:
        return cast(emitted(dim.extent), index)
    return emit("stop", dtype=index, attr=dim) - start_of(dim, index)


def along(shape: ir.Shape, axis: int, index: DType, change: Callable[..., Node] | None = None, *given: Node) -> Node:
    """Emit a tile that holds its positions along one axis, or a function of those and of some scalars."""
    own = ir.emit("iota", dtype=index, shape=(shape[axis],))
    own = elementwise(change, own, *given) if change else own
    return ir.arrange(own, [0 if k == axis else None for k in range(len(shape))], shape)


@attrs.frozen(eq=False)
class ScratchTensor:
    """A scratch tensor. It has an axis for each loop in `counted`, and then the axes of a tile.

    A tile's axis that is in `spanned` covers all the elements of its loop. Each of those dims comes with its start.
    """

    temp: Temp
    shape: ir.Shape
    counted: dict[Dim, Node]
    spanned: dict[Dim, Node]
    index: DType

    def coordinates(self, new: Copier) -> list[Node]:
        """Emit the index of the current tile, in a kernel whose dims are mapped by `new`."""
        shape, found = tuple(new[dim] for dim in self.shape), []
        for dim, low in self.counted.items():
            found.append(quotient(start_of(new[dim], self.index) - emitted(low), dim.size or 1))
        for axis, dim in enumerate(self.shape):
            if dim in self.spanned and self.shape.index(dim) == axis:
                start, low = start_of(new[dim], self.index), emitted(self.spanned[dim])
                found.append(along(shape, axis, self.index, lambda own, a, b: own + a - b, start, low))
            else:
                found.append(along(shape, axis, self.index))
        return found

    def load(self, new: Copier, index: Sequence[Node] | None = None) -> Node:
        """Emit a load of the current tile."""
        assert self.temp.dtype
        shape, given = [new[dim] for dim in self.shape], self.coordinates(new) if index is None else index
        return ir.emit("load", *given, dtype=self.temp.dtype, shape=shape, attr=Access(self.temp))  # type: ignore[arg-type]

    def store(self, new: Copier, value: Node) -> Node:
        """Emit a store of the current tile."""
        attr = Access(self.temp, "intended")  # type: ignore[arg-type]
        return ir.emit("store", value, *self.coordinates(new), shape=shape_of(value), attr=attr)


def place_for(value: Node, loops: Mapping[Dim, tuple[Node, Node]], setting: Setting) -> ScratchTensor | None:
    """A scratch tensor for a value in each iteration of some loops; None if the host cannot know its size."""
    shape = shape_of(value)
    if not all(setting.knows(*ends) for ends in loops.values()):
        return None
    counted, spanned, extents = {}, {}, []
    with into([]):
        for dim, (low, high) in loops.items():
            if dim in shape:
                spanned[dim] = low
            else:
                counted[dim] = low
                extents.append(count_pieces(low, high, setting.pin(dim)))
        for axis, dim in enumerate(shape):
            if dim in spanned and shape.index(dim) == axis:
                extents.append(apply("max", loops[dim][1] - loops[dim][0], 0))
            else:
                extents.append(dim.extent or const(setting.pin(dim), setting.index))
    return ScratchTensor(Temp("scratch", value.dtype, shape=tuple(extents)), shape, counted, spanned, setting.index)


def place_to_keep(value: Node, body: Block, structure: CodeStructure, setting: Setting) -> ScratchTensor | None:
    """A scratch tensor for each distinct value that an instruction has during a launch."""
    if any(each.op not in ("for", "grid") for each in structure.around(value)):
        return None
    live = dataflow.live_in(body, setting.tensors, lambda node: node is value)
    used = {node.attr for node in structure.nodes if node.op in ("start", "stop") and node in live}
    loops = pieces.dims_around(value, structure)
    return place_for(
        value, {dim: ends for dim, ends in loops.items() if dim in used or dim in shape_of(value)}, setting
    )


def piece_sizes(body: Block, steps: Mapping[Dim, int], properties: Properties) -> dict[Hashable, int]:
    """`Setting.sizes`, given the forward kernel's. A backward kernel holds several more operands for each matmul."""
    dots = [node for node in walk(body) if node.op == "dot"]
    multiplied = {dim for dot in dots for operand in dot.args for dim in shape_of(operand)}
    widest = max((dim.size or 1 for dim in multiplied if dim.extent), default=1)
    itemsize = max((factor_dtype(dot).itemsize for dot in dots), default=1)
    fitting = (n for n in (64, 32) if _OPERANDS * n * max(widest, n) * itemsize <= properties.max_shared_bytes)
    most = next(fitting, 16)
    return {dim.site: min(step, most) if dim in multiplied else step for dim, step in steps.items() if dim.site}
