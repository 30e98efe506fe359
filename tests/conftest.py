import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    """Tests never touch the user's cache, and child processes and workers share this run's."""
    os.environ["EXT_DEVICE"] = "cpu"
    os.environ.pop("EXT_DEBUG", None)
    if not hasattr(config, "workerinput"):
        folder = os.environ["EXT_CACHE_DIR"] = tempfile.mkdtemp(prefix="ext-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(params=["ndarray", "cpu"])
def device(request):
    import ext

    return ext.device(request.param)
