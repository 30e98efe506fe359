"""A call as a `torch.library` operator takes it: flat lists of tensors and numbers, and their structure (a form).

`torch.compile` traces `flatten` and `assembled`, so those use only simple Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from ext import dtypes
from ext.dispatch import declare, quantized
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.schema import Schema
from ext.dispatch.spec import Op
from ext.dtypes import DType
from ext.errors import InvalidArgument, KindMismatch, Unsupported

#: Nested tuples of literals, each of which starts with a tag.
Form: TypeAlias = tuple[Any, ...]


class Callee:
    """An op, and what is known of its arguments before any call."""

    def __init__(self, caller: Callable[..., Any]) -> None:
        self.caller = caller
        self.op: Op = declare.op_of(caller)
        if self.op.is_async:
            raise Unsupported(f"{self.op.name} is async, which other libraries cannot call")
        pending = [
            cls for schema in (*self.op.schemas, self.op.result) for each in schema.reachable() for cls in each.structs
        ]
        self.structs: dict[str, type] = {}
        while pending:
            cls = pending.pop()
            self.structs[f"{cls.__module__}.{cls.__qualname__}"] = cls
            pending += cls.__subclasses__()

    def build(self, form: Form, sources: Mapping[str, Iterator[Any]], held: Callable[[Any], Any] = lambda q: q) -> Any:
        """The value that a form describes. A tag among `sources` takes the next of that source's values."""
        tag, *rest = form
        if tag in sources:
            return next(sources[tag])
        if tag in ("value", "dtype"):
            return rest[0] if tag == "value" else dtypes.as_dtype(rest[0])
        if tag == "quantized":
            if rest[0] not in quantized.LIVE:
                raise InvalidArgument(f"{self.op.name}: a quantized argument no longer exists; keep a reference to it")
            return held(quantized.LIVE[rest[0]])
        if tag in ("tuple", "list"):
            return {"tuple": tuple, "list": list}[tag](self.build(item, sources, held) for item in rest)
        fields = {name: self.build(item, sources, held) for name, item in rest}
        if tag == "dict":
            return fields
        if tag not in self.structs:
            raise KindMismatch(f"{self.op.name} takes no {tag}; define a struct before the op is wrapped")
        made: Any = object.__new__(self.structs[tag])  # its validators have run already
        for name, value in fields.items():
            object.__setattr__(made, name, value)
        return made


def flatten(value: Any, tag: str, lists: dict[str, list[Any]]) -> Form:
    """The form of a value, whose tensors go to the list of `tag`."""
    if isinstance(value, torch.Tensor):
        lists[tag].append(value)
        return (tag,)
    if value is None or isinstance(value, (bool, str)):
        return ("value", value)
    if isinstance(value, (int, torch.SymInt)):
        lists["int"].append(value)
        return ("int",)
    if isinstance(value, (float, torch.SymFloat)):
        lists["float"].append(value)
        return ("float",)
    if isinstance(value, (list, tuple)):
        return ("list" if isinstance(value, list) else "tuple", *[flatten(item, tag, lists) for item in value])
    if isinstance(value, dict):
        return ("dict", *[(name, flatten(item, tag, lists)) for name, item in value.items()])
    if isinstance(value, (DType, torch.dtype)):
        return ("dtype", value.name if isinstance(value, DType) else str(value)[6:])
    if isinstance(value, PackedTensor):
        lists["quantized"].append(value)
        return ("quantized", value.handle)
    cls = type(value)
    if hasattr(cls, "__ext_fields__"):
        fields = [(name, flatten(getattr(value, name), tag, lists)) for name in cls.__ext_fields__]
        return (cls.__module__ + "." + cls.__qualname__, *fields)
    lists["other"].append(value)
    return ("other",)


def assembled(plan: Any, tensors: list[torch.Tensor]) -> Any:
    """A traced call's result, from the front of a list."""
    if plan == "tensor" or (plan == "any" and len(tensors) == 1):
        return tensors.pop(0)
    if isinstance(plan, str):
        return tuple(tensors) if plan != "none" else None
    cls, names, plans = plan
    items = [assembled(each, tensors) for each in plans]
    return tuple(items) if cls is tuple else cls(**dict(zip(names, items)))


def plan_of(schema: Schema, outermost: bool = True) -> Any:
    """How `assembled` builds a result; None if the op's declaration does not fix its structure."""
    options = [bool(each) for each in (schema.kinds, schema.items, schema.values, *schema.tuples, *schema.structs)]
    if schema.plain or schema.kinds == {"quantized"}:
        return "none" if outermost and not any(options) and schema.plain == (type(None),) else None
    if schema.items and outermost and plan_of(schema.items, False) == "tensor":
        return "any" if schema.kinds else "tuple"
    if sum(options) != 1 or schema.items or schema.values:
        return None
    if schema.kinds:
        return "tensor"
    cls = schema.structs[0] if schema.structs else tuple
    inner = schema._fields_of(cls) if schema.structs else dict(enumerate(next(iter(schema.tuples.values()))))
    plans = [plan_of(each, False) for each in inner.values()]
    return None if None in plans else (cls, tuple(inner), plans)
