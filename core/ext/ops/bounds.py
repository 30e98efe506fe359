"""Bounds checks of index tensors, on their device. A GPU reports a bad index at the next read, so nothing waits.

Each host thread has its own report, so the error goes to the thread that used the index.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ext import dtypes
from ext import lang as kl
from ext.backend.device import Device
from ext.backend.host import HostEngine
from ext.backend.layout import Layout
from ext.dispatch import memory, watching
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, IntTensor, Mut
from ext.errors import OutOfBounds
from ext.kernels.gather import Check, checked
from ext.ops import arithmetic, checks, creation
from ext.ops.conversion import astype
from ext.ops.manipulation import reshape
from ext.ops.primitives import Primitives

# The ops that check indices. A report holds a 1-based position in this tuple, then the index and the extent.
_SUBJECTS = ("indexing", "take", "take_along_axis", "cross_entropy", "embedding", "index_add")
_REPORT = struct.Struct("3i")


@extension(name="ext")
class _Bounds:
    @staticmethod
    def in_range(index: IntTensor, extent: int, subject: str, from_end: bool) -> IntTensor:
        """The indices, made non-negative, in the default integer dtype. With `from_end`, negative ones are allowed."""
        wide = astype(index, checks.default_integer(index.device))
        least = -extent if from_end and index.dtype.category == "int" else 0
        bad = reshape((wide < least) | (wide >= extent), (1, -1, 1))
        watching.tell("unseen")  # so that a replay makes the whole call again, with its read
        with watching.only():
            if index.size and Primitives.reduce(bad, "max", dtypes.bool).item():
                raise _error(subject, "an index", extent)
        return arithmetic.where(wide < 0, wide + extent, wide)

    @staticmethod
    def raise_if_outside(index: IntTensor, target: Mut[DenseTensor]) -> None:
        """Wait for the bounds check of a write's indices. It is an op, so that replays repeat it."""
        device = index.device
        watching.tell("unseen")
        if (
            report := device.engine.cache.get("reports", None, DispatchTensor)
        ) is not None and device.backend != "meta":
            _raise_reported(device, report)


in_range = _Bounds.in_range
raise_if_outside = _Bounds.raise_if_outside


def _error(subject: str, what: str, extent: int) -> OutOfBounds:
    return OutOfBounds(f"{subject}: {what} is outside an axis of length {extent}")


@contextmanager
def checking(subject: str, index: DispatchTensor, extent: int, from_end: bool) -> Iterator[Check]:
    """A context for the launch of a kernel that passes these indices through `checked`."""
    device = index.device
    if index.size and not extent:
        raise _error(subject, "every index", 0)
    report = device.engine.cache.get("reports", None, DispatchTensor)
    if report is None:
        report = DispatchTensor(device, memory.PerThread(partial(_own_report, device)), Layout.of((3,), dtypes.int32))
        device.engine.cache.put("reports", None, report)
    yield report, _SUBJECTS.index(subject) + 1, from_end and index.dtype.category == "int"
    if isinstance(device.engine, HostEngine) and device.backend != "meta":
        watching.tell("verifying", partial(_raise_now, device, report), report)
        _raise_now(device, report)
    elif device.backend != "meta":
        watching.tell("afterwards", partial(_expect_report, device, report))
        _expect_report(device, report)


@kl.kernel
def _check(index: kl.In, out: kl.Out, extent: int, report: kl.InOut, subject: int, from_end: kl.Const[bool]) -> None:
    out[kl.global_id()] = checked(index[kl.global_id()], kl.cast(extent, out.dtype), report, subject, from_end)


@implements(in_range, KERNELS)
def _in_range(index: DispatchTensor, extent: int, subject: str, from_end: bool) -> DispatchTensor:
    out = creation.empty((index.size,), dtype=checks.default_integer(index.device), device=index.device)
    with checking(subject, index, extent, from_end) as check:
        _check.launch(reshape(index, -1), out, extent, *check, threads=index.size)
    return reshape(out, index.shape)


def _own_report(device: Device) -> Any:
    if device._reports.buffer is None:
        with watching.only():
            device._reports.buffer = creation.zeros(3, dtype=dtypes.int32, device=device)._storage.buffer
    return device._reports.buffer


def _expect_report(device: Device, report: DispatchTensor) -> None:
    device._reports.check = partial(_raise_reported, device, report)


def _raise_now(device: Device, report: DispatchTensor) -> None:
    _expect_report(device, report)  # so that the next read raises if this one is interrupted
    _raise_reported(device, report)


def _raise_reported(device: Device, report: DispatchTensor) -> None:
    subject, index, extent = _REPORT.unpack(device.engine.read(report._storage.buffer, 0, _REPORT.size).tobytes())
    device._reports.check = None  # only now: the wait may be interrupted
    if subject:
        device.engine.write(report._storage.buffer, np.zeros(12, np.uint8))
        raise _error(_SUBJECTS[subject - 1], f"index {index}", extent)
