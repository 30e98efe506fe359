"""Table entries for functions that take ext tensors, and the checks on every result."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

from ext import late
from ext.backend import shortage
from ext.backend.device import Device
from ext.dispatch import trees
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.schema import RESULT, Schema
from ext.dispatch.spec import Entry, Implementation, Op
from ext.dispatch.tensor import DispatchTensor
from ext.errors import DeviceMismatch, DTypeError, ExtError, InvalidArgument, KindMismatch, attributed

_BAD_ARGUMENTS = (DTypeError, InvalidArgument, KindMismatch)

# One generator serves both plain and async ops. It yields each result, and is sent its awaited value.
Steps: TypeAlias = Generator[Any, Any, Any]


def driven(op: Op, steps: Callable[..., Steps]) -> Entry:
    """The entry that runs `steps`: a function, or a coroutine function for an async op."""

    def plain(*args: Any) -> Any:
        running, value = steps(*args), None
        try:
            while True:
                value = running.send(value)
        except StopIteration as stop:
            return stop.value

    async def awaiting(*args: Any) -> Any:
        running, value = steps(*args), None
        try:
            while True:
                value = running.send(value)
                if inspect.isawaitable(value):
                    value = await value
        except StopIteration as stop:
            return stop.value
        finally:
            running.close()

    return awaiting if op.is_async else plain


def tensor_entry(op: Op, implementation: Implementation, fallback: Entry, with_device: bool = False) -> Entry:
    """The entry for a `KERNELS` implementation, a default body, a catch-all or a tracked implementation."""
    call, wants_engine = implementation.call, implementation.wants_engine

    def steps(device: Device, *args: Any) -> Steps:
        given, copies = compacted(op, args) if implementation.contiguous else (args, ())
        try:
            result = yield call(*[device] * with_device, *given, *[device.engine] * wants_engine)
        except MemoryError as error:
            shortage.recover(device, op.name, error, None)
        except _BAD_ARGUMENTS as error:
            _attribute(error, op)
            raise
        if result is NotImplemented:
            return (yield fallback(device, *args))
        for original, compact in copies:
            late.assign(original, compact)
        return checked(op, device, args, result)

    if op.is_async or with_device or wants_engine or implementation.contiguous or not op.flat:
        return driven(op, steps)
    kinds, views = op.result.kinds, op.options.views

    def quick(device: Device, *args: Any) -> Any:
        try:
            result = call(*args)
        except MemoryError as error:
            shortage.recover(device, op.name, error, None)
        except _BAD_ARGUMENTS as error:
            _attribute(error, op)
            raise
        if result.__class__ is DispatchTensor and result.device is device and result._layout.kind in kinds:
            storage = result._storage
            for arg in args:
                if isinstance(arg, DispatchTensor) and (
                    arg._storage is storage or (arg.__class__ is PackedTensor and storage in arg.storages)
                ):
                    break
            else:
                return result
            if views:
                return result
        return fallback(device, *args) if result is NotImplemented else checked(op, device, args, result)

    return quick


def _attribute(error: ExtError, op: Op) -> None:
    """Name an error after the outermost public built-in op that it passes through."""
    home, _, name = op.id.rpartition(".")
    modules = (sys.modules.get(each) for each in (home, "ext.linalg"))  # which exports `ext.outer`
    if home.partition(".")[0] == "ext" and any(name in getattr(module, "__all__", ()) for module in modules):
        attributed(error, name)


def compacted(op: Op, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[tuple[DispatchTensor, DispatchTensor]]]:
    """The arguments made contiguous, and the (original, copy) pairs that must be written back."""
    copies = []

    def compact(tensor: DispatchTensor, schema: Schema, path: trees.Path) -> DispatchTensor:
        if tensor._layout.contiguous:
            return tensor
        copy: DispatchTensor = late.copy(tensor)
        if schema.written:
            copies.append((tensor, copy))
        return copy

    return op.visit(args, compact), copies


def parts(tensor: DispatchTensor) -> tuple[DispatchTensor, ...]:
    """The dense tensors that hold a tensor's data."""
    return tuple(tensor.parts.values()) if tensor.kind == "quantized" else (tensor,)


def checked(op: Op, device: Device, args: Sequence[Any], result: Any) -> Any:
    """Check that a result has the declared structure and the call's device. Only a view op's may alias its inputs."""
    taken = {part._storage.identity for _, tensor, _ in op.tensors(args) for part in parts(tensor)}

    def own(tensor: DispatchTensor, schema: Schema, path: trees.Path) -> DispatchTensor:
        if device.level and tensor.device.root is device.root:
            tensor = device.level.enter(tensor)
        if tensor.device is not device:
            raise DeviceMismatch(
                f"{op.name}: it was called on {device} and {trees.show(path)} is on {tensor.device}; "
                "allocate with device=x.device"
            )
        if op.options.views or tensor.kind == "quantized":
            return tensor
        if tensor._storage.identity in taken:
            tensor = late.copy(tensor)
        taken.add(tensor._storage.identity)
        return tensor

    return op.result.visit(result, own, (RESULT,), op.name)
