"""Products of int8 activations with integer weights, which a CPU does by its dot-product instructions."""

import ctypes
import platform
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest
from support import require, required_device, run

import ext
from ext.backend import DeviceInfo
from ext.dispatch.quantized import PackedTensor
from ext.quant import Scheme, dequantize, quantize
from ext.quant.integers import as_integers
from ext.quant.schemes import FORMATS


def drawn(name, block, shape, device):
    """Any bits at all, so that the extreme codes are there."""
    rng, scheme = np.random.default_rng(0), Scheme(name, block or FORMATS[name].block)

    def part(shape, dtype):
        values = rng.integers(1 << 32, size=shape) if dtype is ext.uint32 else rng.standard_normal(shape) / 8
        return ext.asarray(np.asarray(values, dtype.dtype), device=device)

    return PackedTensor(
        scheme, {key: part(like.shape, like.dtype) for key, like in scheme.parts(shape).items()}, shape, ext.float32
    )


def check(device, name, block, rows, activations="int8"):
    """The rows fill a panel, and end within a vector if the format allows."""
    depth, rng = 2048 if name.endswith("_K") else 2016, np.random.default_rng(1)
    x, w = drawn(activations, None, (rows, depth), device), drawn(name, block, (71, depth), device)[1:]
    if as_integers(w) is None:
        pytest.skip("this processor has no dot-product instructions")
    bias = rng.standard_normal(70, "f")
    expected = dequantize(x).numpy().astype("f8") @ dequantize(w).numpy().T + bias
    found = ext.nn.linear(x, w, ext.asarray(bias, device=device)).numpy()
    np.testing.assert_allclose(found, expected, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize(
    ("name", "block", "rows"),
    [
        *(("Q8_0", None, 1), ("Q4_0", None, 53), ("Q5_0", None, 2), ("Q4_K", None, 7), ("Q6_K", None, 20)),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (
                *(("Q2_K", None, 30), ("Q3_K", None, 1), ("Q5_K", None, 400)),
                *(
                    ("int8", "tensor", 10),
                    ("uint8", 64, 4),
                    ("int4", "channel", 1),
                    ("int2", 16, 5),
                    ("uint4", 128, 12),
                ),
            )
        ),
    ],
)
def test_integer_arithmetic_gives_the_product_of_the_dequantized_values(name, block, rows):
    check(required_device("cpu"), name, block, rows, "Q8_0" if rows % 2 else "int8")


@pytest.mark.parametrize("target", ["haswell", pytest.param("skylake-avx512", marks=pytest.mark.slow)])
def test_processors_without_vnni_do_not_saturate(target):
    required_device("cpu")
    from ext_backend_cpu import toolchain
    from ext_backend_cpu.compiler import LlvmCompiler
    from ext_backend_cpu.engine import CpuEngine

    if not toolchain.host().has("avx2" if target == "haswell" else "avx512bw"):
        pytest.skip(f"this processor cannot run code for {target}")
    device = ext.Device("cpu", 1, DeviceInfo(target), CpuEngine(LlvmCompiler.named(target)))
    check(device, "Q8_0", None, 11)
    check(device, "int8", 16, 1)


@pytest.fixture(scope="module")
def amx_model(tmp_path_factory):
    """Executes the tile instructions on which this processor traps, and counts them."""
    required_device("cpu")
    from ext_backend_cpu import toolchain

    if platform.system() != "Linux" or not toolchain.host().has("avx2") or toolchain.host().has("amx-tile"):
        pytest.skip("the model needs x86-64 Linux with AVX2, and no AMX")
    require(shutil.which("cc"), "a C compiler")
    library = tmp_path_factory.mktemp("amx") / "model.so"
    run("cc", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("amx_model.c"))
    model = ctypes.CDLL(str(library))
    model.install()
    yield lambda name: ctypes.c_long.in_dll(model, name)
    model.uninstall()


@pytest.fixture
def xeon(amx_model):
    """A device that gets a Xeon's IR and tile instructions, with its vectors split into this processor's."""
    from ext_backend_cpu import amx, toolchain
    from ext_backend_cpu.compiler import LlvmCompiler
    from ext_backend_cpu.engine import CpuEngine

    host = toolchain.host()
    compiler = LlvmCompiler(host._replace(features=f"{host.features},+amx-tile,+amx-int8"), 2)
    intrinsics = compiler.properties.intrinsics | {"amx", "dot4.uint8"}
    compiler.properties = attrs.evolve(compiler.properties, vector_bytes=64, intrinsics=intrinsics)
    for counter in ("products", "faults", "configured", "sabotage"):
        amx_model(counter).value = 0
    amx.enable.cache_clear()
    yield ext.Device("cpu", 2, DeviceInfo("Xeon"), engine := CpuEngine(compiler))
    engine.close()
    assert (amx_model("faults").value, amx_model("configured").value) == (0, 0)


@pytest.mark.parametrize(("name", "rows"), [("Q8_0", 53), pytest.param("Q4_K", 17, marks=pytest.mark.slow)])
def test_amx_gives_the_product_of_the_dequantized_values(xeon, amx_model, monkeypatch, name, rows):
    monkeypatch.setattr("ext_backend_cpu.amx._request_permission", lambda: True)
    check(xeon, name, None, rows)
    assert amx_model("products").value > 100


def test_amx_that_gets_a_known_product_wrong_is_not_used(xeon, amx_model, monkeypatch):
    monkeypatch.setattr("ext_backend_cpu.amx._request_permission", lambda: True)
    amx_model("sabotage").value = 1
    with pytest.warns(RuntimeWarning, match="AMX got a test product wrong"):
        check(xeon, "Q4_K", None, 9)
    assert amx_model("products").value == 4


def test_no_tile_instruction_runs_without_the_kernels_permission(xeon, amx_model):
    assert not xeon.engine._enable("amx")
    assert amx_model("products").value == 0


@pytest.mark.parametrize("scheme", ["int8", "Q8_0"])
def test_a_cpu_quantizes_activations_to_the_same_bits_as_any_device(scheme):
    x = np.random.default_rng(0).standard_normal((8, 70), "f") * np.float32([1, 0, 1e-41, 1e-6, 5e37, 1, 1, 1])[:, None]
    x[5, 3], x[6, 40], x[7] = np.nan, -np.inf, np.arange(70) % 32 * 0.5 + 111.5
    found, expected = (quantize(ext.asarray(x, device=required_device(each)), scheme) for each in ("cpu", "ndarray"))
    for name, part in expected.parts.items():
        np.testing.assert_array_equal(found.parts[name].numpy(), part.numpy())
