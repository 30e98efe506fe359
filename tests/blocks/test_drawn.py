"""Seeded random block kernels and schedules, against their bodies run as Python on NumPy."""

import pytest
from blocks import drawn, simulated

SEEDS = {"cpu": 10, "hopper": 10, "ampere": 4, "fragments": 3, "opaque": 3, "webgpu": 3, "turing": 3}


@pytest.mark.parametrize(
    ("target", "seed"),
    [
        pytest.param(target, 100 * position + seed, marks=[pytest.mark.slow] * (seed > 1))
        for position, (target, count) in enumerate(SEEDS.items())
        for seed in range(1, 2 * count)
    ],
)
def test_a_drawn_kernel_means_what_its_python_means(target, seed):
    if not drawn.check(seed, simulated.device(target)):
        assert drawn.check(seed, simulated.device("cpu")), "its schedule is over the limits of every device"
