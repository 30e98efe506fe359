"""The matmul kernel beside vendors' libraries: `python tests/benchmarks/matmul.py [FAMILY...]`.

Shapes are real models' layers, drawn from `SEED`. Families that start with `cpu` need no GPU. On a GPU, both sides
replay a recording of their launches over copies of the operands that exceed the cache.
"""

import math
import os
import random
import statistics
import sys
from functools import partial

import numpy as np
import torch
from harness import graphed, medians, on_gpu, recorded, report
from torch.nn import functional

import ext
from ext import nn, quant
from ext.kernels.matmul import multiply_into
from ext.kernels.matmul_operands import operand_of

DRAWS = int(os.environ.get("DRAWS", 12))
CACHE_BYTES = 120 << 20
#: Outputs and inputs of layers of BERT, GPT-2, ViT, Whisper, Llama, Qwen and Mistral.
LAYERS = [
    (768, 768), (3072, 768), (768, 3072), (2304, 768), (50257, 768), (4096, 1024), (1024, 4096), (5120, 1280),
    (1600, 6400), (2048, 8192), (4096, 4096), (6144, 4096), (11008, 4096), (14336, 4096), (4096, 14336), (18944, 3584),
    (3584, 18944), (13824, 5120), (8192, 8192), (28672, 8192), (8192, 28672),
]  # fmt: skip
#: Experts, outputs and inputs of Mixtral, Qwen, DeepSeek, OLMoE and Granite.
EXPERTS = [(8, 14336, 4096), (60, 1408, 2048), (128, 768, 2048), (64, 2048, 1408), (64, 1024, 2048), (32, 512, 1024)]
#: Channels, filters, image size, taps and stride.
RESNET_50 = [
    (3, 64, 224, 7, 2), (64, 64, 56, 1, 1), (64, 64, 56, 3, 1), (64, 256, 56, 1, 1), (256, 64, 56, 1, 1),
    (128, 128, 56, 3, 2), (256, 512, 56, 1, 2), (128, 128, 28, 3, 1), (512, 128, 28, 1, 1), (256, 256, 14, 3, 1),
    (256, 1024, 14, 1, 1), (1024, 256, 14, 1, 1), (512, 512, 14, 3, 2), (512, 512, 7, 3, 1), (2048, 512, 7, 1, 1),
]  # fmt: skip


def rows(draw, low, high):
    """Log-uniform, and half the time a power of two."""
    count = low * (high / low) ** draw.random()
    return max(draw.choice([round(count), 2 ** round(math.log2(count))]), low)


def shapes(draw, low, high, keep=lambda n, k: True, most=4e11):
    """Rows, outputs and inputs, of at most so many multiply-adds."""
    drawn = (
        (rows(draw, low, high), *draw.choice([each for each in LAYERS if keep(*each)])) for _ in range(100 * DRAWS)
    )
    return [each for each in drawn if math.prod(each) <= most][:DRAWS]


def normal(*shape, dtype=torch.bfloat16, device="cuda", scale=1.0):
    return torch.randn(shape, device=device, dtype=dtype) * scale


