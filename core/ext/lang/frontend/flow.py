"""Control flow in the front end: labelled scopes with exits, and their lowering to the IR's loops and breaks.

Every `if`, loop, `continue` and inlined function is a scope. Where its exits merge, each name that differs between them
becomes an IR variable, as a phi node would. A value's form is its type.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from ext import dtypes
from ext.compiler import build, opcodes
from ext.compiler.ir import Block, Node, cursor, runs_once, walk
from ext.errors import CompileError, DTypeError
from ext.lang.frontend import values
from ext.lang.frontend.guards import snapshot
from ext.lang.frontend.values import Aggregate, Carrier, Complex, Form, Weak

Names: TypeAlias = dict[str, Any]

_MAX_GUARD_NESTING = 12
_STRAIGHT = opcodes.LANEWISE | {"load", "var", "get", "set", "if", "loop", "break"}


@attrs.frozen
class Unusable:
    """The binding of a name that has no single value here. Only reading it is an error."""

    reason: str


UNSET = Unusable("may not have been assigned; give it a value before the branch or loop")


class Fixed:
    """The form of a compile-time value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and (other.value is self.value or snapshot(other.value) == snapshot(self.value))


class Items(NamedTuple):
    """The form of a tuple."""

    cls: type
    forms: tuple[Any, ...]


def join(options: Sequence[Any], changing: bool = False) -> Any:
    """The form that can hold all these values or forms. Equal literals stay literals, unless `changing`."""
    plain = [option.value if isinstance(option, Fixed) else option for option in options]
    if unusable := next((option for option in plain if isinstance(option, Unusable)), None):
        return Fixed(unusable)
    if carrier := next((option for option in plain if isinstance(option, Carrier)), None):
        form = carrier._joined(plain)
        return Fixed(Unusable(form)) if isinstance(form, str) else form
    tuples = [_items(option) for option in plain]
    if any(found and found.cls is Complex for found in tuples):
        tuples = [found or Items(Complex, (option, 0.0)) for found, option in zip(tuples, plain)]
    if all(found and issubclass(found.cls, Aggregate) for found in tuples):
        try:
            tuples = list(_in_one_layout(plain))
        except CompileError as problem:
            return Fixed(Unusable(f"depends on run-time control flow: {problem.message}"))
    first = tuples[0]
    if first and all(found and (found.cls, len(found.forms)) == (first.cls, len(first.forms)) for found in tuples):
        forms = tuple(join(column, changing) for column in zip(*(found.forms for found in tuples if found)))
        broken = (form for form in forms if isinstance(form, Fixed) and isinstance(form.value, Unusable))
        return next(broken, Items(first.cls, forms))
    runtime = any(isinstance(option, Node | Weak | Form) for option in plain) or (changing and values.is_real(plain[0]))
    if not runtime and all(Fixed(option) == Fixed(plain[0]) for option in plain):
        return Fixed(plain[0])
    try:
        return values.common(plain)
    except (CompileError, DTypeError):
        kinds = " or ".join(dict.fromkeys(map(_describe, plain)))
        return Fixed(Unusable(f"is {kinds}, depending on run-time control flow; give it one type"))


def _in_one_layout(records: Sequence[Any]) -> Iterator[Items]:
    """Only the first may be a form. The others are rearranged only to learn their forms, so that code is discarded."""
    first, *others = records
    cls: Any
    cls, (own, *rest) = (first.cls, first.forms) if isinstance(first, Items) else (type(first), first)
    layout = cls.common_layout([own.value if isinstance(own, Fixed) else own, *(each[0] for each in others)])
    yield Items(cls, (layout, *rest))
    for each in others:
        with build.into([]):
            arranged = each.arranged(layout)
        yield Items(cls, tuple(arranged))


def _items(option: Any) -> Items | None:
    if isinstance(option, Items | Form):
        return option if isinstance(option, Items) else None
    return Items(type(option), tuple(option)) if isinstance(option, tuple) else None


def _describe(option: Any) -> str:
    if isinstance(option, Form):
        option = Node("var", option.dtype, option.width)
    return values.describe(option.forms if isinstance(option, Items) else option)


class Variable:
    """IR variables, declared at the cursor, for a value of some form."""

    def __init__(self, form: Any) -> None:
        self.form = form
        self._parts = [Variable(part) for part in form.forms] if isinstance(form, Items) else []
        self._own = form._declared() if isinstance(form, Carrier) else None
        if isinstance(form, Form):
            self._node = build.emit("var", dtype=form.dtype, width=form.width)

    def set(self, value: Any) -> None:
        """Emit the assignment of a value that fits the form."""
        if self._own:
            self._own.set(value)
        if isinstance(self.form, Form):
            build.assign(self._node, values.convert(value, self.form.dtype, self.form.width))
        if isinstance(value, Aggregate) and self._parts:
            value = value.arranged(self.form.forms[0].value)
        for position, part in enumerate(self._parts):
            part.set(value[position] if isinstance(value, tuple) else (value, 0.0)[position])

    def get(self) -> Any:
        """Emit the reading of the value."""
        if self._own:
            return self._own.get()
        if isinstance(self.form, Items):
            return getattr(self.form.cls, "_make", tuple)([part.get() for part in self._parts])
        return self.form.wrap(build.get(self._node)) if isinstance(self.form, Form) else self.form.value


