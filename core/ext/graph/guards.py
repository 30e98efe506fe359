"""Guards: the Python state that a trace was made in, and the test that a later call finds the same."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ext.autodiff import graph
from ext.dispatch import trees
from ext.dispatch.generate import define
from ext.dispatch.tensor import DispatchTensor
from ext.lang.frontend.guards import MISSING, is_lazy_import, snapshot

_FEW = 8  # absent keys, which are quicker to look up than the present ones are to scan
_VALUES = (int, float, complex, str, bytes, range, np.generic, types.MethodType, types.BuiltinMethodType)


def weakly(value: Any) -> Callable[[], Any]:
    """What gives the value back. A tensor or a model is not kept alive, and gives None once it is freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return itertools.repeat(value).__next__


def _same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is tuple and type(then) is tuple:
        return len(now) == len(then) and all(map(_same, now, then))
    return type(now) is type(then) and issubclass(type(now), _VALUES) and snapshot(now) == snapshot(then)


class Tests:
    """The source of a function that returns the label of the first test to fail. Every replay runs it."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, Any] = {"MISSING": MISSING, "same": _same}

    def name(self, value: Any) -> str:
        """What the source calls a value, which is kept alive."""
        if is_lazy_import(value):
            return f"{self.name((value,))}[0]"
        self._names[name := f"v{len(self._names)}"] = value
        return name

    def evaluate(self, label: str, read: Callable[[], Any]) -> str:
        """A variable with what `read` gives, until the next such. It fails if its owner has been freed."""
        self._lines += [f"try: found = {self.name(read)}()", f"except AttributeError: return {label!r}"]
        return "found"

    def require(self, label: str, condition: str) -> None:
        """Test that an expression is true."""
        self._lines.append(f"if not ({condition}): return {label!r}")

    def expect(self, label: str, expression: str, value: Any) -> None:
        """Test that an expression gives this object, or a constant that is equal to it."""
        if isinstance(reference := weakly(value), weakref.ref):
            self.require(label, f"{expression} is {self.name(reference)}() is not None")
        else:
            then = self.name(value)
            self.require(label, f"(now := {expression}) is {then} or same(now, {then})")

    def function(self) -> Callable[[], str | None]:
        """The function."""
        return define("def stale()", [*self._lines, "return None"], "guards of a trace", self._names)


class Guard(Protocol):
    """A part of the state, copied when it was first reached."""

    def changes(self) -> Iterator[tuple[str, Any]]:
        """The label of each place that the traced call has changed, with the values concerned."""

    def write(self, tests: Tests) -> None:
        """Add what must pass before a replay."""


class GuardedVariable:
    """One place that holds an object."""

    def __init__(self, label: str, read: Callable[[], Any]) -> None:
        self.label, self._read, self.before = label, read, read()

    def changes(self) -> Iterator[tuple[str, Any]]:
        if not _same(now := self._read(), self.before):
            yield self.label, [now, self.before]

    def write(self, tests: Tests) -> None:
        tests.expect(self.label, f"{tests.name(self._read)}()", self.before)


class Reading(GuardedVariable):
    """The state inside a compiled object, such as an array's bytes."""

    def changes(self) -> Iterator[tuple[str, Any]]:
        if self._read() != self.before:
            yield self.label, None

    def write(self, tests: Tests) -> None:
        tests.require(self.label, f"{tests.name(self._read)}() == {tests.name(self.before)}")


class Namespace:
    """Some keys of a dict, whether it has them or not: an object's attributes, a class's, or a module's globals."""

    def __init__(
        self, label: str, read: Callable[[], Mapping[Any, Any]], form: str = "{}.{}", before: Any = None
    ) -> None:
        self._read, self._label = read, label
        self.label_of: Callable[[Any], str] = functools.partial(form.format, label)
        self.before: dict[Any, Any] = dict(read()) if before is None else before
        self.wanted: set[Any] = set()
        #: The names of a class's special methods.
        self.special: set[str] = set()
        #: Whether any new key is a change.
        self.is_open = False
        #: Whether any new special method is.
        self.is_class = False
        #: Whether `read` always gives the same dict, which may be kept alive.
        self.is_fixed = False

    def changes(self) -> Iterator[tuple[str, Any]]:
        now, before = self._read(), self.before
        keys = self.wanted & (now.keys() | before.keys())
        keys |= {key for key in now.keys() - before.keys() if self.is_open and not str(key).startswith("__")}
        for key in keys:
            if not _same(*(values := [now.get(key, MISSING), before.get(key, MISSING)])):
                yield self.label_of(key), values

    def write(self, tests: Tests) -> None:
        now, label = self._read(), f"the set of names in {self._label}"
        found = tests.name(now) if self.is_fixed else tests.evaluate(self._label, self._read)
        absent = self.wanted - now.keys()
        for key in self.wanted if len(absent) < _FEW else self.wanted - absent:
            tests.expect(self.label_of(key), f"{found}.get({tests.name(key)}, MISSING)", now.get(key, MISSING))
        if self.is_open or self.is_class:
            tests.require(label, f"{tests.name(frozenset(now).issuperset)}({found})")
        elif len(absent) >= _FEW:
            tests.require(label, f"not {found} or {found}.keys().isdisjoint({tests.name(absent)})")


