"""`kl.autotune`: times a launcher's candidate configurations, and remembers their ranking by device and size."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ext import debug, late
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.cache import DiskCache
from ext.dispatch import entries, trees, watching
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import InvalidArgument, KindMismatch, Refusal, ResourceLimit, Unsupported
from ext.lang.launching import LaunchPlan
from ext.lang.parameters import with_roles
from ext.lang.specialise import classify

R = TypeVar("R")

FORMAT_VERSION = 1
_DECLINING = (ResourceLimit, Refusal, Unsupported)
_QUIET_SECONDS = 2.0
_BATCH_SECONDS = 2e-3  # long enough to hide the timer's overhead


def is_on() -> bool:
    """Whether `EXT_AUTOTUNE` allows timing."""
    given = os.environ.get("EXT_AUTOTUNE", "")
    if given not in ("", "0", "1"):
        raise InvalidArgument(f"EXT_AUTOTUNE is {given!r}; use 0 or 1, or unset it")
    return given != "0"


def autotune(*candidates: Mapping[str, Any]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Decorate a function that launches kernels, so that it gets the fastest of these sets of keyword arguments.

    All candidates are timed at the first call for each device, class of layouts and power of two of the sizes. A
    candidate is skipped if it returns `NotImplemented`, or raises `ResourceLimit`, `Refusal` or `Unsupported`.

    >>> @kl.kernel
    ... def double_kernel(x: kl.InOut):
    ...     kl.store(x, kl.global_id(), kl.load(x, kl.global_id()) * 2)
    >>> @kl.autotune({"group": 32}, {"group": 128})
    ... def double(x, *, group):
    ...     double_kernel.launch(x, groups=-(-x.size // group), group=group)
    >>> x = ext.ones(3)
    >>> double(x)
    >>> x.tolist()
    [2.0, 2.0, 2.0]
    """
    if not candidates or not all(isinstance(each, Mapping) for each in candidates):
        raise KindMismatch("autotune takes one dict of keyword arguments for each candidate, the default first")

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        name = f"{function.__module__}.{function.__qualname__}"
        label = f"{name} {[{key: getattr(v, '__qualname__', v) for key, v in each.items()} for each in candidates]}"

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            runs = [functools.partial(function, *args, **{**each, **kwargs}) for each in candidates]
            result: R = fastest(function.__name__, label, runs, (args, kwargs))
            return result

        return call

    return decorate


def rank(name: str, label: str, runs: Sequence[Callable[[], Any]], arguments: Any) -> list[int]:
    """The candidates' positions, fastest first. `label` is their key in the disk cache."""
    return _ranked(name, label, runs, arguments)[0]


def _ranked(
    name: str, label: str, runs: Sequence[Callable[[], Any]], arguments: Any
) -> tuple[list[int], list[DispatchTensor]]:
    tensors: list[DispatchTensor] = []
    bucket = tuple(_bucket(arguments, tensors))
    if not tensors:
        raise KindMismatch(f"{name}: no argument is a tensor, so its device is unknown")
    device, order = tensors[0].device, list(range(len(runs)))
    if len(runs) > 1 and device.backend != "meta" and is_on():
        order = _ranking(name, device.root, (label, bucket), runs, tensors) or order
    return order, tensors


def fastest(name: str, label: str, runs: Sequence[Callable[[], Any]], arguments: Any) -> Any:
    """Run the fastest candidate that does not decline."""
    order, tensors = _ranked(name, label, runs, arguments)
    versions, first = [tensor._version() for tensor in tensors], None
    for position in order:
        try:
            result = runs[position]()
        except _DECLINING as error:
            result, first = NotImplemented, first or error
        if result is not NotImplemented:
            return result
        if versions != [tensor._version() for tensor in tensors]:
            raise Unsupported(f"{name}: candidate {position} declined after it had written to a tensor") from first
    if first:
        raise first
    raise Unsupported(f"{name}: every candidate declined these arguments")


