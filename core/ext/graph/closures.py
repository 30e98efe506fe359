"""Finds the functions that have some code, since a running frame does not say which one it belongs to."""

from __future__ import annotations

import gc
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

_OLDEST = os.fsencode  # made as the interpreter starts, so any `gc.freeze()` hides it


class Closures:
    """It serves one trace."""

    def __init__(self) -> None:
        self._reachable: list[types.FunctionType] | None = None

    def of(self, code: types.CodeType, roots: Iterable[Any]) -> list[types.FunctionType]:
        """The collector does not list frozen functions, so those are sought from the modules and from `roots`."""
        found = [each for each in gc.get_referrers(code, _OLDEST.__code__) if type(each) is types.FunctionType]
        if _OLDEST not in found:
            if self._reachable is None:
                self._reachable = _functions_under([sys.modules, *roots])
            found += self._reachable
        return [each for each in found if each.__code__ is code]


def _functions_under(values: list[Any]) -> list[types.FunctionType]:
    """Thawing the objects would be quicker, but freezing them again would keep all newer ones for good."""
    seen: dict[int, Any] = {}
    while values:
        new = {id(each): each for each in filter(gc.is_tracked, values) if id(each) not in seen}
        seen |= new
        values = gc.get_referents(*new.values())
    return [each for each in seen.values() if type(each) is types.FunctionType and each.__closure__]
