"""The table of lowerings.

A lowering takes a `CallInfo`, then all the op's arguments in the order of its schema, with our tensors and dtypes. It
returns tensors of the right shapes in any layout, which may share memory, and which are then cast to the right dtypes.
It writes to no argument, and is not called if every result is empty.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload

from ext.aten.values import Value
from ext.backend.device import Device
from ext.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])
Kinds = Literal["float", "real", "number", "any"]


class CallInfo(NamedTuple):
    """What PyTorch has worked out about one call."""

    #: None for a result that is no tensor.
    results: tuple[Value | None, ...]
    device: Device
    names: tuple[str, ...] = ()
    #: The dtype in which a comparison is made.
    common: DType | None = None
    #: See `rewrites.PAIRED`.
    paired: bool = False
    #: Which results are read. The others may be None.
    wanted: tuple[bool, ...] = ()
    #: A random key, for a lowering that draws.
    key: Any = None

    def result(self, position: int) -> Value:
        """One that is a tensor."""
        found = self.results[position]
        assert found
        return found

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first result."""
        return self.result(0).shape

    @property
    def dtype(self) -> DType:
        """That of the first result."""
        return self.result(0).dtype


class OpLowering(NamedTuple):
    """`when` gets the same arguments, with a `Value` for each tensor, and says if the function is right for them.

    `kinds` limits their dtypes. "real" leaves out complex numbers and 8-bit floats, and "number" only the latter.
    "float" is "real" with a first argument that is a tensor of floats, and not empty.
    """

    function: Callable[..., Any]
    when: Callable[..., Any] | None = None
    kinds: Kinds = "real"
    compares: bool = False
    draws: bool = False

    def takes(self, call: CallInfo, args: Sequence[Any], values: Sequence[Value]) -> bool:
        """Whether it serves a call, whose tensors are `values`."""
        if self.kinds != "any" and any(each.dtype.is_float and each.dtype.bits == 8 for each in values):
            return False
        if self.kinds in ("float", "real") and any(each.dtype.is_complex for each in values):
            return False
        if self.kinds == "float" and not (args[0].dtype.is_float and args[0].size):
            return False
        return self.when is None or bool(self.when(call, *args))


_LOWERINGS: dict[Any, OpLowering] = {}


def lowering_of(op: Any) -> OpLowering | None:
    """The lowering of an op, or of a function in `rewrites`."""
    return _LOWERINGS.get(op) or (_LOWERINGS.get(op.name()) if isinstance(op, OpOverload) else None)


def _overload(name: str) -> Any:
    """Another library's op is known by its name, because that library may not be imported yet."""
    namespace, _, rest = name.rpartition("::")
    if namespace not in ("", "prims"):
        return name
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")


def lowers(targets: str | Callable[..., Any], **options: Any) -> Callable[[F], F]:
    """Register a lowering for ops, named as in "add.Tensor neg prims::neg", or for a function in `rewrites`."""

    def register(function: F) -> F:
        for target in map(_overload, targets.split()) if isinstance(targets, str) else [targets]:
            _LOWERINGS[target] = OpLowering(function, **options)
        return function

    return register
