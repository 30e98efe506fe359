"""`ext.struct`: record types whose fields may hold tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, dataclass_transform

import attrs

from ext.dispatch import hints
from ext.errors import SpecError

C = TypeVar("C", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(attrs.field,))
def struct(cls: C) -> C:
    """Make a frozen attrs class whose fields may be tensors, other structs, containers of them, or anything else.

    Ops take and return structs, and a union of structs serves as an enum.

    >>> @ext.struct
    ... class Line:
    ...     slope: ext.FloatTensor
    ...     offset: ext.FloatTensor
    >>> grads = ext.grad(lambda line: line.slope * 3 + line.offset)(Line(ext.ones(()), ext.ones(())))
    >>> grads.slope.item(), grads.offset.item()
    (3.0, 1.0)
    """
    if not isinstance(cls, type):
        raise SpecError(f"ext.struct decorates a class, not {cls!r}")
    try:
        made: Any = cls if "__attrs_attrs__" in vars(cls) else attrs.frozen(cls, slots=False)
    except (TypeError, ValueError) as error:
        raise SpecError(f"struct {cls.__name__}: {error}") from error
    if "_cached_setattr_get" in (generated := getattr(made.__init__, "__globals__", {})):
        # `torch.compile` cannot trace the setter from attrs, and would look for these globals in the named module.
        generated["_cached_setattr_get"] = _setter
        generated.pop("__name__", None)
    made.__ext_fields__ = tuple(field.name for field in attrs.fields(made))
    made.__ext_scope__ = {**hints.caller_locals(1), cls.__name__: made}
    return cls


def _setter(instance: Any) -> Callable[[str, Any], None]:
    return lambda name, value: object.__setattr__(instance, name, value)


def is_struct(cls: type) -> bool:
    """Whether a class is a struct or derives from one."""
    return hasattr(cls, "__ext_scope__")


def field_types(cls: Any, nearby: Mapping[str, Any]) -> dict[str, Any]:
    """A struct's evaluated annotations. `nearby` supplies names that were defined after the struct."""
    found = {}
    for field in attrs.fields(cls):
        owner = next((base for base in cls.__mro__ if field.name in getattr(base, "__annotations__", ())), cls)
        module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        try:
            scope = getattr(owner, "__ext_scope__", {})
            found[field.name] = hints.evaluate(field.type or Any, {**nearby, **module}, scope)
        except NameError as error:
            raise SpecError(f"struct {cls.__name__}: the annotation of {field.name!r} is unknown: {error}") from error
    return found
