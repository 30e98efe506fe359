"""Derived gradients, tangents and batches of thread kernels."""

import numpy as np
import pytest
from derived.differences import as_function, check, check_threads
from support import required_device

import ext
from ext import errors
from ext import lang as kl

rng = np.random.default_rng(0)
normal = rng.standard_normal


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        pytest.param(device, seed, marks=[pytest.mark.slow] * (seed > 1))
        for device, seeds in {"ndarray": range(1, 9), "cpu": [11]}.items()
        for seed in seeds
    ],
)
def test_a_random_kernel_has_the_derivatives_of_its_differences(device, seed):
    check_threads(seed, required_device(device))


@kl.kernel
def pendulum(start: kl.In, gravity: kl.In, out: kl.Out, steps: int):
    i = kl.global_id()
    angle, speed = start[i, 0], start[i, 1]
    for _ in range(steps + i):
        speed -= 0.01 * gravity[0] * kl.sin(angle)
        angle += 0.01 * speed
    out[i] = angle


@pytest.mark.parametrize("steps", [0, 3, 700])
def test_a_loop_of_any_length_goes_backward_through_its_checkpoints(steps):
    function = as_function(pendulum, [2], steps, threads=5)
    check(function, [normal((5, 2)), np.array([9.8]), np.zeros(5)], "cpu", [0, 1], oracle="cpu")


@kl.kernel
def recurrence(x: kl.InOut, factor: kl.In):
    i = kl.global_id()
    for t in range(1, x.shape[1]):
        x[i, t] += x[i, t - 1] * 0.5 + factor[t]


@kl.kernel
def trajectory(x: kl.InOut, factor: kl.In):
    i = kl.global_id()
    for t in range(x.shape[1] - 1):
        x[i, t + 1] = kl.sin(x[i, t]) * factor[t]


@kl.kernel
def squares(x: kl.InOut, factor: kl.In):
    i = kl.global_id()
    for t in range(x.shape[1]):
        x[i, t] = x[i, t] ** 2 * factor[t]


@kl.kernel
def softmax(x: kl.InOut, factor: kl.In):
    i, total = kl.global_id(), 0.0
    for t in range(x.shape[1]):
        x[i, t] = kl.exp(x[i, t] * factor[t])
        total += x[i, t]
    for t in range(x.shape[1]):
        x[i, t] /= total


@kl.kernel
def unrelated(x: kl.InOut, factor: kl.In):
    kl.atomic_add(x, (0, 0), 1 if factor[0] > 0 else 2)


@kl.kernel
def twice(x: kl.InOut, factor: kl.In):
    i = kl.global_id()
    x[i, 0] = x[i, 0] * factor[0]
    x[i, 1] = x[i, 0] * x[i, 1]
    x[i, 0] = kl.sin(x[i, 1]) * x[i, 0]


@kl.kernel
def stencil(x: kl.InOut, factor: kl.In):
    i, held = kl.global_id(), kl.local(6, ext.float64)
    for t in range(6):
        held[t] = x[i, t]
    for _ in range(10):
        for t in range(1, 5):
            held[t] += 0.1 * kl.sin(held[t - 1] * factor[t] - held[t + 1])
    for t in range(6):
        x[i, t] = held[t]


@kl.kernel
def wide(x: kl.InOut, factor: kl.In):
    i = kl.global_id()
    own = kl.load(x, (i, 1), width=4) * kl.load(factor, 3, width=4)
    kl.store(x, (i, 3), own * max(own) + own[1] * sum(own))


@pytest.mark.parametrize("kernel", [recurrence, trajectory, squares, softmax, unrelated, twice, stencil, wide])
def test_a_tensor_that_is_read_and_written_has_the_gradient_of_its_old_values(kernel):
    check(as_function(kernel, [0], threads=3), [normal((3, 6)), normal(6)], "ndarray")


