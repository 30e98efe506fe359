"""`has_aux`, `ext.checkpoint`, `ext.tree_map` and `@ext.op`."""

import pickle
import weakref

import numpy as np
import pytest

import ext
from ext import FloatTensor, errors


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("EXT_DEVICE", "ndarray")


@ext.op
def rms(x: FloatTensor, w: FloatTensor) -> FloatTensor:
    return x / ext.sqrt(ext.mean(x * x)) * w


@ext.struct
class Layer:
    w: FloatTensor
    b: FloatTensor | None


def test_aux_comes_back_untracked_and_an_outer_gradient_flows_through_it():
    x = ext.asarray(3.0)
    inner = ext.grad(lambda v: (v * v, {"cube": v * v * v, "name": "a"}), has_aux=True)
    slope, aux = inner(x)
    assert (slope.item(), aux["cube"].item(), aux["cube"].tracked, aux["name"]) == (6, 27, False, "a")
    assert ext.grad(lambda v: inner(v)[1]["cube"])(x).item() == 27
    with pytest.raises(errors.KindMismatch, match="pair"):
        ext.grad(ext.sin, has_aux=True)(x)


def test_an_op_is_one_function():
    x = ext.asarray([3.0, 3.0])
    assert ext.grad(lambda w: ext.sum(rms(x, w)))(x).tolist() == [1, 1]
    assert pickle.loads(pickle.dumps(rms)) is rms
    with pytest.raises(errors.KindMismatch, match="rms: w"):
        rms(x, 1)
    with pytest.raises(errors.SpecError, match="decorates a function"):
        ext.op("cpu")


def test_tree_map_pairs_leaves_by_key_and_names_a_mismatch():
    one = ext.asarray(1.0)
    found = ext.tree_map(
        lambda a, b: a + b, {"p": Layer(one, None), "q": [1, ()]}, {"q": [2, ()], "p": Layer(one, one)}
    )
    assert (found["p"].w.item(), found["p"].b, found["q"]) == (2, None, [3, ()])
    for other in ({"p": [1]}, {"p": 1}, {"r": [1, 2]}):
        with pytest.raises(errors.ShapeError, match="tree_map: at tree"):
            ext.tree_map(max, {"p": [1, 2]}, other)


def test_a_checkpoint_keeps_no_intermediate_and_has_the_same_derivatives():
    made = []

    def loss(wrap, w, x):
        scale = ext.exp(w)

        def block(h, n):
            inner = ext.sin(h[::-1] * scale + w[0])
            made.append(weakref.ref(inner._storage))
            return {"h": inner * inner, "n": n + 1, "same": h}

        for _ in range(2):
            x = wrap(block)(x[:], n=ext.asarray(1))
            x = x["h"] + x["same"]
        assert [each() is None for each in made[-2:]] == [wrap is ext.checkpoint] * 2
        return ext.sum(x)

    def derivatives(wrap):
        first = ext.grad(lambda w, x: loss(wrap, w, x), (0, 1))
        second = ext.grad(lambda w, x: ext.sum(first(w, x)[0] ** 2), (0, 1))
        args = ext.asarray([0.1, 0.2]), ext.asarray([0.3, 0.4])
        return [x.numpy() for x in (*first(*args), *second(*args), *ext.jit(first)(*args))]

    np.testing.assert_allclose(derivatives(ext.checkpoint), derivatives(lambda f: f), rtol=1e-5)


@pytest.mark.parametrize("change", ["argument", "written", "replaced", "tracked"])
def test_a_checkpoint_refuses_to_recompute_from_other_values(change):
    x, state = ext.asarray([1.0]).track(), {"b": ext.asarray([2.0]), "w": ext.asarray([3.0]).track()}
    y, old = ext.checkpoint(lambda v: ext.sin(v + state["b"]) * state["w"])(x), dict(state)
    if change in ("argument", "written"):
        (x.detach() if change == "argument" else state["b"])[...] = 5
    else:
        state |= {"b": old["b"] + 1} if change == "replaced" else {"w": old["w"].track()}
    with pytest.raises(errors.Overwritten, match="checkpoint"):
        ext.gradients(y)


def test_a_checkpoint_refuses_a_write_that_it_would_repeat():
    mean, variance = ext.zeros(2), ext.ones(2)
    step = ext.checkpoint(lambda x: ext.nn.batch_norm(x, mean, variance, training=True))
    with pytest.raises(errors.NoGradient, match="would do so twice"):
        step(ext.ones((3, 2)).track())
