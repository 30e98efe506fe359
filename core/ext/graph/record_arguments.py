"""Carries what a traced function does to the copies of its record arguments back to the caller's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ext.dispatch import trees
from ext.dispatch.tensor import DispatchTensor
from ext.graph.signatures import CONSTANTS, children, mapped
from ext.lang.frontend.guards import snapshot


class RecordArguments:
    """Make it before the function runs, from the arguments and the trees that the function gets instead."""

    def __init__(self, originals: Any, copies: Any) -> None:
        #: Each record, and each container in one, with its copy and what that held at first.
        self._pairs: list[tuple[Any, Any, dict[Any, Any]]] = []
        #: The original of every part, by the id of its copy.
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._pair(originals, copies, False)

    def _pair(self, original: Any, copy: Any, in_record: bool) -> None:
        self._originals[id(copy)] = original, copy
        found = children(original)
        if found is None:
            return
        in_record |= trees.field_names(type(original)) is not None
        if in_record and copy is not original and not isinstance(copy, tuple):
            self._pairs.append((original, copy, _parts(copy)))
        for (_, child), (_, twin) in zip(found, trees.children(copy)):
            self._pair(child, twin, in_record)

    def write_back(self, outside: Callable[[DispatchTensor], DispatchTensor]) -> str | None:
        """Make the changes to the originals, and give the class of one that changed. `outside` converts a tensor."""

        def own(value: Any) -> Any:
            return self._originals[id(value)][0] if id(value) in self._originals else mapped(outside, value)

        changed = None
        for original, copy, before in self._pairs:
            now = _parts(copy)
            if list(now) == list(before) and all(
                now[step] is before[step] or _equal(now[step], before[step]) for step in now
            ):
                continue
            changed = type(original).__name__
            if isinstance(original, list):
                original[:] = map(own, copy)
            elif isinstance(copy, dict):
                original.clear()
                original.update({key: own(item) for key, item in copy.items()})
            else:
                for name in before.keys() - now.keys():
                    object.__delattr__(original, name)
                for name, value in now.items():
                    object.__setattr__(original, name, own(value))
        return changed


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | dict):
        return dict(trees.children(value))
    fields = (name for name in trees.field_names(type(value)) or () if hasattr(value, name))
    return {name: getattr(value, name) for name in fields} | getattr(value, "__dict__", {})


def _equal(a: Any, b: Any) -> bool:
    return isinstance(a, CONSTANTS) and snapshot(a) == snapshot(b)
