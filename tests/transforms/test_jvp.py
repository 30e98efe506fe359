"""`ext.jvp`: its arguments, writes in place, and the derivatives of users' ops."""

import numpy as np
import pytest

import ext
from ext import FloatTensor, IntTensor, errors


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("EXT_DEVICE", "ndarray")


def vector(*values):
    return ext.asarray(values, ext.float32)


def test_trees_integers_and_aux():
    def f(p, n):
        assert p["a"].tolist() == [1, 2]  # the values can be read, so Python may branch on them
        return (p["a"] * p["b"] * n, n + 1, p["b"]), {"twice": p["a"] * 2}

    a, b, n = vector(1, 2), vector(3, 4), ext.asarray(2)
    result, tangent, aux = ext.jvp(f, ({"a": a, "b": b}, n), ({"a": vector(1, 10), "b": None}, None), has_aux=True)
    assert [x.tolist() for x in result] == [[6, 16], 3, [3, 4]] and aux["twice"].tolist() == [2, 4]
    assert (tangent[0].tolist(), tangent[1], tangent[2].tolist()) == ([6, 80], None, [0, 0])


def test_detach_stops_a_tangent_and_a_zero_direction_hides_an_infinite_slope():
    x = vector(0, 4)
    assert ext.jvp(lambda a: a * a.detach(), (x,), (vector(1, 1),))[1].tolist() == [0, 4]
    assert ext.jvp(ext.sqrt, (x,), (vector(0, 1),))[1].tolist() == [0, 0.25]
    assert ext.grad(lambda w: ext.sum(ext.vmap(lambda a: a * a.detach())(w)))(x).tolist() == [0, 4]


def test_a_primal_and_its_tangent_may_lie_differently_in_memory():
    x, t = ext.reshape(ext.arange(6.0), (2, 3)), ext.reshape(ext.arange(6.0), (3, 2)).T
    for a, b in [(x, t), (t, x), (ext.broadcast_to(x[1], (2, 3)), t), (x[::-1], ext.broadcast_to(t[1], (2, 3)))]:
        found = ext.jvp(lambda v: ext.reshape(v.T, -1)[1::2], (a,), (b,))
        assert [each.tolist() for each in found] == [v.numpy().T.reshape(-1)[1::2].tolist() for v in (a, b)]


def test_a_write_changes_the_callers_tensors_as_it_would_outside_but_never_a_tangent():
    x, t, state = vector(1, 2), vector(1, 1), vector(0, 0)

    def f(a):
        nonlocal state
        a[0] = 5
        state += a * a
        return state * 1

    assert ext.jvp(f, (x,), (t,))[1].tolist() == [0, 4]
    assert (x.tolist(), t.tolist(), state.tolist()) == ([5, 2], [1, 1], [25, 4]) and state.device is x.device


def test_a_write_through_a_detached_alias_has_a_tangent_or_is_refused():
    def alone(a):
        y = (a * a).detach()
        y += a
        return y

    def shared(a):
        y = a * a
        y.detach().__iadd__(a)
        return y

    assert ext.jvp(alone, (vector(3),), (vector(2),))[1].tolist() == [2]
    with pytest.raises(errors.NoGradient, match="shares its memory"):
        ext.jvp(shared, (vector(3),), (vector(2),))


def test_a_scatter_of_values_that_only_the_gradients_around_a_jvp_follow():
    def loss(a, b):
        y = a * 1
        y[[1, 1]] = b
        return ext.sum(y * y * a)

    def pushed(b):
        x = vector(1, 2)
        return ext.sum(ext.jvp(lambda a: ext.grad(loss, (0, 1))(a, b)[1], (x,), (x,))[1])

    assert ext.grad(pushed)(vector(3, 4)).tolist() == [0, 4]


def test_a_users_op_has_its_rule_or_else_its_backward_rule_transposed():
    @ext.op
    def cube(x: FloatTensor, y: FloatTensor) -> tuple[FloatTensor, IntTensor]: ...

    ext.implements(cube, "ndarray")(lambda x, y: (x**3 + y, np.argsort(x)))
    x, t = vector(1, 2), vector(1, 10)

    def pushed():
        return ext.jvp(lambda a: cube(a, x)[0], (x,), (t,))[1].tolist()

    with pytest.raises(errors.NoGradient, match="tangent rule"):
        pushed()
    ext.forward(cube)(lambda x, y: (cube(x, y), 3 * x * x))
    ext.backward(cube)(lambda grad, saved: {"x": grad[0] * saved, "y": grad[0]})
    assert pushed() == [3, 120]
    assert ext.jvp(ext.grad(lambda a: ext.sum(cube(a, x)[0] ** 2)), (x,), (t,))[1].tolist() == [42, 5280]

    @ext.tangent(cube)
    def _(tangents, out):
        assert "y" not in tangents
        return tangents["x"] * out[0] + tangents["y"], None

    assert pushed() == [2, 100]


def test_an_op_with_no_gradient_has_no_tangent():
    @ext.extension
    class Plain:
        @staticmethod
        def twice(x: FloatTensor) -> FloatTensor:
            return x * 2

    x = vector(1)
    with pytest.raises(errors.NoGradient, match="autodiff=True"):
        ext.jvp(Plain.twice, (x,), (x,))
    assert ext.jvp(lambda a: a * Plain.twice(a.detach()), (x,), (x,))[1].tolist() == [2]


@pytest.mark.parametrize(
    ("primals", "tangents", "error"),
    [
        (lambda x: x, lambda x: x, errors.KindMismatch),
        (lambda x: (x,), lambda x: (x, x), errors.ShapeError),
        (lambda x: (x,), lambda x: (x[:1],), errors.ShapeError),
        (lambda x: (x,), lambda x: (1.0,), errors.KindMismatch),
        (lambda x: (2.0,), lambda x: (1.0,), errors.KindMismatch),
        (lambda x: (x,), lambda x: (x * 1j,), errors.DTypeError),
        (lambda x: (x.astype(ext.int32),), lambda x: (x,), errors.KindMismatch),
        (lambda x: (x,), lambda x: (x.to("cpu"),), errors.DeviceMismatch),
    ],
)
def test_bad_input_is_refused(primals, tangents, error):
    with pytest.raises(error, match="jvp"):
        ext.jvp(lambda a: a, primals(vector(1, 2)), tangents(vector(1, 2)))
