"""Running out of memory, and not doing so."""

import gc
import itertools
import sys

import numpy as np
import pytest

import ext
from ext.backend import Pool, host, layout
from ext.cache import Store

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")


@linux
def test_libraries_reads_transforms_and_replays_trim_the_pool_before_they_give_up(scenario):
    scenario("host_shortage", MALLOC_MMAP_THRESHOLD_=1 << 17, MALLOC_ARENA_MAX=1, EXT_NUM_THREADS=1)


@linux
def test_a_full_device_raises_and_goes_on_working(backend, scenario):
    if backend == "wgpu" and ext.device(backend)._software:
        pytest.skip("lavapipe grants memory that it does not have, and wgpu does not tell the heap's size")
    scenario("shortage", backend)


def test_the_counts_of_a_pool_and_a_store_survive_ctrl_c_at_any_moment():
    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    for moment in itertools.count():
        pool, store, events = Pool(bytearray, len, max_spare_bytes=300), Store(2), itertools.count()
        try:
            sys.setprofile(interrupt)
            for size in (256, 256, 512, 1024, 512):
                pool.allocate(size)
                store.put("sizes", size, size, size)
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.setprofile(None)
        pool.trim()
        store.clear()
        assert (pool.bytes_in_use(), pool._spare_bytes, store._bytes) == (0, 0, 0), moment
    assert moment > 30


@pytest.mark.parametrize("jit", [False, True])
def test_new_shapes_and_more_calls_leave_memory_flat(backend, jit):
    device = ext.device(backend)
    function = ext.jit(ext.negative, max_traces=2) if jit else ext.negative

    def used(sizes):
        for size in sizes:
            x = ext.asarray(np.ones(size, np.float32), device=device)
            for _ in range(3):
                function(x)
        del x
        device.synchronize()
        # These are bounded, but at more entries than a test can afford to fill.
        for memo in (device._plans, layout._layouts, host._layouts):
            memo.clear()
        sys._clear_type_cache()
        gc.collect()
        return sys.getallocatedblocks(), device.engine.bytes_in_use()

    blocks, nbytes = used(range(5, 25))
    later_blocks, later_nbytes = used(range(25, 125))
    assert later_blocks - blocks < 300 and later_nbytes == nbytes
