import importlib.util
import os
import sys

import pytest
from support import ROOT, require, run


@pytest.mark.slow
def test_a_pool_on_two_ray_nodes_trains_exchanges_and_survives_a_loss():
    require(importlib.util.find_spec("ray"), "it needs Ray")
    folders = os.pathsep.join(str(ROOT / name) for name in ("examples", "tests/plugins"))
    done = run(sys.executable, ROOT / "tests/plugins/remote_cluster.py", env={"PYTHONPATH": folders}, timeout=240)
    assert "2 workers on 2 nodes" in done.stdout and "all held" in done.stdout
