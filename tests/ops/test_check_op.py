import numpy as np
import pytest

import ext
from ext import FloatTensor
from ext import lang as kl
from ext.testing import CheckFailed, check_op

DATA = np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4)
HOSTS = ["ndarray", "cpu"]


def square(native=lambda x, scale: x * x * scale, slope=2, shape=lambda x: x.shape):
    @ext.extension(autodiff=True)
    class Ops:
        @staticmethod
        def square(x: FloatTensor, scale: float = 1.0) -> FloatTensor:
            return x * x * scale

    ext.implements(Ops.square, "cpu")(native)
    ext.backward(Ops.square)(lambda grad, x, scale: {"x": slope * grad * x * scale})
    ext.shapes(Ops.square)(lambda x, scale: ext.Like(shape(x), x.dtype))
    return Ops.square


def test_a_right_op_passes_on_every_device():
    assert set(check_op(square(), DATA, scale=3.0)) == set(ext.devices())
    assert check_op(square(), ext.asarray(DATA), reference=np.square, devices=["cpu"]) == [ext.device("cpu")]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"native": lambda x, scale: x * x + 1e-3}, "on cpu:0: result differs"),
        ({"native": lambda x, scale: (x * x).astype(np.float64)}, "is float64, and should be float32"),
        ({"slope": 2.01}, "finite differences"),
        ({"shape": lambda x: x.shape[::-1]}, "meta predicts"),
    ],
)
def test_a_planted_fault_is_found(fault, message):
    with pytest.raises(CheckFailed, match=message):
        check_op(square(**fault), DATA, devices=HOSTS)


def test_what_an_op_writes_is_checked_too():
    @ext.extension("cpu")
    class Ops:
        @staticmethod
        def double(x: ext.Mut[FloatTensor]) -> None:
            x *= 2

    assert check_op(Ops.double, DATA, devices=HOSTS) == [ext.device("cpu")]
    ext.implements(Ops.double, "cpu")(lambda x: x.fill(0))
    with pytest.raises(CheckFailed, match="after the call"):
        check_op(Ops.double, DATA, devices=HOSTS)
    with pytest.raises(CheckFailed, match="nothing was checked"):
        check_op(Ops.double, DATA, devices=["ndarray"])


def test_a_forward_rule_must_agree_with_the_op():
    op = square()
    ext.forward(op)(lambda x, scale: (x * x * scale + 5, None))
    with pytest.raises(CheckFailed, match="tracked, through its forward rule"):
        check_op(op, DATA, devices=["ndarray"])


def test_a_rule_is_checked_in_the_dtype_that_it_was_given():
    @ext.extension(autodiff=True)
    class Ops:
        @staticmethod
        def square(x: FloatTensor) -> FloatTensor:
            return x * x

    ext.backward(Ops.square)(lambda grad, x: {"x": grad * x * (3 if x.dtype is ext.float32 else 2)})
    with pytest.raises(CheckFailed, match="differs between float32 and float64"):
        check_op(Ops.square, DATA, devices=["ndarray"])


def copier(body, declines=False):
    kernel = kl.kernel(f"def copy(x: kl.In, out: kl.Out):\n    i = kl.global_id()\n    {body}")

    @ext.extension
    class Ops:
        @staticmethod
        def copy(x: FloatTensor) -> FloatTensor:
            return x + 0

    @ext.implements(Ops.copy, ext.KERNELS)
    def _(x):
        if declines:
            return NotImplemented
        out = ext.empty_like(x)
        kernel.launch(x, out, groups=1, group=3)
        return out

    return Ops.copy


def test_the_route_is_told_and_a_kernel_that_never_ran_is_named(capsys):
    assert check_op(copier("out[i] = x[i]"), DATA[0, :3], devices=["cpu"]).routes == {ext.device("cpu"): "kernel"}
    with pytest.warns(UserWarning, match="kernel implementation declined every call"):
        check_op(copier("out[i] = x[i]", declines=True), DATA[0, :3], devices=["cpu"])
    assert "kernel declined, then default" in capsys.readouterr().out


def test_the_padding_of_a_derived_kernel_is_not_blamed_on_the_user():
    @kl.block
    def kernel(x: kl.In, out: kl.Out):
        for m, n in kl.grid(kl.tiles(x.shape[0]), kl.tiles(x.shape[0])):
            acc = kl.zeros((m, n))
            for k in kl.tiles(x.shape[1]):
                acc += x[m, k] @ x[n, k].T
            out[m, n] = kl.tanh(acc)

    @ext.op
    def gram(x: ext.FloatTensor) -> ext.FloatTensor: ...

    @ext.implements(gram, ext.KERNELS)
    def _(x):
        kernel.launch(x, out := ext.empty((len(x), len(x)), x.dtype, device=x.device))
        return out

    x = np.random.default_rng(0).normal(0, 0.1, (21, 70))
    assert check_op(gram, x, reference=lambda x: np.tanh(x @ x.T), devices=["cpu"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[i] = x[i] + x[i + 100]", r"(?s)index \(100,\) is outside.*x\[i \+ 100\]"),
        ("s = kl.shared(3, x.dtype); s[2 - i] = x[2 - i]; out[i] = s[i]", "a data race"),
        ("out[i] = x[i]; assert i < 2", "an assertion failed in thread 2"),
        ("if i: out[i] = x[i]", "result differs in 1 of 3"),
    ],
)
def test_a_faulty_kernel_fails_even_where_its_values_might_be_right(body, message, device):
    with pytest.raises(CheckFailed, match=message):
        check_op(copier(body), DATA[0, :3], devices=[device])
