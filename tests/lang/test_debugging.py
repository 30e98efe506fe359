"""`print`, `assert` and the race detector."""

import re

import numpy as np
import pytest
from support import required_device

import ext
from ext import debug
from ext import lang as kl
from ext.errors import AssertionFailed, DataRace

GPUS = [status.name for status in ext.backends() if status.available and status.name in ("cuda", "rocm", "metal")]


def kernel(body):
    lines = "".join(f"\n    {line}" for line in body.split("\n"))
    return kl.kernel(f"def probe(x: kl.In, out: kl.InOut):\n    i = kl.global_id(){lines}")


def launch(body, device="ndarray", size=64, **grid):
    x, out = ext.asarray(np.arange(size, dtype="f"), device=device), ext.asarray(np.zeros(size, "f"), device=device)
    kernel(body).launch(x, out, **grid or {"groups": size // 64, "group": 64})
    return out.numpy()


@pytest.fixture(params=["ndarray", "cpu", "wgpu", "vulkan", "opencl", *GPUS])
def reporting(request, monkeypatch):
    """A device whose kernels report: the interpreter as it is, and any other under EXT_DEBUG."""
    device = required_device(request.param)
    monkeypatch.setattr(debug, "level", int(request.param != "ndarray"))
    return device


def test_print_shows_the_line_the_thread_and_the_values(reporting, capsys):
    body = 'if i % 2:\n    print("x", x[i] / 10, (i, -i), kl.vector(i, 7), f"{x[i]:.2f} {{}}", i > 1)\nprint(sep="")'
    launch(body, reporting, threads=4)
    lines = [re.sub(r"<kernel \w+>", "", line) for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        ":5, thread 0: ",
        ":4, thread 1: x 0.1 (1, -1) [1 7] 1.00 {} False",
        ":5, thread 1: ",
        ":5, thread 2: ",
        ":4, thread 3: x 0.3 (3, -3) [3 7] 3.00 {} True",
        ":5, thread 3: ",
    ]


def test_a_failed_assert_names_the_line_the_thread_and_its_message(reporting):
    body = 'kl.barrier()\nassert x[i] != 70, f"x is {x[i]}"\nout[i] = 1'
    with pytest.raises(AssertionFailed, match=r"(?s)thread 6 of group 1: x is 70.0\n.*line 4\n    assert x\[i\]"):
        launch(body, reporting, size=128)
    assert launch(body, reporting).tolist() == [1] * 64


def test_a_failed_assert_ends_its_thread(reporting):
    with pytest.raises(AssertionError, match="thread 0"):
        launch("n = x[i]\nwhile n < 100:\n    assert n > 0\n    n *= 2\nout[i] = n", reporting, threads=3)


def test_a_full_log_says_so_and_still_reports_the_assert(monkeypatch, capsys):
    monkeypatch.setattr(debug, "level", 1)
    with pytest.raises(AssertionFailed, match="thread 19999"):
        launch("print(i)\nassert i < 19999", "cpu", threads=20_000)
    assert "3616 more lines" in capsys.readouterr().out


def test_a_replay_reports_too(monkeypatch):
    monkeypatch.setattr(debug, "level", 1)
    positive, out = kernel("assert x[i] > 0\nout[i] = x[i]"), ext.zeros(2)
    jitted = ext.jit(lambda x: positive.launch(x, out, threads=2))
    for _ in range(2):
        jitted(ext.ones(2))
    with pytest.raises(AssertionFailed):
        jitted(ext.zeros(2))


def test_compiled_code_has_neither_without_debugging(capsys):
    assert launch("print(i)\nassert i < 0\nout[i] = 1", "cpu").tolist() == [1] * 64
    assert not capsys.readouterr().out


SHARED = "s = kl.shared(64, x.dtype)\n"


@pytest.mark.parametrize(
    ("body", "first", "second"),
    [
        (SHARED + "s[i] = x[i]\nout[i] = s[63 - i]", "s[i] = x[i]", "out[i] = s[63 - i]"),
        (SHARED + "s[i] = 0\nkl.barrier()\nv = s[63 - i]\ns[i] = v + 1", "v = s[63 - i]", "s[i] = v + 1"),
        (SHARED + "for k in range(2):\n    s[i] = k\n    kl.barrier()\n    out[i] = s[0]", "= s[0]", "s[i] = k"),
        (SHARED + "s[i] = 0\nkl.barrier()\nkl.atomic_add(s, 0, 1)\nout[i] = s[0]", "atomic_add", "out[i] = s[0]"),
        (SHARED + "s[i] = 0\nkl.atomic_add(s, 0, 1)", "s[i] = 0", "atomic_add"),
        (SHARED + "s[i] = x[i]\nv = kl.subgroup_sum(1)\nout[i] = s[i ^ 1]", "s[i] = x[i]", "s[i ^ 1]"),
        ("out[0] = x[i]", "out[0] = x[i]", "out[0] = x[i]"),
        ("out[0] += 1", "out[0] += 1", "out[0] += 1"),
        ("out[i] = 1\nout[63 - i] = 2", "out[i] = 1", "out[63 - i] = 2"),
        ("kl.store(out, i, kl.vector(x[i], x[i]))", "kl.store", "kl.store"),
    ],
)
def test_a_race_is_reported_with_both_lines(body, first, second):
    with pytest.raises(DataRace, match=f"(?s)a data race.*{re.escape(first)}.*{re.escape(second)}"):
        launch(body)


@pytest.mark.parametrize("size", [128, 1 << 17])
def test_a_barrier_does_not_order_two_groups(size):
    with pytest.raises(DataRace, match="global memory; use an atomic, or two launches"):
        launch("out[i] = 1\nkl.barrier()\nif i == x.size - 1:\n    out[i] = out[0]", size=size)


def test_shared_memory_that_nothing_wrote_is_reported():
    with pytest.raises(DataRace, match=r"(?s)thread 32 .*element 32 .*nothing has written.*out\[i\] = s\[i\]"):
        launch(SHARED + "if i < 32:\n    s[i] = 1\nkl.barrier()\nout[i] = s[i]")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (SHARED + "s[i] = x[i]\nkl.barrier()\nout[i] = s[63 - i]", np.arange(64)[::-1]),
        ("out[i] = x[i]\nkl.barrier()\nv = out[63 - i]\nkl.barrier()\nout[i] = v", np.arange(64)[::-1]),
        ("out[i] = 1\nout[i] += 1", np.full(64, 2)),
        ("if x[i] > 3:\n    out[0] = 1", np.arange(64) == 0),
        ("kl.atomic_add(out, i % 2, 1)", 32 * (np.arange(64) < 2)),
        (
            "v = out[0]\nwhile kl.atomic_compare_exchange(out, 0, v, v + 1) != v:\n    v = out[0]",
            64 * (np.arange(64) == 0),
        ),
    ],
)
def test_ordered_and_harmless_accesses_pass(body, expected):
    np.testing.assert_array_equal(launch(body), expected)
