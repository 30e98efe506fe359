"""The cpu backend's engine: threads, forks, pooled memory, caches and the matrix product."""

from __future__ import annotations

import gc
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent
from typing import Any

import numpy as np
import pytest

import ext
from ext import lang as kl
from ext.errors import InvalidArgument

backend = pytest.importorskip("ext_backend_cpu")
cores = pytest.importorskip("ext_backend_cpu.cores")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or lazily committed memory")

DOUBLING = """
import os, sys, numpy as np, ext
def check():
    x = np.arange(1 << 20, dtype=np.float32)
    assert np.array_equal((ext.asarray(x, device="cpu") * 2).numpy(), x * 2)
"""


@pytest.fixture
def cpu() -> ext.Device:
    return ext.device("cpu")


def run_python(code: str, **environment: str) -> None:
    """A script, after `DOUBLING`, ends well and prints nothing."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", DOUBLING + dedent(code)]
    environment = {**os.environ, "EXT_NUM_THREADS": "3", **environment}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_listing_the_backend_does_not_load_llvm() -> None:
    run_python("""
        import ext_backend_cpu
        assert ext_backend_cpu.CpuBackend().probe() and "llvmlite" not in sys.modules
    """)


def test_python_runs_while_a_kernel_does(cpu: ext.Device) -> None:
    @kl.kernel
    def wait(flags: kl.InOut) -> None:
        kl.atomic_add(flags, 0, 1)
        for _ in range(1 << 30):
            if kl.atomic_add(flags, 1, 0) != 0:
                flags[2] = 1
                break

    flags = ext.zeros(3, dtype=ext.int32, device=cpu)
    shared = flags._storage.buffer.view(np.int32)
    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(wait.launch, flags, threads=1)
        while not (shared[0] or running.done()):
            pass
        shared[1] = 1
        running.result()
    assert shared[2] == 1


def test_groups_run_on_several_threads_at_once() -> None:
    run_python('''
        from ext import lang as kl
        meet = kl.kernel("""def meet(count: kl.InOut, met: kl.Out):
            kl.atomic_add(count, 0, 1)
            for _ in range(1 << 30):
                if kl.atomic_add(count, 0, 0) == 3:
                    met[kl.group_id()] = 1
                    break
        """)
        count, met = (ext.zeros(n, dtype=ext.int32, device="cpu") for n in (1, 3))
        meet.launch(count, met, groups=3, group=1)
        assert met.numpy().all()
    ''')


def test_eight_python_threads_may_launch_at_once(cpu: ext.Device) -> None:
    @kl.kernel
    def tally(own: kl.InOut, counts: kl.InOut) -> None:
        i = kl.global_id()
        own[i] += 1
        kl.atomic_add(counts, i % 3, 1)

    size, turns, counts = 30_000, 40, ext.zeros(3, dtype=ext.int32, device=cpu)

    def work(_: int) -> Any:
        own = ext.zeros(size, dtype=ext.int32, device=cpu)
        for _ in range(turns):
            tally.launch(own, counts, threads=size)
        return own.numpy()

    with ThreadPoolExecutor(8) as executor:
        assert all((own == turns).all() for own in executor.map(work, range(8)))
    assert counts.numpy().tolist() == [8 * turns * size // 3] * 3


@linux_only
def test_workers_start_with_the_first_large_launch_and_end_with_the_device() -> None:
    run_python("""
        import time
        count = lambda: len(os.listdir("/proc/self/task"))
        before = count()
        ext.ones(8, device="cpu") + 1
        assert count() == before
        check()
        assert count() == before + 2
        ext.device("cpu").close()
        while count() > before:
            time.sleep(0.01)
        check()
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_other_threads_compile_and_launch_can_do_both() -> None:
    run_python(
        """
        import threading
        check()
        done = threading.Event()
        def compile_():
            for dtype in ext.dtypes.ALL:
                if not done.is_set() and dtype.is_integer:
                    ext.ones(9, dtype=dtype, device="cpu")
        def launch():
            while not done.is_set():
                check()
        threads = [threading.Thread(target=target) for target in (compile_, launch)]
        for thread in threads:
            thread.start()
        for _ in range(3):
            if not (child := os.fork()):
                check()
                os._exit(int((ext.ones(3, device="cpu") - 1).numpy().any()))
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        """,
        EXT_CACHE_BYTES="0",
    )


