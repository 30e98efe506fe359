"""`ext.nn.attention` beside PyTorch: `python tests/benchmarks/attention.py [ROW...]`.

Every row but `host` needs an NVIDIA GPU. All attention is causal.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from harness import duration, main, medians, on_gpu, report
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ext

SHAPES = [(16384 // t, t, 2048 // d, d) for d in (64, 128) for t in (512, 2048, 4096, 16384)]
ours = partial(ext.nn.attention, causal=True)


def inputs(shape, dtype=torch.bfloat16, device="cuda"):
    """q, k, v and the result's gradient: ours, then the same memory in PyTorch's order of axes."""
    tensors = [torch.randn(shape, device=device).to(dtype) for _ in range(4)]
    return [ext.from_dlpack(each) for each in tensors], [each.transpose(1, 2) for each in tensors]


def sdpa(backend, q, k, v):
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


flash, cudnn = (partial(sdpa, backend) for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION))


def agree(got, want):
    error = ((torch.from_dlpack(got).transpose(1, 2).float() - want.float()).norm() / want.float().norm()).item()
    assert error < 1e-2, error


def our_gradients(q, k, v, grad):
    return ext.vjp(ours, q, k, v)[1](grad)


def their_gradients(attend, *tensors):
    leaves = [each.detach().requires_grad_() for each in tensors[:3]]
    return torch.autograd.grad(attend(*leaves), leaves, tensors[3])


def name(shape):
    return "x".join(map(str, shape))


def forward():
    for shape in SHAPES:
        own, theirs = inputs(shape)
        agree(ours(*own[:3]), flash(*theirs[:3]))
        times = on_gpu(
            "cuda", partial(ours, *own[:3]), partial(flash, *theirs[:3]), partial(cudnn, *theirs[:3]), calls=10
        )
        report(f"forward {name(shape)}", times[0], "SDPA flash", times[1], 1.3)
        report("the same", times[0], "cuDNN", times[2], 0.8)


def backward():
    compiled = torch.compile(flex_attention, dynamic=False)
    for shape in SHAPES:
        own, theirs = inputs(shape)
        flex = partial(
            compiled, block_mask=create_block_mask(lambda b, h, i, j: i >= j, None, None, shape[1], shape[1])
        )
        for got, want in zip(our_gradients(*own), their_gradients(flash, *theirs)):
            agree(got, want)
        peers = (partial(their_gradients, attend, *theirs) for attend in (flex, flash))
        times = on_gpu("cuda", partial(our_gradients, *own), *peers, calls=4)
        report(f"with its gradient {name(shape)}", times[0], "FlexAttention", times[1], 1.0)
        report("the same", times[0], "SDPA flash", times[2], 1.2)


def paged():
    for b, t, h, d in SHAPES[1::2]:
        own, theirs = inputs((b, t, h, d))
        order = torch.randperm(b * t // 16, device="cuda")
        pools = [ext.from_dlpack(each.transpose(1, 2).reshape(-1, 16, h, d)[order.argsort()]) for each in theirs[1:3]]
        table, lengths = (
            ext.from_dlpack(each.int()) for each in (order.view(b, -1), torch.full((b,), t, device="cuda"))
        )
        prompt = partial(ext.nn.paged_attention, own[0], *pools, table, lengths)
        agree(prompt(), flash(*theirs[:3]))
        times = on_gpu("cuda", prompt, partial(ours, *own[:3]), calls=10)
        report(f"a prompt in pages of 16, {name((b, t, h, d))}", times[0], "`nn.attention`", times[1], 0.9)


def vulkan():
    device = ext.device("vulkan")
    for shape in SHAPES[1::4] + SHAPES[2::4]:
        own, theirs = inputs(shape, torch.float16)
        moved = [ext.asarray(each.numpy(), device=device) for each in own[:3]]
        agree(ext.asarray(ours(*moved).numpy(), device="cuda"), flash(*theirs[:3]))
        times = on_gpu(device, partial(ours, *moved), partial(ours, *own[:3]), calls=10)
        report(f"vulkan, float16 {name(shape)}", times[0], "our `cuda`", times[1], 0.4)


def host():
    torch.set_num_threads(ext.device("cpu").properties.compute_units)
    for shape in [(4, 512, 8, 64), (1, 2048, 8, 64), (2, 1000, 4, 128), (1, 4096, 4, 128), (2, 777, 6, 80)]:
        own, theirs = inputs(shape, torch.float32, "cpu")
        agree(ours(*own[:3]), flash(*theirs[:3]))
        for got, want in zip(our_gradients(*own), their_gradients(flash, *theirs)):
            agree(got, want)
        times = medians(partial(ours, *own[:3]), partial(flash, *theirs[:3]), repeats=7)
        report(f"cpu, float32 {name(shape)}", times[0], "SDPA", times[1], 1.0)
        times = medians(partial(our_gradients, *own), partial(their_gradients, flash, *theirs), repeats=7)
        report("the same, with its gradient", times[0], "SDPA", times[1], 1.0)


def first_call():
    """In a new process with an empty cache, from the launch to its end."""
    code = """if True:
        import time, ext
        from blocks.kernels import attention
        x = ext.ones((1, 1024, 8, 128), dtype=ext.bfloat16, device="cuda")
        out, start = ext.empty_like(x), time.perf_counter()
        attention.launch(x, x, x, out, 0.1)
        x.device.synchronize()
        print(time.perf_counter() - start)
    """
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "EXT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        seconds = float(
            subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[1])
        )
    verdict = "met" if seconds < 3 else "MISSED"
    print(f"| the first call of the attention kernel | {duration(seconds)} | | | 3 s {verdict} |")


if __name__ == "__main__":
    main([forward, backward, paged, vulkan, host, first_call])
