"""Evaluates Python expressions to kernel values."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

from ext import dtypes
from ext.compiler import build
from ext.compiler.arguments import View
from ext.compiler.ir import Node, Trace, cursor
from ext.errors import DTypeError
from ext.lang.frontend import flow, operators, printing, small, values, views
from ext.lang.frontend.context import MAX_STEPS, MAX_UNROLL, current, error
from ext.lang.frontend.functions import Builtin, Closure, Func, Method
from ext.lang.frontend.guards import MISSING
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Aggregate, Complex, Handle, Indexed, Weak

BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "shl",
    ast.RShift: "shr",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.MatMult: "matmul",
}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le"}
_NAMES = {
    "Try": "try",
    "With": "with",
    "Dict": "a dict",
    "Set": "a set",
}


def unsupported(node: ast.AST) -> Exception:
    """The error for Python syntax that kernels do not support."""
    name = type(node).__name__
    return error(f"{_NAMES.get(name) or f'this Python construct ({name})'} is not supported in a kernel")


class Range:
    """`range` on kernel values.

    A loop over it runs at run time unless it is unrolled, and yields `item` of each value.
    """

    def __init__(
        self, start: Any, stop: Any, step: Any, backward: bool = False, item: Callable[[Any], Any] = lambda n: n
    ) -> None:
        self.start, self.stop, self.step, self.backward, self.item = start, stop, step, backward, item


class Iteration(Handle):
    """What a block kernel's loop iterates over. The loop stays one instruction."""

    #: Whether the iterations may run in any order. If so, they carry no values.
    _parallel = False

    def _opened(self, target: ast.expr) -> AbstractContextManager[Any]:
        """A context that emits the loop's body, and gives the loop variable."""
        raise NotImplementedError


def _count_steps(count: int) -> None:
    context = current()
    context.steps += count
    if context.steps > MAX_STEPS:
        raise error(f"the kernel exceeds {MAX_STEPS} steps after unrolling and inlining; use run-time loops")


def items_of(value: Any) -> Sequence[Any]:
    """The items of something whose length is known at compile time."""
    if isinstance(value, Range):
        bounds = [
            values.static_int(bound, "an unrolled range's bound") for bound in (value.start, value.stop, value.step)
        ]
        return tuple(map(value.item, items_of(range(*bounds)[:: -1 if value.backward else 1])))
    if isinstance(value, Node | Weak) and values.common([value]).width > 1:
        return [operators.lane(value, k) for k in range(values.common([value]).width)]
    if isinstance(value, Aggregate) and (rows := value._rows()):
        return rows
    if not isinstance(value, tuple | range | dict) or isinstance(value, Complex | Aggregate):
        raise error(f"cannot iterate over {values.describe(value)}; loop over range(...) and index it")
    if isinstance(value, range) and value[MAX_UNROLL:]:
        raise error(f"this would unroll more than {MAX_UNROLL} times; use a plain range")
    return tuple(value)