def copies(size, make):
    return [make() for _ in range(min(-(-CACHE_BYTES // size), 16) + 1)]


def shared(sets):
    return [[ext.from_dlpack(each) if torch.is_tensor(each) else each for each in args] for args in sets]


def agree(got, want, tolerance):
    got = torch.from_dlpack(got) if got.device.backend == "cuda" else torch.from_numpy(got.numpy().astype("f4"))
    error = ((got.to(want.device).float() - want.float()).norm() / want.float().norm()).item()
    assert error < tolerance, error


def replayed(ours, own_sets, theirs, sets, device="cuda", calls=4):
    """Seconds a call, for both."""
    times = on_gpu(device, recorded(ext.device(device), ours, own_sets), graphed(theirs, sets), calls=calls)
    return times[0] / len(own_sets), times[1] / len(sets)


def own_linear(x, w, bias=None):
    """`nn.linear` through the kernel language, which eager calls leave to a library."""
    out = ext.empty((x.shape[0], w.shape[0]), dtype=x.dtype, device=x.device)
    multiply_into(out, operand_of(x), operand_of(w), x.dtype, bias)
    return out


def dense(draw):
    for m, n, k in shapes(draw, 1, 16384):
        sets = copies(2 * n * k, lambda: (normal(m, k), normal(n, k, scale=k**-0.5), normal(n)))  # noqa: B023
        ours = ext.jit(lambda *args: nn.gelu(own_linear(*args), approximate="tanh"))
        theirs = lambda *args: functional.gelu(functional.linear(*args), approximate="tanh")  # noqa: E731
        agree(ours(*shared(sets)[0]), theirs(*sets[0]), 1e-2)
        own, peer = replayed(ours, shared(sets), theirs, sets)
        yield f"bfloat16 {m}x{n}x{k}, bias and GELU", own, "cuBLAS, then GELU", peer


def _quantized(m, n, k, scheme):
    """Our arguments, and the same values in bfloat16."""
    x, w = normal(m, k), quant.quantize(ext.from_dlpack(normal(n, k, scale=k**-0.5)), scheme)
    size, plain = (
        sum(part.size * part.dtype.itemsize for part in w.parts.values()),
        torch.from_dlpack(quant.dequantize(w)).bfloat16(),
    )
    agree(nn.linear(ext.from_dlpack(x), w), x @ plain.T, 1e-2)
    return x, plain, size, copies(size, lambda: (ext.from_dlpack(x), quant.quantize(ext.from_dlpack(plain), scheme)))


def few_rows(draw):
    source = torch.empty(1 << 29, dtype=torch.uint8, device="cuda")
    per_byte = on_gpu("cuda", partial(torch.empty_like(source).copy_, source), calls=5)[0] / (2 * source.numel())
    for m, n, k in shapes(draw, 1, 16, lambda n, k: n * k > 4e7):
        scheme = draw.choice(["int4", "nvfp4"])
        *_, size, own = _quantized(m, n, k, scheme)
        own *= -(-32 // len(own))  # as in a model, the recording is long enough to hide its own launch
        seconds = on_gpu("cuda", recorded(ext.device("cuda"), nn.linear, own), calls=3)[0] / len(own)
        yield f"{scheme} {m}x{n}x{k}", seconds, "its bytes at copy bandwidth", size * per_byte


def many_rows(draw):
    for m, n, k in shapes(draw, 17, 16384):
        x, plain, _, own = _quantized(m, n, k, "int4")
        sets = copies(plain.nbytes, lambda: (x, plain.clone()))  # noqa: B023
        ours, theirs = replayed(nn.linear, own, functional.linear, sets)
        yield f"int4 {m}x{n}x{k}", ours, "bfloat16 cuBLAS", theirs


def fp8(draw):
    def theirs(x, w, x_scales, w_scales):
        return torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=torch.float32)

    def both(m, n, k):
        own = [quant.quantize(ext.from_dlpack(normal(each, k)), "fp8", block="channel") for each in (m, n)]
        codes = [torch.from_dlpack(each.values).view(torch.float8_e4m3fn) for each in own]
        return own, [*codes, *(torch.from_dlpack(each.scales).float() for each in own)]

    for m, n, k in shapes(draw, 1, 16384, lambda n, k: n % 16 == 0):
        own, sets = zip(*copies(n * k, partial(both, m, n, k)))
        agree(nn.linear(*own[0]), theirs(*sets[0]), 1e-2)
        ours, peer = replayed(nn.linear, own, theirs, sets)
        yield f"fp8 {m}x{n}x{k}", ours, "`torch._scaled_mm`", peer


def routed(draw):
    def theirs(x, w, experts):
        ordered, order = experts.sort(stable=True)
        ends = torch.searchsorted(ordered, torch.arange(len(w), device="cuda"), right=True, out_int32=True)
        product = torch._grouped_mm(x[order], w.mT, ends)
        return torch.empty_like(product).index_copy_(0, order, product)

    for _ in range(DRAWS):
        (count, n, k), m = draw.choice(EXPERTS), rows(draw, 8, 16384)
        experts = torch.randint(count, (m,), device="cuda", dtype=torch.int32)
        sets = copies(2 * count * n * k, lambda: (normal(m, k), normal(count, n, k, scale=k**-0.5), experts))  # noqa: B023
        agree(nn.routed_linear(*shared(sets)[0]), theirs(*sets[0]), 1e-2)
        ours, peer = replayed(nn.routed_linear, shared(sets), theirs, sets)
        yield f"{count} experts, {m}x{n}x{k}", ours, "`torch._grouped_mm`", peer


def _convolutions(batch, **kind):
    for channels, filters, size, taps, stride in RESNET_50:
        pair = normal(batch, channels, size, size, **kind), normal(filters, channels, taps, taps, scale=0.05, **kind)
        pair = [each.contiguous(memory_format=torch.channels_last) for each in pair]
        ours, theirs = (partial(f, stride=stride, padding=taps // 2) for f in (nn.conv2d, functional.conv2d))
        agree(ours(*shared([pair])[0]), theirs(*pair), 1e-2)
        yield f"{batch}x{channels}x{size}x{size}, {filters} filters of {taps}, stride {stride}", ours, theirs, pair


def conv2d(draw):
    torch.backends.cudnn.benchmark = True
    for label, ours, theirs, (x, w) in _convolutions(draw.choice([32, 64, 128])):
        sets = copies(x.nbytes, lambda: (x.clone(), w))  # noqa: B023
        own, peer = replayed(ours, shared(sets), theirs, sets)
        yield label, own, "cuDNN", peer


def _portable(backend, dtype, draw):
    for m, n, k in shapes(draw, 1, 16384, lambda n, k: 3e6 < n * k < 6e7, most=1e11):
        sets = copies(dtype.itemsize * n * k, lambda: [normal(each, k, dtype=dtype, scale=0.1) for each in (m, n)])  # noqa: B023
        own = [[ext.asarray(each.cpu().numpy(), device=backend) for each in args] for args in sets]
        agree(own_linear(*own[0]), functional.linear(*sets[0]), 1e-3)
        ours, theirs = replayed(own_linear, own, functional.linear, sets, backend, calls=10)
        yield f"{backend} {own[0][0].dtype} {m}x{n}x{k}", ours, "cuBLAS", theirs


def vulkan(draw):
    return _portable("vulkan", torch.float16, draw)


def wgpu(draw):
    return _portable("wgpu", torch.float32, draw)


def _on_cpu(draw, low, schemes):
    for m, n, k in shapes(draw, low, 16384, lambda n, k: n * k < 6e7, most=1e10):
        scheme, (x, w) = draw.choice(schemes), (normal(each, k, dtype=torch.float32, device="cpu") for each in (m, n))
        own = ext.from_dlpack(x), quant.quantize(ext.from_dlpack(w), scheme) if scheme else ext.from_dlpack(w)
        w = quant.dequantize(own[1]).numpy() if scheme else w.numpy()
        ours = partial(nn.linear if scheme else own_linear, *own)
        agree(ours(), torch.from_numpy(x.numpy() @ w.T), 1e-5)
        times = medians(ours, partial(np.matmul, x.numpy(), w.T), repeats=5, pause=0.15)
        yield f"{scheme or 'float32'} {m}x{n}x{k}", times[0], "NumPy's BLAS", times[1]


def cpu_dense(draw):
    return _on_cpu(draw, 1, [None])


def cpu_quantized(draw):
    return _on_cpu(draw, 17, ["int4", "int8"])


def cpu_conv2d(draw):
    for label, ours, theirs, pair in _convolutions(draw.choice([4, 8]), dtype=torch.float32, device="cpu"):
        times = medians(partial(ours, *shared([pair])[0]), partial(theirs, *pair), repeats=5, pause=0.05)
        yield label, times[0], "PyTorch", times[1]


FAMILIES = (dense, few_rows, many_rows, fp8, routed, conv2d, vulkan, wgpu, cpu_dense, cpu_quantized, cpu_conv2d)


def main():
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    print("| work | ext | peer | speed-up | |\n|---|---|---|---|---|")
    for family in FAMILIES:
        if family.__name__ in sys.argv[1:] or not sys.argv[1:]:
            ratios = []
            for label, ours, peer, theirs in family(random.Random(f"{os.environ.get('SEED', 0)} {family.__name__}")):
                report(label, ours, peer, theirs, None)
                ratios.append(theirs / ours)
            mean, worst = statistics.geometric_mean(ratios), min(ratios)
            print(f"| **{family.__name__}** | | | geometric mean {mean:.2f}x, worst {worst:.2f}x | |", flush=True)


if __name__ == "__main__":
    main()
