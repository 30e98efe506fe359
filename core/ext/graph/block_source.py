"""Writes a fused group as the source of a block kernel. Groups that differ only in sizes and functions share one."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler.blocks.ir import Schedule
from ext.dtypes import DType
from ext.graph.expressions import Gather, Load, Number, Recipe, Reduction, Result, Value, leaves, operands
from ext.graph.groups import GroupStructure, size_of
from ext.graph.launches import kernel_name
from ext.graph.steps import FusedGroup, LaunchStep, Place
from ext.kernels import reducers
from ext.kernels.sizing import running_dtype
from ext.lang.blocks import tiles
from ext.lang.blocks.specialise import Blocks
from ext.lang.frontend.functions import Builtin, Func
from ext.lang.launching import Grid, Origin
from ext.lang.parameters import ANY_INPUT, Constant, Group, Role

_ROLES = (
    Role("c", const=(object,)),
    Role("x", items=ANY_INPUT),
    Role("out", items=Role("a result", "out")),
    Role("reports", items=Role("a report", "inout")),
)
_MAX_UNROLLED = 4  # steps, such as the coordinates of a point
_METHODS = {"add": "sum", "mean": "sum", "any": "max", "all": "min"}


class _Index(NamedTuple):
    """What stands for an axis in subscripts, the block of lines that defines it, and whether tiles have that axis."""

    text: str
    depth: int
    is_tiled: bool = True


@functools.lru_cache(maxsize=4096)
def _on_tiles(recipe: Recipe) -> Builtin:
    return Builtin(lambda *args: tiles.active().lift(lambda *own: recipe.emit(own, 1)[0], args))


@kl.func
def checked(index: Any, extent: Any, report: Any, subject: int, from_end: bool) -> Any:
    """`kernels.gather.checked` on tiles. Of several bad indices, any may be the one in the report."""
    given = kl.cast(index, dtypes.int64 if max(index.dtype.bits, extent.dtype.bits) == 64 else dtypes.int32)
    position = kl.where(given < 0, given + extent, given) if from_end else given
    inside = (position >= 0) & (position < extent)
    fields = subject, kl.minimum(kl.maximum(given, -(2**31)), 2**31 - 1), kl.minimum(extent, 2**31 - 1)
    for field, value in enumerate(fields):
        kl.store(report, kl.where(inside, len(fields), field), value)
    return kl.cast(kl.where(inside, position, 0), extent.dtype)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> Func:
    return kl.func(text)


def _squeezed(place: Place, rows: tuple[int, int] | None = None) -> Layout:
    """With only the axes along which it varies, after that of a table's rows."""
    axes = [*[rows] * bool(rows), *((place.shape[k], place.strides[k]) for k in sorted(place.axes))]
    shape, strides = zip(*axes) if axes else ((), ())
    return Layout.of(shape, place.dtype, strides, place.offset)


