"""`to_jax` against the same formulas in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ext
from ext import FloatTensor, IntTensor
from ext import lang as kl
from ext.interop import to_jax

RNG = np.random.default_rng(0)


@kl.elementwise
def swish(x, beta):
    return x / (1 + kl.exp(-beta * x))


@ext.struct
class Layer:
    weight: FloatTensor
    rows: IntTensor


@ext.extension(autodiff=True)
class Ops:
    @staticmethod
    def apply(x: FloatTensor, layer: Layer) -> tuple[FloatTensor, IntTensor]:
        y = ext.take(x, layer.rows, axis=0) @ layer.weight
        return y, ext.argmax(y)


def close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_values_and_gradients_are_jaxs(transform):
    x, w = (jnp.asarray(RNG.standard_normal(shape), jnp.float32) for shape in ((4, 3), (3, 2)))
    rows = jnp.array([3, 0, 3])

    def ours(x, w):
        y, best = to_jax(Ops.apply)(x, Layer(w, rows))
        return to_jax(ext.nn.softmax)(to_jax(swish)(y, 2.0))[0, 0] + best

    def theirs(x, w):
        y = jnp.matmul(x[rows], w, precision="highest")
        return jax.nn.softmax(y * jax.nn.sigmoid(2 * y))[0, 0] + y.argmax()

    close(*(transform(jax.value_and_grad(f, (0, 1)))(x, w) for f in (ours, theirs)))


def test_complex_gradients_vmap_and_quantized_weights():
    z = jnp.array([1 + 2j, 0.5 - 1j])
    close(*(jax.grad(lambda v, f=f: (f(v) * (1 + 3j)).real.sum())(z) for f in (to_jax(ext.sin), jnp.sin)))
    q = ext.quant.quantize(ext.asarray(RNG.standard_normal((5, 32)), dtype=ext.float32), "nf4")
    dense, xs = ext.quant.dequantize(q).numpy(), jnp.asarray(RNG.standard_normal((3, 32)), jnp.float32)
    found = jax.jit(jax.vmap(jax.grad(lambda x: jnp.sum(to_jax(ext.nn.linear)(x, q) ** 2))))(xs)
    close(found, 2 * np.asarray(xs) @ dense.T @ dense)


def test_random_bits_are_those_of_jaxs_threefry(device):
    key, theirs = ext.random.key(2**31 + 5, device=device), jax.random.wrap_key_data(np.array([0, 2**31 + 5], "u4"))
    for found, expected in (
        (ext.random.bits(key, (3, 5)), jax.random.bits(theirs, (3, 5))),
        (ext.random.split(key, 3), jax.random.key_data(jax.random.split(theirs, 3))),
        (ext.random.fold_in(key, 7), jax.random.key_data(jax.random.fold_in(theirs, 7))),
        (ext.random.uniform(key, 9), jax.random.uniform(theirs, (9,))),
    ):
        np.testing.assert_array_equal(found.numpy(), expected)
