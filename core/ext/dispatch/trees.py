"""Maps over the leaves of nested structs, dataclasses, lists, tuples and dicts."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from ext.dispatch import structs
from ext.errors import KindMismatch, ShapeError

# A parameter's name, then field names and (key,) for each subscript.
Path: TypeAlias = tuple[Any, ...]
_SCALARS = frozenset({type(None), bool, int, float, str})


def show(path: Path) -> str:
    """A path as the user would write it."""
    return str(path[0]) + "".join(f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in path[1:])


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """The (path step, child) pairs of a container; none for anything else."""
    if isinstance(value, list | tuple):
        return [((position,), item) for position, item in enumerate(value)]
    if isinstance(value, Mapping):
        return [((key,), item) for key, item in value.items()]
    if structs.is_struct(type(value)) or hasattr(type(value), "__dataclass_fields__"):
        return [(name, getattr(value, name)) for name in field_names(type(value)) or ()]
    return ()


def field_names(cls: Any) -> list[str] | None:
    """The fields of an attrs class or a dataclass; None for any other."""
    if attrs.has(cls):
        return [field.name for field in attrs.fields(cls)]
    if not hasattr(cls, "__dataclass_fields__"):
        return None
    import dataclasses

    return [field.name for field in dataclasses.fields(cls)]


def rebuilt(value: Any, changes: Mapping[Any, Any]) -> Any:
    """A container with the children at some steps replaced; the same object if there are none."""
    if not changes:
        return value
    if isinstance(value, tuple):
        items = [changes.get((position,), item) for position, item in enumerate(value)]
        return getattr(type(value), "_make", tuple)(items)
    if not isinstance(value, list | Mapping):
        record = object.__new__(type(value))  # validators and converters must not run again
        for name, child in children(value):
            object.__setattr__(record, name, changes.get(name, child))
        return record
    result: Any = copy.copy(value) if isinstance(value, list | dict) else dict(value)
    for (key,), item in changes.items():
        result[key] = item
    return result


def map_leaves(function: Callable[[Any], Any], value: Any, leaf: type | tuple[type, ...]) -> Any:
    """`value` with `function` applied to each instance of `leaf` in it."""
    if isinstance(value, leaf):
        return function(value)
    if value.__class__ in _SCALARS:
        return value
    if value.__class__ is tuple:  # the usual container, written out
        items = tuple([map_leaves(function, item, leaf) for item in value])
        return value if all(map(operator.is_, items, value)) else items
    mapped = ((step, child, map_leaves(function, child, leaf)) for step, child in children(value))
    return rebuilt(value, {step: new for step, child, new in mapped if new is not child})


def leaves(value: Any, leaf: type | tuple[type, ...]) -> list[Any]:
    """Each instance of `leaf` in `value`, in the order in which `map_leaves` meets them."""
    if isinstance(value, leaf):
        return [value]
    if value.__class__ in _SCALARS:
        return []
    return [found for _, child in children(value) for found in leaves(child, leaf)]


def copied(value: Any) -> Any:
    """The same leaves, in new containers."""
    return rebuilt(value, {step: copied(child) for step, child in children(value)})


def is_container(value: Any) -> bool:
    """Whether `children` looks inside a value, which may be empty."""
    cls = type(value)
    return isinstance(value, list | tuple | Mapping) or structs.is_struct(cls) or hasattr(cls, "__dataclass_fields__")


def matched(subject: str, path: Path, value: Any, other: Any) -> list[tuple[Any, Any, Any]]:
    """The (path step, child, other's child) of a container, and of another that must have the same keys."""
    ours, theirs = dict(children(value)), dict(children(other))
    sequences = all(isinstance(each, list | tuple) for each in (value, other))
    if not is_container(other) or ours.keys() != theirs.keys() or not (sequences or _same_kind(value, other)):
        raise ShapeError(f"{subject}: at {show(path)}, {_described(value)} does not match {_described(other)}")
    return [(step, child, theirs[step]) for step, child in ours.items()]


def _same_kind(a: Any, b: Any) -> bool:
    return type(a) is type(b) or (isinstance(a, Mapping) and isinstance(b, Mapping))


def _described(value: Any) -> str:
    name = f"a {type(value).__name__}"
    if isinstance(value, Mapping):
        return f"{name} with the keys {list(value)}"
    return f"{name} of {len(value)}" if isinstance(value, list | tuple) else name


def tree_map(f: Callable[..., Any], *trees: Any) -> Any:
    """`f` applied to the matching leaves of some nested lists, tuples, dicts, structs and dataclasses.

    The result has the form of the first tree. A None there stays None, as in JAX; anything else is a leaf.

    >>> ext.tree_map(lambda a, b: a + b, {"w": [1, 2]}, {"w": [10, 20]})
    {'w': [11, 22]}
    """
    if not callable(f) or not trees:
        raise KindMismatch("tree_map takes a function, and then at least one tree")

    def mapped(path: Path, first: Any, *others: Any) -> Any:
        if not is_container(first):
            return None if first is None else f(first, *others)
        rows = [matched("tree_map", path, first, other) for other in others]
        changes = {
            step: mapped((*path, step), child, *(row[position][2] for row in rows))
            for position, (step, child) in enumerate(children(first))
        }
        return rebuilt(first, changes)

    return mapped(("tree",), *trees)


def holds(value: Any, test: Callable[[Any], bool], integers: bool = False) -> bool:
    """Whether anything in `value` passes a test. It may contain itself.

    Shapes are common and hold no tensor, so the ints of a tuple are tested only with `integers`.
    """
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if test(item):
            return True
        if isinstance(item, tuple) and not integers:
            pending += [child for child in item if child.__class__ is not int]
        elif id(item) not in seen:
            seen[id(item)] = item
            pending += (child for _, child in children(item))
    return False
