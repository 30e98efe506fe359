import gc
import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    """Tests never touch the user's cache. Workers and child processes share one, which `EXT_TEST_CACHE` can keep."""
    os.environ["EXT_DEVICE"] = "cpu"
    os.environ.pop("EXT_DEBUG", None)
    # Idle threads of OpenMP and OpenBLAS would spin on the other workers' cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if kept := os.environ.get("EXT_TEST_CACHE"):
        os.environ["EXT_CACHE_DIR"] = os.path.abspath(kept)
    elif not hasattr(config, "workerinput"):
        folder = os.environ["EXT_CACHE_DIR"] = tempfile.mkdtemp(prefix="ext-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True, scope="module")
def _short_collections(request):
    """Keeps the million objects of PyTorch, JAX and earlier tests out of each garbage collection."""
    if request.path.parent.name == "graph":  # `jit` takes longer to find a frozen closure
        gc.unfreeze()
    else:
        gc.collect()
        gc.freeze()


@pytest.fixture(params=["ndarray", "cpu"])
def device(request):
    import ext

    return ext.device(request.param)
