"""Small jitted programs, and an int4 layer, beside their peers: `python tests/benchmarks/speed.py [ROW...]`.

The rows that start with `cpu` run anywhere, and the others on an NVIDIA GPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import main, medians, on_gpu, report, rotating
from inference import close, copies, for_torch, linear_of

import ext

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
rng = np.random.default_rng(0)


def gpu_int4():
    dense = torch.randn(28672, 8192, device="cuda", dtype=torch.bfloat16)
    q = ext.quant.quantize(ext.from_dlpack(dense), "int4", block=128)
    codes, scales = for_torch(q, "cuda")
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), 8)
    x = rng.standard_normal((16, 8192), np.float32)
    y = torch.from_numpy(x).cuda().bfloat16()
    theirs = rotating(torch._weight_int4pack_mm, [(y[:1], packed.clone(), 128, scales.clone()) for _ in range(3)])
    times = on_gpu("cuda", linear_of(q, x[:1]), theirs, linear_of(q, x), lambda: y @ dense.T)
    report("cuda: int4 linear 28672x8192, 1 row", times[0], "`_weight_int4pack_mm`", times[1], 1.25)
    report("cuda: int4 linear 28672x8192, 16 rows", times[2], "dense bf16", times[3], 2)


def ten_ops(x):
    return ext.maximum(ext.sqrt(abs(x * 2 + 1) + 3) * x - 0.5, -1) / 3 + x


def chain(device, timer, copy):
    data = rng.standard_normal(16 << 20, np.float32)
    inputs, jitted = [(each,) for each in copies(ext.asarray(data, device=device), 4)], ext.jit(ten_ops)
    for _ in range(2):
        close(jitted(*inputs[0]).numpy(), np.maximum(np.sqrt(abs(data * 2 + 1) + 3) * data - 0.5, -1) / 3 + data, 1e-6)
    assert len(jitted.explain().splitlines()) == 1
    out = torch.from_dlpack(ext.empty_like(*inputs[0]))
    times = timer(
        rotating(jitted, inputs), rotating(copy, inputs), rotating(out.copy_, [map_to_torch(x) for x in inputs])
    )
    report(f"{device}: 10 elementwise ops in one kernel, 16M f32", times[0], "the quicker copy", min(times[1:]), 0.85)


def map_to_torch(tensors):
    return [torch.from_dlpack(each) for each in tensors]


def cpu_chain():
    chain("cpu", partial(medians, calls=8), partial(ext.asarray, copy=True))


def gpu_chain():
    chain("cuda", partial(on_gpu, "cuda"), partial(ext.asarray, copy=True))


def training(device, timer):
    import train
    from training_data import load

    x, labels = (each[:1280] for each in load(None, 0)[:2])
    shapes = (64, 256), 256, (256, 10), 10
    initial = [rng.standard_normal(shape, np.float32) / 16 for shape in shapes]
    weights = [ext.asarray(each, device=device) for each in initial]
    state, rate = (weights, [ext.zeros_like(each) for each in weights]), ext.asarray(0.01, device=device)
    step, ours = ext.jit(train.descend), [ext.asarray(each, device=device) for each in (x, labels)]
    w1, b1, w2, b2 = parameters = [torch.tensor(each, device=device, requires_grad=True) for each in initial]
    optimiser = torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=1e-3)
    theirs = torch.tensor(x, device=device), torch.tensor(labels, device=device).long()

    def eager(x, labels):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(torch.addmm(b2, torch.addmm(b1, x, w1).relu(), w2), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    def batches(x, labels):
        return [(x[start : start + 64], labels[start : start + 64]) for start in range(0, 1280, 64)]

    contenders = rotating(lambda *batch: step(*state, *batch, rate), batches(*ours)), rotating(eager, batches(*theirs))
    close(*([float(contender()) for _ in range(20)] for contender in contenders), 1e-4)
    mine, peer = timer(*contenders, calls=200)
    report(f"{device}: a training step of the digits example, batch 64", mine, "eager PyTorch", peer, 3)


def cpu_training():
    training("cpu", medians)


def gpu_training():
    training("cuda", partial(on_gpu, "cuda"))


def generation(device, dtype, target):
    """Random weights in the shapes of SmolLM2-135M. A token's time is the median gap, with each read by the host."""
    import generate
    import transformers
    from llama import Llama

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    peer = transformers.LlamaForCausalLM(config).to(device, getattr(torch, dtype)).eval()
    weights = {name: ext.asarray(each.detach()) for name, each in peer.named_parameters()}
    model, prompt = Llama(config.to_dict(), weights, "int4", getattr(ext, dtype)), list(range(100, 132))

    @torch.inference_mode()
    def eager():
        tokens, past = torch.tensor([prompt], device=device), None
        for _ in range(64):
            output = peer(tokens, past_key_values=past, use_cache=True)
            tokens, past = output.logits[:, -1:].argmax(-1), output.past_key_values
            yield int(tokens)

    def gaps(tokens):
        return np.diff([time.perf_counter() for _ in tokens][4:])

    times = [(gaps(generate.greedy(model, prompt, 64)), gaps(eager())) for _ in range(2)]
    mine, theirs = np.median(times, axis=(0, 2))
    report(f"{device}: a token of `generate.py`, int4", mine, f"`transformers` in {dtype}", theirs, target)


def cpu_generation():
    generation("cpu", "float32", 3)


def gpu_generation():
    generation("cuda", "bfloat16", 8)


def cpu_second_process():
    program = "import ext; f = ext.jit(lambda x: ext.sum(ext.exp(x @ x))); [f(ext.ones((8, 8))) for _ in range(2)]"
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "EXT_CACHE_DIR": folder, "EXT_DEBUG": "1", "EXT_DEVICE": "cpu"}
        command = partial(subprocess.run, [sys.executable, "-c", program], env=environment, check=True)
        first, second = (command(capture_output=True, text=True).stderr.count(" compiled in ") for _ in range(2))
    verdict = "met" if first and not second else "MISSED"
    print(f"| cpu: compiles in a second process | {second} | the first process {first} | | 0 {verdict} |")


if __name__ == "__main__":
    host = [cpu_chain, cpu_training, cpu_generation, cpu_second_process]
    main([*host, gpu_int4, gpu_chain, gpu_training, gpu_generation])