def _bucket(value: Any, tensors: list[DispatchTensor]) -> Iterator[Any]:
    if value.__class__ is DispatchTensor:
        tensors.append(value)
        yield classify(value._layout, 0)[0], *((n - 1).bit_length() for n in value.shape)
    elif hasattr(value, "__kernel_binding__"):
        key, parts, numbers = value.__kernel_binding__(False)
        yield key
        yield from _bucket((parts, numbers), tensors)
    elif children := trees.children(value):
        for step, child in children:
            yield step, *_bucket(child, tensors)
    elif value.__class__ is int:
        yield (value - 1).bit_length()
    else:
        yield value if isinstance(value, str | bool | None) else getattr(value, "name", type(value).__name__)


def _ranking(
    name: str, device: Device, key: tuple[Any, ...], runs: Sequence[Callable[[], Any]], given: Sequence[DispatchTensor]
) -> list[int] | None:
    engine = device.engine
    if order := engine.cache.get("tuning", key, list):
        return order
    target = engine.compiler.fingerprint if engine.compiler else ""
    file = hashlib.sha256(repr((FORMAT_VERSION, device.backend, device.description, target, key)).encode()).hexdigest()
    disk = DiskCache.from_environment()
    if stored := disk.get(file):
        order = json.loads(stored)
    elif any(tensor.tracked or tensor.device.level for tensor in given):
        pass  # a transform would record the trials
    elif all(watcher.allows_trials for watcher in watching.current()):
        watching.tell("trying")
        seconds = _timed(name, device, runs)
        order = sorted(range(len(runs)), key=seconds.__getitem__)
        disk.put(file, json.dumps(order).encode())
    engine.cache.put("tuning", key, order)
    return order


def _timed(name: str, device: Device, runs: Sequence[Callable[[], Any]]) -> list[float]:
    start, seconds = time.perf_counter(), []
    for position, run in enumerate(runs):
        if time.perf_counter() - start > _QUIET_SECONDS:
            debug.log(f"tuning {name} on {device}: candidate {position + 1} of {len(runs)}")
        try:
            seconds.append(_seconds(device, run))
        except _DECLINING:
            seconds.append(math.inf)
        if debug.level:
            debug.log(f"tuning {name}: candidate {position + 1} takes {seconds[-1] * 1e6:.1f} us")
    return seconds


def _seconds(device: Device, run: Callable[[], Any]) -> float:
    engine, backup = device.engine, _Backup()

    def batch(count: int) -> float:
        first = engine.mark()
        for _ in range(count):
            backup.restore(backup.read)  # each run must start from the same values
            run()
        return engine.seconds(first, engine.mark()) / count

    with watching.only():
        try:
            with watching.only(backup):
                if run() is NotImplemented:
                    return math.inf
            count = min(max(int(_BATCH_SECONDS / max(batch(1), 1e-9)), 1), 100)
            return min(batch(count) for _ in range(3))
        finally:
            backup.restore()


class _Backup(watching.Watcher):
    """Backs up each tensor that a candidate is about to write, unless the candidate allocated it."""

    def __init__(self) -> None:
        self.copies: list[tuple[DispatchTensor, DispatchTensor]] = []
        #: The storages whose values a candidate may read.
        self.read: set[Storage] = set()
        self._own: set[Storage] = set()

    def restore(self, only: set[Storage] | None = None) -> None:
        for target, copy in reversed(self.copies):
            if only is None or target._storage in only:
                late.assign(target, copy)

    def _save(self, tensor: DispatchTensor) -> None:
        if tensor._storage not in self._own:
            with watching.only():
                self.copies.append((tensor, late.copy(tensor)))

    def allocated(self, tensor: DispatchTensor) -> None:
        self._own.add(tensor._storage)

    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        for _, tensor, schema in op.tensors(args):
            for part in entries.parts(tensor):
                self.read.add(part._storage)
                if schema.written:
                    self._save(part)
        return proceed()

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: LaunchPlan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        layouts = (each for each in with_roles(plan.origin.roles, plan.origin.tokens) if isinstance(each[1], Layout))
        for (role, layout), storage in zip(layouts, storages):
            if role.access != "out":
                self.read.add(storage)
            if role.access != "in":
                self._save(DispatchTensor(device, storage, layout))
        proceed()
