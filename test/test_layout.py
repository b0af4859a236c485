"""A folder imports only from those before it, and no two files import each other."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import torchrl_safe

ROOT = Path(torchrl_safe.__file__).parent
ORDER = ["functional", "distributions", "masking", "data", "modules", "networks", "estimators"]
ORDER += ["objectives", "envs", "testing", "report", "benchmarl"]
FILES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
}


def imported_by(name):
    """The package's own modules that it names, for their types too."""
    package = name if FILES[name].stem == "__init__" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(FILES[name].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), package)
            found |= {
                f"{home}.{x.name}" if f"{home}.{x.name}" in FILES else home for x in node.names
            }
    return found & FILES.keys()


def rank(name):
    folder = [*name.split("."), ""][1]
    return ORDER.index(folder) if folder in ORDER else None


def test_a_folder_imports_only_from_those_before_it():
    assert {x.parent.name for x in ROOT.glob("*/__init__.py")} <= set(ORDER)
    pairs = [(name, other) for name in FILES for other in imported_by(name)]
    ranked = [pair for pair in pairs if None not in map(rank, pair)]
    assert len(ranked) > 100
    assert not [(name, other) for name, other in ranked if rank(other) > rank(name)]


def test_no_files_import_each_other():
    graph = {name: imported_by(name) for name in FILES}
    assert set(TopologicalSorter(graph).static_order()) == FILES.keys()