class _Writer:
    """A tile has the axes along which its value varies, in the group's order."""

    def __init__(self, group: FusedGroup) -> None:
        self._group, self._structure = group, GroupStructure.of(group)
        self.inputs, self.constants = leaves(group.values), list[Any]()
        #: The lines of the grid's body, and of each loop that is open within it.
        self._blocks: list[list[str]] = [[]]
        self._names: dict[Any, str] = {}
        self._count = 0
        #: The variables of its `kl.tiles` loops.
        self._pieces: list[str] = []

    def text(self) -> str:
        group, parallel = self._group, self._structure.parallel
        largest = max(group.places, key=size_of)
        tiled = sorted(parallel, key=lambda k: (group.shape[k] < 8, abs(largest.strides[k]) or -group.shape[k]))
        tiled = tiled[
            : 2 if (self._structure.sequential and not self._structure.chunked) or not group.reductions else 1
        ]
        indices = {
            k: _Index(f"i{k}", 0, k in tiled) if k in parallel else _Index(":", 0) for k in range(len(group.shape))
        }
        self._pieces += (f"i{k}" for k in tiled)
        for position, (place, value) in enumerate(group.outputs):
            stored = self._spread(value, place.axes, indices)
            self._blocks[0].append(f"out[{position}][{self._subscript(place, indices)}] = {stored}")
        loops = [f"{'kl.tiles' if k in tiled else 'range'}({self._extent(k)})" for k in parallel] or ["range(1)"]
        head = f"for {', '.join(f'i{k}' for k in parallel) or '_'} in kl.grid({', '.join(loops)}):"
        return (
            "\n    ".join(["def fused(c, x, out, reports):", head, *(f"    {line}" for line in self._blocks[0])]) + "\n"
        )

    def schedule(self) -> Schedule:
        """Square tiles where a loop multiplies out rows and columns, so that each load is used many times."""
        if not self._structure.sequential or len(self._pieces) != 2:
            return Schedule()
        if self._group.device.properties.kind == "cpu":
            return Schedule() if self._structure.chunked else Schedule(tuple(zip(self._pieces, (64, 128))))
        unrolled = all(self._group.shape[each.axes[0]] <= _MAX_UNROLLED for each in self._structure.sequential)
        sizes = (64, 64) if not self._structure.chunked else (8, 512) if unrolled else (16, 128)
        return Schedule(tuple(zip(self._pieces, sizes)))

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c[{len(self.constants) - 1}]"

    def _extent(self, axis: int) -> str:
        tensors = [(f"x[{k}]", leaf) for k, leaf in enumerate(self.inputs) if isinstance(leaf, Load)]
        tensors += ((f"out[{k}]", Load(place)) for k, (place, _) in enumerate(self._group.outputs))
        name, (place, rows) = next(each for each in tensors if axis in each[1].place.axes)
        return f"{name}.shape[{sorted(place.axes).index(axis) + bool(rows)}]"

    def _subscript(self, place: Place, indices: Mapping[int, _Index]) -> str:
        return ", ".join(indices[k].text for k in sorted(place.axes)) or "()"

    def _define(self, text: str, depth: int) -> str:
        self._count += 1
        self._blocks[depth].append(f"v{self._count} = {text}")
        return f"v{self._count}"

    def _spread(self, value: Value, axes: frozenset[int], indices: Mapping[int, _Index]) -> str:
        """A value, ready to broadcast to some axes."""
        return self._widened(self._value(value, indices), self._structure.free[value], axes, indices)

    def _widened(self, name: str, own: frozenset[int], axes: frozenset[int], indices: Mapping[int, _Index]) -> str:
        items = [":" if k in own else "None" for k in sorted(axes) if indices[k].is_tiled]
        return f"{name}[{', '.join(items)}]" if ":" in items and "None" in items else name

    def _value(self, value: Value, indices: Mapping[int, _Index]) -> str:
        if isinstance(value, Number):
            return f"x[{self.inputs.index(value)}]"
        free = self._structure.free[value]
        if (key := (value, *(indices[k] for k in sorted(free)))) not in self._names:
            depth = max((indices[k].depth for k in free), default=0)
            if isinstance(value, Load):
                text = f"x[{self.inputs.index(value)}][{self._subscript(value.place, indices)}]"
            elif isinstance(value, Result):
                recipe, args = operands(value)
                given = ", ".join(self._spread(arg, free, indices) for arg in args)
                text = f"{self._constant(_on_tiles(recipe))}({given})"
            elif isinstance(value, Gather):
                text = self._gathered(value, indices)
            else:
                text = self._reduced(value, indices, depth)
            self._names[key] = self._define(text, depth)
        return self._names[key]

    def _gathered(self, value: Gather, indices: Mapping[int, _Index]) -> str:
        table, own = f"x[{self.inputs.index(value.table)}]", self._structure.free[value.index]
        row, depth = self._value(value.index, indices), max((indices[k].depth for k in own), default=0)
        if value.report:
            row = self._define(
                f"checked({row}, {table}.shape[0], reports[0], {value.subject}, {value.from_end})", depth
            )

        def subscript(axis: int) -> str:
            """Along the index's own axes, each of its elements takes one of the table's."""
            text, _, is_tiled = indices[axis]
            if not (is_tiled and axis in own):
                return text
            positions = f"kl.arange({self._extent(axis)})" if text == ":" else f"{text}.index"
            return self._widened(positions, frozenset([axis]), own, indices)

        text = f"{table}[{', '.join([row, *map(subscript, sorted(value.table.place.axes))])}]"
        axes = [k for k in (*sorted(own), *sorted(value.table.place.axes - own)) if indices[k].is_tiled]
        return text if axes == sorted(axes) else f"{text}.transpose({tuple(map(axes.index, sorted(axes)))})"

    def _reduced(self, value: Reduction, indices: Mapping[int, _Index], depth: int) -> str:
        fold, structure = value.fold, self._structure
        wider = value.source.is_float and value.dtype.is_float and value.source.bits > value.dtype.bits
        running = running_dtype(value.source if wider or fold in reducers.POSITIONS else value.dtype)
        if value in structure.sequential and self._group.shape[value.axes[0]] <= _MAX_UNROLLED:
            total = self._unrolled(value, indices, depth, running)
        elif value in structure.sequential or value in structure.chunked:
            total = self._looped(value, indices, depth, running)
        else:
            indices = {**indices, **dict.fromkeys(value.axes, _Index(":", 0))}
            tile, axes = self._terms(value, indices, running), self._positions(value, indices)
            if fold in reducers.MOMENTS:
                # Distances from one of the elements keep their precision when the mean is far larger than the spread.
                for centre in ("max", "mean"):
                    tile = self._define(f"{tile} - {tile}.{centre}(axis={axes}, keepdims=True)", depth)
                total = f"({tile} * {tile}).sum(axis={axes})"
            else:
                total = f"{tile}.{_METHODS.get(fold, fold)}(axis={axes})"
        if value.divisor:
            total = f"{total} / {self._value(value.divisor, indices)}"
        total = f"kl.sqrt({total})" if fold == "std" else total
        return (
            f"kl.cast(kl.cast({total}, {self._constant(value.dtype)}), {self._constant(dtypes.widened(value.dtype))})"
        )

    def _terms(self, value: Reduction, indices: Mapping[int, _Index], running: DType) -> str:
        own = self._value(value.value, indices) + " != 0" * (value.fold in reducers.TRUTHS)
        depth = max(indices[k].depth for k in self._structure.free[value.value])
        return self._define(f"kl.cast({own}, {self._constant(running)})", depth)

    def _positions(self, value: Reduction, indices: Mapping[int, _Index]) -> int | tuple[int, ...]:
        """Where the reduced axes lie in the tile."""
        own = [k for k in sorted(self._structure.free[value.value]) if indices[k].is_tiled]
        return own.index(value.axes[0]) if len(value.axes) == 1 else tuple(map(own.index, value.axes))

    def _unrolled(self, value: Reduction, indices: Mapping[int, _Index], depth: int, running: DType) -> str:
        """As `_looped`. What a step loads then stands outside the loops that it does not depend on."""
        (axis,) = value.axes
        steps = ({**indices, axis: _Index(str(k), 0, False)} for k in range(self._group.shape[axis]))
        total, *others = (self._terms(value, each, running) for each in steps)
        for terms in others:
            total = self._define(f"reducers.join({value.fold!r}, ({total},), ({terms},))[0]", depth)
        return total

    def _looped(self, value: Reduction, indices: Mapping[int, _Index], depth: int, running: DType) -> str:
        """Emit a loop that reduces, and return the variable with its result."""
        (axis,), fold, chunked = value.axes, value.fold, value in self._structure.chunked
        outer = [(k, indices[k]) for k in sorted(self._structure.free[value]) if indices[k].is_tiled]
        shape = "".join(f"{self._extent(k) if own.text == ':' else own.text}, " for k, own in outer)
        neutral = self._constant(reducers.neutral(fold, running))
        state = [self._define(f"kl.full(({shape}), {neutral}, {self._constant(running)})", depth)]
        if fold in reducers.POSITIONS:
            state.append(self._define(f"kl.zeros(({shape}), {self._constant(value.dtype)})", depth))
        # The loop stands where its result can first be known, so the blocks inside that one are out of its sight.
        index, hidden = _Index(f"k{self._count}", depth + 1, chunked), self._blocks[depth + 1 :]
        self._blocks[depth + 1 :] = [body := []]
        terms = self._terms(value, inner := {**indices, axis: index}, running)
        parts = [terms]
        if chunked:
            self._pieces.append(index.text)
            along = f"(axis={self._positions(value, inner)})"
            parts = [f"{terms}.{_METHODS.get(fold, fold.removeprefix('arg'))}{along}"]
            if fold in reducers.POSITIONS:
                # Finding the extreme again takes half the instructions of carrying its position through the reduction.
                best = self._define(f"{parts[0].removesuffix(')')}, keepdims=True)", index.depth)
                own = self._widened(f"{index.text}.index", frozenset([axis]), self._structure.free[value.value], inner)
                found = f"kl.where(({terms} == {best}) | ({terms} != {terms}), {own}, {index.text}.stop).min{along}"
                parts = [
                    f"{best}.{fold.removeprefix('arg')}{along}",
                    f"kl.cast({found}, {self._constant(value.dtype)})",
                ]
        listed = "".join(f"{each}, " for each in state)
        body.append(f"{listed}= reducers.join({fold!r}, ({listed}), ({', '.join(parts)},))")
        self._blocks[depth + 1 :] = hidden
        self._blocks[depth].append(f"for {index.text} in {'kl.tiles' if chunked else 'range'}({self._extent(axis)}):")
        self._blocks[depth] += (f"    {line}" for line in body)
        return state[-1]


def launch_of(group: FusedGroup) -> LaunchStep:
    """The launch of a group's kernel."""
    function = _parsed((writer := _Writer(group)).text())
    loads = [leaf.place for leaf in writer.inputs if isinstance(leaf, Load)]
    numbers: Sequence[Any] = [leaf.value for leaf in writer.inputs if isinstance(leaf, Number)]
    tokens: list[Any] = [Constant(tuple(writer.constants)), Group(None, len(writer.inputs))]
    tokens += (_squeezed(*leaf) if isinstance(leaf, Load) else leaf.dtype for leaf in writer.inputs)
    tokens += (Group(None, len(group.outputs)), *(_squeezed(place) for place, _ in group.outputs))
    reports = list({each.report for each in group.gathers if each.report})
    tokens += (Group(None, len(reports)), *(place.layout for place in reports))
    blocks = Blocks(writer.schedule(), tuple(numbers))
    origin = Origin(kernel_name(group.names), function, _ROLES, True, tokens, Grid((1,), (1,)), blocks=blocks)
    slots = [place.slot for place in (*loads, *(place for place, _ in group.outputs), *reports)]
    return LaunchStep(group.device, origin, slots, numbers, group.writes, group.names)
