"""Models from `transformers` with random weights, each with its inputs: tiny ones, or those of a real size."""

import torch
import transformers as hf

NAMES = ["bert", "gpt2", "llama", "vit", "resnet", "whisper"]


def build(name, tiny=True, batch=2, length=12, **more):
    """The model in evaluation mode, and its keyword arguments."""
    torch.manual_seed(0)
    width, heads, layers, words = (32, 2, 1, 96) if tiny else (768, 12, 12, 32000)
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers, **more}
    ids, side = torch.randint(words, (batch, length)), 32 if tiny else 224
    mask = (torch.arange(length) < length - 3 * torch.arange(batch)[:, None] % length).long()
    images = {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(2, (batch,))}
    if name == "bert":
        model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=words, intermediate_size=4 * width, **sizes))
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    elif name == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=words, bos_token_id=0, eos_token_id=0, **sizes))
        model.loss_type = "ForCausalLM"  # or it logs that it has chosen this, which breaks the graph
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    elif name == "llama":
        config = hf.LlamaConfig(vocab_size=words, intermediate_size=3 * width, num_key_value_heads=heads // 2, **sizes)
        model = hf.LlamaForCausalLM(config)
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids, "use_cache": False}
    elif name == "mixtral":
        config = hf.MixtralConfig(vocab_size=words, intermediate_size=width, num_key_value_heads=heads // 2, **sizes)
        model, inputs = hf.MixtralForCausalLM(config), {"input_ids": ids, "labels": ids, "use_cache": False}
    elif name == "vit":
        config = hf.ViTConfig(image_size=side, intermediate_size=4 * width, **sizes)
        model, inputs = hf.ViTForImageClassification(config), images
    elif name == "resnet":
        small = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]} if tiny else {}
        model, inputs = hf.ResNetForImageClassification(hf.ResNetConfig(**small)), images
    else:
        small = {"d_model": width, "encoder_attention_heads": heads, "encoder_layers": 1, "encoder_ffn_dim": 128}
        config = hf.WhisperConfig(**({**small, "num_mel_bins": 16, "max_source_positions": 12} if tiny else {}))
        model = hf.models.whisper.modeling_whisper.WhisperEncoder(config)
        inputs = {"input_features": torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
    return model.eval(), inputs
