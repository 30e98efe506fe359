"""The examples of the API reference. `python tests/project/test_docstrings.py [TEXT]` runs them, by name."""

import contextlib
import doctest
import inspect
import math
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ext
from ext import lang as kl

API = runpy.run_path(str(Path(__file__).with_name("test_api.py")))
FLOAT = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?|-?\d+e[-+]?\d+)")


def functions_and_classes():
    """Each one under its first public name."""
    public, found = API["public"](), {}
    for name, value in public.items():
        is_member = inspect.isclass(public.get(name.rpartition(".")[0]))
        if API["is_code"](value) and not inspect.ismodule(value) and not is_member:
            found.setdefault(value, name)
    return {name: value for value, name in found.items()}


class Rounding(doctest.OutputChecker):
    """Examples show floats to four places, and no negative zero in a complex number."""

    def check_output(self, want, got, optionflags):
        wanted, given = FLOAT.split(want), FLOAT.split(got.replace("-0j", "+0j"))
        close = all(math.isclose(float(a), float(b), abs_tol=1e-4) for a, b in zip(wanted[1::2], given[1::2]))
        return (close and wanted[::2] == given[::2]) or super().check_output(want, got, optionflags)


def failures(name, doc):
    scope = {"__name__": name.replace(".", "_"), "ext": ext, "kl": kl, "np": np}
    test = doctest.DocTestParser().get_doctest(doc, scope, name, None, None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return doctest.DocTestRunner(Rounding(), verbose=False, optionflags=doctest.ELLIPSIS).run(test).failed


def test_every_public_function_and_class_has_an_example_that_names_it():
    def has_example(name, value):
        return re.search(rf">>> .*\b{name.rpartition('.')[2]}\b", value.__doc__, re.DOTALL)

    assert [name for name, value in functions_and_classes().items() if not has_example(name, value)] == []


def test_every_example_gives_the_output_that_it_shows():
    from support import run

    run(sys.executable, __file__)  # in a child, since examples declare ops and open every device


@pytest.mark.parametrize(
    ("shown", "failed"),
    [("[0.3333, 1]", 0), ("[0.3335, 1]", 1), ("[-0.3333, 1]", 1), ("[0.3333, 1.0]", 1), ("[0.3333]", 1)],
)
def test_only_rounding_is_forgiven(shown, failed):
    assert failures("third", f">>> [1 / 3, 1]\n{shown}") == failed


if __name__ == "__main__":
    os.environ["EXT_DEVICE"] = "ndarray"  # it compiles nothing, and it reports races
    chosen = {name: value for name, value in functions_and_classes().items() if "".join(sys.argv[1:]) in name}
    sys.exit(sum(failures(name, value.__doc__) for name, value in chosen.items()) > 0)
