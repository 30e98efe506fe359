"""Derived backward kernels beside hand-written ones: `python tests/benchmarks/derivatives.py DEVICE SEED [ROW...]`.

The shapes come from the seed. A row times the backward pass alone, and then with its forward pass. On a GPU the
tensors are bfloat16. Both of ext's contenders run under `ext.jit`.
"""

import math
import random
import sys
from functools import partial
from pathlib import Path

import torch
from harness import main, medians, report
from torch.nn import functional

import ext
from ext import lang as kl

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "examples")]
import cloth  # noqa: E402
from blocks import kernels  # noqa: E402

DEVICE, SEED = ext.device(sys.argv.pop(1)), int(sys.argv.pop(1))
GPU = DEVICE.backend != "cpu"
PLACE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)


def sync():
    DEVICE.synchronize()
    if GPU:
        torch.cuda.synchronize()


def timed(*contenders):
    return medians(*contenders, repeats=5 if GPU else 3, calls=10 if GPU else 1, sync=sync, pause=0 if GPU else 0.02)


def drawn(count, on_gpu, on_cpu):
    """Some shapes, each with one of the choices for every axis."""
    draw = random.Random(SEED)
    return [[draw.choice(choices) for choices in (on_gpu if GPU else on_cpu)] for _ in range(count)]


def normal(*shape, scale=1.0):
    return (torch.randn(shape, device=PLACE) * scale).to(DTYPE)


def launched(kernel, like, *rest):
    """A kernel as a function that returns its output."""

    def function(*inputs):
        out = ext.empty(like.shape, dtype=like.dtype, device=inputs[0].device)
        kernel.launch(*inputs, out, *rest)
        return out

    return function


def our_passes(function, inputs, grad):
    """What runs the backward pass, and what runs both."""
    backward, both = ext.vjp(function, *inputs)[1], lambda grad, *inputs: ext.vjp(function, *inputs)[1](grad)
    return partial(ext.jit(backward), grad), partial(ext.jit(both), grad, *inputs)


def their_passes(function, inputs, grad):
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    wanted, out = [each for each in leaves if each.requires_grad], function(*leaves)
    backward = partial(torch.autograd.grad, out, wanted, grad, retain_graph=True)
    return backward, lambda: torch.autograd.grad(function(*leaves), wanted, grad)


def compare(name, kernel, by_hand, peer, inputs, *rest, targets=(0.8, 1.0)):
    grad = torch.randn_like(peer(*inputs))
    own, seed = [ext.from_dlpack(each) for each in inputs], ext.from_dlpack(grad)
    passes = our_passes(launched(kernel, seed, *rest), own, seed), our_passes(by_hand, own, seed)
    passes += (their_passes(peer, inputs, grad),)
    for got, want in zip((each for each in passes[0][0]() if each is not None), passes[2][0]()):
        error = ((torch.from_dlpack(got).float() - want.float()).norm() / want.float().norm()).item()
        assert error < (6e-2 if GPU else 1e-3), error
    derived, hand, eager, *both = timed(*(each[k] for k in (0, 1) for each in passes))
    if targets[1] and eager < hand:
        report(f"{name}, backward", derived, "eager PyTorch, the best", eager, max(targets))
    else:
        report(f"{name}, backward", derived, "ext's by hand", hand, targets[0])
        report("the same", derived, "eager PyTorch", eager, targets[1])
    report("with the forward pass", both[0], "ext's by hand", both[1], None)
    report("the same", both[0], "eager PyTorch", both[2], None)


def norm():
    for m, n in drawn(3, ([8192, 16384, 20000], [768, 1024, 2048, 4096, 5120]), ([2048, 5000], [768, 1024, 4096])):
        inputs = normal(m, n), normal(n), normal(n)

        def peer(x, w, b):
            return functional.layer_norm(x, w.shape, w, b)

        compare(f"layer norm {m}x{n}", kernels.layer_norm, ext.nn.layer_norm, peer, inputs)


PRODUCTS = (
    ([4096, 6000, 8192], [2048, 3072, 4096, 5632], [1024, 2048, 4096]),
    ([1024, 2000], [1024, 1536, 3072], [768, 1024]),
)


def mlp():
    for m, n, k in drawn(2, *PRODUCTS):
        inputs = normal(m, k), normal(n, k, scale=k**-0.5), normal(n, k, scale=k**-0.5)
        by_hand, peer = (
            lambda x, gate, up, nn=nn: nn.silu(nn.linear(x, gate)) * nn.linear(x, up) for nn in (ext.nn, functional)
        )
        compare(f"gated MLP {m}x{n}x{k}", kernels.gated_mlp, by_hand, peer, inputs)


