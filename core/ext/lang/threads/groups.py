"""The kernel language's view of the launch: ids and sizes, the device, barriers and subgroups."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ext import dtypes
from ext.compiler import Node, Properties, build
from ext.lang.frontend import values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.expressions import Range, items_of
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.values import Complex, Weak, bare


def group_shape(what: str) -> tuple[int, ...]:
    """The launch's group shape. `what` names the built-in that needs it, for the error."""
    context = current()
    if context.level:
        raise error(f"{what} has no meaning in a block kernel, whose threads the compiler assigns")
    if context.group is None:
        remedy = "launch with groups= and group=, not threads=" if context.rank else "it works on one element at a time"
        raise error(f"{what} needs groups; {remedy}")
    return context.group


def _axis(axis: Any) -> int:
    if current().level:
        group_shape("a thread's position")
    rank, position = current().rank, values.static_int(axis, "an axis")
    if not 0 <= position < rank:
        raise error(
            f"axis {position} is outside this launch, which has {rank}"
            if rank
            else "there is no launch to ask about here"
        )
    return position


def _position(node: Node) -> Weak:
    return Weak(build.cast(node, current().index))


def _local_index() -> Node:
    return build.emit("local_index", dtype=dtypes.int32)


@Builtin
def global_id(axis: int = 0) -> Any:
    """This thread's position in the whole launch. Neighbouring threads differ on the last axis.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.global_id()
    >>> out = ext.zeros(6, ext.int32)
    >>> fill.launch(out, groups=2, group=3)
    >>> out.tolist()
    [0, 1, 2, 3, 4, 5]
    """
    context = current()
    if context.group is None:
        return Weak(build.emit("thread_id", dtype=context.index, attr=_axis(axis)))
    return Weak(bare(group_id(axis)) * group_size(axis) + bare(local_id(axis)))


@Builtin
def global_size(axis: int = 0) -> Any:
    """The number of threads on an axis of the launch.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.global_size()
    >>> out = ext.zeros(6, ext.int32)
    >>> fill.launch(out, groups=2, group=3)
    >>> out.tolist()
    [6, 6, 6, 6, 6, 6]
    """
    position, context = _axis(axis), current()
    return Weak(context.extents[position] * (context.group[position] if context.group else 1))


@Builtin
def local_id(axis: int = 0) -> Any:
    """This thread's position in its group: CUDA's `threadIdx`.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.local_id()
    >>> out = ext.zeros(6, ext.int32)
    >>> fill.launch(out, groups=2, group=3)
    >>> out.tolist()
    [0, 1, 2, 0, 1, 2]
    """
    shape, position = group_shape("kl.local_id"), _axis(axis)
    if shape[position] == 1:
        return _position(build.const(0, dtypes.int32))
    own = _local_index() // math.prod(shape[position + 1 :])
    return _position(own % shape[position] if position else own)


@Builtin
def local_index() -> Any:
    """This thread's row-major position in its group, over all axes.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.local_index()
    >>> out = ext.zeros(6, ext.int32)
    >>> fill.launch(out, groups=2, group=3)
    >>> out.tolist()
    [0, 1, 2, 0, 1, 2]
    """
    alone = math.prod(group_shape("kl.local_index")) == 1
    return _position(build.const(0, dtypes.int32) if alone else _local_index())


@Builtin
def group_id(axis: int = 0) -> Any:
    """This group's position in the launch: CUDA's `blockIdx`.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.group_id()
    >>> out = ext.zeros(6, ext.int32)
    >>> fill.launch(out, groups=2, group=3)
    >>> out.tolist()
    [0, 0, 0, 1, 1, 1]
    """
    group_shape("kl.group_id")
    return Weak(build.emit("group_id", dtype=current().index, attr=_axis(axis)))


@Builtin
def group_size(axis: int | None = 0) -> int:
    """The number of threads on an axis of a group, or on all for None. It is known at compile time.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.group_size()
    >>> out = ext.zeros(6, ext.int32)
    >>> fill.launch(out, groups=2, group=3)
    >>> out.tolist()
    [3, 3, 3, 3, 3, 3]
    """
    shape = group_shape("kl.group_size")
    return math.prod(shape) if axis is None else shape[_axis(axis)]


@Builtin
def group_count(axis: int = 0) -> Any:
    """The number of groups on an axis of the launch.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[kl.global_id()] = kl.group_count()
    >>> out = ext.zeros(6, ext.int32)
    >>> fill.launch(out, groups=2, group=3)
    >>> out.tolist()
    [2, 2, 2, 2, 2, 2]
    """
    group_shape("kl.group_count")
    return Weak(current().extents[_axis(axis)])


@Builtin
def properties() -> Properties:
    """The device's `ext.compiler.Properties`, at compile time.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     out[0] = kl.properties().max_group_size >= 64
    >>> out = ext.zeros(1, ext.bool)
    >>> fill.launch(out, threads=1)
    >>> out.tolist()
    [True]
    """
    return current().properties


@Builtin
def unroll(items: Any, stop: Any = None, step: Any = 1) -> Any:
    """A loop that is unrolled at compile time. It takes a range, or `range`'s arguments, and yields Python ints.

    >>> @kl.kernel
    ... def fill(out: kl.Out):
    ...     for k in kl.unroll(3):
    ...         out[k] = (10, 20, 30)[k]
    >>> out = ext.zeros(3, ext.int32)
    >>> fill.launch(out, threads=1)
    >>> out.tolist()
    [10, 20, 30]
    """
    given = isinstance(items, Range | tuple | range)
    if not given and values.static_int(step, "an unrolled range's step") == 0:
        raise error("range's step cannot be 0")
    return items_of(items if given else Range(0, items, step) if stop is None else Range(items, stop, step))