class Expressions:
    """Evaluates the expressions of a function that is being inlined. `names` holds its local variables."""

    names: flow.Names
    filename: str
    caller: Trace

    def lookup(self, name: str) -> Any:
        """The value of a name."""
        raise NotImplementedError

    def bind(self, target: ast.expr, value: Any) -> None:
        """Assign to a target."""
        raise NotImplementedError

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a kernel value."""
        raise NotImplementedError

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        """Compile one piece of syntax, with errors and instructions pointing at its line."""
        outer = cursor.trace
        if not outer or outer[-1][1] != node.lineno or len(outer) == len(self.caller):
            cursor.trace = (*self.caller, (self.filename, node.lineno))
        _count_steps(1)
        method = getattr(self, f"_{type(node).__name__}", None)
        if method is None:
            raise unsupported(node)
        try:
            result = method(node)
        except DTypeError as problem:
            raise error(str(problem)) from None
        except RecursionError:
            raise error("this is nested too deeply; split the expression or the chain of branches") from None
        cursor.trace = outer
        return result

    def spread(self, nodes: Sequence[ast.expr]) -> list[Any]:
        """The values of a list of expressions, with starred ones unpacked."""
        items: list[Any] = []
        for node in nodes:
            items += items_of(self.visit(node.value)) if isinstance(node, ast.Starred) else [self.visit(node)]
        if len(items) > MAX_UNROLL:
            raise error(f"a tuple holds at most {MAX_UNROLL} items")
        return items

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Closure:
        """A function defined here, with its defaults evaluated now."""
        spec, kind = node.args, inspect.Parameter
        positional = [(arg, kind.POSITIONAL_OR_KEYWORD) for arg in spec.posonlyargs + spec.args]
        listed = [
            *positional,
            (spec.vararg, kind.VAR_POSITIONAL),
            *((a, kind.KEYWORD_ONLY) for a in spec.kwonlyargs),
        ]
        defaults = [*[None] * (len(positional) - len(spec.defaults)), *spec.defaults, None, *spec.kw_defaults]
        parameters = [
            kind(arg.arg, how, default=self.visit(default) if default else kind.empty)
            for (arg, how), default in zip(listed, defaults)
            if arg
        ]
        return Closure(node, inspect.Signature(parameters), self)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """A conditional expression. Only the chosen side has side effects."""
        test = values.truth(condition)
        if isinstance(test, bool):
            return (then if test else otherwise)()
        blocks, results = [], []
        for evaluate in (then, otherwise):
            before = dict(self.names)
            with build.into([]) as block:
                results.append(evaluate())
            if any(before.get(name) is not value for name, value in self.names.items()):
                raise error("`:=` cannot be used in a part of an expression that may be skipped")
            blocks.append(block)
        form = flow.join(results)
        if isinstance(form, flow.Fixed) and isinstance(form.value, flow.Unusable):
            raise error(f"this expression {form.value.reason}")
        if isinstance(form, values.Form) and all(map(flow.can_speculate, blocks)):
            cursor.block += blocks[0] + blocks[1]
            return operators.select(test, *results)
        variable = flow.Variable(form)
        for block, result in zip(blocks, results):
            with build.into(block):
                variable.set(result)
        build.emit("if", test, blocks=tuple(blocks))
        return variable.get()

    def _Constant(self, node: ast.Constant) -> Any:
        return values.adopt(node.value)

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return printing.settled(printing.joined([printing.formatted(self.visit(part)) for part in node.values]))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value, spec = self.visit(node.value), self.visit(node.format_spec) if node.format_spec else ""
        if not isinstance(spec, str):
            raise error("a format spec must be known at compile time")
        if node.conversion > 0 and values.is_static(value):
            value = f"{{!{chr(node.conversion)}}}".format(value)
        return printing.formatted(value, spec)

    def _Name(self, node: ast.Name) -> Any:
        value = self.lookup(node.id)
        if isinstance(value, flow.Unusable):
            raise error(f"{node.id!r} {value.reason}")
        return value

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.bind(node.target, self.visit(node.value))
        return self.names[node.target.id]

    def _Tuple(self, node: ast.Tuple | ast.List) -> Any:
        items = tuple(self.spread(node.elts))
        pending = [item for item in items if type(item) is tuple]
        while pending:  # `t = (t, t)` doubles what every later use must walk
            _count_steps(len(pending[-1]))
            pending += [item for item in pending.pop() if type(item) is tuple]
        return items

    _List = _Tuple

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(*(self.visit(part) if part else None for part in (node.lower, node.upper, node.step)))

    def _Lambda(self, node: ast.Lambda) -> Any:
        return self.closure(node)

    def _BinOp(self, node: ast.BinOp) -> Any:
        chain = [node]  # a + b + c + ... nests to the left, and may be far longer than Python's stack is deep
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.visit(chain[-1].left)
        for link in reversed(chain):
            if type(link.op) not in BINARY:
                raise unsupported(link.op)
            value = operate(BINARY[type(link.op)], value, self.visit(link.right))
        return value

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return operate("not", values.truth(value))
        if isinstance(node.op, ast.UAdd):
            return operate("mul", value, 1)
        return operate("neg" if isinstance(node.op, ast.USub) else "not", value)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        def step(left: Any, right: ast.expr) -> Any:
            sides = (lambda: self.visit(right), lambda: left)
            return self.choose(left, *(sides if isinstance(node.op, ast.And) else sides[::-1]))

        return reduce(step, node.values[1:], self.visit(node.values[0]))

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self.choose(self.visit(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def _Compare(self, node: ast.Compare) -> Any:
        def rest(left: Any, position: int) -> Any:
            right = self.visit(node.comparators[position])
            result = _compare(node.ops[position], left, right)
            if position + 1 == len(node.ops):
                return result
            return self.choose(result, lambda: rest(right, position + 1), lambda: False)

        return rest(self.visit(node.left), 0)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return subscript(self.visit(node.value), self.visit(node.slice))

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        member = getattr(type(owner), node.attr, None)
        if isinstance(member, Func):
            return Method(member, owner)
        if isinstance(owner, Handle | Aggregate):
            value = MISSING if node.attr.startswith("_") else getattr(owner, node.attr, MISSING)
            if value is MISSING:
                raise error(f"{values.describe(owner)} has no attribute {node.attr!r}")
            return Builtin(value) if inspect.ismethod(value) else value
        if isinstance(member, property) and isinstance(owner, tuple) and not values.is_static(owner):
            return self.call(member.fget if isinstance(member.fget, Func) else Func(member.fget), [owner], {})
        if isinstance(owner, Node | Weak | Complex | View) or (values.is_literal(owner) and node.attr == "dtype"):
            value = _runtime_attribute(owner, node.attr)
        else:
            try:
                value = current().guards.attribute(owner, node.attr)
            except Exception as problem:
                raise error(f"reading {node.attr!r} raised {type(problem).__name__}: {problem}") from problem
            value = values.adopt(value)
        if value is MISSING:
            name = getattr(owner, "__name__", None) or values.describe(owner)
            raise error(f"{name} has no attribute {node.attr!r}")
        return value

    def _Call(self, node: ast.Call) -> Any:
        function, context = self.visit(node.func), current()
        if context.level and (function is breakpoint or (function is print and not printing.is_kept())):
            return None  # its argument may be any Python expression
        args = self.spread(node.args)
        if any(keyword.arg is None for keyword in node.keywords):
            raise error("** arguments are not supported in a kernel")
        kwargs = {str(keyword.arg): self.visit(keyword.value) for keyword in node.keywords}
        context.site = self.filename, node.end_lineno, node.end_col_offset
        return self.call(function, args, kwargs)

    def _GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp) -> Any:
        def produce(clauses: Sequence[ast.comprehension]) -> Iterator[Any]:
            if not clauses:
                yield self.visit(node.elt)
                return
            for item in items_of(self.visit(clauses[0].iter)):
                self.bind(clauses[0].target, item)
                tests = (values.truth(self.visit(test)) for test in clauses[0].ifs)
                verdict = next((test for test in tests if test is not True), True)
                if not isinstance(verdict, bool):
                    raise error("a comprehension's condition must be known at compile time")
                if verdict:
                    yield from produce(clauses[1:])

        if any(isinstance(part, ast.NamedExpr | ast.Lambda) for part in ast.walk(node)):
            raise error("`:=` and lambda are not supported inside a comprehension; use a loop")
        outer = self.names
        self.names = dict(outer)
        items = tuple(produce(node.generators))
        self.names = outer
        return items

    _ListComp = _GeneratorExp


def subscript(owner: Any, key: Any) -> Any:
    """`owner[key]`."""
    if isinstance(owner, Indexed):
        return owner._subscript(key)
    if isinstance(owner, View):
        return small.each_element(lambda at: owner.load(views.index_of(owner, at), 1, None), key, len(owner.shape))
    if isinstance(owner, Node | Weak) and values.common([owner]).width > 1:
        return operators.lane(owner, key)
    if isinstance(owner, tuple | range | dict | str) and not isinstance(owner, Complex | Aggregate):
        if isinstance(owner, values.Table) and type(key) is tuple:
            return reduce(subscript, key, owner)
        if isinstance(key, Node | Weak) and isinstance(owner, tuple):
            return operators.lane(owner, key)
        try:
            return owner[key]
        except (LookupError, TypeError, ValueError) as problem:
            raise error(f"cannot index {values.describe(owner)} with {values.describe(key)}: {problem}") from None
    raise error(f"{values.describe(owner)} cannot be indexed")


def _compare(op: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        if left is not None and right is not None and not values.is_static((left, right)):
            raise error("`is` compares compile-time objects; use == on run-time values")
        return (left is right) == isinstance(op, ast.Is)
    if isinstance(op, ast.In | ast.NotIn):
        if isinstance(right, Range) and right.step == 1 and values.dtype_of(left).is_integer:
            within = operate("and", operate("le", right.start, left), operate("lt", left, right.stop))
            return within if isinstance(op, ast.In) else operate("not", within)
        found = reduce(lambda so_far, item: operate("or", so_far, operate("eq", left, item)), items_of(right), False)
        return found if isinstance(op, ast.In) else operate("not", found)
    return operate(_COMPARISONS[type(op)], *((right, left) if isinstance(op, ast.Gt | ast.GtE) else (left, right)))


def extents(view: View) -> tuple[Any, ...]:
    """A view's shape, with Python ints where it is known at compile time."""
    return tuple(extent and (extent.attr if extent.op == "const" else Weak(extent)) for extent in view.shape)


def _runtime_attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, View):
        if name == "size":
            return reduce(lambda size, extent: operate("mul", size, extent), extents(owner), 1)
        return {"shape": extents(owner), "ndim": len(owner.shape), "dtype": owner.dtype}.get(name, MISSING)
    real, imag = owner if isinstance(owner, Complex) else (owner, None)
    if name == "dtype":
        return values.dtype_of(owner)
    if name == "width":
        return values.common([real]).width
    if name == "astype":
        return Builtin(lambda dtype: values.cast(owner, dtypes.as_dtype(dtype)))
    if name == "conjugate":
        return Builtin(lambda: owner if imag is None else Complex(real, operate("neg", imag)))
    if name == "imag" and imag is None:
        return values.convert(0, dtypes.widened(values.dtype_of(owner)))
    return {"real": real, "imag": imag}.get(name, MISSING)
