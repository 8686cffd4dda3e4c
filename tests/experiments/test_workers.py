"""Runs are submitted to submitit's local executor, and are preempted, killed and interrupted there."""

import json
import linecache
import os
import signal
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import nbformat
import pytest
import torch

import vgosl
from vgosl.experiments import launchers, workers
from vgosl.experiments.runner import run_job
from vgosl.experiments.train import train_all
from vgosl.inference.model_io import read_weights
from vgosl.reporting.batch import make_reports

pytestmark = pytest.mark.slow

TINY_REQUEST = {
    "profile": "demo",
    "backbone": "test_vit",
    "pretrained": False,
    "max_steps": 2,
    "tests": ["demo"],
}
CELL = """
import os, signal
from dataclasses import dataclass
from pathlib import Path
from vgosl.methods.baseline import Baseline

class Scale:
    @dataclass
    class By:
        factor: float = 0.5

class NotebookMethod(Baseline):
    name = "my method"

    @dataclass
    class Options:
        fault: str = ""

    def losses(self, batch):
        self.calls = getattr(self, "calls", 0) + 1
        fault = Path(os.environ["VGOSL_RUNS"], self.options.fault)
        if batch.images.dtype.itemsize == 4 and fault.is_file() and self.calls == int(fault.read_text()):
            fault.unlink()
            os.kill(os.getpid(), getattr(signal, self.options.fault))
        return {name: Scale.By().factor * term for name, term in super().losses(batch).items()}
"""


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"RUNS": tmp_path / "my runs", "LAUNCHER": "local", "PARALLEL": 2}.items():
        monkeypatch.setenv(f"VGOSL_{name}", str(value))
    (tmp_path / "my runs").mkdir()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the workers, so that the summation order is equal
    yield tmp_path / "my runs"
    torch.set_num_threads(threads)


@pytest.fixture
def notebook_method(monkeypatch):
    "A method class defined in a module that cannot be imported, as in a notebook."
    kernel = ModuleType("kernel")
    monkeypatch.setitem(sys.modules, "kernel", kernel)
    linecache.cache["<cell>"] = (len(CELL), None, CELL.splitlines(keepends=True), "<cell>")
    exec(compile(CELL, "<cell>", "exec"), vars(kernel))
    return kernel.NotebookMethod


@pytest.fixture
def cluster(monkeypatch):
    "A mock launcher whose jobs outlive their caller, like Slurm's. Each poll runs the oldest in this process."
    state = SimpleNamespace(jobs={}, submitted=[], max_active=0, cancel=lambda name: False, interrupt=False)

    class MockLauncher(launchers.Launcher):
        poll_interval, max_jobs = 0, 3

        def submit(self, run, function):
            state.submitted.append(run)
            state.jobs[run] = function
            state.max_active = max(state.max_active, len(state.jobs))
            return "7"

        def list_active_jobs(self):
            if state.jobs and state.interrupt:
                state.interrupt = False
                raise KeyboardInterrupt
            for run in list(state.jobs)[:1]:
                (item,) = state.jobs.pop(run).args
                for job in [] if state.cancel(run) else item.jobs:
                    run_job(job)
            return dict.fromkeys(state.jobs, "7")

    monkeypatch.setattr(workers, "LocalLauncher", MockLauncher)
    return state


def test_notebook_method_is_requeued_and_killed_job_is_reported(notebook_method, store, tmp_path, monkeypatch):
    (store / "SIGKILL").write_text("1")
    (store / "SIGUSR2").write_text("2")  # what Slurm sends before a job's time limit
    request = TINY_REQUEST | {"method": notebook_method, "max_steps": 4}
    killed, requeued = request | {"fault": "SIGKILL"}, request | {"fault": "SIGUSR2"}
    with pytest.raises(RuntimeError, match="1 of 2 runs did not finish") as error:
        train_all([killed, requeued])
    listed = vgosl.runs().reset_index().set_index("fault")
    assert listed.state.to_dict() == {"SIGKILL": "unfinished", "SIGUSR2": "finished"}
    logs = {fault: next((store / ".jobs" / run).glob("*.out")) for fault, run in listed.run.items()}
    assert str(logs["SIGKILL"]) in str(error.value) and str(logs["SIGUSR2"]) not in str(error.value)
    assert "Resuming at step 2 of 4" in logs["SIGUSR2"].read_text()

    monkeypatch.setenv("VGOSL_LAUNCHER", "here")
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path / "uninterrupted"))
    expected = vgosl.train(**requeued)
    assert expected.path.name == listed.run["SIGUSR2"]
    torch.testing.assert_close(
        read_weights(expected)[0], read_weights(listed.path["SIGUSR2"])[0], atol=0, rtol=0
    )


