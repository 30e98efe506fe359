"""Draws the rows, and checks and times each one."""

from __future__ import annotations

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import ext
from ext.cli.benchmark.inputs import Draw, Input
from ext.cli.benchmark.libraries import Library
from ext.cli.benchmark.workloads import WORKLOADS, Workload

_LEAST_BYTES = 1 << 14
_CACHE_BYTES, _MAX_SETS = 1 << 27, 4  # inputs rotate, so that large ones do not stay in the cache
# Waking a GPU and waiting for it can take half a millisecond, which a batch must dwarf.
_BATCH_SECONDS, _BATCHES, _SLOW_SECONDS, _MAX_CALLS = 0.01, 5, 0.02, 500


class DrawnCase(NamedTuple):
    """A workload, with its arguments drawn."""

    workload: Workload
    drawn: tuple[Any, ...]
    nbytes: int

    @property
    def label(self) -> str:
        """The op and its arguments."""
        return f"{'grad ' * self.workload.gradient}{self.workload.name}({', '.join(map(str, self.drawn))})"


class Measurement(NamedTuple):
    """One measurement. `nbytes` is the size of the largest input or result, and `moved` counts each of them once."""

    family: str
    work: str
    nbytes: int
    moved: int = 0
    seconds: float | None = None
    peer: str | None = None
    peer_seconds: float | None = None
    #: What was wrong with the result, or what was raised.
    problem: str | None = None


def cases(libraries: Sequence[Library], seed: int, largest: int, least: int, rows: int, text: str) -> list[DrawnCase]:
    """At least `rows` cases for each family, and one for each workload. A family's sizes are spaced logarithmically."""
    dtypes = libraries[0].dtypes & frozenset().union(*(each.dtypes for each in libraries[1:]))
    usable = [each for each in WORKLOADS if any(each.calls.get(peer.kind) for peer in libraries[1:])]
    least, found = min(max(least, _LEAST_BYTES), largest), []
    for family in dict.fromkeys(each.family for each in usable):
        own, shuffler = [each for each in usable if each.family == family], random.Random(f"{seed} {family}")
        count = max(rows, len(own))
        shuffler.shuffle(own)
        for step, workload in zip(shuffler.sample(range(count), count), itertools.cycle(own)):
            nbytes = round(least * (largest / least) ** ((step + shuffler.random()) / count))
            case = DrawnCase(
                workload, tuple(workload.arguments(Draw(f"{seed} {family} {step}", nbytes, dtypes))), nbytes
            )
            found += [case] * any(word in f"{family} {case.label}" for word in text.split("|"))
    return found


def _runner(library: Library, case: DrawnCase, widened: bool = False) -> Callable[[], Any]:
    function = case.workload.calls[library.kind]
    assert function
    call, args = partial(function, library.module), library.arguments(case.drawn, widened)
    floats = [k for k, each in enumerate(case.drawn) if isinstance(each, Input) and each.dtype.is_float]
    if not case.workload.gradient:
        return partial(call, *args)
    grad = Input(tuple(call(*args).shape), case.drawn[floats[0]].dtype, -1, 1, "dense")
    run: Callable[[], Any] = library.with_gradients(
        call, args, floats, library.arguments([*[None] * len(args), grad], widened)[-1]
    )
    return run


