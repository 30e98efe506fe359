"""Divisions that share a reciprocal give NumPy's bits."""

import numpy as np
import pytest

import ext
from ext import lang as kl
from ext.backend import DeviceInfo
from ext.compiler import Properties, walk
from ext.compiler.passes.divisions import share_reciprocals
from ext.reference.ndarray import ListingCompiler, NdarrayEngine

SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-39, 3e38, -(2.0**-80), 2.0**-40, 2.0**40, -3], "f")


class Sharing(NdarrayEngine):
    def load(self, kernel, code):
        self.loaded = share_reciprocals(kernel)
        return super().load(self.loaded, code)


@kl.kernel
def divide(x: kl.In, divisors: kl.In, out: kl.Out, twice: kl.Const[bool]):
    i = kl.global_id()
    divisor = divisors[i]
    quotients = [(-x[i, k] if k % 2 else x[i, k]) / divisor for k in range(8)]
    quotients = [each / divisor for each in quotients] if twice else quotients
    for k in kl.unroll(8):
        out[i, k] = quotients[k]


def check(x, divisors, twice=False):
    device = ext.Device("ndarray", 99, DeviceInfo("sharing"), Sharing(ListingCompiler(Properties())))
    given = [ext.asarray(each, device=device) for each in (x * np.resize(np.array([1, -1], "f"), 8), divisors)]
    divide.launch(*given, out := ext.empty(x.shape, device=device), twice, threads=len(x))
    assert sum(node.op == "fma" for node in walk(device.engine.loaded.body)) == 16 * (1 + twice)
    with np.errstate(all="ignore"):
        expected = x / divisors[:, None] / (divisors[:, None] if twice else np.float32(1))
    found, expected = (np.where(each == each, each, np.float32(np.nan)).view("u4") for each in (out.numpy(), expected))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("twice", [False, True])
def test_quotients_of_every_size(twice):
    rng = np.random.default_rng(0)
    x = np.exp2(rng.uniform(-149, 126, (20_000, 1)) + rng.uniform(0, 2, (20_000, 8))) * rng.choice([-1, 1], (20_000, 8))
    check(x.astype("f"), np.exp2(rng.uniform(-70, 70, len(x))).astype("f"), twice)


def test_divisors_whose_reciprocals_round_worst():
    rng = np.random.default_rng(0)
    x, divisors = (2 - rng.integers(0, 64, shape) * 2.0**-23 for shape in ((5000, 8), 5000))
    check(x.astype("f"), divisors.astype("f"))


def test_one_special_value_among_plain_ones():
    values, divisors = (each.ravel() for each in np.meshgrid(SPECIAL, np.append(SPECIAL, np.float32([3, 0.1]))))
    check(np.where(np.arange(8) == np.arange(len(values))[:, None] % 8, values[:, None], np.float32(7)), divisors)
