"""The public API, against its record in api.txt. `python tests/project/test_api.py` adds what is new to the record."""

import argparse
import ast
import functools
import importlib
import inspect
import re
import sys
import types
from inspect import Parameter
from pathlib import Path

import pytest

import ext
from ext import cli
from ext.backend.plugins import registry

RECORD = Path(__file__).with_name("api.txt")
PARTS = "backend cache compiler errors fft interop lang linalg nn quant random testing tiles"
MODULES = ["ext", *(f"ext.{part}" for part in PARTS.split()), "ext_backend_remote.cluster"]
# In no `__all__`: what public functions return, and what the packages from `ext new-backend` depend on.
OTHERS = {
    "ext.tracing.function": ["Jitted"],
    "ext.tracing.profiling": ["Profile", "Row"],
    "ext.backend.opened": ["BackendStatus"],
    "ext.backend.contract": ["Hooks"],
    "ext.compiler.evaluate": ["FUNCTIONS", "convert"],
    "ext.compiler.serial": ["dumps", "listing", "loads"],
    "ext.dtypes": ["as_dtype", "widened"],
    "ext.ops.primitives": ["Primitives"],
}
# Users get these from functions, so their constructors may change.
HANDED_OUT = {
    "ext.DType", "ext.Device", "ext.Gradients", "ext.lang.Kernel", "ext.quant.Weights",
    "ext.tiles.Partitioning", "ext.tiles.Region", "ext.tiles.Tile", "ext.tracing.function.Jitted",
    "ext.tracing.profiling.Profile", "ext.backend.Pooled",
}  # fmt: skip
ALIASES = {"ext.Tensor"}  # their members are recorded under the class's own name
PLUMBING = {
    "__init__", "__new__", "__del__", "__repr__", "__str__", "__hash__", "__getattr__", "__setattr__", "__dir__",
    "__attrs_post_init__", "__kernel_binding__",
}  # fmt: skip
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def ours(cls):
    return [base for base in cls.__mro__ if re.match(r"ext[._]", base.__module__)]


def assigned(statements):
    """The names that a class's body binds."""
    for line in statements:
        match line:
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                yield name
            case ast.Assign(targets):
                yield from (node.id for each in targets for node in ast.walk(each) if isinstance(node, ast.Name))
            case ast.If(_, body):
                yield from assigned(body)


def members(cls, recorded_bases):
    """Public methods, operators and properties by name, and None for each attribute that holds data."""
    found = {}
    for base in reversed([base for base in ours(cls) if base is cls or base not in recorded_bases]):
        (tree,) = ast.parse(inspect.getsource(base)).body
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    found.setdefault(name, None)
        found |= {name: value if is_code(value := vars(base).get(name)) else None for name in assigned(tree.body)}
    if cls is ext.fft.Executor:  # its transforms come from __getattr__
        found |= dict.fromkeys(dir(cls()) - vars(object).keys() - found.keys())
    return {
        name: value
        for name, value in found.items()
        if not name.startswith("_") or (name.endswith("__") and value and name not in PLUMBING)
    }


@functools.cache
def public():
    """Every public object by its dotted name, and a line for each public base of a class."""
    listed = {name: importlib.import_module(name).__all__ for name in MODULES} | OTHERS
    found = {f"{home}.{name}": getattr(importlib.import_module(home), name) for home in listed for name in listed[home]}
    classes = {value: name for name, value in found.items() if inspect.isclass(value) and name not in ALIASES}
    for cls, name in classes.items():
        found |= {f"{name}.{key}": member for key, member in members(cls, classes).items()}
        for base in cls.__mro__[1:]:
            if base in classes or (base.__module__ == "builtins" and base not in Exception.__mro__):
                found[f"{name} derives from {classes.get(base, base.__name__)}"] = None
    return found


def is_code(value):
    """Whether it can have a docstring of its own, unlike a constant or an alias of a type."""
    return isinstance(value, property | functools.cached_property | types.ModuleType | type) or (
        inspect.isroutine(value) or hasattr(value, "__wrapped__")
    )


