"""The import graph follows the layers and has no cycle, and large dependencies load on first use."""

import ast
import subprocess
import sys
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import vgosl

PACKAGE = Path(__file__).parents[1] / "vgosl"
# A module imports only from its own layer and earlier ones. Other top-level modules belong to the first layer.
LAYERS = [
    {"data", "retrieval"},
    {"models", "occlusion", "losses"},
    {"methods"},
    {"inference", "hub"},
    {"tracking"},
    {"training"},
    {"experiments"},
    {"analysis"},
    {"reporting"},
    {"figures"},
    {"benchmarks", "cli"},
]
LAYER_INDEX = {name: index for index, layer in enumerate(LAYERS) for name in layer}
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if not path.name.startswith("_") and ".ipynb_checkpoints" not in path.parts
}


def iter_runtime_imports(node):
    "Yield the import statements below `node`, including those in functions but not those for type checkers."
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from iter_runtime_imports(child)


def find_imported_modules(module):
    imported = set()
    for node in iter_runtime_imports(ast.parse(MODULE_PATHS[module].read_bytes())):
        parent = f"vgosl.{module}".split(".")[: -node.level] if getattr(node, "level", 0) else []
        parent += [node.module] if getattr(node, "module", None) else []
        imported |= {".".join(parent), *(".".join([*parent, alias.name]) for alias in node.names)}
    return {name for name in MODULE_PATHS if f"vgosl.{name}" in imported}


@cache
def build_import_graph():
    graph = {module: find_imported_modules(module) for module in MODULE_PATHS}
    assert "experiments.runner" in graph["experiments.train"] and "config" in graph["methods.base"]
    return graph


def get_layer_index(module):
    package, _, submodule = module.partition(".")
    return LAYER_INDEX[package] if submodule else LAYER_INDEX.get(package, 0)


def test_modules_import_only_from_lower_layers():
    edges = [(module, target) for module, targets in build_import_graph().items() for target in targets]
    assert not [
        (module, target) for module, target in edges if get_layer_index(target) > get_layer_index(module)
    ]


def test_import_graph_has_no_cycle():
    assert set(TopologicalSorter(build_import_graph()).static_order()) == set(MODULE_PATHS)  # or CycleError


def test_packages_have_at_most_16_modules():
    module_counts = Counter(module.rpartition(".")[0] for module in MODULE_PATHS)
    assert not {package: count for package, count in module_counts.items() if count > 16}


def test_static_imports_match_lazy_imports():
    nodes = ast.walk(ast.parse((PACKAGE / "__init__.py").read_bytes()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("vgosl.")]
    static_modules = {
        alias.asname: node.module.removeprefix("vgosl.") for node in imports for alias in node.names
    }
    assert static_modules == vgosl._MODULES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "excluded_modules"),
    [
        ("import vgosl", ["torch", "pandas", "nbdev", "papermill"]),
        ("import vgosl; [getattr(vgosl, name) for name in vgosl.__all__]", ["nbdev", "papermill"]),
    ],
    ids=["import", "every public name"],
)
def test_import_does_not_load_large_dependencies(code, excluded_modules):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded_modules = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True).split()
    assert "vgosl" in loaded_modules
    assert not set(excluded_modules) & set(loaded_modules)
