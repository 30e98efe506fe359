"""wgpu has Metal compile with fast-math. Here clang does the same to what the WGSL passes leave."""

import runpy
import shutil

import numpy as np
import pytest
from support import ROOT, require

import ext
from ext.backend import DeviceInfo
from ext.compiler import Lowering, lower
from ext_backend_wgpu.dialect import Dialect
from ext_backend_wgpu.floats import guard_floats
from ext_backend_wgpu.ordering import keep_order


@pytest.fixture(scope="module")
def fast_math():
    require(shutil.which("clang-19"), "it needs clang-19")
    c = runpy.run_path(str(ROOT / "examples/c_backend/ext_backend_c.py"))

    class Printer(c["Printer"]):
        def expression(self, node):
            if node.op != "opaque":
                return super().expression(node)
            bits = f"__builtin_bit_cast(unsigned, ({self.type(node)})({self.value(node.args[0])}))"
            return f"__builtin_bit_cast({self.type(node)}, {bits} + zero)"

        def constant(self, value, dtype, width=1):
            if np.isfinite(value):
                return super().constant(value, dtype, width)
            return f"__builtin_bit_cast(float, {np.float32(value).view('u4')}u + zero)"

    class Compiler(c["CCompiler"]):
        def source(self, kernel):
            lowered = guard_floats(keep_order(lower(kernel, self.properties, Lowering())), Dialect())
            return "unsigned zero;\n" + Printer(lowered).program()

    # The start files would make the whole process flush subnormals.
    flags = ("-O2", "-ffast-math", "-march=native", "-nostartfiles", "-shared", "-fPIC", "-fno-strict-aliasing", "-w")
    Compiler.compile.__globals__.update(CC="clang-19", FLAGS=flags)
    return ext.Device("opencl", 0, DeviceInfo("fast-math"), c["CEngine"](Compiler(c["PROPERTIES"])))


@pytest.mark.parametrize("name", ["pow", "exp", "log", "sin", "tanh"])
def test_a_finite_result_is_within_3_ulp(name, fast_math):
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0.01, 80, 4096).astype("f"), *[rng.uniform(-18, 18, 4096).astype("f")] * (name == "pow")]
    found = getattr(ext, name)(*(ext.asarray(each, device=fast_math) for each in inputs)).numpy()
    exact = getattr(np, name)(*(each.astype("d") for each in inputs))
    assert (abs(found - exact) <= 3 * np.spacing(abs(exact).astype("f"))).all()
