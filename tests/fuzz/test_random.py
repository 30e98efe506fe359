"""A quick, seeded part of the campaign. The conformance suite has more random kernels."""

import pytest
from fuzz.campaign import check_chain, check_kernel, check_update
from support import required_device


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("backend", ["ndarray", "cpu", "wgpu", "vulkan", "opencl"])
def test_a_random_chain_gives_numpys_results_eager_and_replayed(backend, seed):
    check_chain(100 * len(backend) + seed, [required_device(backend)])


@pytest.mark.parametrize("seed", range(100, 103))
def test_a_random_kernel_on_random_views_gives_the_interpreters_result(seed):
    check_kernel(seed, [required_device(name) for name in ("cpu", "wgpu", "vulkan", "opencl")])


@pytest.mark.parametrize("seed", range(6))
def test_a_random_update_in_place_gives_numpys_result(seed):
    check_update(seed, [required_device(name) for name in ("ndarray", "cpu", "wgpu", "vulkan", "opencl")])
