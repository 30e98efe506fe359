"""The portable maths library, against references of higher precision."""

from __future__ import annotations

import functools

import mpmath
import numpy as np
import pytest

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.build import apply, const, emit, into
from ext.compiler.evaluate import FUNCTIONS, evaluate
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.passes import Lowering, lower
from ext.compiler.passes.numbers import lower_maths
from ext.compiler.properties import Properties
from ext.compiler.rewrite import rewrite
from ext.compiler.verify import verify

OPS = sorted(opcodes.MATHS_UNARY | opcodes.MATHS_BINARY)
ULPS = {
    **dict.fromkeys(OPS, 4),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos"), 2),
    "fmod": 0,
}
COUNT = 4096

every_op = pytest.mark.parametrize("op", OPS)
every_dtype = pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)


def kernel_of(op, dtype, width=16, exponent=None):
    """A kernel that applies `op` to the rows of its inputs; a constant `exponent` replaces the second."""
    inputs = 1 + (op in opcodes.MATHS_BINARY and exponent is None)
    buffers = tuple(Node("buffer", dtype, attr=access) for access in ["read"] * inputs + ["write"])
    rows = Node("scalar", dtypes.int32, attr=1)
    zero, one, columns = (const(value, dtypes.int32) for value in (0, 1, width))
    *sources, target = (Node("view", dtype, 1, (b, zero, rows, columns, columns, one), False) for b in buffers)
    with into([]) as body:
        row = emit("thread_id", dtype=dtypes.int32, attr=0)
        args = [emit("load", view, row, zero, dtype=dtype, width=width, attr=False) for view in sources]
        emit("store", target, apply(op, *args, *([] if exponent is None else [exponent])), row, zero)
    return Kernel(op, buffers, (rows,), (rows,), None, dtypes.int32, body)


@functools.cache
def expanded(op, dtype, exponent=None):
    return lower_maths(kernel_of(op, dtype, exponent=exponent), Lowering())


def run(kernel, *inputs):
    """Execute a kernel as one vector that holds every input."""
    values, pending, outputs = {}, list(inputs), []

    def block(nodes):
        for node in nodes:
            args = [np.asarray(a.attr, a.dtype.dtype) if a.op == "const" else values.get(a) for a in node.args]
            if node.op == "break" or (node.op == "if" and block(node.blocks[0 if args[0] else 1])):
                return True
            if node.op == "loop":
                while not block(node.blocks[0]):
                    pass
            elif node.op == "load":
                values[node] = pending.pop(0)
            elif node.op == "store":
                outputs.append(args[1])
            elif node.op == "set":
                values[node.args[0]] = args[1]
            elif node.op in ("get", "splat"):
                values[node] = args[0]
            elif node.op == "reduce":
                values[node] = FUNCTIONS[node.attr].reduce(args[0])
            elif node.op in opcodes.LANEWISE:
                values[node] = evaluate(node, args)
        return False

    with np.errstate(all="ignore"):
        block(kernel.body)
    return outputs[0]


def reference(op, *inputs):
    """The result with at least 11 more bits than the inputs have."""
    wide = np.float64 if inputs[0].dtype == np.float32 else np.longdouble
    if np.finfo(wide).nmant < np.finfo(inputs[0].dtype).nmant + 11:
        pytest.skip("long double is no wider than float64 here")
    with np.errstate(all="ignore"):
        if op == "erf" and wide is np.longdouble:
            (x,) = inputs
            result = np.where(abs(x) < 1, x * (2 / np.sqrt(4 * np.arctan(wide(1)))), np.sign(x))
            middle = (abs(x) > 1e-10) & (abs(x) < 7)
            with mpmath.workdps(22):
                result[middle] = [wide(str(mpmath.erf(value))) for value in x[middle].tolist()]
            return result
        return FUNCTIONS[op](*(x.astype(wide) for x in inputs))


