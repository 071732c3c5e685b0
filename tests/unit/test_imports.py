"""The rules that keep the worker shippable, the scheduler pure and the layers apart."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.pythons import oldest_and_newest
from tests.support.site import REPOSITORY


def resolved(node, path):
    """The module that a `from` import in this file names."""
    home = path.relative_to(REPOSITORY).parts[: -node.level or 0]
    return ".".join(filter(None, [*home, node.module]))


def imports_of(package):
    found = set()
    for path in (REPOSITORY / "sshmr" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                found.add(resolved(node, path))
    return {name for name in found if not name.startswith(f"sshmr.{package}")}


def test_the_worker_imports_only_the_standard_library():
    tops = {name.split(".")[0] for name in imports_of("worker")}
    assert "os" in tops
    assert tops - sys.stdlib_module_names <= {"compression", "cloudpickle"}
    # The first is new in Python 3.14. The second travels with the functions that need it.


def test_the_scheduler_imports_nothing_that_does_io():
    pure = {
        "__future__",
        "bisect",
        "collections",
        "dataclasses",
        "heapq",
        "itertools",
        "math",
        "typing",
    }
    others = {name for name in imports_of("scheduler") if name.split(".")[0] not in pure}
    assert others == {"msgspec", "sshmr.worker.task.report"}  # which holds only types


@pytest.mark.parametrize("which", [0, 1], ids=["oldest", "newest"])
def test_every_worker_module_loads(which):
    paths = (REPOSITORY / "sshmr/worker").rglob("[!_]*.py")
    names = [".".join(path.relative_to(REPOSITORY).with_suffix("").parts) for path in paths]
    python = oldest_and_newest()[which]
    subprocess.run(
        [python, "-BW", "error", "-c", f"import {','.join(names)}"], cwd=REPOSITORY, check=True
    )


@pytest.mark.parametrize("package", ["coordinator", "job", "store", "transport", "inventory"])
def test_the_engine_imports_no_front_end(package):
    front_ends = ("sshmr.cli", "sshmr.api", "sshmr.streaming", "sshmr.spark", "sshmr.report")
    front_ends += ("sshmr.library", "sshmr.shipping", "sshmr.sweep", "sshmr.query")
    assert [name for name in imports_of(package) if name.startswith(front_ends)] == []


def test_the_command_line_holds_no_job_logic():
    """It can neither call a worker nor run anything on the event loop."""
    barred = ("asyncio", "sshmr.coordinator.fleet", "sshmr.worker.runtime.calls", "subprocess")
    assert [name for name in imports_of("cli") if name.startswith(barred)] == []


def test_no_folder_is_crowded():
    modules = (REPOSITORY / "sshmr").rglob("[!_]*.py")
    assert max(Counter(path.parent for path in modules).values()) <= 15


def test_no_two_classes_share_a_name():
    """Two have a class on each side of the library's or the worker's edge."""
    sources = (path.read_text() for path in (REPOSITORY / "sshmr").rglob("*.py"))
    classes = (node for text in sources for node in ast.parse(text).body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    repeated = {name for name, count in names.items() if count > 1 and not name.startswith("_")}
    assert repeated == {"Client", "Program"}


def test_the_operators_know_nothing_of_tasks_or_hosts():
    above = ("sshmr.worker.task", "sshmr.worker.host")
    imported = imports_of("worker/operators")
    assert "sshmr.worker.errors" in imported
    assert [name for name in imported if name.startswith(above)] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those only for types, count too."""
    paths = {}
    for path in (REPOSITORY / "sshmr").rglob("*.py"):
        parts = path.relative_to(REPOSITORY).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolved(node, path)
                members = (f"{source}.{alias.name}" for alias in node.names)
                graph[name].update(member if member in paths else source for member in members)
    assert "sshmr.worker.task.cache" in graph["sshmr.worker.task.tasks"]
    graphlib.TopologicalSorter(graph).prepare()  # whose error lists a circle
