"""Quantized products and paged attention beside PyTorch: `python tests/benchmarks/inference.py [ROW...]`.

The rows `cpu` and `cpu_memory` run anywhere, and the others on an NVIDIA GPU.
"""

import os
import random
import statistics
import subprocess
import sys
from functools import partial

import numpy as np
import torch
from harness import graphed, main, medians, on_gpu, recorded, report, rotating

import ext
from ext import nn, quant

rng = np.random.default_rng(0)


def copies(x, count):
    return [x, *(ext.asarray(x, copy=True) for _ in range(count - 1))]


def close(found, expected, tolerance):
    found, expected = (np.asarray(each, np.float32) for each in (found, expected))
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


def for_torch(q, device):
    """The codes and scales of an int4 tensor, as PyTorch's kernels take them: (code - 8) * scale + zero."""
    words = torch.from_numpy(q.values.numpy().view(np.int32)).to(device)
    codes = ((words[..., None] >> torch.arange(0, 32, 4, device=device, dtype=torch.int32) & 15) ^ 8).flatten(1)
    scales = torch.from_numpy(q.scales.numpy()).to(device).T.bfloat16()
    return codes, torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()


def cpu():
    data, row = rng.standard_normal((14336, 4096), np.float32), rng.standard_normal((1, 4096), np.float32)
    q, x = quant.quantize(ext.asarray(data, device="cpu"), "int4", block=128), ext.asarray(row, device="cpu")
    codes, scales = for_torch(q, "cpu")
    packed, y = torch._convert_weight_to_int4pack_for_cpu(codes, 1), torch.from_numpy(row).bfloat16()
    expected = row @ quant.dequantize(q).numpy().T
    close(nn.linear(x, q).numpy(), expected, 1e-5)
    close(torch._weight_int4pack_mm_for_cpu(y, packed, 128, scales).float(), expected, 2e-2)
    torch.set_num_threads(x.device.properties.compute_units)
    ours = rotating(nn.linear, [(x, each) for each in copies(q, 12)])
    theirs = rotating(torch._weight_int4pack_mm_for_cpu, [(y, packed.clone(), 128, scales.clone()) for _ in range(12)])
    mine, peer = medians(ours, theirs, calls=48, repeats=15)
    report("cpu: int4 linear 14336x4096, blocks of 128, 1 row", mine, "PyTorch's int4", peer, 1)


PEAK = """
import numpy as np, ext
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024
x, w = ext.ones((1, 4096), device="cpu"), ext.asarray(np.random.rand(1, 4096), dtype=ext.float32, device="cpu")
q = ext.quant.quantize(w, "int4", block=128)[np.zeros(14336, int)]
ext.nn.linear(x, q[:64])  # compiles
x.device.engine.trim()
open("/proc/self/clear_refs", "w").write("5")
before = peak()
ext.nn.linear(x, q).numpy()
print(peak() - before)
"""


def cpu_memory():
    grown, dense = int(subprocess.check_output([sys.executable, "-c", PEAK])), 14336 * 4096 * 2
    verdict = "met" if grown < dense / 10 else "MISSED"
    print(f"| cpu: its peak memory | +{grown >> 10} KiB | bf16 weights {dense >> 20} MiB | | under a tenth {verdict} |")


def linear_of(q, row):
    """A checked contender that takes turns over copies of the weights."""
    x = ext.asarray(row, dtype=ext.bfloat16, device=q.device)
    expected = x.numpy().astype(np.float32) @ quant.dequantize(q[:512], dtype=ext.float32).numpy().T
    close(nn.linear(x, q).numpy()[:, :512], expected, 1e-2)
    return rotating(nn.linear, [(x, each) for each in copies(q, 3)])


def gpu_linear():
    dense = torch.randn(28672, 8192, device="cuda", dtype=torch.bfloat16)
    w, row = ext.asarray(dense.half().cpu().numpy(), device="cuda"), rng.standard_normal((1, 8192), np.float32)
    q, y = quant.quantize(w, "int4", block=128), torch.from_numpy(row).cuda().bfloat16()
    codes, scales = for_torch(q, "cuda")
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), 8)
    close(torch._weight_int4pack_mm(y, packed, 128, scales).float().cpu(), linear_of(q, row)().numpy(), 2e-2)
    theirs = rotating(torch._weight_int4pack_mm, [(y, packed.clone(), 128, scales.clone()) for _ in range(3)])
    cuda, peer = on_gpu("cuda", linear_of(q, row), theirs)
    report("cuda: int4 linear 28672x8192, blocks of 128, 1 row", cuda, "`_weight_int4pack_mm`", peer, 1)
    for scheme in ("nvfp4", "mxfp4"):
        ours, bf16 = on_gpu("cuda", linear_of(quant.quantize(w, scheme), row), lambda: y @ dense.T)
        report(f"cuda: the same in {scheme}", ours, "dense bf16", bf16, 2)
    for backend in ("wgpu", "vulkan"):
        (ours,) = on_gpu(backend, linear_of(ext.asarray(q, device=backend), row))
        report(f"{backend}: the same in int4", ours, "cuda", cuda, 0.7)


def paged_decode(batch, tokens, heads, kv_heads, d, page=16):
    """Our arguments, and PyTorch's."""
    pages = -(-tokens // page)
    q = torch.randn(batch, heads, 1, d, device="cuda", dtype=torch.bfloat16)
    both = torch.randn(2, batch, kv_heads, pages * page, d, device="cuda", dtype=torch.bfloat16)
    table = torch.randperm(batch * pages, device="cuda", dtype=torch.int32)
    pools = (each.transpose(1, 2).reshape(-1, page, kv_heads, d)[table.argsort()] for each in both)
    own = q[:, :, 0], *pools, table.view(batch, -1), table.new_full((batch,), tokens)
    return list(map(ext.from_dlpack, own)), (q, *both[:, :, :, :tokens].contiguous())


def gpu_attention():
    """Drawn from `SEED`. Both sides replay their launches over copies that exceed the cache."""
    draw, ratios = random.Random(os.environ.get("SEED", "0")), []
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    while len(ratios) < 12:
        batch, tokens = round(128 ** draw.random()), round(256 * 64 ** draw.random())
        heads, kv_heads, d = draw.choice([(32, 8, 128), (28, 4, 128), (64, 8, 128), (32, 32, 128), (32, 8, 64)])
        if (size := 4 * batch * tokens * kv_heads * d) > 1 << 30:
            continue
        count = min((120 << 20) // size + 2, 12)
        own, sets = zip(*(paged_decode(batch, tokens, heads, kv_heads, d) for _ in range(count)))
        close(nn.paged_attention(*own[0]).numpy(), theirs(*sets[0])[:, :, 0].float().cpu(), 2e-2)
        mine, peer = on_gpu(
            "cuda", recorded(ext.device("cuda"), nn.paged_attention, own), graphed(theirs, sets), calls=4
        )
        work = f"cuda: paged decode, {batch} x {tokens} tokens, {heads}/{kv_heads} heads of {d}"
        report(work, mine / count, "PyTorch's attention, contiguous", peer / count, None)
        ratios.append(peer / mine)
    mean, worst = statistics.geometric_mean(ratios), min(ratios)
    print(f"| **paged decode** | | | geometric mean {mean:.2f}x, worst {worst:.2f}x | |")


if __name__ == "__main__":
    main([cpu, cpu_memory, gpu_linear, gpu_attention])
