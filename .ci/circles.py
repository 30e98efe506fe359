"""Fails if any modules import each other in a circle. Imports in functions count, and those for types do not."""

import graphlib
from pathlib import Path

import grimp

packages = [path.parent.name for path in Path(__file__).parents[1].glob("plugins/*/ext_*/__init__.py")]
graph = grimp.build_graph("ext", *packages, exclude_type_checking_imports=True, cache_dir=None)
graphlib.TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()
