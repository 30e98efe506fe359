"""`ext.jit` on a remote device: a replay is one message, and behaves as the messages that it stands for."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ext
from ext import lang as kl
from ext.errors import OutOfBounds
from ext_backend_remote import protocol
from ext_backend_remote.client import connection

sys.path.append(str(Path(__file__).parent))
from remote_ops import Odd
from remote_support import Server


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu", "--allow-kernels") as server:
        yield server


@pytest.fixture
def remote(server):
    yield server.connect()
    server.hang_up()


@pytest.fixture
def sent(monkeypatch):
    """Gives the kinds of the messages that a call sends."""
    kinds = []
    monkeypatch.setattr(connection, "encode", lambda each: kinds.append(type(each).__name__) or protocol.encode(each))

    def sent(function, *args):
        kinds.clear()
        sent.result = [function(*args), getattr(sent, "result", None)]  # dropping one would send a `Free`
        return kinds.copy()

    return sent


def floats(device, *values):
    return ext.asarray(np.float32(values), device=device)


def test_a_replay_of_fifty_ops_and_their_gradient_is_one_message(remote, sent):
    w = floats(remote, 0.5, 0.9, -0.7)

    def loss(x):
        for _ in range(17):
            x = ext.sin(x * w) + x
        return ext.sum(x)

    eager = ext.value_and_grad(loss)
    jitted, inputs, results = ext.jit(eager), [floats(remote, n, 1, -n) for n in range(5)], []
    kinds = [sent(lambda x: results.append(jitted(x)), x) for x in inputs]
    assert kinds[1].count("Call") > 100 and kinds[1].count("Keep") == 1 and kinds[2:] == [["Repeat"]] * 3
    for x, found in zip(inputs, results):
        assert [each.numpy().tolist() for each in found] == [each.numpy().tolist() for each in eager(x)]
    held = remote.engine.bytes_in_use()
    jitted(inputs[0])
    assert remote.engine.bytes_in_use() == held


@kl.kernel
def _double(x: kl.InOut):
    x[kl.global_id()] *= 2


def test_launches_uploads_and_writes_in_place_are_repeated(remote, sent):
    total, large = floats(remote, 0, 0), np.arange(300_000, dtype=np.float32)

    @ext.jit
    def step(x):
        _double.launch(x, threads=2)
        total[...] = total + x
        return floats(remote, 7), ext.asarray(large, device=remote)

    states = [floats(remote, n, 1) for n in range(4)]
    assert [sent(step, x) for x in states][-1] == ["Repeat"]
    assert [x.numpy()[0] for x in states] == [0, 2, 4, 6] and total.numpy().tolist() == [12, 8]
    assert sent.result[0][0].item() == 7 and np.array_equal(sent.result[0][1].numpy(), large)


def test_a_failure_spoils_only_what_depends_on_it(remote, sent):
    @ext.jit
    def step(x, index, state):
        taken = ext.take(x, index)
        state += taken
        return taken + 1, x + 1

    x, state, other = floats(remote, 1, 2), floats(remote, 0), floats(remote, 0)
    good, bad = (ext.asarray([n], device=remote) for n in (1, 9))
    step(x, good, state), step(x, good, state)
    assert sent(step, x, bad, other) == ["Repeat"]
    for spoiled in (sent.result[0][0], other):
        with pytest.raises(OutOfBounds):
            spoiled.numpy()
    assert sent.result[0][1].numpy().tolist() == [2, 3]
    assert step(x, good, state)[0].item() == 3 and state.item() == 6


def test_work_that_waits_for_the_server_runs_each_time(remote, sent):
    jitted = ext.jit(lambda x: Odd.positives(x) + 1)
    for n in range(1, 5):
        kinds = sent(jitted, floats(remote, -1, n))
        assert "Ask" in kinds and "Keep" not in kinds and sent.result[0].item() == n + 1


def test_beyond_the_limit_work_is_sent_in_full_until_a_sequence_is_dropped(remote, sent, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_SEQUENCES", 1)
    x, first, second = floats(remote, 1), ext.jit(lambda x: x + 1), ext.jit(lambda x: x + 2)
    assert [[sent(each, x) for _ in range(3)][-1] for each in (first, second)] == [["Repeat"], ["Call"]]
    assert sent(first.clear) == ["Free"]
    assert [sent(second, x) for _ in range(2)] == [["Call", "Keep"], ["Repeat"]] and sent.result[0].item() == 3


def test_a_sequence_has_nothing_of_other_threads_or_of_a_cache_being_filled(remote, sent):
    engine, count, cache, memo = remote.engine, floats(remote, 0), [], {}

    def elsewhere():
        count[...] = count + 1
        return count.item()

    def run():
        cache[:] = cache or [engine.allocate(4)]
        with ThreadPoolExecutor(1) as threads:
            threads.submit(elsewhere).result()
        return [engine.allocate(4)]

    kinds = [sent(engine.repeat, memo, [], run) for _ in range(4)]
    assert ["Keep" in each for each in kinds] == [False, True, False, False] and kinds[3] == ["Repeat"]
    assert count.item() == 2
    remote.synchronize()
