"""Keeps a 32-bit word intact where its narrow elements are only unpacked and then packed again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ext.compiler.build import cast, emit
from ext.compiler.ir import Kernel, Node
from ext.compiler.rewrite import rewrite

_ALL = (1 << 32) - 1


class _Field(NamedTuple):
    """A word whose bits in `mask` are those of `source`, shifted left by `shift`.

    Other bits are zero, except `junk`.
    """

    source: Node
    shift: int = 0
    mask: int = _ALL
    junk: int = 0


def _is_word(node: Node) -> bool:
    return node.dtype.is_integer and node.dtype.bits == 32 and node.width == 1


def _field(node: Node, args: Sequence[Node], fields: Sequence[_Field]) -> _Field | None:
    """An instruction's result, in terms of its first operand's source."""
    source, shift, mask, junk = fields[0]
    if node.op == "cast":
        return fields[0]
    if node.op == "or":
        same = fields[1][:2] == (source, shift)
        return _Field(source, shift, mask | fields[1].mask, 0) if same and not junk | fields[1].junk else None
    if args[1].op != "const":
        return None
    by = args[1].attr
    if node.op == "and":
        return _Field(source, shift, mask & by, junk & by)
    if not 0 <= by < 32:
        return None
    if node.op == "shl":
        return _Field(source, shift + by, mask << by & _ALL, junk << by & _ALL)
    signs = (_ALL ^ _ALL >> by) * (node.dtype.category == "int")
    return _Field(source, shift - by, mask >> by, junk >> by | signs)


def keep_words(kernel: Kernel) -> Kernel:
    """Drop the masks that clear nothing, and the shifts that only undo each other."""
    known: dict[Node, _Field] = {}

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op not in ("cast", "or", "and", "shl", "shr") or not all(map(_is_word, (old, *args))):
            return None
        fields = [known.get(arg) or _Field(arg) for arg in args]
        found = _field(old, args, fields)
        if found is None:
            return None
        if found == _Field(found.source):
            return cast(found.source, old.dtype)
        new = (
            args[0]
            if found == fields[0] and old.op == "and" and not found.junk
            else emit(old.op, *args, dtype=old.dtype)
        )
        known[new] = found
        return new

    return rewrite(kernel, rule)
