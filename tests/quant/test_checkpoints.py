"""Checkpoints as other libraries quantize them. Each is checked against its library, or a writer of its layout."""

import importlib.util
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support import require

import ext
from ext.errors import FileError, InvalidArgument, Unsupported
from ext.quant import dequantize, load, save, sort_columns, weight_names

ROWS, COLUMNS = 32, 192


def write(folder, quantization, tensors, prefix="layer."):
    stored = {prefix + key: torch.as_tensor(value).contiguous() for key, value in tensors.items()}
    safetensors.torch.save_file(stored | {"norm.weight": torch.ones(4)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return folder


def check(folder, scheme, expected, rtol=0.0):
    weights = load(folder)
    assert sorted(weights) == ["layer.weight", "norm.weight"] and weights["norm.weight"].kind == "float"
    q, expected = weights["layer.weight"], np.asarray(expected, "f")
    assert str(q.scheme) == scheme
    np.testing.assert_allclose(dequantize(q).numpy(), expected, rtol=rtol)
    x = np.random.default_rng(0).standard_normal((1, expected.shape[1])).astype("f")
    found = ext.nn.linear(ext.asarray(x), q).numpy()
    np.testing.assert_allclose(found, x @ expected.T, atol=max(rtol, 1e-5) * np.abs(expected).sum(1).max())
    return q


def stream(codes, bits):
    """Rows of int32, which hold the codes end to end from the lowest bit."""
    numbers = (sum(int(code) << bits * at for at, code in enumerate(row)) for row in codes)
    return np.array([np.frombuffer(each.to_bytes(codes.shape[1] * bits // 8, "little"), "<i4") for each in numbers])


def affine(bits, size, symmetric=False, shuffled=False):
    """Codes [in, out], zeros and scales [groups, out], each input's group, and the matrix [out, in]."""
    rng = np.random.default_rng(bits)
    groups = np.arange(COLUMNS, dtype="i4") // size
    groups = rng.permutation(groups) if shuffled else groups
    codes, zeros = (rng.integers(0, 1 << bits, (rows, ROWS)) for rows in (COLUMNS, groups.max() + 1))
    zeros = np.full_like(zeros, 1 << bits - 1) if symmetric else zeros
    scales = rng.standard_normal(zeros.shape).astype("f2")
    return codes, zeros, scales, groups, ((codes - zeros[groups]) * scales[groups].astype("f")).T


def gptq(bits=4, size=64, version="gptq", **options):
    codes, zeros, scales, groups, matrix = affine(bits, size if size > 0 else COLUMNS, **options)
    stored = (zeros - (version == "gptq")) % (1 << bits)
    tensors = {"qweight": stream(codes.T, bits).T, "qzeros": stream(stored, bits), "scales": scales, "g_idx": groups}
    return {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": version}, tensors, matrix


@pytest.mark.parametrize(
    ("options", "scheme"),
    [
        ({"symmetric": True}, "int4 in blocks of 64"),
        ({}, "uint4 in blocks of 64"),
        ({"version": "gptq_v2"}, "uint4 in blocks of 64"),
        ({"bits": 3, "symmetric": True}, "uint4 in blocks of 64"),
        ({"bits": 2, "size": 128}, "uint2 in blocks of 128"),
        ({"bits": 8, "size": -1, "symmetric": True}, "int8 per channel"),
        pytest.param({"shuffled": True}, "uint4_act_order in blocks of 64", marks=pytest.mark.slow),
    ],
)
def test_gptq(options, scheme, tmp_path):
    config, tensors, matrix = gptq(**options)
    q = check(write(tmp_path, config, tensors), scheme, matrix)
    save(tmp_path / "ours.safetensors", {"w": ext.concat([q, q[:2]])})
    again = load(tmp_path / "ours.safetensors")["w"]
    np.testing.assert_array_equal(dequantize(again).numpy(), np.vstack([matrix, matrix[:2]]))


def test_sorting_the_columns_of_act_order_gives_a_plain_scheme(tmp_path):
    config, tensors, matrix = gptq(size=128, shuffled=True)
    plain, columns = sort_columns(load(write(tmp_path, config, tensors))["layer.weight"])
    assert str(plain.scheme) == "uint4 in blocks of 128" and sorted(columns.numpy()) == list(range(COLUMNS))
    np.testing.assert_array_equal(dequantize(plain).numpy(), matrix[:, columns.numpy()])
    with pytest.raises(InvalidArgument, match="in order already"):
        sort_columns(plain)
    with pytest.raises(Unsupported, match="do not each have 128 columns"):
        sort_columns(load(write(tmp_path, config, tensors | {"g_idx": 1 - tensors["g_idx"]}))["layer.weight"])


def test_awq(tmp_path):
    codes, zeros, scales, _, matrix = affine(4, 64)
    order = (np.arange(0, ROWS, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    tensors = {"qweight": stream(codes[:, order], 4), "qzeros": stream(zeros[:, order], 4), "scales": scales}
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
    check(write(tmp_path, config, tensors), "uint4 in blocks of 64", matrix)


GROUPS = {"strategy": "group", "group_size": 64}
FLOAT4 = {"type": "float", "num_bits": 4}


@pytest.mark.parametrize(
    ("stored", "arguments", "scheme"),
    [
        ("pack-quantized", {"num_bits": 4, **GROUPS}, "int4 in blocks of 64"),
        ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}, "uint4 in blocks of 64"),
        ("pack-quantized", {"num_bits": 3, "symmetric": False, **GROUPS}, "uint4 in blocks of 64"),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}, "int8 per channel"),
        ("int-quantized", {"strategy": "channel"}, "int8 per channel"),
        ("int-quantized", {"strategy": "tensor", "symmetric": False}, "uint8 per channel"),
        ("float-quantized", {"type": "float", "strategy": "tensor"}, "fp8_e4m3 per channel"),
        ("float-quantized", {"type": "float", "strategy": "channel"}, "fp8_e4m3 per channel"),
        (
            "float-quantized",
            {"type": "float", "strategy": "block", "block_structure": [16, 64]},
            "fp8_e4m3 in blocks of 64",
        ),
        ("nvfp4-pack-quantized", {**FLOAT4, "strategy": "tensor_group", "group_size": 16}, "nvfp4 in blocks of 16"),
        ("mxfp4-pack-quantized", {**FLOAT4, "strategy": "group", "group_size": 32}, "mxfp4 in blocks of 32"),
    ],
)
def test_compressed_tensors(stored, arguments, scheme, tmp_path):
    require(importlib.util.find_spec("compressed_tensors"), "it needs compressed-tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    torch.manual_seed(0)
    group = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    grids = {"tensor": (1,), "channel": (ROWS, 1), "block": (2, 3)}
    grid = grids.get(arguments["strategy"]) or (ROWS, COLUMNS // arguments["group_size"])
    state = {"weight": 4 * torch.randn(ROWS, COLUMNS), "weight_scale": (torch.rand(grid) + 0.5).half().float()}
    state["weight_zero_point"] = torch.randint(-3, 3, grid, dtype=torch.int8) * (not group.weights.symmetric)
    if "nvfp4" in stored:
        state["weight_global_scale"] = torch.tensor([0.75])
    library = BaseCompressor.get_value_from_registry(stored)
    tensors = library.compress(state, group)
    other = QuantizationScheme(targets=["re:.*head"], weights=QuantizationArgs(num_bits=2, group_size=16))
    other.format = "pack-quantized"
    config = QuantizationConfig(config_groups={"a": other, "b": group}, format=stored).model_dump(mode="json")
    expected = library.decompress(tensors, group)["weight"]
    check(write(tmp_path, config, tensors), scheme, expected.float(), 1e-2 * (expected.dtype is torch.bfloat16))


@pytest.mark.parametrize(
    ("config", "key", "grid", "scheme"),
    [
        ({"quant_method": "fp8"}, "weight_scale", (), "fp8_e4m3 per channel"),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (ROWS, 1), "fp8_e4m3 per channel"),
        (
            {"quant_method": "fp8", "weight_block_size": [24, 128]},
            "weight_scale_inv",
            (2, 2),
            "fp8_e4m3 in blocks of 128",
        ),
    ],
)
def test_fp8_codes_are_scaled(config, key, grid, scheme, tmp_path):
    torch.manual_seed(0)
    codes, scales = (50 * torch.randn(ROWS, COLUMNS)).to(torch.float8_e4m3fn), torch.rand(grid)
    each = torch.kron(scales, torch.ones(24, 128))[:ROWS, :COLUMNS] if grid == (2, 2) else scales
    check(write(tmp_path, config, {"weight": codes, key: scales}), scheme, codes.float() * each)
    stored = load(tmp_path / "model.safetensors")
    assert stored["layer.weight"].dtype is ext.float8_e4m3fn and f"layer.{key}" in stored
    with pytest.raises(FileError, match=r"'layer.weight'.*has no scale"):
        load(write(tmp_path, config, {"weight": codes}))["layer.weight"]


def test_mxfp4_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (2, 5, 3, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 5, 3), dtype=torch.uint8)
    tensors = {"blocks": blocks, "scales": scales, "bias": torch.ones(2, 5)}
    weights = load(write(tmp_path, {"quant_method": "mxfp4"}, tensors, "down_proj_"))
    assert sorted(weights) == ["down_proj", "down_proj_bias", "norm.weight"]
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    np.testing.assert_array_equal(dequantize(weights["down_proj"]).numpy(), expected)


def compressed(weights=None, **settings):
    groups = {"a": {"weights": {"num_bits": 4, **(weights or {})}}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, **settings}


@pytest.mark.parametrize(
    ("config", "error", "words"),
    [
        ({"quant_method": "bitsandbytes"}, Unsupported, "quant_method='bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, Unsupported, "version='gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, Unsupported, "checkpoint_format='marlin'"),
        ({"quant_method": "gptq", "bits": 5}, Unsupported, "bits=5"),
        ({"quant_method": "gptq", "bits": 4}, FileError, "lacks 'group_size'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": "128"}, FileError, "'128' is no size"),
        (compressed(format="marlin-24"), Unsupported, "format='marlin-24'"),
        (compressed(sparsity_config={"format": "sparse-bitmask"}), Unsupported, "sparse-bitmask"),
        (compressed(transform_config={"config_groups": {}}), Unsupported, "transform_config"),
        (compressed({"strategy": "attn_head"}), Unsupported, "strategy='attn_head'"),
        ("gptq", FileError, "malformed"),
    ],
)
def test_what_is_not_understood_is_refused_by_name_with_no_weights(config, error, words, tmp_path):
    with pytest.raises(error, match=words):
        weight_names({"quantization_config": config})
    with pytest.raises(error, match=rf"config.json.*{words}"):
        load(write(tmp_path, config, {}))


def test_tensors_that_do_not_fit_the_config_are_named(tmp_path):
    config, tensors, _ = gptq()
    names = ["a.qweight", "a.bias", "a.qzeros", "a.scales", "b.weight"]
    assert weight_names({"quantization_config": config}, names) == ["a.weight", "a.bias", "b.weight"]
    with pytest.raises(FileError, match=r"'a.weight' is stored as qweight, qzeros, and"):
        weight_names({"quantization_config": config}, names[:3])
    for settings, changes, words in (
        ({"bits": 8}, {}, "qweight has the shape"),
        ({"group_size": 32}, {}, "scales has the shape"),
        ({}, {"qzeros": tensors["qzeros"].astype("f")}, "qzeros is float32"),
        ({}, {"g_idx": tensors["g_idx"] + 1}, "g_idx names a group"),
    ):
        with pytest.raises(FileError, match=f"'layer.weight'.*{words}"):
            load(write(tmp_path, config | settings, tensors | changes))["layer.weight"]


def test_a_matrix_may_span_shards_and_a_changed_config_is_noticed(tmp_path):
    config, tensors, matrix = gptq()
    for key, tensor in tensors.items():
        safetensors.torch.save_file({f"w.{key}": torch.as_tensor(tensor).contiguous()}, tmp_path / f"{key}.safetensors")
    index = {"weight_map": {f"w.{key}": f"{key}.safetensors" for key in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}), "utf-8-sig")
    weights = load(tmp_path)
    np.testing.assert_array_equal(dequantize(weights["w.weight"]).numpy(), matrix)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(FileError, match="has changed"):
        weights["w.weight"]
    with pytest.raises(FileError, match=r"cannot read .*config.json"):
        load(tmp_path)
