"""Writes a Hugging Face checkpoint as a GGUF file, in the layout of llama.cpp's converter."""

import json
import re

import gguf
import numpy as np
import safetensors.torch
import torch

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}


def _interleaved(rows, heads):
    """Llama's GGUF files rotate the pairs (2i, 2i + 1)."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _add_settings(writer, config):
    rope = config.get("rope_parameters") or config
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if experts := config.get("num_local_experts") or config.get("num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_feed_forward_length(config.get("moe_intermediate_size", config["intermediate_size"]))
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if rope.get("rope_type") == "llama3":
        from transformers import LlamaConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(**config))[0].numpy()
        plain = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).astype("f"))


def add_vocabulary(writer, folder, pre):
    """A byte-level BPE tokenizer, with its chat template."""
    tokenizer, config = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("tokenizer", "tokenizer_config")
    )
    added = {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(config["chat_template"])


def convert(folder, path, kind_of=lambda name: "F32", pre=None):
    """`kind_of` gives the type of each matrix, by its GGUF name. With `pre`, the file has the folder's tokenizer."""
    config = json.loads((folder / "config.json").read_bytes())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture)
    _add_settings(writer, config)
    if pre:
        add_vocabulary(writer, folder, pre)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stacks = gguf.get_tensor_name_map(known, config["num_hidden_layers"]), {}
    for name, tensor in sorted(safetensors.torch.load_file(folder / "model.safetensors").items()):
        if architecture == "llama" and (match := re.search(r"([qk])_proj", name)):
            tensor = _interleaved(tensor, config["num_attention_heads" if match[1] == "q" else "num_key_value_heads"])
        name = names.get_name(re.sub(r"experts\.\d+", "experts", name), (".weight", ".bias"))
        stacks.setdefault(name, []).append(tensor)
    for name, tensors in stacks.items():
        dense = (torch.stack(tensors) if "_exps" in name else tensors[0]).float().numpy()
        kind = gguf.GGMLQuantizationType[kind_of(name) if dense.ndim > 1 and "gate_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quants.quantize(dense, kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path
