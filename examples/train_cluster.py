"""Trains a classifier data-parallel on a local Ray cluster of two nodes, and checks it against one device.

python examples/train_cluster.py

Each node claims to have one GPU, so Ray places the workers as it would on real ones; they compute on `cpu`.
For a cluster that is already running, call ray.init(address) in place of local_cluster(), and use device="cuda".
"""

from __future__ import annotations

import argparse
import fcntl
import logging
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import ext
from ext import DispatchTensor

if TYPE_CHECKING:
    from ext_backend_remote.cluster import Pool

FEATURES, HIDDEN, CLASSES, BATCH, RATE = 16, 32, 4, 128, 0.5


def loss_of(weights: list[DispatchTensor], x: DispatchTensor, labels: DispatchTensor) -> DispatchTensor:
    first, bias, second = weights
    return ext.nn.cross_entropy(ext.tanh(x @ first + bias) @ second, labels)


def loss_and_gradients(weights: list[DispatchTensor], x: Any, labels: Any) -> Any:
    device = weights[0].device
    return ext.value_and_grad(loss_of)(weights, ext.asarray(x, device=device), ext.asarray(labels, device=device))


def train(pool: Pool, steps: int) -> None:
    """Each worker takes an equal share of a batch, and all step by the mean of their gradients."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((CLASSES, FEATURES))
    shapes = ((FEATURES, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES))
    start = [(0.1 * rng.standard_normal(shape)).astype(np.float32) for shape in shapes]
    replicas = [[ext.asarray(w, device=device) for w in start] for device in pool.devices]
    alone = [ext.asarray(w) for w in start]
    worst = 0.0
    for step in range(steps):
        labels = rng.integers(CLASSES, size=BATCH, dtype=np.int32)
        x = (centres[labels] + rng.standard_normal((BATCH, FEATURES))).astype(np.float32)

        # Nothing here waits, so the workers run at the same time.
        shares = zip(replicas, np.split(x, len(replicas)), np.split(labels, len(replicas)))
        losses, gradients = zip(*(loss_and_gradients(*share) for share in shares))
        means = [pool.all_reduce(of_one_weight, "mean") for of_one_weight in zip(*gradients)]
        replicas = [[w - RATE * mean[rank] for w, mean in zip(own, means)] for rank, own in enumerate(replicas)]

        _, expected = loss_and_gradients(alone, x, labels)
        alone = [w - RATE * gradient for w, gradient in zip(alone, expected)]
        errors = [np.abs(each.numpy() - one.numpy()).max() for mean, one in zip(means, expected) for each in mean]
        worst = float(np.max([worst, *errors]))
        if step % 5 == 0 or step == steps - 1:
            print(f"step {step}: loss {np.mean([float(loss) for loss in losses]):.4f}")
    print(f"{len(pool.devices)} workers on {len(set(pool.nodes))} nodes")
    print(f"their gradients differ from one device's by at most {worst:.1e}")
    if not worst < 1e-5:
        sys.exit("that is more than rounding explains")


def leave_the_network() -> None:
    """Where Linux allows it, run this program again in a network namespace that has only loopback."""
    if sys.platform != "linux":
        return
    if [name for _, name in socket.if_nameindex()] == ["lo"] or os.environ.get("EXT_EXAMPLE_ISOLATED"):
        get_flags, set_flags, up = 0x8913, 0x8914, 1
        with socket.socket() as any_socket:
            _, flags = struct.unpack("16sH22x", fcntl.ioctl(any_socket, get_flags, struct.pack("16s24x", b"lo")))
            if not flags & up:
                fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", flags | up))
        return
    unshare = ["unshare", "--map-root-user", "--net"]
    if shutil.which("unshare") and not subprocess.run([*unshare, "true"], capture_output=True).returncode:
        os.execvpe(
            "unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], {**os.environ, "EXT_EXAMPLE_ISOLATED": "1"}
        )


class _Discard(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args: Any) -> None:
        pass


@contextmanager
def local_cluster() -> Iterator[Any]:
    """Two Ray nodes on loopback. Left alone, Ray reports usage and asks clouds' metadata addresses where it is."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder, HTTPServer(("127.0.0.1", 0), _Discard) as reports:
        threading.Thread(target=reports.serve_forever, daemon=True).start()
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would count the real GPUs against the claimed ones
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=folder,
            RAY_TMPDIR=folder,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{reports.server_port}",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        import ray  # it reads some of those as it is imported
        from ray.cluster_utils import Cluster

        cluster: Any = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(
                    num_cpus=1,
                    num_gpus=1,
                    resources={"TPU": 0},
                    object_store_memory=100 << 20,
                    node_ip_address="127.0.0.1",
                    include_dashboard=False,
                )
            ray.init(
                address=cluster.address, _node_ip_address="127.0.0.1", logging_level=logging.ERROR, log_to_driver=False
            )
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            reports.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    leave_the_network()
    with local_cluster():
        from ext_backend_remote.cluster import Pool

        with Pool(2, device="cpu", gpus=1) as pool:
            train(pool, arguments.steps)


if __name__ == "__main__":
    main()
