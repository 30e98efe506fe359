"""Block kernels on vulkan: the layouts of cooperative matrices, and products on registers.

Lavapipe has no pairs along the summed axis. That only makes `mma` slow, so the tests that run it waive the condition.
"""

import attrs
import numpy as np
import pytest
from blocks import kernels
from support import recent_spirv_tools, require, run, target

import ext
from ext.backend.plugins import registry
from ext.compiler import MatrixInstruction
from ext.lang import aot
from ext_backend_vulkan import discovery, layouts, probe
from ext_backend_vulkan.layouts import Unusable, spanned

NVIDIA = target("vulkan:nvidia")
UNIT = MatrixInstruction(m=16, n=8, k=16, input=ext.float16, accumulator=ext.float32)


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """Opens devices that share a cache of their own."""
    engines = []

    def open_device():
        with monkeypatch.context() as patch:
            patch.setenv("EXT_CACHE_DIR", str(tmp_path))
            patch.delenv("EXT_CACHE_BYTES", raising=False)
            engines.append(discovery.start(0))
        require(bool(engines[-1].properties.matrix), "it needs cooperative matrices")
        return ext.Device("vulkan", 0, registry.probe("vulkan")[0], engines[-1])

    yield open_device
    for engine in engines:
        engine.close()


def rotated(elements, use):
    """An order of a lane's elements that is not the driver's, so that the emitter must permute."""
    return [*elements[1:], elements[0]]


@pytest.fixture
def waived(monkeypatch):
    if discovery.usable_adapters()[0].software:
        monkeypatch.setattr(layouts, "_paired", rotated)


def tables_of(unit):
    return [unit.a_layout, unit.b_layout, unit.c_layout]


def test_the_layouts_of_mma_sync_are_accepted_in_any_order_of_a_lanes_elements():
    unit = target("cuda:sm_80").properties.matrix[0]
    assert unit in NVIDIA.properties.matrix
    assert layouts.with_layouts(UNIT, tables_of(unit)) == (unit, (tuple(range(8)), tuple(range(4))))
    shuffled = tuple(tuple(own[k] for k in (0, 2, 1, 3)) for own in unit.b_layout)
    found = layouts.with_layouts(UNIT, [unit.a_layout, shuffled, unit.c_layout])
    assert found == (unit, (tuple(range(8)), (0, 2, 1, 3)))


@pytest.mark.parametrize(
    ("lanes", "elements", "reason"),
    [
        ([(2, 0), (4, 0), (0, 1), (0, 2), (0, 4)], [(1, 0), (8, 0), (0, 0)], "bits"),  # an element twice in a lane
        ([(2, 0), (4, 0), (0, 1), (0, 2), (0, 0)], [(1, 0), (8, 0)], "bits"),  # columns that no lane holds
        ([(2, 0), (4, 1), (0, 1), (0, 2), (0, 4)], [(1, 0), (8, 0)], "bits"),
        ([(1, 0), (2, 0), (0, 1), (0, 2), (0, 4)], [(4, 0), (8, 0)], "neighbours"),
    ],
)
def test_other_layouts_are_refused(lanes, elements, reason):
    a, _, c = tables_of(NVIDIA.properties.matrix[2])
    with pytest.raises(Unusable, match=f"in B, .*{reason}"):
        layouts.with_layouts(UNIT, [a, spanned(lanes, elements), c])


def test_lavapipe_keeps_no_layouts(opened):
    device = opened()
    require("llvmpipe" in device.description, "it needs lavapipe")
    (unit,) = device.properties.matrix
    assert tables_of(unit) == [None] * 3 and not device.properties.intrinsics
    with pytest.raises(Unusable, match="neighbours"):
        layouts.with_layouts(unit, probe.read_tables(device.engine, unit))


@pytest.mark.usefixtures("waived")
@pytest.mark.parametrize("use", layouts.USES)
def test_a_wrong_layout_fails_the_product(opened, monkeypatch, use):
    read = probe.read_tables

    def planted(engine, unit):
        tables = read(engine, unit)
        tables[use] = tuple(tables[use][lane & ~3 | (0, 2, 1, 3)[lane & 3]] for lane in range(len(tables[use])))
        layouts.with_layouts(unit, tables)  # which sees nothing amiss
        return tables

    monkeypatch.setattr(probe, "read_tables", planted)
    device = opened()
    unit = device.properties.matrix[0]
    assert unit.c_layout is None and not device.properties.intrinsics
    probe.verify(device.engine, *layouts.with_layouts(unit, read(device.engine, unit)))
    with pytest.raises(Unusable, match="product"):
        probe.verify(device.engine, *layouts.with_layouts(unit, planted(device.engine, unit)))


