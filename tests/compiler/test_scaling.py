"""Our own passes do work in proportion to a kernel's length. `benchmarks/passes.py` has their times."""

import cProfile
import pstats

import pytest
from benchmarks.passes import FORMS, seconds

import ext
from ext import lang as kl
from ext.backend.plugins import registry
from ext.errors import CompileError


@pytest.mark.parametrize("form", FORMS)
def test_four_times_the_lines_take_four_times_the_calls(form):
    compiler, calls = registry.backend("cpu").targets()["haswell"](), []
    for lines in (8, 100, 400):
        with cProfile.Profile() as profile:
            seconds(FORMS[form], lines, compiler)
        calls.append(pstats.Stats(profile).total_calls)
    assert 3 < calls[2] / calls[1] < 4.4


def test_a_tuple_that_doubles_is_refused():
    kernel = kl.kernel("def grow(out: kl.Out):\n t = (1,)\n for _ in kl.unroll(100): t = (t, t)")
    with pytest.raises(CompileError, match="500000 steps"):
        kernel.launch(ext.empty(1, device="meta"), threads=1)
