"""The listings in docs/architecture.md. `python tests/project/test_architecture.py` prints them into the page."""

import re
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import ext
from ext import debug
from ext.backend.plugins import registry
from ext.compiler import serial
from ext.lang import aot
from ext.lang.launching import Grid

PAGE = Path(__file__).parents[2] / "docs/architecture.md"
PIPELINE = re.compile(r" *(loop|tma_load|wgmma\w*|mbarrier_(wait|expect|arrive))\b")


def indent(line):
    return len(line) - len(line.lstrip())


def thread_listing(kernel):
    """Values are numbered afresh, so that a change to the omitted arithmetic leaves the page alone."""
    lines, kept, numbers = serial.listing(kernel).splitlines()[1:], [], {}
    for line in reversed(lines):
        encloses_the_next = kept and indent(line) < indent(kept[0])
        if PIPELINE.match(line) or encloses_the_next:
            kept.insert(0, line)
    short = "\n".join(re.sub(r"(( %\d+){3}) .*", r"\1 ...", line[2:]) for line in kept)
    return re.sub(r"%\d+", lambda value: f"%{numbers.setdefault(value[0], len(numbers))}", short)


def with_listings(page):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "page.py")
        script.write_text(re.search(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1])
        names = runpy.run_path(str(script))
    names["layer"](*(ext.ones(shape, device="cpu") for shape in ((8, 16), (8, 16), 8)))
    hopper = registry.backend("cuda").targets()["sm_90"]().properties
    matrices = [ext.empty((4096, 4096), ext.bfloat16, device="meta") for _ in range(3)]
    with mock.patch.object(debug, "level", debug.IR), mock.patch.object(debug, "log") as log:
        kernel = aot.specialised(names["small_tiles"], matrices, Grid((1,), None), hopper)
    listings = {
        "graph": names["layer"].explain(),
        "block": log.call_args.args[0].removeprefix("block IR of gemm:\n"),
        "thread": thread_listing(kernel),
    }
    page, count = re.subn(r"(?s)(<!-- (\w+) -->\n```text\n).*?```", lambda m: f"{m[1]}{listings[m[2]]}\n```", page)
    assert count == len(listings)
    return page


def test_the_pages_listings_are_what_the_compiler_prints():
    assert PAGE.read_text() == with_listings(PAGE.read_text()), "run `python tests/project/test_architecture.py`"


if __name__ == "__main__":
    PAGE.write_text(with_listings(PAGE.read_text()))
