"""The package is exactly what the notebooks export."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def read_modules(root):
    paths = [path for path in (root / "vgosl").rglob("*.py") if ".ipynb_checkpoints" not in path.parts]
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in paths}


@pytest.mark.slow
def test_package_equals_fresh_export(tmp_path):
    "Only the `__init__.py` files are copied, so a module without a notebook is also detected."
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    committed = read_modules(ROOT)
    for name in committed:
        if name.endswith("/__init__.py"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / name)
    export = Path(sys.executable).with_name("nbdev-export")
    subprocess.run([export], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)

    fresh = read_modules(tmp_path)
    stale = sorted(name for name in fresh | committed if fresh.get(name) != committed.get(name))
    assert not stale, (
        f"These modules differ from nbs/: {', '.join(stale)}. Edit the notebooks, then run nbdev-export."
    )
