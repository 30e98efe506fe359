"""Writes a fused group as the source of a block kernel. Groups that differ only in sizes and functions share one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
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
from ext.lang.parameters import ANY_INPUT, Arguments, Role

_ROLES = (
    Role("c", const=(object,)),
    Role("x", items=ANY_INPUT),
    Role("out", items=Role("a result", "out")),
    Role("reports", items=Role("a report", "inout")),
    Role("integers", items=Role("an integer", numbers=(int,))),
)
MAX_UNROLLED = 4  # steps, such as the coordinates of a point
_RUN = 32  # contiguous elements
_METHODS = {"add": "sum", "mean": "sum", "any": "max", "all": "min"}


class Index(NamedTuple):
    """What stands for an axis in subscripts, the block of lines that defines it, and whether tiles have that axis."""

    text: str
    depth: int
    is_tiled: bool = True


@functools.lru_cache(maxsize=4096)
def _on_tiles(recipe: Recipe) -> Builtin:
    return Builtin(lambda *args: tiles.active().lift(lambda *own: recipe.emit(own, 1)[0], args))


extreme = Builtin(lambda name, tile, axis: tiles.active().extreme(name, tile, axis))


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


def running_dtype_of(value: Reduction) -> DType:
    """The dtype in which a reduction accumulates."""
    wider = value.source.is_float and value.dtype.is_float and value.source.bits > value.dtype.bits
    return running_dtype(value.source if wider or value.fold in reducers.POSITIONS else value.dtype)


class Writer:
    """Each block keeps whole rows. A tile has the axes along which its value varies, in the group's order."""

    def __init__(self, group: FusedGroup) -> None:
        self._group, self._structure = group, GroupStructure.of(group)
        self.inputs, self.constants = leaves(group.values), list[Any]()
        self.integers: list[int] = []
        #: The lines of the grid's body, and of each loop that is open within it.
        self._blocks: list[list[str]] = [[]]
        self._names: dict[Any, str] = {}
        self._count = 0
        #: The variables of its `kl.tiles` loops.
        self._pieces: list[str] = []
        #: The variables that hold the final state of each reduction whose loop has been written.
        self._states: dict[Reduction, list[str]] = {}

    def launch(self) -> LaunchStep:
        """The launch of the group's kernel."""
        group, function = self._group, _parsed(self.text())
        given = [leaf.place.squeezed(leaf.rows).tensor if isinstance(leaf, Load) else leaf for leaf in self.inputs]
        outputs = [place.squeezed().tensor for place, _ in group.outputs]
        reports = [place.tensor for place in {each.report for each in group.gathers} if place]
        arguments: Any = Arguments(name := kernel_name(group.names))
        arguments.add(_ROLES, (tuple(self.constants), given, outputs, reports, self.integers))
        blocks = Blocks(self.schedule(), tuple(arguments.numbers))
        origin = Origin(name, function, _ROLES, True, arguments.tokens, Grid((1,), (1,)), blocks=blocks)
        return LaunchStep(group.device, origin, arguments.storages, arguments.numbers, group.writes, group.names)

    def text(self) -> str:
        """The kernel's source."""
        group, parallel = self._group, self._structure.parallel
        largest = max(group.places, key=size_of)
        # A GPU reads long runs well in any order, so it can pass over any axis that is too short to fill a tile.
        has_runs = any(largest.strides[k] == 1 and group.shape[k] >= _RUN for k in largest.axes.difference(parallel))
        short = 64 if has_runs and group.device.properties.kind == "gpu" else 8
        tiled = sorted(parallel, key=lambda k: (group.shape[k] < short, abs(largest.strides[k]) or -group.shape[k]))
        tiled = tiled[
            : 2 if (self._structure.sequential and not self._structure.chunked) or not group.reductions else 1
        ]
        indices = {
            k: Index(f"i{k}", 0, k in tiled) if k in parallel else Index(":", 0) for k in range(len(group.shape))
        }
        self._pieces += (f"i{k}" for k in tiled)
        for position in range(len(group.outputs)):
            self._store(position, indices, 0)
        return self._function(
            {f"i{k}": f"{'kl.tiles' if k in tiled else 'range'}({self._extent(k)})" for k in parallel}
        )

    def _function(self, loops: Mapping[str, str]) -> str:
        """The source, given the grid's variables and what they run over."""
        head = f"for {', '.join(loops) or '_'} in kl.grid({', '.join(loops.values()) or 'range(1)'}):"
        body = (f"    {line}" for line in self._blocks[0])
        return "\n    ".join(["def fused(c, x, out, reports, integers):", head, *body]) + "\n"

    def _store(self, position: int, indices: Mapping[int, Index], depth: int) -> None:
        place, value = self._group.outputs[position]
        stored = self._spread(value, place.axes, indices)
        self._blocks[depth].append(f"out[{position}][{self._subscript(place, indices)}] = {stored}")

    def schedule(self) -> Schedule:
        """Square tiles where a loop multiplies out rows and columns, so that each load is used many times."""
        if not self._structure.sequential or len(self._pieces) != 2:
            return Schedule()
        if self._group.device.properties.kind == "cpu":
            return Schedule() if self._structure.chunked else Schedule(tuple(zip(self._pieces, (64, 128))))
        unrolled = all(self._group.shape[each.axes[0]] <= MAX_UNROLLED for each in self._structure.sequential)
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

    def _subscript(self, place: Place, indices: Mapping[int, Index]) -> str:
        return ", ".join(indices[k].text for k in sorted(place.axes)) or "()"

    def _define(self, text: str, depth: int) -> str:
        self._count += 1
        self._blocks[depth].append(f"v{self._count} = {text}")
        return f"v{self._count}"

    def _spread(self, value: Value, axes: frozenset[int], indices: Mapping[int, Index]) -> str:
        """A value, ready to broadcast to some axes."""
        return self._widened(self._value(value, indices), self._structure.free[value], axes, indices)

    def _widened(self, name: str, own: frozenset[int], axes: frozenset[int], indices: Mapping[int, Index]) -> str:
        items = [":" if k in own else "None" for k in sorted(axes) if indices[k].is_tiled]
        return f"{name}[{', '.join(items)}]" if ":" in items and "None" in items else name

    def _value(self, value: Value, indices: Mapping[int, Index]) -> str:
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

    def _gathered(self, value: Gather, indices: Mapping[int, Index]) -> str:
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

    def _reduced(self, value: Reduction, indices: Mapping[int, Index], depth: int) -> str:
        fold, structure = value.fold, self._structure
        if value in self._states:
            total = f"kl.cast({self._states[value][-1]}, {self._constant(running_dtype_of(value))})"
            total = self._states[value][-1] if fold in reducers.POSITIONS else total
        elif self._may_unroll(value) and all(self._group.shape[k] <= MAX_UNROLLED for k in value.axes):
            total = self._unrolled(value, indices, depth)
        elif value in structure.sequential or value in structure.chunked:
            total = self._looped(value, indices, depth)
        else:
            indices = {**indices, **dict.fromkeys(value.axes, Index(":", 0))}
            tile, axes = self._terms(value, indices), self._positions(value, value.axes, indices)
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

    def _terms(self, value: Reduction, indices: Mapping[int, Index], dtype: DType | None = None) -> str:
        own = self._value(value.value, indices) + " != 0" * (value.fold in reducers.TRUTHS)
        depth = max(indices[k].depth for k in self._structure.free[value.value])
        return self._define(f"kl.cast({own}, {self._constant(dtype or running_dtype_of(value))})", depth)

    def _positions(self, value: Reduction, axes: Sequence[int], indices: Mapping[int, Index]) -> int | tuple[int, ...]:
        """Where some axes lie in the tile of a reduction's terms."""
        own = [k for k in sorted(self._structure.free[value.value]) if indices[k].is_tiled]
        return own.index(axes[0]) if len(axes) == 1 else tuple(map(own.index, axes))

    def _may_unroll(self, value: Reduction) -> bool:
        return value in self._structure.sequential

    def _unrolled(self, value: Reduction, indices: Mapping[int, Index], depth: int) -> str:
        """As `_looped`. What a step loads then stands outside the loops that it does not depend on."""
        positions = ([(axis, Index(str(k), 0, False)) for k in range(self._group.shape[axis])] for axis in value.axes)
        steps = ({**indices, **dict(each)} for each in itertools.product(*positions))
        total, *others = (self._terms(value, each) for each in steps)
        for terms in others:
            total = self._define(f"reducers.join({value.fold!r}, ({total},), ({terms},))[0]", depth)
        return total

    def _looped(self, value: Reduction, indices: Mapping[int, Index], depth: int) -> str:
        """Emit a loop that reduces, and return the variable with its result."""
        (axis,), chunked = value.axes, value in self._structure.chunked
        state = self._new_state(value, axis, indices, depth)
        # The loop stands where its result can first be known, so the blocks inside that one are out of its sight.
        index, hidden = Index(f"k{self._count}", depth + 1, chunked), self._blocks[depth + 1 :]
        self._blocks[depth + 1 :] = [body := list[str]()]
        self._accumulate(value, axis, {**indices, axis: index}, state)
        self._pieces += [index.text] * chunked
        self._blocks[depth + 1 :] = hidden
        self._blocks[depth].append(f"for {index.text} in {'kl.tiles' if chunked else 'range'}({self._extent(axis)}):")
        self._blocks[depth] += (f"    {line}" for line in body)
        return state[-1]

    def _held_dtype(self, value: Reduction) -> DType:
        """The dtype of a loop's running value."""
        return running_dtype_of(value)

    def _new_state(self, value: Reduction, axis: int, indices: Mapping[int, Index], depth: int) -> list[str]:
        """Define the variables of a loop that reduces along an axis. See `reducers`."""
        own = (k for k in sorted(self._structure.free[value.value] - {axis}) if indices[k].is_tiled)
        shape = "".join(f"{self._extent(k) if indices[k].text == ':' else indices[k].text}, " for k in own)
        types = reducers.state_dtypes(value.fold, self._held_dtype(value), value.dtype)
        starts = map(self._constant, (reducers.neutral(value.fold, types[0]), 0, 0))
        return [self._define(f"kl.full(({shape}), {n}, {self._constant(t)})", depth) for t, n in zip(types, starts)]

    def _accumulate(self, value: Reduction, axis: int, indices: Mapping[int, Index], state: Sequence[str]) -> None:
        """Emit one iteration of that loop."""
        parts = self._tile_state(value, axis, indices) if indices[axis].is_tiled else [self._terms(value, indices)]
        listed = "".join(f"{each}, " for each in state)
        joined = f"reducers.join({value.fold!r}, ({listed}), ({', '.join(parts)},))"
        self._blocks[indices[axis].depth].append(f"{listed}= {joined}")

    def _tile_state(self, value: Reduction, axis: int, indices: Mapping[int, Index]) -> list[str]:
        """The state of a reduction over one piece of an axis."""
        fold, (piece, depth, _), free = value.fold, indices[axis], self._structure.free[value.value]
        along = f"axis={self._positions(value, [axis], indices)}"
        if value.states:
            given = ", ".join(self._value(each, indices) for each in value.states)
            merged = self._define(f"kl.reduce(lambda a, b: reducers.join({fold!r}, a, b), ({given}), {along})", depth)
            return [f"{merged}[{k}]" for k in range(len(value.states))]
        terms = self._terms(value, indices, self._held_dtype(value))
        if fold in reducers.MOMENTS:
            # Distances from the first element keep their precision when the mean is far larger than the spread.
            first = self._terms(value, {**indices, **dict.fromkeys(value.axes, Index("0", 0, False))})
            terms = self._define(f"{terms} - {self._widened(first, free.difference(value.axes), free, indices)}", depth)
            count = f"kl.cast({piece}.stop - {piece}.start, {terms}.dtype)"
            mean = self._define(f"{terms}.sum({along}) / {count}", depth)
            distances = self._define(f"{terms} - {self._widened(mean, free - {axis}, free, indices)}", depth)
            return [count, mean, f"({distances} * {distances}).sum({along})"]
        if fold not in reducers.POSITIONS:
            return [f"{terms}.{_METHODS.get(fold, fold)}({along})"]
        found = self._define(f"extreme({fold.removeprefix('arg')!r}, {terms}, {along})", depth)
        return [f"{found}[0]", f"kl.cast({found}[1] + {piece}.start, {self._constant(value.dtype)})"]
