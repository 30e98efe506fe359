import math
import subprocess
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from support import python, run

import ext
from ext import lang as kl
from ext.errors import CompileError, DeviceMismatch, InvalidArgument, KindMismatch, SpecError
from ext.testing.random_kernels import COLUMNS, RESULTS, ROWS, random_kernel


@pytest.mark.parametrize("seed", range(60))
def test_a_random_kernel_computes_what_python_computes(seed):
    text, at = random_kernel(seed, plain_python=True), [0, 0]
    stand_in = SimpleNamespace(
        In=None, InOut=None, global_id=at.__getitem__, local=lambda n, dtype: [0] * n, unroll=range
    )
    scope = {"kl": stand_in, "ext": ext}
    exec(text, scope)
    a, b = np.random.default_rng(seed).integers(-99, 100, (2, ROWS, COLUMNS))
    expected = np.full((ROWS, COLUMNS, RESULTS), 7)
    for at[:] in np.ndindex(ROWS, COLUMNS):
        scope["generated"](a.astype(object), b.astype(object), expected, seed % 4 + 1)
    for device in ("ndarray", "cpu")[: 1 + (seed < 15)]:
        out = ext.full(expected.shape, 7, dtype=ext.int32, device=device)
        inputs = (ext.asarray(each, dtype=ext.int32, device=device) for each in (a, b))
        kl.kernel(text).launch(*inputs, out, seed % 4 + 1, threads=(ROWS, COLUMNS))
        np.testing.assert_array_equal(out.numpy(), expected, text)


def launch(body, device="ndarray", **size):
    lines = "".join(f"    {line}\n" for line in ["i = kl.global_id()", *body.split("\n")])
    out = ext.zeros(4, device=device)
    kernel = kl.kernel(f"def k(x: kl.In, out: kl.InOut, n: int):\n{lines}")
    kernel.launch(ext.arange(4.0, device=device), out, 3, **size or {"threads": 4})
    return out.numpy().tolist()


def plain_helper(x):
    return x


@kl.func
def forever(n):
    return forever(n + 1)


class Pair(NamedTuple):
    a: float
    b: float

    @property
    def larger(self):
        return self.a if self.a > self.b else self.b


TABLE = np.arange(4).reshape(2, 2)
CAPTURED = ext.ones(1, device="ndarray")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("print(x)", "print its elements"),
        ("print(f'{x[i]:d}')", "cannot format a run-time float32"),
        ("input(i)", "input cannot be called"),
        ("try: pass  # here\nfinally: pass", "try is not supported"),
        ("with x: pass", "with is not supported"),
        ("import os", r"\(Import\) is not supported"),
        ("y = {1: 2}", "a dict is not supported"),
        ("out[i] = missing", "'missing' is not defined"),
        ("out[i] = plain_helper(1)", "decorate it with @kl.func"),
        ("out[i] = CAPTURED[0]", "cannot capture a tensor"),
        ("out[i] = kl.nothing(1)", "has no attribute 'nothing'"),
        ("out[i] = kl.exp(1, 2)", "cannot call exp"),
        ("x[i] = 1", "kl.In parameter cannot be written"),
        ("out[i, i] = 1", "1-D array needs 1 indices, got 2"),
        ("out[i / 2] = 1", "index must be an integer"),
        ("out[i] = x[i : i + 2]", "kl.load"),
        ("out[i] = x + 1", "index it first"),
        ("out[i] = x[i] & 1", "needs integers"),
        ("out[i] = 1j", "would drop a part"),
        ("if i: y = 1\nout[i] = y  # here", "'y' may not have been assigned"),
        ("y = (1, 2) if i else 3", "depending on run-time control flow"),
        ("for v in x: pass", "cannot iterate"),
        ("for k in range(x[i]): pass", "range needs integers"),
        ("for k in kl.unroll(n): pass", "known at compile time"),
        ("for k in kl.unroll(10**9): pass", "more than 4096"),
        ("y = [1, 2]; y[0] = 3", "kl.local"),
        ("y = kl.local(n, ext.float32)", "known at compile time"),
        ("y = kl.cast(i, 'real')", "not a dtype"),
        ("y = kl.bitcast(i, ext.float64)", "one size"),
        ("y = kl.vector(1, 2) + kl.vector(1, 2, 3, 4)", "widths 2 and 4"),
        ("if kl.vector(i, i): pass", "kl.where"),
        ("y = kl.cast(i, ext.uint64) + (i - 1)", "no integer dtype holds both"),
        ("assert x.ndim == 2, 'a matrix'", "assertion failed: a matrix"),
        ("kl.barrier()", "needs groups"),
        ("y = kl.global_id(1)", "outside this launch"),
        ("y = [(z := k) for k in range(2)]", "inside a comprehension"),
        ("y = forever(0)", "nest more than 32 deep"),
    ],
)
def test_what_is_not_supported_shows_the_users_line(body, message):
    with pytest.raises(CompileError, match=message) as caught:
        launch(body)
    assert next((line for line in body.split("\n") if "# here" in line), body) in str(caught.value)