class Scope:
    """A region of code that starts at the cursor. Control leaves it only through `exit`."""

    def __init__(self, names: Names) -> None:
        self._start = len(cursor.block)
        self._before = dict(names)
        self._exits: list[tuple[Node, Names]] = []
        self._open = 0  # exits that still need a break

    def exit(self, names: Names) -> None:
        """Jump from the cursor to the end of the scope. The exit node's block later receives its assignments."""
        self._exits.append((build.emit("exit", attr=self, blocks=([],)), dict(names)))
        self._open += 1

    def mark(self) -> int:
        """A point to which `rewind` can go back."""
        return len(self._exits)

    def rewind(self, mark: int) -> None:
        """Forget the exits of discarded code."""
        del self._exits[mark:]
        self._open = mark

    def close(self, assigned: Iterable[str]) -> Names | None:
        """End the scope at the cursor. Returns the names from here on, or None if control never gets here."""
        block = cursor.block
        if not self._exits:
            return None
        if len(self._exits) == 1 and block[-1] is self._exits[0][0]:
            block.pop()
            return self._exits[0][1]
        body = block[self._start :]
        del block[self._start :]
        after, variables = self._before, {}
        for name in assigned:
            options = [names.get(name, UNSET) for _, names in self._exits]
            if any(option is not after.get(name, UNSET) for option in options):
                variables[name] = variable = Variable(join(options))
                for (node, _), option in zip(self._exits, options):
                    with build.into(node.blocks[0]):
                        variable.set(option)
        self._drop_final_exits(body, 0)
        if self._open:
            build.emit("scope", attr=self, blocks=(body,))
        else:
            block += body
        return after | {name: variable.get() for name, variable in variables.items()}

    def _drop_final_exits(self, block: Block, nesting: int) -> None:
        """Remove the exits that only fall through. The code after `if c: return` first moves into its else branch."""
        for position, node in enumerate(block[:-1] if nesting < _MAX_GUARD_NESTING else ()):
            ends = [side[-1].attr if side and side[-1].op == "exit" else None for side in node.blocks]
            if node.op == "if" and self in ends and None in ends:
                node.blocks[ends.index(None)].extend(block[position + 1 :])
                del block[position + 1 :]
                break
        if block and block[-1].op == "exit" and block[-1].attr is self:
            block += block.pop().blocks[0]
            self._open -= 1
        elif block and block[-1].op == "if":
            for side in block[-1].blocks:
                self._drop_final_exits(side, nesting + 1)


def can_speculate(block: Block) -> bool:
    """Whether a block is safe to run when its condition is false."""
    return all(node.op in opcodes.PURE for node in block)


def structured(block: Block) -> Block:
    """A finished block, with its scopes and exits lowered to loops and breaks."""
    with build.into([]) as result:
        _Structurer().block(block, None)
    return result


class _Structurer:
    """A break leaves one loop. An exit through several sets a flag, which is tested after each of them."""

    def __init__(self) -> None:
        self._flags: dict[Scope, Node] = {}

    def block(self, block: Block, innermost: Scope | None) -> dict[Scope, None]:
        """Emit a block, and return the scopes beyond `innermost` that it exits to."""
        escapes: dict[Scope, None] = {}
        for node in block:
            cursor.trace = node.trace
            if node.op == "exit":
                cursor.block += node.blocks[0]
                if node.attr is not innermost:
                    build.assign(self._flags.setdefault(node.attr, Node("var", dtypes.bool)), True)
                    escapes[node.attr] = None
                build.emit("break")
            elif node.op in ("scope", "loop", "for", "grid"):
                beyond = self._loop(node) if node.op in ("scope", "loop") else self._counted(node)
                for scope in beyond:
                    build.break_if(build.get(self._flags[scope]))
                escapes |= {scope: None for scope in beyond if scope is not innermost}
            elif node.op == "if":
                for side, target in zip(node.blocks, build.if_else(node.args[0])):
                    with target:
                        escapes |= self.block(side, innermost)
            else:
                cursor.block.append(node)
        return escapes

    def _counted(self, node: Node) -> dict[Scope, None]:
        with build.into([]) as inner:
            escapes = self.block(node.blocks[0], None)
        node.blocks = (inner,)
        cursor.block.append(node)
        return escapes

    def _loop(self, node: Node) -> dict[Scope, None]:
        body, repeats = node.blocks[0], node.op == "loop"
        if not repeats and len(body) == 1 and body[0].op == "loop":
            body, repeats = body[0].blocks[0], True
        with build.into([]) as inner:
            escapes = self.block(body, node.attr)
            if not repeats and not (inner and inner[-1].op == "break"):
                build.emit("break")
        if node.attr in self._flags:
            cursor.block.append(self._flags[node.attr])
        build.emit("loop", blocks=(inner,))
        return escapes


def without_branches(block: Block) -> Callable[[Node], Node] | None:
    """If-conversion: emit a finished block as straight-line code, and return a mapping of its values.

    If the block has a loop or a side effect, it emits nothing and returns None.
    """
    if not all(node.op in _STRAIGHT and (node.op != "loop" or runs_once(node)) for node in walk(block)):
        return None
    known: dict[Node, Node] = {}

    def run(nodes: Block, active: Node | None) -> Node | None:
        """Returns the condition under which control gets past the block. None means always."""
        for node in nodes:
            args = [known.get(arg, arg) for arg in node.args]
            if node.op == "if":
                tests = (args[0], ~args[0])
                ends = [run(side, active & test if active else test) for side, test in zip(node.blocks, tests)]
                leaves = any(each.op == "break" for side in node.blocks for each in walk(side))
                active = ends[0] | ends[1] if leaves and ends[0] and ends[1] else active
            elif node.op == "loop":
                run(node.blocks[0], active)
            elif node.op == "break":
                return build.const(False, dtypes.bool)
            elif node.op == "set":
                known[node.args[0]] = build.where(active, args[1], args[0]) if active else args[1]
            elif node.op in ("var", "get"):
                known[node] = args[0] if args else build.const(0, node.dtype)
            else:
                known[node] = build.emit(node.op, *args, dtype=node.dtype, attr=node.attr)
        return active

    run(block, None)
    return lambda node: known.get(node, node)
