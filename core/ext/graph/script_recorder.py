"""Records a script beside a trace, from the calls that the interpreter's profiling hook reports.

Each call into `ext` is one line. The function gets a `SymbolicSize` for each extent that may vary. Arithmetic on those
becomes lines too, and any decision a guard.
"""

from __future__ import annotations

import dis
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ext.autodiff.transforms import Gradients, vjp
from ext.dispatch import trees
from ext.dispatch.extents import Formula, Name, names_in
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor
from ext.dispatch.watching import Watcher
from ext.graph import origins, scripts
from ext.graph.guards import StateGuards
from ext.graph.origins import ObjectOrigin
from ext.graph.scripts import KNOWN, Body, Line, Same, Script
from ext.graph.signatures import CONSTANTS, leaves
from ext.graph.symbolic_sizes import SizeTracker, SymbolicSize, plain
from ext.graph.tracer import Tracer
from ext.lang.frontend.functions import Func
from ext.lang.launchable import Launchable

# What these do depends on no length, or only through `shape`. The calls that they make are lines, as the user's are.
_OPEN_MODULES = ("ext.graph.", *(f"ext.dispatch.{name}" for name in ("extents", "levels", "trees", "watching")))
_OPEN_FUNCTIONS = frozenset(
    {"grad", "value_and_grad", "with_aux", "is_struct"}
    | {f"DispatchTensor.{name}" for name in ("shape", "size", "dtype", "kind")}
)
_UNCHANGING = (*CONSTANTS, types.EllipsisType, np.dtype, Op, Func, Launchable)


class _Open(NamedTuple):
    """A call that has not returned."""

    frame: types.FrameType
    formula: Formula


