"""A launch in flattened form, so that it can be repeated on other tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch.tensor import DispatchTensor
from ext.lang import launching
from ext.lang.launching import Origin
from ext.lang.parameters import Arguments, Role, with_roles
from ext.lang.specialise import Request


class TrackedArguments(Arguments):
    """Flattened arguments that may be tracked, or inside a transform.

    It holds the tensors instead of their storages.
    """

    __slots__ = ("tensors",)

    def __init__(self, subject: str) -> None:
        super().__init__(subject)
        self.tensors: list[DispatchTensor] = []

    def add(self, roles: Sequence[Role], args: Sequence[Any]) -> None:
        for role, arg in zip(roles, args):
            if arg.__class__ is not DispatchTensor or not role.access:
                super().add((role,), (arg,))
                continue
            if arg.device.root is not self.device:
                self._place(role, arg.device.root)
            self.tokens.append(arg._layout)
            self.tensors.append(arg)


class KernelCall(NamedTuple):
    """A launch. Its tensors are identified by position."""

    origin: Origin
    tensors: Sequence[DispatchTensor]
    numbers: Sequence[Any]

    @property
    def device(self) -> Device:
        """The device of its tensors."""
        return self.tensors[0].device

    @property
    def key(self) -> tuple[Any, ...]:
        """Everything that decides which code runs, and on what grid."""
        origin = self.origin
        integers = [number for number in self.numbers if number.__class__ is not float] if origin.blocks else ()
        return origin.function, origin.blocks and origin.blocks.schedule, origin.grid, *origin.tokens, *integers

    def roles(self) -> list[Role]:
        """The role of each tensor."""
        return [role for role, token in with_roles(self.origin.roles, self.origin.tokens) if token.__class__ is Layout]

    def written(self) -> list[int]:
        """The tensors that it may write."""
        return [k for k, role in enumerate(self.roles()) if role.access != "in"]

    def on(self, tensors: Sequence[DispatchTensor]) -> KernelCall:
        """The same launch on other tensors."""
        given = iter(tensors)
        tokens = [next(given)._layout if token.__class__ is Layout else token for token in self.origin.tokens]
        return KernelCall(self.origin._replace(tokens=tokens), tensors, self.numbers)

    def request(self) -> tuple[Request, list[int]]:
        """See `launching.request_for`."""
        storages = [tensor._storage for tensor in self.tensors]
        return launching.request_for(self.origin, launching.aliasing(storages) or range(len(storages)))

    def submit(self) -> None:
        """Launch it. Its tensors must be untracked, and on a real device."""
        device, storages = self.device, [tensor._storage for tensor in self.tensors]
        key = ("call", launching.aliasing(storages), *self.key)
        plan = device._plans.get(key)
        if plan is None or not plan.guards.hold():
            plan = device._plans.put(key, launching.plan(device, self.origin, storages))
        launching.run(device, plan, storages, self.numbers)