def epilogue():
    for m, n, k in drawn(2, *PRODUCTS):
        inputs = normal(m, k), normal(n, k, scale=k**-0.5), normal(n)
        if not GPU:  # the sums are then exact and never zero, so that both sides' ReLUs agree on each sign
            x, w, bias = (torch.round(each * 256) / 256 for each in inputs)
            inputs = x, w, bias + 2**-17
        by_hand, peer = (lambda *args, nn=nn: nn.relu(nn.linear(*args)) for nn in (ext.nn, functional))
        compare(f"matmul, bias and ReLU {m}x{n}x{k}", kernels.matmul, by_hand, peer, inputs)


def cross_entropy():
    for m, n, k in drawn(2, ([8192, 16384], [32000, 50257], [768, 1024, 2048]), ([512, 1024], [8000], [256, 512])):
        inputs = normal(m, k), normal(n, k, scale=k**-0.5), torch.randint(n, (m,), device=PLACE)

        def by_hand(x, w, labels):
            return ext.nn.cross_entropy(ext.nn.linear(x, w), labels, reduction="none")

        def peer(x, w, labels):
            return functional.cross_entropy(functional.linear(x, w), labels, reduction="none")

        compare(f"linear and cross-entropy {m}x{n}x{k}", kernels.linear_cross_entropy, by_hand, peer, inputs)


def attention():
    for shape in drawn(2, ([2, 4], [2048, 3000, 4096], [16], [64, 128]), ([1, 2], [1024, 1500], [8], [64, 128])):

        def peer(*inputs):
            given = (each.transpose(1, 2) for each in inputs)
            return functional.scaled_dot_product_attention(*given, is_causal=True).transpose(1, 2).contiguous()

        name, inputs = "attention " + "x".join(map(str, shape)), [normal(*shape) for _ in range(3)]
        by_hand = partial(ext.nn.attention, causal=True)
        compare(name, kernels.attention, by_hand, peer, inputs, shape[3] ** -0.5, targets=(0.4, None))


def simulation():
    for side, steps in drawn(2, ([512, 700, 1024], [16, 32]), ([128, 200, 256], [8, 16])):
        sheet, x = cloth.sheet(side, DEVICE)

        def loss(v):
            return ext.sum(cloth.simulate(sheet, x, v, steps) ** 2)  # noqa: B023

        v = ext.zeros_like(x)
        forward, both = timed(partial(ext.jit(loss), v), partial(ext.jit(ext.grad(loss)), v))
        report(f"gradient of {steps} steps of a {side}x{side} cloth", both, "its forward pass", forward, 0.25)


@kl.block
def matmuls(a: kl.In, b: kl.In, bias: kl.In, out: kl.Out):
    for e, m, n in kl.grid(range(a.shape[0]), kl.tiles(a.shape[1]), kl.tiles(b.shape[1])):
        acc = kl.zeros((m, n))
        for k in kl.tiles(a.shape[2]):
            acc += a[e, m, k] @ b[e, n, k].T
        out[e, m, n] = kl.maximum(acc + bias[e, n], 0)


@kl.kernel
def blur(x: kl.In, out: kl.Out):
    i = kl.global_id()
    out[i] = kl.tanh(kl.load(x, i - 1) + 2 * x[i] + kl.load(x, i + 1))


@kl.kernel
def blurs(x: kl.In, out: kl.Out):
    e, i = kl.global_id(0), kl.global_id(1)
    out[e, i] = kl.tanh(kl.load(x, (e, i - 1)) + 2 * x[e, i] + kl.load(x, (e, i + 1)))


def vmap():
    def row(name, one, many, inputs):
        own = [ext.from_dlpack(each) for each in inputs]
        contenders = [partial(ext.jit(each), *own) for each in (ext.vmap(one), many)]
        assert torch.equal(*(torch.from_dlpack(each()) for each in contenders))
        mapped, by_hand = timed(*contenders)
        report(f"vmap of {name}", mapped, "batched by hand", by_hand, 0.9)

    def blurred(kernel, x):
        kernel.launch(x, out := ext.empty_like(x), threads=x.shape)
        return out

    for batch, m, n, k in drawn(1, ([8, 16, 24], *[[768, 1024, 2000]] * 3), ([4, 8], *[[256, 384, 500]] * 3)):
        dtype, inputs = ext.from_dlpack(normal(1)).dtype, (normal(batch, m, k), normal(batch, n, k), normal(batch, n))
        one, many = launched(kernels.matmul, ext.Like((m, n), dtype)), launched(matmuls, ext.Like((batch, m, n), dtype))
        row(f"{batch} matmuls {m}x{n}x{k}", one, many, inputs)
        length = math.prod((m, n)) * 4
        row(f"{batch} stencils of {length}", partial(blurred, blur), partial(blurred, blurs), [normal(batch, length)])


if __name__ == "__main__":
    main([norm, mlp, epilogue, cross_entropy, attention, simulation, vmap])
