"""Inputs that other runtimes got wrong, where the conformance suite cannot hold them: caches, and several processes."""

import sys

import pytest
from support import required_device, run

import ext
from ext import fft
from ext.fft import portable

WITHOUT_A_GPU = ["wgpu", "vulkan", "opencl"]  # tests/lang/test_caching.py has cpu, and processes that race
SCRIPT = """
import sys, ext
from ext import lang as kl

VALUE = int(sys.argv[1])

@kl.kernel
def store(out: kl.Out):
    out[0] = VALUE

for device in sys.argv[2:]:
    out = ext.empty(1, dtype=ext.int32, device=device)
    store.launch(out, threads=1)
    print(out.item())
"""


@pytest.mark.slow
def test_a_later_process_sees_a_changed_global_and_recompiles_a_cut_entry_on_every_backend(tmp_path):
    on_a_gpu = [each.name for each in ext.backends() if each.available and each.name in ("cuda", "rocm", "metal")]
    devices = [required_device(name).name for name in WITHOUT_A_GPU] + on_a_gpu
    script, cache = tmp_path / "script.py", tmp_path / "cache"
    script.write_text(SCRIPT)

    def compiles(value):
        done = run(sys.executable, script, value, *devices, env={"EXT_CACHE_DIR": cache, "EXT_DEBUG": 1})
        assert done.stdout.split() == [str(value)] * len(devices)
        return done.stderr.count("store compiled")

    assert compiles(123) == compiles(1234) == len(devices)
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-20])
    assert compiles(1234) == len(devices)


def test_a_cache_of_16_plans_stays_bounded_over_every_length_to_500(monkeypatch):
    # Each length is a kernel of its own. Only the plans are under test, so none is compiled.
    monkeypatch.setattr(portable, "launch_passes", lambda *args, **kwargs: None)
    cache = fft.PlanCache(max_entries=16)
    executor, x = fft.Executor(cache, portable=True), ext.ones(500, dtype=ext.complex64, device="ndarray")
    for n in range(2, 501):
        executor.fft(x[:n])
        assert cache.stats().entries == min(n - 1, 16) and cache.stats().bytes < 1 << 19
    cache.clear()
    assert cache.stats()[:2] == (0, 0)
