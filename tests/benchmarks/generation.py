"""The example decoder beside other runtimes: `python tests/benchmarks/generation.py cpu FILE...`, or `gpu [ROW...]`.

`cpu` takes GGUF files, and needs llama-cpp-python, built with `CMAKE_ARGS=-DGGML_NATIVE=ON`. With `EXT_NUM_THREADS=1`
it counts CPU time, which other processes disturb less. `gpu` has random weights in the shapes of Llama 3 8B; its rows
are such as `cuda:int4`.
"""

import functools
import os
import statistics
import sys
import time
from pathlib import Path

import harness
import numpy as np
from harness import report

import ext

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import generate
import llama_files
from llama import Llama

SIZE, INNER, VOCABULARY, HEADS, KV_HEADS = 4096, 14336, 128256, 32, 8
LAYERS = int(os.environ.get("LAYERS", "32"))
CONFIG = {"model_type": "llama", "hidden_size": SIZE, "intermediate_size": INNER, "vocab_size": VOCABULARY}
CONFIG |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
CONFIG |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False}


def in_turns(clock, repeats, *contenders):
    samples = [[] for _ in contenders]
    for _ in range(repeats):
        for contender, times in zip(contenders, samples):
            start = clock()
            contender()
            times.append(clock() - start)
    return map(statistics.median, samples)


def cpu(path):
    """A prompt of 512 tokens, and then 128 more, which the two take eight at a time."""
    import llama_cpp

    model = Llama(*llama_files.open_model(path, "cpu")[:2], activations="int8")
    threads, name = model.device.properties.compute_units, Path(path).stem
    clock = time.process_time if threads == 1 else time.perf_counter
    prompt = np.random.default_rng(0).integers(model.embedding.shape[0], size=512).tolist()
    cache, peers = model.new_cache(len(prompt)), []

    def their_prompt(peer):
        peer.reset()
        peer.eval(prompt)

    for flash in (False, True):
        peers.append(
            llama_cpp.Llama(
                path, n_ctx=768, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
            )
        )
        their_prompt(peers[-1])
    found = generate.prefill(model, prompt, cache).numpy()[0]
    expected = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peers[0].ctx, -1), found.shape)
    assert np.corrcoef(found, expected)[0, 1] > 0.99
    theirs = (functools.partial(their_prompt, peer) for peer in peers)
    ours, *theirs = in_turns(clock, 5, lambda: generate.prefill(model, prompt, cache), *theirs)
    report(f"cpu: {name}, a prompt of 512", ours, "llama.cpp", min(theirs), 1.2)
    tokens = generate.greedy(model, prompt, generate.WARM_UP + 128)
    for _ in range(generate.WARM_UP):
        next(tokens)
    theirs = (lambda peer=peer: [peer.eval([token]) for token in prompt[:8]] for peer in peers)
    ours, *theirs = in_turns(clock, 16, lambda: [next(tokens) for _ in range(8)], *theirs)
    report(f"cpu: {name}, a token", ours / 8, "llama.cpp", min(theirs) / 8, 1.2)


class RandomWeights(dict):
    """Shapes by name. A tensor is made when it is asked for, from some of one run of random numbers."""

    def __init__(self, device, dtype):
        rows = {"q": SIZE, "k": SIZE // HEADS * KV_HEADS, "v": SIZE // HEADS * KV_HEADS, "o": SIZE}
        layer = {f"self_attn.{each}_proj": (count, SIZE) for each, count in rows.items()}
        layer |= {"mlp.gate_proj": (INNER, SIZE), "mlp.up_proj": (INNER, SIZE), "mlp.down_proj": (SIZE, INNER)}
        layer |= {"input_layernorm": (SIZE,), "post_attention_layernorm": (SIZE,)}
        shapes = {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
        shapes |= {"model.norm": (SIZE,), "model.embed_tokens": (VOCABULARY, SIZE), "lm_head": (VOCABULARY, SIZE)}
        super().__init__({f"{name}.weight": shape for name, shape in shapes.items()})
        self.numbers = ext.astype(ext.random.normal(ext.random.key(0, device=device), (1 << 26,)) * 0.02, dtype)

    def __getitem__(self, name):
        shape, start = super().__getitem__(name), 8 * list(self).index(name)
        if len(shape) == 1:
            return ext.ones(shape, dtype=self.numbers.dtype, device=self.numbers.device)
        pieces = (self.numbers[start + 8 * k :][: shape[0] * shape[1] // 8] for k in range(8))
        return ext.reshape(ext.concat(list(pieces)), shape)


@functools.cache
def peers_on_gpu():
    """The seconds that a copy takes for a byte, and that `transformers` takes for a prompt of 2,048."""
    import torch
    import transformers

    source = torch.empty(1 << 29, dtype=torch.uint8, device="cuda")
    copy = harness.on_gpu("cuda", functools.partial(torch.empty_like(source).copy_, source), calls=5)[0]
    with torch.device("cuda"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**CONFIG), dtype=torch.bfloat16)
        ids = torch.randint(VOCABULARY, (1, 2048))
        (prompt,) = harness.medians(lambda: model(ids, logits_to_keep=1).logits[0, 0, 0].item(), repeats=5)
    return copy / (2 * source.numel()), prompt


def gpu(row):
    device, _, kind = row.partition(":")
    dtype = ext.bfloat16 if device == "cuda" else ext.float16
    import torch

    per_byte, their_prompt = peers_on_gpu()
    torch.cuda.empty_cache()
    model = Llama(CONFIG, RandomWeights(device, dtype), None if kind == "bf16" else kind, dtype)
    linears = (each for layer in model.layers for each in (layer.qkv, layer.output, layer.gate_up, layer.down))
    weights = [model.head.w, *(matrix.w for each in linears for matrix in each.matrices)]
    parts = (part for w in weights for part in (w.parts.values() if w.kind == "quantized" else [w]))
    size = sum(part.size * part.dtype.itemsize for part in parts)
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=2048).tolist()
    tokens, cache = generate.greedy(model, prompt[:512], 128), model.new_cache(len(prompt))
    for _ in range(generate.WARM_UP):
        next(tokens)
    (token,) = harness.medians(lambda: next(tokens), repeats=64)
    report(f"{row}, a token", token, "its weights at copy bandwidth", size * per_byte, None)
    (seconds,) = harness.medians(lambda: generate.prefill(model, prompt, cache)[0, 0].item(), repeats=5)
    report(f"{row}, a prompt of 2,048", seconds, "`transformers` in bf16", their_prompt, None)


if __name__ == "__main__":
    print("| work | ext | peer | speed-up | target |\n|---|---|---|---|---|")
    for argument in sys.argv[2:] or ("cuda:bf16", "cuda:int4", "vulkan:int4"):
        {"cpu": cpu, "gpu": gpu}[sys.argv[1]](argument)
