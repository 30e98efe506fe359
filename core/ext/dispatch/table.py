"""The table: (op, backend, autodiff) -> entry. Every op's call, built-in or not, is routed by it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from ext import debug
from ext.backend.device import Device
from ext.backend.plugins import registry
from ext.dispatch import entries, levels, natives, watching
from ext.dispatch.spec import Entry, Implementation, Op
from ext.errors import NoGradient, Unsupported

KERNELS = "<kernels>"


class Route(NamedTuple):
    """One way to serve a key. `make` takes the entry to call when this one declines."""

    label: str
    make: Callable[[Entry], Entry]


class Services:
    """What the table needs from higher layers. `ext.wiring` sets them."""

    #: The routes of a tracked call.
    tracked_routes: Callable[[Op, str], list[Route]]
    #: Wraps a built-in op's entry, so that repeated calls replay its launches.
    replaying: Callable[[Op, str, Entry], Entry]


services = Services()


def entry(op: Op, backend: str, autodiff: bool) -> Entry:
    """The entry under a key."""
    return (op.tracked if autodiff else op.plain).get(backend) or resolve(op, backend, autodiff)


def call(op: Op, device: Device, autodiff: bool, args: Sequence[Any]) -> Any:
    """Run the entry on checked arguments, through this thread's watchers."""
    found = entry(op, device.row, autodiff)
    if watching.watchers and device.level is None:
        return watching.around("calling", partial(found, device, *args), op, device, args)
    return found(device, *args)


def resolve(op: Op, row: str, autodiff: bool) -> Entry:
    """Build a missing entry: its routes in order, then the error that says why none applied."""
    backend = row.removesuffix(levels.TRANSFORMED)
    if backend != row and not autodiff:
        return op.plain.setdefault(row, lambda device, *args: device.level.call(op, device, *args))
    revision, found = op.revision, routes(op, backend, autodiff)
    made = refusal(op, backend, autodiff, bool(found))
    for route in reversed(found):
        made = route.make(_logged(op, route.label, made, declined=True) if debug.level else made)
    if debug.level and found:
        made = _logged(op, found[0].label + " (tracked)" * autodiff, made, declined=False)
    if found and not autodiff and op.id.startswith("ext."):
        made = services.replaying(op, backend, made)
    (op.tracked if autodiff else op.plain)[row] = made
    # A plugin or another thread may have registered something meanwhile.
    return made if op.revision == revision else resolve(op, row, autodiff)


def routes(op: Op, backend: str, autodiff: bool) -> list[Route]:
    """The ways to serve a key, in the order in which they are tried."""
    registry.implement(backend)
    if op.options.backends and backend not in (*op.options.backends, "meta"):
        return []
    if autodiff:
        return services.tracked_routes(op, backend)
    provider = registry.backend(backend)
    found = []
    if own := op.implementations.get((backend, False)):
        found.append(Route("native", partial(natives.native_entry if own.native else entries.tensor_entry, op, own)))
    if catch_all := provider.catch_all(op):
        every = Implementation(catch_all, catch_all)
        found.append(Route("catch-all", partial(entries.tensor_entry, op, every, with_device=True)))
    if provider.language and (kernel := op.implementations.get((KERNELS, False))):
        found.append(Route("kernel", partial(entries.tensor_entry, op, kernel)))
    if op.default:
        found.append(Route("default", partial(entries.tensor_entry, op, op.default)))
    return found


def refusal(op: Op, backend: str, autodiff: bool, declined: bool) -> Entry:
    """The entry after a key's last route, which raises the reason why none served."""
    return partial(_refuse, op, declined, autodiff and bool(routes(op, backend, False)))


def _refuse(op: Op, declined: bool, runs_untracked: bool, device: Device, *args: Any) -> NoReturn:
    backend = device.backend
    if runs_untracked:
        remedy = "add an @ext.backward rule" if op.options.autodiff else "declare its extension with autodiff=True"
        raise NoGradient(f"{op.name} has no gradient on {backend}, and an argument is tracked; {remedy}, or detach it")
    if backend == "meta":
        raise Unsupported(f"{op.name}: meta cannot tell the shape of its result; add an @ext.shapes rule")
    if op.options.backends and backend not in op.options.backends:
        raise Unsupported(f"{op.name} is not declared for {backend}; it runs on {', '.join(op.options.backends)}")
    if declined:
        given = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for _, tensor, _ in op.tensors(args))
        raise Unsupported(f"{op.name}: every implementation for {backend} declined these arguments ({given})")
    where = sorted(
        "backends with a compiler" if key == KERNELS else key for key, tracked in op.implementations if not tracked
    )
    raise Unsupported(
        f"{op.name} has no implementation for {backend}; it runs on {', '.join(where) or 'no backend yet'}. "
        f"Register one with {'ext.fft.register' if op.id == 'ext.fft.transform' else '@ext.implements'}"
    )


def _logged(op: Op, label: str, inner: Entry, declined: bool) -> Entry:
    def logged(device: Device, *args: Any) -> Any:
        given = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for _, tensor, _ in op.tensors(args))
        debug.log(f"{op.name}({given}) on {device}: {label}" + " declined" * declined)
        if debug.level < debug.TIMINGS or declined or op.is_async:
            return inner(device, *args)
        start = time.perf_counter()
        result = inner(device, *args)
        device.engine.synchronize()
        debug.log(f"{op.name} took {(time.perf_counter() - start) * 1e6:.1f} us")
        return result

    return logged
