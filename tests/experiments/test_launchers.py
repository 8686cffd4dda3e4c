"""Tasks, GPU assignment, and Slurm's commands, which are replaced by shell scripts."""

import io
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import cloudpickle
import pytest

from vgosl.experiments.launchers import LocalLauncher, PickledTask, SlurmLauncher
from vgosl.logging_utils import redirect_output
from vgosl.settings import Settings


@pytest.fixture
def write_command(tmp_path, monkeypatch):
    "A function that puts a shell script on `PATH`."
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def write_script(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write_script


@pytest.fixture
def slurm(tmp_path, write_command):
    write_command("srun", "")
    write_command("sbatch", f'cp "$1" {tmp_path}/script; echo Submitted batch job 7')
    options = "--account=lab --exclusive"
    return SlurmLauncher(Settings(runs=tmp_path, partition="gpu", hours=12, gpus=4, sbatch=options))


@pytest.mark.slow
def test_pickled_task_runs_local_function_with_its_environment():
    task = PickledTask(lambda: print(os.environ["GPU"]), {"GPU": "3"})
    command = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"]
    assert subprocess.check_output(command, input=cloudpickle.dumps(task)).strip() == b"3"


def test_slurm_launcher_writes_settings_to_batch_script(slurm, tmp_path):
    assert slurm.submit("vgosl-3fa8", print) == "7"
    options = {line.removeprefix("#SBATCH ") for line in (tmp_path / "script").read_text().splitlines()}
    assert {"--time=720", "--gpus-per-node=4", "--ntasks-per-node=4", "--account=lab", "--requeue"} < options
    assert f"--output={slurm.get_log_path('vgosl-3fa8', '%j')}" in options


def test_slurm_launcher_lists_jobs_of_its_store_and_logs_reason_once(slurm, write_command):
    write_command(
        "squeue", f"echo '7|PartitionTimeLimit|vgosl-3fa8{slurm.suffix}\n8|JobHeldUser|vgosl-3fa8@other'"
    )
    with redirect_output(io.StringIO()) as stream:
        assert slurm.list_active_jobs() == slurm.list_active_jobs() == {"vgosl-3fa8": "7"}
    assert stream.getvalue().count("Slurm reports") == 1 and "PartitionTimeLimit for job 7" in stream.getvalue()


def test_slurm_launcher_raises_after_controller_timeout(slurm, write_command):
    write_command("squeue", "echo Socket timed out >&2; exit 1")
    slurm.controller_timeout = 0
    with pytest.raises(RuntimeError, match="Socket timed out"):
        slurm.list_active_jobs()


def test_local_launcher_assigns_least_used_visible_gpu(tmp_path, monkeypatch):
    def create_mock_job(task):
        return SimpleNamespace(done=lambda: False, job_id=task.environment["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-2b")
    with patch("torch.cuda.device_count", return_value=2), patch("submitit.LocalExecutor") as executor:
        executor().submit.side_effect = create_mock_job
        launcher = LocalLauncher(Settings(runs=tmp_path))
        assert launcher.max_jobs == 2
        assert [launcher.submit(name, print) for name in "ab"] == ["5", "GPU-2b"]
        launcher.jobs["b"][0].done = lambda: True
        assert launcher.submit("c", print) == "GPU-2b"
