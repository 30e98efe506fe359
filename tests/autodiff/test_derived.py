"""The gradients that `kl.elementwise` derives."""

import random

import numpy as np
import pytest

import ext
from ext import lang as kl
from ext.compiler import opcodes
from ext.errors import NoGradient
from ext.testing import check_gradients


def doubles(values, device):
    return ext.asarray(values, dtype=ext.float64, device=device)


def slopes(op, x):
    return ext.grad(lambda v: ext.sum(op(v)))(x).numpy().tolist()


@pytest.mark.parametrize("name", sorted(opcodes.MATHS_UNARY | {"sqrt", "abs", "floor"}))
def test_each_unary_function_has_first_and_second_derivatives(name):
    op = kl.elementwise(f"def f(x): return kl.{name}(x)")
    x = doubles([1.3, 2.6] if name == "acosh" else [0.2, 0.7], "ndarray")
    check_gradients(op, x)
    check_gradients(ext.grad(lambda v: ext.sum(op(v) * v)), x)


@pytest.mark.parametrize(
    "formula",
    [
        "x / y",
        "kl.exp(x) / (kl.exp2(y) - 3 * kl.exp(x * y)) + kl.log(-kl.exp(x) * -kl.exp(y) + kl.exp(x))",
        "x % y",
        "x // y",
        "x ** y",
        "kl.fmod(x, y)",
        "kl.atan2(x, y)",
        "kl.hypot(x, y)",
        "min(x, y)",
        "kl.copysign(x, -y)",
        "kl.fma(x, y, x)",
        "max(kl.vector(x, y) ** 2) + sum(kl.vector(x, 1.0))",
    ],
)
def test_each_binary_function_has_derivatives(formula):
    check_gradients(
        kl.elementwise(f"def f(x, y): return {formula}"), doubles([0.4, 2.7], "ndarray"), doubles([1.1, 0.6], "ndarray")
    )


def random_function(seed):
    rng = random.Random(seed)

    def smooth(depth):
        if not depth:
            return rng.choice(["a", "b", "x", "y", "0.7"])
        u, v = smooth(depth - 1), smooth(rng.randrange(depth))
        return rng.choice(
            [
                f"({u} + {v})",
                f"({u} * {v} * 0.5)",
                f"({u} / (2 + kl.cos({v})))",
                f"kl.tanh({u} - {v})",
                f"({u} if x > y else {v})",
            ]
        )

    def block(depth, pad, in_loop):
        for _ in range(rng.randint(1, 3)):
            kind = rng.choice(["set", "set", "jump", *(["if", "for", "while"] if depth else [])])
            if kind == "set":
                yield f"{pad}{rng.choice('ab')} = kl.sin({smooth(2)})"
            elif kind == "jump":
                jump = rng.choice(["break", "continue"]) if in_loop else f"return {smooth(1)}"
                yield f"{pad}if {rng.choice('ab')} > {rng.uniform(-1, 1):.3f}: {jump}"
            else:
                heads = {
                    "if": ["if a < b + 0.123:"],
                    "for": ["for _ in range(n):"],
                    "while": [f"k{depth} = x", f"while k{depth} < 1.5:", f"    k{depth} += 0.8"],
                }
                yield from (pad + line for line in heads[kind])
                yield from block(depth - 1, pad + "    ", in_loop or kind != "if")

    return "\n".join(
        [
            "def f(x, y, n):",
            "    a, b = x, 1",
            *block(2, "    ", False),
            *block(2, "    ", False),
            "    return a * b + a",
        ]
    )


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(20)])
def test_random_functions_with_branches_and_loops_match_finite_differences(seed, device):
    op, (x, y) = kl.elementwise(random_function(seed)), np.random.default_rng(seed).standard_normal((2, 24))
    check_gradients(lambda a, b: op(a, b, 3), doubles(x, device), doubles(y, device), directions=1)