def ulps(actual, exact):
    """The error in units of the last place; infinite for a wrong NaN or a wrong sign."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        overflow = np.ldexp(exact.dtype.type(1), info.maxexp)
        got, wanted = (np.clip(x.astype(exact.dtype), -overflow, overflow) for x in (actual, exact))
        exponent = np.frexp(np.clip(abs(wanted), info.tiny, info.max))[1]
        error = np.ldexp(abs(got - wanted), info.nmant + 1 - exponent)
    error = np.where(np.isnan(error) | (np.signbit(actual) != np.signbit(exact)), np.inf, error)
    return np.where(np.isnan(actual) & np.isnan(exact), 0, error)


def assert_within(bound, op, kernel, *inputs):
    error = ulps(run(kernel, *inputs), reference(op, *inputs))
    worst = error.argmax()
    assert error[worst] <= bound, f"{op}{tuple(x[worst] for x in inputs)} is off by {error[worst]} ulp"


def samples(op, dtype, seed=0, count=COUNT):
    """Random bit patterns, and denser samples wherever a function changes formula, cancels or overflows."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype.dtype)
    span = float(-np.log(info.smallest_subnormal)) + 2

    def uniform(bound):
        return rng.uniform(-bound, bound, count)

    def scattered(low, high):
        return np.copysign(2 ** rng.uniform(low, high, count), uniform(1))

    def operand():
        patterns = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype.dtype)
        parts = [patterns, scattered(-30, 30), np.sign(uniform(1)) + scattered(-info.nmant, 0)]
        parts += [uniform(bound) for bound in (0.5, 1, 2, 7, 25, span, 1.5 * span, 4 * float(info.tiny))]
        parts += [np.round(scattered(0, 30)) * (np.pi / 2), scattered(info.minexp - info.nmant, info.minexp)]
        return np.concatenate([part.astype(dtype.dtype) for part in parts])

    with np.errstate(all="ignore"):
        x = operand()
        if op in opcodes.MATHS_UNARY:
            return (x,)
        related = rng.uniform(-span, span, x.size) / np.log(abs(x)) if op == "pow" else x * rng.normal(size=x.size)
        y = np.concatenate([operand(), rng.permutation(operand()), related, np.round(related)])
        return np.tile(x, 4), y.astype(dtype.dtype)


def special_values(dtype):
    info = np.finfo(dtype.dtype)
    values = [
        0,
        info.smallest_subnormal,
        info.tiny,
        info.eps,
        0.5,
        1 - info.epsneg,
        1,
        1 + info.eps,
        2,
        2.5,
        3,
    ]
    values += [1000, 2 / info.eps - 1, 2 / info.eps, 2.0**60, info.max, np.log(info.max), np.inf, np.nan]
    values = np.array(values, dtype.dtype)
    return np.concatenate([values, -values])


@every_dtype
@every_op
def test_a_function_keeps_its_error_bound_over_the_whole_range(op, dtype):
    assert_within(ULPS[op], op, expanded(op, dtype), *samples(op, dtype))


@every_dtype
@every_op
def test_special_values_follow_annex_f(op, dtype):
    grid = np.meshgrid(*[special_values(dtype)] * (1 + (op in opcodes.MATHS_BINARY)))
    inputs = [axis.ravel() for axis in grid]
    assert_within(ULPS[op], op, expanded(op, dtype), *inputs)
    exact = reference(op, *inputs)
    fixed = np.isin(abs(exact), [0, 1, np.inf])
    np.testing.assert_array_equal(run(expanded(op, dtype), *inputs)[fixed], exact[fixed])


@pytest.mark.parametrize("op", ["sin", "cos", "tan"])
@every_dtype
def test_angles_next_to_a_multiple_of_half_pi_keep_their_accuracy(op, dtype):
    # For each exponent, the best rational approximation to 2^e / (pi/2) gives the worst mantissa.
    info, angles = np.finfo(dtype.dtype), []
    with mpmath.workprec(1400):
        for exponent in range(-info.nmant, info.maxexp - info.nmant):
            rest, previous, mantissa = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent)), 0, 1
            while (following := int(1 / rest) * mantissa + previous) < 2 << info.nmant:
                rest, previous, mantissa = mpmath.frac(1 / rest), mantissa, following
            angles.append(mantissa * 2.0**exponent)
    assert_within(ULPS[op], op, expanded(op, dtype), np.array(angles, dtype.dtype))


