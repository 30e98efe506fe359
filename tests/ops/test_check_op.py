import numpy as np
import pytest

import ext
from ext import FloatTensor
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
