"""Derived gradients, tangents and batches of block kernels."""

import re

import numpy as np
import pytest
from blocks import kernels, simulated
from derived.differences import as_function, check, check_blocks

import ext
from ext import errors
from ext import lang as kl
from ext.compiler.derivatives import slabs

rng = np.random.default_rng(0)
slow = pytest.mark.slow


def normal(*shape):
    return rng.standard_normal(shape)


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=slow) for seed in (4, 7, 8, 9))])
def test_a_drawn_kernel_has_the_derivatives_of_its_differences(seed):
    assert check_blocks(seed, "ndarray")


def attention(q, k, v):
    s = np.where(np.tri(q.shape[1], dtype=bool), np.einsum("bihd,bjhd->bhij", q, k) * 0.25, -np.inf)
    p = np.exp(s - s.max(-1, keepdims=True))
    return np.einsum("bhij,bjhd->bihd", p / p.sum(-1, keepdims=True), v)


def layer_norm(x, weight, bias):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias


def cross_entropy(x, w, labels):
    return np.log(np.exp(x @ w.T).sum(1)) - (x * w[labels]).sum(1)


def linear_attention(q, k, v):
    return np.einsum("bihd,bjhd,ij,bjhe->bihe", q, k, np.tri(q.shape[1]), v, optimize=True)


#: A kernel's meaning, its inputs, and its other arguments.
USUAL = {
    "layer_norm": (layer_norm, [normal(150, 40), normal(40), normal(40)], ()),
    "matmul": (lambda a, b, bias: np.maximum(a @ b.T + bias, 0), [normal(140, 40), normal(72, 40), normal(72)], ()),
    "gated_mlp": (
        lambda x, g, u: x @ g.T / (1 + np.exp(-x @ g.T)) * (x @ u.T),
        [normal(70, 24), normal(136, 24) / 4, normal(136, 24) / 4],
        (),
    ),
    "linear_cross_entropy": (cross_entropy, [normal(70, 24), normal(150, 24) / 4, rng.integers(0, 150, 70)], ()),
    "attention": (attention, [normal(1, 150, 2, 16) for _ in range(3)], (0.25,)),
    "linear_attention": (linear_attention, [normal(1, 150, 1, 16) / 2 for _ in range(3)], ()),
}


def result_of(name, *inputs, shape):
    getattr(kernels, name).launch(
        *inputs, out := ext.empty(shape, inputs[0].dtype, device=inputs[0].device), *USUAL[name][2]
    )
    return out


@pytest.mark.parametrize(
    ("name", "device", "dtype"),
    [
        ("layer_norm", "cpu", "float32"),
        ("matmul", "cpu", "float32"),
        ("attention", "hopper", "float16"),
        *(pytest.param(name, "ndarray", "float32", marks=slow) for name in USUAL if "linear" in name or "mlp" in name),
    ],
)
def test_the_usual_kernels_have_numpys_gradients_and_repeat_bit_for_bit(name, device, dtype):
    meaning, arrays, _ = USUAL[name]
    given = [x.astype(dtype) if x.dtype.kind == "f" else x.astype("i4") for x in arrays]
    exact, device = [x.astype("f8") if x.dtype.kind == "f" else x for x in given], simulated.device(device)
    weights = normal(*meaning(*exact).shape).astype(dtype)
    tensors = [ext.asarray(x, device=device) for x in given]
    pullback = ext.vjp(lambda *inputs: result_of(name, *inputs, shape=weights.shape), *tensors)[1]
    shares, again = (pullback(ext.asarray(weights, device=device)) for _ in range(2))
    for k, x in enumerate(exact):
        if x.dtype.kind == "f":
            np.testing.assert_array_equal(shares[k].numpy(), again[k].numpy())
            change = np.sign(shares[k].numpy()) * rng.random(x.shape) + normal(*x.shape)
            up, down = (meaning(*exact[:k], x + step * change, *exact[k + 1 :]) for step in (1e-7, -1e-7))
            expected = ((up - down) * weights).sum() / 2e-7
            assert (shares[k].numpy() * change).sum() == pytest.approx(
                expected, rel=1e-4 if dtype == "float32" else 5e-3
            )


def test_the_gradient_of_attention_keeps_no_matrix_of_scores():
    def elements(length):
        q, k, v, out = (ext.empty((1, length, 2, 64), device="meta") for _ in range(4))
        text = kernels.attention.explain(q.track(), k.track(), v.track(), out, 0.125)
        assert "attention.backward" in text and "writes the gradient of k" in text
        return sum(np.prod(eval(shape)) for shape in re.findall(r"(?:writes|adds to) .*(\[.*\])", text))

    assert elements(8192) <= 2 * elements(4096) < 4096 * 4096 / 2


