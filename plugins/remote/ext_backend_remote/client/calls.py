"""Sends ops by id. Their results are predicted on `meta`, once for each plan, so the caller need not wait."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import ext
from ext import DispatchTensor, serving
from ext.backend import Layout
from ext.errors import DeviceMismatch, ResourceLimit, Unsupported
from ext.serving import Op, Storage, layout_of, storage_of
from ext_backend_remote import values
from ext_backend_remote.client.engine import RemoteEngine
from ext_backend_remote.client.handles import Handle, new_number
from ext_backend_remote.protocol import Ask, Call, Result, Signature, encode, strided

_MAX_PLANS = 4096
_MAX_KEPT_BYTES = 4096
# Equal values of these classes are interchangeable. So are floats, except for 0.0 and -0.0.
_EXACT = frozenset({int, bool, str, type(None), ext.DType})
_ONE_TENSOR = ["tensor", 0]


class CallTemplate(NamedTuple):
    """How to send an op for any buffers of the same layouts."""

    signature: bytes
    #: The tree of the result and the layouts of its tensors; no layouts if only the server can tell.
    result: Any
    outputs: list[Layout] | None
    #: Positions among the inputs.
    written: list[int]


def shipper(op: Op) -> Callable[..., Any]:
    """The catch-all of one op."""

    def general(device: ext.Device, *args: Any) -> Any:
        found = _prepare(op, device, args)
        return _here(op, device, args) if found is None else _send(device, *found)

    def ship(device: ext.Device, *args: Any) -> Any:
        """`general`, with a quicker key for calls of dense tensors and simple values."""
        parts: list[Any] = [op]
        inputs = []
        for arg in args:
            cls = arg.__class__
            if cls is DispatchTensor and arg.device is device:
                parts.append(layout_of(arg))
                inputs.append(storage_of(arg).buffer.number)
            elif cls in _EXACT or (cls is float and arg) or arg is device:
                parts += (cls, arg)
            else:
                return general(device, *args)
        engine: Any = device.engine
        plan = engine.plans.get(key := tuple(parts))
        if plan is None:
            found = _prepare(op, device, args)
            if found is None:
                return _here(op, device, args)
            plan = _keep(engine, key, found[0])
        return _send(device, plan, inputs)

    async def ship_async(device: ext.Device, *args: Any) -> Any:
        found = _prepare(op, device, args)
        if found is None:
            result = _here(op, device, args)
            return result if result is NotImplemented else await result
        return _answer(device, await asyncio.wrap_future(_ask(device, *found)))

    return ship_async if op.is_async else ship


def _engine(device: ext.Device) -> RemoteEngine:
    return device.engine  # type: ignore[return-value]


def _is_served(op: Op, device: ext.Device) -> bool:
    return op.id.partition(".gradient[")[0] in _engine(device).ops


def _has_kernel(op: Op) -> bool:
    return (ext.KERNELS, False) in op.implementations


def _here(op: Op, device: ext.Device, args: Sequence[Any]) -> Any:
    """Run an op that cannot be sent through its kernel or its default body, whose launches and ops can be sent."""
    no_kernels = _engine(device).no_kernels
    remedy = f"install its package there, or start the server with --import {op.function.__module__}"
    if op.options.backends == ("remote",) and not op.tensors(args):
        raise Unsupported(f"{op.name} runs on the server, and {device} has no op {op.id!r}; {remedy}")
    if _has_kernel(op) and not no_kernels:
        return NotImplemented
    if op.default and not op.elementwise:
        return op.default.call(*args)
    kernels = f". Its kernel cannot be sent either: {no_kernels}" if _has_kernel(op) else ""
    raise Unsupported(f"{op.name}: {device} has no op {op.id!r}; {remedy}{kernels}")


def _prepare(op: Op, device: ext.Device, args: Sequence[Any]) -> tuple[CallTemplate, list[int]] | None:
    """The plan and the input handles of a call; None if the op must run from here."""
    if not _is_served(op, device):
        return None
    tensors: list[DispatchTensor] = []
    try:
        trees = [
            values.pack(ext.device(arg) if name == "device" and isinstance(arg, str) else arg, device, tensors)
            for name, arg in zip(op.parameters, args)
        ]
    except (values.Unsendable, ResourceLimit) as error:
        if isinstance(error, values.Unsendable) and op.default and op.id.startswith("ext."):
            return None
        raise type(error)(f"{op.name}: {error}") from None
    for tensor in tensors:
        if tensor.device is not device:
            raise DeviceMismatch(f"{op.name}: it runs on {device}, and an argument holds a tensor on {tensor.device}")
    layouts = [strided(layout_of(tensor)) for tensor in tensors]
    signature = Signature(op.id, op.parameters, trees, layouts)
    engine, key = _engine(device), (op, encode(signature))
    plan = engine.plans.get(key) or _keep(engine, key, _plan(op, device, args, signature, tensors))
    return plan, [storage_of(tensor).buffer.number for tensor in tensors]


def _keep(engine: RemoteEngine, key: Any, plan: CallTemplate) -> CallTemplate:
    if len(engine.plans) >= _MAX_PLANS:
        engine.plans.clear()
    if len(plan.signature) <= _MAX_KEPT_BYTES:
        engine.plans[key] = plan
    return plan


def _plan(
    op: Op, device: ext.Device, args: Sequence[Any], signature: Signature, tensors: list[DispatchTensor]
) -> CallTemplate:
    prediction = _predict(op, device, signature.arguments, tensors)
    if prediction is None:
        return CallTemplate(encode(signature), None, None, [])
    signature.result, outputs = prediction
    signature.outputs = [(layout.shape, layout.dtype.name) for layout in outputs]
    return CallTemplate(encode(signature), signature.result, outputs, _written(op, device, args))


def _written(op: Op, device: ext.Device, args: Sequence[Any]) -> list[int]:
    """The inputs that the op declares as `Mut`."""
    positions: list[int] = []
    tensors: list[DispatchTensor] = []
    targets = op.tensors(args) if op.writes else []
    for name, arg in zip(op.parameters, args):
        written = [tensor for path, tensor, schema in targets if schema.written and path[0] == name]
        parts = {id(part) for each in written for part in (each.parts.values() if each.kind == "quantized" else [each])}
        start = len(tensors)
        values.pack(arg, device, tensors)
        positions += [position for position in range(start, len(tensors)) if id(tensors[position]) in parts]
    return positions


def _predict(
    op: Op, device: ext.Device, trees: list[Any], tensors: list[DispatchTensor]
) -> tuple[Any, list[Layout]] | None:
    """The result's tree and layouts, if they depend only on the arguments' layouts and plain values."""
    # An op with no tensor runs for its side effects on the server, such as reading a file.
    creates = op.id.startswith("ext.") and not op.id.startswith("ext.quant.file_")
    if op.is_async or not (tensors or creates or "shapes" in op.rules):
        return None
    meta = serving.meta_with(device.properties)
    stand_ins = [DispatchTensor(meta, Storage(object()), layout_of(tensor)) for tensor in tensors]
    outputs: list[DispatchTensor] = []
    try:
        with serving.unwatched():
            result = serving.entry(op, meta)(meta, *(values.unpack(tree, meta, stand_ins) for tree in trees))
        tree = values.pack(result, meta, outputs)
    except (
        Exception
    ):  # the result depends on data, or the call is wrong, and then the server's error is the one to raise
        return None
    return (tree, [Layout.of(each.shape, each.dtype) for each in outputs]) if _only_tensors(tree) else None


def _only_tensors(tree: Any) -> bool:
    match tree:
        case None | ["tensor" | "packed", *_]:
            return True
        case ["tuple" | "list", *items] | ["struct" | "record", _, _, *items]:
            return all(map(_only_tensors, items))
        case ["dict", *items]:
            return all(map(_only_tensors, items[1::2]))
    return False


def _send(device: ext.Device, plan: CallTemplate, inputs: list[int]) -> Any:
    signature, result, layouts, written = plan
    if layouts is None:
        return _answer(device, _ask(device, plan, inputs).result())
    connection = device.engine.connection  # type: ignore[attr-defined]
    if written:
        written = [inputs[position] for position in written]
    if result == _ONE_TENSOR:
        handle = Handle(connection, new_number())
        connection.post(Call(signature, inputs, [handle.number], written))
        return DispatchTensor(device, Storage(handle), layouts[0])
    handles = [Handle(connection, new_number()) for _ in layouts]
    connection.post(Call(signature, inputs, [handle.number for handle in handles], written))
    outputs = [DispatchTensor(device, Storage(handle), layout) for handle, layout in zip(handles, layouts)]
    return values.unpack(result, device, outputs)


def _ask(device: ext.Device, plan: CallTemplate, inputs: list[int]) -> Future[Any]:
    connection = _engine(device).connection

    def own(reply: Result) -> tuple[Any, list[DispatchTensor]]:
        """Done on arrival, so that the tensors are freed even if the caller has been interrupted."""
        return reply.value, [
            DispatchTensor(device, Storage(Handle(connection, number)), Layout.of(shape, values.dtype_named(dtype)))
            for number, (shape, dtype) in reply.tensors
        ]

    return connection.request(Ask(plan.signature, inputs), own)


def _answer(device: ext.Device, outcome: Any) -> Any:
    tree, tensors = _engine(device).connection.opened(outcome)
    return values.unpack(tree, device, tensors)
