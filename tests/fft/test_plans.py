"""Who owns a plan, and the contract that a backend's FFT is held to."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support import required_device

import ext
from ext import errors, fft
from ext.dispatch import declare
from ext.fft.operation import transform
from ext.fft.planning import Plan
from ext.testing import assert_close

X = np.random.default_rng(0).standard_normal((2, 48)).astype(np.complex64)


def test_closing_an_engine_frees_its_plans_and_a_callers_cache_goes_on():
    device, cache = required_device("vulkan"), fft.PlanCache()
    store = device.engine.cache
    store.clear()
    before = store.stats("fft.device")
    for owner in (None, None, cache, cache):
        assert_close(fft.fft(ext.asarray(X, device=device), cache=owner), np.fft.fft(X))
    own, mine = store.stats("fft.device"), cache.stats()
    assert (own.entries, own.hits - before.hits, mine.entries, mine.hits, mine.misses) == (1, 3, 1, 1, 1)
    assert own.bytes > 0 and mine.bytes > 0 and store.stats("fft").entries == 1
    (held,) = (value for (namespace, _), (value, _) in store._items.items() if namespace == "fft.device")
    twiddles = weakref.ref(held.tables["stages0"])
    del held
    device.close()
    gc.collect()
    assert twiddles() is None and store.stats().bytes == 0
    ((plan, _),) = cache._items.values()
    assert isinstance(plan, Plan) and all(isinstance(table, np.ndarray) for table in plan.tables.values())
    assert_close(fft.fft(ext.asarray(X, device="vulkan"), cache=cache), np.fft.fft(X))
    assert cache.stats().hits == 2


@pytest.mark.slow
def test_a_cache_stays_within_its_bounds_over_many_lengths():
    executor, x = (
        fft.Executor(fft.PlanCache(max_entries=16, max_bytes=100_000), portable=True),
        ext.asarray(X, device="ndarray"),
    )
    for n in range(2, 501, 7):
        assert_close(executor.fft(x, n), np.fft.fft(X, n))
        assert executor.cache.stats().entries <= 16 and 0 < executor.cache.stats().bytes <= 100_000
    kept = executor.cache.stats()
    assert kept.evictions == 72 - kept.entries
    assert_close(executor.fft(x, 4999), np.fft.fft(X, 4999))  # its plan is larger than the whole cache
    assert executor.cache.stats()[:2] == kept[:2]
    executor.cache.clear()
    assert executor.cache.stats()[:2] == (0, 0)


def test_threads_evict_each_others_plans_in_flight():
    device, cache, results = required_device("vulkan"), fft.PlanCache(max_entries=1), {}

    def work(n):
        for _ in range(5):
            results[n] = fft.fft(ext.asarray(X, device=device), n, cache=cache)
            device.engine.cache.clear("fft.device")

    threads = [threading.Thread(target=work, args=(n,)) for n in (17, 19, 23, 48)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(results) == 4 and cache.stats().evictions
    for n, found in results.items():
        assert_close(found, np.fft.fft(X, n))


def test_pocketfft_puts_no_placeholder_in_a_cache(device):
    cache = fft.PlanCache()
    fft.fft(ext.asarray(X, device=device), cache=cache)
    assert cache.stats() == (0, 0, 0, 0, 0)


def test_both_owners_hold_real_plans_on_cpu():
    x, cache = ext.asarray(np.tile(X, (100, 1))), fft.PlanCache()
    store = x.device.engine.cache
    store.clear("fft")
    for owner in (cache, cache, None):
        assert_close(fft.fft(x, cache=owner), np.fft.fft(x.numpy()))
    assert (cache.stats().entries, cache.stats().hits, store.stats("fft").entries) == (1, 1, 1)
    assert cache.stats().bytes == store.stats("fft").bytes > 47 * 8  # it has that many twiddles


class Doubling(fft.Capability):
    def __init__(self):
        self.seen = []

    def check(self, x, spec):
        if spec.kind != "c2c":
            raise errors.Unsupported("only c2c")

    def execute(self, x, spec, plans):
        self.seen.append((x.strides, spec, plans))
        return x * 2 if spec.lengths != (3,) else x[0]


@pytest.fixture
def third_party(monkeypatch):
    op, capability = declare.op_of(transform), Doubling()
    fft.fft(ext.ones(2, device="ndarray"))
    monkeypatch.setattr(op, "implementations", dict(op.implementations))
    with pytest.raises(errors.SpecError, match="replace=True"):
        fft.register("ndarray", capability)
    fft.register("ndarray", capability, replace=True)
    yield capability
    op.refresh()


def test_a_registered_capability_gets_compact_input_a_spec_and_the_owner(third_party):
    x, cache = ext.asarray(X, device="ndarray"), fft.PlanCache()
    assert_close(fft.ifft(x.T, axis=0, norm="ortho", cache=cache), 2 * X.T)
    fft.fft(x)
    (strides, spec, plans), (_, _, default) = third_party.seen
    assert (strides, spec.axes, spec.lengths, spec.inverse, spec.scale) == ((2, 1), (0,), (48,), True, 48**-0.5)
    store = x.device.engine.cache
    assert (plans, default) == (("caller", cache, store), ("engine", store, store))


def test_a_refusal_is_final_and_a_wrong_result_is_caught(third_party):
    with pytest.raises(errors.Unsupported, match="only c2c"):
        fft.rfft(ext.ones(4, device="ndarray"))
    with pytest.raises(errors.ShapeError, match="Doubling gave"):
        fft.fft(ext.ones((2, 3), device="ndarray"))
