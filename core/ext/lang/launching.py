"""Plans and runs launches. A plan holds everything that depends only on layouts. A run adds buffers and numbers."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ext import debug, dtypes
from ext.backend.device import Device
from ext.backend.engine import Engine, Launch
from ext.backend.layout import Layout
from ext.compiler import Kernel, Properties, reports
from ext.dispatch.tensor import Storage
from ext.dispatch.watching import around, capturing, only, watchers
from ext.errors import InvalidArgument, ResourceLimit, Unsupported
from ext.lang.frontend.functions import Func
from ext.lang.frontend.guards import Guards
from ext.lang.parameters import NARROW_LIMIT, Group, Role, with_roles
from ext.lang.programs import program_for
from ext.lang.specialise import Request, classify, specialise

_MAX_VARIANTS = 64  # of one class of launch


class Grid(NamedTuple):
    """A launch's size. `extents` counts groups of the shape `group`, or threads if `group` is None."""

    extents: tuple[int, ...]
    group: tuple[int, ...] | None
    #: The positions of the launch's numbers on which the grid, or the choice of code, depends.
    reads: tuple[int, ...] = ()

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


class Variant(NamedTuple):
    """One specialisation."""

    kernel: Kernel
    guards: Guards
    #: Computes a launch's grid from its tensors' scalars. It returns None if the launch needs another variant.
    grid_for: Callable[[Origin, Sequence[int]], Grid | None]


class Blocks(Protocol):
    """The extra state of a block kernel's launch. Its grid is computed from its arguments."""

    @property
    def schedule(self) -> Hashable:
        """Part of the compile key, with the request."""

    def specialise(self, origin: Origin, request: Request, sizes: Sequence[int], properties: Properties) -> Variant:
        """Compile the variant for a launch."""


class Origin(NamedTuple):
    """The description of a launch, without its storages and numbers."""

    subject: str
    function: Func
    roles: Sequence[Role]
    checked: bool
    tokens: Sequence[Any]
    grid: Grid
    #: For an elementwise function: returns its scalar IR, its inputs' tokens and its outputs' layouts.
    scalar: Callable[[], Any] | None = None
    blocks: Blocks | None = None


class _Unbuilt:
    def __init__(self, kernel: Kernel, engine: Engine) -> None:
        self._kernel, self._engine, self._built = kernel, engine, list[Any]()

    @property
    def program(self) -> Any:
        assert self._engine.compiler
        if not self._built:
            with only():
                self._built.append(program_for(self._kernel, self._engine, self._engine.compiler))
        return self._built[0]


class _Specialised(NamedTuple):
    variant: Variant
    program: Any
    #: Under `EXT_DEBUG`, for a kernel that prints or asserts: its log, and the program that writes it.
    logging: tuple[reports.Log, Any] | None