@pytest.mark.parametrize(
    "body",
    [
        "if i < 2: kl.barrier()",
        "if x[i] > 0: return\nkl.barrier()",
        "for k in range(i): kl.barrier()",
        "for k in range(n):\n    kl.barrier()\n    if k == i: break",
        "for k in range(n):\n    if k == i: continue\n    kl.barrier()",
        "c = 0\nif i: c = 1\nif c: kl.barrier()",
        "c = 0\nfor k in range(n):\n    if c: kl.barrier()\n    c = i",
        "if kl.atomic_add(out, 0, 1) > 0: kl.barrier()",
        "if kl.subgroup_id(): kl.barrier()",
        "if i: out[i] = kl.group_sum(1)",
        "if kl.subgroup_lane(): out[i] = kl.subgroup_sum(1)",
    ],
)
def test_cooperation_under_thread_dependent_control_flow_is_refused(body, device):
    with pytest.raises(CompileError, match="control flow"):
        launch(body, device, groups=1, group=4)


@pytest.mark.parametrize(
    "body",
    [
        "if n > 1 and x[0] == 0 and kl.group_id() == 0: kl.barrier()",
        "for k in range(i): pass\nkl.barrier()",
        "for k in range(n):\n    if i: out[i] = 0\n    kl.barrier()\n    if kl.group_max(i) == 3: break",
    ],
)
def test_a_barrier_under_uniform_control_flow_is_allowed(body, device):
    assert launch(f"{body}\nout[i] = 1", device, groups=1, group=4) == [1] * 4


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("out[i] = -5.0 % 3.0 + 7 // 0 + (1 << -1) + 2 ** -1", [1.5] * 4),
        ("out[i] = 1 / 0 if i else math.nan > 0", [0] + [math.inf] * 3),
        ("out[i] = x[i - 1] + x[-1] + x[4]", [0, 0, 1, 2]),
        ("for k in reversed(range(0, kl.cast(i * 3, ext.uint8), 2)): out[i] = out[i] * 10 + k", [0, 20, 420, 86420]),
        ("y = x[i] * 2e9 + 0.5\nout[i] = y - math.floor(y)", [0.5, 0, 0, 0]),
        ("out[i] = kl.cast(int(x[i] * 2.0**40), ext.int64) >> 40", [0, 1, 2, 3]),
        ("out[i] = TABLE[i][1] + TABLE[1, i] * TABLE.shape[0]", [5, 9, 0, 0]),
        ("out[i] = Pair(x[i], 2).larger + (i in range(1, n))", [2, 3, 3, 3]),
        ("out[i] = (kl.cast(i - 1, ext.uint64) > i - 2) + math.log(x[2] * 4, 2) // 1.4", [3] * 4),
        ("best = -1\nfor k in range(i): best = kl.cast(k, ext.uint32)\nout[i] = best", [-1, 0, 1, 2]),
        ("out[i] = sum(k for k in range(3) if k < 2 if (0, 1)[k]) + (np.finfo(x.dtype).max > 1e38)", [2] * 4),
        ("out[i] = (i > 0) + (i > 1)", [0, 1, 2, 2]),
        ("out[i] = kl.cast(255, ext.uint8) + 300 + (kl.cast(i, ext.uint32) > -1)", [556] * 4),
        ("out[i] = (y := x[i] * 2) + y", [0, 4, 8, 12]),
        ("v = 1\nfor k in range(n): v = kl.vector(1.0, 2.0) * v\nout[i] = v[1]", [8] * 4),
        ("v = (1, 2)\nfor k in range(n):\n    v = k\n    out[i] += v", [3] * 4),
        ("for k in range(2**31 - 3, 2**31 - 1, 1000): out[i] += 1", [1] * 4),
        ("for k in range(n, 0, n - 3): out[i] += 1", [0] * 4),
        ("while True:\n    y = i\n    if out[i] >= y: break\n    out[i] += 1\nout[i] += y", [0, 2, 4, 6]),
        ("out[i] = np.sqrt(4) * np.float32(2) + np.exp(0)", [5] * 4),
    ],
)
def test_corners_of_the_language(body, expected, device):
    assert launch(body, device) == expected