@pytest.mark.parametrize(
    ("shape", "device", "dtype"), [((70, 700), "hopper", "f2"), pytest.param((700, 70), "cpu", "f4", marks=slow)]
)
def test_the_gradient_of_a_cross_entropy_holds_one_slab_of_the_logits(shape, device, dtype, monkeypatch):
    monkeypatch.setattr(slabs, "_FREE", 0)
    (x, w), labels = (normal(n, 8).astype(dtype) for n in shape), rng.integers(0, shape[1], shape[0])
    own, weights, given = (ext.asarray(each, device=simulated.device(device)) for each in (x, w, labels))
    own, weights, loss = own.track(), weights.track(), ext.empty(len(x), device=own.device)
    assert "each of 3 slabs" in kernels.linear_cross_entropy.explain(own, weights, given, loss)
    kernels.linear_cross_entropy.launch(own, weights, given, loss)
    found, p = ext.gradients(ext.sum(loss)), np.exp(x.astype("f8") @ w.T)
    slopes = p / p.sum(1, keepdims=True) - (labels[:, None] == np.arange(len(w)))
    for leaf, expected in ((own, slopes @ w), (weights, slopes.T @ x)):
        np.testing.assert_allclose(found[leaf].numpy(), expected, atol=2e-2 if dtype == "f2" else 1e-4)


@kl.func
def compose(left, right):
    return left[0] * right[0], left[1] * right[0] + right[1]


@kl.block
def scans(a: kl.In, b: kl.In, out: kl.Out):
    for m in kl.grid(kl.tiles(a.shape[0])):
        state = kl.zeros((m,), ext.float64)
        for t in kl.tiles(a.shape[1], size=8):
            decay, sums = kl.scan(compose, (kl.tanh(a[m, t]), b[m, t]), 1)
            states = decay * state[:, None] + sums
            out[m, t] = states + b[m, t].cumsum(1)
            state = states[:, -1]


@kl.block
def network(x: kl.In, w: kl.In, out: kl.Out):
    for m in kl.grid(kl.tiles(x.shape[0])):
        state = kl.zeros((m, w.shape[0]), ext.float64)
        for t in range(x.shape[1]):
            state = kl.tanh(state @ w[:, :] + x[m, t, :])
        out[m, :] = state


@kl.block
def lookup(table: kl.In, ids: kl.In, sums: kl.InOut):
    for m in kl.grid(kl.tiles(ids.shape[0])):
        rows = table[ids[m], :]
        kl.atomic_add(sums, (ids[m][:, None] % 2, kl.arange(table.shape[1])), rows * rows.max(axis=1)[:, None])


@kl.block
def place(x: kl.In, ids: kl.In, out: kl.Out):
    for m in kl.grid(kl.tiles(ids.shape[0])):
        out[ids[m], :] = x[m, :] ** 2


@pytest.mark.parametrize(
    ("kernel", "arrays"),
    [
        pytest.param(scans, [normal(5, 30), normal(5, 30), normal(5, 30)], marks=slow),
        pytest.param(network, [normal(3, 70, 4), normal(4, 4) / 2, normal(3, 4)], marks=slow),
        (lookup, [normal(6, 3), rng.integers(0, 6, 20), normal(2, 3)]),
        (place, [normal(4, 3), np.array([5, 0, 3, 2]), normal(7, 3)]),
    ],
    ids=["scans", "network", "lookup", "place"],
)
def test_scans_carried_state_gathers_and_scatters_have_derivatives(kernel, arrays):
    check(as_function(kernel, [2]), arrays, "ndarray")


@kl.block
def _recurrence(gates: kl.In, x: kl.In, out: kl.Out):
    for m in kl.grid(kl.tiles(x.shape[1], size=32)):
        state = kl.zeros((m, x.shape[2]), ext.float64)
        for step in range(x.shape[0]):
            state = kl.sin(state) * gates[step, m][:, None] + x[step, m, :]
        out[m, :] = state


def test_the_saved_states_of_a_loop_stay_apart_when_a_long_axis_is_split():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in ((4, 3), (4, 3, 300), (3, 300))]
    check(as_function(_recurrence, [2]), arrays, simulated.device("webgpu"), [0, 1], modes=("vjp",))


def test_quantized_weights_are_constants():
    x, w, bias = (ext.asarray(normal(*shape).astype("f"), device="ndarray") for shape in ((9, 64), (16, 64), (16,)))
    packed = ext.quant.quantize(w, "int8")
    found = ext.grad(lambda own: ext.sum(result_of("matmul", own, packed, bias, shape=(9, 16))))(x)
    decoded = ext.quant.dequantize(packed).numpy()
    np.testing.assert_allclose(found.numpy(), (x.numpy() @ decoded.T + bias.numpy() > 0) @ decoded, atol=1e-4)


@kl.block
def ordered(x: kl.In, out: kl.InOut):
    out[:] = kl.sort(x[:])


@kl.block
def rereading(x: kl.In, out: kl.InOut):
    out[:] = x[:]
    out[:] = out[:] * x[:]


@pytest.mark.parametrize(
    ("kernel", "line", "remedy"), [(ordered, "kl.sort", "ext.sort"), (rereading, r"out\[:\] \* x", "in a variable")]
)
def test_a_refusal_has_the_line_and_the_remedy(kernel, line, remedy):
    with pytest.raises(errors.NoGradient, match=f"(?s){remedy}.*test_blocks.py.*{line}"):
        kernel.launch(ext.ones(4, device="cpu").track(), ext.zeros(4, device="cpu"))
