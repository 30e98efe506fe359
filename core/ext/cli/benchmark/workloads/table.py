"""The table of workloads. A new op takes one call of `work`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ext.cli.benchmark.inputs import Draw

Arguments = Callable[[Draw], Sequence[Any]]
#: It takes a library's module, and then the arguments.
Call = Callable[..., Any]


class Workload(NamedTuple):
    """One op on one kind of arguments."""

    family: str
    #: Its path in `ext`, perhaps followed by a space and what sets this workload apart.
    name: str
    arguments: Arguments
    calls: dict[str, Call | None]
    #: Whether it also takes the gradients of the float arguments.
    gradient: bool
    #: What must agree: the "values", only their "sizes" or "moments", or only the "shape".
    check: str


WORKLOADS: list[Workload] = []


def _named(path: str) -> Call:
    return lambda library, *args: attrgetter(path)(library)(*args)


def work(
    family: str,
    names: str,
    arguments: Arguments,
    ours: Call | None = None,
    *,
    torch: Call | str | None = "",
    numpy: Call | str | None = "",
    gradient: bool = False,
    check: str = "values",
) -> None:
    """Put some ops, separated by commas, in a family.

    `ours` is by default the named op, called with the arguments. `torch` and `numpy` are by default the same call in
    those libraries; each may be another function's path, a call of its own, or None. With `gradient`, the op also
    joins the family of gradients.
    """
    for name in map(str.strip, names.split(",")):
        own = ours or _named(name.partition(" ")[0])
        peers = {"torch": torch, "numpy": numpy}
        calls = {key: (_named(call) if call else own) if isinstance(call, str) else call for key, call in peers.items()}
        WORKLOADS.append(Workload(family, name, arguments, {"ext": own, **calls}, False, check))
        if gradient:
            WORKLOADS.append(Workload("gradients", name, arguments, {"ext": own, "torch": calls["torch"]}, True, check))
