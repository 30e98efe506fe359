"""What `to_torch` and `to_jax` add to an op: `python tests/benchmarks/interop.py [cpu] [cuda] [jax_jit]`."""

import os
from functools import partial

import numpy as np
import torch
from harness import main, medians, report

import ext
from ext import FloatTensor
from ext import lang as kl


@kl.kernel
def add_kernel(a: kl.In, b: kl.In, out: kl.Out):
    out[kl.global_id()] = a[kl.global_id()] + b[kl.global_id()]


@ext.extension(autodiff=True)
class Sum:
    @staticmethod
    def add(a: FloatTensor, b: FloatTensor) -> FloatTensor: ...


@ext.implements(Sum.add, ext.KERNELS)
def _(a, b):
    out = ext.empty_like(a)
    add_kernel.launch(a, b, out, threads=a.size)
    return out


@ext.backward(Sum.add)
def _(grad):
    return {"a": grad, "b": grad}


@torch.library.custom_op("bench::add", mutates_args=())
def behind_custom_op(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(a)
    add_kernel.launch(*(ext.from_dlpack(each.detach()) for each in (a, b, out)), threads=a.numel())
    return out


behind_custom_op.register_autograd(lambda context, grad: (grad, grad))


def compare(place, sync):
    for tracked in (False, True):
        a, b = (torch.randn(8, device=place, requires_grad=tracked) for _ in range(2))
        contenders = [partial(function, a, b) for function in (ext.interop.to_torch(Sum.add), behind_custom_op)]
        for contender in contenders:
            torch.testing.assert_close(contender(), a + b)
        ours, theirs = medians(*contenders, calls=500, repeats=21, sync=sync)
        report(f"{place}: `to_torch` on 8 floats" + ", tracked" * tracked, ours, "`custom_op`", theirs, 1)


def cpu():
    compare("cpu", lambda: None)


def cuda():
    compare("cuda", torch.cuda.synchronize)


def large_ops(rng, scale):
    """(name, op, shapes, options), with sizes that a seed draws."""
    rows, width = (int(n) // scale for n in (rng.integers(24, 48) * 1024, rng.choice([4096, 5120, 8192])))
    m, n, k = (int(size) * 128 // scale for size in rng.integers(40, 80, 3))
    heads = (4, int(rng.integers(24, 48)) * 128 // scale, 32 // scale, 128)
    return [
        ("a kernel of ours that adds", Sum.add, [(rows * width,)] * 2, {}),
        ("`rms_norm`", ext.nn.rms_norm, [(rows, width), (width,)], {}),
        ("`softmax`", ext.nn.softmax, [(rows, width)], {}),
        ("`matmul`", ext.matmul, [(m, k), (k, n)], {}),
        ("causal `attention`", ext.nn.attention, [heads] * 3, {"causal": True}),
    ]


def jax_jit():
    """`SEED` draws the sizes. Each sample is fifty calls in a row, as in a model."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    seed, on_gpu = int(os.environ.get("SEED", 0)), jax.default_backend() != "cpu"
    for name, op, shapes, options in large_ops(np.random.default_rng(seed), 1 if on_gpu else 16):
        arrays = [jax.random.normal(jax.random.key(n), shape, "bfloat16") for n, shape in enumerate(shapes)]
        tensors, latest = [ext.from_dlpack(array) for array in arrays], [None]
        direct, jitted = partial(op, *tensors, **options), jax.jit(partial(ext.interop.to_jax(op), **options))

        def through_jax(jitted=jitted, arrays=arrays, latest=latest):
            latest[0] = jitted(*arrays)

        def sync(latest=latest, device=tensors[0].device):
            jax.block_until_ready(latest)
            device.synchronize()

        for _ in range(3):
            assert ext.all(ext.from_dlpack(jitted(*arrays)) == direct())
        ours, theirs = medians(through_jax, direct, calls=50, repeats=5, sync=sync)
        report(f"{tensors[0].device.backend}: {name} under `jax.jit`, {shapes[0]}", ours, "in `ext`", theirs, 1 / 1.1)


if __name__ == "__main__":
    main([cpu, *[cuda] * torch.cuda.is_available(), jax_jit])
