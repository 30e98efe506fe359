"""Trains a classifier through an op of our own, whose kernel is written in Python.

python examples/train.py                      scikit-learn's digits, on the best device that works
python examples/train.py --device cuda
python examples/train.py --data mine.npz      arrays `x` ([samples, ...]) and `y` ([samples] labels)
"""

from __future__ import annotations

import argparse
import math
import sys
import time
import typing

import numpy as np
from training_data import DataError, Split, load

import ext
from ext import DispatchTensor, FloatTensor
from ext import lang as kl


@ext.extension(autodiff=True)
class Fused:
    @staticmethod
    def matmul_add_relu(lhs: FloatTensor, rhs: FloatTensor, bias: FloatTensor) -> FloatTensor:
        """The default body says what the op means, and serves any backend that has nothing better."""
        return ext.maximum(lhs @ rhs + bias, 0)


ROWS = 4  # each thread computes this many rows of one column, so it reads `rhs` once for all of them


@kl.kernel
def matmul_add_relu_kernel(lhs: kl.In, rhs: kl.In, bias: kl.In, out: kl.Out) -> None:
    top, column = kl.global_id(0) * ROWS, kl.global_id(1)
    sums = (bias[column],) * ROWS
    for k in range(lhs.shape[1]):
        weight = rhs[k, column]
        sums = tuple(total + kl.load(lhs, (top + r, k)) * weight for r, total in enumerate(sums))
    for r, total in enumerate(sums):
        kl.store(out, (top + r, column), max(total, 0))  # rows past the end are dropped


@ext.implements(Fused.matmul_add_relu, ext.KERNELS)
def matmul_add_relu_launch(lhs: DispatchTensor, rhs: DispatchTensor, bias: DispatchTensor) -> object:
    matrices = lhs.ndim == rhs.ndim == 2 and lhs.shape[1] == rhs.shape[0] and bias.shape == rhs.shape[1:]
    if not matrices or not lhs.dtype == rhs.dtype == bias.dtype:
        return NotImplemented  # the default body broadcasts, promotes, or says what is wrong
    out = ext.empty((lhs.shape[0], rhs.shape[1]), dtype=lhs.dtype, device=lhs.device)
    matmul_add_relu_kernel.launch(lhs, rhs, bias, out, threads=(math.ceil(out.shape[0] / ROWS), out.shape[1]))
    return out


@ext.backward(Fused.matmul_add_relu)
def matmul_add_relu_backward(
    grad: DispatchTensor, out: DispatchTensor, lhs: DispatchTensor, rhs: DispatchTensor, needs: frozenset[str]
) -> dict[str, DispatchTensor | None]:
    g = ext.where(out > 0, grad, 0)
    return {"lhs": g @ rhs.mT if "lhs" in needs else None, "rhs": lhs.mT @ g, "bias": g}


@kl.elementwise
def momentum_step(weight: float, velocity: float, gradient: float, rate: float) -> tuple[float, float]:
    velocity = 0.9 * velocity + gradient + 1e-3 * weight
    return weight - rate * velocity, velocity


def logits(weights: list[DispatchTensor], x: DispatchTensor) -> DispatchTensor:
    w1, b1, w2, b2 = weights
    return Fused.matmul_add_relu(x, w1, b1) @ w2 + b2


def loss(weights: list[DispatchTensor], x: DispatchTensor, labels: DispatchTensor) -> DispatchTensor:
    return ext.nn.cross_entropy(logits(weights, x), labels)


def descend(
    weights: list[DispatchTensor],
    velocities: list[DispatchTensor],
    x: DispatchTensor,
    labels: DispatchTensor,
    rate: DispatchTensor,
) -> DispatchTensor:
    """One step of training, in place. The rate is a tensor, since each new number would need a trace of its own."""
    value, gradients = ext.value_and_grad(loss)(weights, x, labels)
    for weight, velocity, gradient in zip(weights, velocities, gradients):
        weight[...], velocity[...] = momentum_step(weight, velocity, gradient, rate)
    return typing.cast(DispatchTensor, value)


def train(data: Split, device: ext.Device, epochs: int, hidden: int, batch: int, rate: float, seed: int) -> float:
    """Train, and return the accuracy on the held-out samples."""
    rng = np.random.default_rng(seed)
    x, labels, held_x, held_labels = (ext.asarray(array, device=device) for array in data[:4])
    weights = []
    for inputs, outputs in ((x.shape[1], hidden), (hidden, data.classes)):
        initial = rng.standard_normal((inputs, outputs)) / math.sqrt(inputs)
        weights += [ext.asarray(initial, dtype=ext.float32, device=device), ext.zeros(outputs, device=device)]
    velocities = [ext.zeros_like(weight) for weight in weights]
    step = ext.jit(descend)
    accuracy = 0.0
    for epoch in range(1, epochs + 1):
        order = ext.asarray(rng.permutation(len(x)), dtype=ext.int32, device=device)
        shuffled_x, shuffled_labels = x[order], labels[order]
        eased = ext.asarray(rate * (1 + math.cos(math.pi * (epoch - 1) / epochs)) / 2, device=device)
        for start in range(0, len(x), batch):
            rows = slice(start, start + batch)
            value = step(weights, velocities, shuffled_x[rows], shuffled_labels[rows], eased)
        if epoch % 5 == 0 or epoch == epochs:
            accuracy = float(ext.mean(ext.argmax(logits(weights, held_x), axis=1) == held_labels))
            print(f"epoch {epoch:3}  loss {float(value):.4f}  held out {accuracy:.1%}")
            if not math.isfinite(value):
                raise DataError("the loss is no longer finite; try a lower --rate")
    return accuracy


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="such as cpu or cuda:0; see `ext devices`")
    parser.add_argument("--data", metavar="FILE.npz")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rate", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.epochs, options.hidden, options.batch) < 1 or options.seed < 0 or not options.rate > 0:
        parser.error("--epochs, --hidden, --batch and --rate must be positive, and --seed not negative")
    try:
        device, data = ext.device(options.device), load(options.data, options.seed)
        print(f"{len(data.x)} samples to train on and {len(data.held_x)} held out, on {device} ({device.description})")
        start = time.perf_counter()
        accuracy = train(data, device, options.epochs, options.hidden, options.batch, options.rate, options.seed)
    except (DataError, ext.ExtError) as error:
        print(f"train.py: {error}", file=sys.stderr)
        return 1
    print(f"held-out accuracy: {accuracy:.2%} after {time.perf_counter() - start:.1f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
