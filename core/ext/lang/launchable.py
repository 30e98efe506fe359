"""The base of thread kernels and block kernels."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ext.errors import InvalidArgument, KindMismatch, SpecError
from ext.lang import launching
from ext.lang.frontend.functions import Func
from ext.lang.launching import Grid
from ext.lang.parameters import Arguments, Followed, roles_of


class Launchable:
    """A function, and its parameters' roles."""

    def __init__(self, function: Func, scope: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function.function)  # type: ignore[arg-type]
        self.name = function.name
        self._function = function
        self._roles = roles_of(function, scope)
        if not any(role.access or role.items or role.structs for role in self._roles):
            raise SpecError(f"{self.name}: it takes no tensor, so it could do nothing; add a kl.Out parameter")

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """One argument for each parameter."""
        if not kwargs and len(args) == len(self._roles):
            return args
        try:
            bound = self._function.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgument(f"{self.name}.launch: {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """The flattened arguments; None if a tensor is tracked, or inside a transform."""
        arguments = Arguments(self.name)
        try:
            arguments.add(self._roles, self._bound(args, kwargs) if kwargs or len(args) != len(self._roles) else args)
        except Followed:
            return None
        if arguments.device is None:
            raise KindMismatch(f"{self.name}: no argument is a tensor, so its device is unknown")
        return arguments

    def _launch_followed(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Grid | None = None) -> None:
        from ext.lang.derived import routing  # importing `ext.lang` does not load the derivatives

        routing.run(routing.call_of(self, self._bound(args, kwargs), grid))

    def _origin(self, arguments: Arguments, grid: Grid) -> launching.Origin:
        raise NotImplementedError
