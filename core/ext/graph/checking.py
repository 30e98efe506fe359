"""`ext.jit(f, check=True)`: compares a replay with an eager call that starts from the same values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ext import dtypes, ops
from ext.autodiff.graph import attach
from ext.backend.layout import Layout
from ext.dispatch import entries, memory, trees
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import TracingError
from ext.graph.signatures import children, leaves, mapped, named
from ext.graph.steps import dense_tensors
from ext.graph.traces import Trace
from ext.lang.frontend.guards import snapshot


def compared(function: Callable[..., Any], trace: Trace, replay: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    """The replay's result. Its writes are kept, and the eager call's are not."""
    assert trace.program
    name = getattr(function, "__name__", "the function")
    written = {storage: slot for slot, storage in trace.program.written() if not isinstance(storage, memory.PerThread)}
    outside = list(trace.state.tensors())
    extents: dict[Storage, tuple[Any, int]] = {
        storage: (slot.device, slot.used_bytes) for storage, slot in written.items()
    }
    given = list(dense_tensors(leaves((args, kwargs))))
    for x in given:
        reach = extents.get(x._storage, (None, 0))[1]
        extents[x._storage] = x.device, max(reach, x._layout.end * x.dtype.itemsize)
    saved = {
        storage: device.engine.read(storage.buffer, 0, size).copy()
        for storage, (device, size) in extents.items()
        if size
    }
    # The function reaches a captured tensor by itself, so that cannot be a copy. It is restored instead.
    shared = written.keys() | {x._storage for _, x in outside}
    copies = {storage: _uploaded(extents[storage][0], saved[storage]) for storage in saved.keys() - shared}
    own_args, own_kwargs = mapped(lambda x: _moved(x, copies), (args, kwargs))
    watched = [(label, x) for label, x in outside if x._storage in written]

    try:
        eager = function(*own_args, **own_kwargs)
        expected = dict(_values([("the result", eager), *named(function, own_args, own_kwargs), *watched]))
    except Exception as error:
        failure: Exception | None = error
    else:
        failure = None
    finally:
        for storage in (saved.keys() & shared) - {each for each in saved if isinstance(each, memory.ReadOnly)}:
            extents[storage][0].engine.write(storage.buffer, saved[storage])
    result = replay()
    found = dict(_values([("the result", result), *named(function, args, kwargs), *watched]))
    if failure:
        raise TracingError(f"jit: {name} raises {failure!r} without jit, and its replay does not") from failure
    for label in found | expected:
        if difference := _difference(found.get(label, "absent"), expected.get(label, "absent")):
            raise TracingError(f"jit: a replay of {name} differs from an eager call: {label}{difference}")
    return result


def _uploaded(device: Any, data: Any) -> Storage:
    storage = memory.allocate(device, Layout.of((-(-data.size // 4),), dtypes.uint32))._storage
    device.engine.write(storage.buffer, data)
    return storage


def _moved(x: DispatchTensor, copies: Mapping[Storage, Storage]) -> DispatchTensor:
    if x._storage not in copies:
        return x
    plain = DispatchTensor(x.device, copies[x._storage], x._layout)
    return plain if x._node is None else attach(plain, x._node)


def _values(roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The leaves of some trees by their paths, with tensors copied to the host."""
    for label, value in roots:
        if isinstance(value, DispatchTensor):
            parts = list(entries.parts(value))
            for n, part in enumerate(parts):
                yield label if len(parts) == 1 else f"{label}.{list(value.parts)[n]}", _Host(part)
        elif found := children(value):
            yield from _values([(trees.show((label, step)), child) for step, child in found])
        else:
            yield label, value


class _Host:
    def __init__(self, x: DispatchTensor) -> None:
        self.dtype, self.array = x.dtype, x.numpy()

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.array.shape)}"


def _difference(found: Any, expected: Any) -> str | None:
    if not (isinstance(found, _Host) and isinstance(expected, _Host) and repr(found) == repr(expected)):
        same = found is expected or snapshot(found) == snapshot(expected)
        return None if same else f" is {found!r} in the replay, and {expected!r} without jit"
    a, b = found.array, expected.array
    if found.dtype.is_float or found.dtype.is_complex:
        # A fused matmul sums in another order. Its error goes with the size of the terms, and not of each sum.
        wide_a, wide_b = (each.astype(np.complex128 if found.dtype.is_complex else np.float64) for each in (a, b))
        eps = ops.finfo(found.dtype).eps
        slack = min(256 * eps, max(2 * eps, 1 / 64))
        scale = np.abs(wide_b[np.isfinite(wide_b)]).max(initial=0)
        agree = np.isclose(wide_a, wide_b, rtol=slack, atol=min(slack, 16 * eps) * scale, equal_nan=True)
    else:
        agree = a == b
    if agree.all():
        return None
    at = np.unravel_index(np.argmin(agree), agree.shape)
    return f"{[int(n) for n in at] if at else ''} is {a[at]} in the replay, and {b[at]} without jit"
