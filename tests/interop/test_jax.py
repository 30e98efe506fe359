"""`to_jax` against the same formulas in JAX. On a machine where JAX has a GPU, they run there."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interop.saving_ops import RUNS, TABLE, captures, derived, impure, layered, normalise, normalised, picky, swish
from support import python

import ext
from ext import FloatTensor, IntTensor, errors
from ext.interop import to_jax

RNG = np.random.default_rng(0)


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("EXT_DEVICE", "ndarray")


def drawn(*shapes):
    return [jnp.asarray(RNG.standard_normal(shape), jnp.float32) for shape in shapes]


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
    q = ext.quant.quantize(ext.from_dlpack(*drawn((5, 32))), "nf4")
    dense, xs = ext.quant.dequantize(q).numpy(), jnp.asarray(RNG.standard_normal((3, 32)), jnp.float32)
    found = jax.jit(jax.vmap(jax.grad(lambda x: jnp.sum(to_jax(ext.nn.linear)(x, q) ** 2))))(xs)
    close(found, 2 * np.asarray(xs) @ dense.T @ dense)


def total(f):
    return lambda *args: jnp.sin(f(*args)).sum()


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w * w)),
    "vmap": lambda f: lambda x, w: jax.vmap(f, (2, None), 1)(jnp.stack([x, x * x], 2), w),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(jax.grad(total(f), (0, 1)), (None, 0))(x, x),
    "grad of vmap": lambda f: jax.grad(total(lambda x, w: jax.vmap(f, (None, 0))(x, x * w)), (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, 1),
    "hessian": lambda f: jax.hessian(total(f)),
    "grad of grad": lambda f: jax.grad(total(jax.grad(total(f))), (0, 1)),
    "grad of jvp": lambda f: jax.grad(total(lambda x, w: jax.jvp(f, (x, w), (x * x, w))[1]), (0, 1)),
    "transposed twice": lambda f: lambda x, w: jax.linear_transpose(jax.vjp(f, x, w)[1], x)((x, w)),
    "scan": lambda f: jax.grad(total(lambda x, w: jax.lax.scan(lambda y, v: (f(y, v * w), None), x, x)[0]), (0, 1)),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f)), (0, 1)),
}


@pytest.mark.parametrize(
    ("op", "name"), [*((normalise, name) for name in TRANSFORMS), (derived, "hessian"), (derived, "transposed twice")]
)
def test_transforms_give_what_they_give_for_the_formula(interpreted, op, name):
    x, w = drawn((2, 3), 3)
    ours, theirs = to_jax(op), functools.partial(normalised, jnp)
    close(*(jax.jit(TRANSFORMS[name](f))(x, w) for f in (ours, theirs)))


def test_a_compiled_op_is_one_custom_call_that_writes_xlas_own_buffer():
    seen = []

    @ext.op
    def doubled(x: FloatTensor) -> FloatTensor:
        seen.append((x, x * 2))
        return seen[-1][1]

    f, (x,) = jax.jit(to_jax(doubled)), drawn(1000)
    text = f.lower(x).as_text()
    assert text.count("custom_call @ext") == 1 and "callback" not in text
    for _ in range(3):
        close(found := f(x), x * 2)
    addresses = [each.device.engine.address(each._storage.buffer) for each in seen[-1]]
    assert addresses == [x.unsafe_buffer_pointer(), found.unsafe_buffer_pointer()]


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU")
def test_work_stays_in_order_between_xlas_own_kernels():
    def chain(add, x):
        for _ in range(4):
            x = add(x @ x / 4096, x) / 2
        return x

    f = jax.jit(functools.partial(chain, to_jax(ext.add)))
    for value in (1.0, 0.0, 1.0, 0.0):
        assert (f(jnp.full((4096, 4096), value)) == value).all()


def test_results_are_right_when_they_come_from_other_allocations_than_last_time():
    @ext.op
    def ordered(x: FloatTensor) -> tuple[FloatTensor, FloatTensor]:
        a, b = x + 1, x + 2
        return (a, b) if x[0, 0] > 0 else (b.mT, a)

    ext.shapes(ordered)(lambda x: (x, x))
    f, x = jax.jit(to_jax(ordered)), jnp.arange(1.0, 5).reshape(2, 2)
    for sign in (1, 1, -1, -1, 1):
        close(f(sign * x), (x + 1, x + 2) if sign > 0 else (2 - x.T, 1 - x))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_forward_pass_runs_once_a_step(interpreted, transform):
    rows, w = jnp.array([2, 0]), drawn(3)[0]

    def theirs(x, w):
        y = normalised(jnp, x, w)
        return jnp.exp(y.at[rows].set(y[rows] * x[1:3]))

    f = transform(jax.value_and_grad(total(lambda x, w: to_jax(layered)(x, w, rows)), (0, 1)))
    for x in drawn(*[(4, 3)] * 3):
        RUNS.clear()
        close(f(x, w), jax.value_and_grad(total(theirs), (0, 1))(x, w))
        assert +RUNS == {"rule": 1}


def test_a_forward_kernel_alone_has_a_gradient_and_runs_once_a_step(interpreted):
    f, (w,) = jax.jit(jax.value_and_grad(total(to_jax(derived)), (0, 1))), drawn(3)
    for x in drawn(*[(4, 3)] * 3):
        RUNS.clear()
        close(f(x, w), jax.value_and_grad(total(functools.partial(normalised, jnp)), (0, 1))(x, w))
        assert +RUNS == {"kernel": 1}


def test_what_cannot_be_carried_to_the_backward_pass_is_recomputed_or_refused(interpreted):
    (x,) = drawn((2, 3))
    TABLE["weight"] = ext.from_dlpack(x * 2)
    close(jax.jit(jax.grad(lambda v: (to_jax(picky)(v) + to_jax(captures)(v)).sum()))(x), jnp.cos(x) * (1 + 2 * x))
    f = jax.jit(jax.value_and_grad(lambda v: to_jax(impure)(v).sum()))
    for value, slope in (jax.block_until_ready(f(x)) for _ in range(2)):
        close(value, (slope * x).sum())
    f = jax.jit(jax.grad(lambda v: jnp.sin(jax.lax.map(to_jax(impure), v)).sum()))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="changes from call to call"):
        jax.block_until_ready(f(x))


def test_a_traced_scalar_fills_a_float_parameter_and_has_no_derivative(interpreted):
    (x, w), f, theirs = drawn((2, 3), 3), to_jax(normalise), functools.partial(normalised, jnp)
    step = jax.jit(jax.value_and_grad(total(f)))
    for eps in (0.5, 2.0):
        close(step(x, w, eps), jax.value_and_grad(total(theirs))(x, w, eps))
    close(*(jax.vmap(g, (None, None, 0))(x, w, jnp.array([1.0, 3.0])) for g in (f, theirs)))
    with pytest.raises(errors.NoGradient, match="declared as float"):
        jax.grad(total(f), 2)(x, w, 0.5)
    with pytest.raises(errors.KindMismatch, match="axis is traced"):
        jax.jit(to_jax(ext.nn.softmax))(x, 0)
    assert jax.jit(to_jax(swish))(x.astype(jnp.bfloat16), 2.0).dtype == jnp.bfloat16


def test_empty_arrays_pass_and_an_error_in_a_compiled_call_is_raised():
    assert jax.jit(lambda v: to_jax(ext.sum)(v, axis=0))(jnp.ones((0, 2))).tolist() == [0, 0]
    with pytest.raises(jax.errors.JaxRuntimeError, match="OutOfBounds"):
        jax.jit(to_jax(ext.take))(jnp.ones(3), jnp.array([3])).block_until_ready()


@pytest.mark.slow
def test_a_gradient_is_summed_over_the_shards_that_share_an_array():
    python(
        """
        import jax, numpy as np, ext
        from jax.sharding import NamedSharding, PartitionSpec as P

        mesh, ours = jax.make_mesh((2,), ("rows",)), ext.interop.to_jax(ext.multiply)
        x, w = jax.device_put(np.arange(12.0).reshape(4, 3), NamedSharding(mesh, P("rows"))), np.full(3, 2.0)
        assert ours(x, w).tolist() == (x * w).tolist()
        product = jax.shard_map(ours, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
        with jax.set_mesh(mesh):
            assert jax.jit(jax.grad(lambda x, w: product(x, w).sum(), 1))(x, w).tolist() == [18, 22, 26]
        """,
        env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 2},
    )


def test_random_bits_are_those_of_jaxs_threefry(device):
    key, theirs = ext.random.key(2**31 + 5, device=device), jax.random.wrap_key_data(np.array([0, 2**31 + 5], "u4"))
    for found, expected in (
        (ext.random.bits(key, (3, 5)), jax.random.bits(theirs, (3, 5))),
        (ext.random.split(key, 3), jax.random.key_data(jax.random.split(theirs, 3))),
        (ext.random.fold_in(key, 7), jax.random.key_data(jax.random.fold_in(theirs, 7))),
        (ext.random.uniform(key, 9), jax.random.uniform(theirs, (9,))),
    ):
        np.testing.assert_array_equal(found.numpy(), expected)