@every_dtype
def test_a_result_that_is_a_whole_power_or_its_exponent_is_exact(dtype):
    info = np.finfo(dtype.dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    n, powers = exponents.astype(dtype.dtype), np.ldexp(dtype.dtype.type(1), exponents)
    np.testing.assert_array_equal(run(expanded("exp2", dtype), n), powers)
    np.testing.assert_array_equal(run(expanded("log2", dtype), powers), n)
    np.testing.assert_array_equal(run(expanded("pow", dtype), np.full_like(n, 2), n), powers)
    np.testing.assert_array_equal(run(expanded("log10", dtype), (10 ** np.arange(11)).astype(n.dtype)), range(11))
    cases = [(x, y, x**y) for x in range(-4000, 4000) for y in range(34) if abs(x**y) < 2 << info.nmant]
    x, y, expected = np.array(cases, dtype.dtype).T
    np.testing.assert_array_equal(run(expanded("pow", dtype), x, y), expected)


@every_dtype
@pytest.mark.parametrize("exponent", [-32, -7, -2, -1, -0.5, 0.5, 1, 1.5, 2, 3, 4, 5, 12, 31, 33])
def test_a_constant_exponent_obeys_the_rules_of_pow(exponent, dtype):
    x = np.concatenate([*samples("exp", dtype), special_values(dtype)])
    exact = reference("pow", x, np.full_like(x, exponent))
    assert ulps(run(expanded("pow", dtype, exponent), x), exact).max() <= ULPS["pow"]


@every_dtype
@pytest.mark.parametrize("op", ["tanh", "erf", "sin"])
def test_a_bounded_odd_function_is_exactly_odd_and_never_exceeds_one(op, dtype):
    x = np.linspace(0, 25, 100_000, dtype=dtype.dtype)
    result = run(expanded(op, dtype), x)
    np.testing.assert_array_equal(run(expanded(op, dtype), -x), -result)
    assert abs(result).max() <= 1


@every_dtype
@every_op
def test_contracting_products_into_sums_keeps_the_error_bound(op, dtype):
    def contract(old, args):
        if old.op not in ("add", "sub") or not old.dtype.is_float:
            return None
        a, b = args
        if a.op == "mul":
            return apply("fma", *a.args, b if old.op == "add" else -b)
        if b.op == "mul":
            return apply("fma", b.args[0] if old.op == "add" else -b.args[0], b.args[1], a)
        return None

    assert_within(ULPS[op], op, rewrite(expanded(op, dtype), contract), *samples(op, dtype, 1, COUNT // 4))


@every_dtype
@every_op
def test_splitting_every_fma_costs_little_accuracy(op, dtype):
    kernel = rewrite(expanded(op, dtype), lambda old, a: a[0] * a[1] + a[2] if old.op == "fma" else None)
    # Without exact products, pow's error grows with |y ln x|.
    bound = {"pow": 3 * np.finfo(dtype.dtype).maxexp, "fmod": 0}.get(op, 5)
    inputs = samples(op, dtype, 2, COUNT // 4)
    if op in ("sin", "cos", "tan"):
        # Next to a multiple of pi/2, only the absolute error of the reduced angle stays small.
        (x,) = inputs
        inputs = (x[(abs(x) < 1) | (abs(reference("sin", x) * reference("cos", x)) > 0.01)],)
    assert_within(bound, op, kernel, *inputs)


@every_dtype
@every_op
@pytest.mark.parametrize("width", [1, 16])
def test_an_expansion_is_valid_ir_without_wider_types(op, dtype, width):
    kernel = kernel_of(op, dtype, width)
    verify(lower_maths(kernel, Lowering()))
    lowered = lower(kernel, Properties(), Lowering(vectors=width > 1))
    assert all(node.dtype.bits <= dtype.bits for node in walk(lowered.body))


@pytest.mark.parametrize(("op", "budget"), [("exp", 19), ("tanh", 21)])
def test_the_hot_functions_stay_short_and_free_of_branches(op, budget):
    ops = [node.op for node in walk(expanded(op, dtypes.float32).body)]
    assert "if" not in ops
    assert sum(name in opcodes.LANEWISE and name != "bitcast" for name in ops) <= budget
