"""The wheel, installed outside the checkout and without its extras."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys

site, *blocked_modules = sys.argv[1:]
sys.modules.update(dict.fromkeys(blocked_modules))
sys.path.insert(0, site)

import vgosl
from vgosl.data.loading import is_benchmark

run = vgosl.train(profile="demo", backbone="test_vit", pretrained=False, max_steps=2, tests="demo")
model, paths = vgosl.load_model(run.path), list(vgosl.load_dataset("demo").query.path[:5])
assert model.embed(paths).shape == (5, 320) and is_benchmark("market1501")
assert list(vgosl.Gallery(model).add(paths).search(paths[3], k=1).path) == [paths[3]]

for extra, feature in [
    ("onnx", lambda: vgosl.export_onnx(model, "model.onnx")),
    ("onnx", lambda: vgosl.load_model("model.onnx")),
    ("notebooks", lambda: vgosl.explore()),
]:
    try:
        feature()
        sys.exit(f"The feature ran without the {extra} extra")
    except ImportError as error:
        assert f"vgosl[{extra}]" in str(error), error

assert all(getattr(vgosl, name) for name in vgosl.__all__)
assert all(module.__file__.startswith(site) for name, module in sys.modules.items() if name.startswith("vgosl"))
"""


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_wheel_trains_and_searches_without_extras(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    for directory in ("vgosl", "data_manifests"):  # the build writes into its source tree, so it gets a copy
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for filename in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / filename, source)
    work.mkdir()

    def run_python(*arguments):
        environment = os.environ | {"VGOSL_RUNS": str(work / "runs")}
        subprocess.run(
            [sys.executable, *arguments], cwd=work, env=environment, stdin=subprocess.DEVNULL, check=True
        )

    offline_options = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run_python("-m", "pip", "wheel", *offline_options, source)
    run_python("-m", "pip", "install", *offline_options, "--no-compile", "--target", site, *work.glob("*.whl"))
    expected_files = {path for path in list_files(source / "vgosl") if path.parts[0] != "benchmarks"}
    expected_files |= {"data_manifests" / path for path in list_files(source / "data_manifests")}
    assert list_files(site / "vgosl") == expected_files

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"][
        "optional-dependencies"
    ]
    optional_modules = {re.match(r"[\w-]+", line)[0] for lines in extras.values() for line in lines}
    run_python("-c", SCRIPT, site, "IPython", "nbformat", *optional_modules - {"vgosl", "setuptools"})
