"""The conformance suite's cases, and running one on a device."""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple

import ext
from ext.backend import PRIMITIVES
from ext.dispatch import declare, table
from ext.dtypes import DType
from ext.ops.primitives import Primitives

Check = Callable[..., None]

# Area -> whether its cases launch kernels of their own.
AREAS = {
    "transfers": False,
    "language": True,
    "numbers": True,
    "memory": True,
    "groups": True,
    "generated": True,
    "operands": True,
    "tiles": True,
    "ops": False,
    "arrays": False,
    "gradients": False,
    "quantized": True,
    "layers": True,
    "fft": False,
    "corners": False,
    "replay": False,
    "limits": True,
    "leaks": False,
}


class Skip(Exception):
    """A case does not apply to this device."""


class Outcome(NamedTuple):
    """How a case went. `detail` is the reason for a skip, or the traceback of a failure."""

    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


class Case(NamedTuple):
    """One rule that every backend keeps."""

    name: str
    area: str
    check: Callable[[ext.Device], None]
    dtypes: tuple[DType, ...]

    def run(self, device: ext.Device) -> Outcome:
        """Check the rule on a device."""
        try:
            if AREAS[self.area]:
                needs_compiler(device)
            needs(device, *self.dtypes)
            self.check(device)
            device.synchronize()
        except Skip as reason:
            return Outcome("skipped", str(reason))
        except Exception:
            return Outcome("failed", traceback.format_exc(limit=-6))
        return Outcome("passed")


_cases: list[Case] = []


def case(function: Check) -> Check:
    """Add a check of a device to its module's area."""
    return case_over([()])(function)


def case_over(items: Iterable[Any]) -> Callable[[Check], Check]:
    """Add a case for each item, whose parts the check also gets. It is skipped where a dtype among them is missing."""

    def add(function: Check) -> Check:
        area = function.__module__.rpartition(".")[2]
        for item in items:
            parts = item if isinstance(item, tuple) else (item,)
            label = f"[{'-'.join(map(str, parts))}]" if parts else ""
            check = partial(lambda given, device: function(device, *given), parts)
            needed = tuple(part for part in parts if isinstance(part, DType))
            _cases.append(Case(f"{area}.{function.__name__}{label}", area, check, needed))
        return function

    return add


def needs(device: ext.Device, *dtypes: DType) -> None:
    """Skip unless the device has these dtypes."""
    for dtype in dtypes:
        if dtype not in device.properties.dtypes:
            raise Skip(f"the device has no {dtype}")


def needs_compiler(device: ext.Device) -> None:
    """Skip unless the device runs kernels."""
    if device.engine.compiler is None:
        raise Skip("the backend has no compiler")


def needs_own_ops(device: ext.Device) -> None:
    """Skip unless the device runs a `kl.elementwise` function that it has not installed."""
    if device.engine.no_kernels:
        raise Skip(device.engine.no_kernels)


def cases() -> list[Case]:
    """Every case, area by area."""
    for area in AREAS:
        importlib.import_module(f"ext.testing.conformance.{area}")
    return sorted(_cases, key=lambda each: list(AREAS).index(each.area))


def missing_primitives(device: ext.Device) -> list[str]:
    """The primitives that a backend needs and nothing serves."""
    needed = [id for id in PRIMITIVES if device.engine.compiler is None or not id.endswith(".lanewise")]
    ops = {id: declare.op_of(getattr(Primitives, id.rpartition(".")[2])) for id in needed}
    return [id for id, op in ops.items() if not table.routes(op, device.backend, False)]
