"""Compiles the statements of a function, inlining every function that it calls."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ext import dtypes
from ext.compiler import build
from ext.compiler.arguments import View
from ext.compiler.ir import Node, cursor
from ext.lang.frontend import expressions, flow, printing, python, small, values, views
from ext.lang.frontend.context import MAX_CALL_DEPTH, Context, current, error
from ext.lang.frontend.expressions import Expressions, Iteration, Range, items_of
from ext.lang.frontend.flow import Scope, Variable
from ext.lang.frontend.functions import Builtin, Closure, Func, Method, assigned_names, local_names
from ext.lang.frontend.guards import MISSING
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Weak

_RESULT = "the result"
_MAX_RETYPINGS = 64


def new_context(*settings: Any) -> Context:
    """A `Context` with these fields, from `properties` on."""
    return Context(call, _on_complex, *settings)


def _on_complex(op: str, *operands: Any) -> Any:
    from ext.lang.frontend import complexes  # few kernels need it

    return complexes.operate(op, *operands)


def inline(function: Func | Closure, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Compile a function's body at the cursor, and return its result."""
    if len(cursor.trace) > MAX_CALL_DEPTH:
        raise error(f"calls nest more than {MAX_CALL_DEPTH} deep; recursion must end on compile-time values")
    bound = _bind(function.signature, getattr(function.tree, "name", "lambda"), args, kwargs)
    for name, parameter in function.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            raise error(f"**{name} is not supported in a kernel")
        if name not in bound:
            default = () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
            bound[name] = values.adopt(current().guards.contents(default))
    return _Frame(function, bound).run()


