"""Terminal output of papermill for a notebook that succeeds or fails."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

pytestmark = pytest.mark.slow
SETUP_CELL = "from vgosl.notebook_engine import configure_batch_kernel\nconfigure_batch_kernel()"
FAILING_CELL = """
def open_dataset():
    raise FileNotFoundError("No dataset at crops. " + "Set data_root.")

open_dataset()
"""


def run_papermill(directory, source, *options):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, (SETUP_CELL, source))))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, directory / "input.ipynb")
    bin_directory = Path(sys.executable).parent
    environment = {name: value for name, value in os.environ.items() if name != "JPY_SESSION_NAME"}
    environment["PATH"] = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
    environment["JUPYTER_PATH"] = str(Path(sys.prefix, "share/jupyter"))
    command = [
        bin_directory / "papermill",
        "input.ipynb",
        "output.ipynb",
        "--no-progress-bar",
        "--log-level=ERROR",
    ]
    return subprocess.run(
        [*command, *options],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def test_successful_notebook_prints_nothing(tmp_path):
    "The cell logs what the kernel logs when the SIGINT of a shutdown arrives during a message handler."
    source = "get_ipython().kernel.log.error('KeyboardInterrupt caught in kernel.')\n6 * 7"
    result = run_papermill(tmp_path, source, "--engine", "vgosl")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert nbformat.read(tmp_path / "output.ipynb", 4).cells[-1].outputs[-1].data["text/plain"] == "42"


def test_failed_notebook_prints_message_and_traceback_location(tmp_path):
    result = run_papermill(tmp_path, FAILING_CELL, "--engine", "vgosl")
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "FileNotFoundError: No dataset at crops. Set data_root.",
        "The traceback is in output.ipynb, at In [2].",
    ]
    assert "in open_dataset" in nbformat.read(tmp_path / "output.ipynb", 4).cells[-1].outputs[0].text


def test_killed_kernel_prints_remedy_without_traceback(tmp_path):
    result = run_papermill(tmp_path, "import signal\nsignal.raise_signal(signal.SIGKILL)", "--engine", "vgosl")
    assert result.returncode == 1
    assert "Run again to resume" in result.stderr and "Traceback" not in result.stderr


def test_default_engine_omits_kernel_traceback(tmp_path):
    result = run_papermill(tmp_path, FAILING_CELL)
    assert result.returncode == 1
    assert "No dataset at crops. Set data_root.\nThe traceback is in" in result.stderr
    assert "open_dataset" not in result.stderr
