"""Random models of each family, as `transformers` saves them. They share their sizes, and so their kernels."""

import torch
import transformers

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 128, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
#: Those that a GGUF file can describe.
COMMON = {
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "qwen 2": ("qwen2", {}),
    "qwen 3": ("qwen3", {}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen 3 with experts": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": True}),
}
MODELS = COMMON | {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "qwen 2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen 3 with a dense layer": ("qwen3_moe", {**QWEN_EXPERTS, "mlp_only_layers": [0]}),
}


def saved(name, folder, **sizes):
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in key else 0, 0.2)
    model.save_pretrained(folder)
    return model
