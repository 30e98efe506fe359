"""`ext.vmap`: its arguments, writes in place, users' ops, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ext
from ext import FloatTensor, errors
from ext import lang as kl

RNG = np.random.default_rng(0)


def tensor(*shape):
    return ext.asarray(RNG.normal(size=shape))


def close(found, wanted):
    found, wanted = (
        [np.asarray(x.numpy() if isinstance(x, ext.Tensor) else x) for x in jax.tree.leaves(t)] for t in (found, wanted)
    )
    assert [x.shape for x in found] == [x.shape for x in wanted]
    for a, b in zip(found, wanted):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("EXT_DEVICE", "ndarray")


def model(xp, p, x):
    return xp.sum(xp.tanh(x @ p["w"] + p["b"]) ** 2 * x[0])


PROGRAMS = {
    "axes": lambda t, xp, p, x: t.vmap(
        lambda a, b: (a * b["b"], {"s": xp.sum(a)}), (1, {"w": None, "b": None}), (1, 0)
    )(x[:2], p),
    "nested": lambda t, xp, p, x: t.vmap(t.vmap(lambda a, b: a @ b, (None, 1)), (0, None), -1)(x, p["w"]),
    "keywords": lambda t, xp, p, x: t.vmap(lambda a, b: a - 2 * b)(x, b=x * x),
    "shared result": lambda t, xp, p, x: t.vmap(lambda a: (p["b"] * 2, p["b"]), 0, (0, None))(x),
    "per example": lambda t, xp, p, x: t.vmap(t.grad(lambda p, x: model(xp, p, x)), (None, 0))(p, x),
    "captured": lambda t, xp, p, x: t.grad(lambda p: xp.sum(t.vmap(lambda a: model(xp, p, a))(x) ** 2))(p),
    "jacobian": lambda t, xp, p, x: t.vmap(t.vjp(lambda w: xp.sin(x[0, :2] * w[1] + w[0]), p["w"])[1])(x[:, :2]),
    "hessian": lambda t, xp, p, x: t.vmap(lambda v: t.jvp(t.grad(lambda a: model(xp, p, a)), (x[0],), (v,))[1])(x),
    "meta-learning": lambda t, xp, p, x: t.grad(
        lambda p: xp.sum(
            t.vmap(lambda a: model(xp, {**p, "w": p["w"] - t.grad(lambda q: model(xp, q, a))(p)["w"]}, a * 2))(x)
        )
    )(p),
    "aux": lambda t, xp, p, x: t.vmap(t.value_and_grad(lambda a: (model(xp, p, a), {"a": a * 2}), has_aux=True))(x),
    "jit outside": lambda t, xp, p, x: [t.jit(t.vmap(t.grad(lambda p, x: model(xp, p, x)), (None, 0)))(p, x)],
    "jit inside": lambda t, xp, p, x: t.vmap(t.jit(lambda a: model(xp, p, a)))(x),
    "checkpoint": lambda t, xp, p, x: t.vmap(t.grad(t.checkpoint(lambda a: model(xp, p, a))))(x),
    "second tangent": lambda t, xp, p, x: t.jvp(
        lambda a: t.jvp(lambda b: a * xp.sin(b) * b, (a,), (a * a,))[1], (x,), (x + 1,)
    ),
    "no examples": lambda t, xp, p, x: t.vmap(lambda a: model(xp, p, a))(x[:0]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_it_gives_in_jax(name):
    arrays = {"w": RNG.normal(size=(3, 2)), "b": RNG.normal(size=2)}, RNG.normal(size=(4, 3))
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = PROGRAMS[name](jax, jnp, *jax.tree.map(jnp.asarray, arrays))
    close(PROGRAMS[name](ext, ext, *ext.tree_map(ext.asarray, arrays)), wanted)


def test_a_replay_of_a_batch_follows_its_arguments(device):
    w = tensor(3, 3).to(device)
    f = ext.jit(ext.vmap(ext.grad(lambda x: ext.sum(ext.sin(w @ x)[1:]))))
    for _ in range(3):
        x = tensor(4, 3).to(device)
        close(f(x), np.cos(x.numpy() @ w.numpy()[1:].T) @ w.numpy()[1:])
    assert f.explain()


def accumulate(x):
    total, out = ext.zeros(2, ext.float64), ext.ones((3, 2), ext.float64, device=x.device)
    head = total[:1]
    for n in range(3):
        total += x[n] * out[n - 1]
        out[n] = total * head
    counts = ext.zeros(2, ext.int64)
    counts[0] = ext.argmax(total)
    return ext.sum(ext.sin(out)) + counts[0]


def test_a_tensor_that_is_made_inside_takes_batched_values_and_its_views_follow():
    x = tensor(4, 3, 2)
    close(ext.vmap(accumulate)(x), ext.stack([accumulate(row) for row in x]))
    wanted = ext.stack([ext.grad(accumulate)(row) for row in x])
    close(ext.vmap(ext.grad(accumulate))(x), wanted)
    close(ext.grad(lambda x: ext.sum(ext.vmap(accumulate)(x)))(x), wanted)
    close(ext.jvp(ext.vmap(accumulate), (x,), (x,))[1], ext.sum(wanted * x, axis=(1, 2)))


def test_a_write_to_a_mapped_argument_reaches_the_caller():
    x = ext.zeros((2, 3))
    ext.vmap(lambda column, n: column.__setitem__(n, 1.0), (1, 0))(x, ext.asarray([1, 0, 1]))
    assert x.tolist() == [[0, 1, 0], [1, 0, 1]]


def test_a_write_that_other_tensors_would_miss_is_refused():
    def through_detached(x):
        y = ext.zeros_like(x)
        alias = y.detach()
        y += x
        return alias

    x, shared = tensor(2, 3), ext.zeros(3, ext.float64)
    with pytest.raises(errors.Unsupported, match="unmapped argument"):
        ext.vmap(lambda a, b: b.__iadd__(a), (0, None))(x, shared)
    with pytest.raises(errors.Unsupported, match="shares its memory"):
        ext.vmap(through_detached)(x)
    assert shared.tolist() == [0, 0, 0]


def test_a_batched_tensor_cannot_be_read_or_escape():
    x, kept = tensor(2, 3), []
    for f in (lambda a: a * float(a[0]), ext.nonzero, ext.unique_values, lambda a: a[a > 0]):
        with pytest.raises(errors.Unsupported, match="a value for each example"):
            ext.vmap(f)(x)
    with pytest.raises(errors.Unsupported, match="no memory of its own"):
        ext.vmap(np.asarray)(x)
    ext.vmap(lambda a: kept.extend([a, ext.ones_like(a)]))(x)
    with pytest.raises(errors.Unsupported, match="used outside"):
        kept[0] + 1
    assert (kept[1] + x).tolist() == (x + 1).tolist()


def test_a_device_looks_the_same_inside_and_tensors_move_between_devices():
    def f(a):
        assert a.device == ext.device("ndarray") and a.device.backend == "ndarray" and "shape=(3,)" in repr(a)
        return ext.sum(a.to("cpu") * 2)

    x = tensor(2, 3)
    assert ext.vmap(f)(x).device is ext.device("cpu")
    close(ext.vmap(ext.grad(f))(x), np.full((2, 3), 2))
    close(ext.jvp(ext.vmap(f), (x,), (x,))[1], 2 * x.numpy().sum(1))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ext.vmap(ext.add)(x, x.T), errors.ShapeError, r"2 in args\[0\] and 3 in args\[1\]"),
        (lambda x: ext.vmap(ext.sin, None)(x), errors.InvalidArgument, "no tensor is mapped"),
        (lambda x: ext.vmap(ext.sin, 2)(x), errors.ShapeError, r"args\[0\]"),
        (lambda x: ext.vmap(ext.sin, (0, 0))(x), errors.ShapeError, "a tuple of 2 does not match a tuple of 1"),
        (lambda x: ext.vmap(ext.sin, "0")(x), errors.KindMismatch, "integers and None"),
        (lambda x: ext.vmap(ext.sin, 0, None)(x), errors.InvalidArgument, "differs by example"),
        (lambda x: ext.vmap(ext.add)(x, x.numpy()), errors.KindMismatch, "ext.asarray"),
        (lambda x: ext.vmap(ext.tril)(x), errors.ShapeError, "tril"),
        (lambda x: ext.vmap(lambda a: ext.sum(a, axis=-2))(x), errors.ShapeError, "sum"),
        (lambda x: ext.vmap(lambda a: a @ x)(x), errors.ShapeError, r"\(3,\) and \(2, 3\)"),
        (lambda x: ext.vmap(lambda a, n: a[n])(x, ext.asarray([0, 3])), errors.OutOfBounds, "index 3"),
    ],
)
def test_bad_input_is_refused_in_the_terms_of_one_example(call, error, words):
    with pytest.raises(error, match=words):
        call(tensor(2, 3))


def test_an_outer_derivative_uses_the_rule_of_a_users_op_and_not_its_body():
    @ext.op
    def rounded(x: FloatTensor, w: FloatTensor) -> FloatTensor:
        return ext.round(x * w[0])

    @ext.backward(rounded)
    def _(grad, x, w):
        return {"x": grad * w[0], "w": ext.sum(grad * x)[None]}

    x, w = tensor(2, 4, 3), tensor(1)
    twice = ext.vmap(ext.vmap(rounded, (0, None)), (0, None))
    close(ext.grad(lambda x, w: ext.sum(twice(x, w)), (0, 1))(x, w), (ext.ones_like(x) * w, ext.sum(x)[None]))
    close(ext.jvp(twice, (x, w), (x, None)), (ext.round(x * w), x * w))

    @kl.elementwise
    def passed(x):
        return kl.floor(x)

    ext.backward(passed)(lambda grad: {"x": grad})
    close(ext.jvp(ext.vmap(passed), (x,), (x,))[1], x)


def test_a_library_op_runs_in_a_loop_until_it_has_a_rule():
    calls = []

    @ext.op
    def scaled(x: FloatTensor, by: list[FloatTensor]) -> tuple[FloatTensor, FloatTensor]: ...

    @ext.implements(scaled, "ndarray")
    def _(x, by):
        calls.append(x.shape)
        return x * by[0], x * by[1]

    x, w = tensor(4, 3), tensor(3)
    f, wanted = ext.vmap(lambda a: scaled(a, [a, w])), (x * x, x * w)
    close(f(x), wanted)
    assert calls == [(3,)] * 4

    @ext.batching(scaled)
    def _(batched, size, x, by):
        assert batched == {"x", "by"} and by[1].shape == (size, 3)
        return scaled(x, by)

    close(f(x), wanted)
    assert calls[4:] == [(4, 3)]
    ext.batching(scaled, replace=True)(lambda x: (x[0], x))
    with pytest.raises(errors.ShapeError, match="batch of 4"):
        f(x)
    with pytest.raises(errors.SpecError, match="may only name batched, size, x, by"):
        ext.batching(scaled, replace=True)(lambda axes: None)


def test_each_example_may_have_its_own_quantized_weights():
    x, w = tensor(2, 8).astype(ext.float32), ext.quant.quantize(tensor(2, 3, 8).astype(ext.float32), "int8", block=4)
    close(ext.vmap(ext.nn.linear)(x, w), ext.stack([ext.nn.linear(x[n], w[n]) for n in range(2)]))
    with pytest.raises(errors.Unsupported, match="scale for the whole tensor"):
        ext.vmap(lambda a: ext.quant.quantize(a, "int8", block="tensor"))(x)
