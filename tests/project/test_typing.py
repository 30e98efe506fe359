"""A type checker sees an op's declared signature."""

import sys

from support import ROOT, run

PROGRAM = """
import ext
from ext import FloatTensor

@ext.extension()
class Ops:
    @staticmethod
    def scale(x: FloatTensor, by: float = 2.0) -> FloatTensor:
        return x * by

x = ext.ones(3)
total: ext.DispatchTensor = ext.sum(Ops.scale(x, by=0.5))
Ops.scale(x, by="half")
Ops.scale(x, factor=3.0)
text: str = Ops.scale(x)
ext.summ(x)
"""


def test_mypy_accepts_a_right_call_and_reports_each_wrong_one(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"
    output = run(*command, cwd=tmp_path, env={"MYPYPATH": ROOT / "core"}, status=1).stdout
    found = [(line.split(":")[1], line.rpartition("[")[2]) for line in output.splitlines() if ": error:" in line]
    assert found == [("13", "arg-type]"), ("14", "call-arg]"), ("15", "assignment]"), ("16", "attr-defined]")]
