"""Run every component notebook and guide against the exported package."""

import importlib
import json
import linecache
import re
import sys
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import pytest

NBS = Path(__file__).parents[1] / "nbs"
# These guides train with a profile's defaults, which the `tiny_profiles` fixture reduces to two steps.
TINY_PROFILE_GUIDES = {
    "guides/command_line",
    "guides/first_run",
    "guides/from_video",
    "guides/see_why",
    "guides/use_a_model",
}
# These guides define a dict of settings named `recipe`, which is reduced in the same way.
TINY_RECIPE_GUIDES = {"guides/part_based_method"}
TINY_RECIPE = {"backbone": "test_vit", "pretrained": False, "depth": 2, "stride": 16, "max_steps": 2}
# Patterns of the notebooks that take several seconds, mostly to train or to generate images.
# `make test-quick` skips them.
SLOW_NOTEBOOKS = [
    "index",
    "guides/*",
    "analysis/*",
    "benchmarks/*",
    "experiments/*",
    "figures/*",
    "methods/*",
    "reporting/*",
    "training/*",
    "data/dataset",
    "data/summary",
    "data/validation",
    "data/synthetic/*",
    "inference/calibration",
    "inference/evaluation",
    "inference/onnx_export",
]


def list_notebook_names():
    paths = [path for path in sorted(NBS.rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts]
    return [
        path.relative_to(NBS).with_suffix("").as_posix()
        for path in paths
        if not path.name.startswith("run_") or path.parent != NBS
    ]


def make_test_case(name):
    is_slow = any(fnmatch(name, pattern) for pattern in SLOW_NOTEBOOKS)
    return pytest.param(name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("name", list(map(make_test_case, list_notebook_names())))
def test_notebook(name, request, monkeypatch, tmp_path):
    "Export cells are replaced by an import of their module, so the examples test the shipped code."
    if name in TINY_PROFILE_GUIDES:
        request.getfixturevalue("tiny_profiles")
    monkeypatch.chdir(tmp_path)
    kernel = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, kernel.__name__, kernel)
    path = NBS / f"{name}.ipynb"
    for cell_number, cell in enumerate(json.loads(path.read_bytes())["cells"], 1):
        source = "".join(cell["source"])
        if cell["cell_type"] != "code" or re.search(r"^#\| (exporti?|eval: false)$", source, re.M):
            continue
        if target := re.match(r"#\| default_exp (\S+)", source):
            module = importlib.import_module(f"vgosl.{target[1]}")
            vars(kernel).update({key: value for key, value in vars(module).items() if not key.startswith("__")})
        filename = f"{path} cell {cell_number}"
        # IPython registers each cell in the same way, so that `inspect.getsource` works.
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), vars(kernel))
        if name in TINY_RECIPE_GUIDES and hasattr(kernel, "recipe"):
            kernel.recipe.update(TINY_RECIPE)
    plt.close("all")
