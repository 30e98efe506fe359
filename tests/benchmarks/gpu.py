"""The GPU backends beside Triton, a copy and their bare bindings: `python tests/benchmarks/gpu.py [ROW...]`.

It needs an NVIDIA GPU, with PyTorch and Triton.
"""

import importlib
import itertools
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from harness import duration, main, medians, report

import ext
from ext import FloatTensor
from ext import lang as kl

PORTABLE = ("wgpu", "vulkan", "opencl")
rng = np.random.default_rng(0)


@kl.kernel
def add_kernel(a: kl.In, b: kl.In, out: kl.Out):
    i = kl.global_id()
    out[i] = a[i] + b[i]


@ext.extension
class Sum:
    @staticmethod
    def add(a: FloatTensor, b: FloatTensor) -> FloatTensor: ...


@ext.implements(Sum.add, ext.KERNELS)
def _(a, b):
    out = ext.empty_like(a)
    add_kernel.launch(a, b, out, threads=a.size)
    return out


@triton.jit
def triton_kernel(a, b, out, n, block: tl.constexpr):
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, tl.load(a + i, mask=i < n) + tl.load(b + i, mask=i < n), mask=i < n)


def triton_add(a, b, out=None):
    out = torch.empty_like(a) if out is None else out
    triton_kernel[(1,)](a, b, out, 1024, 1024)
    return out


def host_cost():
    data = rng.standard_normal((2, 1024), np.float32)
    ours, theirs = [ext.asarray(row, device="cuda") for row in data], list(torch.tensor(data, device="cuda"))
    np.testing.assert_array_equal(Sum.add(*ours).numpy(), triton_add(*theirs).cpu())
    contenders = (
        partial(Sum.add, *ours),
        partial(triton_add, *theirs),
        partial(triton_add, *theirs, triton_add(*theirs)),
    )
    mine, allocating, bare = medians(*contenders, calls=500, repeats=31, sync=torch.cuda.synchronize)
    report("cuda: host cost of a kernel op, output allocated", mine, "Triton, output allocated", allocating, 1)
    report("the same", mine, "Triton launch alone", bare, 1)


def streaming(function, arrays, device):
    """Seconds a call. Two sets of inputs take turns, and each is several times the size of the cache."""
    sets = itertools.cycle([[ext.asarray(array, device=device) for array in arrays] for _ in range(2)])
    return medians(lambda: function(*next(sets)), calls=100, repeats=7, sync=ext.device(device).synchronize)[0]


def softmax_input():
    return rng.standard_normal((16384, 4096), np.float32).astype(np.float16)


def checked_softmax(data, device):
    expected = torch.softmax(torch.tensor(data, device="cuda").float(), -1).cpu().numpy()
    np.testing.assert_allclose(ext.nn.softmax(ext.asarray(data, device=device)).numpy(), expected, rtol=2e-3, atol=1e-7)
    return streaming(ext.nn.softmax, [data], device)


def softmax():
    data = softmax_input()
    sources = itertools.cycle([torch.tensor(data, device="cuda") for _ in range(2)])
    target = torch.empty_like(next(sources))
    contenders = (lambda: target.copy_(next(sources)), lambda: torch.softmax(next(sources), -1))
    copy, peer = medians(*contenders, calls=100, repeats=7, sync=torch.cuda.synchronize)
    ours = checked_softmax(data, "cuda")
    report("cuda: softmax 16384x4096 f16", ours, "a copy", copy, 0.9)
    report("the same", ours, "`torch.softmax`", peer, 1)


def checked_add(data, device):
    np.testing.assert_array_equal(
        ext.add(*(ext.asarray(row, device=device) for row in data)).numpy(), data[0] + data[1]
    )
    return streaming(ext.add, data, device)


def portable():
    for work, measure, data in (
        ("add, 64M f32", checked_add, rng.standard_normal((2, 64 << 20), np.float32)),
        ("softmax 16384x4096 f16", checked_softmax, softmax_input()),
    ):
        cuda = measure(data, "cuda")
        for backend in PORTABLE:
            report(f"{backend}: {work}", measure(data, backend), "cuda", cuda, 0.85)


@kl.kernel
def increment(x: kl.InOut):
    x[kl.global_id()] += 1


def launches():
    for backend in PORTABLE:
        x, bare = ext.zeros(64, device=backend), importlib.import_module(f"bare_{backend}").bare_launches()

        def thousand(x=x):
            for _ in range(1000):
                increment.launch(x, threads=64)
            x.device.synchronize()

        ours, theirs = (each / 1000 for each in medians(thousand, partial(bare, 1000), repeats=9))
        np.testing.assert_array_equal(x.numpy(), 11 * 1000)
        verdict = "met" if ours - theirs <= 15e-6 else "MISSED"
        figures = f"{duration(ours)} | bare binding {duration(theirs)} | {(ours - theirs) * 1e6:+.1f} us"
        print(f"| {backend}: each of 1,000 small launches | {figures} | +15 us {verdict} |", flush=True)


if __name__ == "__main__":
    main([host_cost, softmax, portable, launches])
