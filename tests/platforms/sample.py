"""A quick check of the cpu backend for a slow emulator: conformance cases, threads, BLAS and weight files.

python sample.py COUNT [SEED] runs that many cases of the quick areas. `.ci/platforms` calls it.
"""

import os
import platform
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

import ext
from ext import testing
from ext.errors import BackendUnavailable
from ext_backend_cpu import openblas

QUICK_AREAS = ("transfers", "language", "memory", "groups")


def threads(device):
    """Launches that are large enough for the pool, from several Python threads."""
    data = np.arange(1 << 19, dtype=np.int32)
    x = ext.asarray(data, device=device)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: (x + x).numpy(), range(8)):
            np.testing.assert_array_equal(found, data + data)
    assert device.engine.workers().threads > 1


def blas(device):
    assert openblas.find(), "NumPy's OpenBLAS was not found"
    a = np.random.default_rng(0).integers(-3, 4, (96, 96)).astype("f")
    x = ext.asarray(a, device=device)
    np.testing.assert_array_equal((x @ x).numpy(), a @ a)


def weight_files(device):
    """A file that is loaded can be replaced and removed."""
    data = np.arange(64, dtype="f").reshape(2, 32)
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "model.gguf"), "llama")
        writer.add_tensor("w", data)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        weights = ext.quant.load(path, device=device)
        w = weights["w"]
        (other := path.with_name("other")).write_bytes(path.read_bytes())
        os.replace(other, path)
        np.testing.assert_array_equal(ext.quant.load(path, device=device)["w"].numpy(), data)
        path.unlink()
        try:
            ext.quant.save(path := path.with_suffix(".safetensors"), {"w": w})
        except BackendUnavailable:
            assert "WINEPREFIX" in os.environ  # Wine 8 lacks a DLL that Rust's runtime imports
            return
        weights = ext.quant.load(path, device=device)
        ext.quant.save(path, {"w": weights["w"][1]})
        np.testing.assert_array_equal(ext.quant.load(path, device=device)["w"].numpy(), data[1])


def main(count, seed=0):
    device = ext.device("cpu")
    print(f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}", flush=True)
    quick = [case for case in testing.cases() if case.area in QUICK_AREAS]
    own = [testing.Case(check.__name__, "transfers", check, ()) for check in (threads, blas, weight_files)]
    statuses = []
    for case in own + random.Random(seed).sample(quick, count):
        start = time.perf_counter()
        status, detail = case.run(device)
        statuses.append(status)
        print(f"{case.name} {status} in {time.perf_counter() - start:.1f} s {detail}", flush=True)
    print(", ".join(f"{statuses.count(each)} {each}" for each in ("passed", "failed", "skipped")))
    return int("failed" in statuses)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
