"""Parses an annotation into where a value may hold tensors, and of which kinds."""

from __future__ import annotations

import numbers
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeAlias

import numpy as np

from ext.backend.device import Device
from ext.dispatch import structs, trees
from ext.dispatch.tensor import WRITTEN, DispatchTensor, Kinds
from ext.dispatch.trees import Path
from ext.dtypes import DType
from ext.errors import KindMismatch
from ext.suggestions import not_a_tensor

ALL_KINDS = frozenset({"float", "int", "bool", "quantized"})
_NUMBERS: dict[type, tuple[type, ...]] = {
    bool: (bool, np.bool_),
    int: (numbers.Integral, np.bool_),
    float: (numbers.Real, np.bool_),
    complex: (numbers.Complex, np.bool_),
}

_CLOSED = (int, float, complex, str, bytes, range, slice, type(None), np.ndarray, np.generic, DType, Device)

#: The start of every path into a result. No parameter can have this name.
RESULT = "the result"

Visitor: TypeAlias = "Callable[[Any, Schema, Path], Any]"


def hides_tracked(value: Any) -> bool:
    """Whether a value is, or has in its containers, a tracked tensor."""
    return not isinstance(value, _CLOSED) and trees.holds(
        value, lambda item: isinstance(item, DispatchTensor) and item.tracked
    )