class Contents:
    """All the items of a list, a set, a deque or a dict, in order."""

    def __init__(self, label: str, container: Any) -> None:
        self.label, self.container = label, container
        # A subclass's own methods might have effects.
        base = next(cls for cls in _CONTAINERS if isinstance(container, cls))
        keys = functools.partial(base.__iter__, container)
        values = functools.partial(base.values, container) if issubclass(base, dict) else tuple
        self._items: Callable[[], list[Any]] = (
            container.copy if type(container) is list else lambda: [*keys(), *values()]
        )
        self.before = self._items()
        #: False while code only adds to it, as to a log.
        self.is_read = False

    def as_dict(self) -> dict[Any, Any]:
        """A dict as it was."""
        return dict(zip(self.before, self.before[len(self.before) // 2 :]))

    def changes(self) -> Iterator[tuple[str, Any]]:
        now = self._items()
        if self.is_read and not _same_items(now, self.before):
            yield self.label, [now, self.before]
        elif not self.is_read and not isinstance(self.container, dict):
            known = set(map(id, self.before))
            if _holds_tensor(added := [item for item in now if id(item) not in known]):
                yield self.label, added

    def write(self, tests: Tests) -> None:
        if self.is_read:
            tests.require(
                self.label, f"{tests.name(_same_items)}({tests.name(self._items)}(), {tests.name(self.before)})"
            )


_CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, set, collections.deque)


def _same_items(now: Sequence[Any], then: Sequence[Any]) -> bool:
    return len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(_same, now, then)))


def _holds_tensor(value: Any) -> bool:
    return trees.holds(value, lambda each: isinstance(each, DispatchTensor))


class Change(NamedTuple):
    """Something that a traced call read, and left different."""

    label: str
    holds_tensor: bool


class StateGuards:
    """Made when the traced call has returned. If that made a `change`, its trace holds for no other call."""

    #: Other guards that must hold too.
    base: StateGuards | None = None

    def __init__(self, guards: Iterable[Guard], tensors: Sequence[tuple[str, DispatchTensor, int]]) -> None:
        """Each tensor comes with its label, and its storage's `rewritten` when it was reached."""
        guards = list(guards)
        changes = [Change(label, _holds_tensor(values)) for guard in guards for label, values in guard.changes()]
        changes += [Change(label, True) for label, x, then in tensors if x._storage.rewritten != then]
        self.change = max(changes, key=lambda each: each.holds_tensor, default=None)
        tests = Tests()
        for guard in () if changes else guards:
            guard.write(tests)
        self._first_failure = tests.function()
        self._tensors = [(label, weakref.ref(x), then) for label, x, then in tensors]
        self._clock = graph.now()

    def tensors(self) -> Iterator[tuple[str, DispatchTensor]]:
        """The tensors that the function can reach, with their labels."""
        yield from self.base.tensors() if self.base else ()
        yield from ((label, x) for label, tensor, _ in self._tensors if (x := tensor()) is not None)

    def stale(self) -> str | None:
        """The label of something that has changed since the trace; None if nothing has."""
        if label := self._first_failure() or (self.base and self.base.stale()):
            return label
        # A write with a gradient makes a node, which advances the clock. Without one, the tensors need no look.
        if (clock := graph.now()) != self._clock + 1:
            for label, tensor, then in self._tensors:
                if (x := tensor()) is not None and x._storage.rewritten != then:
                    return label
        self._clock = clock
        return None
