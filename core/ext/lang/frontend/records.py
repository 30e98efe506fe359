"""An `ext.struct` as a kernel sees it: a named tuple with the struct's `kl.func` methods and properties."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
from typing import Any

import attrs

from ext.errors import SpecError
from ext.lang.frontend.functions import Func


@functools.lru_cache(maxsize=256)
def record_type(struct: Any) -> Any:
    """The class of a struct's values inside a kernel."""
    given = (field.default for field in reversed(attrs.fields(struct)))
    defaults = list(itertools.takewhile(lambda each: each is not attrs.NOTHING and not hasattr(each, "factory"), given))
    try:
        fields: Any = collections.namedtuple(struct.__name__, struct.__ext_fields__, defaults=defaults[::-1])  # type: ignore[misc]
    except ValueError as problem:
        raise SpecError(f"struct {struct.__name__} cannot be used in a kernel: {problem}") from None
    members = inspect.getmembers(struct, lambda member: isinstance(member, Func | property))
    return type(struct.__name__, (fields,), dict(members))