@Builtin
def barrier() -> None:
    """Wait for the whole group, and make earlier writes visible to it: `__syncthreads()`. Every thread must reach it.

    >>> @kl.kernel
    ... def reverse(x: kl.In, out: kl.Out):
    ...     i, staged = kl.local_id(), kl.shared(4, ext.float32)
    ...     staged[i] = x[i]
    ...     kl.barrier()
    ...     out[i] = staged[3 - i]
    >>> out = ext.empty(4)
    >>> reverse.launch(ext.arange(4.0), out, groups=1, group=4)
    >>> out.tolist()
    [3.0, 2.0, 1.0, 0.0]
    """
    group_shape("kl.barrier")
    build.emit("barrier")


@Builtin
def subgroup_size() -> int:
    """The number of lanes in a subgroup (a warp), known at compile time. It differs between devices, and may be 1.

    >>> @kl.kernel
    ... def check(out: kl.Out):
    ...     out[kl.local_id()] = kl.subgroup_lane() < kl.subgroup_size()
    >>> out = ext.zeros(64, ext.bool)
    >>> check.launch(out, groups=1, group=64)
    >>> out.all().item()
    True
    """
    return current().properties.subgroup_size


@Builtin
def subgroup_id() -> Any:
    """This subgroup's position in its group.

    >>> @kl.kernel
    ... def check(out: kl.Out):
    ...     out[kl.local_id()] = kl.subgroup_id() == kl.local_index() // kl.subgroup_size()
    >>> out = ext.zeros(64, ext.bool)
    >>> check.launch(out, groups=1, group=64)
    >>> out.all().item()
    True
    """
    group_shape("kl.subgroup_id")
    return _position(build.emit("subgroup_id", dtype=dtypes.int32))


@Builtin
def subgroup_lane() -> Any:
    """This thread's position in its subgroup.

    >>> @kl.kernel
    ... def check(out: kl.Out):
    ...     out[kl.local_id()] = kl.subgroup_lane() == kl.local_index() % kl.subgroup_size()
    >>> out = ext.zeros(64, ext.bool)
    >>> check.launch(out, groups=1, group=64)
    >>> out.all().item()
    True
    """
    group_shape("kl.subgroup_lane")
    return _position(_local_index() % subgroup_size())


def _across_lanes(name: str, value: Any, exchange: Callable[[Node], Node], keeps_dtype: bool = True) -> Any:
    """Apply a subgroup instruction, which takes 32- and 64-bit scalars, to any number."""
    group_shape(f"kl.{name}")
    if isinstance(value, Complex):
        if name in ("subgroup_min", "subgroup_max"):
            raise error(f"kl.{name} is not defined on complex numbers")
        return Complex(*(_across_lanes(name, part, exchange) for part in value))
    form = values.common([value])
    carrier = dtypes.widened(form.dtype) if form.dtype.is_float or form.dtype.bits >= 32 else dtypes.int32
    node = values.convert(value, carrier)
    result = build.pack([exchange(build.lane(node, k)) for k in range(form.width)])
    return form.wrap(build.cast(result, form.dtype) if keeps_dtype else result)


def _reduction(name: str, op: str, value: Any) -> Any:
    def exchange(node: Node) -> Node:
        return build.emit("subgroup_reduce", node, dtype=node.dtype, attr=op)

    return _across_lanes(name, value, exchange, keeps_dtype=op != "add")


@Builtin
def subgroup_sum(value: Any) -> Any:
    """The sum over the subgroup, in every lane. Types under 32 bits are summed in 32.

    >>> @kl.kernel
    ... def check(out: kl.Out):
    ...     out[kl.local_id()] = kl.subgroup_sum(1) == kl.subgroup_size()
    >>> out = ext.zeros(64, ext.bool)
    >>> check.launch(out, groups=1, group=64)
    >>> out.all().item()
    True
    """
    return _reduction("subgroup_sum", "add", value)


@Builtin
def subgroup_min(value: Any) -> Any:
    """The minimum over the subgroup, in every lane.

    >>> @kl.kernel
    ... def check(out: kl.Out):
    ...     out[kl.local_id()] = kl.subgroup_min(kl.subgroup_lane()) == 0
    >>> out = ext.zeros(64, ext.bool)
    >>> check.launch(out, groups=1, group=64)
    >>> out.all().item()
    True
    """
    return _reduction("subgroup_min", "min", value)


@Builtin
def subgroup_max(value: Any) -> Any:
    """The maximum over the subgroup, in every lane.

    >>> @kl.kernel
    ... def check(out: kl.Out):
    ...     out[kl.local_id()] = kl.subgroup_max(kl.subgroup_lane()) == kl.subgroup_size() - 1
    >>> out = ext.zeros(64, ext.bool)
    >>> check.launch(out, groups=1, group=64)
    >>> out.all().item()
    True
    """
    return _reduction("subgroup_max", "max", value)


@Builtin
def subgroup_shuffle(value: Any, lane: Any) -> Any:
    """The value that another lane of the subgroup holds; 0 if there is no such lane.

    >>> @kl.kernel
    ... def check(out: kl.Out):
    ...     out[kl.local_id()] = kl.subgroup_shuffle(kl.subgroup_lane() + 7, 0) == 7
    >>> out = ext.zeros(64, ext.bool)
    >>> check.launch(out, groups=1, group=64)
    >>> out.all().item()
    True
    """
    source = values.node_of(lane)
    if not source.dtype.is_integer or source.width != 1:
        raise error(f"a lane must be an integer, got {values.describe(lane)}")
    if source.dtype.bits > 32:
        source = build.apply("min", build.unsigned(source), 1 << 16)
    source = build.cast(source, dtypes.int32)
    return _across_lanes("subgroup_shuffle", value, lambda node: build.emit("shuffle", node, source, dtype=node.dtype))