@pytest.mark.usefixtures("waived")
def test_a_driver_is_probed_once(opened, monkeypatch):
    first, probed = opened(), []
    monkeypatch.setattr(probe, "_verified", lambda engine, unit: probed.append(unit))
    again = opened()
    assert not probed and "mma" in again.properties.intrinsics
    assert (again.properties, again.engine.compiler.features) == (first.properties, first.engine.compiler.features)
    monkeypatch.setattr(discovery.Adapter, "identity", "another driver")
    assert not opened().properties.intrinsics and probed


def test_layouts_are_part_of_a_cache_key():
    unit = NVIDIA.properties.matrix[0]
    matrix = (attrs.evolve(unit, c_layout=unit.b_layout), *NVIDIA.properties.matrix[1:])
    assert (
        type(NVIDIA)(attrs.evolve(NVIDIA.properties, matrix=matrix), NVIDIA.features).fingerprint != NVIDIA.fingerprint
    )


def check_attention(device, dtype):
    """Compare causal attention and its gradients with NumPy's."""
    arrays = np.random.default_rng(0).standard_normal((4, 1, 19, 1, 16)).astype(dtype)
    *inputs, weights = (ext.asarray(each, device=device) for each in arrays)
    out, pull_back = ext.vjp(lambda *tensors: ext.nn.attention(*tensors, causal=True), *inputs)
    q, k, v, g = arrays[:, 0, :, 0].astype("f8")
    p = np.tril(np.exp(q @ k.T / 4))
    p /= p.sum(1, keepdims=True)
    ds = p * (g @ v.T - (g * (p @ v)).sum(1, keepdims=True)) / 4
    for found, wanted in zip([out, *pull_back(weights)], [p @ v, ds @ k, ds.T @ q, p.T @ g], strict=True):
        np.testing.assert_allclose(found.numpy()[0, :, 0], wanted, atol=1e-2 if dtype == "float16" else 2e-5)


# The shapes of the inputs and of the output.
SHAPES = {
    "matmul": [(19, 24), (21, 24), (21,), (19, 21)],
    "attention": [(1, 19, 1, 16)] * 4,
    "softmax": [(5, 37)] * 2,
    "layer_norm": [(5, 37), (37,), (37,), (5, 37)],
    "linear_attention": [(1, 19, 1, 16)] * 4,
    "linear_cross_entropy": [(19, 24), (21, 24), (19,), (19,)],
    "distances": [(19, 24), (21, 24), (19, 21)],
}
SMALL = {"matmul": {"m": 16, "n": 16, "k": 16}, "attention": {"m": 16, "n": 16}}


def check_kernel(device, dtype, name, **schedule):
    """Compare one of `kernels` with its body run on NumPy."""
    rng, kernel, results = np.random.default_rng(0), getattr(kernels, name), []
    arrays = [(rng.standard_normal(shape) / 2).astype(dtype) for shape in SHAPES[name]]
    if name == "linear_cross_entropy":
        arrays[2] = rng.integers(0, 21, 19, np.int32)
    for where, chosen in ((device, kernel.schedule(**schedule)), ("ndarray", kernel)):
        tensors = [ext.asarray(each, device=where, copy=True) for each in arrays]
        chosen.launch(*tensors, *[0.25] * (name == "attention"))
        results.append(tensors[-1].numpy())
    tolerance = 1e-2 if dtype == "float16" else 2e-5
    np.testing.assert_allclose(*results, rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.usefixtures("waived")
@pytest.mark.parametrize("name", SMALL)
def test_products_on_registers(opened, monkeypatch, name):
    device, sources = opened(), []
    load = device.engine.load
    monkeypatch.setattr(device.engine, "load", lambda kernel, code: sources.append(kernel) or load(kernel, code))
    check_kernel(device, "float16", name, subgroups=2, **SMALL[name])
    assert "OpCompositeInsert" in device.engine.compiler.source(sources[-1])


@pytest.mark.parametrize("dtype", [ext.float16, ext.bfloat16])
def test_attention_for_nvidia_is_valid_and_moves_whole_words(dtype, tmp_path):
    tools, path, q = (
        recent_spirv_tools(),
        tmp_path / "module.spv",
        ext.empty((1, 64, 1, 32), dtype=dtype, device="meta"),
    )
    kernel = aot.specialised(kernels.attention, [q, q, q, q, 0.1], None, NVIDIA.properties)
    (tmp_path / "listing").write_text(source := NVIDIA.source(kernel))
    run(tools / "spirv-as", "--target-env", "vulkan1.2", "-o", path, tmp_path / "listing")
    assert path.read_bytes()[12:] == NVIDIA.compile(kernel)[12:]  # past the generator's number
    run(tools / "spirv-val", "--target-env", "vulkan1.2", path)
    assert "MulAddKHR" in source and "MatrixLoadKHR" in source and "MatrixStoreKHR" not in source
    assert " Exp2 " in source and "OpFConvert %f32" not in source