def inline_in_order(function: Func, args: Sequence[Any]) -> Any:
    """`inline`, given one value for each parameter, the keyword-only ones too."""
    named = {p.name: arg for p, arg in zip(function.signature.parameters.values(), args) if p.kind is p.KEYWORD_ONLY}
    return inline(function, args[: len(args) - len(named)], named)


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call any kernel value."""
    function = getattr(function, "__ext_func__", function) if inspect.isfunction(function) else function
    level = current().level
    return level.call(function, args, kwargs, _call) if level else _call(function, args, kwargs)


def _call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if isinstance(function, Method):
        return inline(function.function, [function.receiver, *args], kwargs)
    if isinstance(function, Func | Closure):
        return inline(function, args, kwargs)
    builtin = function if isinstance(function, Builtin) else python.translate(function, (*args, *kwargs.values()))
    _bind(builtin.signature, getattr(function, "__name__", "this function"), args, kwargs)
    return builtin.function(*args, **kwargs)


def _bind(signature: inspect.Signature, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> flow.Names:
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as problem:
        raise error(f"cannot call {name}: {problem}") from None


class _Frame(Expressions):
    """One inlined call. Each statement's method returns False if control never gets past the statement."""

    def __init__(self, function: Func | Closure, names: flow.Names) -> None:
        self.names = names
        self.caller = cursor.trace
        self.filename = (
            function.frame.filename if isinstance(function, Closure) else function.function.__code__.co_filename
        )
        self._function = function
        self._locals = local_names(function.tree)
        self._loops: list[tuple[Scope, Scope]] = []  # where break and continue go
        self._return = Scope({})

    def run(self) -> Any:
        tree = self._function.tree
        if isinstance(tree, ast.Lambda):
            return self.visit(tree.body)
        if self._suite(tree.body):
            self._return.exit({_RESULT: None})
        names = self._return.close([_RESULT])
        if names is None or isinstance(names[_RESULT], flow.Unusable):
            cursor.trace = (*self.caller, (self.filename, tree.lineno))
            raise error(
                f"{tree.name} never returns" if names is None else f"the result of {tree.name} {names[_RESULT].reason}"
            )
        return names[_RESULT]

    def lookup(self, name: str) -> Any:
        if name in self.names or name in self._locals:
            return self.names.get(name, flow.UNSET)
        if isinstance(self._function, Closure):
            return self._function.frame.lookup(name)
        function, guards = self._function.function, current().guards
        if name in function.__code__.co_freevars and function.__closure__:
            value = guards.cell(function.__closure__[function.__code__.co_freevars.index(name)])
        else:
            value = guards.global_name(function.__globals__, name)
        if value is MISSING:
            raise error(f"name {name!r} is not defined")
        return values.adopt(value)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return call(function, args, kwargs)

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Subscript):
            _store(self.visit(target.value), self.visit(target.slice), value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = list(items_of(value))
            for position, part in enumerate(target.elts):
                if isinstance(part, ast.Starred) and len(items) >= len(target.elts) - 1:
                    rest = slice(position, len(items) - (len(target.elts) - position - 1))
                    items[rest] = [tuple(items[rest])]
            if len(items) != len(target.elts):
                raise error(f"cannot unpack {len(items)} values into {len(target.elts)} names")
            for part, item in zip(target.elts, items):
                self.bind(part.value if isinstance(part, ast.Starred) else part, item)
        else:
            raise error("only names and array elements can be assigned in a kernel")

    def _suite(self, statements: Sequence[ast.stmt]) -> bool:
        return all(self.visit(statement) is not False for statement in statements)

    def _close(self, scope: Scope, assigned: Mapping[str, None]) -> bool:
        names = scope.close(assigned)
        self.names = self.names if names is None else names
        return names is not None

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self.bind(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.bind(node.target, self.visit(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        if type(node.op) not in expressions.BINARY:
            raise expressions.unsupported(node.op)
        op = expressions.BINARY[type(node.op)]
        if isinstance(node.target, ast.Subscript):
            owner, key = self.visit(node.target.value), self.visit(node.target.slice)
            _store(owner, key, operate(op, expressions.subscript(owner, key), self.visit(node.value)))
        else:
            self.bind(node.target, operate(op, self.visit(node.target), self.visit(node.value)))

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise error("a function inside a kernel takes no decorator")
        self.names[node.name] = self.closure(node)

    def _Assert(self, node: ast.Assert) -> None:
        holds = values.truth(self.visit(node.test))
        if holds is True:
            return
        with build.if_(~values.convert(holds, dtypes.bool)):
            text = printing.formatted(self.visit(node.msg) if node.msg else "")
            message = printing.settled(text)
            if holds is False and isinstance(message, str):
                raise error(f"assertion failed: {message}" if message else "assertion failed")
            printing.report("assert", text)

    def _Return(self, node: ast.Return) -> bool:
        self._return.exit({_RESULT: self.visit(node.value) if node.value else None})
        return False

    def _Break(self, node: ast.Break | ast.Continue) -> bool:
        self._loops[-1][isinstance(node, ast.Continue)].exit(self.names)
        return False

    _Continue = _Break

    def _If(self, node: ast.If) -> bool:
        condition = values.truth(self.visit(node.test))
        if isinstance(condition, bool):
            return self._suite(node.body if condition else node.orelse)
        scope, before = Scope(self.names), self.names
        for side, statements in zip(build.if_else(condition), (node.body, node.orelse)):
            self.names = dict(before)
            with side:
                if self._suite(statements):
                    scope.exit(self.names)
        return self._close(scope, assigned_names(node.body + node.orelse))

    def _While(self, node: ast.While) -> bool:
        return self._tested(node, lambda: lambda: values.truth(self.visit(node.test)), lambda: None)

    def _For(self, node: ast.For) -> bool:
        subject = self.visit(node.iter)
        if isinstance(subject, Iteration):
            return self._counted(node, subject)
        if not isinstance(subject, Range):
            return self._unrolled(node, items_of(subject))
        count, item = numbered(subject)
        if level := current().level:
            return self._counted(node, level.counting(count, item))
        done: list[Node] = []

        def prepare() -> Callable[[], Node]:
            counter = build.var(build.const(0, count.dtype))

            def more() -> Node:
                done[:] = [build.get(counter)]
                build.assign(counter, done[0] + 1)
                return done[0] < count

            return more

        return self._tested(node, prepare, lambda: self.bind(node.target, item(done[0])))

    def _iteration(self, node: ast.For | ast.While, end: Scope, assigned: Mapping[str, None]) -> bool:
        """Compile one iteration of a loop. False if control never reaches another."""
        iteration = Scope(self.names)
        self._loops.append((end, iteration))
        if self._suite(node.body):
            iteration.exit(self.names)
        self._loops.pop()
        return self._close(iteration, assigned)

    def _unrolled(self, node: ast.For, items: Sequence[Any]) -> bool:
        end, assigned = Scope(self.names), assigned_names([node])
        for item in items:
            self.bind(node.target, item)
            if not self._iteration(node, end, assigned):
                break
        else:
            if self._suite(node.orelse):
                end.exit(self.names)
        return self._close(end, assigned)

    def _tested(
        self, node: ast.For | ast.While, prepare: Callable[[], Callable[[], bool | Node]], begin: Callable[[], None]
    ) -> bool:
        """A loop that tests a condition before each iteration."""

        def attempt(restore: Callable[[], None], iterate: Callable[[Scope], None]) -> Scope:
            more, end = prepare(), Scope(self.names)
            with build.loop():
                restore()
                if self._head(node, more(), end):
                    begin()
                    iterate(end)
            return end

        return self._loop(node, attempt)

    def _counted(self, node: ast.For, subject: Iteration) -> bool:
        """A block kernel's loop."""
        if subject._parallel:
            shared = flow.Unusable("is assigned in a kl.grid, whose iterations run in any order and share no variables")
            self.names = self.names | {name: shared for name in assigned_names([node]) if name in self.names}

        def attempt(restore: Callable[[], None], iterate: Callable[[Scope], None]) -> Scope:
            end = Scope(self.names)
            with subject._opened(node.target) as item:
                restore()
                self.bind(node.target, item)
                iterate(end)
            restore()
            if self._suite(node.orelse):
                end.exit(self.names)
            return end

        return self._loop(node, attempt)

    def _loop(self, node: ast.For | ast.While, attempt: Callable[..., Scope]) -> bool:
        """A run-time loop. It is recompiled until the types of its loop-carried values stop widening.

        `attempt` emits the loop and returns its end. It gets a reader of the carried names, and a compiler of the body.
        """
        assigned, before, start = assigned_names([node]), self.names, len(cursor.block)
        forms = {name: flow.join([before[name]], changing=True) for name in assigned if name in before}
        scopes = [self._return, *(scope for pair in self._loops for scope in pair)]
        marks, wider, carried = [scope.mark() for scope in scopes], dict(forms), dict[str, Variable]()

        def restore() -> None:
            self.names = before | {name: variable.get() for name, variable in carried.items()}

        def iterate(end: Scope) -> None:
            if self._iteration(node, end, assigned):
                wider.update({name: flow.join([form, self.names[name]]) for name, form in forms.items()})
                for name, variable in carried.items() if wider == forms else ():
                    variable.set(self.names[name])

        for _ in range(_MAX_RETYPINGS):
            self.names = before
            carried.update({name: Variable(form) for name, form in forms.items()})
            for name, variable in carried.items():
                variable.set(before[name])
            end = attempt(restore, iterate)
            if wider == forms:
                return self._close(end, assigned)
            forms.update(wider)
            del cursor.block[start:]
            for scope, mark in zip(scopes, marks):
                scope.rewind(mark)
        raise error("the types of this loop's variables do not settle; cast them before the loop")

    def _head(self, node: ast.For | ast.While, more: bool | Node, end: Scope) -> bool:
        """Leave the loop through its else clause, unless `more` holds. False if the body never runs."""
        if more is True:
            return True
        inside = self.names
        self.names = dict(inside)
        with build.into(cursor.block) if more is False else build.if_(~more):
            if self._suite(node.orelse):
                end.exit(self.names)
        self.names = inside
        return more is not False


def numbered(subject: Range) -> tuple[Node, Callable[[Node], Any]]:
    """A range's unsigned length, and a function that emits the item at a position."""
    form = values.common([subject.start, subject.stop, subject.step, values.Form(current().index, weak=True)])
    if form.dtype is dtypes.uint32:  # so that arithmetic on the loop's variable can go below zero
        form = values.Form(dtypes.int64)
    start, stop, step = (values.convert(bound, form.dtype, 1) for bound in (subject.start, subject.stop, subject.step))
    count = _trip_count(start, stop, step)
    # Counting up from a weak start never goes below zero, so the variable stays weakly typed, as when unrolled.
    weak = all(values.common([bound, 0]).weak for bound in (subject.start, subject.step))

    def item(position: Node) -> Any:
        done = build.cast(position, count.dtype)
        number = start + build.cast(count - 1 - done if subject.backward else done, form.dtype) * step
        return subject.item(Weak(number) if weak and form.dtype.category == "int" else number)

    return count, item


def _trip_count(start: Node, stop: Node, step: Node) -> Node:
    """The length of a range, as an unsigned integer, so that no bound can make it overflow. A step of 0 gives 0."""
    up = step > 0
    low, high = build.where(up, start, stop), build.where(up, stop, start)
    span = build.unsigned(high - low)
    count = span if step.op == "const" and abs(step.attr) == 1 else (span - 1) // build.unsigned(abs(step)) + 1
    return build.where((low < high) & step.ne(0), count, 0)


def _store(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, values.Indexed):
        owner._assign(key, value)
        return
    if not isinstance(owner, View):
        raise error(f"cannot assign to an item of {values.describe(owner)}; use kl.local for an array that can change")
    small.each_element(lambda at, own: owner.store(views.index_of(owner, at), own, False), key, len(owner.shape), value)
