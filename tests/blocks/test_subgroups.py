"""Block kernels in the interpreter, with the subgroups of Intel's, NVIDIA's and AMD's GPUs."""

import functools

import pytest
from blocks import drawn

import ext
from ext import testing
from ext.backend import DeviceInfo
from ext.compiler import MatrixInstruction, Properties
from ext.reference.ndarray import ListingCompiler, NdarrayEngine
from ext.testing.capabilities import NO_TENSOR_MAPS

SIDES = {8: (8, 8, 16), 16: (8, 16, 16), 32: (16, 16, 16), 64: (16, 16, 16)}  # of their matrix instructions
CASES = [case for case in testing.cases() if case.area == "blocks"]


@functools.cache
def device(lanes):
    unit = MatrixInstruction(**dict(zip("mnk", SIDES[lanes])), input=ext.float16, accumulator=ext.float32)
    engine = NdarrayEngine(ListingCompiler(Properties(subgroup_size=lanes, matrix=(unit,))))
    # Named as a backend with no implementations of its own, so that every op comes down to its kernel.
    return ext.Device("opencl", lanes, DeviceInfo(f"{lanes} lanes"), engine)


@pytest.mark.parametrize(
    ("lanes", "case"),
    [
        pytest.param(lanes, case, id=f"{lanes}-{case.name}", marks=[pytest.mark.slow] * bool((k + position) % 4))
        for k, lanes in enumerate(SIDES)
        for position, case in enumerate(CASES)
    ],
)
def test_a_block_case_passes(lanes, case):
    status, detail = case.run(device(lanes))
    assert status == "passed" or detail == NO_TENSOR_MAPS, detail


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("lanes", SIDES)
def test_a_drawn_kernel_means_what_its_python_means(lanes, seed):
    first = 100 * lanes + 10 * seed
    assert any(drawn.check(each, device(lanes)) for each in range(first, first + 10)), "no schedule fits its limits"