def test_a_second_process_compiles_nothing_and_a_truncated_entry_is_compiled_again(tmp_path: Path) -> None:
    run_python("check()", EXT_CACHE_DIR=str(tmp_path))
    run_python(
        """
        from ext_backend_cpu import toolchain
        toolchain.object_code = None
        check()
        assert "ext_backend_cpu.codegen" not in sys.modules
        """,
        EXT_CACHE_DIR=str(tmp_path),
    )
    entries = list(tmp_path.iterdir())
    assert len(entries) >= 2  # the kernel and the thread pool
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:300])
    run_python("check()", EXT_CACHE_DIR=str(tmp_path))


def test_pooled_memory_is_reused_only_when_its_last_view_has_gone(cpu: ext.Device) -> None:
    engine, size = cpu.engine, 3 << 20
    gc.collect()
    buffer = engine.allocate(size)
    address, view = buffer.ctypes.data, buffer.view(np.float32)[5:].reshape(-1, 1).T
    assert address % 64 == 0 and engine.from_native(view)[0] is buffer
    del buffer
    other = engine.allocate(size)
    assert other.ctypes.data != address
    del view
    assert engine.allocate(size).ctypes.data == address


def test_closing_the_device_frees_its_programs_and_leaves_numpy_views_whole() -> None:
    run_python("""
        import gc
        device = ext.device("cpu")
        x = ext.full(1 << 20, 3.0, device=device)
        view = device.engine.to_native(x._storage.buffer, x._layout, False)
        engines = lambda: sum(type(each).__name__ == "ExecutionEngine" for each in gc.get_objects())
        assert engines() == 2
        del x
        device.close()
        gc.collect()
        assert engines() == 1  # the thread pool's
        check()
        assert (view == 3).all()
    """)


def test_the_largest_arrays_fit_a_thread_with_a_small_stack(cpu: ext.Device) -> None:
    local, shared = cpu.properties.max_local_bytes // 4, cpu.properties.max_shared_bytes // 4

    @kl.kernel
    def fill(out: kl.Out) -> None:
        t, own, box = kl.local_id(), kl.local(local, ext.int32), kl.shared(shared, ext.int32)
        for k in range(local):
            own[k] = k + t
        box[shared - 1 - t] = kl.group_id()
        kl.barrier()
        out[kl.group_id(), t] = own[local - 1 - t] + box[shared - 1]

    out = ext.zeros((6, 40), dtype=ext.int32, device=cpu)
    fill.launch(ext.zeros_like(out), groups=6, group=40)  # compiling needs more stack than running does
    previous = threading.stack_size(1 << 17)
    try:
        with ThreadPoolExecutor(1) as executor:
            executor.submit(fill.launch, out, groups=6, group=40).result()
    finally:
        threading.stack_size(previous)
    assert (out.numpy() == np.arange(6)[:, None] + local - 1).all()


@linux_only
def test_offsets_reach_past_two_to_the_31(cpu: ext.Device) -> None:
    @kl.kernel
    def mark(x: kl.InOut) -> None:
        i = kl.global_id()
        x[x.shape[0] - 100 + i] = i
        x[(1 << 31) + i * i] = x[x.shape[0] - 100 + i] + 1

    x = ext.empty((1 << 32) + 50, dtype=ext.uint8, device=cpu)  # only the pages that are written exist
    mark.launch(x, threads=100)
    assert x[-100:].numpy().tolist() == list(range(100))
    assert x[(1 << 31) + 99 * 99].numpy() == 100
    del x
    cpu.engine.trim()


