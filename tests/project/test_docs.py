import html
import importlib.util
import json
import re
import runpy
import sys
import tomllib

import pytest
from support import ROOT, cli, install_plugin, require, run

from ext.backend.known import KNOWN
from ext.backend.plugins import registry

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page)))
    run(sys.executable, script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    def exists(path, anchor):
        target = page.parent / (path or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    assert [link for link in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose) if not exists(*link)] == []


def test_the_triton_kernel_and_its_custom_op_compute_the_same_norm(tmp_path):
    require(importlib.util.find_spec("triton"), "Triton is installed only on Linux")
    check = """
inputs = torch.randn(5, 100, requires_grad=True), torch.randn(100, requires_grad=True)
results = rms_torch(*inputs), torch.nn.functional.rms_norm(inputs[0], (100,), inputs[1], 1e-5)
torch.testing.assert_close(*[(y, *torch.autograd.grad(y.sin().sum(), inputs)) for y in results], atol=1e-4, rtol=1e-4)
"""
    script = tmp_path / "page.py"
    script.write_text("\n".join([*blocks(ROOT / "docs/porting.md", "py"), check]))
    run(sys.executable, script, env={"TRITON_INTERPRET": 1})


def test_the_charts_show_the_performance_pages_figures():
    script = runpy.run_path(ROOT / "tests/benchmarks/chart.py")
    for name, bars in script["charts"]().items():
        picture = html.unescape((ROOT / f"docs/{name}.svg").read_text())
        assert bars and f">{script['describe'](bars)}<" in picture, "run `python tests/benchmarks/chart.py`"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"](docs/{page.name}) |" not in PAGES[0].read_text()] == []


def test_the_tutorials_package_is_found_through_its_entry_point(tmp_path):
    page = ROOT / "docs/tutorial.md"
    project = tomllib.loads(blocks(page, "toml")[0])["project"]
    ((name, module),) = project["entry-points"]["ext.plugins"].items()
    install_plugin(tmp_path, name, "\n".join(blocks(page)[1:4]), module)
    ops = {each["name"]: each for each in json.loads(cli("ops", "--json", env={"PYTHONPATH": tmp_path}).stdout)}
    norm = ops["row_norms.Rows.norm"]
    assert (norm["backends"]["cpu"], norm["tracked"]["cpu"]) == (["kernel", "default"], ["backward rule"])


def test_the_support_matrix_is_up_to_date_and_marks_what_has_never_run():
    require(KNOWN.keys() <= set(registry.names()), "the page covers every plugin, and some are not installed")
    page = (ROOT / "docs/support.md").read_text()
    assert cli("ops", "--markdown").stdout == page, "run `ext ops --markdown > docs/support.md`"
    assert set(re.findall(r"`(\w+)` \(compiled only\)", page)) == {"metal", "rocm"} and not re.search(
        r"`(metal|rocm)`(?! \(compiled)", page
    )
    assert all(row in page for row in ("sm_90 | on hardware", "aarch64 | under emulation", "sm_100 | compiled only"))
