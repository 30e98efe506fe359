"""Block kernels beside the same algorithms in Triton: `python tests/benchmarks/block_kernels.py [KERNEL...]`.

Sizes are drawn from `SEED`. It needs an NVIDIA GPU, with PyTorch and Triton.
"""

import os
import random
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
import triton
import triton_kernels
from harness import on_gpu, report, rotating

import ext

sys.path.append(str(Path(__file__).parents[1]))
from blocks import kernels

DRAWS = 4
CACHE_BYTES = 100 << 20


def normal(*shape, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).bfloat16()


def size(draw, low, high, unit):
    """Log-uniform, and a multiple of `unit`."""
    return max(round(low * (high / low) ** draw.random() / unit), 1) * unit


def matmul(draw):
    m, n, k = size(draw, 512, 8192, draw.choice([1, 128])), size(draw, 1024, 14336, 16), size(draw, 512, 8192, 16)
    return f"{m}x{n}x{k}", lambda: (normal(m, k), normal(n, k, scale=k**-0.5), normal(n), normal(m, n))


def attention(draw):
    t, d = size(draw, 512, 8192, draw.choice([1, 128])), draw.choice([64, 128])
    shape = (max(16384 // t // draw.choice([1, 2]), 1), t, draw.choice([8, 12, 16, 32]), d)
    return "x".join(map(str, shape)), lambda: (*(normal(*shape) for _ in range(4)), d**-0.5)


def _rows(draw):
    n = size(draw, 256, 32768, draw.choice([1, 16, 128]))
    return size(draw, 3e7, 1.2e8, 1) // n, n


def softmax(draw):
    m, n = _rows(draw)
    return f"{m}x{n}", lambda: (normal(m, n), normal(m, n))


def layer_norm(draw):
    m, n = _rows(draw)
    return f"{m}x{n}", lambda: (normal(m, n), normal(n), normal(n), normal(m, n))


def linear_attention(draw):
    shape = (
        draw.choice([4, 8, 16]),
        size(draw, 1024, 8192, draw.choice([1, 64])),
        draw.choice([16, 32]),
        draw.choice([64, 128]),
    )
    return "x".join(map(str, shape)), lambda: tuple(normal(*shape, scale=0.3) for _ in range(4))


def linear_cross_entropy(draw):
    m, n, k = size(draw, 4096, 32768, 64), size(draw, 8000, 50000, 1), size(draw, 512, 4096, 64)
    labels = partial(torch.randint, n, (m,), device="cuda", dtype=torch.int32)
    return f"{m}x{n}x{k}", lambda: (normal(m, k), normal(n, k, scale=k**-0.5), labels(), torch.empty(m, device="cuda"))


def distances(draw):
    m, n, k = size(draw, 2048, 16384, 1), size(draw, 2048, 16384, 16), size(draw, 64, 1024, 16)
    return f"{m}x{n}x{k}", lambda: (normal(m, k), normal(n, k), normal(m, n))


WORKS = (matmul, attention, softmax, layer_norm, linear_attention, linear_cross_entropy, distances)


def tensors(args):
    return [each for each in args if torch.is_tensor(each)]


def shared(args):
    return [ext.from_dlpack(each) if torch.is_tensor(each) else each for each in args]


def runs(launch, config, args):
    try:
        launch(config, *args)
    except triton.OutOfResources:
        return False
    return True


def compare(work, label, make):
    """Triton's time at its best configuration, over ours."""
    ours, theirs, first = getattr(kernels, work.__name__), getattr(triton_kernels, work.__name__), make()
    sets = [first, *(make() for _ in range(CACHE_BYTES // sum(each.nbytes for each in tensors(first))))]
    configs = [config for config in triton_kernels.CONFIGURATIONS[theirs] if runs(theirs, config, first)]
    out = tensors(first)[-1]
    want = out.float().clone()
    out.fill_(torch.nan)
    ours.launch(*shared(first))
    error = ((out.float() - want).norm() / want.norm()).item()
    assert error < 1e-2, f"{work.__name__} {label}: the results differ by {error}"
    peers = (rotating(partial(theirs, config), sets) for config in configs)
    own, *others = on_gpu("cuda", rotating(ours.launch, list(map(shared, sets))), *peers, calls=10)
    report(f"{work.__name__.replace('_', ' ')} {label}", own, "Triton", min(others), 0.8)
    return min(others) / own


def main():
    print("| work | ext | peer | speed-up | target |\n|---|---|---|---|---|")
    ratios = []
    for work in WORKS:
        draw = random.Random(f"{os.environ.get('SEED', 0)} {work.__name__}")
        if work.__name__ in sys.argv[1:] or not sys.argv[1:]:
            ratios += [compare(work, *work(draw)) for _ in range(DRAWS)]
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
