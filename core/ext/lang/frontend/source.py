"""Finds a function's syntax tree: in a file, a notebook cell, a `python -c` command or a string."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import linecache
import os
import sys
import textwrap
import time
import types
from typing import Any, TypeAlias

from ext.errors import CompileError
from ext.lang.frontend.guards import CALLER, MISSING

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_IMPORTED_AT = time.time()


def lines_of(function: types.FunctionType) -> list[str]:
    """The function's source lines; empty if they are lost. Call it at definition time, since the file may be edited."""
    filename = function.__code__.co_filename
    if not filename.startswith("<"):
        earlier = linecache.getlines(filename) if filename in linecache.cache else []
        if _edited_lately(filename):
            if _compiles_to("".join(earlier), function.__code__):
                return earlier
            linecache.checkcache(filename)
            lines = linecache.getlines(filename, function.__globals__)
            return lines if _compiles_to("".join(lines), function.__code__) else []
    elif typed := _typed_at_the_prompt(function.__code__):
        return typed
    # `exec` gives its strings the same file name as `-c` does.
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        command = sys.orig_argv[len(sys.orig_argv) - len(sys.argv)]
        if _compiles_to(command, function.__code__):
            _register(filename, command)
        else:
            return []
    return linecache.getlines(filename, function.__globals__)


def parse(function: types.FunctionType, lines: list[str]) -> Definition:
    """The function's tree, with its file's line numbers."""
    code = function.__code__
    first = code.co_firstlineno
    try:
        if code.co_name == "<lambda>":
            return _find_lambda(code, ast.parse("".join(lines)))
        block = "".join(inspect.getblock(lines[first - 1 :]))
        indented = block[:1].isspace()
        tree: Any = ast.parse("if 1:\n" * indented + block).body[0]
        tree = ast.increment_lineno(tree.body[0] if indented else tree, first - 1 - indented)
    except (SyntaxError, IndexError, ValueError):
        tree = None
    except (RecursionError, MemoryError):
        raise CompileError(f"{code.co_name} is nested too deeply", ((code.co_filename, first),)) from None
    if isinstance(tree, ast.AsyncFunctionDef):
        raise CompileError(f"{code.co_name}: a kernel cannot be async", ((code.co_filename, tree.lineno),))
    if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
        raise CompileError(
            f"the source of {code.co_name} is not in {code.co_filename}, or has been edited there; "
            "define it in a file or a notebook, or pass the decorator its text"
        )
    return tree


def from_text(text: str, caller: types.FrameType) -> types.FunctionType:
    """Run source text in the caller's scope, plus `ext` and `kl`. Return the last function that it defines."""
    local = {} if caller.f_locals is caller.f_globals else caller.f_locals
    scope = {"ext": sys.modules["ext"], "kl": sys.modules["ext.lang"], **caller.f_globals, **local}
    text = textwrap.dedent(text)
    filename = f"<kernel {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]}>"
    _register(filename, text)
    try:
        tree = ast.parse(text, filename)
        definitions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        if not definitions:
            raise CompileError("the source text defines no function")
        definitions[-1].decorator_list = []
        names = dict(scope)
        exec(compile(tree, filename, "exec", dont_inherit=True), names)
    except CompileError:
        raise
    except Exception as error:
        trace = ((filename, getattr(error, "lineno", None) or 1),)
        raise CompileError(f"the source text does not run: {type(error).__name__}: {error}", trace) from error
    names[CALLER] = (caller.f_globals, {*local, *(key for key in names if names[key] is not scope.get(key, MISSING))})
    function = names[definitions[-1].name]
    if not isinstance(function, types.FunctionType):
        raise CompileError(f"the source text rebinds {definitions[-1].name}")
    return function


def _typed_at_the_prompt(code: types.CodeType) -> list[str]:
    """Since Python 3.13.3, the REPL stores its input under each code object instead of under a file name."""
    if code.co_filename == "<string>" or not hasattr(linecache, "_getlines_from_code"):
        return []
    lines: list[str] = linecache._getlines_from_code(code)
    if lines:
        _register(code.co_filename, "".join(lines))  # for error messages
    return lines


def _edited_lately(filename: str) -> bool:
    try:
        return os.stat(filename).st_mtime > _IMPORTED_AT - 1
    except OSError:
        return False


def _register(filename: str, text: str) -> None:
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)


def _compiles_to(text: str, code: types.CodeType) -> bool:
    """Whether `text` contains exactly this function."""
    return code in _code_in(text)


@functools.lru_cache(maxsize=4)  # every kernel of a file asks about the same text
def _code_in(text: str) -> list[types.CodeType]:
    try:
        found = [compile(text, "<string>", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for code in found:
        found += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return found


def _find_lambda(code: types.CodeType, module: ast.Module) -> ast.Lambda:
    # Several lambdas can share a line. Ours is the innermost whose body spans all the code's instructions.
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    found = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and all(
            (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)
            for start, end in spans
        )
        and tuple(arg.arg for arg in node.args.posonlyargs + node.args.args) == code.co_varnames[: code.co_argcount]
    ]
    if len(found) > 1 and not spans:
        raise ValueError
    return found[-1]
