"""The symbolic shapes of `to_torch` ops, which come from the ops' own shape code."""

import math

import pytest

import ext
from ext import nn

torch = pytest.importorskip("torch")
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.fx.experimental.symbolic_shapes import ShapeEnv  # noqa: E402

from ext.interop.torch_shapes import result_shapes  # noqa: E402

FUNCTIONS = {
    "a triangle": lambda x: ext.Like((x.shape[0] * (x.shape[0] + 1) // 2,), x.dtype),
    "blocks": lambda x: ext.Like((math.ceil(x.shape[0] / 4), x.shape[1] % 5 + 1), x.dtype),
    "a product": lambda x: nn.softmax(x @ x.T) @ ext.exp(x),
    "a reduction": lambda x: x.sum(axis=1, keepdims=True) * x.max(axis=0),
    "slices": lambda x: x[1:-1:2, : x.shape[1] // 2][::-1],
    "joined": lambda x: ext.concat([x, x[1:]]).reshape(-1),
    "a stack": lambda x: ext.stack([x, x], axis=1).transpose(2, 0, 1),
    "rows": lambda x: x[ext.argmax(x, axis=0)],
    "a convolution": lambda x: nn.conv2d(x[None, None], ext.ones((2, 1, 3, 3), device=x.device), stride=2, padding=1),
}


def on_meta(function):
    return lambda sizes: [function(ext.empty(sizes[0], device="meta"))]


def symbolic(function):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.empty(9, 14), static_shapes=False)
    ((shape, _),) = result_shapes([list(x.shape)], on_meta(function))
    return x.shape, shape, mode.shape_env


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_holds_at_other_sizes(name):
    given, shape, _ = symbolic(FUNCTIONS[name])
    for sizes in ([30, 17], [101, 4]):
        values = {size.node.expr: n for size, n in zip(given, sizes)}
        found = tuple(n if type(n) is int else int(n.node.expr.xreplace(values)) for n in shape)
        assert found == on_meta(FUNCTIONS[name])([sizes])[0].shape


def test_what_a_rule_compares_becomes_a_guard():
    given, shape, environment = symbolic(lambda x: ext.Like((min(x.shape[0], 10**6),), x.dtype))
    assert shape[0].node.expr == given[0].node.expr and "1000000" in str(environment.guards[0].expr)
