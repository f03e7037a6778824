"""The package stays easy to find one's way in. `make lint` checks the direction of its imports."""

import sys
from collections import Counter
from pathlib import Path

import grimp

import exporter

SHARED = {"board", "identity", "ranges", "settings", "spawn"}


def test_what_runs_in_a_trainer_needs_only_torch_and_the_standard_library():
    graph = grimp.build_graph("exporter", include_external_packages=True, cache_dir=None)
    modules = graph.find_descendants("exporter.probes") | {f"exporter.{name}" for name in SHARED}
    needed = {each for module in modules for each in graph.find_upstream_modules(module)}
    packages = {name.partition(".")[0] for name in needed}
    assert packages - sys.stdlib_module_names - {"torch"} == {"exporter"}


def test_no_folder_of_the_package_holds_more_than_16_files():
    files = Counter(path.parent for path in Path(exporter.__file__).parent.rglob("*.py"))
    assert max(files.values()) <= 16, files.most_common(1)
