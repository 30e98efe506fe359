"""Forks, Ctrl-C and exit."""

import signal

import pytest

from ext.backend import uninterrupted


def test_a_child_has_the_cpu_and_is_told_why_it_has_no_gpu(backend, scenario):
    if backend == "ndarray":
        pytest.skip("every other backend's child uses it too")
    scenario("forks", backend)


def test_a_child_may_be_forked_while_another_thread_imports_registers_compiles_or_traces(scenario):
    places = ["ops/reductions.py:<module>", "ext_backend_cpu/__init__.py:<module>", "fft/capability.py:register"]
    scenario("fork_within", *places, "graph/recorder.py:capture_launch", "frontend/source.py:parse")


def test_an_import_or_a_registration_that_was_interrupted_is_done_again(scenario):
    scenario(
        "interrupt_at",
        "ops/scans.py:<module>",
        "ops/products.py:<module>",
        "declare.py:_put",
        "fft/capability.py:register",
    )


def test_ctrl_c_in_a_trace_leaves_no_lock_held_and_no_tracer_installed(scenario):
    scenario("interrupt_exits")


def test_ctrl_c_at_random_moments_leads_to_no_wrong_number(backend, scenario):
    scenario("interrupts", backend, 150 if backend == "ndarray" else 400)


def test_one_ctrl_c_is_put_off_and_a_second_is_not():
    @uninterrupted
    def press(times):
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        finished.append(times)

    finished, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for times in (1, 2):
            with pytest.raises(KeyboardInterrupt):
                press(times)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert finished == [1]


def test_exit_is_silent_with_daemons_at_work_cycles_and_a_closed_device(backend, scenario):
    scenario("leave", backend)
