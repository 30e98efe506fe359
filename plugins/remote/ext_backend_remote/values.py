"""Arguments and results as trees of MessagePack values. A list is a tag and its parts; anything else is itself.

Unpacking imports nothing, and makes no instance of a class unless that is a struct, a named tuple or an enum.
"""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import attrs
import numpy as np

import ext
from ext import DispatchTensor, serving
from ext.errors import ExtError, InvalidArgument, KindMismatch, ResourceLimit

MAX_NESTING = 32

_ATOMS = (type(None), bool, float, str, bytes)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Unsendable(KindMismatch):
    """A value that the protocol has no form for."""


def dtype_named(name: object) -> ext.DType:
    """The dtype with this name."""
    found = vars(ext).get(name) if isinstance(name, str) else None
    if not isinstance(found, ext.DType):
        raise InvalidArgument(f"{name!r:.40} is not a dtype")
    return found


def loaded_class(module: str, name: str) -> type | None:
    """A class of a module that is already imported."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _too_deep() -> ResourceLimit:
    return ResourceLimit(f"a value that travels may nest at most {MAX_NESTING} deep")


def pack(value: Any, device: ext.Device, tensors: list[DispatchTensor], depth: int = 0) -> Any:
    """The tree of a value in a call on `device`. Its dense tensors are appended to `tensors`."""
    cls = value.__class__
    if cls is str and not value.isascii() and _SURROGATE.search(value):  # MessagePack's strings are strict UTF-8
        return ["str", value.encode("utf-8", "surrogatepass")]
    if cls in _ATOMS:
        return value
    if cls is int:
        return value if -(1 << 63) <= value < 1 << 64 else ["int", hex(value)]
    if cls is DispatchTensor:
        tensors.append(value)
        return ["tensor", len(tensors) - 1]
    if depth >= MAX_NESTING:
        raise _too_deep()

    def each(items: Any) -> list[Any]:
        return [pack(item, device, tensors, depth + 1) for item in items]

    if cls is tuple or cls is list:
        return [cls.__name__, *each(value)]
    if cls is ext.DType:
        return ["dtype", value.name]
    if value is device:
        return ["device"]
    if getattr(cls, "__ext_local__", False):
        return None
    if cls is complex:
        return ["complex", value.real, value.imag]
    if cls is range or cls is slice:
        return [cls.__name__, *each((value.start, value.stop, value.step))]
    if value is ...:
        return ["..."]
    if cls is serving.PackedTensor:
        return ["packed", *each((value.scheme, value.parts, value.shape, value.dtype))]
    if serving.is_struct(cls):
        return ["struct", cls.__module__, cls.__qualname__, *each([attrs.asdict(value, recurse=False)])]
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return ["record", cls.__module__, cls.__qualname__, *each(value)]
    if isinstance(value, enum.Enum):
        return ["enum", cls.__module__, cls.__qualname__, value.name]
    if isinstance(value, Mapping):
        return ["dict", *each(part for pair in value.items() for part in pair)]
    if cls is set or cls is frozenset:
        return [cls.__name__, *each(value)]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return ["dtype", np.dtype(value).name]
    if (cls is np.ndarray or isinstance(value, np.generic)) and isinstance(vars(ext).get(value.dtype.name), ext.DType):
        data = value.astype(value.dtype.newbyteorder("=")).tobytes()
        return ["array", value.dtype.name, data, *([list(value.shape)] if cls is np.ndarray else [])]
    if cls is ext.quant.Scheme:
        return ["scheme", value.name, value.block, value.bits]
    raise Unsendable(
        f"a {cls.__name__} cannot travel to or from a remote device; use tensors, structs, containers and plain values"
    )


def unpack(tree: Any, device: ext.Device, tensors: Sequence[DispatchTensor]) -> Any:
    """The value of a tree from the other side, whose tensors are these."""
    try:
        return _unpack(tree, device, tensors, 0)
    except ExtError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise InvalidArgument(f"a value is malformed: {error}") from None


def _unpack(tree: Any, device: ext.Device, tensors: Sequence[DispatchTensor], depth: int) -> Any:
    if tree.__class__ is int or tree.__class__ in _ATOMS:
        return tree
    if depth > MAX_NESTING:
        raise _too_deep()

    def each(items: Sequence[Any]) -> list[Any]:
        return [_unpack(item, device, tensors, depth + 1) for item in items]

    match tree:
        case ["tensor", int(position)] if position >= 0:
            return tensors[position]
        case ["tuple", *items]:
            return tuple(each(items))
        case ["list", *items]:
            return each(items)
        case ["dtype", name]:
            return dtype_named(name)
        case ["device"]:
            return device
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["str", bytes(data)]:
            return data.decode("utf-8", "surrogatepass")
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["range", *bounds]:
            return range(*each(bounds))
        case ["slice", *bounds]:
            return slice(*each(bounds))
        case ["..."]:
            return ...
        case ["dict", *items]:
            parts = each(items)
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case ["set", *items]:
            return set(each(items))
        case ["frozenset", *items]:
            return frozenset(each(items))
        case ["path", str(path)]:
            return Path(path)
        case ["array", name, bytes(data)]:
            return np.frombuffer(data, dtype_named(name).dtype).reshape(())[()]
        case ["array", name, bytes(data), list(shape)]:
            return np.frombuffer(data, dtype_named(name).dtype).reshape(shape).copy()
        case ["scheme", str(name), int() | str() as block, int(bits)]:
            return ext.quant.Scheme(name, block, bits)
        case ["packed", *fields]:
            return _packed(*each(fields))
        case ["struct" | "record" | "enum" as kind, str(module), str(name), *fields]:
            return _instance(kind, module, name, each(fields))
    raise InvalidArgument(f"a value is malformed: it starts with {tree[:1] if isinstance(tree, list) else '?'!r:.40}")


def _packed(scheme: Any, parts: Any, shape: Any, dtype: Any) -> DispatchTensor:
    sound = (
        isinstance(scheme, ext.quant.Scheme)
        and isinstance(dtype, ext.DType)
        and all(part.__class__ is DispatchTensor for part in parts.values())
        and all(extent.__class__ is int and extent >= 0 for extent in shape)
    )
    if not sound:
        raise InvalidArgument("a quantized tensor is malformed")
    return serving.PackedTensor(scheme, parts, tuple(shape), dtype)


def _instance(kind: str, module: str, name: str, fields: list[Any]) -> Any:
    cls: Any = loaded_class(module, name)
    if cls is None:
        raise KindMismatch(f"the class {module}.{name} is unknown here; declare it in a module that both sides import")
    if kind == "enum" and issubclass(cls, enum.Enum):
        return cls[fields[0]]
    if kind == "record" and issubclass(cls, tuple) and len(fields) == len(cls._fields):
        return tuple.__new__(cls, fields)
    if kind == "struct" and serving.is_struct(cls) and list(fields[0]) == list(attrs.fields_dict(cls)):
        record = object.__new__(cls)  # its converters have run on the other side
        for field, value in fields[0].items():
            object.__setattr__(record, field, value)
        attrs.validate(record)
        return record
    raise KindMismatch(f"{module}.{name} is not the same {kind} on both sides")
