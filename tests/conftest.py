import getpass
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import numpy as np
import pytest
from filelock import FileLock

from vgosl.settings import load_settings

matplotlib.use("agg")

ROOT = Path(__file__).parents[1]
RELEASE_COMMIT = "e9429f6086963b71fd1882a95c1e56a6933817c7"  # 0.1.0, which writes format 1


@pytest.fixture(scope="session", autouse=True)
def isolated_settings(tmp_path_factory):
    "Use temporary runs, reports and cache directories, and ignore the user's profile, device and launcher."
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VGOSL_DATA_ROOT", str(load_settings().data_root))
        patch.setenv("VGOSL_LAUNCHER", "here")
        for name in ("RUNS", "REPORTS", "CACHE"):
            patch.setenv(f"VGOSL_{name}", str(tmp_path_factory.mktemp(name.lower())))
        (tmp_path_factory.getbasetemp() / "settings.ini").write_text("[vgosl]\nprofile = demo\ndevice = cpu\n")
        yield


def run_with_release(script, output_directory):
    "Run `script` against the source of `RELEASE_COMMIT`, and move the files that it writes to `output_directory`."
    command = ["git", "archive", RELEASE_COMMIT, "vgosl", "data_manifests"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(
            f"git lacks commit {RELEASE_COMMIT[:7]}; run `git fetch --unshallow`: {archive.stderr.decode()}"
        )
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary:
        source, work = Path(temporary, "source"), Path(temporary, "work")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(source, filter="data")
        (source / "data_manifests").rename(source / "vgosl/data_manifests")  # the layout of the wheel
        work.mkdir()
        environment = os.environ | {
            "PYTHONPATH": str(source),
            "VGOSL_CACHE": str(Path(temporary, "cache")),
            "VGOSL_DEVICE": "cpu",
        }
        subprocess.run(
            [sys.executable, script], cwd=work, env=environment, stdin=subprocess.DEVNULL, check=True
        )
        work.rename(output_directory)


@pytest.fixture(scope="session")
def release_directory():
    "The output of `write_release_artifacts.py`, cached between sessions. Read-only: use `release_artifacts`."
    script = ROOT / "tests/write_release_artifacts.py"
    versions = [RELEASE_COMMIT, *map(version, ("torch", "timm", "numpy", "pillow", "onnxruntime"))]
    key = hashlib.sha256(script.read_bytes() + repr(versions).encode()).hexdigest()[:16]
    directory = Path(tempfile.gettempdir(), f"vgosl-release-{getpass.getuser()}", key)
    directory.parent.mkdir(mode=0o700, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            run_with_release(script, directory)
    return directory


@pytest.fixture
def release_artifacts(release_directory, tmp_path_factory):
    "A writable copy of the format-1 files: their `directory`, the `expected` results, and the `vectors` by name."
    directory = shutil.copytree(release_directory, tmp_path_factory.mktemp("release"), dirs_exist_ok=True)
    expected = json.loads((directory / "expected.json").read_text(encoding="utf-8"))
    with np.load(directory / "vectors.npz") as vectors:
        artifacts = SimpleNamespace(directory=directory, expected=expected, vectors=dict(vectors))
    artifacts.query_paths = [str(directory / path) for path in expected["queries"]]
    yield artifacts
    shutil.rmtree(directory)


@pytest.fixture
def tiny_profiles(monkeypatch):
    "Make the `demo` and `cpu` profiles train two steps of a randomly initialized `test_vit`, with no download."
    from vgosl.profiles import PROFILES

    for profile in ("demo", "cpu"):
        for name, value in {"backbone": "test_vit", "pretrained": False, "max_steps": 2}.items():
            monkeypatch.setitem(PROFILES[profile].settings, name, value)