def test_a_gradient_passes_through_a_local_array_and_a_helper(device):
    @kl.elementwise
    def square(x):
        return x * x

    @kl.elementwise
    def horner(x, n, *, flipped: kl.Const[bool] = False):
        powers = kl.local(4, x.dtype)
        for k in range(n):
            powers[k] = square(powers[k - 1]) + x
        return -powers[n - 1] if flipped else powers[n - 1]

    check_gradients(lambda v: horner(v, 3, flipped=True), doubles([0.3, -0.5], device))
    assert horner(doubles(1, device), 3).item() == 5


@pytest.mark.parametrize(
    ("formula", "at", "expected"),
    [
        ("kl.sqrt(x) if x > 0 else 0.0", [-1, 4], [0, 0.25]),
        ("kl.sqrt(max(x, 0.0))", [-1, 4], [0, 0.25]),
        ("kl.where(x > 0, kl.log(x), x)", [0, 2], [1, 0.5]),
        ("x / (1 + kl.exp(-x))", [-1000, -100, 1000], [0, 0, 1]),
        ("1 / (1 + kl.exp(-x))", [-1000, -88, 1000], [0, 0, 0]),
        ("x / (1 + kl.exp(-1.702 * x))", [-53, -52, -51.9], [0, 0, 0]),
        ("kl.log(1 + kl.exp(10 * x))", [8.7, 8.8, 20], [10, 10, 10]),
        ("kl.log1p(2 * kl.exp(10 * x))", [8.7, -20], [10, 0]),
        ("kl.cast(kl.cast(x * 1000, ext.float8_e4m3fn), ext.float32) / 1000", [0.1], [1]),
        ("x ** 2.0", [0, -3], [0, -6]),
        ("kl.tanh(x)", [-1000, 44], [0, 0]),
    ],
)
def test_what_does_not_reach_the_result_gives_no_nan(formula, at, expected, device):
    x = ext.asarray(at, dtype=ext.float32, device=device)
    assert slopes(kl.elementwise(f"def f(x): return {formula}"), x) == pytest.approx(expected, abs=1e-30)


def test_parameters_may_have_the_names_that_rules_reserve():
    op = kl.elementwise("def f(grad, out, needs): return grad * out * needs")
    assert slopes(lambda x: op(x, x, 2.0), ext.asarray([3.0])) == [12]


def test_a_bit_cast_has_no_derivative_until_a_rule_gives_one():
    op = kl.elementwise("def f(x): return kl.bitcast(kl.bitcast(x, ext.int32) + (1 << 23), ext.float32)")
    x = ext.asarray([3.0])
    assert op(x).item() == 6
    with pytest.raises(NoGradient, match="bit cast"):
        slopes(op, x)
    ext.backward(op)(lambda grad: {"x": 2 * grad})
    assert slopes(op, x) == [2]


def test_a_captured_value_that_changes_between_the_passes_is_refused(device):
    scale = 2.0
    op = kl.elementwise(lambda x: x * scale)
    x = doubles([1], device).track()
    y = op(x)
    scale = 5.0
    with pytest.raises(NoGradient, match="has changed"):
        ext.gradients(y)
    assert ext.gradients(op(x))[x].item() == 5


def test_complex_powers_and_roots_are_right_at_zero_and_on_the_cut(device):
    z = ext.asarray([0j, -2], device=device)
    assert [(z**n).numpy().tolist() for n in (0, 2)] == [[1, 1], [0, 4]]
    assert ext.isinf(z**-1.5).numpy().tolist() == [True, False]
    assert slopes(lambda v: ext.real(v**1), z) == [1, 1]
    assert slopes(lambda v: ext.real(ext.sqrt(v)), ext.asarray([-4 + 0j], device=device)) == [0.25j]
    np.testing.assert_allclose((ext.asarray([1 + 0.01j], device=device) ** -200).numpy(), (1 + 0.01j) ** -200, 1e-4)