class ScriptRecorder(Watcher, SizeTracker):
    """An extent that is among the `static` ones is taken to stay as it is."""

    yields = True

    def __init__(self, tracer: Tracer, static: Collection[int], given: Any) -> None:
        """`given` is the function's (args, kwargs)."""
        self._tracer, self._static = tracer, {0, 1, *static}
        #: Whether the script is still being recorded, and whether the function has been given a `SymbolicSize`.
        self._active, self.has_symbols = True, False
        self._call: _Open | None = None
        #: The lines of the body that is open, those of all bodies in order, and those that need only the arguments.
        self._lines, self._order, self._prelude = list[Line](), list[Line](), list[Line]()
        self._count = self._steps = 0
        self._wrote = False
        #: By id, each tensor and function that has a name.
        self._known: dict[int, tuple[weakref.ref[Any], Name]] = {}
        self._shapes: dict[Name, tuple[int, ...]] = {}
        #: The names of captured tensors.
        self._constant: set[Name] = set()
        #: The numbers that bodies return, and those that the prelude can use.
        self._returned, self._inputs = {KNOWN.number}, self._named(given)
        self._early = {name.number for name in self._inputs if name}
        self._extents = [n for x in leaves(given) if isinstance(x, DispatchTensor) for n in x.shape]
        self._body: Body | None = None

    def finish(self, result: Any) -> Any:
        """Take the function's result, and return it with plain numbers."""
        self._catch_up()
        found = self._template(result)
        if self._active:
            lines = [*self._prelude, *self._order]
            last = {each.number: line for line in lines for each in line.results if each.__class__ is Name}
            for line in lines:
                last |= dict.fromkeys(names_in(line.formula), line)
                last |= {each.number: line for each in line.results if each.__class__ is Same}
            for number in last.keys() - self._returned - set(names_in(found)):
                last[number].done.append(number)
            self._body = Body(self._inputs, [*self._prelude, *self._lines], found)
        self._stop()
        return plain(result) if self.has_symbols else result

    def script(self, state: StateGuards) -> Script | None:
        """None if the function did something that a script cannot hold."""
        steps = self._tracer.steps
        written = sum(slot.nbytes for step in steps for slot in step.writes) / max(len(steps), 1)
        return self._body and Script(self._body, state, self._wrote, self._extents, written)

    def _stop(self) -> None:
        self._active, self._call = False, None

    # Lengths

    def measuring(self, x: DispatchTensor, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self._call or not self._active or (name := self._template(x)) in self._constant:
            return shape
        if name not in self._shapes:
            whole = Formula(getattr, (name, "shape"))
            self.guard(Formula(len, (whole,)), len(shape))
            extents = [Formula(operator.getitem, (whole, axis)) for axis in range(len(shape))]
            for formula, n in zip(extents, shape):
                if n in self._static:
                    self.guard(formula, n)
            self._shapes[name] = tuple(n if n in self._static else self.computed(f, n) for f, n in zip(extents, shape))
        return self._shapes[name]

    def computed(self, formula: Formula, value: Any) -> Any:
        if not self._active:
            return value
        self.has_symbols, name = True, self._new_name()
        if self._add(Line(formula, [name], [])):
            self._early.add(name.number)
        return SymbolicSize(self, name, value)

    def guard(self, formula: Formula | Name, value: Any) -> None:
        # A guard that failed after a write would leave the call half made.
        if self._active and not self._add(Line(formula, [value], [])) and self._wrote:
            self._stop()

    def _add(self, line: Line) -> bool:
        """Add a line about lengths. It goes first if it can, and the result tells whether it has."""
        early = self._early.issuperset(names_in(line.formula))
        for lines in [self._prelude] if early else [self._lines, self._order]:
            lines.append(line)
        return early

    # Calls

    def event(self, frame: types.FrameType, event: str, arg: Any) -> None:
        """One of the profiling hook's events."""
        if self._call:
            if event == "return" and frame is self._call.frame:
                self._leave(frame, arg)
        elif event == "call" and self._active:
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            if (origin := origins.of_globals(frame.f_globals, code.co_filename)) is not ObjectOrigin.OURS:
                # It could tell a `SymbolicSize` from a number.
                if "type" in code.co_names and origin in (ObjectOrigin.USER, ObjectOrigin.INSTALLED):
                    self._stop()
                    _with_plain_arguments(frame, {})
            elif not (module.startswith(_OPEN_MODULES) or code.co_qualname.partition(".<")[0] in _OPEN_FUNCTIONS):
                self._enter(frame)

    def _enter(self, frame: types.FrameType) -> None:
        self._catch_up()
        code, names = frame.f_code, dict(frame.f_locals)
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE) or code.co_name in ("__init__", "<module>"):
            return self._stop()
        positional, keywords, more, named = _parameters(code)
        args = [*map(names.__getitem__, positional), *(names[more] if more else ())]
        kwargs = {name: names[name] for name in keywords} | (names[named] if named else {})
        given, changes = [], {}
        if code is vjp.__code__:
            given.append(Formula(scripts.nested, (KNOWN, body := list[Body]())))
            changes[positional[0]] = partial(self._inner, args.pop(0), body)
        given += map(self._template, args)
        formula = Formula(_invoked, (self._callee(frame, names), self._template(kwargs), *given))
        _with_plain_arguments(frame, changes)
        self._call = _Open(frame, formula) if self._active else None
        return None

    def _callee(self, frame: types.FrameType, names: Mapping[str, Any]) -> Any:
        """A frame does not say which function it runs. That is one that `ext` has returned, or is made again."""
        code, cells = frame.f_code, [names.get(name) for name in frame.f_code.co_freevars]
        for reference, name in self._known.values() if cells else ():
            known: Any = reference()
            is_alike = isinstance(known, types.FunctionType) and known.__code__ is code
            if is_alike and all(cell.cell_contents is value for cell, value in zip(known.__closure__, cells)):
                return name
        if not cells:
            return types.FunctionType(code, frame.f_globals)
        made = partial(_closure, code, frame.f_globals)
        return Formula(made, tuple(each if _is_ours(each) else self._template(each) for each in cells))

    def _leave(self, frame: types.FrameType, result: Any) -> None:
        assert self._call
        formula, self._call = self._call.formula, None
        # The function may catch an exception, and go another way.
        if not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return self._stop()
        self._wrote |= self._tracer.writes_outside(self._steps)
        self._steps, results = len(self._tracer.steps), [self._result(leaf) for leaf in leaves(result)]
        certain = frame.f_code.co_name == "in_place" or all(each is None or type(each) is Name for each in results)
        if self._wrote and not certain:
            return self._stop()
        self._lines.append(line := Line(formula, results, []))
        self._order.append(line)
        return None

    def _inner(self, function: Callable[..., Any], body: list[Any], *given: Any) -> Any:
        """Call a function back from within `ext`, and record its body."""
        outer, call, inputs = self._lines, self._call, self._named((given, {}))
        self._lines, self._call, self._steps = [], None, len(self._tracer.steps)
        try:
            result = function(*given)
            self._catch_up()
            self._returned.update(names_in(found := self._template(result)))
            body.append(Body(inputs, self._lines, found))
            return result
        finally:
            self._lines, self._call = outer, call if self._active else None

    def _catch_up(self) -> None:
        if len(self._tracer.steps) != self._steps:  # work outside any call
            self._stop()

    def _new_name(self, value: Any = None) -> Name:
        self._count += 1
        if value is not None:
            self._known[id(value)] = weakref.ref(value), Name(self._count)
        return Name(self._count)

    def _name_of(self, value: Any) -> Name | None:
        found = self._known.get(id(value))
        return found[1] if found and found[0]() is value else None

    def _named(self, tree: Any) -> list[Name | None]:
        return [self._new_name(leaf) if isinstance(leaf, DispatchTensor) else None for leaf in leaves(tree)]

    def _result(self, leaf: Any) -> Any:
        if name := self._name_of(leaf):
            return Same(name.number)
        if isinstance(leaf, DispatchTensor | Gradients) or (isinstance(leaf, types.FunctionType) and leaf.__closure__):
            return self._new_name(leaf)
        if not (isinstance(leaf, _UNCHANGING) or leaf is NotImplemented or _is_ours(leaf)):
            self._stop()
        return leaf

    def _template(self, value: Any) -> Any:
        """The formula that makes an argument again."""
        if type(value) is SymbolicSize:
            return value.formula if value.tracker is self else value.specialised()
        if name := self._name_of(value):
            return name
        if isinstance(value, DispatchTensor):
            if not self._tracer.is_captured(value):
                self._stop()
            return self._captured(value)
        if isinstance(value, slice):
            return Formula(slice, tuple(map(self._template, (value.start, value.stop, value.step))))
        if trees.is_container(value):
            steps, children = tuple(zip(*trees.children(value))) or ((), ())
            form = trees.rebuilt(value, dict.fromkeys(steps))
            return Formula(partial(_rebuilt, form, steps), tuple(map(self._template, children)))
        if isinstance(value, np.ndarray):
            return value.copy()
        if not isinstance(value, _UNCHANGING):
            self._stop()
        return value

    def _captured(self, x: DispatchTensor) -> Name:
        """It gets a name, so that a call which returns this very tensor is known to."""
        self._prelude.append(Line(Formula(scripts.captured, (weakref.ref(x),)), [name := self._new_name(x)], []))
        self._constant.add(name)
        return name


