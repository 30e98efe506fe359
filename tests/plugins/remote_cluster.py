"""Checks of a pool, in the example's own sealed cluster. It is a program, since sealing starts it again."""

import time

import numpy as np
import pytest
import train_cluster
from remote_ops import Odd, Spoiled

import ext
from ext.errors import BackendUnavailable, DeviceMismatch, DTypeError, NoGradient, RemoteError, ShapeError


def exchanges_bypass_the_client(pool):
    first, second = pool.devices
    a, b = (ext.arange(300_001, dtype=ext.float32, device=device) for device in pool.devices)
    before = [device.engine.traffic() for device in pool.devices]
    copied, totals = pool.copy(a[::-1], second), pool.all_reduce([a[1:], b[:-1]])
    for device, then in zip(pool.devices, before):
        now = device.engine.traffic()
        assert now.round_trips == then.round_trips and now.bytes_sent - then.bytes_sent < 2000
    assert copied.device is second and [each.device for each in totals] == [first, second]
    np.testing.assert_array_equal(copied.numpy(), np.arange(300_001)[::-1])
    for each in totals:
        np.testing.assert_array_equal(each.numpy(), 2 * np.arange(300_000) + 1)


def odd_tensors_are_exchanged(pool):
    scalars = [ext.asarray(n, dtype=ext.int32, device=device) for n, device in zip((3, 4), pool.devices)]
    assert [(each.item(), each.dtype) for each in pool.all_reduce(scalars)] == [(7, ext.int32)] * 2
    assert pool.all_reduce([ext.empty((0, 2), device=device) for device in pool.devices])[1].numpy().shape == (0, 2)
    for device in pool.devices:
        device.synchronize()


def mistakes_are_refused(pool):
    a, b = (ext.zeros(4, device=device) for device in pool.devices)
    for tensors, kind in (
        ([a, a], DeviceMismatch),
        ([a, ext.zeros(4)], DeviceMismatch),
        ([a, b[1:]], ShapeError),
        ([a.track(), b], NoGradient),
        ([ext.empty(4, dtype=ext.bool, device=a.device)], DTypeError),
    ):
        with pytest.raises(kind):
            pool.all_reduce(tensors)
    for each in pool.all_reduce([Odd.fail(a, "spoiled"), b]):
        with pytest.raises(Spoiled):
            each.numpy()
    with pytest.raises(BackendUnavailable, match=r"did not place 1 workers.*'num_gpus': 1"):
        type(pool)(1, cpus=0, timeout=0.3)  # both GPUs are taken


def a_lost_worker_is_an_error_everywhere(pool, cluster):
    lost = next(node for node in cluster.worker_nodes)
    gone = pool.nodes.index(lost.node_id)
    tensors = [ext.ones(4, device=device) for device in pool.devices]
    tensors[gone] = Odd.stall(tensors[gone], 60.0)
    totals = pool.all_reduce(tensors)
    cluster.remove_node(lost, allow_graceful=False)
    start = time.monotonic()
    with pytest.raises(RemoteError, match=f"{pool.devices[gone]}: the worker is lost"):
        totals[gone].numpy()
    with pytest.raises(RemoteError, match="a worker of the pool was lost"):
        totals[1 - gone].numpy()
    assert time.monotonic() - start < 30 and tensors[1 - gone].numpy().tolist() == [1] * 4


if __name__ == "__main__":
    train_cluster.leave_the_network()
    with train_cluster.local_cluster() as cluster:
        from ext_backend_remote.cluster import Pool

        with Pool(2, device="cpu", gpus=1, imports=["remote_ops"]) as pool:
            train_cluster.train(pool, steps=3)
            exchanges_bypass_the_client(pool)
            odd_tensors_are_exchanged(pool)
            mistakes_are_refused(pool)
            a_lost_worker_is_an_error_everywhere(pool, cluster)
    print("all held")
