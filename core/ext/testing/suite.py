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
from ext.testing import capabilities

Check = Callable[..., None]

# Area -> whether its cases launch kernels of their own.
AREAS = {
    "device": False,
    "transfers": False,
    "language": True,
    "numbers": True,
    "memory": True,
    "groups": True,
    "generated": True,
    "operands": True,
    "tiles": True,
    "blocks": True,
    "ops": False,
    "arrays": False,
    "gradients": False,
    "quantized": True,
    "layers": True,
    "fft": False,
    "linalg": True,
    "corners": False,
    "replay": False,
    "limits": True,
    "leaks": False,
}


class Skip(Exception):
    """A case does not apply to this device. That is a failure, unless `capabilities` expects this reason there."""


class Outcome(NamedTuple):
    """How a case went. `detail` is the reason for a skip, or what failed.

    >>> status, detail = ext.testing.Outcome("skipped", "the device has no float64")
    >>> status
    'skipped'
    """

    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


class Case(NamedTuple):
    """One rule that every backend must follow.

    >>> case: ext.testing.Case = next(each for each in ext.testing.cases() if each.area == "transfers")
    >>> case.run(ext.device("ndarray")).status
    'passed'
    """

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
            expected = capabilities.expected_skips(device)
            if expected is not None and str(reason) not in expected:
                return Outcome("failed", f"{device.backend} is not expected to skip a case for this reason: {reason}")
            return Outcome("skipped", str(reason))
        except Exception:
            return Outcome("failed", traceback.format_exc(limit=-6))
        return Outcome("passed")


_cases: list[Case] = []


def case(function: Check) -> Check:
    """Add a check of a device to its module's area."""
    return case_over([()])(function)


def case_over(items: Iterable[Any]) -> Callable[[Check], Check]:
    """Add a case for each item, whose parts are passed to the check. It is skipped if it needs a missing dtype."""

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


def needs(device: ext.Device, *wanted: DType | str) -> None:
    """Skip unless the device has these dtypes and these of `capabilities.HAS`."""
    for each in wanted:
        if isinstance(each, DType):
            if each not in device.properties.dtypes:
                raise Skip(capabilities.no_dtype(each))
        elif not capabilities.HAS[each](device):
            raise Skip(each)


def needs_compiler(device: ext.Device) -> None:
    """Skip unless the device runs kernels."""
    needs(device, capabilities.NO_COMPILER)


def needs_own_ops(device: ext.Device) -> None:
    """Skip unless the device runs a `kl.elementwise` function that it has not installed."""
    if device.engine.no_kernels:
        raise Skip(device.engine.no_kernels)


def cases() -> list[Case]:
    """Every case, area by area.

    >>> "blocks" in {case.area for case in ext.testing.cases()}
    True
    """
    for area in AREAS:
        importlib.import_module(f"ext.testing.conformance.{area}")
    return sorted(_cases, key=lambda each: list(AREAS).index(each.area))


def missing_primitives(device: ext.Device) -> list[str]:
    """The primitives that a backend needs and nothing serves.

    >>> ext.testing.missing_primitives(ext.device("ndarray"))
    []
    """
    needed = [id for id in PRIMITIVES if device.engine.compiler is None or not id.endswith(".lanewise")]
    ops = {id: declare.op_of(getattr(Primitives, id.rpartition(".")[2])) for id in needed}
    return [id for id, op in ops.items() if not table.routes(op, device.backend, False)]
