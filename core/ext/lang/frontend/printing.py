"""`print`, run-time `assert` and f-strings in a kernel, as `report` instructions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext import debug, dtypes
from ext.compiler import Node, build
from ext.compiler.arguments import View
from ext.lang.frontend import values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.values import Aggregate, Complex, Handle, Weak


class Text(Handle):
    """A string that holds run-time numbers: a template for `str.format`, and a scalar for each of its fields."""

    def __init__(self, template: str, fields: Sequence[Node] = ()) -> None:
        self._template, self._fields = template, tuple(fields)


def _literal(text: str) -> Text:
    return Text(text.replace("{", "{{").replace("}", "}}"))


def joined(parts: Sequence[Text], separator: str = "", around: Sequence[str] = ("", "")) -> Text:
    """Concatenate texts."""
    template = _literal(separator)._template.join(part._template for part in parts)
    return Text(around[0] + template + around[1], [field for part in parts for field in part._fields])


def settled(text: Text) -> Text | str:
    """A plain string, if the text holds no run-time number."""
    return text if text._fields else text._template.format()


def formatted(value: Any, spec: str = "") -> Text:
    """`format(value, spec)`. The spec applies to each lane of a vector, and to each part of a complex number."""
    if isinstance(value, Text):
        return value
    if isinstance(value, Aggregate) and (rows := value._rows()):
        return joined([formatted(row, spec) for row in rows], ", ", "[]")
    if isinstance(value, Handle) and current().level:
        return _literal(f"<{values.describe(value)}>")
    if isinstance(value, View | Handle | Aggregate):
        raise error(f"cannot print {values.describe(value)}; print its elements")
    if isinstance(value, Complex):
        return joined([formatted(part, spec) for part in value], ", ", ("complex(", ")"))
    if isinstance(value, tuple) and not values.is_static(value):
        return joined([formatted(item, spec) for item in value], ", ", ("(", ",)" if len(value) == 1 else ")"))
    node = values.bare(value) if isinstance(value, Node | Weak) else None
    try:
        text = format(value if node is None else dtypes.widened(node.dtype).dtype.type(0), spec)
    except (TypeError, ValueError) as problem:
        raise error(f"cannot format {values.describe(value)}: {problem}") from None
    if node is None:
        return _literal(text)
    node = build.cast(node, dtypes.widened(node.dtype))
    lanes = [Text(f"{{:{spec}}}" if spec else "{!s}", [build.lane(node, k)]) for k in range(node.width)]
    return lanes[0] if node.width == 1 else joined(lanes, " ", "[]")


def is_kept() -> bool:
    """Whether prints and asserts are compiled in. A block kernel that runs as Python uses Python's own."""
    context = current()
    offered = context.properties.intrinsics
    return not (context.level and "python" in offered) and (debug.level > 0 or "report" in offered)


def report(kind: str, text: Text) -> None:
    """Emit a "print" or a failed "assert", if they are kept."""
    if is_kept():
        build.emit("report", *text._fields, attr=(kind, text._template))


def print_values(*items: Any, sep: Any = " ", end: Any = None, flush: Any = False) -> None:
    """Python's `print`. Each call makes a line of its own, which starts with its source line and its thread."""
    if not isinstance(sep, str):
        raise error(f"print's sep must be a string, got {values.describe(sep)}")
    report("print", joined([formatted(item) for item in items], sep))
