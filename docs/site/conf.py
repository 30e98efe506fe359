"""Builds the manual with Sphinx. Its source is the repository's root, so links work both on the site and in a clone."""

import inspect
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs/api"  # generated

project = html_title = "ext"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build", "docs/site"]
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_extra_path = ["index.html"]
html_copy_source = False


def public_names():
    """Each module of the API's record, with its names."""
    found = defaultdict(dict)
    for name in re.findall(r"^(ext[._][\w.]+)(?:\(|$)", (ROOT / "tests/project/api.txt").read_text(), re.MULTILINE):
        home, _, last = name.rpartition(".")
        if inspect.ismodule(pkgutil.resolve_name(home)) and not inspect.ismodule(value := pkgutil.resolve_name(name)):
            found[home][last] = value
    return found


def entry(name, value):
    """The directive for one name. Autodoc by itself would take ops and kernel built-ins for data."""
    if inspect.isclass(value):
        return f".. autoclass:: {name}\n   :members:"
    if inspect.isroutine(value) or hasattr(value, "__wrapped__"):
        return f".. autofunction:: {name}"
    return f".. py:data:: {name}"


def write_reference(app):
    REFERENCE.mkdir(exist_ok=True)
    for home, names in public_names().items():
        entries = [entry(name, names[name]) for name in sorted(names, key=str.lower)]
        parts = [f"{home}\n{'=' * len(home)}", f".. automodule:: {home}", *entries]
        (REFERENCE / f"{home}.rst").write_text("\n\n".join(parts) + "\n")


def add_contents(app, page, source):
    """The README's table of pages gives the site's order."""
    if page == root_doc:
        pages = re.findall(r"^\| \[[^]]+\]\(([\w/]+)\.md\) \|", source[0], re.MULTILINE)
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"
    elif page == "docs/reference":
        source[0] += "\n```{toctree}\n:glob:\n:maxdepth: 1\n\napi/*\n```\n"


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_contents)
