"""Generates the function that users call for an op: a few attribute reads, one look-up in the table, one call."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ext.backend import lookup
from ext.backend.device import Device
from ext.dispatch import levels, table, trees, watching
from ext.dispatch.generate import define
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.schema import Schema, hides_tracked
from ext.dispatch.sequences import with_tensors
from ext.dispatch.spec import Op, Parameter
from ext.dispatch.tensor import DispatchTensor
from ext.errors import DeviceMismatch, InvalidArgument, KindMismatch, NoGradient

_COMMON = (bool, int, float, complex, type(None))


def make_caller(op: Op) -> Callable[..., Any]:
    """The op's public function. Its code is generated at its first call, which keeps declaring an op cheap."""
    namespace: dict[str, Any] = {"__builtins__": __builtins__, "_ext_generate": lambda: _generate(op, caller)}
    caller: types.FunctionType = types.FunctionType((_first_async if op.is_async else _first).__code__, namespace)
    functools.update_wrapper(caller, op.function)
    caller.__ext_op__ = op  # type: ignore[attr-defined]
    return caller


def _first(*args: Any, **kwargs: Any) -> Any:
    return _ext_generate()(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


async def _first_async(*args: Any, **kwargs: Any) -> Any:
    return await _ext_generate()(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def _generate(op: Op, caller: types.FunctionType) -> Callable[..., Any]:
    namespace = caller.__globals__
    namespace.update(_ext_T=DispatchTensor, _ext_op=op, _ext_route=route, _ext_resolve=table.resolve)
    namespace.update(
        _ext_plain=op.plain.get, _ext_tracked=op.tracked.get, _ext_hides=hides_tracked, _ext_Packed=PackedTensor
    )
    namespace.update(_ext_watchers=watching.watchers, _ext_too_many=_too_many, _ext_lists=(list, tuple))
    names = ", ".join(op.parameters)
    prefix, wait = ("async ", "await ") if op.is_async else ("", "")
    general = f"return {wait}_ext_route(_ext_op, [{names}])"
    lines = [general]
    placed = op.id.startswith("ext.") and "device" in op.parameters and not op.options.backends
    simple = not op.writes and all(schema.direct or _is_list(schema) for schema in op.schemas)
    if simple and (placed or any(schema.all_kinds() for schema in op.schemas)):
        lines = ["_ext_device = None", "_ext_row = _ext_plain"]
        for position, (name, schema) in enumerate(zip(op.parameters, op.schemas)):
            if not schema.kinds and not schema.items:
                tracked = f"{name}.__class__ is _ext_T and {name}._node is not None"
                lines += [f"if {f'_ext_hides({name})' if schema.opaque else tracked}: {general}"]
                continue
            own, value = (schema.items, "_ext_item") if schema.items else (schema, name)
            namespace[f"_ext_kinds{position}"] = own.kinds
            namespace[f"_ext_others{position}"] = {cls for cls in _COMMON if issubclass(cls, own.plain)}
            packed = f" or {value}.__class__ is _ext_Packed" * ("quantized" in own.kinds)
            tests = [
                f"if {value}.__class__ is _ext_T and {value}._layout.kind in _ext_kinds{position}{packed}:",
                f"    if _ext_device is None: _ext_device = {value}.device",
                f"    elif {value}.device is not _ext_device: {general}",
                f"    if {value}._node is not None: _ext_row = _ext_tracked",
                f"elif {value}.__class__ not in _ext_others{position}: {general}",
            ]
            if schema.items:
                lines += [f"if {name}.__class__ not in _ext_lists: {general}", f"for {value} in {name}:"]
            lines += [f"    {line}" for line in tests] if schema.items else tests
        if placed:
            namespace["_ext_open"] = lookup.device
            lines += ["if _ext_device is None: _ext_device = device = _ext_open(device)"]
        lines += [
            f"if _ext_device is None or _ext_watchers: {general}",
            "_ext_entry = _ext_row(_ext_device.row)",
            "if _ext_entry is None:",
            "    _ext_entry = _ext_resolve(_ext_op, _ext_device.row, _ext_row is _ext_tracked)",
            f"return {wait}_ext_entry(_ext_device, {names})",
        ]
    parameters = op.signature.parameters.values()
    listed = [Parameter(p.name, p.kind) for p in parameters]
    kinds = {p.kind for p in parameters}
    if Parameter.KEYWORD_ONLY in kinds and Parameter.VAR_POSITIONAL not in kinds:
        listed.append(Parameter("_ext_extra", Parameter.VAR_POSITIONAL))
        lines.insert(0, "if _ext_extra: _ext_too_many(_ext_op, _ext_extra)")
    bare = inspect.Signature(sorted(listed, key=lambda p: p.kind))
    code = define(f"{prefix}def caller{bare}", lines, f"caller of {op.id}", namespace).__code__
    optional = [p for p in parameters if p.default is not Parameter.empty]
    caller.__defaults__ = tuple(p.default for p in optional if p.kind is not Parameter.KEYWORD_ONLY)
    caller.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is Parameter.KEYWORD_ONLY}
    caller.__code__ = code.replace(co_name=caller.__name__, co_qualname=op.name)
    return caller


def _is_list(schema: Schema) -> bool:
    """Whether a value can only hold tensors as the items of one list or tuple."""
    items = schema.items
    return bool(items and items.direct and items.kinds and not (schema.structs or schema.tuples or schema.values))


def _too_many(op: Op, extra: tuple[Any, ...]) -> NoReturn:
    named = [f"{p.name}=" for p in op.signature.parameters.values() if p.kind is Parameter.KEYWORD_ONLY]
    count = sum(p.kind < Parameter.VAR_POSITIONAL for p in op.signature.parameters.values())
    raise KindMismatch(
        f"{op.name}: got {count + len(extra)} positional arguments, and takes {count}; pass {', '.join(named)} by name"
    )


def route(op: Op, args: list[Any]) -> Any:
    """The slow path: it walks nested arguments, and raises a precise error for bad ones."""
    if op.elementwise and (tile := op.elementwise.on_tiles(args)) is not NotImplemented:
        return tile
    try:
        tensors = op.tensors(args)
    except KindMismatch:
        if not op.id.startswith("ext."):
            raise
        tensors = None
    if tensors is None:
        tensors = op.tensors(args := with_tensors(op, args, DispatchTensor))
    if not tensors:
        device = _device_without_tensors(op, args)
        return table.call(op, device, False, args)
    lead, first, _ = next((found for found in tensors if found[1].kind == "float"), tensors[0])
    tracked = False
    for path, tensor, _ in tensors:
        if tensor.device is not first.device:
            level = levels.innermost(found[1] for found in tensors)
            if level and all(found[1].device.root is first.device.root for found in tensors):
                return route(op, levels.entered(op, level, args))
            closed = " (one of them has been closed)" * (tensor.device.name == first.device.name)
            raise DeviceMismatch(
                f"{op.name}: {trees.show(lead)} is on {first.device} and {trees.show(path)} is on {tensor.device}"
                f"{closed}; move one with ext.asarray(..., device=)"
            )
        tracked |= tensor._node is not None
    if op.writes:
        _begin_writes(op, tensors)
    return table.call(op, first.device, tracked, args)


def _begin_writes(op: Op, tensors: Sequence[tuple[trees.Path, DispatchTensor, Any]]) -> None:
    for path, tensor, schema in tensors:
        if tensor.tracked and (schema.written or "float" not in op.result.all_kinds()):
            raise NoGradient(
                f"{op.name}: {trees.show(path)} is tracked, and a write in place has no gradient; "
                "pass it through .detach(), or use an op that returns a new tensor"
            )
        if schema.written and tensor._layout.overlaps_itself:
            raise InvalidArgument(f"{op.name}: {trees.show(path)} is a broadcast view, and cannot be written; copy it")
    for _, tensor, schema in tensors:
        if schema.written:
            tensor._storage.version += 1


def _device_without_tensors(op: Op, args: list[Any]) -> Device:
    listed = op.options.backends
    position = op.parameters.index("device") if "device" in op.parameters else None
    if position is None and any(schema.all_kinds() for schema in op.schemas):
        raise KindMismatch(f"{op.name}: no argument holds a tensor, so nothing says where it runs; pass at least one")
    asked = None if position is None else args[position]
    device = lookup.device(listed[0] if asked is None and len(listed) == 1 else asked)
    if position is not None:
        args[position] = device
    return device