def parameters(name, value):
    """Such as "(x, /, axis=..., *, out=...)"; empty for what is not called."""
    function, is_member = getattr(value, "__func__", value), inspect.isclass(public().get(name.rpartition(".")[0]))
    if not (is_code(function) and callable(function)) or name in HANDED_OUT:
        return ""
    if inspect.isclass(value) and not any({"__init__", "__new__"} & vars(base).keys() for base in ours(value)):
        return ""
    if is_member and name.endswith("__") and not name.endswith(("__call__", "__dlpack__", "__array_namespace__")):
        return ""
    listed = list(inspect.signature(function).parameters.values())[is_member and type(value) is not staticmethod :]
    bare = [
        Parameter(each.name, each.kind, default=each.empty if each.default is each.empty else ...) for each in listed
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def commands():
    """Each command with its positional arguments as parameters, and each of its flags and choices."""
    parser, subparsers = cli.make_parser()
    registry.add_commands(subparsers)
    found = {}
    for name, command in {"ext": parser, **{f"ext {k}": v for k, v in subparsers.choices.items()}}.items():
        needed = []
        for action in command._actions:
            if isinstance(action, argparse._HelpAction | argparse._SubParsersAction):
                continue
            for flag in action.option_strings:
                found[f"{name} {flag}"] = "()" if action.nargs == 0 else "(value, /)"
            found |= {" ".join([name, *action.option_strings[:1], each]): "" for each in action.choices or ()}
            if not action.option_strings:
                needed.append({"?": "{}=...", "*": "*{}"}.get(action.nargs, "{}").format(action.dest))
        flags = [action.dest for action in command._actions if action.option_strings and action.required]
        found[name] = f"({', '.join([*needed, *(['*', *flags] if flags else [])])})"
    return found


@functools.cache
def current():
    return {name: parameters(name, value) for name, value in public().items()} | commands()


def recorded():
    """Names with their parameters. A name has a line for each form that it has had."""
    return set(re.findall(r"^([^(\n]+)(.*)$", RECORD.read_text(), re.MULTILINE))


def still_accepts(old, new):
    """Whether every call that the old parameters took means the same to the new ones."""
    if not old or not new:
        return not old
    before, after = (list(inspect.signature(eval(f"lambda {t[1:-1]}: 0")).parameters.values()) for t in (old, new))
    by_name, kept = {each.name: each for each in after if each.kind in NAMED}, {}
    for position, was in enumerate(before):
        if was.kind in STARRED:
            places = [n for n, each in enumerate(after) if each.kind is was.kind]
            if not places or (was.kind is Parameter.VAR_POSITIONAL and places != [position]):
                return False
            continue
        now = by_name.get(was.name)
        if was.kind in POSITIONAL:
            placed = next((each for each in after[position : position + 1] if each.kind in POSITIONAL), None)
            moved = was.name in (each.name for each in after if each is not placed)
            now = placed if placed is now or (was.kind not in NAMED and not moved) else None
        if now is None:
            return False
        kept[now.name] = was.default is was.empty
    return all(kept.get(each.name) for each in after if each.default is each.empty and each.kind not in STARRED)


def broken(record, now):
    return [
        f"{name}{old} " + (f"is now {name}{now[name]}" if name in now else "is gone")
        for name, old in sorted(record)
        if name not in now or not still_accepts(old, now[name])
    ]


def test_all_that_was_public_still_works():
    assert broken(recorded(), current()) == []


def test_all_that_is_public_is_recorded():
    assert current().items() - recorded() == set(), "run `python tests/project/test_api.py`"


def documented(name, value):
    if inspect.isclass(value):  # a named tuple makes up one from its fields
        return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")
    owner, _, member = name.rpartition(".")
    if inspect.isclass(cls := public().get(owner)):  # an override may leave it to its base
        return member.endswith("__") or inspect.getdoc(getattr(cls, member))
    return value.__doc__


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public().items() if is_code(value) and not documented(name, value)] == []


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("(renamed, /, b=..., c=..., d=..., *, k=..., more=...)", True),
        ("(a, b, c=..., k=...)", True),
        (None, False),
        ("", False),
        ("(a, /, b, *, k=...)", False),
        ("(a, /, b, c=...)", False),
        ("(a, /, b, renamed=..., *, k=...)", False),
        ("(a, /, b, new=..., c=..., *, k=...)", False),
        ("(b, a, c=..., *, k=...)", False),
        ("(a, b, /, c=..., *, k=...)", False),
        ("(a, /, b, *, c=..., k=...)", False),
        ("(a, /, b, c, *, k=...)", False),
        ("(a, /, b, c=..., *, k=..., new)", False),
    ],
)
def test_a_change_is_a_break_only_if_an_old_call_would_notice(new, works):
    assert (not broken({("f", "(a, /, b, c=..., *, k=...)")}, {} if new is None else {"f": new})) == works


if __name__ == "__main__":
    if problems := broken(recorded(), current()):
        sys.exit("\n".join(problems))
    RECORD.write_text("".join(f"{name}{text}\n" for name, text in sorted(recorded() | current().items())))
