"""Fuses consecutive ops of a stored sequence, as jitted functions.

An op is eligible if it fills its results, reports nothing and stays inside its arguments' layouts. It must also have
run under supervision with the same layouts. If anything goes wrong, the requests are run one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ext
from ext import DispatchTensor, serving
from ext.serving import Op, Storage, storage_of
from ext_backend_remote.protocol import Call, Free, Repeatable
from ext_backend_remote.server.holdings import Held, Holdings

_TOTAL = {
    "ext": "sum prod mean var std max min argmax argmin any all matmul concat stack convert clip vecdot full",
    "ext.primitives": "matrix_product",
    "ext.nn": "softmax log_softmax layer_norm rms_norm linear gelu silu relu sigmoid erf",
}
_IDS = frozenset(f"{home}.{name}" for home, names in _TOTAL.items() for name in names.split())


def is_fusible(op: Op) -> bool:
    """Whether an op needs no supervision, for layouts with which it has run."""
    return op.id.startswith("ext.") and not op.writes and (op.id in _IDS or op.elementwise is not None)


class Form(NamedTuple):
    """A signature that has already run, as a function of its tensors, with their layouts."""

    function: Callable[[Sequence[DispatchTensor]], Sequence[DispatchTensor]]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


class Fused:
    """Calls and frees. Handles are those of the sequence's own requests."""

    def __init__(self, requests: Sequence[Call | Free], forms: Sequence[Form], device: ext.Device) -> None:
        self.requests = requests
        calls = [each for each in requests if isinstance(each, Call)]
        sizes = {handle: x.nbytes for call, form in zip(calls, forms) for handle, x in zip(call.outputs, form.outputs)}
        freed = [each.handle for each in requests if isinstance(each, Free)]
        self._freed = [handle for handle in freed if handle not in sizes]
        self._made = {handle: sizes[handle] for handle in sizes.keys() - freed}
        #: The bytes that it reads of each earlier buffer.
        self._reaches: dict[int, int] = {}
        for call, form in zip(calls, forms):
            for handle, x in zip(call.inputs, form.inputs):
                if handle not in sizes:
                    self._reaches[handle] = max(self._reaches.get(handle, 0), x.end * x.dtype.itemsize)
        self._device, self._peak, self._temporaries, held = device, 0, list(sizes), 0
        for each in requests:
            held += sum(map(sizes.__getitem__, each.outputs)) if isinstance(each, Call) else -sizes.get(each.handle, 0)
            self._peak = max(self._peak, held)
        given, made = list(self._reaches), list(self._made)

        def run(storages: Sequence[Storage]) -> list[DispatchTensor]:
            known, results = dict(zip(given, storages)), dict[int, DispatchTensor]()
            for call, form in zip(calls, forms):
                inputs = [DispatchTensor(device, known[handle], x) for handle, x in zip(call.inputs, form.inputs)]
                results |= zip(call.outputs, form.function(inputs))
                known |= {handle: storage_of(results[handle]) for handle in call.outputs}
            return [results[handle] for handle in made]

        self._function = serving.fused(run, device)

    def run(self, holdings: Holdings, names: Mapping[int, int]) -> None:
        """Do it all, or raise and change nothing. `names` replaces some handles."""
        storages = [holdings.storage(names.get(handle, handle), reach) for handle, reach in self._reaches.items()]
        holdings.require_new([names.get(handle, handle) for handle in self._temporaries])
        holdings.require_room(self._peak)
        for (handle, nbytes), x in zip(self._made.items(), self._function(storages)):
            holdings.add(names.get(handle, handle), Held(nbytes, storage_of(x)))
        for handle in self._freed:
            holdings.free(names.get(handle, handle))


def with_runs(
    requests: Sequence[Repeatable], form_of: Callable[[Call], Form | None], device: ext.Device
) -> Iterator[Repeatable | Fused]:
    """The requests, with each run of two or more fusible calls as one. Within a run, a handle has one meaning."""
    run, forms, used, freed = list[Call | Free](), list[Form](), set[int](), set[int]()
    for each in (*requests, None):
        form = form_of(each) if isinstance(each, Call) else None
        if form and isinstance(each, Call):
            fits = used.isdisjoint(each.outputs) and freed.isdisjoint(each.inputs)
        else:
            fits = isinstance(each, Free) and each.handle not in freed
        if not fits:
            yield from [Fused(run, forms, device)] if len(forms) > 1 else run
            run, forms, used, freed = [], [], set(), set()
        if form and isinstance(each, Call):
            run.append(each)
            forms.append(form)
            used.update(each.inputs, each.outputs)
        elif isinstance(each, Free):
            run.append(each)
            used.add(each.handle)
            freed.add(each.handle)
        elif each:
            yield each