def _results(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _disagreement(case: DrawnCase, ours: Library, result: Any, peer: Library) -> str | None:
    """How a result differs from the peer's, which computes in at least float32."""
    narrow = any(isinstance(each, Input) and each.dtype.is_narrow_float for each in case.drawn)
    for found, expected in zip(_results(result), _results(_runner(peer, case, widened=True)()), strict=True):
        if found.shape != tuple(expected.shape):
            return f"the shape is {found.shape}, and {peer.name} gives {tuple(expected.shape)}"
        a, b = (each.astype(complex) for each in (ours.sample(found), peer.sample(expected)))
        a, b = (abs(a), abs(b)) if case.workload.check == "sizes" else (a, b)
        if case.workload.check == "moments":
            error = (abs(a.mean() - b.mean()) + abs(a.std() - b.std())) / b.std()
            allowed = 12 / math.sqrt(a.size)
        else:
            # A result that overflows a float16 is left out. One that cancels may be all rounding error.
            kept = abs(b) < (6e4 if found.dtype is ext.float16 else math.inf)
            scale = max(float(np.linalg.norm(b[kept])), 1e-3 if found.kind == "float" else 1e-30)
            error = np.linalg.norm(a[kept] - b[kept]) / scale + np.isnan(b).any()
            allowed = 0 if found.kind != "float" else 0.03 if narrow else 2e-3
        if case.workload.check != "shape" and not error <= allowed:
            return f"the result differs from {peer.name}'s by {error:.2g}"
    return None


def _batch(library: Library, runs: Iterator[Callable[[], Any]], count: int) -> float:
    library.synchronize()
    start = time.perf_counter()
    for run in itertools.islice(runs, count):
        run()
    library.synchronize()
    return (time.perf_counter() - start) / count


def seconds(library: Library, runs: Sequence[Callable[[], Any]]) -> float:
    """Wall-clock time for each call, in the median of some batches."""
    cycle = itertools.cycle(runs)
    each = _batch(library, cycle, 2)
    if each >= _SLOW_SECONDS:
        return statistics.median(_batch(library, cycle, 1) for _ in range(3))
    each = _batch(library, cycle, min(math.ceil(_BATCH_SECONDS / each), _MAX_CALLS))
    count = min(math.ceil(_BATCH_SECONDS / each), _MAX_CALLS)
    return statistics.median(_batch(library, cycle, count) for _ in range(_BATCHES))


def measure(case: DrawnCase, ours: Library, peers: Sequence[Library]) -> Measurement:
    """Check a case against the first peer that has it, and time it beside the fastest."""
    inputs = [each for each in case.drawn if isinstance(each, Input)]
    able = [p for p in peers if case.workload.calls.get(p.kind) and all(each.dtype in p.dtypes for each in inputs)]
    row = Measurement(case.workload.family, case.label, case.nbytes)
    read = [math.prod(x.shape) * x.dtype.itemsize for x in inputs]
    if not able:
        return row
    sets = min(math.ceil(_CACHE_BYTES / sum(read)), _MAX_SETS) if sum(read) > 1 << 20 else 1
    try:
        result = _runner(ours, case)()
        written = [each.size * each.dtype.itemsize for each in _results(result)]
        problem = _disagreement(case, ours, result, able[0])
        del result
        own, *others = (seconds(each, [_runner(each, case) for _ in range(sets)]) for each in (ours, *able))
    except (ext.errors.ResourceLimit, ext.errors.Unsupported):  # the device cannot do it
        return row
    except ext.ExtError as error:
        return row._replace(problem=f"{type(error).__name__}: {error}")
    finally:
        for each in (ours, *able) if case.nbytes > 1 << 28 else ():
            each.release()
    # Ops that take their input for its shape alone read nothing.
    shape_only = case.workload.family == "random" or case.workload.name.removesuffix("_like") in _MADE
    sizes = written + ([] if shape_only else read[case.workload.name in _IN_PLACE :])
    moved = sum(written if case.workload.name in _SPARSE else sizes)
    return Measurement(*row[:2], max(sizes), moved, own, able[others.index(min(others))].name, min(others), problem)


_SPARSE = ("linalg.diagonal", "linalg.trace")  # these touch little of their input
_IN_PLACE = ("nn.paged_write",)  # these do not read their first argument
_MADE = ("zeros", "ones", "full", "arange", "linspace", "eye", "fft.fftfreq", "fft.rfftfreq")


def copy_rate(library: Library, nbytes: int) -> float:
    """The bytes that a plain copy reads and writes in a second."""
    x = ext.random.uniform(ext.random.key(0, device=library.device), nbytes // 4)
    return 2 * nbytes / seconds(library, [partial(ext.asarray, x, copy=True)])
