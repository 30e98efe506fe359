"""Where ptxas dislikes a pipeline, it silently runs `wgmma`s one by one, spills, or reuses their registers."""

import subprocess

import pytest
from blocks import kernels, sass, simulated
from support import required_compiler

import ext


@pytest.mark.slow
@pytest.mark.parametrize("work", ["dense", "int4", "int8", "attention"])
def test_a_default_schedule_stays_asynchronous_and_in_registers(work, monkeypatch, tmp_path):
    from cuda.pathfinder import find_nvidia_binary_utility

    from ext_backend_cuda.toolkit import nvrtc

    compiler, x = required_compiler("cuda:sm_90"), ext.ones((256, 256), ext.bfloat16, device=simulated.device("hopper"))
    if work == "attention":
        call = kernels.attention._call([*[x.reshape(1, 512, 1, 128)] * 3, x.reshape(1, 512, 1, 128).copy(), 1.0], {})
    else:
        call = kernels.matmul._call([x, x if work == "dense" else ext.quant.quantize(x, work), x[0], x.copy()], {})
    kernel = call.origin.blocks.specialise(call.origin, *call.request(), compiler.properties).kernel
    (tmp_path / "cubin").write_bytes(compiler.compile(kernel))
    listing = subprocess.check_output([find_nvidia_binary_utility("nvdisasm"), "-c", tmp_path / "cubin"], text=True)
    assert "HGMMA" in listing and not sass.overwritten_operands(listing)
    monkeypatch.setattr(nvrtc(90), "_binary", "ProgramLog")
    options = ["--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v", "--no-cache"]
    log = nvrtc(90).compile(compiler.source(kernel), options, work).decode()
    assert " 0 bytes spill stores" in log and "serialized" not in log, log