@linux_only
@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex64"])
def test_no_access_crosses_the_end_of_a_foreign_array(dtype: str) -> None:
    run_python(f"""
        import ctypes, mmap
        pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
        array = np.frombuffer(pages, "{dtype}", 37, mmap.PAGESIZE - 37 * np.dtype("{dtype}").itemsize)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(array.ctypes.data + array.nbytes), mmap.PAGESIZE, 0) == 0
        array[:] = 2
        device = ext.device("cpu")
        buffer, layout = device.engine.from_native(array)
        x = ext.DispatchTensor(device, ext.dispatch.tensor.Storage(buffer), layout)
        x[...] = x * x
        assert ext.sum(x).numpy() == 4 * 37 and (array == 4).all()
    """)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "complex128", "int32"])
def test_matrix_products_take_any_layout_and_sum_in_at_least_32_bits(cpu: ext.Device, name: str) -> None:
    rng, dtype = np.random.default_rng(0), ext.dtypes.as_dtype(name)
    a, b = rng.integers(0, 4, (2, 1, 9, 4000)), rng.integers(0, 4, (3, 7, 4000))
    x, y = (ext.asarray(each.astype(dtype.dtype), device=cpu) for each in (a, b))
    np.testing.assert_array_equal((x @ y.mT).numpy(), (a @ b.mT).astype(np.float32).astype(dtype.dtype))


def test_the_tightest_cgroup_above_the_process_limits_the_threads(tmp_path: Path) -> None:
    files = {
        "membership": "3:cpu,cpuacct:/job\n2:memory:/job\n0::/a/b\n",
        "a/b/cpu.max": "max 100000\n",
        "a/cpu.max": "250000 100000\n",
        "cpu/job/cpu.cfs_quota_us": "500000\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
        "cpu/cpu.cfs_quota_us": "-1\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cores.quotas(tmp_path / "membership", tmp_path)) == [3, 5]


@pytest.mark.parametrize(
    ("name", "value"), [("EXT_NUM_THREADS", "0"), ("EXT_NUM_THREADS", "all"), ("EXT_CPU_TARGET", "z80")]
)
def test_a_bad_setting_is_named(name: str, value: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidArgument, match=f"{name} is '{value}'"):
        backend.CpuBackend().open(0)


def test_tiled_products_match_numpy_and_leave_its_threads_as_they_were() -> None:
    run_python(
        """
        import itertools, threadpoolctl
        rng, before = np.random.default_rng(0), threadpoolctl.threadpool_info()
        layouts = [
            lambda x, put: put(x),
            lambda x, put: put(x.mT.copy()).mT,
            lambda x, put: put(np.concatenate([x, x], -1))[..., : x.shape[-1]],
            lambda x, put: put(x.repeat(2, -1))[..., ::2],
            lambda x, put: put(x[..., ::-1, :].copy())[..., ::-1, :],
        ]
        sizes = [(150, 90, 131), (1, 2000, 900), (900, 2000, 1), (1, 600_000, 1), (999, 1, 999), (2, 99_999, 9)]
        cases = [((), size) for size in sizes] + [((2, 2), (70, 80, 90)), ((30,), (1, 150, 150))]
        for (batch, (m, k, n)), dtype in zip(cases, itertools.cycle("fDdF")):
            a, b = (rng.integers(-2, 3, (*batch, *shape)).astype(dtype) for shape in ((m, k), (k, n)))
            lefts, rights = ([f(x, lambda y: ext.asarray(y, device="cpu")) for f in layouts] for x in (a, b))
            expected = a @ b
            assert all(np.array_equal((x @ y).numpy(), expected) for x in lefts for y in rights)
        assert threadpoolctl.threadpool_info() == before
        """,
        EXT_NUM_THREADS="6",
    )


def test_on_arm_a_worker_acquires_its_ticket_and_drops_prefetched_code_before_the_kernel():
    from ext_backend_cpu import toolchain, workers

    text = toolchain.assembly(workers.source("aarch64"), backend.NAMED["aarch64"])
    assert re.search(r"\b(ldaxr|casa)\b((?!\bblr\b).)*\bisb\b((?!\b(b|ret|cbn?z)\b).)*\bblr\b", text, re.DOTALL)
