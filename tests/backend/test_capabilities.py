"""The conformance suite fails a backend that loses a capability, or whose clock is wrong."""

import os
import time

import attrs
import pytest
from support import required_device

import ext
from ext import testing
from ext.backend import DeviceInfo, Engine
from ext.reference.ndarray import ListingCompiler, NdarrayEngine
from ext.testing import capabilities


def outcome(words, device):
    return next(case for case in testing.cases() if words in case.name).run(device)


def outsider(**changes):
    properties = attrs.evolve(ext.device("ndarray").properties, **changes)
    return ext.Device("outside", 0, DeviceInfo("another project's"), NdarrayEngine(ListingCompiler(properties)))


@pytest.mark.parametrize("backend", ["ndarray", "cpu", "wgpu", "vulkan", "opencl"])
def test_a_pin_allows_only_what_the_device_lacks(backend):
    if backend not in ("ndarray", "cpu") and not os.environ.get("CI"):
        pytest.skip("the pin is exact only for the driver that CI installs")
    device = required_device(backend)
    varies = {capabilities.LITTLE_MEMORY, capabilities.SMALL_BUFFERS, capabilities.INTERPRETER}
    assert capabilities.expected_skips(device) - varies == capabilities.lacking(device) - varies


@pytest.mark.parametrize(
    ("change", "reason", "case"),
    [
        ({"dtypes": frozenset(ext.dtypes.ALL) - {ext.float64}}, "no float64", "round_trip[float64]"),
        ({"atomics_64": False}, "no 64-bit atomics", "atomics_lose_no_update[int64]"),
        ({"max_group_size": 64}, "fewer than 1024 threads", "shared_memory_in_a_loop[float32-256]"),
        ({"subgroup_size": 1}, "no subgroups", None),
        ({"max_shared_bytes": 1024}, "shared memory", None),
        ({"max_buffer_bytes": 1 << 27}, "less than 4 GiB", None),
    ],
)
def test_a_lost_property_fails_our_backend_and_is_a_skip_for_another_projects(change, reason, case, monkeypatch):
    device = ext.device("cpu")
    monkeypatch.setattr(device, "properties", attrs.evolve(device.properties, **change))
    for words in filter(None, ("no_capability_is_lost", case)):
        status, detail = outcome(words, device)
        assert status == "failed" and reason in detail
        assert outcome(words, outsider(**change)).status == "skipped"


@pytest.mark.parametrize(
    ("name", "value", "reason", "case"),
    [
        ("compiler", None, "no compiler", "language."),
        ("bytes_in_use", lambda: None, "does not count its memory", "device_memory_returns"),
        ("no_kernels", "it has lost its kernels", "lost its kernels", "an_elementwise_function_with_branches"),
        ("dlpack_device", None, "cannot share its memory", "no_capability_is_lost"),
    ],
)
def test_an_engine_that_loses_a_feature_fails(name, value, reason, case, monkeypatch):
    device = ext.device("cpu")
    monkeypatch.setattr(device.engine, name, value)
    status, detail = outcome(case, device)
    assert status == "failed" and reason in detail


def test_an_engine_that_falls_back_on_the_default_recordings_fails(monkeypatch):
    device = ext.device("cpu")
    monkeypatch.setattr(type(device.engine), "record", Engine.record)
    assert "no recordings" in outcome("no_capability_is_lost", device).detail


@pytest.mark.parametrize(
    ("method", "replacement", "status"),
    [
        ("mark", lambda: 0.0, "failed"),
        ("seconds", lambda first, last: 0.0, "failed"),
        ("seconds", lambda first, last: 1e-3, "failed"),
        ("seconds", lambda first, last: first - last, "failed"),
        ("seconds", lambda first, last: float("nan"), "failed"),
        ("seconds", lambda first, last: 1000 * (last - first), "failed"),
        ("mark", lambda: time.perf_counter() * 64 // 1 / 64, "passed"),
    ],
    ids=["stopped", "zero", "constant", "backwards", "nan", "milliseconds", "coarse"],
)
def test_a_clock_must_count_seconds(method, replacement, status, monkeypatch):
    device = ext.device("cpu")
    monkeypatch.setattr(device.engine, method, replacement)
    found = outcome("the_clock_counts_seconds", device)
    assert found.status == status and ("the clock" in found.detail) == (status == "failed")
