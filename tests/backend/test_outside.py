"""Backends written outside the tree: the scaffolds, the C example, and faults planted in it."""

import re
import shutil
import sys

import pytest
from support import LIBRARY_AREAS, ROOT, cli, conformance_areas, install_plugin, python, require, run

from ext.testing.capabilities import (
    NO_ASYNC_COPIES,
    NO_COMPILER,
    NO_FFT,
    NO_FRAGMENTS,
    NO_MEMORY_COUNT,
    NO_TENSOR_MAPS,
    UNPINNED,
)

EXAMPLE = ROOT / "examples/c_backend"


def install(site, *folders):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, *folders)
    return {"PYTHONPATH": site}


@pytest.fixture(scope="module")
def scaffolds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    cli("new-backend", "my-gpu", cwd=folder)
    cli("new-backend", "mylib", "--library", cwd=folder)
    return install(folder / "site", folder / "ext-backend-my-gpu", folder / "ext-backend-mylib")


def counts(output):
    return tuple(map(int, re.fullmatch(r"(\d+) passed, (\d+) failed, (\d+) skipped", output.splitlines()[-1]).groups()))


def skips(output):
    return set(re.findall(r"^skipped \d+: (.*)", output, re.MULTILINE))


def assert_conforms(backend, area, env, *may_lack):
    output = cli("check", backend, "-k", f"{area}.", env=env).stdout
    passed, failed, _ = counts(output)
    assert (
        passed and not failed and skips(output) <= {UNPINNED, NO_ASYNC_COPIES, NO_FRAGMENTS, NO_TENSOR_MAPS, *may_lack}
    )


QUICK = "device", "transfers", "groups", "replay"


# It runs the interpreter, on which `tests/test_conformance.py` runs the built-in ops.
@pytest.mark.parametrize("area", conformance_areas(*QUICK, without=LIBRARY_AREAS))
def test_a_new_backend_passes_the_suite_as_it_is(scaffolds, area):
    assert_conforms("my-gpu", area, scaffolds, NO_MEMORY_COUNT)


def test_a_new_library_backend_passes_and_counts_its_skips_by_reason(scaffolds):
    output = cli("check", "mylib", env=scaffolds).stdout
    assert counts(output)[0] > 120 and skips(output) == {UNPINNED, NO_COMPILER, NO_FFT, NO_MEMORY_COUNT}


def test_two_outside_backends_work_at_once(scaffolds):
    code = """
        import ext
        from ext import lang as kl
        x, y = (ext.arange(3.0, device=name).track() for name in ("my-gpu", "mylib"))
        print([ext.gradients(ext.sum(v * v))[v].numpy().tolist() for v in (x, y)])
        kl.elementwise("def f(x):\\n    while x < 9: x += 1\\n    return x")(y.detach())
    """
    done = python(code, env=scaffolds, status=1)
    assert done.stdout == "[[0.0, 2.0, 4.0], [0.0, 2.0, 4.0]]\n" and "Unsupported: f has a loop" in done.stderr


def test_a_missing_primitive_is_listed(scaffolds, tmp_path):
    site = shutil.copytree(scaffolds["PYTHONPATH"], tmp_path / "site")
    plugin = site / "ext_backend_mylib/__init__.py"
    plugin.write_text(plugin.read_text().replace("in PRIMITIVES:", "in PRIMITIVES[:-1]:"))
    output = cli("check", "mylib", "-k", "round_trip", env={"PYTHONPATH": site}, status=1).stdout
    assert "missing primitives: ext.primitives.scatter_add" in output


@pytest.mark.parametrize(("name", "message"), [("cuda", "taken"), ("../up", "cannot name"), ("twice", "cannot create")])
def test_new_backend_overwrites_nothing(tmp_path, name, message):
    (tmp_path / "ext-backend-twice").mkdir()
    assert message in cli("new-backend", name, cwd=tmp_path, status=1).stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["ext-backend-twice"]


@pytest.fixture(scope="module")
def c_example(tmp_path_factory):
    require(shutil.which("cc") and sys.platform == "linux", "there is no C compiler with ucontext")
    folder = tmp_path_factory.mktemp("c")
    return install(folder / "site", shutil.copytree(EXAMPLE, folder / "example"))


@pytest.mark.parametrize("area", conformance_areas(*QUICK, without=LIBRARY_AREAS - {"ops", "quantized"}))
def test_the_c_example_installs_and_passes_the_suite(c_example, area):
    assert_conforms("c", area, c_example, NO_MEMORY_COUNT)


# Each is the example with one mistake, in its templates or as a rewrite of the IR before lowering.
PLANTED = """
from ext.compiler.build import const, emit
from ext.compiler.ir import Node
from ext.compiler.rewrite import DONE, rewrite

def truncating_division(old, args):
    if old.op == "floordiv" and old.dtype.is_integer:
        quotient = emit("floordiv", *args, dtype=old.dtype, width=old.width)
        inexact = (args[0] % args[1]).ne(0) & (quotient < 0)
        return quotient + emit("cast", inexact, dtype=old.dtype, width=old.width)

def ignored_strides(old, args):
    if old.op == "view" and len(args) > 2:
        return Node("view", old.dtype, args=(*args[:-1], const(1, args[-1].dtype)), attr=old.attr)

def missing_barrier(old, args):
    return DONE if old.op == "barrier" else None

sound = CCompiler.source
CCompiler.source = lambda self, kernel: sound(self, rewrite(kernel, {fault}))
CBackend.name = "faulty"
"""


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("truncating_division", "integers_wrap_floor_and_shift_as_specified[int32]"),
        ("missing_barrier", "a_barrier_orders_shared_memory_in_a_loop[float32-256]"),
        ("ignored_strides", "strided_views_are_read_and_written_in_place[float32]"),
    ],
)
def test_the_suite_catches_a_planted_fault(tmp_path, fault, case):
    require(shutil.which("cc") and sys.platform == "linux", "there is no C compiler with ucontext")
    install_plugin(tmp_path, "faulty", (EXAMPLE / "ext_backend_c.py").read_text() + PLANTED.format(fault=fault))
    output = cli(
        "check", "faulty", "-k", case, "-k", "kernels_with_one_name", env={"PYTHONPATH": tmp_path}, status=1
    ).stdout
    assert counts(output) == (1, 1, 0) and case in output and "CheckFailed: the result differs" in output
