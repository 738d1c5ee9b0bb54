"""The import rules of docs/architecture.md."""

import ast
import graphlib

from support import ROOT

# What each package may import besides itself. The longest matching name applies.
ALLOWED_IMPORTS = {
    "cli": ["k8s", "trainer", "pipeline"],
    "k8s": ["pipeline.common"],
    "trainer": ["nn", "pipeline"],
    "nn": ["pipeline.graph", "pipeline.common"],
    "pipeline": [],
    "pipeline.stages": ["pipeline.sources", "pipeline.store", "pipeline.graph", "pipeline.common"],
    "pipeline.sources": ["pipeline.store", "pipeline.graph", "pipeline.common"],
    "pipeline.store": ["pipeline.graph", "pipeline.common"],
    "pipeline.graph": ["pipeline.common"],
    "pipeline.common": [],
}


def read_import_graph():
    """The modules that each module imports, at any depth in its code, without the prefix `pathgcn.`."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("cli", "k8s", "nn", "pipeline", "trainer")
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                members = [f"{node.module}.{alias.name}" for alias in node.names]
                names |= {name if name.removeprefix("pathgcn.") in paths else node.module for name in members}
        graph[module] = {name.removeprefix("pathgcn.") for name in names if name.startswith("pathgcn.")}
    return graph


def is_inside(module, package):
    return f"{module}.".startswith(f"{package}.")


def test_imports_point_one_way_without_cycles():
    graph = read_import_graph()
    assert "pipeline.stages.edge_sort" in graph["pipeline.stages.build"]
    for module, imports in graph.items():
        package = max((name for name in ALLOWED_IMPORTS if is_inside(module, name)), key=len)
        allowed = [package, *ALLOWED_IMPORTS[package]]
        assert [name for name in imports if not any(is_inside(name, other) for other in allowed)] == [], module
    graphlib.TopologicalSorter(graph).prepare()  # Raises for a cycle.
