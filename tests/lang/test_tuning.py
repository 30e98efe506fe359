"""`kl.autotune`, and `ext.profile`."""

import json

import numpy as np
import pytest

import ext
from ext import errors
from ext import lang as kl
from ext.lang import tuning


@kl.kernel
def count_up(x: kl.InOut, idle: int):
    i, spare = kl.global_id(), 0.0
    for k in range(idle):
        spare = kl.sin(spare + k)
    x[i] += 1 + (spare > 2)


def tuned(tried):
    @kl.autotune({"idle": 3000, "group": 1}, {"idle": 0, "group": 1 << 20}, {"idle": 0, "group": 8})
    def increment(x, *, idle, group):
        tried.append(group)
        if x.size % group:
            return NotImplemented if group == 8 else count_up.launch(x, idle, groups=1, group=group)
        count_up.launch(x, idle, groups=x.size // group, group=group)

    return increment


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("EXT_CACHE_DIR", str(tmp_path))
    ext.device("cpu").engine.cache.clear("tuning")


def test_the_fastest_candidate_wins_and_is_stored_and_the_trials_leave_no_mark(monkeypatch, capsys):
    monkeypatch.setattr(tuning, "_QUIET_SECONDS", 0)
    tried, x = [], ext.zeros(64)
    tuned(tried)(x)
    assert (set(tried), tried[-1]) == ({1, 8, 1 << 20}, 8)
    assert "candidate 3 of 3" in capsys.readouterr().err
    x.device.engine.cache.clear("tuning")
    tried.clear()
    tuned(tried)(x[:48])
    assert tried == [8]
    assert x.numpy().tolist() == [2] * 48 + [1] * 16


def test_a_winner_that_declines_a_size_gives_way():
    tried, x = [], ext.zeros(64)
    tuned(tried)(x)
    tried.clear()
    tuned(tried)(x[:60])
    assert tried == [8, 1] and x.numpy().tolist() == [2] * 60 + [1] * 4


def test_switched_off_it_takes_the_first(monkeypatch):
    monkeypatch.setenv("EXT_AUTOTUNE", "0")
    tuned(tried := [])(ext.zeros(64))
    assert tried == [1]


def test_a_trace_holds_the_winner_alone():
    f, x = ext.jit(tuned([])), ext.zeros(64)
    for _ in range(3):
        f(x)
    assert f.explain() == "kernel on cpu:0: count_up" and x.numpy().tolist() == [3] * 64


def test_every_trial_starts_from_the_same_values_even_through_a_replay():
    data, position = ext.zeros((2, 4)), ext.asarray([3])
    bump = ext.jit(lambda x: count_up.launch(x, 0, threads=4))
    bump(data[0])

    @kl.autotune({"step": 1}, {"step": 1.0})
    def append(row, *, step):
        bump(row)
        row[position] = 9.0
        position[...] = position + step

    append(data[1])
    assert (data.numpy().tolist(), position.item()) == ([[1] * 4, [1, 1, 1, 9]], 4)


def test_with_no_candidate_in_the_limits_the_first_error_is_raised():
    launch = kl.autotune({"group": 1 << 20})(lambda x, group: count_up.launch(x, 0, groups=1, group=group))
    with pytest.raises(errors.ResourceLimit):
        launch(ext.zeros(4))


def test_a_profile_has_a_row_for_each_op_and_saves_a_chrome_trace(tmp_path):
    x, fused = ext.asarray(np.ones((64, 64), np.float32)), ext.jit(lambda x: ext.exp(x) + 1)
    fused(x)
    count_up.launch(x[0], 0, threads=64)
    with ext.profile() as profile:
        fused(ext.nn.softmax(x @ x @ x))
        count_up.launch(x[0], 100_000, threads=64)
    rows = {row.name: row for row in profile.rows if row.device_seconds}
    assert {name: row.calls for name, row in rows.items()} == {
        "count_up": 1,
        "matmul": 2,
        "softmax": 1,
        "exp+add": 1,
    }
    assert "count_up" in str(profile)
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["name"] for each in events if each["ph"] == "M"] == ["host", "cpu:0"]
    assert sum(each["dur"] for each in events if each["ph"] == "X" and each["tid"]) == pytest.approx(
        sum(row.device_seconds for row in rows.values()) * 1e6
    )
