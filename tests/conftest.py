import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    """Tests never touch the user's cache. Workers and child processes share one, which `EXT_TEST_CACHE` can keep."""
    os.environ["EXT_DEVICE"] = "cpu"
    os.environ.pop("EXT_DEBUG", None)
    if kept := os.environ.get("EXT_TEST_CACHE"):
        os.environ["EXT_CACHE_DIR"] = os.path.abspath(kept)
    elif not hasattr(config, "workerinput"):
        folder = os.environ["EXT_CACHE_DIR"] = tempfile.mkdtemp(prefix="ext-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(params=["ndarray", "cpu"])
def device(request):
    import ext

    return ext.device(request.param)
