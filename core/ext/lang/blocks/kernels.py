"""`kl.block`: a kernel on tiles. The compiler chooses its grid, threads and use of memory."""

from __future__ import annotations

import ast
import copy
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ext.backend.device import Device
from ext.compiler.blocks.ir import MAX_PIECE, Schedule
from ext.dispatch import hints
from ext.errors import InvalidArgument, KindMismatch
from ext.lang import launching, tuning
from ext.lang.frontend.functions import Func
from ext.lang.launchable import Launchable
from ext.lang.launching import Grid, LaunchPlan, Origin
from ext.lang.parameters import Arguments

_MAX_STAGES = 8


class BlockKernel(Launchable):
    """A block kernel. It is compiled at its first launch on each device, for each compile key of its arguments.

    >>> @kl.block
    ... def double(x: kl.InOut):
    ...     for m in kl.grid(kl.tiles(x.shape[0])):
    ...         x[m] = x[m] * 2
    >>> x = ext.ones(3)
    >>> double.schedule(m=64).launch(x)
    >>> isinstance(double, kl.BlockKernel), x.tolist()
    (True, [2.0, 2.0, 2.0])
    """

    def __init__(self, function: Func, scope: Mapping[str, Any]) -> None:
        super().__init__(function, scope)
        self._schedule = Schedule()
        self._tuned = False

    def launch(self, /, *args: Any, **kwargs: Any) -> None:
        """Queue a run on the tensors' device. The grid follows from the arguments."""
        if self._tuned:
            self._launch_tuned(args, kwargs)
            return
        arguments = self._arguments(args, kwargs)
        if arguments is None:
            self._launch_followed(args, kwargs)
            return
        device: Any = arguments.device
        storages, numbers = arguments.storages, arguments.numbers
        key: tuple[Any, ...] = (self._function, self._schedule, launching.aliasing(storages), *arguments.tokens)
        plan = device._plans.get(key)
        if plan is not None and plan.reads:
            plan = device._plans.get((key, *[numbers[position] for position in plan.reads], plan.reads))
        if plan is None or not plan.guards.hold():
            plan = self._plan(device, arguments, key)
        launching.run(device, plan, storages, numbers)

    def _plan(self, device: Device, arguments: Arguments, key: tuple[Any, ...]) -> LaunchPlan:
        plan = launching.plan(device, self._origin(arguments), arguments.storages)
        device._plans.put(key, plan)
        if plan.reads:
            device._plans.put((key, *[arguments.numbers[position] for position in plan.reads], plan.reads), plan)
        return plan

    def _origin(self, arguments: Arguments, grid: Grid | None = None) -> Origin:
        from ext.lang.blocks.specialise import Blocks  # importing `ext.lang` does not load the block compiler

        blocks = Blocks(self._schedule, tuple(arguments.numbers))
        return Origin(self.name, self._function, self._roles, True, arguments.tokens, Grid((1,), (1,)), blocks=blocks)

    def schedule(self, *, subgroups: int | None = None, stages: int | None = None, **sizes: int) -> BlockKernel:
        """A copy with this schedule, which never changes the kernel's meaning.

        `subgroups` is the number of warps in a block, a power of two. `stages` is the depth of the async-copy pipeline.
        A CPU ignores both. Any other keyword names the variable of a `kl.tiles` loop, and gives its tile size.
        """
        given = {**sizes, "subgroups": subgroups, "stages": stages}
        limits = dict.fromkeys(sizes, MAX_PIECE) | {"subgroups": 1024, "stages": _MAX_STAGES}
        for name, value in given.items():
            if value is None and name not in sizes:
                continue
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise KindMismatch(f"{self.name}.schedule: {name} must be an integer, got {value!r}")
            if not 1 <= operator.index(value) <= limits[name]:  # type: ignore[arg-type]
                raise InvalidArgument(f"{self.name}.schedule: {name}={value} must be from 1 to {limits[name]}")
        if subgroups and int(subgroups).bit_count() != 1:
            raise InvalidArgument(f"{self.name}.schedule: subgroups={subgroups} must be a power of two")
        old = self._schedule
        merged = dict(old.sizes) | {name: int(size) for name, size in sizes.items()}
        chosen = (int(new) if new else kept for new, kept in ((subgroups, old.subgroups), (stages, old.stages)))
        return self._with_schedule(Schedule(tuple(sorted(merged.items())), *chosen))

    def _with_schedule(self, schedule: Schedule, name: str | None = None) -> BlockKernel:
        twin = copy.copy(self)
        twin.name, twin._schedule = name or self.name, schedule
        return twin

    def tune(self, /, *args: Any, **kwargs: Any) -> BlockKernel:
        """A copy that autotunes: it times schedules near the default, and caches the fastest.

        There is one search for each device and power of two of the sizes, at the first such launch. Given a launch's
        arguments, it searches at once, and leaves them unchanged. Choices made by `schedule` stay fixed.
        """
        twin = copy.copy(self)
        twin._tuned = True
        if args or kwargs:
            tuning.rank(self.name, *twin._trials(args, kwargs))
        return twin

    def _trials(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, list[Callable[[], None]], Any]:
        """The search's cache key, a launch for each candidate, and the arguments."""
        call = self._call(args, kwargs)
        device, origin = call.device, call.origin
        key = (self._function, self._schedule, "candidates", *origin.tokens)
        found = device._plans.get(key)
        if found is None:
            plain = copy.copy(self)
            plain._tuned = False
            choices = origin.blocks.neighbours(origin, *call.request(), device.properties)
            source = ast.dump(self._function.tree)
            found = f"{self.name} {source} {self._schedule} {choices}", [plain.schedule(**each) for each in choices]
            device._plans.put(key, found)
        return found[0], [functools.partial(each.launch, *args, **kwargs) for each in found[1]], (args, kwargs)

    def _launch_tuned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tuning.fastest(self.name, *self._trials(args, kwargs))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from ext.lang.derived import routing

        return routing.call_of(self, self._bound(args, kwargs))

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """How a launch with these arguments would run: its tile sizes, matmul instructions and shared memory.

        If tensors are tracked, it also describes the derived backward kernels.
        """
        from ext.lang.derived import explaining

        if self._tuned:
            label, runs, given = self._trials(args, kwargs)
            winner: Any = runs[tuning.rank(self.name, label, runs, given)[0]]
            return str(winner.func.__self__.explain(*args, **kwargs))
        call = self._call(args, kwargs)
        return explaining.explain(call, call.device.properties, str(call.device))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgument(f"{self.name} is a kernel; run it with {self.name}.launch(...)")

    def __repr__(self) -> str:
        return f"<block kernel {self.name}>"


def block(function: Callable[..., Any] | str, /) -> BlockKernel:
    """Make a block kernel from a function, or from its source text. Its parameters are annotated as for `kl.kernel`.

    It means what the same Python means on NumPy arrays, for any tile sizes.

    >>> @kl.block
    ... def row_sums(x: kl.In, out: kl.Out):
    ...     for m in kl.grid(kl.tiles(x.shape[0])):
    ...         out[m] = x[m, :].sum(axis=1)
    >>> out = ext.empty(2)
    >>> row_sums.launch(ext.ones((2, 1000)), out)
    >>> out.tolist()
    [1000.0, 1000.0]
    """
    return BlockKernel(Func(function), hints.caller_locals(1))
