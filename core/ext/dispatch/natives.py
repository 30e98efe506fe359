"""Table entries for functions that take and return a backend's own arrays."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from ext import late
from ext.backend import shortage
from ext.backend.device import Device
from ext.dispatch import entries, trees
from ext.dispatch.generate import define
from ext.dispatch.quantized import PackedArrays, PackedTensor
from ext.dispatch.schema import RESULT, Schema
from ext.dispatch.spec import Entry, Implementation, Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dispatch.watching import tell, watchers
from ext.errors import KindMismatch, Unsupported


def unwrap(tensor: DispatchTensor, writable: bool = False) -> Any:
    """A tensor as its backend's array. The read-only form is kept with the tensor."""
    if isinstance(tensor, PackedTensor):
        parts = {name: unwrap(part, writable) for name, part in tensor.parts.items()}
        return PackedArrays(tensor.scheme, parts, tensor.shape, tensor.dtype)
    if writable:
        return tensor.device.engine.to_native(tensor._storage.buffer, tensor._layout, True)
    if tensor._native is None:
        tensor._native = tensor.device.engine.to_native(tensor._storage.buffer, tensor._layout, False)
    return tensor._native


def _finish(op: Op, device: Device, args: tuple[Any, ...], result: Any) -> Any:
    # A view of an argument must share its Storage, so that both have one version counter.
    known = {id(p._storage.buffer): p._storage for _, tensor, _ in op.tensors(args) for p in entries.parts(tensor)}

    def dense(array: Any, path: trees.Path) -> DispatchTensor:
        try:
            buffer, layout = device.engine.from_native(array)
        except TypeError as error:
            raise KindMismatch(
                f"{op.name}: its implementation for {device.backend} returned {type(array).__name__} "
                f"as {trees.show(path)}: {error}"
            ) from error
        return DispatchTensor(device, known.setdefault(id(buffer), Storage(buffer)), layout)

    def wrap(array: Any, schema: Schema, path: trees.Path) -> DispatchTensor:
        if isinstance(array, PackedArrays):
            parts = {name: dense(part, path) for name, part in array.parts.items()}
            return PackedTensor(array.scheme, parts, array.shape, array.dtype)
        return array if isinstance(array, DispatchTensor) else dense(array, path)

    return entries.checked(op, device, args, op.result.visit(result, wrap, (RESULT,), op.name, native=True))


def native_entry(op: Op, implementation: Implementation, fallback: Entry) -> Entry:
    """The entry for an implementation that was registered for one backend."""
    call, wants_engine = implementation.call, implementation.wants_engine

    def steps(device: Device, *args: Any) -> entries.Steps:
        given, copies = entries.compacted(op, args) if implementation.contiguous else (args, ())
        engine = device.engine
        with engine.context() or nullcontext():
            try:
                arrays = op.visit(given, lambda tensor, schema, path: unwrap(tensor, schema.written))
            except Unsupported:  # the backend's arrays lack a dtype
                result = NotImplemented
            else:
                arrays += [engine] * wants_engine
                try:
                    result = yield call(*arrays)
                except MemoryError as error:
                    result = yield shortage.recover(device, op.name, error, None if op.writes else call, *arrays)
            if result is not NotImplemented:
                if watchers:
                    tell("unseen")
                for original, compact in copies:
                    late.assign(original, compact)
                return _finish(op, device, args, result)
        return (yield fallback(device, *args))

    general = entries.driven(op, steps)
    one_tensor = op.result.direct and op.result.kinds and not op.result.plain
    if op.is_async or implementation.contiguous or not op.flat or not one_tensor:
        return general
    return _generated(op, implementation, fallback, general)


def _generated(op: Op, implementation: Implementation, fallback: Entry, general: Entry) -> Entry:
    """Generated code for the common case: an op of dense tensors and plain values that returns one tensor."""
    args = [f"a{position}" for position in range(len(op.schemas))]
    listed = "".join(f"{arg}, " for arg in args)
    lines, arrays, fresh = ["engine = device.engine"], [], ["layout.kind in kinds"]
    for arg, schema in zip(args, op.schemas):
        if not schema.kinds:
            arrays.append(arg)
            continue
        arrays.append(f"n{arg}")
        lines += [f"if {arg}.__class__ is T:", f"    n{arg} = {arg}._native"]
        lines += [f"    if n{arg} is None:", f"        try: n{arg} = unwrap({arg})"]
        lines += [f"        except Unsupported: return fallback(device, {listed})"]
        lines += [f"elif isinstance({arg}, T): return general(device, {listed})", f"else: n{arg} = {arg}"]
        fresh.append(f"(n{arg} is {arg} or buffer is not {arg}._storage.buffer)")
    passed = ", ".join(arrays + ["engine"] * implementation.wants_engine)
    call = [
        f"    try: result = call({passed})",
        f"    except MemoryError as error: result = recover(device, op.name, error, call, {passed})",
    ]
    lines += [
        "context = engine.context()",
        "if context is None:",
        *call,
        "else:",
        "    with context:",
        *(f"    {line}" for line in call),
        f"if result is NotImplemented: return fallback(device, {listed})",
        "if watchers: tell('unseen')",
        "try: buffer, layout = engine.from_native(result)",
        f"except TypeError: return finish(op, device, ({listed}), result)",
        f"if {' and '.join(fresh)}:",
        "    storage = new(Storage); storage.buffer = buffer; storage.version = storage.rewritten = 0",
        "    out = new(T); out.device = device; out._storage = storage; out._layout = layout",
        "    out._node = out._native = out._family = storage.kept = None",
        "    return out",
        f"return finish(op, device, ({listed}), result)",
    ]
    namespace = {
        "T": DispatchTensor,
        "Storage": Storage,
        "new": object.__new__,
        "op": op,
        "kinds": op.result.kinds,
        "call": implementation.call,
        "unwrap": unwrap,
        "watchers": watchers,
        "tell": tell,
        "finish": _finish,
        "recover": shortage.recover,
        "fallback": fallback,
        "general": general,
        "Unsupported": Unsupported,
    }
    return define(f"def entry(device, {listed})", lines, f"native entry of {op.id}", namespace)