class LaunchPlan:
    """A launch that is ready to run for any buffers and numbers of the same classes, while `guards` hold."""

    __slots__ = (
        "origin",
        "kernel",
        "guards",
        "program",
        "_unbuilt",
        "logging",
        "pack",
        "sizes",
        "packed",
        "grid",
        "group",
        "extents",
        "own",
        "written",
        "reads",
    )

    def __init__(
        self,
        origin: Origin,
        found: _Specialised,
        grid: Grid,
        sizes: list[int],
        slots: Sequence[int],
        limits: Properties,
    ) -> None:
        self.origin, self.reads = origin, grid.reads
        (self.kernel, self.guards, _), program, self.logging = found
        if program.__class__ is _Unbuilt:
            self.__class__, self._unbuilt = LatePlan, program
        else:
            self.program = program
        self.pack = self.kernel.parameters.pack
        self.sizes = (*sizes, *grid.extents)
        self.packed = self.pack(*self.sizes) if len(self.sizes) == len(self.kernel.scalars) else b""
        self.group = self.kernel.group_size(limits.group_size)
        self.extents = grid.extents
        count = math.prod(grid.extents)
        self.grid = fold(count if grid.group else -(-count // self.group), limits, self.kernel.name)
        #: For each buffer, and for each written one, its position among the launch's storages.
        self.own = [slots.index(slot) for slot in dict.fromkeys(slots)]
        self.written = [position for position, node in zip(self.own, self.kernel.buffers) if node.attr == "write"]


class LatePlan(LaunchPlan):
    """A plan that compiles lazily. A trace compiles its kernels together, and skips those that fusion replaces."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name != "program":
            raise AttributeError(name)
        self.program = self._unbuilt.program
        self.__class__ = LaunchPlan  # type: ignore[assignment]
        return self.program


def fold(groups: int, limits: Properties, subject: str) -> tuple[int, int, int]:
    """Fold groups into the 3-D hardware grid, as `lower_grid` expects. Each axis fills before the next grows."""
    x, y, z = limits.max_groups
    if groups > x * y * z:
        raise ResourceLimit.over(subject, "groups", groups, x * y * z)
    rows = -(-groups // x)
    return min(groups, x), min(rows, y), -(-rows // y)


def aliasing(storages: Sequence[Hashable]) -> tuple[int, ...] | None:
    """For each storage, the position of its first use; None if they are all different."""
    return None if len(set(storages)) == len(storages) else tuple(map(storages.index, storages))


def request_for(origin: Origin, slots: Sequence[int]) -> tuple[Request, list[int]]:
    """A launch's compile key, and the scalars that describe its tensors."""
    function, checked, tokens, grid = origin.function, origin.checked, origin.tokens, origin.grid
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


def variant_for(origin: Origin, request: Request, sizes: Sequence[int], properties: Properties) -> Variant:
    """Specialise a thread kernel or a block kernel."""
    if origin.blocks:
        return origin.blocks.specialise(origin, request, sizes, properties)
    return Variant(*specialise(request, origin.roles, properties, origin.subject), lambda origin, sizes: origin.grid)


def _specialised(origin: Origin, request: Request, sizes: Sequence[int], device: Device) -> _Specialised:
    engine, logging = device.engine, None
    assert engine.compiler
    variant = variant_for(origin, request, sizes, device.properties)
    if debug.level and "report" not in device.properties.intrinsics and reports.sites_of(variant.kernel):
        log, variant = reports.Log(variant.kernel), variant._replace(kernel=reports.without_reports(variant.kernel))
        logging = log, program_for(log.instrumented(), engine, engine.compiler)
    if watchers and capturing() and engine.compiler.cacheable and not debug.level:
        engine.compiler.check(variant.kernel)
        return _Specialised(variant, _Unbuilt(variant.kernel, engine), None)
    return _Specialised(variant, program_for(variant.kernel, engine, engine.compiler), logging)


def plan(device: Device, origin: Origin, storages: Sequence[Hashable]) -> LaunchPlan:
    """Plan a launch, compiling if this class of launch is new or a captured value has changed."""
    engine, name, roles, grid = device.engine, origin.subject, origin.roles, origin.grid
    if engine.compiler is None:
        reason = engine.no_kernels or f"{device.backend} has no compiler, so it runs ops but no kernels"
        raise Unsupported(f"{name}: {reason}")
    for role, token in with_roles(roles, origin.tokens):
        if isinstance(token, Layout) and role.access != "in" and token.overlaps_itself:
            raise InvalidArgument(f"{name}: {role.name} is a broadcast view, and cannot be written; copy it first")
    slots = aliasing(storages) or range(len(storages))
    request, sizes = request_for(origin, slots)
    if request.index_dtype not in device.properties.dtypes:
        needed = max(*sizes, math.prod(grid.extents), NARROW_LIMIT + 1)
        raise ResourceLimit.over(name, "threads or elements", needed, NARROW_LIMIT)
    key = (request, origin.blocks.schedule) if origin.blocks else request
    known = [each for each in engine.cache.get("kernels", key, list) or () if each.variant.guards.hold()]
    for found in known:
        if own := found.variant.grid_for(origin, sizes):
            return LaunchPlan(origin, found, own, sizes, slots, device.properties)
    found = around("compiling", partial(_specialised, origin, request, sizes, device))
    engine.cache.put("kernels", key, [found, *known[: _MAX_VARIANTS - 1]])
    return LaunchPlan(origin, found, found.variant.grid_for(origin, sizes) or grid, sizes, slots, device.properties)


_record = tuple.__new__


def run(device: Device, plan: LaunchPlan, storages: Sequence[Storage], numbers: Sequence[Any]) -> None:
    """Every launch passes through here, except those of a replay that has no watcher."""
    if not plan.grid[0]:
        return
    for position in plan.written:
        storages[position].version += 1
    if watchers and (graph := capturing()):
        graph.capture_launch(device, plan.origin, plan, storages, numbers)
        return
    parameters = plan.pack(*numbers, *plan.sizes) if numbers else plan.packed
    buffers = [storages[position].buffer for position in plan.own]
    launch = _record(Launch, (plan.program, buffers, parameters, plan.grid, plan.group, plan.extents))
    if watchers or debug.level:
        submit(device, plan, storages, numbers, launch)
    else:
        device.engine.launch(launch)


def submit(
    device: Device, plan: LaunchPlan, storages: Sequence[Storage], numbers: Sequence[Any], launch: Launch
) -> None:
    """Launch through the watchers and the debug log."""

    def proceed() -> None:
        if debug.level:
            sizes = f"extents {plan.extents}, group {plan.kernel.group}" if plan.kernel else "a library's routine"
            debug.log(f"launch {(plan.kernel or plan.program).name} on {device}: {sizes}")
        start = time.perf_counter()
        if plan.logging and device.backend != "meta":
            _launch_logging(device.engine, launch, *plan.logging)
        else:
            device.engine.launch(launch)
        if debug.level >= debug.TIMINGS:
            device.engine.synchronize()
            debug.log(f"{(plan.kernel or plan.program).name} took {(time.perf_counter() - start) * 1e6:.1f} us")

    around("launching", proceed, device, plan, storages, numbers)


def _launch_logging(engine: Engine, launch: Launch, log: reports.Log, program: Any) -> None:
    """Run the variant of a kernel that prints and asserts, and wait for its output."""
    buffer = engine.allocate(4 * log.words)
    engine.write(buffer, np.zeros(4 * log.words, np.uint8))
    engine.launch(launch._replace(program=program, buffers=[*launch.buffers, buffer]))
    log.deliver(engine.read(buffer, 0, 4 * log.words).view(np.uint32))
