"""Each printer of matrix instructions really prints them for tiles. The conformance suite checks the answers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import attrs
import pytest
from support import recent_spirv_tools, require, required_device, run, target

import ext
from ext import testing
from ext.backend import DeviceInfo
from ext.compiler import MatrixInstruction
from ext.reference.ndarray import ListingCompiler, NdarrayEngine


class _Launched(BaseException):
    """Carries a kernel out of the case that launches it."""


class _Interrupter(NdarrayEngine):
    def load(self, kernel: Any, code: bytes) -> Any:
        raise _Launched(kernel)


def product_for(compiler: Any, variant: str) -> Any:
    """The suite's product, of 512 elements a subgroup over a depth of 32, in a plain loop and a masked one."""
    case = next(case for case in testing.cases() if f"a_product_on_matrix_units[{variant}" in case.name)
    with pytest.raises(_Launched) as launched:
        case.run(
            ext.Device("opencl", 0, DeviceInfo("an interrupter"), _Interrupter(ListingCompiler(compiler.properties)))
        )
    return launched.value.args[0]


@pytest.mark.parametrize(("dtype", "order"), [(ext.float16, "k m"), (ext.bfloat16, "m k")])
def test_vulkan_loads_each_fragment_once_in_a_valid_module(dtype: ext.DType, order: str, tmp_path: Path) -> None:
    desktop, tools, path = target("vulkan:desktop"), recent_spirv_tools(), tmp_path / "module.spv"
    shape = MatrixInstruction(m=16, n=8, k=16, input=dtype, accumulator=ext.float32)
    compiler = type(desktop)(attrs.evolve(desktop.properties, matrix=(shape,)), desktop.features)
    kernel = product_for(compiler, f"{dtype.name}-{order}")
    source = compiler.source(kernel)
    assert [source.count(f"OpCooperativeMatrix{op}KHR") for op in ("Load", "MulAdd", "Store")] == [20, 16, 4]
    assert "%i16" not in source  # the stages are written 16 bytes at a time
    (tmp_path / "listing").write_text(source)
    run(tools / "spirv-as", "--target-env", "vulkan1.2", "-o", path, tmp_path / "listing")
    assert path.read_bytes()[12:] == compiler.compile(kernel)[12:]  # past the generator's number
    run(tools / "spirv-val", "--target-env", "vulkan1.2", path)


def test_lavapipe_runs_the_suites_product_on_cooperative_matrices() -> None:
    device = required_device("vulkan")
    require("llvmpipe" in device.description, "it needs lavapipe")
    compiler = device.engine.compiler
    assert "OpCooperativeMatrixMulAddKHR" in compiler.source(product_for(compiler, "float16-m k"))


@pytest.mark.parametrize(("variant", "element"), [("float16-m k", "half"), ("bfloat16", "float")])
def test_metal_loads_each_fragment_once(variant: str, element: str) -> None:
    compiler = target("metal:apple7")
    source = compiler.source(product_for(compiler, variant))
    assert [source.count(f"simdgroup_{op}(") for op in ("load", "multiply_accumulate", "store")] == [48, 64, 8]
    assert f"simdgroup_{element}8x8 left" in source


@pytest.mark.parametrize(("architecture", "unit"), [("gfx90a", "mfma"), ("gfx942", "mfma"), ("gfx1100", "wmma")])
def test_rocm_prints_its_builtins(architecture: str, unit: str) -> None:
    compiler = target(f"rocm:{architecture}")
    kernel = product_for(compiler, "float16-m k")
    assert compiler.source(kernel).count(f"__builtin_amdgcn_{unit}_") == 8