def test_a_long_kernel_compiles():
    assert launch("y = x[i]\n" + "if y > 1: y -= 2\ny += 1\n" * 1500 + "out[i] = y" + " + 1" * 800) == [
        802,
        801,
        802,
        801,
    ]


def test_runaway_unrolling_is_refused():
    with pytest.raises(CompileError, match="exceeds 500000 steps"):
        launch("for a in kl.unroll(4000):\n    for b in kl.unroll(4000): y = a + b + a + b")


def test_an_error_in_a_helper_shows_the_call_too():
    @kl.func
    def helper(x):
        return x[0, 0]

    @kl.kernel
    def caller(out: kl.InOut):
        out[0] = helper(out)

    with pytest.raises(CompileError, match=r"(?s)test_frontend.py.*helper\(out\).*return x\[0, 0\]"):
        caller.launch(ext.zeros(1), threads=1)


@kl.kernel
def scale(x: kl.In, out: kl.Out, by: int = 2):
    out[kl.global_id()] = x[kl.global_id()] * by


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: scale.launch(x, x), InvalidArgument, "either threads="),
        (lambda x: scale.launch(x, x, groups=1), InvalidArgument, "both groups= and group="),
        (lambda x: scale.launch(x, x, threads=-1), InvalidArgument, "at least 0"),
        (lambda x: scale.launch(x, x, threads=2.5), InvalidArgument, "integer"),
        (lambda x: scale.launch(x, threads=1), InvalidArgument, "missing.*out"),
        (lambda x: scale.launch(np.ones(1), x, threads=1), KindMismatch, "x must be a tensor, got ndarray"),
        (lambda x: scale.launch(x, x, 1.5, threads=1), KindMismatch, "by must be int, got float"),
        (lambda x: scale.launch(x, x, 1 << 70, threads=1), InvalidArgument, "does not fit"),
        (lambda x: scale.launch(x, ext.broadcast_to(x, 2), threads=1), InvalidArgument, "out is a broadcast view"),
        (lambda x: scale.launch(x, ext.ones(1, device="ndarray"), threads=1), DeviceMismatch, "x is on cpu:0 and out"),
        (lambda x: scale(x, x), InvalidArgument, r"scale\.launch"),
        (lambda x: kl.kernel("def k(x): pass"), SpecError, "needs one of kl.In"),
        (lambda x: kl.kernel("def k(x: kl.Out): return 1").launch(x, threads=1), CompileError, "returns a value"),
        (lambda x: kl.kernel("def k(x: kl.Out): x[0] += 1").launch(x, threads=1), CompileError, "kl.InOut"),
        (lambda x: kl.kernel("def k(x: kl.Out) pass"), CompileError, "SyntaxError"),
        (lambda x: kl.exp(x), CompileError, "inside a kernel"),
    ],
)
def test_a_bad_launch_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(ext.ones(1))


def test_an_integer_argument_beyond_32_bits_is_whole(device):
    out = ext.zeros(1, dtype=ext.int64, device=device)
    scale.launch(ext.asarray([3], dtype=ext.int32, device=device), out, 1 << 40, threads=[1])
    assert out.item() == 3 << 40


def test_an_unchecked_kernel_has_no_bounds_tests_and_the_same_result(device):
    kernel = kl.kernel("def k(x: kl.InOut): x[kl.global_id()] += kl.load(x, 9, 5)", unchecked=True)
    x = ext.zeros(3, device=device)
    kernel.launch(x, threads=3)
    assert x.numpy().tolist() == [5] * 3


