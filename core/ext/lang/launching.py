"""Plans and runs launches. A plan is all that follows from the layouts; running it adds buffers and numbers."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext import debug, dtypes
from ext.backend.engine import Launch
from ext.backend.layout import Layout
from ext.backend.opened import Device
from ext.compiler import Kernel, Properties
from ext.dispatch.memory import watchers, watching_this_thread
from ext.dispatch.tensor import Storage
from ext.errors import InvalidArgument, ResourceLimit, Unsupported
from ext.lang.functions import Func
from ext.lang.guards import Guards
from ext.lang.parameters import NARROW_LIMIT, Arguments, Group, Role
from ext.lang.programs import program_for
from ext.lang.specialise import Request, classify, specialise


class Grid(NamedTuple):
    """A launch's size: `extents` count groups of the shape `group`, or threads if there is none."""

    extents: tuple[int, ...]
    group: tuple[int, ...] | None

    @classmethod
    def of(cls, subject: str, threads: Any, groups: Any, group: Any) -> Grid:
        """Check what the user passed to `launch`."""
        if (threads is None) == (groups is None) or (groups is None) != (group is None):
            raise InvalidArgument(f"{subject}: launch with either threads=, or both groups= and group=")
        if groups is None:
            return cls(_sizes(subject, "threads", threads, 0), None)
        counts, shape = _sizes(subject, "groups", groups, 0), _sizes(subject, "group", group, 1)
        rank = max(len(counts), len(shape))
        return cls(counts + (1,) * (rank - len(counts)), shape + (1,) * (rank - len(shape)))


def _sizes(subject: str, name: str, given: Any, least: int) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, tuple | list) else (given,))) or (1,)
    except TypeError:
        sizes = (-1,)
    if min(sizes) < least:
        raise InvalidArgument(f"{subject}: {name}={given!r} must be an integer of at least {least}, or a tuple of them")
    return sizes


class _Specialised(NamedTuple):
    kernel: Kernel
    guards: Guards
    program: Any


class Plan:
    """A launch that is ready to run for any buffers and numbers of the same classes, while `guards` hold."""

    __slots__ = (
        "kernel",
        "guards",
        "program",
        "pack",
        "sizes",
        "packed",
        "grid",
        "group",
        "extents",
        "own",
        "written",
    )

    def __init__(
        self, found: _Specialised, sizes: list[int], grid: Grid, slots: Sequence[int], limits: Properties
    ) -> None:
        self.kernel, self.guards, self.program = found
        self.pack = self.kernel.parameters.pack
        self.sizes = (*sizes, *grid.extents)
        self.packed = self.pack(*self.sizes) if len(self.sizes) == len(self.kernel.scalars) else b""
        self.group = self.kernel.group_size(limits.group_size)
        self.extents = grid.extents
        count = math.prod(grid.extents)
        self.grid = fold(count if grid.group else -(-count // self.group), limits, self.kernel.name)
        #: The position among the launch's storages of each buffer, and of those that are written.
        self.own = [slots.index(slot) for slot in dict.fromkeys(slots)]
        self.written = [position for position, node in zip(self.own, self.kernel.buffers) if node.attr == "write"]


def fold(groups: int, limits: Properties, subject: str) -> tuple[int, int, int]:
    """The hardware grid, as `lower_grid` reads it: each axis fills to its limit before the next one grows."""
    x, y, z = limits.max_groups
    if groups > x * y * z:
        raise ResourceLimit.over(subject, "groups", groups, x * y * z)
    rows = -(-groups // x)
    return min(groups, x), min(rows, y), -(-rows // y)


def aliasing(storages: Sequence[Storage]) -> tuple[int, ...] | None:
    """For each storage, the position of its first use; None if they are all different."""
    return None if len(set(storages)) == len(storages) else tuple(map(storages.index, storages))


def request_for(
    function: Func, checked: bool, tokens: Sequence[Any], slots: Sequence[int], grid: Grid
) -> tuple[Request, list[int]]:
    """The request that a launch's tokens make, and the scalars that describe its tensors."""
    classes, sizes, buffers = [], [], iter(slots)
    largest = math.prod(grid.extents) * math.prod(grid.group or ())
    for token in tokens:
        if isinstance(token, Layout):
            largest = max(largest, token.size, token.end * (1 + token.dtype.is_complex), *token.shape)
            token, own = classify(token, next(buffers))
            sizes += own
        elif isinstance(token, Group) and token.wide:
            largest = max(largest, NARROW_LIMIT + 1)
        classes.append(token)
    if largest >> 62:
        raise ResourceLimit.over(function.name, "threads or elements", largest, 1 << 62)
    index = dtypes.int64 if largest > NARROW_LIMIT else dtypes.int32
    return Request(function, checked, tuple(classes), len(grid.extents), grid.group, index), sizes


def plan(
    device: Device, function: Func, roles: Sequence[Role], checked: bool, arguments: Arguments, grid: Grid
) -> Plan:
    """Plan a launch, compiling if this class of launch is new or a captured value has changed."""
    engine, name = device.engine, arguments.subject
    if engine.compiler is None:
        reason = engine.no_kernels or f"{device.backend} has no compiler, so it runs ops but no kernels"
        raise Unsupported(f"{name}: {reason}")
    _refuse_broadcast_outputs(name, roles, arguments.tokens)
    slots = aliasing(arguments.storages) or range(len(arguments.storages))
    request, sizes = request_for(function, checked, arguments.tokens, slots, grid)
    if request.index_dtype not in device.properties.dtypes:
        needed = max(*sizes, math.prod(grid.extents), NARROW_LIMIT + 1)
        raise ResourceLimit.over(name, "threads or elements", needed, NARROW_LIMIT)
    found = engine.cache.get("kernels", request, _Specialised)
    if found is None or not found.guards.hold():
        kernel, guards = specialise(request, roles, device.properties, name)
        found = _Specialised(kernel, guards, program_for(kernel, engine, engine.compiler))
        engine.cache.put("kernels", request, found)
    return Plan(found, sizes, grid, slots, device.properties)


def _refuse_broadcast_outputs(subject: str, roles: Sequence[Role], tokens: Sequence[Any]) -> None:
    pending = list(reversed(roles))
    for token in tokens:
        role = pending.pop()
        if isinstance(token, Group):
            pending += reversed(role.of_parts(token))
        elif isinstance(token, Layout) and role.access != "in" and token.overlaps_itself:
            raise InvalidArgument(f"{subject}: {role.name} is a broadcast view, and cannot be written; copy it first")


_record = tuple.__new__


def run(device: Device, plan: Plan, storages: Sequence[Storage], numbers: Sequence[Any]) -> None:
    """Every launch passes through here."""
    if not plan.grid[0]:
        return
    if watchers:
        for watcher in watching_this_thread():
            watcher.launched(plan, storages, numbers)
    for position in plan.written:
        storages[position].version += 1
    parameters = plan.pack(*numbers, *plan.sizes) if numbers else plan.packed
    buffers = [storages[position].buffer for position in plan.own]
    launch = _record(Launch, (plan.program, buffers, parameters, plan.grid, plan.group, plan.extents))
    if not debug.level:
        device.engine.launch(launch)
        return
    debug.log(f"launch {plan.kernel.name} on {device}: extents {plan.extents}, group {plan.kernel.group}")
    start = time.perf_counter()
    device.engine.launch(launch)
    if debug.level >= debug.TIMINGS:
        device.engine.synchronize()
        debug.log(f"{plan.kernel.name} took {(time.perf_counter() - start) * 1e6:.1f} us")