def _is_ours(value: Any) -> bool:
    """Whether it is a function of `ext` that holds only what cannot change."""
    if not isinstance(value, types.FunctionType):
        return False
    held = (cell.cell_contents for cell in value.__closure__ or ())
    plainly = all(type(each) is not SymbolicSize and isinstance(each, _UNCHANGING) for each in held)
    return plainly and origins.of_globals(value.__globals__, value.__code__.co_filename) is ObjectOrigin.OURS


def _parameters(code: types.CodeType) -> tuple[Sequence[str], Sequence[str], str | None, str | None]:
    """The names of the positional ones, of the keyword-only ones, of `*args` and of `**kwargs`."""
    names, count = code.co_varnames, code.co_argcount + code.co_kwonlyargcount
    rest = iter(names[count:])
    more, named = (
        next(rest) if code.co_flags & flag else None for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
    )
    return names[: code.co_argcount], names[code.co_argcount : count], more, named


def _with_plain_arguments(frame: types.FrameType, changes: Mapping[str, Any]) -> None:
    """What a profiling hook writes to `f_locals` reaches the function."""
    (positional, keywords, *rest), names = _parameters(frame.f_code), frame.f_locals
    for name in filter(names.__contains__, (*positional, *keywords, *filter(None, rest))):
        names[name] = changes[name] if name in changes else plain(names[name])


def _invoked(function: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> Any:
    return function(*args, **kwargs)


def _closure(code: types.CodeType, names: dict[str, Any], *cells: Any) -> Callable[..., Any]:
    return types.FunctionType(code, names, closure=tuple(map(types.CellType, cells)))


def _rebuilt(form: Any, steps: Sequence[Any], *children: Any) -> Any:
    return trees.rebuilt(form, dict(zip(steps, children))) if steps else type(form)()
