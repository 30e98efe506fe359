"""The gradient of GPT-2 (124M, 8 x 1024 tokens, bfloat16) under `ext.jit` and `torch.compile`, on cuda.

python tests/benchmarks/gpt_gradient.py [--vocabulary N] [--alone] [--tiny]

Run it twice with an empty `EXT_CACHE_DIR` and `--alone` to time the first call, and that of a second process.
"""

import argparse
import os
import time

import torch
import torch.nn.functional as F
from harness import medians, report

import ext
from ext import nn

HEAD = 64


def initial_weights(vocabulary, length, width, layers, place):
    sides = {"qkv": (3, 1), "output": (1, 1), "up": (4, 1), "down": (1, 4)}
    shapes = {"words": (vocabulary, width), "positions": (length, width), "norm": (width,), "norm.bias": (width,)}
    for n in range(layers):
        shapes |= {f"{n}.{name}": (width,) for name in ("norm1", "norm1.bias", "norm2", "norm2.bias")}
        for name, (rows, columns) in sides.items():
            shapes |= {f"{n}.{name}": (rows * width, columns * width), f"{n}.{name}.bias": (rows * width,)}
    return {
        name: (0.02 * torch.randn(shape, device=place) + ("norm" in name and "bias" not in name)).bfloat16()
        for name, shape in shapes.items()
    }


def our_loss(w, tokens, labels):
    def layer(function, x, name):
        return function(x, w[name], w[f"{name}.bias"])

    (b, t), x = tokens.shape, nn.embedding(tokens, w["words"]) + w["positions"]
    for n in range(len(w) // 12):
        qkv = layer(nn.linear, layer(nn.layer_norm, x, f"{n}.norm1"), f"{n}.qkv")
        q, k, v = ext.unstack(ext.reshape(qkv, (b, t, 3, -1, HEAD)), axis=2)
        x = x + layer(nn.linear, ext.reshape(nn.attention(q, k, v, causal=True), x.shape), f"{n}.output")
        hidden = nn.gelu(layer(nn.linear, layer(nn.layer_norm, x, f"{n}.norm2"), f"{n}.up"), approximate="tanh")
        x = x + layer(nn.linear, hidden, f"{n}.down")
    return nn.cross_entropy(nn.linear(layer(nn.layer_norm, x, "norm"), w["words"]), labels)


def their_loss(w, tokens, labels):
    def linear(x, name):
        return F.linear(x, w[name], w[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[name], w[f"{name}.bias"])

    (b, t), x = tokens.shape, F.embedding(tokens, w["words"]) + w["positions"]
    for n in range(len(w) // 12):
        q, k, v = linear(norm(x, f"{n}.norm1"), f"{n}.qkv").view(b, t, 3, -1, HEAD).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(attended.transpose(1, 2).reshape(x.shape), f"{n}.output")
        x = x + linear(F.gelu(linear(norm(x, f"{n}.norm2"), f"{n}.up"), approximate="tanh"), f"{n}.down")
    return F.cross_entropy(F.linear(norm(x, "norm"), w["words"]).flatten(0, 1), labels.flatten())


def our_peak(step, engine):
    """The most memory that a call holds, with what the trace keeps between calls."""
    allocate, peak = engine.allocate, 0

    def counting(nbytes):
        nonlocal peak
        buffer = allocate(nbytes)
        peak = max(peak, engine.bytes_in_use())
        return buffer

    engine.allocate = counting
    step()
    del engine.allocate
    return peak


def their_peak(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def contenders(vocabulary, tiny):
    """Each side's step, which gives the loss and the gradients."""
    torch.manual_seed(int(os.environ.get("SEED", 0)))
    place, (b, t, width, layers) = ("cpu", (2, 32, 128, 2)) if tiny else ("cuda", (8, 1024, 768, 12))
    weights = initial_weights(vocabulary, t, width, layers, place)
    data = [torch.randint(vocabulary, (b, t), device=place) for _ in range(2)]
    own, own_data = {name: ext.from_dlpack(each) for name, each in weights.items()}, list(map(ext.from_dlpack, data))
    weights = {name: each.detach().requires_grad_() for name, each in weights.items()}
    jitted, compiled = ext.jit(ext.value_and_grad(our_loss)), their_loss if tiny else torch.compile(their_loss)

    def theirs():
        loss = compiled(weights, *data)
        return loss, dict(zip(weights, torch.autograd.grad(loss, list(weights.values()))))

    return lambda: jitted(own, *own_data), theirs, own_data[0].device


def check(found, expected):
    assert abs(found[0].item() / expected[0].item() - 1) < 0.01
    for name, gradient in expected[1].items():
        assert (torch.from_dlpack(found[1][name]) - gradient).float().norm() < 0.05 * gradient.float().norm(), name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=50257)
    parser.add_argument("--alone", action="store_true", help="time only our first call")
    parser.add_argument("--tiny", action="store_true", help="check a small model on cpu")
    options = parser.parse_args()
    ours, theirs, device = contenders(options.vocabulary, options.tiny)
    start = time.perf_counter()
    ours()[0].item()
    print(f"first call: {time.perf_counter() - start:.1f} s", flush=True)
    if not options.alone:
        check(ours(), theirs())
    if not (options.alone or options.tiny):
        print(f"peak: {our_peak(ours, device.engine) >> 20} MiB; `torch.compile` {their_peak(theirs) >> 20} MiB")
        own, peer = medians(ours, theirs, calls=4, repeats=7, sync=torch.cuda.synchronize)
        report("the gradient of GPT-2", own, "`torch.compile`", peer, 1.0)
