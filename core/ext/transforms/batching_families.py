"""Batching rules that serve whole families of ops. Each calls the same op once, on tensors that hold the batch.

A rule returns `NotImplemented` for a call that it does not cover, and for one that would fail on one example.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from ext import ops
from ext.dispatch import trees
from ext.dispatch.callers import route
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor
from ext.ops import checks
from ext.transforms.shadows import written_below


def spread(x: DispatchTensor, size: int) -> DispatchTensor:
    """A view that repeats a tensor along a new first axis."""
    return (
        x.rows(lambda part: spread(part, size))
        if isinstance(x, PackedTensor)
        else ops.broadcast_to(x, (size, *x.shape))
    )


def merged(x: DispatchTensor, axis: int = 0) -> DispatchTensor:
    """Merge the batch axis into one of the examples' axes, as its outer part."""
    x = ops.moveaxis(x, 0, axis) if axis else x
    return ops.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def split(x: DispatchTensor, size: int, axis: int = 0) -> DispatchTensor:
    """The inverse of `merged`."""
    x = ops.reshape(x, (*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :]))
    return ops.moveaxis(x, axis, 0) if axis else x


def padded(x: DispatchTensor, ndim: int) -> DispatchTensor:
    """A batch whose examples have `ndim` axes, with new ones in front."""
    return x if x.ndim == ndim + 1 else ops.reshape(x, (x.shape[0], *[1] * (ndim + 1 - x.ndim), *x.shape[1:]))


class Batched(NamedTuple):
    """A call one level down. The tensors of the parameters in `batched` have the batch as their first axis."""

    op: Op
    values: dict[str, Any]
    batched: frozenset[str]
    size: int

    def again(self, **changes: Any) -> Any:
        """Call the op with some other arguments."""
        given = list((self.values | changes).values())
        return written_below(self.op, given) if self.op.writes else route(self.op, given)

    def whole(self, name: str) -> Any:
        """An argument with the batch axis on each of its tensors."""
        value = self.values[name]
        return (
            value if name in self.batched else trees.map_leaves(lambda x: spread(x, self.size), value, DispatchTensor)
        )

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of one example of an argument."""
        return self.values[name].shape[name in self.batched :]  # type: ignore[no-any-return]

    def tensors(self, names: Iterable[str]) -> list[str]:
        """Those of some parameters that hold a tensor."""
        return [name for name in names if isinstance(self.values[name], DispatchTensor)]

    def each(self, function: Callable[[DispatchTensor], Any], result: Any) -> Any:
        """A result with a function applied to each tensor."""
        return trees.map_leaves(function, result, DispatchTensor)


#: Gives the results with the batch as their first axis, or `NotImplemented`.
Rule: TypeAlias = Callable[[Batched], Any]


def first_of(*rules: Rule) -> Rule:
    """The first of some rules that covers a call."""
    return lambda call: next((found for rule in rules if (found := rule(call)) is not NotImplemented), NotImplemented)


def broadcasting(core: int = 0) -> Rule:
    """For an op that broadcasts all but the last `core` axes of its tensors."""

    def rule(call: Batched) -> Any:
        ranks = [len(call.shape(name)) for name in call.tensors(call.values)]
        if min(ranks) < core:
            return NotImplemented
        return call.again(**{name: padded(call.values[name], max(ranks)) for name in call.batched})

    return rule


def leading(**cores: int) -> Rule:
    """For an op that works on the last axes of some tensors, which `cores` counts.

    The first has the most leading axes.
    """

    def rule(call: Batched) -> Any:
        spare = {name: len(call.shape(name)) - cores[name] for name in call.tensors(cores)}
        most = next(iter(spare.values()))
        if not call.batched <= cores.keys() or not all(0 <= count <= most for count in spare.values()):
            return NotImplemented
        given = {name: call.whole(name) for name in cores}
        return call.again(**given | {name: padded(given[name], most + cores[name]) for name in spare})

    return rule


def folded(*names: str) -> Rule:
    """For an op whose results and named tensors start with one axis of independent items."""

    def rule(call: Batched) -> Any:
        given = call.tensors(names)
        if not call.batched <= set(names) or not all(map(call.shape, given)):
            return NotImplemented
        result = call.again(**{name: merged(call.whole(name)) for name in given})
        return call.each(lambda x: split(x, call.size), result)

    return rule


def along_axes(call: Batched) -> Any:
    """For an op on `x` whose `axis` is one axis, several, or None for all."""
    axes = checks.axes_of(call.op.name, call.values["axis"], len(call.shape("x")))
    return call.again(axis=tuple(axis + 1 for axis in axes))


def along_axis(*names: str) -> Rule:
    """For an op whose `axis` is one axis of these tensors."""

    def rule(call: Batched) -> Any:
        axis = checks.axis_of(call.op.name, call.values["axis"], len(call.shape(names[0])))
        return call.again(axis=axis + 1, **{name: call.whole(name) for name in names})

    return rule


def with_first(**entries: Callable[[int], Any]) -> Rule:
    """For an op on `x` whose arguments have an entry for each axis. `entries` give the batch axis's, from its size."""
    return lambda call: call.again(**{k: (make(call.size), *call.values[k]) for k, make in entries.items()})