PROGRAM = """
import ext
from ext import lang as kl

@kl.elementwise
def triple(x):
    return x * 3

first, second = kl.elementwise(lambda x: x + 1), kl.elementwise(lambda x: x + 2)
x = ext.asarray(2.0, device="ndarray")
print(triple(x).item(), first(x).item(), second(x).item())
"""


def test_kernels_work_under_python_c():
    assert python(PROGRAM).stdout == "6.0 3.0 4.0\n"


@pytest.mark.skipif(sys.version_info < (3, 13), reason="the prompt keeps no source")
def test_kernels_work_at_the_prompt():
    bad = "@kl.elementwise\ndef bad(x):\n    return x.oops\n\nbad(x)\n"
    done = subprocess.run([sys.executable, "-i"], input=PROGRAM + bad, capture_output=True, text=True, timeout=300)
    assert done.stdout == "6.0 3.0 4.0\n" and "line 3\n    return x.oops" in done.stderr


@pytest.mark.skipif(sys.version_info < (3, 15), reason="it has no lazy imports")
def test_a_kernel_is_the_first_to_use_a_lazy_import():
    assert python("lazy from math import e" + PROGRAM.replace("x * 3", "x * int(e + 1)")).stdout == "6.0 3.0 4.0\n"


def test_kernels_work_in_a_notebook_cell(tmp_path):
    code = f"from IPython import InteractiveShell; InteractiveShell().run_cell({PROGRAM!r}).raise_error()"
    assert python(code, env={"IPYTHONDIR": tmp_path}).stdout == "6.0 3.0 4.0\n"


def test_a_function_whose_source_is_lost_says_what_to_do():
    assert "pass the decorator its text" in python(f"exec({PROGRAM!r})", status=1).stderr


def test_editing_a_file_after_importing_it_changes_nothing(tmp_path):
    script = tmp_path / "edited.py"
    script.write_text(
        PROGRAM.replace(
            "first, second =",
            "open(__file__, 'w').write('#')\nimport linecache; linecache.checkcache()\nfirst = second = abs #",
        )
    )
    assert run(sys.executable, script).stdout == "6.0 2.0 2.0\n"


def test_a_factory_never_compiles_a_file_that_was_edited_after_it_was_imported(tmp_path):
    script = tmp_path / "factory.py"
    script.write_text(
        "import pathlib, ext\n"
        "def make(c):\n"
        "    return ext.lang.elementwise(lambda x: x * c)\n"
        "path = pathlib.Path(__file__)\n"
        "path.write_text(path.read_text().replace('x * c', 'x + c'))\n"
        "print(make(10)(ext.ones(1)).item())\n"
    )
    assert "has been edited" in run(sys.executable, script, status=1).stderr


@pytest.mark.parametrize("dtype", [ext.uint32, ext.uint64])
@pytest.mark.parametrize("loop", ["range", "kl.unroll"])
def test_integers_from_literals_and_arguments_adopt_an_unsigned_dtype(dtype, loop, device):
    text = f"""
        def fnv(x: kl.In, out: kl.Out, prime: int):
            h = 0x811C9DC5
            for j in {loop}(3):
                h = (h ^ x[j]) * prime + j + kl.global_id() * x.size
                h ^= h >> 15
            out[0] = h % prime
    """
    data, expected = [4000000000, 123456789, 77], 0x811C9DC5
    for j, word in enumerate(data):
        expected = ((expected ^ word) * 16777619 + j) % (1 << dtype.bits)
        expected ^= expected >> 15
    out = ext.empty(1, dtype=dtype, device=device)
    kl.kernel(text).launch(ext.asarray(data, dtype=dtype, device=device), out, 16777619, threads=1)
    assert out.item() == expected % 16777619


def test_a_precision_that_is_asked_for_is_kept(device):
    scaled = kl.elementwise("def f(x): return kl.cast(x, ext.float32) * 1000")
    assert scaled(ext.full(1, 100, dtype=ext.float16, device=device)).item() == 1e5
    tenth = kl.elementwise("def f(x): return kl.cast(x, ext.float64) * (0.1 if x > 0 else 0.2)")
    assert tenth(ext.ones(1, device=device)).item() == 0.1