def test_worker_with_different_code_stores_nothing(store, tmp_path, monkeypatch):
    module = tmp_path / "elsewhere/edited.py"
    module.parent.mkdir()
    module.write_text(CELL)
    monkeypatch.syspath_prepend(module.parent)
    method = __import__("edited").NotebookMethod
    module.write_text(CELL.replace(".factor * term", ".factor * 2 * term"))
    with pytest.raises(RuntimeError, match=r"differs from the process that submitted it in: user code"):
        vgosl.train(method, **TINY_REQUEST)
    assert vgosl.runs().empty


def test_local_workers_stop_when_caller_is_interrupted(monkeypatch, store, request, capfd):
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))

    def sleep_or_interrupt(seconds):
        if not any(store.glob(".jobs/*/*.out")):  # the controller has not started its worker
            return time.sleep(seconds)
        raise KeyboardInterrupt

    monkeypatch.setattr(workers, "time", SimpleNamespace(sleep=sleep_or_interrupt))
    with pytest.raises(KeyboardInterrupt):
        vgosl.train("baseline", **TINY_REQUEST)
    (submitted,) = store.glob(".jobs/*/*_submitted.pkl")
    with pytest.raises(ProcessLookupError):
        os.kill(int(submitted.name.partition("_")[0]), 0)
    assert "Traceback" not in capfd.readouterr().err


def test_interrupted_caller_reuses_queued_jobs_and_submits_selector_first(cluster):
    requests = [TINY_REQUEST | {"method": "baseline", "seed": seed} for seed in (1, 2, 3)]
    requests += [TINY_REQUEST | {"method": "spt", "top_share": fraction} for fraction in (0.1, 0.3)]
    cluster.interrupt = True
    with pytest.raises(KeyboardInterrupt):
        train_all(requests)
    assert len(cluster.jobs) == 3 and cluster.submitted[0].startswith("spt-selector")
    runs = train_all(requests)
    assert sorted(cluster.submitted[1:]) == sorted(run.path.name for run in runs) and cluster.max_active == 3
    train_all(requests)
    assert len(cluster.submitted) == 6


def test_make_reports_submits_all_runs_together_and_canceled_run_once(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_REPORTS", str(tmp_path / "reports"))
    notebooks = {method: Path(f"{method}.ipynb") for method in ("spt", "baseline")}
    for method, path in notebooks.items():
        parameters = nbformat.v4.new_code_cell("profile = overrides = None", metadata={"tags": ["parameters"]})
        code = nbformat.v4.new_code_cell(f"import vgosl\nvgosl.train({json.dumps(method)}, **{TINY_REQUEST})")
        nbformat.write(nbformat.v4.new_notebook(cells=[parameters, code]), path)
    cluster.cancel = lambda run: run.startswith("spt-selector")
    with pytest.raises(RuntimeError, match=r"spt-\w+: Not started, because it needs spt-selector") as error:
        make_reports(notebooks, profile="demo")
    assert "baseline" not in str(error.value) and vgosl.runs().method.tolist() == ["baseline"]
    assert len(cluster.submitted) == cluster.max_active == 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("VGOSL_DEVICE", "cuda:1", "assigns each run's GPU"), ("VGOSL_GPUS", "3", "does not divide among gpus=3")],
)
def test_invalid_cluster_settings_are_rejected_before_submission(monkeypatch, name, value, message):
    monkeypatch.setenv("VGOSL_LAUNCHER", "slurm")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        vgosl.train("baseline", **TINY_REQUEST)