class Schema:
    """The types that are allowed at one position of a value."""

    def __init__(self) -> None:
        self.kinds: frozenset[str] = frozenset()
        self.written = False
        self.plain: tuple[type, ...] = ()
        #: The annotation leaves open what the value holds, so tensors may hide in it.
        self.opaque = False
        self.structs: tuple[type, ...] = ()
        self.tuples: dict[int, list[Schema]] = {}  # by length
        self.items: Schema | None = None  # of a list, or a tuple of any length
        self.values: Schema | None = None  # of a dict
        self._fields: dict[type, dict[str, Schema]] = {}
        self._context: tuple[Mapping[str, Any], dict[Any, Any]] = ({}, {})

    @classmethod
    def of(cls, annotation: Any, nearby: Mapping[str, Any]) -> Schema:
        """The schema of an evaluated annotation. `nearby` resolves names in structs that refer to each other."""
        schema = cls()
        schema._context = (nearby, {})
        schema._add(annotation, written=False, aliases=())
        return schema

    @property
    def direct(self) -> bool:
        """Whether a tensor can only be the value itself, never inside it."""
        return not (self.structs or self.tuples or self.items or self.values)

    def reachable(self) -> list[Schema]:
        """This schema, and those of all positions inside it."""
        found = {self: None}
        pending = [self]
        while pending:
            schema = pending.pop()
            inner = [
                schema.items,
                schema.values,
                *(item for items in schema.tuples.values() for item in items),
            ]
            inner += [field for cls in schema.structs for field in schema._fields_of(cls).values()]
            fresh = [child for child in inner if child and child not in found]
            found |= dict.fromkeys(fresh)
            pending += fresh
        return list(found)

    def all_kinds(self) -> frozenset[str]:
        """The kinds of tensor that may appear anywhere in the value."""
        return frozenset().union(*(schema.kinds for schema in self.reachable()))

    def may_hold_floats(self) -> bool:
        """Whether a float tensor may appear anywhere in the value, declared or not."""
        return any("float" in schema.kinds or schema.opaque for schema in self.reachable())

    def visit(self, value: Any, visitor: Visitor, path: Path, subject: str, native: bool = False) -> Any:
        """Check a value, and return it with each tensor replaced by what `visitor` makes of it.

        With `native`, what stands in a tensor's place may be anything, and is the visitor's to check.
        """
        if isinstance(value, DispatchTensor) and value.kind in self.kinds:
            return visitor(value, self, path)
        if self.direct and not self.kinds and not (isinstance(value, DispatchTensor) and value.tracked):
            # A result keeps whatever tracking it has, but an argument's would be lost on the way in.
            if not (self.opaque and path[0] != RESULT and hides_tracked(value)):
                return value
            raise KindMismatch(f"{subject}: {trees.show(path)} {self.complaint(value)}")
        inner = self._inner(value)
        if inner is not None:
            changes = {}
            for (step, child), schema in zip(trees.children(value), inner):
                new = schema.visit(child, visitor, (*path, step), subject, native)
                if new is not child:
                    changes[step] = new
            return trees.rebuilt(value, changes)
        if not isinstance(value, DispatchTensor):
            if isinstance(value, self.plain):
                return value
            if native and self.kinds:
                return visitor(value, self, path)
        raise KindMismatch(f"{subject}: {trees.show(path)} {self.complaint(value)}")

    def complaint(self, value: Any) -> str:
        """Why `value` does not fit, and the remedy."""
        if self.direct and not self.kinds:
            return "holds a tracked tensor where none is declared; annotate it with ext.FloatTensor, or detach it"
        options = [f"a tensor of kind {' or '.join(sorted(self.kinds))}"] if self.kinds else []
        options += [cls.__name__ for cls in self.structs] + [f"a tuple of {length}" for length in self.tuples]
        options += ["a list or tuple"] * bool(self.items) + ["a dict"] * bool(self.values)
        options += ["a number"] * (np.bool_ in self.plain) + ["None"] * (type(None) in self.plain)
        if isinstance(value, DispatchTensor):
            remedy = "ext.quant.dequantize" if value.kind == "quantized" else "ext.astype"
            got = f"a tensor of kind {value.kind} ({value.dtype})" + f"; convert it with {remedy}" * bool(self.kinds)
        else:
            got = not_a_tensor(value) if self.kinds and value is not None else type(value).__name__
        return f"must be {', or '.join(options)}, got {got}"

    def _inner(self, value: Any) -> Iterable[Schema] | None:
        if isinstance(value, self.structs):
            return self._fields_of(type(value)).values()
        if isinstance(value, list | tuple):
            return self.tuples.get(len(value)) or ([self.items] * len(value) if self.items else None)
        return [self.values] * len(value) if self.values and isinstance(value, Mapping) else None

    def _fields_of(self, cls: type) -> dict[str, Schema]:
        if cls not in self._fields:
            nearby, shared = self._context
            if (cls, self.written) not in shared:
                annotations = structs.field_types(cls, nearby)
                fields = {name: self._child(None, hint, self.written, ()) for name, hint in annotations.items()}
                shared[cls, self.written] = fields
            self._fields[cls] = shared[cls, self.written]
        return self._fields[cls]

    def _child(self, child: Schema | None, annotation: Any, written: bool, aliases: tuple[Any, ...]) -> Schema:
        child = child or Schema()
        child._context = self._context
        child._add(annotation, written, aliases)
        return child

    def _add(self, annotation: Any, written: bool, aliases: tuple[Any, ...]) -> None:
        origin, args = typing.get_origin(annotation), typing.get_args(annotation)
        cls = origin or annotation
        if origin is Annotated:
            written |= any(isinstance(mark, str) and mark == WRITTEN for mark in args[1:])
            marks = [mark.names for mark in args[1:] if isinstance(mark, Kinds)]
            if marks:
                self.kinds |= marks[-1]
                self.written |= written
            else:
                self._add(args[0], written, aliases)
        elif origin in (typing.Union, types.UnionType):
            for arg in args:
                self._add(arg, written, aliases)
        elif isinstance(annotation, typing.ForwardRef) or any(cls is alias for alias in aliases):
            # An alias that contains itself: from here on, tensors of any kind may stand anywhere.
            self.kinds, self.plain, self.items, self.values = ALL_KINDS, (object,), self, self
            self.structs += (_AnyStruct,)
            self.written |= written
        elif type(cls).__name__ == "TypeAliasType":
            self._add(cls.__value__[args] if args else cls.__value__, written, (*aliases, cls))
        elif isinstance(annotation, typing.NewType):
            self._add(annotation.__supertype__, written, aliases)
        elif isinstance(annotation, typing.TypeVar):
            for bound in annotation.__constraints__ or (annotation.__bound__ or Any,):
                self._add(bound, written, aliases)
        elif cls is DispatchTensor:
            self.kinds |= ALL_KINDS
            self.written |= written
        elif not isinstance(cls, type) or cls is Any:
            self.plain += (type(None),) if annotation is None else (object,)
            self.opaque |= annotation is not None and origin is not typing.Literal
        elif structs.is_struct(cls):
            self.structs += (cls,)
            self.written |= written
        elif not self._add_container(cls, args, written, aliases):
            self.plain += _NUMBERS.get(cls, (object,) if getattr(cls, "_is_protocol", False) else (cls,))
            parts = [self._child(None, arg, False, aliases) for arg in args if arg is not ...]
            self.opaque |= any(part.opaque for part in parts) if parts else not issubclass(cls, _CLOSED)

    def _add_container(self, cls: type, args: tuple[Any, ...], written: bool, aliases: tuple[Any, ...]) -> bool:
        parts = [self._child(None, arg, written, aliases) for arg in args if arg is not ...]
        if all(part.direct and not part.kinds for part in parts):
            return False
        if cls is tuple and args[-1] is not ...:
            known: list[Any] = self.tuples.get(len(args), [None] * len(args))
            self.tuples[len(args)] = [self._child(old, arg, written, aliases) for old, arg in zip(known, args)]
        elif issubclass(cls, Mapping):
            self.values = self._child(self.values, args[-1], written, aliases)
        elif issubclass(list, cls) or cls is tuple:
            self.items = self._child(self.items, args[0], written, aliases)
        else:
            return False
        return True


class _IsStruct(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return structs.is_struct(type(instance))


class _AnyStruct(metaclass=_IsStruct):
    """Every struct counts as an instance of this."""

    __attrs_attrs__ = ()
