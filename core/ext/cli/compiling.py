"""`ext compile FILE:KERNEL --target NAME`: a kernel's generated code, with no device."""

from __future__ import annotations

import argparse
import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ext
from ext import dtypes
from ext.backend import known
from ext.backend.plugins import registry
from ext.cli.common import add_command, import_user_code
from ext.compiler import Compiler
from ext.errors import CompileError, InvalidArgument
from ext.lang import BlockKernel, aot
from ext.lang.frontend.functions import Func
from ext.lang.launchable import Launchable
from ext.lang.launching import Grid
from ext.lang.parameters import Role

_EXTENT, _WHOLE_EXTENT = 1024, 64
_TENSOR = re.compile(r"(\w+)\[([0-9, ]*)\]")
_SHORT = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}


def add_commands(commands: Any) -> None:
    """Add this module's command."""
    parser = add_command(commands, "compile", _compile)
    parser.add_argument(
        "kernel", metavar="FILE:KERNEL", help="a kl.kernel, kl.block or kl.elementwise in a file or a module"
    )
    parser.add_argument(
        "--target", required=True, metavar="NAME", help="a backend, or backend:architecture (cuda:sm_90)"
    )
    parser.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument: a tensor such as x=float16[64,128], a dtype, or a Python literal. "
        "A struct's field is NAME.FIELD. A tensor that is left out is float32, with the axes that its subscripts have",
    )
    parser.add_argument("--group", metavar="N[,N...]", help="the group's shape; 64 if the kernel needs one")
    parser.add_argument(
        "--grad", metavar="NAME[,NAME...]", help="also the derived kernels that give these tensors' gradients"
    )
    parser.add_argument("--explain", action="store_true", help="print only how it would run")
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="write the compiled code here, instead of printing source"
    )


def _compile(arguments: argparse.Namespace) -> None:
    """Compile a kernel for a target, and print the generated source. It needs no device."""
    path, _, name = arguments.kernel.rpartition(":")
    if not path:
        raise InvalidArgument(f"write FILE:KERNEL, not {arguments.kernel!r}")
    compiler, module = _target(arguments.target), import_user_code(path)
    subject = getattr(module, name, None)
    if not aot.is_compilable(subject):
        choices = ", ".join(key for key, value in vars(module).items() if aot.is_compilable(value))
        raise InvalidArgument(f"{path} has no kernel {name!r}; it has {choices or 'none'}")
    function, roles = aot.parameters_of(subject)
    given = dict(text.partition("=")[::2] for text in arguments.arg)
    tracked = set(arguments.grad.split(",")) if arguments.grad else set()
    if unknown := (given.keys() | tracked) - {role.name for role in _leaves(roles)}:
        raise InvalidArgument(f"{name} has no parameter {', '.join(sorted(unknown))}")

    def value(role: Role) -> Any:
        if role.structs:
            return role.structs[0].struct(*map(value, role.structs[0].roles))
        found = _parse(given[role.name]) if role.name in given else _guess(function, role)
        return _tracked(role.name, found) if role.name in tracked else found

    args = list(map(value, roles))
    group = [int(n) if n.strip().isdecimal() else n for n in arguments.group.split(",")] if arguments.group else None
    if (tracked or arguments.explain) and not isinstance(subject, Launchable):
        raise InvalidArgument(f"--explain and --grad are for block kernels and thread kernels, and {name} is neither")
    for position, (kernel, explanation) in enumerate(_specialise(subject, args, compiler, group, arguments.target)):
        if arguments.explain:
            print(explanation)
            continue
        compiler.check(kernel)
        code = compiler.compile(kernel)
        if not arguments.output:
            mark = "//" if compiler.language not in ("llvm", "spirv", "ir") else ";"
            shown = explanation if tracked or isinstance(subject, BlockKernel) else ""
            print(*(f"{mark} {line}" for line in shown.splitlines()), compiler.source(kernel), sep="\n")
            continue
        file = Path(arguments.output)
        file = file.with_stem(f"{file.stem}.{position}") if position else file
        try:
            file.write_bytes(code or compiler.source(kernel).encode())
        except OSError as error:
            raise InvalidArgument(f"cannot write {file}: {error.strerror}") from error


def _leaves(roles: Sequence[Role]) -> list[Role]:
    """The roles, with each struct replaced by its fields."""
    return [leaf for role in roles for leaf in (_leaves(role.structs[0].roles) if role.structs else [role])]


def _tracked(name: str, arg: Any) -> Any:
    if not isinstance(arg, ext.DispatchTensor) or arg.kind != "float":
        raise InvalidArgument(f"--grad names {name}, which is no float tensor")
    return arg.track()


def _target(text: str) -> Compiler:
    name, _, architecture = text.partition(":")
    by_language = {entry.language: key for key, entry in known.KNOWN.items()}
    name = known.canonical(by_language.get(name, name))
    targets = registry.backend("ndarray" if name in ("ir", "meta") else name).targets()
    if not targets or (architecture and architecture not in targets):
        raise InvalidArgument(f"{name} has no target {architecture!r}; it has {', '.join(targets) or 'no compiler'}")
    return targets[architecture or next(iter(targets))]()


def _specialise(subject: Any, args: Sequence[Any], compiler: Compiler, group: Any, target: str) -> list[aot.Compiled]:
    """Specialise for the simplest launch that the kernel accepts. Its errors say when it needs groups or more axes."""
    rank = 1
    while True:
        extents = (_EXTENT,) * rank
        grid = Grid.of("compile", None, extents, group) if group else Grid(extents, None)
        try:
            return aot.with_gradient(subject, args, grid, compiler.properties, target)
        except CompileError as error:
            if "is outside this launch" in error.message and rank < 8:
                rank += 1
            elif "needs groups" in error.message and not group:
                group = 64
            else:
                raise


def _dtype(name: str) -> ext.DType:
    return dtypes.as_dtype(re.sub(r"^([a-z]{1,2})(?=\d)", lambda found: _SHORT.get(found[1], found[1]), name))


def _parse(text: str) -> Any:
    if tensor := _TENSOR.fullmatch(text):
        return ext.empty([int(n) for n in tensor[2].replace(",", " ").split()], dtype=_dtype(tensor[1]), device="meta")
    try:
        return dtypes.BY_NAME.get(text) or ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise InvalidArgument(f"cannot read {text!r}; write a tensor as float32[64,128], or a Python literal") from None


def _guess(function: Func, role: Role) -> Any:
    default = getattr(function.signature.parameters.get(role.name), "default", function.signature.empty)
    if default is not function.signature.empty and not (role.access and default is None):
        return default
    if role.access:
        shape = [_WHOLE_EXTENT if whole else _EXTENT for whole in _axes(function, role.name)]
        return ext.empty(shape, device="meta")
    if role.numbers or role.const == (bool,):
        return False
    raise InvalidArgument(f"{function.name} needs a value for {role.name}; pass --arg {role.name}=VALUE")


def _axes(function: Func, name: str) -> list[bool]:
    """For each axis of a tensor's first subscript, whether it is `:`."""
    for node in ast.walk(function.tree):
        match node:
            case ast.Subscript(owner, ast.Tuple(index)) | ast.Call(_, [owner, ast.Tuple(index), *_]):
                if ast.unparse(owner) == name:
                    return [isinstance(item, ast.Slice) for item in index]
    wholes = (node for node in ast.walk(function.tree) if isinstance(node, ast.Subscript))
    return [any(ast.unparse(node.value) == name and isinstance(node.slice, ast.Slice) for node in wholes)]
