"""No modules import each other in a circle. import-linter holds the layers."""

import ast
import graphlib
from pathlib import Path

import ipusim

ROOT = Path(ipusim.__file__).parent
# What the classes of a public API force, each with its reason.
FORCED = {
    ("ipusim.popxl._tensor", "ipusim.popxl.ops"): "a Tensor's operators are ops on Tensors",
    ("ipusim.popxl.context", "ipusim.popxl.graph"): "a Graph is the context that holds it",
    ("ipusim.popxl.context", "ipusim.popxl.ir"): "the current Ir is that of the current Graph",
    ("ipusim.tiles._array", "ipusim.tiles._map"): "indexing an array is a tile_map of it",
}


def modules(folder=ROOT, package="ipusim"):
    for path in folder.iterdir():
        if path.suffix == ".py":
            yield f"{package}.{path.stem}".removesuffix(".__init__"), path
        elif (path / "__init__.py").exists():
            yield from modules(path, f"{package}.{path.name}")


def imports():
    """Those inside functions and under TYPE_CHECKING count too."""
    paths = dict(modules())
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                found[name].update(x if x in paths else node.module for x in members)
    return {name: others & paths.keys() - {name} for name, others in found.items()}


def test_only_a_public_api_forces_a_circle():
    graph = imports()
    assert len(graph) > 300
    for importer, imported in FORCED:
        graph[importer].remove(imported)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
