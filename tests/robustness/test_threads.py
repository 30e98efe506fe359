"""Threads share tensors, caches and devices."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ext
from ext.errors import OutOfBounds


@pytest.fixture
def switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("jit", [False, True])
def test_a_bad_index_is_reported_to_the_thread_that_used_it(backend, jit, switching):
    x = ext.asarray(np.arange(4, dtype=np.float32), device=backend)
    take = ext.jit(ext.take) if jit else ext.take
    indices = [ext.asarray([10 + n if n % 2 else n // 2], dtype=ext.int32, device=backend) for n in range(8)]
    take(x, indices[0]), take(x, indices[0])
    queued = threading.Barrier(8, timeout=60)

    def outcome(n):
        try:
            try:
                taken = take(x, indices[n])
            finally:
                queued.wait()
            return taken.item()
        except OutOfBounds as error:
            return int(str(error).split()[2])

    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            assert list(pool.map(outcome, range(8))) == [0, 11, 1, 13, 2, 15, 3, 17]
    x.device.synchronize()
