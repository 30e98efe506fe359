"""Ahead-of-time specialisation: a kernel's IR for a target, with no device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from ext.compiler import Kernel as KernelIR
from ext.compiler import Properties, reports
from ext.dispatch.declare import op_of
from ext.lang import launching
from ext.lang.derived import explaining, routing
from ext.lang.elementwise_ops import elementwise_of
from ext.lang.frontend.functions import Func
from ext.lang.launchable import Launchable
from ext.lang.launching import Grid
from ext.lang.parameters import Arguments, Role


def is_compilable(subject: Any) -> bool:
    """Whether this is a `kl.kernel`, a `kl.block` or a `kl.elementwise` op."""
    return isinstance(subject, Launchable) or isinstance(getattr(subject, "__ext_func__", None), Func)


def parameters_of(subject: Any) -> tuple[Func, Sequence[Role]]:
    """The function behind a kernel or an elementwise op, and its parameters' roles."""
    if isinstance(subject, Launchable):
        return subject._function, subject._roles
    return subject.__ext_func__, elementwise_of(op_of(subject)).pointwise.roles


def _compiled(properties: Properties) -> Properties:
    """Properties that make a block kernel compile.

    The interpreter's own would run it as Python, with no code to show.
    """
    return attrs.evolve(properties, intrinsics=properties.intrinsics - {"python"})


class Compiled(NamedTuple):
    """One kernel for a target, with the text of `explain`. An elementwise op's has no such text."""

    kernel: KernelIR
    explanation: str


def specialised(subject: Any, args: Sequence[Any], grid: Grid, properties: Properties) -> KernelIR:
    """The IR for arguments of these layouts, which may be on `meta`. An elementwise op ignores `grid`."""
    function, roles = parameters_of(subject)
    arguments, properties = Arguments(function.name), _compiled(properties)
    arguments.add(roles, args)
    if isinstance(subject, Launchable):
        origin = subject._origin(arguments, grid)
    else:
        origin = elementwise_of(op_of(subject)).pointwise.as_launch(arguments, None, properties)[0]
    return _kernel_of(origin, properties)


def with_gradient(subject: Any, args: Sequence[Any], grid: Grid, properties: Properties, target: str) -> list[Compiled]:
    """As `specialised`, with explanations. If some tensors are tracked, the backward kernels follow."""
    if not isinstance(subject, Launchable):
        return [Compiled(specialised(subject, args, grid, properties), "")]
    properties = _compiled(properties)
    return [
        Compiled(_kernel_of(call.origin, properties), explaining.describe(call, notes, properties, target))
        for call, notes in explaining.launches(routing.call_of(subject, args, grid), properties)
    ]


def _kernel_of(origin: launching.Origin, properties: Properties) -> KernelIR:
    kernel = launching.variant_for(origin, *launching.request_for(origin, range(len(origin.tokens))), properties).kernel
    return reports.without_reports(kernel) if reports.sites_of(kernel) else kernel
