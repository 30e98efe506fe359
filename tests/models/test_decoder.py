"""The example's decoder on small random models, against `transformers`."""

import json
import re

import generate
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from conversion import convert
from llama import Llama
from llama_config import ModelError, rope_frequencies
from llama_files import open_model
from sampling import Sampling, sample
from small_models import COMMON, LLAMA3, MODELS, saved

import ext

TOKENS = np.random.default_rng(0).integers(128, size=24).tolist()


def opened(path, *options):
    return Llama(*open_model(str(path))[:2], *options)


def logits(model):
    return model.logits(TOKENS, 0, model.new_cache(len(TOKENS))).numpy().astype("f")


def change_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(name, tmp_path):
    expected = saved(name, tmp_path)(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(logits(opened(tmp_path)), expected, atol=2e-4)
    if name in COMMON:
        np.testing.assert_allclose(logits(opened(convert(tmp_path, tmp_path / "m.gguf"))), expected, atol=2e-4)


def test_rope_scaling_may_be_written_as_older_releases_do():
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    old = rope_frequencies({"model_type": "llama", "rope_theta": 500, "rope_scaling": scaling}, 16)
    np.testing.assert_array_equal(old, rope_frequencies({"model_type": "llama", "rope_parameters": LLAMA3}, 16))


@pytest.mark.parametrize("name", ["mistral", pytest.param("qwen 3 with experts", marks=pytest.mark.slow)])
def test_prompts_in_one_batch_continue_as_each_does_alone(name, tmp_path):
    peer, prompts = saved(name, tmp_path), [TOKENS, TOKENS[:3], TOKENS[::-1]]
    found = np.transpose(list(generate.decode(opened(tmp_path), prompts, 12)))
    for prompt, own in zip(prompts, found.tolist()):
        assert peer(torch.tensor([prompt + own])).logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == own


@pytest.mark.slow
def test_a_gguf_file_may_mix_types_within_a_layer(tmp_path):
    saved("mixtral", tmp_path)
    path = convert(tmp_path, tmp_path / "m.gguf", lambda name: "Q4_0" if "_v" in name or "_up" in name else "Q8_0")
    config, weights, _ = open_model(str(path))
    dense = {name: ext.quant.dequantize(w) if w.kind == "quantized" else w for name, w in weights.items()}
    model = Llama(config, weights)
    assert [each.w.scheme.name for each in model.layers[0].qkv.matrices] == ["Q8_0", "Q4_0"]
    np.testing.assert_allclose(logits(model), logits(Llama(config, dense)), atol=2e-4)


def test_fp8_weights_are_scaled_or_refused(tmp_path):
    peer, tensors = saved("qwen 2", tmp_path), safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name, w in peer.named_parameters():
        if name.endswith("proj.weight"):
            scale = w.abs().max() / 448
            codes = (w / scale).to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale": scale, name.replace("weight", "input_scale"): scale.clone()}
            w.copy_(codes.float() * scale)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit, match=r"would not use its tensor 'model.layers.0.mlp.down_proj.weight_scale'"):
        generate.main(["--model", str(tmp_path), "--benchmark"])
    change_config(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    np.testing.assert_allclose(logits(opened(tmp_path)), peer(torch.tensor([TOKENS])).logits[0], atol=2e-4)


@pytest.mark.slow
def test_a_gptq_model_in_act_order_decodes_as_its_dense_weights_do(tmp_path):
    peer, tensors = saved("llama 3", tmp_path), safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name, w in peer.named_parameters():
        if name.endswith("proj.weight"):
            torch.manual_seed("v_proj" in name)
            groups, codes = torch.randperm(64, dtype=torch.int32) // 32, torch.randint(256, w.shape, dtype=torch.uint8)
            scales, zeros = torch.rand(2, len(w)).half() / 256, torch.randint(99, 155, (2, len(w)), dtype=torch.uint8)
            w.copy_((codes - zeros[groups].T.float()) * scales[groups].T)
            own = {"qweight": codes.view(torch.int32).T.contiguous(), "qzeros": (zeros - 1).view(torch.int32)}
            own |= {"scales": scales, "g_idx": groups}
            tensors |= {name.replace("weight", key): value for key, value in own.items()}
            del tensors[name]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    change_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True})
    model = opened(tmp_path)
    np.testing.assert_allclose(logits(model), peer(torch.tensor([TOKENS])).logits[0], atol=2e-4)
    own = list(generate.greedy(model, TOKENS, 6))
    assert peer(torch.tensor([TOKENS + own])).logits[0, len(TOKENS) - 1 : -1].argmax(1).tolist() == own


REFUSED = [
    ({"model_type": "gemma"}, "it is a gemma model"),
    ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
    ({"num_attention_heads": "4"}, "num_attention_heads is '4'"),
    ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn'"),
    ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
    ({"num_hidden_layers": 1}, "would not use its tensor 'model.layers.1.input_layernorm.weight', and 11 more"),
    ({"model_type": "qwen3"}, "lacks the tensor 'model.layers.0.self_attn.k_norm.weight'"),
]


@pytest.mark.parametrize(("settings", "words"), REFUSED)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(settings, words, tmp_path, monkeypatch):
    names, asked = saved("qwen 2", tmp_path).state_dict(), []
    change_config(tmp_path, **settings)
    with pytest.raises((ModelError, ext.errors.Unsupported), match=words):
        opened(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(names, "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **kept: asked.append(kept) or tmp_path)
    with pytest.raises(SystemExit, match=words):
        generate.main(["--model", "owner/name"])
    assert asked == [{"allow_patterns": ["*.json", "*.jinja"]}]


def test_heads_that_do_not_fit_the_weights_are_refused(tmp_path):
    saved("qwen 2", tmp_path)
    change_config(tmp_path, num_attention_heads=2, num_key_value_heads=3)
    with pytest.raises(ModelError, match="q_proj has 64 outputs, and its heads need 32"):
        opened(tmp_path)


@pytest.mark.parametrize("how", [Sampling(0.7), Sampling(1.5, top_k=5, top_p=0.7), Sampling(1.0, top_p=1e-6)])
def test_draws_follow_the_distribution_that_transformers_samples(how):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = row = torch.tensor([[0.3, 2.0, -1.0, 1.1, -np.inf, 1.6, 0.0, 0.9]])
    for warp in (
        TemperatureLogitsWarper(how.temperature),
        TopKLogitsWarper(how.top_k or 8),
        TopPLogitsWarper(how.top_p),
    ):
        scores = warp(None, scores)
    expected, rows = scores.softmax(1)[0].numpy(), ext.asarray(row.repeat(4096, 1).numpy())
    key = ext.random.key(1)
    step = ext.jit(lambda: sample(rows, how, key))
    draws = np.array([step().numpy() for _ in range(4)])
    found = np.bincount(draws.ravel(), minlength=8) / draws.size
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws.size)).all()
    assert expected.max() == 1 or len(np.unique(draws, axis=0)) == 4
    np.testing.assert_array_equal(sample(rows, how, ext.random.key(1)).numpy(), draws[0])


@pytest.mark.slow
def test_the_benchmark_ends_with_its_two_rates(tmp_path, capsys):
    saved("llama 3", tmp_path)
    generate.main(["--model", str(tmp_path), "--benchmark"])
    assert re.fullmatch(r"prompt [\d.]+ tok/s, generation [\d.]+ tok/s\n", capsys.readouterr().out)
