"""`kl.kernel`: a Python function that can be launched on any device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, overload

from ext.dispatch import hints
from ext.errors import InvalidArgument, SpecError
from ext.lang import launching
from ext.lang.frontend.functions import Func
from ext.lang.launchable import Launchable
from ext.lang.launching import Grid
from ext.lang.parameters import Arguments

Sizes: TypeAlias = int | Sequence[int] | None


class Kernel(Launchable):
    """A thread kernel. It is compiled at its first launch on each device, for each compile key of its arguments.

    >>> @kl.kernel
    ... def double(x: kl.InOut):
    ...     x[kl.global_id()] *= 2
    >>> x = ext.ones(3)
    >>> double.launch(x, threads=3)
    >>> isinstance(double, kl.Kernel), x.tolist()
    (True, [2.0, 2.0, 2.0])
    """

    def __init__(self, function: Func, unchecked: bool, scope: Mapping[str, Any]) -> None:
        super().__init__(function, scope)
        self._checked = not unchecked
        for role in self._roles:
            if role.name in ("threads", "groups", "group"):
                raise SpecError(f"{self.name}: the parameter name {role.name!r} belongs to launch(); rename it")

    def launch(
        self, /, *args: Any, threads: Sizes = None, groups: Sizes = None, group: Sizes = None, **kwargs: Any
    ) -> None:
        """Queue a run on the tensors' device: exactly `threads` threads, or `groups` groups of the shape `group`.

        Each is an integer, or a tuple with one for each axis. Barriers, shared memory and subgroups need groups.
        """
        arguments = self._arguments(args, kwargs)
        if arguments is None:
            self._launch_followed(args, kwargs, Grid.of(self.name, threads, groups, group))
            return
        device: Any = arguments.device
        storages = arguments.storages
        key = (self, threads, groups, group, launching.aliasing(storages), *arguments.tokens)
        try:
            plan = device._plans.get(key)
        except TypeError:  # sizes given as a list
            plan = None
        if plan is None or not plan.guards.hold():
            plan = launching.plan(device, self._origin(arguments, Grid.of(self.name, threads, groups, group)), storages)
            sizes = (threads, groups, group)
            if all(
                type(n) is int for size in sizes if size is not None for n in (size if type(size) is tuple else [size])
            ):
                device._plans.put(key, plan)
        launching.run(device, plan, storages, arguments.numbers)

    def explain(
        self, /, *args: Any, threads: Sizes = None, groups: Sizes = None, group: Sizes = None, **kwargs: Any
    ) -> str:
        """What a launch would run. If tensors are tracked, that includes the derived kernels and their memory."""
        from ext.lang.derived import explaining, routing

        call = routing.call_of(self, self._bound(args, kwargs), Grid.of(self.name, threads, groups, group))
        return explaining.explain(call, call.device.properties, str(call.device))

    def _origin(self, arguments: Arguments, grid: Grid) -> launching.Origin:
        return launching.Origin(self.name, self._function, self._roles, self._checked, arguments.tokens, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgument(f"{self.name} is a kernel; run it with {self.name}.launch(..., threads=n)")

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


@overload
def kernel(function: Callable[..., Any] | str, /, *, unchecked: bool = False) -> Kernel: ...
@overload
def kernel(*, unchecked: bool = False) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | str | None = None, /, *, unchecked: bool = False) -> Any:
    """Make a thread kernel from a function, or from its source text.

    Annotate each parameter as `kl.In`, `kl.Out`, `kl.InOut`, a number type or `kl.Const[...]`. With `unchecked=True`,
    subscripts have no bounds checks, and one that is out of bounds is undefined behaviour.

    >>> @kl.kernel
    ... def square(x: kl.In, out: kl.Out):
    ...     i = kl.global_id()
    ...     out[i] = x[i] * x[i]
    >>> out = ext.empty(3)
    >>> square.launch(ext.arange(3.0), out, threads=3)
    >>> out.tolist()
    [0.0, 1.0, 4.0]
    """
    scope = hints.caller_locals(1)
    if function is None:
        return lambda decorated: Kernel(Func(decorated), unchecked, scope)
    return Kernel(Func(function), unchecked, scope)
