"""The names that a code object uses, and what it does next with the value of each.

Code that fits none of the patterns here counts as using all of a value, so new bytecode only costs precision.
"""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Sequence, Set
from typing import Any, NamedTuple, TypeAlias

#: The name of a variable or an attribute, or (key,) for a constant subscript.
Name: TypeAlias = str | tuple[Any]
#: What code takes from a value: one attribute, one item, or with None anything.
Use: TypeAlias = Name | None

_PADDING = frozenset({"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"})
_CONSTANTS = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
_LOADS = _CONSTANTS | {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"}
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_BY_STRING = frozenset({"getattr", "hasattr", "setattr", "delattr"})
_ANY_ATTRIBUTE = _BY_STRING | {
    "vars", "dir", "eval", "exec", "attrgetter", "methodcaller", "__dict__", "__getattribute__", "__setattr__",
    "__reduce__", "__reduce_ex__", "__getstate__",
}  # fmt: skip
_ANY_VARIABLE = frozenset({"globals", "locals", "eval", "exec"})
_FORMAT_FIELD = re.compile(r"\.(\w+)(?=[^{}]*\})")


class Names(NamedTuple):
    """What one code object can read or write."""

    globals: Set[str]
    attributes: Set[str]
    imports: Set[str]
    uses: Set[tuple[Name, Use]]
    #: Whether it may take an attribute by a name that it computes.
    any_attribute: bool
    #: The same for a variable.
    any_variable: bool
    #: Whether it compares two objects or shows one, which a `SimpleNamespace` does by all its attributes.
    compares: bool


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    """Those of this code alone. The functions and comprehensions that it defines have their own."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    variables, attributes, imports, uses = set[str](), set[str](), set[str](), set[tuple[Name, Use]]()
    any_attribute = compares = False
    for position, step in enumerate(steps):
        kind, name = step.opname, step.argval
        if kind == "IMPORT_NAME":
            imports |= {name, name.partition(".")[0]}
            continue
        if kind.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
            attributes.add(name)
        elif "_GLOBAL" in kind or kind == "LOAD_NAME":
            variables.add(name)
        elif not kind.endswith("DEREF"):
            any_attribute |= kind == "MATCH_CLASS"
            compares |= kind == "COMPARE_OP" and name in ("==", "!=") and steps[position - 1].opname not in _CONSTANTS
            if kind == "LOAD_CONST" and isinstance(name, str):  # as in "{0.rate}".format(config)
                attributes.update(fields := _FORMAT_FIELD.findall(name))
                uses.update((field, None) for field in fields)
            continue
        if kind.startswith(("STORE", "DELETE")):
            continue
        if name in _BY_STRING and (spelt := _constant_attribute(steps, position + 1)):
            attributes.add(spelt)
            uses.add((spelt, None))
        else:
            any_attribute |= name in _ANY_ATTRIBUTE
        uses.update(_uses(name, steps, position + 1))
    any_variable = not _ANY_VARIABLE.isdisjoint(variables)
    if any_variable:
        uses.update((name, None) for name in code.co_freevars)
    compares |= not variables.isdisjoint({"repr", "str"})
    return Names(variables, attributes, imports, uses, any_attribute, any_variable, compares)


def _uses(name: Name, steps: Sequence[dis.Instruction], at: int) -> list[tuple[Name, Use]]:
    """What the steps from `at` on take from the value that has just been loaded."""
    step = steps[at]
    if step.opname in _CONSTANTS and type(step.argval) in (str, int):
        after, key = steps[at + 1], (step.argval,)
        if after.opname == "BINARY_SUBSCR" or (after.opname, after.argrepr) == ("BINARY_OP", "[]"):
            return [(name, key), *_uses(key, steps, at + 2)]
    if step.opname not in _ATTRIBUTE_LOADS:
        return [(name, None)]
    if step.argval == "get" and (spelt := _last_string(steps, at + 1, 1)):
        return [(name, (spelt,)), ((spelt,), None)]
    return [(name, step.argval)]


def _constant_attribute(steps: Sequence[dis.Instruction], at: int) -> str | None:
    """The name in `getattr(a.b, "name")` or `getattr(a.b, "name", c)`, whose arguments start at `at`."""
    if steps[at].opname not in _LOADS:
        return None
    at += 1
    while steps[at].opname == "LOAD_ATTR":
        at += 1
    return _last_string(steps, at, 2)


def _last_string(steps: Sequence[dis.Instruction], at: int, count: int) -> str | None:
    """A string constant that is the `count`th argument of a call, and is followed by at most a plain default."""
    if steps[at].opname != "LOAD_CONST" or not isinstance(steps[at].argval, str):
        return None
    default = steps[at + 1].opname in _LOADS
    call = steps[at + 1 + default]
    return steps[at].argval if (call.opname, call.arg) == ("CALL", count + default) else None