@kl.kernel
def cooperative(x: kl.In, out: kl.Out):
    row, t, room = kl.group_id(), kl.local_id(), kl.shared(64, ext.float64)
    own = x[row, t]
    for turn in range(x.shape[0]):
        room[t] = own
        kl.barrier()
        own = kl.sin(own * room[(t + turn + 1) % 64])
        kl.barrier()
    out[row, t] = own * kl.group_sum(own) + kl.group_max(own) + kl.subgroup_shuffle(own, 0) + kl.group_scan(own)


def test_shared_memory_barriers_and_subgroups_have_derivatives():
    check(as_function(cooperative, [1], groups=3, group=64), [normal((3, 64)), np.zeros((3, 64))], "ndarray", [0])


@kl.kernel
def neighbours(x: kl.In, out: kl.InOut):
    t = kl.local_id()
    out[t] = x[t] * x[t]
    kl.barrier()
    theirs = kl.load(out, t + 1)
    kl.barrier()
    out[t] = theirs * theirs


def test_a_thread_may_read_what_another_wrote_before_a_barrier():
    check(as_function(neighbours, [1], groups=1, group=4), [normal(4), normal(4)], "ndarray")


@kl.kernel
def turn(x: kl.In, y: kl.In, out: kl.Out):
    i = kl.global_id()
    out[i] = kl.exp(x[i] * 1j) * y[i] + abs(x[i])


def test_complex_tensors_have_derivatives():
    arrays = [normal(4) + 1j * normal(4), normal(4), np.zeros(4, complex)]
    check(as_function(turn, [2], threads=4), arrays, "ndarray")


@kl.kernel
def attraction(x: kl.In, others: kl.In, out: kl.Out):
    i, j, total = kl.global_id(0), kl.global_id(1), 0.0
    for k in range(others.shape[1]):
        total += x[others[i, k], j] * x[k, 1]
    out[i, j] = total * total


def test_gathers_and_reads_that_all_threads_share_add_up():
    arrays = [normal((40, 3)), rng.integers(0, 40, (400, 5)), np.zeros((400, 3))]
    x, others, out = (ext.asarray(each, device="ndarray") for each in arrays)
    assert "the threads' parts" in attraction.explain(x.track(), others, out, threads=(400, 3))
    check(as_function(attraction, [2], threads=(400, 3)), arrays, "ndarray", [0], ["vjp"])


@kl.kernel
def scatter(x: kl.In, index: kl.In, out: kl.Out):
    i = kl.global_id()
    if index[i] >= 0:
        out[index[i]] = x[i] * x[i]


def test_what_a_launch_does_not_write_keeps_its_gradient():
    check(as_function(scatter, [2], threads=4), [normal(4), np.array([5, -1, 0, 2]), normal(7)], "ndarray")


@kl.kernel
def largest(x: kl.In, out: kl.InOut):
    kl.atomic_max(out, 0, x[kl.global_id()])


@kl.kernel
def bits(x: kl.In, out: kl.InOut):
    out[0] = kl.bitcast(kl.bitcast(x[0], ext.int32) + 1, ext.float32)


@kl.kernel
def running(x: kl.In, out: kl.InOut):
    out[1] = kl.atomic_add(out, 0, x[0])


@kl.kernel
def rereading(x: kl.In, out: kl.InOut):
    for _ in range(x.shape[0]):
        out[0] = out[0] * out[0] + x[0]


@pytest.mark.parametrize(
    ("kernel", "line", "remedy"),
    [
        (largest, "kl.atomic_max", "use atomic_add or a reduction"),
        (bits, "kl.bitcast", "use arithmetic"),
        (running, "kl.atomic_add", "second kernel"),
        (rereading, r"out\[0\] \* out\[0\]", "keep them in a variable"),
    ],
)
def test_a_refusal_has_the_line_and_the_remedy_and_writes_nothing(kernel, line, remedy):
    x, out = ext.ones(2, device="ndarray").track(), ext.zeros(2, device="ndarray")
    with pytest.raises(errors.NoGradient, match=f"(?s){remedy}.*@ext.backward.*test_threads.py.*{line}"):
        kernel.launch(x, out, threads=1)
    assert not out.tracked and not out.numpy().any()
