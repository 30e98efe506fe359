"""Array formulas under `ext.jit` and `torch.compile`: `python tests/benchmarks/formulas.py DEVICE [NAME...]`.

Sizes are drawn from `SEED`. Both sides run the same Python, on PyTorch's tensors or on ours.
"""

import os
import random
import statistics
import sys
from functools import partial

import torch
from harness import medians, on_gpu, report, rotating

import ext

FORMULAS = {}


def formula(*shapes):
    """Each shape is a string of axes: m and n are long, d is a feature size, and e is small."""
    return lambda function: FORMULAS.setdefault(function.__name__, (function, shapes))[0]


def amax(xp, x, axis):
    return (torch.amax if xp is torch else ext.max)(x, axis=axis, keepdims=True)


def mean(xp, x, axis=-1):
    return xp.mean(x, axis=axis, keepdims=True)


@formula("md", "d")
def rms_norm(xp, x, w):
    return x / xp.sqrt(mean(xp, x * x) + 1e-6) * w


@formula("md", "d", "d")
def layer_norm(xp, x, w, b):
    centred = x - mean(xp, x)
    return centred / xp.sqrt(mean(xp, centred * centred) + 1e-5) * w + b


@formula("md", "md", "d")
def residual_norm(xp, x, y, w):
    return (total := x + y), rms_norm(xp, total, w)


@formula("md", "d")
def batch_norm(xp, x, w):
    centred = x - mean(xp, x, 0)
    return centred / xp.sqrt(mean(xp, centred * centred, 0) + 1e-5) * w


@formula("md", "md", "d")
def norm_backward(xp, x, grad, w):
    scale, given = 1 / xp.sqrt(mean(xp, x * x) + 1e-6), grad * w
    return scale * (given - x * scale * scale * mean(xp, given * x))


@formula("md")
def softmax(xp, x):
    e = xp.exp(x - amax(xp, x, -1))
    return e / xp.sum(e, axis=-1, keepdims=True)


@formula("md")
def log_softmax(xp, x):
    shifted = x - amax(xp, x, -1)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


@formula("md", "md")
def kl_divergence(xp, p, q):
    return xp.sum(softmax(xp, p) * (log_softmax(xp, p) - log_softmax(xp, q)), axis=-1)


@formula("md", "md")
def huber_loss(xp, x, y):
    gap = xp.abs(x - y)
    return xp.mean(xp.where(gap < 1, gap * gap / 2, gap - 0.5))


@formula("md", "md")
def logistic_loss(xp, x, y):
    return xp.mean(xp.log1p(xp.exp(-xp.abs(x))) + xp.where(x > 0, x, 0) - x * y * y, axis=-1)


@formula("md", "md")
def cosine(xp, x, y):
    return xp.sum(x * y, axis=-1) / xp.sqrt(xp.sum(x * x, axis=-1) * xp.sum(y * y, axis=-1))


@formula("ne", "ne")
def distances(xp, x, y):
    return xp.sum((x[:, None, :] - y) ** 2, axis=-1)


@formula("ne", "ne")
def nearest(xp, x, y):
    return xp.argmin(distances(xp, x, y), axis=1)


@formula("ne", "ne")
def kernel_density(xp, x, y):
    return xp.mean(xp.exp(-distances(xp, x, y) / x.shape[1]), axis=1)


@formula("md")
def laplacian(xp, x):
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


@formula("md")
def total_variation(xp, x):
    return xp.sum(xp.abs(x[1:, :-1] - x[:-1, :-1]) + xp.abs(x[:-1, 1:] - x[:-1, :-1]))


@formula("md", "md")
def swiglu(xp, x, y):
    return x / (1 + xp.exp(-x)) * y


@formula("md")
def row_quantization(xp, x):
    scale = amax(xp, xp.abs(x), -1) / 127
    return xp.round(x / scale), scale


@formula("md", "md", "md", "md")
def adam(xp, w, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v * v + 0.01 * g * g
    return w - 1e-3 * m / (xp.sqrt(v) + 1e-8), m, v


@formula("md", "md")
def clipped_step(xp, w, g):
    return w - g * (1 / (1 + xp.sqrt(xp.sum(g * g))))


def flat(result):
    return result if isinstance(result, tuple) else (result,)


def compare(name, device):
    (function, shapes), draw = FORMULAS[name], random.Random(f"{os.environ.get('SEED', 0)} {name}")
    d, large = draw.choice([384, 768, 1000, 2048, 4096, 5120]), 1 if device == "cuda" else 0.125
    sizes = {"d": d, "m": int(draw.uniform(1e7, 3e7) * large) // d, "n": int(draw.uniform(4000, 10000) * large**0.5)}
    sizes["e"] = draw.choice([3, 16, 32, 64])
    sets = [[torch.randn([sizes[axis] for axis in shape], device=device) for shape in shapes] for _ in range(3)]
    own = [list(map(ext.from_dlpack, each)) for each in sets]
    ours, theirs = ext.jit(partial(function, ext)), torch.compile(lambda *args: function(torch, *args), dynamic=False)
    for got, want in zip(flat(ours(*own[0])), flat(theirs(*sets[0])), strict=True):
        assert torch.isclose(torch.from_dlpack(got), want, rtol=1e-3, atol=1e-4).float().mean() > 0.999, name
    timer = partial(on_gpu, device, calls=12) if device == "cuda" else partial(medians, repeats=5, calls=3, pause=0.05)
    times = timer(rotating(ours, own), rotating(theirs, sets))
    torch.compiler.reset()
    report(
        f"{name.replace('_', ' ')} {'x'.join(str(sizes[axis]) for axis in shapes[0])}",
        times[0],
        "`torch.compile`",
        times[1],
        None,
    )
    return times[1] / times[0]


if __name__ == "__main__":
    print("| work | ext | peer | speed-up | |\n|---|---|---|---|---|")
    ratios = [compare(name, sys.argv[1]) for name in sys.argv[2:] or FORMULAS]
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
